"""Plots one metric by commit, with its changes and gaps."""

from collections.abc import Sequence

from matplotlib.artist import Artist
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from nexus_bench.analysis.history.result import History
from nexus_bench.analysis.history.series import Trend
from nexus_bench.report.figures.style import (
    LIGHT_GRAY,
    MUTED_COLOR,
    Plot,
    assign_styles,
    create_axes,
    label_axis,
    truncate_label,
)

_CHANGE_COLORS = {True: "#c0392b", False: "#1a7f5a"}  # by whether it is a regression
_MAX_LEGEND_CHANGES = 8
_MAX_SUBJECT_LENGTH = 38
_MAX_MARKED_POINTS = 100


def plot_history(history: History, trends: Sequence[Trend], title: str) -> Plot:
    """Plot `trends`, which share a metric and are no more than the palette has colors."""
    commits, styles = history.commits, assign_styles([trend.series for trend in trends])
    spans = _list_spans(trends)
    legend: list[tuple[str, Artist]] = [
        (series.cell, Line2D([], [], **style)) for series, style in styles.items()
    ]
    for number, (before, after, is_regression) in enumerate(spans[:_MAX_LEGEND_CHANGES], 1):
        first, last = commits[before], commits[after]
        label = f"{last.id[:7]} {truncate_label(last.subject, _MAX_SUBJECT_LENGTH)}"
        if after - before > 1:
            label = f"{first.id[:7]}..{last.id[:7]} ({after - before} commits)"
        label = f"{number}. {'Worse' if is_regression else 'Better'}: {label}"
        legend.append((label, Patch(color=_CHANGE_COLORS[is_regression], alpha=0.3)))
    if history.gaps:
        legend.append(("No results", Patch(color=LIGHT_GRAY, alpha=0.6)))
    axes = create_axes(2.0, legend, left=0.7)

    for series, style in styles.items():
        positions = [point.position for point in series.points]
        estimates = [series.estimate_value(point) for point in series.points]
        size = 3 if len(positions) <= _MAX_MARKED_POINTS else 0
        axes.plot(positions, [e.value for e in estimates], markersize=size, linewidth=1, **style)
        lows, highs = zip(*(e.interval or (e.value, e.value) for e in estimates), strict=True)
        axes.fill_between(positions, lows, highs, color=style["color"], alpha=0.15, linewidth=0)
    for number, (before, after, is_regression) in enumerate(spans, 1):
        color = _CHANGE_COLORS[is_regression]
        axes.axvspan(before + 0.5, after + 0.5, color=color, alpha=0.18, linewidth=0.5)
        if number <= _MAX_LEGEND_CHANGES:
            location = (before + after + 1) / 2, 0.99 if number % 2 else 0.92
            coordinates = axes.get_xaxis_transform()
            axes.text(*location, str(number), transform=coordinates, ha="center", va="top")
    gaps = [(gap.start - 0.5, len(gap)) for gap in history.list_gap_ranges()]
    axes.broken_barh(
        gaps, (0, 1), transform=axes.get_xaxis_transform(), facecolor=LIGHT_GRAY, alpha=0.6
    )

    axes.margins(y=0.15)
    axes.set_xlim(-0.5, len(commits) - 0.5)
    ticks = MaxNLocator(4, integer=True).tick_values(0, len(commits) - 1)
    shown = [int(tick) for tick in ticks if 0 <= tick < len(commits)]
    axes.set_xticks(shown, [commits[position].id[:7] for position in shown])
    axes.set_xlabel("Commit, oldest first", color=MUTED_COLOR)
    label_axis(axes.yaxis, title, trends[0].series.metric, axes.get_ylim()[1])
    unlisted = len(spans) - _MAX_LEGEND_CHANGES
    return Plot(axes, title, f"The table lists {unlisted} more changes." if unlisted > 0 else "")


def _list_spans(trends: Sequence[Trend]) -> list[tuple[int, int, bool]]:
    """Return each change's positions and direction, with the cells' overlapping ranges merged."""
    spans: list[tuple[int, int, bool]] = []
    changes = {(c.before, c.after, c.is_regression) for trend in trends for c in trend.changes}
    for before, after, is_regression in sorted(changes):
        for index, (start, end, direction) in enumerate(spans):
            if direction == is_regression and before < end and min(end - start, after - before) > 1:
                spans[index] = start, max(end, after), direction
                break
        else:
            spans.append((before, after, is_regression))
    return spans
