"""Times the quantizer against compiled torchao, and low-precision steps against bf16."""

import statistics
from functools import partial

import pytest
import torch

from nexus.training import CompileConfig, Recipe, apply_recipe
from nexus.training.mixed_precision import FP8Config, PrecisionConfig, Quantizer
from nexus.training.optimizers import AdamW
from nexus_bench.techniques.models import Llama1bSpec
from nexus_bench.workloads.decoder import Decoder

ELEMENTS = {"e4m3": torch.float8_e4m3fn, "e2m1": torch.float4_e2m1fn_x2}
TWO_PASS_CAUSE = (
    "the compiler makes two passes, for block maxima and for codes, each 1.3 to 1.7 times a read "
    "of the matrix; fusing or tiling them was slower"
)


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "target"),
    [
        ("e4m3", (4096, 4096), torch.float32, 1.5),
        ("e2m1", (4096, 4096), torch.float32, 5),
        ("e4m3", (1500, 2816), torch.bfloat16, 1),
    ],
    ids=["mxfp8", "mxfp4", "mxfp8-bf16"],
)
def test_quantizer_speed_against_torchao(time_interleaved, compare, name, shape, dtype, target):
    """torchao has a rule that rounds the scale up, as ours does, and the OCP's. Both count."""
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

    matrix, quantizer = torch.randn(shape, dtype=dtype), Quantizer(name)
    torch.compiler.reset()
    compiled = partial(torch.compile(to_mx, dynamic=False), matrix, ELEMENTS[name], 32)
    peers = {rule: partial(compiled, ScaleCalculationMode[rule]) for rule in ("FLOOR", "RCEIL")}
    same = quantizer.quantize(matrix).codes == peers["RCEIL"]()[1].view(torch.uint8)
    assert same.float().mean() > 0.9999  # its logarithm can miss a scale next to a power of two
    copy = partial(torch.empty_like(matrix).copy_, matrix)
    calls = partial(quantizer.quantize, matrix), copy, *peers.values()
    nexus_result, copy_times, *peer_result = time_interleaved(*calls, rounds=15, warmup=2)

    title = f"Quantizing to MXFP{quantizer.element_format.bits}"
    size = f"{shape[0]:,} x {shape[1]:,}, {'fp32' if dtype == torch.float32 else 'bf16'}"
    fastest = min(peer_result, key=statistics.median)
    miss_options = {"cause": TWO_PASS_CAUSE, "tolerated": 1.1} if target == 1.5 else {}
    compare(
        title,
        size,
        nexus_result,
        fastest,
        "compiled torchao",
        package="torchao",
        at_least=target,
        **miss_options,
    )
    if miss_options:
        compare(
            title,
            size,
            nexus_result,
            peer_result[1],
            "the same, rounding scales up",
            package="torchao",
            at_least=target,
        )
        compare(title, size, nexus_result, copy_times, "a plain copy", cause=miss_options["cause"])


def build_training_step(model, precision, tokens, optimizer=AdamW, **recipe):
    recipe = Recipe(lambda model: optimizer(model.parameters()), precision=precision, **recipe)
    return partial(apply_recipe(model, recipe, tokens.device), (tokens, tokens))


@pytest.mark.parametrize("master_weights", [True, False])
def test_an_emulated_mxfp8_step(time_interleaved, compare, master_weights):
    def build_step(precision):
        model = Decoder(layers=2, width=768, heads=12, vocab_size=256, tied=False)
        return build_training_step(model, precision, torch.randint(256, (8, 256)))

    nexus_result, bf16 = (
        build_step(PrecisionConfig("mxfp8", master_weights)),
        build_step(PrecisionConfig("bf16")),
    )
    title = "Emulated MXFP8 step" + ("" if master_weights else ", no master weights")
    times = time_interleaved(nexus_result, bf16, rounds=7, warmup=2)
    compare(title, "width 768, 2,048 tokens", *times, "bf16", at_most=1.5)


@pytest.mark.skipif(
    not (torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)),
    reason="needs an H100",
)
@pytest.mark.parametrize("triton", [False, True])
def test_a_compiled_fp8_step_of_llama_1b(time_interleaved, compare, triton):
    """torchao reports 25% more tokens a second than bf16. The aim here is 50%."""
    from torchao.float8 import convert_to_float8_training

    def build_step(precision, convert=lambda model: model):
        with torch.device("cuda"):
            model, tokens = (
                convert(Decoder(**Llama1bSpec().get_options())),
                torch.randint(32000, (4, 2048)),
            )
        fused, blocks = partial(torch.optim.AdamW, fused=True), CompileConfig(per_block=True)
        call = build_training_step(model, precision, tokens, fused, compile=blocks)
        return lambda: (call(), torch.cuda.synchronize())

    torchao = partial(convert_to_float8_training, module_filter_fn=lambda _, name: name != "head")
    bf16 = PrecisionConfig("bf16")
    nexus_result = build_step(PrecisionConfig("fp8", layers=FP8Config(triton=triton)))
    fp8_times, bf16_times, peer_result = time_interleaved(
        nexus_result, build_step(bf16), build_step(bf16, torchao), rounds=20, warmup=2
    )
    title = "Compiled FP8 step" + (", with the Triton quantizer" if triton else "")
    compare(title, "llama-1b", fp8_times, bf16_times, "compiled bf16")
    target = {} if triton else {"at_least": 1}  # the kernel becomes the default only if it wins
    compare(
        title, "llama-1b", fp8_times, peer_result, "torchao's float8", package="torchao", **target
    )
