"""Loads one result directory, and resolves the record keys and labels in its manifest."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from nexus_bench.analysis.cell import NOT_RUN, CellResults, RunFailure, RunKey
from nexus_bench.analysis.edges import list_flagged_paths
from nexus_bench.errors import InputError
from nexus_bench.records.io import read_manifest, read_records
from nexus_bench.records.manifest import LR_PATH, CellEntry, Manifest, RecipeTrialEntry, SearchEntry
from nexus_bench.records.ownership import MANIFEST
from nexus_bench.records.record import FAILURES, Record
from nexus_bench.records.search_range import SearchRange


class TrialResult(NamedTuple):
    """One trial of a hyperparameter search. `record` is None until it has run."""

    values: dict[str, Any]
    record: Record | None

    @property
    def lr(self) -> float:
        return float(self.values[LR_PATH])

    @property
    def options(self) -> dict[str, Any]:
        """The searched values other than the learning rate."""
        return {path: value for path, value in self.values.items() if path != LR_PATH}

    @property
    def loss(self) -> float | None:
        training = self.record.convergence if self.record else None
        return training.val_loss if training else None


@dataclass(frozen=True)
class SearchResult:
    """A hyperparameter search, with the result of each trial."""

    cells: list[str]
    space: dict[str, list[Any]]
    trials: list[TrialResult]
    best: TrialResult | None
    ranges: dict[str, SearchRange]
    edge_paths: list[str]  # where the best value is at an edge of what was searched
    warm_start: str | None

    @property
    def is_at_boundary(self) -> bool:
        """Whether the best learning rate is at an edge."""
        return LR_PATH in self.edge_paths

    @property
    def option_paths(self) -> list[str]:
        """The searched paths other than the learning rate."""
        return [path for path in (*self.ranges, *self.space) if path != LR_PATH]

    @property
    def failures(self) -> list[Record]:
        records = (trial.record for trial in self.trials if trial.record)
        return [record for record in records if record.status in FAILURES]


class RecipeTrial(NamedTuple):
    """One trial of `optimize`. `record` is None if it was not trained."""

    entry: RecipeTrialEntry
    record: Record | None


class ResultSet(NamedTuple):
    """The contents of one result directory."""

    manifest: Manifest
    cells: list[CellResults]
    searches: list[SearchResult]
    recipe_trials: list[RecipeTrial]


def load_result_set(path: Path) -> ResultSet:
    """Load the result directory `path`, and raise `InputError` if it is inconsistent."""
    manifest, records = read_manifest(path), read_records(path)
    if error := _find_manifest_error(manifest):
        raise InputError(f"{path / MANIFEST}: is damaged ({error}). Run the matrix again.")
    search_results = _load_searches(manifest.searches, records)
    unresolved = {
        label: search_result
        for search_result in search_results
        if not search_result.best
        for label in search_result.cells
    }
    cells = []
    for entry in manifest.cells:
        runs = {run_key: records.get(key, []) for run_key, key in _get_record_keys(entry).items()}
        blocking_failure = (
            None if runs else _find_blocking_failure(entry, unresolved.get(entry.label))
        )
        seeds = list(entry.seeds or manifest.seeds)
        cells.append(CellResults(entry.label, entry, seeds, runs, blocking_failure, path.resolve()))
    for record in (record for cell in cells for record in cell.records):
        if record.status == "ok" and not _has_result(record):
            raise InputError(
                f"{path}: the record {record.probe}-{record.key} is damaged (it has no result). "
                "Delete it and run the matrix again."
            )
    recipe_trials = [
        RecipeTrial(trial, records[trial.key][-1] if trial.key in records else None)
        for trial in manifest.recipe_trials
    ]
    return ResultSet(manifest, cells, search_results, recipe_trials)


def _find_manifest_error(manifest: Manifest) -> str | None:
    labels = {entry.label for entry in manifest.cells}
    cases = [case for claim in manifest.claims for case in claim.cases]
    referenced = {
        *(entry.baseline for entry in manifest.cells if entry.baseline is not None),
        *(label for search in manifest.searches for label in search.cells),
        *(label for case in cases for label in (case.cell, case.baseline)),
    }
    if not manifest.cells or not manifest.seeds:
        return "it has no cells or no seeds"
    if len(labels) < len(manifest.cells):
        return "two cells have the same label"
    if unknown := referenced - labels:
        return f'it refers to a cell "{min(unknown)}" that it does not contain'
    if not all(isinstance(entry.settings.get("steps"), int) for entry in manifest.cells):
        return "a cell has no steps"
    for claim in manifest.claims:
        if not claim.cases or (claim.kind != "better" and None in [c.figure for c in claim.cases]):
            return f'the claim "{claim.id}" has no case or no `figure` to evaluate'
    for search in manifest.searches:
        if search.best not in (None, *range(len(search.trials))):
            return "a search chose a trial that it does not contain"
        if not search.cells or any(LR_PATH not in trial.values for trial in search.trials):
            return "a search has no cells or no learning rates"
        if any(search.ranges.keys() - trial.values.keys() for trial in search.trials):
            return "a trial lacks a value of its search"
    return None


def _has_result(record: Record) -> bool:
    if record.throughput:
        return record.throughput.step_s > 0
    return getattr(record, record.probe) is not None


def _get_record_keys(entry: CellEntry) -> dict[RunKey, str]:
    runs = entry.runs
    keys = {RunKey("memory"): runs.memory, RunKey("communication"): runs.communication}
    keys |= {RunKey("profile"): runs.profile}
    keys |= {RunKey("throughput", round=index): key for index, key in enumerate(runs.throughput)}
    keys |= {RunKey("convergence", seed): key for seed, key in runs.convergence.items()}
    for seed, lengths in runs.lengths.items():
        for steps, key in lengths.items():
            if steps == entry.settings["steps"]:
                keys.setdefault(RunKey("convergence", seed), key)
            else:
                keys[RunKey("time_to_target", seed, steps=steps)] = key
    return {run_key: key for run_key, key in keys.items() if key is not None}


def _load_searches(
    searches: list[SearchEntry], records: dict[str, list[Record]]
) -> list[SearchResult]:
    trials = (trial for search in searches for trial in search.trials if trial.key in records)
    results = {trial.key: TrialResult(trial.values, records[trial.key][-1]) for trial in trials}
    losses = {key: result.loss for key, result in results.items() if result.loss is not None}
    return [_load_search(s, records, list_flagged_paths(s, searches, losses)) for s in searches]


def _load_search(
    search: SearchEntry, records: dict[str, list[Record]], edge_paths: list[str]
) -> SearchResult:
    trials = [
        TrialResult(trial.values, records[trial.key][-1] if trial.key in records else None)
        for trial in search.trials
    ]
    best = None if search.best is None else trials[search.best]
    return SearchResult(
        search.cells, search.space, trials, best, search.ranges, edge_paths, search.warm_start
    )


def _find_blocking_failure(entry: CellEntry, search_result: SearchResult | None) -> RunFailure:
    """Return why a cell has no planned runs."""
    if entry.skipped is not None:
        return RunFailure("skipped", entry.skipped)
    if search_result and search_result.failures:
        failure = search_result.failures[0]
        return RunFailure(failure.status, f"a tuning trial did not finish: {failure.reason}")
    if search_result and search_result.trials:
        without_loss = [
            trial.record for trial in search_result.trials if trial.record and trial.loss is None
        ]
        if len(without_loss) == len(search_result.trials):
            return RunFailure(
                without_loss[0].status, f"no tuning trial gave a loss: {without_loss[0].reason}"
            )
    return RunFailure("skipped", NOT_RUN)
