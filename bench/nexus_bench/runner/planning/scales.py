"""Determines each cell's steps and its baseline, which depend on its prepared model and data."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from nexus_bench.records.scale import SCALE_SETTINGS, group_by_scale, serialize_recipe
from nexus_bench.runner.preparation import count_steps, measure_scale
from nexus_bench.spec.matrix import MatrixCell


def resolve_scales(
    cells: Sequence[MatrixCell],
    skipped: Mapping[str, str | None],
    baseline_settings: frozenset[str],
) -> list[MatrixCell]:
    """Return `cells` with their final `steps`, and with baselines at their own scale.

    Args:
        cells: All cells of the matrix.
        skipped: The reason that each cell cannot run, or None, by label.
        baseline_settings: The settings that the matrix's `baseline` names. One that is part of
            the scale asks for a comparison across scales, so the baselines then stay as they are.
    """
    cells = [cell if skipped[cell.label] else _resolve_steps(cell) for cell in cells]
    if not baseline_settings.isdisjoint(SCALE_SETTINGS):
        return cells
    scales = {
        cell: cell.settings.scale if skipped[cell.label] else measure_scale(cell.settings)
        for cell in cells
        if not cell.for_claim
    }
    recipes = {cell.label: serialize_recipe(cell.settings.to_dict()) for cell in scales}
    baselines = {}
    for group in group_by_scale(scales, any("convergence" in cell.measures for cell in scales)):
        labels = {cell.label for cell in group}
        first_by_recipe = {recipes[cell.label]: cell.label for cell in reversed(group)}
        default = None if baseline_settings else group[0].label
        for cell in group:
            if cell.baseline and cell.baseline not in labels:
                baselines[cell.label] = first_by_recipe.get(recipes[cell.baseline], default)
    return [replace(cell, baseline=baselines.get(cell.label, cell.baseline)) for cell in cells]


def _resolve_steps(cell: MatrixCell) -> MatrixCell:
    return replace(cell, settings=cell.settings.replace(steps=max(1, count_steps(cell.settings))))
