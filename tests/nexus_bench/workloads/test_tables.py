"""One table gives the same examples in every format and layout, or an error that locates it."""

import gzip
import json
import sys
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nexus_bench.errors import InputError
from nexus_bench.workloads.files.discovery import build_listing
from nexus_bench.workloads.files.tables import json_rows
from nexus_bench.workloads.files.tables.reader import read_examples
from nexus_bench.workloads.files.tokenizers import HuggingFaceTokenizer
from tests.nexus_bench.workloads.table_samples import (
    PLAIN_SUFFIXES,
    SUFFIXES,
    read_scored_text,
    read_splits,
    write_table,
)
from tests.support.cli import load_records, run_cli
from tests.support.data_samples import (
    create_tiny_tokenizer,
    generate_chats,
    load_settings,
    prepare_workload,
)

CELLS = ["007", "NA", "null", "1e5", "2024-01-02", "true", " a ", 'a "b", c;\td', "a\n\nb", "é😀"]
PAIRS = [{"prompt": "Q1", "completion": "A, 1"}, {"prompt": "Q\n2", "completion": " A;2"}]
SCORED_PAIRS = ["Q1<A, 1>", "Q\n2< A;2>"]


def build_turn(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_cells_stay_verbatim_in_every_format(tmp_path, suffix):
    rows = [{"id": i, "prompt": cell, "completion": cell} for i, cell in enumerate(CELLS)]
    write_table(tmp_path / f"a{suffix}", rows)
    assert read_scored_text(tmp_path, f"a{suffix}") == [f"{cell}<{cell}>" for cell in CELLS]


@pytest.mark.parametrize("suffix", PLAIN_SUFFIXES)
def test_integers_give_their_digits_in_every_format(tmp_path, suffix):
    rows = [{"prompt": "6 x 7", "completion": 42}, {"prompt": "1 - 1", "completion": 0}]
    write_table(tmp_path / f"a{suffix}", rows)
    assert read_scored_text(tmp_path, f"a{suffix}") == ["6 x 7<42>", "1 - 1<0>"]


@pytest.mark.parametrize(
    "content",
    [
        "question\tanswer\r\n" + 'Why?\t"One\nTwo"\r\n' * 999,
        "question,answer\nWhy?,So.\nHow?,Thus.\n",
        '{"question": "Why?", "answer": "So."}\n' * 2,
        '[\n {"question": "Why?", "answer": "So."}\n]',
    ],
    ids=["tsv", "csv", "lines", "array"],
)
def test_a_text_file_with_unknown_columns_is_not_raw_text(tmp_path, content):
    (tmp_path / "a.txt").write_bytes(content.encode())
    with pytest.raises(InputError, match='has "question", "answer"'):
        read_scored_text(tmp_path, "a.txt")


@pytest.mark.parametrize(
    "content", ["Yes,no\nand so on\nor,not\n", "A, b\nc, d\ne, f\n", "{a}\n{b}"]
)
def test_prose_with_delimiters_stays_text(tmp_path, content):
    (path := tmp_path / "a.txt").write_text(content)
    assert build_listing([path], path, expects_table=False).kind == "text"


def test_every_format_gives_the_same_tokens_and_split(tmp_path):
    turn = build_turn("x", "y")
    rows = [
        *generate_chats(30),
        {"text": "plain text"},
        {"messages": turn, "system": "Be brief."},
        {"messages": [turn[0], turn[1] | {"weight": 0}, *turn]},
        {"prompt": "no answer", "completion": ""},
        {"instruction": "Add", "input": "", "output": "2"},
    ]
    digests = {
        prepare_workload(
            tmp_path, data=write_table(tmp_path / f"a{suffix}", rows), seq_len=64
        ).corpus.digest
        for suffix in PLAIN_SUFFIXES
    }
    assert len(digests) == 1


_TEXTS = st.text(st.sampled_from('ab"\\,;|\t\n []{}:é\u2028\x85😀'), max_size=8).map("x{}".format)


@given(st.lists(st.tuples(_TEXTS, _TEXTS), min_size=1, max_size=4), st.sampled_from(SUFFIXES))
def test_generated_tables_round_trip_in_every_format(tmp_path_factory, pairs, suffix):
    rows = [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
    path = write_table(tmp_path_factory.getbasetemp() / f"generated{suffix}", rows)
    assert read_scored_text(path.parent, path.name) == [f"{p}<{c}>" for p, c in pairs]


_JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.floats(allow_nan=False) | st.integers() | _TEXTS,
    lambda values: st.lists(values, max_size=3) | st.dictionaries(_TEXTS, values, max_size=3),
    max_leaves=6,
)


@given(st.lists(st.dictionaries(_TEXTS, _JSON_VALUES, max_size=3), max_size=4), st.integers(1, 40))
def test_json_array_is_independent_of_chunk_boundaries(tmp_path_factory, rows, chunk_length):
    path = tmp_path_factory.getbasetemp() / "array.json"
    path.write_text(json.dumps(rows, indent=1 if chunk_length % 2 else None))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_CHUNK_LENGTH", chunk_length)
        assert [row.values for row in json_rows.read_json_rows(path)] == rows


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", '\ufeffprompt,completion\r\nQ1,"A, 1"\r\n"Q\r\n2", A;2\r\n'),
        ("a.csv", 'prompt;completion\nQ1;A, 1\n"Q\n2";" A;2"'),
        ("a.csv", 'sep=;\nprompt;completion\nQ1;A, 1\n"Q\n2";" A;2"\n'),
        ("A.CSV", ' Prompt , COMPLETION \nQ1,"A, 1"\n"Q\n2", A;2\n'),
        ("a.csv", 'prompt, completion\nQ1, "A, 1"\n"Q\n2", " A;2"\n'),
        ("a.csv", 'Export,,\n,,\nprompt,completion,\nQ1,"A, 1",\n\n,,\n"Q\n2", A;2,\n,,\n'),
        ("a.csv", ',completion,prompt\n0,"A, 1",Q1\n1, A;2,"Q\n2"\n'),
        ("a.csv", 'prompt,completion\nQ1,"A, 1"\n\ufeffprompt,completion\n"Q\n2", A;2\n'),
        ("a.txt", 'prompt\tcompletion\rQ1\tA, 1\r"Q\r2"\t A;2\r'),
        ("a.csv.txt", 'prompt,completion\nQ1,"A, 1"\n"Q\n2", A;2\n'),
        ("a.txt", "".join(json.dumps(row) + "\n" for row in PAIRS)),
        ("a.jsonl", "\ufeff\n" + json.dumps(PAIRS)),
    ],
)
def test_table_dialect_and_encoding_do_not_change_the_examples(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read_scored_text(tmp_path, name) == SCORED_PAIRS


def test_single_column_keeps_its_unquoted_commas(tmp_path):
    (tmp_path / "a.csv").write_text('text\none, two\n"three; four"\ntext\n')
    assert read_scored_text(tmp_path, "a.csv") == ["<one, two>", "<three; four>", "<text>"]


def test_prose_that_starts_with_column_names_is_text(tmp_path):
    (tmp_path / "a.txt").write_text("Text, images, sound\n" * 50)
    assert prepare_workload(tmp_path, data="a.txt").corpus.train[0].length == 900


def test_compressed_text_equals_plain_text(tmp_path):
    (tmp_path / "a.txt").write_text("some words\n" * 50)
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"some words\n" * 50))
    assert (
        len({prepare_workload(tmp_path, data=n).corpus.digest for n in ("a.txt", "a.txt.gz")}) == 1
    )


@pytest.mark.parametrize("suffix", [".json", ".csv", ".parquet"])
@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"instruction": "Add", "input": "1 + 1", "output": "2"}, None),
        ({"instruction": "Add\n\n1 + 1", "input": None, "output": "2"}, None),
        ({"q": "Add", "c": "1 + 1", "a": "2"}, {"instruction": "q", "input": "c", "output": "A"}),
        ({"dialog": build_turn("Add\n\n1 + 1", "2"), "text": "other"}, {"messages": "dialog"}),
        ({"instruction": "Add", "input": "1 + 1", "output": "2", "text": "# Add 1 + 1 # 2"}, None),
        ({"text": "<u>Add\n\n1 + 1<a>2", "messages": build_turn("Add\n\n1 + 1", "2")}, None),
        ({"prompt": "unused", "messages": build_turn("Add\n\n1 + 1", "2")}, None),
        (
            {
                "prompt": [{"role": "user", "content": "Add\n\n1 + 1"}],
                "completion": [{"role": "assistant", "content": "2"}],
            },
            None,
        ),
        (
            {
                "conversations": [
                    {"from": "human", "value": "Add\n\n1 + 1"},
                    {"from": "gpt", "value": "2"},
                ]
            },
            None,
        ),
    ],
)
def test_every_chat_layout_scores_only_the_answer(tmp_path, row, columns, suffix):
    write_table(tmp_path / f"a{suffix}", [row])
    scored = read_scored_text(tmp_path, {"name": f"a{suffix}", "columns": columns})
    assert scored == ["user: Add\n\n1 + 1\nassistant: <2>\n"]


def test_layout_extensions_equal_their_openai_form(tmp_path):
    call = {"name": "add", "arguments": {"a": 1}}
    question, answer = build_turn("q", "a")
    tool_messages = [
        {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": "1"},
    ]
    turns = {"human": "q", "function_call": json.dumps(call), "observation": "1", "gpt": "a"}
    rows = [
        {"conversations": [{"from": role, "value": value} for role, value in turns.items()]},
        {"system": "s", "history": [["q", "a"]], "instruction": "q", "output": "a"},
        {"messages": repr([question, answer])},
        {"messages": {"role": ["user", "assistant"], "content": ["q", "a"]}},
    ]
    expected = [
        [question, *tool_messages, answer],
        [{"role": "system", "content": "s"}, question, answer, question, answer],
        [question, answer],
        [question, answer],
    ]
    write_table(tmp_path / "a.jsonl", rows)
    write_table(tmp_path / "b.jsonl", [{"messages": messages} for messages in expected])
    tokenizer = HuggingFaceTokenizer(create_tiny_tokenizer())
    actual, expected = (read_splits(tmp_path, name, tokenizer) for name in ("a.jsonl", "b.jsonl"))
    assert actual == expected


def test_tool_arguments_gain_no_null_fields_from_the_schema(tmp_path):
    def build_row(arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        return {"messages": [build_turn("q", "")[0], {"role": "assistant", "tool_calls": [call]}]}

    rows = [build_row({"city": "Oslo"}), build_row({"days": 3})]
    tokenizer = HuggingFaceTokenizer(create_tiny_tokenizer())
    expected, actual = (
        read_splits(tmp_path, write_table(tmp_path / name, rows), tokenizer)[0]
        for name in ("a.jsonl", "a.parquet")
    )
    assert actual == expected
    assert '{"city": "Oslo"}' in actual[0].text


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_label_is_scored_only_if_columns_names_it(tmp_path, suffix):
    name = write_table(tmp_path / f"a{suffix}", [{"text": "Dull.", "label": 0}]).name
    assert read_scored_text(tmp_path, name) == ["<Dull.>"]
    assert read_scored_text(tmp_path, {"name": name, "columns": {"label": "label"}}) == [
        "Dull.\n<0>"
    ]


def test_columns_are_part_of_the_cache_key(tmp_path):
    write_table(tmp_path / "a.csv", [{"q": f"q{n}", "a": f"a{n}"} for n in range(99)])
    options = [{"name": "a.csv", "columns": {"text": name}} for name in "qa"]
    assert len({prepare_workload(tmp_path, data=data).corpus.digest for data in options}) == 2


@pytest.mark.parametrize("suffix", PLAIN_SUFFIXES)
@pytest.mark.parametrize(
    ("names", "columns", "message"),
    [
        (["question", "answer"], None, 'has "question", "answer". Map other names'),
        (
            ["text", "prompt", "completion"],
            None,
            '"text", "prompt", "completion" are ambiguous. Set `columns: {text: text}` or',
        ),
        (["text", "Text"], None, '"text", "Text" are ambiguous'),
        (["q", "a"], {"text": "b"}, 'takes text from "b", but the columns are "q", "a"'),
    ],
)
def test_unusable_columns_are_listed(tmp_path, suffix, names, columns, message):
    write_table(tmp_path / f"a{suffix}", [dict.fromkeys(names, "x")])
    with pytest.raises(InputError, match=message):
        read_splits(tmp_path, {"name": f"a{suffix}", "columns": columns})


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"question": "prompt"}, '"question" is not a field'),
        ({"text": "a", "prompt": "b"}, "text and prompt belong to different layouts"),
        ("text", "write {FIELD: COLUMN}"),
    ],
)
def test_invalid_columns_option_is_refused_with_the_matrix(tmp_path, columns, message):
    write_table(tmp_path / "a.csv", PAIRS)
    with pytest.raises(InputError, match=f"cell.yaml:1: .*{message}"):
        load_settings(tmp_path, data={"name": "a.csv", "columns": columns})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b'prompt,completion\n"a\nb",c\nd,e,f\n', "a.csv:4: the row has 3 cells"),
        ("a.csv", b"prompt,completion\na,b\nc\n", "a.csv:3: the row has 1 cell,"),
        ("a.csv", b'prompt,completion\na,b\nc,"d\ne,f\n', "a.csv:3: this is not CSV"),
        ("a.csv", b"text,text\na,b\n", 'a.csv:1: 2 columns are named "text"'),
        ("a.csv", b"kind,body\ntext,a\n", 'a.csv:2: it needs .* has "kind", "body"'),
        ("a.csv", b'id,body\n1,"a\ntext\nb"\n', 'a.csv:2: it needs .* has "id", "body"'),
        ("a.csv", b"text\na\ncaf\xe9\n", "a.csv:3 is not UTF-8"),
        ("a.csv", "text\na\n".encode("utf-16-le"), "a.csv:1 is not UTF-8"),
        ("a.csv", b"id,messages\n1,[{]\n", 'a.csv:2: "messages" is not JSON'),
        ("a.csv", b"prompt,completion\n", "too short for one batch"),
        ("a.json", b'[\n{"text": "a"},\n{"text":\n"b" "c"}]', "a.json:4, row 2: this is not JSON"),
        ("a.json", b'[{"text": "a"},\n{"text": [1]}]', 'a.json:2, row 2: "text" must be text'),
        ("a.json", b'[{"text": "a"}', "a.json:1, row 2: .* not the end of the file"),
        ("a.json", b'[{"text": "a"}]\n[]', "a.json:2, row 2: the array is followed by more"),
        ("a.json", b'["a"]', "a.json:1, row 1: expected an object"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n')[:-9], "cannot be decompressed"),
        ("a.jsonl.zst", b"not compressed", "a.jsonl.zst cannot be decompressed"),
        ("a.parquet", b"PAR1\x15 cut short", "a.parquet cannot be read as Parquet"),
        ("a.arrow", b"", "a.arrow cannot be read as Arrow"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.xlsx", b"PK\3\4\0\xff", 'Save its sheet as "CSV UTF-8"'),
        ("a.csv.zip", b"PK\3\4\0\xff", "a.csv.zip is an archive"),
        ("a.bin.gz", gzip.compress(b"ab"), "a.bin.gz is compressed"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_bad_file_is_named_with_its_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        prepare_workload(tmp_path, data=name)


def test_bad_parquet_row_is_named_by_its_number(tmp_path):
    write_table(tmp_path / "a.parquet", [*generate_chats(300), {"messages": [{"role": "nobody"}]}])
    with pytest.raises(InputError, match=r"a\.parquet, row 301: message 1 has the role"):
        read_splits(tmp_path, "a.parquet")


def test_unclosed_string_in_an_array_is_refused_at_the_row_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(json_rows, "MAX_ROW_LENGTH", 10**5)
    (tmp_path / "a.json").write_text('[{"text": "' + "a" * 10**6)
    with pytest.raises(InputError, match="row 1: the row is longer than 100,000 characters"):
        read_splits(tmp_path, "a.json")


def test_tables_in_a_text_directory_are_never_text(tmp_path):
    (tmp_path / "d").mkdir()
    (tmp_path / "d/book.txt").write_text("words " * 200)
    (tmp_path / "d/package.json").write_text('{\n  "name": "x"\n}\n')
    expected_digest = prepare_workload(tmp_path, data="d").corpus.digest
    for name in ("a.csv", "b.json"):
        write_table(tmp_path / "d" / name, PAIRS)
    prepared = prepare_workload(tmp_path, data="d")
    assert prepared.corpus.digest == expected_digest
    assert prepared.notes == ("Excluded as tables among text: 2 files, such as a.csv.",)
    write_table(tmp_path / "d/a.csv", PAIRS * 100)
    with pytest.raises(InputError, match=r"mixes .*table \(a.csv\)"):
        prepare_workload(tmp_path, data="d")


def test_only_parquet_and_arrow_need_pyarrow(tmp_path, monkeypatch):
    paths = [write_table(tmp_path / f"a{s}", PAIRS) for s in (".jsonl.gz", ".json", ".csv")]
    write_table(tmp_path / "a.parquet", PAIRS)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert [read_scored_text(tmp_path, path) for path in paths] == [SCORED_PAIRS] * 3
    with pytest.raises(InputError, match="from the data extra: pip install pyarrow"):
        read_splits(tmp_path, "a.parquet")


@pytest.mark.parametrize("suffix", [".json", ".csv", ".jsonl.gz", ".parquet"])
def test_reading_keeps_less_than_half_of_the_table_in_memory(tmp_path, suffix):
    row_count, row_length = 8000, 2000
    rows = [{"text": f"{index:0{row_length}}"} for index in range(row_count)]
    path = tmp_path / f"a{suffix}"
    if suffix == ".parquet":  # one row group, as the worst case
        pq.write_table(pa.Table.from_pylist(rows), path, compression="none", write_batch_size=64)
    else:
        write_table(path, rows)
    examples = read_examples(build_listing([path], path, False), None, None)
    arrow_bytes = pa.total_allocated_bytes()
    tracemalloc.start()
    arrow_peak_bytes = max(pa.total_allocated_bytes() - arrow_bytes for _ in examples)
    python_peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert arrow_peak_bytes + python_peak_bytes < row_count * row_length / 2


@pytest.mark.slow
def test_command_line_trains_on_mapped_columns(tmp_path):
    write_table(tmp_path / "a.parquet", [{"q": f"{n} + 1?", "a": n + 1} for n in range(200)])
    data = {"name": "a.parquet", "columns": {"prompt": "q", "completion": "a"}}
    base = {"data": data, "model": {"layers": 1, "width": 16, "heads": 2}, "device": "cpu"}
    base |= {"steps": 2, "seq_len": 16, "batch_size": 2}
    matrix = {"base": base, "measure": ["convergence"], "seeds": 1}
    (tmp_path / "m.yaml").write_text(json.dumps(matrix))
    result = run_cli("run", "m.yaml")
    assert result.exit_code == 0, result.output
    (record,) = load_records(tmp_path / "results/m").values()
    assert record["settings"]["data"]["columns"] == data["columns"]
