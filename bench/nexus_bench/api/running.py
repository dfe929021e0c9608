"""`run_matrix`."""

import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from rich.console import Console

from nexus_bench.api.invocation import MaybeNone, start_invocation, warn_if_incomplete
from nexus_bench.api.results import Results, report_results
from nexus_bench.errors import InputError
from nexus_bench.harness.preflight.results import CodeDependencies
from nexus_bench.optimize.evaluator import Evaluator
from nexus_bench.optimize.feasibility import add_fitting_cells
from nexus_bench.records.io import lock_directory, write_record
from nexus_bench.records.record import Record
from nexus_bench.runner.executors import (
    Executor,
    ExecutorOptions,
    TimeLimitError,
    check_resources,
    open_executor,
    select_executor,
)
from nexus_bench.runner.machine import detect_machine, refresh_software
from nexus_bench.runner.planning.pilot import read_reusable_records, resize_from_pilot
from nexus_bench.runner.planning.preflight import check_plugins
from nexus_bench.runner.planning.sequence_length import fit_default_seq_len
from nexus_bench.runner.planning.task_inference import infer_tasks
from nexus_bench.runner.preparation import clear_workload_cache
from nexus_bench.runner.progress import show_preparation
from nexus_bench.runner.provenance import RunContext, format_command, get_git_commit
from nexus_bench.runner.store import RecordStore
from nexus_bench.runner.sweep import run_sweep
from nexus_bench.runner.tracking import export_to_trackers
from nexus_bench.spec.builtin_matrices import locate_matrix
from nexus_bench.spec.matrix import Matrix
from nexus_bench.spec.python_values import Overrides, format_overrides
from nexus_bench.spec.sources import MatrixSource, get_source_stem, load_source
from nexus_bench.spec.trackers import require_tracker_extras
from nexus_bench.text import format_count


def run_matrix(
    matrix: MatrixSource,
    *,
    output_directory: str | os.PathLike[str] | None = None,
    overrides: Overrides = (),
    budget: str | int | None = None,
    time_limit_s: float | None = None,
    executor: str = "local",
    sbatch_options: str | Sequence[str] = (),
    pilot: str | os.PathLike[str] | None = None,
    estimate: bool = False,
    reuse_untracked: bool = False,
    quiet: bool = False,
) -> Results | MaybeNone:
    """Measure a matrix, as `nexus-bench run` does, and write its report.

    Runs whose results are in the output directory are not repeated. A cell that fails does not stop
    the others: its rows give its status and reason, and the call issues an
    `IncompleteResultsWarning`, as it does at the time limit.

    Args:
        matrix: A YAML file, the name of a built-in matrix, or a dict with a file's keys.
        output_directory: By default `results/NAME`, from the file's name or the dict's `name`.
        overrides: Changes to the matrix, such as `{"steps": 50, "optimizer.lr": 1e-3}`, or the
            strings of `--set`.
        budget: The memory of one rank, in bytes or as "80GiB". Cells that need more are skipped.
        time_limit_s: The seconds after which the runs are stopped. The same call resumes them.
        executor: "local", "slurm", or "ray" for the cluster at RAY_ADDRESS. torchrun is detected.
        sbatch_options: For "slurm", options of sbatch, such as "--partition=gpu --time=4:00:00".
        pilot: The output directory of a pilot run. The claims are then evaluated on fresh seeds,
            with the sample sizes that it implies.
        estimate: Whether to only estimate memory and communication, as `nexus-bench estimate` does.
        reuse_untracked: Whether to reuse results whose plug-ins had untracked inputs.
        quiet: Whether to print no progress.

    Returns:
        The results. Under torchrun, every rank but the first returns None.

    Raises:
        InputError: If the input is invalid. No run has started.
        RunnerError: If the sweep cannot continue. Finished runs are kept.
        OSError: If a file cannot be written. Finished runs are kept.
    """
    with start_invocation(time_limit_s, quiet) as console:
        deadline = time.monotonic() + (time_limit_s or math.inf)
        executor = select_executor(executor, sbatch_options)
        with show_preparation(console):
            sweep = prepare_sweep(
                matrix,
                None if output_directory is None else Path(output_directory),
                format_overrides(overrides, budget),
                pilot=None if pilot is None else Path(pilot),
                estimate=estimate,
                reuse_untracked=reuse_untracked,
                check_matrix=partial(check_resources, executor, sbatch_options),
            )
        options = ExecutorOptions(sweep.directory, sbatch_options, reuse_untracked, deadline)
        with open_executor(executor, sweep.matrix, sweep.input_paths, console, options) as opened:
            if opened is None:
                return None
            results = _run_and_report(sweep, opened, console, deadline)
    warn_if_incomplete(results)
    return results


@dataclass(frozen=True)
class PreparedSweep:
    """A validated matrix, with inspected plug-ins, and the context of its runs."""

    matrix: Matrix
    directory: Path
    context: RunContext
    is_estimate: bool
    pilot_records: list[Record]  # those that the sweep can reuse
    code_dependencies: CodeDependencies
    input_paths: list[Path]  # the modules and files that its plug-ins use


def prepare_sweep(
    source: MatrixSource,
    directory: Path | None,
    overrides: Sequence[str],
    *,
    pilot: Path | None = None,
    estimate: bool = False,
    reuse_untracked: bool = False,
    check_matrix: Callable[[Matrix], None] = lambda _: None,
) -> PreparedSweep:
    """Validate the arguments of `run_matrix`, and write nothing.

    `check_matrix` runs before any model or data is loaded, which can take minutes.
    """
    clear_workload_cache()
    refresh_software()
    matrix = load_source(source, overrides)
    require_tracker_extras(matrix.trackers)
    if estimate:
        cells = [replace(c, settings=c.settings.replace(estimate=True)) for c in matrix.cells]
        matrix = replace(matrix, cells=cells)
    check_matrix(matrix)
    matrix = fit_default_seq_len(infer_tasks(matrix))
    suffix = "-estimate" if estimate else "-final" if pilot else ""
    directory = directory or Path("results", get_source_stem(source) + suffix)
    pilot_records = list(read_reusable_records(pilot)) if pilot else []
    if pilot:
        if pilot.resolve() == directory.resolve():
            raise InputError(f"{pilot}: holds the pilot's results. Choose another --out.")
        matrix = resize_from_pilot(matrix, pilot)
    preflight = check_plugins(matrix, detect_machine())
    matrix, code = preflight.matrix, preflight.code_dependencies
    if matrix.tuning:
        matrix.tuning.check_space([cell.settings for cell in matrix.cells])
    command = format_command("estimate" if estimate else "run", source, overrides, pilot)
    is_dict = isinstance(source, Mapping)
    commit = get_git_commit(Path() if is_dict else locate_matrix(str(source)).parent)
    context = RunContext(detect_machine(), command, commit, reuse_untracked)
    input_paths = [*code.files, *preflight.input_paths]
    return PreparedSweep(matrix, directory, context, estimate, pilot_records, code, input_paths)


def _run_and_report(
    sweep: PreparedSweep, executor: Executor, console: Console, deadline: float
) -> Results:
    matrix, directory = sweep.matrix, sweep.directory
    with (
        lock_directory(directory),
        export_to_trackers(executor, matrix.trackers, directory, console) as executor,
    ):
        for record in sweep.pilot_records:
            write_record(directory, record)
        store = RecordStore(directory, replace(sweep.context, machine=executor.machine))
        try:
            run_count = run_sweep(matrix, store, executor, console, deadline=deadline)
            if sweep.is_estimate and matrix.budget:
                matrix = add_fitting_cells(matrix, Evaluator(store, executor, console, deadline))
                run_count += run_sweep(matrix, store, executor, console, deadline=deadline)
        except TimeLimitError:
            return replace(report_results([directory], directory), stopped_by="time limit")
        console.print(
            f"{format_count(run_count, 'run')} finished." if run_count else "No run was missing."
        )
        return report_results([directory], directory)
