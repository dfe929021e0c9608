"""Short display names for the cells that claims add.

A label lists every setting in which a cell differs from the matrix's first cell, including its
scale. A claim's row needs only the settings that differ between its two cells, and the scale once.
"""

import hashlib
from collections.abc import Iterable
from typing import Final

from nexus_bench.analysis.cell import CellResults
from nexus_bench.analysis.settings import WORKLOAD_SETTINGS
from nexus_bench.analysis.study import Study
from nexus_bench.report.formatting import MULTIPLICATION_SIGN, format_quantity, format_setting
from nexus_bench.techniques.tasks import list_tasks

_OMITTED_SETTINGS: Final = {*WORKLOAD_SETTINGS, "eval_interval", "timeout"} - {"task", "data"}


def get_display_names(study: Study) -> dict[CellResults, str]:
    """Return each cell's label, or its recipe and claim ID if it is at another scale."""
    first, at_matrix_scale = study.first_baseline, set(study.at_matrix_scale.cells)
    names = {cell: cell.label for cell in study.cells}
    for claim in reversed(study.claims):
        results = (result for rung in claim.rungs for result in rung.case_results)
        claim_cells = {cell for result in results for cell in result.case[:2]}
        for cell in claim_cells - at_matrix_scale:
            recipe = describe_shared_settings(cell, cell, first)
            recipe = recipe or _describe_component(cell, "optimizer")
            names[cell] = f"{recipe} (for {claim.criterion.id})"
    return names


def get_cell_anchor(cell: CellResults, prefix: str) -> str:
    """Return the ID of an element that shows `cell`. It contains none of the label's text."""
    return f"{prefix}-{hashlib.sha256(ascii(cell.label).encode()).hexdigest()[:10]}"


def get_contrasting_names(cell: CellResults, other: CellResults) -> tuple[str, str]:
    """Name two cells by the settings in which they differ, such as "wsd" and "cosine"."""
    differing = _find_differing_settings(cell, other)
    if not differing or (has_short_label(cell) and has_short_label(other)):
        return cell.label, other.label
    return _describe_settings(cell, other, differing), _describe_settings(other, cell, differing)


def has_short_label(cell: CellResults) -> bool:
    """Return whether the label names only the matrix's axes, and no scale of a claim or a rung."""
    return not cell.entry.for_claim and cell.entry.rung is None


def describe_shared_settings(cell: CellResults, other: CellResults, first: CellResults) -> str:
    """Describe the settings, other than scale, in which both cells differ from `first`."""
    omitted = {*_find_differing_settings(cell, other), *_OMITTED_SETTINGS}
    if cell.settings.get("data") == first.settings.get("data"):
        omitted.add("data")
    return _describe_settings(
        cell, first, (name for name in _find_differing_settings(cell, first) if name not in omitted)
    )


def describe_scale(cell: CellResults, is_trained: bool) -> list[str]:
    """Describe the model, and the data in a whole run if `is_trained` or else in one step."""
    parts = [_describe_component(cell, "model")]
    if cell.parameter_count:
        parts.append(f"{format_quantity('parameters', cell.parameter_count)} parameters")
    is_labeled = cell.settings.get("task") in list_tasks(lambda t: t.example_kind == "labeled")
    noun = "examples" if is_labeled else "tokens"
    batch, length = cell.settings.get("batch_size"), cell.settings.get("seq_len")
    if is_trained:
        total = format_quantity("count", cell.entry.tokens_per_step * cell.steps)
        return [*parts, f"{total} {noun}"]
    if batch and cell.is_contrastive:
        return [*parts, f"{batch:,} pairs per step"]
    if batch and length and noun == "tokens":
        return [*parts, f"{batch:,} {MULTIPLICATION_SIGN} {length:,} tokens per step"]
    return [*parts, f"{cell.entry.tokens_per_step:,} {noun} per step"]


def name_scales(groups: list[list[CellResults]]) -> list[str]:
    """Name each group of cells by the parts of its scale that differ between the `groups`."""
    firsts = [group[0] for group in groups]
    scales = [cell.scale for cell in firsts]
    is_trained = any(cell.is_trained for group in groups for cell in group)
    names = []
    for cell in firsts:
        *model, length = describe_scale(cell, is_trained=True)
        parts = {
            model[-1]: not all(map(cell.scale.has_same_model_size, scales)),
            length: is_trained and not all(map(cell.scale.has_same_length, scales)),
            f"seq_len {cell.scale.seq_len:,}": len({scale.seq_len for scale in scales}) > 1,
        }
        names.append(", ".join(part for part, differs in parts.items() if differs))
    return names


def get_common_label(cells: list[CellResults]) -> str:
    """Return the words that the labels of all `cells` share."""
    first, *others = (cell.label.split() for cell in cells)
    shared = " ".join(word for word in first if all(word in other for other in others))
    return " / ".join(filter(None, map(str.strip, shared.split("/")))) or cells[0].label


def _find_differing_settings(cell: CellResults, other: CellResults) -> list[str]:
    settings, other_settings = cell.entry.settings, other.entry.settings
    differing = [n for n in settings | other_settings if settings.get(n) != other_settings.get(n)]
    # `tokens` and `epochs` determine `steps`.
    is_steps_derived = not {"tokens", "epochs"}.isdisjoint(differing)
    return [name for name in differing if not (name == "steps" and is_steps_derived)]


def _describe_settings(cell: CellResults, other: CellResults, settings: Iterable[str]) -> str:
    return " / ".join(describe_setting(cell, other, name) for name in settings)


def describe_setting(cell: CellResults, other: CellResults, name: str) -> str:
    """Describe the setting `name` of `cell`, in enough detail to distinguish it from `other`."""
    setting_value, other_value = cell.entry.settings.get(name), other.entry.settings.get(name)
    if not isinstance(setting_value, dict):
        return _format_assignment(name, setting_value)
    if not isinstance(other_value, dict):
        return f"{name}={_describe_component(cell, name).removeprefix(f'{name}=')}"
    if setting_value.get("name") != other_value.get("name"):
        return _describe_component(cell, name)
    changed = (
        _format_assignment(option, value)
        for option, value in setting_value.items()
        if value != other_value.get(option)
    )
    return " ".join([_get_component_name(cell, name), *changed])


def _format_assignment(name: str, value: object) -> str:
    return f"{name}={'none' if value is None else format_setting(value)}"


def _describe_component(cell: CellResults, name: str) -> str:
    """Return a component's name with the non-default options that the cell's label shows."""
    component_name = _get_component_name(cell, name)
    return next(
        (part for part in cell.label.split(" / ") if part.startswith(f"{component_name} ")),
        component_name,
    )


def _get_component_name(cell: CellResults, name: str) -> str:
    value = str(cell.settings.get(name, name))
    qualified = f"{name}={value}"
    return qualified if value == "none" or qualified in cell.label else value
