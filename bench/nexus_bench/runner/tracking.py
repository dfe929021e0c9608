"""Exports a result directory to experiment trackers, during a sweep or after it.

Each export is a process that reads the directory, so a tracker's client can neither raise an
exception in the sweep nor block it. During a sweep, such a process exists only while no timed run
is active or waiting to start.
"""

import math
import os
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from multiprocessing import Pipe
from pathlib import Path
from shlex import quote
from typing import Final

import psutil
from rich.console import Console

from nexus_bench.harness.job import Job
from nexus_bench.process_tree import kill_process_tree
from nexus_bench.redaction import redact_secrets
from nexus_bench.runner.executors import Executor, FinishedRuns, JobFilter, PollCallback, RunHandle
from nexus_bench.spec.trackers import TRACKERS
from nexus_bench.text import escape_unprintable, format_count

TIMEOUT_S: Final = 30.0  # for a tracker to accept one run
MAX_PAUSE_S: Final = 60.0  # for all of a sweep's waits between its batches of runs
MAX_FINAL_WAIT_S: Final = 300.0  # for the export after a sweep's report
EXPORT_INTERVAL_S: Final = 30.0  # between background exports, each of which reads every record
_WAIT_INTERVAL_S: Final = 0.05
_MAX_ERROR_LENGTH: Final = 500


class _ExportProcess:
    """One export to one tracker. `error` is set if it fails or makes no progress in `timeout_s`."""

    def __init__(
        self, tracker: str, directory: Path, output_directory: Path, timeout_s: float
    ) -> None:
        self.run_count, self.error = 0, ""
        self._timeout_s, self._deadline = timeout_s, math.inf  # until it has read the records
        self._pipe, child_end = Pipe()
        command = [sys.executable, "-P", "-m", "nexus_bench.report.trackers", tracker]
        import_path = os.pathsep.join(map(os.path.abspath, sys.path))
        with child_end:
            self._process = subprocess.Popen(
                [*command, str(directory), str(output_directory), str(child_end.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[child_end.fileno()],
                env={**TRACKERS[tracker].environment, **os.environ, "PYTHONPATH": import_path},
                start_new_session=True,  # only the runner receives Ctrl-C
            )

    def poll(self) -> bool:
        """Read its messages, and return whether it has finished or failed."""
        exit_code = self._process.poll()
        with suppress(EOFError):
            while self._pipe.poll():
                if isinstance(message := self._pipe.recv(), str):
                    self.error = message
                    return True
                self.run_count, self._deadline = message, time.monotonic() + self._timeout_s
        if exit_code:
            self.error = f"its process ended with exit code {exit_code}"
        elif exit_code is None and time.monotonic() > self._deadline:
            self.error = f"no response in {self._timeout_s:g} s"
        return exit_code is not None or bool(self.error)

    def close(self) -> None:
        if self._process.poll() is None:
            kill_process_tree(psutil.Process(self._process.pid))
            self._process.wait()
        self._pipe.close()


class DirectoryExporter:
    """Exports `directory` to all `trackers` concurrently, and prints each failure to `console`.

    Args:
        trackers: Keys of `TRACKERS`.
        directory: The result directory.
        console: Where to print messages for the user.
        output_directory: Where TensorBoard's files go. By default, `directory`.
        timeout_s: How long a tracker may take to accept one run. By default, `TIMEOUT_S`.
    """

    def __init__(
        self,
        trackers: Sequence[str],
        directory: Path,
        console: Console,
        output_directory: Path | None = None,
        timeout_s: float | None = None,
    ) -> None:
        self._trackers, self._directory, self._console = trackers, directory, console
        # A quiet console drops progress messages, and a failure must still be shown.
        self._error_console = Console(stderr=True, highlight=False) if console.quiet else console
        self._output_directory = output_directory or directory
        self._timeout_s = timeout_s or TIMEOUT_S
        self._active: dict[str, _ExportProcess] = {}
        self._outdated = set(trackers)
        self._failed: set[str] = set()
        self._run_counts: dict[str, int] = {}
        self._next_start_time = -math.inf

    def mark_outdated(self) -> None:
        """Note that the directory has a new record."""
        self._outdated.update(self._trackers)

    def export_in_background(self) -> None:
        """Collect the exports that have ended, and start new ones if they are due."""
        self._collect_ended()
        if not self._active and time.monotonic() >= self._next_start_time:
            self._start_outdated()

    def flush(self, max_wait_s: float) -> None:
        """Update the trackers that have not failed, and kill the exports after `max_wait_s`."""
        deadline = time.monotonic() + max_wait_s
        with closing(self):
            while (self._active or self._outdated - self._failed) and time.monotonic() < deadline:
                self._start_outdated()
                time.sleep(_WAIT_INTERVAL_S)
                self._collect_ended()

    def finish(self, max_wait_s: float = MAX_FINAL_WAIT_S) -> bool:
        """Flush, with another attempt at each tracker that failed. Return whether all succeeded."""
        self._outdated |= self._failed
        self._failed.clear()
        self.flush(max_wait_s)
        for tracker in sorted(self._outdated - self._failed):
            self._failed.add(tracker)
            self._error_console.out(f"The export to {tracker} did not finish in {max_wait_s:g} s.")
        for tracker in self._trackers:
            if tracker not in self._failed:
                runs = format_count(self._run_counts[tracker], "run")
                self._console.out(f"Exported {runs} to {tracker}.")
        if self._failed:
            options = " ".join(f"--to {tracker}" for tracker in sorted(self._failed))
            command = f"nexus-bench export {quote(str(self._directory))} {options}"
            self._error_console.out(escape_unprintable(f"To export the results later: {command}"))
        return not self._failed

    def close(self) -> None:
        """Kill the active exports. A later export completes them."""
        while self._active:
            tracker, process = self._active.popitem()
            process.close()
            self._outdated.add(tracker)

    def _start_outdated(self) -> None:
        for tracker in self._outdated - self._failed - self._active.keys():
            self._outdated.remove(tracker)
            self._next_start_time = time.monotonic() + EXPORT_INTERVAL_S
            self._active[tracker] = _ExportProcess(
                tracker, self._directory, self._output_directory, self._timeout_s
            )

    def _collect_ended(self) -> None:
        for tracker, process in list(self._active.items()):
            if not process.poll():
                continue
            self._active.pop(tracker).close()
            self._run_counts[tracker] = process.run_count
            if process.error:
                self._failed.add(tracker)
                cause = escape_unprintable(redact_secrets(process.error))[:_MAX_ERROR_LENGTH]
                self._error_console.out(f"The export to {tracker} failed: {cause}")


class _ExportingExecutor:
    """Wraps an executor, and exports results while its untimed jobs run and after the last one."""

    def __init__(self, executor: Executor, exporter: DirectoryExporter) -> None:
        self.machine = executor.machine
        self._executor, self._exporter = executor, exporter
        self._remaining_pause_s = MAX_PAUSE_S

    def run_jobs(
        self, jobs: Iterable[Job], should_run: JobFilter, on_poll: PollCallback
    ) -> FinishedRuns:
        jobs = list(jobs)
        timed_jobs = {job for job in jobs if job.needs_idle_device}
        has_results = False

        def export_on_poll(running: Sequence[RunHandle]) -> None:
            on_poll(running)
            is_untimed = running and not any(run.job.needs_idle_device for run in running)
            if has_results and is_untimed and not any(map(should_run, timed_jobs)):
                self._exporter.export_in_background()

        with closing(self._executor.run_jobs(jobs, should_run, export_on_poll)) as finished:
            for run, outcome in finished:
                yield run, outcome  # the caller stores the record
                if outcome is None:
                    continue
                timed_jobs.discard(run.job)
                if not run.job.trial:
                    self._exporter.mark_outdated()
                    has_results |= not run.job.needs_idle_device
        if has_results:  # the next jobs may be timed, so no export may outlive this call
            start_time = time.monotonic()
            self._exporter.flush(self._remaining_pause_s)
            self._remaining_pause_s -= time.monotonic() - start_time


@contextmanager
def export_to_trackers(
    executor: Executor, trackers: Sequence[str], directory: Path, console: Console
) -> Iterator[Executor]:
    """Yield an executor that exports results as they arrive, and export the rest on exit.

    Args:
        executor: Runs the jobs.
        trackers: Keys of `TRACKERS`.
        directory: The result directory in which the caller stores the records.
        console: Where to print messages for the user.
    """
    with closing(DirectoryExporter(trackers, directory, console)) as exporter:
        yield _ExportingExecutor(executor, exporter)
        exporter.finish()
