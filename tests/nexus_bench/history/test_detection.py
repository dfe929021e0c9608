"""Change detection on constructed series, and its error rates on simulated histories."""

from collections import Counter

import numpy as np
import pytest

from nexus_bench.analysis.history.changes import analyze_series
from nexus_bench.analysis.history.schedule import select_endpoint, select_next_commit
from nexus_bench.analysis.history.series import Point, Series
from nexus_bench.records.criteria import GateThresholds
from tests.support.history import simulate_history

POSITIONS = np.arange(40)
# A 10% slowdown at position 8, and 1% a commit from 22 to 36.
PLANTED = 1.1 ** (POSITIONS >= 8) * 1.01 ** np.clip(POSITIONS - 21, 0, 15)
SEED_LOSSES = {0: 2.0, 1: 2.01, 2: 1.99}


def analyze_values(metric, values, scales=None):
    """Return (before, after, is_regression, is_gradual) of each change, and the outcome."""
    factors = {"step_s": {0: 0.995, 1: 1, 2: 1.005}, "val_loss": SEED_LOSSES}.get(metric, {0: 1})
    points = [
        Point(
            i, {key: value * factor for key, factor in factors.items()}, scales[i] if scales else 0
        )
        for i, value in enumerate(values)
        if value is not None
    ]
    (trend,) = analyze_series([Series("cell", metric, points)], GateThresholds())
    return [
        (c.before, c.after, c.is_regression, c.is_gradual) for c in trend.changes
    ], trend.outcome


@pytest.mark.parametrize("metric", ["peak_bytes", "val_loss", "step_s"])
@pytest.mark.parametrize(
    ("values", "expected", "outcome"),
    [
        ([100] * 6, [], "passed"),
        ([100, 120], [(0, 1, True, False)], "worse"),
        ([100] * 5 + [120], [(4, 5, True, False)], "worse"),
        ([120] + [100] * 5, [(0, 1, False, False)], "passed"),
        ([100, 100, None, 120, 120], [(1, 3, True, False)], "worse"),
        ([100] * 3 + [120] * 3 + [100] * 3, [(2, 3, True, False), (5, 6, False, False)], "passed"),
        ([100] * 3 + [120] * 3 + [150] * 3, [(2, 3, True, False), (5, 6, True, False)], "worse"),
        ([100] * 4 + [102, 104, 106, 108, 110] + [112] * 4, [(3, 9, True, True)], "worse"),
    ],
)
def test_changes_are_located(metric, values, expected, outcome):
    assert analyze_values(metric, values) == (expected, outcome)


def test_counts_below_the_threshold_add_up_to_a_range():
    values = [100_000] * 3 + [100_000 + 60 * k for k in range(1, 7)]
    assert analyze_values("peak_bytes", values) == ([(2, 8, True, True)], "worse")
    assert analyze_values("peak_bytes", values[:4]) == ([], "passed")


def test_a_count_that_grows_from_zero_is_a_regression():
    assert analyze_values("comm_bytes", [0, 0, 8]) == ([(1, 2, True, False)], "worse")


def test_a_large_step_is_not_merged_with_its_neighbors():
    changes, _ = analyze_values("peak_bytes", [100, 101, 200, 202])
    assert [change[:2] for change in changes] == [(0, 1), (1, 2), (2, 3)]


def test_losses_without_a_common_scale_are_not_compared():
    assert analyze_values("val_loss", [1, 1, 2, 2], scales=[0, 0, 1, 1]) == ([], "undecided")


@pytest.mark.parametrize("seed", range(10))
def test_a_noisy_loss_regression_is_attributed_to_its_commit(seed):
    noise = np.random.default_rng(seed).normal(1, 0.005, (40, 3))
    noise[38] = 0.98, 1, 1.02  # this commit is not significantly worse than the first
    losses = np.outer(1.1 ** (POSITIONS >= 10), [1.8, 2.0, 2.2]) * noise
    points = [Point(i, dict(enumerate(row))) for i, row in enumerate(losses.tolist())]
    (trend,) = analyze_series([Series("cell", "val_loss", points)], GateThresholds())
    assert [(c.before, c.after, c.is_regression) for c in trend.changes] == [(9, 10, True)]


@pytest.mark.parametrize(
    ("broken_range", "missing_range", "other_scale_range", "expected"),
    [
        (range(1), (), (), (7_999, 8_000)),
        (range(3_000), (), (), (7_999, 8_000)),
        (range(9_000, 10_000), (), (), (7_999, 8_000)),
        (range(1_000, 7_000), (), (), (7_999, 8_000)),
        (range(2_000, 9_000), (), (), (1_999, 9_000)),
        ((), range(2_000, 9_000), (), (1_999, 9_000)),
        ((), (), range(2_000, 9_000), (1_999, 9_000)),
    ],
)
def test_bisection_does_not_measure_every_commit_without_a_value(
    broken_range, missing_range, other_scale_range, expected
):
    unmeasured, measured, broken, trends = list(range(10_000)), [], [], []
    while True:
        position = select_endpoint(unmeasured, measured, broken)
        if position is None:
            points = [
                Point(p, {0: 5}, 1) if p in other_scale_range else Point(p, {0: 1 + (p >= 8_000)})
                for p in sorted(measured)
                if p not in missing_range
            ]
            trends = analyze_series([Series("cell", "val_loss", points)], GateThresholds())
            position = select_next_commit(trends, {}, unmeasured, GateThresholds())
        if position is None:
            break
        unmeasured.remove(position)
        (broken if position in broken_range else measured).append(position)
        assert len(measured + broken) <= 45
    assert [change[:2] for change in trends[0].changes] == [expected]
    runnable = [position for position in range(10_000) if position not in broken_range]
    assert (min(measured), max(measured)) == (runnable[0], runnable[-1])


def test_a_slow_commit_that_is_reverted_at_once_is_no_lasting_change():
    assert analyze_values("step_s", [1, 1, 1, 1.3, 1, 1, 1]) == ([], "passed")


def test_small_slowdowns_add_up_to_a_range():
    assert analyze_values("step_s", [1] * 8 + [1.04] * 8) == ([], "passed")
    values = [1] * 8 + [1.04] * 8 + [1.08] * 8
    assert analyze_values("step_s", values) == ([(7, 16, True, True)], "worse")


def simulate_unchanged_histories(trial_count, noise, bisect, is_lockstep=False):
    """Count the histories of three cells with an alarm, and with an undecided time or loss."""
    rng, counts = np.random.default_rng(0), Counter()
    for _ in range(trial_count):
        trends, _ = simulate_history(rng, np.ones(40), noise, bisect, 3, noise / 4, is_lockstep)
        counts["alarm"] += any(trend.changes or trend.outcome == "worse" for trend in trends)
        counts.update({trend.series.metric for trend in trends if trend.outcome == "undecided"})
    return counts


@pytest.mark.parametrize("bisect", [False, True])
def test_at_most_1_unchanged_history_in_20_raises_an_alarm(bisect):
    assert simulate_unchanged_histories(20, 0.02, bisect)["alarm"] <= 1


@pytest.mark.slow
@pytest.mark.parametrize(("bisect", "is_lockstep"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("noise", [0.01, 0.02, 0.04])
def test_false_alarm_rate(noise, bisect, is_lockstep):
    counts = simulate_unchanged_histories(400, noise, bisect, is_lockstep)
    print(counts)
    assert counts["alarm"] <= 400 / 20


def count_detections(trial_count, noise):
    rng = np.random.default_rng(1)
    counts = dict.fromkeys(["step", "creep", "bisection"], 0)
    for _ in range(trial_count):
        changes = simulate_history(rng, PLANTED, noise)[0][0].changes
        counts["step"] += any(change[:2] == (7, 8) for change in changes)
        counts["creep"] += len(changes) == 2 and (
            changes[1].is_gradual
            and abs(changes[1].before - 21) <= 5
            and abs(changes[1].after - 36) <= 5
        )
        position = rng.integers(1, 40)
        trends, measured = simulate_history(rng, 1.1 ** (position <= POSITIONS), noise, bisect=True)
        is_found = [change[:2] for change in trends[0].changes] == [(position - 1, position)]
        counts["bisection"] += is_found and len(measured) <= 8 and trends[0].outcome == "worse"
    print(counts)
    return counts


@pytest.mark.parametrize(
    ("trial_count", "noise", "min_rate"),
    [
        (10, 0.01, 0.9),
        pytest.param(200, 0.01, 0.95, marks=pytest.mark.slow),
        pytest.param(200, 0.02, 0.75, marks=pytest.mark.slow),
    ],
)
def test_detection_power(trial_count, noise, min_rate):
    assert min(count_detections(trial_count, noise).values()) >= min_rate * trial_count


@pytest.mark.slow
def test_retiming_locates_a_step_in_heavy_noise():
    assert count_detections(200, 0.04)["step"] >= 0.3 * 200


def test_bisection_separates_a_step_from_creep():
    trends, measured = simulate_history(np.random.default_rng(2), PLANTED, 0.005, bisect=True)
    step, *creep = trends[0].changes
    assert step[:2] == (7, 8)
    assert [change.is_gradual for change in creep] == [True]
    assert len(measured) < 20
