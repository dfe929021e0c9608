"""Finds the changes of every series. Counts and losses are compared by the gate's rules."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby, pairwise
from typing import Final

from nexus_bench.analysis.history.series import Change, Outcome, Point, Series, Trend
from nexus_bench.analysis.history.step_times import analyze_step_times
from nexus_bench.analysis.intervals import Estimate, estimate_ratio
from nexus_bench.analysis.regression.hypothesis_tests import decide_loss
from nexus_bench.analysis.regression.result import GateCheck
from nexus_bench.records.criteria import GateThresholds

_TIME_ALPHA: Final = 0.02  # the family-wise false-positive rate of all step times
_MIN_CREEP_COMMITS: Final = 3

# Checks whether the second point is worse than the first.
_Check = Callable[[Point, Point], GateCheck]


def analyze_series(all_series: Sequence[Series], thresholds: GateThresholds) -> list[Trend]:
    """Return the trend of each series. The significance level covers all of them together."""
    timed_count = sum(series.metric == "step_s" for series in all_series)
    losses = [series for series in all_series if series.metric == "val_loss"]
    # A reused record needs no test. Any other is tested in both directions.
    test_count = 2 * sum(a.samples != b.samples for s in losses for a, b in pairwise(s.points))
    trends = []
    for series in all_series:
        if series.metric == "step_s":
            trends.append(analyze_step_times(series, thresholds.time, _TIME_ALPHA / timed_count))
            continue
        check = ends_check = partial(_check_count, thresholds.bytes)
        if series.metric == "val_loss":
            check = partial(_check_loss, thresholds.loss, max(1, test_count))
            ends_check = partial(_check_loss, thresholds.loss, 2 * len(losses))
        changes = _merge_creep(_find_changes(series.points, check))
        result = ends_check(series.points[0], series.points[-1])
        outcome: Outcome = "undecided" if result.undecided else "passed"
        if result.failure:
            outcome = "worse"
            if not any(change.is_regression for change in changes):
                changes.append(_locate_change(series.points, ends_check))
        trends.append(Trend(series, changes, outcome))
    return trends


def _check_count(threshold: float, base: Point, new: Point) -> GateCheck:
    before, after = base.samples[0], new.samples[0]
    failure = "above the threshold" if after - before > before * threshold else ""
    return GateCheck("", "", failure, ratio=Estimate(after / before) if before else None)


def _check_loss(threshold: float, test_count: int, base: Point, new: Point) -> GateCheck:
    if base.scale != new.scale:
        return GateCheck("", "val_loss", undecided="the losses have no common scale")
    check = GateCheck("", "val_loss", ratio=estimate_ratio(new.samples, base.samples))
    return decide_loss(check, base.samples, new.samples, threshold, test_count)


def _find_changes(points: list[Point], check: _Check) -> list[Change]:
    """Compare each point with its predecessor, and with the last point of the latest change."""
    changes: list[Change] = []
    anchor = points[0]
    for previous, point in pairwise(points):
        if point.scale != previous.scale or (anchor is previous and point[1:] == previous[1:]):
            anchor = point
        elif point.samples != previous.samples:
            for base in (previous, anchor):
                forward = check(base, point)
                if forward.failure or check(point, base).failure:
                    is_regression, is_gradual = bool(forward.failure), base is not previous
                    ends = base.position, point.position
                    change = Change(*ends, forward.ratio, is_regression, is_gradual)
                    changes.append(_narrow_to_step(change, points, check) if is_gradual else change)
                    anchor = point
                    break
    return changes


def _merge_creep(changes: list[Change]) -> list[Change]:
    """Merge each unbroken run of changes in one direction, unless one of them dominates it."""
    run_ids = [0]
    for previous, change in pairwise(changes):
        is_unbroken = previous.after == change.before and all(
            c.ratio and c.ratio.value > 0 and (c.is_gradual or c.after - c.before == 1)
            for c in (previous, change)
        )
        run_ids.append(
            run_ids[-1] + (not is_unbroken or previous.is_regression != change.is_regression)
        )
    merged = []
    for _, members in groupby(zip(run_ids, changes, strict=False), key=lambda pair: pair[0]):
        run = [change for _, change in members]
        ratios = [change.ratio.value for change in run if change.ratio]
        sizes = [abs(ratio - 1) for ratio in ratios]
        is_creep = all(change.is_gradual for change in run) or (
            len(run) >= _MIN_CREEP_COMMITS and max(sizes) <= sum(sizes) / 2
        )
        if len(run) > 1 and is_creep:
            total = Estimate(math.prod(ratios))
            run = [run[0]._replace(after=run[-1].after, ratio=total, is_gradual=True)]
        merged += run
    return merged


def _locate_change(points: list[Point], check: _Check) -> Change:
    """Attribute a significant difference between the first point and the last to a range.

    The range covers every crossing of half the difference, and extends to points within a quarter
    of the first and last values. It uses estimates, since a test may miss any point of a change.
    """
    points = [point for point in points if point.scale == points[0].scale]
    ratios = (check(points[0], point).ratio or Estimate(1) for point in points)
    differences = [ratio.value - 1 for ratio in ratios]
    fractions = list(enumerate(difference / differences[-1] for difference in differences))
    first_high = min(index for index, fraction in fractions if fraction > 1 / 2)
    last_low = max(index for index, fraction in fractions if fraction <= 1 / 2)
    start = max(index for index, fraction in fractions[:first_high] if fraction <= 1 / 4)
    end = min(index for index, fraction in fractions[last_low:] if fraction >= 3 / 4)
    ends = points[start].position, points[end].position
    ratio = check(points[start], points[end]).ratio
    return Change(*ends, ratio, differences[-1] > 0, is_gradual=end > start + 1)


def _narrow_to_step(change: Change, points: list[Point], check: _Check) -> Change:
    """Replace a gradual `change` by a step within it that was too noisy for its own test."""
    by_position = {p.position: p for p in points if change.before <= p.position <= change.after}
    step = _locate_change(list(by_position.values()), check)
    before, after = by_position[step.before], by_position[step.after]
    is_undecided = check(before, after).undecided or check(after, before).undecided
    return step if is_undecided and not step.is_gradual else change
