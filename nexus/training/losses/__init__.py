"""Losses that compute their gradients in the forward pass, without large intermediates."""

from nexus.training.losses.contrastive import InfoNCELoss, SigmoidContrastiveLoss
from nexus.training.losses.distillation import DistillationLoss
from nexus.training.losses.fused_cross_entropy import linear_cross_entropy
from nexus.training.losses.top_k import TopKLogits, select_top_k_logits
from nexus.training.losses.vicreg import VICRegLoss

__all__ = [
    "DistillationLoss",
    "InfoNCELoss",
    "SigmoidContrastiveLoss",
    "TopKLogits",
    "VICRegLoss",
    "linear_cross_entropy",
    "select_top_k_logits",
]
