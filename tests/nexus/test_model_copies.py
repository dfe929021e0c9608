"""After any recipe, a model can be saved with `torch.save` and deep-copied."""

import copy
import io

import pytest
import torch
from torch import nn

from nexus.training import CompileConfig, Recipe, SelectiveCheckpointConfig, apply_recipe
from nexus.training._utils.forward_wrapper import list_forward_wrappers, wrap_forward
from nexus.training.distributed import (
    ContextParallelConfig,
    DDPConfig,
    PipelineConfig,
    TensorParallelConfig,
)
from nexus.training.loop import TrainingStep
from nexus.training.mixed_precision import PrecisionConfig
from nexus.training.optimizers import Lion
from tests.support.checkpointing import POLICIES, build_decoder, generate_tokens
from tests.support.graph_counter import GraphCounter

RECIPES = {
    "compile": {"compile": CompileConfig()},
    "compile, segments": {"compile": CompileConfig(), "checkpointing": POLICIES["segments"]},
    "auto": {"checkpointing": SelectiveCheckpointConfig("auto", budget=0.7)},
    "fp8": {"precision": PrecisionConfig("fp8"), "checkpointing": POLICIES["heavy_ops"]},
    "mxfp4 weights": {"precision": PrecisionConfig("mxfp4", master_weights=False)},
    "bf16 weights": {"precision": PrecisionConfig("bf16", master_weights=False)},
}


def build_optimizer(model):
    return Lion(model.parameters())


def save_and_load(model):
    buffer = io.BytesIO()
    torch.save(model, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=False)


def check_copies(options):
    model = build_decoder(layers=2)
    step = apply_recipe(model, Recipe(build_optimizer, **options))
    step((generate_tokens(), generate_tokens(seed=1)))
    copies = [copy.deepcopy(model), save_and_load(model)]
    expected = model(generate_tokens()).detach()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(torch.zeros_like(parameter))
    for duplicate in copies:
        output = duplicate(generate_tokens())
        torch.testing.assert_close(output.detach(), expected, rtol=0, atol=0)
        output.sum().backward()
        assert all(parameter.grad is not None for parameter in duplicate.parameters())
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.filterwarnings("ignore:.*boxed")
@pytest.mark.parametrize(
    "options",
    [
        pytest.param(options, id=name, marks=[pytest.mark.slow] if "segments" in name else [])
        for name, options in RECIPES.items()
    ],
)
def test_copy_runs_its_own_weights(options):
    with GraphCounter() as graphs:
        check_copies(options)
    assert bool(graphs.count) == ("compile" in options)


@pytest.mark.parametrize(
    "options",
    [
        {"parallelism": DDPConfig(), "checkpointing": POLICIES["all"]},
        {"tensor_parallel": TensorParallelConfig(2)},
        {"context_parallel": ContextParallelConfig(2)},
    ],
    ids=["ddp", "tp", "cp"],
)
def test_copy_runs_its_own_weights_on_each_rank(ranks, options):
    ranks.run(2, check_copies, options)


def check_pipeline_copies():
    model, batches = build_decoder(layers=2), [(generate_tokens(), generate_tokens(seed=1))]
    step = apply_recipe(model, Recipe(build_optimizer, pipeline=PipelineConfig(2)))
    step(*batches)
    copies, expected = [copy.deepcopy(model), save_and_load(model)], step.evaluate(batches)
    step(*batches)
    for duplicate in copies:
        loss = TrainingStep(duplicate, build_optimizer(duplicate)).evaluate(batches)
        assert loss == expected != step.evaluate(batches)


def test_copy_of_a_pipeline_stage_runs_its_own_weights(ranks):
    ranks.run(2, check_pipeline_copies)


def test_wrappers_are_listed_outermost_first_and_can_be_removed():
    module = nn.Identity()
    inner = wrap_forward(module, lambda _, forward, x: forward(x) + 1)
    outer = wrap_forward(module, lambda _, forward, x: forward(x) * 2)
    assert (module(1), list_forward_wrappers(module)) == (4, [outer, inner])
    outer.remove()
    assert (module(1), list_forward_wrappers(module)) == (2, [inner])
