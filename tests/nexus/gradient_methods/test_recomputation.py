"""Recomputation sees the module state and arguments of the forward pass, with no side effects."""

import random
from collections import UserDict
from dataclasses import dataclass
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointError

from nexus.training import SelectiveCheckpoint, SelectiveCheckpointConfig
from nexus.training.gradient_methods import apply_selective_checkpointing
from nexus_bench.harness.probes.memory_tracker import StorageTracker
from tests.support.checkpointing import (
    POLICIES,
    assert_bitwise_equal,
    copy_with_checkpointing,
    measure_retained_bytes,
    run_passes,
)
from tests.support.side_effects import (
    EFFECTS,
    SideEffectLayer,
    X,
    apply_rrelu,
    build_stack,
    mutate_buffer_data,
    mutate_containers,
)


def build_block(*layers):
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), *layers)


class LazyTableLayer(nn.Linear):
    def forward(self, x):
        if not hasattr(self, "table"):
            self.table = torch.ones(8, 8) @ torch.eye(8)
        return ((x @ self.weight).sin() @ self.weight).sin() + self.table + self.bias


class RunningMeanLayer(nn.Linear):
    """Counts its calls, and replaces its buffer."""

    def __init__(self):
        super().__init__(8, 8)
        self.calls = 0
        self.register_buffer("mean", torch.zeros(8))

    def forward(self, x):
        self.calls += 1
        self.mean = self.mean.lerp(x.detach().mean(0), 1 / (1 + self.calls))
        return super().forward(x - self.mean).sin()


class InnerGradientLayer(nn.Linear):
    def forward(self, x):
        energy = super().forward(x.requires_grad_()).sin().sum()
        (force,) = torch.autograd.grad(energy, x, create_graph=True)
        return super().forward(super().forward(force).sin()).sin()


BLOCKS = {
    "spectral norm": lambda: build_block(nn.utils.spectral_norm(nn.Linear(8, 8)), nn.Tanh()),
    "lazy layers": lambda: build_block(nn.LazyBatchNorm1d(), nn.Tanh()),
    "saves before sampling": lambda: build_block(nn.RReLU()),
    "builds a table": partial(LazyTableLayer, 8, 8),
    "averages": RunningMeanLayer,
    "takes a gradient": partial(InnerGradientLayer, 8, 8),
}


@pytest.mark.parametrize("policy", ["segments", "heavy_ops", "custom"])
@pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)
def test_blocks_with_side_effects_match_autograd(block, policy):
    def build_model():
        return build_stack(lambda: nn.Sequential(nn.Linear(8, 8, False), block()))

    actual = run_passes(apply_selective_checkpointing(build_model(), POLICIES[policy]), X)
    assert_bitwise_equal(actual, run_passes(build_model(), X))


def build_seeded_stack(block):
    random.seed(0)
    np.random.seed(0)
    return build_stack(block)


@pytest.mark.parametrize(("policy", "start"), [("all", 0), ("segments", 1), ("custom", 2)])
@pytest.mark.parametrize("effect", EFFECTS)
def test_side_effects_without_a_version_change_match_autograd(effect, policy, start):
    def build_model():
        return build_seeded_stack(partial(SideEffectLayer, effect, start))

    expected = run_passes(build_model(), X, passes=3)
    assert_bitwise_equal(
        run_passes(apply_selective_checkpointing(build_model(), POLICIES[policy]), X, 3), expected
    )


@pytest.mark.parametrize("sample", [random.random, np.random.rand])
def test_data_loader_rng_is_not_restored_by_recomputation(sample):
    model = apply_selective_checkpointing(build_seeded_stack(build_block), POLICIES["all"])
    loss, samples = model(X).sum(), [sample()]
    for block in model:  # simulates another thread
        block[0].register_forward_pre_hook(lambda *_: samples.append(sample()))
    loss.backward()
    assert len(set(samples)) == len(samples) == 1 + len(model)


@pytest.mark.parametrize("effect", [mutate_buffer_data, mutate_containers, apply_rrelu])
def test_modules_called_by_a_lambda_are_restored(effect):
    def compute_results(call):
        model = build_seeded_stack(partial(SideEffectLayer, effect))
        model.forward = lambda x: call(lambda y: model[1](model[0](y)), x)
        return run_passes(model, X)["gradients"], model.state_dict()

    assert_bitwise_equal(
        compute_results(SelectiveCheckpoint()), compute_results(lambda function, x: function(x))
    )


@pytest.mark.parametrize("mutate", [torch.Tensor.relu_, lambda x: x.data.mul_(2)])
def test_input_mutation_may_start_in_a_later_call(mutate):
    def compute_results(model):
        model(X.clone())
        for block in model:
            block[0].register_forward_pre_hook(lambda _, args: [mutate(*args), None][1])
        return run_passes(model, X)

    baseline = build_stack(build_block)
    assert_bitwise_equal(
        compute_results(copy_with_checkpointing(baseline, POLICIES["all"])),
        compute_results(baseline),
    )


def test_mutation_of_a_cached_result_may_start_in_a_later_call():
    def compute_results(model):
        model(X)
        for block in model:
            block[2].register_forward_hook(lambda _, __, y: y.mul_(2))
            block[3].inplace = True
        return run_passes(model, X)

    baseline = build_stack(lambda: build_block(nn.LeakyReLU(), nn.Linear(8, 8)))
    config = SelectiveCheckpointConfig("custom", keep_ops="aten.addmm")
    assert_bitwise_equal(
        compute_results(copy_with_checkpointing(baseline, config)), compute_results(baseline)
    )


@pytest.mark.parametrize("policy", ["all", "heavy_ops"])
def test_compiled_code_inside_a_block_matches_autograd(policy):
    def block():
        block = build_block(nn.RReLU())
        block[1].forward = torch.compile(lambda x: (x @ x).mul_(2).tanh(), backend="aot_eager")
        return block

    model = apply_selective_checkpointing(build_stack(block), POLICIES[policy])
    assert_bitwise_equal(run_passes(model, X), run_passes(build_stack(block), X))


def test_modules_changed_before_backward_are_restored():
    def compute_gradients(model):
        torch.manual_seed(1)
        substitutes = {name: 2 * weight for name, weight in model.named_parameters()}
        loss = torch.func.functional_call(model, substitutes, X).sum()
        model.eval()
        return torch.autograd.grad(loss, list(model.parameters()))

    baseline = build_stack(lambda: build_block(nn.Dropout(), nn.Tanh()))
    assert_bitwise_equal(
        compute_gradients(copy_with_checkpointing(baseline, POLICIES["all"])),
        compute_gradients(baseline),
    )


def test_partial_call_updates_batch_norm_once():
    block = build_block(nn.BatchNorm1d(8))
    SelectiveCheckpoint()(partial(block.forward, X)).sum().backward()
    assert block[-1].num_batches_tracked == 1


def test_stored_outputs_do_not_retain_earlier_graphs():
    def store_results(layer, _, y):
        layer.last, layer.statistics = y.sin(), {"variance": y.var()}

    with StorageTracker() as tracker:
        model, live = build_stack(build_block), []
        model[1][0].register_forward_hook(store_results)
        apply_selective_checkpointing(model, POLICIES["all"])
        for _ in range(4):
            model(X).sum().backward()
            live.append(tracker.live)
    assert live[-1] == live[-2]


def test_external_cache_cannot_shift_cached_results():
    table, layer = cache(lambda: torch.ones(8, 4) @ torch.ones(4, 8)), nn.Linear(8, 8, False)
    y = SelectiveCheckpoint(POLICIES["custom"])(lambda x: (table() + layer(x)).sin(), X)
    with pytest.raises(CheckpointError, match="same operators in both passes"):
        y.sum().backward()


def test_input_mutation_only_in_training_matches_autograd():
    def compute_results(model):
        for training in (False, True, False):
            model.train(training)(X.clone())
        return run_passes(model.train(), X)

    baseline = build_stack(lambda: nn.Sequential(nn.Dropout(inplace=True), nn.Linear(8, 8)))
    assert_bitwise_equal(
        compute_results(copy_with_checkpointing(baseline, POLICIES["all"])),
        compute_results(baseline),
    )


@dataclass(slots=True)
class Graph:
    x: torch.Tensor


class Encoding(UserDict):
    x = property(lambda self: self["x"], lambda self, x: self.update(x=x))


class RecordUpdatingBlock(nn.Sequential):
    def forward(self, record):
        record.x = super().forward(record.x)
        return record


class RecordModel(nn.Module):
    def __init__(self, record_class):
        super().__init__()
        self.record_class, self.blocks = (
            record_class,
            build_stack(lambda: RecordUpdatingBlock(*build_block())),
        )

    def forward(self, x):
        return self.blocks(self.record_class(x=x)).x


@pytest.mark.parametrize("record_class", [Graph, SimpleNamespace, Encoding])
def test_tensors_inside_objects_are_inputs_like_any_other(record_class):
    for config in (POLICIES["segments"], POLICIES["heavy_ops"]):
        model, tensor_model = (
            copy_with_checkpointing(RecordModel(record_class), config),
            copy_with_checkpointing(build_stack(build_block), config),
        )
        assert_bitwise_equal(run_passes(model, X), run_passes(RecordModel(record_class), X))
        assert measure_retained_bytes(model, X) == measure_retained_bytes(tensor_model, X)
