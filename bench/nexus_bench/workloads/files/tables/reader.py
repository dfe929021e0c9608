"""Turns tables of any format into training examples, one row at a time."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from nexus_bench.errors import InputError
from nexus_bench.techniques.columns import ColumnLayout, Columns
from nexus_bench.workloads.files.chat.loss_masks import ChatFormat
from nexus_bench.workloads.files.discovery import FileListing
from nexus_bench.workloads.files.formats import FileFormat
from nexus_bench.workloads.files.tables.arrow_rows import read_arrow_rows
from nexus_bench.workloads.files.tables.csv_rows import read_csv_rows
from nexus_bench.workloads.files.tables.json_rows import read_json_rows
from nexus_bench.workloads.files.tables.layouts import ColumnMatcher, build_examples
from nexus_bench.workloads.files.text_reader import TableRow
from nexus_bench.workloads.files.tokenizers import AnnotatedText

_T = TypeVar("_T")


def read_examples(
    listing: FileListing, columns: Columns | None, chat_format: ChatFormat
) -> Iterator[AnnotatedText]:
    """Yield the examples of each row of each file, in order.

    Args:
        listing: The table files.
        columns: The `columns` option.
        chat_format: Renders conversations.

    Raises:
        InputError: For a row that cannot be used, with its file and its line or row number.
    """

    def build_checked_examples(layout: ColumnLayout, fields: dict[str, Any]) -> list[AnnotatedText]:
        examples = build_examples(layout, fields, chat_format)
        for example in examples:
            example.text.encode()
        return examples

    for _, examples in parse_rows(listing, ColumnMatcher(columns), build_checked_examples):
        yield from examples


def parse_rows(
    listing: FileListing,
    matcher: ColumnMatcher,
    parse_row: Callable[[ColumnLayout, dict[str, Any]], _T],
) -> Iterator[tuple[str, _T]]:
    """Yield each row's location and `parse_row(layout, fields)`, which may raise `ValueError`."""
    for path, file_format in listing.formats.items():
        for location, values in _read_rows(path, file_format, matcher):
            try:
                parsed = parse_row(*matcher.select_fields(values))
            except UnicodeEncodeError:
                raise InputError(
                    f"{location}: a \\u escape is an unpaired surrogate. Remove it."
                ) from None
            except ValueError as error:
                cause = str(error) if str(error).endswith((".", "?")) else f"{error}."
                raise InputError(f"{location}: {cause}") from None
            yield location, parsed


def _read_rows(path: Path, file_format: FileFormat, matcher: ColumnMatcher) -> Iterator[TableRow]:
    if file_format == "JSON":
        return read_json_rows(path)
    if file_format == "CSV":
        return read_csv_rows(path, matcher.is_used_column)
    return read_arrow_rows(path, file_format, matcher.is_used_column, matcher.has_fixed_layout)
