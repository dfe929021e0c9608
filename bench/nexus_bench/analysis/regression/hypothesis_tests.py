"""The gate's statistical tests of a loss and of a step time.

Each has three outcomes. A check fails if an increase above the threshold is significant. It passes
if the estimate is within the threshold and the upper confidence limit is within the threshold plus
a margin. Otherwise it is undecided: an absence of evidence against a change does not pass it.
"""

from collections.abc import Mapping
from dataclasses import replace
from statistics import fmean, median_low, stdev
from typing import Final

from scipy.special import stdtr

from nexus_bench.analysis.intervals import MIN_SCALE, Estimate, SignedEstimate, select_samples
from nexus_bench.analysis.regression.result import GateCheck

# With no margin, unchanged code would seldom pass on three seeds or five rounds.
LOSS_MARGIN: Final = 0.02
TIME_MARGIN: Final = 0.10
# Family-wise false-positive rates, over all cells.
_PAIRED_LOSS_ALPHA: Final = 0.01
_MEDIAN_LOSS_ALPHA: Final = 0.02
_MIN_SEEDS_FOR_TESTS: Final = 3  # with fewer, neither test has any power


def decide_loss(
    check: GateCheck,
    base: Mapping[int, float],
    new: Mapping[int, float],
    threshold: float,
    cell_count: int,
) -> GateCheck:
    """Test the final losses of one cell for a regression.

    Args:
        check: The check to decide, with its `ratio`.
        base: BASE's loss for each seed.
        new: NEW's loss for each seed.
        threshold: The relative increase that is allowed.
        cell_count: The number of cells that share the false-positive rate.
    """
    assert check.ratio is not None
    after, before, is_paired = select_samples(new, base)
    scale = fmean(map(abs, before)) or MIN_SCALE
    references = before if is_paired else [fmean(before)] * len(after)
    increases = [
        (loss - reference) / scale for loss, reference in zip(after, references, strict=True)
    ]

    limit = format_percent(threshold)
    if failure := _test_mean(check.ratio, threshold, _PAIRED_LOSS_ALPHA / cell_count):
        return replace(check, failure=failure)
    if is_paired and len(increases) < _MIN_SEEDS_FOR_TESTS and min(increases) > threshold:
        return replace(check, failure=f"every paired seed is over {limit} higher")
    # Seeds that stop learning inflate the t-test's variance. They cannot inflate BASE's.
    if len(base) > 1 and (median_increase := median_low(increases)) > threshold:
        noise = stdev(base.values()) / scale
        p_value = float(stdtr(len(base) - 1, -median_increase / noise)) if noise else 0.0
        if p_value < _MEDIAN_LOSS_ALPHA / cell_count:
            failure = f"most seeds are over {limit} higher, beyond BASE's noise (p = {p_value:.1g})"
            return replace(check, failure=failure)

    if not is_paired:
        return _require_precision(check, check.ratio, threshold, LOSS_MARGIN)
    if max(increases) <= threshold:
        return check
    # A seed that improves a lot would otherwise offset the others, and widen the interval.
    clipped = SignedEstimate.from_samples([1 + max(increase, -threshold) for increase in increases])
    return _require_precision(check, clipped, threshold, LOSS_MARGIN)


def decide_time(check: GateCheck, threshold: float, alpha: float) -> GateCheck:
    """Test the step-time ratio of `check` against `threshold` at significance `alpha`."""
    assert check.ratio is not None
    if failure := _test_mean(check.ratio, threshold, alpha):
        return replace(check, failure=failure)
    return _require_precision(check, check.ratio, threshold, TIME_MARGIN)


def format_percent(fraction: float) -> str:
    """Format 0.05 as "5%"."""
    return f"{100 * fraction:g}%"


def _test_mean(ratio: Estimate, threshold: float, alpha: float) -> str:
    if ratio.value > 1 + threshold and ratio.p_above_one < alpha:
        return f"above the threshold of {format_percent(threshold)} (p = {ratio.p_above_one:.1g})"
    return ""


def _require_precision(
    check: GateCheck, ratio: Estimate, threshold: float, margin: float
) -> GateCheck:
    if ratio.value <= 1 + threshold and ratio.upper_limit <= 1 + threshold + margin:
        return check
    replicates = "seeds" if check.subject == "val_loss" else "rounds"
    reason = f"an increase of {ratio.upper_limit - 1:,.1%} cannot be excluded; raise `{replicates}`"
    return replace(check, undecided=reason)
