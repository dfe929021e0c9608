"""Finds the storages that tensors occupy, and saves tensors through autograd's hooks.

Only sizes are read, so fake tensors give the same results as real ones.
"""

import copy
import weakref
from collections import UserDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.autograd.graph import saved_tensors_hooks

from nexus._torch import (
    get_saved_tensor_hooks,
    get_version_counter,
    get_view_base,
    iter_inner_tensors,
    skip_tracing,
)

# Unlike an address, a weak reference is never mistaken for a later storage's.
StorageKey = weakref.ref[UntypedStorage]
Footprint = dict[StorageKey, int]  # bytes


def iter_tensors(tree: Any, include_records: bool = True) -> Iterator[Tensor]:
    """Yield the tensors in nested containers and, if `include_records`, in object attributes."""
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, list | tuple | Mapping):
        for item in tree.values() if isinstance(tree, Mapping) else tree:
            yield from iter_tensors(item, include_records)
    elif include_records and (attributes := get_record_attributes(tree)):
        yield from iter_tensors(attributes, is_dataclass(tree))  # other objects may form cycles


def get_record_attributes(value: Any) -> dict[str, Any]:
    """Return the attributes of a dataclass, a `UserDict` or an object with a tensor attribute."""
    if callable(value) or isinstance(value, Tensor):
        return {}
    attributes = dict(getattr(value, "__dict__", {}))
    if is_dataclass(value):
        return attributes | {
            field.name: getattr(value, field.name, None) for field in fields(value)
        }
    holds_tensors = isinstance(value, UserDict) or any(
        isinstance(a, Tensor) for a in attributes.values()
    )
    return attributes if holds_tensors else {}


def copy_with_attributes(record: Any, attributes: dict[str, Any]) -> Any:
    record = copy.copy(record)
    for name, value in attributes.items():
        object.__setattr__(record, name, value)  # it may be frozen
    return record


def get_input_signature(arguments: Any) -> Hashable:
    """Return the shapes, dtypes and autocast state that determine a call's activation sizes."""
    tensors = tuple((t.shape, t.dtype, t.requires_grad) for t in iter_tensors(arguments))
    return tensors, torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")


def is_parameter(tensor: Tensor) -> bool:
    """Return whether `tensor` is a parameter or a view of one, such as a transposed weight."""
    base = get_view_base(tensor)
    if not base.is_leaf:  # fast path, cheaper than `isinstance`
        return False
    return isinstance(base, nn.Parameter) or isinstance(tensor, nn.Parameter)


def get_storages(tensor: Tensor) -> list[UntypedStorage]:
    return [t.untyped_storage() for t in iter_inner_tensors(tensor) if t.layout == torch.strided]


def get_footprint(tree: Any) -> Footprint:
    """Return the size of each storage in nested containers, excluding those of parameters."""
    activations = (tensor for tensor in iter_tensors(tree) if not is_parameter(tensor))
    return {weakref.ref(s): s.nbytes() for tensor in activations for s in get_storages(tensor)}


def count_bytes_excluding(footprint: Footprint, excluded: Footprint) -> int:
    return sum(size for storage, size in footprint.items() if storage not in excluded)


class SavedTensor:
    """A saved tensor with the version check that saved-tensor hooks otherwise disable."""

    def __init__(self, tensor: Tensor, detach: bool = True) -> None:
        """Without `detach`, an operator's output would form a reference cycle with its node."""
        self._alias, self._version = (
            tensor.detach() if detach else tensor,
            get_version_counter(tensor),
        )

    @skip_tracing
    def unpack(self) -> Tensor:
        if get_version_counter(self._alias) != self._version:
            raise RuntimeError(
                "a tensor that the backward pass needs has been modified by an inplace operation"
            )
        return self._load_tensor()

    def _load_tensor(self) -> Tensor:
        return self._alias


@contextmanager
def observe_saved_tensors(observer: Callable[[Tensor], None]) -> Iterator[None]:
    """Call `observer` on each tensor that autograd saves, then apply the enclosing hooks."""
    pack, unpack = get_saved_tensor_hooks() or (SavedTensor, SavedTensor.unpack)
    observers = [observer]

    def observe_and_pack(tensor: Tensor) -> Any:
        observers[0](tensor)
        return pack(tensor)

    vars(observe_and_pack)["__wrapped__"] = pack  # `inspect.unwrap` finds the hook that saves
    try:
        with saved_tensors_hooks(observe_and_pack, unpack):
            yield
    finally:
        observers.clear()  # the graph references the hook, and must not keep the observer alive


def copy_saved_numpy_tensors(module: nn.Module) -> saved_tensors_hooks:
    """Return a context in which autograd saves a copy of each tensor that wraps a NumPy array.

    A compiled graph recomputes from its saved inputs, and NumPy advances no version counter.
    The weights of `module` are not copied, although they may be mapped from a file.
    """
    pack, unpack = get_saved_tensor_hooks() or (SavedTensor, SavedTensor.unpack)

    @skip_tracing
    def copy_and_pack(tensor: Tensor) -> Any:
        if type(tensor) is Tensor and tensor.is_cpu and tensor.layout == torch.strided:
            storage = tensor.untyped_storage()
            weights = (
                weight_storage
                for weight in module.parameters()
                for weight_storage in get_storages(weight)
            )
            if not storage.resizable() and storage not in weights:
                tensor = tensor.detach().clone()
        return pack(tensor)

    return saved_tensors_hooks(copy_and_pack, unpack)


class SavedTensorGroup:
    """Tensors saved as an operator saves them: through the active hooks, with a version check."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._token = _SaveForBackward.apply(torch.empty(0, requires_grad=True), *tensors)

    def load(self) -> tuple[Tensor, ...]:
        tensors: tuple[Tensor, ...] = self._token.grad_fn.saved_tensors
        return tensors


class _SaveForBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, token: Tensor, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return token
