"""`nexus-bench run --against`: the leader, and the follower that runs the base revision."""

from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

from rich.console import Console

from nexus_bench.analysis.regression.checks import compare_studies
from nexus_bench.analysis.study import load_study
from nexus_bench.api.running import PreparedSweep
from nexus_bench.cli.reporting import run_gate, run_report
from nexus_bench.errors import ExitCode
from nexus_bench.records.io import lock_directory
from nexus_bench.records.ownership import COMPARISON_OUTPUTS, RUN_OUTPUTS
from nexus_bench.runner.executors.local import LocalExecutor
from nexus_bench.runner.revision_comparison import BaseRevision, Follower, require_checkout_imports
from nexus_bench.runner.store import RecordStore
from nexus_bench.runner.sweep import run_sweep
from nexus_bench.runner.tracking import export_to_trackers
from nexus_bench.spec.builtin_matrices import locate_matrix
from nexus_bench.spec.matrix import MAX_ROUNDS, Matrix


def run_against(sweep: PreparedSweep, ref: str, source: str, overrides: Sequence[str]) -> int:
    """Run the working tree and the revision `ref`, compare them and return the exit code.

    `source` and `overrides` are the command's MATRIX and --set, which the revision reads itself.
    """
    path = locate_matrix(source)
    revision = BaseRevision(ref, path if path == Path(source) else source, sweep.code_dependencies)
    directory, base = sweep.directory, sweep.directory / "base"
    local = LocalExecutor(sweep.context.machine, is_lockstep=True)
    console = Console(stderr=True, highlight=False)

    def run_both_revisions(matrix: Matrix, assignments: Sequence[str]) -> None:
        store = RecordStore(directory, sweep.context)
        with revision.launch_follower(base, assignments, store.invocation_id) as leader:
            run_sweep(matrix, store, executor, console, leader)

    with (
        lock_directory(directory, RUN_OUTPUTS + COMPARISON_OUTPUTS),
        export_to_trackers(local, sweep.matrix.trackers, directory, console) as executor,
    ):
        run_both_revisions(sweep.matrix, overrides)
        if compare_studies(load_study([base]), load_study([directory])).needs_more_rounds:
            round_count = min(MAX_ROUNDS, 3 * max(cell.rounds for cell in sweep.matrix.cells))
            console.print(
                f"A step time is undecided. Retiming both revisions in {round_count} rounds."
            )
            cells = [replace(cell, rounds=round_count) for cell in sweep.matrix.cells]
            run_both_revisions(
                replace(sweep.matrix, cells=cells), [*overrides, f"rounds={round_count}"]
            )
        report_exit_code = run_report([directory], directory)
        return run_gate(base, directory, directory) or report_exit_code


def run_as_follower(sweep: PreparedSweep, descriptor: int) -> int:
    """Run as the base revision, connected to the leader by `descriptor`."""
    require_checkout_imports(sweep.code_dependencies)
    follower = Follower(Connection(descriptor))
    # Only the leader draws a progress bar.
    console = Console(stderr=True, highlight=False, force_terminal=False)
    with lock_directory(sweep.directory):
        store = RecordStore(sweep.directory, sweep.context, follower.invocation_id)
        executor = LocalExecutor(sweep.context.machine, follower.is_lockstep)
        run_sweep(sweep.matrix, store, executor, console, follower)
    return ExitCode.DONE
