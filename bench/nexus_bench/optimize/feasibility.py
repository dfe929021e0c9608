"""Stage 1: finds the least change that brings a recipe within a memory budget. Nothing trains.

Estimates guide the search. A recipe whose estimate is close to the budget, or that an estimate does
not describe, fits only if a measurement agrees.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nexus_bench.analysis.budget import BudgetFit, compute_budget_fits
from nexus_bench.analysis.study import load_study
from nexus_bench.optimize.evaluator import UNKNOWN_PEAK, Evaluator
from nexus_bench.optimize.space import WORKLOAD_SETTINGS, RecipeSpace, format_changes
from nexus_bench.runner.planning.memory_budget import propose_rank_count
from nexus_bench.spec.matrix import Matrix
from nexus_bench.spec.settings import Settings

# The settings that save memory besides `accumulation`, in the order in which they are tried.
EXECUTION_SAVERS = ("checkpointing", "parallelism", "offload")
ALL_SAVERS = (*EXECUTION_SAVERS, "state_bits", "precision", "step_in_backward", "optimizer")
_TRUSTED_FRACTION = 0.8  # an estimate below this fraction of the budget needs no measurement
_MAX_INTERPOLATION_STEPS = 4
_PEAK_TOLERANCE = 1.02  # a smaller saving does not justify a slower recipe


@dataclass(frozen=True)
class BudgetFitter:
    """Fits the recipes of `space` within `budget` bytes on each rank."""

    space: RecipeSpace
    evaluator: Evaluator
    budget: int
    always_measures: bool = False
    skips_estimates: bool = False  # where an eager recipe is measured sooner than it is traced

    def prefetch_peaks(self, recipes: Sequence[Settings]) -> None:
        """Run the first job that `get_peak` needs for each recipe, concurrently."""
        self.evaluator.run_memory_probes([s for s in recipes if self._skips_estimate(s)])
        self.evaluator.run_estimates([s for s in recipes if not self._skips_estimate(s)])

    def get_peak(self, settings: Settings) -> int:
        """Return the estimated peak bytes or, if it decides the fit, the measured peak."""
        if self._skips_estimate(settings):
            return self.evaluator.measure_peak(settings)
        (record,) = self.evaluator.run_estimates([settings])
        estimate = record.memory.peak_bytes if record and record.memory else None
        if settings.estimate or (estimate and estimate > self.budget):
            return estimate or UNKNOWN_PEAK
        is_eager = not (settings.compiles or settings.cuda_graph or self.always_measures)
        if estimate and is_eager and estimate < _TRUSTED_FRACTION * self.budget:
            return estimate
        return self.evaluator.measure_peak(settings)

    def fit_accumulation(self, settings: Settings) -> Settings | None:
        """Return `settings` with the fewest micro-batches that fit, or None if no count does."""
        variants = {s.accumulation: s for s in self.space.list_accumulations(settings)}
        peaks: dict[int, int] = {}
        count = min(variants, key=lambda count: abs(count - settings.accumulation), default=None)
        while count:
            peaks[count] = self.get_peak(variants[count])
            # As with ranks, the peak is about a + b / count.
            interpolate = len(peaks) <= _MAX_INTERPOLATION_STEPS
            count = propose_rank_count(list(variants), peaks, self.budget, interpolate)
        return next((variants[n] for n in sorted(peaks) if peaks[n] <= self.budget), None)

    def fit(self, settings: Settings, savers: Sequence[str]) -> Settings | None:
        """Return `settings` with as few of `savers` changed as the budget requires, or None."""
        if fitted := self.fit_accumulation(settings):
            return fitted
        smallest = self.shrink(settings, savers)
        if not (fitted := smallest and self.fit_accumulation(smallest)):
            return None
        for name in reversed(savers):  # a later change can make an earlier one unnecessary
            restored = self.space.set_value(fitted, name, getattr(settings, name))
            if getattr(fitted, name) != getattr(settings, name):
                fitted = self.fit_accumulation(restored) or fitted
        return fitted

    def shrink(self, settings: Settings, savers: Sequence[str]) -> Settings | None:
        """Change each of `savers` to its smallest value, until the recipe fits.

        Returns:
            That recipe or, if none fits, the smallest. None if no variant is valid.
        """
        smallest = self.space.list_accumulations(settings)[-1:]
        for name in savers:
            for variant in self.space.list_variants(next(iter(smallest), settings), name):
                smallest += self.space.list_accumulations(variant)[-1:]
                smallest = sorted(smallest, key=self.get_peak)[:1]
                if smallest and self.get_peak(smallest[0]) <= self.budget:
                    return smallest[0]
        # Accumulation keeps gradients beside activations, which can outweigh what it saves.
        fewest = [self.space.list_accumulations(recipe)[0] for recipe in smallest]
        return min(fewest + smallest, key=self.get_peak, default=None)

    def minimize_peak(self, settings: Settings) -> Settings | None:
        """Return the execution of `settings` with the least memory, or None if it does not fit."""
        unfit = replace(self, budget=0)
        if not (smallest := unfit.shrink(settings, EXECUTION_SAVERS)):
            return None
        budget = min(self.budget, int(_PEAK_TOLERANCE * unfit.get_peak(smallest)))
        fitted = replace(self, budget=budget).fit(settings, EXECUTION_SAVERS)
        return fitted or (smallest if self.get_peak(smallest) <= self.budget else None)

    def _skips_estimate(self, settings: Settings) -> bool:
        return self.skips_estimates and not (settings.compiles or settings.cuda_graph)


def add_fitting_cells(matrix: Matrix, evaluator: Evaluator) -> Matrix:
    """Return an estimated `matrix`, with a new cell for each workload that no rank count fits.

    That cell fits the budget by changing settings that the matrix omits, or else is the smallest.
    The evaluator's directory must hold the finished sweep of `matrix`.
    """
    machine, cells = evaluator.executor.machine, {cell.label: cell for cell in matrix.cells}
    workloads: dict[tuple[object, ...], list[BudgetFit]] = defaultdict(list)
    for fit in compute_budget_fits(load_study([evaluator.store.directory])):
        settings = cells[fit.cell.label].settings
        workloads[tuple(getattr(settings, name) for name in WORKLOAD_SETTINGS)].append(fit)
    added = []
    for fits in workloads.values():
        if any(fit.min_ranks for fit in fits):
            continue
        cell = cells[min(fits, key=lambda fit: fit.peak_bytes).cell.label]
        space = RecipeSpace(replace(matrix, cells=[cell]), machine)
        fitter, (settings,) = BudgetFitter(space, evaluator, fits[0].budget_bytes), space.listed
        found = fitter.fit(settings, ALL_SAVERS) or fitter.shrink(settings, ALL_SAVERS)
        if found and (changes := format_changes(settings, found)):
            label = f"{cell.label}, with {' / '.join(changes)}"
            added.append(replace(cell, label=label, settings=found, baseline=None, for_budget=True))
    return replace(matrix, cells=[*matrix.cells, *added])
