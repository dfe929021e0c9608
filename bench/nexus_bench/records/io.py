"""Reads and writes a result directory. Writes are atomic, so a kill leaves no partial file.

A sweep writes each record to its own file. A published directory can instead hold them as one
compressed JSON Lines file, which removes the redundancy between records.
"""

import json
import lzma
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout
from pydantic import ValidationError

from nexus_bench.errors import InputError
from nexus_bench.records.manifest import Manifest
from nexus_bench.records.ownership import (
    COMPRESSED_RECORDS,
    MANIFEST,
    MARKER,
    RECORD_NAME,
    RECORDS,
    RUN_OUTPUTS,
    register_output,
    require_no_foreign_outputs,
    require_no_foreign_records,
)
from nexus_bench.records.record import FORMAT, Record

_Model = TypeVar("_Model", Manifest, Record)


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to a temporary file, fsync it, and rename it to `path`.

    The caller holds the directory's lock, so one fixed temporary name is safe, and killed runs
    cannot accumulate temporary files.
    """
    temporary_path = path.with_name(f"{MARKER}.partial")
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        if temporary_path.exists():
            temporary_path.unlink()
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def write_output(directory: Path, name: str, content: bytes) -> None:
    """Write the file `name` below `directory`, unless that would replace a user's file."""
    register_output(directory, name)
    write_atomically(directory / name, content)


@contextmanager
def lock_directory(directory: Path, outputs: Collection[str] = RUN_OUTPUTS) -> Iterator[None]:
    """Create `directory` and hold its write lock, which the OS releases if this process dies.

    Raises:
        InputError: Before any work, if another process holds the lock, or a user's file has the
            name of one of `outputs`.
    """
    try:
        require_no_foreign_outputs(directory, outputs)
        if MANIFEST in outputs:
            require_no_foreign_records(directory)
        directory.mkdir(parents=True, exist_ok=True)
        (directory / MARKER).open("ab").close()  # touch() would require owning the file
        # One lock object per path makes the lock reentrant.
        lock_path = directory.resolve() / f"{MARKER}.lock"
        lock = FileLock(lock_path, is_singleton=True).acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"{directory}: another nexus-bench is writing here. Wait for it, or choose another "
            "--out."
        ) from None
    except OSError as error:
        raise InputError(f"{directory}: {error.strerror}. Choose another --out.") from None
    with lock:
        yield


def write_manifest(directory: Path, manifest: Manifest) -> None:
    write_output(directory, MANIFEST, manifest.model_dump_json(indent=1).encode())


def write_record(directory: Path, record: Record) -> None:
    (directory / RECORDS).mkdir(exist_ok=True)
    write_atomically(
        directory / RECORDS / f"{_get_record_name(record)}.json", record.model_dump_json().encode()
    )


def write_compressed_records(directory: Path, records: Iterable[Record]) -> None:
    """Replace the compressed records. The bytes do not depend on the order of `records`."""
    lines = (record.model_dump_json() + "\n" for record in sorted(records, key=_get_sort_key))
    write_atomically(directory / COMPRESSED_RECORDS, lzma.compress("".join(lines).encode()))


def _get_record_name(record: Record) -> str:
    # A baseline is timed again with later cells, and earlier cells keep their paired record.
    suffix = f"-{record.sitting}" if record.throughput else ""
    return f"{record.probe}-{record.key}{suffix}"


def _get_sort_key(record: Record) -> tuple[object, ...]:
    return record.finished, _get_record_name(record)


def read_manifest(directory: Path) -> Manifest:
    if not (directory / MANIFEST).is_file():
        raise InputError(
            f"{directory}: no results here. Pass the --out directory of a nexus-bench run."
        )
    return _read_model(directory / MANIFEST, Manifest)


def read_records(directory: Path) -> dict[str, list[Record]]:
    """Return the records by key, oldest first. A timed run has one per invocation."""
    # An archive made on macOS adds a hidden "._name" next to each file.
    paths = directory.glob(f"{RECORDS}/[!.]*.json")
    uncompressed = [_read_model(path, Record) for path in paths if _is_record(path)]
    newest_by_name = {
        _get_record_name(record): record
        for record in sorted(_read_compressed_records(directory) + uncompressed, key=_get_sort_key)
    }
    by_key = defaultdict(list)
    for record in sorted(newest_by_name.values(), key=_get_sort_key):
        by_key[record.key].append(record)
    return dict(by_key)


def _is_record(path: Path) -> bool:
    """Return whether `path` is a record, even a renamed one, and not a user's JSON file."""
    with _translate_read_errors(path):
        return bool(RECORD_NAME.fullmatch(path.name)) or b'"sitting"' in path.read_bytes()


def _read_compressed_records(directory: Path) -> list[Record]:
    if not (path := directory / COMPRESSED_RECORDS).exists():
        return []
    with _translate_read_errors(path), lzma.open(path) as lines:
        return [_parse_model(line, path, Record) for line in lines]


def _read_model(path: Path, model_class: type[_Model]) -> _Model:
    with _translate_read_errors(path):
        return _parse_model(path.read_bytes(), path, model_class)


def _parse_model(text: bytes, path: Path, model_class: type[_Model]) -> _Model:
    content = json.loads(text)
    version = content.get("format") if isinstance(content, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise InputError(
            f"{path}: has format {version}, and this nexus-bench reads up to {FORMAT}. Upgrade "
            "nexus-bench."
        )
    return model_class.model_validate(content)


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:  # the file may be valid, so do not advise deleting it
        raise InputError(f"{path}: {error.strerror}.") from None
    except (ValueError, EOFError, RecursionError, lzma.LZMAError) as error:
        cause = str(error)
        if isinstance(error, ValidationError):
            first_error = error.errors()[0]
            cause = f"{'.'.join(map(str, first_error['loc']))}: {first_error['msg']}"
        raise InputError(
            f"{path}: is corrupt ({cause}). Delete it and run the matrix again."
        ) from None
