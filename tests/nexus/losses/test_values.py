"""Values and gradients on one rank."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from nexus.training.losses import InfoNCELoss, SigmoidContrastiveLoss, VICRegLoss
from tests.support.docs import run_python
from tests.support.reference_losses import (
    CONTRASTIVE,
    LOSSES,
    assert_near,
    compute_loss_and_gradients,
    create_reference_loss,
    make_features,
)

each_loss = pytest.mark.parametrize("loss_class", LOSSES)


@each_loss
@pytest.mark.parametrize(("rows", "width"), [(37, 16), (16, 37), (1100, 8)])
def test_defaults_match_the_reference(loss_class, rows, width):
    expected = compute_loss_and_gradients(
        create_reference_loss(loss_class), *make_features(rows, width)
    )
    assert_near(
        compute_loss_and_gradients(loss_class(), *make_features(rows, width, torch.float32)),
        expected,
        2e-5,
    )


@pytest.mark.parametrize("loss_class", CONTRASTIVE)
@given(
    rows=st.integers(1, 12),
    width=st.integers(1, 6),
    tile_size=st.integers(1, 13),
    temperature=st.sampled_from([1e-3, 0.01, 0.07, 5.0]),
    seed=st.integers(0, 99),
)
def test_any_tiling_equals_open_clip(loss_class, rows, width, tile_size, temperature, seed):
    a, b = make_features(rows, width, seed=seed)
    ours = compute_loss_and_gradients(loss_class(temperature, tile_size=tile_size).double(), a, b)
    # open_clip rounds SigLIP's logits to fp32.
    tolerance = 1e-10 if loss_class is InfoNCELoss else 1e-5
    assert_near(
        ours,
        compute_loss_and_gradients(
            create_reference_loss(loss_class, temperature=temperature), a, b
        ),
        tolerance,
        1e-9,
    )


@given(
    rows=st.integers(2, 12),
    width=st.integers(1, 12),
    weights=st.tuples(*3 * [st.sampled_from([0.0, 1.0, 7.0])]),
    eps=st.sampled_from([1e-4, 0.1]),
)
def test_any_vicreg_equals_lightly(rows, width, weights, eps):
    a, b = make_features(rows, width)
    options = dict(zip(["lambda_param", "mu_param", "nu_param"], weights, strict=True))
    expected = compute_loss_and_gradients(
        create_reference_loss(VICRegLoss, eps=eps, **options), a, b
    )
    assert_near(
        compute_loss_and_gradients(VICRegLoss(*weights, eps=eps), a, b), expected, 1e-10, 1e-12
    )


@each_loss
def test_gradients_equal_finite_differences(loss_class):
    a, b = (view.requires_grad_() for view in make_features(5, 3))
    assert torch.autograd.gradcheck(loss_class(), (a, b))


@each_loss
@pytest.mark.parametrize("trainable", ["a", "b", ""])
def test_frozen_tower_changes_no_other_gradient(loss_class, trainable):
    a, b = make_features(9, 4)
    loss = loss_class().double()
    expected = compute_loss_and_gradients(loss, a, b)
    inputs = [
        a.requires_grad_(trainable == "a"),
        b.requires_grad_(trainable == "b"),
        *loss.parameters(),
    ]
    value = loss(a, b)
    assert_near([value], expected[:1], 1e-12)
    for tensor, grad in zip(inputs, expected[1:], strict=True):
        if tensor.requires_grad:
            assert_near(torch.autograd.grad(value, tensor, retain_graph=True), [grad], 1e-12)


@each_loss
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_gives_the_training_value(loss_class, mode):
    a, b = make_features(9, 4)
    with mode():
        value = loss_class()(a, b)
    assert not value.requires_grad
    assert_near([value], compute_loss_and_gradients(loss_class(), a, b)[:1], 1e-12)


@each_loss
def test_strided_inputs_are_supported_and_not_modified(loss_class):
    a, b = make_features(6, 8)
    strided = a.T.contiguous().T, b.repeat_interleave(2, dim=1)[:, ::2]
    assert_near(
        compute_loss_and_gradients(loss_class(), *strided),
        compute_loss_and_gradients(loss_class(), a, b),
        1e-6,
    )
    assert all(map(torch.equal, strided, make_features(6, 8)))


def test_temperature_and_bias_are_learned_and_restored():
    a, b = make_features(16, 8, torch.float32)
    loss = SigmoidContrastiveLoss(temperature=0.2, bias=-5.0)
    assert (loss.temperature.item(), loss.bias.item()) == pytest.approx((0.2, -5.0))
    before = loss(a, b)
    before.backward()
    torch.optim.SGD(loss.parameters(), lr=0.1).step()
    assert loss(a, b) < before

    learned = SigmoidContrastiveLoss(loss.temperature.item(), loss.bias.item(), learnable=False)
    assert not learned.state_dict()
    torch.testing.assert_close(learned(a, b), loss(a, b))
    restored = SigmoidContrastiveLoss(temperature=0.2, bias=-5.0)
    restored.load_state_dict(loss.state_dict())
    assert restored(a, b) == loss(a, b)


@each_loss
@pytest.mark.parametrize("wrap", ["compile", "checkpoint"])
def test_gradients_match_under_compilation_and_activation_checkpointing(loss_class, wrap):
    loss = loss_class()

    def model(a, b):
        return loss(F.gelu(a), b)

    def checkpointed(a, b):
        return torch.utils.checkpoint.checkpoint(model, a, b, use_reentrant=False)

    wrapped = torch.compile(model, backend="aot_eager") if wrap == "compile" else checkpointed
    inputs = [view.requires_grad_() for view in make_features(6, 4)]
    grads = [torch.autograd.grad(f(*inputs), inputs) for f in (wrapped, model)]
    assert_near(*grads, 1e-12)


@pytest.mark.parametrize("bias", [-30.0, -17.0, 60.0])
def test_siglip_keeps_softplus_terms_below_fp32_epsilon(bias):
    a = torch.eye(64)
    logits = (100 * a.double() + bias) * (1 - 2 * a)
    expected = torch.nn.functional.softplus(logits, threshold=100).sum() / 64
    loss = SigmoidContrastiveLoss(temperature=0.01, bias=bias)(a, a)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5, abs=0)


def test_documentation_example_reduces_the_loss():
    torch.manual_seed(0)
    assert run_python("losses.md")["loss"] < 1
