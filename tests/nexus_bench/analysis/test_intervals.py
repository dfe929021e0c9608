import math
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from nexus_bench.analysis.intervals import Estimate, estimate_ratio

TRIALS = 3000
samples = st.lists(st.floats(0.01, 100), min_size=2, max_size=8)


def index_values(values, start=0):
    return dict(enumerate(values, start))


def test_confidence_interval_of_a_mean_matches_scipy():
    values = [2.31, 2.27, 2.36, 2.29]
    expected = stats.ttest_1samp(np.log(values), 0).confidence_interval(0.95)
    assert Estimate.from_samples(values).value == pytest.approx(stats.gmean(values))
    assert Estimate.from_samples(values).interval == pytest.approx(np.exp(expected))


def test_matching_keys_give_the_paired_test():
    numerators, denominators = [2.0, 3.1, 4.2], [1.9, 3.0, 3.9]
    expected = stats.ttest_rel(np.log(numerators), np.log(denominators))
    ratio = estimate_ratio(index_values(numerators), index_values(denominators))
    assert ratio.interval == pytest.approx(np.exp(expected.confidence_interval()))
    assert ratio.p_above_one == pytest.approx(expected.pvalue / 2)


def test_other_keys_give_welchs_test():
    numerators, denominators = [2.0, 3.1, 4.2], [1.9, 2.0, 2.1, 1.8, 2.2]
    expected = stats.ttest_ind(np.log(numerators), np.log(denominators), equal_var=False)
    ratio = estimate_ratio(index_values(numerators), index_values(denominators, start=2))
    assert ratio.interval == pytest.approx(np.exp(expected.confidence_interval()))


def test_one_replicate_gives_no_interval():
    assert Estimate.from_samples([2.0]).interval is None
    assert estimate_ratio({0: 2.0}, {0: 1.0, 1: 1.1}).interval is None
    assert (Estimate.from_samples([2.0]) * Estimate.from_samples([1.0, 1.1])).interval is None


def test_equal_replicates_give_a_zero_width_interval():
    assert Estimate.from_samples([0.1] * 7).interval == (0.1, 0.1)


@pytest.mark.parametrize("values", [[0.0, 0.2], [-2.31, -2.27, -2.36], [-0.1, 0.1, 0.3]])
def test_losses_of_zero_or_less_have_an_arithmetic_interval(values):
    expected = stats.ttest_1samp(values, 0).confidence_interval(0.95)
    assert Estimate.from_samples(values).value == pytest.approx(np.mean(values))
    assert Estimate.from_samples(values).interval == pytest.approx(expected)


@pytest.mark.parametrize("paired", [True, False])
@pytest.mark.parametrize("denominators", [[-2.0, -3.1, -4.2], [0.2, -0.1, 0.0], [1.0, 1.2, 1.1]])
def test_losses_of_zero_or_less_are_compared_by_difference(denominators, paired):
    numerators = [-1.9, -3.0, -3.9]
    test = stats.ttest_rel if paired else partial(stats.ttest_ind, equal_var=False)
    expected = test(numerators, denominators).confidence_interval()
    change = estimate_ratio(
        index_values(numerators), index_values(denominators, start=0 if paired else 3)
    )
    assert change.difference.interval == pytest.approx(expected)
    assert change.interval == pytest.approx(1 + np.array(expected) / np.abs(denominators).mean())
    assert change.p_above_one == pytest.approx(
        test(numerators, denominators, alternative="greater").pvalue
    )


def test_inverting_a_censored_estimate_swaps_its_unbounded_side():
    at_least = Estimate(2.0, open_above=True)
    assert at_least.interval == (2.0, math.inf)
    assert at_least.invert().interval == (0.0, 0.5)


@given(samples, samples)
def test_swapping_the_cells_inverts_the_interval(numerators, denominators):
    low, high = estimate_ratio(index_values(numerators), index_values(denominators)).interval
    assert estimate_ratio(
        index_values(denominators), index_values(numerators)
    ).interval == pytest.approx((1 / high, 1 / low))


@given(samples, st.floats(0.001, 1000))
def test_interval_is_scale_equivariant(values, scale):
    low, high = Estimate.from_samples(values).interval
    scaled = Estimate.from_samples([value * scale for value in values])
    assert scaled.interval == pytest.approx((low * scale, high * scale))


def simulate_coverage(true_value, draw_estimate):
    rng = np.random.default_rng(0)
    intervals = (draw_estimate(rng).interval for _ in range(TRIALS))
    return sum(low <= true_value <= high for low, high in intervals) / TRIALS


@pytest.mark.parametrize("seeds", [2, 3, 10])
def test_paired_intervals_have_nominal_coverage(seeds):
    def draw_estimate(rng):
        seed_effect = rng.normal(2.0, 0.1, seeds)
        numerators, denominators = (
            seed_effect * rng.normal(mean, 0.005, seeds) for mean in (1.02, 1)
        )
        return estimate_ratio(index_values(numerators), index_values(denominators))

    assert 0.93 <= simulate_coverage(1.02, draw_estimate) <= 0.97


def test_unpaired_intervals_have_nominal_coverage_when_noise_is_unequal():
    def draw_estimate(rng):
        numerators, denominators = rng.normal(1.2, 0.06, 5), rng.normal(1, 0.02, 8)
        return estimate_ratio(index_values(numerators), index_values(denominators, start=5))

    assert 0.93 <= simulate_coverage(1.2, draw_estimate) <= 0.97


def test_intervals_of_steps_times_step_time_have_nominal_coverage():
    def draw_estimate(rng):
        return Estimate.from_samples(rng.normal(70, 3, 3)) * Estimate.from_samples(
            rng.normal(0.1, 0.004, 5)
        )

    assert 0.93 <= simulate_coverage(7, draw_estimate) <= 0.97
