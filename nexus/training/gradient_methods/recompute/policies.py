"""Maps each policy to a plan for a single call, given the call's profile."""

from collections.abc import Iterable
from functools import partial

from nexus._torch import get_overload_packet, returns_new_tensors
from nexus.training.gradient_methods.recompute.config import (
    CheckpointPolicy,
    SelectiveCheckpointConfig,
)
from nexus.training.gradient_methods.recompute.op_cache import BlockProfile, get_operator_names
from nexus.training.gradient_methods.recompute.region import CheckpointRegion
from nexus.training.gradient_methods.recompute.solver import (
    CheckpointPlan,
    compute_block_front,
    convert_to_plan,
    plan_least_memory,
    select_fewest_flops,
)
from nexus.training.gradient_methods.storage import count_bytes_excluding

SELECTIVE_POLICIES = (CheckpointPolicy.HEAVY_OPS, CheckpointPolicy.AUTO, CheckpointPolicy.CUSTOM)


def build_region(config: SelectiveCheckpointConfig) -> CheckpointRegion:
    is_selective = config.policy in SELECTIVE_POLICIES
    return CheckpointRegion(
        partial(choose_plan, config) if is_selective else None, tuple(config.keep_ops)
    )


def choose_plan(config: SelectiveCheckpointConfig, profile: BlockProfile) -> CheckpointPlan:
    if config.policy == CheckpointPolicy.HEAVY_OPS:
        return plan_least_memory(profile.operations, config.max_recompute)
    if config.policy == CheckpointPolicy.AUTO:
        limit = config.get_budget_bytes(count_bytes_excluding(profile.saved, profile.inputs))
        return convert_to_plan(select_fewest_flops(compute_block_front(profile.operations), limit))
    return frozenset(index for index, op in enumerate(profile.operations) if op.is_recomputed)


def check_keep_ops(config: SelectiveCheckpointConfig, profiles: Iterable[BlockProfile]) -> None:
    """Raise `ValueError` if an entry of `keep_ops` matches no operator in `profiles`."""
    executed = {op for profile in profiles for op in profile.operators if returns_new_tensors(op)}
    if unmatched := set(config.keep_ops).difference(*map(get_operator_names, executed)):
        raise ValueError(
            f"keep_ops: {sorted(unmatched)} matched no operator that produced a new tensor. Views, "
            "in-place operators and composites such as aten.linear cannot be cached; choose from "
            f"{sorted({str(get_overload_packet(op)) for op in executed})}"
        )
