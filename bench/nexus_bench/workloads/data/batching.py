"""Splits each global batch across ranks and micro-batches.

The global batch depends only on the seed and the step, so every parallelism and gradient
accumulation setting trains on the same examples.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from nexus_bench.techniques.loader import LoaderSpec
from nexus_bench.workloads.data.sampler import sample_batch_indices
from nexus_bench.workloads.data.types import Batch, Examples, RowIndices

MAX_TIMED_EPOCH_STEPS = 64


def map_tensors(transform: Callable[[Any], Any], batch: Batch) -> Batch:
    """Apply `transform` to each array and tensor in `batch`, preserving its structure."""
    if isinstance(batch, Tensor | np.ndarray):
        return transform(batch)
    if isinstance(batch, dict):
        return type(batch)({key: map_tensors(transform, part) for key, part in batch.items()})
    if isinstance(batch, tuple | list):
        return getattr(batch, "_make", type(batch))(
            [map_tensors(transform, part) for part in batch]
        )
    return batch


def select_evenly(examples: Examples, token_count: int) -> RowIndices:
    """Return rows with about `token_count` tokens in all, evenly spaced over `examples`."""
    count = min(len(examples), math.ceil(token_count / examples.tokens_per_example))
    return np.arange(count) * len(examples) // count


@dataclass(frozen=True)
class Batcher:
    """Creates one rank's batches. `rank` and `world_size` refer to the data-parallel group."""

    batch_size: int
    accumulation: int
    rank: int
    world_size: int
    device: torch.device
    loader: LoaderSpec = field(default_factory=LoaderSpec)

    def create_training_iterator(self, examples: Examples, seed: int) -> "BatchIterator":
        return BatchIterator(self, examples, seed)

    def shard_validation_batches(self, examples: Examples, token_count: int) -> list[Batch]:
        """Return this rank's shard of about `token_count` tokens, evenly spaced in `examples`."""
        selected_rows = select_evenly(examples, token_count)
        count = len(selected_rows)
        # Every rank gets the same number of batches, because FSDP2 all-gathers weights for each.
        parts = np.array_split(
            selected_rows,
            self.world_size * math.ceil(count / (self._micro_batch_size * self.world_size)),
        )
        return [
            self.move_to_device(
                examples.get_batch(rows) if len(rows) else examples.create_unscored_batch()
            )
            for rows in parts[self.rank :: self.world_size]
        ]

    def create_all_batches(self, examples: Examples) -> list[Batch]:
        """Return all of `examples` as batches, without sharding."""
        parts = np.split(
            np.arange(len(examples)),
            range(self._micro_batch_size, len(examples), self._micro_batch_size),
        )
        return [self.move_to_device(examples.get_batch(rows)) for rows in parts]

    def move_to_device(self, batch: Batch) -> Batch:
        return map_tensors(self._move_array, batch)

    @property
    def _micro_batch_size(self) -> int:
        """The evaluation batch size too, because a micro-batch is known to fit in memory."""
        return self.batch_size // (self.world_size * self.accumulation)

    def _move_array(self, array: Any) -> Tensor:
        tensor = _to_tensor(array)
        if self.device.type != "cuda":
            return tensor
        # A copy from pageable memory would make the host wait for the previous step.
        tensor = tensor.pin_memory() if self.loader.pin_memory else tensor
        return tensor.to(self.device, non_blocking=self.loader.non_blocking)


def _to_tensor(array: Any) -> Tensor:
    return array if isinstance(array, Tensor) else torch.from_numpy(array)


class BatchIterator(Iterator[list[Batch]]):
    """Yields this rank's micro-batches for each step, indefinitely, reshuffling every epoch.

    A batch is a function of the seed and the step count. The step count is therefore the entire
    state, and prefetching cannot change the data.
    """

    def __init__(self, batcher: Batcher, examples: Examples, seed: int) -> None:
        self._batcher, self._dataset = batcher, _StepDataset(batcher, examples, seed)
        self.load_state_dict({"batches": 0})

    def __next__(self) -> list[Batch]:
        micro_batches: list[Batch] = self._batcher.move_to_device(next(self._iterator))
        self._step_count += 1
        return micro_batches

    @property
    def period(self) -> int:
        """The steps that a timing must cover to include the workers' stall at an epoch boundary."""
        steps = self._dataset.steps_per_epoch
        return steps if self._batcher.loader.workers and steps <= MAX_TIMED_EPOCH_STEPS else 1

    def state_dict(self) -> dict[str, int]:
        return {"batches": self._step_count}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._step_count = state["batches"]
        self._iterator = self._dataset.iterate_from(self._step_count)


_StepIndices = tuple[int, RowIndices]  # the step index, and the rows of its global batch


@dataclass(frozen=True)
class _StepDataset(Dataset[list[Batch]]):
    batcher: Batcher
    examples: Examples
    seed: int

    def __getitem__(self, step_indices: _StepIndices) -> list[Batch]:
        (step, rows), batcher = step_indices, self.batcher
        local_rows, micro_batch_count = (
            rows[batcher.rank :: batcher.world_size],
            batcher.accumulation,
        )
        seed = self.seed << 32 | step + 1  # evaluation uses seed 0
        return [
            self.examples.get_batch(local_rows[index::micro_batch_count], seed)
            for index in range(micro_batch_count)
        ]

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.examples) / self.batcher.batch_size)

    def iterate_from(self, step: int) -> Iterator[list[Batch]]:
        count, size, loader = len(self.examples), self.batcher.batch_size, self.batcher.loader
        step_indices = enumerate(sample_batch_indices(count, size, self.seed, step), step)
        if not loader.workers:
            yield from map(self.__getitem__, step_indices)
        data_loader = DataLoader(
            self,
            batch_size=None,
            sampler=_EpochSampler(step_indices, self.steps_per_epoch),
            collate_fn=_collate_tensors,
            num_workers=loader.workers,
            persistent_workers=loader.persistent_workers,
            prefetch_factor=loader.prefetch,
            pin_memory=loader.pin_memory and self.batcher.device.type == "cuda",
            multiprocessing_context="fork",  # a user's dataset may not be picklable
            generator=torch.Generator(),  # keeps the global RNG, which dropout uses, unchanged
        )
        while True:
            yield from data_loader


@dataclass(frozen=True)
class _EpochSampler:
    """A sampler whose every iteration yields the next `step_count` items of `step_indices`."""

    step_indices: Iterator[_StepIndices]
    step_count: int

    def __iter__(self) -> Iterator[_StepIndices]:
        return islice(self.step_indices, self.step_count)


def _collate_tensors(micro_batches: list[Batch]) -> Any:
    """Convert arrays to tensors, which support shared memory and pinning."""
    return map_tensors(_to_tensor, micro_batches)
