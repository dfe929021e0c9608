"""Keeps a moving average of quantized weights in fp32.

A copy of a quantized model is quantized too, and an EMA update such as
`e.copy_(0.999 * e + 0.001 * p)` is far smaller than the gap between two codes. Rounding to nearest
would discard it, and stochastic rounding would add more noise than the average removes. So a copy
allocates an fp32 accumulator when it is first given values that its codes cannot represent. A copy
that is only read, or that an optimizer trains, takes no extra memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nexus._torch import OpOverload, get_overload_packet

aten = torch.ops.aten

_SCALING_OPS = {aten.mul, aten._foreach_mul}
_LERP_OPS = {aten.lerp, aten._foreach_lerp}
_ADDITIVE_OPS = {aten.add, aten.sub, aten._foreach_add, aten._foreach_sub}


@dataclass
class Accumulator:
    """The unrounded values of a low-precision weight, if it has any."""

    matrix: Tensor | None = None
    is_enabled: bool = False
    is_trained: bool = False

    def enable(self) -> None:
        """Keep the values of later writes, unless an optimizer updates the codes."""
        self.is_enabled = not self.is_trained

    def disable(self) -> None:
        """Discard the accumulator permanently, because an optimizer now updates the codes."""
        self.matrix, self.is_enabled, self.is_trained = None, False, True

    def __deepcopy__(self, memo: dict[int, Any]) -> "Accumulator":
        return Accumulator(None if self.matrix is None else self.matrix.clone(), is_enabled=True)


def prepare_averaging(op: OpOverload, args: Sequence[Any], operands: list[Accumulator]) -> bool:
    """Return whether `op` is part of a moving average's update, which must be computed in fp32.

    A decay factor also identifies an average that is not a copy, such as a second model's weight.
    """
    packet = get_overload_packet(op)
    has_decay = packet in _LERP_OPS or (
        packet in _SCALING_OPS and any(isinstance(arg, float) and 0 < arg < 1 for arg in args)
    )
    for accumulator in operands if has_decay else ():
        accumulator.enable()
    return (has_decay or packet in _ADDITIVE_OPS) and any(
        operand.is_enabled for operand in operands
    )
