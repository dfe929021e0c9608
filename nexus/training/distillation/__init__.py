"""Knowledge distillation from a teacher's logits, computed online or cached on disk."""

from nexus.training.distillation.cache_shards import LogitCacheError
from nexus.training.distillation.logit_cache import LogitCache
from nexus.training.distillation.metrics import Agreement, measure_agreement
from nexus.training.distillation.objective import Distillation
from nexus.training.distillation.teacher import Teacher

__all__ = [
    "Agreement",
    "Distillation",
    "LogitCache",
    "LogitCacheError",
    "Teacher",
    "measure_agreement",
]
