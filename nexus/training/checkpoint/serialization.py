"""Copies nested state (containers, scalars and tensors), and converts it to and from JSON.

The JSON names no class or function, so loading it executes no code. A type that JSON lacks is
written as an object with one key, such as {"tuple": [0.9, 0.999]} or {"tensor": "model/weight"}.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from nexus._torch import iter_inner_tensors
from nexus.training._utils.dtensor import get_local_tensor, to_dtensor_like

KeyPath = tuple[Any, ...]  # the keys from the root of a tree to one value

DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_SEQUENCE_TYPES = {"tuple": tuple, "set": set}


def format_key_path(keys: KeyPath) -> str:
    return "/".join(map(str, keys))


def format_names(names: Sequence[str]) -> str:
    """Join the first three `names` for a message, and count the rest."""
    joined_names = ", ".join(names[:3])
    return joined_names if len(names) <= 3 else f"{joined_names} and {len(names) - 3} more"


def encode_tree(value: Any, store: Callable[[KeyPath, Tensor], str], keys: KeyPath = ()) -> Any:
    """Convert `value` to JSON data. `store` receives each tensor and returns its stored name."""
    match value:
        case float() if not math.isfinite(value):
            return {"float": str(value)}
        case None | bool() | int() | float() | str():
            return value
        case Tensor() if value.layout is torch.strided and not value.is_quantized:
            return {"tensor": store(keys, value)}
        case Mapping():
            pairs = [
                [encode_tree(k, store), encode_tree(v, store, (*keys, k))] for k, v in value.items()
            ]
            return {"counter" if isinstance(value, Counter) else "dict": pairs}
        case list() | tuple() | set():
            items = [encode_tree(item, store, (*keys, index)) for index, item in enumerate(value)]
            tags = (tag for tag, kind in _SEQUENCE_TYPES.items() if isinstance(value, kind))
            return next(({tag: items} for tag in tags), items)
        case bytes():
            return {"bytes": value.hex()}
        case torch.dtype():
            return {"dtype": str(value)}
    kind = f"{value.layout} tensor" if isinstance(value, Tensor) else type(value).__name__
    raise TypeError(
        f"{format_key_path(keys)} is a {kind}, and only dense tensors, numbers, strings, bytes, "
        "lists, tuples, sets and dicts can be stored. Convert it in state_dict()"
    )


def decode_tree(node: Any, fetch: Callable[[KeyPath, str], Tensor], keys: KeyPath = ()) -> Any:
    """Invert `encode_tree`. `fetch` returns the tensor for a key path and a stored name."""
    if isinstance(node, list):
        return [decode_tree(item, fetch, (*keys, index)) for index, item in enumerate(node)]
    if not isinstance(node, dict):
        return node
    ((tag, content),) = node.items()
    match tag:
        case "tensor":
            return fetch(keys, content)
        case "dict" | "counter":
            pairs = ((decode_tree(key, fetch), value) for key, value in content)
            mapping = {key: decode_tree(value, fetch, (*keys, key)) for key, value in pairs}
            return mapping if tag == "dict" else Counter(mapping)
        case "float":
            return float(content)
        case "bytes":
            return bytes.fromhex(content)
        case "dtype":
            return DTYPES[content]
    return _SEQUENCE_TYPES[tag](decode_tree(content, fetch, keys))


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply `function` to each tensor in `value`. All mutable containers are copied."""
    match value:
        case Tensor():
            return function(value)
        case Mapping():
            mapping = {key: map_tensors(function, item) for key, item in value.items()}
            return Counter(mapping) if isinstance(value, Counter) else mapping
        case list():
            return [map_tensors(function, item) for item in value]
        case tuple():
            return tuple(map_tensors(function, item) for item in value)
        case set():
            return set(value)
    return value


def is_wrapper_subclass(shard: Tensor) -> bool:
    """Return whether `shard` wraps other tensors, as a quantized tensor does."""
    return next(iter_inner_tensors(shard)) is not shard


@torch.no_grad()
def allocate_host_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Allocate an unquantized CPU tensor with the sharding and memory format of `tensor`."""
    shard = get_local_tensor(tensor)
    # A DTensor must be created on its mesh's device.
    device = shard.device if isinstance(tensor, DTensor) else torch.device("cpu")
    if is_wrapper_subclass(shard):
        buffer = torch.empty(shard.shape, dtype=dtype, device=device)
    else:
        buffer = torch.empty_like(shard, dtype=dtype, device=device)
    return to_dtensor_like(tensor, buffer).cpu()


@torch.no_grad()
def copy_to_host(tensor: Tensor) -> Tensor:
    """Return a dequantized CPU copy of `tensor`, which keeps its sharding."""
    copy = allocate_host_like(tensor, tensor.dtype)
    get_local_tensor(copy).copy_(get_local_tensor(tensor))
    return copy
