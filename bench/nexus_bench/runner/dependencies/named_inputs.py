"""The inputs that a plug-in's options and source code name.

Native code reads files without calling Python, and compiled code reads environment variables
without calling `os.environ`. So whatever the user names counts as an input, even if no access to
it is observed.
"""

import ast
import os
import re
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from nexus_bench.harness.input_tracking.journal import (
    LAUNCH_VARIABLE,
    Access,
    get_signature,
    make_absolute,
)
from nexus_bench.techniques.component import resolve_path
from nexus_bench.techniques.plugin import Plugin, is_user_file

MAX_CONFIG_BYTES = 2**16
_CONFIG_SUFFIXES = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg")
_FILE_NAME = re.compile(r"[\w./~+@-]+\.\w+")
# The tracker observes what these functions do with their arguments.
_OBSERVED_CALL = re.compile(r"open|print|.*\.(listdir|glob|rglob|makedirs)|sys\.path\.\w+")
# Native classes and foreign-function bindings, whose arguments the tracker cannot observe.
_UNOBSERVED_CALL = re.compile(
    r"(\w+\.)*(Video(Capture|Reader|Decoder)|AudioDecoder)|duckdb\.\w+|(av|lmdb|rasterio)\.open"
    r"|torchaudio\.load"
)


def list_named_inputs(plugin: Plugin) -> Iterator[Access]:
    """Yield the modules of `plugin`, and the paths and variables that they and its options name."""
    yield from list_option_paths(plugin)
    for file, file_digest in plugin.files:
        yield Access("reference", str(file))  # the key covers its content
        literals, variables, readers = _parse_module(file, file_digest)
        yield from (Access("untracked", reader) for reader in readers)
        for text in literals:
            for base in {plugin.matrix_directory, file.parent}:
                # The second form is the end of an f-string, such as f"{root}/weights".
                for path in {resolve_path(base, text), base / text.lstrip("/")}:
                    yield from _describe_path(path, plugin.matrix_directory)
        for name in variables:
            if not LAUNCH_VARIABLE.fullmatch(name):
                yield Access("environment", name, get_signature("environment", name))


def list_option_paths(plugin: Plugin) -> Iterator[Access]:
    """Yield the existing files and directories that the options of `plugin` name."""
    for text in _list_strings(plugin.get_options()):
        yield from _describe_path(
            resolve_path(plugin.matrix_directory, text), plugin.matrix_directory
        )


def list_configured_files(config: Path, matrix_directory: Path) -> Iterator[Access]:
    """Yield the existing files that `config` names, if it is a small configuration file."""
    is_config = config.suffix in _CONFIG_SUFFIXES and os.path.isfile(config)  # noqa: PTH113
    if is_config and os.access(config, os.R_OK) and config.stat().st_size <= MAX_CONFIG_BYTES:
        for text in set(_FILE_NAME.findall(config.read_text(errors="replace"))):
            for base in {matrix_directory, config.parent}:
                accesses = _describe_path(resolve_path(base, text), matrix_directory)
                yield from (access for access in accesses if access.kind == "reference")


def _describe_path(path: Path, matrix_directory: Path) -> Iterator[Access]:
    if not os.path.exists(path):  # noqa: PTH110 (Path's raises for a long name)
        return
    target = make_absolute(path)
    if not is_user_file(target) or f"{target}/".startswith(("/dev/", "/proc/", "/sys/")):
        return
    if Path(target).is_file():
        yield Access("reference", target, get_signature("reference", target))
    elif Path(target).is_dir():
        # A directory such as "." or "/tmp" holds far more than the code's inputs.
        broad_directories = (
            matrix_directory.resolve(),
            matrix_directory,
            resolve_path(Path(), "~"),
            Path(tempfile.gettempdir()),
        )
        if not any(directory.is_relative_to(target) for directory in broad_directories):
            yield Access("directory", target)


def _list_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for entry in value.values() if isinstance(value, dict) else value:
            yield from _list_strings(entry)


@cache
def _parse_module(file: Path, file_digest: str) -> tuple[set[str], set[str], set[str]]:
    """Return the literals that may be paths, the variables read, and the unobserved readers."""
    readers: set[str] = set()
    literals: set[str] = set()
    variables: set[str] = set()
    try:
        nodes: list[ast.AST] = [ast.parse(file.read_bytes())]
    except (SyntaxError, ValueError):  # an extension module
        nodes = []
    while nodes:
        match node := nodes.pop():
            case ast.Constant(str(text)) if text.isprintable():
                literals.add(text)
            case ast.If(ast.Compare(ast.Name("__name__"))):
                pass
            case ast.Call(function, [ast.Constant(str(name)), *rest]) if _reads_variable(function):
                variables.add(name)
                nodes += rest
            case ast.Subscript(value, ast.Constant(key)):
                if _reads_variable(value) and isinstance(key, str):
                    variables.add(key)
                nodes.append(value)
            case ast.Compare(left, _, comparators):
                nodes += [
                    part for part in (left, *comparators) if not isinstance(part, ast.Constant)
                ]
            case ast.Dict(_, values):
                nodes += values
            case ast.Call(function, _) if _UNOBSERVED_CALL.fullmatch(ast.unparse(function)):
                readers.add(ast.unparse(function))
                nodes += ast.iter_child_nodes(node)
            case ast.Call(function, _) if _OBSERVED_CALL.fullmatch(ast.unparse(function)):
                pass
            case _:
                nodes += ast.iter_child_nodes(node)
    return literals, variables, readers


def _reads_variable(node: ast.expr) -> bool:
    return bool(re.fullmatch(r"(os\.)?(getenv|environ(\.get)?)", ast.unparse(node)))
