"""Plots memory against loss, time and FLOPs, with the Pareto front and the budget."""

import json
import math
from typing import Final

from matplotlib.artist import Artist
from matplotlib.lines import Line2D

from nexus_bench.analysis.cell import CellResults
from nexus_bench.analysis.ranking import rank_cells, sort_by_metric
from nexus_bench.analysis.scales import group_cells_by_scale
from nexus_bench.analysis.study import Study
from nexus_bench.analysis.warnings import get_timing_warnings
from nexus_bench.records.metrics import METRICS, Metric
from nexus_bench.report.figures.style import (
    MUTED_COLOR,
    PALETTE,
    TEXT_COLOR,
    ArtistStyle,
    Plot,
    assign_styles,
    create_axes,
    label_axis,
    select_styled_series,
)
from nexus_bench.report.formatting import format_quantity, get_metric_title

_HEIGHT_INCHES: Final = 2.6
_GRAY: Final = "#9aa3b0"  # of the front and unlabeled cells; also visible in the dark theme
_RING_STYLE: Final[ArtistStyle] = {
    "linestyle": "",
    "marker": "o",
    "markersize": 13,
    "fillstyle": "none",
    "color": TEXT_COLOR,
}


def plot_memory_by_target(study: Study) -> Plot | None:
    return _plot_tradeoff(study, "peak_bytes", "seconds_to_target", "Memory vs time to target")


def plot_memory_by_loss(study: Study) -> Plot | None:
    return _plot_tradeoff(study, "peak_bytes", "val_loss", "Memory vs loss")


def plot_memory_by_time(study: Study) -> Plot | None:
    return _plot_tradeoff(study, "peak_bytes", "step_s", "Memory vs time")


def plot_memory_by_recomputation(study: Study) -> Plot | None:
    policies = {json.dumps(cell.entry.settings.get("checkpointing")) for cell in study.matrix_cells}
    if len(policies) < 2:
        return None
    return _plot_tradeoff(study, "activation_bytes", "flops", "Memory vs recomputation")


def _plot_tradeoff(study: Study, size: Metric, cost: Metric, title: str) -> Plot | None:
    # Cells that claims added are omitted, because another scale would stretch the axes.
    sizes, costs = (sort_by_metric(study.matrix_cells, metric) for metric in (size, cost))
    points = {
        cell: (sizes[cell].value, costs[cell].value)
        for cell in sizes
        if cell in costs and not costs[cell].open_above
    }
    if len(points) < 2 or METRICS[cost].measure not in study.measures:
        return None
    hollow = {cell for cell in points if METRICS[cost].is_timed and cell.required_hardware}
    rankable = rank_cells(list(points), cost).cells
    recommended = [r.cell for r in study.recommendations[:1] if r.cell in points]
    budget = study.budget if size == "peak_bytes" else None

    def get_fill_style(cell: CellResults) -> str:
        return "none" if cell in hollow else "full"

    front = _find_pareto_front({cell: points[cell] for cell in rankable})
    caption = "Lower left is better. The step line is the Pareto front."
    if len(group_cells_by_scale(points)) > 1:
        caption += " It joins the cells of one scale."
    labeled = select_styled_series(study.cells, [cell for cell in study.cells if cell in points])
    if len(labeled) > len(PALETTE):
        labeled = list(dict.fromkeys([study.first_baseline, *recommended, *front]))
        caption += f" Of {len(points)} cells, a baseline, the recommended one and "
        caption += "the front" if len(labeled) <= len(PALETTE) else "the start of the front"
        caption += " are labeled."
    if hollow:
        caption += " Hollow: emulated, or ranks on a shared processor."
    if METRICS[cost].is_timed:
        caption = " ".join([caption, *get_timing_warnings(points)])
    styles: dict[CellResults, ArtistStyle] = {
        cell: style | {"linestyle": "", "markersize": 7, "fillstyle": get_fill_style(cell)}
        for cell, style in assign_styles(labeled).items()
        if cell in points
    }
    budget_style: ArtistStyle = {"color": MUTED_COLOR, "linewidth": 1, "linestyle": "--"}
    legend: list[tuple[str, Artist]] = [
        (cell.label, Line2D([], [], **style)) for cell, style in styles.items()
    ]
    if recommended:
        ring_style: ArtistStyle = _RING_STYLE | {"markersize": 10}
        legend.append(("recommended", Line2D([], [], **ring_style)))
    if budget:
        label = f"budget: {format_quantity('bytes', budget)}"
        legend.append((label, Line2D([], [], **budget_style)))
    axes = create_axes(_HEIGHT_INCHES, legend)

    for fill in ("full", "none"):
        unlabeled = [
            point
            for cell, point in points.items()
            if cell not in styles and get_fill_style(cell) == fill
        ]
        axes.plot(
            *zip(*unlabeled, strict=True), ls="", marker="o", ms=4, color=_GRAY, fillstyle=fill
        )
    axes.plot(*zip(*map(points.__getitem__, front), strict=True), color=_GRAY, ds="steps-post")
    for cell, style in styles.items():
        if not costs[cell].is_bound and (interval := costs[cell].interval):
            axes.plot([sizes[cell].value] * 2, interval, color=style["color"], linewidth=1)
        axes.plot(*points[cell], **style)
    for cell in recommended:
        axes.plot(*points[cell], **_RING_STYLE)
    if budget:
        axes.axvline(budget, **budget_style)
    axes.margins(0.08)
    axes.autoscale_view()
    # The axis starts at zero, so that a difference of a few bytes is not magnified.
    axes.set_xlim(0, 1.08 * max(budget or 1, *(size_bytes for size_bytes, _ in points.values())))
    label_axis(axes.xaxis, METRICS[size].title, size, axes.get_xlim()[1])
    label_axis(axes.yaxis, get_metric_title(cost, points), cost, axes.get_ylim()[1])
    return Plot(axes, title, caption)


def _find_pareto_front(points: dict[CellResults, tuple[float, float]]) -> list[CellResults]:
    """Return the non-dominated cells, in order of increasing memory."""
    front, min_cost = [], math.inf
    for cell in sorted(points, key=points.__getitem__):
        if points[cell][1] < min_cost:
            front.append(cell)
            min_cost = points[cell][1]
    return front
