"""Optimizer code paths that need a CUDA device."""

import pytest
import torch
from torch.testing import assert_close

from nexus.training.loop import BackwardStepper
from tests.support.multi_tensor import MULTI_TENSOR
from tests.support.optimizers import (
    MXFP8,
    OPTIMIZERS,
    SHAPES,
    assert_bitwise_equal,
    build_quantized_model,
    check_symmetric_matmul,
    each_optimizer,
    has_quantized_weights,
    make_params,
    restore_params,
    run_steps,
    set_gradients,
    snapshot_tensors,
)

pytestmark = pytest.mark.gpu
each_backend = pytest.mark.parametrize("compile", ["inductor", "triton"])


@each_optimizer
@pytest.mark.parametrize("compile", [False, "inductor", "triton"])
def test_gpu_update_matches_cpu(name, compile):
    optimizer = OPTIMIZERS[name](make_params(device="cuda"), compile=compile)
    expected = run_steps(OPTIMIZERS[name](make_params()), 5)
    assert_close(run_steps(optimizer, 5), expected, rtol=1e-4, atol=1e-4, check_device=False)
    assert optimizer.code_path.startswith("compiled" if compile else "eager")


@each_backend
def test_in_place_kernel_runs_once(compile):
    weight = torch.ones(1 << 23, device="cuda", requires_grad=True)
    weight.grad = torch.full_like(weight, 1e-3)
    optimizer = OPTIMIZERS["lion"]([weight], lr=1e-3, weight_decay=0.0, compile=compile)
    optimizer.step()
    assert optimizer.code_path == (MULTI_TENSOR if compile == "triton" else "compiled")
    assert_close(weight.detach(), torch.full_like(weight, 0.999))


@each_optimizer
@each_backend
def test_steady_state_step_does_not_synchronize(name, compile):
    params = make_params(device="cuda")
    optimizer = OPTIMIZERS[name](params, compile=compile)
    run_steps(optimizer, 4)
    set_gradients(params, 4)
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("name", ["adamw", "muon"])
@each_backend
def test_compiled_bf16_weights_resume_exactly(name, compile):
    def build():
        return OPTIMIZERS[name](make_params(SHAPES, torch.bfloat16, "cuda"), compile=compile)

    uninterrupted, resumed = build(), build()
    restore_params(resumed.param_groups[0]["params"], run_steps(uninterrupted, 3))
    resumed.load_state_dict(uninterrupted.state_dict())
    assert_bitwise_equal(run_steps(resumed, 3, start=3), run_steps(uninterrupted, 3, start=3))


@each_optimizer
def test_compiled_quantized_update_matches_cpu_without_synchronizing(name):
    shapes = [(64, 64), (64, 64), (5, 37)]
    params = make_params(shapes, MXFP8, "cuda")
    optimizer = OPTIMIZERS[name](params, state_bits=8, compile="inductor")
    actual, expected = (
        torch.cat([value.flatten().cpu() for value in run_steps(each, 2)[:2]])
        for each in (optimizer, OPTIMIZERS[name](make_params(shapes, MXFP8), state_bits=8))
    )
    assert optimizer.code_path == "compiled"
    # Buckets are larger on a GPU, but both devices bucket these together, so they round alike.
    assert (actual != expected).float().mean() < 0.02
    set_gradients(params, 2)
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_quantized_model_moves_to_the_gpu_and_steps_in_backward():
    model = build_quantized_model().cuda()
    assert has_quantized_weights(model)
    assert_bitwise_equal(
        snapshot_tensors(model.parameters()),
        snapshot_tensors(build_quantized_model().parameters()),
        check_device=False,
    )
    before = snapshot_tensors(model.parameters())
    stepper = BackwardStepper(model, OPTIMIZERS["adamw"](model.parameters(), state_bits=8))
    with stepper.stepping():
        model(torch.ones(3, 37, device="cuda")).sum().backward()
    assert not any(map(torch.equal, snapshot_tensors(model.parameters()), before))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("case", [(3, 300, 70, True, True), (2, 768, 256, False, False)], ids=str)
def test_triton_kernel_matches_float64(case, dtype):
    from nexus.kernels.triton.symmetric_matmul import triton_symmetric_matmul

    check_symmetric_matmul(triton_symmetric_matmul, *case, dtype, "cuda")


@pytest.mark.parametrize(
    ("name", "options"), [("muon", {"product_dtype": None}), ("soap", {"max_precond_dim": 256})]
)
def test_triton_backend_matches_torch_backend(name, options):
    start = make_params([(256, 1024)], device="cuda")[0].detach()
    plain, triton = (
        run_steps(
            OPTIMIZERS[name](make_params([(256, 1024)], device="cuda"), triton=t, **options), 3
        )
        for t in (False, True)
    )
    assert (triton[0] - plain[0]).norm() < 0.05 * (plain[0] - start).norm()
