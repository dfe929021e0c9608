"""Runs the sweep of a commit, interleaved with the sweep of the reference commit.

A sweep is a generator that yields when a timed run pauses or finishes. It normally runs in this
process, whose fork server then imports torch once for all commits: only workers import the user's
code. If the repository holds code that this process or the server imports, each sweep is a follower
process, as under `--against`.
"""

import shutil
import sys
import tempfile
from collections.abc import Generator, Iterator, Sequence
from contextlib import chdir, closing, contextmanager
from pathlib import Path

from rich.console import Console

from nexus_bench.api.running import PreparedSweep, prepare_sweep
from nexus_bench.errors import InputError, RunnerError
from nexus_bench.harness.preflight.results import CodeDependencies
from nexus_bench.runner.executors.local import LocalExecutor
from nexus_bench.runner.interleaving import SweepEvent
from nexus_bench.runner.processes.client import call_in_worker, get_fork_server
from nexus_bench.runner.processes.preloading import list_imported_files
from nexus_bench.runner.progress import ProgressBar
from nexus_bench.runner.repository import Repository
from nexus_bench.runner.revision_comparison import CheckoutSweep, FollowerError, launch_follower
from nexus_bench.runner.store import RecordStore
from nexus_bench.runner.sweep import iter_sweep

SweepEvents = Generator[SweepEvent, None, None]


class BrokenCommitError(Exception):
    """The matrix of `commit` cannot run. The message says why, and has no temporary path."""

    def __init__(self, commit: str, reason: str) -> None:
        super().__init__(reason)
        self.commit = commit


class CommitSweeper:
    """Runs one matrix at any commit of `repository`.

    Args:
        repository: The user's repository.
        source: The matrix's path from the root, or the name of a built-in matrix.
        overrides: The assignments of `--set`.
        reuse_untracked: Whether to reuse results whose plug-ins had untracked inputs.
        scratch_directory: Where to put the checkouts.
        console: Where to print progress and failed runs.
    """

    def __init__(
        self,
        repository: Repository,
        source: str,
        overrides: Sequence[str],
        reuse_untracked: bool,
        scratch_directory: Path,
        console: Console,
    ) -> None:
        self._repository, self._source, self._overrides = repository, source, overrides
        self._scratch_directory, self._console = scratch_directory.resolve(), console
        self._reuse_untracked = reuse_untracked
        self._tracked_files = set(repository.list_tracked_files())
        self._package_files = repository.list_importable_packages()
        self._checked_out: dict[Path, str] = {}
        self._prepared: dict[Path, PreparedSweep | None] = {}

    def start_sweep(self, commit: str, output_directory: Path, invocation_id: str) -> SweepEvents:
        """Run the matrix at `commit`, and yield when a timed run pauses or finishes.

        Raises:
            BrokenCommitError: If the matrix or its code is invalid at `commit`.
            InputError: If every commit would run the same installed code.
        """
        # The path is the same for all commits, because a record may depend on it.
        checkout = self._scratch_directory / output_directory.name
        with self._attribute_errors(commit, checkout):
            self._check_out(commit, checkout)
            sweep = CheckoutSweep(
                checkout,
                self._repository.build_import_path(checkout, self._package_files),
                self._source,
                self._overrides,
                output_directory,
                invocation_id,
                self._reuse_untracked,
            )
            if checkout not in self._prepared:
                self._prepared[checkout] = self._prepare_sweep(sweep)
        prepared = self._prepared[checkout]
        dependencies = prepared.code_dependencies if prepared else CodeDependencies({}, {})
        self._repository.require_editable_install(dependencies)
        with self._attribute_errors(commit, checkout):
            self._repository.require_unchanged_extensions(commit, dependencies)
            if prepared is None or self._needs_follower():
                yield from self._run_follower(sweep)
            else:
                yield from self._run_in_process(sweep, prepared)

    def _check_out(self, commit: str, checkout: Path) -> None:
        if self._checked_out.get(checkout) != commit:
            self._checked_out.pop(checkout, None)
            self._prepared.pop(checkout, None)
            shutil.rmtree(checkout, ignore_errors=True)
            checkout.mkdir()
            self._repository.check_out(commit, checkout)
            self._checked_out[checkout] = commit

    def _needs_follower(self) -> bool:
        """Return whether this process or the fork server has imported the working tree's code."""
        preloaded = call_in_worker(f"{list_imported_files.__module__}:list_imported_files")
        return not self._tracked_files.isdisjoint(preloaded | list_imported_files())

    def _prepare_sweep(self, sweep: CheckoutSweep) -> PreparedSweep | None:
        """Validate the matrix. Return None if the working tree's code may have caused an error."""
        try:
            with _enter_checkout(sweep):
                return prepare_sweep(
                    sweep.source,
                    sweep.output_directory,
                    sweep.overrides,
                    reuse_untracked=sweep.reuse_untracked,
                )
        except (InputError, RunnerError):
            if self._needs_follower():
                return None
            raise

    def _run_in_process(self, sweep: CheckoutSweep, prepared: PreparedSweep) -> SweepEvents:
        self._repository.require_checkout_imports(prepared.code_dependencies)
        matrix, context = prepared.matrix, prepared.context
        store = RecordStore(sweep.output_directory, context, sweep.invocation_id)
        progress = ProgressBar(self._console, context.machine)
        executor = LocalExecutor(context.machine, is_lockstep=True)
        with closing(iter_sweep(matrix, store, executor, progress)) as events:
            while True:
                with _enter_checkout(sweep):
                    if (event := next(events, None)) is None:
                        return
                yield event

    def _run_follower(self, sweep: CheckoutSweep) -> SweepEvents:
        with tempfile.TemporaryFile() as log:
            try:
                with launch_follower(self._repository, sweep, log) as leader:
                    yield from leader.iter_peer_events()
            except FollowerError as error:
                log.seek(0)
                lines = log.read().decode(errors="replace").strip().splitlines()
                raise InputError(lines[-1] if lines else str(error)) from None

    @contextmanager
    def _attribute_errors(self, commit: str, checkout: Path) -> Iterator[None]:
        try:
            yield
        except (InputError, RunnerError) as error:
            reason = str(error)
            for directory in (checkout, self._repository.root):
                reason = reason.replace(f"{directory}/", "").replace(str(directory), ".")
            raise BrokenCommitError(commit, reason.removeprefix("history: ")) from error


@contextmanager
def _enter_checkout(sweep: CheckoutSweep) -> Iterator[None]:
    """Give this process, and so its new workers, the directory and import path of `sweep`."""
    get_fork_server()  # started in a checkout, it would offer that one's modules to the other
    original_path, sys.path = sys.path, list(sweep.import_path)
    try:
        with chdir(sweep.checkout):
            yield
    finally:
        sys.path = original_path
