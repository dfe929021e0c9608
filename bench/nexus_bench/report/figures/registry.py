"""The plot functions by file name, in report order. Each returns None if it has no data."""

from collections.abc import Callable
from functools import partial
from typing import Final

from nexus_bench.analysis.study import Study
from nexus_bench.report.document import RenderedFigure
from nexus_bench.report.figures import (
    bars,
    claim_trends,
    claims,
    curves,
    pareto,
    scaling,
    trends,
    tuning,
)
from nexus_bench.report.figures.style import Plot, render_pdf, render_svg, use_plot_style

_PlotFunctions = dict[str, Callable[[Study], Plot | None]]

CLAIM_PLOTS: Final[_PlotFunctions] = {
    "claims-bytes": partial(claims.plot_claims, category="bytes"),
    "claims-time": partial(claims.plot_claims, category="time"),
    "claims-loss": partial(claims.plot_claims, category="loss"),
    "claims-by-scale": claim_trends.plot_claims_by_scale,
}
TRADEOFF_PLOTS: Final[_PlotFunctions] = {
    "memory-by-target": pareto.plot_memory_by_target,
    "memory-by-loss": pareto.plot_memory_by_loss,
    "memory-by-time": pareto.plot_memory_by_time,
    "memory-by-recomputation": pareto.plot_memory_by_recomputation,
}
CELL_PLOTS: Final[_PlotFunctions] = {
    **TRADEOFF_PLOTS,
    "loss-ratio-by-tokens": partial(trends.plot_loss_ratio, dimension="tokens"),
    "loss-ratio-by-parameters": partial(trends.plot_loss_ratio, dimension="parameters"),
    "speedup-by-tokens": partial(trends.plot_speedup, dimension="tokens"),
    "speedup-by-parameters": partial(trends.plot_speedup, dimension="parameters"),
    "loss-by-tokens": curves.plot_loss_by_tokens,
    "loss-by-time": curves.plot_loss_by_time,
    "time-to-target": bars.plot_time_to_target,
    "memory": bars.plot_memory,
    "memory-by-ranks": scaling.plot_memory_by_ranks,
    "memory-by-length": scaling.plot_memory_by_length,
    "throughput": bars.plot_throughput,
    "communication": bars.plot_communication,
    "loss-by-rate": curves.plot_loss_by_lr,
    "loss-by-option": tuning.plot_loss_by_option,
}


def render_figures(study: Study) -> list[RenderedFigure]:
    """Render every figure for which `study` has data."""
    with use_plot_style():
        return [
            RenderedFigure(name, plot.title, plot.caption, render_svg(plot), render_pdf(plot))
            for plot_functions, data in ((CLAIM_PLOTS, study), (CELL_PLOTS, study.at_matrix_scale))
            for name, plot_function in plot_functions.items()
            if (plot := plot_function(data))
        ]
