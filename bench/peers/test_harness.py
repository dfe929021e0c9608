"""The overhead of the suite, compared with the simplest way to do the same work."""

import copy
import math
import pickle
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from nexus_bench.harness.training import TrainingRun
from nexus_bench.runner.executors.local import LocalExecutor
from nexus_bench.runner.machine import detect_machine
from nexus_bench.workloads.data.builtin_text import generate_synthetic
from tests.support.jobs import create_small_job, measure_in_process

ONE_RUN_IN_A_FRESH_PROCESS = """
import pickle, sys
from nexus_bench.harness.worker import measure_job
measure_job(*pickle.load(sys.stdin.buffer), lambda fraction: None)
"""
FIXED_COST = {
    "cause": "its fixed cost of about 0.3 ms of Python per step shows in a step this short",
    "tolerated": 1.06,
}
EXTRA_STEPS = {
    "cause": "it also records allocations, and for MFU it measures the peak rate and counts FLOPs "
    "in four more steps",
    "tolerated": 0.4,
}


def test_starting_a_run(time_interleaved, compare):
    job = create_small_job("convergence", steps=1, threads=1)

    def run_forked():
        ((_, outcome),) = LocalExecutor(detect_machine()).run_jobs(
            [job], should_run=lambda job: True, on_poll=lambda running: None
        )
        assert outcome.status == "ok"

    def run_in_new_process():
        command = [sys.executable, "-c", ONE_RUN_IN_A_FRESH_PROCESS]
        subprocess.run(command, input=pickle.dumps((job, generate_synthetic())), check=True)

    forked_s, new_process_s = time_interleaved(run_forked, run_in_new_process, rounds=5)
    compare(
        "Starting and ending a run",
        "one step",
        forked_s,
        new_process_s,
        "a fresh process",
        at_least=20,
    )


@pytest.mark.parametrize(
    ("model", "batch_size", "seq_len", "rounds"),
    [("gpt-tiny", 4, 32, 1000), ("gpt-tiny", 16, 64, 500), ("gpt-small", 32, 128, 40)],
)
def test_a_step(time_interleaved, compare, model, batch_size, seq_len, rounds):
    steps = 2 * rounds
    job = create_small_job(
        "throughput", model=model, batch_size=batch_size, seq_len=seq_len, steps=steps
    )
    training = TrainingRun(job, generate_synthetic(), lambda fraction: None)

    plain_model = copy.deepcopy(training.step.model)
    optimizer = job.settings.optimizer.build_config()(plain_model)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: min(10 * (step + 1) / steps, 0.55 + 0.45 * math.cos(math.pi * step / steps)),
    )
    tokens = torch.tensor(list(generate_synthetic().train))
    windows = tokens.unfold(0, seq_len + 1, seq_len)

    def run_plain_step():
        batch = windows[torch.randint(len(windows), (batch_size,))]
        loss = F.cross_entropy(plain_model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(plain_model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    harness_s, plain_s = time_interleaved(
        training.run_step, run_plain_step, rounds=rounds, warmup=2
    )
    size = f"{model}, {batch_size} x {seq_len} tokens"
    row = "The harness's step", size, harness_s, plain_s, "a hand-written loop"
    compare(*row, at_most=1.03, **(FIXED_COST if seq_len == 32 else {}))


@pytest.mark.parametrize(("model", "seq_len"), [("gpt-tiny", 32), ("gpt-small", 256)])
def test_profile(time_interleaved, compare, tmp_path, model, seq_len):
    job = create_small_job("profile", model=model, batch_size=4, seq_len=seq_len)

    def profile_with_torch():
        training = TrainingRun(job, generate_synthetic(), lambda fraction: None)
        training.warm_up()
        with torch.profiler.profile() as profiler:
            for _ in range(4):
                training.run_step()
        profiler.key_averages().table()
        profiler.export_chrome_trace(str(tmp_path / "trace.json"))

    times = time_interleaved(partial(measure_in_process, job), profile_with_torch, rounds=5)
    size, peer = f"{model}, 4 x {seq_len} tokens", "the profiler's table and trace of 4 steps"
    compare("A profile run", size, *times, peer, package="torch", at_least=1, **EXTRA_STEPS)


def run_command(*arguments):
    command = [sys.executable, "-m", "nexus_bench", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def test_help(time_interleaved, compare):
    (seconds,) = time_interleaved(partial(run_command, "--help"), rounds=10, warmup=0)
    compare("`nexus-bench --help`", "", seconds, at_most=0.3)


@pytest.fixture(scope="module")
def quickstart(tmp_path_factory):
    return partial(run_command, "run", "quickstart", "--out", tmp_path_factory.mktemp("quickstart"))


def test_quickstart(time_interleaved, compare, quickstart):
    (seconds,) = time_interleaved(quickstart, rounds=1, warmup=0)
    compare("The quickstart", "from an empty directory", seconds, at_most=120)


def test_cached_quickstart(time_interleaved, compare, quickstart):
    (seconds,) = time_interleaved(quickstart, rounds=3)
    compare("The quickstart", "with every run stored", seconds, at_most=5)
