"""Caches selected operator results in the forward pass and reuses them in the recomputation.

torch's selective checkpointing decides as each operator runs. These modes decide after the block
has run, when all costs are known. They also tolerate mutations of a cached result, advance the RNG
state past a skipped operator, and let an offloader move the cache.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils import checkpoint as torch_checkpoint

from nexus._torch import (
    OpOverload,
    get_mutated_arguments,
    get_overload_packet,
    mutates_arguments,
    returns_new_tensors,
)
from nexus.training._utils.rng import get_default_generator
from nexus.training.gradient_methods.flops import get_flop_formula
from nexus.training.gradient_methods.recompute.operator_filter import (
    NO_FUNCTION,
    FilteredDispatchMode,
    FunctionProfiles,
)
from nexus.training.gradient_methods.recompute.solver import CheckpointPlan, OperatorCost
from nexus.training.gradient_methods.storage import (
    Footprint,
    SavedTensorGroup,
    get_footprint,
    observe_saved_tensors,
)

OperatorNames = tuple[str, ...]  # the operators that may be cached; if empty, all with FLOPs
_ACTIVE_PROFILER: ContextVar["ProfilingMode | None"] = ContextVar("profiling", default=None)


def get_operator_names(op: OpOverload) -> set[str]:
    return {str(op), str(get_overload_packet(op))}


@cache
def is_candidate(op: OpOverload, names: OperatorNames) -> bool:
    """Return whether the result of `op` may be cached."""
    is_selected = (
        not get_operator_names(op).isdisjoint(names) if names else get_flop_formula(op) is not None
    )
    return is_selected and returns_new_tensors(op)


@cache
def _selects_only_matmuls(names: OperatorNames) -> bool:
    """Return whether the other operators of `F.linear`, a cast and a view, are not candidates."""
    return not any(name.startswith(("aten._to_copy", "aten._unsafe_view")) for name in names)


@dataclass(frozen=True)
class BlockProfile:
    """The operator costs and the memory footprint of one forward pass of one block."""

    operations: tuple[OperatorCost, ...]  # the candidates
    operators: set[OpOverload]  # every operator that ran
    inputs: Footprint
    saved: Footprint  # the storages that autograd saves without checkpointing


class _CachedResult:
    """The result of one operator, and the RNG state after it."""

    def __init__(self, op: OpOverload, args: Any, result: Any) -> None:
        self.call = _get_call_signature(op, args)
        self._is_single_value = not isinstance(result, tuple | list)
        parts = [result] if self._is_single_value else result
        self._non_tensors = {
            i: part for i, part in enumerate(parts) if not isinstance(part, Tensor)
        }
        self.tensors = [part.detach() for part in parts if isinstance(part, Tensor)]
        self.footprint = get_footprint(self.tensors)
        self._rng_state = None
        if torch.Tag.nondeterministic_seeded in op.tags:
            self._device = self.tensors[0].device
            self._rng_state = get_default_generator(self._device).get_state()

    def clone_if_aliased(self, mutable_storages: Footprint) -> None:
        if not mutable_storages.keys().isdisjoint(self.footprint):
            self.tensors = [tensor.clone() for tensor in self.tensors]
            self.footprint = get_footprint(self.tensors)

    def restore_result(self) -> Any:
        if self._rng_state is not None:
            get_default_generator(self._device).set_state(self._rng_state)
        parts: list[Any] = [tensor.detach() for tensor in self.tensors]
        for index, other in self._non_tensors.items():
            parts.insert(index, other)
        return parts[0] if self._is_single_value else parts


def _get_call_signature(op: OpOverload, args: Any) -> tuple[OpOverload, list[torch.Size]]:
    return op, [arg.shape for arg in args if isinstance(arg, Tensor) and not arg.is_nested]


class CachingMode(FilteredDispatchMode):
    """Caches the results of the candidate operators whose indices are in `plan`."""

    def __init__(
        self, names: OperatorNames, profiles: FunctionProfiles, plan: CheckpointPlan | range
    ) -> None:
        super().__init__(profiles, plan, _selects_only_matmuls(names))
        self._names = names
        self._results: dict[int, _CachedResult] = {}
        self._end_index = plan.stop if isinstance(plan, range) else max(plan) + 1

    def dispatch_operator(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._results and mutates_arguments(op):
            self._clone_aliased_results(get_mutated_arguments(op, args, kwargs))
        result = op(*args, **kwargs)
        if is_candidate(op, self._names):
            if self._candidate_index in self._plan:
                self._results[self._candidate_index] = _CachedResult(op, args, result)
            self._candidate_index += 1
        return result

    def finish(self, plan: CheckpointPlan, output: Any) -> "RecomputeMode | None":
        """Return the mode for the recomputation, or None if `plan` caches nothing."""
        self._results = {i: result for i, result in self._results.items() if i in plan}
        self._clone_aliased_results(output)  # the caller may mutate it
        if not self._results:
            return None
        return RecomputeMode(self._names, self._profiles, plan, self._results)

    def _should_intercept(self, name: str, kwargs: dict[str, Any]) -> bool:
        if self._candidate_index >= self._end_index:
            return self._may_mutate(name, kwargs)
        return super()._should_intercept(name, kwargs)

    def _call_matmul(self, op: OpOverload, operands: tuple[Tensor, ...]) -> Any:
        return self.dispatch_operator(op, operands, {})  # storing a result needs no interception

    def _clone_aliased_results(self, tensors: Any) -> None:
        mutable_storages = get_footprint(tensors)
        for result in self._results.values():
            result.clone_if_aliased(mutable_storages)


class ProfilingMode(CachingMode):
    """Caches every candidate's result and records its cost, so that a plan can be chosen."""

    def __init__(self, names: OperatorNames, profiles: FunctionProfiles) -> None:
        super().__init__(names, profiles, range(sys.maxsize))
        self.irrelevant_functions = frozenset()
        self._function = NO_FUNCTION
        self._written: Footprint = {}
        self._candidate_counts = dict(profiles.candidate_counts)
        self._mutating_functions = set(profiles.mutating_functions)
        self._flops: list[int] = []
        self._operators: set[OpOverload] = set()
        self._saved: Footprint = {}
        self._recomputed_count = 0

    def dispatch_operator(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        result = super().dispatch_operator(op, args, kwargs)
        self._operators.add(op)
        if mutates_arguments(op):
            self._written |= get_footprint(get_mutated_arguments(op, args, kwargs))
        if is_candidate(op, self._names):
            if self._function == NO_FUNCTION:
                self._candidate_counts[NO_FUNCTION] = None
            formula = get_flop_formula(op)
            self._flops.append(formula(*args, **kwargs, out_val=result) if formula else 0)
        return result

    @contextmanager
    def activate(self) -> Iterator[None]:
        if outer := _ACTIVE_PROFILER.get():
            # With filtering, the outer mode would hide its cached operators from this one.
            outer._mutating_functions.add(NO_FUNCTION)
        token = _ACTIVE_PROFILER.set(self)
        try:
            with observe_saved_tensors(self._record_saved_tensor), self:
                yield
        finally:
            _ACTIVE_PROFILER.reset(token)
        self._record_mutations(NO_FUNCTION, self._written)

    def call_function(
        self, name: str, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        self._record_mutations(NO_FUNCTION, self._written)
        self._function = name
        first_index = self._candidate_index
        try:
            return func(*args, **kwargs)
        finally:
            count = self._candidate_index - first_index
            if self._candidate_counts.setdefault(name, count) != count:
                self._candidate_counts[name] = None
            self._record_mutations(name, get_footprint((args, kwargs)) if self._written else {})
            self._function = NO_FUNCTION

    def finish(self, plan: CheckpointPlan, output: Any) -> "RecomputeMode | None":
        self._profiles = self.get_function_profiles()
        return super().finish(plan, output)

    def get_function_profiles(self) -> FunctionProfiles:
        return FunctionProfiles(dict(self._candidate_counts), frozenset(self._mutating_functions))

    def build_profile(self, inputs: list[Tensor]) -> BlockProfile:
        operations = tuple(
            OperatorCost(self._flops[i], sum(result.footprint.values()), i < self._recomputed_count)
            for i, result in self._results.items()
        )
        return BlockProfile(operations, self._operators, get_footprint(inputs), self._saved)

    def _record_mutations(self, function: str, argument_storages: Footprint) -> None:
        if not self._written.keys().isdisjoint(argument_storages):
            self._mutating_functions.add(function)
        self._written = {}

    def _record_saved_tensor(self, tensor: Tensor) -> None:
        self._saved |= get_footprint(tensor)
        self._recomputed_count = self._candidate_index


class RecomputeMode(FilteredDispatchMode):
    """Returns cached results instead of running their operators, once, after `load`."""

    def __init__(
        self,
        names: OperatorNames,
        profiles: FunctionProfiles,
        plan: CheckpointPlan,
        results: dict[int, _CachedResult],
    ) -> None:
        super().__init__(profiles, plan, _selects_only_matmuls(names))
        self._names, self._results = names, results
        self._lengths = [len(result.tensors) for result in results.values()]
        self._saved = SavedTensorGroup(
            tensor for result in results.values() for tensor in result.tensors
        )
        for result in results.values():
            result.tensors = []  # an offloader can free only tensors without other references

    def load(self) -> "RecomputeMode":
        tensors = iter(self._saved.load())
        del self._saved
        for result, length in zip(self._results.values(), self._lengths, strict=True):
            result.tensors = list(islice(tensors, length))
        return self

    def dispatch_operator(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._results and is_candidate(op, self._names):
            self._candidate_index += 1
            if result := self._results.pop(self._candidate_index - 1, None):
                if result.call != (call := _get_call_signature(op, args)):
                    raise torch_checkpoint.CheckpointError(
                        f"the recomputation ran {call} where the forward pass ran {result.call}; "
                        "a checkpointed function must run the same operators in both passes"
                    )
                return result.restore_result()
        return op(*args, **kwargs)

    def _should_intercept(self, name: str, kwargs: dict[str, Any]) -> bool:
        return bool(self._results) and super()._should_intercept(name, kwargs)


def create_compiler_contexts(names: OperatorNames, plan: CheckpointPlan) -> Any:
    """Return a checkpoint `context_fn` result that applies `plan` to a traced graph."""
    candidate_counts: Counter[bool] = Counter()

    def should_cache(context: Any, op: OpOverload, *args: Any, **kwargs: Any) -> bool:
        if not is_candidate(op, names):
            return False
        candidate_counts[context.is_recompute] += 1
        # Cache every operator in `names`, because tracing can change their count.
        return bool(names) or candidate_counts[context.is_recompute] - 1 in plan

    return torch_checkpoint.create_selective_checkpoint_contexts(should_cache)
