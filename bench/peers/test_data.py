"""Data preparation: its scaling with the data size, and its speed relative to transformers."""

import json
import shutil

import pytest
import torch
from transformers import AutoTokenizer

from nexus_bench.workloads.data.batching import Batcher
from nexus_bench.workloads.data.builtin_text import load_python_stdlib
from tests.support.data_samples import prepare_workload, write_lines

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRANSFORMERS_PEER = {
    "package": "transformers",
    "at_most": 1.5,
    "cause": "Both sides spend most of their time in the same Rust tokenizer. Ours also checks, "
    "hashes, packs and stores what it gets, and then never tokenizes it again",
}
# The tokenizer's template with the generation blocks that transformers needs for a loss mask.
MASK_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
)


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    """Prepare data with an empty cache. As for the peer, the tokenizer is already loaded."""
    from nexus_bench.workloads.models import huggingface

    loaded = huggingface.load_tokenizer(TOKENIZER, TOKENIZER)
    monkeypatch.setattr(huggingface, "load_tokenizer", lambda *_: loaded)
    monkeypatch.setenv("NEXUS_BENCH_CACHE", str(tmp_path / "cache"))

    def prepare_uncached(name):
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        data = {"name": name, "tokenizer": f"hf:{TOKENIZER}"}
        return prepare_workload(tmp_path, data=data, model={"vocab_size": 2**16}, seq_len=512)

    return prepare_uncached


def get_source_text(character_count):
    text = load_python_stdlib().train.decode(errors="replace")
    return (text * (character_count // len(text) + 1))[:character_count]


def write_chats(file, count):
    """Write chats with a system message and three turns, of 150 characters per message."""
    text, roles = get_source_text(count * 7 * 150), ["system", *["user", "assistant"] * 3]
    contents = (text[start : start + 150] for start in range(0, len(text), 150))
    chats = ([{"role": role, "content": next(contents)} for role in roles] for _ in range(count))
    return write_lines(file, [{"messages": messages} for messages in chats])


def test_ten_gigabytes_of_tokens(time_interleaved, compare, tmp_path):
    for name, size in (("large.bin", 10**10), ("small.bin", 10**7)):
        with (tmp_path / name).open("wb") as file:
            file.truncate(size)

    def load_first_batch(name):
        examples = prepare_workload(tmp_path, data=name, seq_len=1024).corpus.load_examples(
            "train", 1024
        )
        next(Batcher(16, 1, 0, 1, torch.device("cpu")).create_training_iterator(examples, seed=0))

    times = time_interleaved(
        lambda: load_first_batch("large.bin"), lambda: load_first_batch("small.bin"), rounds=9
    )
    compare(
        "A token file's first batch",
        "10 GB, sparse, digest cached",
        *times,
        "a file of 10 MB",
        at_most=2,
    )


def test_ten_times_the_text(time_interleaved, compare, tmp_path, prepare):
    (tmp_path / "short.txt").write_text(get_source_text(10**6), "utf-8")
    (tmp_path / "long.txt").write_text(get_source_text(10**6) * 10, "utf-8")
    times = time_interleaved(lambda: prepare("long.txt"), lambda: prepare("short.txt"), rounds=3)
    compare("Preparing text", "10 MB", *times, "a tenth of it", at_most=10)


def test_ten_times_the_chats(time_interleaved, compare, tmp_path, prepare):
    short = write_chats(tmp_path / "short.jsonl", 500).read_bytes()
    (tmp_path / "long.jsonl").write_bytes(short * 10)
    times = time_interleaved(
        lambda: prepare("long.jsonl"), lambda: prepare("short.jsonl"), rounds=3
    )
    compare("Preparing chats", "5,000 chats", *times, "a tenth of them", at_most=10)


def test_ten_times_the_turns(time_interleaved, compare, tmp_path, prepare):
    text = get_source_text(2 * 500 * 150)
    messages = [
        {"role": ("user", "assistant")[index % 2], "content": text[index * 150 :][:150]}
        for index in range(2 * 500)
    ]
    for name, turn_count in (("short.jsonl", 50), ("long.jsonl", 500)):
        rows = [{"system": str(i), "messages": messages[: 2 * turn_count]} for i in range(20)]
        write_lines(tmp_path / name, rows)
    times = time_interleaved(
        lambda: prepare("long.jsonl"), lambda: prepare("short.jsonl"), rounds=3
    )
    compare("Preparing chats", "20 chats of 500 turns", *times, "a tenth of the turns", at_most=10)


def test_text_beside_transformers(time_interleaved, compare, tmp_path, prepare):
    """In batches of a thousand paragraphs, as the `map` of Hugging Face's datasets calls it."""
    (tmp_path / "a.txt").write_text(get_source_text(4 * 10**6), "utf-8")
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)

    def run_transformers():
        paragraphs = (tmp_path / "a.txt").read_text("utf-8").split("\n\n")
        for start in range(0, len(paragraphs), 1000):
            tokenizer(paragraphs[start : start + 1000], return_attention_mask=False, verbose=False)

    times = time_interleaved(lambda: prepare("a.txt"), run_transformers, rounds=3)
    compare("Preparing text", "4 MB", *times, "a batched tokenizer", **TRANSFORMERS_PEER)


def test_chats_beside_transformers(time_interleaved, compare, tmp_path, prepare):
    file = write_chats(tmp_path / "a.jsonl", 2000)
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)

    def run_transformers():
        chats = [json.loads(line)["messages"] for line in file.read_bytes().splitlines()]
        for start in range(0, len(chats), 1000):
            tokenizer.apply_chat_template(
                chats[start : start + 1000],
                chat_template=MASK_TEMPLATE,
                return_assistant_tokens_mask=True,
            )

    times = time_interleaved(lambda: prepare("a.jsonl"), run_transformers, rounds=5)
    peer = "apply_chat_template with its assistant mask"
    compare("Preparing chats", "2,000 chats", *times, peer, **TRANSFORMERS_PEER)
