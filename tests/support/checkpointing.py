"""Models for the checkpointing tests, and measurements that share no code with the planner."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from nexus.training.gradient_methods import (
    SelectiveCheckpointConfig,
    apply_selective_checkpointing,
    flop_counter,
)
from nexus_bench.harness._torch import iter_plain_tensors
from nexus_bench.harness.probes.memory_tracker import StorageTracker
from nexus_bench.workloads.decoder import Decoder

POLICIES = {
    "none": SelectiveCheckpointConfig("none"),
    "all": SelectiveCheckpointConfig("all"),
    "segments": SelectiveCheckpointConfig("all", segment_length=3),
    "alternate": SelectiveCheckpointConfig("alternate"),
    "heavy_ops": SelectiveCheckpointConfig("heavy_ops"),
    "auto": SelectiveCheckpointConfig("auto"),
    "custom": SelectiveCheckpointConfig("custom", keep_ops=[torch.ops.aten.mm]),
}


def build_decoder(layers=4, width=32, seed=0):
    torch.manual_seed(seed)
    return Decoder(layers, width, heads=2, vocab_size=32, tied=True)


def generate_tokens(batch=2, length=16, seed=0):
    return torch.randint(32, (batch, length), generator=torch.Generator().manual_seed(seed))


class RandomInPlaceBlock(nn.Module):
    """Samples random numbers between its matmuls, and mutates their results in place."""

    def __init__(self, width):
        super().__init__()
        self.norm = nn.BatchNorm1d(width)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width)
        self.gate = nn.Linear(width, width, bias=False)

    def forward(self, x, *, scale):
        hidden = self.up(F.dropout(self.norm(x), 0.3)).mul_(2).relu_()
        update = self.down(F.dropout(hidden + torch.rand_like(hidden), 0.3).tanh())
        update += x
        return x + F.dropout(self.gate(update).sigmoid(), 0.3) * scale


class InputMutatingBlock(nn.Linear):
    def forward(self, x, *, scale):
        skip = x.mul_(scale + 1).clone()
        return skip + super().forward(F.gelu(x).sin()).tanh().sin().cos()


class BlockStack(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x):
        for depth, block in enumerate(self.blocks):
            x = block(x, scale=1 / (depth + 1))
        return x


def copy_with_checkpointing(model, config):
    return apply_selective_checkpointing(copy.deepcopy(model), config)


def run_passes(model, inputs, passes=2, dtype=None):
    """Return all that checkpointing must preserve. Policy `auto` applies its plan from pass 2."""
    torch.manual_seed(1)
    for _ in range(passes):
        with torch.autocast(inputs.device.type, dtype, enabled=dtype is not None):
            output = model(inputs.clone())
        getattr(output, "logits", output).float().square().mean().backward()
    return {
        "gradients": {name: p.grad for name, p in model.named_parameters()},
        "state": model.state_dict(),
        "next random number": torch.rand(1, device=inputs.device),
    }


def assert_bitwise_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def measure_retained_bytes(model, inputs, forward=None):
    """Return the bytes that are live after the forward pass, excluding weights and inputs."""
    with StorageTracker() as tracker:
        for tensor in (*iter_plain_tensors(inputs), *model.parameters(), *model.buffers()):
            tensor.detach()  # the tracker registers a storage when it first sees a view of it
        before = tracker.live
        output = (forward or model)(inputs)
        retained = tracker.live - before
    del output
    return retained


def count_step_flops(model, inputs):
    with flop_counter() as counter:
        model(inputs).sum().backward()
    return counter.get_total_flops()
