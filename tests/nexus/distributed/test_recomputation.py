"""Checkpointing policy `auto` under model parallelism, and compiled checkpoint segments."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

from nexus.training import CompileConfig, Recipe, SelectiveCheckpointConfig, apply_recipe
from nexus.training.distributed import build_mesh
from tests.support.graph_counter import GraphCounter
from tests.support.jobs import create_small_job, measure_on_ranks
from tests.support.parallel_training import (
    MESHES,
    assert_matches_single_process,
    build_decoder,
    build_model_and_step,
    build_sgd,
    gather_full_tensor,
    make_batch,
    make_parallel_options,
    parametrize_meshes,
)

SEGMENTS = {"checkpointing": SelectiveCheckpointConfig("all", segment_length=2)}


@pytest.mark.parametrize("parallelism", ["cp", "tp", "pp"])
def test_auto_budget_is_a_fraction_of_per_rank_activations(ranks, parallelism):
    def measure_activation_bytes(checkpointing):
        settings = {"model": "gpt-tiny", "batch_size": 8, "checkpointing": checkpointing}
        job = create_small_job("memory", parallelism=parallelism, **settings)
        return measure_on_ranks(ranks, job).memory.activation_bytes

    assert (
        0.3
        < measure_activation_bytes("{name: auto, budget: 0.6}") / measure_activation_bytes("none")
        <= 0.6
    )


def build_unevenly_sharded_model():
    """Build a model in which rank 0 holds twice as many hidden units as rank 1."""
    model = build_decoder()
    for block in model.blocks:
        block.mlp.gate, block.mlp.up = nn.Linear(24, 3), nn.Linear(24, 3)
        block.mlp.down = nn.Linear(3, 24)
    return model


def _list_recomputed_blocks(budget_bytes):
    checkpointing = SelectiveCheckpointConfig("auto", budget_bytes=budget_bytes)
    model, _ = build_model_and_step(
        build_unevenly_sharded_model,
        Recipe(build_sgd, checkpointing=checkpointing, **make_parallel_options(tp=2)),
    )
    model(make_batch(4, 8, 0)[0])  # no backward pass, which would hang if plans differed
    return [block.forward.call.runner.enabled for block in model.blocks]


def _collect_plans():
    return [_list_recomputed_blocks(budget) for budget in range(60_000, 120_000, 1500)]


@pytest.mark.slow
def test_ranks_with_unequal_shards_recompute_the_same_blocks(ranks):
    first, second = ranks.run(2, _collect_plans)
    assert first == second
    assert len(set(map(sum, first))) >= 3


def _reduce_rank_numbers():
    rank = dist.get_rank()
    return build_mesh("cpu", tp=2).all_reduce_max([rank, -rank])


def test_max_reduction_covers_only_ranks_that_run_the_same_blocks(ranks):
    assert ranks.run(4, _reduce_rank_numbers) == [[1, 0], [1, 0], [3, -2], [3, -2]]


@parametrize_meshes(slow=["cp 3", "tp", "1f1b", "pp cp", "fsdp2 cp tp"])
def test_auto_equals_one_process(ranks, mesh):
    world_size, options = MESHES[mesh]
    checkpointing = SelectiveCheckpointConfig("auto", budget=0.7)
    assert_matches_single_process(ranks, world_size, options | {"checkpointing": checkpointing})


@pytest.mark.filterwarnings("ignore:.*boxed")
def test_compiled_segments_save_one_input_each_and_match_eager():
    def run(**recipe):
        model, step = build_model_and_step(
            partial(build_decoder, layers=4), Recipe(build_sgd, **recipe)
        )
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            model(make_batch(4, 8, 0)[0])
        step(make_batch(4, 8, 0))
        return [tensor.shape for tensor in saved], model.state_dict()

    with GraphCounter() as graphs:
        shapes, weights = run(compile=CompileConfig(), **SEGMENTS)
    # One graph for the blocks, and one for the loss.
    assert graphs.count == 2, torch._dynamo.utils.counters["graph_break"]
    assert shapes == run(**SEGMENTS)[0]
    torch.testing.assert_close(weights, run()[1])


def test_segments_reject_whole_model_compilation():
    with pytest.raises(ValueError, match="Set per_block=None"):
        apply_recipe(
            build_decoder(), Recipe(build_sgd, compile=CompileConfig(per_block=False), **SEGMENTS)
        )


@parametrize_meshes(slow=["gpipe"])
def test_compiled_segments_handle_in_flight_microbatches_of_different_shapes(ranks, mesh):
    world_size, options = MESHES[mesh]
    assert_matches_single_process(
        ranks, world_size, options | SEGMENTS | {"compile": CompileConfig()}
    )


def _check_weights_and_count_graphs(options, policy):
    def train_one_step(**recipe):
        model, step = build_model_and_step(
            partial(build_decoder, layers=2), Recipe(build_sgd, **options, **recipe)
        )
        step(make_batch(4, 8, 0))
        return [gather_full_tensor(parameter) for parameter in model.parameters()]

    with GraphCounter() as graphs:
        actual = train_one_step(
            compile=CompileConfig(), checkpointing=SelectiveCheckpointConfig(policy)
        )
    torch.testing.assert_close(actual, train_one_step())
    return graphs.count


@pytest.mark.slow
@pytest.mark.parametrize(("mesh", "policy"), [("cp", "all"), ("tp", "all"), ("gpipe", "heavy_ops")])
def test_checkpointed_model_parallel_block_is_compiled(ranks, mesh, policy):
    world_size, options = MESHES[mesh]
    *earlier, last = ranks.run(world_size, _check_weights_and_count_graphs, options, policy)
    assert all(earlier)
    assert last > 1  # a block and the loss
