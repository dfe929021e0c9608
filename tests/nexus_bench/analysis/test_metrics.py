import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nexus_bench.analysis.metrics import MissingValue, estimate_metric, estimate_metric_ratio
from nexus_bench.analysis.time_to_target import interpolate_crossing
from tests.support.result_builder import TOKENS_PER_STEP, ResultBuilder

CONSTANT_LOSSES = (2.0, 2.0, 2.0)
# Reaches a loss of 2.0 halfway between 50 and 70 steps, in log(steps).
FAST_LOSSES = {35: 2.3, 50: 2.1, 70: 1.9, 140: 1.7}
SLOW_LOSSES = {35: 2.9, 50: 2.7, 70: 2.5, 140: 2.1}


@pytest.fixture
def builder(tmp_path):
    return ResultBuilder(tmp_path).add_cell("base", losses=CONSTANT_LOSSES, times=[0.1] * 5)


def test_byte_counts_are_exact_and_state_is_their_sum(builder):
    base, lion = builder.add_cell("lion", memory={"optimizer_bytes": 4_000_000}).load_study().cells
    assert estimate_metric_ratio(lion, base, "optimizer_bytes").interval == (0.5, 0.5)
    assert estimate_metric_ratio(lion, base, "state_bytes").interval == (0.75, 0.75)


def test_a_baseline_that_sends_nothing_gives_no_ratio(tmp_path):
    builder = ResultBuilder(tmp_path).add_cell("single", collectives={})
    single, ddp = builder.add_cell("ddp", collectives={"all_reduce": (100, 1)}).load_study().cells
    assert isinstance(estimate_metric_ratio(ddp, single, "comm_bytes"), MissingValue)
    assert estimate_metric_ratio(single, ddp, "comm_bytes").value == 0


def test_throughput_counts_each_cells_own_tokens(builder):
    builder.add_cell("big", times=[0.25] * 5, tokens_per_step=4 * TOKENS_PER_STEP)
    base, big = builder.load_study().cells
    assert estimate_metric(big, "tokens_per_s").value == pytest.approx(4 * TOKENS_PER_STEP / 0.25)
    assert estimate_metric_ratio(big, base, "tokens_per_s").value == pytest.approx(1.6)


def test_losses_on_different_data_have_no_ratio(builder):
    builder.provenance = builder.provenance | {"data": "other"}
    base, other = builder.add_cell("other").load_study().cells
    assert estimate_metric_ratio(other, base, "val_loss") == MissingValue(
        "their losses are on different data"
    )


@pytest.mark.parametrize("contrastive", [False, True])
def test_the_tokens_that_are_scored_are_part_of_the_data(tmp_path, contrastive):
    builder = ResultBuilder(tmp_path)
    for tokens in (64, 512):
        settings = {"data": {"name": "synthetic", "validation_tokens": tokens}}
        builder.add_cell(
            str(tokens), settings=settings, lengths=[FAST_LOSSES] * 3, contrastive=contrastive
        )
    few, many = builder.load_study().cells
    # The contrastive task ignores the setting.
    for metric in ("val_loss", "steps_to_target"):
        assert isinstance(estimate_metric_ratio(many, few, metric), MissingValue) != contrastive


def test_uncounted_flops_are_a_missing_value(builder):
    base, counted = builder.add_cell("counted", memory={"flops": 300}).load_study().cells
    assert isinstance(estimate_metric(base, "flops"), MissingValue)
    assert estimate_metric(counted, "flops").interval == (300, 300)


def test_the_cell_that_sets_the_target_needs_only_its_final_loss(tmp_path):
    builder = ResultBuilder(tmp_path).add_cell("claimed", lengths=[FAST_LOSSES | {35: None}] * 3)
    claimed, broken = (
        builder.add_cell("broken", losses=["oom"] * 3, baseline="broken").load_study().cells
    )
    assert estimate_metric(claimed, "steps_to_target").value == 100
    assert estimate_metric(broken, "steps_to_target") == MissingValue("oom: planted oom")


def test_a_diverged_seed_makes_the_mean_loss_missing(builder):
    _, diverged = builder.add_cell("wild", losses=(1.0, None, 1.0)).load_study().cells
    assert estimate_metric(diverged, "val_loss") == MissingValue(
        "diverged on 1 of 3 seeds", diverged=True
    )


def test_steps_to_target_interpolate_final_losses(builder):
    builder.add_cell("quick", losses=[1.8] * 3, times=[0.2] * 5, lengths=[FAST_LOSSES] * 3)
    base, quick = builder.load_study().cells
    steps = math.sqrt(50 * 70)
    assert estimate_metric(base, "steps_to_target").value == 100
    assert estimate_metric(quick, "steps_to_target").value == pytest.approx(steps)
    assert estimate_metric(quick, "seconds_to_target").value == pytest.approx(steps * 0.2)
    assert estimate_metric_ratio(quick, base, "seconds_to_target").value == pytest.approx(
        steps * 0.2 / 10
    )


def test_each_seed_targets_the_baseline_loss_of_the_same_seed(tmp_path):
    builder = ResultBuilder(tmp_path, seeds=[0, 1]).add_cell("base", losses=(2.1, 1.9))
    _, quick = (
        builder.add_cell("quick", losses=(1.8, 1.8), lengths=[FAST_LOSSES] * 2).load_study().cells
    )
    assert estimate_metric(quick, "steps_to_target").value == pytest.approx(math.sqrt(50 * 70))


def test_one_seed_that_misses_the_target_leaves_the_interval_open(builder):
    builder.add_cell(
        "mixed", losses=(1.8, 1.8, 2.3), lengths=[FAST_LOSSES, FAST_LOSSES, SLOW_LOSSES]
    )
    base, mixed = builder.load_study().cells
    assert estimate_metric_ratio(mixed, base, "steps_to_target").interval[1] == math.inf


def test_a_target_reached_at_the_shortest_length_is_only_a_bound(builder):
    builder.add_cell("instant", losses=[1.5] * 3, lengths=[dict.fromkeys(FAST_LOSSES, 1.6)] * 3)
    base, instant = builder.load_study().cells
    assert estimate_metric_ratio(instant, base, "steps_to_target").interval == pytest.approx(
        (0, 0.35)
    )


def test_a_diverged_length_gives_no_steps_to_target(builder):
    builder.add_cell(
        "wild", losses=[1.8] * 3, lengths=[FAST_LOSSES, FAST_LOSSES, FAST_LOSSES | {140: None}]
    )
    assert estimate_metric(builder.load_study().cells[1], "steps_to_target").diverged


@given(st.lists(st.floats(1, 3), min_size=5, max_size=5), st.floats(0.5, 3.5), st.floats(0, 1))
def test_an_easier_target_never_takes_more_steps(final_losses, target, offset):
    losses = dict(zip((35, 50, 70, 100, 140), final_losses, strict=True))
    hard, easy = interpolate_crossing(losses, target), interpolate_crossing(losses, target + offset)
    assert 35 <= easy.steps <= hard.steps + 1e-9 <= 140.001
    assert (hard.outcome == "not reached") == (min(final_losses) > target)
