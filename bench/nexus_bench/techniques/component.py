"""The base classes of registry entries."""

import os
import pkgutil
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import model_serializer

from nexus_bench.records.criteria import InputModel
from nexus_bench.redaction import redact_secrets


class Component(InputModel):
    """A registry entry. A subclass's fields are its matrix options, and its docstring its help.

    Attributes:
        name: The name that a matrix uses.
        target: The implementation, as "package.module:callable".
        label_includes_setting: Whether a label shows the setting too, because a name such as "all"
            is ambiguous alone.
        search_bounds: The options that `space: auto` tunes, each with its log range.
    """

    name: ClassVar[str]
    target: ClassVar[str]
    label_includes_setting: ClassVar[bool] = False
    search_bounds: ClassVar[Mapping[str, tuple[float, float]]] = {}

    @classmethod
    def get_option_names(cls) -> set[str]:
        """Return the names of the options that a matrix can set."""
        return set(cls.model_fields)

    @classmethod
    def has_option(cls, option: str) -> bool:
        """Return whether a matrix can set `option`.

        Args:
            option: The option's name.
        """
        return option in cls.get_option_names()

    def get_options(self) -> dict[str, Any]:
        """Return all options, including defaults."""
        return dict(self)

    def get_option(self, option: str) -> Any:
        """Return the value of an option, or None if it is unknown.

        Args:
            option: The option's name.
        """
        return self.get_options().get(option)

    def get_search_bounds(self) -> Mapping[str, tuple[float, float]]:
        """Return `search_bounds`, adapted to the options that are set."""
        return self.search_bounds

    def can_tune(self, option: str) -> bool:
        """Return whether a search may vary `option`: the losses of its values must be comparable.

        Args:
            option: The option's name.
        """
        return self.has_option(option)

    def with_options(self, **options: Any) -> Self:
        """Return a validated copy with some options changed.

        Args:
            **options: The new values.
        """
        return self.model_validate({**self.get_explicit_options(), **options})

    def get_explicit_options(self) -> dict[str, Any]:
        """Return the options that were set explicitly."""
        return {option: value for option, value in self if option in self.model_fields_set}

    def load(self) -> Any:
        """Import and return `target`."""
        return pkgutil.resolve_name(self.target)

    def get_public_options(self) -> dict[str, Any]:
        """Return the options as records and labels show them."""
        return self.get_options()

    @model_serializer
    def _serialize(self) -> dict[str, Any]:
        return {"name": self.name, **self.get_public_options()}


class ExternalComponent(Component):
    """An entry whose name refers to a user's resource, such as `hf:ID` or a file path.

    Each distinct name becomes a subclass, so that it behaves like a built-in entry.
    """

    pattern: ClassVar[str] = ".+"  # matches the names of this kind
    prefix: ClassVar[str] = ""  # precedes the path in a name

    raw_name: ClassVar[str]  # as the matrix gives it; `name` omits absolute paths and secrets
    matrix_directory: ClassVar[Path]
    path: ClassVar[Path]
    _definition: ClassVar[tuple[type["ExternalComponent"], tuple[tuple[str, Any], ...]]]

    @classmethod
    def matches_name(cls, raw_name: str, directory: Path) -> bool:
        return re.fullmatch(cls.pattern, raw_name) is not None

    @classmethod
    def validate_name(cls) -> None:
        """Raise `ValueError` for a mistake that is cheap to detect, such as a missing file."""

    @classmethod
    def create_subclass(cls, raw_name: str, directory: Path) -> type[Self]:
        """Return the subclass for `raw_name`, whose path is relative to `directory`."""
        location = raw_name.removeprefix(cls.prefix)
        attributes = {
            "name": raw_name.removesuffix(location) + sanitize_for_report(location, directory),
            "raw_name": raw_name,
            "matrix_directory": directory,
            "path": resolve_path(directory, location),
        }
        subclass: type[Self] = _get_subclass(cls, tuple(attributes.items()))
        return subclass

    def with_attributes(self, **attributes: Any) -> Self:
        """Return a copy with these class attributes, such as those that a worker has detected."""
        base, current = self._definition
        copy: Self = _create_instance(
            base, tuple((dict(current) | attributes).items()), self.get_explicit_options()
        )
        return copy

    def __reduce__(self) -> tuple[Any, ...]:
        return _create_instance, (*self._definition, self.get_explicit_options())


@cache
def _get_subclass(base: type[ExternalComponent], attributes: tuple[tuple[str, Any], ...]) -> Any:
    subclass = type(
        base.__name__, (base,), {"__module__": base.__module__, "__doc__": base.__doc__}
    )
    for attribute, value in (*attributes, ("_definition", (base, attributes))):
        setattr(subclass, attribute, value)
    return subclass


def _create_instance(
    base: type[ExternalComponent], attributes: tuple[tuple[str, Any], ...], options: Any
) -> Any:
    return _get_subclass(base, attributes).model_validate(options)


def resolve_path(directory: Path, raw_path: str) -> Path:
    return directory / os.path.expanduser(raw_path)  # noqa: PTH111 (Path's can raise)


def sanitize_for_report(text: str, directory: Path) -> str:
    """Return `text` with secrets redacted, and an absolute path made relative to `directory`.

    A path outside `directory` keeps only its last component.
    """
    text = redact_secrets(text)
    path, home = resolve_path(Path(), text), str(resolve_path(Path(), "~"))
    if not path.is_absolute():  # it may contain one, as in file:///... or --weights=/...
        return re.sub(rf"(?<![\w.]){re.escape(home)}(?=/|$)", "~", text) if home != "/" else text
    if path.is_relative_to(directory):
        return path.relative_to(directory).as_posix()
    return "~" if path == Path(home) else path.name


Registry = Mapping[str, type[Component]]


def create_registry(*members: type[Component]) -> Registry:
    """Return a mapping from the name of each of `members` to its class."""
    return {member.name: member for member in members}
