"""Finds the cells that match a selector, such as an `exclude` entry or the `baseline`.

A set of cells is a bit mask with one bit per cell, which keeps thousands of selectors over
thousands of cells fast.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from nexus_bench.errors import format_suggestion
from nexus_bench.spec.component_lookup import (
    get_matrix_name,
    list_built_in_classes,
    resolve_component_class,
)
from nexus_bench.spec.sweeps import (
    SettingValue,
    as_mapping,
    parse_component,
    parse_scalar,
    read_settings,
)
from nexus_bench.spec.yaml_parser import YamlItem
from nexus_bench.techniques import REGISTRIES, Component
from nexus_bench.techniques.plugin import make_hashable

CellRow = dict[str, SettingValue]  # every setting of one cell


class CellIndex:
    """Maps each name, label and option value to the mask of the cells that have it."""

    def __init__(self, rows: Sequence[CellRow]) -> None:
        self._all_mask = (1 << len(rows)) - 1
        self._masks: defaultdict[tuple[str, str, Any], int] = defaultdict(int)
        self._components: defaultdict[str, dict[Component, None]] = defaultdict(dict)
        for index, row in enumerate(rows):
            for setting, setting_value in row.items():
                self._components[setting][setting_value.value] = None
                for key, value in _list_index_keys(setting, setting_value):
                    self._masks[setting, key, value] |= 1 << index

    def select(self, selector: YamlItem, description: str) -> int:
        """Return the mask of the cells that have one of the selector's values for each setting."""
        mask = self._all_mask
        for setting, values in read_settings(selector, description).items():
            any_mask = 0
            for value in values.as_list() or [values]:
                any_mask |= self.find_by_value(setting, value)
            mask &= any_mask
        return mask

    def find_by_value(self, setting: str, item: YamlItem) -> int:
        """Return the mask of the cells whose `setting` matches `item`."""
        if setting not in REGISTRIES:
            return self._masks[setting, "", parse_scalar(setting, item)]
        if not isinstance(item.value, dict | list) and (
            label_mask := self._masks[setting, "label", str(item.value)]
        ):
            return label_mask
        mask = 0
        for name in _list_matching_names(setting, item, self._components[setting]):
            entries = as_mapping(item) | {"name": YamlItem(name, item.location)}
            index_keys = dict(
                _list_index_keys(
                    setting, parse_component(setting, YamlItem(entries, item.location))
                )
            )
            all_mask = self._all_mask
            for key in entries:
                all_mask &= self._masks[setting, key, index_keys[key]]
            mask |= all_mask
        return mask


def list_set_bits(mask: int) -> list[int]:
    """Return the indices of the cells in `mask`."""
    return [index for index, bit in enumerate(reversed(f"{mask:b}")) if bit == "1"]


def _list_index_keys(setting: str, setting_value: SettingValue) -> Iterator[tuple[str, Any]]:
    if setting in REGISTRIES:
        yield from (("name", get_matrix_name(setting_value.value)), ("label", setting_value.label))
        yield from ((option, make_hashable(value)) for option, value in setting_value.value)
    else:
        yield "", setting_value.value


def _list_matching_names(
    setting: str, item: YamlItem, components: Iterable[Component]
) -> list[str]:
    """Return the name in `item` or, if it has only options, every name that has those options."""
    entries, classes = as_mapping(item), list_built_in_classes(setting)
    if "name" in entries:
        resolve_component_class(setting, entries["name"])
        return [entries["name"].value]
    options = entries.keys() - {"label"}
    names = [n for n, cls in classes.items() if options <= cls.get_option_names()]
    names += dict.fromkeys(
        get_matrix_name(c)
        for c in components
        if c.name not in classes and options <= c.get_options().keys()
    )
    if not names:
        valid = sorted({option for cls in classes.values() for option in cls.model_fields})
        unknown = min(options - set(valid) or options)
        raise item.create_error(
            f'no {setting} has the option "{unknown}" here. {format_suggestion(unknown, valid)}'
        )
    return names
