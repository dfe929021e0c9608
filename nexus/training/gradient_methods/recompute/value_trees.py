"""Copies and compares module attributes: numbers, tensors, and containers and records of them.

A record is a dataclass, or an object whose attributes include a tensor or are all primitive values
and containers. Any other object, such as a logger or a process group, is shared by reference.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum
from itertools import zip_longest
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from nexus.training.gradient_methods.storage import copy_with_attributes, get_record_attributes

PRIMITIVE_TYPES = frozenset({bool, int, float, str, bytes, type(None), torch.dtype})
_CONTAINERS = (list, tuple, dict, set, deque)
_MAX_DEPTH = 6  # also terminates reference cycles


def can_snapshot(value: Any) -> bool:
    return isinstance(value, (Tensor, *_CONTAINERS, Number, Enum)) or bool(
        _get_copyable_attributes(value)
    )


def copy_tree(
    value: Any,
    map_tensor: Callable[[Tensor], Tensor],
    memo: dict[int, Any],
    depth: int = _MAX_DEPTH,
) -> Any:
    """Copy containers and records, applying `map_tensor` to tensors. `memo` is as in `deepcopy`."""
    if type(value) in PRIMITIVE_TYPES or not depth:
        return value
    if id(value) not in memo:
        copy_item = lambda item: copy_tree(item, map_tensor, memo, depth - 1)  # noqa: E731
        result = (
            map_tensor(value) if isinstance(value, Tensor) else _rebuild_container(value, copy_item)
        )
        memo[id(value)] = value, result  # keeping the original prevents the reuse of its id
    return memo[id(value)][1]


def iter_leaves(value: Any, depth: int = _MAX_DEPTH) -> Iterator[Any]:
    """Yield the leaves of `value` in order, with the length and the keys of each container."""
    children = value if isinstance(value, _CONTAINERS) else _get_copyable_attributes(value) or None
    if children is None or not depth:
        yield value
        return
    yield len(children)
    items = [*children, *children.values()] if isinstance(children, dict) else children
    if _are_primitives(items):
        yield from items
    else:
        for item in items:
            yield from iter_leaves(item, depth - 1)


def are_identical(first: Any, second: Any) -> bool:
    pairs = zip_longest(iter_leaves(first), iter_leaves(second), fillvalue=object())
    return all(a is b or (type(a) is type(b) is int and a == b) for a, b in pairs)


def _rebuild_container(value: Any, copy_item: Callable[[Any], Any]) -> Any:
    if not isinstance(value, _CONTAINERS):
        attributes = {
            name: copy_item(item) for name, item in _get_copyable_attributes(value).items()
        }
        with suppress(TypeError):  # not copyable, such as `threading.local`
            return copy_with_attributes(value, attributes) if attributes else value
        return value
    if isinstance(value, set) or _are_primitives(
        value.values() if isinstance(value, dict) else value
    ):
        return value if isinstance(value, tuple) else copy.copy(value)
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(map(copy_item, value))
    result = copy.copy(value)
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        result[key] = copy_item(item)
    return result


def _get_copyable_attributes(value: Any) -> dict[str, Any]:
    if type(value) in PRIMITIVE_TYPES or isinstance(value, Tensor | Enum) or callable(value):
        return {}
    if hasattr(value, "__del__"):  # finalizing a copy would close the original's resources
        return {}
    instance_attributes = getattr(value, "__dict__", {})
    is_primitive = all(
        type(item) in PRIMITIVE_TYPES or isinstance(item, _CONTAINERS)
        for item in instance_attributes.values()
    )
    return get_record_attributes(value) or (instance_attributes if is_primitive else {})


def _are_primitives(items: Any) -> bool:
    return PRIMITIVE_TYPES.issuperset(map(type, items))
