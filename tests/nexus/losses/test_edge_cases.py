"""The paired losses with 16-bit or degenerate features, their cost, and invalid input."""

import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from nexus.training.losses import InfoNCELoss, SigmoidContrastiveLoss, VICRegLoss
from nexus_bench.harness._torch import OperatorObserver, use_fake_tensors
from nexus_bench.harness.probes.memory_tracker import StorageTracker
from tests.support.reference_losses import (
    CONTRASTIVE,
    LOSSES,
    assert_near,
    compute_loss_and_gradients,
    create_reference_loss,
    make_features,
)

each_loss = pytest.mark.parametrize("loss_class", LOSSES)
each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)
HALF_DTYPES = [torch.float16, torch.bfloat16]


@each_loss
@each_device
@pytest.mark.parametrize("dtype", [*HALF_DTYPES, torch.float32], ids=str)
def test_low_precision_error_is_close_to_gradient_rounding_error(loss_class, device, dtype):
    a, b = make_features(96, 32, dtype)
    # The loss module stays on the CPU, as it does when it is constructed inline.
    value, *grads = compute_loss_and_gradients(loss_class(), a.to(device), b.to(device))
    expected_value, *expected_grads = compute_loss_and_gradients(
        loss_class(), a.double(), b.double()
    )
    assert (value.dtype, grads[0].dtype) == (torch.float32, dtype)
    assert_near([value], [expected_value], 2e-4)
    assert_near(grads, expected_grads, 2e-5 + 3 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("loss_class", CONTRASTIVE)
@each_device
def test_bf16_autocast_is_closer_to_fp64_than_open_clip_is(loss_class, device):
    a, b = make_features(96, 32, torch.float32)
    b = b + 2 * b.roll(1, 0)  # hard negatives
    exact = compute_loss_and_gradients(
        create_reference_loss(loss_class, temperature=0.01), a.double(), b.double()
    )[1]
    errors = []
    for loss in (loss_class(0.01), create_reference_loss(loss_class, temperature=0.01).to(device)):
        inputs = a.to(device).detach().requires_grad_()
        with torch.autocast(device, torch.bfloat16):
            value = loss(inputs, b.to(device))
        value.backward()
        errors.append((inputs.grad.cpu() - exact).norm())
    assert errors[0] < errors[1] / 4


@pytest.mark.gpu
@pytest.mark.parametrize("loss_class", CONTRASTIVE)
def test_fixed_temperature_does_not_synchronize(loss_class):
    a, b = (view.cuda() for view in make_features(96, 32, torch.float32))
    torch.cuda.set_sync_debug_mode("error")
    try:
        compute_loss_and_gradients(loss_class(learnable=False), a, b)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_logit_gradients_below_fp16_range_do_not_underflow():
    # Positive pairs have the logit 20 and all others -20, so each logit gradient is 2e-9.
    loss = SigmoidContrastiveLoss(temperature=0.025, bias=-20.0)
    a = torch.eye(64, dtype=torch.bfloat16)
    expected = compute_loss_and_gradients(loss, a.double(), a.double())[1]
    assert_near(compute_loss_and_gradients(loss, a, a)[1:2], [expected], 1e-2)


@pytest.mark.parametrize(("rows", "width"), [(64, 8), (8, 64)])
@pytest.mark.parametrize("autocast", [False, True])
def test_vicreg_on_fp16_features_whose_covariance_is_above_256(rows, width, autocast):
    a, b = (30 * view[:, :1] + view for view in make_features(rows, width, torch.float16))
    a, b = a * 3, b * 3
    assert a.double().T.cov()[0, 1] > 256
    with torch.autocast("cpu", torch.float16, enabled=autocast):
        actual = compute_loss_and_gradients(VICRegLoss(covariance_weight=0.01), a, b)
    expected = compute_loss_and_gradients(
        create_reference_loss(VICRegLoss, nu_param=0.01), a.double(), b.double()
    )
    assert_near(actual, expected, 1e-3)


@each_loss
@pytest.mark.parametrize("value", [0.0, 1e-25, 1.0])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_collapsed_features_give_finite_gradients(loss_class, value, dtype):
    a, b = make_features(6, 4, dtype)
    for other in (b, a.fill_(value)):
        assert all(
            tensor.isfinite().all() for tensor in compute_loss_and_gradients(loss_class(), a, other)
        )


@each_loss
@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_overflow_propagates_to_the_loss_scaler(loss_class, value):
    a, b = make_features(6, 4, torch.float16)
    a[2, 1] = value
    loss, a_grad, *_ = compute_loss_and_gradients(loss_class(), a, b)
    assert not loss.isfinite()
    assert not a_grad.isfinite().all()


def test_low_temperature_produces_no_subnormal_numbers():
    class Exp2Observer(OperatorObserver):
        def observe(self, op, args, kwargs):
            result = op(*args, **kwargs)
            if op is torch.ops.aten.exp2_.default:
                smallest.append(result.min())
            return result

    smallest, (a, _) = [], make_features(64, 32, torch.float32)
    with Exp2Observer():
        compute_loss_and_gradients(InfoNCELoss(temperature=0.01), a, a)
    assert min(smallest) > torch.finfo(torch.float32).smallest_normal


@pytest.mark.parametrize(
    ("loss_class", "matmul_count", "with_frozen_tower", "without_gradients"),
    [(InfoNCELoss, 4, 3, 1), (SigmoidContrastiveLoss, 3, 2, 1)],
)
def test_matmul_count_depends_on_which_gradients_are_needed(
    loss_class, matmul_count, with_frozen_tower, without_gradients
):
    def count_matmuls(a_requires_grad, b_requires_grad):
        a, b = make_features(10, 4)
        with FlopCounterMode(display=False) as counter, torch.set_grad_enabled(b_requires_grad):
            value = loss_class(tile_size=3)(a.requires_grad_(a_requires_grad), b.requires_grad_())
            if b_requires_grad:
                value.backward()
        return counter.get_total_flops() / (2 * 10 * 10 * 4)

    assert count_matmuls(True, True) == matmul_count
    assert count_matmuls(False, True) == with_frozen_tower
    assert count_matmuls(False, False) == without_gradients


def measure_peak_bytes(loss, rows, width):
    with use_fake_tensors(), StorageTracker() as tracker:
        a, b = torch.ones(rows, width), torch.ones(rows, width)
        compute_loss_and_gradients(loss(), a, b)
    return tracker.peak - a.nbytes - b.nbytes


@pytest.mark.parametrize("loss_class", CONTRASTIVE)
def test_memory_is_four_feature_matrices_and_a_few_tiles(loss_class):
    rows, width, tile = 4096, 512, 1024
    assert measure_peak_bytes(loss_class, rows, width) <= 4 * (4.1 * rows * width + 4 * tile**2)


@pytest.mark.parametrize(("rows", "width"), [(64, 8192), (8192, 64)])
def test_vicreg_materializes_only_the_smaller_gram_matrix(rows, width):
    assert measure_peak_bytes(VICRegLoss, rows, width) <= 4 * 5 * rows * width


@each_loss
@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (torch.ones(4, 3), torch.ones(5, 3), r"one shape, not \(4, 3\) and \(5, 3\)"),
        (torch.ones(4, 3), torch.ones(4, 1), "one shape"),
        (torch.ones(4), torch.ones(4), r"\(batch, width\) matrices"),
        (torch.ones(4, 2, 3), torch.ones(4, 2, 3), r"\(batch, width\) matrices"),
        (torch.ones(4, 3), torch.ones(4, 3, dtype=torch.long), "floating point"),
        (torch.ones(4, 3), torch.ones(4, 3, device="meta"), "one device"),
        (torch.ones(0, 3), torch.ones(0, 3), "a batch of at least"),
    ],
)
def test_invalid_features_are_rejected(loss_class, a, b, message):
    with pytest.raises(ValueError, match=f"{loss_class.__name__}.*{message}"):
        loss_class()(a, b)


def test_vicreg_rejects_a_batch_of_one():
    with pytest.raises(ValueError, match="a batch of at least 2, not 1"):
        VICRegLoss()(torch.ones(1, 3), torch.ones(1, 3))


@pytest.mark.parametrize(
    ("loss_class", "option", "values"),
    [
        (InfoNCELoss, "temperature", [0, -0.07, math.nan, math.inf]),
        (SigmoidContrastiveLoss, "temperature", [0, -0.1]),
        (SigmoidContrastiveLoss, "bias", [math.nan]),
        (InfoNCELoss, "tile_size", [0, 2.5]),
        (VICRegLoss, "eps", [0, math.nan]),
        (VICRegLoss, "variance_weight", [-1, math.nan]),
    ],
)
def test_invalid_options_are_rejected(loss_class, option, values):
    for value in values:
        with pytest.raises(ValueError, match=f"{option} must be"):
            loss_class(**{option: value})


@each_loss
def test_double_backward_is_rejected(loss_class):
    a, b = make_features(4, 3)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss_class()(a.requires_grad_(), b), a, create_graph=True)
