"""Builds the tables of failed runs, health findings and compilation statistics."""

from collections import defaultdict
from statistics import median
from typing import Final

from nexus_bench.analysis.cell import CellResults, RunFailure
from nexus_bench.analysis.study import Study
from nexus_bench.records.record import FAILURES, Status
from nexus_bench.report.cell_names import get_display_names
from nexus_bench.report.document import (
    CELL_COLUMN,
    Column,
    Line,
    Table,
    TableEntry,
    Tone,
    build_entry,
)
from nexus_bench.report.formatting import format_list, format_quantity
from nexus_bench.text import format_count


def build_failure_table(study: Study) -> Table:
    """Return one row for each distinct cause, with the cells that it affects."""
    cells_by_cause: dict[tuple[Status, str, str], list[str]] = defaultdict(list)
    for cell, name in get_display_names(study).items():
        for (status, reason), failures in _group_failures_by_cause(cell).items():
            cells_by_cause[status, _describe_failed_runs(failures), reason].append(name)
    for search in study.searches:
        for record in search.failures if search.best else ():
            cells_by_cause[record.status, "a tuning trial", record.reason] += search.cells
    rows = [
        [
            build_entry(format_list(dict.fromkeys(labels), max_count=6)),
            build_entry(status, tone=get_status_tone(status)),
            build_entry(reason, runs),
        ]
        for (status, runs, reason), labels in cells_by_cause.items()
    ]
    columns = [CELL_COLUMN, Column("Status", "word"), Column("Reason")]
    return Table(columns, rows).make_interactive_if_long()


def get_status_tone(status: Status) -> Tone:
    return "bad" if status in FAILURES or status == "diverged" else "warning"


def _group_failures_by_cause(cell: CellResults) -> dict[tuple[Status, str], list[RunFailure]]:
    groups = defaultdict(list)
    for failure in cell.failures:
        groups[failure.status, failure.reason].append(failure)
    return groups


def _describe_failed_runs(failures: list[RunFailure]) -> str:
    run_keys = [failure.run_key for failure in failures if failure.run_key]
    measures = ", ".join(dict.fromkeys(run_key.measure for run_key in run_keys))
    seeds = sorted({run_key.seed for run_key in run_keys if run_key.seed is not None})
    if not seeds:
        return measures
    return f"{measures} (seed{'s' if len(seeds) > 1 else ''} {format_list(seeds, max_count=6)})"


_CHECK_TITLES: Final = {
    "first_loss": "unexpected initial loss",
    "overfitting": "cannot overfit one batch",
    "non_finite": "NaN or infinity",
    "missing_gradients": "unused parameters",
    "clipping": "often clipped",
    "loss_scale": "loss scale collapsed",
    "rollback": "rolled back",
    "gave_up": "rollback limit reached",
    "checkpoint": "not checkpointed",
    "correlation": "low teacher correlation",
}


def summarize_health_findings(cell: CellResults) -> list[Line]:
    """Return one line that names the health checks that `cell` triggered, if any."""
    titles = ", ".join(map(_get_check_title, _group_messages_by_check(cell)))
    return [Line(titles, "warning")] if titles else []


def build_health_table(study: Study) -> Table:
    """Return one row for each cell and triggered check. Cells at other scales share a row."""
    at_matrix_scale = set(study.at_matrix_scale.cells)
    groups: dict[tuple[CellResults | None, str], list[CellResults]] = defaultdict(list)
    for cell in study.cells:
        for check in _group_messages_by_check(cell):
            groups[cell if cell in at_matrix_scale else None, check].append(cell)
    display_names = get_display_names(study)
    rows = [
        [
            build_entry(format_list((display_names[cell] for cell in cells), max_count=1)),
            build_entry(_get_check_title(check), tone="warning"),
            _describe_health_finding(cells[0], check),
        ]
        for (_, check), cells in groups.items()
    ]
    columns = [CELL_COLUMN, Column("Finding", "word"), Column("Details")]
    return Table(columns, rows).make_interactive_if_long()


def _describe_health_finding(cell: CellResults, check: str) -> TableEntry:
    """Return the message of the first seed that triggered `check`, and the seed count."""
    by_seed = _group_messages_by_check(cell)[check]
    seed, seeds = min(by_seed), format_count(len(cell.training_runs), "seed")
    return build_entry(by_seed[seed], f"seed {seed}; on {len(by_seed)} of {seeds}")


def _group_messages_by_check(cell: CellResults) -> dict[str, dict[int, str]]:
    messages: dict[str, dict[int, str]] = defaultdict(dict)
    for seed, run in cell.training_runs.items():
        for finding in run.findings:
            messages[finding.check][seed] = finding.message
    return messages


def _get_check_title(check: str) -> str:
    return _CHECK_TITLES.get(check, check.replace("_", " "))


def build_compilation_table(study: Study) -> Table:
    numbers = [Column(title, "number") for title in ("Cold cache", "Warm cache", "Graphs")]
    rows = [
        _build_compilation_row(cell, name)
        for cell, name in get_display_names(study).items()
        if cell.compilations
    ]
    return Table([CELL_COLUMN, *numbers, Column("Graph breaks")], rows)


def _build_compilation_row(cell: CellResults, name: str) -> list[TableEntry]:
    def build_time_entry(is_cold: bool) -> TableEntry:
        times = [run.seconds for run in cell.compilations if run.cold == is_cold]
        if not times:
            return TableEntry()
        return TableEntry([Line(format_quantity("seconds", median(times)))], median(times))

    last = cell.compilations[-1]
    breaks = [Line(cause, "warning") for cause in last.graph_breaks] or [Line("none", "muted")]
    return [
        build_entry(name),
        build_time_entry(True),
        build_time_entry(False),
        build_entry(str(last.graphs)),
        TableEntry(breaks),
    ]
