"""Streams the rows of a JSON Lines file or of a JSON array.

The standard library's decoder does the parsing. Unlike pyarrow's, it reads arrays, infers no types,
keeps each row's own keys and their order, and accepts rows of different shapes.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from nexus_bench.errors import InputError
from nexus_bench.workloads.files.text_reader import MAX_ROW_LENGTH, TableRow, open_text

_CHUNK_LENGTH = 2**16
_MAX_TOKEN_LENGTH = 16  # an error this close to the chunk's end may be a truncated token
_NOT_WHITESPACE = re.compile(r"[^ \t\n\ufeff]")


def read_json_rows(path: Path) -> Iterator[TableRow]:
    """Yield the objects of a file that holds one per line, or one array of them."""
    with open_text(path) as stream:
        reader = _ArrayReader(stream, path.name)
        if reader.peek_character() == "[":
            yield from reader.read_rows()
            return
    with open_text(path) as stream:
        for line_number, line in enumerate(stream, 1):
            if line := line.lstrip("\ufeff").strip():  # concatenated files keep their BOMs
                location = f"{path.name}:{line_number}"
                try:
                    values = _parse_line(line)
                except ValueError as error:
                    raise InputError(f"{location}: {error}.") from None
                yield TableRow(location, values)


def parse_json(text: str) -> Any:
    """Decode one JSON value. Raises ValueError, also for a repeated key."""
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def describe_syntax_error(error: json.JSONDecodeError) -> str:
    cause = error.msg.removesuffix(" at").removesuffix(" starting")
    return cause[0].lower() + cause[1:]


def _parse_line(line: str) -> dict[str, Any]:
    try:
        values = [] if line == "[" else parse_json(line)
    except json.JSONDecodeError as error:
        if "\0" in line:
            raise ValueError("this is not UTF-8 text. Save the file as UTF-8") from None
        raise ValueError(
            f"this is not JSON: {describe_syntax_error(error)} at column {error.colno}. "
            "Each line must be one complete object, or the file one array of objects"
        ) from None
    if not isinstance(values, dict):
        found = ", not an array" if isinstance(values, list) else ""
        raise ValueError(f"each line must be one object{found}")
    return values


def _format_character(character: str) -> str:
    return json.dumps(character) if character else "the end of the file"


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """json keeps a key's last value, so two messages without braces between them would merge."""
    if len(values := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {json.dumps(key[:40])} twice. Keep one")
    return values


_DECODER = json.JSONDecoder(object_pairs_hook=_build_object)


class _ArrayReader:
    """Decodes an array one element at a time, from a buffer that holds little more than one."""

    def __init__(self, stream: TextIO, file_name: str) -> None:
        self._stream, self._file_name = stream, file_name
        self._buffer, self._offset = "", 0
        self._line_number = self._row_number = 1

    def read_rows(self) -> Iterator[TableRow]:
        self._consume("[")
        while self.peek_character() != "]":
            if self._row_number > 1:
                self._consume(",")
            yield self._read_row()
            self._row_number += 1
        self._consume("]")
        if self.peek_character():
            raise self._build_error("the array is followed by more text. Keep one array in a file")

    def peek_character(self) -> str:
        """Skip whitespace, and return the next character, or "" at the end of the file."""
        while not (match := _NOT_WHITESPACE.search(self._buffer, self._offset)):
            self._advance_to(len(self._buffer))
            if not self._fill_buffer():
                return ""
        self._advance_to(match.start())
        return match[0]

    def _consume(self, expected: str) -> None:
        if (found := self.peek_character()) != expected:
            raise self._build_error(
                f'this is not JSON: expected "{expected}" or "]", not {_format_character(found)}'
            )
        self._offset += 1

    def _read_row(self) -> TableRow:
        if (found := self.peek_character()) != "{":
            raise self._build_error(f"expected an object, not {_format_character(found)}")
        location = self._format_location()
        while True:
            try:
                values, end = _DECODER.raw_decode(self._buffer, self._offset)
            except json.JSONDecodeError as error:
                is_at_end = error.pos >= len(self._buffer) - _MAX_TOKEN_LENGTH
                if (is_at_end or error.msg.startswith("Unterminated")) and self._fill_buffer():
                    continue
                self._advance_to(error.pos)
                cause = describe_syntax_error(error)
                raise self._build_error(f"this is not JSON: {cause}") from None
            except RecursionError:
                raise self._build_error("it is nested too deeply") from None
            except ValueError as error:
                raise self._build_error(str(error)) from None
            self._advance_to(end)
            return TableRow(location, values)

    def _fill_buffer(self) -> bool:
        """Double the unread text, so that retrying a long element takes linear time in total."""
        unread_length = len(self._buffer) - self._offset
        if unread_length >= MAX_ROW_LENGTH:
            raise self._build_error(f"the row is longer than {MAX_ROW_LENGTH:,} characters")
        if chunk := self._stream.read(max(_CHUNK_LENGTH, unread_length)):
            self._buffer, self._offset = self._buffer[self._offset :] + chunk, 0
        return bool(chunk)

    def _advance_to(self, offset: int) -> None:
        self._line_number += self._buffer.count("\n", self._offset, offset)
        self._offset = offset

    def _format_location(self) -> str:
        return f"{self._file_name}:{self._line_number}, row {self._row_number}"

    def _build_error(self, cause: str) -> InputError:
        return InputError(f"{self._format_location()}: {cause}.")
