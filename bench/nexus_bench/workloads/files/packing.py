"""Arranges variable-length examples in fixed-length rows, with no attention between examples.

An unpacked row has one example and right padding, which causal attention never reaches. A packed
row has several examples whose position IDs each restart at 0. Hugging Face models derive a
block-diagonal attention mask from those positions.
"""

import json
import math
from bisect import bisect_left, insort
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nexus_bench.text import format_count
from nexus_bench.workloads.cache import get_or_create_entry
from nexus_bench.workloads.data.types import (
    IGNORE_INDEX,
    Batch,
    Examples,
    InspectedCorpus,
    RowIndices,
    Split,
)
from nexus_bench.workloads.digests import compute_digest
from nexus_bench.workloads.files.token_cache import INDEX_DTYPE, TokenizedData, compute_code_digest

TUNING_FRACTION = 0.1


@dataclass(frozen=True)
class RowLayout:
    """The assignment of token segments to rows. It is stored in files that a run memory-maps."""

    source: TokenizedData
    directory: Path
    packed: bool
    example_count: int
    truncated_count: int
    excluded_count: int  # truncated examples that have no scored token left
    scored_token_count: int  # before truncation
    kept_token_count: int  # scored tokens after truncation
    padding_fraction: float

    def get_first_example(self) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """Return the tokens and loss mask of the example that comes first in the data."""
        segments = np.load(self.directory / "segments.npy", mmap_mode="r")
        start, input_count = segments[segments[:, 0].argmin()]
        example = slice(start, start + input_count + 1)
        tokens, mask = self.source.memory_map("tokens"), self.source.memory_map("scored", bool)
        return tokens[example], mask[example]

    def describe_truncation(self, split_name: str, seq_len: int) -> list[str]:
        if not self.truncated_count:
            return []
        note = (
            f"Truncated to seq_len {seq_len}: {self.truncated_count:,} of "
            f"{format_count(self.example_count, f'{split_name} example')}, which loses "
            f"{self.scored_token_count - self.kept_token_count:,} of "
            f"{self.scored_token_count:,} scored tokens."
        )
        if self.excluded_count:
            note += f" Excluded for having no scored tokens left: {self.excluded_count:,}."
        return [note]


def select_by_hash(hashes: NDArray[np.uint64], fraction: float) -> NDArray[np.bool_]:
    """Mark the lowest `fraction` of the distinct `hashes`, so that duplicates stay together."""
    distinct = np.unique(hashes)
    return np.isin(hashes, distinct[: math.ceil(fraction * len(distinct))])


def select_splits(
    hashes: list[NDArray[np.uint64]], validation_share: float
) -> tuple[list[NDArray[np.bool_]], list[str]]:
    """Return the masks of the training and the validation examples, and notes for the report.

    Args:
        hashes: Those of the training files' examples, then those of any validation files.
        validation_share: The fraction that is split off if there are no validation files.
    """
    if len(hashes) == 1:
        is_validation = select_by_hash(hashes[0], validation_share)
        return [~is_validation, is_validation], []
    overlaps = np.isin(hashes[0], hashes[1])
    count = format_count(int(overlaps.sum()), "example")
    note = f"Excluded from training for also being in the validation set: {count}."
    return [~overlaps, np.ones(len(hashes[1]), bool)], [note] * bool(overlaps.any())


def build_row_layout(
    source: TokenizedData, is_selected: NDArray[np.bool_], seq_len: int, packed: bool
) -> RowLayout:
    """Assign the selected examples of `source` to rows of `seq_len`, and cache the result."""

    def write_layout(directory: Path) -> None:
        starts, lengths, statistics = _split_into_segments(source, is_selected, seq_len)
        rows = pack_best_fit(lengths, seq_len) if packed else np.arange(len(lengths))
        order, sizes = np.argsort(rows, kind="stable"), np.bincount(rows)
        np.save(directory / "segments.npy", np.stack((starts, lengths), axis=1)[order])
        np.save(directory / "rows.npy", np.cumsum(np.append(0, sizes)))
        statistics["padding_fraction"] = 1 - int(lengths.sum()) / max(1, len(sizes) * seq_len)
        (directory / "statistics.json").write_text(json.dumps(statistics))

    selection_bits = np.packbits(is_selected).tobytes().hex()
    key = compute_digest(compute_code_digest(), source.digest, selection_bits, seq_len, packed)
    directory = get_or_create_entry(f"rows/{key}", write_layout)
    statistics = json.loads((directory / "statistics.json").read_text())
    return RowLayout(source, directory, packed, **statistics)


def _split_into_segments(
    source: TokenizedData, is_selected: NDArray[np.bool_], seq_len: int
) -> tuple[RowIndices, RowIndices, dict[str, float]]:
    """Return each segment's start offset and input count, and truncation statistics.

    A plain text that exceeds `seq_len` is split into several segments. Other examples are
    truncated.
    """
    index = source.memory_map("index", INDEX_DTYPE)
    starts = np.append(0, index["end"])[:-1][is_selected]
    inputs = index["end"][is_selected] - starts - 1
    divisible = index["divisible"][is_selected]

    def count_scored_tokens(counts: RowIndices) -> RowIndices:
        scored_counts = []
        # Read, not memory-mapped, so that resident memory does not grow with the data.
        with (source.directory / "scored").open("rb") as mask:
            for start, count in zip(starts.tolist(), counts.tolist(), strict=True):
                mask.seek(start + 1)
                scored_counts.append(mask.read(count).count(1))
        return np.array(scored_counts, np.int64)

    kept_counts = np.where(divisible, inputs, np.minimum(inputs, seq_len))
    scored_before, scored_after = count_scored_tokens(inputs), count_scored_tokens(kept_counts)
    statistics: dict[str, float] = {
        "example_count": len(starts),
        "truncated_count": int((kept_counts < inputs).sum()),
        "excluded_count": int((scored_after == 0).sum()),
        "scored_token_count": int(scored_before.sum()),
        "kept_token_count": int(scored_after.sum()),
    }
    counts = np.where(scored_after > 0, -(-kept_counts // seq_len), 0)
    offsets = (np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)) * seq_len
    lengths = np.minimum(np.repeat(kept_counts, counts) - offsets, seq_len)
    return np.repeat(starts, counts) + offsets, lengths, statistics


def pack_best_fit(lengths: RowIndices, capacity: int) -> RowIndices:
    """Return the row index of each segment, by best-fit decreasing bin packing."""
    rows, count = np.empty_like(lengths), 0
    gaps: list[int] = []  # the distinct free capacities, sorted: at most `capacity` of them
    rows_by_gap: defaultdict[int, list[int]] = defaultdict(list)
    order = np.argsort(-lengths, kind="stable")
    for segment, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        if (gap_index := bisect_left(gaps, length)) == len(gaps):
            row, gap, count = count, capacity, count + 1
        else:
            gap = gaps[gap_index]
            row = rows_by_gap[gap].pop()
            if not rows_by_gap[gap]:
                del gaps[gap_index]
        rows[segment] = row
        if not rows_by_gap[gap - length]:
            insort(gaps, gap - length)
        rows_by_gap[gap - length].append(row)
    return rows


@dataclass(frozen=True)
class TableCorpus(InspectedCorpus):
    train: RowLayout
    validation: RowLayout

    def load_examples(self, split: Split, seq_len: int) -> Examples:
        return _PackedExamples(getattr(self, split), seq_len)

    def split_for_tuning(self, seq_len: int) -> tuple[Examples, Examples]:
        """Keep a conversation's examples, and copies of an example, on one side of the split."""
        source = self.train.source
        index = source.memory_map("index", INDEX_DTYPE)
        segments = np.load(self.train.directory / "segments.npy")
        is_train = np.zeros(len(index), bool)
        is_train[np.searchsorted(index["end"], segments[:, 0], side="right")] = True
        hashes = index["hash"][is_train]
        if len(np.unique(hashes)) in (1, len(hashes)):  # splitting by rows is equivalent, and finer
            return super().split_for_tuning(seq_len)
        is_tuning = np.zeros_like(is_train)
        is_tuning[is_train] = select_by_hash(hashes, TUNING_FRACTION)
        train, tuning = (
            _PackedExamples(
                build_row_layout(source, is_train & is_in_split, seq_len, self.train.packed),
                seq_len,
            )
            for is_in_split in (~is_tuning, is_tuning)
        )
        return train, tuning


class _PackedExamples(Examples):
    def __init__(self, layout: RowLayout, seq_len: int) -> None:
        self._seq_len, self._packed = seq_len, layout.packed
        self._tokens = layout.source.memory_map("tokens")
        self._loss_mask = layout.source.memory_map("scored", bool)
        self._segments, self._row_offsets = (
            np.asarray(np.load(layout.directory / name, mmap_mode="r"))
            for name in ("segments.npy", "rows.npy")
        )

    def __len__(self) -> int:
        return len(self._row_offsets) - 1

    @property
    def tokens_per_example(self) -> int:
        return self._seq_len

    def get_batch(self, rows: RowIndices, seed: int = 0) -> Batch:
        shape = len(rows), self._seq_len
        inputs, targets = np.zeros(shape, np.int64), np.full(shape, IGNORE_INDEX, np.int64)
        positions: NDArray[Any] = np.tile(np.arange(self._seq_len), (len(rows), 1))
        for batch_index, row in enumerate(rows.tolist()):
            offset = 0
            segments = self._segments[self._row_offsets[row] : self._row_offsets[row + 1]]
            for start, length in segments.tolist():
                destination = slice(offset, offset + length)
                target_slice = slice(start + 1, start + 1 + length)
                inputs[batch_index, destination] = self._tokens[start : start + length]
                np.copyto(
                    targets[batch_index, destination],
                    self._tokens[target_slice],
                    where=self._loss_mask[target_slice],
                )
                offset += length
                positions[batch_index, offset:] -= length
        if self._packed:
            return {"input_ids": inputs, "position_ids": positions}, targets
        return inputs, targets
