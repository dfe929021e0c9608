"""The convergence probe: loss curves, reproducibility and divergence."""

import math

import pytest
import torch

from nexus_bench.harness.probes.cpu_emulation import emulate_16_bit_matmul
from nexus_bench.workloads.data.builtin_text import SYNTHETIC_ENTROPY
from tests.support.jobs import create_small_job, measure_in_process, measure_on_ranks


def list_losses(outcome):
    curve = outcome.convergence.curve
    return [point.val_loss for point in curve] + [point.train_loss for point in curve[1:]]


def test_loss_decreases_from_chance_and_stays_above_entropy():
    job = create_small_job("convergence", steps=100, eval_interval=40, optimizer="{lr: 0.02}")
    curve = measure_in_process(job).convergence.curve
    assert [point.step for point in curve] == [0, 40, 80, 100]
    assert curve[0].val_loss == pytest.approx(math.log(256), rel=0.01)
    assert SYNTHETIC_ENTROPY < curve[-1].val_loss < curve[0].val_loss - 0.5


@pytest.mark.parametrize(
    "settings",
    [
        {"accumulation": 4},
        {"parallelism": "ddp", "accumulation": 2},
        {"parallelism": "{name: fsdp2, ranks: 4}"},
    ],
)
def test_accumulation_and_data_parallelism_match_one_process(ranks, settings):
    expected = list_losses(measure_in_process(create_small_job("convergence")))
    split = measure_on_ranks(ranks, create_small_job("convergence", **settings))
    assert list_losses(split) == pytest.approx(expected, rel=1e-5)


def test_initial_losses_depend_only_on_seed():
    def get_initial_losses(**settings):
        first, second = measure_in_process(
            create_small_job("convergence", **settings)
        ).convergence.curve[:2]
        return first.val_loss, second.train_loss

    assert get_initial_losses(optimizer="lion") == get_initial_losses(optimizer="adamw")
    assert not set(get_initial_losses(seed=1)) & set(get_initial_losses(seed=0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_emulated_matmul_matches_torch(dtype):
    left, right = torch.randn(2, 50, 50, generator=torch.Generator().manual_seed(0), dtype=dtype)
    with emulate_16_bit_matmul():
        result = left @ right.T
    torch.testing.assert_close(result, left @ right.T)


def test_evaluating_does_not_change_the_run():
    often, once = (
        measure_in_process(create_small_job("convergence", eval_interval=n)) for n in (1, 100)
    )
    assert often.convergence.val_loss == once.convergence.val_loss


@pytest.mark.parametrize(("lr", "reason"), [(3.0, "rose from"), (1e30, "not finite at step")])
def test_diverged_run_keeps_its_curve(lr, reason):
    outcome = measure_in_process(create_small_job("convergence", optimizer=f"{{lr: {lr:e}}}"))
    assert outcome.status == "diverged"
    assert reason in outcome.reason
    assert outcome.convergence.val_loss is None
    assert outcome.convergence.curve[0].val_loss is not None


def test_a_diverged_step_is_not_timed():
    outcome = measure_in_process(create_small_job("throughput", optimizer="{lr: 1e30}"))
    assert (outcome.status, outcome.throughput) == ("diverged", None)
