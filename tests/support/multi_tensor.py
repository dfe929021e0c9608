"""Checks of multi-tensor and captured optimizer steps, which run on a CPU and on a GPU."""

import torch
from torch import nn
from torch.testing import assert_close

from nexus.training.optimizers import AdamW
from nexus.training.optimizers.capture import CapturedStep
from tests.support.optimizers import (
    OPTIMIZERS,
    assert_bitwise_equal,
    make_params,
    run_steps,
    sample_noise_like,
    set_gradients,
    snapshot_tensors,
)

MULTI_TENSOR = "compiled (multi-tensor)"


def check_matches_eager(name, weights, state_bits, device):
    # A full tile with a partial one, rows that end in a partial block, a vector and a scalar.
    shapes = [(66, 32), (9, 37), (9, 37), (5,), ()]
    options = {"max_precond_dim": 9} if name == "soap" else {}
    kernel, eager = (
        OPTIMIZERS[name](
            make_params(shapes, weights, device), state_bits=state_bits, compile=flag, **options
        )
        for flag in ("triton", False)
    )
    actual, expected = (
        torch.cat([value.flatten() for value in run_steps(each, 3)]) for each in (kernel, eager)
    )
    assert kernel.code_path == MULTI_TENSOR
    if weights == torch.float32 and state_bits == 32:
        assert_close(actual, expected)
    else:  # a difference in the last fp32 bit may flip a few stochastic roundings
        assert (actual != expected).float().mean() < 0.005


def check_irregular_tensors(device):
    """Compare with torch's AdamW, on views of a buffer whose other elements must not change."""

    def run(create_optimizer):
        buffer = sample_noise_like(torch.empty(9000, device=device), 0)
        views = [
            buffer[:0],
            buffer[1:4200],  # unaligned
            buffer[4300:4400:2],  # not dense
            buffer[4400:4520].view(2, 4, 5, 3).permute(0, 3, 1, 2),  # channels last
            buffer[4600:4636].view(6, 6),  # gets a transposed gradient
            buffer[4700:4710],  # gets a gradient in every second step
            buffer[4800:4810],  # gets an expanded gradient, and new storage
        ]
        params = [nn.Parameter(view) for view in views]
        optimizer, previous_grads = create_optimizer(params), []
        for step in range(4):
            previous_grads += [param.grad for param in params]  # so that addresses change
            set_gradients(params, step)
            params[4].grad = params[4].grad.T
            params[5].grad = params[5].grad if step != 1 else None
            params[6].grad = params[6].grad[:1].expand(10)
            if step == 3:
                params[6].data = params[6].detach().clone()
                state = optimizer.state[params[1]]
                state["exp_avg"] = state["exp_avg"] * 2
            optimizer.step()
        return buffer, params[6].detach()

    expected = run(lambda params: torch.optim.AdamW(params, lr=0.1, foreach=False))
    assert_close(run(lambda params: AdamW(params, lr=0.1, compile="triton")), expected)


def check_grad_scale(name, compile, device):
    params, reference_params = (make_params([(6, 6), (5,)], device=device) for _ in range(2))
    optimizer = OPTIMIZERS[name](params, compile=compile)
    reference = OPTIMIZERS[name](reference_params, compile=False)
    assert_close(run_steps(optimizer, 1), run_steps(reference, 1))

    set_gradients(params, 1)
    grads = [param.grad.clone() for param in params]
    for param, grad in zip(reference_params, grads, strict=True):
        param.grad = grad / 4
    optimizer.step(grad_scale=torch.tensor(0.25, device=device))
    reference.step()
    assert_close(params, reference_params)
    assert_bitwise_equal([param.grad for param in params], grads)


def check_captured_steps(name, compile, device, capture):
    """Compare replays with eager steps. `capture(function)` returns a function that replays."""

    def run(is_captured):
        params = make_params([(8, 64), (8, 64), (5,)], torch.bfloat16, device)
        optimizer = OPTIMIZERS[name](params, compile=compile)
        scale = torch.tensor(0.5, device=device)
        set_gradients(params, 0)
        optimizer.step(grad_scale=scale)
        if is_captured:
            captured = CapturedStep(optimizer)
            optimizer.param_groups[0]["lr"] = 0.01
            with captured.recording():
                replay = capture(lambda: optimizer.step(grad_scale=scale))
        for step in range(1, 5):
            optimizer.param_groups[0]["lr"] = 0.01 * step
            for param in params:
                param.grad.copy_(sample_noise_like(param, step))
            if is_captured:
                captured.prepare_replay()
                replay()
            else:
                optimizer.step(grad_scale=scale)
        return snapshot_tensors(params), optimizer.state_dict()["state"]

    (actual, state), (expected, expected_state) = run(True), run(False)
    assert_bitwise_equal(actual, expected)
    assert [each["step"] for each in state.values()] == [5] * len(expected_state)
