"""Measures the agreement between a student and its teacher on validation data.

The correlation is Pearson's, between the two models' probabilities over all scored tokens and
classes. A correlation of logits would be dominated by the many classes that neither model predicts.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from nexus.training._utils.constants import IGNORE
from nexus.training.distillation.teacher import Teacher
from nexus.training.distributed.data_parallel import get_gradient_group
from nexus.training.loop.objective import compute_logits
from nexus.training.loop.step import TrainingStep
from nexus.training.monitoring.diagnostics import HealthFinding

MIN_CORRELATION = 0.9
_LOGITS_PER_CHUNK = 1 << 22  # bounds the memory of the fp32 copies


class Agreement(NamedTuple):
    """The result of `measure_agreement`.

    Args:
        student_loss: The student's cross-entropy with the targets.
        teacher_loss: The teacher's cross-entropy with the targets.
        correlation: The Pearson correlation between the two models' probabilities.
    """

    student_loss: float
    teacher_loss: float
    correlation: float

    @property
    def student_perplexity(self) -> float:
        """The exponential of `student_loss`."""
        return _compute_perplexity(self.student_loss)

    @property
    def teacher_perplexity(self) -> float:
        """The exponential of `teacher_loss`."""
        return _compute_perplexity(self.teacher_loss)

    @property
    def findings(self) -> list[HealthFinding]:
        """Findings for a correlation under 0.9, and for a teacher no better than its student."""
        findings = []
        if not self.correlation >= MIN_CORRELATION:
            message = (
                "The student's predictions correlate with its teacher's at only "
                f"{self.correlation:.3f}, under {MIN_CORRELATION}. It may need more steps or width."
            )
            findings.append(HealthFinding("correlation", message))
        if not self.teacher_loss < self.student_loss:
            message = (
                "The teacher is no better than its student: perplexity "
                f"{self.teacher_perplexity:.4g} against {self.student_perplexity:.4g}. "
                "Use a teacher that is better trained on this data."
            )
            findings.append(HealthFinding("weak_teacher", message))
        return findings


def measure_agreement(
    step: TrainingStep, teacher: Teacher, batches: Iterable[Sequence[Any]]
) -> Agreement:
    """Compare the student of `step` with `teacher`, over the batches of all ranks.

    Args:
        step: The student's training step.
        teacher: The teacher.
        batches: This rank's `(inputs, targets)` batches. Every rank must pass the same number.
    """
    sums = torch.zeros(6, dtype=torch.float64, device=step.device)
    with step.evaluating():
        for inputs, targets, *_ in batches:
            teacher_logits = teacher(inputs).to(step.device).flatten(0, -2)
            student_logits = compute_logits(step.model, inputs).flatten(0, -2)
            chunk_rows = max(1, _LOGITS_PER_CHUNK // student_logits.shape[1])
            for chunk in zip(
                *(t.split(chunk_rows) for t in (student_logits, teacher_logits, targets.flatten())),
                strict=True,
            ):
                sums += _sum_statistics(*chunk)
    if (group := get_gradient_group(step.model)) is not None:
        dist.all_reduce(sums, group=group)
    student_loss, teacher_loss, covariance, student_variance, teacher_variance = sums[1:] / sums[0]
    std_product = (student_variance * teacher_variance).sqrt()
    # Uniform predictions have no variance, and count as uncorrelated.
    correlation = torch.where(std_product == 0, 0, covariance / std_product)
    return Agreement(student_loss.item(), teacher_loss.item(), correlation.item())


def _sum_statistics(student: Tensor, teacher: Tensor, targets: Tensor) -> Tensor:
    is_scored = targets != IGNORE
    log_probs = torch.stack([logits.float().log_softmax(-1) for logits in (student, teacher)])
    losses = -log_probs[:, torch.arange(len(targets), device=targets.device), targets * is_scored]
    q, p = log_probs.exp_().sub_(1 / log_probs.shape[-1])  # center: each row's mean is 1 / classes
    dot_products = [(a * b).sum(-1) for a, b in ((q, p), (q, q), (p, p))]
    return torch.stack([is_scored, *losses, *dot_products]).where(is_scored, 0).double().sum(-1)


def _compute_perplexity(loss: float) -> float:
    return torch.tensor(loss, dtype=torch.float64).exp().item()  # inf, where math.exp would raise
