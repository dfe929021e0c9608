"""Computes the manifest and the missing runs from a matrix and the records so far."""

from dataclasses import dataclass, replace
from typing import Any, get_args

from nexus_bench.harness.job import Job
from nexus_bench.records.manifest import CellEntry, CellRuns, Manifest
from nexus_bench.records.metrics import Measure
from nexus_bench.runner.jobs import CellJobs, create_cell_jobs
from nexus_bench.runner.machine import Machine
from nexus_bench.runner.planning.memory_budget import BudgetPlan, create_estimate_job, plan_budget
from nexus_bench.runner.planning.saved_models import SavedModels
from nexus_bench.runner.planning.scales import resolve_scales
from nexus_bench.runner.planning.timing_rounds import list_missing_timed_jobs
from nexus_bench.runner.preparation import count_steps, count_tokens_per_step, prepare_workload
from nexus_bench.runner.search.state import plan_searches
from nexus_bench.runner.store import RecordStore
from nexus_bench.spec.compatibility import get_skip_reason, resolve_device
from nexus_bench.spec.gpus import Gpu
from nexus_bench.spec.matrix import Matrix, MatrixCell
from nexus_bench.techniques.tasks import DEFAULT_TASK

_ESTIMATED_MEASURES: frozenset[Measure] = frozenset({"memory", "communication"})


@dataclass(frozen=True)
class SweepPlan:
    manifest: Manifest
    ready_jobs: list[Job]  # of the first unfinished stage: estimates, trials, untimed, timed
    later_jobs: list[Job]  # only to estimate cost: their learning rates may be placeholders
    labels: dict[Job, str]


def build_plan(matrix: Matrix, store: RecordStore, force_retiming: bool = False) -> SweepPlan:
    """Return the manifest of `matrix`, and its jobs that have no record in `store`.

    Args:
        matrix: The cells to measure.
        store: The records so far.
        force_retiming: Whether to ignore the timed runs of earlier invocations.
    """
    machine = store.context.machine
    cells = [_resolve_cell_device(cell, machine.gpus) for cell in matrix.cells]
    skipped = {cell.label: get_cell_skip_reason(cell, machine) for cell in cells}
    cells = resolve_scales(cells, skipped, matrix.baseline_settings)
    budget_plan = BudgetPlan()
    if matrix.budget:
        listed = [cell for cell in cells if not (skipped[cell.label] or cell.for_budget)]
        budget_plan = plan_budget(listed, matrix.budget, store)
    cells += budget_plan.resized_cells
    skipped |= budget_plan.skip_reasons
    runnable = [cell for cell in cells if not skipped.get(cell.label)]
    searches = plan_searches(runnable, matrix.tuning, store) if matrix.tuning else []
    search_by_label = {label: state for state in searches for label in state.entry.cells}
    tuned = {label: state.best_values for label, state in search_by_label.items()}
    searching = {label for label, state in search_by_label.items() if state.is_pending}
    resolved = {cell.label for cell in runnable if tuned.get(cell.label, {}) is not None}

    # A cell that is still being tuned gets jobs at its default `lr`, only to estimate cost.
    jobs_by_label = {
        cell.label: _create_jobs(
            cell, tuned.get(cell.label) or {}, matrix, machine.get_core_count(cell.settings)
        )
        for cell in runnable
        if cell.label in resolved or cell.label in searching
    }
    runs = {label: _get_run_keys(jobs_by_label[label], store) for label in resolved}
    models = SavedModels(_select_saving_jobs(matrix, jobs_by_label), store)
    entries = [
        _build_cell_entry(
            cell,
            tuned.get(cell.label) or {},
            skipped.get(cell.label),
            runs.get(cell.label),
            budget_plan,
            models.get_path(cell.label),
        )
        for cell in cells
    ]

    label_by_job = {
        job: state.entry.cells[0]
        for state in searches
        for job in (*state.later_jobs, *state.ready_jobs)
    }
    label_by_job |= budget_plan.pending_estimates
    for label, jobs in jobs_by_label.items():
        label_by_job |= dict.fromkeys([*jobs.list_untimed(), *jobs.throughput], label)
    stages = [
        list(budget_plan.pending_estimates),
        [job for state in searches for job in state.ready_jobs],
        _list_missing_untimed_jobs(jobs_by_label, store, models),
        list_missing_timed_jobs(
            {label: jobs.throughput for label, jobs in jobs_by_label.items()},
            _list_timed_pairs(replace(matrix, cells=runnable)),
            store,
            force_retiming,
        ),
    ]
    rung_by_label = {cell.label: cell.rung or 0 for cell in cells}
    ready = _select_ready_jobs(
        stages, {job: rung_by_label.get(label, 0) for job, label in label_by_job.items()}
    )
    later = [job for state in searches for job in state.later_jobs]
    ready_set = set(ready)
    later += [job for stage in stages for job in stage if job not in ready_set]
    manifest = Manifest(
        name=matrix.name,
        command=store.context.command,
        measure=[m for m in get_args(Measure) if any(m in cell.measures for cell in cells)],
        seeds=matrix.seeds,
        cells=entries,
        searches=[state.entry for state in searches],
        claims=matrix.claims,
        gate=matrix.gate,
        budget=matrix.budget,
    )
    return SweepPlan(manifest, ready, later, label_by_job)


def _select_ready_jobs(stages: list[list[Job]], rung_by_job: dict[Job, int]) -> list[Job]:
    """Return the first unfinished stage of the lowest unfinished rung."""
    lowest = min((rung_by_job[job] for stage in stages for job in stage), default=0)
    at_lowest = ([job for job in stage if rung_by_job[job] == lowest] for stage in stages)
    return next(filter(None, at_lowest), [])


def _resolve_cell_device(cell: MatrixCell, gpus: tuple[Gpu, ...]) -> MatrixCell:
    measures = cell.measures
    if cell.settings.estimate:
        measures = (
            _ESTIMATED_MEASURES
            if measures & _ESTIMATED_MEASURES or not cell.for_claim
            else frozenset()
        )
    return replace(cell, settings=resolve_device(cell.settings, gpus), measures=measures)


def _create_jobs(cell: MatrixCell, tuned: dict[str, Any], matrix: Matrix, cores: int) -> CellJobs:
    if not cell.settings.estimate:
        return create_cell_jobs(cell, tuned, matrix, cores)
    job = create_estimate_job(cell.settings)
    return CellJobs(job, job, throughput=[], convergence={}, lengths={})


def get_cell_skip_reason(cell: MatrixCell, machine: Machine) -> str | None:
    """Return why `cell`, whose device is resolved, cannot run on `machine`, or None."""
    settings = cell.settings
    if not cell.measures:
        return "an estimate gives no time and no loss"
    if settings.ranks > (machine.max_ranks or settings.ranks) and not settings.estimate:
        return f"needs {settings.ranks} ranks, and torchrun started {machine.max_ranks}"
    if reason := get_skip_reason(settings, machine.gpus):
        return reason
    workload = prepare_workload(settings)
    allows_any_length = settings.estimate and settings.task == DEFAULT_TASK
    if not allows_any_length and (reason := workload.corpus.get_skip_reason(settings.seq_len)):
        return f"{settings.data.name} {reason}"
    if not (workload.skip_reason or settings.estimate or count_steps(settings)):
        length = f"tokens={settings.tokens}" if settings.tokens else f"epochs={settings.epochs:g}"
        return f"{length} is less than one batch of {settings.batch_size:,} examples"
    return workload.skip_reason


def _select_saving_jobs(matrix: Matrix, jobs_by_label: dict[str, CellJobs]) -> dict[str, Job]:
    """Return the convergence run of each cell's first seed, if the matrix has `save_model`."""
    labels = (cell.label for cell in matrix.cells if matrix.save_model and not cell.for_claim)
    return {
        label: next(iter(jobs_by_label[label].convergence.values()))
        for label in labels
        if label in jobs_by_label and jobs_by_label[label].convergence
    }


def _list_missing_untimed_jobs(
    jobs_by_label: dict[str, CellJobs], store: RecordStore, models: SavedModels
) -> list[Job]:
    jobs = dict.fromkeys(job for jobs in jobs_by_label.values() for job in jobs.list_untimed())
    missing = [
        models.attach_directory(job)
        for job in jobs
        if (store.get_latest_record(job) is None or models.needs_retraining(job))
        and store.should_run(job)
    ]
    # Quick probes go first to reveal a broken cell. Sorting by rank count leaves no core idle.
    return sorted(missing, key=lambda job: (job.probe == "convergence", -job.process_count))


def _list_timed_pairs(matrix: Matrix) -> list[tuple[str, str]]:
    """Pair each cell with its baseline, or with that baseline's first cell if it is skipped."""
    partners = {cell.baseline: cell.label for cell in reversed(matrix.cells)}
    partners |= {cell.label: cell.label for cell in matrix.cells}
    pairs = [(cell.label, partners[cell.baseline]) for cell in matrix.cells if cell.baseline]
    for claim in matrix.claims:
        if claim.get_measures() & {"throughput", "time_to_target"}:
            pairs += [(case.cell, case.baseline) for case in claim.cases]
    return pairs


def _get_run_keys(jobs: CellJobs, store: RecordStore) -> CellRuns:
    def get_keys(by_number: dict[int, Job]) -> dict[int, str]:
        return {number: store.get_key(job) for number, job in by_number.items()}

    return CellRuns(
        memory=jobs.memory and store.get_key(jobs.memory),
        communication=jobs.communication and store.get_key(jobs.communication),
        profile=jobs.profile and store.get_key(jobs.profile),
        throughput=[store.get_key(job) for job in jobs.throughput],
        convergence=get_keys(jobs.convergence),
        lengths={seed: get_keys(by_steps) for seed, by_steps in jobs.lengths.items()},
    )


def _build_cell_entry(
    cell: MatrixCell,
    tuned: dict[str, Any],
    skipped: str | None,
    runs: CellRuns | None,
    budget_plan: BudgetPlan,
    model_path: str | None,
) -> CellEntry:
    settings = cell.settings
    return CellEntry(
        label=cell.label,
        settings=settings.to_dict(),
        baseline=cell.baseline,
        ranks=settings.ranks,
        tokens_per_step=settings.tokens_per_step if skipped else count_tokens_per_step(settings),
        example_count=None if skipped else prepare_workload(settings).example_count,
        lr=settings.with_options(tuned).resolve_optimizer().effective_lr,
        tuned=tuned,
        skipped=skipped,
        notes=() if skipped else prepare_workload(settings).notes,
        shares_processor=settings.device == "cpu" and settings.ranks > 1,
        for_claim=cell.for_claim,
        for_budget=cell.for_budget or cell in budget_plan.resized_cells,
        recipe=budget_plan.recipe_labels.get(cell.label),
        seeds=cell.seeds,
        rung=cell.rung,
        runs=runs or CellRuns(),
        model_path=model_path,
    )
