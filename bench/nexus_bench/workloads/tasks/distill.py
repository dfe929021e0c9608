"""The `distill` task: language modeling with a teacher's logits as soft targets."""

from collections.abc import Callable
from typing import cast

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from nexus._torch import is_fake
from nexus.training import TrainingStep
from nexus.training.distillation import Distillation, Teacher, measure_agreement
from nexus.training.losses import DistillationLoss
from nexus.training.monitoring.diagnostics import HealthFinding
from nexus_bench.techniques import losses
from nexus_bench.techniques.models import GptSpec
from nexus_bench.workloads.data.teacher_logits import (
    PlaceholderLogitExamples,
    attach_cached_logits,
    get_logit_encoding,
)
from nexus_bench.workloads.data.types import Batch, Examples
from nexus_bench.workloads.models.teachers import get_or_train_weights, load_teacher
from nexus_bench.workloads.tasks.base import Task


class DistillationTask(Task):
    def prepare_model(self, model: nn.Module, build_loss: Callable[[], nn.Module]) -> nn.Module:
        self._online_teacher = None if self._options.cache else self._load_teacher()
        self._loss = cast(DistillationLoss, build_loss())
        distillation = Distillation(model, self._online_teacher, self._loss)
        self.objective = distillation.objective
        return distillation.model

    def prepare_examples(self, examples: Examples) -> Examples:
        if not self._options.cache:
            return examples
        if _is_tracing():
            logits = self._load_teacher()(torch.zeros(1, 1, dtype=torch.long))
            return PlaceholderLogitExamples(
                examples, get_logit_encoding(self.settings, logits.shape[-1])
            )
        return attach_cached_logits(self.settings, self._load_teacher(), examples, self.seed)

    def fill_caches(self, examples: Examples) -> None:
        """Train the teacher and cache its logits ahead of the run. Needs no process group."""
        if isinstance(self.settings.teacher, GptSpec):
            get_or_train_weights(self.settings, self.corpus, self.device)
        self.prepare_examples(examples)

    def compute_metrics(
        self, step: TrainingStep, validation_batches: list[Batch]
    ) -> tuple[dict[str, float], list[HealthFinding]]:
        agreement = measure_agreement(
            step, self._online_teacher or self._load_teacher(), validation_batches
        )
        metrics = {
            "teacher_perplexity": agreement.teacher_perplexity,
            "correlation": agreement.correlation,
        }
        if self._loss.learnable:
            temperature = self._loss.temperature
            if isinstance(temperature, DTensor):
                temperature = temperature.full_tensor()
            metrics["temperature"] = temperature.item()
        return metrics, agreement.findings

    @property
    def _options(self) -> losses.DistillationSpec:
        return cast(losses.DistillationSpec, self.settings.loss)

    def _load_teacher(self) -> Teacher:
        return load_teacher(self.settings, self.corpus, self.device, weights=not _is_tracing())


def _is_tracing() -> bool:
    return bool(is_fake(torch.empty(0)))
