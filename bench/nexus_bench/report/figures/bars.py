"""Horizontal bar charts with one bar per cell. Labels go above the bars, to fit narrow screens."""

from collections.abc import Mapping, Sequence
from typing import Any, Final

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.lines import Line2D
from matplotlib.markers import CARETRIGHT
from matplotlib.patches import Patch

from nexus_bench.analysis.cell import CellResults
from nexus_bench.analysis.intervals import Estimate
from nexus_bench.analysis.metrics import get_exact_count
from nexus_bench.analysis.ranking import sort_by_metric
from nexus_bench.analysis.scales import group_cells_by_scale
from nexus_bench.analysis.study import Study
from nexus_bench.analysis.warnings import get_timing_warnings
from nexus_bench.records.metrics import METRICS, Metric
from nexus_bench.report.figures.style import (
    LIGHT_GRAY,
    MUTED_COLOR,
    PALETTE,
    TEXT_COLOR,
    ArtistStyle,
    Plot,
    create_axes,
    label_axis,
    truncate_label,
)
from nexus_bench.report.formatting import format_estimate

_MAX_BARS: Final = 12
_WORST_BAR_COUNT: Final = 2
_ROW_INCHES: Final = 0.39
_BAR_HALF_HEIGHT: Final = 0.17
_HATCHES: Final = ["", "////", "", "||||", "", "xxxx"]
_MEMORY_COMPONENTS: Final[list[Metric]] = [
    "param_bytes",
    "grad_bytes",
    "optimizer_bytes",
    "activation_bytes",
]


def plot_memory(study: Study) -> Plot | None:
    peaks, selection_note = _select_bars(study, sort_by_metric(study.cells, "peak_bytes"))
    if not peaks:
        return None
    parts = {
        METRICS[part].title: [get_exact_count(cell, part) or 0 for cell in peaks]
        for part in _MEMORY_COMPONENTS
    }
    axes = _plot_stacked_bars(
        peaks, "peak_bytes", "Maximum memory per rank", parts, marker_label="Peak"
    )
    caption = (
        "The number is the peak. It is not the sum of the parts: it includes temporaries, "
        "and activations are freed as gradients grow."
    )
    return Plot(axes, "Memory", caption + selection_note)


def plot_communication(study: Study) -> Plot | None:
    estimates = sort_by_metric(study.cells, "comm_bytes")
    totals, selection_note = _select_bars(
        study, {cell: n for cell, n in estimates.items() if n.value}
    )
    if not totals:
        return None
    breakdowns = [cell.communication.by_collective for cell in totals if cell.communication]
    parts = {
        name: [breakdown[name].bytes if name in breakdown else 0 for breakdown in breakdowns]
        for name in sorted({name for breakdown in breakdowns for name in breakdown})
    }
    axes = _plot_stacked_bars(totals, "comm_bytes", "Maximum sent per rank", parts)
    caption = "Bytes per optimizer step, by collective. Cells that send nothing are omitted."
    return Plot(axes, "Communication", caption + selection_note)


def plot_throughput(study: Study) -> Plot | None:
    return _plot_bars_with_intervals(study, "tokens_per_s", "Throughput", "In the steady state.")


def plot_time_to_target(study: Study) -> Plot | None:
    if "time_to_target" not in study.measures:
        return None
    metric: Metric = "seconds_to_target" if "throughput" in study.measures else "steps_to_target"
    caption = "The target is the final loss of each cell's baseline. An arrow marks a bound."
    return _plot_bars_with_intervals(study, metric, METRICS[metric].title, caption)


def _select_bars(
    study: Study, estimates: dict[CellResults, Estimate]
) -> tuple[dict[CellResults, Estimate], str]:
    """Select at most `_MAX_BARS` cells, and return a caption sentence if any are omitted."""
    cells = list(estimates)
    if len(groups := group_cells_by_scale(cells)) > 1:
        ordered = [cell for group in reversed(groups) for cell in group][:_MAX_BARS]
        note = " Cells are sorted within each scale, and the largest scale is first."
        if len(ordered) < len(cells):
            note += f" The first {len(ordered)} of {len(cells)} are shown."
        return {cell: estimates[cell] for cell in ordered}, note
    if len(cells) <= _MAX_BARS:
        return estimates, ""
    best = _MAX_BARS - _WORST_BAR_COUNT - 1
    shown = {*cells[:best], *cells[-_WORST_BAR_COUNT:], study.first_baseline}
    note = f" The best {best} and the worst {_WORST_BAR_COUNT} of {len(cells)} cells are shown."
    return {cell: estimate for cell, estimate in estimates.items() if cell in shown}, note


def _plot_stacked_bars(
    totals: dict[CellResults, Estimate],
    metric: Metric,
    title: str,
    parts: Mapping[str, Sequence[float]],
    marker_label: str | None = None,
) -> Axes:
    styles: dict[str, ArtistStyle] = {
        name: {
            "facecolor": PALETTE[index % len(PALETTE)],
            "hatch": _HATCHES[index % len(_HATCHES)],
            "edgecolor": "white",
            "linewidth": 0.5,
        }
        for index, name in enumerate(parts)
    }
    legend: list[tuple[str, Artist]] = [(name, Patch(**style)) for name, style in styles.items()]
    values = [total.value for total in totals.values()]
    peaks = Line2D(values, range(len(values)), ls="", marker="|", ms=11, mew=1.6, color=TEXT_COLOR)
    axes = _create_bar_axes(len(totals), legend + ([(marker_label, peaks)] if marker_label else []))
    ends = [0.0] * len(totals)
    for name, sizes in parts.items():
        starts, ends = ends, [end + size for end, size in zip(ends, sizes, strict=True)]
        _draw_bars(axes, dict(enumerate(zip(starts, ends, strict=True))), **styles[name])
    if marker_label:
        axes.add_line(peaks)
    _annotate_bars(axes, totals, metric, title, list(map(max, ends, values)))
    return axes


def _plot_bars_with_intervals(
    study: Study, metric: Metric, title: str, caption: str
) -> Plot | None:
    estimates, selection_note = _select_bars(study, sort_by_metric(study.cells, metric))
    if not estimates:
        return None
    normal_style: ArtistStyle = {"facecolor": PALETTE[4], "linewidth": 0}
    hatched_style: ArtistStyle = {
        "facecolor": LIGHT_GRAY,
        "hatch": "////",
        "edgecolor": "white",
        "linewidth": 0,
    }
    is_unreliable = [
        METRICS[metric].is_timed and bool(cell.required_hardware or cell.contention)
        for cell in estimates
    ]
    label = "Emulated, or ranks on a shared processor"
    if any(cell.contention for cell in estimates):
        label = "Contended, emulated, or ranks on a shared processor"
    legend = [(label, Patch(**hatched_style))]
    axes = _create_bar_axes(len(estimates), legend if any(is_unreliable) else [])
    # Error bars are clipped, so that one wide interval does not compress every bar.
    limit = 1.5 * max(estimate.value for estimate in estimates.values())
    ends = []
    for row, estimate in enumerate(estimates.values()):
        _draw_bars(
            axes,
            {row: (0, estimate.value)},
            **(hatched_style if is_unreliable[row] else normal_style),
        )
        low = high = estimate.value
        if estimate.is_bound:
            axes.plot(high, row, marker=">" if estimate.open_above else "<", color=TEXT_COLOR)
        elif estimate.interval:
            low, high = estimate.interval[0], min(estimate.interval[1], limit)
            axes.plot([low, high], [row, row], color=TEXT_COLOR, linewidth=1.2)
            if estimate.interval[1] > limit:
                axes.plot(high, row, marker=CARETRIGHT, markersize=6, color=TEXT_COLOR)
        ends.append(high)
    _annotate_bars(axes, estimates, metric, METRICS[metric].title, ends)
    warnings = get_timing_warnings(estimates) if METRICS[metric].is_timed else []
    caption += " Error bars are 95% confidence intervals, with an arrowhead if clipped."
    return Plot(axes, title, " ".join([caption + selection_note, *warnings]))


def _create_bar_axes(count: int, legend: Sequence[tuple[str, Artist]]) -> Axes:
    axes = create_axes(_ROW_INCHES * (count + 0.2), legend, left=0.08)
    axes.set_ylim(count - 0.55, -0.75)
    axes.yaxis.set_visible(False)
    axes.spines["left"].set_visible(False)
    return axes


def _draw_bars(axes: Axes, spans: Mapping[int, tuple[float, float]], **style: Any) -> None:
    boxes = [
        [
            (x, row + side * _BAR_HALF_HEIGHT)
            for x, side in ((start, -1), (end, -1), (end, 1), (start, 1))
        ]
        for row, (start, end) in spans.items()
        if end > start
    ]
    axes.add_collection(PolyCollection(boxes, **style), autolim=False)


def _annotate_bars(
    axes: Axes,
    estimates: dict[CellResults, Estimate],
    metric: Metric,
    title: str,
    ends: list[float],
) -> None:
    max_value = max(ends) or 1
    for row, (cell, estimate) in enumerate(estimates.items()):
        label = f"{cell.label} (baseline)" if cell.baseline is cell else cell.label
        value = "not reached" if estimate.open_above else format_estimate(metric, estimate).text
        axes.text(0, row - _BAR_HALF_HEIGHT - 0.09, truncate_label(label))
        axes.text(
            ends[row] + 0.025 * max_value, row, value, va="center_baseline", color=MUTED_COLOR
        )
    axes.set_xlim(0, 1.24 * max_value)
    label_axis(axes.xaxis, title, metric, max_value)
