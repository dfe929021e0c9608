"""Behaviour that is specific to one optimizer, or to low-precision storage."""

import doctest
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp
from torch.testing import assert_close

from nexus.training.optimizers import (
    SOAP,
    AdamW,
    Lion,
    Muon,
    Prodigy,
    ScheduleFreeAdamW,
    Sophia,
    lion,
    muon_groups,
    sophia,
)
from nexus.training.optimizers import _rounding as rounding
from nexus.training.quantization.stochastic_rounding import HashCoefficients
from tests.nexus.optimizers.oracles import MuonOracle
from tests.support.optimizers import (
    MXFP4,
    MXFP8,
    OPTIMIZERS,
    assert_bitwise_equal,
    make_params,
    restore_params,
    run_steps,
    set_gradients,
    snapshot_tensors,
)


@pytest.mark.parametrize("module", [lion, sophia])
def test_docstring_examples_run(module):
    results = doctest.testmod(module)
    assert results.attempted
    assert not results.failed


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("adamw", {"eps": 0}),
        ("lion", {"compile": "yes"}),
        ("sophia", {"rho": 0}),
        ("sophia", {"estimator": "fisher"}),
        ("sophia", {"hessian_interval": 0}),
        ("prodigy", {"d0": 0}),
        ("prodigy", {"growth_rate": 0.5}),
        ("schedule_free", {"betas": (0.0, 0.9)}),
        ("schedule_free", {"warmup_steps": 0.1}),
        ("soap", {"precondition_frequency": 0}),
        ("soap", {"product_dtype": "float16"}),
        ("muon", {"momentum": 1}),
        ("muon", {"adjust_lr_fn": "rms"}),
    ],
    ids=str,
)
def test_invalid_option_is_named_in_the_error(name, option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
        OPTIMIZERS[name](make_params(), **option)


@pytest.mark.parametrize(
    ("name", "floats"),
    [("lion", 48), ("sophia", 96), ("schedule_free", 96), ("muon", 48), ("soap", 96 + 72 + 128)],
)
def test_state_bytes_match_the_analytic_size(name, floats):
    optimizer = OPTIMIZERS[name](make_params([(6, 8), (6, 8)]))
    run_steps(optimizer, 2)
    values = [v for state in optimizer.state.values() for v in state.values() if torch.is_tensor(v)]
    storages = {value.untyped_storage() for value in values}
    assert sum(each.nbytes() for each in storages) == 2 * 4 * floats


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@given(value=st.floats(-60000, 60000, width=32, allow_subnormal=False), key=st.integers(0, 65535))
def test_stochastic_rounding_picks_a_neighbour_without_bias(dtype, value, key):
    assume(not 0 < abs(value) < 2.0**-119)  # the spacing of bf16 is subnormal in this range
    uniform_key = HashCoefficients(stride=1 << 16, start=key << 15)  # every threshold once
    rounded = rounding.round_stochastically(torch.full((65536,), value), dtype, uniform_key)
    nearest = torch.tensor(value).to(dtype)
    other = nearest.nextafter(torch.tensor(1e9 if nearest.item() < value else -1e9).to(dtype))
    assert ((rounded == nearest.item()) | (rounded == other.item())).all()
    spacing = abs(other.item() - nearest.item())
    is_normal = abs(value) >= torch.finfo(dtype).smallest_normal
    assert abs(rounded.double().mean().item() - value) <= (0 if is_normal else spacing / 8192)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_stochastic_rounding_is_unbiased_over_steps_and_keeps_non_finite_values(dtype):
    def round_at_step(value, step):
        return rounding.round_stochastically(
            torch.as_tensor(value), dtype, rounding.get_rounding_key(step, 0)
        )

    rounded_up = [
        round_at_step(1 + 0.3 * torch.finfo(dtype).eps, step).item() > 1 for step in range(1000)
    ]
    assert sum(rounded_up) == pytest.approx(300, abs=45)
    assert not round_at_step([float("inf"), -float("inf"), float("nan")], 1).isfinite().any()
    cuda_nan = torch.full((9,), 0x7FFFFFFF).int().view(torch.float32)
    assert round_at_step(cuda_nan, 1).isnan().all()


def test_stochastic_rounding_keeps_zero_where_denormals_are_flushed():
    torch.set_flush_denormal(True)
    try:
        rounded = rounding.round_stochastically(
            torch.zeros(3), torch.bfloat16, HashCoefficients(1 << 30, 0)
        )
    finally:
        torch.set_flush_denormal(False)
    assert rounded.tolist() == [0, 0, 0]


def test_lion_accepts_a_tensor_learning_rate():
    weight = nn.Parameter(torch.ones(5))
    weight.grad = torch.full((5,), 1e-3)
    Lion([weight], lr=torch.tensor(1e-3)).step()
    assert_close(weight.detach(), torch.full((5,), 0.999))


def test_sophia_without_hessian_raises_unless_lr_is_zero():
    params = make_params()
    optimizer, before = Sophia(params, lr=0.0), snapshot_tensors(params)
    set_gradients(params, 0)
    optimizer.step()
    optimizer.param_groups[0]["lr"] = 0.1
    with pytest.raises(RuntimeError, match="no Hessian estimate"):
        optimizer.step()
    assert_bitwise_equal(snapshot_tensors(params), before)


def test_sophia_rejects_calls_that_do_not_match_its_estimator():
    params = make_params()
    with pytest.raises(RuntimeError, match="call backward"):
        Sophia(params).update_hessian(tokens=4)
    set_gradients(params, 0)
    with pytest.raises(ValueError, match="takes tokens"):
        Sophia(params).update_hessian()
    with pytest.raises(ValueError, match="takes tokens"):
        Sophia(params, estimator="hutchinson").update_hessian(tokens=4)
    with pytest.raises(RuntimeError, match="hutchinson_loss"):
        Sophia(params, estimator="hutchinson").update_hessian()
    with pytest.raises(ValueError, match="needs estimator='hutchinson'"):
        Sophia(params).hutchinson_loss(params[0].sum())


@pytest.mark.parametrize("estimator", ["gauss_newton", "hutchinson"])
def test_both_estimators_average_to_the_hessians_diagonal(estimator):
    """For a linear model the Gauss-Newton matrix is the Hessian."""
    weight, inputs = make_params([(3, 2), (12, 2)])
    inputs, targets = inputs.detach(), torch.tensor([0, 1, -100] * 4)

    def compute_loss(weight):
        return F.cross_entropy(inputs @ weight.T, targets)

    optimizer = Sophia([weight], betas=(0.9, 0.0), estimator=estimator)
    estimates = []
    for _ in range(600):
        if estimator == "hutchinson":
            optimizer.hutchinson_loss(compute_loss(weight)).backward()
            optimizer.update_hessian()
        else:
            optimizer.sampled_label_loss(inputs @ weight.T, targets).backward()
            optimizer.update_hessian(tokens=8)
        estimates.append(optimizer.state[weight]["hessian"].clone())
    assert weight.grad is None
    exact = torch.autograd.functional.hessian(compute_loss, weight).view(6, 6).diag().view(3, 2)
    assert_close(torch.stack(estimates).mean(0), exact, rtol=0.2, atol=0)


def test_prodigy_estimates_d_on_bf16_weights():
    def train_to_end(dtype):
        optimizer = Prodigy(make_params([(64, 64)], dtype))
        return run_steps(optimizer, 100)[0].float().norm().item(), optimizer.d

    (bf16_norm, bf16_d), (fp32_norm, fp32_d) = (
        train_to_end(torch.bfloat16),
        train_to_end(torch.float32),
    )
    assert fp32_norm < 48, "it starts at 64"
    assert bf16_norm == pytest.approx(fp32_norm, rel=0.25)
    assert 0.5 < bf16_d / fp32_d < 2


@pytest.mark.parametrize("frozen_at_first", [False, True])
def test_prodigy_keeps_d_in_a_checkpoint_after_freezing_or_unfreezing(frozen_at_first):
    model = nn.ParameterList(make_params())
    optimizer, resumed = Prodigy(model.parameters()), Prodigy(model.parameters())
    for frozen in (frozen_at_first, not frozen_at_first):
        model[0].requires_grad_(not frozen)
        run_steps(optimizer, 5)
    saved, expected = (dcp.get_optimizer_state_dict(model, each) for each in (optimizer, resumed))
    for key, state in expected["state"].items():
        assert state.keys() == saved["state"][key].keys()
    dcp.set_optimizer_state_dict(model, resumed, saved)
    assert resumed.d == optimizer.d > 1e-6


def test_prodigy_shares_one_d_among_groups():
    params = make_params(dtype=torch.float64)
    split = Prodigy([{"params": params[:2]}, {"params": params[2:]}])
    assert_close(run_steps(split, 30), run_steps(Prodigy(make_params(dtype=torch.float64)), 30))
    assert split.d > 1e-4
    with pytest.raises(ValueError, match="cannot set d0"):
        split.add_param_group({"params": make_params(), "d0": 1.0})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_schedule_free_evaluation_and_saving_in_eval_mode_change_nothing(dtype):
    build = OPTIMIZERS["schedule_free"]
    expected = run_steps(build(make_params(dtype=dtype)), 10)
    params, fresh = make_params(dtype=dtype), make_params(dtype=dtype)
    optimizer, resumed = build(params), build(fresh)
    y = run_steps(optimizer, 5)
    optimizer.eval()
    optimizer.eval()
    assert not torch.equal(params[0], y[0])
    restore_params(fresh, params)
    saved = optimizer.state_dict()
    optimizer.train()
    resumed.load_state_dict(saved)
    optimizer.eval()
    for each in (optimizer, resumed):
        with pytest.raises(RuntimeError, match=r"call optimizer\.train\(\)"):
            run_steps(each, 1)
        each.train()
        assert_bitwise_equal(run_steps(each, 5, start=5), expected)


def test_schedule_free_evaluates_the_mean_of_its_iterates():
    (weight,) = make_params([(4,)], torch.float64)
    optimizer, iterates = ScheduleFreeAdamW([weight], lr=0.1), []
    for step in range(10):
        run_steps(optimizer, 1, start=step)
        iterates.append(optimizer.state[weight]["z"].clone())
    optimizer.eval()
    assert_close(weight.detach(), torch.stack(iterates).mean(0))


def test_soap_first_step_only_computes_bases_within_max_precond_dim():
    params = make_params([(4, 9), (9, 9), (4,)])
    optimizer, before = SOAP(params, max_precond_dim=8), snapshot_tensors(params)
    assert_bitwise_equal(run_steps(optimizer, 1), before)
    assert [len(optimizer.state[param]) for param in params] == [5, 3, 3]
    basis, factor = (optimizer.state[params[0]][key] for key in ("basis_0", "factor_0"))
    assert_close(basis.T @ factor @ basis, torch.linalg.eigvalsh(factor).flip(0).diag())


def test_soap_with_bf16_matmuls_is_close_to_fp32():
    start, build = snapshot_tensors(make_params([(8, 64)]))[0], partial(SOAP, max_precond_dim=8)
    (fp32,) = run_steps(build(make_params([(8, 64)])), 30)
    (bf16,) = run_steps(build(make_params([(8, 64)]), product_dtype="bfloat16"), 30)
    assert 0 < (bf16 - fp32).norm() < 0.1 * (fp32 - start).norm()


def test_muon_scales_a_convolution_kernel_by_its_flattened_shape():
    actual, exact = (
        run_steps(build(make_params([(64, 1, 3, 3)], torch.float64), lr=0.02, weight_decay=0.1), 3)
        for build in (Muon, MuonOracle)
    )
    assert_close(actual, exact)


def test_muon_uses_adamw_for_embeddings_head_and_vectors():
    def make_model():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9, bias=False))

    model, reference_model = make_model(), make_model()
    run_steps(Muon(model, lr=0.02), 5, params=list(model.parameters()))
    adamw = torch.optim.AdamW(reference_model.parameters(), 0.002, (0.9, 0.95), weight_decay=0.1)
    pairs = zip(model.parameters(), run_steps(adamw, 5), strict=True)
    assert [torch.allclose(a, b, atol=1e-6) for a, b in pairs] == [True, False, True, True]


def test_muon_finds_the_head_through_get_output_embeddings():
    model = nn.ModuleDict({"head": nn.Linear(4, 9), "hidden": nn.Linear(4, 4)})
    model.positions = nn.Parameter(torch.zeros(1, 5, 4))
    model.get_output_embeddings = lambda: model["head"]
    assert [id(p) for p in muon_groups(model)[0]["params"]] == [id(model["hidden"].weight)]
    with pytest.raises(ValueError, match="no hidden matrix"):
        Muon(nn.Linear(4, 4))


@pytest.mark.parametrize("name", ["muon", "soap"])
def test_matrix_optimizers_ignore_autocast_and_reject_triton_on_a_cpu(name):
    with torch.autocast("cpu"):
        under_autocast = run_steps(OPTIMIZERS[name](make_params()), 5)
    assert_bitwise_equal(under_autocast, run_steps(OPTIMIZERS[name](make_params()), 5))
    with pytest.raises(ValueError, match="CUDA device"):
        run_steps(OPTIMIZERS[name](make_params(), triton=True), 1)


def test_schedule_free_keeps_weights_that_were_loaded_in_eval_mode():
    weight = torch.ones(3, requires_grad=True)
    optimizer = ScheduleFreeAdamW([weight], lr=0.1)
    for _ in range(3):
        weight.grad = torch.ones(3)
        optimizer.step()
    optimizer.eval()
    weight.data.fill_(5.0)
    optimizer.train()
    optimizer.eval()
    torch.testing.assert_close(weight.detach(), torch.full((3,), 5.0))


def test_8_bit_moment_tracks_changes_below_its_resolution():
    weight = nn.Parameter(torch.zeros(64, 64))
    optimizer = AdamW([weight], betas=(0.999, 0.999), state_bits=8)
    weight.grad = torch.ones_like(weight)
    for _ in range(100):
        optimizer.step()
    for name in ("exp_avg", "exp_avg_sq"):  # rounded to nearest, both would stop at 0.016
        assert optimizer.state[weight][name].mean() == pytest.approx(1 - 0.999**100, rel=0.02)


@pytest.mark.parametrize("weights", [torch.float32, MXFP8, MXFP4], ids=["fp32", "mxfp8", "mxfp4"])
def test_partial_quantization_blocks_behave_as_if_zero_padded(weights):
    (short,), (full,) = make_params([(5, 37)], weights), make_params([(5, 64)], weights)
    restore_params([full], [F.pad(snapshot_tensors([short])[0], (0, 27))])
    optimizers = [AdamW([param], lr=0.1, state_bits=8) for param in (short, full)]
    for step in range(3):
        set_gradients([short], step)
        full.grad = F.pad(short.grad, (0, 27))
        for optimizer in optimizers:
            optimizer.step()
    assert_bitwise_equal(snapshot_tensors([short])[0], snapshot_tensors([full])[0][:, :37])


def test_underflowing_8_bit_second_moment_causes_no_large_update():
    weight = nn.Parameter(torch.zeros(64, 32))
    optimizer = AdamW([weight], lr=1, eps=1e-12, weight_decay=0, state_bits=8)
    weight.grad = torch.full_like(weight, 4e-6).index_fill_(1, torch.tensor(0), 1)
    optimizer.step()
    weight.grad.zero_()
    optimizer.step()
    assert weight.abs().max() < 2


@pytest.mark.parametrize("weights", [MXFP8, MXFP4], ids=["mxfp8", "mxfp4"])
def test_schedule_free_evaluates_quantized_weights_without_changing_the_run(weights):
    params = make_params([(16, 16)], weights)
    optimizer = ScheduleFreeAdamW(params, lr=0.5)
    y = run_steps(optimizer, 5)
    optimizer.eval()
    assert not torch.equal(params[0], y[0])
    optimizer.train()
    assert_bitwise_equal(snapshot_tensors(params), y)
