"""Generates the API reference from the signatures and docstrings of the public packages."""

import enum
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from torch import Tensor

API_PAGE = "docs/api.md"
PUBLIC_MODULES = (
    "nexus.training",
    "nexus.training.optimizers",
    "nexus.training.schedulers",
    "nexus.training.mixed_precision",
    "nexus.training.mixed_precision.packed",
    "nexus.training.distributed",
    "nexus.training.gradient_methods",
    "nexus.training.losses",
    "nexus.training.loop",
    "nexus.integrations.transformers",
    "nexus.integrations.lightning",
    "nexus_bench",
    "nexus_bench.harness.workload",
)
_NOTICE = "<!-- Generated from the docstrings by `nox -s publish`. Do not edit. -->"
_SECTION = re.compile(r"(Args|Attributes|Returns|Yields|Raises|Examples?):\n")
_LINE_LENGTH = 100


def generate_api_reference() -> str:
    """Return the page, with each public object under the first module that exports it."""
    parts, seen = ["# API reference", _NOTICE], set[int]()
    for module_name in PUBLIC_MODULES:
        parts.append(f"## {module_name}")
        for name, value in list_public_objects(module_name):
            if id(value) not in seen:
                seen.add(id(value))
                parts += [f"### {name}", *_format_object(name, value)]
                for member_name, member in list_public_members(value):
                    parts += _format_object(f"{name}.{member_name}", member)
    return "\n\n".join(parts) + "\n"


def list_public_objects(module_name: str) -> Iterator[tuple[str, Any]]:
    """Yield the classes and functions in the module's `__all__`, or else those that it defines."""
    module = importlib.import_module(module_name)
    defined = [
        name
        for name, value in vars(module).items()
        if getattr(value, "__module__", None) == module_name and not name.startswith("_")
    ]
    for name in sorted(getattr(module, "__all__", defined)):
        value = getattr(module, name)
        if inspect.isclass(value) or inspect.isfunction(value):
            yield name, value


def list_public_members(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the methods and properties that a class defines, except plain overrides."""
    for name, member in vars(value).items() if inspect.isclass(value) else ():
        member = getattr(member, "__func__", member)
        # torch copies an inherited `step` into an optimizer's class when it is first constructed.
        is_method = inspect.isfunction(member) and member.__qualname__ == f"{value.__name__}.{name}"
        is_member = is_method or isinstance(member, property | cached_property)
        is_override = any(hasattr(base, name) for base in value.__bases__)
        is_public = not name.startswith("_") or name == "__call__"
        if is_member and is_public and (member.__doc__ or not is_override):
            yield name, member


def list_parameters(value: Any) -> list[inspect.Parameter]:
    """Return the parameters that a caller passes. Callers do not construct the exempt types."""
    is_exempt = inspect.isclass(value) and issubclass(value, enum.Enum | BaseException | Tensor)
    if is_exempt or not callable(value):
        return []
    parameters = inspect.signature(value).parameters.values()
    return [parameter for parameter in parameters if parameter.name not in ("self", "cls")]


def _format_object(name: str, value: Any) -> list[str]:
    paragraphs = re.split(r"\n\n(?=\S)", inspect.cleandoc(value.__doc__ or ""))
    return [f"```text\n{_format_signature(name, value)}\n```", *map(_format_paragraph, paragraphs)]


def _format_signature(name: str, value: Any) -> str:
    """Format the signature without annotations, whose text depends on the version of torch."""
    if not callable(value):
        return name
    parameters = [p.replace(annotation=inspect.Parameter.empty) for p in list_parameters(value)]
    signature = re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(parameters)))
    return textwrap.fill(name + signature, _LINE_LENGTH, subsequent_indent="    ")


def _format_paragraph(paragraph: str) -> str:
    """Convert a Google-style section to a list, and indented or doctest lines to a code block."""
    if section := _SECTION.match(paragraph):
        title, body = section[1], textwrap.dedent(paragraph[section.end() :])
        if title in ("Args", "Attributes"):
            entries = (" ".join(entry.split()) for entry in re.split(r"\n+(?=\S)", body))
            return "\n".join(re.sub(r"^([^:]+):", r"- `\1`:", entry) for entry in entries)
        if not title.startswith("Example"):
            return f"{title}: {' '.join(body.split())}"
        return f"```text\n{body}\n```"
    if paragraph.startswith(">>>"):
        return f"```text\n{paragraph}\n```"
    prose, *code = re.split(r"\n\n(?= )", paragraph, maxsplit=1)
    return "\n\n".join([prose, *(f"```text\n{textwrap.dedent(block)}\n```" for block in code)])
