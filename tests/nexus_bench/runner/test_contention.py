"""Rounds that contention disturbed are repeated a bounded number of times."""

import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

from nexus_bench.harness.probes.cpu_wait import CpuWaitMonitor
from nexus_bench.records.record import MAX_CPU_WAIT_FRACTION, Outcome
from nexus_bench.runner.machine import detect_machine
from nexus_bench.runner.planning.timing_rounds import list_missing_timed_jobs
from nexus_bench.runner.provenance import RunContext
from nexus_bench.runner.store import RecordStore
from tests.support.jobs import create_small_job


def run_timed_rounds(directory, disturbed, *, round_count=3, step_s=1.0, wait_fraction=0.0):
    """Return the (cell, round) of each run of one invocation. `disturbed` lists the slow runs."""
    rounds_by_label = {
        name: [
            replace(create_small_job("throughput", optimizer=name), round=i)
            for i in range(round_count)
        ]
        for name in ("adamw", "lion")
    }
    store, runs = RecordStore(directory, RunContext(detect_machine(), "run", None)), []
    while jobs := list_missing_timed_jobs(
        rounds_by_label, [("lion", "adamw")], store, force_retiming=False
    ):
        for job in jobs:
            runs.append(run := (job.settings.optimizer.name, job.round))
            timing = {"step_s": 0.1, "samples_s": [], "startup_s": 0, "warmup_s": 0}
            if runs.count(run) <= disturbed.count(run):
                timing |= {"step_s": step_s, "cpu_wait_fraction": wait_fraction}
            store.add_record(job, Outcome(throughput=timing), 1.0, "")
    return runs


@pytest.mark.parametrize("symptom", [{"step_s": 1.0}, {"step_s": 0.1, "wait_fraction": 0.5}])
def test_only_the_disturbed_round_is_repeated(tmp_path, symptom):
    assert run_timed_rounds(tmp_path, [("lion", 1)], **symptom)[6:] == [("lion", 1)]
    assert run_timed_rounds(tmp_path, []) == []


def test_unusable_round_is_retried_once_and_again_by_next_invocation(tmp_path):
    assert len(run_timed_rounds(tmp_path, [("lion", 1)] * 9)) == 7
    assert len(run_timed_rounds(tmp_path, [])) == 6, "with the baseline, so that the rounds pair"
    assert run_timed_rounds(tmp_path, []) == []


def test_single_round_is_not_repeated(tmp_path):
    assert len(run_timed_rounds(tmp_path, [("lion", 0)], round_count=1, wait_fraction=0.5)) == 2
    assert run_timed_rounds(tmp_path, [], round_count=1) == []


def measure_wait_fraction():
    monitor = CpuWaitMonitor()
    for _ in range(5):
        with monitor.watch_sample():
            deadline = time.perf_counter() + 0.1
            while time.perf_counter() < deadline:
                pass
    return monitor.compute_wait_fraction()


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="needs schedstat")
def test_competing_process_on_same_core_is_detected():
    cores = os.sched_getaffinity(0)
    # The parent exits, so the competitor is not our descendant. It runs until its stdin closes.
    competitor = (
        "import os, select, sys\n"
        "if os.fork(): os._exit(0)\n"
        "while not select.select([sys.stdin], [], [], 0)[0]: pass"
    )
    os.sched_setaffinity(0, {min(cores)})
    try:
        with subprocess.Popen([sys.executable, "-c", competitor], stdin=subprocess.PIPE) as parent:
            parent.wait()
            assert measure_wait_fraction() > MAX_CPU_WAIT_FRACTION
    finally:
        os.sched_setaffinity(0, cores)
