"""Text and token files."""

import os
import tracemalloc

import numpy as np
import psutil
import pytest
import torch

from nexus_bench.errors import InputError
from nexus_bench.workloads import file_digest
from nexus_bench.workloads.cache import (
    MAX_UNUSED_SECONDS,
    get_cache_directory,
    get_or_create_entry,
    lock_entry,
)
from nexus_bench.workloads.data.batching import Batcher
from nexus_bench.workloads.data.builtin_text import load_python_stdlib
from nexus_bench.workloads.files import corpus, text_reader, token_cache
from nexus_bench.workloads.files.tokenizers import HuggingFaceTokenizer
from tests.support.data_samples import (
    WORDS,
    create_tiny_tokenizer,
    prepare_workload,
    read_all_examples,
    write_lines,
)

TEXT = "".join(f"line {n}: naïve {WORDS[n % 10]}\n" + "\n" * (n % 7 == 0) for n in range(300))
LARGE_VOCABULARY = {"vocab_size": 5000}


def read_token_stream(prepared, split):
    inputs, targets = read_all_examples(prepared.corpus, split, 16)
    assert (inputs.ravel()[1:] == targets.ravel()[:-1]).all()
    return [*inputs.ravel().tolist(), targets[-1, -1]]


def write_tokens(file, tokens, dtype=np.uint16):
    file.parent.mkdir(exist_ok=True)
    np.asarray(tokens, dtype).tofile(file)


def test_text_is_tokenized_as_bytes_and_its_tail_is_the_validation_set(tmp_path):
    (tmp_path / "a.txt").write_text(TEXT, "utf-8")
    prepared, raw = prepare_workload(tmp_path, data="a.txt"), TEXT.encode()
    cut = len(raw) - round(len(raw) / 10)
    for split, expected in (("train", raw[:cut]), ("validation", raw[cut:])):
        actual = bytes(read_token_stream(prepared, split))
        assert expected.startswith(actual)
        assert len(actual) > len(expected) - 16


@pytest.mark.parametrize("text", [TEXT.rstrip(), "\n" * 9000 + TEXT + "\n" * 9000], ids=len)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n")])
def test_line_endings_and_byte_order_mark_do_not_change_the_tokens(
    tmp_path, text, encoding, newline
):
    (tmp_path / "a.txt").write_text(TEXT, "utf-8")
    (tmp_path / "b.txt").write_text(text, encoding, newline=newline)
    clean, other = (prepare_workload(tmp_path, data=name) for name in ("a.txt", "b.txt"))
    assert clean.corpus.digest == other.corpus.digest
    assert read_token_stream(clean, "train") == read_token_stream(other, "train")


def test_chunked_text_has_the_same_tokens_as_the_full_text(tmp_path, monkeypatch):
    monkeypatch.setattr(text_reader, "CHUNK_LENGTH", 50)
    monkeypatch.setattr(token_cache, "_BATCH_CHARACTER_COUNT", 500)
    text, tokenizer = TEXT + "red\n" * 100, create_tiny_tokenizer()
    (tmp_path / "a.txt").write_text(text, "utf-8")
    chunks = list(text_reader.read_document(tmp_path / "a.txt"))
    assert max(map(len, chunks)) <= 101
    stored = token_cache.tokenize_documents("chunks", [chunks], HuggingFaceTokenizer(tokenizer))
    assert stored.memory_map("tokens").tolist() == [*tokenizer.encode(text), tokenizer.eos_token_id]


def test_text_is_tokenized_once_until_it_or_its_cache_changes(tmp_path, monkeypatch):
    reads = []

    def count_reads(file):
        reads.append(file)
        yield from text_reader.read_document(file)

    monkeypatch.setattr(corpus, "read_document", count_reads)
    file = tmp_path / "a.txt"
    file.write_text("once " + TEXT, "utf-8")
    first, second = (prepare_workload(tmp_path, data="a.txt").corpus for _ in range(2))
    assert (len(reads), first.digest) == (1, second.digest)

    os.truncate(first.train[0].file, 100)
    assert prepare_workload(tmp_path, data="a.txt").corpus.digest == first.digest
    assert len(reads) == 2

    before = file.stat()
    file.write_text("more " + TEXT, "utf-8")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert prepare_workload(tmp_path, data="a.txt").corpus.digest != first.digest


def test_failed_tokenization_leaves_no_cache_entry(tmp_path, monkeypatch):
    monkeypatch.setenv("NEXUS_BENCH_CACHE", str(tmp_path / "cache"))
    (tmp_path / "a.txt").write_bytes(TEXT.encode() + b"\xe9")
    with pytest.raises(InputError):
        prepare_workload(tmp_path, data="a.txt")
    assert [
        p for p in get_cache_directory().rglob("*") if p.is_file() and p.suffix != ".lock"
    ] == []
    monkeypatch.setenv("NEXUS_BENCH_CACHE", str(tmp_path / "a.txt"))
    with pytest.raises(InputError, match="Set NEXUS_BENCH_CACHE"):
        prepare_workload(tmp_path, data="a.txt")


def test_only_expired_cache_entries_are_evicted(tmp_path, monkeypatch):
    monkeypatch.setenv("NEXUS_BENCH_CACHE", str(tmp_path))
    old, used, locked, recent, new = (f"kind/{letter * 16}" for letter in "abcde")

    def create_entry(name):
        return get_or_create_entry(name, lambda directory: (directory / "file").touch())

    def backdate_entry(directory, seconds):
        os.utime(directory, (directory.stat().st_mtime - seconds,) * 2)

    for name in (old, used, locked, recent):
        create_entry(name)
    (tmp_path / "kind/mine").mkdir()
    with lock_entry(locked):
        for name in (old, used, locked, "kind/mine"):
            backdate_entry(tmp_path / name, MAX_UNUSED_SECONDS + 60)
        backdate_entry(tmp_path / recent, MAX_UNUSED_SECONDS - 60)
        get_or_create_entry(used, lambda directory: pytest.fail("the entry is cached"))
        create_entry(new)
    remaining = {f"kind/{path.name}" for path in tmp_path.glob("kind/*") if path.is_dir()}
    assert remaining == {used, locked, recent, new, "kind/mine"}


def test_json_suffix_accepts_json_lines(tmp_path):
    (tmp_path / "d").mkdir()
    for name, letter in (("train", "a"), ("val", "b")):
        write_lines(tmp_path / f"d/{name}.json", [{"text": letter * n} for n in range(2, 12)])
    for data, letters in (("d", b"a"), ("d/*.json", b"ab")):
        targets = read_all_examples(prepare_workload(tmp_path, data=data).corpus, "train", 16)[1]
        assert set(targets[targets >= 0].tolist()) == set(letters)


def test_directory_expands_to_its_text_files(tmp_path):
    contents = {"a.md": "a", "sub/train.py": "b", "sub/c.md": "c", ".git/x": "x", "p.png": "y\0"}
    for name, text in contents.items():
        (tmp_path / "d[1]" / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / "d[1]" / name).write_text(text * 200)

    def read_letters(prepared):
        return set(
            bytes(
                read_token_stream(prepared, "train") + read_token_stream(prepared, "validation")
            ).decode()
        )

    prepared = prepare_workload(tmp_path, data="d[1]")
    assert read_letters(prepared) == set("abc\n")
    assert prepared.notes == ("Excluded as not UTF-8 text: 1 file, such as p.png.",)
    assert read_letters(prepare_workload(tmp_path, data="d[1]/**/*.md")) == set("ac\n")
    separate = prepare_workload(tmp_path, data={"name": "d[1]", "validation": "d[1]/a.md"})
    assert set(read_token_stream(separate, "train")) == set(b"bc\n")
    assert set(read_token_stream(separate, "validation")) == set(b"a")


def test_nanogpt_directory_provides_both_splits(tmp_path):
    write_tokens(tmp_path / "d/train.bin", range(4001))
    write_tokens(tmp_path / "d/val.bin", range(4100, 4261))
    for name in ("input.txt", "prepare.py", "meta.pkl", "readme.md"):
        (tmp_path / "d" / name).write_text("x")
    prepared = prepare_workload(tmp_path, data="d", model=LARGE_VOCABULARY)
    assert read_token_stream(prepared, "train") == list(range(4001))
    assert read_token_stream(prepared, "validation") == list(range(4100, 4261))


def test_every_token_file_format_gives_the_same_tokens(tmp_path):
    tokens = np.arange(3200)
    write_tokens(tmp_path / "a.bin", tokens)
    write_tokens(tmp_path / "uint32.bin", tokens, np.uint32)
    np.save(tmp_path / "a.npy", tokens)
    header = np.array([20240520, 1, len(tokens), *[0] * 253], np.int32)
    (tmp_path / "llmc.bin").write_bytes(header.tobytes() + tokens.astype(np.uint16).tobytes())
    for data in ("a.bin", {"name": "uint32.bin", "dtype": "uint32"}, "a.npy", "llmc.bin"):
        prepared = prepare_workload(tmp_path, data=data, model=LARGE_VOCABULARY)
        assert read_token_stream(prepared, "train") == list(range(2865))
        assert read_token_stream(prepared, "validation") == list(range(2880, 3185))


def test_no_window_spans_two_shards(tmp_path):
    for shard in range(3):
        write_tokens(tmp_path / f"d/{shard}.bin", range(1000 * shard, 1000 * shard + 170))
    sharded = prepare_workload(tmp_path, data="d", model=LARGE_VOCABULARY).corpus
    (inputs, targets), validation = (
        read_all_examples(sharded, s, 16) for s in ("train", "validation")
    )
    assert (targets == inputs + 1).all()
    assert set(inputs[:, 0] // 1000) == {0, 1, 2}
    assert targets.max() < validation[0].min()


LARGE_FILE_BYTES = 3 * 10**8


@pytest.fixture
def large_token_file(tmp_path, monkeypatch):
    monkeypatch.setattr(file_digest, "TIMESTAMP_GRANULARITY_NS", 0)
    monkeypatch.setattr(file_digest, "_is_on_tmpfs", lambda status: False)  # tmp_path may be
    with (tmp_path / "big.bin").open("wb") as file:
        file.truncate(LARGE_FILE_BYTES)
    yield tmp_path / "big.bin"
    (tmp_path / "big.bin").unlink()


def test_large_token_file_is_read_once_and_stays_out_of_memory(tmp_path, large_token_file):
    process = psutil.Process()
    prepare_workload(tmp_path, data="big.bin", seq_len=4)
    read_bytes, resident_bytes = process.io_counters().read_chars, process.memory_info().rss
    tracemalloc.start()
    examples = prepare_workload(tmp_path, data="big.bin", seq_len=4).corpus.load_examples(
        "train", 4
    )
    batches = Batcher(16, 1, 0, 1, torch.device("cpu")).create_training_iterator(examples, seed=0)
    batches.load_state_dict({"batches": 10**7})
    for _ in range(100):
        next(batches)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(examples) == (LARGE_FILE_BYTES // 2 * 9 // 10 - 1) // 4
    assert peak < 4 * 2**20
    assert process.io_counters().read_chars - read_bytes < 20 * 2**20
    assert process.memory_info().rss - resident_bytes < 20 * 2**20


def test_large_token_file_is_identified_by_content(tmp_path, large_token_file):
    before, status = prepare_workload(tmp_path, data="big.bin").corpus, large_token_file.stat()
    large_token_file.touch()
    assert prepare_workload(tmp_path, data="big.bin").corpus.digest == before.digest

    def write_token(token):
        with large_token_file.open("r+b") as file:
            os.pwrite(file.fileno(), np.uint16(token).tobytes(), 2 * (16 * 10**5 + 3))
        os.utime(large_token_file, ns=(status.st_atime_ns, status.st_mtime_ns))

    write_token(7)
    assert prepare_workload(tmp_path, data="big.bin").corpus.digest != before.digest
    with pytest.raises(InputError, match="changed during the sweep"):
        before.load_examples("train", 16).get_batch(np.array([0]))
    write_token(300)
    with pytest.raises(InputError, match="token 300, outside the vocabulary"):
        prepare_workload(tmp_path, data="big.bin")


def test_python_stdlib_uses_the_model_tokenizer(tmp_path, llama, monkeypatch):
    text = load_python_stdlib()
    short = type(text)(text.train[:5000], text.validation[:5000], b"")
    monkeypatch.setattr("nexus_bench.workloads.data.builtin_text.load_python_stdlib", lambda: short)
    tokens = read_token_stream(prepare_workload(tmp_path, model=llama), "train")
    assert tokens == create_tiny_tokenizer().encode(short.train.decode())[: len(tokens)]


@pytest.mark.parametrize(
    ("files", "data", "message"),
    [
        ({"a.txt": b""}, "b.txt", r'cell.yaml:1: .*there is no .*b.txt.* Did you mean "a.txt"'),
        ({"a.txt": b""}, {"name": "a.txt", "validation": "v.txt"}, "there is no .*v.txt"),
        ({"a.txt": b""}, "a.txt", "too short for one batch of 2: it trains on 0 sequences of 16"),
        ({"a.txt": b"x" * 30}, "a.txt", "too short for one batch of 2: it trains on 1 sequence "),
        ({"a.txt": b"x" * 100}, "a.txt", "has no validation sequence"),
        ({"a.txt": b"ok\n" * 9 + b"caf\xe9"}, "a.txt", "a.txt:10 is not UTF-8"),
        ({"a.txt": TEXT.encode("utf-16-le")}, "a.txt", "a.txt:1 is not UTF-8"),
        ({"a.txt": b"x"}, {"name": "a.txt", "validation": "a.txt"}, "matches the training data"),
        ({"a.txt": b"x", "b.txt": b"x"}, {"name": "a.txt", "validation": "b.txt"}, "is a copy"),
        ({"a.txt": b"x", "b.bin": b"xx"}, {"name": "a.txt", "validation": "b.bin"}, "is tokens"),
        ({"a.txt": b"x"}, {"name": "a.txt", "tokenizer": "gpt2"}, "as hf:gpt2"),
        ({"d/a.txt": b"x", "d/b.bin": b"xx"}, "d", r"mixes .*tokens \(b.bin\)"),
        (
            dict.fromkeys(["d/night_train.txt", "d/test.txt", "d/other.txt"], b"x"),
            "d",
            "night_train.txt is named as a split, but other.txt is not",
        ),
        ({"d/.hidden": b"x"}, "d", "contains no text"),
        ({"a.bin": b"abc"}, "a.bin", "3 bytes, which is not a whole number of uint16"),
        ({"a.bin": np.arange(200, dtype="<u4").tobytes()}, "a.bin", "wider than 16 bits"),
        ({"a.npy": b"not an array"}, "a.npy", "not a complete numeric NumPy array"),
        (
            {"a.bin": np.arange(257, dtype="<u2").tobytes()},
            "a.bin",
            'token 256, outside the vocabulary of model "gpt-tiny".* `vocab_size: 257`',
        ),
    ],
)
def test_invalid_data_file_raises_an_input_error(tmp_path, files, data, message):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        prepare_workload(tmp_path, data=data)
