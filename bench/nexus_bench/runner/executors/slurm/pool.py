"""Keeps as many Slurm jobs submitted as the queued tasks can use, within the cap."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace
from functools import partial

from nexus_bench.errors import RunnerError
from nexus_bench.runner.executors.slurm import commands
from nexus_bench.runner.executors.slurm.monitor import MAX_OUTAGE_S, JobMonitor
from nexus_bench.runner.executors.slurm.nodes import Allocation, NodeGroup
from nexus_bench.runner.executors.slurm.spool import Claim, Spool
from nexus_bench.runner.executors.slurm.worker import serve_tasks
from nexus_bench.runner.machine import Machine
from nexus_bench.text import escape_unprintable

MAX_FAILED_STARTS = 3  # in succession, while no worker runs
MAX_REJECTED_NODES = 16
SUBMIT_RETRY_INTERVAL_S = 60


class NodeMismatchError(RunnerError):
    """No more nodes are like the one that was inspected."""


class WorkerPool:
    """The jobs of `monitor`, each of which serves the tasks of one allocation."""

    def __init__(
        self, monitor: JobMonitor, group: NodeGroup, machine: Machine, spool: Spool
    ) -> None:
        self.timed_hostlist: str | None = None  # the nodes of this command's first timed run
        self._monitor, self._group, self._machine, self._spool = monitor, group, machine, spool
        self._allocations: dict[str, Allocation] = {}  # by job ID
        self._validated_allocations: set[Allocation] = set()
        self._rejected_nodes: list[str] = []
        self._failed_start_count = 0
        self._submit_retry_time, self._submit_failure_start = -math.inf, math.inf

    def announce_tasks(self, task_counts: Counter[Allocation]) -> None:
        """Make a query due, unless the running jobs are all that the new tasks can use."""
        statuses = self._get_own_statuses()
        running = {self._allocations[job] for job in statuses if not statuses[job].is_pending}
        can_grow = self._count_shortages(task_counts) and self._count_free_slots()
        if can_grow or task_counts.keys() - running:
            self._monitor.reset_interval()

    def refresh_statuses(self) -> bool:
        """Query the jobs' states if that is due, and return whether they are current.

        Raises:
            InputError: If Slurm will never start a job.
            RunnerError: If the jobs keep failing, or an outage has lasted too long.
        """
        if not self._monitor.refresh_statuses():
            return False
        self._exclude_rejected_nodes()
        started = set(self._spool.list_names("started"))
        self._remove_ended_jobs(started)
        self._monitor.check_pending_jobs(self._allocations, has_started=bool(started))
        is_timed_job_pending = any(
            status.is_pending and self._allocations[job].is_exclusive
            for job, status in self._get_own_statuses().items()
        )
        hostlist = self.timed_hostlist
        if is_timed_job_pending and hostlist and commands.has_failed_node(hostlist):
            raise RunnerError(
                "a node of the timed runs is down or drained. Run the command again to "
                "continue on others"
            )
        return True

    def is_alive(self, claim: Claim) -> bool:
        """Return whether Slurm reports that the processes that hold `claim` may be running."""
        status = self._monitor.statuses.get(claim.job_id)
        if status is None or status.is_pending:
            return False
        return status.state == "COMPLETING" or status.restart_count == claim.restart_count

    def scale_to(self, task_counts: Counter[Allocation], busy_job_ids: Container[str]) -> None:
        """Submit the jobs that the tasks lack, and cancel idle jobs that are in their way.

        Args:
            task_counts: The number of unfinished tasks of each allocation.
            busy_job_ids: The jobs that have claimed one of them.
        """
        allocations, shortages = self._allocations, self._count_shortages(task_counts)
        queued = task_counts - Counter(a for job, a in allocations.items() if job in busy_job_ids)
        is_blocked = shortages.total() > self._count_free_slots() or any(
            status.is_pending and status.reason != "None" and allocations[job] in queued
            for job, status in self._get_own_statuses().items()
        )
        idle = [job for job, a in allocations.items() if not (job in busy_job_ids or a in queued)]
        if idle and is_blocked:
            self.cancel_jobs(idle)
        for allocation, shortage in shortages.items():
            if size := min(shortage, self._count_free_slots()):
                self._submit_workers(allocation, size)

    def cancel_jobs(self, job_ids: Sequence[str] = ()) -> None:
        """Cancel `job_ids`, or else all jobs of the sweep. An idle job also ends by itself."""
        with contextlib.suppress(commands.SlurmError):
            commands.cancel_jobs(self._monitor.job_name, job_ids)
        for job_id in list(job_ids or self._allocations):
            del self._allocations[job_id]
        self._submit_retry_time = -math.inf

    def _get_own_statuses(self) -> dict[str, commands.JobStatus]:
        return {job: s for job, s in self._monitor.statuses.items() if job in self._allocations}

    def _count_shortages(self, task_counts: Counter[Allocation]) -> Counter[Allocation]:
        job_counts = Counter({a: 1 if a.is_exclusive else n for a, n in task_counts.items()})
        return job_counts - Counter(self._allocations.values())

    def _count_free_slots(self) -> int:
        """Return how many jobs may be submitted now."""
        if time.monotonic() < self._submit_retry_time:
            return 0
        return self._group.options.max_jobs - len(self._allocations)

    def _remove_ended_jobs(self, started: set[str]) -> None:
        """Forget the jobs that have ended, and cancel those that Slurm holds after a failure."""
        statuses = self._get_own_statuses()
        held = [job for job, status in statuses.items() if status.is_held_after_failure]
        ended = self._allocations.keys() - statuses.keys()
        if held:
            self.cancel_jobs(held)
        for job_id in ended:
            del self._allocations[job_id]
        failed = sorted(ended.union(held) - started)
        self._failed_start_count += bool(failed)
        if any(job in started and not status.is_pending for job, status in statuses.items()):
            self._failed_start_count = 0
        if failed and self._failed_start_count >= MAX_FAILED_STARTS:
            cause = statuses[held[0]].reason if held else self._spool.read_last_log_line(failed[0])
            raise RunnerError(
                "Slurm's jobs keep ending before their first run: "
                + (cause or "they were cancelled, or cannot write to the output directory")
            )

    def _submit_workers(self, allocation: Allocation, size: int) -> None:
        if allocation not in self._validated_allocations:  # a search adds its own allocations
            self._group.require_within_limits(allocation)
            self._validated_allocations.add(allocation)
        arguments = self._group.build_arguments(allocation) | {"job-name": self._monitor.job_name}
        if allocation.is_exclusive and self.timed_hostlist:
            arguments["nodelist"] = self.timed_hostlist
        worker = partial(serve_tasks, self._spool, allocation, self._machine)
        try:
            job_ids = commands.submit_array(self._spool.log_directory, arguments, size, worker)
        except commands.SlurmError as error:
            if size > 1:  # the user's limit on submitted jobs may be below the cap
                self._submit_workers(allocation, size // 2)
            else:
                self._handle_rejected_job(allocation, error)
        else:
            self._allocations |= dict.fromkeys(job_ids, allocation)
            self._submit_failure_start = math.inf

    def _handle_rejected_job(self, allocation: Allocation, error: commands.SlurmError) -> None:
        """Postpone the next submission, or raise RunnerError if the sweep cannot continue."""
        now = time.monotonic()
        self._submit_retry_time = now + SUBMIT_RETRY_INTERVAL_S
        if self._allocations:
            return
        self._submit_failure_start = min(self._submit_failure_start, now)
        if error.is_transient and now - self._submit_failure_start < MAX_OUTAGE_S:
            self._monitor.report_wait(str(error))
        elif self._rejected_nodes and not error.is_transient:
            raise self._build_mismatch_error() from None
        else:
            raise RunnerError(f"Slurm rejects a job on {allocation.describe()}: {error}") from None

    def _exclude_rejected_nodes(self) -> None:
        """Exclude the nodes that differ from the inspected one from later jobs."""
        nodes = [n for n in self._spool.list_names("rejected") if n not in self._rejected_nodes]
        for node in nodes:
            self._rejected_nodes.append(node)
            differences = self._spool.get_path("rejected", node).read_text()
            if "source" in differences.split(", "):
                raise RunnerError("Nexus's source changed during the sweep. Run the command again")
            self._monitor.console.out(
                escape_unprintable(f"Excluded {node}, which has other {differences}.")
            )
        if len(self._rejected_nodes) > MAX_REJECTED_NODES:
            raise self._build_mismatch_error()
        self._group = replace(self._group, excluded=(*self._group.excluded, *nodes))

    def _build_mismatch_error(self) -> NodeMismatchError:
        return NodeMismatchError(
            "too few nodes have the hardware and software that the sweep was planned for. "
            "Select one kind with --sbatch=--constraint=FEATURE, and run the command again"
        )
