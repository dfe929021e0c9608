"""A resumed run follows the arguments of its program, and the best metric of its directory."""

import copy
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler

from nexus.training import Checkpoints, Rollback, TrainingState
from nexus.training.checkpoint.errors import CheckpointError
from nexus.training.schedulers import SGDRScheduler, WarmupCosineScheduler, WSDScheduler

lengths, lrs = st.integers(1, 6), st.sampled_from([0.25, 0.3, 1.0])
shared = {"warmup_steps": lengths, "peak_lr": st.none() | lrs, "min_lr": st.sampled_from([0, 0.1])}
ARGUMENTS = {
    WarmupCosineScheduler: {"total_steps": st.integers(6, 20)},
    WSDScheduler: {
        "stable_steps": st.none() | lengths,
        "decay_steps": lengths,
        "decay": st.sampled_from(["linear", "sqrt"]),
    },
    SGDRScheduler: {"cycle_steps": lengths, "cycle_mult": st.integers(1, 2)},
}


def collect_lrs(scheduler, step_count):
    history = []
    for _ in range(step_count):
        history.append([group["lr"] for group in scheduler.optimizer.param_groups])
        scheduler.optimizer.step()
        scheduler.step()
    return history


@pytest.mark.parametrize("scheduler_class", ARGUMENTS)
@settings(max_examples=25)
@given(data=st.data())
def test_resumed_schedule_equals_uninterrupted_one_with_new_arguments(scheduler_class, data):
    def draw_builder():
        arguments = data.draw(st.fixed_dictionaries(shared | ARGUMENTS[scheduler_class]))
        group_lrs = data.draw(st.tuples(lrs, lrs))
        groups = lambda: [{"params": [torch.zeros(1)], "lr": lr} for lr in group_lrs]  # noqa: E731
        return lambda: scheduler_class(torch.optim.SGD(groups()), **arguments)

    saved, build = draw_builder()(), draw_builder()
    collect_lrs(saved, 7)
    resumed = build()
    resumed.optimizer.load_state_dict(saved.optimizer.state_dict())
    resumed.load_state_dict(copy.deepcopy(saved.state_dict()))
    assert collect_lrs(resumed, 8) == collect_lrs(build(), 15)[7:]


def start_run(directory, schedule=None, **options):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters(), **{"lr": 1.0} | options)
    scheduler = schedule and schedule(optimizer)
    state = TrainingState(model, optimizer, scheduler=scheduler)
    return Checkpoints(directory, state, keep=1), optimizer, scheduler


def create_cosine(total_steps):
    return partial(WarmupCosineScheduler, warmup_steps=0, total_steps=total_steps)


def create_linear(total_steps):
    return partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: 1 - step / total_steps)


@pytest.mark.parametrize("schedule", [create_cosine, create_linear])
def test_finished_run_is_extended(tmp_path, schedule):
    checkpoints, _, scheduler = start_run(tmp_path, schedule(5))
    collect_lrs(scheduler, 5)
    checkpoints.save()
    checkpoints, optimizer, _ = start_run(tmp_path, schedule(10))
    checkpoints.resume()
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.5)


def test_state_dict_without_arguments_is_extended(tmp_path):
    saved = start_run(tmp_path, create_cosine(5))[2].state_dict() | {
        "last_epoch": 5,
        "peak_lr": 0.5,
    }
    del saved["_arguments"]
    scheduler = start_run(tmp_path, create_cosine(10))[2]
    scheduler.load_state_dict(saved)
    assert scheduler.get_last_lr() == pytest.approx([0.25])


@pytest.mark.parametrize("schedule", [None, create_cosine(10)])
@pytest.mark.parametrize("lr", [1.0, 0.1])
def test_optimizer_takes_new_arguments_and_keeps_halved_lr(tmp_path, schedule, lr):
    checkpoints, _, _ = start_run(tmp_path, schedule)
    rollback = Rollback(checkpoints.state)
    checkpoints.state.step = 1
    assert rollback.undoes(float("nan"))
    checkpoints.save()
    for _ in range(2):  # the second resume must not apply the change again
        checkpoints, optimizer, _ = start_run(tmp_path, schedule, lr=lr, weight_decay=0.3)
        checkpoints.resume()
        assert optimizer.param_groups[0]["lr"] == pytest.approx(lr / 2)
        assert optimizer.param_groups[0]["weight_decay"] == 0.3
        checkpoints.save()


def test_unchangeable_argument_is_rejected(tmp_path):
    start_run(tmp_path, partial(lr_scheduler.CosineAnnealingLR, T_max=5))[0].save()
    with pytest.raises(CheckpointError, match="T_max=5, and cannot continue with T_max=10"):
        start_run(tmp_path, partial(lr_scheduler.CosineAnnealingLR, T_max=10))[0].resume()
    with pytest.raises(CheckpointError, match="is incompatible with amsgrad=True"):
        start_run(tmp_path, amsgrad=True)[0].resume()


def test_best_metric_of_another_run_is_not_inherited(tmp_path):
    other = start_run(tmp_path / "other")[0].save(metric=0.1)
    checkpoints = start_run(tmp_path / "new")[0]
    checkpoints.load(other)
    assert checkpoints.state.best is None
    paths = [checkpoints.save(metric) for metric in (3.0, 2.0, 4.0, 5.0)]
    assert (checkpoints.best, checkpoints.state.best) == (paths[1], 2.0)
    assert checkpoints.paths() == [paths[1], paths[3]]


def test_run_resumed_from_symlink_saves_and_keeps_its_target(tmp_path):
    target = start_run(tmp_path / "archive")[0].save()
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / target.name).symlink_to(target)
    checkpoints = start_run(tmp_path / "run")[0]
    assert checkpoints.resume()
    path = checkpoints.save()
    assert list(checkpoints.directory.iterdir()) == [path]
    assert start_run(tmp_path / "archive")[0].resume()
