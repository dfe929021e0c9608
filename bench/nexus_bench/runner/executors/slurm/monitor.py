"""Polls the states of a sweep's jobs, and decides whether a pending job is worth waiting for."""

import math
import time
from collections.abc import Mapping

from rich.console import Console

from nexus_bench.errors import InputError, RunnerError
from nexus_bench.runner.executors import POLL_INTERVAL_S, TimeLimitError
from nexus_bench.runner.executors.slurm import commands
from nexus_bench.runner.executors.slurm.nodes import Allocation
from nexus_bench.text import escape_unprintable

MIN_QUERY_INTERVAL_S, MAX_QUERY_INTERVAL_S = 1, 30
MAX_OUTAGE_S = 600  # of the controller, during which the jobs continue
WAIT_MESSAGE_DELAY_S = 10


class PendingTimeoutError(TimeLimitError, RunnerError):
    """The deadline passed with all jobs pending. Before a first result, it ends the command."""


class JobMonitor:
    """Queries the jobs named `job_name`, at intervals that grow with the time since a reset.

    Args:
        job_name: The name of the sweep's jobs.
        console: Where to print why the jobs are pending.
        deadline: The value of `time.monotonic` at which to stop waiting for pending jobs.
    """

    def __init__(self, job_name: str, console: Console, deadline: float) -> None:
        self.job_name, self.console, self._deadline = job_name, console, deadline
        self.statuses: dict[str, commands.JobStatus] = {}  # by job ID
        self._outage_start = self._wait_start = math.inf
        self._reported_reasons: set[str] = set()
        self.reset_interval()

    def reset_interval(self) -> None:
        """Make a query due now, and the following ones soon."""
        self._reset_time = self._next_query_time = time.monotonic()

    def refresh_statuses(self) -> bool:
        """Update `statuses`. Return False if no query is due, or the controller does not respond.

        Raises:
            SlurmError: If it has not responded for `MAX_OUTAGE_S`.
        """
        now = time.monotonic()
        if now < self._next_query_time:
            return False
        interval_s = max(MIN_QUERY_INTERVAL_S, (now - self._reset_time) / 10)
        self._next_query_time = now + min(interval_s, MAX_QUERY_INTERVAL_S)
        if now < self._deadline:
            self._next_query_time = min(self._next_query_time, self._deadline)
        try:
            self.statuses = commands.list_jobs(self.job_name)
        except commands.SlurmError:
            self._outage_start = min(self._outage_start, now)
            if now - self._outage_start > MAX_OUTAGE_S:
                raise
            return False
        self._outage_start = math.inf
        return True

    def check_pending_jobs(self, allocations: Mapping[str, Allocation], has_started: bool) -> None:
        """Print the reason for a long wait.

        Args:
            allocations: The request of each job to check, by an ID that is in `statuses`.
            has_started: Whether a worker of the sweep has started.

        Raises:
            InputError: If Slurm will never start one of the jobs.
            PendingTimeoutError: If all are pending at the deadline.
        """
        statuses = [self.statuses[job_id] for job_id in allocations]
        for status, allocation in zip(statuses, allocations.values(), strict=True):
            if status.can_never_start(has_started):
                raise InputError(
                    f"Slurm cannot start a job on {allocation.describe()}: {status.reason}. "
                    "Check --sbatch."
                )
        if not statuses or not all(status.is_pending for status in statuses):
            self._wait_start = math.inf
            return
        now, reason = time.monotonic(), statuses[0].reason
        if now >= self._deadline:
            raise PendingTimeoutError(f"--time-limit ended the wait in Slurm's queue ({reason})")
        self._wait_start = min(self._wait_start, now)
        if now - self._wait_start > WAIT_MESSAGE_DELAY_S:
            self.report_wait(reason)

    def report_wait(self, reason: str) -> None:
        """Print that the sweep waits for `reason`, unless that was printed before."""
        if reason not in self._reported_reasons:
            self._reported_reasons.add(reason)
            self.console.out(escape_unprintable(f"Waiting in Slurm's queue ({reason})."))


def wait_for_jobs_to_end(job_name: str, timeout_s: float) -> bool:
    """Return whether no job that is named `job_name` runs any more within `timeout_s`."""
    start_time = time.monotonic()
    while not all(status.is_pending for status in commands.list_jobs(job_name).values()):
        if (elapsed_s := time.monotonic() - start_time) > timeout_s:
            return False
        time.sleep(max(POLL_INTERVAL_S, elapsed_s / 4))
    return True
