"""Plots how the value of each loss claim changes from one scale to the next."""

import math
from typing import Any, Final

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, NullLocator

from nexus_bench.analysis.claims import ClaimCase, ClaimResult, Verdict
from nexus_bench.analysis.study import Study
from nexus_bench.report.figures.claims import VERDICT_STYLES
from nexus_bench.report.figures.style import LIGHT_GRAY, MUTED_COLOR, PALETTE, Plot, create_axes
from nexus_bench.report.formatting import format_quantity

_HEIGHT_INCHES: Final = 2.8
_GROUP_WIDTH: Final = 0.3  # of the points at one scale, as a fraction of the distance to the next
_PERCENT_TICKS: Final = (-50, -20, -10, -5, -2, -1, 0, 1, 2, 5, 10, 20, 50, 100, 1000)


def plot_claims_by_scale(study: Study) -> Plot | None:
    """Plot the claims that ran at several scales, or return None if there is none."""
    all_claims = [claim for claim in study.claims if claim.lower_rungs]
    if not all_claims:
        return None
    colors = dict(zip(PALETTE, all_claims, strict=False))
    rungs = [rung for claim in colors.values() for rung in claim.complete_rungs]
    cases = sorted((rung.case_results[0].case for rung in rungs), key=lambda c: c.training_size)
    labels = {case.scale_key: _format_scale(case) for case in cases}
    positions = {scale: index for index, scale in enumerate(labels)}

    legend: list[tuple[str, Artist]] = [
        (claim.criterion.id, Line2D([], [], color=color)) for color, claim in colors.items()
    ]
    legend += [
        (verdict, Line2D([], [], ls="", **_get_marker_style(verdict, MUTED_COLOR)))
        for verdict in VERDICT_STYLES
        if any(rung.verdict == verdict for rung in rungs)
    ]
    axes = create_axes(_HEIGHT_INCHES, legend, left=0.72)
    axes.set_yscale("symlog", linthresh=2, linscale=0.8)
    axes.axhline(0, color=LIGHT_GRAY, linewidth=1)
    for index, (color, claim) in enumerate(colors.items()):
        offset = _GROUP_WIDTH * ((index + 0.5) / len(colors) - 0.5)
        points = {
            positions[rung.case_results[0].case.scale_key] + offset: rung
            for rung in claim.complete_rungs
        }
        _draw_trend(axes, points, color)

    low, high = axes.get_ylim()
    axes.set_yticks([tick for tick in _PERCENT_TICKS if low <= tick <= high])
    axes.yaxis.set_major_formatter(FuncFormatter(lambda y, _: f"{y:+g}%" if y else "0"))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.yaxis.grid(True)
    is_loss = all(claim.criterion.metric == "val_loss" for claim in colors.values())
    axes.set_ylabel("Change in validation loss" if is_loss else "Change in the claim's metric")
    axes.set_xticks(range(len(labels)), labels.values(), fontsize=8)
    axes.set_xlim(-0.4, len(labels) - 0.6)
    caption = (
        "Each claim's weakest case, relative to its baseline at the same scale. Vertical lines are "
        "95% confidence intervals. The axis is logarithmic beyond 2%."
    )
    if len(colors) < len(all_claims):
        caption += f" The first {len(colors)} of {len(all_claims)} claims are shown."
    return Plot(axes, "Loss claims by scale", caption)


def _get_marker_style(verdict: Verdict, color: str) -> dict[str, Any]:
    return {**VERDICT_STYLES[verdict], "color": color}


def _draw_trend(axes: Axes, rungs_by_position: dict[float, ClaimResult], color: str) -> None:
    percents = []
    for position, rung in rungs_by_position.items():
        ratio = rung.weakest_result.ratio
        percents.append(100 * (ratio.value - 1) if ratio else math.nan)  # a gap if it diverged
        if ratio and ratio.interval:
            ends = [100 * (end - 1) for end in ratio.interval]
            axes.plot([position] * 2, ends, color=color, linewidth=0.9, alpha=0.6)
        axes.plot(position, percents[-1], zorder=3, **_get_marker_style(rung.verdict, color))
    axes.plot(list(rungs_by_position), percents, color=color)


def _format_scale(case: ClaimCase) -> str:
    parameter_count = format_quantity("count", case.baseline.parameter_count or 0)
    return f"{format_quantity('count', case.token_count)} tokens\n{parameter_count} parameters"
