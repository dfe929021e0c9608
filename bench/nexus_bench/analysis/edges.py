"""Decides which tuned options to flag because their optimum may lie outside what was searched."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Final

from nexus_bench.records.manifest import LR_PATH, SearchEntry

_MIN_DISTANCE: Final = 0.1  # from the selected value, as a fraction of the range's width
_NEGLIGIBLE_EXCESS: Final = 0.005  # half of the tolerance of "equal quality"


def list_flagged_paths(
    search: SearchEntry, searches: Sequence[SearchEntry], losses: Mapping[str, float]
) -> list[str]:
    """Return the paths that `search` selected at an edge, except those that have little effect.

    Args:
        search: The search to check.
        searches: All searches of its manifest, which include those that it continues.
        losses: The loss of each trial that has one, by its record key.
    """
    if search.best is None:
        return []
    scales = list(_iter_scales_downward(search, searches))
    options = (path for path in search.edges if path != LR_PATH and path in search.ranges)
    return [LR_PATH] * search.at_edge + [p for p in options if _may_improve(p, scales, losses)]


def _iter_scales_downward(
    search: SearchEntry, searches: Sequence[SearchEntry]
) -> Iterator[SearchEntry]:
    remaining: dict[str | None, SearchEntry] = {other.cells[0]: other for other in searches}
    current: SearchEntry | None = search
    while current:
        yield current
        current = remaining.pop(current.warm_start, None)


def _may_improve(path: str, scales: list[SearchEntry], losses: Mapping[str, float]) -> bool:
    """Decide by the largest scale that tried a value of `path` away from the selected one."""
    search = scales[0]
    dimension, selected = search.ranges[path], search.trials[search.best or 0].values[path]
    if selected == 0:  # a decay, a dropout or a warm-up has no value below it
        return False
    for scale in (scale for scale in scales if path in scale.ranges):
        trials = [(t.values[path], losses[t.key]) for t in scale.trials if t.key in losses]
        distant_losses = [
            loss
            for value, loss in trials
            if abs(dimension.encode(value) - dimension.encode(selected))
            >= _MIN_DISTANCE * dimension.width
        ]
        if distant_losses:
            best_loss = min(loss for _, loss in trials)
            return min(distant_losses) - best_loss > _NEGLIGIBLE_EXCESS * abs(best_loss)
    return True
