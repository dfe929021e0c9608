"""Inspects a data plug-in before the sweep, for its schema, token range and content digest."""

import hashlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nexus_bench.techniques.data import DataPlugin
from nexus_bench.techniques.tasks import TASKS
from nexus_bench.workloads.data.batching import map_tensors
from nexus_bench.workloads.data.plugin_corpus import ExampleSchema, PluginCorpus
from nexus_bench.workloads.data.plugin_dataset import (
    TARGET_KEYS,
    collate_items,
    extract_inputs_and_targets,
    load_dataset,
    read_items,
)
from nexus_bench.workloads.data.types import IGNORE_INDEX, CorpusMetadata, Split
from nexus_bench.workloads.digests import compute_digest

# A split that exceeds either limit is sampled at evenly spaced indices.
MAX_EXAMPLE_COUNT = 2**13
MAX_BYTES = 2**27


def inspect_dataset(
    plugin: DataPlugin, seq_len: int, task: str, has_custom_loss: bool, has_custom_step: bool
) -> PluginCorpus:
    """Sample both splits of `plugin`, validate the examples, and return the corpus."""
    train, train_count, declared_vocab_size = _sample_items(plugin, "train", seq_len)
    validation, validation_count, _ = _sample_items(plugin, "validation", seq_len)
    items = train + validation
    if len({_get_structure(item) for item in items}) > 1:
        raise plugin.create_error(
            "has examples that differ in their keys or in their number of parts."
        )
    schema, schema_error = _infer_schema(items, task)
    if schema is None and not has_custom_loss:
        raise plugin.create_error(
            f"has {schema_error} For other examples, set `loss` to a custom function."
        )
    if not has_custom_loss:
        try:
            collate_items(items[:: max(1, len(items) // 256)])
        except (RuntimeError, TypeError, ValueError) as error:
            raise plugin.create_error(
                f"has examples that do not stack into a batch: {error}."
            ) from None

    if schema and TASKS[task].table_loader and _has_unmasked_padding(items, schema):
        raise plugin.create_error(
            f"has inputs of unequal length and no attention_mask, so task {task} would attend to "
            "their padding. Return dicts with input_ids, attention_mask and labels."
        )

    max_token_id, tokens_per_example = _measure_items(plugin, items, schema, task)
    hashes = [list(map(_hash_item, split)) for split in (train, validation)]
    notes = []
    if overlap_count := len(set(hashes[0]) & set(hashes[1])):
        notes.append(
            f"Validation overlaps training: {overlap_count:,} of {len(set(hashes[1])):,} examples "
            "read are in both, so the validation loss rewards memorization."
        )
    content_digest = compute_digest(train_count, validation_count, hashes)
    metadata = CorpusMetadata(
        content_digest, declared_vocab_size or max_token_id + 1, max_token_id, tuple(notes)
    )
    return PluginCorpus(
        metadata,
        plugin,
        schema,
        as_pairs=not (has_custom_loss or has_custom_step),
        tokens_per_example=tokens_per_example,
    )


def _sample_items(
    plugin: DataPlugin, split: Split, seq_len: int
) -> tuple[list[Any], int, int | None]:
    """Return a sample of the items, the dataset's length, and its `vocab_size` attribute if any."""
    dataset = load_dataset(plugin, split, seq_len)
    with plugin.wrap_errors():
        count = len(dataset)
    if not count:
        raise plugin.create_error(f'returned no example for split="{split}".')
    (first,) = read_items(plugin, dataset, np.zeros(1, dtype=np.int64), 0)
    item_bytes = sum(tensor.nbytes for tensor in _list_tensors(first))
    if not item_bytes:
        raise plugin.create_error(
            f"has examples of type {type(first).__name__} with no tensor or number in them. "
            "Tokenize text, and convert images to tensors."
        )
    sample_count = min(count, MAX_EXAMPLE_COUNT, max(16, MAX_BYTES // item_bytes))
    rows = np.linspace(0, count - 1, sample_count).round().astype(np.int64)
    return read_items(plugin, dataset, rows, 0), count, getattr(dataset, "vocab_size", None)


def _infer_schema(items: list[Any], task: str) -> tuple[ExampleSchema | None, str]:
    """Return the schema of `items`, or None and the reason why `task` cannot use them."""
    first = items[0]
    if isinstance(first, dict):
        target = next((key for key in TARGET_KEYS if key in first), None)
        inputs = [key for key, part in first.items() if key != target and isinstance(part, Tensor)]
        is_causal = TASKS[task].example_kind in ("sequence", "pair")
        needs_shift = is_causal and all(_has_unshifted_labels(item, target) for item in items)
        if not inputs or not (target or needs_shift):
            return None, (
                f"dicts with the keys {', '.join(map(str, first))}. They need an input, and a "
                f"target under one of {', '.join(TARGET_KEYS)}."
            )
        if needs_shift and "attention_mask" in inputs and all(map(_is_right_padded, items)):
            inputs.remove("attention_mask")  # causal attention never reaches right padding
        schema, targets = (
            ExampleSchema(tuple(inputs), target, needs_shift),
            first[target or "input_ids"],
        )
    elif isinstance(first, tuple) and len(first) == 2:
        schema, targets = ExampleSchema(), first[1]
    else:
        return None, "examples that are neither (input, target) pairs nor dicts."
    if not isinstance(targets, Tensor) or targets.is_floating_point():
        return None, "targets that are not integers, and cross-entropy needs tokens or classes."
    return schema, ""


def _has_unshifted_labels(item: dict[str, Any], target: str | None) -> bool:
    """Return whether the labels equal the inputs, unlike shifted or token-classification labels."""
    inputs, labels = item.get("input_ids"), item.get(target or "input_ids")
    if not (isinstance(inputs, Tensor) and isinstance(labels, Tensor)):
        return False
    return inputs.shape == labels.shape and bool(
        ((labels == inputs) | (labels == IGNORE_INDEX)).all()
    )


def _has_unmasked_padding(items: list[Any], schema: ExampleSchema) -> bool:
    inputs = [extract_inputs_and_targets(item, schema)[0] for item in items]
    if isinstance(inputs[0], dict) and "attention_mask" in inputs[0]:
        return False
    return len({tuple(tensor.shape for tensor in _list_tensors(part)) for part in inputs}) > 1


def _is_right_padded(item: dict[str, Any]) -> bool:
    return bool((item["attention_mask"].long().diff() <= 0).all())


def _measure_items(
    plugin: DataPlugin, items: list[Any], schema: ExampleSchema | None, task: str
) -> tuple[int, int]:
    """Return the largest token or class ID, and the largest number of tokens in one example."""
    max_token_id, tokens_per_example = 0, 1
    for item in items:
        inputs, targets = extract_inputs_and_targets(item, schema) if schema else (item, None)
        sequences = [t for t in _list_tensors(inputs) if t.dtype == torch.int64 and t.ndim == 1][:1]
        token_tensors = [] if TASKS[task].is_classification else sequences
        tokens_per_example = max(
            tokens_per_example, *map(len, sequences), 1 if targets is None else targets.numel()
        )
        for tensor in (
            token_tensors if targets is None else [*token_tensors, targets[targets != IGNORE_INDEX]]
        ):
            minimum, maximum = map(int, tensor.aminmax()) if tensor.numel() else (0, 0)
            if minimum < 0 and schema:
                raise plugin.create_error(
                    f"contains {minimum}, which is not a token or class ID. "
                    f"Use {IGNORE_INDEX} for an ignored target."
                )
            max_token_id = max(max_token_id, maximum)
    return max_token_id, tokens_per_example


def _get_structure(item: Any) -> Any:
    if isinstance(item, dict):
        return frozenset(item)
    return len(item) if isinstance(item, tuple) else None


def _list_tensors(item: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    map_tensors(tensors.append, item)
    return tensors


def _hash_item(item: Any) -> str:
    hasher = hashlib.blake2b(digest_size=8)
    for tensor in _list_tensors(item):
        hasher.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return hasher.hexdigest()
