"""The files that hold a search's answer: recommendation.json, recipe.py and best.yaml."""

import io
import os
import re
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError
from pydantic_core import to_jsonable_python
from ruamel.yaml import YAML

from nexus_bench.optimize.space import WORKLOAD_SETTINGS
from nexus_bench.records.io import write_output
from nexus_bench.records.manifest import Objective
from nexus_bench.records.record import PlainSettings, RecordModel
from nexus_bench.redaction import redact_option, redact_secrets
from nexus_bench.runner.processes.client import call_in_worker
from nexus_bench.spec.matrix import Matrix, MatrixCell
from nexus_bench.spec.settings import Settings
from nexus_bench.techniques.component import Component, ExternalComponent
from nexus_bench.techniques.models import HuggingFaceSpec, TimmSpec

RECOMMENDATION, RECIPE_MODULE, BEST_MATRIX = "recommendation.json", "recipe.py", "best.yaml"
ANSWER_OUTPUTS = (RECOMMENDATION, RECIPE_MODULE, BEST_MATRIX)
# A matrix derives their defaults from other settings, so best.yaml always states them.
_DERIVED_SETTINGS = ("model", "data", "task", "loss", "seq_len", "steps", "schedule", "clip")

StopCause = Literal["time limit", "interrupt"]


class RecipeRecommendation(RecordModel):
    """The answer of a search, as recommendation.json stores it."""

    label: str
    settings: PlainSettings  # of the recommended run
    steps: int  # its length; for time_to_target, the shortest that reached the target on every seed
    objective: Objective
    ratio: float | None  # the objective over the baseline's; None if it has no ratio
    low: float | None  # the ends of its 95% confidence interval; None if unknown or unbounded
    high: float | None
    run_time_ratio: float | None = None  # for time_to_target: of `steps`, over the baseline's time
    peak_bytes: int  # measured, on the rank with the highest peak
    budget: int
    val_loss: float | None  # after `steps`, as the mean over the seeds
    baseline: str
    baseline_steps: int
    is_confirmed: bool  # if not, it is the baseline, and confirmation was unfinished or contended
    stopped_by: StopCause | None
    search_seconds: float  # summed over the invocations that resumed this search
    search_key: str  # the digest of the matrix, its inputs, the objective and the budget


def read_recommendation(directory: Path, search_key: str) -> RecipeRecommendation | None:
    """Return the answer that an earlier invocation of the same search stored, or None."""
    try:
        stored = RecipeRecommendation.model_validate_json((directory / RECOMMENDATION).read_bytes())
    except (FileNotFoundError, ValidationError):
        return None
    return stored if stored.search_key == search_key else None


def write_recommendation(directory: Path, recommendation: RecipeRecommendation) -> None:
    write_output(
        directory, RECOMMENDATION, f"{recommendation.model_dump_json(indent=1)}\n".encode()
    )


def write_recipe_files(directory: Path, matrix: Matrix, winner: MatrixCell, steps: int) -> None:
    """Write recipe.py for `steps` of `winner`, and best.yaml for it and the first of `matrix`."""
    run = winner.settings.with_steps(steps)
    source = call_in_worker("nexus_bench.harness.codegen:generate_recipe_module", run)
    write_output(directory, RECIPE_MODULE, source.encode())
    header = "# The baseline, and under `include` the recommended recipe.\n"
    if steps != winner.settings.steps:
        header += f"# Its recommended run has {steps} steps, which is one of `target_lengths`.\n"
    text = header + _format_matrix(directory, matrix, winner)
    write_output(directory, BEST_MATRIX, text.encode())


def _format_matrix(directory: Path, matrix: Matrix, winning_cell: MatrixCell) -> str:
    cell = matrix.cells[0]
    baseline, winner = cell.settings, winning_cell.settings
    changed = [name for name, value in winner if value != getattr(baseline, name)]
    stated = [
        name
        for name, value in baseline
        if name not in changed
        and (name in _DERIVED_SETTINGS or value != Settings.model_fields[name].default)
    ]
    stated += ["teacher"] * baseline.task_spec.uses_teacher

    def format_settings(settings: Settings, names: list[str]) -> dict[str, Any]:
        ordered = sorted(names, key=lambda name: name not in WORKLOAD_SETTINGS)
        return {name: _format_value(getattr(settings, name)) for name in ordered}

    document: dict[str, Any] = {"base": format_settings(baseline, stated)}
    if changed:  # options under `base` would be inherited by the winner, and those of an axis not
        document["matrix"] = format_settings(baseline, changed)
        document["include"] = [format_settings(winner, changed)]
    document |= {"measure": sorted(cell.measures), "seeds": list(cell.seeds), "rounds": cell.rounds}
    if changed and "time_to_target" in cell.measures:
        document["target_lengths"] = list(winning_cell.target_lengths)
    if any(isinstance(value, ExternalComponent) for _, value in (*baseline, *winner)):
        document["root_directory"] = os.path.relpath(matrix.directory, directory.resolve())
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(document, text)
    return text.getvalue()


def _format_value(value: Any) -> Any:
    """Return the value of a setting as a matrix writes it, without secrets."""
    if not isinstance(value, Component):
        return value
    name, options = value.name, to_jsonable_python(value.get_explicit_options())
    if isinstance(value, ExternalComponent):
        name = _make_shareable(value.raw_name, value.matrix_directory)
        options = _make_shareable(options, value.matrix_directory)
    return {"name": name, **options} if options else name


def _make_shareable(value: Any, directory: Path) -> Any:
    """Return `value` with secrets redacted, and absolute paths made relative to `directory`."""
    if isinstance(value, dict):
        return {k: _make_shareable(redact_option(k, v), directory) for k, v in value.items()}
    if isinstance(value, list):
        return [_make_shareable(element, directory) for element in value]
    if not isinstance(value, str):
        return value
    location = value.removeprefix(HuggingFaceSpec.prefix).removeprefix(TimmSpec.prefix)
    if re.match("/[^/]+/", location):
        value = f"{value.removesuffix(location)}./{os.path.relpath(location, directory)}"
    return redact_secrets(value)
