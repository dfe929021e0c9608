"""Each health check detects its injected fault, and no other check fires."""

import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from nexus.training import (
    Checkpoints,
    HealthMonitor,
    Objective,
    Recipe,
    TrainingState,
    apply_recipe,
    check_overfitting,
    trace_non_finite,
)
from nexus.training.distributed import DDPConfig, FSDP2Config
from nexus.training.mixed_precision import PrecisionConfig
from tests.support.host_reads import defer_health_checks
from tests.support.training_runs import OPTIMIZERS, ResumableRun, train_uninterrupted

CLASSES = 5


class Apply(nn.Module):
    def __init__(self, function=lambda x: x):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Classifier(nn.Module):
    def __init__(self, activation=F.relu):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(8, 40), nn.Linear(40, 40)
        self.middle, self.head = Apply(), nn.Linear(40, CLASSES)
        self.activation = activation

    def forward(self, x):
        return self.head(self.middle(self.second(self.activation(self.first(x)))))


def create_batch(step, has_nan=False):
    inputs = torch.randn(32, 8, generator=torch.Generator().manual_seed(step))
    return inputs * (math.nan if has_nan else 1), inputs[:, :CLASSES].argmax(1)


def collect_findings(model, steps=8, clip=5.0, batches=create_batch, **recipe):
    step = apply_recipe(model, Recipe(OPTIMIZERS["torch"], max_grad_norm=clip, **recipe))
    health = HealthMonitor.of(step, CLASSES)
    for step_number in range(1, steps + 1):
        step(batches(step_number))
    return dict(health.findings())


def get_only_finding(check, findings):
    assert list(findings) == [check]
    return findings[check]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_healthy_run_has_no_findings(precision):
    model = Classifier()
    nn.init.zeros_(model.head.weight)  # so the first step gives the other layers no gradient
    model.first.bias.requires_grad_(False)
    assert collect_findings(model, steps=30, precision=PrecisionConfig(precision)) == {}


@pytest.mark.parametrize(("late_norm", "expected"), [(25.0, []), (35.0, ["clipping"])])
def test_pretrained_model_reports_clipping_only_if_norm_grows(late_norm, expected):
    def build_monitor():
        model = nn.Linear(1, 1)
        model.name_or_path = "organization/model"
        return HealthMonitor(model, max_grad_norm=1.0)

    early, resumed = build_monitor(), build_monitor()
    for _ in range(50):
        early.observe(torch.ones(()), torch.tensor(10.0))
    resumed.load_state_dict(early.state_dict())
    for _ in range(20):
        resumed.observe(torch.ones(()), torch.tensor(late_norm))
    assert [finding.check for finding in resumed.findings()] == expected


def test_pretrained_model_reports_only_units_that_die_during_the_run():
    model = create_model_with_dead_units(4, F.relu)
    step = apply_recipe(model, Recipe(OPTIMIZERS["torch"]))
    health = HealthMonitor.of(step, pretrained=True, interval=1)
    for step_number in range(6):
        step(create_batch(step_number))
    assert health.findings() == []
    model.first.bias.data[-8:] = -100
    for step_number in range(5):
        step(create_batch(step_number))
    assert "in first (20%)." in get_only_finding("dead_units", dict(health.findings()))


def test_zero_initialized_layer_is_no_finding_after_first_step():
    model = Classifier()
    nn.init.zeros_(model.head.weight)  # as LoRA's B
    assert collect_findings(model, steps=1) == {}


def test_monitoring_does_not_change_run():
    expected, run = train_uninterrupted(["sophia"]), ResumableRun("sophia")
    HealthMonitor.of(run.step, interval=1)
    assert run.train(9).get_weights() == expected


def test_first_loss_above_uniform_is_reported():
    model = Classifier()
    model.head.weight.data *= 30
    message = get_only_finding("first_loss", collect_findings(model, clip=None))
    assert "about ln(5) = 1.61. The initial weights are too large" in message


def test_first_loss_below_uniform_is_reported():
    model = Classifier()
    model.register_forward_hook(lambda _, inputs, logits: logits + 9 * inputs[0][:, :CLASSES])
    assert "targets leak" in get_only_finding("first_loss", collect_findings(model))


def test_missing_gradient_is_reported():
    model = Classifier(lambda x: x.relu().detach())
    assert "reaches first.weight, first.bias." in get_only_finding(
        "missing_gradients", collect_findings(model)
    )


def test_zero_gradient_is_reported():
    model = Classifier(torch.sign)
    assert "of first.weight, first.bias is zero" in get_only_finding(
        "zero_gradients", collect_findings(model)
    )


def create_model_with_dead_units(count, activation=F.relu):
    model = Classifier(activation)
    model.first.bias.data[:count] = -30
    return model


@pytest.mark.parametrize("activation", [F.relu, F.gelu, F.silu])
def test_dead_units_above_five_percent_are_reported(activation):
    assert collect_findings(create_model_with_dead_units(2, activation)) == {}
    assert "in first (10%)." in get_only_finding(
        "dead_units", collect_findings(create_model_with_dead_units(4, activation))
    )


@pytest.mark.parametrize(("clipped", "expected"), [(2, []), (3, ["clipping"])])
def test_clipping_above_ten_percent_of_steps_is_reported(clipped, expected):
    health = HealthMonitor(nn.Linear(1, 1), max_grad_norm=1.0)
    for step in range(70):  # of which the first 50 do not count
        health.observe(torch.ones(()), torch.tensor(1.5 if step < 50 + clipped else 1.0))
    assert [finding.check for finding in health.findings()] == expected


def test_clipping_finding_states_clipped_fraction():
    assert "100% of steps 51 to 70" in get_only_finding(
        "clipping", collect_findings(Classifier(), 70, clip=0.01)
    )


class InfiniteGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad * math.inf)


@pytest.mark.filterwarnings("ignore:The loss scale has collapsed")
@pytest.mark.parametrize("clip", [None, 5.0])
def test_collapsing_loss_scale_is_reported(clip):
    model, fp16 = Classifier(lambda x: InfiniteGradient.apply(x.relu())), PrecisionConfig("fp16")
    assert "collapsed to 0.125" in get_only_finding(
        "loss_scale", collect_findings(model, 20, clip, precision=fp16)
    )


def inject_fault_at(step, model, function):
    """Return a batch function that also sets `model.middle` to `function` at `step`."""

    def batches(step_number):
        if step_number == step:
            model.middle.function = function
        return create_batch(step_number)

    return batches


@pytest.mark.parametrize("clip", [None, 5.0])
def test_non_finite_finding_names_first_module(clip):
    model = Classifier()
    message = get_only_finding(
        "non_finite", collect_findings(model, 9, clip, inject_fault_at(7, model, torch.log))
    )
    assert message == "At step 7 the loss was not finite. That first appears in middle (Apply)."


@pytest.mark.parametrize(
    ("clip", "expected"),
    [
        (5.0, "At step 7 the loss was finite, but the gradient of second.bias, second.weight, "),
        (None, "At step 8 the weights of first.weight, first.bias, second.weight and 1 more"),
    ],
)
def test_non_finite_finding_names_parameters(clip, expected):
    model = Classifier()
    findings = collect_findings(model, 9, clip, inject_fault_at(7, model, InfiniteGradient.apply))
    assert get_only_finding("non_finite", findings).startswith(expected)


@pytest.mark.parametrize(
    ("activation", "has_nan", "location"),
    [
        (F.relu, True, "the input"),
        (torch.sqrt, False, "the model (Classifier), before it calls second (Linear)"),
        (F.relu, False, None),
    ],
)
def test_tracing_distinguishes_inputs_functions_and_modules(activation, has_nan, location):
    model = Classifier(activation)
    compiled = torch.compile(model, backend="eager")
    assert trace_non_finite(compiled, lambda: compiled(create_batch(0, has_nan)[0])) == location
    assert not model._forward_hooks


def test_observe_works_in_custom_loop():
    model = create_model_with_dead_units(10)
    optimizer, health = torch.optim.SGD(model.parameters(), 0.1), HealthMonitor(model, classes=99)
    for step in range(1, 8):
        inputs, targets = create_batch(step, has_nan=step == 7)
        loss = F.cross_entropy(model(inputs), targets)
        loss.backward()
        health.observe(loss, forward=lambda: model(inputs))  # noqa: B023
        optimizer.step()
        optimizer.zero_grad()
    assert [check for check, _ in health.findings()] == ["first_loss", "non_finite", "dead_units"]


def collect_findings_on_ranks(parallelism, clip):
    model = create_model_with_dead_units(4)  # all of them in the first rank's shard

    def batches(step):
        return create_batch(step + 100 * dist.get_rank(), has_nan=(step, dist.get_rank()) == (7, 1))

    return collect_findings(model, 8, clip, batches, parallelism=parallelism)


@pytest.mark.parametrize(("parallelism", "clip"), [(FSDP2Config(), 5.0), (DDPConfig(), None)])
def test_fault_on_one_rank_is_reported_on_all(ranks, parallelism, clip):
    first, second = ranks.run(2, collect_findings_on_ranks, parallelism, clip)
    assert first == second
    assert first["non_finite"].endswith(
        "7 the loss was not finite. That first appears in the input."
    )
    assert "first (10%)" in first["dead_units"]


def collect_deferred_findings_on_ranks(parallelism, clip):
    with defer_health_checks():
        return collect_findings_on_ranks(parallelism, clip)


@pytest.mark.parametrize(("parallelism", "clip"), [(FSDP2Config(), 5.0), (DDPConfig(), None)])
def test_deferred_fault_on_one_rank_is_reported_on_all(ranks, parallelism, clip):
    first, second = ranks.run(2, collect_deferred_findings_on_ranks, parallelism, clip)
    assert first == second
    assert first["non_finite"].startswith("At step 7 the loss was not finite.")


def test_deferred_checks_give_the_same_findings():
    def collect():
        return collect_findings(create_model_with_dead_units(10), 75, clip=0.01)

    with defer_health_checks():
        deferred = collect()
    assert deferred == collect()
    assert {"dead_units", "clipping"} <= deferred.keys()


@pytest.mark.parametrize(
    ("step", "steps", "fault", "expected"),
    [
        (5, 9, torch.log, "the loss was not finite. That first appears in middle (Apply)."),
        (7, 9, torch.log, "the loss was not finite. To find the module, repeat the run with"),
        (7, 7, torch.log, "the loss was not finite. To find the module, repeat the run with"),
        (7, 9, InfiniteGradient.apply, "the loss was finite, but the gradient of second.bias, "),
    ],
)
def test_deferred_finding_names_the_step_of_the_fault(step, steps, fault, expected):
    model = Classifier()
    with defer_health_checks():
        findings = collect_findings(model, steps, 5.0, inject_fault_at(step, model, fault))
    assert findings["non_finite"].startswith(f"At step {step} {expected}")


@pytest.mark.parametrize(("blocking", "expected"), [(False, "blocking=True"), (True, "the input")])
def test_state_dict_includes_the_latest_step(blocking, expected):
    step = apply_recipe(Classifier(), Recipe(OPTIMIZERS["torch"]))
    health = HealthMonitor.of(step, blocking=blocking)
    with defer_health_checks():
        for number in range(1, 8):
            step(create_batch(number, has_nan=number == 7))
    assert health.state_dict()["non_finite"].endswith(f"{expected}.")


def collect_findings_with_dead_shard():
    return collect_findings(create_model_with_dead_units(20), parallelism=FSDP2Config())


def test_fully_dead_shard_is_counted(ranks):
    assert "first (50%)" in get_only_finding(
        "dead_units", ranks.run(2, collect_findings_with_dead_shard)[0]
    )


def test_findings_are_restored_from_checkpoint(tmp_path):
    def create_monitored_run(seed):
        run = ResumableRun(seed=seed)
        run.step.model.offsets.register_hook(torch.zeros_like)
        run.state.add("health", health := HealthMonitor.of(run.step, classes=99))
        return run, health

    (run, health), (resumed, resumed_health) = create_monitored_run(0), create_monitored_run(1)
    Checkpoints(tmp_path, run.train(6).state).save()
    Checkpoints(tmp_path, resumed.state).resume()
    assert {"first_loss", "zero_gradients"} <= dict(health.findings()).keys()
    assert resumed_health.findings() == health.findings()


def test_overfitting_check_passes_and_restores_model():
    model = Classifier(nn.Sequential(nn.BatchNorm1d(40), nn.Dropout(0.1)))
    before = {name: value.clone() for name, value in model.state_dict().items()}
    generator = torch.get_rng_state()
    assert check_overfitting(model, (create_batch(0)[0][:16], torch.arange(16) % CLASSES)) is None
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)


def test_overfitting_check_detects_softmax_before_loss():
    finding = check_overfitting(
        nn.Sequential(Classifier(), nn.Softmax(-1)), create_batch(0), steps=100
    )
    assert finding.check == "overfitting"
    assert "in 100 steps its loss went from 1.6" in finding.message


def test_overfitting_check_rejects_negative_loss():
    objective = Objective(lambda model, batch: 0 * model(batch[0]).sum() - 1)
    with pytest.raises(ValueError, match="starts at -1"):
        check_overfitting(Classifier(), create_batch(0), objective)


def test_invalid_options_are_rejected():
    with pytest.raises(ValueError, match="classes must be an integer >= 2"):
        HealthMonitor(Classifier(), classes=1)
    with pytest.raises(TypeError, match="model must be a module"):
        TrainingState(Classifier().parameters())
