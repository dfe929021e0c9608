"""A bracketing search over the learning rate.

The first three trials surround the optimizer's default learning rate. While the best one is at an
edge of the range, the search extends the range. Once it is bracketed, each trial bisects an
adjacent interval on a log scale.
"""

import math
from collections.abc import Sequence
from typing import Any

from nexus_bench.records.manifest import LR_PATH

SearchPoint = dict[str, Any]  # values by path
TrialHistory = Sequence[tuple[SearchPoint, float]]  # a trial that diverged has an infinite loss

LR_SPACING = math.sqrt(10)


def propose_lrs(start_lr: float, history: TrialHistory) -> list[float]:
    """Return the learning rates that can be evaluated now.

    Args:
        start_lr: The center of the first three trials.
        history: The finished trials, which differ only in their learning rates.
    """
    if not history:
        return [_round_lr(start_lr * LR_SPACING**power) for power in (0, -1, 1)]
    lr, tried = _propose_next_lr(history), {point[LR_PATH] for point, _ in history}
    return [lr if _round_lr(lr) in tried else _round_lr(lr)]


def find_best_index(history: TrialHistory) -> int | None:
    """Return the index of the trial with the lowest finite loss, or None."""
    finite = [index for index, (_, loss) in enumerate(history) if math.isfinite(loss)]
    return min(finite, key=lambda index: history[index][1], default=None)


def is_best_at_edge(history: TrialHistory) -> bool:
    """Return whether the best trial has the lowest or the highest learning rate so far."""
    lrs, index = [point[LR_PATH] for point, _ in history], find_best_index(history)
    return index is not None and lrs[index] in (min(lrs), max(lrs))


def _propose_next_lr(history: TrialHistory) -> float:
    losses: dict[float, float] = {point[LR_PATH]: loss for point, loss in history}
    lrs = sorted(losses)
    index = lrs.index(min(lrs, key=losses.__getitem__))  # the lowest, if all diverged
    if index == 0:
        return lrs[0] / LR_SPACING
    if index == len(lrs) - 1:
        return lrs[-1] * LR_SPACING

    def get_priority(neighbor: float) -> tuple[float, float]:
        # Prefer the wider interval and, between equal ones, the neighbor with the lower loss.
        return round(abs(math.log(neighbor / lrs[index], LR_SPACING)), 1), -losses[neighbor]

    return math.sqrt(lrs[index] * max(lrs[index - 1], lrs[index + 1], key=get_priority))


def _round_lr(lr: float) -> float:
    return float(f"{lr:.2g}")
