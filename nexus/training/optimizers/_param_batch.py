"""Applies an elementwise update rule to parameters that share its coefficients."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from nexus.training._utils import dtensor
from nexus.training.optimizers import _state_storage as storage
from nexus.training.optimizers._buckets import ParamBucket, RuleCall
from nexus.training.optimizers._state_storage import UpdateRule
from nexus.training.optimizers._step_context import StepContext

ParamGroup = dict[str, Any]


def apply_update(weight: Tensor, direction: Tensor, *, lr: Tensor, decay: Tensor) -> None:
    """Apply decoupled weight decay to `weight`, and subtract `lr * direction`."""
    weight.addcmul_(weight, decay, value=-1).addcmul_(direction, lr, value=-1)


class ParamBatch:
    """Parameters with the same group, step count, device, storage type and sharding."""

    def __init__(
        self, group: ParamGroup, buckets: Sequence[ParamBucket], context: StepContext
    ) -> None:
        self.group = group
        self.buckets = buckets
        self.params = [param for bucket in buckets for param in bucket.params]
        self.states = [state for bucket in buckets for state in bucket.states]
        self.context = context

    @property
    def lr(self) -> float:
        return float(self.group["lr"])

    @property
    def decay(self) -> float:
        """The fraction of each weight that weight decay removes in this step."""
        return self.lr * float(self.group["weight_decay"])

    @property
    def step(self) -> int:
        """The 1-based number of the current step."""
        return int(self.states[0]["step"]) + 1

    def increment_step(self) -> None:
        for state in self.states:
            state["step"] += 1

    def update_weights(self, rule: UpdateRule, *names: str, **coefficients: float | Tensor) -> None:
        """Run `rule`, which modifies the weights and the named state buffers in place."""
        self._run_rule(RuleCall(rule, names, self.create_scalars(coefficients, len(names))))

    def apply_direction(
        self, direction: Callable[[Any], Tensor], *, lr: float, decay: float
    ) -> None:
        """Update the weights along `direction(bucket)`, for a method that is not elementwise."""
        scalars = self.create_scalars({"lr": lr, "decay": decay}, 0, scales_grad=False)
        self._run_rule(RuleCall(apply_update, (), scalars), direction)

    def update_state(
        self, rule: UpdateRule, *names: str, **coefficients: float | Tensor
    ) -> list[Any]:
        """Run a rule that modifies only the named buffers, and return the result of each call."""
        scalars = self.create_scalars(coefficients, len(names))
        return self._run_rule(RuleCall(rule, names, scalars, is_first_read_only=True))

    def copy_weights_to(self, name: str) -> None:
        for param, state in zip(self.params, self.states, strict=True):
            dtensor.get_local_tensor(state[name]).copy_(dtensor.get_local_tensor(param))

    def create_scalars(
        self,
        coefficients: Mapping[str, float | Tensor],
        buffer_count: int,
        scales_grad: bool = True,
    ) -> dict[str, Tensor]:
        """Return the 0-d tensors for a rule on the parameters' device, rounding keys included.

        Args:
            coefficients: The rule's keyword arguments.
            buffer_count: The number of operands that follow the rule's first.
            scales_grad: Whether the rule receives the raw gradient, to which `grad_scale` applies.
        """
        param, context = self.params[0], self.context
        device, dtype = param.device, storage.get_compute_dtype(param.dtype)
        scalars = dict(coefficients)
        if scales_grad and context.grad_scale is not None:
            scalars[storage.GRAD_SCALE] = context.grad_scale
        numbers = {name: x for name, x in scalars.items() if not isinstance(x, Tensor)}
        uploaded = self._upload_scalars(numbers, dtype)
        result = {
            name: value.to(device, dtype).view(()) if isinstance(value, Tensor) else uploaded[name]
            for name, value in scalars.items()
        }
        if self._has_low_precision:
            keys = storage.get_rounding_keys(self.step, 1 + buffer_count)
            result |= self._upload_scalars(keys, torch.int32)
        return result

    @cached_property
    def _has_low_precision(self) -> bool:
        values = [self.params[0], *(value for state in self.states for value in state.values())]
        return any(
            storage.get_format(dtensor.get_local_tensor(value)).is_low_precision
            for value in values
            if isinstance(value, Tensor)
        )

    def _upload_scalars(self, numbers: dict[str, float], dtype: torch.dtype) -> dict[str, Tensor]:
        device = self.params[0].device
        tensors = self.context.uploader.upload_scalars([*numbers.values()], dtype, device)
        return dict(zip(numbers, tensors, strict=True))

    def _run_rule(
        self, call: RuleCall, get_source: Callable[[Any], Tensor | None] = lambda _: None
    ) -> list[Any]:
        return [
            result
            for bucket in (self.buckets if self.context.uploader.launches_kernels else ())
            for result in bucket.run_rule(self.context, call, get_source(bucket))
        ]
