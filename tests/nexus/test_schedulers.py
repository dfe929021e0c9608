"""The schedules match those of torch and transformers, and are exact at phase boundaries."""

import copy
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim.lr_scheduler import CosineAnnealingWarmRestarts
from transformers import optimization

from nexus.training.schedulers import SGDRScheduler, WarmupCosineScheduler, WSDScheduler

SCHEDULES = {
    "cosine": partial(WarmupCosineScheduler, warmup_steps=3, total_steps=12),
    "wsd": partial(WSDScheduler, warmup_steps=3, stable_steps=3, decay_steps=6),
    "sgdr": partial(SGDRScheduler, cycle_steps=2, cycle_mult=2, warmup_steps=3),
}
each_schedule = pytest.mark.parametrize("build", SCHEDULES.values(), ids=SCHEDULES)
lengths = st.integers(1, 12)


def build_sgd(*lrs):
    return torch.optim.SGD([{"params": [torch.zeros(1)], "lr": lr} for lr in lrs or [1.0]])


def collect_lrs(scheduler, steps, group=0):
    """Step the scheduler, and return the learning rate of each update."""
    lrs = []
    for _ in range(steps):
        lrs.append(float(scheduler.optimizer.param_groups[group]["lr"]))
        assert lrs[-1] == pytest.approx(scheduler.get_last_lr()[group])
        scheduler.optimizer.step()
        scheduler.step()
    return lrs


@given(st.integers(0, 12), lengths, st.floats(0, 1))
def test_cosine_matches_transformers_and_then_stays_at_min_lr(warmup, decay, min_lr):
    total = warmup + decay
    scheduler = WarmupCosineScheduler(build_sgd(), warmup, total, min_lr=min_lr)
    reference = optimization.get_cosine_with_min_lr_schedule_with_warmup(
        build_sgd(), warmup, total, min_lr_rate=min_lr
    )
    assert collect_lrs(scheduler, total) == pytest.approx(collect_lrs(reference, total))
    assert collect_lrs(scheduler, 2 * total) == [min_lr] * 2 * total


@given(lengths, st.integers(0, 12), lengths, st.sampled_from(["linear", "cosine", "sqrt"]))
def test_wsd_matches_transformers(warmup, stable, decay, shape):
    scheduler = WSDScheduler(build_sgd(), warmup, stable, decay, decay=shape)
    reference = optimization.get_wsd_schedule(
        build_sgd(), warmup, decay, num_stable_steps=stable, decay_type=shape.replace("sq", "1-sq")
    )
    assert collect_lrs(scheduler, 40) == pytest.approx(collect_lrs(reference, 40))


@given(lengths, st.integers(1, 3), st.floats(0, 1))
def test_sgdr_matches_torch(cycle, mult, min_lr):
    scheduler = SGDRScheduler(build_sgd(), cycle, mult, min_lr=min_lr)
    reference = CosineAnnealingWarmRestarts(build_sgd(), cycle, mult, eta_min=min_lr)
    assert collect_lrs(scheduler, 60) == pytest.approx(collect_lrs(reference, 60))


@pytest.mark.parametrize(
    ("build", "arguments", "expected"),
    [
        (WSDScheduler, (0, 0, 0), [0, 0]),
        (WSDScheduler, (0, 2, 0), [1, 1, 0]),
        (WSDScheduler, (2, 0, 2), [0, 0.5, 1, 0.5, 0, 0]),
        (WSDScheduler, (0, 0, 2), [1, 0.5, 0]),
        (WarmupCosineScheduler, (0, 0), [0, 0]),
        (WarmupCosineScheduler, (0, 1), [1, 0]),
        (WarmupCosineScheduler, (2, 2), [0, 0.5, 0]),
        (SGDRScheduler, (1,), [1, 1, 1]),
        (partial(SGDRScheduler, warmup_steps=2), (2,), [0, 0.5, 1, 0.5, 1]),
    ],
)
def test_boundary_values_are_exact(build, arguments, expected):
    assert collect_lrs(build(build_sgd(), *arguments), len(expected)) == expected


@each_schedule
def test_peak_lr_overrides_the_optimizer_and_keeps_the_ratios(build):
    single_group_lrs = collect_lrs(build(build_sgd(0.5), min_lr=0.1), 15)
    for group, ratio in enumerate([0.25, 1, 0]):
        scheduler = build(build_sgd(2.0, 8.0, 0.0), peak_lr=0.5, min_lr=0.1)
        assert collect_lrs(scheduler, 15, group) == [ratio * lr for lr in single_group_lrs]


@each_schedule
@pytest.mark.parametrize("loaded_first", [False, True])
@pytest.mark.parametrize("stop", [0, 2, 10])
def test_resumed_schedule_matches_uninterrupted_schedule(build, loaded_first, stop):
    uninterrupted = build(build_sgd(0.3, 0.1))
    collect_lrs(uninterrupted, stop)
    saved = copy.deepcopy((uninterrupted.optimizer.state_dict(), uninterrupted.state_dict()))
    optimizer = build_sgd(0.3, 0.1)
    if loaded_first:
        optimizer.load_state_dict(saved[0])
    resumed = build(optimizer)
    if not loaded_first:
        optimizer.load_state_dict(saved[0])
    resumed.load_state_dict(saved[1])
    assert collect_lrs(resumed, 10, group=1) == collect_lrs(uninterrupted, 10, group=1)


def test_tensor_learning_rate_is_updated_in_place():
    lr = torch.tensor(2.0)
    scheduler = WSDScheduler(build_sgd(lr), 2, None, 0)
    scheduler.load_state_dict({**scheduler.state_dict(), "last_epoch": 1})
    assert collect_lrs(scheduler, 2) == [1, 2]
    assert scheduler.optimizer.param_groups[0]["lr"] is lr


def test_open_ended_wsd_decays_after_start_decay():
    scheduler = WSDScheduler(build_sgd(), 2, None, 100)
    assert collect_lrs(scheduler, 50)[2:] == [1] * 48
    scheduler.start_decay(decay_steps=4)
    resumed = WSDScheduler(build_sgd(), 2, None, 100)
    resumed.load_state_dict(scheduler.state_dict())
    assert collect_lrs(resumed, 6) == collect_lrs(scheduler, 6) == [1, 0.75, 0.5, 0.25, 0, 0]
    with pytest.raises(RuntimeError, match="already began at step 50"):
        scheduler.start_decay()


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("cosine", {"total_steps": 2}),
        ("cosine", {"warmup_steps": 0.1}),
        ("cosine", {"min_lr": 2.0}),
        ("wsd", {"stable_steps": -1}),
        ("wsd", {"decay": "exponential"}),
        ("wsd", {"peak_lr": float("nan")}),
        ("sgdr", {"cycle_steps": 0}),
        ("sgdr", {"cycle_mult": 1.5}),
    ],
    ids=str,
)
def test_invalid_argument_is_named_and_lr_is_unchanged(name, option):
    optimizer = build_sgd()
    with pytest.raises(ValueError, match=next(iter(option))):
        SCHEDULES[name](optimizer, **option)
    assert optimizer.param_groups[0]["lr"] == 1


@each_schedule
def test_group_added_later_keeps_its_lr_ratio(build):
    late, early = build(build_sgd(2.0), peak_lr=1.0), build(build_sgd(2.0, 0.5), peak_lr=1.0)
    collect_lrs(late, 3)
    late.optimizer.add_param_group({"params": [torch.zeros(1)], "lr": 0.5})
    late.optimizer.step()
    late.step()
    assert collect_lrs(late, 8, group=1) == collect_lrs(early, 12, group=1)[4:]


def test_state_dict_of_another_scheduler_is_rejected():
    scheduler = SCHEDULES["wsd"](build_sgd())
    with pytest.raises(ValueError, match="lacks decay, decay_steps, stable_steps"):
        scheduler.load_state_dict(SCHEDULES["cosine"](build_sgd(), warmup_steps=5).state_dict())
    assert scheduler.warmup_steps == 3
