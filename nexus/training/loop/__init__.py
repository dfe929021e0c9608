"""The training step: forward and backward passes, gradient clipping and the optimizer update."""

from nexus.training._utils.constants import IGNORE
from nexus.training.loop.fused_loss import get_loss_path
from nexus.training.loop.objective import Objective, compute_logits, count_targets, cross_entropy
from nexus.training.loop.optimizer_in_backward import BackwardStepper
from nexus.training.loop.step import StepResult, TrainingStep

__all__ = [
    "IGNORE",
    "BackwardStepper",
    "Objective",
    "StepResult",
    "TrainingStep",
    "compute_logits",
    "count_targets",
    "cross_entropy",
    "get_loss_path",
]
