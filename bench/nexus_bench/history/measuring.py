"""The loop of `nexus-bench history`: select a commit, measure it, and analyze again."""

import secrets
from contextlib import closing
from itertools import chain, islice

from rich.console import Console

from nexus_bench.analysis.history.changes import analyze_series
from nexus_bench.analysis.history.result import Commit, History
from nexus_bench.analysis.history.schedule import select_endpoint, select_next_commit
from nexus_bench.analysis.history.series import collect_series
from nexus_bench.analysis.study import Study, load_study
from nexus_bench.errors import InputError, RunnerError
from nexus_bench.history.store import HistoryStore
from nexus_bench.history.sweeps import BrokenCommitError, CommitSweeper
from nexus_bench.redaction import anonymize_text, redact_secrets
from nexus_bench.runner.interleaving import interleave_sweeps
from nexus_bench.text import escape_unprintable

_MAX_RESTARTS = 3


class HistoryRun:
    """Measures the `commits` that `store` lacks.

    Args:
        commits: The range, oldest first.
        gaps: Why the commits at these positions cannot be measured.
        sweeper: Runs the matrix at a commit.
        store: The measurements so far.
        console: Where to print progress.
    """

    def __init__(
        self,
        commits: list[Commit],
        gaps: dict[int, str],
        sweeper: CommitSweeper,
        store: HistoryStore,
        console: Console,
    ) -> None:
        self._commits, self._gaps = commits, dict(gaps)
        self._sweeper, self._store, self._console = sweeper, store, console
        self._broken: set[int] = set()  # the gaps that were found by running their commits
        self._restart_count = 0
        if store.has_other_command:
            self._print_message("MATRIX or --set has changed. The commits are measured again.")
        stored = store.list_commits()
        loaded = {i: store.load_measurement(c.id) for i, c in enumerate(commits) if c.id in stored}
        # Like `run`, a later invocation retries what failed.
        self._measurements = {i: result for i, result in loaded.items() if result.is_complete}

    def measure_commits(self, bisect: bool) -> History:
        """Measure every commit or, with `bisect`, those that locate the changes.

        Raises:
            InputError: If no commit can be measured.
        """
        while True:
            measured = self._measurements
            done = measured.keys() | self._gaps.keys()
            unmeasured = [i for i in range(len(self._commits)) if i not in done]
            selected = next(iter(unmeasured), None)
            if bisect:
                selected = select_endpoint(unmeasured, measured.keys(), self._broken)
            if selected is None:
                history = self._analyze_measurements()
                # Contention would only recur now.
                attempts = {i: m.attempt_count for i, m in measured.items() if not m.is_contended}
                selected = select_next_commit(
                    history.trends, attempts, unmeasured, history.thresholds
                )
                if selected is None:
                    return history
            self._measure_commit(selected)

    def _analyze_measurements(self) -> History:
        measurements, setup = self._measurements, self._store.setup
        if not measurements:
            last = len(self._commits) - 1
            raise InputError(
                f"history: no commit can be measured. At {self._commits[last].short_id}: "
                f"{self._gaps[last]}"
            )
        # As in the gate, a later commit cannot loosen the thresholds.
        thresholds = measurements[min(measurements)].study.manifests[0].gate
        trends = analyze_series(collect_series(measurements, setup.step_times), thresholds)
        return History(self._commits, measurements, self._gaps, trends, thresholds, setup.reference)

    def _measure_commit(self, position: int) -> None:
        """Add the commit at `position` to the measurements or gaps, or replace the reference."""
        commit, store = self._commits[position], self._store
        action = "Timing again" if position in self._measurements else "Measuring"
        count = f"{position + 1}/{len(self._commits)}"
        self._print_message(f"{action} {count}: {commit.short_id} {commit.subject}")
        setup = store.setup
        try:
            study, reference = self._run_sweeps(commit.id, setup.reference or commit.id)
        except BrokenCommitError as error:
            if error.commit == commit.id:
                self._measurements.pop(position, None)
                self._broken.add(position)
                self._gaps[position] = anonymize_text(str(error))
                self._print_message(f"No results: {error}")
            elif isinstance(error.__cause__, InputError):
                self._replace_reference(f"The reference commit no longer runs ({error})", "")
                # The newest commit is the one that a shallow clone keeps longest.
                if (newest := len(self._commits) - 1) not in self._gaps:
                    self._measure_commit(newest)
            else:
                raise _build_reference_error(str(error)) from None
            return
        if not setup.reference:
            store.set_reference(commit.id)
        elif _has_times(study) and not _has_times(reference) and commit.id != setup.reference:
            failures = (f for cell in reference.cells for f in cell.failures if f.is_unfinished)
            if setup.step_times and (failure := next(failures, None)):
                raise _build_reference_error(f"a run failed ({failure.status}: {failure.reason})")
            self._replace_reference("The reference commit has no step time", commit.id)
            return
        store.save_measurement(commit.id, study, reference)
        if self._measurements and store.setup.digest != setup.digest:
            self._discard_measurements("The hardware, a package or untracked data has changed")
        self._measurements[position] = store.load_measurement(commit.id)

    def _run_sweeps(self, commit: str, reference: str) -> tuple[Study, Study]:
        """Run the sweeps of `commit` and `reference`, with their timed runs interleaved."""
        store, start_sweep = self._store, self._sweeper.start_sweep
        store.delete_cached_times()
        invocation_id = secrets.token_hex(4)
        with (
            closing(start_sweep(commit, store.commit_cache, invocation_id)) as runs,
            closing(start_sweep(reference, store.reference_cache, invocation_id)) as reference_runs,
        ):
            first_event = list(islice(runs, 1))  # the untimed runs precede it
            if commit == reference:
                store.share_untimed_records()
            interleave_sweeps(chain(first_event, runs), reference_runs)
        studies = load_study([store.commit_cache]), load_study([store.reference_cache])
        for name, study in zip((commit, reference), studies, strict=True):
            if not any(cell.results for cell in study.cells):
                status, reason, _ = study.cells[0].failures[0]
                raise BrokenCommitError(name, f"no cell ran ({status}: {reason})")
        return studies

    def _replace_reference(self, cause: str, commit: str) -> None:
        self._store.set_reference(commit)
        self._discard_measurements(cause)

    def _discard_measurements(self, cause: str) -> None:
        self._measurements = {}
        self._restart_count += 1
        if self._restart_count > _MAX_RESTARTS:
            raise RunnerError(
                f"the reference commit's results keep changing. {cause}. "
                "Check that the data is seeded and that nothing modifies it"
            )
        self._print_message(f"{cause}. The commits are measured again.")

    def _print_message(self, message: str) -> None:
        self._console.out(escape_unprintable(redact_secrets(message)))


def _build_reference_error(reason: str) -> RunnerError:
    """Return the error for a failure that may be transient, and so must discard no measurement."""
    return RunnerError(f"at the reference commit, {reason}. If it recurs, choose another --out")


def _has_times(study: Study) -> bool:
    return any(cell.timings for cell in study.cells)
