"""Copies of models without master weights, and copies of optimizers."""

import copy
import io
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn, get_ema_multi_avg_fn
from torch.testing import assert_close

from nexus.training import Checkpoints, TrainingState
from nexus.training.mixed_precision import PrecisionConfig
from nexus.training.mixed_precision.packed import get_quantizer, unpacked
from nexus.training.optimizers import AdamW
from tests.support.optimizers import (
    MXFP8,
    OPTIMIZERS,
    assert_bitwise_equal,
    each_optimizer,
    get_params,
    make_params,
    run_steps,
    snapshot_tensors,
)

DECAY = 0.999


def build_model(precision="mxfp8", dtype=torch.float32):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32, bias=False)).to(dtype)
    PrecisionConfig(precision, master_weights=False).apply(model, torch.device("cpu"))
    return model


def update_with_foreach(average, weight):
    torch._foreach_mul_([average], DECAY)
    torch._foreach_add_([average], [weight], alpha=1 - DECAY)


EMA_UPDATES = {
    "copy_": lambda e, p: e.copy_(DECAY * e + (1 - DECAY) * p),
    "difference": lambda e, p: e.copy_(e + (1 - DECAY) * (p - e)),
    "lerp": lambda e, p: e.copy_(e.lerp(p, 1 - DECAY)),
    "lerp_": lambda e, p: e.lerp_(p, 1 - DECAY),
    "mul_ add_": lambda e, p: e.data.mul_(DECAY).add_(p.data, alpha=1 - DECAY),
    "sub_": lambda e, p: e.detach().sub_((1 - DECAY) * (e - p)),
    "foreach": update_with_foreach,
    "foreach lerp_": lambda e, p: torch._foreach_lerp_([e], [p], 1 - DECAY),
}


def assert_follows_ema(model, average, update, decay=DECAY):
    """Train `model`, and compare `average` with the same average in float64."""
    weight, optimizer = model[0].weight, AdamW(model.parameters(), lr=0.5)
    start = expected = unpacked(weight.detach()).double()
    for step in range(12):
        run_steps(optimizer, 1, start=step)
        with torch.no_grad():
            update()
        step_decay = decay(step) if callable(decay) else decay
        expected = expected.lerp(unpacked(weight.detach()).double(), 1 - step_decay)
    tolerance = 1e-3 if average.dtype == torch.float32 else 0.1  # it is read in bf16
    assert (unpacked(average.detach()) - expected).norm() < tolerance * (expected - start).norm()


each_storage = pytest.mark.parametrize(
    ("precision", "dtype"),
    [("mxfp4", torch.float32), ("fp8", torch.bfloat16), ("bf16", torch.float32)],
)


@each_storage
@pytest.mark.parametrize("form", EMA_UPDATES)
def test_ema_on_a_deep_copy_equals_the_float64_average(precision, dtype, form):
    model = build_model(precision, dtype)
    average = copy.deepcopy(model)[0].weight
    assert_follows_ema(model, average, partial(EMA_UPDATES[form], average, model[0].weight))


@each_storage
@pytest.mark.parametrize(
    ("options", "decay"),
    [
        ({"multi_avg_fn": get_ema_multi_avg_fn(DECAY)}, DECAY),
        ({"avg_fn": get_ema_avg_fn(DECAY)}, DECAY),
        ({}, lambda step: (step + 1) / (step + 2)),
    ],
)
def test_averaged_model_equals_the_float64_average(precision, dtype, options, decay):
    model = build_model(precision, dtype)
    averaged = AveragedModel(model, **options)
    averaged.update_parameters(model)
    update = partial(averaged.update_parameters, model)
    assert_follows_ema(model, averaged.module[0].weight, update, decay)


@pytest.mark.parametrize(
    "duplicate",
    [
        lambda model: model[0].weight.detach().clone(),
        lambda model: copy.deepcopy(model).state_dict()["0.weight"],
        lambda model: pickle.loads(pickle.dumps(model))[0].weight,
        lambda _: build_model()[0].weight,
    ],
    ids=["clone", "state dict", "pickle", "second model"],
)
def test_ema_on_other_copies(duplicate):
    model = build_model()
    average = duplicate(model)
    assert_follows_ema(model, average, partial(EMA_UPDATES["copy_"], average, model[0].weight))


def test_average_is_evaluated_saved_and_resumed():
    model = build_model()
    average, resumed, file = copy.deepcopy(model), copy.deepcopy(model), io.BytesIO()
    with torch.no_grad():
        average[0].weight.mul_(0.7)
    expected = 0.7 * unpacked(model[0].weight.detach())
    torch.save(average.to(torch.float64).float().state_dict(), file)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_close(unpacked(resumed[0].weight.detach()), expected)
    model.load_state_dict(average.state_dict())
    assert_bitwise_equal(average(torch.eye(32)), model(torch.eye(32)))


def test_copy_that_is_loaded_or_trained_has_no_fp32_accumulator():
    model = build_model()
    duplicate = copy.deepcopy(model)
    duplicate.load_state_dict(model.state_dict())
    assert duplicate[0].weight.accumulator.matrix is None
    values = {"0.weight": torch.randn(32, 32)}
    trained = []
    for each in (model, duplicate):
        each.load_state_dict(values)
        optimizer = AdamW(each.parameters(), lr=0.05)
        each(torch.eye(32)).square().sum().backward()
        optimizer.step()
        trained.append(snapshot_tensors(each.parameters()))
    assert_bitwise_equal(*trained)
    assert duplicate[0].weight.accumulator.matrix is None


def test_bf16_copy_computes_saves_and_trains_as_the_original():
    model, inputs, file = build_model("bf16"), torch.eye(32).bfloat16(), io.BytesIO()
    duplicate = copy.deepcopy(copy.deepcopy(model))
    compiled = torch.compile(duplicate, backend="aot_eager", fullgraph=True)
    assert_bitwise_equal([duplicate(inputs), compiled(inputs)], [model(inputs)] * 2)
    torch.save(duplicate.state_dict(), file)
    duplicate.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert duplicate[0].weight.accumulator.matrix is None
    assert_bitwise_equal(*(run_steps(AdamW(each.parameters()), 3) for each in (duplicate, model)))
    assert type(duplicate[0].weight) is nn.Parameter


@each_optimizer
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("storage", [torch.float32, MXFP8])
def test_copied_optimizer_keeps_its_attributes_and_8_bit_state(name, duplicate, storage):
    def get_quantizers(optimizer):
        states = (optimizer.state[param] for param in get_params(optimizer))
        return [{key: get_quantizer(value) for key, value in state.items()} for state in states]

    optimizer = OPTIMIZERS[name](make_params(dtype=storage), state_bits=8)
    run_steps(optimizer, 2)
    copied = duplicate(optimizer)
    assert get_quantizers(copied) == get_quantizers(optimizer)
    assert_bitwise_equal(run_steps(copied, 4, start=2), run_steps(optimizer, 4, start=2))
    assert vars(optimizer).keys() - vars(copied).keys() <= {"_warned_capturable_if_run_uncaptured"}


def test_checkpoint_carries_no_kernel_choice(tmp_path):
    model = nn.Linear(2, 2)
    saver = torch.optim.AdamW(model.parameters(), capturable=True, fused=True)
    Checkpoints(tmp_path, TrainingState(model, saver)).save()
    optimizer = torch.optim.AdamW(model.parameters())
    Checkpoints(tmp_path, TrainingState(model, optimizer)).resume()
    assert not any(optimizer.param_groups[0][name] for name in ("capturable", "fused"))


@pytest.mark.parametrize("name", ["muon", "soap"])
def test_state_dict_carries_no_triton_option(name):
    saved = OPTIMIZERS[name](make_params(), triton=True).state_dict()
    assert "triton" not in saved["param_groups"][0]
    saved["param_groups"][0]["triton"] = True  # as earlier versions saved it
    optimizer = OPTIMIZERS[name](make_params())
    optimizer.load_state_dict(saved)
    assert "triton" not in optimizer.state_dict()["param_groups"][0]
    assert_bitwise_equal(run_steps(optimizer, 2), run_steps(OPTIMIZERS[name](make_params()), 2))
    with pytest.raises(ValueError, match="group cannot set triton"):
        OPTIMIZERS[name]([{"params": make_params(), "triton": True}])
    with pytest.raises(ValueError, match="triton must be"):
        OPTIMIZERS[name](make_params(), triton="yes")
