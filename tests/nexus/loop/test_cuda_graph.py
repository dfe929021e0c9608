"""A graphed step trains exactly as an ordinary one. On a CPU, a double replaces the graph."""

import random
import weakref
from collections import UserDict
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from nexus.training import (
    ActivationOffloader,
    Checkpoints,
    CompileConfig,
    HealthMonitor,
    Recipe,
    Rollback,
    RollbackConfig,
    Switches,
    TrainingState,
    apply_recipe,
)
from nexus.training.distributed import DDPConfig, TensorParallelConfig
from nexus.training.gradient_methods import SelectiveCheckpointConfig
from nexus.training.loop.graphed_step import MAX_SIGNATURES, WARM_UP_STEPS
from nexus.training.mixed_precision import PrecisionConfig
from tests.support.cuda_graphs import simulate_cuda_graphs
from tests.support.training_runs import OPTIMIZERS, SCHEDULES

WIDTH = 32
STEPS = WARM_UP_STEPS + 4
PASSES, WHOLE = "forward and backward", "whole step"
RECIPE = Recipe(OPTIMIZERS["adamw"], SCHEDULES["cosine"], max_grad_norm=0.5, cuda_graph=True)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    with simulate_cuda_graphs() if request.param == "cpu" else nullcontext():
        yield request.param


class Net(nn.Module):
    def __init__(self, transform=lambda _, x: x):
        super().__init__()
        self.first, self.second, self.head = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.dropout, self.norm = nn.Dropout(0.2), nn.BatchNorm1d(WIDTH, affine=False)
        self.transform, self.call_count = transform, 0

    def forward(self, x):
        if not torch.compiler.is_compiling():  # or each new count would be compiled
            self.call_count += 1
        x = self.transform(self, self.norm(self.dropout(self.first(x)).float()))
        return self.head(self.second(x.tanh()))


def create_batch(seed, device, rows=32):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(rows, WIDTH, generator=generator)
    targets = inputs.argmax(1).masked_fill(torch.rand(rows, generator=generator) < 0.3, -100)
    return inputs.to(device), targets.to(device)


def create_step(device, recipe=RECIPE, **options):
    torch.manual_seed(0)
    return apply_recipe(Net(**options), recipe, device)


def train(step, numbers=range(STEPS)):
    return [step(create_batch(number, step.device))[:2] for number in numbers]


def assert_matches_ordinary_step(device, run=train, code_path=WHOLE, **options):
    """Compare the result of `run` and the final state, with and without graphs."""
    results = []
    for cuda_graph in (False, True):
        step = create_step(device, replace(RECIPE, cuda_graph=cuda_graph, **options))
        results.append((run(step), step.model.state_dict(), step.scheduler.get_last_lr()))
    assert step.graph_code_path == code_path
    tolerances = {"rtol": 0, "atol": 0} if device == "cpu" else {}
    torch.testing.assert_close(results[1], results[0], **tolerances)
    return step


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_matches_ordinary_step(device, name):
    code_path = PASSES if name in ("torch", "sophia", "prodigy", "soap") else WHOLE
    step = assert_matches_ordinary_step(device, code_path=code_path, optimizer=OPTIMIZERS[name])
    call_count = step.model.call_count
    train(step, [0])
    assert step.model.call_count == call_count


@pytest.mark.parametrize(
    "precision",
    [
        PrecisionConfig("bf16"),
        PrecisionConfig("bf16", master_weights=False),
        pytest.param(PrecisionConfig("fp8"), marks=pytest.mark.slow),
        pytest.param(PrecisionConfig("mxfp8", master_weights=False), marks=pytest.mark.slow),
        pytest.param(PrecisionConfig("mxfp4"), marks=pytest.mark.slow),
    ],
    ids=lambda precision: f"{precision.name}-{precision.master_weights}",
)
def test_each_precision_matches_ordinary_step(device, precision):
    assert_matches_ordinary_step(device, precision=precision)


def test_fp16_overflow_skips_replayed_step(device):
    def run(step):
        results = train(step)
        step.scaler.update(2.0**40)
        assert not step(create_batch(0, device)).updated
        step.scaler.update(8.0)
        return [loss for loss, _ in results + train(step, range(2))]

    assert_matches_ordinary_step(device, run, PASSES, precision=PrecisionConfig("fp16"))


def test_accumulation_and_changing_shapes_match_ordinary_step(device):
    def run(step):
        return [
            step(*(create_batch(number + rows, device, rows) for rows in row_counts))[:2]
            for number in range(STEPS)
            for row_counts in ([8], [16], [8, 24])
        ]

    assert_matches_ordinary_step(device, run, max_grad_norm=None, schedule=SCHEDULES["sgdr"])


def test_evaluation_between_steps_matches_ordinary_step(device):
    def run(step):
        return [(train(step, [n]), step.evaluate([create_batch(n, device)])) for n in range(STEPS)]

    assert_matches_ordinary_step(device, run, optimizer=OPTIMIZERS["schedule_free"])


def test_resume_and_rollback_match_ordinary_step(device, tmp_path):
    def run(step):
        state = TrainingState.of(step)
        rollback = Rollback(state, RollbackConfig(every=2))
        checkpoints = Checkpoints(tmp_path / type(step).__name__, state)
        first = train(step, state.steps(STEPS))
        checkpoints.save()
        second = train(step, state.steps(STEPS + 2))
        assert checkpoints.resume()
        torch.testing.assert_close(train(step, state.steps(STEPS + 2)), second)
        assert rollback.undoes(float("nan"))
        return first, second, train(step, range(3))

    assert_matches_ordinary_step(device, run, schedule=SCHEDULES["sgdr"])


@pytest.mark.parametrize(
    "change",
    [
        lambda step: step.model.dropout.eval(),
        lambda step: step.model.first.requires_grad_(False),
        lambda step: setattr(step, "max_grad_norm", 0.01),
        lambda step: setattr(step.model.head.bias, "data", step.model.head.bias.data + 1),
        lambda step: step.optimizer.param_groups[0].update(weight_decay=0.5),
    ],
)
def test_change_between_steps_takes_effect(device, change):
    def run(step):
        first = train(step)
        change(step)
        return first + train(step)

    assert_matches_ordinary_step(device, run, schedule=SCHEDULES["sgdr"])


def test_hooks_run_in_every_step(device):
    def run(step):
        health, observed = HealthMonitor.of(step, interval=2), []
        step.pre_update_hooks.append(lambda *_: observed.append(step.model.head.bias.grad.clone()))
        train(step)
        step.optimizer.register_step_post_hook(lambda *_: observed.append(torch.zeros(())))
        train(step, range(2))
        assert health.findings() == []
        return observed

    assert_matches_ordinary_step(device, run, PASSES)


def test_mapping_batch_is_replayed(device):
    def run(step):
        batches = (create_batch(number, device) for number in range(STEPS))
        return [step(UserDict(x=x, shift_labels=y)).loss for x, y in batches]

    assert_matches_ordinary_step(device, run)


def test_shapes_past_the_limit_run_without_graph_and_warn(device):
    step = create_step(device)
    for rows in range(2, 2 + MAX_SIGNATURES):
        step(create_batch(0, device, rows))
    with pytest.warns(UserWarning, match="keeps graphs for 16 batch shapes"):
        train(step)
    assert step.graph_code_path == "nothing"


def replace_buffer(model, x):
    model.norm.running_mean = model.norm.running_mean.clone()
    return x


def carry_attribute(model, x):
    model.average = 0.9 * getattr(model, "average", 0) + 0.1 * x.detach().mean()
    return x - model.average


@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        (lambda model, x: x / model.call_count, r"runs aten.div.Tensor\(4\) once and .*\(5\)"),
        (lambda _, x: x if random.random() < 2 else -x, "draws from Python's random module"),
        (lambda _, x: x if x.sum() > 0 else -x, "reads a tensor on the host"),
        (lambda _, x: x if torch.rand(()) < 2 else -x, "reads a tensor|on the same batch it runs"),
        (lambda _, x: x * x[x > 0].mean(), "reads a tensor on the host in aten.index"),
        (lambda _, x: x * len(x.nonzero()), "reads a tensor on the host in aten.nonzero"),
        (carry_attribute, "reads a tensor that the previous step allocated"),
        (replace_buffer, "replaces a parameter or a buffer"),
    ],
)
def test_step_that_a_graph_cannot_repeat_is_refused(device, transform, cause):
    step = create_step(device, transform=transform)
    with pytest.raises(ValueError, match=f"cuda_graph=True cannot capture this step: .*({cause})"):
        train(step)
    assert all(p.isfinite().all() and p.grad is None for p in step.model.parameters())


def test_read_that_only_a_later_shape_makes_is_refused(device):
    step = create_step(device, transform=lambda _, x: x if len(x) > 8 or x.sum() > 0 else -x)
    train(step)
    for number in range(WARM_UP_STEPS):
        step(create_batch(number, device, rows=8))
    with pytest.raises(ValueError, match="reads a tensor on the host"):
        step(create_batch(0, device, rows=8))


def test_attribute_that_a_step_only_writes_is_allowed(device):
    def store_activation(model, x):
        model.activation = x.detach() * 2
        return x

    step = create_step(device, transform=store_activation)
    train(step)
    assert step.graph_code_path == WHOLE


def test_cache_that_a_graph_reads_outlives_its_replacement(device):
    def add_positions(model, x):
        if len(getattr(model, "positions", ())) < len(x):
            model.positions = torch.arange(len(x), device=x.device)[:, None] / 64
        return x + model.positions[: len(x)]

    step = create_step(device, transform=add_positions)
    train(step)
    storage = weakref.ref(step.model.positions.untyped_storage())
    step(create_batch(0, device, rows=64))
    # The CPU double holds its operands, so the test looks at the step's own reference.
    assert storage() in next(iter(step._cache.signatures.values())).passes.storages


def test_warm_up_lasts_until_every_shape_is_captured(device):
    step, states = create_step(device), []
    for rows in [8] * (WARM_UP_STEPS + 2) + [16]:
        step(create_batch(0, device, rows))
        states.append(step.is_warming_up)
    assert states == [True] * (WARM_UP_STEPS + 1) + [False, True]


def test_transformers_model_compiled_per_block_is_refused():
    model = Net()
    model.can_generate = lambda: True
    recipe = replace(RECIPE, compile=CompileConfig(per_block=True))
    with simulate_cuda_graphs(), pytest.raises(ValueError, match="Set per_block=None"):
        apply_recipe(model, recipe, "cpu")


def test_warm_up_sees_the_strides_of_the_capture(device):
    step, strides = create_step(device), set()
    step.model.register_forward_pre_hook(lambda _, inputs: strides.add(inputs[0].stride()))
    inputs, targets = create_batch(0, device)
    for _ in range(STEPS):
        step((inputs.repeat(1, 2)[:, :WIDTH], targets))
    assert (step.graph_code_path, strides) == (WHOLE, {(WIDTH, 1)})


def test_batch_of_unknown_type_is_refused(device):
    with pytest.raises(ValueError, match="a batch holds an object of type SimpleNamespace"):
        create_step(device)(SimpleNamespace())


@pytest.mark.parametrize(
    "options",
    [
        {"checkpointing": SelectiveCheckpointConfig()},
        {"compile": CompileConfig("reduce-overhead")},
        {"compile": CompileConfig("max-autotune")},
        {"offload": ActivationOffloader(True)},
        {"parallelism": DDPConfig()},
        {"tensor_parallel": TensorParallelConfig(2)},
        {"step": lambda model, optimizer, batch: 0.0},
        {"step_in_backward": True},
        {"switches": Switches(set_to_none=False)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_incompatible_recipe_is_refused(options):
    with simulate_cuda_graphs(), pytest.raises(ValueError, match="cannot be one CUDA graph"):
        create_step("cpu", replace(RECIPE, **options))


def test_cpu_is_refused():
    with pytest.raises(ValueError, match="cuda_graph replays CUDA graphs, so it needs a GPU"):
        create_step("cpu")


@pytest.mark.gpu
def test_compiled_step_matches_ordinary_step():
    assert_matches_ordinary_step("cuda", compile=CompileConfig(), precision=PrecisionConfig("bf16"))


@pytest.mark.gpu
def test_replayed_step_does_not_synchronize():
    step, batch = create_step("cuda"), create_batch(0, "cuda")
    HealthMonitor.of(step)
    train(step)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert step.graph_code_path == WHOLE


@pytest.mark.slow
def test_transformers_model_with_fused_loss_matches_ordinary_step(device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=8192, num_hidden_layers=2, **sizes)
    losses = []
    for cuda_graph in (False, True):
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(config)
        step = apply_recipe(model, replace(RECIPE, cuda_graph=cuda_graph), device)
        batches = torch.randint(8192, (STEPS, 4, 32), device=device)
        losses.append([step({"input_ids": ids, "labels": ids}).loss for ids in batches])
    assert step.graph_code_path == WHOLE
    torch.testing.assert_close(losses[1], losses[0], rtol=1e-4, atol=0)
