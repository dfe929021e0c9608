"""FLOP formulas for matmuls, convolutions and attention. Other operators count as zero.

These are torch's formulas, plus those that torch lacks: the CPU attention kernel, and the grouped
matmuls of a mixture of experts. As in torch, a causal mask does not halve the count.
"""

from collections.abc import Callable
from functools import cache
from math import prod
from typing import Any

import torch
from torch import Size
from torch.utils.flop_counter import FlopCounterMode

from nexus._torch import OpOverload, get_grouped_matmul_ops, get_overload_packet

_ATTENTION_KERNELS = (
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
)


def flop_counter() -> FlopCounterMode:
    """Return a `FlopCounterMode` that also counts CPU attention and grouped matmuls.

    Use it as `with flop_counter() as counter: ...`, then read `counter.get_total_flops()`.
    """
    formulas: dict[Any, Callable[..., int]] = {}
    for kernel in _ATTENTION_KERNELS:
        formulas[getattr(torch.ops.aten, kernel)] = _count_attention_flops
        formulas[getattr(torch.ops.aten, f"{kernel}_backward")] = _count_attention_backward_flops
    for name, op in get_grouped_matmul_ops().items():
        is_backward = name.endswith("_backward")
        formulas[op] = _count_grouped_backward_flops if is_backward else _count_grouped_flops
    return FlopCounterMode(display=False, custom_mapping=formulas)


@cache
def get_flop_formula(op: OpOverload) -> Callable[..., int] | None:
    """Return the formula of `op`, if any. Call it as `formula(*args, **kwargs, out_val=result)`."""
    return flop_counter().flop_registry.get(get_overload_packet(op))


def _count_grouped_flops(left: Size, right: Size, *_: Any, **__: Any) -> int:
    # The groups partition one axis of a 2-D operand, so only two 3-D operands multiply the count.
    group_count = left[0] if len(left) == len(right) == 3 else 1
    return 2 * group_count * left[-2] * left[-1] * right[-1]


def _count_grouped_backward_flops(left: Size, right: Size, *_: Any, **__: Any) -> int:
    return 2 * _count_grouped_flops(left, right)


def _count_attention_flops(query: Size, key: Size, value: Size, *_: Any, **__: Any) -> int:
    scores = prod(query[:-1]) * key[-2]
    return 2 * scores * (query[-1] + value[-1])


def _count_attention_backward_flops(
    grad: Size, query: Size, key: Size, value: Size, *_: Any, **__: Any
) -> int:
    # Two matmuls for each forward matmul, plus the recomputation of the scores.
    return 2 * _count_attention_flops(query, key, value) + 2 * prod(query) * key[-2]
