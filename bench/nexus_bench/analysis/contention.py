"""Detects timed rounds that other work on the machine disturbed.

There are two signals. The throughput probe records how long its threads waited for a CPU. Other
interference (a shared GPU, a hypervisor, swapping) shows as a round much slower than the fastest.
Each function takes the rounds of one cell in one invocation, because speed drifts between them.
"""

from collections.abc import Collection, Mapping
from typing import Final, TypeVar

from nexus_bench.analysis.intervals import Estimate
from nexus_bench.records.record import Throughput

OUTLIER_RATIO: Final = 1.3  # of a round's step time to the fastest round's
MAX_INTERVAL_RATIO: Final = 1.5  # of the upper confidence limit to the mean
ROUNDS_PER_TOLERATED_OUTLIER: Final = 5

_Key = TypeVar("_Key")


def find_disturbed_rounds(timings: Mapping[_Key, Throughput]) -> list[_Key]:
    """Return the keys of the rounds that waited for a CPU, or that are outliers."""
    limit = OUTLIER_RATIO * min((timing.step_s for timing in timings.values()), default=0)
    return [key for key, timing in timings.items() if timing.is_contended or timing.step_s > limit]


def describe_contention(timings: Collection[Throughput]) -> str:
    """Return why the mean of `timings` is unusable, or "" if it is usable."""
    return describe_cpu_contention(timings) or _describe_spread(timings)


def describe_cpu_contention(timings: Collection[Throughput]) -> str:
    """Return a description if more than one round in five waited for a CPU, or else ""."""
    count = sum(timing.is_contended for timing in timings)
    if count <= len(timings) // ROUNDS_PER_TOLERATED_OUTLIER:
        return ""
    return f"contention: {count} of {len(timings)} rounds waited for a CPU"


def _describe_spread(timings: Collection[Throughput]) -> str:
    step_times = [timing.step_s for timing in timings]
    if not step_times or (spread := max(step_times) / min(step_times)) <= OUTLIER_RATIO:
        return ""
    mean = Estimate.from_samples(step_times)
    if mean.interval is None or mean.interval[1] <= MAX_INTERVAL_RATIO * mean.value:
        return ""
    return f"contention: rounds differ by a factor of {spread:.1f}"
