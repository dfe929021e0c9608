"""`TrainingStep` runs Sophia's Hessian pass exactly as a manual training loop would."""

from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from nexus.training import Objective, TrainingStep
from nexus.training.mixed_precision import PrecisionConfig
from nexus.training.optimizers import Sophia
from tests.support.optimizers import assert_bitwise_equal, snapshot_tensors


class Attention(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x[:, None], x[:, None], x[:, None])[:, 0]


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(5, 8), Attention(), nn.Linear(8, 5))


def make_batch():
    inputs, targets = torch.randint(5, (2, 4, 6), generator=torch.Generator().manual_seed(0))
    targets[0, 1:] = -100
    return inputs, targets


def get_hessians(optimizer):
    return [state["hessian"] for state in optimizer.state.values()]


def test_gauss_newton_runs_every_interval_on_unmasked_tokens():
    model, reference_model = make_model(), make_model()
    step = TrainingStep(model, Sophia(model.parameters(), 0.01, hessian_interval=3))
    optimizer, (inputs, targets) = Sophia(reference_model.parameters(), 0.01), make_batch()
    for index in range(7):
        step((inputs, targets))
        if index % 3 == 0:
            optimizer.sampled_label_loss(reference_model(inputs), targets).backward()
            optimizer.update_hessian(tokens=19)
        F.cross_entropy(reference_model(inputs).flatten(0, 1), targets.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_close(get_hessians(step.optimizer), get_hessians(optimizer), rtol=1e-4, atol=1e-9)
    assert_close(
        snapshot_tensors(model.parameters()), snapshot_tensors(reference_model.parameters())
    )


class ClassesFirst(nn.Module):
    def forward(self, logits):
        return logits.mT


def compute_hessians(model, loss, batch):
    optimizer = Sophia(model.parameters())
    TrainingStep(model, optimizer, objective=Objective(loss, count=lambda _: 19))(batch)
    return get_hessians(optimizer)


@pytest.mark.parametrize("layout", ["classes on axis 1", "a mask last", "a dict", "an object"])
def test_gauss_newton_finds_the_classes_and_the_targets(layout):
    inputs, targets = make_batch()
    batch = {
        "classes on axis 1": (inputs, targets),
        "a mask last": (inputs, targets, torch.ones_like(inputs)),
        "a dict": {"x": inputs, "y": targets},
        "an object": SimpleNamespace(x=inputs, y=targets),
    }[layout]

    def loss(model, _):
        logits = model(inputs)
        return F.cross_entropy(logits if len(model) == 4 else logits.mT, targets)

    model = make_model().append(ClassesFirst()) if layout == "classes on axis 1" else make_model()
    expected = compute_hessians(make_model(), loss, (inputs, targets))
    assert_close(compute_hessians(model, loss, batch), expected, rtol=1e-4, atol=1e-9)


def _estimate_with_hutchinson(microbatch_count, ddp=False):
    model = make_model()
    optimizer = Sophia(model.parameters(), estimator="hutchinson")
    batches = list(zip(*(tensor.chunk(microbatch_count) for tensor in make_batch()), strict=True))
    if ddp:
        model, batches = DistributedDataParallel(model), batches[torch.distributed.get_rank() :: 2]
    TrainingStep(model, optimizer)(*batches)
    return get_hessians(optimizer)


def test_hutchinson_is_the_same_however_the_batch_is_split(ranks):
    expected = _estimate_with_hutchinson(1)
    assert all(estimate.any() for estimate in expected)
    for split in [_estimate_with_hutchinson(4), *ranks.run(2, _estimate_with_hutchinson, 4, True)]:
        assert_close(split, expected, rtol=1e-4, atol=1e-8)


@pytest.mark.parametrize("estimator", ["gauss_newton", "hutchinson"])
def test_overflow_discards_the_estimate_and_loss_scale_does_not_affect_it(estimator):
    def make_step(precision):
        model = make_model()
        optimizer = Sophia(model.parameters(), estimator=estimator)
        return TrainingStep(model, optimizer, precision=PrecisionConfig(precision))

    fp16_step, fp32_step = make_step("fp16"), make_step("fp32")
    fp16_step.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-120)
    overflow_hook = fp16_step.model[2].bias.register_hook(lambda grad: grad * 1e6)
    assert not fp16_step(make_batch()).updated
    assert_bitwise_equal(
        snapshot_tensors(fp16_step.model.parameters()),
        snapshot_tensors(fp32_step.model.parameters()),
    )
    overflow_hook.remove()
    assert fp16_step(make_batch()).updated
    fp32_step(make_batch())
    assert_close(
        get_hessians(fp16_step.optimizer), get_hessians(fp32_step.optimizer), rtol=0.05, atol=1e-6
    )


def test_model_without_logits_raises_and_suggests_hutchinson():
    model = nn.Linear(3, 1)
    objective = Objective(loss=lambda model, x: model(x).square().mean(), count=len)
    step = TrainingStep(model, Sophia(model.parameters()), objective=objective)
    with pytest.raises(ValueError, match="estimator='hutchinson'"):
        step(torch.ones(4, 3))


@pytest.mark.parametrize("estimator", ["gauss_newton", "hutchinson"])
def test_batch_norm_counts_each_batch_once(estimator):
    def collect_statistics(build):
        torch.manual_seed(0)
        model = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 5))
        batches = [(torch.randn(4, 3), torch.randint(5, (4,))) for _ in range(2)]
        TrainingStep(model, build(model.parameters()))(*batches)
        return list(model.buffers())

    expected = collect_statistics(torch.optim.SGD)
    assert_bitwise_equal(
        collect_statistics(lambda params: Sophia(params, estimator=estimator)), expected
    )


@pytest.mark.parametrize("in_backward", [False, True])
def test_loss_only_parameter_uses_its_squared_training_gradient(in_backward):
    def make_step():
        model = make_model()
        model.scale = nn.Parameter(torch.ones(()))
        model.scale.register_hook(lambda grad: grads.append(grad.item()))
        optimizer = Sophia(model.parameters(), 0.01, rho=1000, weight_decay=0, hessian_interval=2)
        objective = Objective(lambda m, b: F.cross_entropy(m.scale * m(b[0]).mT, b[1]))
        return TrainingStep(model, optimizer, objective=objective, step_in_backward=in_backward)

    grads, step = [], make_step()
    step(make_batch())
    update = 0.01 * 0.035 * grads[0] / (1000 * 0.01 * 19 * grads[0] ** 2)
    assert abs(update) < 0.001, "by the sign of its momentum it would move by 0.01"
    assert step.model.scale.item() == pytest.approx(1 - update, abs=1e-6)
    for _ in range(3):
        step(make_batch())
    expected = 0.01 * 19 * (0.99 * grads[0] ** 2 + grads[2] ** 2)
    assert step.optimizer.state[step.model.scale]["hessian"] == pytest.approx(expected, rel=1e-4)


ScaledOutput = namedtuple("ScaledOutput", "logits scale")


class ScaledModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.scale = make_model(), nn.Parameter(torch.ones(1))

    def forward(self, inputs):
        return ScaledOutput(self.inner(inputs), self.scale.sum())


def _compute_scaled_loss(model, batch):
    logits, scale = model(batch[0])
    return F.cross_entropy(scale * logits.mT, batch[1])


@pytest.mark.parametrize("in_backward", [False, True])
def test_compiled_model_estimates_parameter_that_only_the_loss_uses(in_backward):
    def estimate_hessians(wrap):
        model = ScaledModel()
        optimizer = Sophia(model.parameters(), 0)
        options = {"objective": Objective(_compute_scaled_loss), "step_in_backward": in_backward}
        TrainingStep(wrap(model), optimizer, **options)(make_batch())
        return [optimizer.state[param]["hessian"] for param in model.parameters()]

    compiled = estimate_hessians(lambda model: torch.compile(model, backend="aot_eager"))
    assert compiled[0] > 0
    assert_close(compiled, estimate_hessians(lambda model: model), rtol=1e-4, atol=1e-9)


def _estimate_scaled_model(replicated, no_sync=None):
    """Return the Hessians after two steps on four micro-batches, or on two per rank."""
    model, microbatches = ScaledModel(), list(zip(*(t.chunk(4) for t in make_batch()), strict=True))
    optimizer = Sophia(model.parameters(), 0, hessian_interval=1)
    trained = DistributedDataParallel(model, gradient_as_bucket_view=True) if replicated else model
    step = TrainingStep(
        trained, optimizer, objective=Objective(_compute_scaled_loss), no_sync=no_sync
    )
    for _ in range(2):
        step(*(microbatches[dist.get_rank() :: 2] if replicated else microbatches))
    return [optimizer.state[param]["hessian"].tolist() for param in model.parameters()]


@pytest.mark.parametrize("no_sync", [True, False])
def test_ddp_does_not_wait_for_a_parameter_that_only_the_loss_uses(ranks, no_sync):
    first, second = ranks.run(2, _estimate_scaled_model, True, no_sync)
    assert first == second
    assert first[0] == pytest.approx(_estimate_scaled_model(False)[0], rel=1e-4)
    assert first[0][0] > 0


def test_parameter_unfrozen_between_hessian_passes_resumes_exactly():
    def make_step():
        model = make_model()
        model[2].bias.requires_grad_(False)
        return TrainingStep(model, Sophia(model.parameters()))

    uninterrupted, resumed = make_step(), make_step()
    uninterrupted(make_batch())
    resumed.model.load_state_dict(uninterrupted.model.state_dict())
    resumed.optimizer.load_state_dict(uninterrupted.optimizer.state_dict())
    for step in (uninterrupted, resumed):
        step.model.requires_grad_()
        step(make_batch())
    assert get_hessians(resumed.optimizer)[-1].all()
    assert_bitwise_equal(get_hessians(resumed.optimizer), get_hessians(uninterrupted.optimizer))
