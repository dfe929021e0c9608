"""Loads a cell's model and data once before the sweep, and checks that they are compatible.

This runs in a worker, because it needs torch, a tokenizer or a plug-in.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch

from nexus_bench.errors import InputError
from nexus_bench.harness.preflight.model_inspection import ModelInspector, load_tokenizer
from nexus_bench.spec.workload_key import WorkloadKey
from nexus_bench.techniques.data import DataPlugin, FilesSpec, ShapesSpec
from nexus_bench.techniques.models import PretrainedSpec
from nexus_bench.techniques.tasks import TASKS
from nexus_bench.text import format_count
from nexus_bench.workloads.data.batching import map_tensors
from nexus_bench.workloads.data.inspection import inspect_dataset
from nexus_bench.workloads.data.plugin_corpus import PluginCorpus
from nexus_bench.workloads.data.types import Batch, Corpus, PreparedWorkload
from nexus_bench.workloads.digests import compute_digest
from nexus_bench.workloads.files.corpus import load_corpus, name_data_in_errors, retokenize_corpus
from nexus_bench.workloads.files.packing import TableCorpus
from nexus_bench.workloads.files.padding import PaddedCorpus
from nexus_bench.workloads.files.preview import create_preview
from nexus_bench.workloads.files.tokenizers import ByteTokenizer, Tokenizer
from nexus_bench.workloads.images.corpus import load_image_corpus


def prepare_inputs(inputs: WorkloadKey) -> PreparedWorkload:
    """Return the corpus and the metadata of `inputs`. Raise `InputError` if they are invalid."""
    if inputs.is_built_in:
        corpus: Corpus = inputs.data.load_corpus(inputs.task)
        return PreparedWorkload(corpus, tokens_per_example=inputs.tokens_per_example)
    inspectors = [ModelInspector(model, inputs) for model in inputs.models]
    tokenizer = cache(lambda: load_tokenizer(inputs.data, inspectors))
    corpus = _load_corpus(inputs, inspectors, tokenizer)
    if corpus.get_skip_reason(inputs.seq_len):
        return PreparedWorkload(corpus)
    examples = corpus.load_examples("train", inputs.seq_len)
    _check_length(inputs, corpus, len(examples))

    def get_example_batch() -> Batch:
        return map_tensors(torch.as_tensor, examples.get_batch(np.arange(2)))

    skip_reasons = []
    length = inputs.seq_len if isinstance(corpus, PaddedCorpus) else examples.tokens_per_example
    for inspector in inspectors:
        inspector.vocab_size, inspector.head = corpus.vocab_size, corpus.get_model_head(inputs.task)
        inspector.check_data_compatibility(corpus, get_example_batch)
        skip_reasons.append(inspector.get_length_skip_reason(length))
    inspectors[0].check_trainable()
    skip_reasons.append(inspectors[0].get_attention_skip_reason(get_example_batch))
    if isinstance(corpus, PaddedCorpus) and not (inputs.needs_raw_batches or any(skip_reasons)):
        corpus = replace(corpus, can_trim_padding=inspectors[0].ignores_padding(corpus))
    is_plugin = isinstance(corpus, PluginCorpus) and TASKS[inputs.task].example_kind != "pair"
    # Token files load no tokenizer, so they cannot be decoded.
    has_text = isinstance(inputs.data, FilesSpec) and tokenizer.cache_info().currsize > 0
    return PreparedWorkload(
        corpus,
        model_digest=compute_digest([inspector.compute_digest() for inspector in inspectors]),
        parameter_count=inspectors[0].count_parameters(),
        tokens_per_example=examples.tokens_per_example if is_plugin else inputs.tokens_per_example,
        example_count=len(examples),
        packed=isinstance(corpus, TableCorpus) and corpus.train.packed,
        skip_reason=next(filter(None, skip_reasons), None),
        notes=(*corpus.notes, *(note for inspector in inspectors for note in inspector.notes)),
        preview=create_preview(corpus, inputs.seq_len, tokenizer()) if has_text else (),
    )


def load_padded_corpus(
    inputs: WorkloadKey, seq_len: int, inspector: ModelInspector, tokenizer: Callable[[], Tokenizer]
) -> PaddedCorpus:
    """Load the table of `inputs` with the `table_loader` of its task."""
    class_names = inspector.checkpoint_class_names  # rejects a model that is for another task
    load_table, loaded_tokenizer = resolve_name(str(TASKS[inputs.task].table_loader)), tokenizer()
    with name_data_in_errors(inputs.data.name):
        corpus: PaddedCorpus = load_table(inputs.data, seq_len, loaded_tokenizer, class_names)
    return corpus


def _load_corpus(
    inputs: WorkloadKey, inspectors: list[ModelInspector], tokenizer: Callable[[], Tokenizer]
) -> Corpus:
    data = inputs.data

    def can_pack() -> bool:
        for inspector in inspectors:
            inspector.vocab_size = tokenizer().vocab_size
        return not inputs.needs_raw_batches and all(
            inspector.isolates_packed_examples() for inspector in inspectors
        )

    if TASKS[inputs.task].example_kind == "labeled" and (
        isinstance(data, FilesSpec)
        or (isinstance(data, ShapesSpec) and isinstance(inputs.models[0], PretrainedSpec))
    ):
        class_names = inspectors[0].checkpoint_class_names  # rejects a model for another task
        return load_image_corpus(data, inspectors[0].load_preprocessor(), class_names)
    if isinstance(data, FilesSpec) and TASKS[inputs.task].table_loader:
        return load_padded_corpus(inputs, inputs.seq_len, inspectors[0], tokenizer)
    if isinstance(data, FilesSpec):
        return load_corpus(
            data, inputs.seq_len, tokenizer, can_pack, inspectors[0].configured_vocab_size
        )
    if isinstance(data, DataPlugin):
        return inspect_dataset(
            data, inputs.seq_len, inputs.task, inputs.has_custom_loss, inputs.has_custom_step
        )
    builtin_corpus: Any = data.load_corpus(inputs.task)
    if data.is_builtin_text and not isinstance(tokenizer(), ByteTokenizer):
        return retokenize_corpus(builtin_corpus, tokenizer())
    corpus: Corpus = builtin_corpus
    return corpus


def _check_length(inputs: WorkloadKey, corpus: Corpus, train_count: int) -> None:
    data, validation_count = inputs.data, len(corpus.load_examples("validation", inputs.seq_len))
    is_windowed = not isinstance(data, DataPlugin) and TASKS[inputs.task].example_kind == "sequence"
    noun, size = ("sequence", f" of {inputs.seq_len:,} tokens") if is_windowed else ("example", "")
    settings = "batch_size or seq_len" if is_windowed else "batch_size"
    if train_count < max(2, inputs.batch_size):
        cause = (
            f"is too short for one batch of {inputs.batch_size:,}: it trains on "
            f"{format_count(train_count, noun)}{size}. Add data, or change {settings}."
        )
    elif not validation_count:
        cause = (
            f"has no validation {noun}{size}. Add data, or change seq_len or its validation_share."
        )
    else:
        return
    raise InputError(" ".join([f'data "{data.name}" {cause}', *corpus.notes]))
