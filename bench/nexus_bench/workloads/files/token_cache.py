"""Tokenizes data into the on-disk cache, streaming it in bounded memory."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
from numpy.typing import NDArray

from nexus_bench.workloads.cache import get_or_create_entry
from nexus_bench.workloads.digests import compute_digest, hash_packages
from nexus_bench.workloads.files.tokenizers import AnnotatedText, Tokenizer

_T = TypeVar("_T")

_BATCH_CHARACTER_COUNT = 2**19  # the tokenizer parallelizes over a batch of this size
# One entry per example: its end offset, the hash that determines its split, and whether it may be
# split into several rows.
INDEX_DTYPE = np.dtype([("end", "<i8"), ("hash", "<u8"), ("divisible", "?")])


@dataclass(frozen=True)
class TokenizedData:
    directory: Path
    digest: str  # of the tokens, so it is independent of the file format
    dtype: str
    max_token_id: int
    unscored_count: int  # examples that were excluded for having no scored tokens

    def memory_map(self, name: str, dtype: Any = None) -> NDArray[Any]:
        file, dtype = self.directory / name, dtype or self.dtype
        return (
            np.asarray(np.memmap(file, dtype, "r")) if file.stat().st_size else np.empty(0, dtype)
        )


def tokenize_documents(
    key: str, documents: Iterable[Iterable[str]], tokenizer: Tokenizer
) -> TokenizedData:
    """Tokenize `documents`, each an iterable of text chunks, into one stream cached under `key`."""

    def iterate_parts() -> Iterator[str | list[int]]:
        for document in documents:
            yield list(tokenizer.start_ids)
            yield from document
            yield list(tokenizer.end_ids)

    def write_tokens(writer: TokenWriter) -> None:
        for group in group_by_size(iterate_parts(), len):
            encoded = tokenizer.encode([part for part in group if isinstance(part, str)])
            writer.append_arrays(
                "tokens", (next(encoded) if isinstance(p, str) else p for p in group)
            )

    return get_or_write_tokens(key, tokenizer, ["tokens"], write_tokens)


def tokenize_examples(
    key: str, examples: Iterable[AnnotatedText], tokenizer: Tokenizer
) -> TokenizedData:
    """Tokenize `examples`, and cache their tokens, loss masks and index under `key`."""

    def write_tokens(writer: TokenWriter) -> None:
        end = 0
        for group in group_by_size(examples, lambda example: len(example.text) + 1):
            rows = [row for row in _encode_examples(group, tokenizer) if row[1][1:].any()]
            writer.unscored_count += len(group) - len(rows)
            index = []
            for tokens, _, example in rows:
                end += len(tokens)
                identity = example.split_key.encode() if example.split_key else tokens.tobytes()
                index.append((end, hash_example(identity), example.spans is None))
            writer.append_arrays("tokens", (row[0] for row in rows))
            writer.append_arrays("scored", (row[1] for row in rows), bool)
            writer.append_arrays("index", [index], INDEX_DTYPE)

    return get_or_write_tokens(key, tokenizer, ["tokens", "scored", "index"], write_tokens)


def hash_example(identity: bytes) -> int:
    """Return the hash that determines the split of an example."""
    return int.from_bytes(hashlib.blake2b(identity, digest_size=8).digest())


def _encode_examples(
    group: list[AnnotatedText], tokenizer: Tokenizer
) -> Iterator[tuple[NDArray[Any], NDArray[np.bool_], AnnotatedText]]:
    start, end = (
        np.array(part, tokenizer.dtype) for part in (tokenizer.start_ids, tokenizer.end_ids)
    )
    for example, (tokens, loss_mask) in zip(group, tokenizer.encode_with_masks(group), strict=True):
        if not example.has_special_tokens and loss_mask.any():
            # Data that was prepared for another trainer may have these tokens already.
            prefix = start[:0] if np.array_equal(tokens[: len(start)], start) else start
            suffix = end[:0] if np.array_equal(tokens[-1:], end) else end
            tokens = np.concatenate((prefix, tokens, suffix))
            loss_mask = np.concatenate(
                (np.zeros(len(prefix), bool), loss_mask, np.ones(len(suffix), bool))
            )
        yield tokens, loss_mask, example


def group_by_size(items: Iterable[_T], get_size: Callable[[_T], int]) -> Iterator[list[_T]]:
    group, total = [], 0
    for item in items:
        group.append(item)
        total += get_size(item)
        if total >= _BATCH_CHARACTER_COUNT:
            yield group
            group, total = [], 0
    yield group


class TokenWriter:
    def __init__(self, files: dict[str, BinaryIO], dtype: np.dtype[Any]) -> None:
        self.max_token_id = self.unscored_count = 0
        self.hashes = {name: hashlib.sha256() for name in files}
        self._files, self._dtype = files, dtype

    def append_arrays(self, name: str, parts: Iterable[Any], dtype: Any = None) -> None:
        dtype = dtype or self._dtype
        array = np.concatenate([np.empty(0, dtype), *(np.asarray(part, dtype) for part in parts)])
        self._files[name].write(array.data)
        self.hashes[name].update(array.data)
        if name == "tokens":
            self.max_token_id = int(array.max(initial=self.max_token_id))

    def write_json(self, name: str, value: Any) -> None:
        """Write `value` to the file `name`, without changing the digest."""
        self._files[name].write(json.dumps(value).encode())


def get_or_write_tokens(
    key: str, tokenizer: Tokenizer, names: list[str], write_tokens: Callable[[TokenWriter], None]
) -> TokenizedData:
    def write_files(directory: Path) -> None:
        with ExitStack() as stack:
            files = {name: stack.enter_context((directory / name).open("wb")) for name in names}
            writer = TokenWriter(dict(files), tokenizer.dtype)
            write_tokens(writer)
        metadata = {
            "digest": compute_digest([hashed.hexdigest() for hashed in writer.hashes.values()]),
            "dtype": tokenizer.dtype.str,
            "max_token_id": writer.max_token_id,
            "unscored_count": writer.unscored_count,
        }
        (directory / "metadata.json").write_text(json.dumps(metadata))

    directory = get_or_create_entry(
        f"tokens/{compute_digest(compute_code_digest(), key, names, tokenizer.digest)}", write_files
    )
    return TokenizedData(directory, **json.loads((directory / "metadata.json").read_text()))


@cache
def compute_code_digest() -> str:
    """Hash the `files` package, so that token caches written by other code are never read."""
    return hash_packages("nexus_bench.workloads.files")
