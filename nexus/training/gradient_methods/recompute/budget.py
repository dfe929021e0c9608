"""Policy `auto` for a whole model: allocates one memory budget among its blocks.

Each block either runs without checkpointing, or is checkpointed with some results cached. Memory
that several blocks share, or that is saved outside the blocks, is counted once as a fixed cost.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import zip_longest
from math import ceil

from nexus.training.gradient_methods.recompute.config import SelectiveCheckpointConfig
from nexus.training.gradient_methods.recompute.op_cache import BlockProfile
from nexus.training.gradient_methods.recompute.solver import (
    CheckpointPlan,
    OperatorCost,
    compute_block_front,
    compute_pareto_front,
    convert_to_plan,
    select_fewest_flops,
)
from nexus.training.gradient_methods.storage import Footprint, count_bytes_excluding

MaxReducer = Callable[[list[int]], list[int]]


def allocate_budget(
    config: SelectiveCheckpointConfig,
    profiles: Sequence[Sequence[BlockProfile]],
    outside_blocks: Footprint,
    excluded: Footprint,
    reduce_max: MaxReducer,
) -> list[CheckpointPlan | None]:
    """Return the plan of each block that recomputes the fewest FLOPs within the budget.

    Args:
        config: The configuration that holds the budget.
        profiles: For each block, the profile of each of its calls in one forward pass.
        outside_blocks: The storages that the forward pass saves outside the blocks.
        excluded: The storages that the caller holds in any case, such as inputs and buffers.
        reduce_max: The elementwise maximum over the ranks that share a block. They communicate
            inside it, so they must all choose the same plan.

    Returns:
        One plan per block. None disables checkpointing for that block.
    """
    blocks = [_merge_calls(calls) for calls in profiles]
    block_counts = Counter(storage for block in blocks for storage in block.inputs | block.saved)
    fixed, baseline = dict(outside_blocks), dict(outside_blocks)
    for block in blocks:
        baseline |= block.saved
        fixed |= {
            s: size for s, size in (block.inputs | block.saved).items() if block_counts[s] > 1
        }

    options = [_list_block_options(block, fixed | excluded, reduce_max) for block in blocks]
    front = compute_pareto_front(list(option.values()) for option in options)
    baseline_bytes, fixed_bytes = reduce_max(
        [count_bytes_excluding(baseline, excluded), count_bytes_excluding(fixed, excluded)]
    )
    limit, min_bytes = config.get_budget_bytes(baseline_bytes), fixed_bytes + front[0].bytes
    if limit >= baseline_bytes:
        return [None] * len(blocks)
    if limit < min_bytes:
        raise ValueError(
            f"a budget of {limit:,} bytes cannot be met: of {baseline_bytes:,} bytes of "
            f"activations, the minimum is budget_bytes={min_bytes:_}, or "
            f"budget={ceil(1000 * min_bytes / baseline_bytes) / 1000}"
        )
    selections = select_fewest_flops(front, limit - fixed_bytes).selections
    return [list(option)[index] for option, index in zip(options, selections, strict=True)]


def _list_block_options(
    block: BlockProfile, counted: Footprint, reduce_max: MaxReducer
) -> dict[CheckpointPlan | None, tuple[int, int]]:
    """Return the retained bytes and recomputed FLOPs of each candidate plan for `block`."""
    retained = [
        count_bytes_excluding(block.saved, counted),
        count_bytes_excluding(block.inputs, counted),
    ]
    saved, inputs, *costs = reduce_max(retained + [n for op in block.operations for n in op[:2]])
    recomputed = (op.is_recomputed for op in block.operations)
    operations = tuple(map(OperatorCost, costs[::2], costs[1::2], recomputed))
    # Operators without a FLOP formula are not free, so charge one FLOP per recomputed byte.
    return {None: (saved, 0)} | {
        convert_to_plan(point): (inputs + point.bytes, saved + point.flops)
        for point in compute_block_front(operations)
    }


def _merge_calls(calls: Sequence[BlockProfile]) -> BlockProfile:
    """Sum the profiles of a block that runs several times per pass under one plan."""
    columns = zip_longest(*(call.operations for call in calls), fillvalue=OperatorCost(0, 0, False))
    recomputed = [[op for op in column if op.is_recomputed] for column in columns]
    return BlockProfile(
        tuple(
            OperatorCost(sum(op.flops for op in ops), sum(op.bytes for op in ops), bool(ops))
            for ops in recomputed
        ),
        {op for call in calls for op in call.operators},
        {storage: size for call in calls for storage, size in call.inputs.items()},
        {storage: size for call in calls for storage, size in call.saved.items()},
    )
