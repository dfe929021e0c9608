import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import lr_scheduler

from nexus.training import (
    Checkpoints,
    Objective,
    Recipe,
    Rollback,
    RollbackConfig,
    RollbackError,
    TrainingState,
    apply_recipe,
)
from nexus.training.checkpoint.serialization import map_tensors
from nexus.training.distributed import DDPConfig, FSDP2Config
from nexus.training.loop import cross_entropy
from nexus.training.schedulers import WarmupCosineScheduler
from tests.support.training_runs import OPTIMIZERS, SCHEDULES, ResumableBatches, ResumableRun

EVERY_FOUR = RollbackConfig(every=4)


def get_rollback_state(state):
    """Return all state that a rollback restores, except the learning rates."""
    components = state.get_snapshot(exclude=state.excluded_from_rollback).copy().components
    for entry in components["optimizer"].shared.values():
        del entry["options"]["lr"], entry["options"]["initial_lr"]
    components["scheduler"] = components["scheduler"].per_rank["state"]["last_epoch"]
    return map_tensors(torch.Tensor.tolist, components)


def train(run, rollback, until, bad_positions=(), loss_factor=math.nan):
    """Train, multiplying the loss at `bad_positions` by `loss_factor`. Yield each restored step."""

    def loss(model, batch):
        return cross_entropy(model, batch) * (
            loss_factor if run.batches.position in bad_positions else 1
        )

    run.step.objective = Objective(loss)
    for _ in run.state.steps(until):
        if rollback.undoes(run.step(next(run.batches)).loss):
            yield run.state.step


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(("precision", "loss_factor"), [("fp32", math.nan), ("fp16", 50.0)])
def test_two_rollbacks_restore_snapshot_and_quarter_learning_rate(
    optimizer, precision, loss_factor
):
    run = ResumableRun(optimizer, "wsd", precision)
    rollback = Rollback(run.state, EVERY_FOUR)
    assert not list(train(run, rollback, 4))
    before, lr = get_rollback_state(run.state), run.step.optimizer.param_groups[0]["lr"]
    for rollback_count, step in enumerate(
        train(run, rollback, 9, bad_positions={7, 9}, loss_factor=loss_factor), 1
    ):
        assert step == 4
        assert get_rollback_state(run.state) == before
        assert run.step.optimizer.param_groups[0]["lr"] == lr / 2**rollback_count
    assert [spike.step for spike in rollback.spikes] == [7, 6]
    assert run.batches.position == 9 + 3 + 2  # no batch came twice
    assert all(p.isfinite().all() for p in run.step.model.parameters())


def test_data_under_any_name_is_not_rolled_back_but_modules_are():
    layers, batches = (
        nn.Sequential(nn.Linear(1, 1)),
        ResumableBatches(stochastic=False, split=False),
    )
    state = TrainingState(nn.Linear(1, 1), ema=layers, loader=batches)
    rollback = Rollback(state)
    state.step += 1
    next(batches)
    layers[0].bias.data.fill_(math.nan)
    assert rollback.undoes(math.nan)
    assert batches.position == 1
    assert layers[0].bias.isfinite()


def create_sequential_schedule(optimizer):
    phases = [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 9, 0.1)]
    return lr_scheduler.SequentialLR(optimizer, phases, [5])


@pytest.mark.parametrize(
    "schedule",
    [
        *SCHEDULES.values(),
        partial(WarmupCosineScheduler, warmup_steps=0, total_steps=9, min_lr=0.1),
        partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: 1 / (step + 1)),
        partial(lr_scheduler.OneCycleLR, max_lr=1.0, total_steps=20),
        partial(lr_scheduler.CyclicLR, base_lr=0.1, max_lr=1.0, step_size_up=3),
        create_sequential_schedule,
    ],
)
@pytest.mark.filterwarnings("error:Rollback")
def test_learning_rate_stays_halved_under_every_scheduler(schedule):
    def collect_lrs(losses):
        model = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(
            [{"params": model.weight}, {"params": model.bias, "lr": 0.5}], 1
        )
        scheduler = schedule and schedule(optimizer)
        state = TrainingState(model, optimizer, scheduler=scheduler)
        rollback, lrs_by_step = Rollback(state, RollbackConfig(every=2)), {}
        for step in state.steps(12):
            lrs_by_step[step] = [group["lr"] for group in optimizer.param_groups]
            optimizer.step()
            if scheduler:
                scheduler.step()
            rollback.undoes(next(losses, 1.0))
        return torch.tensor(list(lrs_by_step.values()), dtype=torch.float64)

    clean, spiked = collect_lrs(iter([])), collect_lrs(iter([1, 1, 1, math.inf]))
    torch.testing.assert_close(spiked, torch.cat([clean[:2], clean[2:] / 2]))


def run_losses(losses, **options):
    state = TrainingState(nn.Linear(1, 1))
    rollback = Rollback(state, RollbackConfig(**options))
    return [rollback.undoes(loss) for _, loss in zip(state.steps(99), losses, strict=False)]


def test_spike_threshold():
    assert run_losses([2, 2, 6])[-1] is False
    assert run_losses([2, 2, 6.01])[-1] is True
    assert run_losses([math.nan, 2, -math.inf]) == [True, False, True]
    assert not any(run_losses([-1, -1, -0.5, 1]))
    assert run_losses([0.01, 0.05, 0.2], ignore_below=0.1) == [False, False, True]


def test_exhausted_retries_raise_and_leave_last_good_state():
    run = ResumableRun()
    rollback = Rollback(run.state, EVERY_FOUR)
    list(train(run, rollback, 4))
    before = run.get_weights()
    message = "gave up after 3 rollbacks, at 0.125 times the learning rate: the loss at step 6"
    message += " was not finite"
    with pytest.raises(RollbackError, match=message):
        list(train(run, rollback, 9, bad_positions=range(6, 99, 2)))
    assert (run.state.step, run.get_weights()) == (4, before)


def test_retry_count_resets_after_passing_spike():
    assert sum(run_losses([1, math.nan, 1, 1, 1, 1, 1, 1] * 5, every=2, tries=1)) == 5


def test_corrupt_snapshot_falls_back_to_previous_one():
    run = ResumableRun()
    rollback, corrupt_steps = Rollback(run.state, EVERY_FOUR), [8]
    for step in run.state.steps(12):
        loss = run.step(next(run.batches)).loss
        if step in corrupt_steps:  # as by a gradient that overflowed under a finite loss
            run.step.model.offsets.data.fill_(math.nan)
            corrupt_steps.clear()
        rollback.undoes(loss)
    assert [(spike.step, spike.restored_step) for spike in rollback.spikes] == [(9, 8), (9, 4)]
    assert loss.isfinite()


def test_resumed_run_rolls_back_like_uninterrupted_one(tmp_path):
    def finish(run, rollback):
        list(train(run, rollback, 14, bad_positions={6, 12}))
        return run.get_weights(), rollback.spikes, rollback.rate_factor

    run = ResumableRun()
    rollback = Rollback(run.state, EVERY_FOUR)
    list(train(run, rollback, 8, bad_positions={6}, loss_factor=50))
    Checkpoints(tmp_path, run.state).save()
    weights, spikes, factor = finish(run, rollback)

    resumed = ResumableRun(seed=1)
    resumed_rollback = Rollback(resumed.state, EVERY_FOUR)
    Checkpoints(tmp_path, resumed.state).resume()
    assert repr(finish(resumed, resumed_rollback)) == repr((weights, spikes, factor))
    assert factor == 0.25


def train_with_bad_batch(parallelism, bad_step, steps=300):
    """Noisy labels give the loss a floor. Once, one rank's inputs are scaled wrongly."""
    torch.manual_seed(0)
    true_weights = torch.randn(8, 4)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
    schedule = partial(WarmupCosineScheduler, warmup_steps=10, total_steps=steps)
    step = apply_recipe(model, Recipe(OPTIMIZERS["torch"], schedule, parallelism=parallelism))
    torch.manual_seed(dist.get_rank() + 1)

    def draw_batch(rows):
        inputs = torch.randn(rows, 8)
        return inputs, torch.multinomial((inputs @ true_weights).softmax(-1), 1)[:, 0]

    validation_batch, state = draw_batch(4096), TrainingState.of(step)
    rollback = Rollback(state)
    for batch_count, _ in enumerate(state.steps(steps), 1):
        inputs, targets = draw_batch(128)
        scale = 1e4 if (batch_count, dist.get_rank()) == (bad_step, 1) else 1
        rollback.undoes(step((inputs * scale, targets)).loss)
    return step.evaluate([validation_batch]), rollback.spikes


@pytest.mark.parametrize(
    ("parallelism", "bad_step"),
    [
        (DDPConfig(), 120),
        *(pytest.param(FSDP2Config(), step, marks=pytest.mark.faults) for step in (20, 120, 290)),
    ],
)
def test_bad_batch_on_one_rank_rolls_back_all_and_barely_raises_loss(ranks, parallelism, bad_step):
    (clean, clean_spikes), _ = ranks.run(2, train_with_bad_batch, parallelism, None)
    first, second = ranks.run(2, train_with_bad_batch, parallelism, bad_step)
    loss, (spike,) = first
    print(f"{loss / clean - 1:.2%} above the clean run")
    assert (first, clean_spikes) == (second, [])
    assert (spike.step, spike.restored_step) == (bad_step, bad_step // 50 * 50)
    assert loss == pytest.approx(clean, rel=0.02)


def test_loop_that_resets_learning_rate_gets_warning():
    model = nn.Linear(1, 1)
    state = TrainingState(model, optimizer := torch.optim.SGD(model.parameters()))
    rollback = Rollback(state)

    def step(loss):
        state.step += 1
        optimizer.param_groups[0]["lr"] = 0.1
        rollback.undoes(loss)

    step(1.0), step(9.0)
    with pytest.warns(UserWarning, match="rollback.rate_factor"):
        step(1.0)


def test_invalid_usage_is_rejected():
    with pytest.raises(RuntimeError, match=r"state\.step is still 0"):
        Rollback(TrainingState(nn.Linear(1, 1))).undoes(1.0)
    with pytest.raises(ValueError, match="spike must be a number > 1, not 1"):
        RollbackConfig(spike=1)
