"""Finds the recipes that fit a memory budget, and the minimum number of ranks for each."""

from collections import defaultdict
from dataclasses import dataclass

from nexus_bench.analysis.cell import CellResults
from nexus_bench.analysis.study import Study


@dataclass(frozen=True)
class BudgetFit:
    """The estimated peak memory of one cell, relative to the per-rank budget."""

    cell: CellResults
    peak_bytes: int
    peak_bytes_by_ranks: dict[int, int]  # of the same recipe at each world size
    budget_bytes: int

    @property
    def min_ranks(self) -> int | None:
        """The smallest number of ranks on which the recipe fits, or None."""
        return min(
            (
                ranks
                for ranks, peak in self.peak_bytes_by_ranks.items()
                if peak <= self.budget_bytes
            ),
            default=None,
        )


def compute_budget_fits(study: Study) -> list[BudgetFit]:
    """Return the fit of each estimated matrix cell, or [] if there is no budget."""
    budget = study.budget
    if budget is None:
        return []
    peaks_by_recipe: dict[str, dict[int, int]] = defaultdict(dict)
    for cell in study.cells:
        if cell.entry.recipe and cell.memory:
            peaks_by_recipe[cell.entry.recipe][cell.entry.ranks] = cell.memory.peak_bytes
    return [
        BudgetFit(cell, cell.memory.peak_bytes, peaks_by_recipe[cell.entry.recipe], budget)
        for cell in study.matrix_cells
        if cell.entry.recipe and cell.memory
    ]
