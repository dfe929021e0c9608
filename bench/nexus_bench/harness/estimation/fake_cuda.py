"""Makes fake CPU tensors use the memory that CUDA tensors would. Fake CUDA tensors need a driver.

Most operators save the same tensors for backward on both devices. The exceptions are RMSNorm, which
is fused only on a GPU; dropout, whose mask is one byte per element there; attention with dropout,
which takes quadratic memory on a CPU; and the operators that only CUDA autocast runs in fp32. The
library's work sizes come from the CUDA device profile.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nexus._torch import OpOverload
from nexus.training._utils.device_profile import CUDA_PROFILE, override_device_profile
from nexus_bench.harness._torch import has_autocast_kernel, override_kernels

aten = torch.ops.aten
ALLOCATOR_BLOCK_BYTES = 512  # the CUDA caching allocator rounds every request up to a multiple
_FP32_AUTOCAST_OPS = (
    *(aten.rms_norm.default, aten.layer_norm.default, aten.group_norm.default),
    *(aten.softmax.int, aten.log_softmax.int, aten.pow.Tensor_Scalar),
    *(aten.exp.default, aten.log.default, aten.rsqrt.default, aten.softplus.default),
)


@contextmanager
def emulate_cuda_memory() -> Iterator[None]:
    fused_kernels: dict[OpOverload, Callable[..., Any]] = {
        aten.rms_norm.default: _run_fused_rms_norm,
        aten.dropout.default: _run_native_dropout,
        aten.scaled_dot_product_attention.default: _run_attention_without_dropout,
    }
    fp32_kernels: dict[OpOverload, Callable[..., Any]] = {
        op: partial(_run_in_fp32, op)
        for op in _FP32_AUTOCAST_OPS
        if has_autocast_kernel(op, "CUDA") and not has_autocast_kernel(op, "CPU")
    }
    with (
        override_kernels(fused_kernels, "AutogradCPU"),
        override_kernels(fp32_kernels, "AutocastCPU"),
        override_device_profile(torch.device("cpu"), CUDA_PROFILE),
    ):
        yield


class _FusedNorm(torch.autograd.Function):
    """Allocates and saves what the fused CUDA RMSNorm kernel does. It computes no valid values."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, axes: list[int]) -> Tensor:
        ctx.save_for_backward(x, weight, x.sum(axes, dtype=torch.float32))
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        _, weight, _ = ctx.saved_tensors
        return grad.clone(), None if weight is None else grad.sum_to_size(weight.shape), None


def _run_fused_rms_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None = None, *eps: Any
) -> Any:
    if weight is not None and weight.dtype != x.dtype:  # CUDA does not fuse this case either
        return aten.rms_norm.default.decompose(x, shape, weight, *eps)
    return _FusedNorm.apply(x, weight, list(range(-len(shape), 0)))


def _run_native_dropout(x: Tensor, probability: float, train: bool) -> Tensor:
    return torch.native_dropout(x, probability, True)[0] if train and probability else x


def _run_attention_without_dropout(*args: Any, **kwargs: Any) -> Any:
    without_dropout = [0.0 if position == 4 else value for position, value in enumerate(args)]
    return aten.scaled_dot_product_attention.default.decompose(*without_dropout, **kwargs)


def _run_in_fp32(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast("cpu", enabled=False):
        is_16_bit = [isinstance(value, Tensor) and value.dtype.itemsize == 2 for value in args]
        upcast_args = [
            value.float() if cast else value for value, cast in zip(args, is_16_bit, strict=True)
        ]
        return op(*upcast_args, **kwargs)
