"""Applies `--set KEY=VALUE` to the parsed matrix, as if the file contained the value."""

from collections.abc import Sequence

from nexus_bench.errors import InputError, format_suggestion
from nexus_bench.spec.run_length import list_replaced_lengths, require_one_length
from nexus_bench.spec.settings import Settings
from nexus_bench.spec.sweeps import as_mapping, list_alternatives, suggest_setting
from nexus_bench.spec.validation import normalize_name
from nexus_bench.spec.yaml_parser import YamlItem, parse_yaml
from nexus_bench.techniques import REGISTRIES


def apply_overrides(top_level: dict[str, YamlItem], assignments: Sequence[str]) -> set[str]:
    """Apply `assignments` to `top_level` in place, and return the changed settings."""
    changed: dict[str, YamlItem] = {}
    for assignment in assignments:
        key, _, text = assignment.partition("=")
        if not text.strip():  # for example, from an unset shell variable
            raise InputError(f"--set {assignment}: write KEY=VALUE, such as steps=50.")
        value = parse_yaml(text.encode(errors="surrogateescape"), f"--set {assignment}")
        path = key.strip().split(".")
        if path[0] in ("base", "matrix") and len(path) > 1:
            path = path[1:]
        if path[0] in Settings.model_fields:
            _override_setting(top_level, path, value)
            changed[path[0]] = value
        elif path[0] in top_level:
            top_level[path[0]] = _set_path(top_level[path[0]], path[1:], value)
        else:
            hint = suggest_setting(path[0])
            if not hint.startswith("It is an option"):
                hint = format_suggestion(path[0], [*Settings.model_fields, *top_level])
            raise value.create_error(f'"{path[0]}" is neither a setting nor a key. {hint}')
    require_one_length(changed, "--set")
    replaced = list_replaced_lengths(changed)
    for setting in replaced:
        _remove_setting(top_level, setting)
    return {*changed, *replaced}


def _remove_setting(top_level: dict[str, YamlItem], setting: str) -> None:
    """Remove `setting` from every level except `base`, which the axes then replace."""

    def remove_key(item: YamlItem, description: str) -> YamlItem:
        entries = item.as_dict(description)
        return YamlItem({k: v for k, v in entries.items() if k != setting}, item.location)

    include = top_level["include"]
    top_level["matrix"] = remove_key(top_level["matrix"], "matrix")
    top_level["include"] = YamlItem(
        [remove_key(entry, "include") for entry in include.as_list()], include.location
    )
    _override_nested_levels(top_level, setting, [], include)


def _set_path(item: YamlItem, path: Sequence[str], value: YamlItem) -> YamlItem:
    """Return a copy of `item` in which the nested key `path` has `value`."""
    if not path:
        return value
    entries = item.value if isinstance(item.value, dict) else {}
    child = _set_path(entries.get(path[0], YamlItem(None, value.location)), path[1:], value)
    return YamlItem(entries | {path[0]: child}, item.location)


def _override_setting(top_level: dict[str, YamlItem], path: list[str], value: YamlItem) -> None:
    setting, *option = path
    if option and (setting not in REGISTRIES or len(option) > 1):
        raise value.create_error(f'"{".".join(path)}" is not an option.')
    axes, base = top_level["matrix"].as_dict("matrix"), top_level["base"].as_dict("base")
    current = axes.get(setting, base.get(setting, YamlItem({}, value.location)))

    def apply_override(item: YamlItem) -> YamlItem:
        values = [
            alternative for element in item.as_list() for alternative in list_alternatives(element)
        ]
        if option:
            return YamlItem(
                [YamlItem(as_mapping(v) | {option[0]: value}, v.location) for v in values],
                item.location,
            )
        return YamlItem(
            [
                selected
                for new in value.as_list() or [value]
                for selected in _select_by_name(new, values)
            ],
            value.location,
        )

    top_level["matrix"] = _set_path(top_level["matrix"], [setting], apply_override(current))
    entries = []
    for entry in top_level["include"].as_list():
        if local_value := entry.as_dict("include").get(setting):
            entry = _set_path(entry, [setting], apply_override(local_value if option else current))
        entries.append(entry)
    top_level["include"] = YamlItem(entries, top_level["include"].location)
    _override_nested_levels(top_level, setting, option, value)


def _override_nested_levels(
    top_level: dict[str, YamlItem], setting: str, option: list[str], value: YamlItem
) -> None:
    """Apply an override to every ladder, and to the `base` of every claim group.

    An option is set there. A whole setting is removed, so that it is inherited from the matrix.
    """

    def override_level(level: YamlItem) -> YamlItem:
        if not isinstance(level.value, dict) or setting not in level.value:
            return level
        settings = dict(level.value)
        local_value = settings.pop(setting)
        if option:
            options = as_mapping(local_value) | {option[0]: value}
            settings[setting] = YamlItem(options, local_value.location)
        return YamlItem(settings, level.location)

    def override_ladder(ladder: YamlItem) -> YamlItem:
        rungs: list[YamlItem] = []
        for rung in ladder.as_list():
            changed = override_level(rung)
            # The override can remove the only difference between two rungs.
            if changed is rung or changed.to_python() not in [r.to_python() for r in rungs]:
                rungs.append(changed)
        return YamlItem(rungs, ladder.location)

    def override_group(entry: YamlItem) -> YamlItem:
        for key, override in (("base", override_level), ("ladder", override_ladder)):
            if isinstance(entry.value, dict) and key in entry.value:
                entry = _set_path(entry, [key], override(entry.value[key]))
        return entry

    claims = top_level["claims"]
    top_level["claims"] = YamlItem(list(map(override_group, claims.as_list())), claims.location)
    top_level["ladder"] = override_ladder(top_level["ladder"])


def _select_by_name(new: YamlItem, values: list[YamlItem]) -> list[YamlItem]:
    """Return the entries of `values` whose name is `new`, with their options, or else `[new]`."""

    def has_name(item: YamlItem) -> bool:
        name = as_mapping(item).get("name")
        return name is not None and normalize_name(str(name.value)) == normalize_name(new.value)

    return (list(filter(has_name, values)) if isinstance(new.value, str) else []) or [new]
