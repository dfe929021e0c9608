"""Selects the user's files that Ray's `runtime_env` uploads, and rewrites the paths in jobs.

Files that a matrix names by a relative path are uploaded. Files that it names by an absolute path
must already be on every node with the same contents, because the keys of the records are computed
from the driver's copy.

The matrix's directory cannot serve as `working_dir` itself: Ray would upload unrelated files, and
omit data that .gitignore lists or that lies outside the directory.
"""

import io
import os
import pickle
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nexus_bench.errors import InputError
from nexus_bench.harness.job import Job
from nexus_bench.spec.settings import Settings
from nexus_bench.techniques.component import ExternalComponent, resolve_path
from nexus_bench.techniques.data import FilesSpec, expand_pattern
from nexus_bench.techniques.plugin import Plugin
from nexus_bench.workloads.files.discovery import hash_files, list_files_recursively

MAX_STAGED_BYTES = 450 * 2**20  # Ray accepts a package of up to 512 MiB


class StagedFiles:
    """The files to upload for a matrix.

    Args:
        cells: The settings of all cells.
        input_paths: The modules that the plug-ins imported, and the files that they opened.
    """

    def __init__(self, cells: Iterable[Settings], input_paths: Iterable[Path]) -> None:
        components = {
            component
            for cell in cells
            for _, component in cell
            if isinstance(component, ExternalComponent)
        }
        self._matrix_directory = next(
            (component.matrix_directory for component in components), None
        )
        named_paths = {
            path: path.is_relative_to(owner.matrix_directory)
            for owner in components
            for path in _list_named_paths(owner)
        }
        self.expected_fingerprints = {
            path: fingerprint_path(path)
            for path, is_uploaded in named_paths.items()
            if not is_uploaded
        }
        paths = [
            match
            for path, is_uploaded in named_paths.items()
            if is_uploaded
            for match in expand_pattern(path)
        ]
        paths += [self._expand_to_directory(path) for path in input_paths]
        self._files = {file for path in paths for file in _list_files(path)}
        self._root = Path(
            os.path.commonpath([self._matrix_directory or "/", *(f.parent for f in self._files)])
        )

    def copy_to(self, target: Path) -> None:
        """Copy the files into the directory `target`, preserving their relative paths."""
        size = sum(file.stat().st_size for file in self._files)
        if size > MAX_STAGED_BYTES:
            largest = max(self._files, key=lambda file: file.stat().st_size)
            raise InputError(
                f"the matrix's files have {size:,} bytes, and the upload limit is "
                f"{MAX_STAGED_BYTES:,}. Copy large files, such as {largest.name}, to every node, "
                "and name them by an absolute path."
            )
        for file in self._files:
            copy = target / file.relative_to(self._root)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)

    def serialize_job(self, job: Job) -> bytes:
        """Pickle `job`, with paths under the matrix's directory relative to the staging root."""
        directory, root = self._matrix_directory, self._root

        class RelativePathPickler(pickle.Pickler):
            def persistent_id(self, value: Any) -> str | None:
                is_inside = (
                    directory and isinstance(value, Path) and value.is_relative_to(directory)
                )
                return str(value.relative_to(root)) if is_inside else None

        stream = io.BytesIO()
        RelativePathPickler(stream).dump(job)
        return stream.getvalue()

    def get_original_path(self, path: str, staged: Path) -> str:
        """Return this machine's path for `path` on a node that has the files in `staged`."""
        if not Path(path).is_relative_to(staged):
            return path
        return str(self._root / Path(path).relative_to(staged))

    def _expand_to_directory(self, file: Path) -> Path:
        """Return the entry of the matrix's directory that contains the data file `file`.

        A dataset opens its files lazily, so the preflight check observes only some of them.
        """
        if (
            file.suffix == ".py"
            or not self._matrix_directory
            or not file.is_relative_to(self._matrix_directory)
        ):
            return file
        return self._matrix_directory / file.relative_to(self._matrix_directory).parts[0]


def deserialize_job(serialized: bytes, staged: Path) -> Job:
    """Unpickle a job on a node that has the uploaded files in `staged`."""

    class RelativePathUnpickler(pickle.Unpickler):
        def persistent_load(self, relative: str) -> Path:
            return staged / relative

    job: Job = RelativePathUnpickler(io.BytesIO(serialized)).load()
    return job


def fingerprint_path(path: Path) -> str:
    """Return a digest of the contents of the files that a path or glob pattern matches."""
    files = [file for match in sorted(expand_pattern(path)) for file in _list_files(match)]
    return hash_files(files)


def _list_named_paths(component: ExternalComponent) -> list[Path]:
    if isinstance(component, Plugin):
        return list(filter(None, [component.get_file()]))
    names = [component.raw_name]
    if isinstance(component, FilesSpec):
        names += filter(None, [component.validation, component.chat_template, component.tokenizer])
    return [
        resolve_path(component.matrix_directory, name.removeprefix(component.prefix))
        for name in names
    ]


def _list_files(path: Path) -> list[Path]:
    return list(filter(Path.is_file, list_files_recursively([Path(os.path.normpath(path))])))
