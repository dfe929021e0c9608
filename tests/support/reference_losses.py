"""Reference implementations of the losses, and helpers that compare values and gradients."""

import math
import os

import pytest
import torch
import torch.nn.functional as F

from nexus.training.losses import InfoNCELoss, SigmoidContrastiveLoss, VICRegLoss

os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # otherwise lightly makes a network request

CONTRASTIVE = [InfoNCELoss, SigmoidContrastiveLoss]
LOSSES = [*CONTRASTIVE, VICRegLoss]


class OpenClip(torch.nn.Module):
    """An open_clip loss with the normalization and the parameters that its models provide."""

    def __init__(self, name, temperature, bias=None, **options):
        super().__init__()
        self.loss = getattr(pytest.importorskip("open_clip.loss"), name)(**options)
        scalars = [-math.log(temperature)] + ([] if bias is None else [bias])
        self.scalars = torch.nn.ParameterList(
            torch.tensor([scalar], dtype=torch.float64) for scalar in scalars
        )

    def forward(self, a, b):
        log_scale, *bias = (scalar.to(a.dtype) for scalar in self.scalars)
        return self.loss(F.normalize(a), F.normalize(b), log_scale.exp(), *bias)


def create_reference_loss(loss_class, **options):
    if loss_class is InfoNCELoss:
        return OpenClip("ClipLoss", **{"temperature": 0.07} | options)
    if loss_class is SigmoidContrastiveLoss:
        return OpenClip("SigLipLoss", **{"temperature": 0.1, "bias": -10.0} | options)
    return pytest.importorskip("lightly.loss").VICRegLoss(**options)


def make_features(rows, width, dtype=torch.float64, seed=0):
    """Return two correlated views, with standard deviations on both sides of VICReg's hinge."""
    generator = torch.Generator().manual_seed(seed)
    a, noise = torch.randn(2, rows, width, dtype=torch.float64, generator=generator)
    a = a * torch.linspace(0.3, 1.7, width, dtype=torch.float64) + 0.2
    return a.to(dtype), (a + noise).to(dtype)


def compute_loss_and_gradients(loss, a, b):
    """Return the loss, followed by the gradients of a, b and each parameter."""
    inputs = [a.detach().requires_grad_(), b.detach().requires_grad_()]
    value = loss(*inputs)
    return [value.detach(), *torch.autograd.grad(value, [*inputs, *loss.parameters()])]


def assert_near(actual, expected, tolerance, floor=0.0):
    """Assert that each error is at most `tolerance` times the largest element, plus `floor`."""
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        bound = tolerance * expected_tensor.abs().max().item() + floor
        torch.testing.assert_close(
            actual_tensor.cpu().double(), expected_tensor.double(), rtol=0, atol=bound
        )
