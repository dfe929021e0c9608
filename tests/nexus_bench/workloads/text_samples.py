"""Tiny encoders and encoder-decoders with random weights, and tables for them."""

import csv
import random

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.support.data_samples import WORDS

_BERT_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_BERT_SIZES |= {"intermediate_size": 32, "max_position_embeddings": 66}
_BART_SIZES = {"d_model": 32, "max_position_embeddings": 66, "decoder_start_token_id": 2}
for _stack in ("encoder", "decoder"):
    _BART_SIZES |= {f"{_stack}_layers": 2, f"{_stack}_attention_heads": 2, f"{_stack}_ffn_dim": 32}
SIZES = {
    "bert": _BERT_SIZES,
    "roberta": _BERT_SIZES,
    "big_bird": _BERT_SIZES,
    "convbert": _BERT_SIZES | {"embedding_size": 32},
    "distilbert": {"dim": 32, "n_layers": 2, "n_heads": 2, "hidden_dim": 32},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 2, "pad_token_id": None},
    "t5": {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    | {"decoder_start_token_id": 1},
    "bart": _BART_SIZES,
    "mbart": _BART_SIZES,
}


def save_text_tokenizer(directory, is_causal=False):
    """Save a tokenizer of `WORDS`. A causal one has no padding token, and adds no tokens."""
    vocabulary = {w: index for index, w in enumerate(["<s>", "<pad>", "</s>", "<unk>", *WORDS])}
    backend = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"eos_token": "</s>", "unk_token": "<unk>"}
    if not is_causal:
        special["pad_token"] = "<pad>"
        backend.post_processor = processors.TemplateProcessing(
            "<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 2)]
        )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)
    tokenizer.save_pretrained(directory)


def save_text_model(directory, model_type, head="MaskedLM", **options):
    """Save a model with the head of `AutoModelFor<head>`, and its tokenizer."""
    save_text_tokenizer(directory, is_causal=model_type == "gpt2")
    ids = {"vocab_size": 16, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(model_type, **ids | SIZES[model_type] | options)
    torch.manual_seed(7)
    getattr(transformers, f"AutoModelFor{head}").from_config(config).save_pretrained(directory)
    return f"hf:{directory}"


def generate_texts(count, seed=0):
    """Generate distinct texts of 3 to 12 words."""
    rng, texts = random.Random(seed), {}
    while len(texts) < count:
        texts[" ".join(rng.choices(WORDS, k=rng.randint(3, 12)))] = None
    return list(texts)


def generate_reviews(count, labels=("bad", "good"), seed=0):
    """Generate rows whose label is determined by their first word."""
    return [
        {"text": text, "label": labels[WORDS.index(text.split()[0]) % len(labels)]}
        for text in generate_texts(count, seed)
    ]


def generate_pairs(count):
    """Generate rows whose completion is every second word of their prompt."""
    return [{"prompt": t, "completion": " ".join(t.split()[::2])} for t in generate_texts(count)]


def write_csv(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path
