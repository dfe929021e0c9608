"""Fingerprints of saved tensors, which show whether recomputation reproduced the forward pass.

The backward pass runs the forward pass's own graph, with its scalars, and takes only the saved
tensors from the recomputation. If those match, the gradient is correct whatever else changed.

There are two fingerprints. Unlike a hash, both allow a tolerance, which atomic additions need.

- A checksum is the dot product of each chunk of a tensor with one fixed random vector. It depends
  on every element, and costs one kernel and one read of the tensor.
- A sample is a strided view that crosses every row and every column. One `cat` copies the samples
  of a whole block.
"""

from functools import lru_cache
from math import gcd, isqrt, prod
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nexus._torch import (
    compute_max_norms,
    has_python_dispatch,
    iter_inner_tensors,
    wait_for_collective,
)

MAX_CHUNK_SIZE = 4096  # a checksum has about this many times fewer elements than its tensor
MIN_CHUNK_COUNT = 16  # so that a small tensor's difference does not cancel by chance
NARROW_SAMPLE_STEP = 128  # limits the sample of a tensor with fewer rows or columns than this
_MATMUL_DTYPES = {torch.float32, torch.bfloat16, torch.float16, torch.float64}


class TensorLayout(NamedTuple):
    """How to read a tensor. The forward pass's layout is used for the recomputed tensor too."""

    shape: torch.Size
    dims: tuple[int, ...]  # in memory order, without broadcast ones
    dense_strides: tuple[int, ...] | None  # the strides, or None if memory has gaps or overlaps
    sample_size: int
    sample_step: int


@lru_cache(maxsize=4096)
def get_layout(shape: torch.Size, strides: tuple[int, ...]) -> TensorLayout:
    """Return the layout of a tensor with at least one element."""
    varying = (dim for dim, size in enumerate(shape) if size > 1 and strides[dim])
    dims = tuple(sorted(varying, key=strides.__getitem__, reverse=True))
    sizes = [shape[dim] for dim in dims]
    is_dense = all(strides[dim] == prod(sizes[i + 1 :]) for i, dim in enumerate(dims))
    element_count, column_count = prod(sizes), prod(sizes[-1:])
    # A step up to `column_count` reaches every row. One up to the row count that is coprime with
    # `column_count` reaches every column.
    limit = max(
        min(column_count, element_count // column_count),
        min(NARROW_SAMPLE_STEP, isqrt(element_count)),
    )
    step = next(step for step in range(limit, 0, -1) if gcd(step, element_count) == 1)
    return TensorLayout(shape, dims, strides if is_dense else None, -(-element_count // step), step)


def sample_elements(tensor: Tensor, layout: TensorLayout) -> Tensor:
    """Return every `layout.sample_step`th element of a plain tensor, as a view if it is dense."""
    if tensor.itemsize == 1:  # few operators accept FP8 and FP4
        tensor = tensor.view(torch.uint8)
    if tensor.stride() == layout.dense_strides:
        return tensor.as_strided((layout.sample_size,), (layout.sample_step,))
    tensor = _permute_to_memory_order(tensor, layout)
    return tensor.take(torch.arange(0, tensor.numel(), layout.sample_step, device=tensor.device))


def compute_checksum(tensor: Tensor, layout: TensorLayout) -> Tensor:
    """Compute the checksum of a plain tensor. An infinity or a NaN masks the rest of its chunk."""
    tensor = _convert_to_float(_permute_to_memory_order(tensor, layout)).contiguous()
    chunk_size = _choose_chunk_size(element_count := tensor.numel())
    if padding := -element_count % chunk_size:
        tensor = F.pad(tensor.flatten(), (0, padding))
    return tensor.view(-1, chunk_size).mv(_get_weights(chunk_size, tensor.dtype, tensor.device))


def compute_finite_checksum(tensor: Tensor, layout: TensorLayout) -> Tensor:
    """Compute the checksum of a tensor in which infinities are ordinary values."""
    values = _permute_to_memory_order(tensor, layout).nan_to_num(0, 1, -1).contiguous()
    return compute_checksum(values, get_layout(values.shape, values.stride()))


def get_value_tensors(tensor: Tensor) -> list[Tensor]:
    """Return the non-empty plain tensors that hold the values of `tensor`: none if it is fake."""
    if type(tensor) is not Tensor and has_python_dispatch(tensor):
        inners = (inner for inner in iter_inner_tensors(tensor) if not has_python_dispatch(inner))
        return [part for inner in inners for part in get_value_tensors(wait_for_collective(inner))]
    if tensor.layout is not torch.strided or tensor.is_nested:
        if tensor.is_mkldnn:
            tensor = tensor.to_dense()
        else:
            tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    # FSDP2 frees the storage of a gathered weight while views of it exist.
    has_values = tensor.numel() and not tensor.is_meta and tensor.untyped_storage().nbytes()
    return [tensor] if has_values else []


def compute_relative_error(
    expected: list[Tensor], actual: list[Tensor], sizes: list[int]
) -> Tensor:
    """Return the largest error relative to a fingerprint's magnitude, without reading the device.

    Args:
        expected: The forward pass's fingerprints, concatenated by dtype, all on one device.
        actual: The recomputation's fingerprints, in the same order.
        sizes: The number of elements of each fingerprint.
    """
    reference, values = (
        torch.cat([part if part.dtype is torch.float64 else part.float() for part in parts])
        for parts in (expected, actual)
    )
    huge = [torch.finfo(reference.dtype).max] * 3  # so that two non-finite values are equal
    difference = values.nan_to_num(*huge) - reference.nan_to_num(*huge)
    parts = torch.cat([difference, reference.nan_to_num(0, 0, 0)]).split_with_sizes(2 * sizes)
    errors, scales = torch.stack(compute_max_norms(parts)).chunk(2)
    return (errors / scales).nan_to_num(0, torch.inf).max()


def _permute_to_memory_order(tensor: Tensor, layout: TensorLayout) -> Tensor:
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    sizes = [tensor.size(dim) for dim in layout.dims]
    return tensor.as_strided(sizes, [tensor.stride(dim) for dim in layout.dims])


def _convert_to_float(tensor: Tensor) -> Tensor:
    if tensor.dtype in _MATMUL_DTYPES:
        return tensor
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    if tensor.dtype.itemsize == 1:  # masks, and the bits of FP8 and FP4 values
        return tensor.view(torch.uint8).bfloat16()
    return tensor.float()


@lru_cache(maxsize=4096)
def _choose_chunk_size(element_count: int) -> int:
    """Prefer a divisor of `element_count`, because padding copies the tensor."""
    limit = max(1, min(MAX_CHUNK_SIZE, element_count // MIN_CHUNK_COUNT))
    return next((size for size in range(limit, limit // 4, -1) if not element_count % size), limit)


@lru_cache(maxsize=1024)
def _get_weights(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    generator = torch.Generator(device).manual_seed(0)
    normal = torch.randn(size, generator=generator, dtype=torch.float32, device=device)
    # No weight is near zero, and the sum of a chunk stays within the range of fp16.
    return ((normal + normal.sign()) / 16).to(dtype)
