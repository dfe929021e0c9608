"""The built-in models and corpora, batching, shuffling and the recall metric."""

import math
from collections import Counter, defaultdict
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from nexus.training.loop import IGNORE
from nexus_bench.techniques import REGISTRIES
from nexus_bench.techniques.loader import LoaderSpec
from nexus_bench.workloads.data.batching import Batcher
from nexus_bench.workloads.data.builtin_text import (
    SYNTHETIC_ENTROPY,
    generate_synthetic,
    load_python_stdlib,
    load_python_stdlib_pairs,
)
from nexus_bench.workloads.data.sampler import sample_batch_indices
from nexus_bench.workloads.data.types import split_into_windows
from nexus_bench.workloads.decoder import Decoder
from nexus_bench.workloads.tasks.contrastive import compute_recall

CPU = torch.device("cpu")
EXAMPLES = split_into_windows(np.arange(201), seq_len=10)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("gpt-tiny", 139_584),
        ("gpt-small", 869_504),
        ("gpt-10m", 10_818_432),
        ("gpt-30m", 31_894_016),
        ("gpt-60m", 59_817_600),
        ("gpt-120m", 121_591_680),
        ("gpt2-124m", 123_587_328),
        ("llama-1b", 1_055_991_808),
        ("llama-7b", 6_738_415_616),  # the published count of Llama 2 7B
    ],
)
def test_model_parameter_counts(name, parameters):
    with torch.device("meta"):
        model = Decoder(**REGISTRIES["model"][name]().get_options())
    assert sum(p.numel() for p in model.parameters()) == parameters


def test_decoder_matches_hugging_face_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    decoder = Decoder(layers=2, width=32, heads=2, vocab_size=256, tied=False)
    for weight in decoder.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=32,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=2,
        rms_norm_eps=1e-5,
    )
    reference = LlamaForCausalLM(config)
    reference.model.embed_tokens, reference.lm_head = decoder.embedding, decoder.head
    reference.model.norm.weight = decoder.norm.weight
    for layer, block in zip(reference.model.layers, decoder.blocks, strict=True):
        layer.input_layernorm.weight = block.attention_norm.weight
        layer.post_attention_layernorm.weight = block.mlp_norm.weight
        for name in ("query", "key", "value", "out"):
            setattr(layer.self_attn, f"{name[0]}_proj", getattr(block.attention, name))
        for name in ("gate", "up", "down"):
            setattr(layer.mlp, f"{name}_proj", getattr(block.mlp, name))
    tokens = torch.randint(256, (2, 20))
    assert_close(decoder(tokens), reference(tokens).logits)


def test_synthetic_data_is_reproducible():
    assert generate_synthetic().digest == "b63b23b42135f03a"


def test_synthetic_data_has_documented_entropy():
    text = generate_synthetic().validation
    successors = defaultdict(set)
    for position in range(4, len(text)):
        lag = text[position] // 64 + 1
        successors[lag, text[position - lag]].add(text[position])
    assert {len(tokens) for tokens in successors.values()} == {1}
    frequencies = [count / len(text) for count in Counter(token // 64 for token in text).values()]
    assert -sum(p * math.log(p) for p in frequencies) == pytest.approx(SYNTHETIC_ENTROPY, rel=0.01)


def test_stdlib_file_belongs_to_one_split():
    corpus = load_python_stdlib()
    splits = (corpus.train, corpus.validation, corpus.tuning)
    assert min(map(len, splits)) > 100_000
    assert sum(b"class JSONDecoder(object):" in split for split in splits) == 1


def list_sequences(batches):
    return [
        (tuple(inputs.tolist()), tuple(targets.tolist()))
        for batch in batches
        for inputs, targets in zip(*batch, strict=True)
        if targets[0] != IGNORE
    ]


@given(st.integers(1, 4), st.integers(1, 3), st.integers(0, 5), st.integers(1, 300))
def test_ranks_and_micro_batches_split_one_global_batch(ranks, accumulation, extra_rows, tokens):
    size = ranks * accumulation + extra_rows
    global_batcher = Batcher(size, 1, 0, 1, CPU)
    rank_batchers = [Batcher(size, accumulation, rank, ranks, CPU) for rank in range(ranks)]

    split = [
        batch
        for batcher in rank_batchers
        for batch in next(batcher.create_training_iterator(EXAMPLES, seed=5))
    ]
    assert all(len(inputs) for inputs, _ in split)
    assert sorted(list_sequences(split)) == sorted(
        list_sequences(next(global_batcher.create_training_iterator(EXAMPLES, seed=5)))
    )

    validation_batches = [
        batcher.shard_validation_batches(EXAMPLES, tokens) for batcher in rank_batchers
    ]
    assert len({len(batches) for batches in validation_batches}) == 1, "or FSDP2 would hang"
    scored = sorted(
        sequence for batches in validation_batches for sequence in list_sequences(batches)
    )
    assert scored == list_sequences(global_batcher.shard_validation_batches(EXAMPLES, tokens))


def test_an_epoch_predicts_each_token_once():
    steps = Batcher(4, 1, 0, 1, CPU).create_training_iterator(EXAMPLES, seed=0)
    inputs, targets = map(torch.cat, zip(*(next(steps)[0] for _ in range(5)), strict=True))
    assert_close(targets, inputs + 1)
    assert sorted(targets.flatten().tolist()) == list(range(1, 201))


def test_pairs_are_docstrings_with_their_code_and_no_text_repeats():
    corpus = load_python_stdlib_pairs()
    splits = [corpus.load_examples("validation", 256), *corpus.split_for_tuning(256)]
    assert min(map(len, splits)) > 200
    pairs = [
        [bytes(side).rstrip(b"\0") for side in pair]
        for split in splits
        for pair in zip(split.inputs, split.targets, strict=True)
    ]
    assert len({side for pair in pairs for side in pair}) == 2 * len(pairs)
    (code,) = [code for doc, code in pairs if doc.startswith(b"Push item onto heap, maintaining")]
    assert code.startswith(b"heappush(heap, item): heap.append(item)")


def test_recall_is_symmetric_and_zero_for_collapsed_embeddings():
    a = torch.eye(3)
    b = torch.tensor([[1.0, 0, 0], [0.9, 0.5, 0], [0, 0, 1]])  # only b[1] is nearest to a wrong row
    assert compute_recall(a, b, k=1) == pytest.approx(5 / 6)
    assert compute_recall(a, b, k=2) == 1
    assert compute_recall(torch.ones(20, 4), torch.ones(20, 4)) == 0
    assert math.isnan(compute_recall(a, b * math.inf))


@given(st.integers(1, 30), st.integers(1, 9), st.integers(0, 40))
def test_row_order_matches_numpy_permutations_from_any_step(count, size, start):
    random = np.random.RandomState(3)
    expected = np.concatenate([random.permutation(count) for _ in range(500 // count + 1)])
    rows = np.concatenate(list(islice(sample_batch_indices(count, size, 3, start), 10)))
    assert rows.tolist() == expected[start * size : (start + 10) * size].tolist()


@pytest.mark.parametrize("count", [2, 1000, 4096, 4097])
def test_computed_shuffle_is_a_random_permutation(count, monkeypatch):
    monkeypatch.setattr("nexus_bench.workloads.data.sampler.MAX_STORED_PERMUTATION_LENGTH", 0)
    first, second = islice(sample_batch_indices(count, count, seed=0), 2)
    assert sorted(first) == sorted(second) == list(range(count))
    assert (next(sample_batch_indices(count, count, seed=0, start_step=1)) == second).all()
    for other in (np.arange(count), second, np.roll(first, 1)) if count > 2 else ():
        assert abs(np.corrcoef(first, other)[0, 1]) < 4 / math.sqrt(count)


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("pinned", "non_blocking"), [(True, True), (False, True), (True, False)])
def test_loader_options_give_same_batches_on_gpu(workers, pinned, non_blocking):
    loader = LoaderSpec(workers=workers, pin_memory=pinned, non_blocking=non_blocking)
    batches = Batcher(4, 2, 0, 1, torch.device("cuda"), loader).create_training_iterator(
        EXAMPLES, seed=0
    )
    actual = list(islice(batches, 12))
    assert all(tensor.is_cuda for step in actual for batch in step for tensor in batch)
    expected = list(islice(Batcher(4, 2, 0, 1, CPU).create_training_iterator(EXAMPLES, seed=0), 12))
    assert_close(actual, expected, check_device=False)
