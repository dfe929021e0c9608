"""Chooses which results to cache from FLOPs and bytes alone, so that all runs and ranks agree.

Caching a result costs its bytes and saves its FLOPs. This knapsack problem is solved by computing
the Pareto front of retained bytes against recomputed FLOPs.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache, reduce
from typing import NamedTuple

CheckpointPlan = frozenset[int]  # indices of the cached operators, in execution order
MAX_FRONT_SIZE = 512  # a larger front is subsampled, which may cost FLOPs but keeps the budget


class OperatorCost(NamedTuple):
    flops: int
    bytes: int
    is_recomputed: bool = (
        True  # recomputation stops at the last tensor that the backward pass needs
    )


class ParetoPoint(NamedTuple):
    bytes: int
    flops: int
    selections: tuple[int, ...] = ()


def compute_pareto_front(groups: Iterable[Sequence[tuple[int, int]]]) -> list[ParetoPoint]:
    """Return the Pareto front of selecting one (bytes, FLOPs) pair per group, by rising bytes."""
    return reduce(_extend_front, groups, [ParetoPoint(0, 0)])


def select_fewest_flops(front: Sequence[ParetoPoint], limit_bytes: int) -> ParetoPoint:
    return [point for point in front if point.bytes <= limit_bytes][-1]


@lru_cache(maxsize=256)
def compute_block_front(operations: tuple[OperatorCost, ...]) -> list[ParetoPoint]:
    """Return a block's Pareto front. Selection 0 recomputes an operator, and 1 caches it."""
    return compute_pareto_front(
        [(0, op.flops), (op.bytes, 0)] if op.is_recomputed else [(0, 0)] for op in operations
    )


def convert_to_plan(point: ParetoPoint) -> CheckpointPlan:
    return frozenset(index for index, is_cached in enumerate(point.selections) if is_cached)


def plan_least_memory(operations: tuple[OperatorCost, ...], max_recompute: float) -> CheckpointPlan:
    """Return the smallest plan that recomputes at most `max_recompute` of the FLOPs."""
    limit = max_recompute * sum(op.flops for op in operations)
    return convert_to_plan(
        next(point for point in compute_block_front(operations) if point.flops <= limit)
    )


def _extend_front(front: list[ParetoPoint], group: Sequence[tuple[int, int]]) -> list[ParetoPoint]:
    extended = sorted(
        (point.bytes + size, point.flops + flops, index, selection)
        for index, point in enumerate(front)
        for selection, (size, flops) in enumerate(group)
    )
    non_dominated: list[ParetoPoint] = []
    for size, flops, index, selection in extended:
        if not non_dominated or flops < non_dominated[-1].flops:
            non_dominated.append(ParetoPoint(size, flops, (*front[index].selections, selection)))
    stride = 1 + len(non_dominated) // MAX_FRONT_SIZE
    return [*non_dominated[:-1:stride], non_dominated[-1]]  # keeps both ends of the front
