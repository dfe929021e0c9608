"""One checkpointed function: its plan, its forward pass and its recomputation.

The recomputation restores the inputs, module state and RNG state of the forward pass. The tensors
that it saves are then compared with the forward pass's fingerprints, so another change is an error.
"""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import checkpoint

from nexus._torch import disable_tracing
from nexus.training.gradient_methods.recompute.dropped_tensors import DroppedTensors
from nexus.training.gradient_methods.recompute.execution_state import (
    ExecutionState,
    disable_autocast_cache,
)
from nexus.training.gradient_methods.recompute.inputs import CallInputs, SegmentOutput
from nexus.training.gradient_methods.recompute.module_snapshot import ModuleSnapshot
from nexus.training.gradient_methods.recompute.mutation_tracking import MutationTracker
from nexus.training.gradient_methods.recompute.op_cache import (
    BlockProfile,
    CachingMode,
    OperatorNames,
    ProfilingMode,
    RecomputeMode,
    create_compiler_contexts,
)
from nexus.training.gradient_methods.recompute.operator_filter import FunctionProfiles
from nexus.training.gradient_methods.recompute.solver import CheckpointPlan
from nexus.training.gradient_methods.recompute.verification import (
    RecomputeVerifier,
    VerificationSchedule,
)
from nexus.training.gradient_methods.storage import (
    SavedTensorGroup,
    get_input_signature,
    iter_tensors,
)

Function = Callable[..., Any]


class CheckpointRegion:
    """Runs a function, retaining only its inputs and the operator results in its plan.

    Args:
        choose_plan: Maps the profile of the first call with each input signature to a plan. If
            None, nothing is profiled or cached.
        operator_names: The operators whose results may be cached. If empty, all that cost FLOPs.
    """

    def __init__(
        self,
        choose_plan: Callable[[BlockProfile], CheckpointPlan] | None = None,
        operator_names: OperatorNames = (),
    ) -> None:
        self.choose_plan, self.operator_names = choose_plan, operator_names
        self.enabled = True
        self.has_run = self.is_saving_inputs = False
        self.in_segment = False
        self.successor: CheckpointRegion | None = None  # the next block of the segment
        self._segment_output: SegmentOutput | None = None
        # The latest plan, which compiled code uses.
        self._plan: CheckpointPlan | None = None if choose_plan else frozenset()
        self._plans: dict[Hashable, CheckpointPlan] = {}
        self._is_plan_fixed = choose_plan is None
        self._function_profiles = FunctionProfiles()
        self._has_mutated: dict[bool, bool] = {}  # in any earlier call, by training mode
        self._schedule = VerificationSchedule()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_segment_output": None}  # it is part of one autograd graph

    def set_plan(self, plan: CheckpointPlan | None) -> None:
        """Use `plan` for all inputs. If it is None, profile every call."""
        self._plan, self._is_plan_fixed = plan, True

    def clear_cache(self) -> None:
        """Discard what earlier calls recorded, because the next call may be another function."""
        self._plans.clear()
        self._has_mutated.clear()
        self._schedule = VerificationSchedule()

    def set_segment_input(self, segment_output: SegmentOutput) -> None:
        self._segment_output = segment_output

    def __call__(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        if not (self.enabled and torch.is_grad_enabled()):
            return function(*args, **kwargs)
        self.has_run = True
        if not torch.compiler.is_compiling() or self._plan is None:
            return self._run(function, args, kwargs)
        if self.in_segment:
            _reject_compiled_segment()
        return self._trace(function, args, kwargs)

    def _trace(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not torch.compiler.is_compiling():
            return self._run(function, args, kwargs)
        context_fn = partial(
            create_compiler_contexts, self.operator_names, self._plan or frozenset()
        )
        options: dict[str, Any] = {"context_fn": context_fn} if self._plan else {}
        # If the function cannot be traced, Dynamo would run torch's own checkpoint eagerly. It
        # cannot resume from a graph break inside a loop, so it skips this frame instead, and the
        # branch above runs.
        for _ in range(1):
            output = checkpoint(partial(function, **kwargs), *args, use_reentrant=False, **options)
        return output

    @disable_tracing
    def _run(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = args, kwargs
        plan = (
            self._plan if self._is_plan_fixed else self._plans.get(get_input_signature(arguments))
        )
        names, profiles = self.operator_names, self._function_profiles
        profiler = ProfilingMode(names, profiles) if plan is None else None
        caching_mode = CachingMode(names, profiles, plan) if plan else profiler
        module = _get_owner(function)
        is_training = isinstance(module, nn.Module) and module.training
        expect_mutations = self._has_mutated.get(is_training, True)
        inputs = CallInputs(arguments, self._segment_output, expect_mutations)
        self._segment_output = None
        snapshot = ModuleSnapshot(expect_mutations)
        name = getattr(module, "__qualname__", type(module).__qualname__)
        call = _CheckpointedCall(
            function, inputs, snapshot, RecomputeVerifier(name, self._schedule)
        )
        output = call.run_forward(arguments, caching_mode, self.successor)
        self.is_saving_inputs = True
        retained = inputs.save()
        self.is_saving_inputs = False
        has_mutated = inputs.mutated_keys or snapshot.backups.copies
        self._has_mutated[is_training] = bool(self._has_mutated.get(is_training) or has_mutated)
        if profiler and self.choose_plan:
            self._function_profiles = profiler.get_function_profiles()
            profile = profiler.build_profile(retained + snapshot.get_retained_tensors())
            plan = self._plans[get_input_signature(arguments)] = self.choose_plan(profile)
        if not self._is_plan_fixed:
            self._plan = plan
        # A recomputation during the forward pass would have shifted the operator indices.
        if caching_mode and plan and not call.was_recomputed:
            call.recompute_mode = caching_mode.finish(plan, output)
        return output


class _CheckpointedCall:
    """One forward pass of a checkpointed function, and what its recomputation needs."""

    def __init__(
        self,
        function: Function,
        inputs: CallInputs,
        snapshot: ModuleSnapshot,
        verifier: RecomputeVerifier,
    ) -> None:
        self._verifier = verifier
        self._function, self._inputs, self._snapshot = function, inputs, snapshot
        self._execution_state = ExecutionState(inputs.get_devices())
        self._saves_output = self._is_in_segment = False
        self.recompute_mode: RecomputeMode | None = None
        self.was_recomputed = False

    def run_forward(
        self, arguments: Any, caching_mode: CachingMode | None, successor: CheckpointRegion | None
    ) -> Any:
        (args, kwargs), module = arguments, _get_owner(self._function)
        verifier = self._verifier
        backups = self._inputs.backups, self._snapshot.backups
        tracker = MutationTracker(backups, self._execution_state, verifier, caching_mode)
        hooks = DroppedTensors(self._recompute, verifier).intercept()
        with disable_autocast_cache(), self._snapshot.capture(module), hooks:
            with tracker.activate():
                output = self._function(*args, **kwargs)
                self._saves_output = tracker.mutates_after_saving
                self._save_output(output)
            # A non-deterministic output ends its segment, because the next block's router could
            # select other experts from the recomputed values.
            if successor and verifier.is_reproducible:
                self._is_in_segment = True
                successor.set_segment_input(SegmentOutput(output))
        self._execution_state.drop_unused_generators()
        return output

    def _recompute(self) -> None:
        self.was_recomputed = True
        args, kwargs = self._inputs.load()
        module = _get_owner(self._function)
        if self._is_in_segment and isinstance(module, FSDPModule):
            module.unshard()  # a later block can trigger this before FSDP2's backward hook has run
        # The cache is consumed, so a second backward pass recomputes every operator.
        recompute_mode, self.recompute_mode = self.recompute_mode, None
        function_mode: AbstractContextManager[None] = nullcontext()
        if recompute_mode or self._verifier.depends_on_function_mode:
            unused_verifier = RecomputeVerifier("", VerificationSchedule())
            dispatch_mode = recompute_mode and recompute_mode.load()
            function_mode = MutationTracker(
                (), self._execution_state, unused_verifier, dispatch_mode
            ).activate()
        with self._execution_state.restore(), self._snapshot.restore_snapshot(), function_mode:
            output = self._function(*args, **kwargs)
            self._save_output(output)
        if self._is_in_segment:
            SegmentOutput(output)

    def _save_output(self, output: Any) -> None:
        """Save `output` if needed, so that the recomputation continues past a late mutation."""
        if self._saves_output:
            SavedTensorGroup([*iter_tensors(output), torch.empty(0)])


def _get_owner(function: Function) -> object:
    """Return the object that `function` is bound to, or else `function` itself."""
    if isinstance(function, partial):
        return _get_owner(function.func)
    return getattr(function, "__self__", function)


@disable_tracing
def _reject_compiled_segment() -> None:
    raise RuntimeError(
        "torch.compile cannot trace segments of several blocks; use segment_length=1"
    )
