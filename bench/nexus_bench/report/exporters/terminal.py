"""Prints a report's summary. All text is wrapped in `Text`, so rich never parses it as markup."""

from collections.abc import Iterable
from typing import Final

from rich import box
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from nexus_bench.analysis.study import Study
from nexus_bench.records.metrics import ACCURACY_METRICS, Metric
from nexus_bench.report.cell_names import get_display_names
from nexus_bench.report.document import CELL_COLUMN, SummaryFinding, Table, TableEntry, Tone
from nexus_bench.report.formatting import RECALL_TITLE, format_list, get_metric_title
from nexus_bench.report.sections.claims import build_claim_summaries
from nexus_bench.report.sections.diagnostics import build_failure_table
from nexus_bench.report.sections.memory_budget import build_budget_table
from nexus_bench.report.sections.recommendation import build_runner_up_table
from nexus_bench.report.sections.results import SEEDS_TITLE, build_results_table
from nexus_bench.report.sections.summary import build_findings
from nexus_bench.text import escape_unprintable, format_count

_STYLES: Final[dict[Tone, str]] = {
    "plain": "",
    "good": "bold blue",
    "bad": "bold red",
    "warning": "yellow",
    "muted": "dim",
    "code": "",
}
# In order of priority. Columns are dropped from the end to fit the terminal width.
_SUMMARY_METRICS: Final[list[Metric]] = [
    "val_loss",
    *ACCURACY_METRICS,
    "step_s",
    "peak_bytes",
    "seconds_to_target",
    "comm_bytes",
    "optimizer_bytes",
]
_NAME_WIDTH: Final = 24
_VALUE_WIDTH: Final = 14
_MAX_ROWS: Final = 100


def print_summary(study: Study, console: Console) -> None:
    """Print the main tables, the warnings and the findings of `study`."""
    results = build_results_table(study.select_cells(study.matrix_cells))
    present = {column.title for column in results.columns}
    candidates = [
        RECALL_TITLE,
        *(get_metric_title(metric, study.matrix_cells) for metric in _SUMMARY_METRICS),
    ]
    titles = [title for title in candidates if title in present]
    max_columns = max(1, (console.width - _NAME_WIDTH) // _VALUE_WIDTH)
    print_table(
        results.select_columns(CELL_COLUMN.title, SEEDS_TITLE, *titles[:max_columns]), console
    )
    if (runners_up := build_runner_up_table(study)).rows:
        console.print(Text("Runners-up, with ratios to the recommended recipe", "bold"))
        print_table(runners_up, console)
    print_table(build_budget_table(study), console)
    print_table(build_failure_table(study), console)
    for table in build_claim_summaries(study):
        print_table(table, console)
    warnings = study.warnings
    if at_boundary := [
        name for cell, name in get_display_names(study).items() if cell.is_lr_at_boundary
    ]:
        warnings.append(
            f"The best learning rate is at a search boundary for {format_list(at_boundary)}."
        )
    print_warnings(warnings, console)
    # Findings are printed last, because the end of the output stays on the screen.
    print_findings(build_findings(study), console)


def print_findings(findings: Iterable[SummaryFinding], console: Console) -> None:
    grid = Grid.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for finding in findings:
        lines = [
            Text(
                escape_unprintable(finding.answer), "bold red" if finding.tone == "bad" else "bold"
            )
        ]
        lines += [Text(escape_unprintable(finding.detail))] if finding.detail else []
        grid.add_row(Text(finding.topic), Text("\n").join(lines))
    console.print(grid)


def print_warnings(warnings: list[str], console: Console) -> None:
    if warnings:
        console.print(Text("".join(f"{escape_unprintable(warning)}\n" for warning in warnings)))


def print_table(table: Table, console: Console) -> None:
    if not table.rows:
        return
    rows = [list(map(_render_entry, row)) for row in table.rows[:_MAX_ROWS]]
    grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, column in enumerate(table.columns):
        is_number = column.kind == "number"
        # Numeric columns get a fixed width, so that only names and prose wrap.
        max_width = max(len(line) for row in rows for line in row[index].split())
        grid.add_column(
            Text(column.title),
            justify="right" if is_number else "left",
            overflow="fold",
            width=max(max_width, *map(len, column.title.split())) if is_number else None,
            no_wrap=column.kind == "word",
        )
    for row in rows:
        grid.add_row(*row)
    console.print(grid)
    if omitted := len(table.rows) - len(rows):
        console.print(Text(f"{format_count(omitted, 'more row')} in the report."))
    console.print()


def _render_entry(entry: TableEntry) -> Text:
    return Text("\n").join(
        Text.assemble(
            (escape_unprintable(line.text), _STYLES[line.tone]),
            (f" {line.margin}" if line.margin else "", "dim"),
        )
        for line in entry.lines
    )
