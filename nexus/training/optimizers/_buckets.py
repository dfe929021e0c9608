"""Groups small parameters into buckets, so that one call of a PyTorch function updates many.

A large parameter is updated in place. For small ones, dispatch overhead exceeds the arithmetic, so
those with equal trailing dimensions are concatenated, updated together and copied back. Their state
stays in one flat buffer between steps, and `optimizer.state` holds views of it. `TableBucket`
needs none of these copies, but requires Triton.
"""

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from nexus.training._utils import dtensor
from nexus.training._utils.device_profile import get_device_profile
from nexus.training.mixed_precision.packed import get_quantizer
from nexus.training.optimizers import _state_storage as storage
from nexus.training.optimizers._step_context import StepContext

ParamState = dict[str, Any]


class RuleCall(NamedTuple):
    """An update rule, the names of the buffers that it receives, and its 0-d coefficients."""

    rule: storage.UpdateRule
    names: Sequence[str]
    scalars: dict[str, Tensor]
    is_first_read_only: bool = False


class ParamBucket:
    """The local shards of one or more parameters, concatenated along the first dimension."""

    def __init__(self, states: dict[Tensor, ParamState], names: Sequence[str]) -> None:
        self.params = list(states)
        self.states = list(states.values())
        self._is_sharded = dtensor.get_sharding_spec(self.params[0]) is not None
        self._is_quantized = get_quantizer(self.params[0]) is not None
        self._is_concatenated = len(states) > 1
        self._flat_buffers: dict[str, tuple[Tensor, list[ParamState], list[Tensor]]] = {}
        for name in names if self._is_concatenated else ():
            shards = [dtensor.get_local_tensor(state[name]) for state in self.states]
            flat_buffer = storage.concatenate_tensors(shards)
            local_views = flat_buffer.split_with_sizes(self._row_counts)
            views = list(map(dtensor.to_dtensor_like, self.params, local_views))
            self._register_flat_buffer(name, flat_buffer, self.states, views)

    @cached_property
    def _row_counts(self) -> list[int]:
        return [*map(len, self._get_local_weights())]

    def run_rule(
        self,
        context: StepContext,
        call: RuleCall,
        source: Tensor | None = None,
        output: Tensor | None = None,
    ) -> list[Any]:
        """Run an update rule on all parameters, and return the result of each of its calls.

        Args:
            context: The context of the current step.
            call: The rule and its arguments.
            source: The concatenated values that the rule receives in place of the gradients.
            output: The concatenated tensor that it receives in place of the weights.
        """
        first = self._get_weight() if output is None else output
        result = storage.run_update_rule(
            context.dispatcher,
            call.rule,
            self.get_grad() if source is None else source,
            [first, *map(self.get_buffer, call.names)],
            call.scalars,
            call.is_first_read_only,
        )
        if output is None and not call.is_first_read_only:
            self._write_back(first)
        return [result]

    def _run_in_parts(
        self,
        parts: Sequence["ParamBucket"],
        context: StepContext,
        call: RuleCall,
        source: Tensor | None,
        output: Tensor | None,
    ) -> list[Any]:
        """Implement `run_rule` by `parts`, which hold this bucket's parameters in order."""

        def split_by_part(tensor: Tensor | None) -> Sequence[Tensor | None]:
            if tensor is None or len(parts) == 1:
                return [tensor] * len(parts)
            return tensor.split_with_sizes([sum(part._row_counts) for part in parts])

        arguments = zip(parts, split_by_part(source), split_by_part(output), strict=True)
        return [
            result for part, *each in arguments for result in part.run_rule(context, call, *each)
        ]

    def _get_weight(self) -> Tensor:
        weights = self._get_local_weights()
        return storage.concatenate_tensors(weights) if self._is_concatenated else weights[0]

    def get_local_grads(self) -> list[Tensor]:
        if self._is_sharded:
            return [dtensor.get_local_grad(param) for param in self.params]
        return cast("list[Tensor]", [param.grad for param in self.params])

    def get_grad(self) -> Tensor:
        grads = self.get_local_grads()
        return torch.cat(grads) if self._is_concatenated else grads[0]

    def get_buffer(self, name: str) -> Tensor:
        if name in self._flat_buffers:
            return self._flat_buffers[name][0]
        return dtensor.get_local_tensor(self.states[0][name])

    def _write_back(self, weight: Tensor) -> None:
        """Copy the updated result of `_get_weight` back to the parameters, if it was a copy."""
        if self._is_concatenated:
            storage.copy_back(self._get_local_weights(), weight, self._row_counts)
        if self._is_sharded or self._is_quantized:
            # Writing to a shard or to the codes does not bump the version that caches check.
            torch.autograd.graph.increment_version(self.params)

    def has_valid_views(self) -> bool:
        """Return False if a view in the state has been replaced or moved to other storage."""
        for name, (flat_buffer, states, views) in self._flat_buffers.items():
            if not all(map(operator.is_, views, [state.get(name) for state in states])):
                return False
            view_storage = dtensor.get_local_tensor(views[0]).untyped_storage()
            if view_storage is not flat_buffer.untyped_storage():
                return False
        return True

    def _register_flat_buffer(
        self, name: str, flat_buffer: Tensor, states: list[ParamState], views: list[Tensor]
    ) -> None:
        self._flat_buffers[name] = flat_buffer, states, views
        for state, view in zip(states, views, strict=True):
            state[name] = view

    def _get_local_weights(self) -> list[Tensor]:
        return [*map(dtensor.get_local_tensor, self.params)] if self._is_sharded else self.params


def build_buckets(states: dict[Tensor, ParamState], names: Sequence[str]) -> Iterator[ParamBucket]:
    """Partition parameters of one device and storage type into buckets."""
    open_buckets: dict[torch.Size, dict[Tensor, ParamState]] = defaultdict(dict)
    numel: dict[torch.Size, int] = defaultdict(int)
    for param, state in states.items():
        profile = get_device_profile(param.device)
        shape = dtensor.get_local_tensor(param).shape
        if not shape or shape.numel() >= profile.unbucketed_numel:
            yield ParamBucket({param: state}, names)
            continue
        row_shape = shape[1:]
        open_buckets[row_shape][param] = state
        numel[row_shape] += shape.numel()
        if numel[row_shape] >= profile.bucket_numel:
            del numel[row_shape]
            yield ParamBucket(open_buckets.pop(row_shape), names)
    for members in open_buckets.values():
        yield ParamBucket(members, names)
