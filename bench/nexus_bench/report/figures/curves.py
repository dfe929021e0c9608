"""Plots validation loss against tokens, time and learning rate."""

from collections import defaultdict
from itertools import groupby
from operator import itemgetter
from statistics import fmean, median
from typing import Final

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from nexus_bench.analysis.cell import CellResults
from nexus_bench.analysis.intervals import Estimate
from nexus_bench.analysis.loading import SearchResult
from nexus_bench.analysis.ranking import sort_by_metric
from nexus_bench.analysis.study import Study
from nexus_bench.analysis.warnings import get_loss_warnings, get_timing_warnings
from nexus_bench.records.record import Convergence
from nexus_bench.report.figures.style import (
    LIGHT_GRAY,
    PALETTE,
    ArtistStyle,
    Plot,
    assign_styles,
    create_axes,
    label_axis,
    select_styled_series,
)
from nexus_bench.report.formatting import are_all_contrastive, get_metric_title

_HEIGHT_INCHES: Final = 2.6
_MAX_HIGHLIGHTS: Final = 6
# The y-axis ignores this initial fraction of steps, whose steep descent would flatten the rest.
_CROPPED_STEP_FRACTION: Final = 0.15

_Points = list[tuple[float, float]]


def plot_loss_by_tokens(study: Study) -> Plot | None:
    x_per_step = {cell: float(cell.entry.tokens_per_step) for cell in study.cells}
    caption = "Lines are means over seeds, and bands span the minimum to the maximum."
    return _plot_loss_curves(study, x_per_step, "tokens", _build_title(study, "tokens"), caption)


def plot_loss_by_time(study: Study) -> Plot | None:
    x_per_step = {cell: step.value for cell, step in sort_by_metric(study.cells, "step_s").items()}
    caption = "Time is the step count multiplied by the steady-state step time."
    if any(cell.required_hardware and cell.training_runs for cell in x_per_step):
        caption += " Dashed: emulated, or ranks on a shared processor."
    return _plot_loss_curves(
        study,
        x_per_step,
        "seconds",
        _build_title(study, "time"),
        " ".join([caption, *get_timing_warnings(x_per_step)]),
    )


def plot_loss_by_lr(study: Study) -> Plot | None:
    searches = [
        search
        for search in study.searches
        if any(trial.loss is not None for trial in search.trials)
    ]
    if not searches:
        return None
    exceeds_palette = len(searches) > len(PALETTE)
    shown = (
        sorted(searches, key=lambda search: not search.is_at_boundary)[:_MAX_HIGHLIGHTS]
        if exceeds_palette
        else searches
    )
    names = [search.cells[0] for search in shown]
    # If every cell has its own color, a search uses the color of its first cell.
    has_cell_colors = len(study.cells) <= len(PALETTE)
    styles = assign_styles([cell.label for cell in study.cells] if has_cell_colors else names)
    axes = create_axes(
        _HEIGHT_INCHES,
        [
            (_get_search_label(search), Line2D([], [], **styles[search.cells[0]]))
            for search in shown
        ],
    )
    axes.set_xscale("log")
    _draw_background_lines(
        axes, [_get_lr_curve(search) for search in searches if search.cells[0] not in names]
    )
    for search in shown:
        _plot_search(axes, search, styles[search.cells[0]])
    losses = [
        trial.loss for search in searches for trial in search.trials if trial.loss is not None
    ]
    _configure_loss_axis(axes, study, min(losses), min(max(losses), 2 * abs(median(losses))))
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(LogLocator(subs=(1,) if high / low > 500 else (1, 3)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda lr, _: f"{lr:g}"))
    axes.set_xlabel("Learning rate")
    axes.xaxis.grid(True)
    caption = (
        "A line joins a search's best trial at each learning rate, and a ring marks the selected "
        "one. A cross at the top marks a trial without a loss."
    )
    if any(search.option_paths for search in shown):
        caption += " Faint points are worse trials with other options."
    if any(len(search.cells) > 1 for search in shown):
        caption += " A search that several cells share is named after the first."
    if exceeds_palette:
        caption += f" {len(shown)} of {len(searches)} searches are labeled, boundary optima first."
    return Plot(axes, _build_title(study, "learning rate"), caption)


def _plot_loss_curves(
    study: Study, x_per_step: dict[CellResults, float], quantity: str, title: str, caption: str
) -> Plot | None:
    cells = [
        cell for cell in x_per_step if any(map(_get_losses_by_step, cell.training_runs.values()))
    ]
    if not cells:
        return None
    labeled = select_styled_series(study.cells, cells)
    if len(labeled) > len(PALETTE):
        labeled = _select_highlights(study, sort_by_metric(cells, "val_loss"))
        caption += f" Of {len(cells)} cells, the lowest losses and a baseline are labeled."
    styles = {cell: style for cell, style in assign_styles(labeled).items() if cell in cells}
    for cell, style in styles.items():
        style["linestyle"] = "--" if quantity == "seconds" and cell.required_hardware else "-"
    axes = create_axes(
        _HEIGHT_INCHES, [(cell.label, Line2D([], [], **style)) for cell, style in styles.items()]
    )

    bands = {cell: _collect_seed_losses(cell) for cell in cells}
    means = {
        cell: [(step * x_per_step[cell], fmean(losses)) for step, losses in band.items()]
        for cell, band in bands.items()
    }
    _draw_background_lines(axes, [points for cell, points in means.items() if cell not in styles])
    for cell, style in styles.items():
        if means[cell]:
            xs, ys = zip(*means[cell], strict=True)
            lows, highs = (list(map(end, bands[cell].values())) for end in (min, max))
            axes.fill_between(xs, lows, highs, color=style["color"], alpha=0.18, linewidth=0)
            axes.plot(xs, ys, markevery=slice(None, None, -max(1, len(xs) // 4)), **style)

    late_losses = [
        loss
        for cell, band in bands.items()
        for step, losses in band.items()
        if step >= _CROPPED_STEP_FRACTION * cell.steps
        for loss in losses
    ] or [
        loss
        for cell in cells
        for run in cell.training_runs.values()
        for loss in _get_losses_by_step(run).values()
    ]
    _configure_loss_axis(
        axes, study, min(late_losses), min(max(late_losses), 2 * abs(median(late_losses)))
    )
    if _plot_diverged(axes, {cell: x_per_step[cell] for cell in cells}, styles):
        caption += " A seed that diverged is dotted, and ends in a cross."
    max_x = max(cell.steps * x_per_step[cell] for cell in cells)
    axes.set_xlim(0, 1.02 * max_x)
    label_axis(axes.xaxis, "Tokens" if quantity == "tokens" else "Time", quantity, max_x)
    return Plot(axes, title, " ".join([caption, *get_loss_warnings(cells)]))


def _build_title(study: Study, x_quantity: str) -> str:
    return f"{'Miss rate' if are_all_contrastive(study.cells) else 'Loss'} by {x_quantity}"


def _select_highlights(study: Study, by_loss: dict[CellResults, Estimate]) -> list[CellResults]:
    return list(dict.fromkeys([study.first_baseline, *by_loss]))[:_MAX_HIGHLIGHTS]


def _get_losses_by_step(training: Convergence) -> dict[int, float]:
    return {point.step: point.val_loss for point in training.curve if point.val_loss is not None}


def _collect_seed_losses(cell: CellResults) -> dict[int, list[float]]:
    """Return the validation losses at each step, for the seeds that finished."""
    band = defaultdict(list)
    for seed in cell.losses:
        for step, loss in _get_losses_by_step(cell.training_runs[seed]).items():
            band[step].append(loss)
    return dict(sorted(band.items()))


def _draw_background_lines(axes: Axes, lines: list[_Points]) -> None:
    if drawable := [np.array(points) for points in lines if points]:
        axes.add_collection(LineCollection(drawable, colors=LIGHT_GRAY, linewidths=0.6, zorder=1))


def _configure_loss_axis(axes: Axes, study: Study, low: float, high: float) -> None:
    margin = 0.05 * (high - low if high > low else abs(low) or 1)
    axes.set_ylim(low - margin, high + margin)
    label_axis(axes.yaxis, get_metric_title("val_loss", study.cells), "val_loss", high)


def _plot_diverged(
    axes: Axes, x_per_step: dict[CellResults, float], styles: dict[CellResults, ArtistStyle]
) -> bool:
    """Plot diverged seeds as dotted lines, and return whether there are any."""
    lines, colors = [], []
    for cell, size in x_per_step.items():
        for seed, run in cell.training_runs.items():
            if seed not in cell.losses and (losses := _get_losses_by_step(run)):
                lines.append(np.array([(step * size, loss) for step, loss in losses.items()]))
                colors.append(styles[cell]["color"] if cell in styles else LIGHT_GRAY)
    if lines:
        dotted = LineCollection(lines, colors=colors, linestyles=":", linewidths=1.1)
        axes.add_collection(dotted, autolim=False)
        xs, ys = np.transpose([line[-1] for line in lines])
        axes.scatter(xs, np.clip(ys, *axes.get_ylim()), 49, colors, marker="x", clip_on=False)
    return bool(lines)


def _get_search_label(search: SearchResult) -> str:
    others = f" ({len(search.cells)} cells)" if len(search.cells) > 1 else ""
    suffix = " (at the boundary)" if search.best and search.is_at_boundary else ""
    return f"{search.cells[0]}{others}{suffix}"


def _get_lr_curve(search: SearchResult) -> _Points:
    """Return the lowest loss at each learning rate, over all other options."""
    points = sorted((trial.lr, trial.loss) for trial in search.trials if trial.loss is not None)
    return [next(group) for _, group in groupby(points, key=itemgetter(0))]


def _plot_search(axes: Axes, search: SearchResult, style: ArtistStyle) -> None:
    color = style["color"]
    axes.plot(*zip(*_get_lr_curve(search), strict=True), **style)
    points = [(trial.lr, trial.loss) for trial in search.trials if trial.loss is not None]
    axes.plot(*zip(*points, strict=True), linestyle="", markersize=3, alpha=0.35, **style)
    if failed_lrs := [trial.lr for trial in search.trials if trial.record and trial.loss is None]:
        top = axes.get_xaxis_transform()
        axes.plot(
            failed_lrs, [1] * len(failed_lrs), "x", color=color, ms=7, transform=top, clip_on=False
        )
    if search.best and search.best.loss is not None:
        axes.plot(search.best.lr, search.best.loss, "o", ms=11, mfc="none", color=color)
