"""Plots peak memory against the number of ranks or the sequence length, one line per recipe."""

import math
from collections import defaultdict
from typing import Final

from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, NullLocator

from nexus_bench.analysis.cell import CellResults
from nexus_bench.analysis.settings import serialize_settings
from nexus_bench.analysis.study import Study
from nexus_bench.records.metrics import METRICS
from nexus_bench.report.cell_names import get_common_label
from nexus_bench.report.figures.style import MUTED_COLOR, PALETTE, Plot, assign_styles, create_axes
from nexus_bench.report.formatting import format_quantity

_HEIGHT_INCHES: Final = 2.6


def plot_memory_by_ranks(study: Study) -> Plot | None:
    return _plot_memory_scaling(study, "parallelism.ranks", "Ranks", "Memory vs ranks")


def plot_memory_by_length(study: Study) -> Plot | None:
    return _plot_memory_scaling(
        study, "seq_len", "Sequence length (tokens)", "Memory vs sequence length"
    )


def _plot_memory_scaling(study: Study, path: str, x_label: str, title: str) -> Plot | None:
    groups: dict[str, dict[CellResults, int]] = defaultdict(dict)
    for cell in study.matrix_cells:
        if cell.memory:
            groups[serialize_settings(cell.settings | {path: None})][cell] = cell.memory.peak_bytes
    lines = {
        get_common_label(list(peaks)): sorted((cell.settings[path], y) for cell, y in peaks.items())
        for peaks in groups.values()
        if len({cell.settings.get(path) for cell in peaks}) > 1
    }
    if not lines:
        return None
    styles = assign_styles(list(lines))
    axes = create_axes(
        _HEIGHT_INCHES, [(name, Line2D([], [], **style)) for name, style in styles.items()], 0.9
    )
    for name, style in styles.items():
        axes.plot(*zip(*lines[name], strict=True), **style)
    caption = "The maximum over ranks. Both axes are logarithmic."
    if len(lines) > len(PALETTE):
        caption += f" The first {len(PALETTE)} of {len(lines)} recipes are shown."
    if budget := study.budget:
        axes.axhline(budget, color=MUTED_COLOR, linewidth=1, linestyle="--")
        caption += f" The dashed line is the budget of {format_quantity('bytes', budget)}."
    axes.set_xscale("log", base=2)
    axes.set_yscale("log", base=2)
    low, high = map(math.log2, axes.get_ylim())
    axes.set_ylim(2 ** math.floor(low), 2 ** math.ceil(high))  # so that a flat line has a tick
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}"))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: format_quantity("bytes", value)))
    for axis, label in ((axes.xaxis, x_label), (axes.yaxis, METRICS["peak_bytes"].title)):
        axis.set_minor_locator(NullLocator())
        axis.set_label_text(label)
        axis.grid(True)
    return Plot(axes, title, caption)
