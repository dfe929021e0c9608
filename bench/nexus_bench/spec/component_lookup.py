"""Resolves a name in a matrix to a component class: built-in, or a path, hub ID or plug-in."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from nexus_bench.spec.validation import match_name, normalize_name
from nexus_bench.spec.yaml_parser import YamlItem
from nexus_bench.techniques import REGISTRIES, Component
from nexus_bench.techniques.component import ExternalComponent
from nexus_bench.techniques.plugin import PLUGIN_NAME_FORMAT

_matrix_directory: ContextVar[Path] = ContextVar("matrix_directory")


@contextmanager
def use_matrix_directory(directory: Path) -> Iterator[None]:
    """Resolve relative paths in component names against `directory` instead of the current one."""
    token = _matrix_directory.set(directory.resolve())
    try:
        yield
    finally:
        _matrix_directory.reset(token)


def list_built_in_classes(setting: str) -> dict[str, type[Component]]:
    """Return the classes of `setting` that have a fixed name, by name."""
    return {
        name: cls
        for name, cls in REGISTRIES[setting].items()
        if not issubclass(cls, ExternalComponent)
    }


def resolve_component_class(setting: str, item: YamlItem) -> type[Component]:
    """Return the class of `setting` that the name in `item` refers to, or raise InputError."""
    names, raw_name = list_built_in_classes(setting), item.value
    if setting == "step" and isinstance(raw_name, int):
        raise item.create_error(
            f'step names a custom step function, as {PLUGIN_NAME_FORMAT}. Did you mean "steps"?'
        )
    if isinstance(raw_name, str) and normalize_name(raw_name) not in map(normalize_name, names):
        raw_name, directory = raw_name.strip(), _matrix_directory.get(None) or Path.cwd()
        if raw_name.endswith(".py") and PLUGIN_NAME_FORMAT in REGISTRIES[setting]:
            raise item.create_error(
                f"{setting} {item.format_value()} names no callable. Write {PLUGIN_NAME_FORMAT}."
            )
        for external_cls in REGISTRIES[setting].values():
            if (
                issubclass(external_cls, ExternalComponent)
                and "\0" not in raw_name
                and external_cls.matches_name(raw_name, directory)
            ):
                return _validate_reference(
                    external_cls.create_subclass(raw_name, directory), setting, item
                )
    return names[match_name(item, setting, names, REGISTRIES[setting].keys() - names.keys())]


def get_matrix_name(component: Component) -> str:
    """Return the name that `resolve_component_class` resolves to the class of `component`."""
    return component.raw_name if isinstance(component, ExternalComponent) else component.name


def _validate_reference(
    cls: type[ExternalComponent], setting: str, item: YamlItem
) -> type[ExternalComponent]:
    try:
        cls.validate_name()
    except (ValueError, OSError) as error:
        raise item.create_error(
            f"{setting} {item.format_value()}: {str(error).rstrip('.')}."
        ) from None
    return cls
