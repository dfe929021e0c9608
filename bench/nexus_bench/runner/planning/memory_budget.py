"""Plans the estimates for a memory budget.

A measured cell is estimated first, and skipped if its peak exceeds the budget. For an estimated
cell, a search finds the fewest ranks on which it fits.
"""

import contextlib
import math
from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cache

from nexus_bench.harness.job import Job
from nexus_bench.records.manifest import OVER_BUDGET
from nexus_bench.runner.store import RecordStore
from nexus_bench.spec.compatibility import get_skip_reason
from nexus_bench.spec.gpus import Gpu
from nexus_bench.spec.matrix import MatrixCell
from nexus_bench.spec.settings import Settings
from nexus_bench.text import format_count

MAX_RANKS = 4096
# After this many steps the search bisects, because interpolation can stall on a step function.
_MAX_INTERPOLATION_STEPS = 5


def create_estimate_job(settings: Settings) -> Job:
    """Return the job that estimates both the memory and the communication of `settings`."""
    settings, optimizer = settings.with_steps(settings.steps), settings.resolve_optimizer()
    return Job("memory", settings.replace(estimate=True, threads=1, optimizer=optimizer))


@dataclass
class BudgetPlan:
    """The effect of a memory budget on a matrix.

    Attributes:
        pending_estimates: The missing estimates of measured cells, with each cell's label.
        skip_reasons: Why a cell exceeds the budget, by label.
        resized_cells: Copies of estimated cells with other rank counts.
        recipe_labels: The label of the first cell with the same recipe, by label.
    """

    pending_estimates: dict[Job, str] = field(default_factory=dict)
    skip_reasons: dict[str, str] = field(default_factory=dict)
    resized_cells: list[MatrixCell] = field(default_factory=list)
    recipe_labels: dict[str, str] = field(default_factory=dict)


def plan_budget(cells: list[MatrixCell], budget: int, store: RecordStore) -> BudgetPlan:
    """Return the estimates to run, the cells to skip and the cells to add for `budget` bytes."""
    plan, gpus = BudgetPlan(), store.context.machine.gpus
    recipes: dict[Settings, list[MatrixCell]] = defaultdict(list)
    for cell in cells:
        settings = cell.settings
        if settings.estimate and not cell.for_claim:
            recipes[_get_recipe_key(settings)].append(cell)
        elif not settings.estimate and not get_skip_reason(
            create_estimate_job(settings).settings, gpus
        ):
            if store.get_latest_record(create_estimate_job(settings)) is None:
                plan.pending_estimates[create_estimate_job(settings)] = cell.label
            elif (peak := _get_estimated_peak(settings, store)) and peak > budget:
                plan.skip_reasons[cell.label] = (
                    f"its estimated peak of {peak:,} bytes {OVER_BUDGET} of {budget:,}"
                )
    for recipe_cells in recipes.values():
        added = _search_rank_count(recipe_cells, budget, store)
        plan.resized_cells += added
        plan.recipe_labels |= {cell.label: recipe_cells[0].label for cell in recipe_cells + added}
    return plan


def _search_rank_count(
    recipe_cells: list[MatrixCell], budget: int, store: RecordStore
) -> list[MatrixCell]:
    """Replay the search on stored estimates, and return its cells, including the next one."""
    first = recipe_cells[0]
    added: list[MatrixCell] = []
    counts = _list_valid_rank_counts(first.settings, store.context.machine.gpus)
    estimates = {
        cell.settings.ranks: _get_estimated_peak(cell.settings, store) for cell in recipe_cells
    }
    while None not in estimates.values():
        peaks = {ranks: peak for ranks, peak in estimates.items() if peak}
        interpolate = len(added) < _MAX_INTERPOLATION_STEPS
        if (ranks := propose_rank_count(counts, peaks, budget, interpolate)) is None:
            break
        settings = _set_rank_count(first.settings, ranks)
        label = f"{first.label}, on {format_count(ranks, 'rank')}"
        added.append(replace(first, label=label, settings=settings, baseline=None))
        estimates[ranks] = _get_estimated_peak(settings, store)
    return added


def propose_rank_count(
    counts: list[int], peaks: dict[int, int], budget: int, interpolate: bool
) -> int | None:
    """Return the next rank count to estimate, or None once the search has finished.

    The peak is assumed not to increase with the rank count.

    Args:
        counts: The valid rank counts, in ascending order.
        peaks: The estimated peak bytes so far, by rank count.
        budget: The bytes available per rank.
        interpolate: Whether to fit peak = a + b / ranks instead of bisecting.
    """
    fewest = min((ranks for ranks, peak in peaks.items() if peak <= budget), default=math.inf)
    too_few = max((ranks for ranks in peaks if ranks < fewest), default=0)
    untried = [ranks for ranks in counts if too_few < ranks < fewest]
    if not untried:
        return None
    if not interpolate:
        return untried[len(untried) // 2]
    nearest, *others = sorted(peaks, key=lambda ranks: abs(peaks[ranks] - budget))
    b = float(peaks[nearest] * nearest)
    if others:
        b = (peaks[nearest] - peaks[others[0]]) / (1 / nearest - 1 / others[0])
    headroom = budget - (peaks[nearest] - b / nearest)
    predicted_ranks = b / headroom if headroom > 0 else math.inf
    return untried[min(bisect_left(untried, predicted_ranks), len(untried) - 1)]


@cache
def _list_valid_rank_counts(settings: Settings, gpus: tuple[Gpu, ...]) -> list[int]:
    counts = []
    for ranks in range(1, MAX_RANKS + 1):
        with contextlib.suppress(ValueError):  # for example, ranks_per_node does not divide it
            if not get_skip_reason(_set_rank_count(settings, ranks), gpus):
                counts.append(ranks)
    return counts


def _set_rank_count(settings: Settings, ranks: int) -> Settings:
    """Return `settings` on `ranks` ranks, scaling data parallelism or, without it, `cp`."""
    parallelism = settings.parallelism
    options = {"ranks": ranks}
    if getattr(parallelism, "cp", 1) > 1 and parallelism.data_ranks == 1:
        options["cp"] = ranks // parallelism.degrees.tp
    return settings.replace(parallelism=parallelism.with_options(**options))


def _get_recipe_key(settings: Settings) -> Settings:
    """Return a key that is equal for cells that differ only in their rank count."""
    return settings.replace(parallelism=settings.parallelism.model_copy(update={"ranks": 0}))


def _get_estimated_peak(settings: Settings, store: RecordStore) -> int | None:
    record = store.get_latest_record(create_estimate_job(settings))
    return record.memory.peak_bytes if record and record.memory else None
