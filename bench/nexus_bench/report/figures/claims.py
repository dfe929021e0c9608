"""Forest plots of claims: each confidence interval over the range that the claim requires."""

import math
from collections.abc import Callable, Iterable
from typing import Final, Literal

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, NullLocator

from nexus_bench.analysis.claims import MIN_SCALES, ClaimResult, Verdict, get_claim_limits
from nexus_bench.analysis.intervals import Estimate
from nexus_bench.analysis.study import Study
from nexus_bench.records.metrics import METRICS, Metric
from nexus_bench.report.figures.style import (
    LIGHT_GRAY,
    MUTED_COLOR,
    PALETTE,
    TEXT_COLOR,
    ArtistStyle,
    Plot,
    create_axes,
    mark_clipped_interval,
    truncate_label,
)
from nexus_bench.report.formatting import MULTIPLICATION_SIGN

ClaimCategory = Literal["bytes", "time", "loss"]
ClaimRows = list[tuple[ClaimResult, Estimate]]

_MIN_CLAIMS: Final = 4  # the table is enough for fewer
_MAX_CLAIMS: Final = 32
_ROW_INCHES: Final = 0.165
_NAME_INCHES: Final = 1.85
_NAME_LENGTH: Final = 28
_INTERVAL_CAPTION: Final = "Lines are 95% confidence intervals, with an arrowhead if clipped."
_CAPTIONS: Final[dict[ClaimCategory, str]] = {
    "bytes": "Byte counts are exact.",
    "time": _INTERVAL_CAPTION,
    "loss": f"{_INTERVAL_CAPTION} The axis is logarithmic beyond 1%.",
}
_REQUIRED_RANGE_STYLE: Final[ArtistStyle] = {
    "facecolor": "#d9e8f4",
    "edgecolor": "#b4d0e6",
    "linewidth": 0.6,
}
FEW_SCALES_MARKER: Final = "\N{DOUBLE DAGGER}"
VERDICT_STYLES: Final[dict[Verdict, ArtistStyle]] = {
    "refuted": {"color": PALETTE[5], "marker": "X", "ms": 6.5, "mew": 0},
    "scale-dependent": {"color": PALETTE[3], "marker": "s", "ms": 4.5},
    "inconclusive": {"color": "#7a5c00", "marker": "D", "ms": 4, "mfc": "white"},
    "confirmed": {"color": PALETTE[0], "marker": "o", "ms": 4.5},
    # It has a value if it needs a GPU and ran on a CPU.
    "not measured": {"color": MUTED_COLOR, "marker": "o", "ms": 4, "mfc": "white"},
}


def plot_claims(study: Study, category: ClaimCategory) -> Plot | None:
    """Plot the claims in `category`, or return None if there are too few."""
    rows = select_claim_rows(study.current_claims, category)
    if len(rows) < _MIN_CLAIMS:
        return None
    caption = f"{_CAPTIONS[category]} Each claim shows its weakest case."
    if any(claim.has_too_few_scales for claim, _ in rows):
        caption += f" {FEW_SCALES_MARKER} It ran at fewer than {MIN_SCALES} scales."
    if len(rows) > _MAX_CLAIMS:
        caption += f" The first {_MAX_CLAIMS} of {len(rows)} claims are shown."
    rows = rows[:_MAX_CLAIMS]
    axes = create_axes(_ROW_INCHES * len(rows), build_claim_legend(rows), _NAME_INCHES)
    draw_claims(axes, category, rows)
    return Plot(axes, f"Claims on {category}", caption)


def select_claim_rows(claims: Iterable[ClaimResult], category: ClaimCategory) -> ClaimRows:
    """Return the documented claims in `category` that have a finite ratio, refuted claims first."""
    rows = [
        (claim, estimate)
        for claim in claims
        if claim.criterion.origin == "documented"
        if _get_category(claim.criterion.metric) == category and claim.criterion.unit != "GB"
        if (estimate := claim.weakest_result.ratio) and 0 < estimate.value < math.inf
    ]
    return sorted(rows, key=lambda row: (list(VERDICT_STYLES).index(row[0].verdict), -row[1].value))


def build_claim_legend(rows: ClaimRows) -> list[tuple[str, Artist]]:
    present = {claim.verdict for claim, _ in rows}
    markers = (
        (
            "CPU result, no verdict" if v == "not measured" else str(v),
            Line2D([], [], ls="", **style),
        )
        for v, style in VERDICT_STYLES.items()
        if v in present
    )
    return [*markers, ("required", Patch(**_REQUIRED_RANGE_STYLE))]


def draw_claims(axes: Axes, category: ClaimCategory, rows: ClaimRows) -> None:
    values = [
        1,
        *(
            value
            for claim, estimate in rows
            for value in (estimate.value, *_get_required_ratios(claim))
        ),
    ]
    values = [value for value in values if 0 < value < math.inf]
    configure_axis = _configure_percent_axis if category == "loss" else _configure_ratio_axis
    _draw_rows(axes, rows, configure_axis(axes, min(values), max(values)))


def format_claim_label(claim: ClaimResult) -> str:
    name = truncate_label(claim.criterion.id, _NAME_LENGTH)
    return f"{name} {FEW_SCALES_MARKER}" if claim.has_too_few_scales else name


def _get_category(metric: Metric) -> ClaimCategory | None:
    if METRICS[metric].unit == "bytes":
        return "bytes"
    if METRICS[metric].measure == "throughput":
        return "time"
    return "loss" if metric == "val_loss" else None


def _get_required_ratios(claim: ClaimResult) -> list[float]:
    """Return the lower and upper limits of the ratios that satisfy `claim`."""
    criterion = claim.criterion
    ends = get_claim_limits(criterion, claim.weakest_result.case.claimed_value)
    match "ratio" if criterion.kind == "better" else criterion.unit:
        case "saving":
            return sorted(1 - end / 100 for end in ends)
        case "overhead":
            return sorted(1 + end / 100 for end in ends)
        case "factor":
            return sorted(1 / end if end > 0 else math.inf for end in ends)
        case _:
            return list(ends)


def _configure_ratio_axis(
    axes: Axes, min_ratio: float, max_ratio: float
) -> Callable[[float], float]:
    axes.set_xscale("log", base=2)
    axes.set_xlim(min_ratio / 1.3, max_ratio * 1.3)
    low, high = map(math.log2, axes.get_xlim())
    stride = math.ceil((high - low) / 6)
    powers = range(math.ceil(low), math.floor(high) + 1)
    ticks = [2.0**power for power in powers if power % stride == 0]
    axes.set_xticks(ticks if len(ticks) > 1 else [0.8, 1, 1.25])
    axes.xaxis.set_major_formatter(
        FuncFormatter(
            lambda ratio, _: (
                f"1/{1 / ratio:g}" if ratio <= 0.5 else f"{ratio:g}{MULTIPLICATION_SIGN}"
            )
        )
    )
    axes.set_xlabel("Ratio to the baseline")
    return lambda ratio: ratio


def _configure_percent_axis(
    axes: Axes, min_ratio: float, max_ratio: float
) -> Callable[[float], float]:
    def to_axis(ratio: float) -> float:
        return 100 * (ratio - 1)

    axes.set_xscale("symlog", linthresh=1, linscale=0.7)
    low, high = min(-2, 1.8 * to_axis(min_ratio)), max(2, 1.8 * to_axis(max_ratio))
    axes.set_xticks([tick for tick in (-100, -10, -1, 0, 1, 10, 100) if low <= tick <= high])
    axes.set_xlim(low, high)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:+g}%" if x else "0"))
    axes.set_xlabel("Change in validation loss")
    return to_axis


def _draw_rows(axes: Axes, rows: ClaimRows, to_axis: Callable[[float], float]) -> None:
    left, right = axes.get_xlim()

    def clip_to_axis(*ratios: float) -> list[float]:
        return [min(right, max(left, to_axis(ratio))) for ratio in ratios]

    axes.axvline(to_axis(1), color=LIGHT_GRAY, linewidth=1, zorder=1.5)
    for row, (claim, estimate) in enumerate(rows):
        start, end = clip_to_axis(*_get_required_ratios(claim))
        axes.barh(row, end - start, 0.78, start, **_REQUIRED_RANGE_STYLE)
        style = VERDICT_STYLES[claim.verdict]
        if estimate.standard_error and estimate.interval:
            axes.plot(
                clip_to_axis(*estimate.interval), [row, row], color=style["color"], linewidth=1.2
            )
            ends = [to_axis(end) for end in estimate.interval]
            mark_clipped_interval(axes, ends, row, is_vertical=False, color=style["color"])
        axes.plot(to_axis(estimate.value), row, **style)
    axes.set(xlim=(left, right), ylim=(len(rows) - 0.4, -0.6))
    axes.set_yticks(range(len(rows)), [format_claim_label(claim) for claim, _ in rows])
    axes.tick_params("y", length=0, labelcolor=TEXT_COLOR, labelsize=8.5)
    axes.xaxis.set_minor_locator(NullLocator())
    axes.spines["left"].set_visible(False)
