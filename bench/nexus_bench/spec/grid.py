"""Expands `base`, `matrix`, `include`, `exclude` and `baseline` into cells and their baselines."""

import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass, field

from nexus_bench.spec.run_length import (
    UNUSED_LENGTH,
    is_unused_length,
    list_replaced_lengths,
    read_level,
    update_row,
)
from nexus_bench.spec.selectors import CellIndex, CellRow, list_set_bits
from nexus_bench.spec.settings import Settings
from nexus_bench.spec.sweeps import (
    SettingValue,
    as_mapping,
    count_combinations,
    expand_setting,
    list_alternatives,
    merge_base_options,
    read_settings,
)
from nexus_bench.spec.yaml_parser import MAX_CELLS, YamlItem


@dataclass
class Grid:
    rows: list[CellRow]
    baselines: list[int | None]  # an index into `rows` for each row
    axes: list[str]  # the settings that vary, in the file's order
    excluded: dict[Settings, CellRow]
    rungs: dict[int, int] = field(default_factory=dict)  # by index into `rows`, for a ladder
    rung_exclusions: list[YamlItem] = field(default_factory=list)  # they name a ladder's setting


def build_settings(row: CellRow) -> Settings:
    # Each value has been validated already, where its line number was known.
    settings = Settings.model_construct(
        **{name: entry.value for name, entry in row.items() if not is_unused_length(name, entry)}
    ).with_dependent_defaults([name for name, entry in row.items() if entry.is_explicit])
    if settings.tokens:  # the planner corrects this if the data determines the size of an example
        return settings.replace(steps=max(1, settings.tokens // settings.tokens_per_step))
    return settings


def build_grid(top_level: dict[str, YamlItem], overridden: Collection[str]) -> Grid:
    """Return the cells that the matrix's keys define.

    Args:
        top_level: The value of each top-level key.
        overridden: The settings that --set changed. The file's selectors may no longer match them.
    """
    for section in ("base", "matrix"):
        for key, item in top_level[section].as_dict(section).items():
            if key in top_level:
                raise item.create_error(
                    f'"{key}" is not a setting. Put it at the top level, unindented.'
                )
    base = read_level(top_level["base"], "base")
    setting_values = _expand_axes(
        base, read_level(top_level["matrix"], "matrix"), top_level["matrix"]
    )
    axes = [setting for setting, values in setting_values.items() if len(values) > 1]
    rows = _build_rows(setting_values)
    included = _build_included_rows(
        top_level["include"], base, rows[0], max_count=MAX_CELLS - len(rows)
    )

    rung_settings = {
        setting: item
        for rung in top_level["ladder"].as_list()
        for setting, item in read_settings(rung, "a rung").items()
    }
    for key in ("include", "baseline"):
        _reject_rung_settings(top_level[key], key, rung_settings)
    exclusions = _list_nonempty_entries(top_level["exclude"])
    rung_exclusions = [e for e in exclusions if rung_settings.keys() & e.as_dict("exclude")]
    exclusions = [entry for entry in exclusions if entry not in rung_exclusions]
    dropped = find_excluded_indices(exclusions, rows, overridden)
    kept = [row for row_index, row in enumerate(rows) if row_index not in dropped] + included
    if not kept:
        raise top_level["exclude"].create_error("exclude removes every cell.")
    unique: dict[Settings, CellRow] = {}
    for row in kept:
        unique.setdefault(build_settings(row), row)
    dropped_rows = {build_settings(rows[row_index]): rows[row_index] for row_index in dropped}
    excluded = {settings: row for settings, row in dropped_rows.items() if settings not in unique}
    rows = list(unique.values())
    baselines = _assign_baselines(top_level["baseline"], rows, axes, overridden)
    return Grid(rows, baselines, axes, excluded, rung_exclusions=rung_exclusions)


def _reject_rung_settings(entries: YamlItem, key: str, rung_settings: dict[str, YamlItem]) -> None:
    """Reject a setting that a rung would replace. Options without a name only modify one."""
    replaced = [setting for setting, item in rung_settings.items() if "name" in as_mapping(item)]
    replaced += list_replaced_lengths(replaced)
    for entry in entries.as_list():
        for setting, item in entry.as_dict(key).items():
            if setting in replaced:
                raise item.create_error(
                    f"{key} applies at every rung, and the ladder replaces its {setting}. "
                    "Remove it here. To omit a cell at some rungs, use `exclude`."
                )


def _expand_axes(
    base: dict[str, YamlItem], axes: dict[str, YamlItem], matrix: YamlItem
) -> dict[str, list[SettingValue]]:
    """Return all values of every setting, including the settings that the file omits."""
    items_by_setting: dict[str, list[YamlItem]] = {}
    for setting, axis in axes.items():
        if not axis.as_list():
            raise axis.create_error(
                f'the axis "{setting}" is empty. Give it a value, or remove it.'
            )
        values = [value for entry in axis.as_list() for value in list_alternatives(entry)]
        items_by_setting[setting] = [
            merge_base_options(setting, value, base.get(setting)) for value in values
        ]
    for setting, item in base.items():
        if setting in list_replaced_lengths(axes):
            _expand_all(setting, list_alternatives(item))  # only to validate it
        else:
            items_by_setting.setdefault(setting, list_alternatives(item))

    cell_count = math.prod(
        sum(map(count_combinations, items)) for items in items_by_setting.values()
    )
    if cell_count > MAX_CELLS:
        raise matrix.create_error(
            f"the axes make {cell_count:,} cells, and the limit is {MAX_CELLS:,}."
        )
    for setting in base.keys() & axes.keys():
        _validate_shadowed_base(setting, base[setting], items_by_setting[setting])
    setting_values = {
        setting: _expand_all(setting, items) for setting, items in items_by_setting.items()
    }
    for setting in list_replaced_lengths(setting_values):
        setting_values[setting] = [UNUSED_LENGTH]
    for setting, info in Settings.model_fields.items():
        setting_values.setdefault(setting, [SettingValue(info.default, is_explicit=False)])
    return setting_values


def _validate_shadowed_base(setting: str, base: YamlItem, axis: list[YamlItem]) -> None:
    """Validate the value in `base`, even if an axis replaces it in every cell."""
    inherited = [option for item in axis for option in as_mapping(item).values()]
    if not all(option in inherited for option in as_mapping(base).values()):
        _expand_all(setting, list_alternatives(base))


def _expand_all(setting: str, items: list[YamlItem]) -> list[SettingValue]:
    return list(
        dict.fromkeys(
            setting_value for item in items for setting_value in expand_setting(setting, item)
        )
    )


def _build_rows(setting_values: dict[str, list[SettingValue]]) -> list[CellRow]:
    return [
        dict(zip(setting_values, row, strict=True))
        for row in itertools.product(*setting_values.values())
    ]


def _list_nonempty_entries(item: YamlItem) -> list[YamlItem]:
    """Return the entries of `item` without empty ones, which would match every cell."""
    return [entry for entry in item.as_list() if entry.value not in (None, {})]


def _build_included_rows(
    include: YamlItem, base: dict[str, YamlItem], first_row: CellRow, max_count: int
) -> list[CellRow]:
    """Return the cells of `include`. Omitted settings come from `first_row`."""
    rows: list[CellRow] = []
    for entry in _list_nonempty_entries(include):
        items_by_setting = {
            setting: [
                merge_base_options(setting, value, base.get(setting))
                for element in item.as_list() or [item]
                for value in list_alternatives(element)
            ]
            for setting, item in read_level(entry, "include").items()
        }
        if (
            len(rows)
            + math.prod(sum(map(count_combinations, items)) for items in items_by_setting.values())
            > max_count
        ):
            raise entry.create_error(
                f"this makes more than {MAX_CELLS:,} cells, which is the limit."
            )
        setting_values = {
            setting: _expand_all(setting, items) for setting, items in items_by_setting.items()
        }
        rows += [update_row(first_row, row) for row in _build_rows(setting_values)]
    return rows


def find_excluded_indices(
    selectors: list[YamlItem], rows: list[CellRow], overridden: Collection[str]
) -> set[int]:
    """Return the indices of the `rows` that match a selector, each of which must match one."""
    index, excluded_mask = CellIndex(rows), 0
    for selector in selectors:
        mask = index.select(selector, "exclude")
        if not mask and not index.select(rest := _drop_settings(selector, overridden), "exclude"):
            raise selector.create_error(
                f"this exclude matches no cell. {_explain_no_match(rest, index)}"
            )
        excluded_mask |= mask
    return set(list_set_bits(excluded_mask))


def _assign_baselines(
    baseline: YamlItem, rows: list[CellRow], axes: list[str], overridden: Collection[str]
) -> list[int | None]:
    """Return the index of each row's baseline, which matches it on all other axes, or None."""
    named = read_settings(baseline, "baseline")
    if not named:
        return [0] * len(rows)
    index = CellIndex(rows)
    removed_settings = [
        s
        for s in overridden
        if s in named and not index.select(_keep_setting(baseline, s), "baseline")
    ]
    candidates = list_set_bits(index.select(_drop_settings(baseline, removed_settings), "baseline"))
    if not candidates:
        raise baseline.create_error(
            f"the baseline matches no cell. {_explain_no_match(baseline, index)}"
        )

    def get_other_axes(row: CellRow) -> tuple[SettingValue, ...]:
        return tuple(row[axis] for axis in axes if axis not in named)

    first_indices = {
        get_other_axes(rows[row_index]): row_index for row_index in reversed(candidates)
    }
    return [first_indices.get(get_other_axes(row)) for row in rows]


def _drop_settings(selector: YamlItem, settings: Collection[str]) -> YamlItem:
    return YamlItem(
        {s: item for s, item in selector.value.items() if s not in settings}, selector.location
    )


def _keep_setting(selector: YamlItem, setting: str) -> YamlItem:
    return _drop_settings(selector, selector.value.keys() - {setting})


def _explain_no_match(selector: YamlItem, index: CellIndex) -> str:
    for setting, item in selector.value.items():
        if not index.select(_keep_setting(selector, setting), "it"):
            return f"No cell has {setting} {item.to_python()}."
    return "Each value occurs, but never all in one cell."
