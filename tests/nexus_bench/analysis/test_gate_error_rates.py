"""Simulates the gate's false-positive and false-negative rates. Rates are indexed by exit code."""

import copy

import numpy as np
import pytest

from nexus_bench.analysis.regression.checks import compare_studies
from tests.support.result_builder import ResultBuilder


@pytest.fixture
def base(tmp_path):
    return ResultBuilder(tmp_path)


def simulate_times(builder, cells, slowdowns, *, noise, spikes, trials, round_count=5):
    """Return the fraction of comparisons with each exit code, on rounds of known noise."""
    for index in range(cells):
        builder.add_cell(str(index), memory=None, losses=(), times=[0.1] * round_count)
    before = builder.load_study()
    after = copy.deepcopy(before)
    rng = np.random.default_rng(0)
    exit_codes = []
    for _ in range(trials):
        for study, factors in ((before, [1] * cells), (after, slowdowns)):
            for cell, factor in zip(study.cells, factors, strict=True):
                spike = (rng.random(round_count) < spikes) * rng.uniform(0.1, 0.6, round_count)
                times = factor * np.exp(rng.normal(0, noise, round_count) + spike)
                cell.timings = {
                    round_key: timing.model_copy(update={"step_s": time})
                    for (round_key, timing), time in zip(cell.timings.items(), times, strict=True)
                }
        exit_codes.append(compare_studies(before, after).exit_code)
    return np.bincount(exit_codes, minlength=4) / trials


def simulate_losses(builder, factors, *, noise, outliers, trials, cell_count=1):
    """Return the fraction of comparisons with each exit code, on one seed for each of `factors`.

    `factors` multiply the losses of NEW's first cell. The noise is independent between the sides,
    and a run is 10% to 40% worse with probability `outliers`.
    """
    builder.seeds = range(len(factors))
    for index in range(cell_count):
        builder.add_cell(str(index), memory=None, times=(), losses=[2.0] * len(factors))
    before = builder.load_study()
    after = copy.deepcopy(before)
    rng, size = np.random.default_rng(0), len(factors)
    exit_codes = []
    for _ in range(trials):
        for cell in (*before.cells, *after.cells):
            outlier = 1 + (rng.random(size) < outliers) * rng.uniform(0.1, 0.4, size)
            losses = 2 * rng.lognormal(0, noise, size) * outlier
            cell.losses = dict(enumerate(losses * factors if cell is after.cells[0] else losses))
        exit_codes.append(compare_studies(before, after).exit_code)
    return np.bincount(exit_codes, minlength=4) / trials


@pytest.mark.parametrize(
    ("cell_count", "noise", "outliers"), [(1, 0.005, 0.1), (4, 0.005, 0.05), (4, 0.02, 0.05)]
)
def test_loss_noise_fails_at_most_one_time_in_twenty(base, cell_count, noise, outliers):
    rates = simulate_losses(
        base, [1] * 3, noise=noise, outliers=outliers, trials=1000, cell_count=cell_count
    )
    assert rates[1] <= 0.05


def test_seed_noise_of_half_a_percent_passes_19_times_in_20(base):
    assert simulate_losses(base, [1] * 3, noise=0.005, outliers=0, trials=1000)[0] >= 0.95


@pytest.mark.parametrize(
    ("factors", "failure_rate"), [((1, 1.33, 1.33), 0.8), ((1, 1, 1.33), 0), ((1.05,) * 3, 0.7)]
)
def test_a_loss_regression_almost_never_passes_among_outlier_seeds(base, factors, failure_rate):
    rates = simulate_losses(base, factors, noise=0.005, outliers=0.05, trials=500)
    assert rates[0] <= 0.02
    assert rates[1] >= failure_rate


@pytest.mark.parametrize(("factor", "max_pass_rate"), [(1.012, 0.35), (1.02, 0.02)])
def test_a_loss_regression_within_the_margin_seldom_passes(base, factor, max_pass_rate):
    rates = simulate_losses(base, [factor] * 3, noise=0.005, outliers=0, trials=400)
    assert rates[0] <= max_pass_rate


@pytest.mark.parametrize(("factor", "max_pass_rate"), [(1.06, 0.45), (1.1, 0.05)])
def test_a_slowdown_within_the_margin_seldom_passes(base, factor, max_pass_rate):
    assert (
        simulate_times(base, 1, [factor], noise=0.03, spikes=0.05, trials=400)[0] <= max_pass_rate
    )


@pytest.mark.parametrize("cells", [1, 2, 4])
def test_time_false_positive_rate_is_at_most_about_one_percent(base, cells):
    base.manifest = {"gate": {"time": 0}}  # so that only the significance level limits failures
    assert simulate_times(base, cells, [1] * cells, noise=0.05, spikes=0.05, trials=1000)[1] <= 0.02


@pytest.mark.parametrize(("cells", "noise", "spikes"), [(2, 0.05, 0.05), (4, 0.06, 0.1)])
def test_a_20_percent_slowdown_in_all_cells_is_detected(base, cells, noise, spikes):
    assert (
        simulate_times(base, cells, [1.2] * cells, noise=noise, spikes=spikes, trials=400)[1]
        >= 0.95
    )


def test_a_slowdown_of_one_cell_among_four_is_detected(base):
    assert simulate_times(base, 4, [1.5, 1, 1, 1], noise=0.03, spikes=0.02, trials=200)[1] >= 0.95
