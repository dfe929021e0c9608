"""Lists the files that a path or pattern matches, and determines their kind of data."""

import hashlib
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nexus_bench.errors import InputError
from nexus_bench.records.ownership import MARKER
from nexus_bench.text import format_count
from nexus_bench.workloads.file_digest import compute_file_digest
from nexus_bench.workloads.files.formats import (
    FORMAT_BY_SUFFIX,
    FileFormat,
    detect_format,
    get_data_suffix,
    has_json_rows,
    is_table,
    read_head,
)

DataKind = Literal["text", "table", "tokens"]

_MAX_BINARY_FILES_PER_TEXT = 20
_METADATA = re.compile(
    r"(readme|license|licence)(\..*)?|meta\.pkl|dataset_(infos?|dict)\.json", re.IGNORECASE
)
# Files that `datasets` stores next to the shards of a saved dataset.
_DATASETS_STATE = re.compile(r"state\.json|cache-\w+\.arrow")
_HIDDEN = re.compile(r"\..*|.*~|__pycache__|__MACOSX|desktop\.ini|Thumbs\.db")


@dataclass(frozen=True)
class FileListing:
    """The files of one split, in reading order, each with its format."""

    formats: dict[Path, FileFormat]
    notes: tuple[str, ...] = ()

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(self.formats)

    @property
    def kind(self) -> DataKind:
        return _get_kind(next(iter(self.formats.values())))


def build_listing(entries: list[Path], root: Path, expects_table: bool) -> FileListing:
    """List the data files in and below `entries`.

    Args:
        entries: Files and directories.
        root: The path or pattern that the user wrote.
        expects_table: Whether the `columns` option is set.
    """
    if entries == [root] and not root.is_dir():
        return FileListing({root: detect_format(root, expects_table)})
    paths = list_files_recursively(e for e in entries if e == root or not _HIDDEN.fullmatch(e.name))
    formats = {path: detect_format(path, expects_table) for path in paths}
    binary_files = {path for path in paths if formats[path] == "text" and _is_binary(path)}
    data = {p: formats[p] for p in paths if p not in binary_files and not is_metadata(p)}
    if not data:
        raise InputError(
            f"{root.name} contains no text, table or token file. "
            "For images, set an image classifier as `model`."
        )
    if "text" not in data.values():
        _require_one_kind(data)
        return FileListing(data)

    if len(binary_files) > _MAX_BINARY_FILES_PER_TEXT * len(data):
        raise InputError(
            f"{root.name} has {len(binary_files):,} binary files, such as "
            f"{min(binary_files).name}, and only {format_count(len(data), 'text file')}. "
            "For images, set an image classifier as `model`. "
            "For the text, set a pattern such as data/**/*.txt."
        )

    # Source trees and document collections contain incidental tables, such as test fixtures.
    for path in data:
        if get_data_suffix(path) == ".json" and not has_json_rows(path):
            data[path] = "text"
    tables = {path for path in data if _may_accompany_text(path, data[path])}
    if expects_table or _sum_sizes(tables) > _sum_sizes(data.keys() - tables):
        tables = set()
    _require_one_kind({path: data[path] for path in data if path not in tables})
    notes = tuple(
        f"Excluded as {cause}: {format_count(len(files), 'file')}, such as {min(files).name}."
        for cause, files in (("not UTF-8 text", binary_files), ("tables among text", tables))
        if files
    )
    texts = [path for path in paths if path not in binary_files and path not in tables]
    # The end of the stream is the validation set, which must not be a single subdirectory.
    texts.sort(key=lambda path: zlib.crc32(os.fsencode(path.name)))
    return FileListing(dict.fromkeys(texts, "text"), notes)


def is_metadata(path: Path) -> bool:
    """Return whether a file describes the data in its directory, as a README does."""
    if _DATASETS_STATE.fullmatch(path.name):
        return path.with_name("dataset_info.json").exists()
    return bool(_METADATA.fullmatch(path.name))


def list_visible_entries(directory: Path) -> list[Path]:
    return sorted(entry for entry in directory.iterdir() if not _HIDDEN.fullmatch(entry.name))


def list_files_recursively(
    entries: Iterable[Path], skipped_directories: Iterable[Path] = ()
) -> list[Path]:
    """List files, following symbolic links. Skips hidden entries and result directories."""
    seen = set(skipped_directories)  # resolved paths

    def walk_entry(entry: Path) -> Iterator[Path]:
        if not entry.is_dir():
            if entry.is_file() or entry.is_symlink():
                yield entry
        elif (directory := entry.resolve()) not in seen:
            seen.add(directory)
            for child in list_visible_entries(entry):
                if not (child.is_dir() and (child / MARKER).exists()):
                    yield from walk_entry(child)

    return sorted({file for entry in sorted(entries) for file in walk_entry(entry)})


def _get_kind(file_format: FileFormat) -> DataKind:
    if is_table(file_format):
        return "table"
    return "text" if file_format == "text" else "tokens"


def _require_one_kind(formats: dict[Path, FileFormat]) -> None:
    names = {_get_kind(formats[path]): path.name for path in reversed(formats)}
    if len(names) > 1:
        mixture = " and ".join(f"{kind} ({name})" for kind, name in names.items())
        raise InputError(
            f"it mixes several kinds of data: {mixture}. Set one file, "
            "or a pattern such as data/*.txt."
        )


def _may_accompany_text(path: Path, file_format: FileFormat) -> bool:
    """JSON Lines, Parquet and Arrow files are training data, so they are never excluded."""
    suffix = get_data_suffix(path)
    is_json_lines = suffix != ".json" and FORMAT_BY_SUFFIX.get(suffix) == "JSON"
    return file_format in ("CSV", "JSON") and not is_json_lines


def _is_binary(path: Path) -> bool:
    """Return whether a file has NUL bytes. A .txt or .md file is never treated as binary."""
    return get_data_suffix(path) not in (".txt", ".md") and b"\0" in read_head(path)


def _sum_sizes(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def get_stat_signature(file: Path) -> tuple[int, int, int]:
    """Return a file's size and timestamps. Unlike mtime, ctime cannot be copied or set."""
    stat = file.stat()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def hash_files(files: Sequence[Path]) -> str:
    """Return a digest of the files' contents, in order. Names and timestamps do not count."""
    digests = b"".join(bytes.fromhex(compute_file_digest(file)) for file in files)
    return hashlib.sha256(digests).hexdigest()[:16]
