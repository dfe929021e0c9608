"""Finds lasting changes in a series of noisy step times.

The model of the log time is a sequence of constant levels, joined by linear transitions. A
transition between consecutive points is a step, and a longer one is creep.

PELT (Killick et al. 2012, from ruptures) proposes steps. A staircase is merged into one transition
where that lowers the penalized squared error, and transitions that are not significant are removed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtr

from nexus_bench.analysis.history.series import Change, Outcome, Series, Trend
from nexus_bench.analysis.intervals import Estimate
from nexus_bench.analysis.regression.hypothesis_tests import decide_time
from nexus_bench.analysis.regression.result import GateCheck

# These three are in units of the squared error over the variance.
_TRANSITION_PENALTY: Final = 10.0
_CREEP_PENALTY: Final = 7.0
_LOCATION_MARGIN: Final = 7.35  # gives a 95% confidence set for a step's location
_SPIKE_DEVIATIONS: Final = 2.5
_MIN_VARIANCE: Final = 0.005**2  # below it, differences far under any threshold would be modeled
_MIN_DIFFERENCE_COUNT: Final = 10  # to estimate the variance between commits
_MAD_TO_DEVIATION: Final = 1.4826
_MAX_CREEP_PAUSE: Final = 2  # in points

_Vector = NDArray[np.float64]


class _Transition(NamedTuple):
    start: int  # the last point at the old level
    end: int  # the first point at the new level
    size: float = 0.0  # the change in log time
    gain: float = 0.0  # the squared error that it removes, which is its z-score squared
    plausible: tuple[int, int] = (0, 0)  # `start` and `end`, widened by the uncertainty

    @property
    def is_creep(self) -> bool:
        return self.end - self.start > 1

    @property
    def penalty(self) -> float:
        return _TRANSITION_PENALTY + _CREEP_PENALTY * self.is_creep


@dataclass(frozen=True)
class _Signal:
    positions: _Vector
    values: _Vector  # log times
    variances: _Vector
    degrees_of_freedom: int

    def estimate_ratio(self, before: slice, after: slice) -> Estimate:
        """Estimate the ratio of the mean times of two sets of points."""
        weights = 1 / self.variances
        old, new = (np.average(self.values[s], weights=weights[s]) for s in (before, after))
        error = math.sqrt(1 / weights[before].sum() + 1 / weights[after].sum())
        return Estimate(math.exp(new - old), error, self.degrees_of_freedom)

    def fit_transition(self, first: int, last: int) -> _Transition:
        """Return the best single transition for the points from `first` to `last`."""
        window = slice(first, last + 1)
        x, weights = self.positions[window] - self.positions[first], 1 / self.variances[window]
        y = self.values[window] - np.average(self.values[window], weights=weights)
        # Regress y on r, which rises from 0 at `start` to 1 at `end`, for all such pairs at once.
        start, end = np.triu_indices(len(x), 1)
        sums = np.cumsum(weights * np.array([x**0, x, x * x, y, x * y]), axis=1)
        s, sx, sxx, sy, sxy = sums[:, end] - sums[:, start]
        tail, _, _, tail_y, _ = sums[:, -1:] - sums[:, end]
        origin, length = x[start], x[end] - x[start]
        sum_r = (sx - origin * s) / length + tail
        sum_rr = (sxx - 2 * origin * sx + origin**2 * s) / length**2 + tail
        sum_ry = (sxy - origin * sy) / length + tail_y
        sizes = sum_ry / (sum_rr - sum_r**2 / weights.sum())
        gains, is_creep = sizes * sum_ry, end - start > 1
        best = np.argmax(gains - _CREEP_PENALTY * is_creep)
        rivals = [best] if is_creep[best] else ~is_creep & (gains > gains[best] - _LOCATION_MARGIN)
        plausible = first + int(start[rivals].min()), first + int(end[rivals].max())
        bounds = first + int(start[best]), first + int(end[best])
        return _Transition(*bounds, float(sizes[best]), float(gains[best]), plausible)

    def compute_cost(self, first: int, last: int, transitions: Sequence[_Transition]) -> float:
        """Return the penalized squared error of `transitions` on the points `first` to `last`."""
        window = slice(first, last + 1)
        x, deviations = self.positions[window], np.sqrt(self.variances[window])
        ramps = [np.interp(x, self.positions[[t.start, t.end]], [0, 1]) for t in transitions]
        design, target = (np.array([x**0, *ramps]) / deviations).T, self.values[window] / deviations
        residuals = target - design @ np.linalg.lstsq(design, target, rcond=None)[0]
        return float(residuals @ residuals) + sum(t.penalty for t in transitions)


def analyze_step_times(series: Series, threshold: float, alpha: float) -> Trend:
    """Find the changes of `series` above the relative `threshold`, at significance `alpha`."""
    signal = _build_signal(series)
    if signal is None:
        return Trend(series, [], "undecided")
    transitions = _remove_insignificant(signal, _propose_transitions(signal), alpha)
    # Level k lies between transitions k - 1 and k.
    starts, ends = [0, *(t.end for t in transitions)], [*(t.start + 1 for t in transitions), None]
    levels = [slice(*bounds) for bounds in zip(starts, ends, strict=True)]

    def build_change(first: int, last: int) -> Change:
        ratio = signal.estimate_ratio(levels[first], levels[last + 1])
        points = [transitions[first].plausible[0], transitions[last].plausible[1]]
        before, after = map(int, signal.positions[points])
        is_gradual = first < last or transitions[first].is_creep
        return Change(before, after, ratio, ratio.value > 1, is_gradual)

    groups = _group_transitions(transitions, math.log1p(threshold))
    changes = [build_change(*group) for group in groups]
    changes = [c for c in changes if c.ratio and exceeds_threshold(c.ratio.value, threshold)]

    def decide_ratio(before: slice, after: slice) -> GateCheck:
        check = GateCheck(series.cell, "step_s", ratio=signal.estimate_ratio(before, after))
        return decide_time(check, threshold, alpha / 2)

    if transitions and decide_ratio(levels[0], levels[-1]).failure:
        # Small changes in both directions can add up to a regression.
        return Trend(series, changes or [build_change(0, len(transitions) - 1)], "worse")
    ends_check = decide_ratio(slice(1), slice(-1, None))
    outcome: Outcome = "undecided" if ends_check.failure or ends_check.undecided else "passed"
    return Trend(series, changes, outcome)


def exceeds_threshold(ratio: float, threshold: float) -> bool:
    """Return whether `ratio` or its reciprocal is above 1 + `threshold`."""
    return max(ratio, 1 / ratio) > 1 + threshold


def _build_signal(series: Series) -> _Signal | None:
    """Return the points of `series` without spikes, or None if their noise is unknown."""
    logs = [np.log(list(point.samples.values())) for point in series.points]
    counts, values = np.array([len(log) for log in logs]), np.array([log.mean() for log in logs])
    positions = np.array([point.position for point in series.points], dtype=np.float64)
    squares = np.array([log.var() * len(log) for log in logs])
    degrees_of_freedom = int((counts - 1).sum())
    if not degrees_of_freedom or len(logs) < 2:
        return None
    # A few rounds estimate a variance poorly, so a point's own can only raise the pooled one.
    pooled = squares.sum() / degrees_of_freedom
    variances = np.maximum(pooled, squares / np.maximum(1, counts - 1)) / counts
    # Commits can differ by more than their rounds imply, for example through memory layout.
    is_consecutive = np.diff(positions) == 1
    if len(differences := np.diff(values)[is_consecutive]) >= _MIN_DIFFERENCE_COUNT:
        deviation = _MAD_TO_DEVIATION * np.median(np.abs(differences - np.median(differences)))
        variances += max(0, deviation**2 / 2 - pooled / np.median(counts))
    variances = np.maximum(variances, _MIN_VARIANCE)

    # A commit that differs from both of its neighbors in one direction made no lasting change.
    scores = np.diff(values) / np.sqrt(variances[1:] + variances[:-1])
    jumps = np.sign(scores) * (np.abs(scores) > _SPIKE_DEVIATIONS) * is_consecutive
    kept = np.array([True, *(jumps[1:] * jumps[:-1] >= 0), True])
    return _Signal(positions[kept], values[kept], variances[kept], degrees_of_freedom)


def _propose_transitions(signal: _Signal) -> list[_Transition]:
    """Return PELT's steps, with each staircase merged into one transition."""
    import ruptures  # it imports scipy.stats, which takes half a second

    standardized = (signal.values - signal.values[0]) / math.sqrt(np.median(signal.variances))
    detector = ruptures.KernelCPD(kernel="linear", min_size=1).fit(standardized)
    # Half the penalty proposes too many steps, which the later stages remove.
    breakpoints = [int(index) for index in detector.predict(pen=_TRANSITION_PENALTY / 2)]
    merged: list[_Transition] = []
    for index, next_index in pairwise(breakpoints):
        merged.append(_Transition(index - 1, index))
        while len(merged) > 1:
            window = merged[-3].end if len(merged) > 2 else 0, next_index - 1
            single = signal.fit_transition(*window)
            if signal.compute_cost(*window, [single]) >= signal.compute_cost(*window, merged[-2:]):
                break
            merged[-2:] = [single]
    return merged


def _remove_insignificant(
    signal: _Signal, transitions: list[_Transition], alpha: float
) -> list[_Transition]:
    """Refit each transition between its neighbors, and remove the weakest while it may be noise."""
    last = len(signal.values) - 1
    stale = range(len(transitions))
    while transitions:
        for index in stale:
            transitions[index] = signal.fit_transition(
                transitions[index - 1].end if index else 0,
                transitions[index + 1].start if index + 1 < len(transitions) else last,
            )
        weakest = min(range(len(transitions)), key=lambda index: transitions[index].gain)
        z_score = math.sqrt(transitions[weakest].gain)
        # The Bonferroni correction covers the search for its location.
        if 2 * stdtr(signal.degrees_of_freedom, -z_score) < alpha / last:
            break
        del transitions[weakest]
        stale = range(max(0, weakest - 1), min(weakest + 1, len(transitions)))
    return transitions


def _group_transitions(transitions: list[_Transition], min_size: float) -> list[tuple[int, int]]:
    """Return the first and last index of each group of transitions that is reported as one.

    A step above `min_size` stays alone. Others join if they have the same direction, and either
    nearly touch or are each too small to report.
    """
    groups: list[tuple[int, int]] = []
    for index, current in enumerate(transitions):
        group = transitions[groups[-1][0] : index] if groups else []
        pair = [*group[-1:], current]
        if (
            group
            and group[-1].size * current.size > 0
            and all(t.is_creep or abs(t.size) <= min_size for t in pair)
            and (
                current.start - group[-1].end <= _MAX_CREEP_PAUSE
                or all(abs(t.size) <= min_size for t in pair)
            )
        ):
            groups[-1] = groups[-1][0], index
        else:
            groups.append((index, index))
    return groups
