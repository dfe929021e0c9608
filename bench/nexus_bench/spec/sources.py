"""Loads a matrix from any source: a file, a built-in name or a dict."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nexus_bench.errors import InputError
from nexus_bench.spec.builtin_matrices import locate_matrix
from nexus_bench.spec.matrix import Matrix, load_matrix, read_matrix
from nexus_bench.spec.python_values import convert_value
from nexus_bench.text import format_file_stem

MatrixSource = str | os.PathLike[str] | Mapping[str, Any]
_UNTITLED = "untitled"


def load_source(source: MatrixSource, overrides: Sequence[str] = ()) -> Matrix:
    """Validate and expand `source`. Paths in a dict are relative to the current directory."""
    if isinstance(source, Mapping):
        document = convert_value({"base": {}, **source}, "matrix")
        return read_matrix(document, overrides, Path(), _UNTITLED)
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"matrix has type {type(source).__name__}. Give a path, a built-in name or a dict."
        )
    return load_matrix(locate_matrix(os.fspath(source)), overrides, shown_as=os.fspath(source))


def get_source_stem(source: MatrixSource) -> str:
    """Return the name of the default output directory: the file's stem, or a dict's `name`."""
    if isinstance(source, Mapping):
        return format_file_stem(str(source.get("name") or "")) or _UNTITLED
    return Path(source).stem


def get_source_name(source: MatrixSource) -> str:
    """Return `source` as a record's command line shows it, without directory names."""
    return "<dict>" if isinstance(source, Mapping) else Path(source).name
