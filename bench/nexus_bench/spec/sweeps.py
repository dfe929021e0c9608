"""Expands one setting's YAML, a name, a mapping of options or a sweep of either, into values."""

import itertools
import math
from dataclasses import dataclass, field
from typing import Any

from nexus_bench.errors import format_suggestion
from nexus_bench.spec.component_lookup import resolve_component_class
from nexus_bench.spec.settings import Settings
from nexus_bench.spec.validation import normalize_name, validate_item
from nexus_bench.spec.yaml_parser import MAX_CELLS, YamlItem
from nexus_bench.techniques import REGISTRIES, Component
from nexus_bench.techniques.plugin import Plugin

# Holds the names of inherited options. Only a worker can tell which of them a plug-in accepts.
_INHERITED_OPTIONS_KEY = "\0inherited"


@dataclass(frozen=True)
class SettingValue:
    value: Any  # a component or a scalar
    label: str | None = field(default=None, compare=False)
    is_explicit: bool = field(default=True, compare=False)  # a default may depend on other settings


def read_settings(item: YamlItem, description: str) -> dict[str, YamlItem]:
    """Return `item` as a mapping, and reject keys that are not settings."""
    for key, value in item.as_dict(description).items():
        if key not in Settings.model_fields:
            raise value.create_error(
                f'{description} has no setting "{key}". {suggest_setting(key)}'
            )
    return item.as_dict(description)


def suggest_setting(key: str) -> str:
    """Return a hint for the unknown setting `key`, which may be a component's option."""
    option = "lr" if normalize_name(key) == "learningrate" else key
    for setting, registry in REGISTRIES.items():
        for name, cls in registry.items():
            if option in cls.get_option_names():
                return f"It is an option: write `{setting}: {{name: {name}, {option}: ...}}`."
    return format_suggestion(key, Settings.model_fields)


def as_mapping(item: YamlItem) -> dict[str, YamlItem]:
    """Return a component's `name`, `label` and options. A scalar is its name."""
    return dict(item.value) if isinstance(item.value, dict) else {"name": item}


def merge_base_options(setting: str, item: YamlItem, base: YamlItem | None) -> YamlItem:
    """Return `item` with the options that it inherits from `base`.

    If `base` has a name, only that component inherits them. Otherwise, every component inherits
    those options that it has.
    """
    if setting not in REGISTRIES or base is None or is_sweep(base):
        return item
    entries, inherited = as_mapping(item), as_mapping(base)
    inherited.pop("label", None)
    if "name" not in entries:
        return YamlItem(inherited | entries, item.location)
    if "name" in inherited:
        is_same_class = _resolve_classes(setting, entries) == _resolve_classes(setting, inherited)
        return YamlItem(inherited | entries, item.location) if is_same_class else item
    classes = _resolve_classes(setting, entries)
    accepted = {key: v for key, v in inherited.items() if all(k.has_option(key) for k in classes)}
    if inherited_keys := frozenset(
        key for key, v in accepted.items() if key not in entries and not is_sweep(v)
    ):
        accepted[_INHERITED_OPTIONS_KEY] = YamlItem(inherited_keys, item.location)
    return YamlItem(accepted | entries, item.location)


def _resolve_classes(setting: str, entries: dict[str, YamlItem]) -> list[type[Component]]:
    return [resolve_component_class(setting, name) for name in list_alternatives(entries["name"])]


def is_sweep(item: YamlItem) -> bool:
    return isinstance(item.value, dict) and "sweep" in item.value


def list_alternatives(item: YamlItem) -> list[YamlItem]:
    """Return the values of a sweep, or `[item]` if it is not a sweep."""
    if not is_sweep(item):
        return [item]
    values = item.require_keys("a sweep", ["sweep"])["sweep"].as_list()
    if not values:
        raise item.create_error("the sweep is empty. Give it at least one value.")
    return values


def count_combinations(item: YamlItem) -> int:
    """Return how many values `expand_setting` would create, without creating them."""
    options = item.value.values() if isinstance(item.value, dict) else []
    return math.prod(len(list_alternatives(option)) for option in options)


def expand_setting(setting: str, item: YamlItem) -> list[SettingValue]:
    """Return a validated value of `setting` for each combination of the sweeps in `item`."""
    if isinstance(item.value, list):
        raise item.create_error(
            f"{setting} takes one value here. To try several, list them under `matrix`."
        )
    if setting not in REGISTRIES:
        return [SettingValue(parse_scalar(setting, item))]
    if count_combinations(item) > MAX_CELLS:
        raise item.create_error(
            f"its sweeps make {count_combinations(item):,} cells, and the limit is {MAX_CELLS:,}."
        )
    entries = as_mapping(item)
    combinations = itertools.product(*(list_alternatives(option) for option in entries.values()))
    return [
        parse_component(setting, YamlItem(dict(zip(entries, c, strict=True)), item.location))
        for c in combinations
    ]


def parse_scalar(setting: str, item: YamlItem) -> Any:
    if isinstance(item.value, str):
        item = YamlItem(item.value.lower(), item.location)
    return getattr(
        validate_item(Settings, YamlItem({setting: item}, item.location), "the settings"), setting
    )


def parse_component(setting: str, item: YamlItem) -> SettingValue:
    options = as_mapping(item)
    cls = _resolve_class_or_default(setting, options)
    options.pop("name", None)
    inherited_keys = options.pop(_INHERITED_OPTIONS_KEY, None)
    label = options.pop("label", YamlItem(None, item.location))
    if isinstance(label.value, dict | list):
        raise label.create_error(f"a label must be text, not {label.format_value()}.")
    value = validate_item(
        cls, YamlItem(options, item.location), f'{setting} "{cls.name}"', noun="option"
    )
    if inherited_keys and isinstance(value, Plugin):
        value = value.with_attributes(optional_keywords=inherited_keys.value)
    return SettingValue(value, None if label.value is None else str(label.value).strip() or None)


def _resolve_class_or_default(setting: str, entries: dict[str, YamlItem]) -> type[Component]:
    if "name" in entries:
        return resolve_component_class(setting, entries["name"])
    for key, item in entries.items():
        if normalize_name(key) in map(normalize_name, REGISTRIES[setting]) or ":" in key:
            raise item.create_error(
                f"write a {setting} with options as `{{name: {key}, option: value}}`."
            )
    return type(Settings.model_fields[setting].default)
