"""Multiple-testing corrections and outlier handling, for tests over many cells at once."""

import math
from collections.abc import Hashable, Mapping, Sequence
from statistics import median
from typing import Final, TypeVar

from nexus_bench.analysis.intervals import CONFIDENCE, Estimate

# The family-wise false-positive rate of the gate's time checks.
TIME_SIGNIFICANCE_LEVEL: Final = 0.01
# Most slowdowns are in code that all cells share, so the test of the mean over cells gets most of
# the significance level.
_MEAN_TEST_FRACTION: Final = 0.7
_OUTLIER_DEVIATIONS: Final = 4
MIN_ROUNDS_FOR_OUTLIERS: Final = 5

_Key = TypeVar("_Key", bound=Hashable)


def split_significance_level(cell_count: int) -> tuple[float, float]:
    """Return the Bonferroni levels for the test of each cell and for the test of their mean."""
    if cell_count < 2:
        return TIME_SIGNIFICANCE_LEVEL, 0.0
    return TIME_SIGNIFICANCE_LEVEL * (
        1 - _MEAN_TEST_FRACTION
    ) / cell_count, TIME_SIGNIFICANCE_LEVEL * _MEAN_TEST_FRACTION


def select_discoveries(ratios: Mapping[_Key, Estimate]) -> set[_Key]:
    """Return the keys whose ratio differs from 1, at a false discovery rate of 5%.

    This is the Benjamini-Hochberg procedure on two-sided p-values.
    """
    p_values = {key: ratio.p_two_sided for key, ratio in ratios.items()}
    level = (1 - CONFIDENCE) / max(1, len(p_values))
    ordered = enumerate(sorted(p_values.values()), start=1)
    cutoff = max((p for rank, p in ordered if p <= rank * level), default=0.0)
    return {key for key, p in p_values.items() if p <= cutoff}


def compute_geometric_mean(ratios: Sequence[Estimate]) -> Estimate:
    """Return the geometric mean of `ratios`, which come from independent processes."""
    return math.prod((ratio ** (1 / len(ratios)) for ratio in ratios), start=Estimate(1))


def winsorize_times(*sides: Mapping[_Key, float]) -> list[dict[_Key, float]]:
    """Cap the times of each side at 4 median absolute deviations above its median.

    Contention only slows a process down, and one slow process in five would widen the confidence
    interval enough to hide a real slowdown. A real slowdown moves the median, so it is not capped.
    """
    if min(map(len, sides)) < MIN_ROUNDS_FOR_OUTLIERS:
        return [dict(side) for side in sides]
    medians = [(side, median(side.values())) for side in sides]
    deviation = median(
        abs(math.log(time / center)) for side, center in medians for time in side.values()
    )
    max_factor = math.exp(_OUTLIER_DEVIATIONS * deviation)
    return [
        {key: min(time, center * max_factor) for key, time in side.items()}
        for side, center in medians
    ]


def winsorize_ratios(ratios: Mapping[_Key, float]) -> dict[_Key, float]:
    """Clamp `ratios` of times to 4 median absolute deviations around their median.

    The limits are on both sides, because either process of a round can be the slow one.
    """
    if len(ratios) < MIN_ROUNDS_FOR_OUTLIERS:
        return dict(ratios)
    center = median(ratios.values())
    deviation = median(abs(math.log(ratio / center)) for ratio in ratios.values())
    factor = math.exp(_OUTLIER_DEVIATIONS * deviation)
    return {key: min(max(r, center / factor), center * factor) for key, r in ratios.items()}
