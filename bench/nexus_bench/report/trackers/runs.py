"""Converts a result directory to what every tracker receives: one run for each cell and seed.

IDs are derived from the records, so an export keeps no state of its own, and any later export of
the directory, or of a copy, finds the same runs. A run's ID does not depend on which probes have
finished. It changes when the run's curve could, because MLflow and W&B cannot replace a curve.
"""

import json
import re
from collections import Counter, defaultdict
from dataclasses import astuple, dataclass
from datetime import datetime
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, Final, Protocol

from nexus_bench.analysis.cell import NOT_RUN, CellResults, RunKey
from nexus_bench.analysis.study import load_study
from nexus_bench.analysis.table import RESULT_COLUMNS, CsvRow, iter_result_rows
from nexus_bench.records.io import read_records
from nexus_bench.records.record import FAILURES, UNKEYED_SETTINGS, Record
from nexus_bench.redaction import anonymize_text, redact_option
from nexus_bench.text import escape_unprintable
from nexus_bench.workloads.digests import compute_digest

UNFINISHED: Final = "unfinished"  # the status of a run that still lacks a probe's result
MAX_NAME_LENGTH: Final = 80  # with its suffixes, a name stays within W&B's 128 characters
MAX_VALUE_LENGTH: Final = 5000  # MLflow accepts 6,000

_SETTING_COLUMNS: Final = ("ranks", "lr", "seed")
_LABEL_COLUMNS: Final = (
    *("cell", "status", "reason", "basis", "contention", "target", "baseline", "commit"),
)
METRIC_COLUMNS: Final = [
    name for name in RESULT_COLUMNS if name not in (*_SETTING_COLUMNS, *_LABEL_COLUMNS, "scale")
]

Scalar = bool | int | float | str


@dataclass(frozen=True)
class TrackedRun:
    """One cell and seed. Its text is anonymized, and its keys are valid in every tracker."""

    id: str
    name: str  # ends with the labels that qualify its values, since a plot's legend shows it
    settings: dict[str, Scalar]  # constant for one `id`
    labels: dict[str, str]  # the same keys in every run; empty where a label does not apply
    metrics: dict[str, float]  # the final values, by their columns in results.csv
    curves: dict[int, dict[str, float]]  # by step; once it is not empty, constant for one `id`
    finished: datetime

    @property
    def digest(self) -> str:
        """A digest of the content, which tells whether a tracker's copy is current."""
        return compute_digest(*map(str, astuple(self)))


@dataclass(frozen=True)
class TrackedSweep:
    id: str
    name: str  # includes `id`, so two result directories of one matrix stay apart
    runs: list[TrackedRun]


class RunWriter(Protocol):
    """Writes the runs of `sweep` to a tracker. Files for a viewer go below `output_directory`."""

    def __init__(self, sweep: TrackedSweep, output_directory: Path) -> None: ...

    def write_run(self, run: TrackedRun) -> None:
        """Create or update `run`, without duplicates even if an earlier call was killed."""


def load_tracked_sweep(directory: Path) -> TrackedSweep:
    """Return the runs in the result directory, except those of cells that have not started."""
    study = load_study([directory])
    # A resumed sweep replaces the records of failures, so they cannot identify it.
    results = [r for r in chain(*read_records(directory).values()) if r.status not in FAILURES]
    if not results:
        return TrackedSweep("", "", [])
    first = min(results, key=lambda record: record.finished)
    # A sweep that follows a pilot starts with copies of the pilot's records.
    sweep_id = compute_digest(first.sitting, " --pilot " in study.manifests[0].command)[:8]
    sweep_name = f"{_clean_text(study.name, MAX_NAME_LENGTH)} {sweep_id}"

    current_keys = {record.key for cell in study.cells for record in cell.records}
    superseded = defaultdict(list)
    for record in results:
        if record.convergence and record.key not in current_keys:
            superseded[_identify_training(record)].append(record.finished)

    cells, runs = {cell.label: cell for cell in study.cells}, []
    occurrences: Counter[str] = Counter()  # two cells may differ only in their labels
    for row in iter_result_rows(study):
        cell = cells[row["cell"]]
        if not cell.records and cell.entry.skipped is None:
            continue
        retraining_count = sum(
            finished < record.finished
            for record in cell.runs.get(RunKey("convergence", row["seed"]), [])[-1:]
            for finished in superseded[_identify_training(record)]
        )
        inputs = _identify_inputs(cell.records[0]) if cell.records else None
        settings = _select_keyed(cell.settings)
        identity = compute_digest(
            sweep_id, study.name, settings, row["seed"], inputs, retraining_count
        )
        occurrences[identity] += 1
        run_id = compute_digest(identity, occurrences[identity])[:12]
        runs.append(_build_run(run_id, cell, row, first.finished))
    return TrackedSweep(sweep_id, sweep_name, runs)


def _identify_inputs(record: Record) -> dict[str, Any]:
    """Return the code, data and hardware behind `record`, which all probes of a cell share."""
    return record.provenance.model_dump(
        include={"versions", "source", "data", "hardware", "dependencies"}
    )


def _identify_training(record: Record) -> str:
    """Return a digest that stays the same if a run is repeated because a plug-in's input changed.

    Such an input is known only after a run, so it cannot be part of `_identify_inputs`.
    """
    settings = _select_keyed(record.settings) | {"threads": None}
    return compute_digest(settings, record.seed, _identify_inputs(record))


def _select_keyed(settings: dict[str, Any]) -> dict[str, Any]:
    return {path: value for path, value in settings.items() if path not in UNKEYED_SETTINGS}


def _build_run(run_id: str, cell: CellResults, row: CsvRow, sweep_start: datetime) -> TrackedRun:
    seed, labels = row["seed"], _build_labels(cell, row)
    qualifiers = [labels["basis"], "contended" * bool(labels["contention"]), labels["status"]]
    shown = ", ".join(q for q in qualifiers if q not in ("", "measured", "ok", UNFINISHED))
    name = f"{_clean_text(cell.label, MAX_NAME_LENGTH)}, seed {seed}"
    settings = _select_keyed(cell.settings) | {column: row[column] for column in _SETTING_COLUMNS}
    curves = {}
    for point in cell.training_runs[seed].curve if seed in cell.training_runs else ():
        values = point.model_dump(exclude={"step"}, exclude_none=True)
        values["tokens"] = point.step * cell.entry.tokens_per_step
        curves[point.step] = {f"curves/{key}": value for key, value in values.items()}
    records = (records for key, records in cell.runs.items() if key.seed in (seed, None))
    return TrackedRun(
        id=run_id,
        name=f"{name} ({shown})" if shown else name,
        settings={
            _clean_key(path): _clean_value(redact_option(path.partition(".")[2], value))
            for path, value in settings.items()
            if value is not None
        },
        labels=labels,
        metrics={name: row[name] for name in METRIC_COLUMNS if isinstance(row[name], int | float)},
        curves=curves,
        finished=max((record.finished for record in chain(*records)), default=sweep_start),
    )


def _build_labels(cell: CellResults, row: CsvRow) -> dict[str, str]:
    labels = {column: row[column] for column in _LABEL_COLUMNS}
    if row["reason"] == NOT_RUN:
        labels["status"] = UNFINISHED
    if cell.profile and cell.profile.is_contended and not labels["contention"]:
        labels["contention"] = "contention: the profiled run waited for a CPU"
    labels["hardware"] = cell.provenance and cell.provenance.hardware
    labels["timing_needs"] = cell.required_hardware
    labels["mfu_peak"] = cell.profile and cell.profile.peak_source
    return {name: _clean_text(text or "") for name, text in labels.items()}


@cache
def _clean_key(path: str) -> str:
    """Return a setting's `path` in characters that every tracker accepts, and keep it distinct."""
    key = re.sub(r"[^\w.]", "_", anonymize_text(path), flags=re.ASCII)[:MAX_NAME_LENGTH]
    return key if key == path else f"{key}_{compute_digest(path)[:6]}"


def _clean_value(value: Any) -> Scalar:
    if isinstance(value, bool | int | float):
        return value
    return _clean_text(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


@cache
def _clean_text(text: str, max_length: int = MAX_VALUE_LENGTH) -> str:
    text = escape_unprintable(anonymize_text(text))
    return text if len(text) <= max_length else text[: max_length - 1] + "…"
