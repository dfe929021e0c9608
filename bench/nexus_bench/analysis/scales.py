"""Groups cells by scale, and follows each recipe's comparison with its baseline across scales."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable

from nexus_bench.analysis.cell import CellResults
from nexus_bench.records.manifest import LR_PATH
from nexus_bench.records.scale import group_by_scale


def group_cells_by_scale(cells: Iterable[CellResults]) -> list[list[CellResults]]:
    """Partition `cells` into the groups that may be ranked, smallest scale first."""
    scales = {cell: cell.scale for cell in cells}
    return group_by_scale(scales, is_trained=any(cell.is_trained for cell in scales))


def has_baseline_at_other_scale(cell: CellResults) -> bool:
    baseline = cell.baseline or cell
    return not cell.scale.matches(baseline.scale, cell.is_trained)


def group_cells_by_recipe(cells: Iterable[CellResults]) -> list[list[CellResults]]:
    """Group the cells that differ from their baselines in the same way, smallest scale first.

    Each group has at most one cell per scale. Baselines themselves are omitted.
    """
    recipes: dict[Hashable, list[CellResults]] = defaultdict(list)
    for group in group_cells_by_scale(cells):
        occurrences: Counter[Hashable] = Counter()
        members = set(group)
        for cell in group:
            if cell.baseline and cell.baseline is not cell and cell.baseline in members:
                changes = _list_changes(cell, cell.baseline)
                recipes[changes, occurrences[changes]].append(cell)
                occurrences[changes] += 1
    return list(recipes.values())


def _list_changes(cell: CellResults, baseline: CellResults) -> Hashable:
    """Return the changed settings, without the values that are chosen anew at each scale."""
    ignored = {LR_PATH, "steps", *cell.entry.tuned, *baseline.entry.tuned}
    return frozenset(
        (path, repr(value))
        for path, value in cell.settings.items()
        if path not in ignored and value != baseline.settings.get(path)
    )
