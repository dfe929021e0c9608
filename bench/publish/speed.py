"""Generates docs/speed.md from the results of bench/peers."""

from pathlib import Path
from typing import Final

from nexus_bench.report.formatting import MULTIPLICATION_SIGN, format_list, format_quantity
from nexus_bench.text import format_count
from publish.comparisons import GPU_PREFIX, BenchmarkComparison, BenchmarkResults
from publish.markdown import (
    NOTICE,
    UNPUBLISHED,
    MarkdownRow,
    join_blocks,
    render_notes,
    render_table,
    wrap_paragraph,
)

_QUANTITIES: Final = {"s": "seconds", "bytes": "bytes"}


def render_page(benchmarks: BenchmarkResults) -> str:
    by_file = benchmarks.group_by_file()
    files = {file: results for file, results in by_file.items() if results.list_comparisons()}
    if not files:
        return join_blocks("# Speed", NOTICE, UNPUBLISHED) + "\n"
    all_comparisons = benchmarks.list_comparisons()
    missed = [_build_row(comparison) for comparison in all_comparisons if not comparison.is_met]
    parts = [
        "# Speed",
        NOTICE,
        wrap_paragraph(f"""This page compares Nexus with alternative packages, and measures the
            overhead of its own features: **{format_target_count(benchmarks)}**. Both sides of a
            ratio ran in the same benchmark. Most were interleaved, and there the ratio is the
            median over the rounds, so it can differ from the quotient of the two medians in its
            row."""),
        wrap_paragraph(f"""Each section names the hardware and the commit that it ran on. To
            reproduce one on an idle machine, install the `peers` extra and run its file, as in
            `nox -s peers -- bench/peers/{next(iter(files))}`."""),
        *(["## Missed targets", render_table(_clear_column("Result", missed))] if missed else []),
        _render_causes([comparison for comparison in all_comparisons if not comparison.is_met]),
    ]
    for file, results in files.items():
        comparisons = results.list_comparisons()
        title = Path(file).stem.removeprefix("test_").replace("_", " ").capitalize()
        title += " on a GPU" if file.startswith(GPU_PREFIX) else ""
        source = f"[{file}](../bench/peers/{file}) ran on {format_environment(results)}."
        parts += [f"## {title}", wrap_paragraph(source), render_table(map(_build_row, comparisons))]
        # The causes of misses follow the table of missed targets.
        untargeted = [c for c in comparisons if c.target is None]
        parts.append(_render_causes([c for c in untargeted if c.failure or (c.ratio or 1) < 1]))
    return join_blocks(*parts) + "\n"


def format_target_count(benchmarks: BenchmarkResults) -> str:
    results = [c.is_met for c in benchmarks.list_comparisons() if c.target is not None]
    return f"{sum(results)} of {format_count(len(results), 'target')} met"


def format_environment(benchmarks: BenchmarkResults) -> str:
    tests = benchmarks.tests.values()
    machines = dict.fromkeys(f"{t.hardware} ({format_count(t.cores, 'core')})" for t in tests)
    torch_versions = dict.fromkeys(test.versions["torch"] for test in tests)
    commits = format_list(dict.fromkeys(f"`{test.commit}`" for test in tests if test.commit))
    return f"{format_list(machines)}, with torch {format_list(torch_versions)}" + (
        commits and f", at {commits}"
    )


def _render_causes(comparisons: list[BenchmarkComparison]) -> str:
    notes = (
        (", ".join(filter(None, (c.what, c.size))), c.failure or c.cause or "") for c in comparisons
    )
    return render_notes("Causes", dict.fromkeys(notes))


def _build_row(c: BenchmarkComparison) -> MarkdownRow:
    return {
        "Benchmark": c.what,
        "Size": c.size,
        "Nexus": "" if c.ours is None else _format_value(c.ours, c.unit),
        "Compared with": _format_peer(c),
        "Its value": "" if c.theirs is None else _format_value(c.theirs, c.unit),
        "Ratio": _format_ratio(c),
        "Target": _format_target(c),
        "Result": _format_result(c),
    }


def _format_result(c: BenchmarkComparison) -> str:
    if c.failure:
        return "**failed**"
    return "" if c.target is None else "met" if c.is_met else "**missed**"


def _clear_column(column: str, rows: list[MarkdownRow]) -> list[MarkdownRow]:
    return [{**row, column: ""} for row in rows]


def _format_value(value: float, unit: str) -> str:
    return (
        format_quantity(_QUANTITIES[unit], value) if unit in _QUANTITIES else f"{value:.3g} {unit}"
    )


def _format_peer(c: BenchmarkComparison) -> str:
    if c.peer and c.package and not c.package.startswith(f"{c.peer} "):
        return f"{c.peer} ({c.package})"
    return c.package or c.peer or ""


def _format_ratio(c: BenchmarkComparison) -> str:
    if c.ratio is None:
        return ""
    if c.at_most is None:
        suffix = "as fast" if c.unit == "s" else "as small"
    else:
        suffix = "the time" if c.unit == "s" else "as much"
    return f"{c.value:#.3g}".rstrip(".") + f"{MULTIPLICATION_SIGN} {suffix}"


def _format_target(c: BenchmarkComparison) -> str:
    if c.target is None:
        return ""
    limit = (
        _format_value(c.target, c.unit)
        if c.peer is None
        else f"{c.target:.3g}{MULTIPLICATION_SIGN}"
    )
    return f"{'≥' if c.at_most is None else '≤'} {limit}"
