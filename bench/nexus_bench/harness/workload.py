"""The model, batches, objective and validation score of a cell, independent of its recipe."""

import json
import os
from functools import cached_property, partial
from pkgutil import resolve_name
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import nn

from nexus._torch import is_fake
from nexus.training import Objective, TrainingStep
from nexus.training._utils.process_group import get_rank
from nexus_bench.harness.preflight.prepare import prepare_inputs
from nexus_bench.harness.preflight.task_inference import infer_task
from nexus_bench.harness.score_digests import hash_examples
from nexus_bench.spec.settings import Settings
from nexus_bench.spec.sweeps import expand_setting, read_settings
from nexus_bench.spec.workload_key import WorkloadKey
from nexus_bench.spec.yaml_parser import parse_yaml
from nexus_bench.techniques.plugin_types import LossPlugin
from nexus_bench.workloads.data.batching import Batcher, BatchIterator, select_evenly
from nexus_bench.workloads.data.plugin_corpus import PluginCorpus
from nexus_bench.workloads.data.plugin_dataset import adapt_objective
from nexus_bench.workloads.data.types import Batch, Corpus, Examples
from nexus_bench.workloads.rng import seed_global_rngs
from nexus_bench.workloads.tasks.base import Task


class Workload:
    """The model and data that a cell trains on. Create one with `Workload.of`.

    With several ranks, initialize the process group first.

    Args:
        settings: The resolved settings of the cell.
        corpus: The loaded data.
        seed: The seed of the initial weights and of the data order.
        trial: Whether to train and score on the tuning splits.
    """

    def __init__(self, settings: Settings, corpus: Corpus, seed: int, trial: bool = False) -> None:
        for plugin in settings.plugins.values():
            plugin.load()  # before seeding, since its module may set a seed on import
        local_gpu = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
        self.device = torch.device(local_gpu if settings.device == "cuda" else "cpu")
        task_class = resolve_name(settings.task_spec.target)
        self.task: Task = task_class(settings, corpus, seed, self.device)
        self._settings, self._corpus, self._seed, self._trial = settings, corpus, seed, trial
        self._batcher = Batcher(
            settings.batch_size,
            settings.accumulation,
            settings.parallelism.get_data_rank(get_rank()),
            settings.parallelism.data_ranks,
            self.device,
            settings.loader,
        )

    @classmethod
    def of(cls, seed: int = 0, **settings: Any) -> Self:
        """Create a workload from matrix settings.

        Args:
            seed: The seed of the initial weights and of the data order.
            **settings: Settings as a matrix writes them, such as `model="gpt-tiny"`. Paths are
                relative to the current directory.
        """
        text = json.dumps(settings, default=str, ensure_ascii=False)
        items = read_settings(parse_yaml(text.encode(), "settings"), "it")
        values = {name: expand_setting(name, item)[0].value for name, item in items.items()}
        resolved = Settings(**values).with_dependent_defaults(values)
        if "task" not in values and resolved.has_provisional_task:
            resolved = resolved.replace(task=infer_task(resolved.model, resolved.data))
        if resolved.device == "auto":
            resolved = resolved.replace(device="cuda" if torch.cuda.is_available() else "cpu")
        return cls(resolved, prepare_inputs(WorkloadKey.from_settings(resolved)).corpus, seed)

    def model(self) -> nn.Module:
        """Build a new model on the CPU, so that a seed gives the same weights on every device."""
        settings = self._settings
        seed_global_rngs(self._seed)
        torch.manual_seed(self._seed)
        load_weights = not is_fake(torch.empty(0))
        head = self._corpus.get_model_head(settings.task)
        model = settings.model.build(self._corpus.vocab_size, settings.seq_len, load_weights, head)
        return self.task.prepare_model(model, partial(settings.loss.build, dist.group.WORLD))

    @property
    def objective(self) -> Objective:
        """The loss and validation score of the task, to pass to `apply_recipe`."""
        objective, corpus, loss = self.task.objective, self._corpus, self._settings.loss
        if isinstance(corpus, PluginCorpus) and not corpus.as_pairs:
            objective = adapt_objective(objective, corpus.schema)
        return loss.build_objective(objective) if isinstance(loss, LossPlugin) else objective

    @cached_property
    def batches(self) -> BatchIterator:
        """An endless iterator that yields this rank's micro-batches for each step."""
        return self._batcher.create_training_iterator(
            self.task.prepare_examples(self._examples[0]), self._seed
        )

    def score(self, step: TrainingStep) -> float:
        """Return the validation loss. All ranks must call it.

        Args:
            step: The training step that holds the model.
        """
        return self.task.compute_score(step, self.validation_batches)

    @cached_property
    def validation_batches(self) -> list[Batch]:
        """This rank's validation batches."""
        return self.task.create_validation_batches(self._batcher, self._examples[1])

    def compute_validation_digest(self) -> str:
        """Hash the validation examples of all ranks, independently of the batch size."""
        examples = self._examples[1]
        rows = select_evenly(examples, self.task.count_validation_tokens(examples))
        return hash_examples(examples, rows)

    @cached_property
    def _examples(self) -> tuple[Examples, Examples]:
        corpus, seq_len = self._corpus, self._settings.seq_len
        if self._trial:
            return corpus.split_for_tuning(seq_len)
        return corpus.load_examples("train", seq_len), corpus.load_examples("validation", seq_len)
