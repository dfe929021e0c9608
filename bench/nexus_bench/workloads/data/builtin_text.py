"""The built-in byte-level text datasets. The runner loads each once, for all workers."""

import ast
import hashlib
import math
import os
import sysconfig
import zlib
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Final, Literal, get_args

import numpy as np

from nexus_bench.errors import InputError
from nexus_bench.workloads.data.types import (
    ArrayExamples,
    Corpus,
    Examples,
    Split,
    split_into_windows,
)

# Tuning trials are validated on their own split, so that tuning never sees the reported loss.
TextSplit = Literal["train", "validation", "tuning"]
TEXT_SPLITS: Final[tuple[TextSplit, ...]] = get_args(TextSplit)
PAIR_BYTES = 256  # each text of a pair is truncated or zero-padded to this length


class TextCorpus(Corpus):
    """Text whose tokens are its bytes."""

    @abstractmethod
    def get_text(self, split: TextSplit) -> memoryview: ...

    @property
    def vocab_size(self) -> int:
        return 256

    def load_examples(self, split: Split, seq_len: int) -> Examples:
        return self._create_examples(self.get_text(split), seq_len)

    def split_for_tuning(self, seq_len: int) -> tuple[Examples, Examples]:
        train = self.load_examples("train", seq_len)
        return train, self._create_examples(self.get_text("tuning"), seq_len)

    def get_skip_reason(self, seq_len: int) -> str | None:
        if seq_len <= self._max_seq_len:
            return None
        return f"has no validation sequence longer than {self._max_seq_len:,} tokens"

    @property
    def _max_seq_len(self) -> int:
        return min(len(self.get_text(split)) for split in TEXT_SPLITS) - 1

    def _create_examples(self, text: memoryview, seq_len: int) -> ArrayExamples:
        return split_into_windows(np.frombuffer(text, dtype=np.uint8), seq_len)


@dataclass(frozen=True)
class ByteCorpus(TextCorpus):
    """Text that is small enough to send to every worker."""

    train: bytes
    validation: bytes
    tuning: bytes

    @cached_property
    def digest(self) -> str:
        parts = (hashlib.sha256(self.get_text(split)).digest() for split in TEXT_SPLITS)
        return hashlib.sha256(b"".join(parts)).hexdigest()[:16]

    def get_text(self, split: TextSplit) -> memoryview:
        return memoryview(getattr(self, split))


class BytePairCorpus(ByteCorpus):
    @property
    def _max_seq_len(self) -> int:
        return PAIR_BYTES

    def _create_examples(self, text: memoryview, seq_len: int) -> ArrayExamples:
        pairs = np.frombuffer(text, dtype=np.uint8).reshape(-1, 2, PAIR_BYTES)[..., :seq_len]
        return ArrayExamples(pairs[:, 0], pairs[:, 1])


# These differ between installations of the same Python release.
_EXCLUDED_PREFIXES = (
    *("site-packages", "dist-packages", "sitecustomize", "config-", "_sysconfigdata"),
    *("test", "idlelib", "tkinter", "turtle", "lib2to3", "ensurepip", "distutils", "__pycache__"),
)


@cache
def load_python_stdlib() -> ByteCorpus:
    splits = _split_by_file(bucket_count=20)
    return ByteCorpus(*(b"".join(sources) for sources in splits))


@cache
def load_python_stdlib_pairs() -> BytePairCorpus:
    """Pair the first paragraph of each function's docstring with that function's code."""
    seen: set[bytes] = set()  # a duplicate text would have two correct matches

    def iterate_unique_pairs(sources: list[bytes]) -> Iterator[bytes]:
        for sides in (pair for source in sources for pair in _extract_docstring_pairs(source)):
            if seen.isdisjoint(sides):
                seen.update(sides)
                yield from sides

    splits = _split_by_file(bucket_count=10)
    return BytePairCorpus(*(b"".join(iterate_unique_pairs(sources)) for sources in splits))


def _extract_docstring_pairs(source: bytes) -> Iterator[list[bytes]]:
    for node in ast.walk(ast.parse(source)):
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            continue
        if len(node.body) > 1 and (docstring := ast.get_docstring(node)):
            node.body, node.decorator_list = node.body[1:], []
            texts = docstring.split("\n\n")[0], ast.unparse(node).removeprefix("def ")
            sides = (" ".join(text.split()).encode(errors="replace") for text in texts)
            yield [side[:PAIR_BYTES].ljust(PAIR_BYTES, b"\0") for side in sides]


def _split_by_file(bucket_count: int) -> list[list[bytes]]:
    """Hash each file name to a bucket: 0 is validation, 1 is tuning, and the rest is training."""
    root = Path(sysconfig.get_path("stdlib"))
    splits: list[list[bytes]] = [[], [], []]
    train, validation, tuning = splits
    for name in sorted(_list_source_files(root)):
        split = {0: validation, 1: tuning}.get(zlib.crc32(name.encode()) % bucket_count, train)
        split.append((root / name).read_bytes())
    if not all(splits):
        raise InputError(
            "this Python installation has no standard library source. Use `data: synthetic`."
        )
    return splits


def _list_source_files(root: Path) -> Iterator[str]:
    for directory, subdirectories, files in os.walk(root):
        subdirectories[:] = [
            name for name in subdirectories if not name.startswith(_EXCLUDED_PREFIXES)
        ]
        for name in files:
            if name.endswith(".py") and not name.startswith(_EXCLUDED_PREFIXES):
                yield Path(directory, name).relative_to(root).as_posix()


LAG_PROBABILITIES = (0.4, 0.3, 0.2, 0.1)
SYNTHETIC_ENTROPY = -sum(p * math.log(p) for p in LAG_PROBABILITIES)


@cache
def generate_synthetic() -> ByteCorpus:
    """Generate text in which each token is a fixed function of the token at a random lag of 1-4.

    The four functions have disjoint ranges, so the lag is the only uncertainty, and its entropy is
    the minimum achievable loss. A model needs attention to reach it.
    """
    rng = np.random.RandomState(0)  # NumPy keeps this generator's stream stable
    lag_count = len(LAG_PROBABILITIES)
    values_per_lag = 256 // lag_count
    successors = [
        (rng.permutation(256) % values_per_lag + lag * values_per_lag).tolist()
        for lag in range(lag_count)
    ]

    def sample_tokens(length: int) -> bytes:
        tokens = list(range(lag_count))
        for lag in rng.choice(lag_count, length, p=LAG_PROBABILITIES).tolist():
            tokens.append(successors[lag][tokens[-1 - lag]])
        return bytes(tokens[lag_count:])

    return ByteCorpus(
        train=sample_tokens(2**20), validation=sample_tokens(2**16), tuning=sample_tokens(2**16)
    )
