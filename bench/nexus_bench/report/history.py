"""Writes and prints a history: its page, its CSV table and github-action-benchmark's JSON."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Final

from rich.console import Console

from nexus_bench.analysis.history.result import History
from nexus_bench.analysis.history.series import HAS_FAILURE, Change, Series, Trend
from nexus_bench.analysis.regression.hypothesis_tests import format_percent
from nexus_bench.analysis.table import CsvRow
from nexus_bench.records.io import write_output
from nexus_bench.records.metrics import METRICS
from nexus_bench.report.comparison import get_subject_title
from nexus_bench.report.document import (
    CELL_COLUMN,
    Column,
    Document,
    Line,
    RenderedFigure,
    Section,
    SummaryFinding,
    Table,
    TableEntry,
    Tone,
    build_entry,
)
from nexus_bench.report.exporters.csv_tables import encode_csv
from nexus_bench.report.exporters.markup import render_html
from nexus_bench.report.exporters.terminal import print_findings, print_table
from nexus_bench.report.figures.history import plot_history
from nexus_bench.report.figures.style import PALETTE, render_svg, use_plot_style
from nexus_bench.report.formatting import format_list, format_ratio
from nexus_bench.report.sections.provenance import build_provenance_table
from nexus_bench.text import format_count

HISTORY_OUTPUTS: Final = ("history.html", "history.csv", "benchmark.json")
_CSV_COLUMNS: Final = [
    *("commit", "cell", "metric", "value", "low", "high", "change", "subject", "note")
]
_MAX_REASONS: Final = 4
_LEADING_METRICS: Final = ("step_s", "val_loss", "peak_bytes")


def write_history(history: History, output_directory: Path) -> None:
    """Write `HISTORY_OUTPUTS`. The caller must hold the lock on `output_directory`."""
    contents = (
        render_html(_build_document(history)),
        encode_csv(_CSV_COLUMNS, _iter_csv_rows(history)),
        json.dumps(list(_iter_benchmark_entries(history)), indent=1).encode(),
    )
    for name, content in zip(HISTORY_OUTPUTS, contents, strict=True):
        write_output(output_directory, name, content)


def print_history(history: History, console: Console) -> None:
    """Print the gaps, the changes, and how the last commit compares with the first."""
    print_table(_build_gap_table(history), console)
    print_table(_build_change_table(history), console)
    print_findings(_build_findings(history), console)


def _get_title(metric: str) -> str:
    return "Has a failed run" if metric == HAS_FAILURE else get_subject_title(metric)


def _get_direction(change: Change) -> str:
    return "regression" if change.is_regression else "improvement"


def _describe_range(history: History, change: Change) -> str:
    """Describe a change that is not attributed to a single commit, or return ""."""
    if (count := change.after - change.before) == 1:
        return ""
    ends = (history.commits[position].short_id for position in (change.before, change.after))
    return (
        f"{'gradually over' if change.is_gradual else 'one of'} {count} commits, {'..'.join(ends)}"
    )


def _iter_csv_rows(history: History) -> Iterator[CsvRow]:
    rows: dict[int, list[CsvRow]] = defaultdict(list)
    for position, reason in history.gaps.items():
        rows[position].append({"note": f"no results: {reason}"})
    for series, changes, _ in history.trends:
        for point in series.points:
            estimate = series.estimate_value(point)
            low, high = estimate.interval or (None, None)
            row: CsvRow = {"cell": series.cell, "metric": series.metric, "value": estimate.value}
            row |= {"low": low, "high": high}
            for change in changes:
                if change.before < point.position <= change.after:
                    row["change"] = _get_direction(change)
                    row["note"] = _describe_range(history, change)
            rows[point.position].append(row)
    for position in sorted(rows):
        commit = history.commits[position]
        shared = dict.fromkeys(_CSV_COLUMNS) | {"commit": commit.id, "subject": commit.subject}
        yield from (shared | row for row in rows[position])


def _iter_benchmark_entries(history: History) -> Iterator[dict[str, object]]:
    """Yield the last commit's values, in the format of the action's `customSmallerIsBetter`."""
    for series, _, _ in history.trends:
        if series.points[-1].position == len(history.commits) - 1:
            estimate = series.estimate_value(series.points[-1])
            entry: dict[str, object] = {
                "name": f"{series.cell}: {series.metric}",
                "unit": METRICS[series.metric].unit if series.metric in METRICS else "count",
                "value": estimate.value,
                "extra": f"commit {history.commits[-1].id}",
            }
            if estimate.interval and estimate.standard_error:
                low, high = estimate.interval
                entry["range"] = f"± {(high - low) / 2:.3g}"
            yield entry


def _build_document(history: History) -> Document:
    thresholds, last = history.thresholds, history.measurements[max(history.measurements)].study
    subtitle = (
        f"{history.commits[0].short_id}..{history.commits[-1].short_id}: "
        f"{len(history.measurements):,} of {format_count(len(history.commits), 'commit')} measured."
    )
    method = (
        f"A change is reported above these thresholds: bytes {format_percent(thresholds.bytes)}, "
        f"loss {format_percent(thresholds.loss)}, time {format_percent(thresholds.time)}. Timed "
        f"runs were interleaved with those of {history.reference[:10]}, which corrects for drift "
        "in the machine's speed."
    )
    sections = [
        Section("Changes", tables=[_build_change_table(history)]),
        Section(
            "Metrics by commit",
            "Bands are 95% confidence intervals. Regressions are red, and improvements green.",
            figures=_render_figures(history),
        ),
        Section("Gaps", tables=[_build_gap_table(history)]),
        Section(
            "How it was measured", method, tables=[build_provenance_table(last, "Last commit")]
        ),
    ]
    return Document(
        f"History: {last.name}",
        subtitle,
        _build_findings(history),
        list(filter(None, sections)),
        files=HISTORY_OUTPUTS[1:],
    )


def _render_figures(history: History) -> list[RenderedFigure]:
    by_metric: dict[str, list[Trend]] = {metric: [] for metric in _LEADING_METRICS}
    for trend in history.trends:
        by_metric.setdefault(trend.series.metric, []).append(trend)
    with use_plot_style():
        plots = (
            plot_history(history, trends[start : start + len(PALETTE)], _get_title(metric))
            for metric, trends in by_metric.items()
            for start in range(0, len(trends), len(PALETTE))
        )
        return [RenderedFigure("", p.title, p.caption, render_svg(p), pdf=b"") for p in plots]


def _build_findings(history: History) -> list[SummaryFinding]:
    first, last = (history.commits[end(history.measurements)].short_id for end in (min, max))
    topic, ends = "Last commit", f"{last} against {first}"
    reasons = " ".join(history.list_undecided_reasons()[:_MAX_REASONS])
    if worse := [trend.series for trend in history.worse_trends]:
        names = format_list(f"{_get_title(s.metric).lower()} of {s.cell}" for s in worse)
        findings = [SummaryFinding(topic, "Worse than the first", f"{ends}: {names}.", "bad")]
        if reasons:
            findings.append(SummaryFinding("Other metrics", "Undecided", reasons, "warning"))
    elif reasons:
        findings = [SummaryFinding(topic, "Undecided", reasons, "warning")]
    else:
        findings = [SummaryFinding(topic, "No worse than the first", f"{ends}.", "good")]
    directions = [change.is_regression for change, _ in _group_changes(history)]
    answer = (
        f"{format_count(directions.count(True), 'regression')}, "
        f"{format_count(directions.count(False), 'improvement')}"
    )
    detail = f"In {format_count(len(history.commits), 'commit')}"
    detail += f", with {format_count(len(history.gaps), 'gap')}." if history.gaps else "."
    return [*findings, SummaryFinding("Changes", answer if directions else "None", detail)]


def _group_changes(history: History) -> list[tuple[Change, list[tuple[Series, Change]]]]:
    """Group the changes by their commits and direction, oldest first."""
    groups = defaultdict(list)
    for series, changes, _ in history.trends:
        for change in changes:
            groups[change.after, change.before, change.is_regression].append((series, change))
    return [(members[0][1], members) for _, members in sorted(groups.items(), key=lambda g: g[0])]


def _build_change_table(history: History) -> Table:
    rows = []
    for first, members in _group_changes(history):
        commits = history.commits[first.before + 1], history.commits[first.after]
        location = [commits[0].short_id, commits[0].subject]
        if description := _describe_range(history, first):
            location = [description.capitalize(), f"From: {commits[0].subject}"]
            location.append(f"To: {commits[1].subject}")
        tone: Tone = "bad" if first.is_regression else "good"
        for series, change in members:
            ratio = format_ratio(change.ratio, tone) if change.ratio else Line("from 0", tone)
            rows.append(
                [
                    build_entry(*location),
                    build_entry(series.cell),
                    build_entry(_get_title(series.metric)),
                    TableEntry([ratio, Line(_get_direction(change), "muted")]),
                ]
            )
    columns = [Column("Commit"), CELL_COLUMN, Column("Metric"), Column("Change", "word")]
    return Table(columns, rows).make_interactive_if_long()


def _build_gap_table(history: History) -> Table:
    rows = []
    for run in history.list_gap_ranges():
        first, last = history.commits[run[0]], history.commits[run[-1]]
        location = first.short_id, first.subject
        if len(run) > 1:
            location = f"{first.short_id} to {last.short_id}", format_count(len(run), "commit")
        rows.append([build_entry(*location), build_entry(history.gaps[run[0]])])
    return Table([Column("Without results"), Column("Reason")], rows).make_interactive_if_long()
