"""Matches the cells of BASE with those of NEW. Labels can change, so settings decide."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from nexus_bench.analysis.cell import CellResults
from nexus_bench.analysis.settings import find_differing_paths, flatten_settings, serialize_settings

_FlatSettings = dict[str, Any]


def match_cells(base: list[CellResults], new: list[CellResults]) -> dict[CellResults, CellResults]:
    """Return a one-to-one mapping from cells of `base` to cells of `new`, in BASE's order."""
    base_settings, new_settings = (
        {cell: _get_untuned_settings(cell) for cell in side} for side in (base, new)
    )
    matches = _match_equal_settings(base_settings, new_settings)
    # The remaining cells may differ in settings that only one version has.
    known_paths = _collect_paths(base_settings.values()) & _collect_paths(new_settings.values())
    matched = {*matches, *matches.values()}
    matches |= _match_equal_settings(
        *(
            {
                cell: _filter_settings(settings, known_paths)
                for cell, settings in side.items()
                if cell not in matched
            }
            for side in (base_settings, new_settings)
        )
    )
    return {cell: matches[cell] for cell in base if cell in matches}


def describe_changed_settings(base: CellResults, new: CellResults) -> list[str]:
    """Describe each setting that differs between `base` and `new`."""
    base_settings, new_settings = _get_untuned_settings(base), _get_untuned_settings(new)
    return [
        f"{path} {new_settings[path]} instead of {base_settings[path]}"
        for path in find_differing_paths(base_settings, new_settings)
    ]


def _match_equal_settings(
    base: dict[CellResults, _FlatSettings], new: dict[CellResults, _FlatSettings]
) -> dict[CellResults, CellResults]:
    """Match cells with equal settings. Ties are resolved by label, and then by order."""
    unmatched: dict[str, dict[str, CellResults]] = defaultdict(dict)
    for cell in reversed(new):
        unmatched[serialize_settings(new[cell])][cell.label] = cell
    candidates = {cell: unmatched[serialize_settings(settings)] for cell, settings in base.items()}
    same_label = {
        c: by_label.pop(c.label) for c, by_label in candidates.items() if c.label in by_label
    }
    return same_label | {
        c: by_label.popitem()[1]
        for c, by_label in candidates.items()
        if by_label and c not in same_label
    }


def _qualify_path(settings: _FlatSettings, path: str) -> tuple[str, Any]:
    """Qualify an option by its component, since Lion may gain an option that AdamW has."""
    setting, _, option = path.partition(".")
    return path, settings.get(setting) if option else None


def _collect_paths(cells: Iterable[_FlatSettings]) -> set[tuple[str, Any]]:
    return {_qualify_path(settings, path) for settings in cells for path in settings}


def _filter_settings(settings: _FlatSettings, known_paths: set[tuple[str, Any]]) -> _FlatSettings:
    return {
        path: value
        for path, value in settings.items()
        if _qualify_path(settings, path) in known_paths
    }


def _get_untuned_settings(cell: CellResults) -> _FlatSettings:
    # Tuned values are excluded, because a code change can move the best learning rate.
    return flatten_settings(cell.entry.settings)
