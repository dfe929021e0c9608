"""Dropout masks are independent where activations differ by rank, and equal where they do not."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nexus.training import CompileConfig, Recipe, SelectiveCheckpointConfig
from nexus.training._utils.dtensor import get_local_tensor
from tests.support.graph_counter import GraphCounter
from tests.support.parallel_training import (
    DDP,
    FSDP2,
    MESHES,
    build_decoder,
    build_model_and_step,
    build_sgd,
    make_batch,
    make_parallel_options,
    parametrize_meshes,
)


class DropoutMLP(nn.Module):
    """An MLP with dropout before, between and after its projections, which records its masks."""

    def __init__(self, hidden):
        super().__init__()
        self.up, self.down, self.masks = nn.Linear(24, hidden), nn.Linear(hidden, 24), []

    def apply_dropout(self, x):
        mask = F.dropout(torch.ones_like(x), 0.5, self.training)
        self.masks.append(mask)
        return x * mask

    def forward(self, x):
        return self.apply_dropout(self.down(self.apply_dropout(self.up(self.apply_dropout(x)))))


def build_dropout_model(hidden=32):
    model = build_decoder(layers=2)
    for block in model.blocks:
        block.mlp = DropoutMLP(hidden)
    return model


def _collect_masks(recipe, hidden=32):
    """Return the three masks of this rank's first block, for each of two steps."""
    model, step = build_model_and_step(
        partial(build_dropout_model, hidden), Recipe(build_sgd, **recipe)
    )
    mlp, steps = next(b.mlp for b in model.blocks if [*b.parameters()]), []
    for _ in range(2):
        mlp.masks.clear()
        step(make_batch(4, 8, 0))
        steps.append([mask.flatten().tolist() for mask in mlp.masks[:3]])
    return steps


def assert_independent(first, second):
    agreement = [a == b for a, b in zip(first, second, strict=False)]
    assert sum(agreement) / len(agreement) == pytest.approx(0.5, abs=0.15)


def assert_only_hidden_units_differ(first, second):
    for first_masks, second_masks in zip(first, second, strict=True):
        assert (first_masks[0], first_masks[2]) == (second_masks[0], second_masks[2])
        assert_independent(first_masks[1], second_masks[1])
    assert_independent(first[0][1], first[1][1])


@pytest.mark.parametrize("hidden", [32, 35])
def test_tensor_parallel_shards_have_independent_masks(ranks, hidden):
    assert_only_hidden_units_differ(
        *ranks.run(2, _collect_masks, make_parallel_options(tp=2), hidden)
    )


def _collect_compiled_masks():
    with GraphCounter():
        return _collect_masks(make_parallel_options(tp=2, compile=CompileConfig()))


@pytest.mark.slow
def test_compiled_shards_have_independent_masks(ranks):
    assert_only_hidden_units_differ(*ranks.run(2, _collect_compiled_masks))


@pytest.mark.parametrize(
    "recipe",
    [make_parallel_options(cp=2), make_parallel_options(pp=2), DDP, FSDP2],
    ids=["cp", "pp", "ddp", "fsdp2"],
)
def test_context_pipeline_and_data_parallel_ranks_have_independent_masks(ranks, recipe):
    first, second = ranks.run(2, _collect_masks, recipe)
    assert_independent(first[0][0], second[0][0])
    assert_independent(first[0][0], first[1][0])


def build_attention_dropout_model():
    model = build_dropout_model()
    for block in model.blocks:
        block.attention.forward = partial(_run_attention, block.attention)
    return model


def _run_attention(self, x, rotation):
    heads = (
        p(x).unflatten(-1, (-1, 6)).transpose(1, 2) for p in (self.query, self.key, self.value)
    )
    mixed = F.scaled_dot_product_attention(*heads, dropout_p=0.5 * self.training)
    return self.out(mixed.transpose(1, 2).flatten(2))


def _check_recomputed_masks(options):
    def train_with_policy(policy):
        recipe = Recipe(build_sgd, checkpointing=SelectiveCheckpointConfig(policy), **options)
        model, step = build_model_and_step(build_attention_dropout_model, recipe)
        for seed in range(2):
            step(make_batch(4, 8, seed))
        return [get_local_tensor(parameter.detach()) for parameter in model.parameters()]

    for policy in ("all", "heavy_ops"):
        torch.testing.assert_close(
            train_with_policy(policy), train_with_policy("none"), rtol=0, atol=0
        )


@parametrize_meshes("tp", slow=["pp tp", "fsdp2 tp"])
def test_recomputation_repeats_the_masks(ranks, mesh):
    world_size, options = MESHES[mesh]
    ranks.run(world_size, _check_recomputed_masks, options)


def _is_rng_state_unchanged(options):
    _, step = build_model_and_step(build_decoder, Recipe(build_sgd, **options))
    before = torch.get_rng_state()
    step(make_batch(4, 8, 0))
    return torch.equal(torch.get_rng_state(), before)


def test_deterministic_model_leaves_rng_state_unchanged(ranks):
    assert all(ranks.run(2, _is_rng_state_unchanged, make_parallel_options(cp=2)))
