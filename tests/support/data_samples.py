"""Generates small data files and a tiny Hugging Face model for tests."""

import json
import random

import numpy as np
import torch

from nexus_bench.harness.preflight.prepare import prepare_inputs
from nexus_bench.spec.matrix import load_matrix
from nexus_bench.spec.workload_key import WorkloadKey

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = ["red", "green", "blue", "amber", "violet", "teal", "olive", "coral", "ivory", "slate"]


def generate_chats(count, seed=0):
    """Generate chats of one to three turns. Each answer reverses the words of its question."""
    rng = random.Random(seed)

    def generate_turn():
        words = rng.choices(WORDS, k=rng.randint(2, 5))
        question, answer = " ".join(words), " ".join(reversed(words))
        return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]

    turns = ([m for _ in range(rng.randint(1, 3)) for m in generate_turn()] for _ in range(count))
    return [{"messages": messages} for messages in turns]


def write_lines(file, records):
    file.write_text("".join(json.dumps(r, ensure_ascii=False) + "\n" for r in records), "utf-8")
    return file


def create_tiny_tokenizer(template=CHATML):
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    backend = ByteLevelBPETokenizer()
    texts = [f"{word} {word}\n\n" for word in (*WORDS, "user", "assistant")] * 2
    special = ["<|im_start|>", "<|im_end|>"]
    backend.train_from_iterator(texts, 384, special_tokens=special, show_progress=False)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend._tokenizer, eos_token="<|im_end|>", chat_template=template
    )


def save_tiny_model(directory, model_type="llama", template=CHATML, **options):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 64, "max_position_embeddings": 128, "vocab_size": 384}
    config = AutoConfig.for_model(model_type, bos_token_id=0, eos_token_id=1, **sizes | options)
    torch.manual_seed(7)
    AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    create_tiny_tokenizer(template).save_pretrained(directory)
    return directory


def load_settings(directory, **settings):
    base = {"batch_size": 2, "seq_len": 16, "device": "cpu"} | settings
    (directory / "cell.yaml").write_text(json.dumps({"base": base}, default=str))
    return load_matrix(directory / "cell.yaml").cells[0].settings


def prepare_workload(directory, **settings):
    return prepare_inputs(WorkloadKey.from_settings(load_settings(directory, **settings)))


def read_all_examples(corpus, split, seq_len):
    examples = corpus.load_examples(split, seq_len)
    return examples.get_batch(np.arange(len(examples)))


def unpack_examples(corpus, split, seq_len):
    """Return the inputs and targets of each example, including any padding."""
    inputs, targets = read_all_examples(corpus, split, seq_len)
    if isinstance(inputs, dict):
        starts = np.flatnonzero(inputs["position_ids"].ravel() == 0)[1:]
        inputs, targets = (np.split(x.ravel(), starts) for x in (inputs["input_ids"], targets))
    return [(x, y) for x, y in zip(inputs, targets, strict=True) if (y >= 0).any()]
