"""Optimizers that share one base class, with one module per algorithm."""

from nexus.training.optimizers.adamw import AdamW
from nexus.training.optimizers.lion import Lion
from nexus.training.optimizers.muon import Muon, muon_groups
from nexus.training.optimizers.prodigy import Prodigy
from nexus.training.optimizers.schedule_free import ScheduleFreeAdamW
from nexus.training.optimizers.soap import SOAP
from nexus.training.optimizers.sophia import Sophia

__all__ = ["SOAP", "AdamW", "Lion", "Muon", "Prodigy", "ScheduleFreeAdamW", "Sophia", "muon_groups"]
