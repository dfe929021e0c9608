"""The driver's side of the queue: adds the tasks, requeues interrupted ones, and reads results.

All tasks of a stage are queued at once, so the workers finish it even if the driver is killed. The
next command then records their results.
"""

import contextlib
import itertools
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from nexus_bench.harness.input_tracking.journal import append_to_journal, read_journal
from nexus_bench.harness.job import Job
from nexus_bench.records.record import FAILURES, Outcome
from nexus_bench.runner.executors import POLL_INTERVAL_S, FinishedRuns, JobFilter, PollCallback
from nexus_bench.runner.executors.slurm.nodes import Allocation, NodeGroup
from nexus_bench.runner.executors.slurm.pool import WorkerPool
from nexus_bench.runner.executors.slurm.spool import Claim, Spool, Task, TaskResult
from nexus_bench.runner.machine import Machine
from nexus_bench.runner.preparation import get_input_digests
from nexus_bench.runner.run_state import is_resumable
from nexus_bench.workloads.digests import compute_digest

MAX_ATTEMPTS = 4  # of one run, from one checkpoint
_NO_PROGRESS_REASON = (
    f"its Slurm job ended {MAX_ATTEMPTS} times before the run finished or saved a checkpoint. "
    "Raise --time or --mem in --sbatch, or lower `save_interval`"
)


@dataclass(eq=False)
class _SlurmRun:
    job: Job
    key: str
    allocation: Allocation
    fraction: float = 0.0
    log: str = ""
    elapsed_s: float = 0.0
    instance_id: str = ""
    queue_path: Path = Path()
    interruption_count: int = 0  # since `checkpoint_names` last changed
    checkpoint_names: frozenset[str] = frozenset()


def _count_tasks(runs: dict[str, _SlurmRun]) -> Counter[Allocation]:
    return Counter(run.allocation for run in runs.values())


class SlurmExecutor:
    def __init__(
        self,
        machine: Machine,
        group: NodeGroup,
        spool: Spool,
        pool: WorkerPool,
        reuse_untracked: bool,
    ) -> None:
        self.machine = machine
        self._group, self._spool, self._pool = group, spool, pool
        self._reuse_untracked = reuse_untracked
        self._indices = itertools.count()

    def run_jobs(
        self, jobs: Iterable[Job], should_run: JobFilter, on_poll: PollCallback
    ) -> FinishedRuns:
        runs = {run.key: run for run in map(self._create_run, filter(should_run, jobs))}
        finished = self._adopt_results(runs.values())
        try:
            for run in runs.values():
                if run.key not in finished:
                    self._enqueue_run(run)
            self._pool.announce_tasks(_count_tasks(runs))
            while runs:
                # A claim that is listed before the query belongs to a job that the query shows.
                claims = [claim for claim in self._spool.list_claims() if claim.key in runs]
                is_refreshed = self._pool.refresh_statuses()
                if finished := finished or self._list_finished_keys(runs):
                    for key in finished:
                        yield from self._finish_run(runs.pop(key))
                    self._withdraw_dropped_runs(runs, should_run)
                    finished = []
                for claim in claims:
                    if claim.key not in runs:
                        self._spool.get_claim_path(claim).unlink()
                    elif is_refreshed:
                        self._check_claim(claim, runs[claim.key])
                if is_refreshed and runs:
                    busy = {
                        claim.job_id for claim in self._spool.list_claims() if claim.key in runs
                    }
                    self._pool.scale_to(_count_tasks(runs), busy)
                # The time limit applies only while a run is active, so a waiting one counts.
                active = [runs[claim.key] for claim in claims if claim.key in runs]
                on_poll(active or list(runs.values())[:1])
                time.sleep(POLL_INTERVAL_S if runs else 0)
        finally:
            for run in runs.values():
                if run.queue_path.name:
                    run.queue_path.unlink(missing_ok=True)
            if runs:
                self._pool.cancel_jobs()
            for claim in self._spool.list_claims():
                self._spool.get_claim_path(claim).unlink()

    def _create_run(self, job: Job) -> _SlurmRun:
        assert job.checkpoint_directory is not None  # its name has the key of the run's record
        key = compute_digest(job.checkpoint_directory.name, bool(job.model_directory))
        return _SlurmRun(job, key, self._group.get_allocation(job))

    def _adopt_results(self, runs: Iterable[_SlurmRun]) -> list[str]:
        """Return the keys of the valid results that an earlier command left, and delete others.

        A timed round counts only if it is complete, because its runs are compared with each other.
        """
        runs, keys = list(runs), set(self._spool.list_result_keys())
        valid = {run for run in runs if run.key in keys and self._is_result_valid(run)}
        rounds = {
            run.job.round for run in runs if run.job.probe == "throughput" and run not in valid
        }
        valid -= {run for run in valid if run.job.probe == "throughput" and run.job.round in rounds}
        for run in runs:
            if run.key in keys and run not in valid:
                self._spool.delete_result(run.key)
        return [run.key for run in runs if run in valid]

    def _is_result_valid(self, run: _SlurmRun) -> bool:
        result, journal = self._spool.read_result(run.key), run.job.input_journal
        if result is None or result.outcome.status in FAILURES:
            return False
        if run.allocation.is_exclusive:
            self._pool.timed_hostlist = self._pool.timed_hostlist or result.hostlist
            if self._pool.timed_hostlist != result.hostlist:
                return False
        return not journal or is_resumable(
            result.accesses, read_journal(journal), self._reuse_untracked
        )

    def _enqueue_run(self, run: _SlurmRun) -> None:
        settings = run.job.settings
        ranks_per_node = self._group.count_ranks_per_node(settings)
        task = Task(run.key, run.job, ranks_per_node, get_input_digests(settings))
        run.queue_path = self._spool.add_task(next(self._indices), run.allocation, task)

    def _list_finished_keys(self, runs: dict[str, _SlurmRun]) -> list[str]:
        """List them in the order of `runs`, which drift correction reads from the records."""
        keys = set(self._spool.list_result_keys())
        return [key for key in runs if key in keys]

    def _finish_run(self, run: _SlurmRun) -> FinishedRuns:
        result = self._spool.read_result(run.key) or TaskResult(
            outcome=Outcome(status="failed", reason="its result file is damaged")
        )
        run.elapsed_s, run.log = result.elapsed_s, result.log
        run.instance_id = f"{self.machine.instance_id} {result.hostlist}"
        if run.job.input_journal:
            append_to_journal(run.job.input_journal, "node", result.accesses)
        if run.allocation.is_exclusive:
            self._pool.timed_hostlist = self._pool.timed_hostlist or result.hostlist
        yield run, result.outcome
        self._spool.delete_result(run.key)  # the caller has stored its record
        self._spool.get_path("progress", run.key).unlink(missing_ok=True)

    def _withdraw_dropped_runs(self, runs: dict[str, _SlurmRun], should_run: JobFilter) -> None:
        for run in [
            run for run in runs.values() if run.queue_path.name and not should_run(run.job)
        ]:
            with contextlib.suppress(FileNotFoundError):  # it has started
                run.queue_path.unlink()
                del runs[run.key]

    def _check_claim(self, claim: Claim, run: _SlurmRun) -> None:
        """Read the progress of `run`, or requeue it if its job has ended."""
        if self._pool.is_alive(claim):
            with contextlib.suppress(OSError):
                progress = self._spool.get_path("progress", run.key).read_text()
                run.fraction, run.elapsed_s = map(float, progress.split())
            return
        assert run.job.checkpoint_directory is not None
        names = frozenset(
            path.name for path in run.job.checkpoint_directory.glob("[0-9]*-step-*[0-9]")
        )
        run.interruption_count = run.interruption_count + 1 if names == run.checkpoint_names else 0
        run.checkpoint_names = names
        if run.interruption_count < MAX_ATTEMPTS:
            self._spool.get_claim_path(claim).rename(run.queue_path)
        else:
            outcome = Outcome(status="failed", reason=_NO_PROGRESS_REASON)
            self._spool.write_result(run.key, TaskResult(outcome=outcome, elapsed_s=run.elapsed_s))
