"""The torchrun executor: runs jobs on the processes of a torchrun launch, so a cell can span nodes.

Rank 0 plans the sweep, stores the records, and publishes one job at a time in torchrun's key-value
store. Each process forks a worker for its rank, so every run starts in fresh processes and a
failure affects only its cell.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pkgutil import resolve_name

from nexus_bench.harness.job import Job
from nexus_bench.runner.executors import FinishedRuns, JobFilter, PollCallback
from nexus_bench.runner.executors.process_team import ProcessTeam
from nexus_bench.runner.machine import detect_machine


@contextmanager
def open_torchrun_executor(*_: object) -> Iterator["TorchrunExecutor | None"]:
    """Yield the executor on rank 0. Other ranks run its jobs until it exits, then yield None."""
    executor = TorchrunExecutor()
    if executor.team.index > 0:
        executor.team.serve_jobs()
        yield None
        return
    try:
        yield executor
    finally:
        executor.team.shutdown_workers()


class TorchrunExecutor:
    def __init__(self) -> None:
        self.machine = detect_machine().span_nodes(
            int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
        )
        # The fork server is a separate process, so this import of torch does not reach a run.
        store = next(resolve_name("torch.distributed:rendezvous")("env://"))[0]
        prefix = f"nexus-bench/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
        self.team = ProcessTeam(
            store, int(os.environ["RANK"]), prefix, int(os.environ["LOCAL_RANK"])
        )

    def run_jobs(
        self, jobs: Iterable[Job], should_run: JobFilter, on_poll: PollCallback
    ) -> FinishedRuns:
        for job in filter(should_run, jobs):
            yield self.team.run_job(job, 1, on_poll)
