"""The corpus of a data plug-in. This module does not import torch, so the runner can load it."""

from dataclasses import dataclass
from pkgutil import resolve_name

from nexus_bench.techniques.data import DataPlugin
from nexus_bench.workloads.data.types import Examples, InspectedCorpus, Split


@dataclass(frozen=True)
class ExampleSchema:
    """The keys of a dict example's inputs and target. An (input, target) pair needs none."""

    input_keys: tuple[str, ...] = ()
    target_key: str | None = None
    needs_shift: bool = False  # the labels equal the inputs, as in Hugging Face models


@dataclass(frozen=True)
class PluginCorpus(InspectedCorpus):
    plugin: DataPlugin
    schema: ExampleSchema | None  # None if only a custom loss can interpret the examples
    as_pairs: bool  # if False, batches keep the dataset's structure, for a custom loss or step
    tokens_per_example: int

    def load_examples(self, split: Split, seq_len: int) -> Examples:
        examples_class = resolve_name("nexus_bench.workloads.data.plugin_dataset:PluginExamples")
        examples: Examples = examples_class(self, split, seq_len)
        return examples
