"""Streams the rows of a CSV or TSV file. Every cell is text: no type is inferred."""

import csv
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from nexus_bench.errors import InputError
from nexus_bench.text import format_count
from nexus_bench.workloads.files.text_reader import MAX_ROW_LENGTH, TableRow, open_text

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\x1f"  # for one column, whose commas a spreadsheet need not quote
_MAX_TITLE_LINE_COUNT = 20
_QUOTING_HINT = 'Quote each cell that has a delimiter, a line break or a quote: "a, ""b"""'


def read_csv_rows(path: Path, is_used_column: Callable[[str], bool]) -> Iterator[TableRow]:
    """Yield the rows below the header, without blank ones.

    Args:
        path: The file.
        is_used_column: Returns whether examples are built from a column, given its name.
    """
    header_index, delimiter = _find_header(path, is_used_column)
    records = _read_records(path, header_index, delimiter)
    header_location, header = next(records, ("", []))
    for name, count in Counter(header).items():
        if count > 1 and is_used_column(name):
            raise InputError(f'{header_location}: {count} columns are named "{name}". Keep one.')
    while header and not header[-1].strip():  # a spreadsheet pads rows to the widest
        header.pop()
    for location, cells in records:
        if len(header) > 1 and [cells[0].lstrip("\ufeff"), *cells[1:]] == header:
            continue  # concatenated files keep their headers
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise InputError(
                f"{location}: the row has {format_count(len(cells), 'cell')}, and the header "
                f"{len(header)}. "
                f"{_QUOTING_HINT}."
            )
        yield TableRow(location, dict(zip(header, cells, strict=False)))


def _read_records(path: Path, first_index: int, delimiter: str) -> Iterator[tuple[str, list[str]]]:
    csv.field_size_limit(MAX_ROW_LENGTH)
    with open_text(path) as stream:
        lines = islice(stream, first_index, None)
        header_line = next(lines, "")
        # A header typed as "prompt, completion" makes that space part of the delimiter.
        is_spaced = header_line.count(f"{delimiter} ") == header_line.count(delimiter) > 0
        is_padded = f" {delimiter}" in header_line
        reader = csv.reader(
            chain([header_line], lines),
            delimiter=delimiter,
            skipinitialspace=is_spaced and not is_padded,
            strict=True,
        )
        location = f"{path.name}:{first_index + 1}"
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells):
                    yield location, cells
                location = f"{path.name}:{first_index + reader.line_num + 1}"
        except csv.Error as error:
            cause = str(error).replace(_NO_DELIMITER, r"\n").replace("\t", r"\t")
            raise InputError(f"{location}: this is not CSV: {cause}. {_QUOTING_HINT}.") from None


def _find_header(path: Path, is_used_column: Callable[[str], bool]) -> tuple[int, str]:
    """Return the header's line index and delimiter.

    The header is the first line that names a used column, if the lines above it have one cell
    each, as a title and Excel's `sep=;` do. Otherwise it is the first line that is not blank.
    """
    with open_text(path) as stream:
        lines = [stream.readline(2**20) for _ in range(_MAX_TITLE_LINE_COUNT + 1)]
    if "\0" in lines[0]:
        raise InputError(f'{path.name}:1 is not UTF-8 text. Save it as "CSV UTF-8".')
    for index, line in enumerate(lines):
        delimiter = _choose_delimiter(line, is_used_column)
        if any(map(is_used_column, _split_line(line, delimiter))) and all(
            _is_title(title, delimiter) for title in lines[:index]
        ):
            return index, delimiter
    first_line = next((line for line in lines if line.strip()), "")
    return 0, _choose_delimiter(first_line, is_used_column)


def _is_title(line: str, delimiter: str) -> bool:
    """Return whether a line is a complete row with at most one cell that is not empty."""
    delimiters = _DELIMITERS if delimiter == _NO_DELIMITER else delimiter
    is_complete_row = line.count('"') % 2 == 0
    return is_complete_row and all(sum(map(bool, _split_line(line, d))) <= 1 for d in delimiters)


def _choose_delimiter(header_line: str, is_used_column: Callable[[str], bool]) -> str:
    def count_columns(delimiter: str) -> tuple[int, int]:
        cells = _split_line(header_line, delimiter)
        return sum(map(is_used_column, cells)), len(cells)

    return max(_NO_DELIMITER + _DELIMITERS, key=count_columns)


def _split_line(line: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):
        return [
            c.strip() for c in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        ]
    return []
