"""The kernel registry, and the PyTorch and Triton symmetric matmuls against float64."""

import importlib.util
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from nexus.kernels import batched_matmul, get_kernel, matmul
from nexus.kernels.matmul import symmetric_matmul
from nexus.training._utils.device_profile import create_cpu_profile
from nexus.training.optimizers._newton_schulz import orthogonalize_matrices
from tests.support.optimizers import check_symmetric_matmul, make_params


@given(st.integers(1, 3), st.integers(1, 20), st.integers(1, 9), st.booleans(), st.booleans())
def test_panels_give_the_full_matmul(batch_size, size, depth, tall, with_addend):
    with mock.patch.object(matmul, "_PANEL_WIDTH", 3):
        check_symmetric_matmul(
            symmetric_matmul, batch_size, size, depth, tall, with_addend, torch.float32
        )


def test_registry_prefers_a_device_kernel_and_never_substitutes_a_backend():
    assert get_kernel("symmetric_matmul", "cpu") is symmetric_matmul
    assert get_kernel("symmetric_matmul", "cuda") is batched_matmul
    assert get_kernel("symmetric_matmul", "cuda", "triton") is not batched_matmul
    with pytest.raises(ValueError, match="no 'triton' kernel for device type 'cpu'"):
        get_kernel("symmetric_matmul", "cpu", "triton")


@pytest.mark.parametrize(
    ("features", "dtype"), [({"avx2": True}, torch.float32), ({"amx_bf16": True}, torch.bfloat16)]
)
def test_cpu_matmul_dtype_is_bf16_only_with_native_instructions(features, dtype):
    with mock.patch("torch.cpu.get_capabilities", return_value=features):
        assert create_cpu_profile().matmul_dtype == dtype


@pytest.fixture
def interpreted_kernel(monkeypatch):
    """Import a copy of the module, since Triton selects its interpreter at kernel definition."""
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    spec = importlib.util.find_spec("nexus.kernels.triton.symmetric_matmul")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.triton_symmetric_matmul


# The interpreter's bf16 matmul is incorrect, so only the GPU tests cover bf16.
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    "case", [(1, 1, 1, False, False), (2, 130, 70, True, True), (1, 257, 33, False, False)], ids=str
)
def test_triton_kernel_matches_float64_in_the_interpreter(interpreted_kernel, case, dtype):
    check_symmetric_matmul(interpreted_kernel, *case, dtype)


def test_newton_schulz_on_the_triton_kernel_matches_the_pytorch_path(interpreted_kernel):
    matrices = make_params([(1, 136, 272)])[0].detach()
    assert_close(
        orthogonalize_matrices(matrices.clone(), 2, matmul=interpreted_kernel),
        orthogonalize_matrices(matrices, 2),
    )


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_triton_kernel_compiles_for_an_h100(dtype):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from nexus.kernels.triton.symmetric_matmul import (
        LAUNCH_OPTIONS,
        TILE_DEPTH_BYTES,
        TILE_SIZE,
        symmetric_matmul_kernel,
    )

    constants = {
        "depth": 3072,
        "has_addend": True,
        "precision": "ieee",
        "tile": TILE_SIZE,
        "tile_depth": TILE_DEPTH_BYTES // 2,
        "left_depth_stride": 1,
        "right_depth_stride": 1,
    }
    signature = (
        dict.fromkeys(symmetric_matmul_kernel.arg_names, "i32")
        | dict.fromkeys(["left", "right", "addend", "result"], f"*{dtype}")
        | dict.fromkeys(["alpha", "beta"], "fp32")
        | dict.fromkeys(constants, "constexpr")
    )
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, kind in enumerate(signature.values())
        if kind not in ("fp32", "constexpr")
    }
    source = triton.compiler.ASTSource(symmetric_matmul_kernel, signature, constants, aligned)
    kernel = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=LAUNCH_OPTIONS)
    assert "wgmma" in kernel.asm["ptx"], "it must use the tensor cores"
    assert kernel.metadata.shared <= 227 * 1024
