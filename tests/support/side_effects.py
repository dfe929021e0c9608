"""Layers with side effects, which checkpointing and offloading must preserve."""

import random
from collections import deque

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

X = torch.linspace(-2, 2, 64).view(8, 8)


def build_stack(block):
    torch.manual_seed(0)
    return nn.Sequential(*(block() for _ in range(3)))


class CallCounter:
    def __init__(self):
        self.count = 0


class SideEffectLayer(nn.Linear):
    """Its result depends on `effect(self, x)`, from call number `start` on."""

    def __init__(self, effect, start=0):
        super().__init__(8, 8, False)
        self.effect, self.start, self.calls = effect, start, 0
        self.register_buffer("scale", torch.ones(8))
        self.history, self.recent, self.table = [], deque([1.0], 2), {"inner": [torch.ones(8)]}
        self.counter, self.generator = CallCounter(), torch.Generator().manual_seed(0)

    def forward(self, x):
        self.calls += 1
        y = super().forward(x + 1)
        return self.effect(self, y) if self.calls > self.start else y

    def get_extra_state(self):
        return [len(self.history), *self.recent, self.table["inner"][0], self.counter.count]


def mutate_buffer_data(layer, y):
    return (y * layer.scale.data.mul_(1.5).clone()).sin()


def mutate_buffer_after_use(layer, y):
    y = (y * layer.scale).sin()
    layer.scale.data[:4] += 1
    return y


def replace_buffer_data(layer, y):
    layer.scale.data = layer.scale + 1
    return (y + layer.scale).sin()


def mutate_weight(layer, y):
    layer.weight.data.add_(0.1)
    return y.sin()


def mutate_result(_, y):
    y = y.tanh()
    y.data.round_()
    return y


def mutate_containers(layer, y):
    layer.history.append(y.detach().mean())
    layer.recent.append(sum(layer.recent))
    layer.table["inner"][0].add_(1)
    layer.counter.count += 1
    offset = sum(layer.history) + layer.recent[0] + layer.counter.count
    return (y + offset + layer.table["inner"][0]).sin()


def sample_other_generators(layer, y):
    noise = torch.rand(8, generator=layer.generator) + random.random() + np.random.rand()
    return (y + noise).sin()


def apply_rrelu(_, y):
    return F.rrelu(y, training=True)


EFFECTS = [
    mutate_buffer_data,
    mutate_buffer_after_use,
    replace_buffer_data,
    mutate_weight,
    mutate_result,
    mutate_containers,
]
EFFECTS += [sample_other_generators, apply_rrelu]
