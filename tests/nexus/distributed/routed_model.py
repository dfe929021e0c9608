"""A model that uses one expert per batch, and its comparison with single-process training."""

import random

import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from nexus.training import Recipe, apply_recipe
from nexus.training.distributed import (
    DDPConfig,
    FSDP2Config,
    ZeroPlusPlusOptimizer,
)
from nexus.training.loop.runtime_config import Switches
from tests.support.parallel_training import DDP, gather_full_tensor, make_zero_options

EXPERT_COUNT = 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(EXPERT_COUNT))
        self.scale = nn.Parameter(torch.ones(1))  # its shard is empty on some ranks

    def forward(self, hidden, expert):
        return self.experts[expert](hidden).tanh() * (self.scale if expert == 0 else 1)


class RoutedModel(nn.Module):
    def __init__(self, reentrant=False):
        super().__init__()
        self.vision_tower, self.embedding = nn.Linear(3, 4), nn.Embedding(5, 4)
        self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(4, 5)
        self.reentrant = reentrant

    def forward(self, tokens, expert):
        hidden = self.embedding(tokens)
        for block in self.blocks:
            if self.reentrant:
                hidden = checkpoint(block, hidden, expert, use_reentrant=True)
            else:
                hidden = block(hidden, expert)
        return self.head(hidden)


def build_sgd(model):
    """Use momentum and weight decay, which distinguish a zero gradient from None."""
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.1)


def build_zero_optimizer(model):
    config = make_zero_options()["parallelism"].zero_plusplus
    options = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}
    return ZeroPlusPlusOptimizer(model.parameters(), torch.optim.SGD, config, **options)


def train_routed_model(options, rank, rank_count, micro_batch_count, reentrant=False):
    torch.manual_seed(0)
    model, generator = RoutedModel(reentrant), random.Random(0)
    step = apply_recipe(model, Recipe(**{"optimizer": build_sgd} | options))
    for tokens in torch.randint(5, (8, micro_batch_count, 2, 6)):
        experts = [generator.randrange(EXPERT_COUNT) for _ in tokens]
        batches = [
            ({"tokens": t[0], "expert": e}, t[1]) for t, e in zip(tokens, experts, strict=True)
        ]
        step(*batches[rank::rank_count])
    return {name: gather_full_tensor(param) for name, param in model.named_parameters()}


def check_routed_model(options, accumulation, reentrant=False):
    rank, rank_count = dist.get_rank(), dist.get_world_size()
    shared = {key: options[key] for key in options.keys() & {"switches"}}
    expected = train_routed_model(shared, 0, 1, rank_count * accumulation)
    actual = train_routed_model(options, rank, rank_count, rank_count * accumulation, reentrant)
    tolerance = 0.03 if getattr(options.get("parallelism"), "mixed_precision", False) else 1e-5
    assert_close(actual, expected, atol=tolerance, rtol=0)


RECIPES = {
    "ddp": DDP,
    "ddp small buckets": {"parallelism": DDPConfig(bucket_mb=0), "no_sync": False},
    "ddp zeroed in place": DDP | {"switches": Switches(set_to_none=False)},
    "fsdp2": {"parallelism": FSDP2Config()},
    "fsdp2 no_sync": {"parallelism": FSDP2Config(), "no_sync": True},
    "fsdp2 bf16 no_sync": {"parallelism": FSDP2Config(mixed_precision=True), "no_sync": True},
    "zero++": make_zero_options(),
    "zero++ optimizer": {"optimizer": build_zero_optimizer},
}
