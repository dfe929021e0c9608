"""Converts a matrix and overrides that are Python objects to what their YAML would give."""

import io
import json
import os
import sys
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import count, dropwhile
from typing import Any

from ruamel.yaml import YAML

from nexus_bench.errors import InputError
from nexus_bench.spec.yaml_parser import MAX_CELLS, MAX_DEPTH, MAX_VALUES, YamlItem
from nexus_bench.techniques import REGISTRIES
from nexus_bench.techniques.plugin import MAIN_MODULE_ADVICE, PLUGIN_NAME_FORMAT

Overrides = Mapping[str, Any] | Sequence[str]


def convert_value(root: object, root_location: str, root_keys: Sequence[str] = ()) -> YamlItem:
    """Return `root` as a tree whose locations are subscripts, such as `matrix["base"]["steps"]`.

    Args:
        root: Scalars, paths, sequences, arrays and mappings. A plug-in may be its callable.
        root_location: The name of `root` in error messages.
        root_keys: The matrix keys that lead to `root`.
    """
    value_counter = count()

    def convert(value: Any, location: str, keys: Sequence[str], depth: int) -> YamlItem:
        if depth > MAX_DEPTH or next(value_counter) > MAX_VALUES:
            raise InputError(
                f"{root_location}: contains itself, is nested more than {MAX_DEPTH} deep, or has "
                f"more than {MAX_VALUES:,} values."
            )
        if hasattr(value, "tolist") and not callable(value):  # NumPy, pandas and torch
            value = value.tolist()
        if isinstance(value, Mapping):
            entries = {
                key: convert(child, f"{location}[{json.dumps(key)}]", [*keys, key], depth + 1)
                for key, child in zip(map(str, value), value.values(), strict=True)
            }
            return YamlItem(entries, location)
        if isinstance(value, Sequence) and not isinstance(value, str | bytes):
            if len(value) > MAX_CELLS:
                raise InputError(f"{location}: a list may hold at most {MAX_CELLS:,} values.")
            items = [convert(v, f"{location}[{i}]", keys, depth + 1) for i, v in enumerate(value)]
            return YamlItem(items, location)
        if callable(value) and _is_component_name(keys):
            return YamlItem(_get_import_name(value, location), location)
        return YamlItem(_convert_scalar(value, location), location)

    return convert(root, root_location, root_keys, depth=0)


def format_overrides(overrides: Overrides, budget: str | int | None = None) -> list[str]:
    """Return `overrides` and `budget` as assignments of the form KEY=VALUE, as given to --set."""
    if isinstance(overrides, Mapping):
        assignments = [_format_assignment(key, value) for key, value in overrides.items()]
    elif isinstance(overrides, str) or not all(isinstance(text, str) for text in overrides):
        raise InputError(f'overrides={overrides!r} is invalid. Give a dict: {{"steps": 50}}.')
    else:
        assignments = list(overrides)
    return assignments if budget is None else [*assignments, _format_assignment("budget", budget)]


def _format_assignment(key: str, value: object) -> str:
    item = convert_value(value, f"overrides[{json.dumps(key)}]", str(key).split("."))
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.width = True, sys.maxsize
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump([item.to_python()], text)  # a bare scalar would get an end-of-document marker
    return f"{key}={text.getvalue().strip()[1:-1]}"


def _convert_scalar(value: object, location: str) -> object:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, int) and abs(value) >= 2**64:
        raise InputError(f"{location}: an integer must be less than 2^64.")
    if value is None or isinstance(value, str | int | float):
        return json.loads(json.dumps(value))  # a subclass, such as an enum, becomes its base type
    raise InputError(
        f"{location}: a value of type {type(value).__name__} cannot be sent to the worker "
        "processes. Give a string, number, path, list or dict. For a model, dataset or optimizer, "
        f"give the function or class that builds it, or its name as {PLUGIN_NAME_FORMAT}."
    )


def _is_component_name(keys: Sequence[str]) -> bool:
    """Return whether `keys` lead to a setting such as `model`, or to its `name`."""
    from_setting = list(dropwhile(lambda key: key not in REGISTRIES, keys))
    return bool(from_setting) and from_setting[1:] in ([], ["name"])


def _get_import_name(value: Any, location: str) -> object:
    """Return the "module:callable" by which a worker imports `value`."""
    if not (name := getattr(value, "__qualname__", None)):  # an instance, such as a model
        return _convert_scalar(value, location)
    module = getattr(value, "__module__", "")
    found = reduce(
        lambda owner, key: getattr(owner, key, None), name.split("."), sys.modules.get(module)
    )
    if module == "__main__" or found != value:
        raise InputError(f"{location}: {name} cannot be imported. {MAIN_MODULE_ADVICE}.")
    return f"{module}:{name}"
