"""Estimates the number of steps that a recipe needs to reach its baseline's final loss.

The crossing point of a single loss curve is biased: the loss falls fastest while the learning rate
decays, so every recipe crosses late. Instead, each length is a complete run with its own schedule,
and the final losses are interpolated.
"""

from collections.abc import Mapping
from itertools import pairwise
from typing import Literal, NamedTuple

from nexus_bench.analysis.cell import CellResults
from nexus_bench.analysis.comparability import find_loss_mismatch

CrossingOutcome = Literal["reached", "reached at the shortest length", "not reached"]


class TargetCrossing(NamedTuple):
    """The step count at which one seed reaches the target loss."""

    steps: float  # the shortest or longest length if the outcome is censored
    outcome: CrossingOutcome


def interpolate_crossing(losses: Mapping[int, float], target: float) -> TargetCrossing:
    """Return the first crossing of `target`, interpolating `losses` linearly in log(steps)."""
    lengths = sorted(losses)
    if losses[lengths[0]] <= target:
        return TargetCrossing(lengths[0], "reached at the shortest length")
    for short, long in pairwise(lengths):
        if losses[long] <= target:
            fraction = (losses[short] - target) / (losses[short] - losses[long])
            return TargetCrossing(short * (long / short) ** fraction, "reached")
    return TargetCrossing(lengths[-1], "not reached")


def find_shortest_run(cell: CellResults, baseline: CellResults) -> int | None:
    """Return the fewest steps that were trained, and reached the target on every seed, or None."""
    reaching = [
        {steps for steps, loss in losses.items() if loss <= baseline.losses[seed]}
        for seed, losses in cell.losses_by_length.items()
        if seed in baseline.losses
    ]
    return min(set.intersection(*reaching), default=None) if reaching else None


def find_target_crossings(cell: CellResults, baseline: CellResults) -> dict[int, TargetCrossing]:
    """Return each seed's crossing of the final loss of `baseline` with the same seed."""
    if cell is baseline:
        return {seed: TargetCrossing(cell.steps, "reached") for seed in cell.losses}
    if find_loss_mismatch(cell, baseline):
        return {}
    return {
        seed: interpolate_crossing(losses, baseline.losses[seed])
        for seed, losses in cell.losses_by_length.items()
        if seed in baseline.losses
    }
