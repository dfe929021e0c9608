"""`TrainingStep` passes the clipping factor to the update instead of scaling the gradients."""

from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from nexus.training.loop import Objective, TrainingStep
from nexus.training.optimizers import AdamW
from tests.support.optimizers import build_plain_model, snapshot_tensors


class LegacySignature(AdamW):
    def step(self, closure=None):
        return super().step(closure)


def train(optimizer_class, hook=None):
    model = build_plain_model()
    # With a large eps, the update depends on the scale of the gradient.
    optimizer = optimizer_class(model.parameters(), lr=0.1, eps=1.0)
    if hook:
        optimizer.register_step_pre_hook(lambda *_: hook(model))
    objective = Objective(loss=lambda model, batch: model(batch).square().sum(), count=len)
    step = TrainingStep(model, optimizer, objective=objective, max_grad_norm=0.5)
    assert all(step(torch.full((4, 37), value)).grad_norm > 0.5 for value in (1.0, -2.0))
    return snapshot_tensors(model.parameters())


def test_update_applies_the_clipping_factor():
    expected = train(torch.optim.AdamW)
    with mock.patch("torch.nn.utils.clip_grads_with_norm_", side_effect=AssertionError):
        assert_close(train(AdamW), expected)
    assert_close(train(LegacySignature), expected)


def test_step_hook_reads_clipped_gradients():
    norms = []

    def record_norm(model):
        norms.append(torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item())

    assert_close(train(AdamW, record_norm), train(torch.optim.AdamW))
    assert norms == pytest.approx([0.5, 0.5], rel=1e-5)
