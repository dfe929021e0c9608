"""Quantized weights and 8-bit state on three ranks, so that every shape is sharded unevenly."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from nexus._torch import iter_inner_tensors
from nexus.training.mixed_precision.packed import (
    get_quantizer,
    quantize_parameter,
    unpacked_weights,
)
from nexus.training.optimizers import AdamW
from tests.support.optimizers import (
    MXFP4,
    MXFP8,
    OPTIMIZERS,
    assert_bitwise_equal,
    build_quantized_model,
    has_quantized_weights,
    run_steps,
    snapshot_tensors,
)


def _compute_output_and_gradients(model):
    output = model(torch.linspace(-1, 1, 3 * 37).view(3, 37))
    output.square().sum().backward()
    return snapshot_tensors([output, *(param.grad for param in model.parameters())])


def _run_sharded_forward_backward(quantizer):
    model = fully_shard(build_quantized_model(1, quantizer))
    model.load_state_dict(fully_shard(build_quantized_model(0, quantizer)).state_dict())
    results = _compute_output_and_gradients(model)
    assert has_quantized_weights(model, quantizer)
    stored_bytes = sum(t.untyped_storage().nbytes() for t in iter_inner_tensors(model[0].weight))
    return snapshot_tensors(model.parameters()), results, stored_bytes


@pytest.mark.parametrize(("quantizer", "row_bytes"), [(MXFP8, 37 + 2), (MXFP4, 19 + 2)], ids=str)
def test_shards_stay_quantized_and_match_unsharded_values(ranks, quantizer, row_bytes):
    model = build_quantized_model(0, quantizer)
    expected = _compute_output_and_gradients(model)
    for weights, results, stored_bytes in ranks.run(3, _run_sharded_forward_backward, quantizer):
        assert_bitwise_equal(weights, snapshot_tensors(model.parameters()))
        assert_close(results, expected)
        assert stored_bytes == 3 * row_bytes  # 7 rows, padded to 9


def _check_gather_after_step():
    model = fully_shard(build_quantized_model(), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    optimizer = AdamW(model.parameters(), lr=0.1)
    _compute_output_and_gradients(model)
    optimizer.step()
    stepped = snapshot_tensors([model[0].weight])
    model.unshard()
    assert not torch.equal(stepped[0], build_quantized_model()[0].weight)
    assert_bitwise_equal(snapshot_tensors([model[0].weight.float()]), stepped)


def test_bf16_all_gather_is_exact_and_reflects_each_update(ranks):
    ranks.run(3, _check_gather_after_step)


def _train_ddp_replicas():
    single_layer = nn.Linear(37, 7, bias=False)  # torch broadcasts one tensor without a copy
    single_layer.weight = build_quantized_model(dist.get_rank())[0].weight
    model = DistributedDataParallel(build_quantized_model(dist.get_rank()))
    first = snapshot_tensors(
        [*model.parameters(), *DistributedDataParallel(single_layer).parameters()]
    )
    optimizer = AdamW(model.parameters(), lr=0.01, state_bits=8)
    for _ in range(3):
        model(torch.randn(4, 37)).square().sum().backward()
        optimizer.step()
    assert has_quantized_weights(model.module)
    return first, snapshot_tensors(model.parameters())


def test_replicas_start_from_rank_zero_weights_and_stay_equal(ranks):
    (first, last), *others = ranks.run(3, _train_ddp_replicas)
    assert_bitwise_equal(others, [(first, last)] * 2)
    assert_bitwise_equal(first[:-1], snapshot_tensors(build_quantized_model().parameters()))
    assert not torch.equal(first[0], last[0])


def _check_tensor_parallel_step():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(37, 96), nn.Tanh(), nn.Linear(96, 2))
    for layer in model[::2]:
        layer.weight = quantize_parameter(layer.weight, MXFP8)
    expected = _compute_output_and_gradients(copy.deepcopy(model))
    with unpacked_weights(model):
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        parallelize_module(model, init_device_mesh("cpu", (3,)), plan)
    assert_close(_compute_output_and_gradients(model), expected)
    before = snapshot_tensors(model.parameters())
    AdamW(model.parameters(), lr=0.1, state_bits=8).step()
    assert has_quantized_weights(model)
    assert not any(map(torch.equal, snapshot_tensors(model.parameters()), before))


def test_tensor_parallel_shards_are_requantized(ranks):
    ranks.run(3, _check_tensor_parallel_step)


def _train_across_checkpoint(name, directory, sharded=True, save=None):
    model = build_quantized_model(0 if save else 1)
    model = fully_shard(model) if sharded else model
    optimizer = OPTIMIZERS[name](model.parameters(), state_bits=8)
    if save:
        run_steps(optimizer, 4)
    getattr(optimizer, "eval", lambda: None)()
    state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    if save:
        save(state, checkpoint_id=directory)
    else:
        dcp.load(state, checkpoint_id=directory)
        set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    getattr(optimizer, "train", lambda: None)()
    assert has_quantized_weights(model)
    buffers = optimizer.state[model[0].weight].values()
    assert name == "soap" or any(get_quantizer(value) for value in buffers)
    return snapshot_tensors(model.parameters()), run_steps(optimizer, 3, start=4)


def _save_asynchronously(state, **options):
    dcp.async_save(state, **options).result()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    ("name", "save"),
    [("muon", _save_asynchronously), ("schedule_free", dcp.save), ("soap", dcp.save)]
    + [
        pytest.param(name, dcp.save, marks=pytest.mark.slow)
        for name in ("adamw", "lion", "sophia", "prodigy")
    ],
)
def test_distributed_checkpoint_resumes_exactly_and_loads_in_one_process(
    ranks, name, save, tmp_path
):
    expected = ranks.run(3, _train_across_checkpoint, name, tmp_path, True, save)[0]
    assert_bitwise_equal(ranks.run(3, _train_across_checkpoint, name, tmp_path)[0], expected)
    assert_bitwise_equal(_train_across_checkpoint(name, tmp_path, sharded=False)[0], expected[0])


def _check_torch_save_round_trip(bits):
    def build():
        return OPTIMIZERS["adamw"](
            fully_shard(build_quantized_model()).parameters(), state_bits=bits
        )

    uninterrupted, resumed, file = build(), build(), io.BytesIO()
    run_steps(uninterrupted, 2)
    torch.save(uninterrupted.state_dict(), file)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for actual, expected in zip(resumed.state.values(), uninterrupted.state.values(), strict=True):
        assert_bitwise_equal(
            *(snapshot_tensors([state["exp_avg_sq"]]) for state in (actual, expected))
        )


@pytest.mark.parametrize("bits", [32, 8])
def test_per_rank_state_round_trips_through_torch_save(ranks, bits):
    ranks.run(3, _check_torch_save_round_trip, bits)
