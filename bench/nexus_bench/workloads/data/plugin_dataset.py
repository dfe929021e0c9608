"""Adapts a map-style dataset of (input, target) pairs or dicts to `Examples`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset

from nexus._torch import disable_dispatch_modes
from nexus.training import Objective
from nexus.training._utils.labels import shift_causal_labels, unwrap_single_input
from nexus_bench.techniques.data import DataPlugin
from nexus_bench.workloads.data.batching import map_tensors
from nexus_bench.workloads.data.plugin_corpus import ExampleSchema, PluginCorpus
from nexus_bench.workloads.data.types import IGNORE_INDEX, Batch, Examples, RowIndices, Split
from nexus_bench.workloads.rng import preserve_rng_state, seed_global_rngs

TARGET_KEYS = ("labels", "label", "targets", "target", "y")
_PADDING_MASK_KEYS = (*TARGET_KEYS, "attention_mask")


def load_dataset(plugin: DataPlugin, split: Split, seq_len: int) -> Any:
    """Call `plugin` with seeded global RNGs, so that every run gets the same dataset."""
    plugin.load()  # importing its module may set seeds
    with preserve_rng_state():
        seed_global_rngs(int(split == "train"))
        dataset = plugin.call(split=split, optional_arguments={"seq_len": seq_len})
    is_map_style = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not is_map_style or isinstance(
        dataset, Mapping | str | bytes | torch.utils.data.IterableDataset
    ):
        raise plugin.create_return_error(
            dataset, "a dataset with __len__ and __getitem__, such as a list of pairs"
        )
    if isinstance(dataset, tuple) and len(dataset) == 2 and hasattr(dataset[0], "shape"):
        raise plugin.create_return_error(
            dataset, "a dataset of pairs, such as TensorDataset(inputs, targets)"
        )
    return dataset


def read_items(plugin: DataPlugin, dataset: Any, rows: RowIndices, seed: int) -> list[Any]:
    """Read `rows`, seeding each from `seed` and its index so that augmentation is reproducible."""
    items = []
    with preserve_rng_state(), plugin.wrap_errors():
        for row in rows.tolist():
            seed_global_rngs(hash((seed, row)))
            items.append(_convert_to_tensors(dataset[row]))
    return items


def _convert_to_tensors(item: Any, is_top_level: bool = True) -> Any:
    """Convert numbers, arrays and lists of numbers, which `default_collate` would transpose."""
    if isinstance(item, Mapping):
        return {key: _convert_to_tensors(part, False) for key, part in item.items()}
    if isinstance(item, np.ndarray | np.number | np.bool_):
        # Torch lacks operators for these.
        is_unsigned = item.dtype.kind == "u" and item.itemsize > 1
        return torch.from_numpy(np.array(item, np.int64 if is_unsigned else None))
    if isinstance(item, list | tuple):
        if not is_top_level and item and isinstance(item[0], int | float):
            return torch.tensor(item)
        parts = [_convert_to_tensors(part, False) for part in item]
        return getattr(item, "_make", tuple)(parts)
    return torch.tensor(item) if isinstance(item, int | float) else item


def collate_items(items: Sequence[Any], padding_value: int = 0) -> Batch:
    """Stack `items` into a batch. Token sequences of different lengths are right-padded."""
    first = items[0]
    if isinstance(first, dict):
        if _needs_attention_mask(items):
            items = [
                item | {"attention_mask": torch.ones_like(item["input_ids"])} for item in items
            ]
        return {
            key: collate_items(
                [item[key] for item in items], IGNORE_INDEX if key in TARGET_KEYS else 0
            )
            for key in items[0]
        }
    if isinstance(first, tuple):
        columns = enumerate(zip(*items, strict=True))
        parts = [
            collate_items(column, IGNORE_INDEX if index == 1 else 0) for index, column in columns
        ]
        return getattr(first, "_make", tuple)(parts)
    if not isinstance(first, Tensor):
        return list(items)
    if first.ndim == 1 and not first.is_floating_point() and len(set(map(len, items))) > 1:
        sequences = [item.long() if padding_value else item for item in items]
        return pad_sequence(sequences, batch_first=True, padding_value=padding_value)
    return torch.stack(list(items))


def _needs_attention_mask(items: Sequence[dict[str, Any]]) -> bool:
    has_only_inputs = "input_ids" in items[0] and items[0].keys().isdisjoint(_PADDING_MASK_KEYS)
    return has_only_inputs and len({item["input_ids"].shape for item in items}) > 1


def extract_inputs_and_targets(batch: Batch, schema: ExampleSchema) -> tuple[Any, Tensor]:
    """Return the model's inputs and the targets, shifted if `schema` requires it."""
    if not isinstance(batch, dict):
        return batch[0], batch[1].long()
    targets = batch[schema.target_key or "input_ids"].long()
    if schema.needs_shift:
        if "attention_mask" in batch:
            # The first token after padding has no context, so it is ignored too.
            is_token = batch["attention_mask"] != 0
            targets = targets.masked_fill(~(is_token & is_token.roll(1, -1)), IGNORE_INDEX)
        targets = shift_causal_labels(targets)
    return unwrap_single_input({key: batch[key] for key in schema.input_keys}), targets


class PluginExamples(Examples):
    """Reads with dispatch modes disabled, so that memory probes do not count the dataset."""

    def __init__(self, corpus: PluginCorpus, split: Split, seq_len: int) -> None:
        self._corpus = corpus
        with disable_dispatch_modes():
            self._dataset = load_dataset(corpus.plugin, split, seq_len)

    def __len__(self) -> int:
        return len(self._dataset)

    @property
    def tokens_per_example(self) -> int:
        return self._corpus.tokens_per_example

    def get_batch(self, rows: RowIndices, seed: int = 0) -> Batch:
        plugin, schema = self._corpus.plugin, self._corpus.schema
        with disable_dispatch_modes(), plugin.wrap_errors():
            batch = self._read_batch(rows, seed)
            if schema and self._corpus.as_pairs:
                batch = extract_inputs_and_targets(batch, schema)
            return map_tensors(
                lambda t: t if t.dtype == torch.bfloat16 else t.numpy(force=True), batch
            )

    def _read_batch(self, rows: RowIndices, seed: int) -> Batch:
        if type(self._dataset) is TensorDataset:  # a subclass may transform its examples
            return tuple(t.index_select(0, torch.tensor(rows)) for t in self._dataset.tensors)
        return collate_items(read_items(self._corpus.plugin, self._dataset, rows, seed))

    def create_unscored_batch(self) -> Batch:
        if self._corpus.as_pairs:
            return super().create_unscored_batch()
        batch = self.get_batch(np.zeros(1, dtype=np.int64))
        return _UnscoredDict(batch) if isinstance(batch, dict) else _UnscoredTuple(batch)


# These mark a batch that has weight 0. It keeps its targets, because a custom loss that averages
# over no targets returns NaN.
class _UnscoredDict(dict[str, Any]): ...


class _UnscoredTuple(tuple[Any, ...]): ...


def adapt_objective(objective: Objective, schema: ExampleSchema | None) -> Objective:
    """Adapt `objective` to batches that keep the dataset's structure."""

    def count_targets(batch: Batch) -> Tensor | int:
        if isinstance(batch, _UnscoredDict | _UnscoredTuple):
            return 0
        if schema:
            return objective.count(extract_inputs_and_targets(batch, schema))
        sizes: list[int] = []
        map_tensors(lambda tensor: sizes.append(len(tensor)), batch)
        return sizes[0]

    if schema is None:
        return replace(objective, count=count_targets)
    loss = objective.loss
    return replace(
        objective,
        count=count_targets,
        loss=lambda m, batch: loss(m, extract_inputs_and_targets(batch, schema)),
    )
