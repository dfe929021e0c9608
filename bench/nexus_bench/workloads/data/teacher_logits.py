"""Training examples with their teacher's logits, which are read from a cache on disk."""

import shutil
from dataclasses import dataclass
from itertools import islice
from typing import cast

import numpy as np
import torch

from nexus.training.distillation import LogitCache, Teacher
from nexus.training.distillation.logit_cache import LogitEncoding
from nexus_bench.errors import InputError
from nexus_bench.spec.settings import Settings
from nexus_bench.techniques.losses import DistillationSpec
from nexus_bench.workloads.cache import lock_entry
from nexus_bench.workloads.data.batching import map_tensors
from nexus_bench.workloads.data.sampler import sample_batch_indices
from nexus_bench.workloads.data.types import Batch, Examples, RowIndices
from nexus_bench.workloads.digests import (
    compute_digest,
    compute_source_digest,
    get_package_versions,
)

EXTRA_STEP_COUNT = 32  # for the batches that a rollback skips
TOKENS_PER_FORWARD = 1024


@dataclass(frozen=True)
class _ExamplesWrapper(Examples):
    examples: Examples

    def __len__(self) -> int:
        return len(self.examples)

    @property
    def tokens_per_example(self) -> int:
        return self.examples.tokens_per_example


@dataclass(frozen=True)
class CachedLogitExamples(_ExamplesWrapper):
    """The cache covers the rows that the run samples. Other rows map to a nearby cached row."""

    cache: LogitCache
    cached_rows: RowIndices  # sorted

    def get_batch(self, rows: RowIndices, seed: int = 0) -> Batch:
        rows = self.cached_rows.take(self.cached_rows.searchsorted(rows), mode="wrap")
        # `seed` is ignored, because the teacher saw only one augmentation of each example.
        return self.cache.attach(_to_tensors(self.examples.get_batch(rows)))


@dataclass(frozen=True)
class PlaceholderLogitExamples(_ExamplesWrapper):
    """Attaches zeros with the shapes of cached logits, for a trace on fake tensors."""

    encoding: LogitEncoding

    def get_batch(self, rows: RowIndices, seed: int = 0) -> Batch:
        inputs, targets = self.examples.get_batch(rows)
        stored = torch.zeros(*targets.shape, self.encoding.token_bytes, dtype=torch.uint8)
        return inputs, targets, self.encoding.decode(stored)


def get_logit_encoding(settings: Settings, class_count: int) -> LogitEncoding:
    options = cast(DistillationSpec, settings.loss)
    if options.cache == "top_k":
        return LogitEncoding(class_count, options.top_k, options.temperature)
    return LogitEncoding(class_count, None, None)


def attach_cached_logits(
    settings: Settings, teacher: Teacher, examples: Examples, seed: int
) -> CachedLogitExamples:
    """Compute the teacher's logits for the rows that are not cached yet, and attach the cache."""
    order = sample_batch_indices(len(examples), settings.batch_size, seed)
    rows = np.unique(np.concatenate(list(islice(order, settings.steps + EXTRA_STEP_COUNT))))
    rows_per_batch = max(1, TOKENS_PER_FORWARD // examples.tokens_per_example)
    row_batches = np.split(rows, range(rows_per_batch, len(rows), rows_per_batch))
    encoding = get_logit_encoding(
        settings, teacher(_to_tensors(examples.get_batch(rows[:1]))[0]).shape[-1]
    )
    key = compute_digest(
        [teacher.fingerprint(), encoding, settings.teacher.model_dump(mode="json")],
        [
            getattr(settings.teacher, "code_digest", ""),
            compute_source_digest(),
            get_package_versions(),
        ],
    )
    with lock_entry(f"logits/{key}") as directory:  # concurrent runs share the work
        directory.mkdir(exist_ok=True)
        stored_bytes = sum(file.stat().st_size for file in directory.iterdir())
        total_bytes = len(rows) * examples.tokens_per_example * encoding.token_bytes
        required_bytes = total_bytes - stored_bytes
        if required_bytes > (free_bytes := shutil.disk_usage(directory).free):
            raise InputError(
                f"the teacher's logits need {required_bytes / 1e9:,.1f} GB, and the disk has "
                f"{free_bytes / 1e9:,.1f} GB free. Use cache: top_k, or set NEXUS_BENCH_CACHE to "
                "a directory on a larger disk."
            )
        cache = LogitCache.build(
            directory,
            teacher,
            (_to_tensors(examples.get_batch(batch_rows)) for batch_rows in row_batches),
            top_k=encoding.top_k,
            temperature=encoding.temperature or 1.0,
        )
    return CachedLogitExamples(examples, cache, rows)


def _to_tensors(batch: Batch) -> Batch:
    return map_tensors(torch.as_tensor, batch)
