"""A study: the cells, searches and claim results of one or more merged result directories."""

from collections import defaultdict
from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import NamedTuple

from nexus_bench.analysis.cell import CellResults
from nexus_bench.analysis.claims import ClaimCase, ClaimResult, combine_rungs, evaluate_claim
from nexus_bench.analysis.comparability import can_pool, get_experiment_id
from nexus_bench.analysis.drift_correction import normalize_step_times
from nexus_bench.analysis.loading import RecipeTrial, ResultSet, SearchResult, load_result_set
from nexus_bench.analysis.recommendation import (
    Recommendation,
    is_timed,
    recommend_recipe,
    select_objective,
)
from nexus_bench.analysis.scales import group_cells_by_scale
from nexus_bench.analysis.settings import WORKLOAD_SETTINGS, serialize_settings
from nexus_bench.analysis.warnings import (
    get_input_warnings,
    get_loss_warnings,
    get_ratio_warnings,
    get_repetition_warnings,
    get_scale_warnings,
    get_timing_warnings,
)
from nexus_bench.errors import ExitCode
from nexus_bench.records.criteria import Criterion
from nexus_bench.records.manifest import Manifest, Objective
from nexus_bench.records.metrics import Measure
from nexus_bench.records.record import FAILURES

# The distinct cases of one claim, by the scale at which they ran.
_CasesByScale = dict[Hashable, dict[ClaimCase, None]]


class LinkedClaim(NamedTuple):
    """A claim's result, and the report that holds its evidence."""

    result: ClaimResult
    report_url: str = ""  # empty for the report that shows it


@dataclass(frozen=True)
class Study:
    """The input of every report and of the regression gate."""

    manifests: list[Manifest]
    cells: list[CellResults]
    searches: list[SearchResult]
    claims: list[ClaimResult]
    # In a published report: the claims, by ID, whose verdict comes from another report.
    external_claims: Mapping[str, LinkedClaim] = field(default_factory=dict)
    recipe_trials: list[RecipeTrial] = field(default_factory=list)  # those of `optimize`

    @property
    def warnings(self) -> list[str]:
        """The warnings that qualify a comparison of the study's cells."""
        cells = self.at_matrix_scale.cells
        return (
            get_input_warnings(self.cells)
            + get_repetition_warnings(self.cells)
            + get_scale_warnings(self.matrix_cells)
            + get_timing_warnings(cells)
            + get_loss_warnings(cells)
            + get_ratio_warnings(cells)
        )

    @property
    def current_claims(self) -> list[ClaimResult]:
        """The claims that no other report supersedes."""
        return [claim for claim in self.claims if claim.criterion.id not in self.external_claims]

    @property
    def name(self) -> str:
        return " + ".join(dict.fromkeys(manifest.name for manifest in self.manifests))

    @cached_property
    def first_baseline(self) -> CellResults:
        return next((cell for cell in self.cells if cell.baseline is cell), self.cells[0])

    @property
    def matrix_cells(self) -> list[CellResults]:
        """The cells on the matrix's axes, without those that claims or the budget added."""
        cells = [c for c in self.cells if not (c.entry.for_claim or c.entry.for_budget)]
        return cells or self.cells

    @property
    def is_about_claims(self) -> bool:
        """Whether it has over twice as many claims as cells, so that its report leads with them."""
        return len(self.claims) > 2 * len(self.matrix_cells)

    @cached_property
    def at_matrix_scale(self) -> "Study":
        """The study without the cells that claims added at other scales, for tables and plots."""
        scales = {_get_scale_id(cell) for cell in self.matrix_cells}
        return self.select_cells(
            [c for c in self.cells if not c.entry.for_claim or _get_scale_id(c) in scales]
        )

    def select_cells(self, cells: list[CellResults]) -> "Study":
        """Return a study of only `cells` and their searches."""
        labels = {cell.label for cell in cells}
        searches = [search for search in self.searches if not labels.isdisjoint(search.cells)]
        return replace(self, cells=cells, searches=searches)

    @property
    def budget(self) -> int | None:
        return _get_budget(self.manifests)

    @property
    def search_objective(self) -> Objective | None:
        """The objective of the `optimize` command that wrote the study, or None for a sweep."""
        return next((m.objective for m in self.manifests if m.objective), None)

    @property
    def search_contention(self) -> str:
        """The contention that keeps a search for a timed objective from confirming, or ""."""
        objective, cell = self.search_objective, next((c for c in self.cells if c.contention), None)
        if not (objective and is_timed(objective) and cell):
            return ""
        return (
            f"The step time of {cell.label} is unusable ({cell.contention}). Run the same command "
            "on an idle machine to time it again."
        )

    @cached_property
    def recommendations(self) -> list[Recommendation]:
        """The recommendation at each scale that has one, largest scale first."""
        if self.search_contention:  # another cell would win by default
            return []
        return [
            recommendation
            for cells in reversed(group_cells_by_scale(self.matrix_cells))
            if (objective := self.search_objective or select_objective(cells, self.budget))
            if (recommendation := recommend_recipe(cells, objective, self.budget))
        ]

    @cached_property
    def measures(self) -> set[Measure]:
        # A lone baseline reaches its own target without any time_to_target run.
        requested = {measure for manifest in self.manifests for measure in manifest.measure}
        planned = {run_key.measure for cell in self.cells for run_key in cell.runs}
        return planned | (requested & {"time_to_target"})

    @property
    def machines(self) -> set[str]:
        return {record.provenance.machine for cell in self.cells for record in cell.records}

    @property
    def exit_code(self) -> ExitCode:
        statuses = {failure.status for cell in self.cells for failure in cell.failures}
        failed = statuses & FAILURES or any(search.failures for search in self.searches)
        measured = "diverged" in statuses or any(cell.results for cell in self.cells)
        return ExitCode.DONE if measured and not failed else ExitCode.NOT_MEASURED


def load_study(directories: Sequence[Path]) -> Study:
    """Load and merge the result `directories`, and evaluate their claims."""
    result_sets = [load_result_set(path) for path in directories]
    merger = _CellMerger()
    label_maps = [merger.add_result_set(result_set) for result_set in result_sets]
    cells = merger.cells

    searches: dict[str, SearchResult] = {}
    claims: dict[str, tuple[Criterion, _CasesByScale]] = {}
    for result_set, label_map in zip(result_sets, label_maps, strict=True):
        for entry in result_set.manifest.cells:
            cell = cells[label_map[entry.label]]
            if cell.baseline is None and entry.baseline is not None:
                cell.baseline = cells[label_map[entry.baseline]]
        for search in result_set.searches:
            labels = [label_map[label] for label in search.cells]
            if search.best or labels[0] not in searches:
                warm_start = search.warm_start and label_map.get(search.warm_start)
                searches[labels[0]] = replace(search, cells=labels, warm_start=warm_start)
        for claim in result_set.manifest.claims:
            _, by_scale = claims.setdefault(claim.model_dump_json(exclude={"cases"}), (claim, {}))
            scale_by_rung: dict[int | None, Hashable] = {}
            for case_entry in claim.cases:
                pair = cells[label_map[case_entry.cell]], cells[label_map[case_entry.baseline]]
                case = ClaimCase(*pair, case_entry.figure)
                # The cases of one rung must all hold, even if their baselines differ in size.
                scale = scale_by_rung.setdefault(case_entry.rung, case.scale_key)
                by_scale.setdefault(scale if claim.is_about_loss else None, {})[case] = None
    for search in searches.values():
        for label in search.cells:
            cells[label].is_lr_at_boundary = search.best is not None and search.is_at_boundary
    manifests = [result_set.manifest for result_set in result_sets]
    _replace_baselines_over_budget(list(cells.values()), _get_budget(manifests))
    normalize_step_times(list(cells.values()))

    return Study(
        manifests,
        list(cells.values()),
        list(searches.values()),
        [
            combine_rungs(evaluate_claim(criterion, list(cases)) for cases in by_scale.values())
            for criterion, by_scale in claims.values()
        ],
        recipe_trials=[trial for result_set in result_sets for trial in result_set.recipe_trials],
    )


def _get_budget(manifests: list[Manifest]) -> int | None:
    return next((manifest.budget for manifest in manifests if manifest.budget), None)


def _replace_baselines_over_budget(cells: list[CellResults], budget: int | None) -> None:
    """Give the cells of a baseline that exceeds `budget` the first of them that fits instead."""
    groups = defaultdict(list)
    for cell in cells:
        if cell.baseline and cell.baseline.exceeds_budget(budget) and not cell.entry.for_claim:
            groups[cell.baseline].append(cell)
    for baseline, group in groups.items():
        if first := next((c for c in group if c.runs and not c.exceeds_budget(budget)), None):
            for cell in group:
                cell.baseline, cell.replaced_baseline = first, baseline


class _CellMerger:
    """Collects cells under unique labels, and pools replicates of one experiment."""

    def __init__(self) -> None:
        self.cells: dict[str, CellResults] = {}
        self._labels_by_settings: dict[str, list[str]] = defaultdict(list)

    def add_result_set(self, result_set: ResultSet) -> dict[str, str]:
        """Add the cells of `result_set`, and return the merged label for each original label."""
        label_map: dict[str, str] = {}
        used_labels: set[str] = set()
        for cell in result_set.cells:
            same_settings = self._labels_by_settings[get_experiment_id(cell)]
            poolable = (label for label in same_settings if can_pool(self.cells[label], cell))
            label = next((label for label in poolable if label not in used_labels), None)
            if label is None:
                label = _make_unique_label(cell.label, self.cells)
                self.cells[label] = replace(cell, label=label)
                same_settings.append(label)
            else:
                self.cells[label] = _pool_cells(self.cells[label], cell)
            label_map[cell.label] = label
            used_labels.add(label)
        return label_map


def _get_scale_id(cell: CellResults) -> str:
    return serialize_settings(
        {setting: cell.entry.settings.get(setting) for setting in WORKLOAD_SETTINGS}
    )


def _pool_cells(first: CellResults, second: CellResults) -> CellResults:
    runs = dict(first.runs)
    for run_key, records in second.runs.items():
        known = runs.get(run_key, [])
        merged = known + [record for record in records if record not in known]
        # Failures sort first, so a result in one directory overrides a crash in the other.
        runs[run_key] = sorted(merged, key=lambda r: (r.status not in FAILURES, r.finished))
    with_runs = [cell for cell in (first, second) if cell.runs] or [first]
    seeds = list(dict.fromkeys(seed for cell in with_runs for seed in cell.seeds))
    directory = (first if first.results else second).directory
    return CellResults(
        first.label, with_runs[0].entry, seeds, runs, with_runs[0].blocking_failure, directory
    )


def _make_unique_label(label: str, used_labels: Container[str]) -> str:
    candidates = (label if number == 1 else f"{label} ({number})" for number in count(1))
    return next(candidate for candidate in candidates if candidate not in used_labels)
