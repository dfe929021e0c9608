"""The `classify_text` task: one label per text, scored by cross-entropy and by accuracy."""

from dataclasses import replace

import numpy as np

from nexus.training import TrainingStep
from nexus.training.monitoring.diagnostics import HealthFinding
from nexus_bench.techniques.columns import LABELED_TEXT
from nexus_bench.techniques.data import FilesSpec
from nexus_bench.workloads.data.types import Batch, Examples
from nexus_bench.workloads.files.padding import PaddedCorpus, build_padded_corpus
from nexus_bench.workloads.files.row_cache import read_labels, tokenize_tables
from nexus_bench.workloads.files.tables.labels import assign_class_ids
from nexus_bench.workloads.files.tokenizers import Tokenizer
from nexus_bench.workloads.tasks.accuracy import measure_accuracy
from nexus_bench.workloads.tasks.base import Task

# What one text counts for in `validation_tokens`. The default then scores up to 2,048 texts of any
# length, which gives the accuracy a standard error of about one point.
VALIDATION_TOKENS_PER_TEXT = 16


class TextClassificationTask(Task):
    def count_validation_tokens(self, examples: Examples) -> int:
        text_count = max(1, super().count_validation_tokens(examples) // VALIDATION_TOKENS_PER_TEXT)
        return text_count * examples.tokens_per_example

    def compute_metrics(
        self, step: TrainingStep, validation_batches: list[Batch]
    ) -> tuple[dict[str, float], list[HealthFinding]]:
        return measure_accuracy(self, step, validation_batches), []


def load_table(
    data: FilesSpec, seq_len: int, tokenizer: Tokenizer, checkpoint_names: tuple[str, ...]
) -> PaddedCorpus:
    """Load the `text` and `label` columns. `checkpoint_names` are the classes of a trained head."""
    sources = tokenize_tables(data, LABELED_TEXT, tokenizer)
    class_names, class_ids = assign_class_ids(list(map(read_labels, sources)), checkpoint_names)
    corpus = build_padded_corpus(data, sources, seq_len, tokenizer, class_names, class_ids)
    notes = (*_describe_classes(corpus), *corpus.notes)
    return replace(corpus, metadata=replace(corpus.metadata, notes=notes))


def _describe_classes(corpus: PaddedCorpus) -> list[str]:
    """Return notes for the report. They omit the class names, which are the user's data."""
    class_count = len(corpus.class_names)
    train, validation = (
        np.bincount(corpus.select_rows(split)["label"], minlength=class_count)
        for split in ("train", "validation")
    )
    notes = [
        f"The most frequent of the {class_count:,} classes has {validation.max():,} of the "
        f"{validation.sum():,} validation examples, or {validation.max() / validation.sum():.1%}."
    ]
    for name, counts in (("training", train), ("validation", validation)):
        if absent_count := int((counts == 0).sum()):
            notes.append(f"The {name} split lacks {absent_count:,} of {class_count:,} classes.")
    if single_count := int((train + validation == 1).sum()):
        notes.append(f"Classes with one example, which may be misspelled: {single_count:,}.")
    return notes
