"""Operations on stored settings that do not depend on which settings exist."""

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from nexus_bench.records.record import PlainSettings
from nexus_bench.records.scale import SCALE_SETTINGS

# The timeout does not affect what a run measures.
_IGNORED_SETTING = "timeout"
# These settings define the workload and the device. The others define the recipe.
WORKLOAD_SETTINGS = (*SCALE_SETTINGS, "data", "task", "device", "estimate")


def flatten_settings(settings: PlainSettings) -> dict[str, Any]:
    """Flatten `settings` to paths, such as "optimizer" and "optimizer.weight_decay"."""
    flat = {}
    for setting, value in settings.items():
        if isinstance(value, dict):
            for option, option_value in value.items():
                flat[setting if option == "name" else f"{setting}.{option}"] = option_value
        else:
            flat[setting] = value
    return flat


def select_chosen_settings(settings: PlainSettings) -> PlainSettings:
    """Return `settings` without the timeout, and without `steps` if another length sets it."""
    is_steps_derived = settings.get("tokens") or settings.get("epochs")
    omitted = {_IGNORED_SETTING, "steps"} if is_steps_derived else {_IGNORED_SETTING}
    return {name: value for name, value in settings.items() if name not in omitted}


def serialize_settings(flat: dict[str, Any]) -> str:
    """Return a canonical string that is equal for equivalent flattened settings."""
    relevant = {path: value for path, value in flat.items() if path != _IGNORED_SETTING}
    return json.dumps(relevant, sort_keys=True)


def find_differing_paths(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    """Return the shared paths whose values differ. A later version may add other paths."""
    shared = (path for path in first if path in second and path != _IGNORED_SETTING)
    return [path for path in shared if first[path] != second[path]]


def collect_distinct_values(all_settings: Iterable[dict[str, Any]]) -> dict[str, list[Any]]:
    """Return the distinct values of each path, in order of first appearance."""
    seen: dict[str, dict[str, Any]] = defaultdict(dict)
    for flat in all_settings:
        for path, value in flat.items():
            seen[path].setdefault(repr(value), value)
    return {path: list(values.values()) for path, values in seen.items()}
