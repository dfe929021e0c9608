"""Running the optimizer step in the backward pass gives the result of a regular step."""

import doctest
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from nexus.training import Recipe, SelectiveCheckpointConfig, Switches, apply_recipe
from nexus.training.distributed import FSDP2Config
from nexus.training.loop import BackwardStepper
from nexus.training.loop import optimizer_in_backward as in_backward
from nexus.training.mixed_precision import PrecisionConfig
from nexus.training.optimizers import Lion, Prodigy, Sophia
from nexus.training.schedulers import WarmupCosineScheduler
from nexus_bench.workloads.decoder import Decoder
from tests.support.optimizers import OPTIMIZERS, assert_bitwise_equal, snapshot_tensors

SUPPORTED_OPTIMIZERS = {
    name: b for name, b in OPTIMIZERS.items() if not b.func.needs_all_gradients
} | {
    "muon": partial(OPTIMIZERS["muon"], product_dtype=None),
    "hutchinson": partial(Sophia, lr=0.01, estimator="hutchinson"),
    "torch's adamw": partial(torch.optim.AdamW, lr=0.01, fused=True),
    "torch's sgd": partial(torch.optim.SGD, lr=0.1, momentum=0.9),
}
BATCH = torch.arange(12).view(2, 6), torch.arange(12).view(2, 6)


def make_step(build=Lion, **options):
    torch.manual_seed(0)
    recipe = Recipe(
        lambda model: build(model.parameters()),
        partial(WarmupCosineScheduler, warmup_steps=1, total_steps=9),
        **{"step_in_backward": True, **options},
    )
    return apply_recipe(Decoder(1, 12, 2, 12, tied=True).double(), recipe)


def train_model(name, rows=slice(None), **options):
    step = make_step(SUPPORTED_OPTIMIZERS[name], **options)
    for batch in torch.randint(12, (5, 2, 6, 8)):
        step(tuple(batch[:, rows]))
    groups = [{**group, "params": None} for group in step.optimizer.param_groups]
    return snapshot_tensors(step.model.parameters()), repr(groups)


@pytest.mark.parametrize("name", SUPPORTED_OPTIMIZERS)
def test_step_in_backward_matches_regular_step(name):
    (weights, groups), expected = train_model(name), train_model(name, step_in_backward=False)
    assert_close(weights, expected[0], rtol=0, atol=1e-6 if name == "soap" else 1e-12)
    assert groups == expected[1]


@pytest.mark.parametrize("policy", ["all", "heavy_ops"])
def test_checkpointing_recomputes_with_the_weights_of_the_forward_pass(policy):
    weights = train_model("adamw", checkpointing=SelectiveCheckpointConfig(policy))[0]
    assert_bitwise_equal(weights, train_model("adamw")[0])


def _train_sharded(name):
    return train_model(name, slice(dist.get_rank(), None, 3), parallelism=FSDP2Config())[0]


@pytest.mark.parametrize("name", ["adamw", "muon", "torch's adamw"])
def test_fsdp2_matches_single_process(ranks, name):
    expected = train_model(name, step_in_backward=False)[0]
    assert_close(ranks.run(3, _train_sharded, name)[0], expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["sophia", "torch's adamw"])
def test_one_gradient_exists_at_a_time_and_step_hooks_run_once(name):
    step, live_gradient_counts, calls = make_step(SUPPORTED_OPTIMIZERS[name]), [], []
    params = list(step.model.parameters())
    for param in params:
        param.register_post_accumulate_grad_hook(
            lambda _: live_gradient_counts.append(sum(p.grad is not None for p in params))
        )
    step.optimizer.register_step_post_hook(lambda *_: calls.append(1))
    step(BATCH)
    assert (set(live_gradient_counts), calls) == ({1}, [1])


def test_backward_outside_the_step_changes_no_weight():
    step = make_step()
    step(BATCH)
    before = snapshot_tensors(step.model.parameters())
    step.model(BATCH[0]).sum().backward()
    assert_bitwise_equal(snapshot_tensors(step.model.parameters()), before)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_grad_norm": 1.0}, "clipping"),
        ({"precision": PrecisionConfig("fp16")}, "loss scaling"),
        ({"switches": Switches(set_to_none=False)}, "zeroed in place"),
        ({"build": Prodigy}, "Prodigy sums"),
        ({"build": torch.optim.LBFGS}, "LBFGS is not known"),
        ({"build": type("CustomSGD", (torch.optim.SGD,), {})}, "CustomSGD is not known"),
        ({"step": print}, "a custom step decides"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_options_that_need_all_gradients_are_rejected(options, cause):
    with pytest.raises(ValueError, match=cause):
        make_step(**options)


@pytest.mark.parametrize("name", ["lion", "sophia"])
def test_gradient_accumulation_is_rejected_before_any_update(name):
    step = make_step(SUPPORTED_OPTIMIZERS[name])
    before = snapshot_tensors(step.model.parameters())
    with pytest.raises(ValueError, match="accumulation"):
        step(BATCH, BATCH)
    assert_bitwise_equal(snapshot_tensors(step.model.parameters()), before)


def test_gradient_accumulation_in_a_custom_loop_is_rejected():
    layer = nn.Linear(2, 2)
    stepper = BackwardStepper(layer, Lion(layer.parameters()))
    with stepper.stepping():
        layer(torch.ones(2)).sum().backward()
    with pytest.raises(ValueError, match="accumulation"):
        stepper.stepping()
    stepper.optimizer.step()

    activations = torch.ones(2, requires_grad=True)
    for _ in range(2):
        activations = checkpoint(layer, activations, use_reentrant=True)
    with pytest.raises(ValueError, match="second gradient"), stepper.stepping():
        activations.sum().backward()


@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize("optimizer_class", [Lion, torch.optim.AdamW])
@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
def test_clipping_freed_gradients_is_rejected(clip, optimizer_class, is_inside):
    layer = nn.Linear(2, 2)
    stepper = BackwardStepper(layer, optimizer_class(layer.parameters()))

    def assert_clipping_is_rejected():
        with pytest.raises(ValueError, match="applied and freed"):
            clip(layer.parameters(), 1.0)

    for _ in range(2):
        with stepper.stepping():
            layer(torch.ones(2)).sum().backward()
            if is_inside:
                assert_clipping_is_rejected()
        assert_clipping_is_rejected()
        expected = snapshot_tensors(layer.parameters())
        stepper.optimizer.step()
        assert_bitwise_equal(snapshot_tensors(layer.parameters()), expected)
        assert all(param.grad is None for param in layer.parameters())


def test_second_backward_pass_is_rejected():
    layer = nn.Linear(2, 2)
    stepper = BackwardStepper(layer, Lion(layer.parameters()))
    with stepper.stepping():
        layer(torch.ones(2)).sum().backward()
        with pytest.raises(ValueError, match="second gradient"):
            layer(torch.ones(2)).sum().backward()


def _assert_rejected_under_ddp():
    model = DistributedDataParallel(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="replicas average"):
        BackwardStepper(model, Lion(model.parameters()))


def test_ddp_is_rejected(ranks):
    ranks.run(3, _assert_rejected_under_ddp)


def test_docstring_example_runs():
    result = doctest.testmod(in_backward)
    assert result.attempted
    assert not result.failed
