"""Compiled updates match eager ones, and `code_path` gives the reason for eager execution."""

import os
import subprocess
import sys
import textwrap

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

from nexus.kernels import can_compile
from nexus.kernels import compile as kernel_compile
from nexus.training.optimizers import AdamW, Lion
from tests.support.optimizers import (
    FP8,
    MXFP4,
    MXFP8,
    OPTIMIZERS,
    SHAPES,
    assert_bitwise_equal,
    each_optimizer,
    make_params,
    run_steps,
    take_step,
)

needs_compiler = pytest.mark.skipif(not can_compile("cpu"), reason="needs a C++ compiler")


@needs_compiler
@each_optimizer
def test_compiled_equals_eager(name):
    compiled, eager = (OPTIMIZERS[name](make_params(), compile=flag) for flag in (True, False))
    assert_close(run_steps(compiled, 5), run_steps(eager, 5))
    assert (compiled.code_path, eager.code_path) == ("compiled", "eager (compile=False)")


@needs_compiler
def test_compiled_stochastic_rounding_matches_eager():
    def run(compile):
        params = make_params([(300, 300)], torch.bfloat16)
        return run_steps(Lion(params, lr=1e-3, compile=compile), 3)[0]

    # A fused multiply-add may flip a few elements. Round-to-nearest would change a third.
    assert (run(True) != run(False)).float().mean() < 1e-3


@needs_compiler
@pytest.mark.parametrize(
    ("name", "weights"),
    [("lion", MXFP8)]
    + [
        pytest.param(*case, marks=pytest.mark.slow)
        for case in [*((name, MXFP8) for name in OPTIMIZERS), ("lion", MXFP4), ("lion", FP8)]
    ],
    ids=str,
)
@pytest.mark.slow
def test_compiled_quantized_update_matches_eager(name, weights):
    def run(compile):
        params = make_params([(64, 64), (64, 64), (1, 32), (9, 37)], weights)
        optimizer = OPTIMIZERS[name](params, state_bits=8, compile=compile)
        return torch.cat(
            [value.flatten() for value in run_steps(optimizer, 3)]
        ), optimizer.code_path

    (compiled, path), (eager, _) = run(True), run(False)
    assert path == "compiled"
    assert (compiled != eager).float().mean() < 2e-3


@needs_compiler
def test_new_lr_shape_or_memory_format_does_not_recompile():
    run_steps(Lion(make_params(), compile=True), 1)
    compilations = kernel_compile._compile_elementwise_kernel.cache_info().misses
    for shapes in ([(2,)], [(1,), (0,)], [(200, 200), (7, 5, 3)], [(64, 64, 3, 3)]):
        params, reference_params = make_params(shapes), make_params(shapes)
        if params[0].ndim == 4:
            params[0].data = params[0].data.contiguous(memory_format=torch.channels_last)
        options = {"lr": 1 / len(params[0]), "weight_decay": len(shapes) - 1}
        expected = run_steps(Lion(reference_params, **options), 3)
        assert_close(run_steps(Lion(params, compile=True, **options), 3), expected)
    assert kernel_compile._compile_elementwise_kernel.cache_info().misses == compilations


@needs_compiler
@pytest.mark.parametrize("length", [3, 4097, 3 * kernel_compile._EXAMPLE_NUMEL + 5])
def test_compiled_reduction_is_correct_at_any_length(length):
    def estimate_d(compile):
        optimizer = OPTIMIZERS["prodigy"](make_params([(length,)]), d0=0.1, compile=compile)
        run_steps(optimizer, 4)
        return optimizer.d

    assert 0.1 < estimate_d(True) == pytest.approx(estimate_d(False), rel=1e-5)


@needs_compiler
def test_parameter_count_decides_compilation_by_default():
    for elements, path in [(1 << 20, "eager (small model)"), (1 << 22, "compiled")]:
        weight = torch.ones(elements, requires_grad=True)
        weight.grad = torch.full_like(weight, 1e-3)
        optimizer = Lion([weight], lr=1e-3)
        optimizer.step()
        assert optimizer.code_path == path
        assert_close(weight.detach(), torch.full_like(weight, 0.999))


@needs_compiler
def test_kernel_receives_only_plain_tensors_on_one_device():
    """A kernel reads raw pointers, which a wrapper subclass does not have."""
    weight = torch.nn.Parameter(TwoTensor(torch.ones(5), torch.zeros(5)))
    weight.grad = TwoTensor(torch.ones(5), -torch.ones(5))
    Lion([weight], lr=0.25, compile=True).step()
    assert (weight.a.tolist(), weight.b.tolist()) == ([0.75] * 5, [0.25] * 5)
    assert (
        kernel_compile._flatten_operands(
            torch.ones(5), [torch.ones(5), torch.ones(5, device="meta")]
        )
        is None
    )


@needs_compiler
def test_coefficient_may_be_a_one_element_tensor():
    def run(beta):
        return run_steps(Lion(make_params(), betas=(beta, beta), compile=True), 3)

    assert_bitwise_equal(run(torch.tensor([0.5])), run(0.5))


@needs_compiler
def test_kernel_increments_the_version_counter():
    (weight,) = make_params([(5,)])
    stale = weight.square().sum()
    run_steps(Lion([weight], compile=True), 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.add(func.overloadpacket)
        return func(*args, **(kwargs or {}))


@needs_compiler
def test_dispatch_mode_sees_eager_operators_and_compilation_resumes():
    optimizer = Lion(make_params(), compile=True)
    with OperatorRecorder() as recorder:
        run_steps(optimizer, 1)
    assert torch.ops.aten.sign_ in recorder.seen
    assert optimizer.code_path == "eager (under a dispatch mode)"
    run_steps(optimizer, 1)
    assert optimizer.code_path == "compiled"
    with torch.compiler.set_stance("force_eager"):
        run_steps(optimizer, 1)
    assert optimizer.code_path == "eager (torch.compile is turned off)"


@each_optimizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, MXFP8], ids=str)
def test_step_never_reads_a_value_on_the_host(name, dtype):
    """Fake tensors have no values to read."""
    with FakeTensorMode():
        is_quantized = dtype is MXFP8
        params = make_params([(6, 32), (6, 32)] if is_quantized else [*SHAPES, (400, 800)], dtype)
        optimizer = OPTIMIZERS[name](params, state_bits=8 if is_quantized else 32, compile=True)

        def backward():
            for param in params:
                param.grad = torch.empty_like(param)

        for lr in (0.0, 0.1, 0.1, 0.1):
            optimizer.param_groups[0]["lr"] = lr
            take_step(optimizer, backward)
    assert optimizer.code_path == "eager (under a dispatch mode)"


@needs_compiler
def test_compiler_failure_warns_and_applies_the_step_once(monkeypatch):
    def raise_error(*_, **__):
        raise OSError("the compiler crashed")

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", raise_error)
    monkeypatch.setattr(
        kernel_compile,
        "_compile_elementwise_kernel",
        kernel_compile._compile_elementwise_kernel.__wrapped__,
    )
    optimizer = AdamW(make_params(), compile=True)
    with pytest.warns(UserWarning, match="(?s)compiler failed.*crashed"):
        result = run_steps(optimizer, 2)
    assert optimizer.code_path == "eager (the compiler failed)"
    assert_bitwise_equal(result, run_steps(AdamW(make_params()), 2))


def test_import_has_no_side_effects_and_step_needs_no_toolchain():
    script = """
        import os, sys
        sys.modules["triton"] = None
        import torch
        threads = len(os.listdir("/proc/self/task")) if sys.platform == "linux" else None
        from nexus.kernels import can_compile
        from nexus.training.optimizers import Lion
        assert not can_compile("cpu") and not can_compile("cuda") and not can_compile("mps")
        assert not torch.cuda.is_initialized()
        assert threads is None or len(os.listdir("/proc/self/task")) == threads
        weight = torch.ones(5, requires_grad=True)
        weight.grad = torch.ones(5)
        optimizer = Lion([weight], lr=0.25, compile=True)
        optimizer.step()
        print(optimizer.code_path, weight[0].item())
    """
    process = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)],
        env={**os.environ, "CXX": "no-such-compiler"},
        capture_output=True,
        text=True,
    )
    assert process.stdout == "eager (no C++ compiler) 0.75\n", process.stderr
