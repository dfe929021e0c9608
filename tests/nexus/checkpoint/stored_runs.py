"""The runs behind the checkpoints in data/, which the first release wrote. Never rewrite those."""

from functools import partial

import torch
from torch import nn

from nexus.training import (
    HealthMonitor,
    Recipe,
    Rollback,
    RollbackConfig,
    TrainingState,
    apply_recipe,
)
from nexus.training.mixed_precision import PrecisionConfig
from nexus.training.optimizers import SOAP, AdamW, Lion, Muon, Prodigy, ScheduleFreeAdamW, Sophia
from nexus.training.schedulers import SGDRScheduler, WarmupCosineScheduler, WSDScheduler

COSINE = partial(WarmupCosineScheduler, warmup_steps=2, total_steps=20)
WSD = partial(WSDScheduler, warmup_steps=2, stable_steps=3, decay_steps=15)
SGDR = partial(SGDRScheduler, cycle_steps=2, cycle_mult=2)


def create_batch(index, width):
    inputs = torch.randn(16, width, generator=torch.Generator().manual_seed(index))
    return inputs, inputs[:, :2].argmax(1)


class QuantizedRun:
    """MXFP8 weights and 8-bit state, with a health monitor, a rollback and four dead units."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        model = nn.Sequential(
            nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 2)
        )
        model[0].bias.data[:4] = -10
        recipe = Recipe(
            lambda model: AdamW(model.parameters(), lr=0.01, state_bits=8, compile=False),
            WSD,
            PrecisionConfig("mxfp8", master_weights=False),
            max_grad_norm=0.1,
        )
        self.step = apply_recipe(model, recipe)
        self.health = HealthMonitor.of(self.step, classes=2, interval=1, settling_steps=2)
        self.state = TrainingState.of(self.step, health=self.health)
        self.rollback = Rollback(self.state, RollbackConfig(every=2))

    def train(self, until, spike_at=None):
        for index in self.state.steps(until):
            loss = self.step(create_batch(index, 32)).loss.item()
            is_spike = index == spike_at and not self.rollback.spikes
            self.rollback.undoes(100.0 if is_spike else loss)


class EveryOptimizerRun:
    """One small model for each optimizer, with every schedule and the fp16 loss scaler."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        settings = {
            "lion": (Lion, COSINE, "fp16"),
            "sophia": (partial(Sophia, hessian_interval=3), WSD, "fp32"),
            "prodigy": (partial(Prodigy, d0=1e-3), SGDR, "fp32"),
            "schedule_free": (ScheduleFreeAdamW, None, "fp32"),
            "soap": (partial(SOAP, precondition_frequency=3), None, "fp32"),
            "muon": (partial(Muon, product_dtype="float32"), None, "fp32"),
        }
        self.steps, components = {}, {}
        for name, (optimizer_class, schedule, precision) in settings.items():
            model = nn.Linear(3, 2, bias=False)
            optimizer = optimizer_class(model.parameters(), compile=False)
            recipe = Recipe(lambda _, built=optimizer: built, schedule, PrecisionConfig(precision))
            step = self.steps[name] = apply_recipe(model, recipe)
            components |= {
                f"{name}_model": model,
                name: optimizer,
                f"{name}_schedule": step.scheduler,
            }
        self.state = TrainingState(nn.Identity(), scaler=self.steps["lion"].scaler, **components)

    def train(self, until):
        for index in self.state.steps(until):
            for step in self.steps.values():
                step(create_batch(index, 3))

    def get_weights(self):
        return {name: step.model.weight.flatten().tolist() for name, step in self.steps.items()}
