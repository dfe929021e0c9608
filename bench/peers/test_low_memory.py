"""AdamW with low-precision weights and state, against packages that do the same on a CPU.

No package trains quantized weights on a CPU, so that step is compared with their 8-bit steps on
fp32 weights, which do less work. torch's fused AdamW in fp32 is shown as a baseline.
"""

import importlib
import statistics
import sys
from functools import partial

import pytest
import torch
from torchao import optim as torchao

from nexus.training.mixed_precision.packed import quantize_parameter
from nexus.training.optimizers import AdamW
from nexus.training.quantization.quantizer import Quantizer

# If `kernels` is installed, the import downloads a 4-bit matmul kernel that no optimizer uses.
with pytest.MonkeyPatch.context() as patch:
    patch.setitem(sys.modules, "kernels", None)
    bitsandbytes = importlib.import_module("bitsandbytes")

SETTINGS = {"lr": 1e-3, "betas": (0.9, 0.95), "weight_decay": 0.1}
# 28M weights in two shapes, since torchao compiles for each.
LARGE = 8 * [(3072, 768)] + 16 * [(768, 768)]
UNALIGNED = 24 * [(1024, 328)]  # nothing was tuned on it, and blocks of 32 do not divide its rows
SIZES = {"28M weights": LARGE, "8M weights, odd shape": UNALIGNED}
ROUNDS = 7
TARGET = 2
SLOWER = "on a CPU, upcasting and stochastic rounding take longer than the bytes that they save"

EIGHT_BIT = {"torchao": torchao.AdamW8bit, "bitsandbytes": bitsandbytes.optim.AdamW8bit}
BENCHMARKS = {
    "bf16 weights": (
        torch.bfloat16,
        32,
        {"torchao": partial(torchao._AdamW, bf16_stochastic_round=True)},
    ),
    "8-bit state": (torch.float32, 8, EIGHT_BIT),
    "MXFP8 weights and 8-bit state": (Quantizer(), 8, EIGHT_BIT),
}


def build_optimizer(optimizer, weights, shapes):
    torch.manual_seed(0)
    is_quantized = isinstance(weights, Quantizer)
    dtype = torch.float32 if is_quantized else weights
    params = [torch.randn(shape, dtype=dtype).mul_(0.02).requires_grad_() for shape in shapes]
    params = [quantize_parameter(param, weights) for param in params] if is_quantized else params
    for param in params:
        param.grad = torch.randn(param.shape, dtype=dtype).mul_(0.01)
    return optimizer(params, **SETTINGS)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("configuration", BENCHMARKS)
def test_step(time_interleaved, compare, configuration, size):
    (weights, bits, builders), shapes = BENCHMARKS[configuration], SIZES[size]
    peer_dtype = torch.float32 if isinstance(weights, Quantizer) else weights
    optimizers = [
        build_optimizer(partial(AdamW, state_bits=bits), weights, shapes),
        build_optimizer(partial(torch.optim.AdamW, fused=True), torch.float32, shapes),
        *(build_optimizer(peer, peer_dtype, shapes) for peer in builders.values()),
    ]
    ours, fused, *other_times = time_interleaved(*(each.step for each in optimizers), rounds=ROUNDS)
    peer_times = dict(zip(builders, other_times, strict=True))
    fastest = min(peer_times, key=lambda package: statistics.median(peer_times[package]))
    row = f"AdamW step, {configuration}", size, ours
    compare(*row, peer_times[fastest], fastest, package=fastest, at_least=TARGET)
    compare(*row, fused, "fused AdamW in fp32", package="torch", cause=SLOWER)
