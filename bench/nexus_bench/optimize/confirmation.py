"""Stage 4: measures the finalists and the baseline as an ordinary matrix, on the matrix's seeds.

The earlier stages used another seed and other validation data, so these results are free of their
selection bias. The report's own decision rule chooses the winner among the few finalists.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from nexus_bench.analysis.recommendation import Recommendation
from nexus_bench.analysis.study import Study, load_study
from nexus_bench.analysis.time_to_target import find_shortest_run, find_target_crossings
from nexus_bench.optimize.algorithm import Candidate, Selection
from nexus_bench.optimize.evaluator import Evaluator
from nexus_bench.optimize.space import format_recipe
from nexus_bench.records.io import write_manifest
from nexus_bench.records.manifest import Objective
from nexus_bench.records.metrics import Measure
from nexus_bench.runner.planning.plan import build_plan
from nexus_bench.runner.sweep import run_sweep
from nexus_bench.spec.matrix import TARGET_RUN_LENGTHS, Matrix, MatrixCell
from nexus_bench.text import escape_unprintable

# The lengths between which the time to the target is interpolated, as fractions of the run.
_TARGET_LENGTHS = (0.125, 0.18, 0.25, *TARGET_RUN_LENGTHS)
_FIRST_TARGET_LENGTHS = (0.5, 1.0)
# The lengths that a recommended run can have, from 1/8 to 1.35. Neighbors differ by 4.4%.
_RECOMMENDED_LENGTHS = tuple(2 ** (exponent / 16) for exponent in range(-48, 8))


class Confirmed(NamedTuple):
    """A matrix whose runs have all finished, and its winner, if any cell is eligible."""

    matrix: Matrix
    decision: Recommendation | None


@dataclass(frozen=True)
class Confirmation:
    """Confirms recipes with the name, seeds and rounds of the user's matrix, `template`."""

    template: Matrix
    evaluator: Evaluator
    objective: Objective
    budget: int

    def run(self, selection: Selection) -> Iterator[Confirmed]:
        """Add one finalist at a time, while none has won or the next is tied with the leader.

        Each yielded result is complete, and is the answer if the search ends before the next.
        """
        matrix = self.create_baseline_matrix(selection.baseline)
        baseline = matrix.cells[0]
        finalists = [c for c in selection.finalists if c.settings != selection.baseline.settings]
        if not finalists:
            yield from self._measure(matrix)
        has_winner = False
        for finalist in finalists:
            if has_winner and not finalist.is_tied:
                return
            label = format_recipe(finalist.settings)
            if label in (cell.label for cell in matrix.cells):
                label += f" #{len(matrix.cells) + 1}"
            cell = replace(baseline, label=label, settings=finalist.tuned_settings)
            for confirmed in self._measure(replace(matrix, cells=[*matrix.cells, cell])):
                yield confirmed
            matrix, decision = confirmed
            if decision is None:
                return
            has_winner = decision.cell.label != baseline.label
            # The rounds so far are not interleaved with the next finalist's, so must not pair them.
            self.evaluator.store.renew_invocation_id()

    def create_baseline_matrix(self, baseline: Candidate) -> Matrix:
        """Return the matrix whose only cell is `baseline`."""
        measures: set[Measure] = {"memory", "throughput", "convergence"}
        if self.objective == "time_to_target":
            measures.add("time_to_target")
        first, label = self.template.cells[0], format_recipe(baseline.settings)
        cell = MatrixCell(
            label=label,
            settings=baseline.tuned_settings,
            baseline=label,
            measures=frozenset(measures),
            for_claim=False,
            seeds=first.seeds,
            rounds=first.rounds,
            target_lengths=_FIRST_TARGET_LENGTHS,
        )
        # A `budget` would make the sweep skip cells by their estimates, and these were measured.
        return replace(
            self.template, cells=[cell], tuning=None, budget=None, baseline_settings=frozenset()
        )

    def publish(self, matrix: Matrix) -> Study:
        """Write the manifest of `matrix`, with the search's own keys, and load its study."""
        store = self.evaluator.store
        manifest = build_plan(matrix, store).manifest
        trials = self.evaluator.trial_log.entries
        keys = {"objective": self.objective, "budget": self.budget, "recipe_trials": trials}
        write_manifest(store.directory, manifest.model_copy(update=keys))
        return load_study([store.directory])

    def _measure(self, matrix: Matrix) -> Iterator[Confirmed]:
        """Yield the result of `matrix`, and again after each refinement of its run lengths."""
        evaluator = self.evaluator
        while True:
            run_sweep(
                matrix,
                evaluator.store,
                evaluator.executor,
                evaluator.console,
                deadline=evaluator.deadline,
            )
            study = self.publish(matrix)
            if study.search_contention:
                evaluator.console.out(escape_unprintable(study.search_contention))
            yield Confirmed(matrix, next(iter(study.recommendations), None))
            cells = [_bracket_target(cell, study) for cell in matrix.cells]
            if cells == matrix.cells or study.search_contention:
                return
            matrix = replace(matrix, cells=cells)


def _bracket_target(cell: MatrixCell, study: Study) -> MatrixCell:
    """Return `cell` with the run lengths next to each seed's crossing of the target loss.

    Other lengths would not change the interpolation, so they are never run. Once those have run,
    it adds the next length above the last crossing, until one run reaches the target on every seed.
    """
    results = next(results for results in study.cells if results.label == cell.label)
    if results.baseline is None or results.baseline is results:
        return cell
    lengths = set(cell.target_lengths)
    steps = {length: max(1, round(length * results.steps)) for length in _TARGET_LENGTHS}
    crossings = find_target_crossings(results, results.baseline).values()
    for crossing in crossings:
        if crossing.outcome != "not reached":
            lengths.update([n for n in steps if steps[n] < crossing.steps][-1:])
        if crossing.outcome != "reached at the shortest length":
            lengths.update([n for n in steps if steps[n] > crossing.steps][:1])
    is_reached = bool(crossings) and all(c.outcome != "not reached" for c in crossings)
    if is_reached and len(lengths) == len(cell.target_lengths):
        # The loss is not monotonic in the length, so a seed can miss the target after its crossing.
        trained = {max(1, round(length * results.steps)) for length in lengths}
        shortest = find_shortest_run(results, results.baseline) or max(trained)
        last_crossing = max(crossing.steps for crossing in crossings)
        counts = {round(length * results.steps) for length in _RECOMMENDED_LENGTHS} - trained
        if count := min((n for n in counts if last_crossing <= n < shortest), default=None):
            lengths.add(round(count / results.steps, len(str(results.steps))))
    return replace(cell, target_lengths=tuple(sorted(lengths)))
