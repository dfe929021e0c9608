"""Optimizers on multiple gloo ranks match a single process."""

import os
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from nexus.training import Objective, TrainingStep
from nexus.training.optimizers import Prodigy, muon
from tests.support.optimizers import (
    OPTIMIZERS,
    assert_bitwise_equal,
    each_optimizer,
    make_params,
    run_steps,
    set_gradients,
    snapshot_tensors,
    take_step,
)

# Row counts that 2 and 3 ranks do not divide, fewer rows than ranks, and a convolution kernel.
SHAPES = [(7, 7), (7, 7), (7, 7), (7, 7), (2, 2), (5, 4, 3, 3), (1, 9), (7,), (1,)]
OPTIONS = {"muon": {"product_dtype": None}, "soap": {"max_precond_dim": 8}}


def build_optimizer(name, params):
    return OPTIMIZERS[name](params, **OPTIONS.get(name, {}))


def build_sharded_model(dtype=torch.float64):
    model = nn.Module()
    for index, param in enumerate(make_params(SHAPES, dtype)):
        model.register_parameter(f"p{index}", param)
    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def _train_model(name, wrap):
    torch.manual_seed(0)
    layers = [nn.Embedding(5, 5), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5), nn.Linear(5, 5)]
    model = nn.Sequential(*layers).double()
    model[-1].weight = model[0].weight
    batches = torch.randint(5, (5, 2, 6, 16))
    if wrap:
        batches = batches.chunk(dist.get_world_size(), dim=2)[dist.get_rank()]
        model = wrap(model)
    step = TrainingStep(
        model, build_optimizer(name, model.parameters()), objective=Objective(_compute_loss)
    )
    for batch in batches:
        step(tuple(batch))
    return snapshot_tensors(model.parameters())


def _compute_loss(model, batch):
    return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())


@each_optimizer
@pytest.mark.parametrize(("world_size", "wrap"), [(2, DistributedDataParallel), (3, fully_shard)])
def test_training_equals_one_process(ranks, name, world_size, wrap):
    expected = _train_model(name, None)
    for result in ranks.run(world_size, _train_model, name, wrap):
        # Where a gradient has no component, SOAP divides its rounding error by eps.
        assert_close(result, expected, rtol=0, atol=1e-6 if name == "soap" else 1e-10)


def _train_dtensors(name, mesh_shape, placements):
    mesh = init_device_mesh("cpu", mesh_shape)
    params = [
        nn.Parameter(
            distribute_tensor(p, mesh, placements if p.ndim > 1 else [Shard(0)] * mesh.ndim)
        )
        for p in make_params(SHAPES, torch.float64)
    ]
    return run_steps(build_optimizer(name, params), 5)


@each_optimizer
@pytest.mark.parametrize(
    ("mesh_shape", "placements"),
    [((3,), [Shard(0)]), ((2,), [Shard(1)]), ((2,), [Replicate()])],
    ids=["rows", "columns", "replicated"],
)
def test_uneven_shards_equal_one_process(ranks, name, mesh_shape, placements):
    expected = run_steps(build_optimizer(name, make_params(SHAPES, torch.float64)), 5)
    for result in ranks.run(mesh_shape[0], _train_dtensors, name, mesh_shape, placements):
        assert_close(result, expected)


def _train_shards_in_the_interpreter(name):
    results = []
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        for flag in ("triton", False):
            params = list(build_sharded_model(torch.float32).parameters())
            optimizer = OPTIMIZERS[name](params, compile=flag)
            results.append((run_steps(optimizer, 3), optimizer.code_path))
    return results


@pytest.mark.slow
@pytest.mark.parametrize("name", ["prodigy", "muon"])
def test_multi_tensor_kernel_updates_uneven_and_empty_shards(ranks, name):
    pytest.importorskip("triton")
    for (actual, code_path), (expected, _) in ranks.run(2, _train_shards_in_the_interpreter, name):
        assert code_path == "compiled (multi-tensor)"
        assert_close(actual, expected)


def _train_on_two_axes(layout):
    results = {}
    mesh = layout and init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    for name in ("prodigy", "muon", "soap"):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).double()
        if layout == "fsdp2 over tp":
            plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
            fully_shard(parallelize_module(model, mesh["inner"], plan), mesh=mesh["outer"])
        elif layout == "hybrid":
            fully_shard(model, mesh=mesh)
        results[name] = run_steps(build_optimizer(name, model.parameters()), 5)
    return results


@pytest.mark.parametrize("layout", ["hybrid", "fsdp2 over tp"])
def test_two_mesh_axes_equal_one_process(ranks, layout):
    expected = _train_on_two_axes(None)
    for result in ranks.run(4, _train_on_two_axes, layout):
        assert_close(result, expected)


def _count_owned_matrices():
    with mock.patch.object(
        muon, "orthogonalize_matrices", wraps=muon.orthogonalize_matrices
    ) as spy:
        run_steps(build_optimizer("muon", build_sharded_model().parameters()), 1)
    soap = build_optimizer("soap", build_sharded_model().parameters())
    run_steps(soap, 2)
    return (
        sum(len(call.args[0]) for call in spy.call_args_list),
        sum(state.get("basis_0") is not None for state in soap.state.values()),
    )


def test_matrices_are_divided_among_the_ranks(ranks):
    orthogonalized, with_bases = zip(*ranks.run(3, _count_owned_matrices), strict=True)
    assert sorted(orthogonalized) == [2, 2, 3]
    assert sorted(with_bases) == [2, 2, 2]


def _train_and_save(name, directory, dtype, options=None):
    model = build_sharded_model(dtype)
    optimizer = build_optimizer(name, model.parameters())
    run_steps(optimizer, 5)
    getattr(optimizer, "eval", lambda: None)()
    saved = dict(zip("mo", get_state_dict(model, optimizer, options=options), strict=True))
    dcp.save(saved, checkpoint_id=directory)
    getattr(optimizer, "train", lambda: None)()
    return run_steps(optimizer, 4, start=5)


def _load_and_train(name, directory, dtype, options=None):
    model = build_sharded_model(dtype)
    optimizer = build_optimizer(name, model.parameters())
    saved = dict(zip("mo", get_state_dict(model, optimizer, options=options), strict=True))
    dcp.load(saved, checkpoint_id=directory)
    set_state_dict(
        model, optimizer, model_state_dict=saved["m"], optim_state_dict=saved["o"], options=options
    )
    getattr(optimizer, "train", lambda: None)()
    return run_steps(optimizer, 4, start=5)


@pytest.mark.parametrize(
    ("name", "flat"),
    [(name, False) for name in OPTIMIZERS]
    + [("prodigy", True), ("schedule_free", True), ("soap", True)],
)
def test_distributed_checkpoint_resumes_exactly(ranks, name, flat, tmp_path):
    arguments = name, tmp_path, torch.bfloat16, StateDictOptions(flatten_optimizer_state_dict=flat)
    expected = ranks.run(2, _train_and_save, *arguments)
    assert_bitwise_equal(ranks.run(2, _load_and_train, *arguments), expected)


@pytest.mark.parametrize("name", ["prodigy", "soap", "muon"])
def test_distributed_checkpoint_loads_at_another_world_size(ranks, name, tmp_path):
    arguments = name, tmp_path, torch.float64
    expected = ranks.run(2, _train_and_save, *arguments)[0]
    assert_close(ranks.run(3, _load_and_train, *arguments)[0], expected)


def _train_first_rows_only(name, sharded):
    params = (
        list(build_sharded_model().parameters()) if sharded else make_params(SHAPES, torch.float64)
    )
    optimizer = build_optimizer(name, params)

    def backward(step):
        for param, value in zip(params, make_params(SHAPES, torch.float64), strict=True):
            grad = value.detach() + step
            grad[1:] = 0
            param.grad = distribute_tensor(grad, param.device_mesh, [Shard(0)]) if sharded else grad

    # To the other ranks, the first step resembles a distributed checkpoint's initialization step.
    for step, lr in enumerate([0.0, 0.01, 0.01]):
        optimizer.param_groups[0]["lr"] = lr
        take_step(optimizer, partial(backward, step))
    return snapshot_tensors(params), [optimizer.state[param]["step"] for param in params]


@pytest.mark.parametrize("name", ["adamw", "prodigy", "muon"])
def test_ranks_with_zero_gradients_count_the_same_steps(ranks, name):
    expected = _train_first_rows_only(name, False)
    for result in ranks.run(2, _train_first_rows_only, name, True):
        assert_close(result, expected)


def _train_16_bit_replicas():
    torch.manual_seed(dist.get_rank())
    return run_steps(build_optimizer("adamw", make_params(dtype=torch.bfloat16)), 5)


def test_replicas_round_identically_regardless_of_their_seeds(ranks):
    assert_bitwise_equal(*ranks.run(2, _train_16_bit_replicas))


def _step_on_partial_sums():
    mesh = init_device_mesh("cpu", (2,))
    weight = nn.Parameter(distribute_tensor(torch.zeros(2), mesh, [Replicate()]))
    part = torch.tensor([[3.0, -3.0], [-1.0, 1.0]])[dist.get_rank()]
    weight.grad = DTensor.from_local(part, mesh, [Partial()])
    version = weight._version
    OPTIMIZERS["lion"]([weight], lr=1.0).step()
    assert weight._version > version
    return weight.to_local().tolist()


def test_partial_gradient_is_reduced_before_the_update(ranks):
    assert ranks.run(2, _step_on_partial_sums) == [[-1, 1]] * 2


def _train_prodigy_stage():
    params = make_params(dtype=torch.float64)
    local_params = params[dist.get_rank() :: 2]
    optimizer = Prodigy(local_params, stages=dist.group.WORLD)
    for step in range(20):
        take_step(optimizer, partial(set_gradients, params, step))
    return optimizer.d


def test_prodigy_has_one_d_across_pipeline_stages(ranks):
    reference = Prodigy(make_params(dtype=torch.float64))
    run_steps(reference, 20)
    assert ranks.run(2, _train_prodigy_stage) == pytest.approx([reference.d] * 2, rel=1e-6)


def _train_prodigy_with_inactive_stage(cause, is_pipelined):
    params = make_params(dtype=torch.float64)
    groups = [{"params": params[:3], "lr": 1.0}, {"params": params[3:], "lr": 1.0}]
    local_params = [groups[dist.get_rank()]] if is_pipelined else groups
    optimizer = Prodigy(local_params, d0=1e-3, stages=dist.group.WORLD if is_pipelined else None)
    for step in range(10):
        groups[1]["lr"] = float(step >= 5 or cause != "lr 0")
        for param in params[3:]:
            param.requires_grad_(step >= 5 or cause != "frozen")
        take_step(optimizer, partial(set_gradients, params, step))
    return optimizer.d


@pytest.mark.parametrize("cause", ["frozen", "lr 0"])
def test_stage_without_updates_still_tracks_d(ranks, cause):
    expected = _train_prodigy_with_inactive_stage(cause, False)
    assert expected > 1e-3
    actual = ranks.run(2, _train_prodigy_with_inactive_stage, cause, True)
    assert actual == pytest.approx([expected] * 2, rel=1e-6)


def _train_prodigy_across_checkpoint(directory):
    """The second stage is frozen until the checkpoint, and trains after it."""
    options = StateDictOptions(flatten_optimizer_state_dict=True)  # pipeline stages require it

    def build_stage():
        model = nn.ModuleDict({f"stage{dist.get_rank()}": nn.ParameterList(make_params())})
        model.requires_grad_(dist.get_rank() == 0)
        return model, Prodigy(model.parameters(), d0=1e-3, stages=dist.group.WORLD)

    def get_state(model, optimizer):
        return dict(zip("mo", get_state_dict(model, optimizer, options=options), strict=True))

    uninterrupted, resumed = build_stage(), build_stage()
    run_steps(uninterrupted[1], 10)
    dcp.save(get_state(*uninterrupted), checkpoint_id=directory)
    dcp.load(saved := get_state(*resumed), checkpoint_id=directory)
    set_state_dict(
        *resumed, model_state_dict=saved["m"], optim_state_dict=saved["o"], options=options
    )
    get_state(*resumed)  # would hang if only the frozen stage ran an initialization step
    return [
        (optimizer.d, model.requires_grad_() and run_steps(optimizer, 3, start=10))
        for model, optimizer in (uninterrupted, resumed)
    ]


def test_frozen_stage_keeps_d_across_a_distributed_checkpoint(ranks, tmp_path):
    for uninterrupted, resumed in ranks.run(2, _train_prodigy_across_checkpoint, tmp_path):
        assert uninterrupted[0] > 1e-3
        assert_bitwise_equal(resumed, uninterrupted)
