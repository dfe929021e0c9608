"""Texts, prompts and chats in JSON Lines files."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nexus_bench.errors import InputError
from nexus_bench.workloads.files.packing import pack_best_fit
from tests.support.data_samples import (
    generate_chats,
    prepare_workload,
    unpack_examples,
    write_lines,
)

SEPARATE_SPLITS = {"name": "a.jsonl", "validation": "v.jsonl"}


def create_message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def test_truncation_is_counted(tmp_path):
    sizes = [(4, 5), (8, 9), (10, 10), (17, 3), (3, 3)]  # 17 tokens fit
    records = [{"prompt": "p" * p, "completion": "c" * c} for p, c in sizes]
    write_lines(tmp_path / "a.jsonl", [*records, {"messages": [create_message("user", "x")]}])
    write_lines(tmp_path / "v.jsonl", [{"text": "other"}, records[-1]])
    prepared = prepare_workload(tmp_path, data=SEPARATE_SPLITS)
    assert prepared.notes == (
        "Excluded for having no scored tokens: 1 example.",
        "Excluded from training for also being in the validation set: 1 example.",
        "Truncated to seq_len 16: 2 of 4 training examples, which loses 6 of 27 scored tokens. "
        "Excluded for having no scored tokens left: 1.",
    )
    assert [(y >= 0).sum() for _, y in unpack_examples(prepared.corpus, "train", 16)] == [5, 9, 7]


def test_long_text_is_split_without_losing_tokens(tmp_path):
    texts = [chr(65 + n) + "abcdefg" * n for n in range(1, 9)]
    write_lines(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    write_lines(tmp_path / "v.jsonl", [{"text": "other"}])
    prepared = prepare_workload(tmp_path, data=SEPARATE_SPLITS)
    scored_bytes = b"".join(
        bytes(y[y >= 0].tolist()) for _, y in unpack_examples(prepared.corpus, "train", 16)
    )
    assert scored_bytes.decode() == "".join(text[1:] for text in texts)
    assert not any("Truncated" in note for note in prepared.notes)


def test_duplicate_examples_are_in_the_same_split(tmp_path):
    write_lines(tmp_path / "a.jsonl", [{"text": f"text {n % 40}"} for n in range(200)])
    corpus = prepare_workload(tmp_path, data="a.jsonl").corpus
    train, validation = (
        [y.tobytes() for _, y in unpack_examples(corpus, s, 16)] for s in ("train", "validation")
    )
    assert (len(train), len(validation)) == (180, 20)
    assert set(train).isdisjoint(validation)


def test_json_formatting_and_line_endings_do_not_change_the_digest(tmp_path):
    records = [*generate_chats(30), {"text": "a\u2028b\x85c"}]
    clean = write_lines(tmp_path / "a.jsonl", records).read_text("utf-8")
    escaped = "".join(json.dumps(record, separators=",:") + "\n" for record in records)
    variants = ["\ufeff" + clean, clean.replace("\n", "\r\n"), "\n" + clean.replace("\n", "\n \n")]
    digest = prepare_workload(tmp_path, data="a.jsonl", seq_len=64).corpus.digest
    variants.append(clean.replace('"assistant"', '" Assistant"'))
    for variant in (*variants, clean.rstrip(), escaped, clean.replace("\n", "\n\ufeff", 1)):
        (tmp_path / "b.json").write_bytes(variant.encode())
        assert prepare_workload(tmp_path, data="b.json", seq_len=64).corpus.digest == digest


@given(st.lists(st.integers(1, 32), max_size=60))
def test_packing_leaves_no_two_rows_that_would_fit_in_one(lengths):
    row_lengths = sorted(np.bincount(pack_best_fit(np.array(lengths, int), 32), lengths))
    assert all(0 < length <= 32 for length in row_lengths)
    assert len(row_lengths) < 2 or row_lengths[0] + row_lengths[1] > 32


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "a",}', "this is not JSON: .* at column 1[34]"),
        ('{"text": "a', "this is not JSON: unterminated string at column 10"),
        ("[" * 10**5, "it is nested too deeply"),
        ("[", "each line must be one object, not an array"),
        ('["a"]', "each line must be one object"),
        ('{"input": "a", "output": "b"}', 'it needs "text".* has "input", "output"'),
        ('{"text": [3]}', '"text" must be text'),
        ('{"prompt": "a", "completion": true}', '"prompt" and "completion" must both be text'),
        ('{"text": "\\ud83d"}', "a .u escape is an unpaired surrogate"),
        ('{"messages": "a"}', '"messages" must be a list'),
        ('{"messages": [{"from": "gpt"}]}', 'message 1 must be an object with "role"'),
        ('{"messages": [{"role": "asistant"}]}', 'message 1 has .* mean "assistant"\\?$'),
        ('{"messages": [{"role": "user", "content": 1}]}', 'the "content" of message 1'),
    ],
    ids=lambda text: text[:30],
)
def test_invalid_line_error_has_the_line_number(tmp_path, line, message):
    (tmp_path / "a.jsonl").write_text('{"text": "fine"}\n\n' + line + "\n")
    with pytest.raises(InputError, match=f"a.jsonl:3: {message}"):
        prepare_workload(tmp_path, data="a.jsonl")
