"""Untimed runs share a GPU within its memory and cores. All other runs have it to themselves."""

import itertools
import random
from dataclasses import replace
from functools import cache, partial

import pytest

from nexus_bench.harness.job import Job
from nexus_bench.records.record import Outcome
from nexus_bench.runner.executors.local import LocalExecutor
from nexus_bench.runner.jobs import create_trial_job
from nexus_bench.runner.machine import detect_machine
from nexus_bench.spec.gpus import Gpu
from tests.support.jobs import create_small_job

REPORT_POLL, LAST_POLL = 2, 20


@cache
def get_gpu_settings():
    return create_small_job("convergence", device="cuda", threads=1).settings


def create_jobs(percent, count=1, probe="convergence", **settings):
    """Return jobs that each use `percent` of a GPU's memory, which is stored as the batch size."""
    settings = get_gpu_settings().replace(batch_size=percent, **settings)
    return [Job(probe, settings, seed) for seed in range(count)]


class SimulatedRun:
    """Reports its memory after some polls, and fails if its GPU is overcommitted."""

    is_paused = False

    def __init__(self, active, failure, server, job, corpus, assignments):
        self.job, self.gpus, self.pipes = job, assignments[0].gpus, []
        self.gpu_memory_fraction, self.max_gpu_run_count = None, 0
        self._active, self._failure, self._polls = active, failure, itertools.count()
        active.append(self)

    def poll(self):
        peers = [run for run in self._active if run.gpus == self.gpus]
        self.max_gpu_run_count = max(self.max_gpu_run_count, len(peers))
        if sum(run.job.settings.batch_size for run in peers) > 100:
            return Outcome(status=self._failure)
        if (poll := next(self._polls)) >= REPORT_POLL and self.job.can_share_gpu:
            self.gpu_memory_fraction = self.job.settings.batch_size / 100
        return Outcome() if poll == LAST_POLL else None

    def close(self):
        self._active.remove(self)


@pytest.fixture
def simulate(monkeypatch):
    module = "nexus_bench.runner.executors.local"
    monkeypatch.setattr(f"{module}.wait", lambda *_: None)
    monkeypatch.setattr(f"{module}.get_corpus", lambda _: None)

    def run_jobs(jobs, cores=16, gpu_ids="0", failure="oom"):
        """Return each finished job with its status and the most runs that its GPU held."""
        monkeypatch.setattr(f"{module}.ActiveRun", partial(SimulatedRun, [], failure))
        gpus = tuple(Gpu("H100", (9, 0), gpu_id) for gpu_id in gpu_ids)
        executor = LocalExecutor(replace(detect_machine(), cores=cores, gpus=gpus))
        finished = executor.run_jobs(jobs, lambda _: True, lambda _: None)
        return [(run.job, outcome.status, run.max_gpu_run_count) for run, outcome in finished]

    return run_jobs


@pytest.mark.parametrize(
    ("percent", "cores", "gpu_ids", "threads", "expected"),
    [
        (20, 16, "0", 1, 4),
        (60, 16, "0", 1, 1),
        (2, 16, "0", 1, 16),
        (2, 6, "01", 1, 3),
        (2, 16, "0", 8, 2),
    ],
)
def test_sharing_is_limited_by_memory_and_cores(
    simulate, percent, cores, gpu_ids, threads, expected
):
    results = simulate(create_jobs(percent, 20, threads=threads), cores, gpu_ids)
    assert [status for _, status, _ in results] == ["ok"] * 20
    assert max(count for *_, count in results) == expected


def test_trials_of_a_joint_search_share_one_memory_report(simulate):
    trials = [
        {"optimizer.weight_decay": x, "optimizer.betas": (x, 0.9), "schedule.warmup": x}
        for x in (0.1, 0.2, 0.3, 0.4)
    ]
    (job,) = create_jobs(20)
    jobs = [replace(job, settings=job.settings.with_options(trial)) for trial in trials]
    assert [count for *_, count in simulate(jobs)] == [4] * 4


def test_idle_gpus_are_used_before_any_is_shared(simulate):
    assert [count for *_, count in simulate(create_jobs(2, 3), gpu_ids="012")] == [1, 1, 1]


@pytest.mark.parametrize("failure", ["oom", "failed", "timeout"])
def test_run_that_fails_on_shared_gpu_is_repeated_alone(simulate, failure):
    results = simulate(create_jobs(30) + create_jobs(90) + create_jobs(120), failure=failure)
    statuses = sorted((job.settings.batch_size, status) for job, status, _ in results)
    assert statuses == [(30, "ok"), (90, "ok"), (120, failure)]


def test_memory_runs_do_not_drain_the_gpu(simulate):
    jobs = create_jobs(2) + create_jobs(3, probe="memory") + create_jobs(3)
    assert [(job.probe, count) for job, _, count in simulate(jobs)] == [
        ("convergence", 2),
        ("convergence", 2),
        ("memory", 1),
    ]


@pytest.mark.parametrize("seed", range(10))
def test_every_job_gets_the_result_that_it_has_alone(simulate, seed):
    rng, probes = random.Random(seed), ["convergence"] * 3 + ["memory", "throughput"]
    jobs = []
    for percent in rng.sample(range(1, 120), 8):
        jobs += create_jobs(percent, rng.randint(1, 3), rng.choice(probes))
    results = simulate(jobs, rng.choice([1, 4, 16]), rng.choice(["0", "01"]))
    assert sorted(jobs.index(job) for job, *_ in results) == list(range(len(jobs)))
    for job, status, count in results:
        assert status == ("ok" if job.settings.batch_size <= 100 else "oom")
        assert count == 1 or job.probe == "convergence"


def test_gpu_run_of_small_model_takes_one_thread():
    settings = create_small_job("convergence", model="gpt-small", batch_size=1024).settings
    assert create_trial_job(settings, 16).settings.threads > 1
    assert create_trial_job(settings.replace(device="cuda"), 16).settings.threads == 1


@pytest.mark.gpu
def test_shared_runs_on_gpu_give_the_loss_of_a_run_alone():
    machine = detect_machine()
    executor, run_counts = LocalExecutor(replace(machine, gpus=machine.gpus[:1])), []
    job = create_small_job("convergence", device="cuda", threads=1, steps=600)
    run_jobs = partial(executor.run_jobs, should_run=lambda _: True)
    ((run, alone),) = run_jobs([job], on_poll=lambda _: None)
    assert 0 < run.gpu_memory_fraction < 0.25
    shared = list(run_jobs([job] * 3, on_poll=lambda running: run_counts.append(len(running))))
    assert max(run_counts) == min(3, machine.cores)
    losses = [outcome.convergence.val_loss for _, outcome in shared]
    assert losses == pytest.approx([alone.convergence.val_loss] * 3, rel=1e-2)
