"""Draws reports/verdicts.svg: the report's three claim plots, side by side."""

from typing import Final

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from nexus_bench.analysis.claims import MIN_SCALES, ClaimResult
from nexus_bench.records.record import Basis
from nexus_bench.report.figures.claims import (
    FEW_SCALES_MARKER,
    ClaimCategory,
    build_claim_legend,
    draw_claims,
    format_claim_label,
    select_claim_rows,
)
from nexus_bench.report.figures.style import Plot, render_svg, use_plot_style

_TITLES: Final[dict[ClaimCategory, str]] = {
    "bytes": "Memory and traffic",
    "time": "Time",
    "loss": "Quality",
}
_BASIS_MARKERS: Final[dict[Basis | None, str]] = {"emulated": " *", "estimated": " \N{DAGGER}"}
_WIDTH_INCHES: Final = 11
_ROW_INCHES: Final = 0.185
_MARGIN_INCHES: Final = 1.1


def render_verdicts_svg(claims: list[ClaimResult]) -> bytes:
    panels = {topic: rows for topic in _TITLES if (rows := select_claim_rows(claims, topic))}
    height = _MARGIN_INCHES + _ROW_INCHES * max(map(len, panels.values()))
    with use_plot_style():
        figure = Figure(figsize=(_WIDTH_INCHES, height), layout="constrained")
        for index, (topic, rows) in enumerate(panels.items(), start=1):
            axes = figure.add_subplot(1, len(panels), index)
            draw_claims(axes, topic, rows)
            names = [
                format_claim_label(claim) + _BASIS_MARKERS.get(claim.weakest_result.basis, "")
                for claim, _ in rows
            ]
            axes.set_yticks(range(len(rows)), names)
            axes.tick_params("x", labelsize=7.5)
            axes.set_title(_TITLES[topic], fontsize=10, fontweight="bold")
        handles = dict(build_claim_legend([row for rows in panels.values() for row in rows]))
        markers = [f"{marker} {basis}" for basis, marker in _BASIS_MARKERS.items()]
        markers.append(f" {FEW_SCALES_MARKER} fewer than {MIN_SCALES} scales")
        handles["  ".join(markers)] = Patch(visible=False)
        figure.legend(
            handles.values(),
            handles,
            loc="outside lower center",
            ncols=len(handles),
            frameon=False,
            fontsize=8,
            columnspacing=1,
        )
        return render_svg(Plot(axes, "", ""))
