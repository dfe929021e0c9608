"""`nexus-bench history`."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from nexus_bench.errors import InputError
from nexus_bench.history.commits import find_commits_without, list_commits
from nexus_bench.history.measuring import HistoryRun
from nexus_bench.history.store import STORE_OUTPUTS, HistoryStore
from nexus_bench.history.sweeps import CommitSweeper
from nexus_bench.records.io import lock_directory
from nexus_bench.report.history import HISTORY_OUTPUTS, print_history, write_history
from nexus_bench.runner.repository import Repository
from nexus_bench.spec.builtin_matrices import list_builtin_matrices


def run_history(
    matrix: str,
    revisions: str,
    output_directory: Path | None,
    overrides: Sequence[str],
    reuse_untracked: bool,
    bisect: bool,
) -> int:
    """Measure `matrix` over the range `revisions`, write the history and return the exit code."""
    path = Path(matrix)
    is_builtin = not path.is_file() and matrix.removesuffix(".yaml") in list_builtin_matrices()
    # The working tree need not have the matrix, or its directory.
    repository = Repository(next(p for p in path.absolute().parents if p.is_dir()), "history")
    commits = list_commits(repository, revisions, bisect)
    source, gaps = matrix, {}
    if not is_builtin:
        file = repository.get_relative_path(path)
        source, reason = file.as_posix(), f"{file} is not in this commit."
        gaps = dict.fromkeys(find_commits_without(repository, file, commits), reason)
        if len(gaps) == len(commits):
            raise InputError(
                f"history: no commit of {revisions} has {file}. Each commit runs its own copy of "
                "the matrix, so check the name, or commit the file."
            )

    directory = output_directory or Path("results", f"{path.stem}-history")
    console = Console(stderr=True, highlight=False, force_terminal=False)
    with (
        lock_directory(directory, HISTORY_OUTPUTS + STORE_OUTPUTS),
        tempfile.TemporaryDirectory(prefix="nexus-bench-") as scratch,
    ):
        store = HistoryStore(directory, [source, *overrides])
        sweeper = CommitSweeper(
            repository, source, overrides, reuse_untracked, Path(scratch), console
        )
        history = HistoryRun(commits, gaps, sweeper, store, console).measure_commits(bisect)
        write_history(history, directory)
    console = Console(highlight=False)
    print_history(history, console)
    console.out(f"History: {directory / HISTORY_OUTPUTS[0]}")
    return history.exit_code
