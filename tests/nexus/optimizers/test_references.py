"""Each optimizer and its reference run 100 steps, and both are compared with a float64 run."""

import math
from functools import partial

import lion_pytorch
import prodigyopt
import pytest
import schedulefree
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from nexus.training.optimizers import SOAP, AdamW, Lion, Muon, Prodigy, ScheduleFreeAdamW, Sophia
from nexus.training.optimizers._newton_schulz import orthogonalize_matrices
from tests.nexus.optimizers.oracles import (
    MuonOracle,
    SOAPOracle,
    SophiaOracle,
    newton_schulz_by_svd,
)
from tests.support.optimizers import make_params, set_gradients, snapshot_tensors, take_step

MIXED = [(16, 16), (16, 16), (8, 40), (40, 8), (6, 4, 3, 3), (16,)]
MATRICES = MIXED[:4]

CASES = {
    "adamw": (AdamW, torch.optim.AdamW, {"lr": 0.01, "weight_decay": 0.1}),
    "lion": (Lion, lion_pytorch.Lion, {"lr": 0.003, "weight_decay": 0.1}),
    "sophia": (
        Sophia,
        SophiaOracle,
        {"lr": 0.01, "betas": (0.965, 0.99), "rho": 1.0, "weight_decay": 0.1},
    ),
    "prodigy": (Prodigy, prodigyopt.Prodigy, {"lr": 1.0, "d0": 1e-3, "weight_decay": 0.1}),
    "prodigy-options": (
        Prodigy,
        prodigyopt.Prodigy,
        {
            "lr": 0.5,
            "beta3": 0.9,
            "d0": 1e-4,
            "d_coef": 2.0,
            "growth_rate": 1.1,
            "use_bias_correction": True,
            "safeguard_warmup": True,
        },
    ),
    "schedule_free": (
        ScheduleFreeAdamW,
        schedulefree.AdamWScheduleFree,
        {"lr": 0.01, "weight_decay": 0.1, "warmup_steps": 10},
    ),
    "schedule_free-options": (
        ScheduleFreeAdamW,
        schedulefree.AdamWScheduleFree,
        {"lr": 0.01, "betas": (0.95, 0.99), "r": 0.5, "weight_lr_power": 1.0},
    ),
    "soap": (
        SOAP,
        SOAPOracle,
        {
            "lr": 0.01,
            "betas": (0.9, 0.95),
            "weight_decay": 0.1,
            "precondition_frequency": 10,
            "max_precond_dim": 16,
        },
    ),
}


def train_with_schedule(build, options, dtype, shapes=MIXED):
    """Train with a schedule that starts at 0, and return the weights that a user would export."""
    params = make_params(shapes, dtype)
    optimizer = build(params, **options)
    getattr(optimizer, "train", lambda: None)()
    for step in range(100):
        optimizer.param_groups[0]["lr"] = options["lr"] * math.sin(step / 32)
        take_step(optimizer, partial(set_gradients, params, step))
    getattr(optimizer, "eval", lambda: None)()
    return torch.cat([value.flatten() for value in snapshot_tensors(params)]).double()


@pytest.mark.parametrize("case", CASES)
def test_error_from_float64_is_within_that_of_the_reference(case):
    optimizer_class, reference, options = CASES[case]
    exact = train_with_schedule(reference, options, torch.float64)
    assert_close(
        train_with_schedule(optimizer_class, options, torch.float64), exact, rtol=0, atol=1e-10
    )
    errors = [
        (train_with_schedule(build, options, torch.float32) - exact).norm()
        for build in (optimizer_class, reference)
    ]
    # Both errors are sums of random rounding errors, so they vary even at equal accuracy.
    assert errors[0] <= 1.25 * errors[1]


@pytest.mark.parametrize(
    "options", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}], ids=["usual", "other"]
)
def test_muon_error_from_float64_is_within_that_of_torch(options):
    options = {"lr": 0.02, "weight_decay": 0.1, **options}
    exact = train_with_schedule(MuonOracle, options, torch.float64, MATRICES)
    assert_close(
        train_with_schedule(Muon, options, torch.float64, MATRICES), exact, rtol=0, atol=1e-10
    )
    torch_error = (
        train_with_schedule(torch.optim.Muon, options, torch.float32, MATRICES) - exact
    ).norm()
    assert torch_error < 0.01 * exact.norm(), "the oracle and torch must be the same method"
    for dtype, error_ratio in {"float32": 0.01, "float16": 0.5, "bfloat16": 1.0}.items():
        actual = train_with_schedule(
            partial(Muon, product_dtype=dtype), options, torch.float32, MATRICES
        )
        assert (actual - exact).norm() <= error_ratio * torch_error


@given(st.integers(1, 12), st.integers(1, 30), st.integers(1, 3), st.integers(1, 8), st.booleans())
def test_newton_schulz_acts_on_the_singular_values(rows, columns, batch_size, steps, tall):
    shape = (batch_size, columns, rows) if tall else (batch_size, rows, columns)
    matrices = make_params([shape], torch.float64)[0].detach()
    expected = torch.stack([newton_schulz_by_svd(matrix, steps) for matrix in matrices])
    assert_close(orthogonalize_matrices(matrices, steps), expected)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-3), (torch.float16, 0.05)])
def test_gram_iteration_is_stable_on_an_ill_conditioned_matrix(dtype, error):
    u, _, vh = torch.linalg.svd(make_params([(48, 192)])[0].detach(), full_matrices=False)
    matrix = u * torch.logspace(0, -6, 48) @ vh
    exact = newton_schulz_by_svd(matrix.double())
    assert (
        orthogonalize_matrices(matrix[None], dtype=dtype)[0] - exact
    ).norm() < error * exact.norm()
