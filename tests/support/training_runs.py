"""Small runs with every kind of state: dropout, BatchNorm, a tied weight and three generators."""

import random
import warnings
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from nexus.training import Checkpoints, Recipe, TrainingState, apply_recipe
from nexus.training.distributed import DDPConfig, FSDP2Config, ZeroPlusPlusOptimizer
from nexus.training.mixed_precision import PrecisionConfig
from nexus.training.optimizers import SOAP, AdamW, Lion, Muon, Prodigy, ScheduleFreeAdamW, Sophia
from nexus.training.schedulers import SGDRScheduler, WarmupCosineScheduler, WSDScheduler
from tests.support.optimizers import OPTIMIZERS as ALL

CLASSES, WIDTH = 11, 8


def create_optimizer_factory(optimizer, **options):
    return lambda model: optimizer(model.parameters(), **options)


OPTIMIZERS = {
    "torch": create_optimizer_factory(torch.optim.AdamW, lr=0.01, fused=True),
    "adamw": create_optimizer_factory(AdamW, lr=0.01),
    "lion": create_optimizer_factory(Lion, lr=0.003),
    "sophia": create_optimizer_factory(Sophia, lr=0.003, hessian_interval=3),
    "prodigy": create_optimizer_factory(Prodigy, d0=1e-3),
    "schedule_free": create_optimizer_factory(ScheduleFreeAdamW, lr=0.01),
    "soap": create_optimizer_factory(SOAP, precondition_frequency=3),
    "muon": Muon,
}
OPTIMIZERS |= {
    name: create_optimizer_factory(optimizer_class)
    for name, optimizer_class in ALL.items()
    if name not in OPTIMIZERS
}
SHARDING_OPTIMIZERS = {
    "zero++": create_optimizer_factory(ZeroPlusPlusOptimizer, lr=0.01),
    "zero++ schedule_free": create_optimizer_factory(
        ZeroPlusPlusOptimizer, base_optimizer=ScheduleFreeAdamW
    ),
}
SCHEDULES = {
    "constant": None,
    "cosine": partial(WarmupCosineScheduler, warmup_steps=2, total_steps=9),
    "wsd": partial(WSDScheduler, warmup_steps=2, stable_steps=3, decay_steps=4),
    "sgdr": partial(SGDRScheduler, cycle_steps=2, cycle_mult=2),
    "torch": partial(torch.optim.lr_scheduler.MultiStepLR, milestones=[2, 6], gamma=0.5),
}
PRECISIONS = {
    "fp32": PrecisionConfig("fp32"),
    "bf16": PrecisionConfig("bf16"),
    "fp16": PrecisionConfig("fp16"),
    "bf16-only": PrecisionConfig("bf16", master_weights=False),
}
PARALLELISMS = {"single": None, "ddp": DDPConfig(), "fsdp2": FSDP2Config(), "by optimizer": None}


class Net(nn.Module):
    def __init__(self, width=WIDTH, stochastic=True):
        super().__init__()
        self.offsets = nn.Parameter(torch.zeros(3))
        self.embedding = nn.Embedding(CLASSES, width)
        self.blocks = nn.ModuleList([nn.Linear(width, 5), nn.Linear(5, width)])
        self.noise = nn.Sequential(*([nn.Dropout(0.2), Norm(width)] if stochastic else []))
        self.head = nn.Linear(width, CLASSES, bias=False)
        self.head.weight = self.embedding.weight
        nn.init.normal_(self.head.weight, std=0.2)

    def forward(self, tokens):
        x = self.embedding(tokens) + self.offsets.mean()
        return self.head(self.noise(x + self.blocks[1](self.blocks[0](x).tanh())))


class Norm(nn.BatchNorm1d):
    def __init__(self, width):
        super().__init__(width, affine=False)

    def forward(self, x):
        return super().forward(x.float())


class ResumableBatches:
    """Global batches that depend on the position and, if `stochastic`, on the global RNGs."""

    def __init__(self, stochastic, split):
        self.position, self.stochastic, self.split = 0, stochastic, split

    def __next__(self):
        self.position += 1
        seed = self.position + self.stochastic * (random.randrange(99) + np.random.randint(99))
        tokens = torch.randint(CLASSES, (12,), generator=torch.Generator().manual_seed(seed))
        if self.split:
            tokens = tokens[dist.get_rank() :: dist.get_world_size()]
        return tokens, (3 * tokens + 1) % CLASSES

    def state_dict(self):
        return {"batches": self.position}

    def load_state_dict(self, state):
        self.position = state["batches"]


class ResumableRun:
    def __init__(
        self,
        optimizer="adamw",
        schedule="cosine",
        precision="fp32",
        parallelism="single",
        *,
        seed=0,
        stochastic=True,
        width=WIDTH,
    ):
        torch.manual_seed(seed)
        recipe = Recipe(
            (OPTIMIZERS | SHARDING_OPTIMIZERS)[optimizer],
            SCHEDULES[schedule],
            PRECISIONS[precision],
            PARALLELISMS[parallelism],
            max_grad_norm=1.0,
        )
        self.step = apply_recipe(Net(width, stochastic), recipe)
        if precision == "fp16":
            self.step.scaler.set_growth_interval(3)
        rank = dist.get_rank() if parallelism != "single" else 0
        for set_seed in (torch.manual_seed, random.seed, np.random.seed):
            set_seed(100 * seed + rank)
        self.batches = ResumableBatches(stochastic, split=parallelism != "single")
        self.state = TrainingState.of(self.step, data=self.batches)

    def train(self, until):
        self.losses = [self.step(next(self.batches)).loss.item() for _ in self.state.steps(until)]
        return self

    def get_weights(self):
        """Return the weights as lists, which can be pickled and compared exactly."""
        model = getattr(self.step.model, "module", self.step.model)
        return {
            name: gather_full_tensor(value).tolist() for name, value in model.state_dict().items()
        }


def gather_full_tensor(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def save_and_continue(directory, settings, at=4, until=9, **options):
    """Save at step `at`, and return the weights at the checkpoint and at the end."""
    run = ResumableRun(*settings, **options).train(at)
    Checkpoints(directory, run.state).save()
    return run.get_weights(), run.train(until).get_weights()


def resume_and_continue(directory, settings, until=9, **options):
    """Resume a differently seeded run. Return the same two weights, and the warnings."""
    run = ResumableRun(*settings, seed=1, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert Checkpoints(directory, run.state).resume()
    return run.get_weights(), run.train(until).get_weights(), [str(w.message) for w in caught]


def train_uninterrupted(settings, until=9, **options):
    return ResumableRun(*settings, **options).train(until).get_weights()
