"""Labels and splits of the tables that `classify_text` and `seq2seq` read."""

import json
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nexus_bench.errors import InputError
from nexus_bench.workloads.data.class_names import choose_class_ids
from nexus_bench.workloads.files.splits import list_splits
from nexus_bench.workloads.files.tables.layouts import ColumnMatcher
from nexus_bench.workloads.files.tables.reader import parse_rows
from nexus_bench.workloads.models.huggingface import load_tokenizer
from nexus_bench.workloads.tasks import classify_text, seq2seq
from tests.nexus_bench.workloads.text_samples import (
    generate_pairs,
    generate_reviews,
    generate_texts,
    save_text_tokenizer,
    write_csv,
)
from tests.support.data_samples import load_settings, read_all_examples, write_lines

SEQ_LEN = 16
WRITERS = {
    ".csv": write_csv,
    ".jsonl": write_lines,
    ".parquet": lambda path, rows: pq.write_table(pa.Table.from_pylist(rows), path),
}


@pytest.fixture(scope="module")
def load_table(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tokenizer")
    save_text_tokenizer(directory)
    tokenizer = load_tokenizer(str(directory), "tokenizer")

    def write_and_load(rows, name="a.csv", task=classify_text, seq_len=SEQ_LEN, **options):
        WRITERS[Path(name).suffix](Path(name), rows)
        data = load_settings(Path.cwd(), data={"name": name, **options}).data
        return task.load_table(data, seq_len, tokenizer, ())

    return write_and_load


def list_texts(examples):
    return [tuple(row) for row in examples.get_batch(np.arange(len(examples)))[0]["input_ids"]]


@pytest.mark.parametrize(
    ("name", "labels", "spellings", "class_names"),
    [
        ("a.csv", (2, 10), [("2.0", "10.0"), (" 2", "+10 "), ("2,0", "10.")], ("2", "10")),
        ("a.csv", (2, 10), [("2.00E+00", "1.0e+01"), ("\uff12", "10")], ("2", "10")),
        ("a.jsonl", (1, -1), [(1.0, -1.0), ("1", "-1.0")], ("-1", "1")),
        ("a.parquet", (0, 1), [(0.0, 1.0)], ("0", "1")),
        ("a.jsonl", ("false", "true"), [(False, True), ("FALSE", "True")], ("false", "true")),
        ("a.parquet", ("false", "true"), [(False, True)], ("false", "true")),
        ("a.csv", ("bad", "très bon"), [("\uff22ad\t", "tre\u0300s\xa0 bon")], ("bad", "très bon")),
        ("a.jsonl", ("01", "1"), [("01", 1)], ("01", "1")),
        ("a.csv", ("EU", "NA"), [("EU", "NA")], ("EU", "NA")),
    ],
)
def test_spellings_of_a_label_are_one_class(load_table, name, labels, spellings, class_names):
    rows = generate_reviews(40, labels)
    expected = load_table(rows, "plain.csv")
    for index, row in enumerate(rows):
        if name == "a.parquet" or index % 4 == 0:  # a Parquet column has one type
            row["label"] = spellings[index // 4 % len(spellings)][labels.index(row["label"])]
    corpus = load_table(rows, name)
    assert corpus.class_names == expected.class_names == class_names
    for split in ("train", "validation"):
        np.testing.assert_equal(*(read_all_examples(c, split, SEQ_LEN) for c in (corpus, expected)))


def test_columns_are_mapped_and_the_digest_ignores_the_format(load_table):
    rows = generate_reviews(30)
    renamed = [{"id": 1, "Review": row["text"], "stars": row["label"]} for row in rows]
    mapped = load_table(renamed, "b.parquet", columns={"text": "review", "label": "stars"})
    assert mapped.digest == load_table(rows).digest
    rows[0]["label"] = {"bad": "good", "good": "bad"}[rows[0]["label"]]
    assert mapped.digest != load_table(rows).digest


def test_splits_of_a_sorted_file_with_copies_are_disjoint_and_have_each_class(load_table):
    rows = sorted(generate_reviews(300, ("a", "b", "c")) * 2, key=lambda row: row["label"])
    corpus = load_table(rows)
    splits = [*corpus.split_for_tuning(SEQ_LEN), corpus.load_examples("validation", SEQ_LEN)]
    assert list(map(len, splits)) == [486, 54, 60]
    assert len({text for split in splits for text in list_texts(split)}) == 300
    for split in splits:
        assert set(split.get_batch(np.arange(len(split)))[1]) == {0, 1, 2}


def test_class_that_validation_lacks_keeps_its_id(load_table):
    write_csv(Path("b.csv"), [{"text": "red", "label": "c"}, {"text": "blue", "label": "B"}])
    corpus = load_table(generate_reviews(30, ("a", "b", "c")), validation="b.csv")
    assert read_all_examples(corpus, "validation", SEQ_LEN)[1].tolist() == [2, 1]
    assert "The validation split lacks 1 of 3 classes." in corpus.notes


@pytest.mark.parametrize(
    ("name", "label", "message"),
    [
        ("b.csv", "", "b.csv:3: the label is missing"),
        ("b.csv", " ", "b.csv:3: the label is missing"),
        ("b.csv", "#DIV/0!", "b.csv:3: the label is missing"),
        ("b.csv", "7", 'b.csv:3: the label "7" is unknown: no training row has it'),
        ("b.csv", "0.5", "b.csv:3: the label 0.5 is a fraction"),
        ("b.jsonl", float("nan"), "b.jsonl:2: the label is missing"),
        ("b.jsonl", None, 'b.jsonl:2: it needs "text" and "label".*fill in its value'),
        ("b.jsonl", [0, 1], 'b.jsonl:2: "label" must be one class, not list'),
        ("b.parquet", None, "b.parquet, row 2: the label is missing"),
        ("b.parquet", -1, 'b.parquet, row 2: the label "-1" is unknown'),
    ],
)
def test_invalid_label_names_its_file_and_row(load_table, name, label, message):
    rows = [{"text": "red", "label": 0}, {"text": "blue", "label": label}]
    WRITERS[Path(name).suffix](Path(name), rows)
    with pytest.raises(InputError, match=message):
        load_table(generate_reviews(20, (0, 1)), validation=name)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (generate_reviews(9, ("a", "A")), {}, "every training row has the label"),
        ([{"text": t, "label": t} for t in generate_texts(30)], {}, "30 different labels"),
        (generate_reviews(9, (0, 1)) + generate_reviews(3, ("NA",)), {}, 'a.csv:11: .*"NA" is un'),
        (generate_reviews(9, (0, 1)) + generate_reviews(1, ("1?",)), {}, "11: .*are integers"),
        (generate_reviews(9) + generate_reviews(1, ("good.",)), {}, '11: .*other rows have "good"'),
        ([{"review": "red", "stars": 1}], {}, r"a.csv:2: .*`columns: \{text: A, label: B\}`"),
        ([{"text": " ", "label": 1}], {}, "a.csv has no row with text and label"),
        (generate_reviews(9), {"seq_len": 2}, "seq_len 2 leaves no room"),
        (generate_reviews(9), {"chat_template": "plain"}, "Remove `chat_template`"),
        (generate_pairs(9), {"columns": {"prompt": "prompt"}}, "reads only text and label"),
        (generate_reviews(9), {"task": seq2seq}, 'a.csv:2: it needs "prompt" and "completion"'),
    ],
)
def test_unusable_table_is_rejected(load_table, rows, options, message):
    with pytest.raises(InputError, match=message):
        load_table(rows, **options)


@pytest.mark.parametrize(
    "names",
    [("text", "text_pair"), ("Sentence1", "Sentence2"), ("q_a", "q_b"), ("premise", "hypothesis")],
)
def test_sentence_pairs_are_rejected(load_table, names):
    rows = [dict.fromkeys(names, r["text"]) | {"label": r["label"]} for r in generate_reviews(9)]
    with pytest.raises(InputError, match=f'a.csv:2: .*"{names[1]}" are a pair of texts'):
        load_table(rows, columns={"text": names[0]})


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_note_lists_the_unused_columns(load_table, name):
    rows = [row | {"title": "red", "id": 1} for row in generate_reviews(20)]
    assert 'Columns that the model does not read: "title", "id".' in load_table(rows, name).notes


def test_class_label_column_gives_names_only_to_a_classifier(load_table):
    def write_class_labels(path, rows):
        features = {"label": {"names": ["good", "bad"], "_type": "ClassLabel"}}
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        pq.write_table(pa.Table.from_pylist(rows, metadata=metadata), path)

    rows, training_rows = generate_reviews(9, (0, 1), seed=1), generate_reviews(20)
    write_class_labels("b.parquet", rows)
    corpus = load_table(training_rows, validation="b.parquet")
    _, targets = read_all_examples(corpus, "validation", SEQ_LEN)
    assert corpus.class_names == ("bad", "good")
    assert targets.tolist() == [1 - row["label"] for row in rows]

    data = load_settings(Path.cwd(), data={"name": "b.parquet", "columns": {"label": "label"}}).data
    lm_rows = parse_rows(list_splits(data)[0], ColumnMatcher(data.columns), lambda _, row: row)
    assert [fields for _, fields in lm_rows] == rows

    write_class_labels("c.parquet", [*rows, {"text": "red", "label": -1}])
    with pytest.raises(InputError, match=r"c\.parquet, row 10: the label is missing"):
        load_table(training_rows, validation="c.parquet")


def test_notes_count_empty_and_truncated_examples(load_table):
    write_csv(Path("b.csv"), [{"prompt": "teal", "completion": "red red red red red"}])
    rows = [{"prompt": "red blue red blue", "completion": c} for c in ("red", "", "blue")]
    corpus = load_table(rows, task=seq2seq, seq_len=5, validation="b.csv")
    assert corpus.notes == (
        "Excluded for having an empty text: 1 example.",
        "Truncated to seq_len 5: 2 of 2 training examples, which loses 2 of 18 tokens.",
        "Truncated to seq_len 5: 1 of 1 validation example, which loses 2 of 10 tokens.",
    )


def test_class_ids_are_distinct_and_independent_of_the_order_of_labels():
    rng, words = random.Random(0), ["0", "1", "2", "10", "a", "A", "b", "c"]
    for _ in range(300):
        labels, saved = rng.sample(words, rng.randint(1, 4)), rng.sample(words, rng.randint(0, 6))
        names, ids = choose_class_ids(labels, saved)
        assert (names, ids) == choose_class_ids(labels[::-1], saved)
        assert len({names[index] for index in ids.values()}) == len(labels)
