"""Closures and custom steps in the library match reference training loops."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nexus.training import OptimizerConfig, Recipe, apply_recipe
from nexus.training.distributed import DDPConfig
from nexus.training.mixed_precision import PrecisionConfig
from nexus.training.schedulers import WSDScheduler


class Sam(torch.optim.SGD):
    """Perturbs the weights along the existing gradient, and then calls the closure."""

    def step(self, closure=None):
        assert closure is not None
        weights = self.param_groups[0]["params"]
        perturbations = [0.5 * weight.grad for weight in weights]
        for weight, perturbation in zip(weights, perturbations, strict=True):
            weight.data += perturbation
        closure()
        for weight, perturbation in zip(weights, perturbations, strict=True):
            weight.data -= perturbation
        super().step()


LBFGS = partial(torch.optim.LBFGS, max_iter=3, line_search_fn="strong_wolfe")


def create_problem():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
    return model, (torch.randn(8, 4), torch.randint(3, (8,)))


def create_recipe(optimizer, **options):
    return Recipe(OptimizerConfig(optimizer, spare_vectors=False), **options)


def train_reference(build):
    model, (inputs, targets) = create_problem()
    optimizer, passes = build(model.parameters()), []

    def closure():
        optimizer.zero_grad()
        passes.append(F.cross_entropy(model(inputs), targets))
        passes[-1].backward()
        return passes[-1]

    for _ in range(3):
        if isinstance(optimizer, Sam):
            closure()
        optimizer.step(closure)
    return list(model.parameters()), len(passes)


@pytest.mark.parametrize("build", [LBFGS, partial(Sam, lr=0.1), partial(torch.optim.SGD, lr=0.1)])
def test_closure_optimizer_matches_reference_weights_and_pass_count(build):
    model, batch = create_problem()
    passes = []
    model.register_forward_hook(lambda *_: passes.append(1))
    step = apply_recipe(model, create_recipe(build))
    for _ in range(3):
        step(batch)
    weights, expected_passes = train_reference(build)
    torch.testing.assert_close(list(model.parameters()), weights)
    assert len(passes) == expected_passes


def run_line_search_on_rank():
    model, (inputs, targets) = create_problem()
    step = apply_recipe(model, create_recipe(LBFGS, parallelism=DDPConfig()))
    local_rows = slice(torch.distributed.get_rank(), None, 2)
    for _ in range(3):
        step(
            (inputs[local_rows][:1], targets[local_rows][:1]),
            (inputs[local_rows][1:], targets[local_rows][1:]),
        )
    return [weight.detach() for weight in model.parameters()]


def test_line_search_matches_across_ranks_and_micro_batches(ranks):
    first, second = ranks.run(2, run_line_search_on_rank)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, train_reference(LBFGS)[0], rtol=0, atol=2e-3)


def test_loss_scaling_rejects_closure_optimizer():
    model, batch = create_problem()
    step = apply_recipe(model, create_recipe(LBFGS, precision=PrecisionConfig("fp16")))
    with pytest.raises(ValueError, match="LBFGS needs a closure"):
        step(batch)


def custom_step(model, optimizer, batch):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(batch[0]), batch[1])
    loss.backward()
    optimizer.step()
    return loss.item()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_custom_step_uses_recipe_precision_and_schedule(precision):
    model, batch = create_problem()
    options = {
        "precision": PrecisionConfig(precision),
        "schedule": partial(WSDScheduler, warmup_steps=2, stable_steps=0, decay_steps=3),
    }
    sgd, reference_model = partial(torch.optim.SGD, lr=0.5), copy.deepcopy(model)
    custom = apply_recipe(model, create_recipe(sgd, step=custom_step, **options))
    library = apply_recipe(reference_model, create_recipe(sgd, **options))
    for _ in range(4):
        torch.testing.assert_close(custom(batch).loss, library(batch).loss)
    torch.testing.assert_close(list(model.parameters()), list(reference_model.parameters()))


def test_custom_step_rejects_unsupported_options():
    model, batch = create_problem()
    recipe = partial(create_recipe, torch.optim.Adam, step=custom_step)
    with pytest.raises(ValueError, match="loss scaling is part of the library's step"):
        apply_recipe(model, recipe(precision=PrecisionConfig("fp16")))
    with pytest.raises(ValueError, match="clipping is part of the library's step"):
        apply_recipe(model, recipe(max_grad_norm=1))
    with pytest.raises(ValueError, match="one batch, not 2"):
        apply_recipe(model, recipe())(batch, batch)
    bypassing = recipe(
        precision=PrecisionConfig("bf16"),
        step=lambda model, *rest: custom_step(model.forward, *rest),
    )
    with pytest.raises(ValueError, match="custom step made none"):
        apply_recipe(model, bypassing)(batch)


def test_frozen_parameters_are_excluded_and_1d_parameters_do_not_decay():
    model, _ = create_problem()
    model[0].weight.requires_grad_(False)
    optimizer = OptimizerConfig(partial(torch.optim.AdamW, weight_decay=0.3))(model)
    groups = [([p.shape for p in g["params"]], g["weight_decay"]) for g in optimizer.param_groups]
    assert groups == [([(3, 8)], 0.3), ([(8,), (3,)], 0)]
