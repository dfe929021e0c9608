"""Short, unique cell labels that show only the settings in which the cells differ."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from nexus_bench.spec.run_length import is_unused_length
from nexus_bench.spec.selectors import CellRow
from nexus_bench.spec.sweeps import SettingValue
from nexus_bench.techniques import REGISTRIES
from nexus_bench.techniques.plugin import make_hashable


def label_cells(rows: Sequence[CellRow], axes: Sequence[str]) -> list[str]:
    """Return a label for each row: its axes, then other settings that differ from the first row."""
    varying = {
        setting: _find_varying_options([row[setting] for row in rows])
        for setting in REGISTRIES.keys() & rows[0].keys()
    }
    other_settings = [setting for setting in rows[0] if setting not in axes]
    seen: Counter[str] = Counter()
    labels = []
    for row in rows:
        labeled_settings = [
            *(axes or ["optimizer"]),
            *(s for s in other_settings if row[s] != rows[0][s]),
        ]
        label = " / ".join(
            _format_setting(s, row[s], varying)
            for s in dict.fromkeys(labeled_settings)
            if not is_unused_length(s, row[s])
        )
        while seen[label]:  # user-defined labels can collide
            seen[label] += 1
            label = f"{label} #{seen[label]}"
        seen[label] += 1
        labels.append(label)
    return labels


def _find_varying_options(setting_values: list[SettingValue]) -> set[tuple[str | None, str]]:
    """Return each (label, option) whose value differs among the components with that label."""
    values = defaultdict(set)
    for setting_value in setting_values:
        for option, value in setting_value.value:
            if setting_value.value.has_option(option):
                values[setting_value.label, option].add(make_hashable(value))
    # A plug-in's extra option has no default, so it also varies if only some cells set it.
    extra_options = defaultdict(set)
    for setting_value in setting_values:
        extra_options[setting_value.label, setting_value.value.name].add(
            frozenset(setting_value.value.model_extra or ())
        )
    partially_set = {
        (label, option)
        for (label, _), option_sets in extra_options.items()
        for option in frozenset.union(*option_sets) - frozenset.intersection(*option_sets)
    }
    return partially_set | {key for key, distinct in values.items() if len(distinct) > 1}


def _format_setting(
    setting: str, setting_value: SettingValue, varying: dict[str, set[tuple[str | None, str]]]
) -> str:
    if setting == "tokens":
        return f"tokens={_format_token_count(setting_value.value)}"
    if setting not in REGISTRIES:
        return f"{setting}={_format_value(setting_value.value)}"
    component = setting_value.value
    name = f"{setting}={component.name}" if component.label_includes_setting else component.name
    options = [
        f"{option}={_format_value(component.get_public_options()[option])}"
        for option in component.get_explicit_options()
        if (setting_value.label, option) in varying[setting]
    ]
    return " ".join([setting_value.label or name, *options])


def _format_token_count(count: int) -> str:
    """Return `count` exactly, with a suffix if it then has at most one decimal."""
    for suffix, size in {"T": 10**12, "B": 10**9, "M": 10**6, "k": 10**3}.items():
        if count >= size and count % (size // 10) == 0:
            return f"{count / size:.15g}{suffix}"
    return str(count)


def _format_value(value: Any) -> str:
    if isinstance(value, dict):
        return ",".join(f"{key}:{_format_value(entry)}" for key, entry in value.items())
    if isinstance(value, tuple | list):
        return ",".join(map(_format_value, value))
    if isinstance(value, str):
        return value
    return f"{value:g}" if isinstance(value, float) else str(value).lower()
