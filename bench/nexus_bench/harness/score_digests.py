"""Digests that identify a validation loss: the examples scored, and the scoring function.

Neither covers the training data, the model or the rest of a plug-in's file, so the gate still
compares losses after those change.
"""

import ast
import hashlib
import importlib.util
import inspect
import textwrap
from argparse import Namespace
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import partial
from pathlib import Path
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Final

import numpy as np
import torch

from nexus_bench.spec.settings import Settings
from nexus_bench.techniques.plugin import is_user_file
from nexus_bench.techniques.plugin_types import LossPlugin
from nexus_bench.workloads.data.types import Examples, RowIndices
from nexus_bench.workloads.digests import compute_digest

_ROWS_PER_CHUNK: Final = 16  # fixed, so that padding does not depend on the batch size


def hash_examples(examples: Examples, rows: RowIndices) -> str:
    """Hash the content of `rows` of `examples`, whatever batches and ranks they are split over."""
    chunks = np.split(rows, range(_ROWS_PER_CHUNK, len(rows), _ROWS_PER_CHUNK))
    return compute_digest(
        *(compute_digest(*_Serializer().serialize(examples.get_content(chunk))) for chunk in chunks)
    )


def hash_scorer(settings: Settings) -> str:
    """Hash the function that computes `val_loss`, with the user's code and values that it names.

    Call it before the first step, which may change a global that the function names.
    """
    loss = settings.loss
    if not isinstance(loss, LossPlugin) or loss.score == "task":
        return compute_digest(settings.task_spec.score_name)
    if loss.score in (None, "itself"):
        options = {name: loss.get_public_options()[name] for name in loss.get_arguments()}
        return compute_digest(*_Serializer().serialize([loss.load(), options]))
    return compute_digest(*_Serializer().serialize([loss.load_attribute(str(loss.score)), {}]))


class _Serializer:
    """Turns data and code into text that is equal across processes and checkouts."""

    def __init__(self) -> None:
        self._visited: dict[int, Any] = {}  # holds each object, so that its id is not reused

    def serialize(self, value: Any) -> Iterator[str]:
        if value is None or isinstance(value, int | float | str | bytes | Enum | torch.dtype):
            yield repr(value)
        elif isinstance(value, torch.Tensor | np.ndarray | np.generic):
            yield _hash_array(value)
        elif isinstance(value, set | frozenset):
            yield from sorted("".join(self.serialize(item)) for item in value)
        elif id(value) not in self._visited:
            self._visited[id(value)] = value
            yield from self._serialize_object(value)

    def _serialize_object(self, value: Any) -> Iterator[str]:
        if isinstance(value, Mapping):
            parts: Any = [part for key in sorted(value, key=str) for part in (key, value[key])]
        elif isinstance(value, list | tuple):
            parts = value
        elif isinstance(value, partial):
            parts = [value.func, value.args, value.keywords]
        elif isinstance(value, MethodType):
            parts = [value.__func__, value.__self__]
        elif isinstance(value, FunctionType) and is_user_file(value.__code__.co_filename):
            parts = _list_function_parts(value)
        elif isinstance(value, type) and _is_user_module(inspect.getmodule(value)):
            members = {k: v for k, v in vars(value).items() if not _is_class_metadata(k)}
            parts = [value.__bases__, members]
        elif isinstance(value, property):
            parts = [value.fget]
        elif isinstance(value, type | ModuleType) or inspect.isroutine(value):
            parts = [getattr(value, "__name__", ""), getattr(value, "__wrapped__", None)]
        elif isinstance(value, torch.nn.Module | Namespace | SimpleNamespace) or _is_user_module(
            inspect.getmodule(type(value))
        ):
            slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
            parts = [type(value), getattr(value, "__dict__", {}), slots]
        else:  # a logger, a path or a tokenizer: its state is specific to the process
            parts = [type(value).__name__, getattr(value, "__wrapped__", None)]
        yield "("
        for part in parts:
            yield from self.serialize(part)
        yield ")"


def _list_function_parts(function: FunctionType) -> list[Any]:
    """Return the source of `function` without comments, and each outside value that it names."""
    code = function.__code__
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, SyntaxError):  # generated code, or a lambda within a longer statement
        tree = ast.parse(", ".join(filter(str.isidentifier, code.co_names)))
        literals = [constant for constant in code.co_consts if not inspect.iscode(constant)]
        source = [code.co_code, literals]
    else:
        definition = tree.body[0]
        if isinstance(definition, ast.FunctionDef) and ast.get_docstring(definition):
            del definition.body[0]
        source = [ast.unparse(tree)]
    nodes = list(ast.walk(tree))
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    loaded = {name for nested in _walk_code(code) for name in nested.co_names}
    names = loaded & {node.id for node in nodes if isinstance(node, ast.Name)}
    values = {name: function.__globals__[name] for name in names if name in function.__globals__}
    values |= inspect.getclosurevars(function).nonlocals
    return [
        source,
        function.__defaults__,
        function.__kwdefaults__,
        {name: _select_attributes(value, attributes, ()) for name, value in values.items()},
        [file.read_bytes() for node in nodes for file in _find_imported_files(node, function)],
    ]


def _walk_code(code: Any) -> Iterator[Any]:
    yield code
    for constant in filter(inspect.iscode, code.co_consts):
        yield from _walk_code(constant)


def _select_attributes(value: Any, attributes: set[str], parents: tuple[ModuleType, ...]) -> Any:
    """Reduce a user's module to the `attributes` that the scoring function names."""
    if not isinstance(value, ModuleType) or not _is_user_module(value) or value in parents:
        return value
    return {
        name: _select_attributes(member, attributes, (*parents, value))
        for name, member in vars(value).items()
        if name in attributes
    }


def _find_imported_files(node: ast.AST, function: FunctionType) -> list[Path]:
    """Return the user's files behind an import inside `function`, which has not run yet."""
    if isinstance(node, ast.Import):
        names = [alias.name for alias in node.names]
    elif isinstance(node, ast.ImportFrom):
        names = [function.__module__ if node.level else str(node.module)]
    else:
        return []
    specs = (importlib.util.find_spec(name.partition(".")[0]) for name in names)
    files = []
    for spec in filter(None, specs):
        packages = map(Path, spec.submodule_search_locations or ())
        files += [file for package in packages for file in sorted(package.rglob("*.py"))]
        files += [Path(spec.origin)] if spec.origin and spec.has_location else []
    return [file for file in files if is_user_file(str(file))]


def _is_user_module(module: ModuleType | None) -> bool:
    attributes = vars(module) if module else {}
    locations = [attributes.get("__file__") or "", *attributes.get("__path__", ())]
    return any(map(is_user_file, locations))


def _is_class_metadata(name: str) -> bool:
    return name.startswith("__") and name not in ("__init__", "__call__")


def _hash_array(array: Any) -> str:
    if not isinstance(array, torch.Tensor):
        content = array.tobytes()
    elif type(array.data) is torch.Tensor and array.layout == torch.strided and not array.is_meta:
        content = array.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
    else:  # a sharded, sparse or meta tensor has no dense local content
        content = b""
    return f"{array.dtype}{tuple(array.shape)}{hashlib.sha256(content).hexdigest()}"
