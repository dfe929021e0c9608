"""The gradient scaler matches torch's, counts skipped updates and reports a collapse."""

import math
import warnings

import pytest
import torch

from nexus.training.mixed_precision import GradScaler, LossScaleCollapseWarning, PrecisionConfig


def run_steps(scaler, gradients):
    weight = torch.zeros((), requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=1)
    for gradient in gradients:
        optimizer.zero_grad()
        scaler.scale(weight * gradient).backward()
        scaler.step(optimizer)
        scaler.update()
    return weight.item(), scaler.get_scale()


def test_scaler_matches_torch_and_counts_skipped_updates():
    gradients, scaler = (
        [1, math.inf, 2, 3, math.nan, math.inf],
        GradScaler("cpu", growth_interval=2),
    )
    assert run_steps(scaler, gradients) == run_steps(
        torch.amp.GradScaler("cpu", growth_interval=2), gradients
    )
    assert (scaler.skipped_steps, scaler.skipped_in_a_row, scaler.collapsed) == (3, 2, False)


def test_a_collapse_is_reported_once_and_counted_after_the_scale_has_reached_zero():
    scaler = PrecisionConfig("fp16").create_grad_scaler(torch.device("cpu"))
    with pytest.warns(
        LossScaleCollapseWarning, match="0.5, with 17 consecutive updates skipped"
    ) as caught:
        assert run_steps(scaler, [math.nan] * 200) == (0, 0)
    assert (len(caught), scaler.collapsed, scaler.skipped_steps) == (1, True, 200)


def test_low_scale_without_overflow_is_not_a_collapse():
    with warnings.catch_warnings(action="error", category=LossScaleCollapseWarning):
        assert run_steps(GradScaler("cpu", init_scale=0.25), [1, 1]) == (-2, 0.25)


def test_counters_survive_a_resume_and_torch_state_loads():
    scaler, resumed = GradScaler("cpu"), GradScaler("cpu")
    run_steps(scaler, [math.inf, 1, math.inf])
    resumed.load_state_dict(scaler.state_dict())
    assert (resumed.skipped_steps, resumed.skipped_in_a_row, resumed.get_scale()) == (2, 1, 2**14)
    resumed.load_state_dict(torch.amp.GradScaler("cpu").state_dict())
    assert (resumed.skipped_steps, resumed.get_scale()) == (0, 2**16)
