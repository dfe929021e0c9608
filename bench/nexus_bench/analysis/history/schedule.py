"""Selects the next commit to measure, from the changes that have been found so far."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import groupby, pairwise
from statistics import median_low
from typing import Final

from nexus_bench.analysis.history.series import Change, Series, Trend
from nexus_bench.analysis.history.step_times import exceeds_threshold
from nexus_bench.records.criteria import GateThresholds

MAX_ATTEMPTS: Final = 3  # of one commit's timed runs
_CONFIRMED_ATTEMPTS: Final = 2
_MAX_RETIMED_POINTS: Final = 5  # of one change, unless they are noisy
# After this many commits without a value, bisection assumes that those between them have none.
_MAX_CONSECUTIVE_GAPS: Final = 4


def select_endpoint(
    unmeasured: Sequence[int], measured: Collection[int], broken: Collection[int]
) -> int | None:
    """Return the next position in the search for the first and last commits that run, or None.

    A long run of broken commits at either end is crossed by exponential search.

    Args:
        unmeasured: The positions that can still be measured, in ascending order.
        measured: The positions that have results.
        broken: The positions that were tried, and gave none.
    """
    for sign in (1, -1):  # the second pass mirrors the range
        end = min((sign * position for position in measured), default=math.inf)
        gaps = [sign * position for position in broken if sign * position < end]
        start = max(gaps, default=-math.inf)
        if candidates := [p for p in unmeasured[::sign] if start < sign * p < end]:
            skipped_count = (1 << len(gaps)) >> _MAX_CONSECUTIVE_GAPS
            return candidates[min(skipped_count, (len(candidates) - 1) // 2)]
    return None


def select_next_commit(
    trends: Sequence[Trend],
    attempt_counts: Mapping[int, int],
    unmeasured: Sequence[int],
    thresholds: GateThresholds,
) -> int | None:
    """Return the position of the commit to measure or to time again, or None if none is needed.

    Args:
        trends: The analysis of the measured commits.
        attempt_counts: How often each measured commit was timed. One that is absent is not retimed.
        unmeasured: The positions that can still be measured, in ascending order.
        thresholds: The smallest changes that are reported.
    """
    timed = [trend for trend in trends if trend.series.metric == "step_s"]
    spans = [
        _list_positions(series, change)
        for series, changes, _ in timed
        for change in changes
        if _needs_retiming(series, change, thresholds.time)
    ]

    def select_retimed(positions: list[int], limit: int) -> int | None:
        eligible = (p for p in positions if attempt_counts.get(p, limit) < limit)
        return min(eligible, key=attempt_counts.__getitem__, default=None)

    midpoints = (
        _select_midpoint(unmeasured, before, after)
        for trend in trends
        for change in trend.changes
        for before, after in _list_unresolved_intervals(trend.series, change, thresholds)
    )
    undecided = (t.series.points for t in timed if t.outcome == "undecided")
    priorities = (
        # A commit that may be on either side of a change would misdirect the bisection.
        select_retimed([position for span in spans for position in span[1:-1]], MAX_ATTEMPTS),
        next((midpoint for midpoint in midpoints if midpoint is not None), None),
        select_retimed([position for span in spans for position in span], _CONFIRMED_ATTEMPTS),
        select_retimed([points[i].position for points in undecided for i in (0, -1)], MAX_ATTEMPTS),
    )
    return next((position for position in priorities if position is not None), None)


def _needs_retiming(series: Series, change: Change, threshold: float) -> bool:
    """Return whether `change` has few points, or so much noise that it may hide a step."""
    points = [p for p in series.points if change.before <= p.position <= change.after]
    errors = [series.estimate_value(point).standard_error or 0.0 for point in points]
    return len(points) <= _MAX_RETIMED_POINTS or median_low(errors) > threshold / 2


def _select_midpoint(unmeasured: Sequence[int], before: int, after: int) -> int | None:
    """Return the middle of the longest unmeasured run between two consecutive points, or None."""
    positions = unmeasured[bisect_right(unmeasured, before) : bisect_left(unmeasured, after)]
    groups = groupby(enumerate(positions), key=lambda pair: pair[1] - pair[0])
    runs = [[position for _, position in group] for _, group in groups]
    if len(runs) > _MAX_CONSECUTIVE_GAPS:
        runs = [run for run in runs if run[0] == before + 1 or run[-1] == after - 1]
    longest: list[int] = max(runs, key=len, default=[])
    return median_low(longest) if longest else None


def _list_positions(series: Series, change: Change) -> list[int]:
    """Return the positions of the points of `change` that are comparable with its ends."""
    points = [p for p in series.points if change.before <= p.position <= change.after]
    return [point.position for point in points if point.scale == points[0].scale]


def _list_unresolved_intervals(
    series: Series, change: Change, thresholds: GateThresholds
) -> Iterator[tuple[int, int]]:
    """Yield the consecutive points of `change` between which one commit may have caused it."""
    threshold = {"step_s": thresholds.time, "val_loss": thresholds.loss}.get(
        series.metric, thresholds.bytes
    )
    values = {point.position: series.estimate_value(point).value for point in series.points}
    for before, after in pairwise(_list_positions(series, change)):
        if (
            not change.is_gradual
            or min(values[before], values[after]) <= 0
            or exceeds_threshold(values[after] / values[before], threshold)
        ):
            yield before, after
