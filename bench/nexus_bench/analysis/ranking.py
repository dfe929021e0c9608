"""Ranks cells by a metric, and tests whether the best one is significantly better."""

from dataclasses import dataclass
from typing import Final

from nexus_bench.analysis.cell import CellResults
from nexus_bench.analysis.comparability import group_comparable
from nexus_bench.analysis.completeness import describe_incomplete_replicates
from nexus_bench.analysis.intervals import Estimate
from nexus_bench.analysis.metrics import estimate_metric, estimate_metric_ratio, is_better
from nexus_bench.analysis.scales import group_cells_by_scale
from nexus_bench.records.metrics import METRICS, Metric

UNREPRESENTATIVE: Final = "emulated or on a shared processor"
_INCOMPARABLE: Final = "not interleaved, or with different data, scorer or baseline"


@dataclass(frozen=True)
class Ranking:
    """The comparable cells in order, and the reason that each other cell was excluded."""

    metric: Metric
    cells: list[CellResults]  # best first
    tied_cells: list[CellResults]  # the best cell, and those that it does not significantly beat
    exclusion_reasons: dict[CellResults, str]


def sort_by_metric(cells: list[CellResults], metric: Metric) -> dict[CellResults, Estimate]:
    """Return the estimate of each cell that has one, best first and unreached targets last."""
    values = ((cell, estimate_metric(cell, metric)) for cell in cells)
    estimates = [(cell, estimate) for cell, estimate in values if isinstance(estimate, Estimate)]
    sign = -1 if METRICS[metric].higher_is_better else 1
    return dict(sorted(estimates, key=lambda item: (item[1].open_above, sign * item[1].value)))


def rank_cells(cells: list[CellResults], metric: Metric) -> Ranking:
    """Rank the largest group of comparable `cells` by `metric`."""
    estimates = sort_by_metric(cells, metric)
    reasons = {cell: _find_exclusion(cell, metric, estimates.get(cell)) for cell in cells}
    eligible = [cell for cell in cells if not reasons[cell]]
    groups = [
        group
        for at_scale in reversed(group_cells_by_scale(eligible))
        for group in group_comparable(at_scale, metric)
    ]
    largest = set(max(groups, key=len) if groups else ())
    ranked_cells = [cell for cell in estimates if cell in largest]
    if METRICS[metric].needs_training and len({tuple(cell.seeds) for cell in ranked_cells}) > 1:
        best = _find_best_by_paired_ratio(ranked_cells, metric)
        ranked_cells.sort(key=lambda cell: cell is not best)
    return Ranking(
        metric,
        ranked_cells,
        [c for c in ranked_cells if not _is_significantly_better(ranked_cells[0], c, metric)],
        {cell: reasons[cell] or _INCOMPARABLE for cell in cells if cell not in largest},
    )


def _find_exclusion(cell: CellResults, metric: Metric, estimate: Estimate | None) -> str:
    """Return why `cell` cannot be ranked, or "". Divergence excludes it from every ranking."""
    if cell.has_diverged:
        return "diverged"
    if estimate is None:
        return "not measured"
    if METRICS[metric].is_timed and cell.required_hardware:
        return UNREPRESENTATIVE
    if estimate.open_above:
        return "target not reached"
    return describe_incomplete_replicates(cell, metric)


def _find_best_by_paired_ratio(ranked_cells: list[CellResults], metric: Metric) -> CellResults:
    """Select by paired ratios, because means over different seeds are not comparable."""
    best = ranked_cells[0]
    for cell in ranked_cells[1:]:
        change = estimate_metric_ratio(cell, best, metric, target=cell.baseline)
        if isinstance(change, Estimate) and change.value < 1 and not change.open_above:
            best = cell
    return best


def _is_significantly_better(cell: CellResults, other: CellResults, metric: Metric) -> bool:
    change = estimate_metric_ratio(cell, other, metric, target=cell.baseline)
    return isinstance(change, Estimate) and is_better(change, metric) and not change.is_negligible
