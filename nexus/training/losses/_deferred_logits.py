"""A tensor that stands for a head's output, and computes no value until one is read.

The model's own code runs on it, so no model needs a patch. Scaling, soft-capping, casting, slicing
and adding an adapter's output only extend its expression, and `F.cross_entropy` runs the fused
loss. Any other operator gets the real logits, so the result is always that of the model's code.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from nexus._torch import (
    WrapperTensor,
    get_version_counter,
    skip_tracing,
    tree_flatten,
    tree_unflatten,
)
from nexus.training._utils.constants import IGNORE
from nexus.training._utils.logit_chunks import iter_logit_chunks
from nexus.training.losses._deferral import Deferral, is_library_hook
from nexus.training.losses._linear_logits import HeadNode, LinearLogits, LogitTransform
from nexus.training.losses._torch import call_without_dispatch, call_without_overrides
from nexus.training.losses.fused_cross_entropy import compute_cross_entropy

Function = Callable[..., Any]
_METADATA_FUNCTIONS = {"__get__", "size", "dim", "numel", "is_floating_point", "register_hook"}
# These access the storage without dispatching an operator. A Triton kernel calls `data_ptr`.
_STORAGE_FUNCTIONS = {"data_ptr", "tolist", "numpy", "__array__", "__dlpack__"}
_SET_DATA = cast(Any, Tensor.data).__set__


class DeferredLogits(WrapperTensor):
    head: LinearLogits
    deferral: Deferral
    versions: list[int]  # of the operands, when the logits were created
    _value: Tensor | None = None
    _view: "tuple[DeferredLogits, Function] | None" = None  # the base, and the view function
    _is_slice = False  # it is not contiguous then, so `contiguous` and `reshape` copy it

    @property
    def was_read(self) -> bool:
        """Whether the pass has computed real logits, which may since have been mutated."""
        return self.deferral.reader is not None

    @classmethod
    @skip_tracing  # after a graph break, each function below would be compiled separately
    def __torch_function__(  # type: ignore[override]
        cls, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if args and isinstance(logits := args[0], cls):
            handler = _HANDLERS.get(name) if logits.deferral.can_defer else None
            if handler and (result := handler(func, *args, **kwargs)) is not None:
                return result
            if name in _STORAGE_FUNCTIONS or func == _SET_DATA:
                return func(logits.get_value(name), *args[1:], **kwargs)
            if name == "retain_grad" or (name == "register_hook" and not is_library_hook(args[1])):
                logits.get_value(name)  # the fused loss would compute no gradient for the logits
            if name not in _METADATA_FUNCTIONS:
                args = logits._create_autograd_view(), *args[1:]
        return call_without_overrides(func, *args, **kwargs)

    @classmethod
    @skip_tracing
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, first = func.__name__.partition(".")[0], args[0] if args else None
        leaves, structure = tree_flatten((args, kwargs or {}))
        values = [x.get_value(name) if isinstance(x, cls) else x for x in leaves]
        if isinstance(first, cls) and torch.Tag.inplace_view in func.tags:
            call_without_dispatch(func, *args, **(kwargs or {}))  # updates the wrapper's shape
        args, kwargs = tree_unflatten(values, structure)
        return func(*args, **kwargs)

    def get_value(self, reader: str) -> Tensor:
        """Return the real logits, without autograd history. `reader` names their user."""
        self.deferral.reader = self.deferral.reader or reader
        if self._view is not None:
            return cast(Tensor, self._view[1](self._view[0].get_value(reader)))
        if self._value is None:
            if self.deferral.has_run_backward or self.versions != _get_versions(self.head):
                raise RuntimeError(
                    "these logits were deferred for the fused loss, and the head's weights or "
                    "inputs may have changed since. Keep logits.detach(), or set fused_loss=False."
                )
            with torch.no_grad():
                self._value = _compute_logits(self.shape, self.dtype, self.head)
        return self._value

    def _create_autograd_view(self) -> Tensor:
        """Return a view as autograd knows it, so that a mutation reaches its base's gradient."""
        if self._view is None:
            return self
        base, view = self._view
        return cast(Tensor, call_without_overrides(view, base._create_autograd_view()))

    def derive(
        self,
        head: LinearLogits,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        parents: Sequence[Tensor] = (),
    ) -> "DeferredLogits":
        shape = self.shape if shape is None else shape
        return _create_logits(self.deferral, head, shape, dtype or self.dtype, (self, *parents))


@skip_tracing
def defer_linear(deferral: Deferral, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `F.linear(hidden, weight, bias)` as deferred logits."""
    deferral.is_deferred = True
    if deferral.copies_weights:
        weight, bias = weight.clone(), None if bias is None else bias.clone()
    head = LinearLogits.from_linear(hidden, weight, bias)
    shape = *hidden.shape[:-1], len(weight)
    logits = _create_logits(deferral, head, shape, head.matmul_dtype, ())
    if logits.requires_grad:
        logits.register_hook(deferral.record_backward)  # type: ignore[no-untyped-call]
    return logits


def _compute_logits(shape: Sequence[int], dtype: torch.dtype, head: LinearLogits) -> Tensor:
    return head.transform.apply(head.compute_linear_output().to(dtype)).view(shape)


def _create_logits(
    deferral: Deferral,
    head: LinearLogits,
    shape: Sequence[int],
    dtype: torch.dtype,
    parents: Sequence[Tensor],
) -> DeferredLogits:
    if not torch.is_grad_enabled():
        head = head.with_operands([operand.detach() for operand in head.operands])
    strides = [torch.Size(shape[axis + 1 :]).numel() for axis in range(len(shape))]
    create = partial(
        DeferredLogits.create_wrapper, shape, strides, 0, dtype=dtype, device=head.inputs[0].device
    )
    recompute = head.bind(partial(_compute_logits, shape, dtype))
    logits = HeadNode.apply(create, recompute, None, len(parents), *parents, *head.operands)
    logits.head, logits.deferral, logits.versions = head, deferral, _get_versions(head)
    return cast(DeferredLogits, logits)


def _get_versions(head: LinearLogits) -> list[int]:
    return [get_version_counter(operand) for operand in head.operands]


@iter_logit_chunks.register
def _iter_deferred_chunks(logits: DeferredLogits) -> Iterator[Tensor]:
    if logits.was_read:
        yield logits.detach().flatten(0, -2)
        return
    head = logits.head.with_operands([operand.detach() for operand in logits.head.operands])
    head = head.cast_operands()
    for rows in head.split_rows(len(head.inputs[0])):
        yield head.select_rows(rows).compute()


# Each handler returns None for arguments that it does not support.


def _scale(func: Function, logits: DeferredLogits, other: Any = None, **options: Any) -> Any:
    if options or not isinstance(other, int | float) or not other:
        return None
    factor = other if "mul" in func.__name__ else 1 / other
    return logits.derive(replace(logits.head, transform=logits.head.transform.multiply(factor)))


def _apply_tanh(_: Function, logits: DeferredLogits, **options: Any) -> Any:
    scale, cap = logits.head.transform
    if options or cap is not None:
        return None
    return logits.derive(replace(logits.head, transform=LogitTransform(scale, 1.0)))


def _add(_: Function, logits: DeferredLogits, other: Any = None, **options: Any) -> Any:
    """Add a bias, or the output of a second linear layer such as a LoRA adapter."""
    head = logits.head
    if options or not isinstance(other, Tensor) or head.transform != LogitTransform():
        return None
    dtype, parents = torch.promote_types(logits.dtype, other.dtype), []
    if isinstance(other, DeferredLogits):
        term, (scale, cap) = other.head, other.head.transform
        if cap is not None or (other.shape, term.matmul_dtype) != (logits.shape, head.matmul_dtype):
            return None
        inputs = head.inputs + tuple(rows * scale for rows in term.inputs)
        head = replace(head, inputs=inputs, weights=head.weights + term.weights)
        bias, parents = None if term.bias is None else term.bias * scale, [other]
    elif 0 < other.ndim <= logits.ndim and other.numel() == other.shape[-1] == logits.shape[-1]:
        bias = other.flatten()
    else:
        return None
    if bias is not None:
        head = replace(head, bias=bias if head.bias is None else head.bias + bias)
    return logits.derive(head, dtype=dtype, parents=parents)


def _cast(func: Function, logits: DeferredLogits, *args: Any, **kwargs: Any) -> Any:
    result = func(torch.empty(0, dtype=logits.dtype, device=logits.device), *args, **kwargs)
    is_lossless = result.dtype in (logits.head.matmul_dtype, torch.float32, torch.float64)
    if not is_lossless or result.device != logits.device or kwargs.get("copy"):
        return None
    return (
        logits if result.dtype == logits.dtype else logits.derive(logits.head, dtype=result.dtype)
    )


def _make_contiguous(_: Function, logits: DeferredLogits, **options: Any) -> Any:
    if options:
        return None
    return logits.derive(logits.head) if logits._is_slice else logits


def _reshape(func: Function, logits: DeferredLogits, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())):
        return None
    shape = func(torch.zeros(()).expand(logits.shape), *args, **kwargs).shape
    if len(shape) < 2 or shape[-1] != logits.shape[-1]:
        return None
    result = logits.derive(logits.head, shape)
    if not logits._is_slice:
        result._view = logits, partial(torch.reshape, shape=shape)
    return result


def _slice(func: Function, logits: DeferredLogits, index: Any) -> Any:
    """Slice the tokens, or the classes of a padded vocabulary."""
    items = list(index) if isinstance(index, tuple) else [index]
    if not all(item is ... or isinstance(item, slice) for item in items) or items.count(...) > 1:
        return None
    position = items.index(...) if ... in items else len(items)
    items[position : position + 1] = [slice(None)] * (logits.ndim - len(items) + items.count(...))
    if len(items) != logits.ndim:
        return None
    head, (*tokens, classes) = logits.head, items
    inputs = [rows.unflatten(0, logits.shape[:-1])[(*tokens, ...)] for rows in head.inputs]
    head = replace(head, inputs=tuple(rows.flatten(0, -2) for rows in inputs))
    if range(logits.shape[-1])[classes] != range(logits.shape[-1]):
        bias = None if head.bias is None else head.bias[classes]
        head = replace(head, weights=tuple(weight[classes] for weight in head.weights), bias=bias)
    result = logits.derive(head, (*inputs[0].shape[:-1], len(head.weights[0])))
    result._view, result._is_slice = (logits, lambda base: base[index]), True
    return result


def _fuse_cross_entropy(
    func: Function,
    logits: DeferredLogits,
    target: Tensor,
    ignore_index: int = IGNORE,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    **options: Any,
) -> Any:
    is_default = not label_smoothing and all(value is None for value in options.values())
    if func is not F.cross_entropy or not is_default or reduction not in ("mean", "sum"):
        return None
    if logits.ndim != 2 or target.shape != logits.shape[:1] or target.dtype != torch.int64:
        return None
    deferral, loss_mask = logits.deferral, target != ignore_index
    max_scored = deferral.get_max_scored(loss_mask) if ignore_index == IGNORE else None
    mean = compute_cross_entropy(logits.head, target, ignore_index, max_scored, [logits])
    deferral.is_fused = True
    return mean if reduction == "mean" else mean * loss_mask.sum()


_HANDLERS: dict[str, Function] = {
    **dict.fromkeys(("mul", "__mul__", "__rmul__", "div", "__truediv__"), _scale),
    **dict.fromkeys(("add", "__add__", "__radd__"), _add),
    **dict.fromkeys(("to", "float", "double", "type_as"), _cast),
    **dict.fromkeys(("view", "reshape", "flatten"), _reshape),
    "contiguous": _make_contiguous,
    "tanh": _apply_tanh,
    "__getitem__": _slice,
    "cross_entropy": _fuse_cross_entropy,
}
