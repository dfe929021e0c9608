"""Generated multi-tensor kernels, in Triton's interpreter and compiled for an H100."""

import re
from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest
import torch

from nexus._torch import OperatorMode, disable_dispatch_modes
from nexus.kernels.triton import multi_tensor
from nexus.training._utils.device_profile import (
    CUDA_PROFILE,
    create_cpu_profile,
    override_device_profile,
)
from nexus.training.optimizers import AdamW, Lion
from nexus.training.optimizers._param_batch import apply_update
from tests.support.multi_tensor import (
    MULTI_TENSOR,
    check_grad_scale,
    check_irregular_tensors,
    check_matches_eager,
)
from tests.support.optimizers import (
    MXFP4,
    MXFP8,
    OPTIMIZERS,
    assert_bitwise_equal,
    make_params,
    restore_params,
    run_steps,
    set_gradients,
)

triton = pytest.importorskip("triton")
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def interpreter(monkeypatch):
    """Interpret the kernels, and round each parameter by its own indices on both paths."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    multi_tensor.compile_multi_tensor_kernel.cache_clear()
    with override_device_profile(CPU, replace(create_cpu_profile(), unbucketed_numel=0)):
        yield
    multi_tensor.compile_multi_tensor_kernel.cache_clear()


def mark_slow(*cases):
    return [pytest.param(*case, marks=pytest.mark.slow) for case in cases]


@pytest.mark.parametrize(
    ("name", "weights", "state_bits"),
    [
        ("adamw", torch.float32, 32),
        ("lion", torch.float16, 32),
        *mark_slow(*((name, torch.float32, 32) for name in OPTIMIZERS if name != "adamw")),
        *mark_slow(*((name, torch.float16, 8) for name in OPTIMIZERS)),
        *mark_slow(("adamw", torch.bfloat16, 32), ("lion", MXFP8, 8)),
    ],
    ids=str,
)
def test_kernel_matches_eager(name, weights, state_bits):
    check_matches_eager(name, weights, state_bits, "cpu")


def test_irregular_and_replaced_tensors_are_updated_in_place():
    check_irregular_tensors("cpu")


@pytest.mark.parametrize(
    ("name", "compile"),
    [*((name, False) for name in OPTIMIZERS), ("lion", "triton"), *mark_slow(("muon", "triton"))],
)
def test_grad_scale_equals_scaling_the_gradients(name, compile):
    check_grad_scale(name, compile, "cpu")


@pytest.mark.parametrize("weights", [torch.float64, MXFP4], ids=str)
def test_storage_without_a_kernel_uses_the_pytorch_path(weights):
    with mock.patch("nexus.kernels.compile.KernelDispatcher._build_kernel", return_value=None):
        actual = run_steps(Lion(make_params([(4, 64)], weights), compile="triton"), 2)
    assert_bitwise_equal(actual, run_steps(Lion(make_params([(4, 64)], weights)), 2))


def test_resumed_run_has_the_same_bits():
    def build():
        params = make_params([(3, 40), (5,)], torch.float16)
        return params, Lion(params, lr=1e-3, state_bits=8, compile="triton")

    (_, uninterrupted), (params, resumed) = build(), build()
    restore_params(params, run_steps(uninterrupted, 1))
    resumed.load_state_dict(uninterrupted.state_dict())
    assert_bitwise_equal(run_steps(resumed, 1, start=1), run_steps(uninterrupted, 1, start=1))


def test_kernel_increments_the_version_counter():
    (weight,) = make_params([(5,)])
    stale = weight.square().sum()
    run_steps(Lion([weight], compile="triton"), 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_rule_without_a_translation_warns_and_is_applied_once():
    def apply_cumulative_update(weight, grad, **step):
        apply_update(weight, grad.cumsum(-1), **step)

    class Cumulative(Lion):
        def _update_batch(self, batch):
            batch.update_weights(apply_cumulative_update, lr=batch.lr, decay=0.0)

    optimizer = Cumulative(make_params(), lr=0.1, compile="triton")
    with pytest.warns(UserWarning, match="aten.cumsum.default has no translation"):
        actual = run_steps(optimizer, 2)
    assert optimizer.code_path == "eager (the compiler failed)"
    assert_bitwise_equal(actual, run_steps(Cumulative(make_params(), lr=0.1), 2))


def test_invalid_options_are_rejected(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(ValueError, match="compile='triton' needs parameters on a CUDA device"):
        run_steps(Lion(make_params(), compile="triton"), 1)
    with pytest.raises(ValueError, match="grad_scale must be a tensor with one element"):
        Lion(make_params()).step(grad_scale=0.5)


class OperatorTrace(OperatorMode):
    """Records the operators of a step, and the bytes of the tensors that they compute."""

    def __init__(self):
        super().__init__()
        self.count = self.bytes = 0

    def dispatch_operator(self, op, args, kwargs):
        result = op(*args, **kwargs)
        if not op.is_view:
            self.count += 1
            self.bytes += 2 * result.nbytes if torch.is_tensor(result) else 0
        return result


def trace_step(name, shapes, dtype, state_bits, monkeypatch):
    """Return the launches, the other operators and the bytes of one step with clipping."""
    from triton.runtime.interpreter import InterpreterBuilder

    params, totals = make_params(shapes, dtype), Counter()
    optimizer = OPTIMIZERS[name](params, state_bits=state_bits, compile="triton")
    run_steps(optimizer, 1)
    set_gradients(params, 1)
    scale, launch = torch.tensor(0.5), multi_tensor.MultiTensorKernel.launch
    optimizer.step(grad_scale=scale)

    def count_bytes(method, mask_index):
        def access(self, pointers, *args, **kwargs):
            size = pointers.get_element_ty().primitive_bitwidth // 8
            totals["bytes"] += size * int(args[mask_index].data.sum())
            return method(self, pointers, *args, **kwargs)

        return access

    def count_launch(*args):
        totals["launches"] += 1
        with disable_dispatch_modes():  # the interpreter copies its arguments
            return launch(*args)

    with monkeypatch.context() as patch:
        for method, mask_index in [("create_masked_load", 0), ("create_masked_store", 1)]:
            original = getattr(InterpreterBuilder, method)
            patch.setattr(InterpreterBuilder, method, count_bytes(original, mask_index))
        patch.setattr(multi_tensor.MultiTensorKernel, "launch", count_launch)
        patch.setattr("nexus.kernels.compile.is_in_dispatch_mode", lambda: False)
        with OperatorTrace() as trace:
            optimizer.step(grad_scale=scale)
    assert optimizer.code_path == MULTI_TENSOR
    return totals["launches"], trace.count, totals["bytes"] + trace.bytes


# The bytes per element that each rule must read plus those that it must write.
@pytest.mark.parametrize(
    ("name", "dtype", "state_bits", "required_bytes"),
    [
        ("lion", torch.float32, 32, 12 + 8),
        *mark_slow(
            ("adamw", torch.float32, 32, 16 + 12),
            ("sophia", torch.float32, 32, 16 + 8),
            ("schedule_free", torch.float32, 32, 16 + 12),
            ("prodigy", torch.float32, 32, 16 + 4 + 16 + 12),
            ("adamw", torch.float16, 32, 12 + 10),
            ("adamw", torch.float16, 8, 6 + 4),
        ),
    ],
    ids=str,
)
def test_step_moves_the_required_bytes_in_a_constant_number_of_launches(
    name, dtype, state_bits, required_bytes, monkeypatch
):
    few, many = (
        trace_step(name, [(32, 64 + 32 * i) for i in range(count)], dtype, state_bits, monkeypatch)
        for count in (2, 5)
    )
    assert few[:2] == many[:2]
    assert many[0] == (2 if name == "prodigy" else 1)
    numel = sum(32 * (64 + 32 * i) for i in range(5))
    assert 1 <= many[2] / (required_bytes * numel) <= 1.1


@pytest.mark.parametrize(
    ("name", "dtype", "state_bits"),
    [
        ("lion", torch.float32, 32),
        *mark_slow(
            *((name, torch.bfloat16, 8) for name in OPTIMIZERS), ("adamw", torch.float16, 32)
        ),
    ],
    ids=str,
)
def test_kernel_compiles_for_an_h100_with_vector_accesses(name, dtype, state_bits, monkeypatch):
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction, MockTensor, mangle_type

    kernels = []

    def compile_for_h100(function, count, *dtypes, grid, **options):
        types = ["i32", *(mangle_type(MockTensor(dtype)) for dtype in dtypes)]
        signature = dict(zip(function.arg_names, types, strict=True))
        source = triton.compiler.ASTSource(function, signature)
        kernels.append(triton.compile(source, GPUTarget("cuda", 90, 32), options))

    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setattr("nexus.training.optimizers.base.can_launch_triton", lambda _: True)
    monkeypatch.setattr(JITFunction, "warmup", compile_for_h100)
    monkeypatch.setattr(JITFunction, "run", lambda *_, **__: None)
    params = make_params([(64, 64)], dtype)
    optimizer = OPTIMIZERS[name](params, state_bits=state_bits, compile="triton")
    if name == "soap":
        optimizer.param_groups[0]["max_precond_dim"] = 0
    for _ in range(2):
        set_gradients(params, 0)
        if getattr(optimizer, "hessian_due", False):
            optimizer.update_hessian(tokens=4)
            set_gradients(params, 0)
        with mock.patch("nexus.training.optimizers.muon.orthogonalize_matrices", lambda x, *_: x):
            optimizer.step(grad_scale=torch.ones(()))
    assert optimizer.code_path == MULTI_TENSOR
    for kernel in kernels:
        assert re.search(r"ld\.global\.v4\.b32", kernel.asm["ptx"])
        assert re.search(r"st\.global\.v[24]\.b32", kernel.asm["ptx"])


def test_default_cuda_profile_updates_hidden_matrices_in_place():
    params = make_params([(768, 768)] * 2)
    optimizer = AdamW(params, compile=False)
    set_gradients(params, 0)
    with (
        override_device_profile(CPU, CUDA_PROFILE),
        mock.patch("torch.cat", side_effect=AssertionError("a matrix was concatenated")),
    ):
        optimizer.step()
