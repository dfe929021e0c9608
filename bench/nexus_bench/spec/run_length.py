"""The rules for `steps`, `tokens` and `epochs`, of which a cell has exactly one.

One level of a matrix, such as `base`, gives at most one. It replaces that of a less specific level.
"""

from collections.abc import Collection

from nexus_bench.records.scale import LENGTH_SETTINGS
from nexus_bench.spec.selectors import CellRow
from nexus_bench.spec.sweeps import SettingValue, read_settings
from nexus_bench.spec.yaml_parser import YamlItem

UNUSED_LENGTH = SettingValue(None, is_explicit=False)


def is_unused_length(setting: str, entry: SettingValue) -> bool:
    return setting in LENGTH_SETTINGS and entry.value is None


def read_level(item: YamlItem, description: str) -> dict[str, YamlItem]:
    """Return the settings of one level of a matrix, and reject two lengths."""
    settings = read_settings(item, description)
    require_one_length(settings, description)
    return settings


def require_one_length(settings: dict[str, YamlItem], description: str) -> None:
    names = [name for name in settings if name in LENGTH_SETTINGS]
    if len(names) > 1:
        raise settings[names[1]].create_error(
            f"{description} has both {names[0]} and {names[1]}, and each sets the length of a "
            "run. Keep one of steps, tokens and epochs."
        )


def list_replaced_lengths(names: Collection[str]) -> list[str]:
    """Return the length settings that a level with the settings `names` replaces."""
    others = [name for name in LENGTH_SETTINGS if name not in names]
    return others if len(others) < len(LENGTH_SETTINGS) else []


def update_row(row: CellRow, changes: CellRow) -> CellRow:
    """Return `row` with the `changes` of a more specific level."""
    return row | dict.fromkeys(list_replaced_lengths(changes), UNUSED_LENGTH) | changes


def scale_length(row: CellRow, factor: float) -> CellRow:
    """Return `row` with a run that is `factor` times as long."""
    name = next(name for name in LENGTH_SETTINGS if row[name].value is not None)
    length = row[name].value * factor
    return row | {name: SettingValue(length if name == "epochs" else max(1, round(length)))}
