"""The checkpointing policies and their options."""

from collections.abc import Collection
from dataclasses import dataclass, fields
from enum import StrEnum
from typing import Any, Literal, NoReturn

import torch

from nexus._torch import OpOverload, OpOverloadPacket


class CheckpointPolicy(StrEnum):
    """Which activations to keep, and which to recompute in the backward pass.

    Attributes:
        NONE: Keep all activations.
        ALL: Keep only the inputs of each block, or of each segment of blocks.
        ALTERNATE: Apply `ALL` to every second block, and `NONE` to the others.
        HEAVY_OPS: Minimize memory under a limit on recomputed FLOPs.
        AUTO: Minimize recomputed FLOPs under a limit on memory.
        CUSTOM: Keep the inputs of each block and the results of the operators in `keep_ops`.
    """

    NONE = "none"
    ALL = "all"
    ALTERNATE = "alternate"
    HEAVY_OPS = "heavy_ops"
    AUTO = "auto"
    CUSTOM = "custom"

    @classmethod
    def _missing_(cls, value: object) -> NoReturn:
        names = [policy.value for policy in cls]
        raise ValueError(f"checkpointing policy {value!r} is unknown; choose from {names}")


_POLICY_BY_OPTION = {
    "segment_length": CheckpointPolicy.ALL,
    "every": CheckpointPolicy.ALTERNATE,
    "max_recompute": CheckpointPolicy.HEAVY_OPS,
    "budget": CheckpointPolicy.AUTO,
    "budget_bytes": CheckpointPolicy.AUTO,
    "keep_ops": CheckpointPolicy.CUSTOM,
}


@dataclass(frozen=True)
class SelectiveCheckpointConfig:
    """A checkpointing policy and its options. An option of another policy is an error.

    Args:
        policy: A `CheckpointPolicy` or its name.
        segment_length: For `all`, the number of consecutive blocks per saved input, or `"sqrt"` for
            the square root of the block count.
        every: For `alternate`, the interval between checkpointed blocks.
        max_recompute: For `heavy_ops`, the largest fraction of a block's forward FLOPs to
            recompute.
        budget: For `auto`, the limit as a fraction of the activation bytes without checkpointing.
        budget_bytes: For `auto`, the limit in bytes. It replaces `budget`.
        keep_ops: For `custom`, the operators whose results are kept, each as `torch.ops.aten.mm`,
            one of its overloads, or `"aten.mm"`.
    """

    policy: CheckpointPolicy | str = CheckpointPolicy.HEAVY_OPS
    segment_length: int | Literal["sqrt"] = 1
    every: int = 2
    max_recompute: float = 0.4
    budget: float = 0.5
    budget_bytes: int | None = None
    keep_ops: Collection[Any] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "policy", CheckpointPolicy(self.policy))
        ops = self.keep_ops if isinstance(self.keep_ops, list | tuple | set) else [self.keep_ops]
        object.__setattr__(self, "keep_ops", tuple(sorted(map(_get_operator_name, ops))))
        self._check_values()
        specified = {f.name for f in fields(self) if getattr(self, f.name) != f.default}
        for option, owner in _POLICY_BY_OPTION.items():
            if option in specified and owner != self.policy:
                raise ValueError(f"{option} is an option of policy '{owner}', not '{self.policy}'")
        if {"budget", "budget_bytes"} <= specified:
            raise ValueError("set either budget or budget_bytes, not both")
        if self.policy == CheckpointPolicy.CUSTOM and not self.keep_ops:
            raise ValueError("policy 'custom' needs keep_ops, such as [torch.ops.aten.mm]")

    def _check_values(self) -> None:
        def check_option(option: str, is_valid: bool, requirement: str) -> None:
            if not is_valid:
                raise ValueError(f"{option} must be {requirement}, not {getattr(self, option)!r}")

        length, limit = self.segment_length, self.budget_bytes
        check_option(
            "segment_length",
            length == "sqrt" or _is_positive_int(length),
            "a positive integer or 'sqrt'",
        )
        check_option("every", _is_positive_int(self.every), "a positive integer")
        check_option("max_recompute", 0 <= self.max_recompute <= 1, "a fraction from 0 to 1")
        check_option("budget", 0 < self.budget <= 1, "a fraction in (0, 1] (or see budget_bytes)")
        check_option("budget_bytes", limit is None or limit > 0, "positive")

    def get_budget_bytes(self, baseline_bytes: int) -> int:
        """Return the memory limit of policy `auto` in bytes.

        Args:
            baseline_bytes: The activation bytes of the forward pass without checkpointing.
        """
        return int(self.budget_bytes or self.budget * baseline_bytes)


def _is_positive_int(value: object) -> bool:
    return isinstance(value, int) and value >= 1


def _get_operator_name(op: object) -> str:
    resolved = op
    if isinstance(op, str):
        resolved = torch.ops
        for name in op.split("."):
            resolved = getattr(resolved, name, None)
    if not isinstance(resolved, OpOverload | OpOverloadPacket):
        raise ValueError(f"keep_ops: {op!r} is not an operator such as torch.ops.aten.mm")
    return str(resolved)
