"""Loads and validates a matrix file."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, get_args

from pydantic import ByteSize, Field, field_validator

from nexus_bench.records.criteria import Criterion, GateThresholds, InputModel
from nexus_bench.records.manifest import CaseEntry, ClaimEntry
from nexus_bench.records.metrics import Measure
from nexus_bench.records.record import Probe
from nexus_bench.spec.builtin_matrices import EXPERIMENTS_DIRECTORY
from nexus_bench.spec.claims import ResolvedClaim, read_claims
from nexus_bench.spec.component_lookup import use_matrix_directory
from nexus_bench.spec.grid import build_grid, build_settings
from nexus_bench.spec.labels import label_cells
from nexus_bench.spec.ladder import exclude_rung_cells, expand_grid, read_ladder
from nexus_bench.spec.overrides import apply_overrides
from nexus_bench.spec.settings import Settings
from nexus_bench.spec.trackers import read_trackers
from nexus_bench.spec.tuning import Tuning, read_tuning
from nexus_bench.spec.validation import match_name, validate_item
from nexus_bench.spec.yaml_parser import MAX_CELLS, YamlItem, parse_yaml, read_document
from nexus_bench.techniques.component import ExternalComponent
from nexus_bench.techniques.plugin_types import LossPlugin

TUNING_SEED = 2**31  # above every seed that a matrix may report
MAX_ROUNDS = 1000
MAX_SEEDS = 1000
MAX_RUNS = 200_000
MAX_TARGET_LENGTH = 100
TARGET_RUN_LENGTHS = (0.35, 0.5, 0.7, 1.0, 1.4)  # fractions of `steps`, for time_to_target


class MatrixHeader(InputModel):
    """The top-level keys that hold numbers, text or lists of numbers."""

    name: str | None = Field(None, description="The report's title. By default, the file's name.")
    seeds: (
        Annotated[int, Field(ge=1, le=MAX_SEEDS)]
        | Annotated[
            list[Annotated[int, Field(ge=0, lt=TUNING_SEED)]],
            Field(min_length=1, max_length=MAX_SEEDS),
        ]
    ) = Field(3, description="A count, or a list.")
    rounds: int = Field(5, ge=1, le=MAX_ROUNDS, description="Timed runs per cell.")
    target_lengths: tuple[Annotated[float, Field(gt=0, le=MAX_TARGET_LENGTH)], ...] = Field(
        TARGET_RUN_LENGTHS,
        min_length=1,
        description="The run lengths of time_to_target, as fractions of `steps`.",
    )
    budget: ByteSize | None = Field(None, description="Memory per rank, such as 80GiB.")
    save_model: bool = Field(False, description="Keep each cell's trained model in DIR/models.")
    root_directory: Path = Field(
        Path(), description="The directory that paths are relative to, relative to the matrix."
    )

    @field_validator("budget")
    @classmethod
    def _require_unit(cls, budget: ByteSize | None) -> ByteSize | None:
        if budget is not None and budget < 1024:
            raise ValueError("give a unit, as in 80GiB")
        return budget


TOP_LEVEL_KEYS = (
    *MatrixHeader.model_fields,
    *("base", "matrix", "exclude", "include", "baseline", "measure", "tune", "claims", "gate"),
    *("ladder", "export"),
)


@dataclass(frozen=True)
class MatrixCell:
    """One combination of settings, and what to measure for it."""

    label: str
    settings: Settings
    baseline: str | None
    measures: frozenset[Measure]
    for_claim: bool  # it was added only because a claim needs it
    seeds: tuple[int, ...]
    rounds: int
    rung: int | None = None  # its index in a ladder
    for_budget: bool = False  # it was added because no listed cell fits the budget
    target_lengths: tuple[float, ...] = TARGET_RUN_LENGTHS
    has_explicit_task: bool = False


@dataclass(frozen=True)
class Matrix:
    """A validated matrix, with its axes expanded into cells."""

    name: str
    cells: list[MatrixCell]
    tuning: Tuning | None
    claims: list[ClaimEntry]
    gate: GateThresholds
    budget: int | None = None
    save_model: bool = False
    trackers: tuple[str, ...] = ()  # the key `export`
    explicit_keys: frozenset[str] = frozenset()  # the settings and top-level keys that are given
    baseline_settings: frozenset[str] = frozenset()  # those that `baseline` names
    directory: Path = Path()  # to which its paths are relative

    @property
    def seeds(self) -> list[int]:
        """The seeds of all cells. After a pilot, a cell may use only the first few."""
        return list(dict.fromkeys(seed for cell in self.cells for seed in cell.seeds))


def load_matrix(path: Path, overrides: Sequence[str] = (), shown_as: str | None = None) -> Matrix:
    """Read, validate and expand a matrix file.

    Args:
        path: The YAML file.
        overrides: Assignments of the form KEY=VALUE, as given to --set.
        shown_as: The file's name in error messages. It defaults to `path`.

    Raises:
        InputError: If the file or an override is invalid.
    """
    # For a built-in matrix, paths from --set are relative to the current directory.
    directory = Path() if path.parent == EXPERIMENTS_DIRECTORY else path.parent
    return read_matrix(read_document(path, shown_as or str(path)), overrides, directory, path.stem)


def create_matrix(overrides: Sequence[str], name: str) -> Matrix:
    """Return the matrix `name` that has only `overrides`, as given to --set, and defaults."""
    return read_matrix(parse_yaml(b"base: {}", "--set"), overrides, Path(), name)


def read_matrix(
    document: YamlItem, overrides: Sequence[str], directory: Path, default_name: str
) -> Matrix:
    """Validate and expand a parsed matrix, whose paths are relative to `directory`."""
    top_level = _read_top_level(document)
    overridden = apply_overrides(top_level, overrides)
    header = _read_header(top_level, document)
    directory /= header.root_directory
    if not os.path.isdir(directory):  # noqa: PTH112 (Path's can raise)
        raise top_level["root_directory"].create_error(
            f"root_directory: there is no directory {directory}. It is relative to the matrix."
        )
    with use_matrix_directory(directory):
        matrix = _build_matrix(document, top_level, overridden, header)
    return replace(matrix, name=header.name or default_name, directory=directory.resolve())


def _build_matrix(
    document: YamlItem, top_level: dict[str, YamlItem], overridden: set[str], header: MatrixHeader
) -> Matrix:
    measures = _read_measures(top_level["measure"])
    if header.save_model and "convergence" not in _add_prerequisites(measures):
        raise top_level["save_model"].create_error(
            "save_model needs a training run. Add convergence to measure, or remove save_model."
        )

    template = build_grid(top_level, overridden)
    ladder = read_ladder(top_level["ladder"], template.rows[0])
    grid = exclude_rung_cells(expand_grid(template, ladder), template.rung_exclusions, overridden)
    grid_cell_count = len(grid.rows)
    claims = read_claims(top_level["claims"], grid, template, ladder)
    if len(grid.rows) > MAX_CELLS:
        raise top_level["claims"].create_error(
            f"this makes more than {MAX_CELLS:,} cells, which is the limit."
        )
    cell_measures = [
        set(measures if index < grid_cell_count else ()) for index in range(len(grid.rows))
    ]
    for claim in claims:
        for index in (
            cell_index for case in claim.cases for cell_index in (case.cell, case.baseline)
        ):
            cell_measures[index] |= claim.definition.get_measures()

    labels = label_cells(grid.rows, grid.axes)
    listed_seeds = range(header.seeds) if isinstance(header.seeds, int) else header.seeds
    seeds = tuple(dict.fromkeys(listed_seeds))
    cells = [
        MatrixCell(
            label=labels[index],
            settings=build_settings(grid.rows[index]),
            baseline=None if baseline is None else labels[baseline],
            measures=_add_prerequisites(cell_measures[index]),
            for_claim=index >= grid_cell_count,
            seeds=seeds,
            rounds=header.rounds,
            target_lengths=tuple(sorted({*header.target_lengths, 1.0})),
            rung=grid.rungs.get(index),
            has_explicit_task=grid.rows[index]["task"].is_explicit,
        )
        for index, baseline in enumerate(grid.baselines)
    ]
    cells = _set_loss_scoring(cells)
    _require_distinct(cells, document)
    explicit = {name for row in grid.rows for name, entry in row.items() if entry.is_explicit}
    tuning = read_tuning(top_level["tune"], [cell.settings for cell in cells], explicit)
    if tuning is None and any(claim.definition.tuned for claim in claims):
        tuning = Tuning()
    if (run_count := sum(_count_runs(cell, tuning) for cell in cells)) > MAX_RUNS:
        raise document.create_error(
            f"its {len(cells):,} cells need up to {run_count:,} runs, and the limit is "
            f"{MAX_RUNS:,}. Reduce `seeds`, `rounds` or `tune.trials`, or split the matrix."
        )
    return Matrix(
        name=header.name or "",
        cells=cells,
        tuning=tuning,
        claims=[_build_claim_entry(claim, labels) for claim in claims],
        gate=validate_item(GateThresholds, top_level["gate"], "gate"),
        budget=header.budget and int(header.budget),
        save_model=header.save_model,
        trackers=read_trackers(top_level["export"]),
        explicit_keys=frozenset(
            explicit | {key for key, item in top_level.items() if item.value is not None}
        ),
        baseline_settings=frozenset(top_level["baseline"].as_dict("baseline")),
    )


def _count_runs(cell: MatrixCell, tuning: Tuning | None) -> int:
    """Return an upper bound on the runs of `cell`, which may share some with other cells."""
    trial_count = max(tuning.trials) if tuning and tuning.get_space(cell.settings) else 0
    runs_by_measure: dict[Measure, int] = {
        "throughput": cell.rounds,
        "convergence": len(cell.seeds) + trial_count,
        "time_to_target": len(cell.seeds) * len(cell.target_lengths),
    }
    return sum(runs_by_measure.get(measure, 1) for measure in cell.measures)


def _set_loss_scoring(cells: list[MatrixCell]) -> list[MatrixCell]:
    """Set the default `score` of custom losses.

    Different losses have different scales, so a loss scores itself only if all cells share it.
    """
    score = "itself" if len({cell.settings.loss for cell in cells}) == 1 else "task"
    return [
        replace(cell, settings=cell.settings.with_options({"loss.score": score}))
        if isinstance(cell.settings.loss, LossPlugin) and cell.settings.loss.score is None
        else cell
        for cell in cells
    ]


def _require_distinct(cells: list[MatrixCell], document: YamlItem) -> None:
    """Reject cells that records could not distinguish, because they shorten absolute paths."""
    seen: dict[str, MatrixCell] = {}
    for cell in cells:
        if any(isinstance(value, ExternalComponent) for _, value in cell.settings):
            duplicate = seen.setdefault(json.dumps(cell.settings.to_dict(), sort_keys=True), cell)
            if duplicate is not cell:
                raise document.create_error(
                    f'two cells are both "{duplicate.label}" once absolute paths are shortened '
                    "for the report. Write those paths relative to the matrix."
                )


def _read_top_level(document: YamlItem) -> dict[str, YamlItem]:
    if not document.value:
        raise document.create_error(
            "the file is empty. `nexus-bench init` writes a matrix to start from."
        )
    for key, item in document.as_dict("a matrix file").items():
        if key in Settings.model_fields:
            raise item.create_error(
                f'"{key}" is a setting. Put it under `base`, or under `matrix`.'
            )
    defaults = dict.fromkeys(TOP_LEVEL_KEYS, YamlItem(None, document.location))
    return defaults | document.require_keys("a matrix file", TOP_LEVEL_KEYS)


def _read_header(top_level: dict[str, YamlItem], document: YamlItem) -> MatrixHeader:
    items = {
        key: top_level[key] for key in MatrixHeader.model_fields if top_level[key].value is not None
    }
    return validate_item(MatrixHeader, YamlItem(items, document.location), "the matrix")


def _read_measures(item: YamlItem) -> set[str]:
    if item.value is None:
        return set(get_args(Probe)) - {"profile"}
    if not item.as_list():
        raise item.create_error(f"measure is empty. Choose from: {', '.join(get_args(Measure))}.")
    return {match_name(entry, "measure", get_args(Measure)) for entry in item.as_list()}


def _add_prerequisites(measures: set[str]) -> frozenset[Measure]:
    if "time_to_target" in measures:
        measures = measures | {"convergence", "throughput"}
    if "profile" in measures:  # the profiler slows a step, so other runs must time it
        measures = measures | {"throughput"}
    return frozenset(measure for measure in get_args(Measure) if measure in measures)


def _build_claim_entry(claim: ResolvedClaim, labels: list[str]) -> ClaimEntry:
    return ClaimEntry(
        **claim.definition.model_dump(include=set(Criterion.model_fields)),
        cases=[
            CaseEntry(cell=labels[c], baseline=labels[b], figure=figure, rung=rung)
            for c, b, figure, rung in claim.cases
        ],
    )
