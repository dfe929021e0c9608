"""Corrects step times for the drift in machine speed between invocations.

A ratio of step times is valid only between interleaved runs: the same round of one invocation. One
reference cell therefore keeps its measured time, and each other cell gets the time of a paired cell
multiplied by their ratio. The pairs form a spanning tree. A cell is paired with its baseline where
possible, so that the quotient of their normalized times equals their measured ratio.
"""

import heapq
import math
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import count, pairwise

from nexus_bench.analysis.cell import CellResults, NormalizedStepTime, RoundKey
from nexus_bench.analysis.intervals import Estimate
from nexus_bench.records.metrics import METRICS, Metric

RoundTimes = dict[RoundKey, float]


def normalize_step_times(cells: list[CellResults]) -> None:
    """Set `normalized_step_time` on each timed cell. Baselines must already be assigned."""
    runs = defaultdict(list)
    for cell in cells:
        for run in cell.timed_runs:
            runs[run.sitting].append((run.finished, cell))
    graph = _PairingGraph(cells)
    # The invocation with the most runs is the reference for every cell that is connected to it.
    for reference in sorted(runs, key=lambda s: (len(runs[s]), max(t for t, _ in runs[s])))[::-1]:
        run_counts = Counter(cell for _, cell in runs[reference])
        for cell in sorted(run_counts, key=lambda c: (c.baseline is not c, -run_counts[c])):
            if cell.normalized_step_time is None:
                step_s = Estimate.from_samples(_get_times_in_invocations(cell, reference).values())
                cell.normalized_step_time = NormalizedStepTime(step_s, reference, None)
                graph.normalize_from(cell)


def estimate_step_time_ratio(cell: CellResults, other: CellResults) -> Estimate | None:
    """Estimate the ratio directly or along the spanning tree; None if no path exists."""
    if cell is other:
        return _estimate_paired_ratio(cell, other)
    cell_path, other_path = _get_path_to_reference(cell), _get_path_to_reference(other)
    ancestor = next((paired_cell for paired_cell in cell_path if paired_cell in other_path), None)
    if ancestor is None:
        return None
    path = cell_path[: cell_path.index(ancestor)] + other_path[other_path.index(ancestor) :: -1]
    round_count = min(_count_interleaved_rounds(*edge) for edge in pairwise(path))
    if _count_interleaved_rounds(cell, other) >= round_count:
        return _estimate_paired_ratio(cell, other)
    chained = math.prod(
        (_estimate_paired_ratio(*edge) for edge in pairwise(path)), start=Estimate(1)
    )
    return replace(chained, replicate_count=round_count)


def get_round_values(
    cell: CellResults, metric: Metric, invocation_id: str | None = None
) -> RoundTimes:
    """Return `metric` for each timed run that recorded it, optionally in one invocation only."""
    accessor = METRICS[metric].accessor
    return {
        round_key: value
        for round_key, timing in cell.timings.items()
        if accessor and (value := accessor(timing)) and invocation_id in (None, round_key[0])
    }


def select_gate_times(base: CellResults, new: CellResults) -> tuple[RoundTimes, RoundTimes] | None:
    """Return both sides' times from their latest shared invocation, or else shared machine.

    Earlier shared invocations were already tested, and pooling them would inflate the error rate.
    """
    base_machines, new_machines = base.machine_by_invocation, new.machine_by_invocation
    if shared := [invocation for invocation in new_machines if invocation in base_machines]:
        latest = shared[-1]
        return _get_times_in_invocations(base, latest), _get_times_in_invocations(new, latest)
    machines = [machine for machine in new_machines.values() if machine in base_machines.values()]
    if not machines:
        return None
    return get_times_on_machines(base, {machines[-1]}), get_times_on_machines(new, {machines[-1]})


def get_times_on_machines(cell: CellResults, machines: set[str]) -> RoundTimes:
    """Return the step times of `cell` that were measured on any of `machines`."""
    invocations = cell.machine_by_invocation
    return _get_times_in_invocations(cell, *(i for i in invocations if invocations[i] in machines))


class _PairingGraph:
    """Pairs cells by Prim's algorithm, preferring baseline edges and then more shared rounds."""

    def __init__(self, cells: list[CellResults]) -> None:
        self._baseline_neighbors: dict[CellResults, list[CellResults]] = defaultdict(list)
        self._cells_by_round: dict[RoundKey, list[CellResults]] = defaultdict(list)
        self._visited_round_sets: set[frozenset[RoundKey]] = set()
        for cell in cells:
            if cell.baseline:
                self._baseline_neighbors[cell].append(cell.baseline)
                self._baseline_neighbors[cell.baseline].append(cell)
            for round_key in cell.timings:
                self._cells_by_round[round_key].append(cell)

    def normalize_from(self, root: CellResults) -> None:
        order = count()
        queue = [((False, 0), next(order), root, root)]
        while queue:
            _, _, cell, paired_cell = heapq.heappop(queue)
            if cell.normalized_step_time and cell is not root:
                continue
            if cell is not root:
                cell.normalized_step_time = _normalize_by_pair(cell, paired_cell)
            for other, cost in self._get_edge_costs(cell).items():
                if other.normalized_step_time is None:
                    heapq.heappush(queue, (cost, next(order), other, cell))

    def _get_edge_costs(self, cell: CellResults) -> dict[CellResults, tuple[bool, int]]:
        rounds: Counter[CellResults] = Counter()
        # A cell with the same rounds as a visited cell adds no cheaper edge, except to or from a
        # baseline.
        if (round_keys := frozenset(cell.timings)) not in self._visited_round_sets:
            self._visited_round_sets.add(round_keys)
            rounds.update(
                other for round_key in cell.timings for other in self._cells_by_round[round_key]
            )
        baseline_edges = {
            other: (False, -round_count)
            for other in self._baseline_neighbors[cell]
            if (round_count := _count_interleaved_rounds(cell, other))
        }
        return {other: (True, -shared) for other, shared in rounds.items()} | baseline_edges


def _normalize_by_pair(cell: CellResults, paired_cell: CellResults) -> NormalizedStepTime:
    assert paired_cell.normalized_step_time is not None
    paired_step_s, reference, _ = paired_cell.normalized_step_time
    step_s = paired_step_s * _estimate_paired_ratio(cell, paired_cell)
    measured = _get_times_in_invocations(cell, reference)
    # The product's error would count the paired cell's noise twice, although it cancels.
    if len(measured) > 1:
        step_s = replace(Estimate.from_samples(measured.values()), value=step_s.value)
    return NormalizedStepTime(step_s, reference, paired_cell)


def _get_path_to_reference(cell: CellResults) -> list[CellResults]:
    """Return the cells from `cell` to the root of its spanning tree."""
    paired_cell = cell.normalized_step_time.paired_cell if cell.normalized_step_time else None
    return [cell, *_get_path_to_reference(paired_cell)] if paired_cell else [cell]


def _estimate_paired_ratio(cell: CellResults, other: CellResults) -> Estimate:
    timings, other_timings = cell.timings, other.timings
    shared = timings.keys() & other_timings.keys()
    return Estimate.from_samples([timings[k].step_s / other_timings[k].step_s for k in shared])


def _count_interleaved_rounds(cell: CellResults, other: CellResults) -> int:
    return len(cell.timings.keys() & other.timings.keys())


def _get_times_in_invocations(cell: CellResults, *invocation_ids: str) -> RoundTimes:
    return {
        round_key: time
        for round_key, time in cell.step_times.items()
        if round_key[0] in invocation_ids
    }
