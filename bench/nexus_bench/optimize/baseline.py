"""Finds and times the baseline, and rejects a budget, objective or time limit that cannot work."""

import math
from dataclasses import replace

from nexus_bench.analysis.recommendation import is_timed
from nexus_bench.errors import InputError, RunnerError
from nexus_bench.optimize.evaluator import UNKNOWN_PEAK, Evaluator, explain_unrepresentative
from nexus_bench.optimize.feasibility import ALL_SAVERS, BudgetFitter
from nexus_bench.optimize.space import format_recipe
from nexus_bench.records.manifest import Objective
from nexus_bench.records.record import Record
from nexus_bench.report.formatting import format_quantity
from nexus_bench.runner.machine import Machine
from nexus_bench.spec.matrix import MatrixCell
from nexus_bench.spec.settings import Settings

# The rest is for the CUDA context, NCCL's buffers, fragmentation or, on a CPU, the system.
_DEFAULT_BUDGET_FRACTION = 0.85
_CONFIRMATION_RUNS_PER_SEED = 4  # in runs of the baseline: its own, and one finalist's lengths
_SELECTION_RUNS = 20  # about the cost of stages 2 and 3, in runs of the baseline
_MAX_PEAK_FACTOR = 10  # a generous bound on any variant's peak, over that of the plain recipe
_BYTE_UNITS = ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB"))


def get_default_budget(settings: Settings, machine: Machine) -> int:
    """Return the bytes that one rank can count on."""
    if settings.device == "cuda":
        return int(_DEFAULT_BUDGET_FRACTION * machine.gpus[0].memory_bytes)
    return int(_DEFAULT_BUDGET_FRACTION * machine.memory_bytes / settings.ranks)


def find_baseline(fitter: BudgetFitter) -> Settings:
    """Return the matrix's first recipe, with the least change that makes its measured peak fit.

    Raises:
        InputError: If no recipe fits. The message gives the smallest, and the budget that it needs.
        RunnerError: If the recipe fails for another cause than memory.
    """
    fitter, plain = replace(fitter, always_measures=True), fitter.space.listed[0]
    if fitter.get_peak(plain) == UNKNOWN_PEAK:
        record = fitter.evaluator.run_memory_probe(plain)
        if record and record.status != "oom":
            raise _create_baseline_error(plain, record)
    if baseline := fitter.fit(plain, ALL_SAVERS):
        return baseline
    smallest = fitter.shrink(plain, ALL_SAVERS) or plain
    peak = fitter.get_peak(smallest)
    # A recipe far over the budget may not fit the machine either, so it is not run.
    if peak <= get_default_budget(smallest, fitter.evaluator.executor.machine):
        peak = max(peak, fitter.evaluator.measure_peak(smallest))
    message = (
        f"no recipe fits the budget of {format_quantity('bytes', fitter.budget)}. The smallest is "
        f"{format_recipe(smallest)}, which "
    )
    remedy = "a smaller model or seq_len, or fewer fixed settings"
    if peak == UNKNOWN_PEAK:
        raise InputError(f"{message}runs out of memory on this machine. Use {remedy}.")
    raise InputError(
        f"{message}needs {format_quantity('bytes', peak)}. Use --budget {_round_up_bytes(peak)}, "
        f"{remedy}."
    )


def select_peak_method(fitter: BudgetFitter, baseline: Settings) -> BudgetFitter:
    """Return `fitter`, set to skip estimates if `baseline` was measured sooner than traced.

    Tracing costs the same for each operator at any size, so it is the slower way for a small model.
    """
    evaluator = fitter.evaluator
    traced, plain = evaluator.run_estimates([baseline, fitter.space.listed[0]])
    measured = evaluator.run_memory_probe(baseline)
    if not (traced and measured and plain and plain.memory):
        return fitter
    capacity = get_default_budget(baseline, evaluator.executor.machine)
    is_safe = _MAX_PEAK_FACTOR * plain.memory.peak_bytes <= capacity
    return replace(fitter, skips_estimates=is_safe and measured.wall_s < traced.wall_s)


def time_baseline(settings: Settings, evaluator: Evaluator, objective: Objective) -> Record:
    """Return the record of a few timed steps, or raise InputError if `objective` cannot use it."""
    (record,) = evaluator.run_timed_probes([settings], cold_compile=True)
    assert record is not None
    if not record.throughput:
        raise _create_baseline_error(settings, record)
    reason = explain_unrepresentative(record)
    if reason and is_timed(objective):
        raise InputError(
            f"--objective {objective} cannot be scored: {reason}, so step times are not "
            "representative. Change that setting, or use --objective loss or memory."
        )
    return record


def estimate_confirmation_seconds(timed: Record, cell: MatrixCell) -> float:
    """Return about how long one finalist takes to confirm, from the baseline's `timed` record."""
    probe_count = 2 * (cell.rounds + 1)  # of two cells: the timed rounds, and memory
    run_count = _CONFIRMATION_RUNS_PER_SEED * len(cell.seeds)
    return run_count * _estimate_run_seconds(timed) + probe_count * timed.wall_s


def require_time(timed: Record, cell: MatrixCell, elapsed_s: float, time_limit_s: float) -> None:
    """Raise InputError if one run of the baseline would end after `time_limit_s`."""
    run_s = _estimate_run_seconds(timed)
    if elapsed_s + run_s > time_limit_s:
        search_s = elapsed_s + _SELECTION_RUNS * (run_s + 3 * timed.wall_s)
        search_s += estimate_confirmation_seconds(timed, cell)
        raise InputError(
            f"--time-limit {time_limit_s:g}s is too short for the baseline: setup took "
            f"{_round_up_seconds(elapsed_s)}, and one run of {timed.settings['steps']:,} steps "
            f"takes {_round_up_seconds(run_s)}. Use fewer steps, or at least --time-limit "
            f"{_round_up_seconds(1.5 * (elapsed_s + run_s))}. The whole search takes about "
            f"{_round_up_seconds(search_s)}."
        )


def _estimate_run_seconds(timed: Record) -> float:
    timing = timed.throughput
    assert timing is not None
    return timing.startup_s + timing.warmup_s + int(timed.settings["steps"]) * timing.step_s


def _create_baseline_error(settings: Settings, record: Record) -> Exception:
    error = InputError if record.status == "skipped" else RunnerError
    return error(f"the baseline, {format_recipe(settings)}: {record.status}: {record.reason}")


def _round_up_bytes(count: int) -> str:
    size, unit = next((s, u) for s, u in _BYTE_UNITS if count >= s or u == "KiB")
    return f"{math.ceil(100 * count / size) / 100:g}{unit}"


def _round_up_seconds(seconds: float) -> str:
    return f"{math.ceil(seconds)}s" if seconds < 120 else f"{math.ceil(seconds / 60)}m"
