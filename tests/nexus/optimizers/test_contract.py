"""The contract that every optimizer satisfies, regardless of its update rule."""

import copy
import io
import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.testing import assert_close

from nexus._torch import iter_inner_tensors
from nexus.training._utils.device_profile import create_cpu_profile, override_device_profile
from nexus.training.optimizers import Lion
from nexus_bench.techniques import optimizers as registry
from tests.support.optimizers import (
    MXFP4,
    MXFP8,
    OPTIMIZERS,
    SHAPES,
    assert_bitwise_equal,
    each_optimizer,
    make_params,
    restore_params,
    run_steps,
    set_gradients,
    snapshot_tensors,
    take_step,
)

pytestmark = each_optimizer
each_storage = pytest.mark.parametrize(
    ("dtype", "bits"),
    [(torch.float32, 32), (torch.bfloat16, 32), (torch.float16, 8), (MXFP8, 8), (MXFP4, 32)],
    ids=["fp32", "bf16", "fp16 and 8 bits", "mxfp8 and 8 bits", "mxfp4"],
)
each_state_bits = pytest.mark.parametrize("bits", [32, 8])


def has_betas(name):
    return "betas" in OPTIMIZERS[name].func.requirements


def find_changed(before, after):
    return [not torch.equal(old, new) for old, new in zip(before, after, strict=True)]


def save_and_load(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_each_group_follows_its_own_options(name):
    build = OPTIMIZERS[name]
    if name == "prodigy":  # groups share d, so keep it constant
        build = partial(build, d_coef=1e-9)
    betas = {"betas": (0.5, 0.8)} if has_betas(name) else {}
    options = [{"lr": 0.03, "weight_decay": 0.0}, {"lr": 0.01, **betas}]
    params, separate_params = make_params(), make_params()
    combined = build([{"params": params[::2], **options[0]}])
    combined.add_param_group({"params": params[1::2], **options[1]})
    run_steps(combined, 5, params=params)
    separate_optimizers = [build(separate_params[index::2], **options[index]) for index in range(2)]
    for step in range(5):
        for optimizer in separate_optimizers:
            take_step(optimizer, partial(set_gradients, separate_params, step))
    assert_close(params, separate_params)


def test_closure_runs_with_grad_enabled_and_its_loss_is_returned(name):
    params = make_params()
    optimizer = OPTIMIZERS[name](params)
    before = run_steps(optimizer, 1)

    def closure():
        loss = sum(param.square().sum() for param in params)
        loss.backward()
        return loss

    with torch.no_grad():
        assert_close(optimizer.step(closure), sum(value.square().sum() for value in before))
    assert all(find_changed(before, params))


@each_state_bits
def test_parameter_without_gradient_is_skipped_until_it_has_one(name, bits):
    params = make_params()
    params[1].requires_grad_(False)
    optimizer, before = OPTIMIZERS[name](params, state_bits=bits), snapshot_tensors(params)
    frozen = run_steps(optimizer, 4)
    assert find_changed(before, frozen) == [index != 1 for index in range(len(params))]
    assert params[1] not in optimizer.state

    params[1].requires_grad_(True)
    params[0].requires_grad_(False)
    assert find_changed(frozen, run_steps(optimizer, 4, start=4)) == [
        i != 0 for i in range(len(params))
    ]
    for value in optimizer.state[params[0]].values():
        for part in iter_inner_tensors(value) if isinstance(value, torch.Tensor) else ():
            assert part.untyped_storage().nbytes() == part.nbytes, "it is a view of a shared buffer"


@each_storage
def test_step_does_not_modify_gradients(name, dtype, bits):
    params = make_params([*SHAPES, (128, 128)], dtype)
    optimizer = OPTIMIZERS[name](params, state_bits=bits)
    run_steps(optimizer, 2)
    set_gradients(params, 2)
    gradients = snapshot_tensors(param.grad for param in params)
    optimizer.step()
    assert_bitwise_equal([param.grad for param in params], gradients)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weight_decay_below_16_bit_resolution_applies_in_expectation(name, dtype):
    options_for_lr_1e_4 = {
        "prodigy": {"d0": 1e-4, "d_coef": 1e-9},
        "muon": {"lr": 1e-4, "adamw_lr_ratio": 1.0},
    }.get(name, {"lr": 1e-4})

    def measure_mean_decay(dtype):
        weight = nn.Parameter(torch.ones(4096, dtype=dtype))
        optimizer = OPTIMIZERS[name]([weight], weight_decay=0.1, **options_for_lr_1e_4)
        gradient = torch.zeros_like(weight)
        gradient[0] = 1  # Prodigy does not update until a gradient is nonzero
        for _ in range(100):
            take_step(optimizer, partial(setattr, weight, "grad", gradient))
        return 1 - weight[1:].double().mean().item()

    expected = measure_mean_decay(torch.float32)
    assert 1e-4 < expected < 2e-3
    assert measure_mean_decay(dtype) == pytest.approx(expected, rel=0.1)


def test_parameter_cast_to_16_bits_between_steps_is_still_updated(name):
    params = make_params([(130, 130), (130, 130)])
    optimizer = OPTIMIZERS[name](params)
    run_steps(optimizer, 2)
    params[1].data = params[1].data.bfloat16()
    before = snapshot_tensors(params)
    assert all(find_changed(before, run_steps(optimizer, 1, start=2)))


def test_grad_scaler_skips_an_overflow_and_unscales_the_rest(name):
    params, plain = make_params(), OPTIMIZERS[name](make_params())
    optimizer, scaler = OPTIMIZERS[name](params), torch.amp.GradScaler("cpu", init_scale=1024.0)
    run_steps(optimizer, 1)
    for factor in (float("inf"), 1.0):
        set_gradients(params, 1)
        for param in params:
            param.grad = scaler.scale(param.grad * factor)
        scaler.step(optimizer)
        scaler.update()
    assert_bitwise_equal(snapshot_tensors(params), run_steps(plain, 2))


@pytest.mark.parametrize(
    ("dtype", "bits"), [(MXFP8, 32), (torch.float32, 8)], ids=["weights", "state"]
)
def test_quantized_storage_matches_fp32_update_in_expectation(name, dtype, bits):
    """The updates to weights and moments are far below the resolution of their storage."""
    options = {"prodigy": {"d_coef": 1e-9}, "lion": {"lr": 0.002}}.get(name, {})

    def train_from_start(dtype, bits):
        params = make_params([(48, 64), (48, 64)], dtype)
        restore_params(params, start)
        return torch.cat(run_steps(OPTIMIZERS[name](params, state_bits=bits, **options), 12))

    start = snapshot_tensors(make_params([(48, 64), (48, 64)], MXFP8))
    quantized, full_precision = (
        train_from_start(*kind) - torch.cat(start) for kind in [(dtype, bits), (torch.float32, 32)]
    )
    assert (quantized * full_precision).sum() / full_precision.square().sum() == pytest.approx(
        1, abs=0.1
    )


def test_memory_format_does_not_affect_the_update(name):
    shapes = [(4, 4, 3, 3), (4, 4, 3, 3), (8, 8, 2, 2), (6, 6), (7, 7)]
    params = make_params(shapes, torch.float64)
    for param in params[:3]:
        param.data = param.data.contiguous(memory_format=torch.channels_last)
    params[3].data = params[3].data.T.contiguous().T
    params[4].data = torch.zeros(7, 14, dtype=torch.float64)[:, ::2].copy_(params[4].data)
    strides = [param.stride() for param in params]
    expected = run_steps(OPTIMIZERS[name](make_params(shapes, torch.float64)), 5)
    assert_close(run_steps(OPTIMIZERS[name](params), 5), expected)
    assert [param.stride() for param in params] == strides


@each_state_bits
@settings(max_examples=10)
@given(st.lists(st.lists(st.integers(0, 3), max_size=4), min_size=1, max_size=6))
def test_any_shape_is_updated(name, bits, shapes):
    params = make_params(shapes)
    before = snapshot_tensors(params)
    after = run_steps(OPTIMIZERS[name](params, state_bits=bits), 5)
    assert find_changed(before, after) == [param.numel() > 0 for param in params]
    assert all(value.isfinite().all() for value in after)


def test_bucketing_does_not_affect_the_update(name):
    bucketed = run_steps(OPTIMIZERS[name](make_params(dtype=torch.float64)), 5)
    profile = replace(create_cpu_profile(), unbucketed_numel=0, matrix_batch_numel=0)
    with override_device_profile(torch.device("cpu"), profile):
        assert_close(run_steps(OPTIMIZERS[name](make_params(dtype=torch.float64)), 5), bucketed)


@pytest.mark.parametrize(
    ("scale", "bits"), [(0.0, 32), (1e-25, 32), (1e-21, 32), (1.0, 32), (0.0, 8), (1e-21, 8)]
)
def test_degenerate_gradients_stay_finite_and_training_recovers(name, scale, bits):
    params = make_params([(6, 6), (4, 12), (6,)])
    optimizer = OPTIMIZERS[name](params, state_bits=bits)

    def set_rank_one_gradients():
        for param in params:
            param.grad = torch.full_like(param, scale)

    for _ in range(5):
        take_step(optimizer, set_rank_one_gradients)
    before = torch.nn.utils.get_total_norm(params)
    run_steps(optimizer, 60)
    assert torch.nn.utils.get_total_norm(params) < 0.95 * before


@each_storage
def test_resuming_twice_from_one_state_dict_matches_uninterrupted_run(name, dtype, bits):
    uninterrupted = OPTIMIZERS[name](make_params(dtype=dtype), state_bits=bits)
    weights = run_steps(uninterrupted, 5)
    saved = save_and_load(uninterrupted.state_dict())
    expected = run_steps(uninterrupted, 5, start=5)

    params = make_params(dtype=dtype)
    resumed = OPTIMIZERS[name](params, lr=0.5, state_bits=bits)
    for _ in range(2):
        restore_params(params, weights)
        resumed.load_state_dict(saved)
        assert_bitwise_equal(run_steps(resumed, 5, start=5), expected)
    state = [v for v in resumed.state[params[1]].values() if isinstance(v, torch.Tensor)]
    assert {value.dtype for value in state} == {torch.float32}


@each_state_bits
def test_loaded_state_is_converted_to_the_optimizers_state_bits(name, bits):
    def count_state_bytes(optimizer):
        values = [v for state in optimizer.state.values() for v in state.values()]
        return sum(t.nbytes for v in values if torch.is_tensor(v) for t in iter_inner_tensors(v))

    source, destination, native = (
        OPTIMIZERS[name](make_params([(8, 8)]), state_bits=state_bits)
        for state_bits in (40 - bits, bits, bits)
    )
    run_steps(source, 3)
    run_steps(native, 3)
    destination.load_state_dict(source.state_dict())
    assert count_state_bytes(destination) == count_state_bytes(native) != count_state_bytes(source)
    assert_close([*destination.state.values()], [*source.state.values()], rtol=0.13, atol=0.01)


def test_state_loads_into_a_group_that_was_just_added(name):
    def build_with_added_group():
        params = make_params()
        optimizer = OPTIMIZERS[name](params[:2])
        run_steps(optimizer, 1)
        optimizer.add_param_group({"params": params[2:]})
        return params, optimizer

    (_, uninterrupted), (params, resumed) = build_with_added_group(), build_with_added_group()
    restore_params(params, run_steps(uninterrupted, 2))
    resumed.load_state_dict(uninterrupted.state_dict())
    assert_bitwise_equal(run_steps(resumed, 2), run_steps(uninterrupted, 2))


@each_storage
def test_deep_copy_trains_identically_and_independently(name, dtype, bits):
    optimizer = OPTIMIZERS[name](make_params(dtype=dtype), state_bits=bits)
    run_steps(optimizer, 2)
    duplicate = copy.deepcopy(optimizer)
    assert_bitwise_equal(run_steps(duplicate, 3, start=2), run_steps(optimizer, 3, start=2))


@pytest.mark.parametrize("through_data", [False, True])
@each_state_bits
def test_replaced_state_tensors_are_used_by_the_next_step(name, through_data, bits):
    optimizer, reference = (OPTIMIZERS[name](make_params(), state_bits=bits) for _ in range(2))
    run_steps(optimizer, 2)
    for state in optimizer.state.values():
        for key, value in state.items():
            if isinstance(value, torch.Tensor) and through_data:
                value.data = value.clone()
            elif isinstance(value, torch.Tensor):
                state[key] = value.clone()
    assert_bitwise_equal(run_steps(optimizer, 3, start=2), run_steps(reference, 5))
    assert_bitwise_equal(optimizer.state_dict()["state"], reference.state_dict()["state"])


@pytest.mark.parametrize("first_lr", [0.0, 0.01])
def test_distributed_checkpoint_initialization_step_has_no_effect(name, first_lr):
    def run(read_state):
        model = nn.ParameterList(make_params())
        optimizer = OPTIMIZERS[name](model.parameters(), lr=first_lr)
        if read_state:
            assert len(get_optimizer_state_dict(model, optimizer)["state"]) == len(model)
        pretrained_weights = [2 * value for value in snapshot_tensors(model)]
        restore_params(model, pretrained_weights)
        run_steps(optimizer, 1)
        optimizer.param_groups[0]["lr"] = 0.01
        return run_steps(optimizer, 5, start=1)

    assert_bitwise_equal(run(read_state=True), run(read_state=False))


def test_invalid_option_is_named_in_the_error(name):
    invalid = [("lr", -1e-3), ("lr", math.nan), ("lr", "1e-3"), ("weight_decay", math.inf)]
    invalid += [("state_bits", 4), *[("betas", (0.9, 1.0)), ("betas", 0.9)] * has_betas(name)]
    invalid += [(option, "nonsense") for option in OPTIMIZERS[name].func.requirements]
    for option, value in invalid:
        with pytest.raises(ValueError, match=f"{option} must be|cannot set {option}"):
            OPTIMIZERS[name]([{"params": make_params(), option: value}])
        if option != "use_muon":  # it is only a group option
            with pytest.raises(ValueError, match=f"{option} must be"):
                OPTIMIZERS[name](make_params(), **{option: value})


def test_registry_defaults_and_capabilities_match_the_library(name):
    entry, params = registry.OPTIMIZERS[name](), make_params()
    optimizer = entry.load()(params, **entry.get_arguments())
    assert entry.get_arguments().items() <= optimizer.defaults.items()
    assert entry.needs_all_gradients == optimizer.needs_all_gradients


def test_sparse_gradient_is_rejected_before_any_update(name):
    params = make_params()
    optimizer = OPTIMIZERS[name]([{"params": params[1:]}, {"params": params[:1]}])
    before = run_steps(optimizer, 2, params=params)
    set_gradients(params, 2)
    params[0].grad = params[0].grad.to_sparse()
    with pytest.raises(RuntimeError, match="sparse"):
        optimizer.step()
    assert_bitwise_equal(snapshot_tensors(params), before)


def test_mismatched_state_dict_is_rejected_without_side_effects(name):
    def build_trained(build, shapes=SHAPES):
        optimizer = build(make_params(shapes))
        run_steps(optimizer, 2)
        return optimizer

    build = OPTIMIZERS[name]
    other = OPTIMIZERS["adamw"] if name == "lion" else Lion
    mismatched = {
        "saved by another optimizer": build_trained(torch.optim.AdamW),
        "saved by (Lion|AdamW)": build_trained(other),
        r"groups of \[6\] parameters, not \[7\]": build_trained(build, SHAPES[1:]),
        r"has shape \(3, 12\), not \(6, 6\)": build_trained(build, [(6, 6), (3, 12), *SHAPES[2:]]),
        "lacks the keys 'state' and 'param_groups'": nn.Linear(1, 1),
    }
    optimizer = build_trained(build)
    for cause, source in mismatched.items():
        with pytest.raises(ValueError, match=cause):
            optimizer.load_state_dict(source.state_dict())
    assert_bitwise_equal(run_steps(optimizer, 2, start=2), run_steps(build(make_params()), 4))
