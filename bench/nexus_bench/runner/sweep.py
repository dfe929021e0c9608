"""The sweep loop: plan, run the ready jobs, store their records, and repeat until done."""

import math
import time
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing

from rich.console import Console

from nexus_bench.harness.job import Job
from nexus_bench.records.io import write_manifest
from nexus_bench.records.record import FAILURES
from nexus_bench.runner.dependencies.runtime import UNTRACKED
from nexus_bench.runner.executors import Executor, RunHandle, TimeLimitError
from nexus_bench.runner.interleaving import SweepEvent, interleave_sweeps
from nexus_bench.runner.planning.plan import build_plan
from nexus_bench.runner.progress import ProgressBar
from nexus_bench.runner.revision_comparison import Interleaver
from nexus_bench.runner.run_state import list_checkpoint_directories
from nexus_bench.runner.store import RecordStore
from nexus_bench.spec.matrix import Matrix
from nexus_bench.text import escape_unprintable, format_count

MAX_NAMES_SHOWN = 10


def run_sweep(
    matrix: Matrix,
    store: RecordStore,
    executor: Executor,
    console: Console,
    interleaver: Interleaver | None = None,
    deadline: float = math.inf,
) -> int:
    """Run all missing jobs of `matrix`, and return how many ran.

    Args:
        matrix: The cells to measure.
        store: The records so far. The caller must hold the lock on its directory.
        executor: Runs the jobs.
        console: Where to print progress and failures.
        interleaver: With --against, the connection to the other revision's sweep.
        deadline: The value of `time.monotonic` at which to end the active runs.

    Raises:
        TimeLimitError: If a run is active at `deadline`.
    """
    with (
        ProgressBar(console, executor.machine) as progress,
        closing(iter_sweep(matrix, store, executor, progress, interleaver, deadline)) as events,
    ):
        if interleaver:
            interleaver.interleave_sweep(events)
        else:
            interleave_sweeps(events)
        return progress.finished_count


def iter_sweep(
    matrix: Matrix,
    store: RecordStore,
    executor: Executor,
    progress: ProgressBar,
    interleaver: Interleaver | None = None,
    deadline: float = math.inf,
) -> Generator[SweepEvent, None, None]:
    """Do the work of `run_sweep`, and yield when a timed run pauses or finishes."""
    explained: set[str] = set()
    while True:
        plan = build_plan(matrix, store, force_retiming=interleaver is not None)
        write_manifest(store.directory, plan.manifest)
        if not plan.ready_jobs:
            store.delete_unneeded_state()
            if kept := list_checkpoint_directories(store.directory):
                progress.console.out(
                    f"Kept the checkpoints of {format_count(len(kept), 'unfinished run')} in "
                    f"{store.directory}/.checkpoints-*. Delete those that you will not resume."
                )
            return
        if explanation := explain_repeats(plan.ready_jobs + plan.later_jobs, store, explained):
            progress.console.out(explanation)
        progress.set_pending_jobs(plan.ready_jobs + plan.later_jobs)
        labels = {job: plan.labels[job] for job in plan.ready_jobs}
        yield from _iter_job_events(labels, store, executor, progress, deadline, interleaver)


def run_jobs(
    labels: Mapping[Job, str],
    store: RecordStore,
    executor: Executor,
    progress: ProgressBar,
    deadline: float = math.inf,
) -> None:
    """Run the keys of `labels` in order, store their records, and print each failure's label.

    The other arguments and the exception are those of `run_sweep`.
    """
    list(_iter_job_events(labels, store, executor, progress, deadline, None))


def _iter_job_events(
    labels: Mapping[Job, str],
    store: RecordStore,
    executor: Executor,
    progress: ProgressBar,
    deadline: float,
    interleaver: Interleaver | None,
) -> Generator[SweepEvent, None, None]:
    """Do the work of `run_jobs`, and yield when a timed run pauses or finishes."""

    def on_poll(running: Sequence[RunHandle]) -> None:
        progress.draw(running)
        if running and time.monotonic() > deadline:
            raise TimeLimitError
        if interleaver:
            interleaver.check_peer()

    jobs = map(store.attach_run_state, labels)
    with closing(executor.run_jobs(jobs, store.should_run, on_poll)) as finished:
        for run, outcome in finished:
            if outcome is None:
                yield SweepEvent.RUN_PAUSED
                continue
            store.add_record(run.job, outcome, run.elapsed_s, run.log, run.instance_id)
            progress.record_finished(run)
            if outcome.status in FAILURES:
                log = f" (see {store.get_log_path(run.job)})" if run.log else ""
                message = f"{labels[run.job]}: {outcome.status}: {outcome.reason}{log}"
                progress.console.out(escape_unprintable(message))
            if run.job.probe == "throughput":
                yield SweepEvent.RUN_FINISHED


def explain_repeats(jobs: Sequence[Job], store: RecordStore, explained: set[str]) -> str:
    """Return a message that names why stored results of `jobs` are not reused, or else "".

    Args:
        jobs: The runs that are missing.
        store: The records so far.
        explained: The dependencies that earlier messages named. This call adds to them.
    """
    causes = [names for job in jobs if (names := store.list_changed_dependencies(job))]
    names = set().union(*causes) - explained
    if not names:
        return ""
    explained |= names
    untracked = sorted(name.removeprefix(UNTRACKED) for name in names if name.startswith(UNTRACKED))
    changed = sorted(name for name in names if not name.startswith(UNTRACKED))
    message = f"Repeating {format_count(len(causes), 'run')}."
    if changed:
        omitted = changed[MAX_NAMES_SHOWN:]
        listed = ", ".join(changed[:MAX_NAMES_SHOWN]) + f" and {len(omitted)} more" * bool(omitted)
        message += f" Changed: {listed}."
    if untracked and not store.context.reuse_untracked:
        message += (
            f" A plug-in has inputs that cannot be tracked: {', '.join(untracked)}. "
            "If they are unchanged, --reuse-untracked keeps its results."
        )
    return escape_unprintable(message)
