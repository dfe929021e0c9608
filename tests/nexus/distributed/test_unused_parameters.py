"""Parameters without a gradient on some ranks or on all train as in one process."""

import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from nexus.training import Recipe, apply_recipe
from nexus.training.distributed import (
    DDPConfig,
    FSDP2Config,
    mesh_of,
    wrap_model_ddp,
)
from tests.nexus.distributed.routed_model import RECIPES, RoutedModel, build_sgd, check_routed_model
from tests.support.parallel_training import (
    DDP,
    build_decoder,
    gather_full_tensor,
    make_parallel_options,
)


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("recipe", RECIPES)
def test_experts_that_vary_by_rank_and_step_equal_one_process(ranks, recipe, accumulation):
    ranks.run(2, check_routed_model, RECIPES[recipe], accumulation)


def test_ddp_waits_for_reentrant_checkpoints(ranks):
    ranks.run(2, check_routed_model, DDP, 1, True)


def test_step_in_backward_does_not_update_unused_parameters(ranks):
    ranks.run(2, check_routed_model, RECIPES["fsdp2"] | {"step_in_backward": True}, 1)


@pytest.mark.slow
@pytest.mark.parametrize("config", [DDPConfig(), FSDP2Config("hybrid", shard_size=2)], ids=str)
def test_four_ranks_equal_one_process(ranks, config):
    ranks.run(4, check_routed_model, {"parallelism": config}, 1)


def _check_custom_ddp_loop():
    model, store = wrap_model_ddp(RoutedModel()), dist.group.WORLD.get_group_store()
    key_counts = []
    for _ in range(3):
        model(torch.arange(5), dist.get_rank()).sum().backward()
        dist.barrier()
        key_counts.append(store.num_keys())
        dist.barrier()
    experts = model.module.blocks[0].experts
    assert [expert.weight.grad is None for expert in experts] == [False, False, True, True]
    assert len(set(key_counts)) == 1
    assert pickle.dumps(model)


def test_ddp_in_custom_loop_leaves_no_store_keys_and_can_be_pickled(ranks):
    ranks.run(2, _check_custom_ddp_loop)


def test_recipe_rejects_layerdrop_under_fsdp2():
    model = RoutedModel()
    model.layerdrop = 0.1
    with pytest.raises(ValueError, match=r"layerdrop=0\.1"):
        apply_recipe(model, Recipe(build_sgd, parallelism=FSDP2Config()))


class OptionalBias(nn.LayerNorm):
    """Uses its bias only for rows of even length, which only some replicas have."""

    def forward(self, hidden):
        bias = None if hidden.shape[1] % 2 else self.bias
        return nn.functional.layer_norm(hidden, self.normalized_shape, self.weight, bias)


def train_with_optional_bias(options):
    torch.manual_seed(0)
    model = build_decoder()
    model.norm = OptionalBias(model.head.in_features)
    step = apply_recipe(model, Recipe(build_sgd, **options))
    rank, rank_count = (mesh.data_rank, mesh.dp) if (mesh := mesh_of(model)) else (0, 1)
    for lengths in ((4, 5), (5, 5), (5, 4), (4, 4)):
        step(*[tuple(torch.randint(9, (2, 2, length))) for length in lengths][rank::rank_count])
    return {name: gather_full_tensor(param) for name, param in model.named_parameters()}


def _check_model_parallel_replicas(options):
    expected, actual = train_with_optional_bias({}), train_with_optional_bias(options)
    assert_close(actual, {name: expected[name] for name in actual})


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [make_parallel_options(tp=2, **DDP), make_parallel_options(pp=2, **DDP)],
    ids=["tp", "pp"],
)
def test_model_parallel_replicas_match_single_process(ranks, options):
    ranks.run(4, _check_model_parallel_replicas, options)
