"""Probes measure custom steps and optimizers like the library's step, and match byte counts."""

from functools import cache
from pathlib import Path

import pytest

from tests.support.jobs import (
    SMALL_PARAMETER_COUNT,
    create_small_job,
    measure_in_process,
    measure_on_ranks,
)

PLUGIN_PATH = Path(__file__).with_name("sample_plugins.py")
WEIGHT_BYTES = 4 * SMALL_PARAMETER_COUNT
SGD = "{name: torch.optim:SGD, lr: 0.1}"


def measure_memory(**settings):
    return measure_in_process(create_small_job("memory", **settings)).memory


@cache
def measure_library_step():
    return measure_memory(clip="none")


@pytest.mark.parametrize(
    "name", ["step_zero_grad_last", "step_zero_grad_first", "step_zero_grad_before_backward"]
)
def test_custom_step_matches_library_bytes_for_any_zero_grad_order(name):
    custom = measure_memory(step=f"{PLUGIN_PATH}:{name}")
    for field in ("param_bytes", "grad_bytes", "optimizer_bytes", "flops"):
        assert getattr(custom, field) == getattr(measure_library_step(), field)
    assert custom.activation_bytes == pytest.approx(measure_library_step().activation_bytes, abs=16)
    assert (
        measure_library_step().peak_bytes - 16
        <= custom.peak_bytes
        <= measure_library_step().peak_bytes + WEIGHT_BYTES + 16
    )


def test_step_that_bypasses_optimizer_is_measured():
    manual = measure_memory(step=f"{PLUGIN_PATH}:step_with_manual_update")
    assert (manual.grad_bytes, manual.optimizer_bytes) == (WEIGHT_BYTES, 0)
    assert manual.activation_bytes == pytest.approx(measure_library_step().activation_bytes, abs=16)
    assert (
        measure_memory(step=f"{PLUGIN_PATH}:step_with_private_optimizer").optimizer_bytes
        == measure_library_step().optimizer_bytes
    )


def test_extra_allocation_appears_in_peak_memory_and_communication(ranks):
    step_spec = f"{{name: {PLUGIN_PATH}:step_with_extra_allocation, element_count: 1000000}}"
    assert measure_memory(step=step_spec).peak_bytes == pytest.approx(
        3 * WEIGHT_BYTES + 4_000_000, rel=1e-3
    )
    outcome = measure_on_ranks(
        ranks, create_small_job("communication", step=step_spec, parallelism="ddp")
    )
    assert outcome.communication.comm_bytes == WEIGHT_BYTES + 4_000_000


def test_probes_cover_full_period_of_step():
    periodic = measure_memory(
        step=f"{{name: {PLUGIN_PATH}:step_every_third_call, repeats_every: 3}}"
    )
    assert periodic.optimizer_bytes == measure_library_step().optimizer_bytes
    assert periodic.peak_bytes >= 4 * WEIGHT_BYTES + measure_library_step().activation_bytes


def test_optimizer_state_outside_state_dict_is_counted():
    wrapped = measure_memory(optimizer=f"{PLUGIN_PATH}:Lookahead")
    assert (wrapped.optimizer_bytes, wrapped.grad_bytes) == (2 * WEIGHT_BYTES, WEIGHT_BYTES)


def test_closure_passes_count_toward_flops():
    assert (
        measure_memory(optimizer=f"{PLUGIN_PATH}:TwoPasses").flops
        == 2 * measure_library_step().flops
    )


def measure_curve(**settings):
    return measure_in_process(create_small_job("convergence", **settings)).convergence.curve


def test_equivalent_custom_step_has_same_loss_curve():
    custom, expected = (
        measure_curve(step=f"{PLUGIN_PATH}:step_zero_grad_first"),
        measure_curve(clip="none"),
    )
    assert [p.val_loss for p in custom] == pytest.approx([p.val_loss for p in expected], rel=1e-5)
    assert custom[-1].train_loss == pytest.approx(expected[-1].train_loss, rel=1e-5)


def test_optimizer_train_and_eval_modes_are_called():
    shifted, baseline = (
        measure_curve(optimizer=f"{{name: {PLUGIN_PATH}:Shifted, lr: 0.1}}"),
        measure_curve(optimizer=SGD),
    )
    assert shifted[0].val_loss == pytest.approx(baseline[0].val_loss, rel=1e-5)
    assert shifted[1].train_loss != pytest.approx(baseline[1].train_loss, rel=1e-3)
