"""The local executor: runs jobs concurrently on this machine while cores and GPUs are free."""

from collections import deque
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from multiprocessing.connection import wait
from typing import NamedTuple

from nexus_bench.harness.job import Job
from nexus_bench.records.record import FAILURES
from nexus_bench.runner.executors import POLL_INTERVAL_S, FinishedRuns, JobFilter, PollCallback
from nexus_bench.runner.machine import Machine, detect_machine
from nexus_bench.runner.preparation import get_corpus
from nexus_bench.runner.processes.active_run import ActiveRun, assign_local_ranks
from nexus_bench.runner.processes.client import get_fork_server
from nexus_bench.runner.resources import (
    Reservation,
    ResourceAllocator,
    ResourceRequest,
    get_resource_request,
)

_MAX_PAUSED_MEMORY_FRACTION = 0.25  # of the machine's, since two runs are then resident


def open_local_executor(*_: object) -> AbstractContextManager["LocalExecutor"]:
    """Return a context manager that yields the executor for this machine."""
    return nullcontext(LocalExecutor(detect_machine()))


class _QueuedJob(NamedTuple):
    job: Job
    exclusive_request: ResourceRequest | None  # None if it may share a GPU


class LocalExecutor:
    """Runs jobs on `machine`. With `is_lockstep`, timed runs on one CPU rank can pause."""

    def __init__(self, machine: Machine, is_lockstep: bool = False) -> None:
        self.machine, self._is_lockstep = machine, is_lockstep
        self._allocator = ResourceAllocator(machine)

    def run_jobs(
        self, jobs: Iterable[Job], should_run: JobFilter, on_poll: PollCallback
    ) -> FinishedRuns:
        server, machine = get_fork_server(), self.machine
        queue = deque(
            _QueuedJob(job, None if job.can_share_gpu else get_resource_request(job, machine))
            for job in jobs
        )
        running: dict[ActiveRun, Reservation] = {}
        ran_concurrently: set[ActiveRun] = set()  # on its GPU or, without one, on the machine
        try:
            while queue or running:
                while queue and (selected := self._pop_startable(queue, running.values())):
                    job, reservation = selected
                    if should_run(job):
                        job = self._allow_pauses(job)
                        ranks = assign_local_ranks(job, reservation.gpus)
                        run = ActiveRun(server, job, get_corpus(job.settings), ranks)
                        running[run] = reservation
                ran_concurrently.update(_list_concurrent_runs(running))
                if running:
                    wait([pipe for run in running for pipe in run.pipes], POLL_INTERVAL_S)
                for run in list(running):
                    outcome = run.poll()
                    if run.job.can_share_gpu and run.gpu_memory_fraction:
                        self._allocator.record_memory(run.job, run.gpu_memory_fraction)
                    if not outcome:
                        if run.is_paused:
                            yield run, None
                            run.resume()
                        continue
                    run.close()
                    has_gpu = bool(running.pop(run).gpus)
                    # On a shared GPU, a lack of memory also shows as an error of cuBLAS or cuDNN,
                    # and a slower run may reach its timeout.
                    retried_statuses = FAILURES if has_gpu else {"oom"}
                    if run in ran_concurrently and outcome.status in retried_statuses:
                        queue.appendleft(self._request_retry_alone(run.job))
                    else:
                        yield run, outcome
                    ran_concurrently.discard(run)
                on_poll(list(running))
        except BaseException:
            server.close()
            raise

    def _allow_pauses(self, job: Job) -> Job:
        if not self._is_lockstep or (job.settings.device, job.process_count) != ("cpu", 1):
            return job
        limit = int(_MAX_PAUSED_MEMORY_FRACTION * self.machine.memory_bytes)
        return replace(job, max_paused_bytes=limit)

    def _pop_startable(
        self, queue: deque[_QueuedJob], active: Collection[Reservation]
    ) -> tuple[Job, Reservation] | None:
        """Remove the next job that can start now, and return it with its reservation.

        A job that shares a GPU passes the untimed jobs that wait for an idle one. Otherwise the GPU
        would drain before the memory run of each cell.
        """
        for index, (job, request) in enumerate(queue):
            reservation = None
            if request is None:
                reservation = self._allocator.reserve_shared(job, active)
            elif index == 0:
                reservation = self._allocator.reserve_exclusive(request, active)
            if reservation:
                del queue[index]
                return job, reservation
            if job.can_share_gpu or job.needs_idle_device:
                break
        return None

    def _request_retry_alone(self, job: Job) -> _QueuedJob:
        if not job.can_share_gpu:
            return _QueuedJob(job, ResourceRequest(self.machine.cores))
        self._allocator.record_memory(job, 1)  # runs of its size stop sharing
        return _QueuedJob(job, get_resource_request(job, self.machine))


def _list_concurrent_runs(running: dict[ActiveRun, Reservation]) -> list[ActiveRun]:
    """List the runs that share their GPU with another run or, if they use none, the machine."""
    return [
        run
        for run, own in running.items()
        if any(other is not own and own.gpus in ([], other.gpus) for other in running.values())
    ]
