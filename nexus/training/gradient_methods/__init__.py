"""Activation checkpointing and offloading, which reduce the memory held for the backward pass."""

from nexus.training.gradient_methods.flops import flop_counter
from nexus.training.gradient_methods.offloading import ActivationOffloader
from nexus.training.gradient_methods.recompute.api import (
    SelectiveCheckpoint,
    apply_selective_checkpointing,
    within_budget,
)
from nexus.training.gradient_methods.recompute.config import (
    CheckpointPolicy,
    SelectiveCheckpointConfig,
)

__all__ = [
    "ActivationOffloader",
    "CheckpointPolicy",
    "SelectiveCheckpoint",
    "SelectiveCheckpointConfig",
    "apply_selective_checkpointing",
    "flop_counter",
    "within_budget",
]
