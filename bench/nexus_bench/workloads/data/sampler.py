"""Samples training examples without replacement, with a new permutation for each epoch.

This module does not import torch.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from nexus_bench.workloads.data.types import RowIndices

# A longer permutation is computed on demand, so that memory does not grow with the dataset.
MAX_STORED_PERMUTATION_LENGTH = 2**22
_FEISTEL_ROUND_COUNT = 6
_BLOCK_SIZE = 4096  # indices permuted at a time


def sample_batch_indices(
    row_count: int, batch_size: int, seed: int, start_step: int = 0
) -> Iterator[RowIndices]:
    """Yield the row indices of each step from `start_step` on. A batch may span two epochs."""
    rng = np.random.RandomState(seed)  # NumPy keeps this generator's stream stable
    epoch_count, start_offset = divmod(start_step * batch_size, row_count)
    for _ in range(epoch_count):
        _draw_permutation(row_count, rng)
    pending = np.empty(0, dtype=np.int64)
    while True:
        permute = _draw_permutation(row_count, rng)
        for offset in range(start_offset, row_count, _BLOCK_SIZE):
            pending = np.concatenate(
                (pending, permute(np.arange(offset, min(row_count, offset + _BLOCK_SIZE))))
            )
            while len(pending) >= batch_size:
                rows, pending = pending[:batch_size], pending[batch_size:]
                yield rows
        start_offset = 0


def _draw_permutation(
    row_count: int, rng: np.random.RandomState
) -> Callable[[RowIndices], RowIndices]:
    if row_count <= MAX_STORED_PERMUTATION_LENGTH:
        return rng.permutation(row_count).take
    return partial(
        permute_indices,
        row_count=row_count,
        keys=rng.randint(2**63, size=_FEISTEL_ROUND_COUNT, dtype=np.uint64),
    )


def permute_indices(indices: RowIndices, row_count: int, keys: NDArray[np.uint64]) -> RowIndices:
    """Map `indices` through a pseudorandom permutation of range(`row_count`).

    A Feistel network permutes the integers of an even bit width. Cycle walking, which reapplies it
    to any result that is out of range, restricts that permutation to `row_count`.
    """
    half_bit_count = np.uint64(((row_count - 1).bit_length() + 1) // 2)
    mask = np.uint64(2 ** int(half_bit_count) - 1)
    values, is_out_of_range = indices.astype(np.uint64), np.ones(len(indices), dtype=bool)
    while is_out_of_range.any():
        left, right = values[is_out_of_range] >> half_bit_count, values[is_out_of_range] & mask
        for key in keys:
            left, right = right, left ^ (_mix_bits(right + key) & mask)
        values[is_out_of_range] = left << half_bit_count | right
        is_out_of_range = values >= row_count
    return values.astype(np.int64)


def _mix_bits(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    for _ in range(2):
        values = values * np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio
        values ^= values >> np.uint64(32)
    return values
