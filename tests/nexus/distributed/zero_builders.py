"""ZeRO++ configurations, base optimizers and model builders that several test modules use."""

from dataclasses import replace
from functools import partial

import torch
from torch import nn

from nexus.training import optimizers
from nexus.training.distributed import (
    FSDP2Config,
    ZeroPlusPlusConfig,
    ZeroPlusPlusOptimizer,
    wrap_model_fsdp2,
)
from tests.nexus.distributed.sharded_training import VOCAB_SIZE, build_seeded

PAPER_CONFIG = ZeroPlusPlusConfig(ranks_per_node=2)
UNQUANTIZED_CONFIG = replace(PAPER_CONFIG, quantize_weights=False, quantize_gradients=False)
DIFFERENCE_CONFIG = replace(PAPER_CONFIG, difference_bits=2)
BASE_OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1),
    "adamw": partial(torch.optim.AdamW, lr=0.01, eps=1e-4, fused=True),
    "muon": partial(optimizers.Muon, eps=1e-4, product_dtype="float32"),
    "soap": partial(
        optimizers.SOAP, lr=0.01, eps=1e-3, precondition_frequency=2, max_precond_dim=20
    ),
    "prodigy": partial(optimizers.Prodigy, d0=1e-2, eps=1e-4),
    "sophia": partial(optimizers.Sophia, lr=0.01, hessian_interval=2),
    "schedule_free": partial(optimizers.ScheduleFreeAdamW, lr=0.01, eps=1e-4),
}


def build_zero_training(form, config, base="sgd", model=None, **fsdp_options):
    model = build_seeded() if model is None else model
    if form == "config":
        wrap_model_fsdp2(model, FSDP2Config(zero_plusplus=config, **fsdp_options))
        return model, BASE_OPTIMIZERS[base](model.parameters())
    if form == "sharded":
        wrap_model_fsdp2(model, FSDP2Config(**fsdp_options))
    return model, ZeroPlusPlusOptimizer(model.parameters(), BASE_OPTIMIZERS[base], config)


def build_full_rank_model():
    """Build a model with full-rank gradients, without which SOAP's bases depend on rounding."""
    layers = nn.Embedding(VOCAB_SIZE, 7), nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, VOCAB_SIZE)
    return nn.Sequential(*layers)
