"""The base task: cross-entropy for both training and validation."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from nexus.training import Objective, TrainingStep
from nexus.training._utils.router_loss import has_router_loss
from nexus.training.loop import IGNORE, cross_entropy
from nexus.training.loop.objective import Inputs
from nexus.training.monitoring.diagnostics import HealthFinding
from nexus_bench.spec.settings import Settings
from nexus_bench.techniques.plugin import Plugin
from nexus_bench.workloads.data.batching import Batcher, select_evenly
from nexus_bench.workloads.data.types import Batch, Corpus, Examples


class Task:
    """Defines the objective, batches and validation score. Subclasses override what differs."""

    objective = Objective()  # valid after `prepare_model` has been called

    def __init__(self, settings: Settings, corpus: Corpus, seed: int, device: torch.device) -> None:
        self.settings, self.corpus, self.seed, self.device = settings, corpus, seed, device

    @staticmethod
    def get_model_inputs(batch: Batch) -> Inputs:
        """Return what the model needs of an `(inputs, targets)` batch to compute its logits."""
        inputs: Inputs = batch[0]
        return inputs

    def prepare_model(self, model: nn.Module, build_loss: Callable[[], nn.Module]) -> nn.Module:
        """Return the module that the recipe is applied to, and set `objective`."""
        if has_router_loss(model):
            self.objective = Objective(_compute_loss_with_padding_mask)
        return model

    def prepare_examples(self, examples: Examples) -> Examples:
        """Return the examples that training batches are sampled from."""
        return examples

    def create_validation_batches(self, batcher: Batcher, examples: Examples) -> list[Batch]:
        token_count, model = self.count_validation_tokens(examples), self.settings.model
        is_compiled = self.settings.compile or (isinstance(model, Plugin) and model.compiles)
        if not is_compiled:  # or each batch shape would be compiled
            examples = examples.trim_for_evaluation(select_evenly(examples, token_count))
        return batcher.shard_validation_batches(examples, token_count)

    def count_validation_tokens(self, examples: Examples) -> int:
        """Return how many of the tokens of `examples` an evaluation scores, over all ranks."""
        return self.settings.data.validation_tokens

    def compute_score(self, step: TrainingStep, validation_batches: list[Batch]) -> float:
        """Return the validation loss, which is comparable across all of the task's losses."""
        return step.evaluate(validation_batches)

    def compute_metrics(
        self, step: TrainingStep, validation_batches: list[Batch]
    ) -> tuple[dict[str, float], list[HealthFinding]]:
        """Return secondary metrics of the trained model, and health findings."""
        return {}, []


def _compute_loss_with_padding_mask(model: nn.Module, batch: Batch) -> Tensor:
    """Mask what follows a row's last target. Only the router loss needs that mask."""
    inputs, targets = batch
    if isinstance(inputs, Tensor):  # a mask would undo the isolation of packed examples
        mask = (targets != IGNORE).flip(-1).cumsum(-1).flip(-1) > 0
        mask[:, 0] = True  # the router loss of no tokens is NaN
        inputs = {"input_ids": inputs, "attention_mask": mask.long()}
    return cross_entropy(model, (inputs, targets))
