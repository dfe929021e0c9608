"""Hashes an example's inputs into a cache key, and serializes them for teacher verification."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nexus.training.checkpoint.serialization import DTYPES, decode_tree, encode_tree, map_tensors
from nexus.training.distillation.cache_shards import KEY_BYTES
from nexus.training.distillation.teacher import copy_to_bytes


def compute_example_keys(inputs: Any) -> list[bytes]:
    """Return one key per example, which hashes all of its inputs with their dtypes and shapes."""
    named = sorted(inputs.items()) if isinstance(inputs, Mapping) else [("", inputs)]
    tensors = [value for _, value in named if isinstance(value, Tensor)]
    is_supported = all(isinstance(v, Tensor | bool | int | float | str | None) for _, v in named)
    batch_sizes = {len(tensor) if tensor.ndim else 0 for tensor in tensors}
    if not is_supported or len(batch_sizes) != 1 or 0 in batch_sizes:
        raise ValueError(
            "LogitCache: inputs must be a tensor or a dict of tensors, with the same nonzero "
            "batch size in their first dimension"
        )
    layout = [(n, (v.dtype, *v.shape[1:]) if isinstance(v, Tensor) else v) for n, v in named]
    layout_digest, batch_size = hashlib.sha256(repr(layout).encode()), batch_sizes.pop()
    digests = [layout_digest.copy() for _ in range(batch_size)]
    for tensor in tensors:
        content, row_bytes = memoryview(copy_to_bytes(tensor)), tensor.nbytes // batch_size
        for row, digest in enumerate(digests):
            digest.update(content[row * row_bytes : (row + 1) * row_bytes])
    return [digest.digest()[:KEY_BYTES] for digest in digests]


def serialize_example(inputs: Any, row: int) -> Any:
    """Convert example `row` of `inputs` to JSON data."""
    example = map_tensors(lambda tensor: tensor[row : row + 1], inputs)
    return encode_tree(example, lambda _, tensor: json.dumps([str(tensor.dtype), tensor.tolist()]))


def deserialize_example(example: Any) -> Any:
    def create_tensor(dtype: str, values: Any) -> Tensor:
        return torch.tensor(values, dtype=DTYPES[dtype])

    return decode_tree(example, lambda _, text: create_tensor(*json.loads(text)))
