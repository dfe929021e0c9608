"""Muon and SOAP update each expert of a stack as they would update a separate parameter."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.testing import assert_close
from transformers import Conv1D

from nexus.training import Checkpoints, OptimizerConfig, TrainingState
from nexus.training._utils.weight_layouts import (
    WeightLayout,
    get_weight_layout,
    mark_weight_layouts,
    set_weight_layout,
)
from nexus.training.distributed import ZeroPlusPlusConfig, ZeroPlusPlusOptimizer
from nexus.training.optimizers import AdamW, Muon, muon_groups
from tests.support.optimizers import (
    OPTIMIZERS,
    assert_bitwise_equal,
    make_params,
    restore_params,
    run_steps,
    sample_noise_like,
    snapshot_tensors,
)

each_matrix_optimizer = pytest.mark.parametrize("name", ["muon", "soap"])


class Experts(nn.Module):
    """Square matrices have factors of full rank, so SOAP's eigenbases are unique."""

    def __init__(self, count=5, shape=(6, 6), is_transposed=False, dtype=torch.float64):
        super().__init__()
        self.is_transposed = is_transposed
        shapes = [(count, *shape), (count, *shape), (count, shape[0])]
        self.up, self.down, self.up_bias = make_params(shapes, dtype)


def build_optimizer(name, params, **options):
    return OPTIMIZERS[name](params, **({"product_dtype": None} | options))


def train_separately(name, stack, index, steps):
    """Apply the gradients of `run_steps` to each matrix of `stack` as a separate parameter."""
    matrices = [nn.Parameter(matrix.clone()) for matrix in stack.detach()]
    optimizer = build_optimizer(name, matrices)
    for step in range(steps):
        for matrix, noise in zip(
            matrices, sample_noise_like(stack, 100 * step + index), strict=True
        ):
            matrix.grad = matrix.detach() + noise
        optimizer.step()
    return torch.stack(matrices).detach()


@each_matrix_optimizer
@pytest.mark.parametrize("count", [1, 5])
def test_stack_equals_separate_experts(name, count):
    model = Experts(count)
    expected = [train_separately(name, p, i, 8) for i, p in enumerate([model.up, model.down])]
    actual = run_steps(build_optimizer(name, model), 8, params=list(model.parameters()))
    assert_close(actual[:2], expected)


@each_matrix_optimizer
def test_bare_stack_equals_separate_experts(name):
    (stack,) = make_params([(3, 8, 8)], torch.float64)
    expected = train_separately(name, stack, 0, 5)
    assert_close(run_steps(build_optimizer(name, [stack]), 5), [expected])


@pytest.mark.parametrize("is_transposed", [False, True])
def test_muon_scales_by_fan_out_over_fan_in(is_transposed):
    model = Experts(3, (4, 16) if is_transposed else (16, 4), is_transposed, torch.float32)
    as_linear = (lambda tensor: tensor.mT) if is_transposed else (lambda tensor: tensor)
    model.up.grad, before = sample_noise_like(model.up, 0), as_linear(model.up.detach().clone())
    matrices = [nn.Parameter(matrix.clone()) for matrix in before]
    for matrix, gradient in zip(matrices, as_linear(model.up.grad), strict=True):
        matrix.grad = gradient.clone()
    torch.optim.Muon(matrices, lr=0.02, weight_decay=0).step()
    OPTIMIZERS["muon"](model, weight_decay=0).step()
    expected = torch.stack(matrices) - before
    assert (as_linear(model.up) - before - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize(
    ("shape", "is_stack"),
    [
        ((8, 28672, 4096), True),  # Mixtral
        ((512, 2048, 512), True),  # Qwen3-Next
        ((384, 7168, 2048), True),  # Kimi K2
        ((768, 80, 3), False),  # Whisper
        ((768, 48, 128), False),  # wav2vec 2.0
        ((512, 256, 16), False),  # HiFi-GAN
        ((5120, 1, 4), False),  # Mamba
        ((1, 197, 768), False),  # learned positions
    ],
)
def test_shape_identifies_bare_stacks(shape, is_stack):
    assert get_weight_layout(torch.empty(shape, device="meta")).is_matrix_batch == is_stack


def test_module_overrides_a_misleading_shape():
    model = nn.ModuleDict({"conv": nn.Conv1d(16, 4, 9), "experts": Experts(64, (4, 4))})
    mark_weight_layouts(model)
    assert get_weight_layout(model["conv"].weight) is WeightLayout.SINGLE
    assert get_weight_layout(model["experts"].up) is WeightLayout.STACKED_MATRICES


def test_stacked_biases_are_vectors():
    model = Experts()
    assert [id(p) for p in muon_groups(model)[1]["params"]] == [id(model.up_bias)]
    undecayed = OptimizerConfig(AdamW)(model).param_groups[1]
    assert (undecayed["weight_decay"], undecayed["params"][0] is model.up_bias) == (0, True)
    soap = build_optimizer("soap", model)
    run_steps(soap, 2)
    assert soap.state[model.up_bias].keys() == {"step", "exp_avg", "exp_avg_sq"}


@each_matrix_optimizer
def test_8_bit_state_follows_fp32_state_and_survives_a_copy(name):
    def run(state_bits, duplicate=lambda optimizer: optimizer):
        model = Experts(3, (32, 32), dtype=torch.float32)
        optimizer = build_optimizer(name, model, state_bits=state_bits)
        start = snapshot_tensors([model.up])[0]
        run_steps(optimizer, 2)
        return run_steps(duplicate(optimizer), 5, start=2)[0] - start

    expected, actual = run(32), run(8)
    assert 0 < (actual - expected).norm() < 0.15 * expected.norm()
    assert_bitwise_equal(run(8, copy.deepcopy), actual)


def build_sharded(name, sharding, count):
    model = Experts(count)
    mesh = sharding and init_device_mesh("cpu", (dist.get_world_size(),))
    if sharding == "fsdp2":
        fully_shard(model, mesh=mesh)
    elif sharding == "rows":
        for key, param in list(model.named_parameters()):
            setattr(model, key, nn.Parameter(distribute_tensor(param, mesh, [Shard(1)])))
    mark_weight_layouts(model)
    factory = partial(build_optimizer, name)
    if sharding == "zero++":
        config = ZeroPlusPlusConfig(quantize_weights=False, quantize_gradients=False)
        factory = partial(ZeroPlusPlusOptimizer, base_optimizer=factory, config=config)
    return model, factory


def train_across_a_checkpoint(name, sharding, count, directory, saves_single=False):
    model, factory = build_sharded(name, sharding, count)
    for param in model.parameters() if saves_single else ():
        set_weight_layout(param, WeightLayout.SINGLE)  # as format 1 was first written
    optimizer = factory(model.parameters())
    run_steps(optimizer, 3)
    Checkpoints(directory, TrainingState(model, optimizer)).save()
    model, factory = build_sharded(name, sharding, count)
    optimizer = factory(model.parameters())
    assert Checkpoints(directory, TrainingState(model, optimizer)).resume()
    return run_steps(optimizer, 4, start=3)


@each_matrix_optimizer
@pytest.mark.parametrize(
    ("sharding", "count"), [("fsdp2", 5), ("fsdp2", 2), ("rows", 5), ("zero++", 5)]
)
def test_sharded_resumed_run_equals_one_process(ranks, tmp_path, name, sharding, count):
    model, factory = build_sharded(name, None, count)
    expected = run_steps(factory(model.parameters()), 7)
    for actual in ranks.run(3, train_across_a_checkpoint, name, sharding, count, tmp_path):
        assert_close(actual, expected)


def train_with_8_bit_state(name, is_sharded):
    model = Experts(2, (32, 32), dtype=torch.float32)
    start = snapshot_tensors([model.up])[0]
    if is_sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = build_optimizer(name, model, state_bits=8)
    run_steps(optimizer, 3)
    optimizer.load_state_dict(optimizer.state_dict())
    return run_steps(optimizer, 3, start=3)[0] - start


@each_matrix_optimizer
def test_sharded_8_bit_state_follows_one_process(ranks, name):
    expected = train_with_8_bit_state(name, False)
    for actual in ranks.run(3, train_with_8_bit_state, name, True):  # one rank has no expert
        assert (actual - expected).norm() < 0.15 * expected.norm()


def count_local_factors():
    model, factory = build_sharded("soap", "fsdp2", 5)
    optimizer = factory(model.parameters())
    run_steps(optimizer, 2)
    factor = optimizer.state[model.up]["factor_1"]
    assert not isinstance(factor, DTensor)
    return len(factor)


def test_each_rank_keeps_only_the_factors_of_its_local_experts(ranks):
    assert ranks.run(3, count_local_factors) == [2, 2, 1]


@pytest.mark.parametrize("sharding", ["fsdp2", "zero++"])
def test_shared_factors_convert_identically_at_any_world_size(ranks, tmp_path, sharding):
    run = train_across_a_checkpoint
    expected = run("soap", None, 6, tmp_path / "single", True)
    for actual in ranks.run(3, run, "soap", sharding, 6, tmp_path / "sharded", True):
        assert_close(actual, expected)


def test_muon_resumes_a_checkpoint_that_treated_stacked_biases_as_matrices(tmp_path):
    def build_model():
        return nn.ModuleDict({"experts": Experts(), "head": nn.Linear(6, 6)})

    earlier, model = build_model(), build_model()
    head = {"params": list(earlier["head"].parameters()), "use_muon": False}
    saver = build_optimizer("muon", [{"params": list(earlier["experts"].parameters())}, head])
    run_steps(saver, 2)
    Checkpoints(tmp_path, TrainingState(earlier, saver)).save()
    optimizer = build_optimizer("muon", model)
    with pytest.warns(UserWarning, match=r"shape \(5, 6\) .* now uses AdamW"):
        Checkpoints(tmp_path, TrainingState(model, optimizer)).resume()
    assert_bitwise_equal(optimizer.state[model["experts"].up], saver.state[earlier["experts"].up])
    run_steps(optimizer, 1)
    assert optimizer.state[model["experts"].up_bias].keys() == {"step", "exp_avg", "exp_avg_sq"}


def test_soap_keeps_the_momentum_of_state_with_shared_factors():
    earlier, model = Experts(), Experts()
    saver = build_optimizer("soap", earlier.parameters())  # too small to be stacks by shape
    momentum, gradients = torch.zeros_like(earlier.up), []
    for step in range(4):
        earlier.up.grad = sample_noise_like(earlier.up, step)
        gradients.append(earlier.up.grad)
        saver.step()
    for gradient in gradients[1:]:
        momentum.lerp_(gradient, 0.05)
    restore_params(list(model.parameters()), snapshot_tensors(earlier.parameters()))
    optimizer = build_optimizer("soap", model)
    optimizer.load_state_dict(saver.state_dict())
    state = optimizer.state[model.up]
    assert_close(state["basis_1"] @ state["exp_avg"] @ state["basis_2"].mT, momentum)
    assert_close(state["factor_1"].sum(0), saver.state[earlier.up]["factor_1"])
    assert_close(state["exp_avg_sq"].sum(0), saver.state[earlier.up]["exp_avg_sq"].sum(0))


@pytest.mark.parametrize(("fan_in", "fan_out"), [(8, 32), (32, 8)])
def test_muon_steps_transformers_conv1d_like_linear(fan_in, fan_out):
    linear, conv1d = nn.Linear(fan_in, fan_out).double(), Conv1D(fan_out, fan_in).double()
    conv1d.weight.data.copy_(linear.weight.T)
    linear.weight.grad = torch.randn_like(linear.weight)
    conv1d.weight.grad = linear.weight.grad.T.contiguous()
    for layer in (linear, conv1d):
        Muon(nn.Sequential(nn.Embedding(4, fan_in), layer, nn.Linear(fan_out, 4))).step()
    assert_close(conv1d.weight.T, linear.weight)
