"""Profiles a model's first forward pass, to validate the policy and to allocate the budget.

The profiled pass is a real one, so profiling consumes no random numbers. A selective policy runs it
eagerly even under `torch.compile`. Policy `auto` caches no result in it, so it stays within any
feasible budget. The only communication is between ranks that share blocks, which exchange sizes.
"""

import warnings
import weakref
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from nexus._torch import disable_tracing
from nexus.training._utils.mesh import mesh_of
from nexus.training.gradient_methods.recompute.budget import allocate_budget
from nexus.training.gradient_methods.recompute.config import (
    CheckpointPolicy,
    SelectiveCheckpointConfig,
)
from nexus.training.gradient_methods.recompute.op_cache import BlockProfile
from nexus.training.gradient_methods.recompute.policies import (
    SELECTIVE_POLICIES,
    check_keep_ops,
    choose_plan,
)
from nexus.training.gradient_methods.recompute.region import CheckpointRegion, Function
from nexus.training.gradient_methods.recompute.solver import CheckpointPlan
from nexus.training.gradient_methods.storage import (
    Footprint,
    get_footprint,
    get_input_signature,
    get_storages,
    observe_saved_tensors,
)


class CheckpointPlanner:
    """Wraps the model's `forward`, and optionally the loss, so that the budget covers it too."""

    def __init__(
        self,
        model: nn.Module,
        regions: Sequence[CheckpointRegion],
        config: SelectiveCheckpointConfig,
    ) -> None:
        self._model, self._regions, self._config = model, regions, config
        self._is_auto = config.policy == CheckpointPolicy.AUTO
        self._plans: dict[Hashable, list[CheckpointPlan | None]] = {}
        self._profiles: list[list[BlockProfile]] = []  # per block and call, while profiling
        self._weights: Footprint = {}  # tensor parallelism uses views that are not `nn.Parameter`s
        self._is_running = self._is_ready = False
        self._is_selective = config.policy in SELECTIVE_POLICIES
        for index, region in enumerate(regions if self._is_selective else ()):
            region.choose_plan = partial(self._choose_plan, index)

    def __call__(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        is_compiled = torch.compiler.is_compiling() and (self._is_ready or not self._is_selective)
        if is_compiled or not torch.is_grad_enabled():
            return function(*args, **kwargs)
        return self._run(function, args, kwargs)

    @disable_tracing
    def _run(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_running or (self._is_ready and not self._is_auto):
            return function(*args, **kwargs)
        self._is_running = True
        try:
            trainable = tuple(p.requires_grad for p in self._model.parameters())
            key = get_input_signature((args, kwargs)), trainable, self._model.training
            if key not in self._plans:
                return self._run_profiling_pass(key, function, args, kwargs)
            self._apply_plans(self._plans[key])
            return function(*args, **kwargs)
        finally:
            self._is_running, self._profiles, self._weights = False, [], {}

    def _run_profiling_pass(
        self, key: Hashable, function: Function, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        self._is_ready = False
        self._profiles = [[] for _ in self._regions]
        for region in self._regions if self._is_auto else ():
            region.enabled = True
            region.set_plan(None)
        outside_blocks: Footprint = {}
        with observe_saved_tensors(partial(self._record_outside_blocks, outside_blocks)):
            output = function(*args, **kwargs)
        if not any(region.has_run for region in self._regions):
            warnings.warn(
                "nothing was checkpointed: the model called none of its blocks while recording "
                "gradients. Pass the modules that it calls as blocks=[...]",
                stacklevel=2,
            )
        check_keep_ops(self._config, chain.from_iterable(self._profiles))
        if self._is_auto:
            outside_blocks |= get_footprint(output)
            excluded = get_footprint((args, kwargs, list(self._model.buffers()))) | self._weights
            plans = allocate_budget(
                self._config, self._profiles, outside_blocks, excluded, self._reduce_max
            )
            self._plans[key] = plans
            self._apply_plans(plans)
        self._is_ready = True
        return output

    def _reduce_max(self, sizes: list[int]) -> list[int]:
        return mesh.all_reduce_max(sizes) if (mesh := mesh_of(self._model)) else sizes

    def _record_outside_blocks(self, outside_blocks: Footprint, tensor: Tensor) -> None:
        # A block without checkpointing may not save its inputs, so they are charged to the block.
        if not any(region.is_saving_inputs for region in self._regions):
            outside_blocks |= get_footprint(tensor)

    def _apply_plans(self, plans: Sequence[CheckpointPlan | None]) -> None:
        for region, plan in zip(self._regions, plans, strict=True):
            region.enabled = plan is not None
            region.set_plan(plan)
        self._is_ready = True

    def _choose_plan(self, index: int, profile: BlockProfile) -> CheckpointPlan:
        if self._profiles:
            self._profiles[index].append(profile)
        if not self._is_auto:
            return choose_plan(self._config, profile)
        if not self._is_running:
            raise RuntimeError(
                "policy 'auto' allocates its budget during the model's forward(), but a block ran "
                "outside it; apply checkpointing to the module that is called"
            )
        # Record the weights now, while FSDP2 has this block's parameters unsharded.
        self._weights |= {
            weakref.ref(s): 0 for p in self._model.parameters() for s in get_storages(p)
        }
        return frozenset()
