"""The hardware matmul path: with simulated tensor cores on a CPU, and on a GPU if available."""

import math
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from nexus.kernels.backends import get_kernel
from nexus.training.mixed_precision import (
    FP4Config,
    FP4Linear,
    FP8Config,
    FP8Linear,
    MXFP8Config,
    MXFP8Linear,
    PrecisionConfig,
    Quantizer,
    account_of,
    linear,
)
from nexus.training.mixed_precision import scaled_matmul as scaled
from nexus_bench.workloads.decoder import Decoder
from tests.support.quantization import (
    compute_relative_error,
    generate_heavy_tailed,
    run_forward_backward,
)

CUDA = torch.device("cuda")
LAYERS = {
    "fp8": (FP8Linear, FP8Config()),
    "fp8-rows": (FP8Linear, FP8Config(gradient_format="e4m3", scaling="row")),
    "mxfp8": (MXFP8Linear, MXFP8Config()),
    "mxfp4": (FP4Linear, FP4Config(stochastic_rounding=False)),
}
QUANTIZERS = [
    Quantizer(),
    Quantizer("e5m2", 64, "e8m0_floor"),
    Quantizer("e4m3", "row"),
    Quantizer("e5m2", "tensor"),
]


def patch_gpu_properties(monkeypatch, capability, hip=None):
    gpu = SimpleNamespace(major=capability[0], minor=capability[1])
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.version, "hip", hip)


@pytest.mark.parametrize(
    ("capability", "hip", "choice", "native"),
    [
        ((5, 2), None, "fp32", set()),
        ((7, 5), None, "fp16", set()),
        ((8, 0), None, "bf16", set()),
        ((8, 9), None, "fp8", {"fp8"}),
        ((9, 0), None, "fp8", {"fp8"}),
        ((10, 0), None, "fp8", {"fp8", "mxfp8", "mxfp4"}),
        ((10, 3), None, "fp8", {"fp8", "mxfp8", "mxfp4"}),
        ((12, 0), None, "fp8", {"fp8", "mxfp8"}),
        ((9, 4), "7", "bf16", set()),
        ((9, 5), "7", "fp8", {"fp8"}),
    ],
)
def test_precision_selection_follows_compute_capability(
    monkeypatch, capability, hip, choice, native
):
    patch_gpu_properties(monkeypatch, capability, hip)
    model = torch.nn.Linear(2048, 2048, device="meta")
    assert PrecisionConfig.for_device("cuda", model, compiled=True).name == choice
    names = ["fp8", "mxfp8", "fp4", "mxfp4"]
    assert {name for name in names if PrecisionConfig(name).is_native(CUDA)} == native
    for config in (FP8Config("e5m2"), MXFP8Config(64), MXFP8Config(e4m3_backward=False)):
        assert not scaled.supports_scaled_matmul(config.scheme, CUDA)


def test_fp8_is_selected_only_for_the_wide_layers_of_a_compiled_model(monkeypatch):
    patch_gpu_properties(monkeypatch, (9, 0))
    with torch.device("meta"):
        narrow, wide = (Decoder(2, width, 8, 50_000, tied=False) for width in (1024, 2048))
        wide.blocks[1].attention.key = torch.nn.Linear(2048, 256)
    select = partial(PrecisionConfig.for_device, "cuda")
    assert select() == select(wide) == select(narrow, compiled=True) == PrecisionConfig("bf16")
    select(wide, compiled=True).apply(wide, torch.device("meta"))
    assert account_of(wide).skipped.keys() == {"blocks.1.attention.key", "head"}


def simulate_scaled_mm(a, b, scales, dtype, fast=False):
    """Check cuBLAS's layout requirements, and decode the swizzled scales with torchao."""
    assert a.stride() == b.T.stride() == (a.shape[1], 1)
    assert a.shape[1] % 16 == b.shape[1] % 16 == 0
    assert {a.dtype, b.dtype} != {torch.float8_e5m2}
    if scales[0].dtype == torch.float32:
        return torch._scaled_mm(a, b, *scales, out_dtype=dtype, use_fast_accum=fast)
    unswizzle = pytest.importorskip("torchao.prototype.mx_formats.utils").from_blocked
    quantizer = Quantizer("e2m1" if a.dtype == torch.float4_e2m1fn_x2 else "e4m3")
    blocks, values = a.shape[1] * 8 // quantizer.element_format.bits // 32, []
    for codes, tiles in zip((a, b.T), scales, strict=True):
        assert tiles.shape == (math.ceil(len(codes) / 128) * math.ceil(blocks / 4) * 512,)
        unswizzled = unswizzle(tiles.view(torch.uint8), len(codes), blocks)
        values.append(quantizer.dequantize(codes.view(torch.uint8), unswizzled))
    return (values[0] @ values[1].T).to(dtype)


@pytest.mark.parametrize("master_weights", [True, False])
@pytest.mark.parametrize("shape", [(1, 5, 3), (130, 160, 75), (32, 32, 1)])
@pytest.mark.parametrize("name", LAYERS)
def test_scaled_matmul_matches_emulation(monkeypatch, name, shape, master_weights):
    (layer_class, config), (tokens, inputs, outputs) = LAYERS[name], shape
    layer = layer_class(inputs, outputs, config=config, master_weights=master_weights)
    x, gradient = (
        generate_heavy_tailed(tokens, inputs),
        generate_heavy_tailed(tokens, outputs, seed=1),
    )
    emulated, calls = run_forward_backward(layer, x, gradient), []

    def record_call(*args, **kwargs):
        calls.append(args)
        return simulate_scaled_mm(*args, **kwargs)

    monkeypatch.setattr(linear, "supports_scaled_matmul", lambda *_: True)
    monkeypatch.setattr(scaled, "scaled_mm", record_call)
    monkeypatch.setattr(
        scaled.F, "scaled_mm", lambda a, b, s, _, t, *__: record_call(a, b, (s, t), torch.bfloat16)
    )
    limit = 2**-8 if name.startswith("mx") else 1e-6  # their results are bf16
    assert (
        max(map(compute_relative_error, run_forward_backward(layer, x, gradient), emulated)) < limit
    )
    assert len(calls) == 3


@pytest.mark.parametrize("bias", [True, False])
def test_compiled_scaled_path_matches_eager(monkeypatch, bias):
    monkeypatch.setattr(linear, "supports_scaled_matmul", lambda *_: True)
    layer, x, gradient = (
        FP8Linear(40, 32, bias=bias),
        generate_heavy_tailed(50, 40),
        generate_heavy_tailed(50, 32),
    )
    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert_close(
        run_forward_backward(compiled, x, gradient), run_forward_backward(layer, x, gradient)
    )


def check_kernel(quantizer, shape, dtype, device="cpu"):
    matrix = generate_heavy_tailed(*shape, orders=7).to(device, dtype)
    matrix[: shape[0] // 2, :32] = 0
    for special_value in (1.0, math.inf, math.nan):
        matrix[-1, -1] = special_value
        results = get_kernel("quantize_rowwise_and_colwise", "cuda", "triton")(matrix, quantizer)
        for actual, operand in zip(results, (matrix, matrix.T), strict=True):
            expected = quantizer.quantize(operand)
            finite = quantizer.dequantize(*expected).isfinite()
            assert torch.equal(actual.scales, expected.scales)
            assert torch.equal(actual.codes[finite], expected.codes[finite])


def check_every_kernel():
    for quantizer in QUANTIZERS:
        check_kernel(quantizer, (1, 1), torch.float32)
        check_kernel(quantizer, (70, 100), torch.bfloat16)


def test_triton_kernel_matches_torch_in_the_interpreter():
    """Run in a subprocess, because Triton cannot compile after its interpreter has been used."""
    pytest.importorskip("triton")
    code = f"import runpy; runpy.run_path({__file__!r})['check_every_kernel']()"
    environment, root = os.environ | {"TRITON_INTERPRET": "1"}, Path(__file__).parents[3]
    subprocess.run([sys.executable, "-c", code], env=environment, cwd=root, check=True)


@pytest.mark.parametrize("quantizer", [QUANTIZERS[0], QUANTIZERS[3]], ids=str)
def test_the_triton_kernel_compiles_for_an_h100(quantizer):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from nexus.kernels.triton.quantize import LAUNCH_OPTIONS, TILE_SIZE, quantize_kernel

    constants = scaled.get_triton_constants(quantizer) | {"tile": TILE_SIZE}
    signature = (
        dict.fromkeys(quantize_kernel.arg_names, "i32")
        | dict.fromkeys(["row_codes", "row_scales", "column_codes", "column_scales"], "*u8")
        | {"matrix": "*bf16"}
        | dict.fromkeys(constants, "constexpr")
    )
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(7)}
    source = triton.compiler.ASTSource(quantize_kernel, signature, constants, aligned)
    kernel = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=LAUNCH_OPTIONS)
    loads = [line for line in kernel.asm["ttir"].splitlines() if "tt.load" in line]
    assert sum("bf16" in line for line in loads) == 1, "it must read the matrix once"
    assert "st.global.v" in kernel.asm["ptx"], "it must store many codes at a time"


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 1), (70, 100), (4096, 1024)], ids=str)
@pytest.mark.parametrize("quantizer", QUANTIZERS, ids=str)
def test_triton_kernel_matches_torch_on_a_gpu(quantizer, shape):
    check_kernel(quantizer, shape, torch.bfloat16, "cuda")
    matrix = generate_heavy_tailed(*shape)
    assert torch.equal(quantizer.round(matrix.cuda(), 1).cpu(), quantizer.round(matrix, 1))


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("shape", [(1, 5, 3), (130, 160, 75), (1024, 1024, 512)])
@pytest.mark.parametrize("name", [*LAYERS, "fp8-triton"])
def test_gpu_matmul_matches_cpu_emulation(name, shape, compiled):
    (layer_class, config), (tokens, inputs, outputs) = LAYERS[name.removesuffix("-triton")], shape
    if name == "fp8-triton" and not scaled.supports_scaled_matmul(config.scheme, CUDA):
        pytest.skip("needs FP8 matmuls")
    bias = outputs % 16 != 0  # without a bias or padding, the output is the matmul's own result
    layer = layer_class(inputs, outputs, bias, config=config)
    x, gradient = (
        generate_heavy_tailed(tokens, inputs),
        generate_heavy_tailed(tokens, outputs, seed=1),
    )
    emulated = run_forward_backward(layer, x, gradient)
    config = FP8Config(triton=True) if name == "fp8-triton" else config
    on_gpu = layer_class(inputs, outputs, bias, device="cuda", config=config)
    on_gpu.load_state_dict(layer.state_dict())
    torch.compiler.reset()
    on_gpu = torch.compile(on_gpu, fullgraph=True, disable=not compiled)
    assert (
        max(
            map(
                compute_relative_error,
                run_forward_backward(on_gpu, x.cuda(), gradient.cuda()),
                emulated,
            )
        )
        < 2**-7
    )
