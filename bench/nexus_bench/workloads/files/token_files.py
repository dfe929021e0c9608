"""Memory-mapped token streams, from token files or tokenized text, split into windows."""

import mmap
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from tokenize import TokenError
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nexus_bench.errors import InputError
from nexus_bench.workloads.cache import get_or_create_entry
from nexus_bench.workloads.data.types import (
    Batch,
    Examples,
    InspectedCorpus,
    RowIndices,
    Split,
    split_into_windows,
)
from nexus_bench.workloads.digests import compute_digest
from nexus_bench.workloads.files.discovery import get_stat_signature

# An llm.c file starts with 256 int32 values. The first identifies the dtype, and the third is the
# token count.
_LLM_C_DTYPE_BY_MAGIC = {20240520: "<u2", 20240801: "<u4"}
_MAX_SMALL_BYTES = 2**28  # up to this size, token files stay mapped and are scanned each time
_SCAN_TOKEN_COUNT = 2**19


@dataclass(frozen=True)
class TokenStream:
    file: Path
    dtype: str
    offset: int  # in bytes
    length: int  # in tokens
    stat_signature: tuple[int, ...]  # of the file when it was inspected

    @classmethod
    def from_file(cls, file: Path, dtype: str, offset: int = 0) -> Self:
        size, item_size = file.stat().st_size, np.dtype(dtype).itemsize
        if (size - offset) % item_size:
            raise InputError(
                f"{file.name} has {size:,} bytes, which is not a whole number of "
                f"{np.dtype(dtype).name} tokens. Set its `dtype`, or write it again."
            )
        return cls(file, dtype, offset, (size - offset) // item_size, get_stat_signature(file))

    def slice_tokens(self, start: int, end: int) -> Self:
        offset = self.offset + start * np.dtype(self.dtype).itemsize
        return replace(self, offset=offset, length=end - start)

    def memory_map(self) -> NDArray[Any]:
        if get_stat_signature(self.file) != self.stat_signature:
            raise InputError(f"{self.file.name} changed during the sweep. Run it again.")
        if not self.length:
            return np.empty(0, self.dtype)
        with self.file.open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        memory.madvise(mmap.MADV_RANDOM)  # disables read-ahead, which costs megabytes per window
        return np.frombuffer(memory, self.dtype, self.length, self.offset)

    def read_tokens(self, start: int, count: int) -> NDArray[Any]:
        offset = self.slice_tokens(start, start).offset
        return np.fromfile(self.file, self.dtype, min(count, self.length - start), offset=offset)


def open_token_file(file: Path, dtype: str | None) -> TokenStream:
    """Open a raw token file as nanoGPT writes it, an llm.c file, or a NumPy array."""
    with file.open("rb") as binary_file:
        head = binary_file.read(1024)
    if file.suffix.lower() == ".npy" or head.startswith(np.lib.format.MAGIC_PREFIX):
        return _open_npy_file(file)
    magic, _, count = (int.from_bytes(head[offset : offset + 4], "little") for offset in (0, 4, 8))
    if magic in _LLM_C_DTYPE_BY_MAGIC and len(head) == 1024:
        stream = TokenStream.from_file(file, _LLM_C_DTYPE_BY_MAGIC[magic], len(head))
        if stream.length != count:
            raise InputError(
                f"the header of {file.name} declares {count:,} tokens, but the file has "
                f"{stream.length:,}. Copy it again."
            )
        return stream
    if dtype is None and (mismatch := _describe_uint16_mismatch(head)):
        raise InputError(f"{file.name} {mismatch}, or uint16 if that is right.")
    return TokenStream.from_file(file, dtype or "uint16")


def _describe_uint16_mismatch(head: bytes) -> str | None:
    """Return why `head` does not look like uint16 tokens, or None.

    Any bytes can be read as uint16, and most values would be valid in a large vocabulary.
    """
    if head.startswith((b"PK\3\4", b"\x1f\x8b\x08")):
        return "is an archive, as torch.save writes. Write it with numpy.save, or set its `dtype`"
    if len(head) < 128:
        return None
    if min(head) >= ord("\t"):
        return "appears to contain text. Rename it to .txt, or set its `dtype`: uint8"
    numbers = np.frombuffer(head, "<u2", len(head) // 2)
    if numbers[1::2].max() < 8 <= numbers[::2].max():
        return (
            "has a value near zero at every odd index, so its tokens seem wider than 16 bits. "
            "Set its `dtype`: uint32, int64"
        )
    return None


def _open_npy_file(file: Path) -> TokenStream:
    try:
        array = np.lib.format.open_memmap(file, "r")
    except (ValueError, TokenError):
        raise InputError(f"{file.name} is not a complete numeric NumPy array.") from None
    if array.size not in array.shape or array.dtype.kind not in "iu":
        raise InputError(
            f"{file.name} must have one row of integers, not {array.dtype} of shape {array.shape}."
        )
    return TokenStream.from_file(file, array.dtype.str, array.offset).slice_tokens(0, array.size)


def find_max_token_id(streams: list[TokenStream], content_digest: str) -> int:
    """Return the highest token ID. For large files it is cached under `content_digest`."""
    if _is_small(streams):
        return _scan_tokens(streams)

    def write_result(directory: Path) -> None:
        (directory / "token").write_text(str(_scan_tokens(streams)))

    key = compute_digest(content_digest, [(stream.dtype, stream.offset) for stream in streams])
    return int((get_or_create_entry(f"highest-tokens/{key}", write_result) / "token").read_text())


def _scan_tokens(streams: list[TokenStream]) -> int:
    max_token_id = 0
    for stream in streams:
        for start in range(0, stream.length, _SCAN_TOKEN_COUNT):
            tokens = stream.read_tokens(start, _SCAN_TOKEN_COUNT)
            if tokens.dtype.kind == "i" and tokens.min() < 0:
                raise InputError(f"{stream.file.name} contains the negative token {tokens.min()}.")
            max_token_id = max(max_token_id, int(tokens.max()))
    return max_token_id


def _is_small(streams: list[TokenStream]) -> bool:
    return sum(s.length * np.dtype(s.dtype).itemsize for s in streams) <= _MAX_SMALL_BYTES


def split_off_tail(
    streams: list[TokenStream], fraction: float
) -> tuple[list[TokenStream], list[TokenStream]]:
    """Split off the last `fraction` of the tokens for validation. No window spans the boundary."""
    total = sum(stream.length for stream in streams)
    remaining_count = total - round(fraction * total)
    train, validation = [], []
    for stream in streams:
        split_offset = min(remaining_count, stream.length)
        train.append(stream.slice_tokens(0, split_offset))
        validation.append(stream.slice_tokens(split_offset, stream.length))
        remaining_count -= split_offset
    return train, validation


@dataclass(frozen=True)
class StreamCorpus(InspectedCorpus):
    train: list[TokenStream]
    validation: list[TokenStream]

    def load_examples(self, split: Split, seq_len: int) -> Examples:
        return _WindowExamples(getattr(self, split), seq_len)


class _WindowExamples(Examples):
    """Large files are remapped for each batch, so that their pages do not stay resident."""

    def __init__(self, streams: list[TokenStream], seq_len: int) -> None:
        self._streams, self._seq_len = streams, seq_len
        self._memory_map = (
            cache(TokenStream.memory_map) if _is_small(streams) else TokenStream.memory_map
        )
        self._row_offsets = np.cumsum([0, *(max(0, s.length - 1) // seq_len for s in streams)])

    def __len__(self) -> int:
        return int(self._row_offsets[-1])

    @property
    def tokens_per_example(self) -> int:
        return self._seq_len

    def get_batch(self, rows: RowIndices, seed: int = 0) -> Batch:
        pair = np.empty((2, len(rows), self._seq_len), dtype=np.int64)
        stream_indices = np.searchsorted(self._row_offsets, rows, side="right") - 1
        for index in set(stream_indices.tolist()):
            windows = split_into_windows(self._memory_map(self._streams[index]), self._seq_len)
            is_in_stream = stream_indices == index
            pair[:, is_in_stream] = windows.get_batch(rows[is_in_stream] - self._row_offsets[index])
        return pair[0], pair[1]
