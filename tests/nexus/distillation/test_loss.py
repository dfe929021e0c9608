import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from nexus.training._utils.device_profile import create_cpu_profile, override_device_profile
from nexus.training.losses import DistillationLoss, select_top_k_logits
from tests.support.distillation_references import (
    compute_loss_and_gradient,
    compute_reference_loss,
    create_logits,
)


def test_loss_matches_closed_form_value():
    student, teacher = torch.zeros(1, 2), torch.tensor([[2 * math.log(3), 0]])
    expected = 4 * (0.75 * math.log(1.5) + 0.25 * math.log(0.5))
    assert DistillationLoss(temperature=2.0)(student, teacher).item() == pytest.approx(expected)


@given(
    shape=st.lists(st.integers(1, 5), min_size=1, max_size=3),
    classes=st.integers(4, 40),
    temperature=st.floats(0.3, 10),
    hard_weight=st.sampled_from([0, 0.3]),
    top_k=st.sampled_from([None, 1, 3]),
    chunk=st.sampled_from([1, 100, 10_000]),
    seed=st.integers(0, 99),
)
def test_loss_and_gradients_match_float64_reference(
    shape, classes, temperature, hard_weight, top_k, chunk, seed
):
    student, teacher = (create_logits(*shape, classes, seed=seed + s) for s in (0, 100))
    targets = create_logits(*shape, classes, seed=seed + 200).argmax(-1)
    targets.view(-1)[1::3] = -100
    loss = DistillationLoss(temperature, learnable=True, hard_weight=hard_weight).double()
    teacher_logits = select_top_k_logits(teacher, top_k, temperature) if top_k else teacher
    profile = replace(create_cpu_profile(), logit_chunk_numel=chunk)
    with override_device_profile(student.device, profile):
        actual = compute_loss_and_gradient(loss, student, teacher_logits, targets)

    reference = partial(compute_reference_loss, targets=targets, top_k=top_k)
    assert_close(
        actual,
        compute_loss_and_gradient(
            reference, student, teacher, temperature, hard_weight=hard_weight
        ),
    )
    log_temperature = torch.tensor(math.log(temperature), dtype=torch.float64, requires_grad=True)
    ((1 - hard_weight) * reference(student, teacher, log_temperature.exp())).backward()
    assert_close(loss.log_temperature.offset.grad[0], -log_temperature.grad)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_16_bit_logits_accumulate_in_fp32_and_respect_loss_scale(dtype, device):
    student, teacher = (create_logits(64, 3000, seed=s, dtype=dtype).to(device) for s in (0, 1))
    with torch.autocast(device, torch.bfloat16):
        value, grad = compute_loss_and_gradient(
            lambda *x: DistillationLoss()(*x) * 2**14, student, teacher
        )
    expected = compute_loss_and_gradient(
        lambda *x: compute_reference_loss(*x) * 2**14, student.double(), teacher.double()
    )
    assert value.dtype == torch.float32
    assert value.item() == pytest.approx(expected[0].item(), rel=1e-5)
    assert_close(grad, expected[1].to(dtype), rtol=0.01, atol=1e-5)


def test_student_equal_to_teacher_has_zero_top_k_gradient():
    teacher = create_logits(8, 50)
    value, grad = compute_loss_and_gradient(
        DistillationLoss(3.0), teacher, select_top_k_logits(teacher, 4, 3.0)
    )
    assert abs(value) < 1e-12
    assert grad.abs().max() < 1e-12


@pytest.mark.parametrize("top_k", [None, 2, 7])
def test_classes_masked_with_negative_infinity_are_ignored(top_k):
    student, teacher = create_logits(5, 6), create_logits(5, 6, seed=1)
    padded = [
        torch.cat((x, torch.full((5, 3), -torch.inf)), -1).float() for x in (student, teacher)
    ]
    loss = DistillationLoss(learnable=True)
    teacher_logits = select_top_k_logits(padded[1], top_k, 2.0) if top_k else padded[1]
    value, grad = compute_loss_and_gradient(loss, padded[0], teacher_logits)
    expected = compute_loss_and_gradient(
        compute_reference_loss, student, teacher, top_k=2 if top_k == 2 else None
    )
    assert_close((value, grad[:, :6]), expected, check_dtype=False)
    assert not grad[:, 6:].any()
    assert loss.log_temperature.offset.grad.isfinite()


@pytest.mark.parametrize("rows", [4, 0])
def test_ignored_tokens_contribute_nothing_even_if_nan(rows):
    loss = DistillationLoss(learnable=True, hard_weight=0.5)
    nans = torch.full((rows, 5), torch.nan)
    value, grad = compute_loss_and_gradient(loss, nans, nans, torch.full((rows,), -100))
    assert value == 0
    assert not grad.any()
    assert loss.log_temperature.offset.grad == 0


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("non_finite", [torch.inf, torch.nan])
def test_overflow_propagates_to_loss_and_gradient(side, non_finite):
    pair = [create_logits(3, 5), create_logits(3, 5, seed=1)]
    pair[side][1, 2] = non_finite
    value, grad = compute_loss_and_gradient(DistillationLoss(), *pair)
    assert value.isnan()
    assert grad.isnan().any()


def test_the_teacher_gets_no_gradient_and_may_come_from_inference_mode():
    loss, teacher = DistillationLoss(learnable=True), create_logits(3, 5, seed=1).requires_grad_()
    expected = compute_loss_and_gradient(loss, create_logits(3, 5), teacher)
    assert teacher.grad is None
    with torch.inference_mode():
        frozen = teacher.clone()
    assert_close(compute_loss_and_gradient(loss, create_logits(3, 5), frozen), expected)


def _train_temperature(compute_loss, parameter):
    optimizer = torch.optim.Adam([parameter], lr=0.05)
    for _ in range(150):
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()


@pytest.mark.parametrize("kind", ["unrelated", "untrained", "close", "sharper"])
def test_learned_temperature_converges_to_maximizer(kind):
    teacher, noise = create_logits(32, 20, scale=5), create_logits(32, 20, seed=1)
    student = {
        "unrelated": noise,
        "untrained": 0 * noise,
        "close": teacher + 0.01 * noise,
        "sharper": 3 * teacher,
    }[kind]
    loss = DistillationLoss(2.0, learnable=True).double()
    _train_temperature(lambda: loss(student, teacher), loss.log_temperature.offset)

    drifts = torch.linspace(-2, 2, 201)
    scores = [compute_reference_loss(student, teacher, 2 * d.exp()).log() - d**2 for d in drifts]
    best = 2 * drifts[torch.stack(scores).argmax()].exp()
    assert loss.temperature.item() == pytest.approx(best.item(), rel=0.03)
    assert 1 < best < 6


def test_gradient_descent_would_drive_temperature_to_zero():
    student, teacher, offset = create_logits(32, 20), create_logits(32, 20, seed=1), torch.zeros(())
    offset.requires_grad_()
    _train_temperature(lambda: compute_reference_loss(student, teacher, 2 * offset.exp()), offset)
    assert 2 * offset.exp() < 0.1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: DistillationLoss(0), "temperature must be positive"),
        (lambda: DistillationLoss(math.nan), "temperature must be positive"),
        (lambda: DistillationLoss(hard_weight=2), "between 0 and 1"),
        (lambda: DistillationLoss()(create_logits(2, 5), create_logits(2, 6)), "same tokenizer"),
        (lambda: DistillationLoss()(create_logits(2, 5), create_logits(1, 5)), "same tokens"),
        (
            lambda: DistillationLoss()(
                create_logits(2, 6), select_top_k_logits(create_logits(2, 5), 2, 1)
            ),
            "same classes",
        ),
        (
            lambda: DistillationLoss()(create_logits(2, 1), create_logits(2, 1)),
            "at least two classes",
        ),
        (
            lambda: DistillationLoss(hard_weight=0.5)(create_logits(2, 5), create_logits(2, 5)),
            "needs the targets",
        ),
        (
            lambda: DistillationLoss()(create_logits(2, 5), create_logits(2, 5), torch.ones(2) > 0),
            "class indices",
        ),
        (
            lambda: DistillationLoss()(create_logits(2, 5), create_logits(2, 5), torch.arange(5)),
            "class indices",
        ),
        (lambda: select_top_k_logits(create_logits(2, 5), 5, 1), "below the 5 classes"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()
