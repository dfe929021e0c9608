"""The dataset interfaces. This module does not import torch.

A `Corpus` is a small description of a dataset, which the runner pickles to every worker. The worker
opens it as `Examples`, which are read lazily, one batch at a time.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Final, Literal

import numpy as np
from numpy.typing import NDArray

from nexus_bench.techniques.tasks import TASKS, ModelHead

# An (inputs, targets) pair. The inputs are one array, or a dict of the model's keyword arguments.
Batch = Any
RowIndices = NDArray[np.int64]
Split = Literal["train", "validation"]
Preview = tuple[tuple[str, bool], ...]  # an example's text, as (segment, is_scored) pairs

IGNORE_INDEX: Final = -100  # the target value that the loss ignores


class Examples(ABC):
    """One split of a dataset, with random access by row index."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def get_batch(self, rows: RowIndices, seed: int = 0) -> Batch:
        """Return the examples at `rows` as arrays or tensors. `seed` seeds any augmentation."""

    def get_content(self, rows: RowIndices) -> Any:
        """Return what identifies the examples at `rows`. Losses on equal content are comparable."""
        return self.get_batch(rows)

    @property
    @abstractmethod
    def tokens_per_example(self) -> int:
        """The number of targets in one example, including ignored ones."""

    def trim_for_evaluation(self, rows: RowIndices) -> "Examples":
        """Return examples that are faster to score than `rows`, or `self` if there are none.

        They are only those at `rows`, in any order, and their batches may differ in shape.
        """
        return self

    def create_unscored_batch(self) -> Batch:
        """Return a batch whose targets are all ignored, for a rank with no examples left."""
        inputs, targets = self.get_batch(np.zeros(1, dtype=np.int64))
        return inputs, np.full(targets.shape, IGNORE_INDEX)


@dataclass(frozen=True)
class ArrayExamples(Examples):
    """Examples stored in two arrays with matching rows. Either may be a view or a memory map."""

    inputs: NDArray[Any]
    targets: NDArray[Any]

    def __len__(self) -> int:
        return len(self.inputs)

    def get_batch(self, rows: RowIndices, seed: int = 0) -> Batch:
        return _upcast_integers(self.inputs[rows]), _upcast_integers(self.targets[rows])

    @property
    def tokens_per_example(self) -> int:
        return math.prod(self.targets.shape[1:])


def split_into_windows(tokens: NDArray[Any], seq_len: int) -> ArrayExamples:
    """Split a token stream into sequences of `seq_len`, so that each token is a target once."""
    count = max(0, len(tokens) - 1) // seq_len
    inputs, targets = (tokens[start : start + count * seq_len] for start in (0, 1))
    return ArrayExamples(inputs.reshape(count, seq_len), targets.reshape(count, seq_len))


def _upcast_integers(array: NDArray[Any]) -> NDArray[Any]:
    return array.astype(np.int64) if array.dtype.kind in "iu" else array


class Corpus(ABC):
    """A picklable description of a dataset with training and validation splits."""

    @property
    @abstractmethod
    def digest(self) -> str:
        """A hash of the content. Validation losses are comparable only if it is equal."""

    @property
    @abstractmethod
    def vocab_size(self) -> int:
        """The vocabulary size, or the number of classes."""

    @property
    def max_token_id(self) -> int:
        """The largest token ID that is known to occur."""
        return self.vocab_size - 1

    @property
    def class_names(self) -> tuple[str, ...]:
        """For a classification task, the name of each class, in the order of their IDs."""
        return tuple(map(str, range(self.vocab_size)))

    def get_model_head(self, task: str) -> ModelHead:
        """Return the output layer that a pretrained model needs for `task` on this data."""
        return ModelHead(task, self.class_names if TASKS[task].is_classification else ())

    @abstractmethod
    def load_examples(self, split: Split, seq_len: int) -> Examples: ...

    def split_for_tuning(self, seq_len: int) -> tuple[Examples, Examples]:
        """Split the training data into a trial's training and validation examples.

        Hyperparameter tuning must not see the validation split, whose loss is reported.
        """
        train = self.load_examples("train", seq_len)
        return StripedSubset(train, is_validation=False), StripedSubset(train, is_validation=True)

    def get_skip_reason(self, seq_len: int) -> str | None:
        """Return why a cell with this `seq_len` must be skipped, or None."""
        return None

    @property
    def notes(self) -> tuple[str, ...]:
        """Notes for the report, such as the number of truncated examples."""
        return ()


@dataclass(frozen=True)
class CorpusMetadata:
    digest: str
    vocab_size: int
    max_token_id: int
    notes: tuple[str, ...] = ()
    class_names: tuple[str, ...] = ()


@dataclass(frozen=True)
class InspectedCorpus(Corpus):
    """A user's dataset, with the metadata that a worker collected before the sweep."""

    metadata: CorpusMetadata

    @property
    def digest(self) -> str:
        return self.metadata.digest

    @property
    def vocab_size(self) -> int:
        return self.metadata.vocab_size

    @property
    def max_token_id(self) -> int:
        return self.metadata.max_token_id

    @property
    def notes(self) -> tuple[str, ...]:
        return self.metadata.notes

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.metadata.class_names or super().class_names


class StripedSubset(Examples):
    """The last tenth of each of 16 contiguous ranges if `is_validation`, or else the complement.

    One block at the end would miss classes of sorted data. Single examples would overlap their
    neighbors in a sliding-window dataset.
    """

    def __init__(self, examples: Examples, is_validation: bool) -> None:
        self._examples = examples
        self._period = min(len(examples), max(10, len(examples) // 16))
        validation_width = max(1, self._period // 10)
        self._start = self._period - validation_width if is_validation else 0
        self._width = validation_width if is_validation else self._period - validation_width

    def __len__(self) -> int:
        periods, remainder = divmod(len(self._examples), self._period)
        return periods * self._width + min(self._width, max(0, remainder - self._start))

    def get_batch(self, rows: RowIndices, seed: int = 0) -> Batch:
        periods, offsets = np.divmod(rows, self._width)
        return self._examples.get_batch(periods * self._period + self._start + offsets, seed)

    @property
    def tokens_per_example(self) -> int:
        return self._examples.tokens_per_example

    def create_unscored_batch(self) -> Batch:
        return self._examples.create_unscored_batch()


@dataclass(frozen=True)
class PreparedWorkload:
    """The properties of a cell's model and data that are determined before its first run."""

    corpus: Corpus
    model_digest: str | None = None  # of the model's files
    parameter_count: int | None = None
    tokens_per_example: int | None = None  # set if the data determines it instead of `seq_len`
    example_count: int = 0  # of the training split; with packing, its rows
    packed: bool = False  # several examples share a row, separated only by position IDs
    skip_reason: str | None = None
    notes: tuple[str, ...] = ()
    preview: Preview = ()  # private data: print it, but never store it in records or reports


@dataclass(frozen=True)
class PlaceholderCorpus(Corpus):
    """All-zero tokens, for an estimate whose `seq_len` exceeds the data. Only shapes matter."""

    token_count: int

    @property
    def digest(self) -> str:
        return "blank"

    @property
    def vocab_size(self) -> int:
        return self.token_count

    def load_examples(self, split: Split, seq_len: int) -> Examples:
        zeros = np.zeros((1, seq_len), dtype=np.uint8)
        return ArrayExamples(zeros, zeros)
