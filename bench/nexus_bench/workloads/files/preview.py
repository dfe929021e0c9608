"""Decodes the first training example, so that `--dry-run` can show which tokens are scored."""

from itertools import groupby

import numpy as np

from nexus_bench.workloads.data.types import IGNORE_INDEX, Corpus, Preview
from nexus_bench.workloads.files.packing import TableCorpus
from nexus_bench.workloads.files.padding import PaddedCorpus
from nexus_bench.workloads.files.tokenizers import Tokenizer

_MAX_SEGMENT_COUNT = 16
_MAX_SEGMENT_LENGTH = 600  # characters


def create_preview(corpus: Corpus, seq_len: int, tokenizer: Tokenizer) -> Preview:
    """Decode the stored tokens and loss mask, after truncation to `seq_len`."""
    if isinstance(corpus, PaddedCorpus):
        return _preview_padded_example(corpus, seq_len, tokenizer)
    if isinstance(corpus, TableCorpus):
        tokens, mask = corpus.train.get_first_example()
    else:
        (inputs,), (targets,) = corpus.load_examples("train", seq_len).get_batch(np.arange(1))
        tokens, mask = np.append(inputs[0], targets), np.ones(seq_len + 1, bool)
    segments: list[tuple[str, bool]] = []
    end, decoded = 0, ""
    for is_scored, group in groupby([False, *mask[1:].tolist()]):  # the first token is no target
        if len(segments) == _MAX_SEGMENT_COUNT:
            return (*segments, (" [...]", False))
        end += len(list(group))
        # A segment that is decoded alone can lose its leading space, or part of a character.
        previous, decoded = decoded, tokenizer.decode(tokens[:end].tolist()).rstrip("\ufffd")
        segments.append((_shorten_text(decoded[len(previous) :]), is_scored))
    return tuple(segments)


def _preview_padded_example(corpus: PaddedCorpus, seq_len: int, tokenizer: Tokenizer) -> Preview:
    inputs, (target,) = corpus.load_examples("train", seq_len).get_batch(np.arange(1))
    text = tokenizer.decode(inputs["input_ids"][inputs["attention_mask"] == 1].tolist())
    source = (_shorten_text(text) + "\n", False)
    if not (names := corpus.metadata.class_names):
        completion = tokenizer.decode(target[target != IGNORE_INDEX].tolist())
        return source, (_shorten_text(completion), True)
    return source, (names[target], True), (_shorten_text(f"\nClasses: {', '.join(names)}"), False)


def _shorten_text(text: str) -> str:
    half = _MAX_SEGMENT_LENGTH // 2
    return text if len(text) <= _MAX_SEGMENT_LENGTH else f"{text[:half]} [...] {text[-half:]}"
