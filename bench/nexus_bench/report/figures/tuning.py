"""Plots the effect of each tuned option other than the learning rate, one panel per option."""

import math
from typing import Any, Final

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, NullLocator

from nexus_bench.analysis.loading import SearchResult
from nexus_bench.analysis.study import Study
from nexus_bench.records.search_range import SearchRange
from nexus_bench.report.figures.style import (
    LIGHT_GRAY,
    Plot,
    assign_styles,
    create_axes,
    truncate_label,
)
from nexus_bench.report.formatting import format_setting

_PANEL_INCHES: Final = 1.15
_GAP_INCHES: Final = 0.55
_MAX_PANELS: Final = 12
_MAX_EXCESS: Final = 0.2  # larger ones are drawn at the top, so that small ones stay visible


def plot_loss_by_option(study: Study) -> Plot | None:
    searches = [search for search in study.searches if search.best and search.option_paths]
    paths = list(dict.fromkeys(path for search in searches for path in search.option_paths))
    if not paths:
        return None
    caption = (
        "Each point is a trial's loss above the best of its search, so the other options vary "
        "too. A ring marks the selected value. Trials that diverged or were more than "
        f"{_MAX_EXCESS:.0%} worse are at the top. Larger scales have the color of the smallest."
    )
    if len(paths) > _MAX_PANELS:
        caption += f" {_MAX_PANELS} of {len(paths)} options are shown; trials.csv has all."
        del paths[_MAX_PANELS:]
    parents = {search.cells[0]: search.warm_start for search in searches}
    roots = {label: _find_root(label, parents) for label in parents}
    styles = assign_styles(list(dict.fromkeys(roots.values())))
    column_count = min(2, len(paths))
    row_count = math.ceil(len(paths) / column_count)
    height = row_count * (_PANEL_INCHES + _GAP_INCHES) - _GAP_INCHES
    legend = [(label, Line2D([], [], linestyle="", **style)) for label, style in styles.items()]
    axes = create_axes(height, legend, left=0.7)
    axes.set_axis_off()
    for index, path in enumerate(paths):
        row, column = divmod(index, column_count)
        bottom = (row_count - 1 - row) * (_PANEL_INCHES + _GAP_INCHES)
        width = 1 if column_count == 1 else 0.42
        panel = axes.inset_axes((0.58 * column, bottom / height, width, _PANEL_INCHES / height))
        shown = [search for search in searches if path in search.option_paths]
        is_numeric = all(path in search.ranges for search in shown)
        for search in shown:
            style = styles.get(roots[search.cells[0]], {"color": LIGHT_GRAY, "marker": "."})
            _plot_trials(panel, search, path, is_numeric, style)
        if is_numeric:
            _configure_range_axis(panel, [search.ranges[path] for search in shown])
        panel.margins(x=0.1)
        panel.set_xlabel(truncate_label(path.removeprefix("optimizer."), 28))
        panel.set_ylabel("" if column else "Loss above best")
        panel.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{100 * value:.3g}%"))
        panel.grid(True)
    return Plot(axes, "Loss by tuned option", caption)


def _find_root(label: str, parents: dict[str, str | None]) -> str:
    """Return the search at the smallest scale that `label` descends from."""
    for _ in parents:  # bounded, in case a damaged manifest has a cycle
        label = parents.get(label) or label
    return label


def _plot_trials(
    panel: Axes, search: SearchResult, path: str, is_numeric: bool, style: dict[str, Any]
) -> None:
    assert search.best is not None
    best_loss = search.best.loss or 0.0

    def get_x(values: dict[str, Any]) -> Any:
        label = format_setting(values.get(path, "default"))
        return values[path] if is_numeric else truncate_label(label, 12)

    # Of the trials that differ only in the learning rate, the best shows the other options' effect.
    points: dict[str, tuple[Any, float]] = {}
    for trial in search.trials:
        loss = math.inf if trial.loss is None else trial.loss
        excess = min((loss - best_loss) / (abs(best_loss) or 1), _MAX_EXCESS)
        if excess < points.get(key := repr(trial.options), (None, math.inf))[1]:
            points[key] = get_x(trial.values), excess
    panel.plot(*zip(*points.values(), strict=True), linestyle="", ms=3, alpha=0.7, **style)
    panel.plot([get_x(search.best.values)], [0], "o", ms=8, mfc="none", color=style["color"])


def _configure_range_axis(panel: Axes, ranges: list[SearchRange]) -> None:
    """Span all `ranges`, on their scale if they share one."""
    scales = {dimension.scale for dimension in ranges}
    low, high = min(r.low for r in ranges), max(r.high for r in ranges)
    span = SearchRange(low=low, high=high, scale=scales.pop() if len(scales) == 1 else "linear")
    if span.scale != "linear":
        panel.set_xscale("log" if span.scale == "log" else "logit")
    middle = span.decode((span.encode(low) + span.encode(high)) / 2)
    panel.update_datalim([(low, 0), (high, 0)])
    panel.set_xticks([low, middle, high])
    panel.xaxis.set_minor_locator(NullLocator())
    panel.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
