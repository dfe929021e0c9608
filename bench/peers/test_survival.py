"""The overhead of health checks and rollback, and checkpoint speed compared with torch's."""

import os
import shutil
import time
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from nexus.training import Checkpoints, HealthMonitor, Rollback, TrainingState
from nexus_bench.harness.training import TrainingRun
from nexus_bench.workloads.data.builtin_text import generate_synthetic
from tests.support.jobs import create_small_job

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

# The quickstart's cell, and a larger one. A round is one inspection interval.
CELLS = [("gpt-tiny", 16, 32, 40), ("gpt-small", 16, 64, 8)]
PERIOD = 25


def create_training(model, batch_size=2, seq_len=16):
    job = create_small_job(
        "throughput", model=model, batch_size=batch_size, seq_len=seq_len, steps=10**5
    )
    return TrainingRun(job, generate_synthetic(), lambda fraction: None)


@pytest.fixture
def measure_overhead(compare):
    """Time a hook inside the step: two separate loops differ by more than the 2% target."""

    def measure(what, model, training, hook, steps):
        durations = []

        def timed_hook(*arguments):
            start = time.perf_counter()
            hook(*arguments)
            durations.append(time.perf_counter() - start)

        training.step.pre_update_hooks[:] = [timed_hook]
        start = time.perf_counter()
        for _ in range(steps):
            training.run_step()
        other_seconds = time.perf_counter() - start - sum(durations)
        compare(
            what,
            model,
            sum(durations) / steps,
            other_seconds / steps,
            "the step itself",
            at_most=0.02,
        )

    return measure


@pytest.mark.parametrize(("model", "batch_size", "seq_len", "rounds"), CELLS)
def test_the_default_health_checks(measure_overhead, model, batch_size, seq_len, rounds):
    training = create_training(model, batch_size, seq_len)
    HealthMonitor.of(training.step, classes=256)
    observe = training.step.pre_update_hooks[-1]
    measure_overhead("Health checks", model, training, observe, rounds * PERIOD)


@pytest.mark.parametrize(("model", "batch_size", "seq_len", "rounds"), CELLS)
def test_a_rollbacks_snapshots(measure_overhead, model, batch_size, seq_len, rounds):
    training = create_training(model, batch_size, seq_len)
    rollback = Rollback(state := TrainingState.of(training.step))

    def check_loss(loss, *_):
        state.step += 1
        assert not rollback.undoes(loss)

    steps = rounds // 4 * rollback.config.every
    measure_overhead("Snapshots for a rollback", model, training, check_loss, steps)


STATES = {"10 MB": "gpt-small", "330 MB": "{name: gpt-small, width: 512, layers: 8}"}


def create_stepped_run(size):
    training = create_training(STATES[size])
    training.run_step()
    return training.step


def get_dcp_state(step):
    return dict(
        zip(("model", "optimizer"), get_state_dict(step.model, step.optimizer), strict=True)
    )


def save_with_dcp(step, directory):
    shutil.rmtree(directory, ignore_errors=True)
    dcp.save(get_dcp_state(step), checkpoint_id=directory)


def save_with_torch(step, path):
    """Save with an fsync and a rename, like the other two methods."""
    with path.with_suffix(".new").open("wb") as file:
        torch.save([step.model.state_dict(), step.optimizer.state_dict()], file)
        file.flush()
        os.fsync(file.fileno())
    path.with_suffix(".new").replace(path)


def load_with_dcp(step, directory):
    dcp.load(state := get_dcp_state(step), checkpoint_id=directory)
    set_state_dict(
        step.model,
        step.optimizer,
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
    )


def load_with_torch(step, path):
    weights, state = torch.load(path)
    step.model.load_state_dict(weights)
    step.optimizer.load_state_dict(state)


DCP = "`torch.distributed.checkpoint`"
SAVING = (
    "it also checks the weights and computes a checksum of every byte, and on a small state the "
    "per-tensor planning dominates"
)
LOADING = (
    "it verifies every byte and keeps the weights that it replaces, and `torch.load` does neither"
)


@pytest.mark.parametrize("size", STATES)
def test_saving(time_interleaved, compare, tmp_path, size):
    step = create_stepped_run(size)
    checkpoints = Checkpoints(tmp_path / "ours", TrainingState.of(step), keep=1)
    peers = [
        partial(save, step, tmp_path / save.__name__) for save in (save_with_dcp, save_with_torch)
    ]
    ours, *theirs = time_interleaved(checkpoints.save, *peers, rounds=5)
    for times, peer in zip(theirs, (DCP, "`torch.save`"), strict=True):
        compare("Saving a checkpoint", size, ours, times, peer, package="torch", cause=SAVING)


@pytest.mark.parametrize("size", STATES)
def test_resuming(time_interleaved, compare, tmp_path, size):
    """Load into a new run, from the page cache. Neither peer verifies what it reads."""
    step = create_stepped_run(size)
    checkpoints = Checkpoints(tmp_path / "ours", TrainingState.of(step))
    checkpoints.save()
    save_with_dcp(step, tmp_path / "dcp")
    save_with_torch(step, tmp_path / "torch")

    def load_into_empty_optimizer(load, *arguments):
        step.optimizer.state.clear()
        load(*arguments)

    ours, *theirs = time_interleaved(
        partial(load_into_empty_optimizer, checkpoints.resume),
        partial(load_into_empty_optimizer, load_with_dcp, step, tmp_path / "dcp"),
        partial(load_into_empty_optimizer, load_with_torch, step, tmp_path / "torch"),
        rounds=5,
    )
    for times, peer in zip(theirs, (DCP, "`torch.load`"), strict=True):
        compare("Loading a checkpoint", size, ours, times, peer, package="torch", cause=LOADING)
