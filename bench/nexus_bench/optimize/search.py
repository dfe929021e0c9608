"""Runs the four stages within a time limit, and always ends with an answer."""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from rich.console import Console

from nexus_bench.analysis.intervals import Estimate
from nexus_bench.analysis.recommendation import Recommendation, is_timed
from nexus_bench.analysis.study import load_study
from nexus_bench.errors import InputError, RunnerError, format_suggestion
from nexus_bench.optimize.algorithm import DEFAULT_TUNING, AlgorithmSearch, Candidate, Selection
from nexus_bench.optimize.baseline import (
    estimate_confirmation_seconds,
    find_baseline,
    get_default_budget,
    require_time,
    select_peak_method,
    time_baseline,
)
from nexus_bench.optimize.confirmation import Confirmation, Confirmed
from nexus_bench.optimize.evaluator import Evaluator
from nexus_bench.optimize.execution import find_fastest_execution
from nexus_bench.optimize.feasibility import BudgetFitter
from nexus_bench.optimize.outputs import (
    ANSWER_OUTPUTS,
    RecipeRecommendation,
    StopCause,
    read_recommendation,
    write_recipe_files,
    write_recommendation,
)
from nexus_bench.optimize.space import RecipeSpace, format_recipe
from nexus_bench.records.io import lock_directory, read_manifest, write_manifest
from nexus_bench.records.manifest import Objective
from nexus_bench.records.ownership import MANIFEST, RUN_OUTPUTS
from nexus_bench.report.exporters.files import write_report
from nexus_bench.report.formatting import format_quantity
from nexus_bench.runner.executors import (
    ExecutorOptions,
    TimeLimitError,
    check_resources,
    open_executor,
    select_executor,
)
from nexus_bench.runner.machine import detect_machine, refresh_software
from nexus_bench.runner.planning.preflight import check_plugins
from nexus_bench.runner.planning.sequence_length import fit_default_seq_len
from nexus_bench.runner.planning.task_inference import infer_tasks
from nexus_bench.runner.preparation import clear_workload_cache
from nexus_bench.runner.processes.client import get_fork_server
from nexus_bench.runner.progress import show_preparation
from nexus_bench.runner.provenance import RunContext, format_command, get_git_commit
from nexus_bench.runner.store import RecordStore
from nexus_bench.runner.tracking import DirectoryExporter
from nexus_bench.spec.matrix import Matrix, create_matrix
from nexus_bench.spec.python_values import format_overrides
from nexus_bench.spec.sources import MatrixSource, get_source_stem, load_source
from nexus_bench.spec.trackers import require_tracker_extras
from nexus_bench.text import escape_unprintable
from nexus_bench.workloads.digests import compute_digest

_MAX_RESERVED_FRACTION = 2 / 3  # of the time that is left after the baseline, for confirmation


def optimize_recipe(
    matrix: MatrixSource | None = None,
    *,
    overrides: Sequence[str] = (),
    objective: Objective = "time_to_target",
    budget: str | int | None = None,
    time_limit_s: float | None = None,
    reuse_untracked: bool = False,
    output_directory: Path | None = None,
    executor: str = "local",
    sbatch_options: str | Sequence[str] = (),
    console: Console | None = None,
) -> RecipeRecommendation | None:
    """Search for the best recipe, and write it with its report to `output_directory`.

    At the time limit or on KeyboardInterrupt, the answer is the best recipe confirmed so far, or
    else the baseline. The same call resumes the search.

    Args:
        matrix: A matrix file, a built-in matrix or a dict, which fixes or limits settings.
        overrides: Assignments of the form KEY=VALUE, as given to --set.
        objective: What to optimize.
        budget: The memory of one rank, in bytes or as "6GiB". By default, most of the device's.
        time_limit_s: The seconds after which runs are stopped.
        reuse_untracked: Whether to reuse results whose plug-ins had untracked inputs.
        output_directory: By default, `get_default_directory(matrix)`.
        executor: Where to run: a key of `EXECUTORS`.
        sbatch_options: For "slurm", options of sbatch, such as "--partition=gpu --time=4:00:00".
        console: Where to print progress. By default, the standard error stream.

    Returns:
        The answer, or None in a process that only served another's search, as under torchrun.

    Raises:
        InputError: If the input is invalid, no recipe fits `budget`, the baseline cannot finish
            within the time limit, or `objective` cannot be scored.
        RunnerError: If the baseline fails.
    """
    start_time = time.monotonic()
    if objective not in get_args(Objective):
        hint = format_suggestion(objective, get_args(Objective))
        raise InputError(f'--objective "{objective}" is unknown. {hint}')
    executor = select_executor(executor, sbatch_options)
    console = console or Console(stderr=True, highlight=False)
    overrides = format_overrides(overrides, budget)
    with show_preparation(console):
        loaded = _load_matrix(matrix, overrides, console)
        check_resources(executor, sbatch_options, loaded)
        preflight = check_plugins(fit_default_seq_len(infer_tasks(loaded)), detect_machine())
    loaded = preflight.matrix
    if loaded.tuning:
        loaded.tuning.check_space([cell.settings for cell in loaded.cells])
    command = f"{format_command('optimize', matrix, overrides)} --objective {objective}"
    directory = output_directory or get_default_directory(matrix)
    input_paths = [*preflight.code_dependencies.files, *preflight.input_paths]
    deadline = start_time + (time_limit_s or math.inf)
    options = ExecutorOptions(directory, sbatch_options, reuse_untracked, deadline)
    with open_executor(executor, loaded, input_paths, console, options) as opened:
        if opened is None:
            return None
        space = RecipeSpace(loaded, opened.machine)
        with lock_directory(directory, RUN_OUTPUTS + ANSWER_OUTPUTS):
            commit = get_git_commit(loaded.directory)
            context = RunContext(opened.machine, command, commit, reuse_untracked)
            store = RecordStore(directory, context)
            evaluator = Evaluator(store, opened, console, rejects_contention=is_timed(objective))
            limit = loaded.budget or get_default_budget(space.listed[0], opened.machine)
            search = _Search(loaded, BudgetFitter(space, evaluator, limit), objective, start_time)
            recommendation = search.run(time_limit_s or math.inf)
            write_recommendation(directory, recommendation)
            write_report(load_study([directory]), directory)
            if recommendation.stopped_by != "interrupt":
                DirectoryExporter(loaded.trackers, directory, console).finish()
            return recommendation


def get_default_directory(matrix: MatrixSource | None) -> Path:
    """Return the output directory of a search without --out."""
    return Path("results", f"{get_source_stem(matrix)}-optimize" if matrix else "optimize")


def _load_matrix(source: MatrixSource | None, overrides: Sequence[str], console: Console) -> Matrix:
    clear_workload_cache()
    refresh_software()
    if source is None:
        matrix = create_matrix(overrides, "Recipe search")
    else:
        matrix = load_source(source, overrides)
    require_tracker_extras(matrix.trackers)
    if matrix.claims:
        console.out("optimize does not evaluate the matrix's claims. nexus-bench run does.")
    cells = [cell for cell in matrix.cells if not cell.for_claim]
    if any(cell.settings.estimate for cell in cells):
        raise InputError(
            "estimate=true gives no time and no loss, so no objective can be scored. Remove it, or "
            "use nexus-bench estimate --budget."
        )
    return replace(matrix, cells=cells, claims=[])


def _summarize_ratio(decision: Recommendation | None) -> dict[str, Any]:
    """Return the fields `ratio`, `low`, `high` and `run_time_ratio` of the answer."""
    is_baseline = decision is None or decision.cell.baseline is decision.cell
    ratio = decision.ratio if decision and not is_baseline else Estimate(1)
    interval = (ratio and ratio.interval) or (math.inf, math.inf)
    low, high = (end if math.isfinite(end) else None for end in interval)
    run_ratio = decision and decision.run_time_ratio
    return {"ratio": ratio and ratio.value, "low": low, "high": high, "run_time_ratio": run_ratio}


class _Search:
    """One invocation of the search. Its stages replay whatever the store already holds."""

    def __init__(
        self, matrix: Matrix, fitter: BudgetFitter, objective: Objective, start_time: float
    ) -> None:
        self._fitter, self._evaluator = fitter, fitter.evaluator
        self._objective, self._start_time = objective, start_time
        self._tuning = matrix.tuning if "tune" in matrix.explicit_keys else DEFAULT_TUNING
        self._confirmation = Confirmation(matrix, fitter.evaluator, objective, fitter.budget)
        self._stopped_by: StopCause | None = None
        self._confirmed: Confirmed | None = None
        context = fitter.evaluator.store.context
        self._key = compute_digest(
            [(s.to_dict(), context.collect_dependencies(s)) for s in fitter.space.listed],
            [
                objective,
                fitter.budget,
                matrix.seeds,
                fitter.space.free_settings,
                repr(self._tuning),
            ],
        )

    def run(self, time_limit_s: float) -> RecipeRecommendation:
        """Run the stages, write recipe.py, best.yaml and the manifest, and return the answer."""
        evaluator, directory = self._evaluator, self._evaluator.store.directory
        previous = read_recommendation(directory, self._key)
        has_answer = previous and previous.is_confirmed and (directory / MANIFEST).exists()
        manifest = read_manifest(directory) if has_answer else None
        budget = format_quantity("bytes", self._fitter.budget)
        self._print(f"Stage 1 of 4, feasibility: a budget of {budget} per rank")
        settings = find_baseline(self._fitter)
        self._fitter = select_peak_method(self._fitter, settings)
        timed = time_baseline(settings, evaluator, self._objective)
        self._print(f"  baseline: {format_recipe(settings)}")
        self._selection = Selection(Candidate(settings), [])
        deadline, now = self._start_time + time_limit_s, time.monotonic()
        cell = self._confirmation.template.cells[0]
        reserved_s = estimate_confirmation_seconds(timed, cell)
        if not has_answer:
            require_time(timed, cell, now - self._start_time, time_limit_s)
        try:
            evaluator.deadline = deadline - min(
                reserved_s, _MAX_RESERVED_FRACTION * (deadline - now)
            )
            with self._handle_time_limit():
                self._select()
            evaluator.deadline = deadline
            with self._handle_time_limit():
                self._confirm()
        except KeyboardInterrupt:
            self._stopped_by = "interrupt"
            get_fork_server().close()  # it may be in the middle of a request
        evaluator.deadline = math.inf
        search_seconds = time.monotonic() - self._start_time
        search_seconds += previous.search_seconds if previous else 0
        if previous and manifest and not (self._confirmed and self._confirmed.decision):
            write_manifest(directory, manifest)
            decision = next(iter(load_study([directory]).recommendations), None)
            if decision and decision.cell.label == previous.label:
                status = {"stopped_by": self._stopped_by, "search_seconds": search_seconds}
                return previous.model_copy(update=status | _summarize_ratio(decision))
        return self._write_answer(search_seconds)

    @contextlib.contextmanager
    def _handle_time_limit(self) -> Iterator[None]:
        try:
            yield
        except TimeLimitError:
            self._stopped_by = "time limit"
            self._print("  stopped, to end within --time-limit")

    def _select(self) -> None:
        baseline = self._selection.baseline
        self._print("Stage 2 of 4, execution")
        if self._objective == "memory":
            execution = self._fitter.minimize_peak(baseline.settings) or baseline.settings
        else:
            execution = find_fastest_execution(baseline.settings, self._fitter)
        self._selection = Selection(baseline, [Candidate(execution)])
        self._print(f"  best so far: {format_recipe(execution)}")
        self._print("Stage 3 of 4, algorithm")
        search = AlgorithmSearch(
            baseline.settings, execution, self._fitter, self._objective, self._tuning
        )
        for phase, selection in search.run():
            self._selection = selection
            self._print(f"  best after {phase}: {format_recipe(selection.finalists[0].settings)}")

    def _confirm(self) -> None:
        self._print("Stage 4 of 4, confirmation")
        for confirmed in self._confirmation.run(self._selection):
            decision, previous = confirmed.decision, self._confirmed and self._confirmed.decision
            self._confirmed = confirmed
            if decision and not (previous and previous.cell.label == decision.cell.label):
                self._print(f"  best confirmed: {decision.cell.label}")

    def _write_answer(self, search_seconds: float) -> RecipeRecommendation:
        baseline = self._selection.baseline
        confirmed = self._confirmed
        matrix = (
            confirmed.matrix if confirmed else self._confirmation.create_baseline_matrix(baseline)
        )
        # The report loads this study too, so both give the same answer.
        study = self._confirmation.publish(matrix)
        decision = next(iter(study.recommendations), None)
        results = decision.cell if decision else study.cells[0]
        if confirmed and not decision and results.failures:
            failure = results.failures[0]
            raise RunnerError(f"the baseline, {results.label}: {failure.status}: {failure.reason}")
        winner = next(cell for cell in matrix.cells if cell.label == results.label)
        steps = decision.steps if decision else results.steps
        write_recipe_files(self._evaluator.store.directory, matrix, winner, steps)
        return RecipeRecommendation(
            label=results.label,
            settings=winner.settings.with_steps(steps).to_dict(),
            steps=steps,
            objective=self._objective,
            **_summarize_ratio(decision),
            peak_bytes=results.memory.peak_bytes
            if results.memory
            else self._evaluator.measure_peak(baseline.settings),
            budget=self._fitter.budget,
            val_loss=decision.val_loss if decision else None,
            baseline=matrix.cells[0].label,
            baseline_steps=baseline.settings.steps,
            is_confirmed=bool(confirmed and decision),
            stopped_by=self._stopped_by,
            search_seconds=search_seconds,
            search_key=self._key,
        )

    def _print(self, message: str) -> None:
        minutes, seconds = divmod(round(time.monotonic() - self._start_time), 60)
        self._evaluator.console.out(escape_unprintable(f"{minutes:3}:{seconds:02} {message}"))
