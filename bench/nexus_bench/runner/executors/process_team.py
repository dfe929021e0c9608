"""Runs one job at a time on processes that share a key-value store, and may span nodes."""

import itertools
import math
import pickle
import time
from multiprocessing.connection import wait
from typing import Any

from nexus_bench.harness.job import Job, RankAssignment
from nexus_bench.records.record import FAILURES, Outcome
from nexus_bench.runner.executors import POLL_INTERVAL_S, PollCallback
from nexus_bench.runner.preparation import get_corpus
from nexus_bench.runner.processes.active_run import ActiveRun
from nexus_bench.runner.processes.client import get_fork_server


class ProcessTeam:
    """One process's view of the team. Process 0 publishes the jobs, and the others serve them.

    The ranks of a job rendezvous at the TCPStore at MASTER_ADDR and MASTER_PORT.

    Args:
        store: A `torch.distributed.Store` or a `SpoolStore`, which all processes share.
        index: The index of this process.
        prefix: Of the team's keys in both stores.
        first_local_rank: The index of the GPU of this process's first rank.
    """

    def __init__(self, store: Any, index: int, prefix: str, first_local_rank: int = 0) -> None:
        self.index, self._store, self._first_local_rank = index, store, first_local_rank
        self._run_names = (f"{prefix}/{number}" for number in itertools.count())

    def run_job(
        self, job: Job, ranks_per_process: int, on_poll: PollCallback
    ) -> tuple[ActiveRun, Outcome]:
        """Run `job` on the first processes, and return its run with the logs of all ranks."""
        name = next(self._run_names)
        data_digest = get_corpus(job.settings).digest
        self._store.set(name, pickle.dumps((job, ranks_per_process, data_digest)))
        run = self._run_local_ranks(name, job, ranks_per_process, on_poll)
        indices = _list_process_indices(job, ranks_per_process)
        run.log = "".join(self._store.get(f"{name}/log/{index}").decode() for index in indices)
        return run, self._get_outcome(name)

    def serve_jobs(self) -> None:
        """Run this process's ranks of each published job, until `shutdown_workers`."""
        for name in self._run_names:
            while not self._store.check([name]):
                time.sleep(POLL_INTERVAL_S)
            if (published := pickle.loads(self._store.get(name))) is None:
                return
            job, ranks_per_process, data_digest = published
            if self.index not in _list_process_indices(job, ranks_per_process):
                continue
            if get_corpus(job.settings).digest == data_digest:
                self._run_local_ranks(name, job, ranks_per_process, on_poll=lambda running: None)
            else:
                self._reject_different_data(name, self.index * ranks_per_process)

    def _reject_different_data(self, name: str, rank: int) -> None:
        reason = (
            f"rank {rank}: its data differs from rank 0's. Give every node the same files, "
            "and the same versions of Python and its packages"
        )
        outcome = Outcome(status="failed", reason=reason)
        self._store.compare_set(f"{name}/outcome", "", pickle.dumps(outcome))
        self._store.set(f"{name}/log/{self.index}", "")

    def shutdown_workers(self) -> None:
        """Make `serve_jobs` return on all other processes."""
        self._store.set(next(self._run_names), pickle.dumps(None))

    def _get_outcome(self, name: str) -> Outcome:
        outcome: Outcome = pickle.loads(self._store.get(f"{name}/outcome"))
        return outcome

    def _run_local_ranks(
        self, name: str, job: Job, ranks_per_process: int, on_poll: PollCallback
    ) -> ActiveRun:
        """Run this process's ranks until the job has an outcome, which is any first failure.

        No worker is killed earlier, because the other ranks would then fail too.
        """
        ranks = range(job.process_count)[self.index * ranks_per_process :][:ranks_per_process]
        assignments = [
            RankAssignment(rank, local_rank, rendezvous=name)
            for local_rank, rank in enumerate(ranks, self._first_local_rank)
        ]
        run = ActiveRun(get_fork_server(), job, get_corpus(job.settings), assignments)
        done_keys = [f"{name}/done/{i}" for i in _list_process_indices(job, ranks_per_process)]
        local_outcome: Outcome | None = None
        try:
            while not self._store.check([f"{name}/outcome"]):
                wait([] if local_outcome else run.pipes, POLL_INTERVAL_S)
                if (
                    local_outcome is None
                    and (local_outcome := run.poll())
                    and local_outcome.status not in FAILURES
                ):
                    self._store.set(done_keys[self.index], "")
                if local_outcome and (
                    local_outcome.status in FAILURES
                    or (self.index == 0 and self._store.check(done_keys))
                ):
                    self._store.compare_set(f"{name}/outcome", "", pickle.dumps(local_outcome))
                on_poll([run])
            if local_outcome is None and self._get_outcome(name).status == "timeout":
                run.dump_stacks()  # for the log, since this rank may be the one that hangs
        finally:
            run.close()
        self._store.set(f"{name}/log/{self.index}", run.log)
        return run


def _list_process_indices(job: Job, ranks_per_process: int) -> range:
    return range(math.ceil(job.process_count / ranks_per_process))
