"""Batches of one example per row, padded and masked, for models that attend in both directions.

Inputs are padded to `seq_len`, and target tokens to the longest target, so every training batch has
the same shape. Validation can take most of a short run, so with `can_trim_padding` its examples are
sorted by length and each batch is padded to its own longest. Truncation removes the end of a text,
but keeps the special tokens that follow it.
"""

import copy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nexus_bench.errors import InputError
from nexus_bench.techniques.data import FilesSpec
from nexus_bench.techniques.tasks import ModelHead
from nexus_bench.text import format_count
from nexus_bench.workloads.data.types import (
    IGNORE_INDEX,
    Batch,
    CorpusMetadata,
    Examples,
    InspectedCorpus,
    RowIndices,
    Split,
)
from nexus_bench.workloads.digests import compute_digest
from nexus_bench.workloads.files.packing import TUNING_FRACTION, select_by_hash, select_splits
from nexus_bench.workloads.files.row_cache import ROW_DTYPE, encode_texts, read_unused_columns
from nexus_bench.workloads.files.tables.layouts import format_names
from nexus_bench.workloads.files.token_cache import TokenizedData

_PADDING_NOTE_THRESHOLD = 0.2


class Padding(NamedTuple):
    """How the tokenizer pads and truncates."""

    token_id: int
    is_left: bool  # of the inputs; targets are always padded on the right
    input_suffix_length: int  # the special tokens that end a text
    target_suffix_length: int


@dataclass(frozen=True)
class PaddedCorpus(InspectedCorpus):
    sources: list[TokenizedData]  # of the training files, then of any validation files
    validation_share: float
    padding: Padding
    class_ids: list[list[int]]  # by source and label index; empty if the targets are tokens
    truncated_token_count: int = 0
    can_trim_padding: bool = False  # whether the model is known to give the same logits without it

    def get_model_head(self, task: str) -> ModelHead:
        return super().get_model_head(task)._replace(pad_token_id=self.padding.token_id)

    def load_examples(self, split: Split, seq_len: int) -> Examples:
        return _PaddedExamples(self, split, self.select_rows(split), seq_len)

    def split_for_tuning(self, seq_len: int) -> tuple[Examples, Examples]:
        """Split by hash, so that neither copies nor a sorted file bias the tuning loss."""
        rows = self.select_rows("train")
        is_tuning = select_by_hash(rows["hash"], TUNING_FRACTION)
        train, tuning = (
            _PaddedExamples(self, "train", rows[mask], seq_len) for mask in (~is_tuning, is_tuning)
        )
        return train, tuning

    def select_rows(self, split: Split) -> NDArray[Any]:
        """Return the `ROW_DTYPE` entries of `split`, with class IDs in place of label indices."""
        tables = [source.memory_map("rows", ROW_DTYPE) for source in self.sources]
        masks, _ = select_splits([table["hash"] for table in tables], self.validation_share)
        index = 0 if split == "train" else -1
        rows: NDArray[Any] = tables[index][masks[index]]
        if self.class_ids:
            rows["label"] = np.take(self.class_ids[index], rows["label"])
        return rows


def build_padded_corpus(
    data: FilesSpec,
    sources: list[TokenizedData],
    seq_len: int,
    tokenizer: Any,
    class_names: tuple[str, ...] = (),
    class_ids: list[list[int]] | None = None,
) -> PaddedCorpus:
    """Return the corpus of `sources`, with notes on what is excluded, truncated and padded.

    Args:
        data: The matrix's `data` setting.
        sources: What `tokenize_tables` returned.
        seq_len: The length of an input, and the limit of a target.
        tokenizer: The `HuggingFaceTokenizer` that encoded `sources`.
        class_names: The classes by ID, if the targets are labels.
        class_ids: The class ID of each label of each source.
    """
    padding = _get_padding(tokenizer, seq_len, has_target_tokens=not class_names)
    validation_share = data.validation_share if len(sources) == 1 else None
    digest = compute_digest(
        [source.digest for source in sources], validation_share, padding, class_names, class_ids
    )
    max_token_id = max(padding.token_id, *(source.max_token_id for source in sources))
    metadata = CorpusMetadata(digest, tokenizer.vocab_size, max_token_id, class_names=class_names)
    corpus = PaddedCorpus(metadata, sources, data.validation_share, padding, class_ids or [])

    hashes = [source.memory_map("rows", ROW_DTYPE)["hash"] for source in sources]
    _, notes = select_splits(hashes, data.validation_share)
    if unused_names := read_unused_columns(sources[0]):
        notes.append(f"Columns that the model does not read: {format_names(unused_names)}.")
    if empty_count := sum(source.unscored_count for source in sources):
        notes.append(f"Excluded for having an empty text: {format_count(empty_count, 'example')}.")
    train, truncated_token_count = corpus.select_rows("train"), 0
    for name, rows in (("training", train), ("validation", corpus.select_rows("validation"))):
        lengths = np.stack((rows["input"], rows["target"]))
        if (excess := np.maximum(lengths - seq_len, 0).sum(0)).any():
            truncated_token_count += int(excess.sum())
            notes.append(
                f"Truncated to seq_len {seq_len}: {np.count_nonzero(excess):,} of "
                f"{format_count(len(rows), f'{name} example')}, which loses {excess.sum():,} of "
                f"{lengths.sum():,} tokens."
            )
    fraction = np.maximum(seq_len - train["input"], 0).sum() / max(1, len(train) * seq_len)
    if fraction > _PADDING_NOTE_THRESHOLD:
        notes.append(f"Padding is {fraction:.0%} of the input tokens that are timed.")
    metadata = replace(metadata, notes=tuple(notes))
    return replace(corpus, metadata=metadata, truncated_token_count=truncated_token_count)


def _get_padding(tokenizer: Any, seq_len: int, has_target_tokens: bool) -> Padding:
    def count_suffix_tokens(keyword: str) -> int:
        encoded = encode_texts(tokenizer, keyword, ["a"], return_special_tokens_mask=True)
        is_special: list[int] = encoded["special_tokens_mask"][0]
        if seq_len <= sum(is_special):
            raise InputError(
                f"seq_len {seq_len} leaves no room for text beside the tokenizer's "
                f"{format_count(sum(is_special), 'special token')}. Increase it."
            )
        return is_special[::-1].index(0)

    wrapped = tokenizer.wrapped
    token_id = wrapped.eos_token_id if wrapped.pad_token_id is None else wrapped.pad_token_id
    if token_id is None:
        raise InputError("the tokenizer has neither a pad_token nor an eos_token to pad with.")
    return Padding(
        token_id,
        wrapped.padding_side == "left",
        count_suffix_tokens("text"),
        count_suffix_tokens("text_target") if has_target_tokens else 0,
    )


class _PaddedExamples(Examples):
    def __init__(
        self, corpus: PaddedCorpus, split: Split, rows: NDArray[Any], seq_len: int
    ) -> None:
        self._rows, self._padding, self._seq_len = rows, corpus.padding, seq_len
        self._tokens = corpus.sources[0 if split == "train" else -1].memory_map("tokens")
        longest = max(s.memory_map("rows", ROW_DTYPE)["target"].max() for s in corpus.sources)
        self._target_length = min(seq_len, int(longest))  # 0 if the targets are classes
        self._can_trim, self._is_trimmed = corpus.can_trim_padding, False

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def tokens_per_example(self) -> int:
        return self._target_length or 1

    def trim_for_evaluation(self, rows: RowIndices) -> Examples:
        if not self._can_trim:
            return self
        trimmed = copy.copy(self)
        trimmed._rows = np.sort(self._rows[rows], order=["input", "target"])
        trimmed._is_trimmed = True
        return trimmed

    def get_batch(self, rows: RowIndices, seed: int = 0) -> Batch:
        entries, padding = self._rows[rows], self._padding
        input_width, target_width = self._seq_len, self._target_length
        if self._is_trimmed:
            input_width = min(input_width, int(entries["input"].max()))
            target_width = min(target_width, int(entries["target"].max()))
        input_ids = np.full((len(rows), input_width), padding.token_id, np.int64)
        attention_mask = np.zeros_like(input_ids)
        targets = np.full((len(rows), target_width), IGNORE_INDEX, np.int64)
        for index, (start, input_length, target_length, *_) in enumerate(entries.tolist()):
            tokens = self._read_tokens(start, input_length, padding.input_suffix_length)
            offset = input_width - len(tokens) if padding.is_left else 0
            input_ids[index, offset : offset + len(tokens)] = tokens
            attention_mask[index, offset : offset + len(tokens)] = 1
            start += input_length
            tokens = self._read_tokens(start, target_length, padding.target_suffix_length)
            targets[index, : len(tokens)] = tokens
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
        return inputs, targets if self._target_length else entries["label"].copy()

    def _read_tokens(self, start: int, length: int, suffix_length: int) -> NDArray[Any]:
        tokens = self._tokens[start : start + length]
        if length <= self._seq_len:
            return tokens
        return np.append(tokens[: self._seq_len - suffix_length], tokens[length - suffix_length :])
