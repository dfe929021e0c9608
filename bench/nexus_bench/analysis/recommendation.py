"""Selects one recipe for an objective and a memory budget.

The eligible cells are ranked by the objective. Those that the best one does not significantly beat
are tied, and a fixed sequence of tie-breaks selects among them. An interval may be wide or absent,
so a tie-break considers only the tied cells whose estimate is also close to the best.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Final, Literal

from nexus_bench.analysis.cell import CellResults
from nexus_bench.analysis.intervals import Estimate
from nexus_bench.analysis.metrics import estimate_metric_ratio, is_worse
from nexus_bench.analysis.ranking import Ranking, rank_cells
from nexus_bench.analysis.scales import has_baseline_at_other_scale
from nexus_bench.analysis.time_to_target import find_shortest_run
from nexus_bench.records.manifest import Objective
from nexus_bench.records.metrics import METRICS, Metric

TieBreak = Literal["native", "ranks", "val_loss", "tokens_per_s", "peak_bytes", "baseline"]

# In the order in which `select_objective` prefers them.
OBJECTIVE_METRICS: Final[dict[Objective, Metric]] = {
    "time_to_target": "seconds_to_target",
    "loss": "val_loss",
    "throughput": "tokens_per_s",
    "memory": "peak_bytes",
}
# An estimate that is worse by more than this fraction counts as worse, whatever its interval.
LOSS_MARGIN: Final = 0.01
_TIME_MARGIN: Final = 0.05


@dataclass(frozen=True)
class Recommendation:
    """The selected cell, and the evidence for it.

    Attributes:
        objective: What the selection optimizes.
        cell: The recommended cell.
        ranking: The eligible cells by the objective, and why each other cell was excluded.
        tie_breaks: For each tied cell that a tie-break eliminated, that tie-break, in the order
            of application.
    """

    objective: Objective
    cell: CellResults
    ranking: Ranking
    tie_breaks: dict[CellResults, TieBreak]

    @property
    def ratio(self) -> Estimate | None:
        """The objective's metric over the baseline's, or None if there is no such ratio.

        Selection biases it in the cell's favor, unless it is an exact count.
        """
        baseline = self.cell.baseline
        ratio = baseline and estimate_metric_ratio(self.cell, baseline, self.ranking.metric)
        return ratio if isinstance(ratio, Estimate) else None

    @property
    def steps_to_target(self) -> int | None:
        """For `time_to_target`, the length to train with: see `find_shortest_run`."""
        baseline = self.cell.baseline
        if self.objective != "time_to_target" or baseline is None or baseline is self.cell:
            return None
        return find_shortest_run(self.cell, baseline)

    @property
    def steps(self) -> int:
        """The length of the recommended run."""
        return self.steps_to_target or self.cell.steps

    @property
    def run_time_ratio(self) -> float | None:
        """The time of the run of `steps_to_target` over that of the baseline's, or None.

        It is at least `ratio`, which averages the seeds' interpolated lengths.
        """
        baseline = self.cell.baseline
        if not (self.steps_to_target and baseline):
            return None
        ratio = estimate_metric_ratio(self.cell, baseline, "step_s")
        return ratio.value * self.steps / baseline.steps if isinstance(ratio, Estimate) else None

    @property
    def val_loss(self) -> float | None:
        """The mean final loss of the recommended run, or None if it was not measured."""
        losses = list(self.cell.losses.values())
        if steps := self.steps_to_target:
            losses = [runs[steps] for runs in self.cell.losses_by_length.values() if steps in runs]
        return Estimate.from_samples(losses).value if losses else None

    @property
    def runners_up(self) -> list[CellResults]:
        """The other eligible cells, starting with those that lost the latest tie-break."""
        rounds = list(dict.fromkeys(reversed(self.tie_breaks.values())))
        tied = set(self.ranking.tied_cells)

        def get_order(cell: CellResults) -> tuple[bool, int]:
            tie_break = self.tie_breaks.get(cell)
            return cell not in tied, rounds.index(tie_break) if tie_break else len(rounds)

        return sorted((c for c in self.ranking.cells if c is not self.cell), key=get_order)


def recommend_recipe(
    cells: list[CellResults], objective: Objective, budget: int | None = None
) -> Recommendation | None:
    """Select the best of `cells`, or return None if none is eligible.

    Args:
        cells: The candidates, at one scale.
        objective: What to optimize. "throughput" and "memory" exclude a cell whose loss is worse
            than its baseline's: significantly, or by more than `LOSS_MARGIN`.
        budget: The peak bytes that a rank may use, or None for no limit.
    """
    metric = OBJECTIVE_METRICS[objective]
    rejections = {c: reason for c in cells if (reason := _find_rejection(c, metric, budget))}
    ranking = rank_cells([cell for cell in cells if cell not in rejections], metric)
    if not ranking.cells:
        return None
    ranking.exclusion_reasons.update(rejections)
    remaining = [c for c in ranking.tied_cells if not _exceeds_margin(c, ranking.cells[0], metric)]
    tie_breaks: dict[CellResults, TieBreak] = {}
    for name, select in _TIE_BREAKS.items():
        if name != metric and (selected := set(select(remaining))):
            tie_breaks |= {cell: name for cell in remaining if cell not in selected}
            remaining = [cell for cell in remaining if cell in selected]
    return Recommendation(objective, remaining[0], ranking, tie_breaks)


def is_timed(objective: Objective) -> bool:
    """Return whether `objective` depends on step times."""
    return METRICS[OBJECTIVE_METRICS[objective]].is_timed


def select_objective(cells: list[CellResults], budget: int | None = None) -> Objective | None:
    """Return the first objective that ranks several `cells` within `budget`, or else any.

    Returns None if `cells` has only one cell, or no objective ranks any.
    """
    if len(cells) < 2:
        return None
    cells = [cell for cell in cells if not cell.exceeds_budget(budget)]
    counts: dict[Objective, int] = {}
    for objective, metric in OBJECTIVE_METRICS.items():
        # A ranking of a minority would mislead, such as the two cells of seven that a claim timed.
        if 2 * sum(_is_planned(cell, metric) for cell in cells) >= sum(bool(c.runs) for c in cells):
            counts[objective] = len(rank_cells(cells, metric).cells)
            if counts[objective] > 1:
                return objective
    return next((objective for objective, count in counts.items() if count), None)


def _is_planned(cell: CellResults, metric: Metric) -> bool:
    return any(run_key.measure == METRICS[metric].measure for run_key in cell.runs)


def _find_rejection(cell: CellResults, metric: Metric, budget: int | None) -> str:
    """Return the constraint that `cell` violates, or ""."""
    if cell.exceeds_budget(budget):
        return "over the budget"
    if any(failure.status == "oom" for failure in cell.failures):
        return "out of memory"
    if budget and not cell.memory and _is_planned(cell, "peak_bytes"):
        return "no peak memory to compare with the budget"
    baseline = cell.baseline
    if METRICS[metric].needs_training or cell.has_diverged or has_baseline_at_other_scale(cell):
        return ""
    if baseline is None or not baseline.losses or baseline.has_diverged:
        return ""
    change = estimate_metric_ratio(cell, baseline, "val_loss")
    if not isinstance(change, Estimate):
        return "no loss to compare with the baseline's"
    is_significant = is_worse(change, "val_loss") and not change.is_negligible
    if is_significant or _exceeds_margin(cell, baseline, "val_loss"):
        return "worse loss than the baseline"
    return ""


def _exceeds_margin(cell: CellResults, reference: CellResults, metric: Metric) -> bool:
    """Return whether the point estimate of `cell` is too much worse than that of `reference`."""
    change = estimate_metric_ratio(cell, reference, metric, target=cell.baseline)
    if not isinstance(change, Estimate):
        return cell is not reference
    spec = METRICS[metric]
    ratio = 1 / change.value if spec.higher_is_better else change.value
    return ratio > 1 + (_TIME_MARGIN if spec.is_timed else LOSS_MARGIN)


def _select_native(cells: list[CellResults]) -> list[CellResults]:
    return [cell for cell in cells if cell.basis != "emulated"]


def _select_fewest_ranks(cells: list[CellResults]) -> list[CellResults]:
    rank_count = min(cell.entry.ranks for cell in cells)
    return [cell for cell in cells if cell.entry.ranks == rank_count]


def _select_best(cells: list[CellResults], metric: Metric) -> list[CellResults]:
    """Drop the cells that are worse by `metric`. A cell that it cannot rank stays."""
    ranking = rank_cells(cells, metric)
    best = [c for c in ranking.tied_cells if not _exceeds_margin(c, ranking.cells[0], metric)]
    return [*best, *ranking.exclusion_reasons]


# Each returns the cells that remain. One that would leave none has no effect.
_TIE_BREAKS: Final[dict[TieBreak, Callable[[list[CellResults]], list[CellResults]]]] = {
    "native": _select_native,
    "ranks": _select_fewest_ranks,
    "val_loss": partial(_select_best, metric="val_loss"),
    "tokens_per_s": partial(_select_best, metric="tokens_per_s"),
    "peak_bytes": partial(_select_best, metric="peak_bytes"),
    "baseline": lambda cells: [cell for cell in cells if cell.baseline is cell],
}
