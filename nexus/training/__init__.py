"""Optimizers, schedules, precisions, parallelism, and the step that joins them."""

from nexus.training.checkpoint.errors import CheckpointError
from nexus.training.checkpoint.io import export_state_dict, load_checkpoint
from nexus.training.checkpoint.manager import Checkpoints
from nexus.training.checkpoint.training_state import TrainingState
from nexus.training.compilation import CompileConfig
from nexus.training.distillation import Distillation, LogitCache, Teacher, measure_agreement
from nexus.training.export import export_model
from nexus.training.gradient_methods import (
    ActivationOffloader,
    CheckpointPolicy,
    SelectiveCheckpoint,
    SelectiveCheckpointConfig,
)
from nexus.training.loop import Objective, StepResult, TrainingStep
from nexus.training.loop.custom_step import CustomStep
from nexus.training.loop.runtime_config import Switches
from nexus.training.monitoring.diagnostics import HealthFinding, check_overfitting, trace_non_finite
from nexus.training.monitoring.health import HealthMonitor
from nexus.training.monitoring.rollback import Rollback, RollbackConfig, RollbackError
from nexus.training.optimizers.config import OptimizerConfig
from nexus.training.recipe import Recipe, apply_recipe

__all__ = [
    "ActivationOffloader",
    "CheckpointError",
    "CheckpointPolicy",
    "Checkpoints",
    "CompileConfig",
    "CustomStep",
    "Distillation",
    "HealthFinding",
    "HealthMonitor",
    "LogitCache",
    "Objective",
    "OptimizerConfig",
    "Recipe",
    "Rollback",
    "RollbackConfig",
    "RollbackError",
    "SelectiveCheckpoint",
    "SelectiveCheckpointConfig",
    "StepResult",
    "Switches",
    "Teacher",
    "TrainingState",
    "TrainingStep",
    "apply_recipe",
    "check_overfitting",
    "export_model",
    "export_state_dict",
    "load_checkpoint",
    "measure_agreement",
    "trace_non_finite",
]
