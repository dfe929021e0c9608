"""Caches a teacher's logits on disk, so that training runs only the student.

Each example's logits are keyed by a hash of its inputs. Any order, batch size or world size can
therefore read them, and a changed example is a cache miss, where an index would return the logits
of another example. Logits are stored in fp16 relative to their maximum, which gives the most likely
classes the most precision.

The teacher's fingerprint covers its weights but not its code. Each shard therefore also stores the
inputs of one example, on which the teacher must reproduce the cached logits.
"""

import math
import os
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor

from nexus.training.distillation.cache_keys import (
    compute_example_keys,
    deserialize_example,
    serialize_example,
)
from nexus.training.distillation.cache_shards import LogitCacheError, ShardReader, ShardWriter
from nexus.training.distillation.teacher import Teacher, copy_to_bytes
from nexus.training.losses import DistillationLoss
from nexus.training.losses._kl_divergence import subtract_max
from nexus.training.losses.top_k import (
    TeacherLogits,
    TopKLogits,
    get_full_shape,
    select_top_k_logits,
)

# In nats per token. Rounding differences between devices are far smaller.
MAX_TEACHER_DIVERGENCE = 0.01


class LogitEncoding(NamedTuple):
    """The byte layout of one token's logits. It is stored as a list."""

    classes: int
    top_k: int | None
    temperature: float | None  # at which the probability mass outside the top k is exact

    def encode(self, logits: Tensor) -> Tensor:
        logits = subtract_max(logits, torch.float32)
        if self.top_k is None or self.temperature is None:
            return logits.half().contiguous().view(torch.uint8)
        top = select_top_k_logits(logits, self.top_k, self.temperature)
        fields = (
            field.to(dtype) for field, (dtype, _) in zip(top[:-1], self.field_layout, strict=True)
        )
        return torch.cat([field.contiguous().view(torch.uint8) for field in fields], dim=-1)

    def decode(self, stored: Tensor) -> TeacherLogits:
        if self.top_k is None:
            return stored.view(torch.float16)
        raw_fields = stored.split(
            [dtype.itemsize * count for dtype, count in self.field_layout], dim=-1
        )
        values, indices, rest_logit, rest_log_count = (
            raw_field.clone(memory_format=torch.contiguous_format).view(dtype)
            for raw_field, (dtype, _) in zip(raw_fields, self.field_layout, strict=True)
        )
        return TopKLogits(values, indices.long(), rest_logit, rest_log_count, self.classes)

    @property
    def token_bytes(self) -> int:
        fields = self.field_layout if self.top_k else [(torch.float16, self.classes)]
        return sum(dtype.itemsize * count for dtype, count in fields)

    @property
    def field_layout(self) -> list[tuple[torch.dtype, int]]:
        k, index_dtype = self.top_k or 0, torch.uint16 if self.classes <= 1 << 16 else torch.int32
        return [(torch.float16, k), (index_dtype, k), (torch.float32, 1), (torch.float32, 1)]


class LogitCache:
    """Cached teacher logits. Call it with inputs like a `Teacher`; the result is on the CPU.

    `LogitCache.build` creates a cache, and the constructor opens an existing one.

    Args:
        directory: The directory of the cache.
        teacher: The teacher, or the result of its `fingerprint()` to avoid loading it. With a
            fingerprint, changes to the teacher's code are not detected.
        empty_ok: Whether to accept a directory without logits.

    Raises:
        LogitCacheError: If the cache is empty, corrupt, or from a different teacher.
    """

    def __init__(
        self, directory: str | os.PathLike[str], teacher: Teacher | str, *, empty_ok: bool = False
    ) -> None:
        self.directory = Path(directory).expanduser().absolute()
        self.fingerprint = teacher if isinstance(teacher, str) else teacher.fingerprint()
        self.encoding: LogitEncoding | None = None  # None while it is empty
        self._shards = ShardReader(self.directory)
        self._example: Any = None  # serialized, from a shard's footer
        self._load_new_shards()
        if not (len(self) or empty_ok):
            raise LogitCacheError(
                f"{self.directory} holds no logits. LogitCache.build stores them."
            )
        if isinstance(teacher, Teacher) and not teacher.is_needed_on_any_rank(
            self._example is None
        ):
            self._verify_teacher(teacher)

    @classmethod
    def build(
        cls,
        directory: str | os.PathLike[str],
        teacher: Teacher,
        batches: Iterable[Sequence[Any]],
        *,
        top_k: int | None = None,
        temperature: float = 2.0,
    ) -> Self:
        """Compute and store the logits that the cache lacks for `batches`, and open it.

        If the teacher has a `parallelism`, all ranks build together, each with the same number of
        its own batches.

        Args:
            directory: The directory of the cache, which is created if necessary.
            teacher: The teacher.
            batches: The `(inputs, targets)` batches.
            top_k: The number of logits to store per token, or None to store all.
            temperature: The temperature of the loss. It is used only with `top_k`.
        """
        if not 0 < temperature < math.inf:
            raise ValueError(f"temperature must be positive and finite, not {temperature}")
        cache = cls(directory, teacher, empty_ok=True)
        options = top_k, temperature if top_k else None
        if cache.encoding:
            cache._require_compatible(
                cache.fingerprint, LogitEncoding(cache.encoding.classes, *options)
            )
        example = None
        with closing(ShardWriter(cache.directory)) as writer:
            for batch in batches:
                inputs = get_batch_inputs(batch)
                keys = compute_example_keys(inputs)
                new_rows = {
                    key: row for row, key in enumerate(keys) if not cache._has_key(key, writer)
                }
                if teacher.is_needed_on_any_rank(bool(new_rows)):
                    logits = _check_batch_dimension(teacher(inputs), len(keys))
                    encoding = LogitEncoding(logits.shape[-1], *options)
                    cache._require_compatible(cache.fingerprint, encoding)
                    if new_rows and not writer.entries:
                        example = serialize_example(inputs, min(new_rows.values()))
                    _write_records(writer, new_rows, encoding.encode(logits).cpu())
                if writer.is_full:
                    cache._commit_shard(writer, example)
            cache._commit_shard(writer, example)
        if teacher.is_distributed:
            dist.barrier()
            cache._load_new_shards()
        return cache

    def __len__(self) -> int:
        return len(self._shards.locations)

    def __call__(self, inputs: Any) -> TeacherLogits:
        """Return the cached logits of `inputs`. Raise `LogitCacheError` if any are missing."""
        keys, locations = compute_example_keys(inputs), self._shards.locations
        if not all(key in locations for key in keys):
            self._load_new_shards()  # another process may have added them
            if missing := sum(key not in locations for key in keys):
                raise LogitCacheError(
                    f"{self.directory} has no logits for {missing} of this batch's {len(keys)} "
                    f"examples; it holds {len(self):,}. The data has changed since it was built "
                    "(its padding, dtype and augmentation count), or the build did not finish. "
                    "LogitCache.build adds what is missing."
                )
        assert self.encoding is not None
        stored = torch.frombuffer(
            self._shards.read_records([locations[k] for k in keys]), dtype=torch.uint8
        )
        return self.encoding.decode(stored.view(len(keys), *locations[keys[0]].shape))

    def attach(self, batch: Sequence[Any]) -> tuple[Any, Tensor, TeacherLogits]:
        """Return `(inputs, targets, teacher_logits)`, for use in a data loader.

        Hashing a batch that is already on a GPU would need a copy back to the host.

        Args:
            batch: An `(inputs, targets)` pair on the CPU.
        """
        inputs, targets = batch
        return inputs, targets, self(inputs)

    def _has_key(self, key: bytes, writer: ShardWriter) -> bool:
        return key in self._shards.locations or key in writer.entries

    def _commit_shard(self, writer: ShardWriter, example: Any) -> None:
        self._load_new_shards()  # raises if another teacher has written here in the meantime
        writer.commit({"teacher": self.fingerprint, "encoding": self.encoding, "example": example})
        self._load_new_shards()

    def _load_new_shards(self) -> None:
        for origin, locations in self._shards.iter_new_shards():
            self._require_compatible(origin["teacher"], LogitEncoding(*origin["encoding"]))
            self._shards.locations.update(locations)
            self._example = origin["example"]

    def _require_compatible(self, fingerprint: str, encoding: LogitEncoding) -> None:
        if fingerprint != self.fingerprint:
            raise self._create_teacher_error("its weights, buffers or precision differ")
        if self.encoding not in (None, encoding):
            raise LogitCacheError(
                f"{self.directory} cannot hold both {self.encoding} and {encoding}. Use a separate "
                "directory for each."
            )
        self.encoding = encoding

    def _verify_teacher(self, teacher: Teacher) -> None:
        assert self.encoding is not None
        inputs = deserialize_example(self._example)
        logits, stored = teacher(inputs).cpu(), self(inputs)
        loss = DistillationLoss(self.encoding.temperature or 1.0)
        if logits.shape != get_full_shape(stored) or loss(logits, stored) > MAX_TEACHER_DIVERGENCE:
            raise self._create_teacher_error(
                "it had the same weights, but different code or settings"
            )

    def _create_teacher_error(self, cause: str) -> LogitCacheError:
        return LogitCacheError(
            f"{self.directory} holds the logits of a different teacher: {cause}. Delete the "
            "directory, or build the cache in another one."
        )


def get_batch_inputs(batch: Sequence[Any]) -> Any:
    """Return the inputs of an `(inputs, targets, ...)` batch."""
    if not isinstance(batch, tuple | list):
        raise TypeError(
            f"distillation takes batches of (inputs, targets), not a {type(batch).__name__}. "
            "The inputs may be a dict of the model's keywords."
        )
    return batch[0]


def _check_batch_dimension(logits: Tensor, example_count: int) -> Tensor:
    if logits.ndim < 2 or len(logits) != example_count:
        raise ValueError(
            f"LogitCache: the teacher returned logits of shape {tuple(logits.shape)} for "
            f"{example_count} examples. Their first dimension must be the batch dimension."
        )
    return logits


def _write_records(writer: ShardWriter, rows: dict[bytes, int], stored: Tensor) -> None:
    content, shape = memoryview(copy_to_bytes(stored)), tuple(stored.shape[1:])
    record_bytes = math.prod(shape)
    for key, row in rows.items():
        writer.add_record(key, content[row * record_bytes : (row + 1) * record_bytes], shape)
