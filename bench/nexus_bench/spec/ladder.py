"""The `ladder` key: a list of rungs, each of which changes the settings that define the scale."""

from collections.abc import Collection
from dataclasses import replace
from itertools import pairwise

from nexus_bench.spec.component_lookup import get_matrix_name
from nexus_bench.spec.grid import Grid, build_settings, find_excluded_indices
from nexus_bench.spec.run_length import read_level, update_row
from nexus_bench.spec.selectors import CellRow
from nexus_bench.spec.sweeps import SettingValue, as_mapping, expand_setting, merge_base_options
from nexus_bench.spec.yaml_parser import MAX_CELLS, YamlItem
from nexus_bench.techniques import REGISTRIES

MAX_RUNGS = 20


def read_ladder(ladder: YamlItem, first_row: CellRow) -> list[YamlItem]:
    """Return the rungs of `ladder`, after checking on `first_row` that the scale increases."""
    rungs = ladder.as_list()
    if len(rungs) > MAX_RUNGS:
        raise ladder.create_error(f"ladder has {len(rungs)} rungs, and the limit is {MAX_RUNGS}.")
    rows = [apply_rung(first_row, rung) for rung in rungs]
    for index, (lower, upper) in enumerate(pairwise(rows), start=1):
        if upper in rows[:index]:
            raise rungs[index].create_error("this rung repeats an earlier one. Remove it.")
        lower_size, upper_size = _estimate_compute(lower), _estimate_compute(upper)
        if lower_size and upper_size and upper_size < lower_size:
            raise rungs[index].create_error(
                "this rung is smaller than the one before it, in tokens times parameters. "
                "List the rungs from the smallest to the largest."
            )
    return rungs


def apply_rung(row: CellRow, rung: YamlItem) -> CellRow:
    """Return `row` with the settings of `rung`. Options without a name modify the component."""
    changes = {}
    for setting, item in read_level(rung, "a rung").items():
        value = modify_setting(setting, item, row[setting], "a rung")
        keeps_label = value.label is None and "name" not in as_mapping(item)
        changes[setting] = replace(value, label=row[setting].label) if keeps_label else value
    return update_row(row, changes)


def modify_setting(
    setting: str, item: YamlItem, current: SettingValue, description: str
) -> SettingValue:
    """Return the one value that `item` gives `setting`. It inherits the options of `current`."""
    if setting in REGISTRIES:
        given = {"name": get_matrix_name(current.value), **current.value.get_explicit_options()}
        inherited = {key: YamlItem(value, item.location) for key, value in given.items()}
        item = merge_base_options(setting, item, YamlItem(inherited, item.location))
    first, *others = expand_setting(setting, item)
    if others:
        raise item.create_error(f"{description} cannot be a sweep. List each value separately.")
    return first


def expand_grid(grid: Grid, rungs: list[YamlItem]) -> Grid:
    """Return a copy of `grid` with each of its cells at each rung, compared within that rung."""
    if not rungs:
        return replace(grid, rows=list(grid.rows), baselines=list(grid.baselines))
    if len(grid.rows) * len(rungs) > MAX_CELLS:
        raise rungs[-1].create_error(
            f"the ladder makes more than {MAX_CELLS:,} cells, which is the limit."
        )
    changed = (setting for rung in rungs for setting in rung.as_dict("a rung"))
    expanded = Grid([], [], list(dict.fromkeys([*(grid.axes or ["optimizer"]), *changed])), {})
    for rung_index, rung in enumerate(rungs):
        offset, rows = len(expanded.rows), [apply_rung(row, rung) for row in grid.rows]
        if len(set(map(build_settings, rows))) < len(rows):
            raise rung.create_error(
                "this rung replaces a setting in which the matrix's cells differ. "
                "Remove that setting from the ladder or from the axes."
            )
        expanded.rows += rows
        expanded.baselines += [None if i is None else offset + i for i in grid.baselines]
        expanded.rungs |= dict.fromkeys(range(offset, len(expanded.rows)), rung_index)
        excluded = [apply_rung(row, rung) for row in grid.excluded.values()]
        expanded.excluded |= {build_settings(row): row for row in excluded}
    return expanded


def exclude_rung_cells(grid: Grid, selectors: list[YamlItem], overridden: Collection[str]) -> Grid:
    """Return the expanded `grid` without the cells that match `selectors`."""
    if not selectors:
        return grid
    dropped = find_excluded_indices(selectors, grid.rows, overridden)
    kept = [index for index in range(len(grid.rows)) if index not in dropped]
    if not kept:
        raise selectors[0].create_error("exclude removes every cell.")
    positions: dict[int | None, int] = {index: position for position, index in enumerate(kept)}
    return Grid(
        [grid.rows[index] for index in kept],
        [positions.get(grid.baselines[index]) for index in kept],
        grid.axes,
        grid.excluded | {build_settings(grid.rows[index]): grid.rows[index] for index in dropped},
        {positions[index]: grid.rungs[index] for index in kept},
    )


def _estimate_compute(row: CellRow) -> int:
    """Return tokens times parameters, or 0 if that depends on the data or on a model's files."""
    settings = build_settings(row)
    return 0 if settings.epochs else settings.scale.token_count * settings.scale.parameter_count
