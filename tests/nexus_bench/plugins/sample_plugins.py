"""Typical user-written steps and optimizers, for the probes to measure."""

import torch
import torch.distributed as dist
import torch.nn.functional as F


def compute_loss(model, batch):
    return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())


def step_zero_grad_last(model, optimizer, batch):
    loss = compute_loss(model, batch)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


def step_zero_grad_first(model, optimizer, batch):
    optimizer.zero_grad()
    loss = compute_loss(model, batch)
    loss.backward()
    optimizer.step()
    return loss.item()


def step_zero_grad_before_backward(model, optimizer, batch):
    loss = compute_loss(model, batch)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()[None]


def step_with_manual_update(model, optimizer, batch):
    loss = compute_loss(model, batch)
    weights = list(model.parameters())
    for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
        weight.data -= 0.1 * gradient
    return loss


def step_with_private_optimizer(model, optimizer, batch):
    if not hasattr(model, "adam"):
        model.adam = torch.optim.Adam(model.parameters())
    return step_zero_grad_last(model, model.adam, batch)


def step_with_extra_allocation(model, optimizer, batch, element_count):
    loss = step_zero_grad_last(model, optimizer, batch).detach()
    extra = torch.ones(element_count)
    if dist.is_initialized():
        dist.all_reduce(extra)
    return loss


def step_every_third_call(model, optimizer, batch):
    model.calls = getattr(model, "calls", 0) + 1
    loss = compute_loss(model, batch)
    loss.backward()
    if model.calls % 3 == 0:
        optimizer.step()
        optimizer.zero_grad()
    return loss


class Lookahead(torch.optim.Optimizer):
    """A wrapper that skips `super().__init__` and keeps state outside `state`."""

    def __init__(self, params, lr):
        self.inner = torch.optim.SGD(params, lr, momentum=0.9)
        self.param_groups, self.defaults, self.state = self.inner.param_groups, {}, {}
        self.slow = [weight.detach().clone() for weight in params]

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad(set_to_none)

    def step(self, closure=None):
        self.inner.step()


class TwoPasses(torch.optim.SGD):
    def step(self, closure):
        closure()
        closure()
        super().step()


class Shifted(torch.optim.SGD):
    """Shifts the weights in `train`, and restores them in `eval`."""

    shift = 0.0

    def train(self):
        self._shift_to(0.5)

    def eval(self):
        self._shift_to(0.0)

    def _shift_to(self, shift):
        for weight in self.param_groups[0]["params"]:
            weight.data += shift - self.shift
        self.shift = shift
