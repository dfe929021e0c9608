"""Keeps a moving average of bf16 weights in fp32, as `quantization.moving_average` does for codes.

`0.999 * e` rounds back to `e` in bf16, so an EMA on a deep copy would never move. The parameters
of a deep copy therefore get a subclass that computes the operations of an average in fp32, and
keeps the unrounded result. The stored values stay in bf16, and the original model is unchanged.
"""

import copy
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from nexus._torch import tree_flatten, tree_unflatten
from nexus.training.quantization.moving_average import Accumulator

_IN_PLACE_UPDATES = {"copy_", "mul_", "add_", "sub_", "lerp_", "__imul__", "__iadd__", "__isub__"}
_MIN_DECAY = 0.9  # a smaller factor is not lost in bf16, and may be part of a forward pass


class AveragedParameter(nn.Parameter):
    """A bf16 parameter of a deep copy, or its `.data` or `.detach()`."""

    accumulator: Accumulator

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        call_as_plain_tensors: Callable[..., Any] = super().__torch_function__
        if torch.compiler.is_compiling():
            return call_as_plain_tensors(func, types, args, kwargs or {})
        return call_as_plain_tensors(_dispatch_function, types, (func, args, kwargs or {}))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        duplicate = nn.Parameter(self.detach().clone(), self.requires_grad)
        return _attach_accumulator(duplicate, copy.deepcopy(self.accumulator, memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter(self.detach().view_as(self), self.requires_grad).__reduce_ex__(protocol)


class DeepCopyHook:
    """An attribute of a model, which `deepcopy` reaches after it has copied the parameters."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "DeepCopyHook":
        for value in memo.values():
            if type(value) is nn.Parameter and value.dtype == torch.bfloat16:
                _attach_accumulator(value, Accumulator())
        return self


def stop_averaging(parameter: Tensor) -> None:
    """Revert `parameter` to a plain `nn.Parameter`, for an optimizer that trains the copy."""
    if isinstance(parameter, AveragedParameter):
        del parameter.accumulator
        cast(Tensor, parameter).__class__ = nn.Parameter


def _dispatch_function(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    name = getattr(func, "__name__", "").removeprefix("_foreach_")
    if name in _IN_PLACE_UPDATES:
        return _update_in_fp32(func, args, kwargs)
    if _is_averaging(name, args):
        return func(*_upcast_operands(args), **kwargs)
    result = func(*args, **kwargs)
    is_alias = name == "detach" or func == cast(Any, Tensor.data).__get__
    return _attach_accumulator(result, args[0].accumulator) if is_alias else result


def _attach_accumulator(tensor: Tensor, accumulator: Accumulator) -> Tensor:
    tensor.__class__ = AveragedParameter
    vars(tensor)["accumulator"] = accumulator
    return tensor


def _is_averaging(name: str, args: Any) -> bool:
    """Return whether an out-of-place call is `decay * e`, `e.lerp(p, t)`, `p - e` or `e + step`."""
    if name in ("mul", "__mul__", "__rmul__"):
        return any(isinstance(arg, float) and _MIN_DECAY <= arg < 1 for arg in args)
    tensors = [arg for arg in args[:2] if isinstance(arg, Tensor)]
    if len(tensors) < 2 or tensors[0].shape != tensors[1].shape:
        return False
    if name in ("add", "__add__"):
        return any(tensor.dtype == torch.float32 for tensor in tensors)
    return name in ("lerp", "sub", "__sub__")


def _upcast_operands(args: Any) -> Any:
    leaves, structure = tree_flatten(args)
    return tree_unflatten([_upcast_value(leaf) for leaf in leaves], structure)


def _upcast_value(value: Any) -> Any:
    if not isinstance(value, Tensor) or value.dtype != torch.bfloat16:
        return value
    if not isinstance(value, AveragedParameter) or value.accumulator.matrix is None:
        return value.float()
    fp32_values = value.accumulator.matrix.to(value.device)
    # An element that another write has changed since takes priority over the accumulator.
    return torch.where(fp32_values.bfloat16() == value, fp32_values, value)


def _update_in_fp32(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    targets = tree_flatten(args[0])[0]
    is_plain_copy = func is Tensor.copy_ and args[1].dtype == torch.bfloat16
    if is_plain_copy or not any(isinstance(target, AveragedParameter) for target in targets):
        return func(*args, **kwargs)
    operands = _upcast_operands(args)
    result = func(*operands, **kwargs)
    for target, fp32_values in zip(targets, tree_flatten(operands[0])[0], strict=True):
        if fp32_values is not target:
            target.copy_(fp32_values)
            if isinstance(target, AveragedParameter):
                target.accumulator.matrix = fp32_values.detach()
    return None if result is None else args[0]
