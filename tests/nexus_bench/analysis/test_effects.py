"""The effect of each setting, from the pairs of cells that differ only in it."""

import itertools

import numpy as np
import pytest
from scipy import stats

from nexus_bench.analysis.effects import estimate_effect, find_contrasts
from tests.support.result_builder import ResultBuilder

GRID = list(itertools.product(["adamw", "muon"], ["fp32", "bf16", "fp8"]))


def load_contrasts(path, get_options):
    builder = ResultBuilder(path)
    for index, (optimizer, precision) in enumerate(GRID):
        settings = {"optimizer": {"name": optimizer}, "precision": {"name": precision}}
        builder.add_cell(f"{optimizer} / {precision}", settings=settings, **get_options(index))
    return find_contrasts(builder.load_study().cells)


def test_interval_is_over_seeds_and_not_over_pairs(tmp_path):
    losses = np.random.default_rng(0).lognormal(1, 0.05, (6, 3))
    muon, bf16, fp8 = load_contrasts(tmp_path, lambda index: {"losses": losses[index].tolist()})
    assert [len(contrast.pairs) for contrast in (muon, bf16, fp8)] == [3, 2, 2]
    by_seed = np.log(losses[3:] / losses[:3]).mean(axis=0)
    effect, _ = estimate_effect(muon, "val_loss")
    expected = np.exp(stats.ttest_1samp(by_seed, 0).confidence_interval())
    assert effect.interval == pytest.approx(expected)


def test_emulated_times_and_diverged_losses_are_omitted(tmp_path):
    options = {
        3: {"times": [0.2] * 5, "losses": [None] * 3},
        4: {"times": [0.2] * 5},
        5: {"times": [9.0] * 5, "emulated": True},
    }
    muon, *_ = load_contrasts(tmp_path, lambda index: {"times": [0.1] * 5} | options.get(index, {}))
    throughput, pair_count = estimate_effect(muon, "tokens_per_s")
    assert (throughput.value, pair_count) == (pytest.approx(0.5), 2)
    assert estimate_effect(muon, "val_loss")[1] == 2


def test_time_to_target_combines_steps_and_step_time(tmp_path):
    def get_options(index):
        lengths = [{35: 2.5, 50 if index >= 3 else 100: 2.0}] * 3
        return {"losses": [2.0] * 3, "lengths": lengths, "times": [0.12 if index >= 3 else 0.1] * 5}

    muon, *_ = load_contrasts(tmp_path, get_options)
    assert estimate_effect(muon, "seconds_to_target")[0].value == pytest.approx(0.6)
