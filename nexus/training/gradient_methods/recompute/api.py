"""Activation checkpointing: drop activations, and recompute them in the backward pass.

Recomputing whole blocks costs up to a third more FLOPs. Most of a block's activations come from
norms, activation functions and other operators that cost almost no FLOPs, so keeping a few matmul
results saves most of that memory for a fraction of the recomputation.
Chen et al. 2016, arXiv 1604.06174; Korthikanti et al. 2022, arXiv 2205.05198.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from math import sqrt
from typing import Any, TypeVar

import torch
from torch import nn

from nexus.training._utils.forward_wrapper import list_forward_wrappers, wrap_forward
from nexus.training._utils.kv_cache import disable_kv_cache
from nexus.training._utils.module_tree import find_blocks
from nexus.training.gradient_methods.recompute.config import (
    CheckpointPolicy,
    SelectiveCheckpointConfig,
)
from nexus.training.gradient_methods.recompute.op_cache import BlockProfile
from nexus.training.gradient_methods.recompute.planner import CheckpointPlanner
from nexus.training.gradient_methods.recompute.policies import (
    build_region,
    check_keep_ops,
    choose_plan,
)
from nexus.training.gradient_methods.recompute.region import CheckpointRegion, Function
from nexus.training.gradient_methods.recompute.solver import CheckpointPlan

Model = TypeVar("Model", bound=nn.Module)
Output = TypeVar("Output")


class SelectiveCheckpoint:
    """Checkpoints individual calls: `checkpoint(layer, x)` returns `layer(x)`.

    Policy `alternate` counts calls instead of blocks. The budget of policy `auto` applies to each
    call separately and excludes its arguments.

    Args:
        config: The policy and its options, with `segment_length=1`. Defaults to `heavy_ops`.
    """

    def __init__(self, config: SelectiveCheckpointConfig | None = None) -> None:
        self.config = config or SelectiveCheckpointConfig()
        if self.config.segment_length != 1:
            raise ValueError(
                "SelectiveCheckpoint runs one call at a time, so it cannot apply "
                f"segment_length={self.config.segment_length!r}; use apply_selective_checkpointing"
            )
        self._regions: dict[str, CheckpointRegion] = {}
        self._call_index = 0

    def __call__(self, function: Callable[..., Output], /, *args: Any, **kwargs: Any) -> Output:
        """Return `function(*args, **kwargs)`, with its activations checkpointed.

        Args:
            function: A module or any other callable. The backward pass calls it again.
            *args: Its positional arguments.
            **kwargs: Its keyword arguments.
        """
        if self.config.policy == CheckpointPolicy.NONE or not self._should_checkpoint():
            return function(*args, **kwargs)
        name = getattr(function, "__qualname__", type(function).__qualname__)
        region = self._regions[name] if name in self._regions else self._add_region(name)
        if not torch.compiler.is_compiling():
            region.clear_cache()
        output: Output = region(function, *args, **kwargs)
        return output

    def _should_checkpoint(self) -> bool:
        if self.config.policy != CheckpointPolicy.ALTERNATE or not torch.is_grad_enabled():
            return True
        index, self._call_index = self._call_index, (self._call_index + 1) % self.config.every
        return index == 0

    def _add_region(self, name: str) -> CheckpointRegion:
        region = self._regions[name] = build_region(self.config)
        if self.config.keep_ops:
            region.choose_plan = self._choose_custom_plan
        return region

    def _choose_custom_plan(self, profile: BlockProfile) -> CheckpointPlan:
        check_keep_ops(self.config, [profile])
        return choose_plan(self.config, profile)


def apply_selective_checkpointing(
    model: Model,
    config: SelectiveCheckpointConfig | None = None,
    blocks: Iterable[nn.Module] | None = None,
) -> Model:
    """Checkpoint the blocks of `model` in place, keeping its modules and state-dict keys.

    Call it before DDP, FSDP2 and `torch.compile`.

    Args:
        model: The model to modify.
        config: The policy and its options. Defaults to `heavy_ops`.
        blocks: The submodules to checkpoint. Defaults to the members of the outermost `ModuleList`
            and `Sequential` containers.

    Returns:
        `model` itself.

    Raises:
        ValueError: If the model is already checkpointed or has no blocks.
    """
    config = config or SelectiveCheckpointConfig()
    if config.policy == CheckpointPolicy.NONE:
        return model
    if is_checkpointed(model):
        raise ValueError("this model is already checkpointed; apply one policy, once")
    targets = _find_default_blocks(model, config) if blocks is None else list(dict.fromkeys(blocks))
    if not targets:
        raise ValueError(
            f"{type(model).__name__} has no ModuleList or Sequential of blocks to checkpoint, and "
            "a single layer has no intermediate activations. Pass blocks=[...], or use policy "
            "'all' with a segment_length above 1"
        )
    recomputed = {module for block in targets for module in block.modules()}
    disable_kv_cache(model, allow_generation=True, exclude=recomputed)
    if config.policy == CheckpointPolicy.ALTERNATE:
        targets = targets[:: config.every]
    regions = [build_region(config) for _ in targets]
    _link_segments(regions, config)
    for block, region in zip(targets, regions, strict=True):
        wrap_forward(block, _CheckpointedForward(region))
    wrap_forward(model, _CheckpointedForward(CheckpointPlanner(model, regions, config)))
    return model


def is_checkpointed(model: nn.Module) -> bool:
    """Return whether checkpointing has been applied to `model` or to a submodule."""
    return any(map(_find_runner, model.modules()))


def within_budget(model: nn.Module, loss: Callable[..., Output]) -> Callable[..., Output]:
    """Wrap a loss function so that its activations count towards the budget of policy `auto`.

    Args:
        model: The checkpointed model.
        loss: A function that calls `model` and computes the loss.

    Returns:
        A function with the signature of `loss`, or `loss` itself if `model` is not checkpointed.
    """
    runner = _find_runner(model)
    return partial(runner, loss) if isinstance(runner, CheckpointPlanner) else loss


@dataclass(frozen=True)
class _CheckpointedForward:
    """Wraps `forward` instead of the module, so that hooks such as FSDP2's run only once."""

    runner: CheckpointRegion | CheckpointPlanner

    def __call__(self, _: nn.Module, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
        return self.runner(forward, *args, **kwargs)


def _find_runner(module: nn.Module) -> CheckpointRegion | CheckpointPlanner | None:
    calls = (wrapper.call for wrapper in list_forward_wrappers(module))
    return next((call.runner for call in calls if isinstance(call, _CheckpointedForward)), None)


def _find_default_blocks(model: nn.Module, config: SelectiveCheckpointConfig) -> list[nn.Module]:
    blocks = dict.fromkeys(find_blocks(model))
    return [block for block in blocks if config.segment_length != 1 or not _is_single_layer(block)]


def _is_single_layer(block: nn.Module) -> bool:
    return type(block).__module__.startswith("torch.nn.") and not any(block.children())


def _link_segments(regions: list[CheckpointRegion], config: SelectiveCheckpointConfig) -> None:
    length = config.segment_length
    if length == "sqrt":
        length = round(sqrt(len(regions)))
    for start in range(0, len(regions), length):
        for region, successor in pairwise(regions[start : start + length]):
            region.successor = successor
            region.in_segment = successor.in_segment = True
