"""Plug-ins: a user's callable, named as `file.py:callable` or `module:callable`.

Only workers import a plug-in. The runner knows its name and the attributes that a worker detected.
"""

import copy
import importlib
import importlib.util
import inspect
import math
import os
import sys
import sysconfig
import traceback
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial, reduce
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, Self

from pydantic import ConfigDict

from nexus_bench.errors import InputError, format_suggestion
from nexus_bench.redaction import redact_option
from nexus_bench.techniques.component import ExternalComponent, sanitize_for_report

PLUGIN_NAME_FORMAT = "file.py:callable"
MAIN_MODULE_ADVICE = (
    "Each run has its own process, which sees no notebook cell, main script or local function. "
    "Define it at the top level of a file, in a notebook with `%%writefile plugin.py`, and name it "
    f"as {PLUGIN_NAME_FORMAT}"
)
_DOTTED_NAME = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"


class PluginError(InputError):
    """A plug-in raised an exception or returned an invalid value."""


class Plugin(ExternalComponent):
    """An entry that accepts any option, and passes the undeclared ones to the user's callable."""

    model_config = ConfigDict(extra="allow")

    name = PLUGIN_NAME_FORMAT
    pattern = rf"(?:.+\.py|{_DOTTED_NAME}):{_DOTTED_NAME}"
    setting: ClassVar[str]
    optional_keywords: ClassVar[frozenset[str]] = (
        frozenset()
    )  # options that are passed only if its signature names them
    # Set once a worker has loaded it:
    code_digest: ClassVar[str] = ""  # for a teacher, the digest of its modules and inputs
    files: ClassVar[tuple[tuple[Path, str], ...]] = ()  # the user's modules, with their digests
    packages: ClassVar[tuple[tuple[str, str], ...]] = ()  # installed packages that they import
    keywords: ClassVar[frozenset[str]] = frozenset()  # the parameter names in its signature
    keyword_defaults: ClassVar[tuple[tuple[str, Any], ...]] = ()  # numbers, and tuples of them
    takes_any_keyword: ClassVar[bool] = True
    compiles: ClassVar[bool] = False  # it calls torch.compile itself

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        # pydantic would hash the declared options alone.
        cls.__hash__ = Plugin.__hash__  # type: ignore[method-assign]

    @classmethod
    def has_option(cls, option: str) -> bool:
        return cls.accepts(option) or option in cls.model_fields

    @classmethod
    def accepts(cls, keyword: str) -> bool:
        return cls.takes_any_keyword or keyword in cls.keywords

    @classmethod
    def get_file(cls) -> Path | None:
        location = cls.raw_name.rpartition(":")[0]
        return Path(str(cls.path).rpartition(":")[0]) if location.endswith(".py") else None

    @classmethod
    def validate_name(cls) -> None:
        if cls.raw_name.startswith("__main__:"):
            raise ValueError(f"it cannot be imported. {MAIN_MODULE_ADVICE}")
        if (file := cls.get_file()) and not file.is_file():
            siblings = [other.name for other in file.parent.glob("*.py")]
            hint = f" {format_suggestion(file.name, sorted(siblings)[:20])}" if siblings else ""
            raise ValueError(f"there is no file {file}. Paths are relative to the matrix.{hint}")

    def __hash__(self) -> int:
        return hash((self.name, make_hashable(self.get_options())))

    def get_option(self, option: str) -> Any:
        return (dict(self.keyword_defaults) | self.get_options()).get(option)

    def drop_unaccepted_options(self) -> Self:
        """Return a copy without the `optional_keywords` that the callable does not name."""
        unaccepted = self.optional_keywords - self.keywords - self.get_option_names()
        kept = {k: v for k, v in self.get_explicit_options().items() if k not in unaccepted}
        return self.model_validate(kept).with_attributes(optional_keywords=frozenset())

    def get_arguments(self) -> dict[str, Any]:
        """Return a deep copy of the callable's options, since it may mutate them."""
        return copy.deepcopy(self.model_extra or {})

    def get_public_options(self) -> dict[str, Any]:
        options: dict[str, Any] = _sanitize_option(dict(self), self.matrix_directory)
        return options

    def import_module(self) -> ModuleType:
        sys.dont_write_bytecode = True  # the bytecode cache misses two edits within one second
        os.chdir(self.matrix_directory)  # paths in the plug-in are relative to the matrix too
        _prepend_to_sys_path(self.matrix_directory)
        with self.wrap_errors():
            if file := self.get_file():
                return _import_file(file.resolve())
            return importlib.import_module(self.raw_name.rpartition(":")[0])

    def load(self) -> Callable[..., Any]:
        return self.load_attribute(self.raw_name.rpartition(":")[2])

    def load_attribute(self, attribute: str) -> Callable[..., Any]:
        """Return the callable named `attribute` in the plug-in's module."""
        module = self.import_module()
        try:
            value: object = reduce(getattr, attribute.split("."), module)
        except AttributeError:
            public = [k for k, v in vars(module).items() if callable(v) and not k.startswith("_")]
            hint = f" {format_suggestion(attribute, public)}" if public else ""
            raise self.create_error(
                f'does not exist: its module has no "{attribute}".{hint}'
            ) from None
        if not callable(value):
            raise self.create_error(
                f"is a value of type {type(value).__name__}, not a function or class."
            )
        return value

    def get_signature_parameters(self) -> Mapping[str, inspect.Parameter]:
        try:
            return inspect.signature(self.load()).parameters
        except ValueError:  # a callable written in C
            return {"options": inspect.Parameter("options", inspect.Parameter.VAR_KEYWORD)}

    def bind_options(self) -> Callable[..., Any]:
        """Return the callable with its options bound."""
        return partial(self.load(), **self.get_arguments()) if self.get_arguments() else self.load()

    def call(
        self, *args: Any, optional_arguments: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> Any:
        """Call the plug-in with its options, and with the `optional_arguments` that it names."""
        accepted = {
            k: v
            for k, v in (optional_arguments or {}).items()
            if k in self.get_signature_parameters()
        }
        function = self.load()
        with self.wrap_errors():
            return function(*args, **(accepted | self.get_arguments() | kwargs))

    @contextmanager
    def wrap_errors(self) -> Iterator[None]:
        """Re-raise the plug-in's exceptions as a `PluginError` that names the plug-in."""
        try:
            yield
        except (InputError, MemoryError):
            raise
        except (Exception, SystemExit) as error:
            raise self.create_error(f"raised {describe_exception(error)}") from error

    def create_return_error(self, value: Any, expected: str) -> PluginError:
        shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
        actual = "None" if value is None else f"a value of type {type(value).__name__}{shape}"
        return self.create_error(f"returned {actual}. It must return {expected}.")

    def create_error(self, message: str) -> PluginError:
        return PluginError(f'{self.setting} "{self.name}" {message}')


def describe_exception(error: BaseException) -> str:
    """Format `error` with the innermost line of user code in its traceback."""
    text = f"{type(error).__name__}: {error}".strip(": ").splitlines()[0].rstrip(".")
    frames = [f for f in traceback.extract_tb(error.__traceback__) if is_user_file(f.filename)]
    if frames:
        text += f" (at {Path(frames[-1].filename).name}:{frames[-1].lineno})"
    if isinstance(error, ModuleNotFoundError):
        return f"{text}. Install it, or put it in the matrix's directory."
    if isinstance(error, SystemExit):
        return f'{text}. Put the script\'s top-level code under `if __name__ == "__main__":`.'
    return f"{text}."


def is_user_file(file: str) -> bool:
    """Return whether `file` is outside the standard library, installed packages and Nexus."""
    path = Path(file)
    library = importlib.util.find_spec("nexus")
    nexus_roots = [
        Path(__file__).parents[1],
        *((library and library.submodule_search_locations) or ()),
    ]
    return (
        path.is_absolute()
        and {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        and not any(
            path.is_relative_to(root) for root in (sysconfig.get_path("stdlib"), *nexus_roots)
        )
    )


def make_hashable(value: Any) -> Hashable:
    """Convert the lists and mappings in `value` to tuples and frozensets."""
    if isinstance(value, dict):
        return frozenset((key, make_hashable(entry)) for key, entry in value.items())
    return tuple(map(make_hashable, value)) if isinstance(value, list | tuple) else value


def find_import_root(file: Path) -> tuple[Path, str]:
    """Return the `sys.path` directory that `file` is imported from, and its module name."""
    root = file.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    return root, ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")


def _import_file(file: Path) -> ModuleType:
    """Import `file`, under its regular name if possible so that other user modules share it."""
    root, name = find_import_root(file)
    if os.fspath(file.parent) not in sys.path:
        sys.path.append(os.fspath(file.parent))
    _prepend_to_sys_path(root)
    try:
        existing_spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        existing_spec = None
    if existing_spec and existing_spec.origin and Path(existing_spec.origin).resolve() == file:
        return importlib.import_module(name)
    name = f"{file.stem}_{zlib.crc32(os.fsencode(file)):x}".replace(".", "_")
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None
        assert spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _prepend_to_sys_path(directory: Path) -> None:
    if sys.path[:1] != [os.fspath(directory)]:
        sys.path.insert(0, os.fspath(directory))
        importlib.invalidate_caches()


def _sanitize_option(value: Any, directory: Path) -> Any:
    if isinstance(value, dict):
        return {
            key: _sanitize_option(redact_option(key, entry), directory)
            for key, entry in value.items()
        }
    if isinstance(value, list):
        return [_sanitize_option(entry, directory) for entry in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # JSON has no such number
    return sanitize_for_report(value, directory) if isinstance(value, str) else value
