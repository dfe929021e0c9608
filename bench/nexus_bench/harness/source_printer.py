"""Formats a value as the Python source that reconstructs it, with the imports that it needs."""

import dataclasses
import inspect
import keyword
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from enum import Enum
from functools import partial, reduce
from itertools import groupby
from typing import Any, NamedTuple

import torch

LINE_WIDTH = 88


class UnprintableError(Exception):
    """The value has no importable name, and does not store its constructor arguments."""


class BracketedSource(NamedTuple):
    """A bracketed expression, formatted on one line if it fits, or else one part per line."""

    opening: str
    parts: list[tuple[str, "Source"]]  # each with its prefix, such as "lr="
    closing: str


Source = str | BracketedSource


class SourcePrinter:
    """Formats values as source, applies `transform_string` to strings, and collects imports."""

    def __init__(self, transform_string: Callable[[str], str] = str) -> None:
        self.known_sources: dict[int, Source] = {}  # predefined source, by the id() of the value
        self._transform_string = transform_string
        self._modules: set[str] = set()
        self._origins: dict[str, str] = {}  # the module of each imported name

    def format_imports(self) -> list[str]:
        """Return the import statements, in one block per import section."""
        names = defaultdict(list)
        for name, module in sorted(self._origins.items()):
            names[module].append(name)
        lines = {(module, 0): f"import {module}" for module in self._modules}
        for module, imported in names.items():
            line = f"from {module} import {', '.join(imported)}"
            wrapped = BracketedSource(
                f"from {module} import (", [("", name) for name in imported], ")"
            )
            lines[module, 1] = line if len(line) <= LINE_WIDTH else wrap_source(wrapped)
        blocks = groupby(
            sorted(lines, key=lambda key: (_get_import_section(key[0]), key)),
            lambda k: _get_import_section(k[0]),
        )
        return ["\n".join(lines[key] for key in block) for _, block in blocks]

    def import_module(self, name: str) -> str:
        """Add `import name` to the imports, and return `name`."""
        self._modules.add(name)
        return name

    def format_call(self, function: Any, /, *args: Any, **kwargs: Any) -> BracketedSource:
        parts = [("", self.format_value(value)) for value in args]
        for key, value in kwargs.items():
            is_identifier = key.isidentifier() and not keyword.iskeyword(key)
            parts.append(
                (f"{key}=", self.format_value(value))
                if is_identifier
                else self._format_unpacked_keyword(key, value)
            )
        return BracketedSource(f"{self.format_value(function)}(", parts, ")")

    def format_value(self, value: Any) -> Source:
        if id(value) in self.known_sources:
            return self.known_sources[id(value)]
        match value:
            case Enum():
                return f"{self.format_value(type(value))}.{value.name}"
            case str():
                return _quote_string(self._transform_string(value))
            case float() if not math.isfinite(value):
                return f'float("{value}")'
            case None | bool() | int() | float() | bytes():
                return repr(value)
            case torch.dtype():
                self.import_module("torch")
                return str(value)
            case torch.device():
                return _quote_string(str(value))
            case partial():
                return self.format_call(partial, value.func, *value.args, **value.keywords)
            case dict():
                pairs = [
                    (f"{self.format_value(k)}: ", self.format_value(v)) for k, v in value.items()
                ]
                return BracketedSource("{", pairs, "}")
            case list():
                return BracketedSource(
                    "[", [("", self.format_value(entry)) for entry in value], "]"
                )
            case set() | frozenset():
                return self.format_call(type(value), sorted(value, key=repr))
            case tuple() if type(value) is tuple:
                parts = [("", self.format_value(entry)) for entry in value]
                return BracketedSource("(", parts, ",)" if len(parts) == 1 else ")")
        if inspect.isclass(value) or inspect.isroutine(value):
            return self._import_name(value)
        return self._format_constructor(value)

    def _format_unpacked_keyword(self, key: str, value: Any) -> tuple[str, Source]:
        return "**", self.format_value({key: value})

    def _format_constructor(self, value: Any) -> BracketedSource:
        """Format a constructor call with the non-default arguments of `value`.

        In a short call, a single required argument is passed by position.
        """
        arguments = dict(_iter_non_default_arguments(value))
        required = [
            parameter.name
            for parameter in inspect.signature(type(value)).parameters.values()
            if parameter.default is parameter.empty and parameter.kind != parameter.KEYWORD_ONLY
        ]
        positional = required if len(required) == 1 and len(arguments) <= 3 else []
        return self.format_call(type(value), *map(arguments.pop, positional), **arguments)

    def _import_name(self, value: Any) -> str:
        """Import `value` from the shortest module path that exports it, and return its name."""
        path, name = str(value.__module__).split("."), value.__qualname__
        if path == ["builtins"]:
            return str(name)
        for module in (".".join(path[:length]) for length in range(1, len(path) + 1)):
            if _get_dotted_attribute(sys.modules.get(module), name) == value:
                if self._origins.setdefault(name.partition(".")[0], module) == module:
                    return str(name)
                return f"{self.import_module(module)}.{name}"
        raise UnprintableError(f"{name} cannot be imported")


def wrap_source(source: Source, start: int = 0, indent: int = 0) -> str:
    """Format `source`, which begins at column `start`, within `LINE_WIDTH`."""
    if isinstance(source, str) or start + len(_format_on_one_line(source)) < LINE_WIDTH:
        return _format_on_one_line(source)
    margin = " " * (indent + 4)
    lines = [
        f"{margin}{label}{wrap_source(part, len(margin + label), indent + 4)},\n"
        for label, part in source.parts
    ]
    return f"{source.opening}\n{''.join(lines)}{' ' * indent}{source.closing.lstrip(',')}"


def _format_on_one_line(source: Source) -> str:
    if isinstance(source, str):
        return source
    parts = ", ".join(label + _format_on_one_line(part) for label, part in source.parts)
    return f"{source.opening}{parts}{source.closing}"


def _iter_non_default_arguments(value: Any) -> Iterator[tuple[str, Any]]:
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    factory_defaults = {f.name: f.default_factory() for f in fields if callable(f.default_factory)}
    for name, parameter in inspect.signature(type(value)).parameters.items():
        if not hasattr(value, name):
            raise UnprintableError(f"{type(value).__name__} does not store its argument {name}")
        if getattr(value, name) != factory_defaults.get(name, parameter.default):
            yield name, getattr(value, name)


def _get_dotted_attribute(module: Any, name: str) -> Any:
    return reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module)


def _quote_string(text: str) -> str:
    literal = repr(text)
    return literal if '"' in text or "'" in text else f'"{literal[1:-1]}"'


def _get_import_section(module: str) -> int:
    """Order imports as: standard library, torch, Nexus, and the user's modules."""
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names:
        return 0
    return {"torch": 1, "nexus": 2, "nexus_bench": 2}.get(package, 3)
