"""Determines a data file's format and compression from its name and its first bytes."""

import csv
import io
import re
from contextlib import suppress
from pathlib import Path
from typing import Literal

from nexus_bench.errors import InputError
from nexus_bench.techniques.columns import LAYOUTS, get_default_column_names
from nexus_bench.workloads.files.text_reader import COMPRESSION_SUFFIXES, open_text

FileFormat = Literal["text", "tokens", "JSON", "CSV", "Parquet", "Arrow"]

HEAD_LENGTH = 8192
FORMAT_BY_SUFFIX: dict[str, FileFormat] = {
    ".txt": "text",
    ".bin": "tokens",
    ".npy": "tokens",
    ".json": "JSON",
    ".jsonl": "JSON",
    ".ndjson": "JSON",
    ".jsonlines": "JSON",
    ".csv": "CSV",
    ".tsv": "CSV",
    ".parquet": "Parquet",
    ".pq": "Parquet",
    ".arrow": "Arrow",
    ".feather": "Arrow",
}
_FORMAT_BY_MAGIC: dict[bytes, FileFormat] = {b"PAR1\x15": "Parquet", b"ARROW1\0\0": "Arrow"}
_JSON_ROW = re.compile(
    r'\s*(\[\s*\{[^{]*|\{.*)"(text|prompt|messages|conversations?|instruction)"\s*:', re.IGNORECASE
)
_JSON_OBJECTS = re.compile(r'\s*(\[\s*\{\s*"|\{\s*".*\}\s*\n\{)')
_HEADER_LINE = re.compile(r"[^\W\d]\w*([\t,;|])[^\W\d]\w*(\1[^\W\d]\w*)*\n")
_MIN_SNIFFED_ROW_COUNT = 3  # with the header


def get_data_suffix(path: Path) -> str:
    """Return the suffix that names the format: ".jsonl" for "chats.JSONL.gz"."""
    name = Path(path.name.lower())
    if name.suffix in COMPRESSION_SUFFIXES:
        name = Path(name.stem)
    inner_suffix = Path(name.stem).suffix
    if name.suffix == ".txt" and is_table(FORMAT_BY_SUFFIX.get(inner_suffix, "text")):
        return inner_suffix  # Notepad appends ".txt" to any name
    return name.suffix


def is_table(file_format: FileFormat) -> bool:
    return file_format not in ("text", "tokens")


def detect_format(path: Path, expects_table: bool = False) -> FileFormat:
    """Return the format of a file. A table is recognized even if it is named as text.

    Args:
        path: The file.
        expects_table: Whether to take any text for a table, because the user named columns.

    Raises:
        InputError: If `path` is an archive, a Git LFS pointer or no regular file.
    """
    head = read_head(path)
    for magic, file_format in _FORMAT_BY_MAGIC.items():
        if head.startswith(magic):
            return file_format
    file_format = FORMAT_BY_SUFFIX.get(get_data_suffix(path), "text")
    if file_format in ("tokens", "Parquet", "Arrow") and path.suffix in COMPRESSION_SUFFIXES:
        raise InputError(f"{path.name} is compressed. Decompress it, and use the resulting file.")
    if path.suffix == ".zip" and get_data_suffix(Path(path.stem)) in FORMAT_BY_SUFFIX:
        raise InputError(f"{path.name} is an archive. Extract it, and use the resulting file.")
    if file_format != "text":
        return file_format

    text = _read_text_head(path)
    if _starts_with_json_rows(text) or (expects_table and text.lstrip().startswith(("{", "["))):
        return "JSON"
    is_csv = _starts_with_header(text) or _is_rectangular(text) or (expects_table and text)
    return "CSV" if is_csv else "text"


def has_json_rows(path: Path) -> bool:
    """Distinguish a JSON file of rows from a single document, such as a configuration file."""
    return _starts_with_json_rows(_read_text_head(path))


def _starts_with_json_rows(text: str) -> bool:
    return bool(_JSON_OBJECTS.match(text) or _JSON_ROW.match(text))


def read_head(path: Path) -> bytes:
    """Return a file's first bytes. Rejects pipes, devices, broken links and Git LFS pointers."""
    if not path.is_file():
        kind = "a pipe or a device" if path.exists() else "a broken symbolic link"
        raise InputError(f"{path.name} is {kind}. Use a regular file, which can be read twice.")
    with path.open("rb") as stream:
        head = stream.read(HEAD_LENGTH)
    if head.startswith(b"version https://git-lfs."):
        raise InputError(f"{path.name} is a Git LFS pointer. Run `git lfs pull`.")
    return head


def _starts_with_header(text: str) -> bool:
    """Return whether the first line lists a layout's columns. Prose has spaces after its commas."""
    line = text.lstrip().partition("\n")[0].lower()
    cells = {cell.strip(' "') for cell in re.split("[\t|]|[,;](?! )", line)}
    return len(cells) > 1 and any(
        all(cells.intersection(get_default_column_names(field)) for field in layout.required)
        for layout in LAYOUTS
    )


def _is_rectangular(text: str) -> bool:
    """Return whether the first line lists identifiers, and each row has that many cells."""
    if not (header := _HEADER_LINE.match(text := text.removeprefix("\ufeff"))):
        return False
    rows = list(filter(None, csv.reader(io.StringIO(text), delimiter=header[1])))
    complete_rows = rows if len(text) < HEAD_LENGTH - 1 else rows[:-1]
    return len(rows) >= _MIN_SNIFFED_ROW_COUNT and len(set(map(len, complete_rows))) == 1


def _read_text_head(path: Path) -> str:
    with suppress(InputError), open_text(path) as stream:  # the reader reports undecodable text
        return stream.read(HEAD_LENGTH)
    return ""
