"""Finds the values of `seq_len` that suit a cell's data files, without loading weights."""

from functools import cache, partial

from nexus_bench.harness.preflight.model_inspection import ModelInspector, load_tokenizer
from nexus_bench.harness.preflight.prepare import load_padded_corpus
from nexus_bench.spec.workload_key import WorkloadKey
from nexus_bench.techniques.data import FilesSpec
from nexus_bench.techniques.tasks import TASKS
from nexus_bench.workloads.files.corpus import load_corpus
from nexus_bench.workloads.files.packing import TableCorpus


def count_truncated_tokens(inputs: WorkloadKey, seq_lens: tuple[int, ...]) -> dict[int, int]:
    """Return how many tokens that matter to the loss are truncated at each usable `seq_len`.

    A value is usable if the models accept it, and the packed training data fills one batch.
    """
    assert isinstance(inputs.data, FilesSpec)
    inspectors = [ModelInspector(model, inputs) for model in inputs.models]
    tokenizer = cache(partial(load_tokenizer, inputs.data, inspectors))
    counts: dict[int, int] = {}
    for seq_len in seq_lens:
        if any(inspector.get_length_skip_reason(seq_len) for inspector in inspectors):
            break
        if TASKS[inputs.task].table_loader:
            padded = load_padded_corpus(inputs, seq_len, inspectors[0], tokenizer)
            counts[seq_len] = padded.truncated_token_count
            continue
        if TASKS[inputs.task].example_kind != "sequence":
            break
        vocab_size = inspectors[0].configured_vocab_size
        corpus = load_corpus(inputs.data, seq_len, tokenizer, lambda: True, vocab_size)
        if not isinstance(corpus, TableCorpus):  # a stream of tokens is never truncated
            break
        if len(corpus.load_examples("train", seq_len)) >= max(2, inputs.batch_size):
            layouts = corpus.train, corpus.validation
            counts[seq_len] = sum(
                layout.scored_token_count - layout.kept_token_count for layout in layouts
            )
    return counts
