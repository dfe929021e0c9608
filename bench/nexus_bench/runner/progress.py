"""The progress bar, which estimates the remaining time from the durations of similar runs."""

import time
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from nexus_bench.harness.job import Job
from nexus_bench.runner.executors import RunHandle
from nexus_bench.runner.machine import Machine
from nexus_bench.runner.resources import get_resource_request

DRAW_INTERVAL_S = 1.0  # drawing takes CPU time from the timed runs
LOG_INTERVAL_S = 30.0  # if the output is not a terminal
DEFAULT_RUN_S = 1.0
_PREPARING = "preparing the models and data"


def show_preparation(console: Console) -> AbstractContextManager[object]:
    """Show a spinner on a terminal. Downloading, tokenizing or decoding can take minutes."""
    return console.status(_PREPARING) if console.is_terminal else nullcontext()


class RemainingTimeEstimator:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._pending_load: defaultdict[tuple[Hashable, ...], float] = defaultdict(float)
        # Total seconds and work units, by job group and by probe.
        self._totals: defaultdict[Hashable, list[float]] = defaultdict(lambda: [0.0, 0.0])

    def set_pending_jobs(self, jobs: Iterable[Job]) -> None:
        self._pending_load.clear()
        for job in jobs:
            self._pending_load[_get_job_group(job)] += self._compute_load(job)

    def record_finished(self, job: Job, seconds: float) -> None:
        self._pending_load[_get_job_group(job)] -= self._compute_load(job)
        for group in (_get_job_group(job), job.probe):
            self._totals[group][0] += seconds
            self._totals[group][1] += _count_work_units(job)

    def estimate_remaining_s(
        self, running: Iterable[tuple[Job, float, float]] = ()
    ) -> float | None:
        """Return the remaining seconds, or None if no convergence run has been observed yet.

        Args:
            running: The job, elapsed seconds and completed fraction of each active run.
        """
        pending = self._pending_load.copy()
        unit_seconds: dict[Hashable, float] = {}
        reserved_cores = 0
        for job, seconds, fraction in running:
            reserved_cores += get_resource_request(job, self._machine).cores
            pending[_get_job_group(job)] -= fraction * self._compute_load(job)
            if job.probe == "convergence" and fraction > 0.05:
                done = fraction * _count_work_units(job)
                unit_seconds[_get_job_group(job)] = unit_seconds[job.probe] = seconds / done
        unit_seconds |= {group: seconds / work for group, (seconds, work) in self._totals.items()}
        if "convergence" not in unit_seconds and any(key[0] == "convergence" for key in pending):
            return None
        remaining_s = sum(
            load * unit_seconds.get(key, unit_seconds.get(key[0], DEFAULT_RUN_S))
            for key, load in pending.items()
        )
        # Runs that share a GPU each count all of its cores.
        return max(0.0, remaining_s) / max(1, reserved_cores / self._machine.cores)

    def _compute_load(self, job: Job) -> float:
        """Return the work units of `job`, times the fraction of the cores that it reserves."""
        cores = max(1, get_resource_request(job, self._machine).cores)
        return _count_work_units(job) * cores / self._machine.cores


def _get_job_group(job: Job) -> tuple[Hashable, ...]:
    settings = job.settings
    return job.probe, settings.model, settings.precision, settings.ranks, settings.optimizer.name


def _count_work_units(job: Job) -> float:
    return job.settings.steps * job.settings.tokens_per_step if job.probe == "convergence" else 1


class ProgressBar:
    def __init__(self, console: Console, machine: Machine) -> None:
        self.finished_count = 0
        self.console, self._estimator = console, RemainingTimeEstimator(machine)
        self._total_count = 0
        self._start_time = self._last_draw_time = time.monotonic()
        self._bar = Progress(
            BarColumn(bar_width=24),
            TextColumn("{task.description}", markup=False),
            console=console,
            auto_refresh=False,
            transient=True,
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task(_PREPARING, total=1.0)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._bar.stop()

    def set_pending_jobs(self, jobs: list[Job]) -> None:
        self._estimator.set_pending_jobs(jobs)
        self._total_count = self.finished_count + len(jobs)

    def record_finished(self, run: RunHandle) -> None:
        self.finished_count += 1
        self._estimator.record_finished(run.job, run.elapsed_s)

    def draw(self, running: Sequence[RunHandle]) -> None:
        now = time.monotonic()
        interval = DRAW_INTERVAL_S if self.console.is_terminal else LOG_INTERVAL_S
        if now - self._last_draw_time < interval:
            return
        self._last_draw_time, elapsed = now, now - self._start_time
        remaining_s = self._estimator.estimate_remaining_s(
            (run.job, run.elapsed_s, run.fraction) for run in running
        )
        text = (
            f"{self.finished_count}/{self._total_count} runs in {timedelta(seconds=round(elapsed))}"
        )
        if remaining_s is not None:
            text += f", about {timedelta(seconds=round(remaining_s))} left"
        if self.console.is_terminal:
            completed = 0.0 if remaining_s is None else elapsed / (elapsed + remaining_s)
            self._bar.update(self._task, description=text, completed=completed, refresh=True)
        else:
            self.console.print(text)
