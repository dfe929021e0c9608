"""Groups cells into shared searches, and reconstructs each search's state from the records."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nexus_bench.harness.job import Job
from nexus_bench.records.manifest import LR_PATH, SearchEntry, TrialEntry
from nexus_bench.records.record import FAILURES
from nexus_bench.records.scale import group_by_scale, serialize_recipe
from nexus_bench.runner.jobs import create_trial_job
from nexus_bench.runner.preparation import measure_scale
from nexus_bench.runner.search.bracketing import SearchPoint, TrialHistory, find_best_index
from nexus_bench.runner.search.sampler import list_edge_paths, propose_points
from nexus_bench.runner.store import RecordStore
from nexus_bench.spec.matrix import MatrixCell
from nexus_bench.spec.search_space import SearchSpace, merge_elements
from nexus_bench.spec.settings import Settings
from nexus_bench.spec.tuning import Tuning

# Every plan replays every search, so each proposal is computed once per process.
_proposals: dict[str, list[SearchPoint]] = {}


@dataclass(frozen=True)
class SearchState:
    entry: SearchEntry
    ready_jobs: list[Job] = field(default_factory=list)
    later_jobs: list[Job] = field(default_factory=list)  # placeholders for trials not yet proposed
    best_values: dict[str, Any] | None = None  # for `Settings.with_options`
    histories: tuple[TrialHistory, ...] = ()  # once it has a best trial: by scale, up to its own
    failed: bool = False

    @property
    def is_pending(self) -> bool:
        return bool(self.ready_jobs or self.later_jobs)


class _SharedSearch(NamedTuple):
    space: SearchSpace
    members: list[MatrixCell]  # they compute the same updates


def plan_searches(cells: list[MatrixCell], tuning: Tuning, store: RecordStore) -> list[SearchState]:
    """Return one search for each group of tunable `cells` that compute the same updates."""
    searches: dict[Any, _SharedSearch] = {}
    for cell in cells:
        if "convergence" in cell.measures and (space := tuning.get_space(cell.settings)):
            _require_fixed_model_size(cell.settings, space, tuning)
            key = cell.settings.reset_execution_settings(), cell.rung, *space.paths
            searches.setdefault(key, _SharedSearch(space, [])).members.append(cell)
    states: dict[str, SearchState] = {}
    for levels in _group_by_scale(list(searches.values())):
        below: list[SearchState] = []
        for index, level in sorted(levels.items()):
            # A scale may have several lengths or batch sizes. Each continues its counterpart below.
            parents = [below[min(i, len(below) - 1)] if below else None for i in range(len(level))]
            below = [
                _plan_shared_search(search, parent, tuning, index, store)
                for search, parent in zip(level, parents, strict=True)
            ]
            states |= {state.entry.cells[0]: state for state in below}
    return [states[search.members[0].label] for search in searches.values()]


def _require_fixed_model_size(settings: Settings, space: SearchSpace, tuning: Tuning) -> None:
    """Reject a tuned option of the model that changes its size, and so the cell's scale."""
    extremes = {path: [r.low, r.high] for path, r in space.ranges.items()} | space.choices
    for path, values in extremes.items():
        for value in values if path.startswith("model.") else ():
            changed = settings.with_options(merge_elements(settings, {path: value}))
            if not measure_scale(changed).has_same_model_size(measure_scale(settings)):
                raise tuning.items[path].create_error(
                    f'"{path}" cannot be tuned: {value} changes the size of the model. '
                    "To compare its values, use `matrix`."
                )


def _group_by_scale(searches: list[_SharedSearch]) -> list[dict[int, list[_SharedSearch]]]:
    """Return, for each recipe, its searches by rung or, outside a ladder, by rank in scale.

    The index selects the budget, so it is the same for all cells that are compared. Outside a
    ladder, a search that only a claim needs has no neighbors, and so gets the first budget.
    """
    scales = {search.members[0]: measure_scale(search.members[0].settings) for search in searches}
    ranked = {cell: s for cell, s in scales.items() if cell.rung is None and not cell.for_claim}
    groups = group_by_scale(ranked, is_trained=True)
    indices = {cell: index for index, group in enumerate(groups) for cell in group}
    recipes: dict[Any, dict[int, list[_SharedSearch]]] = defaultdict(lambda: defaultdict(list))
    for search in sorted(searches, key=lambda search: scales[search.members[0]]):
        cell = search.members[0]
        recipe = serialize_recipe(cell.settings.reset_execution_settings().to_dict())
        levels = recipes[recipe, repr(search.space), cell.rung is None, cell in indices]
        levels[indices.get(cell, cell.rung or 0)].append(search)
    return list(recipes.values())


def _plan_shared_search(
    search: _SharedSearch,
    parent: SearchState | None,
    tuning: Tuning,
    scale_index: int,
    store: RecordStore,
) -> SearchState:
    """Run the trials on the member with the fewest ranks or, if it fails, on the next one."""
    if parent and not (parent.is_pending or parent.histories):
        parent = None  # it gave no loss, so this search starts afresh, with the first budget
    entry = SearchEntry(
        cells=[cell.label for cell in search.members],
        space=search.space.choices,
        ranges=search.space.ranges,
        warm_start=parent.entry.cells[0] if parent else None,
        trials=[],
        best=None,
        at_edge=False,
    )
    trial_count = tuning.get_trial_count(scale_index if parent else 0)
    for cell in sorted(search.members, key=lambda cell: cell.settings.ranks):
        if parent and parent.is_pending:
            job = _create_job(cell, search.space.start, store)
            return SearchState(entry, later_jobs=[job] * trial_count)
        smaller_scales = parent.histories if parent else ()
        state = _replay_search(cell, entry, search.space, trial_count, smaller_scales, store)
        if not state.failed:
            break
    return state


def _replay_search(
    cell: MatrixCell,
    entry: SearchEntry,
    space: SearchSpace,
    trial_count: int,
    smaller_scales: tuple[TrialHistory, ...],
    store: RecordStore,
) -> SearchState:
    """Replay the search on stored losses, up to the first trial that has no record."""
    history: list[tuple[SearchPoint, float]] = []
    trials: list[TrialEntry] = []
    entry = entry.model_copy(update={"trials": trials})
    while points := _propose_cached(space, trial_count, history, smaller_scales):
        missing = []
        for point in points:
            job = _create_job(cell, point, store)
            values = {LR_PATH: job.settings.optimizer.lr} | point
            trials.append(TrialEntry(values=values, key=store.get_key(job)))
            if (record := store.get_latest_record(job)) is None:
                missing.append(job)
            elif record.status in FAILURES:
                return SearchState(entry, failed=True)
            else:
                loss = record.convergence.val_loss if record.convergence else None
                history.append((point, math.inf if loss is None else loss))
        if missing:
            return SearchState(entry, missing, missing[:1] * (trial_count - len(trials)))
    if (best := find_best_index(history)) is None:
        return SearchState(entry)
    edges = list_edge_paths(space, history, smaller_scales)
    return SearchState(
        entry.model_copy(update={"best": best, "at_edge": LR_PATH in edges, "edges": edges}),
        best_values=merge_elements(cell.settings, history[best][0]),
        histories=(*smaller_scales, history),
    )


def _propose_cached(*arguments: Any) -> list[SearchPoint]:
    if (key := repr(arguments)) not in _proposals:
        _proposals[key] = propose_points(*arguments)
    return _proposals[key]


def _create_job(cell: MatrixCell, point: SearchPoint, store: RecordStore) -> Job:
    settings = cell.settings.with_options(merge_elements(cell.settings, point))
    return create_trial_job(settings, store.context.machine.cores)
