"""Two sweeps alternate by sample or by run, and a pause is excluded from every measurement."""

import random
import time
from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest

from nexus_bench.analysis.paired_times import pair_step_times
from nexus_bench.harness.probes.throughput import SAMPLE_COUNT
from nexus_bench.records.record import Throughput
from nexus_bench.runner.executors.local import LocalExecutor
from nexus_bench.runner.interleaving import SweepEvent, interleave_sweeps
from nexus_bench.runner.machine import detect_machine
from nexus_bench.runner.processes import active_run
from tests.support.jobs import create_small_job


def iter_events(side, pause_counts, log):
    for run_index, pause_count in enumerate(pause_counts):
        for event in [SweepEvent.RUN_PAUSED] * pause_count + [SweepEvent.RUN_FINISHED]:
            log.append((run_index, side))
            yield event


@pytest.mark.parametrize("seed", range(20))
def test_runs_of_one_index_alternate_and_finish_before_the_next_index(seed):
    rng, log = random.Random(seed), []
    counts = [rng.choices([0, 4, 10], k=rng.randrange(5)) for _ in range(2)]
    interleave_sweeps(iter_events(0, counts[0], log), iter_events(1, counts[1], log))
    assert len(log) == sum(count + 1 for side in counts for count in side)
    assert [index for index, _ in log] == sorted(index for index, _ in log)
    for (_, events), *pair in zip(groupby(log, lambda entry: entry[0]), *counts, strict=False):
        shared_count = min(pair) + 1
        assert [side for _, side in events][: 2 * shared_count] == [0, 1] * shared_count


def create_timings(samples, span):
    fields = {"startup_s": 0, "warmup_s": 0, "lockstep_span": span}
    return {
        index: Throughput(step_s=np.median(row), samples_s=row, **fields)
        for index, row in enumerate(samples.tolist())
    }


def test_lockstep_cancels_a_speed_that_changes_with_every_sample():
    rng = np.random.default_rng(0)
    speeds = rng.uniform(1, 2, (5, SAMPLE_COUNT)) * rng.uniform(1, 2, (5, 1))
    slower = 1.1 * speeds
    slower[:, 3] *= 3  # a disturbance of one side
    before, after = pair_step_times(create_timings(speeds, (0, 9)), create_timings(slower, (1, 10)))
    assert [after[key] / before[key] for key in before] == pytest.approx([1.1] * 5)


@pytest.mark.parametrize("slow_side", [0, 1])
def test_one_slow_process_does_not_move_the_ratio(slow_side):
    samples = np.ones((2, 5, SAMPLE_COUNT))
    samples[1] *= np.array([[1.09], [1.1], [1.11], [1.1], [1.12]])
    samples[slow_side, 3] *= 3
    before, after = pair_step_times(*(create_timings(side, (0, 9)) for side in samples))
    assert np.mean([after[key] / before[key] for key in before]) == pytest.approx(1.1, abs=0.02)


@pytest.mark.parametrize(("span", "expected_s"), [((0, 9), 3.0), ((10, 19), 2.0), (None, 2.0)])
def test_samples_are_paired_only_if_they_alternated(span, expected_s):
    base = create_timings(np.array([[1.0, 2.0, 3.0]]), span)
    new = create_timings(np.array([[2.0, 3.0, 1.0]]), (1, 10))
    assert pair_step_times(base, new) == ({0: 2.0}, {0: expected_s})


def run_in_lockstep(job, on_pause=lambda run: None, **hardware):
    """Return the number of pauses of `job`, its run and its outcome."""
    executor = LocalExecutor(replace(detect_machine(), **hardware), is_lockstep=True)
    events = []
    for run, outcome in executor.run_jobs([job], lambda job: True, lambda running: None):
        events.append((run, outcome))
        if outcome is None:
            on_pause(run)
    return len(events) - 1, *events[-1]


def test_a_pause_counts_toward_no_timeout(monkeypatch):
    class Clock:
        offset_s = 0

        def monotonic(self):
            return time.monotonic() + self.offset_s

        def advance(self, run):
            self.offset_s += 10_000

    monkeypatch.setattr(active_run, "time", clock := Clock())
    job = create_small_job("throughput", timeout=1000)
    pause_count, run, outcome = run_in_lockstep(job, clock.advance)
    assert outcome.status == "ok"
    assert pause_count == len(outcome.throughput.samples_s) + 1
    assert run.elapsed_s < 1000


@pytest.mark.slow
def test_a_run_that_is_killed_during_a_pause_fails():
    def kill_worker(run):
        run._workers[0].process.kill()

    _, _, outcome = run_in_lockstep(create_small_job("throughput"), kill_worker)
    assert (outcome.status, "signal 9" in outcome.reason) == ("failed", True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "hardware"),
    [
        ({}, {"memory_bytes": 10**8}),
        ({"parallelism": "{name: ddp, ranks: 2}"}, {}),
        ({"loader": "{workers: 1}"}, {}),
    ],
    ids=["memory", "ranks", "loader workers"],
)
def test_a_run_does_not_pause_if_that_would_change_a_result(settings, hardware):
    job = create_small_job("throughput", **settings)
    pause_count, _, outcome = run_in_lockstep(job, **hardware)
    assert (pause_count, outcome.throughput.lockstep_span) == (0, None)
