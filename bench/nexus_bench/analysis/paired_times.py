"""Pairs the step times of two sweeps whose rounds were interleaved."""

from collections.abc import Mapping
from operator import truediv
from statistics import median
from typing import TypeVar

from nexus_bench.analysis.multiple_testing import winsorize_ratios, winsorize_times
from nexus_bench.records.record import Throughput

_Key = TypeVar("_Key")
_Rounds = Mapping[_Key, Throughput]


def pair_step_times(
    base: _Rounds[_Key], new: _Rounds[_Key]
) -> tuple[dict[_Key, float], dict[_Key, float]]:
    """Return the winsorized seconds of `base` and of `new` by round, for a test of their ratio.

    In a lockstep round, the time of `new` is that of `base` times the round's ratio.
    """
    before, after = winsorize_times(*({k: t.step_s for k, t in s.items()} for s in (base, new)))
    for key, ratio in winsorize_ratios(compute_lockstep_ratios(base, new)).items():
        before[key], after[key] = base[key].step_s, base[key].step_s * ratio
    return before, after


def compute_lockstep_ratios(base: _Rounds[_Key], new: _Rounds[_Key]) -> dict[_Key, float]:
    """Return the median ratio of `new`'s samples to `base`'s, by round, where they alternated."""
    spans = ((key, base[key].lockstep_span, new[key].lockstep_span) for key in base if key in new)
    return {
        key: median(map(truediv, new[key].samples_s, base[key].samples_s))
        for key, first, second in spans
        if first and second and max(first[0], second[0]) < min(first[1], second[1])
    }
