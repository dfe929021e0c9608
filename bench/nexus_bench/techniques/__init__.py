"""The registries that map a name in a matrix to its options and its implementation.

A spec names its implementation by import path, so parsing a matrix never imports torch.
"""

from nexus_bench.techniques.checkpointing import CHECKPOINTING
from nexus_bench.techniques.component import Component, Registry, create_registry
from nexus_bench.techniques.data import DATA
from nexus_bench.techniques.loader import LOADERS
from nexus_bench.techniques.losses import LOSSES
from nexus_bench.techniques.models import MODELS
from nexus_bench.techniques.optimizers import OPTIMIZERS
from nexus_bench.techniques.parallelism import PARALLELISMS
from nexus_bench.techniques.plugin_types import STEPS, LossPlugin, OptimizerPlugin
from nexus_bench.techniques.precision import PRECISIONS
from nexus_bench.techniques.schedules import SCHEDULES
from nexus_bench.techniques.sharding import SHARDING

REGISTRIES: dict[str, Registry] = {
    "model": MODELS,
    "teacher": MODELS,
    "data": DATA,
    "loss": {**LOSSES, **create_registry(LossPlugin)},
    "optimizer": {**OPTIMIZERS, **create_registry(OptimizerPlugin)},
    "schedule": SCHEDULES,
    "step": STEPS,
    "precision": PRECISIONS,
    "parallelism": {**PARALLELISMS, **SHARDING},
    "checkpointing": CHECKPOINTING,
    "loader": LOADERS,
}

__all__ = ["REGISTRIES", "Component", "Registry"]
