"""Reports a gate result as an HTML page, a pull-request comment, JUnit XML and terminal text."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Final

from rich.console import Console

from nexus_bench.analysis.regression.hypothesis_tests import format_percent
from nexus_bench.analysis.regression.result import COLLECTIVE_CALLS, GateCheck, GateResult
from nexus_bench.analysis.study import Study
from nexus_bench.errors import ExitCode
from nexus_bench.records.io import write_output
from nexus_bench.records.metrics import METRICS
from nexus_bench.report.document import (
    CELL_COLUMN,
    Column,
    Document,
    Line,
    Section,
    SummaryFinding,
    Table,
    TableEntry,
    Tone,
    build_entry,
)
from nexus_bench.report.exporters.markup import render_html, render_markdown, render_markup
from nexus_bench.report.exporters.terminal import print_findings, print_table
from nexus_bench.report.formatting import (
    format_estimate,
    format_list,
    format_ratio,
    format_with_interval,
)
from nexus_bench.report.sections.provenance import build_provenance_table
from nexus_bench.text import format_count

_SUBJECT_TITLES: Final[dict[str, str]] = {
    **{metric: spec.title for metric, spec in METRICS.items()},
    COLLECTIVE_CALLS: "Collective calls",
}
_SUMMARY_COLUMNS: Final = [
    CELL_COLUMN.title,
    *(_SUBJECT_TITLES[subject] for subject in ("val_loss", "step_s", "peak_bytes", "comm_bytes")),
]
_MAX_COMMENT_ROWS: Final = 10
_MAX_CHANGED_INPUTS: Final = 8
_PAGE_NAME: Final = "comparison.html"


def write_comparison(comparison: GateResult, output_directory: Path) -> None:
    """Write the gate's three files. The caller must hold the lock on `output_directory`."""
    *outcomes, metrics = _build_sections(comparison)
    provenance_tables = [
        build_provenance_table(study, title)
        for title, study in (("BASE", comparison.base), ("NEW", comparison.new))
    ]
    page = [*outcomes, metrics, Section("How it was measured", tables=provenance_tables)]
    summary = Section(metrics.title, tables=[metrics.tables[0].select_columns(*_SUMMARY_COLUMNS)])
    comment = [_truncate_section(section) for section in (*outcomes, summary)]
    output_directory.mkdir(parents=True, exist_ok=True)
    write_output(output_directory, _PAGE_NAME, render_html(_build_gate_document(comparison, page)))
    write_output(
        output_directory,
        "comparison.md",
        render_markdown(_build_gate_document(comparison, comment)),
    )
    write_output(output_directory, "junit.xml", _render_junit(comparison))


def print_comparison(comparison: GateResult, console: Console) -> None:
    """Print the main metrics, the checks that did not pass, and the gate's outcome."""
    *outcomes, metrics = (section.tables[0] for section in _build_sections(comparison))
    for table in (metrics.select_columns(*_SUMMARY_COLUMNS), *reversed(outcomes)):
        print_table(table, console)
    print_findings(_build_gate_findings(comparison), console)


def _build_gate_document(comparison: GateResult, sections: list[Section]) -> Document:
    gate = comparison.gate
    thresholds = (
        f"Thresholds, from BASE: bytes {format_percent(gate.bytes)}, "
        f"loss {format_percent(gate.loss)}, time {format_percent(gate.time)}."
    )
    title = f"Regression gate: {comparison.new.name}"
    return Document(
        title, thresholds, _build_gate_findings(comparison), list(filter(None, sections))
    )


def _build_gate_findings(comparison: GateResult) -> list[SummaryFinding]:
    checks = format_count(len(comparison.checks), "check")
    cells = format_count(len(comparison.matched_cells), "cell")
    failed = format_list(dict.fromkeys(check.name for check in comparison.failures))
    verdicts = {
        ExitCode.DONE: SummaryFinding("Gate", "Passed", f"{checks} on {cells}.", "good"),
        ExitCode.GATE_FAILED: SummaryFinding(
            "Gate", "Failed", f"{len(comparison.failures)} of {checks} failed: {failed}.", "bad"
        ),
        ExitCode.NOT_MEASURED: _explain_missing_verdict(comparison),
    }
    findings = [verdicts[comparison.exit_code]]
    is_incomplete = comparison.unfinished_base_runs or comparison.undecided
    if is_incomplete and comparison.exit_code == ExitCode.GATE_FAILED:
        findings.append(_explain_missing_verdict(comparison)._replace(topic="Also"))
    if comparison.matched_cells:
        findings.append(_describe_changes(comparison))
    if comparison.ungated:
        answer = format_count(len(comparison.ungated), "item")
        findings.append(
            SummaryFinding("Not gated", answer, "A regression there would not fail the gate.")
        )
    return findings


def _describe_changes(comparison: GateResult) -> SummaryFinding:
    """Name the commit of each side, and the recorded inputs that differ."""
    commits = (
        f"BASE is {_describe_commits(comparison.base)}, and NEW is "
        f"{_describe_commits(comparison.new)}."
    )
    if names := comparison.changed_inputs:
        shown = ("the nexus source" if name == "source" else name for name in names)
        return SummaryFinding("Changed", format_list(shown, _MAX_CHANGED_INPUTS), commits)
    if comparison.failures:
        detail = "The failure comes from noise, or from an input that the records do not track."
        return SummaryFinding("Changed", "No recorded input", f"{commits} {detail}")
    detail = "Their recorded inputs and settings are equal, so no change was measured."
    return SummaryFinding("Changed", "Both sides ran the same nexus code", f"{commits} {detail}")


def _describe_commits(study: Study) -> str:
    records = (record for cell in study.cells for record in cell.records)
    commits = dict.fromkeys(filter(None, (record.provenance.commit for record in records)))
    return f"at {format_list(commits)}" if commits else "outside a Git repository"


def build_gate_alert(comparison: GateResult) -> SummaryFinding:
    """Return the gate's outcome for the top of NEW's report, with a link to the comparison."""
    outcome = _build_gate_findings(comparison)[0]
    return outcome._replace(
        topic="Regression gate",
        detail=f"{outcome.detail} See {_PAGE_NAME}.",
        is_primary=True,
        links={_PAGE_NAME: _PAGE_NAME},
    )


def _explain_missing_verdict(comparison: GateResult) -> SummaryFinding:
    """Explain why the gate could not pass, apart from failed checks."""
    if comparison.undecided and not comparison.unfinished_base_runs:
        causes = format_list(
            f"{c.name} ({get_subject_title(c.subject)}: {c.undecided})"
            for c in comparison.undecided
        )
        answer = f"{format_count(len(comparison.undecided), 'check')} undecided"
        return SummaryFinding("Gate", answer, f"In {causes}.", "bad")
    if not comparison.unfinished_base_runs:
        detail = "BASE and NEW have no comparable value other than zero."
        return SummaryFinding("Gate", "Nothing was compared", detail, "bad")
    causes = format_list(
        f"{cell.label} ({failure.status}: {failure.reason})"
        for cell, failure in comparison.unfinished_base_runs.items()
    )
    return SummaryFinding("Gate", "BASE has runs that never finished", f"In {causes}.", "bad")


def _build_sections(comparison: GateResult) -> tuple[Section, ...]:
    introduction = (
        "Each entry is NEW's value above its ratio to BASE, with a 95% confidence interval. A loss "
        "or a time fails if it is significantly above the threshold, and is undecided if its "
        "interval is too wide to pass."
    )
    return (
        Section("Failures", tables=[_build_check_table("Failed", comparison.failures)]),
        Section("Undecided", tables=[_build_check_table("Undecided", comparison.undecided)]),
        Section("Not gated", tables=[_build_ungated_table(comparison)]),
        Section("Metrics", introduction, tables=[_build_metric_table(comparison)]),
    )


def _truncate_section(section: Section) -> Section:
    (table,) = section.tables
    omitted = len(table.rows) - _MAX_COMMENT_ROWS
    return replace(
        section,
        tables=[replace(table, rows=table.rows[:_MAX_COMMENT_ROWS])],
        notes=[f"{format_count(omitted, 'more row')} in comparison.html."] if omitted > 0 else [],
    )


def get_subject_title(subject: str) -> str:
    return _SUBJECT_TITLES.get(subject, subject.capitalize())


def _build_check_table(title: str, checks: list[GateCheck]) -> Table:
    columns = [Column(title, "name"), Column("Check"), Column("Change"), Column("Reason")]
    rows = [
        [
            build_entry(c.name),
            build_entry(get_subject_title(c.subject)),
            TableEntry(_format_change(c)),
            build_entry(c.failure or c.undecided),
        ]
        for c in checks
    ]
    return Table(columns, rows).drop_empty_columns()


def _get_tone(check: GateCheck) -> Tone:
    return "bad" if check.failure else "warning" if check.undecided else "muted"


def _format_change(check: GateCheck) -> list[Line]:
    lines = [format_ratio(check.ratio, _get_tone(check))] if check.ratio else []
    if check.base and check.new:
        before, after = (
            format_estimate(check.subject, side).text for side in (check.base, check.new)
        )
        lines.append(Line(f"{before} to {after}", "muted"))
    return lines


def _build_ungated_table(comparison: GateResult) -> Table:
    names, subjects = defaultdict(list), defaultdict(list)
    for item in comparison.ungated:
        names[item.reason, item.subject].append(item.name)
    for (reason, subject), item_names in names.items():
        subjects[reason, format_list(item_names, max_count=4)].append(get_subject_title(subject))
    return Table(
        [Column("Not gated", "name"), Column("Cell or claim"), Column("Reason")],
        [
            [build_entry(", ".join(titles)), build_entry(item_names), build_entry(reason)]
            for (reason, item_names), titles in subjects.items()
        ],
    )


def _build_metric_table(comparison: GateResult) -> Table:
    by_name: dict[str, dict[str, TableEntry]] = defaultdict(dict)
    for check in comparison.checks:
        lines = [format_estimate(check.subject, check.new)] if check.new else []
        if check.ratio:
            lines.append(format_ratio(check.ratio, _get_tone(check)))
        if lines:
            sort_key = check.ratio.value if check.ratio else None
            by_name[check.name][check.subject] = TableEntry(lines, sort_key)
    subjects = [s for s in _SUBJECT_TITLES if any(s in entries for entries in by_name.values())]
    return Table(
        [CELL_COLUMN, *(Column(get_subject_title(subject), "number") for subject in subjects)],
        [
            [build_entry(name), *(entries.get(subject, TableEntry()) for subject in subjects)]
            for name, entries in by_name.items()
        ],
        interactive=True,
    )


def _render_junit(comparison: GateResult) -> bytes:
    return render_markup(
        "junit.xml.jinja",
        comparison=comparison,
        describe=lambda check: ", ".join(map(format_with_interval, _format_change(check))),
        error=_explain_missing_verdict(comparison)
        if comparison.exit_code == ExitCode.NOT_MEASURED
        else None,
    )
