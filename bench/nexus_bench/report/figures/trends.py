"""Plots each recipe's loss ratio and speed-up over its baseline, against tokens or parameters."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Final, Literal

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.markers import CARETDOWNBASE, CARETUPBASE
from matplotlib.ticker import FuncFormatter, NullLocator
from matplotlib.transforms import ScaledTranslation

from nexus_bench.analysis.cell import CellResults
from nexus_bench.analysis.completeness import describe_incomplete_replicates
from nexus_bench.analysis.intervals import Estimate, RelativeChange
from nexus_bench.analysis.metrics import estimate_metric_ratio
from nexus_bench.analysis.scales import group_cells_by_recipe
from nexus_bench.analysis.study import Study
from nexus_bench.records.metrics import Metric
from nexus_bench.records.scale import Scale
from nexus_bench.report.cell_names import get_common_label
from nexus_bench.report.figures.style import (
    MUTED_COLOR,
    PALETTE,
    ArtistStyle,
    Plot,
    assign_styles,
    create_axes,
    mark_clipped_interval,
)
from nexus_bench.report.formatting import MULTIPLICATION_SIGN, format_quantity

Dimension = Literal["tokens", "parameters"]
_Series = dict[CellResults, Estimate]

_HEIGHT_INCHES: Final = 2.6
_OFFSET_INCHES: Final = 0.04  # between the points of two recipes, so that error bars stay apart
_MAX_TICKS: Final = 8
_IS_SAME: Final[dict[Dimension, Callable[[Scale, Scale], bool]]] = {
    "tokens": Scale.has_same_length,
    "parameters": Scale.has_same_model_size,
}


def plot_loss_ratio(study: Study, dimension: Dimension) -> Plot | None:
    caption = (
        "Each recipe's final loss over that of its baseline at the same scale. Lower is better."
    )
    return _plot_trend(study, "val_loss", dimension, "Loss ratio", caption)


def plot_speedup(study: Study, dimension: Dimension) -> Plot | None:
    caption = (
        "The baseline's training time over each recipe's time to the same loss, at the same scale. "
        "Higher is better. An arrowhead marks a bound. Emulated or contended times are omitted."
    )
    return _plot_trend(study, "seconds_to_target", dimension, "Speed-up", caption)


def _plot_trend(
    study: Study, metric: Metric, dimension: Dimension, title: str, caption: str
) -> Plot | None:
    all_series = [
        {cell: ratio for cell in line if (ratio := _estimate_ratio(cell, metric))}
        for recipe in group_cells_by_recipe(study.matrix_cells)
        for line in _split_into_lines(recipe, dimension)
    ]
    if not any(len(series) > 1 for series in all_series):
        return None
    styles = assign_styles([index for index, series in enumerate(all_series) if series])
    legend = [
        (get_common_label(list(all_series[index])), Line2D([], [], **style))
        for index, style in styles.items()
    ]
    axes = create_axes(_HEIGHT_INCHES, legend, left=0.72)
    axes.set_xscale("log")
    axes.axhline(1, color=MUTED_COLOR, linewidth=1, linestyle="--")
    _configure_axes(axes, [all_series[index] for index in styles], dimension, title)
    for position, (index, style) in enumerate(styles.items()):
        offset_inches = _OFFSET_INCHES * (position - (len(styles) - 1) / 2)
        _draw_series(axes, all_series[index], dimension, style, offset_inches)
    caption += " Error bars are 95% confidence intervals, with an arrowhead if clipped."
    if (series_count := sum(map(bool, all_series))) > len(PALETTE):
        caption += f" The first {len(PALETTE)} of {series_count} lines are shown."
    return Plot(axes, f"{title} by {dimension}", caption)


def _estimate_ratio(cell: CellResults, metric: Metric) -> Estimate | None:
    """Return the loss ratio, or the inverse of the time ratio, if all of its runs are usable."""
    assert cell.baseline is not None
    sides = cell, cell.baseline
    ratio = estimate_metric_ratio(*sides, metric)
    if not isinstance(ratio, Estimate) or isinstance(ratio, RelativeChange):
        return None
    if any(describe_incomplete_replicates(side, metric) for side in sides):
        return None
    if metric == "val_loss":
        return ratio
    return None if any(side.required_hardware for side in sides) else ratio.invert()


def _split_into_lines(recipe: list[CellResults], dimension: Dimension) -> list[list[CellResults]]:
    """Return one line for a ladder, and for a grid one line per value of the other dimension."""
    is_same = _IS_SAME[dimension]
    if all(sum(is_same(cell.scale, other.scale) for other in recipe) == 1 for cell in recipe):
        return [recipe]
    is_same_otherwise = _IS_SAME["parameters" if dimension == "tokens" else "tokens"]
    lines: dict[tuple[CellResults, int], list[CellResults]] = defaultdict(list)
    for cell in recipe:
        first = next(other for other in recipe if is_same_otherwise(other.scale, cell.scale))
        lines[first, cell.scale.seq_len].append(cell)
    return list(lines.values())


def _get_x(cell: CellResults, dimension: Dimension) -> int:
    """Return the baseline's value, so that all recipes at one scale share a position."""
    scale = (cell.baseline or cell).scale
    return max(1, scale.token_count if dimension == "tokens" else scale.parameter_count)


def _draw_series(
    axes: Axes, series: _Series, dimension: Dimension, style: ArtistStyle, offset_inches: float
) -> None:
    offset = ScaledTranslation(offset_inches, 0, axes.figure.dpi_scale_trans)
    shared: ArtistStyle = {"color": style["color"], "transform": axes.transData + offset}
    points = sorted(
        ((_get_x(cell, dimension), ratio) for cell, ratio in series.items()), key=lambda p: p[0]
    )
    axes.plot([x for x, _ in points], [ratio.value for _, ratio in points], **shared)
    for x, ratio in points:
        if ratio.is_bound:
            arrow = CARETUPBASE if ratio.open_above else CARETDOWNBASE
            axes.plot(x, ratio.value, marker=arrow, markersize=9, **shared)
            continue
        axes.plot(x, ratio.value, marker=style["marker"], **shared)
        if ratio.interval:
            axes.plot([x, x], ratio.interval, linewidth=1, **shared)
            mark_clipped_interval(axes, ratio.interval, x, is_vertical=True, **shared)


def _configure_axes(
    axes: Axes, all_series: list[_Series], dimension: Dimension, title: str
) -> None:
    xs = sorted({_get_x(cell, dimension) for series in all_series for cell in series})
    margin = (xs[-1] / xs[0]) ** 0.08
    axes.set_xlim(xs[0] / margin, xs[-1] * margin)
    axes.set_xticks(xs[:: math.ceil(len(xs) / _MAX_TICKS)])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: format_quantity("count", x)))

    ratios = [ratio for series in all_series for ratio in series.values()]
    values = [1, *(ratio.value for ratio in ratios)]
    ends = [end for ratio in ratios if not ratio.is_bound for end in ratio.interval or ()]
    # Error bars are clipped, so that one wide interval does not flatten every line.
    spread = max(max(values) - min(values), 0.01)
    low = max(min(values + ends), min(values) - spread, 0)
    high = min(max(values + ends), max(values) + spread)
    axes.set_ylim(low - 0.08 * spread, high + 0.08 * spread)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda y, _: f"{y:g}{MULTIPLICATION_SIGN}"))
    axes.set(xlabel=dimension.capitalize(), ylabel=title)
    axes.grid(True)
