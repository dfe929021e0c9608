"""Multi-tensor kernels and captured steps on a CUDA device."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from nexus.training._utils.device_profile import CUDA_PROFILE, override_device_profile
from nexus.training.optimizers import AdamW, Lion
from tests.support.multi_tensor import (
    MULTI_TENSOR,
    check_captured_steps,
    check_grad_scale,
    check_irregular_tensors,
    check_matches_eager,
)
from tests.support.optimizers import (
    MXFP8,
    assert_bitwise_equal,
    each_optimizer,
    make_params,
    snapshot_tensors,
)

pytestmark = pytest.mark.gpu


@each_optimizer
@pytest.mark.parametrize(
    ("weights", "state_bits"),
    [(torch.float32, 32), (torch.bfloat16, 32), (torch.float16, 8), (MXFP8, 8)],
    ids=str,
)
def test_kernel_matches_eager(name, weights, state_bits):
    # Without buckets, both paths round each parameter by its own indices.
    with override_device_profile(torch.device("cuda"), replace(CUDA_PROFILE, unbucketed_numel=0)):
        check_matches_eager(name, weights, state_bits, "cuda")


def test_irregular_and_replaced_tensors_are_updated_in_place():
    check_irregular_tensors("cuda")


@each_optimizer
def test_grad_scale_equals_scaling_the_gradients(name):
    check_grad_scale(name, "triton", "cuda")


def capture_graph(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph.replay


@pytest.mark.parametrize(
    ("name", "compile"),
    [(name, "triton") for name in ("adamw", "lion", "schedule_free", "muon")]
    + [("adamw", "inductor"), ("adamw", False)],
)
def test_graph_replays_equal_eager_steps(name, compile):
    check_captured_steps(name, compile, "cuda", capture_graph)


def test_uploads_do_not_race_while_the_host_runs_ahead():
    def run(is_delayed):
        params = make_params([(16, 300)] * 50, device="cuda")
        grads = [[param.detach() + step for param in params] for step in range(20)]
        optimizer = AdamW(params, compile="triton")
        for step, step_grads in enumerate(grads):
            if not is_delayed:
                torch.cuda.synchronize()
            elif step == 1:
                torch.cuda._sleep(10**9)  # the host queues all other steps meanwhile
            for param, grad in zip(params, step_grads, strict=True):
                param.grad = grad
            optimizer.param_groups[0]["lr"] = 0.01 * (step + 1)
            optimizer.step()
        return snapshot_tensors(params)

    assert_bitwise_equal(run(True), run(False))


def test_tensor_with_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 40e9:
        pytest.skip("needs 40 GB of free GPU memory")
    weight = torch.ones((1 << 31) + 4099, device="cuda", requires_grad=True)
    weight.grad = torch.ones_like(weight)
    weight.grad[1 << 31 :] = -1
    optimizer = Lion([weight], lr=0.25, compile="triton")
    optimizer.step()
    assert optimizer.code_path == MULTI_TENSOR
    head, tail = weight.detach().split(1 << 31)
    assert_close(
        [x.item() for part in (head, tail) for x in part.aminmax()], [0.75] * 2 + [1.25] * 2
    )
