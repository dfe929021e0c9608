"""Reads text files in bounded chunks, normalizing line endings and the byte-order mark."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from nexus_bench.errors import InputError

CHUNK_LENGTH = 2**12  # characters. Tokenizing chunks of 2**16 takes a third longer
# Tokenizers also split at these boundaries, so chunking does not change the tokens.
_CHUNK_BOUNDARIES = (
    re.compile(r"(?s:.*)\w(?= \w)"),
    re.compile(r"(?s:.*)\S\n(?=\S)"),
    re.compile(r"(?s:.*)"),
)
_DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: import_data_extra("pyarrow", path.name).input_stream(path, "zstd"),
}
COMPRESSION_SUFFIXES = tuple(_DECOMPRESSORS)
MAX_ROW_LENGTH = 2**26  # characters. An unclosed quote must not pull a whole file into memory


class TableRow(NamedTuple):
    """A row of a table: its file and line for error messages, and its values by column."""

    location: str
    values: dict[str, Any]


def import_data_extra(module_name: str, purpose: str) -> Any:
    """Import a module of the `data` extra, or raise an InputError that names the command."""
    package = module_name.partition(".")[0]
    try:
        return import_module(module_name)
    except ImportError:
        raise InputError(
            f"reading {purpose} needs {package}, from the data extra: pip install {package}"
        ) from None


def summarize_error(error: Exception | str) -> str:
    """Return a dependency's error message as one short line with no final period."""
    return " ".join(str(error).split())[:300].rstrip(".")


def read_chunks(stream: TextIO) -> Iterator[str]:
    """Yield the text in chunks of about CHUNK_LENGTH that end at token boundaries."""
    remainder = ""
    while len(text := remainder + stream.read(CHUNK_LENGTH)) > len(remainder):
        if len(text) < CHUNK_LENGTH:
            remainder = text
            continue
        end = next(
            match.end()
            for boundary in _CHUNK_BOUNDARIES
            if (match := boundary.match(text, len(remainder)))
        )
        yield text[:end]
        remainder = text[end:]
    if remainder:
        yield remainder


def read_document(file: Path) -> Iterator[str]:
    """Yield a file's text in chunks, with outer blank lines removed and one final newline."""
    with open_text(file) as stream:
        pending, newline_count = "", 0
        for chunk in read_chunks(stream):
            if "\0" in chunk:
                raise _build_encoding_error(file)
            if text := chunk.rstrip("\n"):
                if pending:
                    yield pending + "\n" * newline_count
                pending, newline_count = text if pending else text.lstrip("\n"), 0
            newline_count += len(chunk) - len(text)
        if pending:
            yield pending + "\n"


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a UTF-8 file, decompressing it if its suffix says so. Line ends are read as LF."""
    try:
        with io.TextIOWrapper(_open_bytes(path), "utf-8-sig") as stream:
            yield stream
    except UnicodeDecodeError:
        raise _build_encoding_error(path) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if getattr(error, "errno", None):  # raised by the file system
            raise
        raise InputError(f"{path.name} cannot be decompressed: {error}. Copy it again.") from None


def _open_bytes(path: Path) -> Any:
    decompress = _DECOMPRESSORS.get(path.suffix.lower())
    return decompress(path) if decompress else path.open("rb")


def _build_encoding_error(path: Path) -> InputError:
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        return InputError(f'{path.name} is a workbook. Save its sheet as "CSV UTF-8".')
    with io.TextIOWrapper(_open_bytes(path), "utf-8", "surrogateescape") as stream:
        line = next(n for n, text in enumerate(stream, 1) if re.search("[\0\udc80-\udcff]", text))
    return InputError(
        f'{path.name}:{line} is not UTF-8 text. Save it as UTF-8 ("CSV UTF-8" in a spreadsheet). '
        "A file of tokens must end in .bin or .npy."
    )
