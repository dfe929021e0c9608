"""Kills one sweep fifty times, at seeded points in every stage.

A randomly timed signal rarely interrupts a write. For those points, Linux's dnotify sends the
signal when a file in the directory is created, modified or renamed.
"""

import contextlib
import fcntl
import os
import random
import signal
import time
from collections import Counter

import psutil
import pytest

from nexus_bench.records.io import read_manifest, read_records
from nexus_bench.records.ownership import register_output
from tests.support.cli import (
    list_workers,
    load_records,
    read_csv,
    run_cli,
    start_cli,
    wait_until,
    write_matrix,
)

MATRIX = """
    matrix:
      optimizer: [adamw, lion]
      steps: 30
      save_interval: 0.001
    include: {parallelism: ddp}
    tune: 3
    seeds: 6
    rounds: 1
"""
TRIAL_COUNT = 2 * 3
REQUIRED_RECORD_COUNTS = {"run": 0, "tuned run": TRIAL_COUNT + 1, "timing": TRIAL_COUNT + 3 * 6}
TIMING_SUFFIXES = ("_s", "_share", "seconds")  # of the columns that vary between runs
WRITE_EVENTS = (fcntl.DN_CREATE, fcntl.DN_MODIFY, fcntl.DN_RENAME)
WATCHED_DIRECTORIES = {"record": "records", "figure": "figures", "manifest": ""}
# The kill points within each phase are shuffled. A kill waits until the sweep reaches its point.
PHASES = [
    ["start"] * 10 + ["run"] * 10 + ["checkpoint"] * 4 + ["record"] * 10,
    ["tuned run"] * 3,
    ["timing"] * 3,
    ["figure"],
    ["drawing"] * 4 + ["figure"] * 3 + ["manifest"] * 2,
]


class InterruptedSweep:
    def __init__(self, directory):
        self.matrix, self.output_directory = write_matrix(directory, MATRIX), directory / "out"
        self.temporary_directory, self.rng = directory / "scratch", random.Random(0)
        self.stages, self._stored = Counter(), {}
        for path in (self.temporary_directory, self.output_directory / "records"):
            path.mkdir(parents=True)

    def kill_at(self, kill_point):
        environment = os.environ | {"TMPDIR": str(self.temporary_directory)}
        command = start_cli("run", self.matrix, "--out", self.output_directory, env=environment)
        try:
            self._wait_for(kill_point, command)
        finally:
            self._stored |= load_records(self.output_directory)
            command.kill()
        output = command.communicate()[0]
        assert (command.returncode, "Traceback" in output) == (-signal.SIGKILL, False), output
        wait_until(lambda: not self._list_processes(), seconds=20)
        self.assert_nothing_lost()
        self.stages[stage := self._get_stage(kill_point)] += 1
        print(f"kill {self.stages.total()}, {stage}: {len(self._stored)} records")

    def assert_nothing_lost(self):
        records = load_records(self.output_directory)
        assert self._stored.items() <= records.items()
        assert sum(map(len, read_records(self.output_directory).values())) == len(records)
        assert {record["status"] for record in records.values()} <= {"ok", "diverged"}
        self._stored = records

    def _wait_for(self, kill_point, command):
        def poll_until(condition):
            while command.poll() is None:
                # It was just removed.
                with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError):
                    if condition():
                        return
                time.sleep(0.1)

        def wait_for_cpu_time(seconds):  # CPU time is independent of the machine's load
            end = _get_cpu_seconds(command.pid) + self.rng.uniform(0, seconds)
            poll_until(lambda: _get_cpu_seconds(command.pid) > end)

        if kill_point == "start":
            wait_for_cpu_time(2.5)
        elif kill_point in REQUIRED_RECORD_COUNTS:
            required_count = REQUIRED_RECORD_COUNTS[kill_point]
            poll_until(
                lambda: (
                    len(list(self.output_directory.glob("records/convergence*"))) >= required_count
                )
            )
            poll_until(lambda: list_workers(command.pid))
            wait_for_cpu_time(0.3)
        elif kill_point == "checkpoint":
            earlier = set(self.output_directory.glob(".checkpoints-*/*"))
            poll_until(lambda: set(self.output_directory.glob(".checkpoints-*/*")) - earlier)
            wait_for_cpu_time(0.05)
        elif kill_point == "drawing":
            inode = (self.output_directory / "manifest.json").stat().st_ino
            poll_until(lambda: (self.output_directory / "manifest.json").stat().st_ino != inode)
            wait_for_cpu_time(0.6)
        else:
            directory = self.output_directory / WATCHED_DIRECTORIES[kill_point]
            if not directory.exists():  # the command refuses a directory that it does not own
                register_output(self.output_directory, directory.name)
                directory.mkdir(exist_ok=True)
            descriptor = os.open(directory, os.O_RDONLY)
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGKILL)
            # Before F_NOTIFY, or this process is killed.
            fcntl.fcntl(descriptor, fcntl.F_SETOWN, command.pid)
            fcntl.fcntl(descriptor, fcntl.F_NOTIFY, self.rng.choice(WRITE_EVENTS))
            command.wait(900)
            os.close(descriptor)

    def _get_stage(self, kill_point):
        if kill_point != "run":
            return kill_point
        return (
            "tuning"
            if any(s.best is None for s in read_manifest(self.output_directory).searches)
            else "run"
        )

    def _list_processes(self):
        """Find processes by an inherited environment variable, which also covers orphans."""
        processes = psutil.process_iter(["environ"])
        return [
            p
            for p in processes
            if (p.info["environ"] or {}).get("TMPDIR") == str(self.temporary_directory)
        ]


def _get_cpu_seconds(pid):
    seconds = 0.0
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True)):
            seconds += sum(process.cpu_times()[:4])
    return seconds


def read_untimed_results(output_directory):
    rows = read_csv(output_directory / "results.csv") + read_csv(output_directory / "curves.csv")
    return [
        {name: v for name, v in row.items() if not name.endswith(TIMING_SUFFIXES)} for row in rows
    ]


@pytest.mark.faults
def test_fifty_kills_lose_no_record_and_change_no_result(tmp_path):
    sweep = InterruptedSweep(tmp_path)
    for phase in PHASES:
        for kill_point in sweep.rng.sample(phase, len(phase)):
            sweep.kill_at(kill_point)
    assert sweep.stages.total() == 50
    assert "tuning" in sweep.stages

    finished = run_cli("run", sweep.matrix, "--out", sweep.output_directory)
    assert (finished.exit_code, finished.stderr) == (0, "No run was missing.\n")
    sweep.assert_nothing_lost()
    assert run_cli("run", sweep.matrix, "--out", tmp_path / "uninterrupted").exit_code == 0
    assert read_untimed_results(sweep.output_directory) == read_untimed_results(
        tmp_path / "uninterrupted"
    )
    assert any(
        (r["convergence"] or {}).get("resumed_from")
        for r in load_records(sweep.output_directory).values()
    )
    temporary_patterns = (".checkpoints-*", "*.partial")
    assert [
        path for pattern in temporary_patterns for path in sweep.output_directory.rglob(pattern)
    ] == []
    assert not list(sweep.temporary_directory.glob("nexus-bench-*"))
