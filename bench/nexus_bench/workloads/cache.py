"""The on-disk cache of tokens, teachers and logits. This module does not import torch."""

import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from nexus_bench.errors import InputError
from nexus_bench.techniques.component import resolve_path

MAX_UNUSED_SECONDS = 30 * 24 * 3600  # longer than any sweep, which uses entries throughout
_SIZES_FILE_NAME = "sizes"
_ENTRY_NAME = re.compile(r"[0-9a-f]{16,20}(\.partial)?")


def get_cache_directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "nexus-bench")
    return resolve_path(Path(), os.environ.get("NEXUS_BENCH_CACHE") or str(default)).absolute()


@contextmanager
def lock_entry(name: str) -> Iterator[Path]:
    """Lock the entry `name`, "kind/digest", and yield its path. Evicts expired entries first."""
    entry = get_cache_directory() / name
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        _evict_expired_entries(current_entry=entry)
        with FileLock(entry.with_suffix(".lock")):
            with suppress(OSError):
                os.utime(entry)
            yield entry
    except OSError as error:
        raise InputError(
            f"{error.filename or get_cache_directory()}: {error.strerror or error}. "
            "Set NEXUS_BENCH_CACHE to a writable directory with enough free space."
        ) from None


def get_or_create_entry(name: str, write_files: Callable[[Path], None]) -> Path:
    """Return the entry's directory, which `write_files` fills atomically if it is not intact."""
    with lock_entry(name) as entry:
        if not _is_intact(entry):
            temporary_directory = entry.with_suffix(".partial")
            for stale_directory in (entry, temporary_directory):
                shutil.rmtree(stale_directory, ignore_errors=True)
            temporary_directory.mkdir()
            try:
                write_files(temporary_directory)
                (temporary_directory / _SIZES_FILE_NAME).write_text(
                    _format_sizes(temporary_directory)
                )
                temporary_directory.rename(entry)
            finally:
                shutil.rmtree(temporary_directory, ignore_errors=True)
    return entry


def _evict_expired_entries(current_entry: Path) -> None:
    for entry in current_entry.parent.iterdir():
        # Another process may have locked or deleted the entry.
        with suppress(OSError):
            if entry != current_entry and _is_entry(entry) and _is_expired(entry):
                with FileLock(entry.with_suffix(".lock"), blocking=False):
                    if _is_expired(entry):
                        shutil.rmtree(entry)


def _is_entry(path: Path) -> bool:
    """Return whether `path` is a cache entry, and not a user's file in the same directory."""
    # A logit cache is appended to, so it has no sizes file.
    has_entry_format = (
        path.suffix or (path / _SIZES_FILE_NAME).is_file() or path.parent.name == "logits"
    )
    return bool(has_entry_format and _ENTRY_NAME.fullmatch(path.name))


def _is_expired(entry: Path) -> bool:
    return time.time() - entry.stat().st_mtime > MAX_UNUSED_SECONDS


def _is_intact(entry: Path) -> bool:
    sizes_path = entry / _SIZES_FILE_NAME
    return sizes_path.is_file() and sizes_path.read_text() == _format_sizes(entry)


def _format_sizes(entry: Path) -> str:
    files = sorted(file for file in entry.iterdir() if file.name != _SIZES_FILE_NAME)
    return "".join(f"{file.name} {file.stat().st_size}\n" for file in files)
