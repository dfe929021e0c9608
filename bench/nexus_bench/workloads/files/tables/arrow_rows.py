"""Streams the rows of a Parquet or Arrow file through pyarrow, as JSON-compatible values."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from nexus_bench.errors import InputError
from nexus_bench.workloads.files.formats import FileFormat, read_head
from nexus_bench.workloads.files.tables.json_rows import parse_json
from nexus_bench.workloads.files.text_reader import TableRow, import_data_extra, summarize_error

_BATCH_ROW_COUNT = 256
_READ_BUFFER_BYTES = 2**20  # without a buffer, pyarrow reads a row group's column at once

Converter = Callable[[Any], Any]


def read_arrow_rows(
    path: Path,
    file_format: FileFormat,
    is_used_column: Callable[[str], bool],
    decode_class_labels: bool = False,
) -> Iterator[TableRow]:
    """Yield the rows of a file. Only used columns are decoded; the others are empty.

    Args:
        path: The file.
        file_format: "Parquet", or "Arrow" for the IPC stream and file formats.
        is_used_column: Returns whether examples are built from a column, given its name.
        decode_class_labels: Whether a `ClassLabel` column of `datasets` gives names instead of IDs.
    """
    pyarrow = import_data_extra("pyarrow", path.name)
    open_batches = _open_parquet if file_format == "Parquet" else _open_arrow
    row_number = 0
    try:
        with pyarrow.OSFile(str(path)) as source:
            schema, read_batches = open_batches(source, path)
            names = [name for name in schema.names if is_used_column(name)]
            if repeated := [name for name in names if names.count(name) > 1]:
                raise InputError(f'{path.name}: several columns are named "{repeated[0]}".')
            converters = {name: _build_column_converter(schema.field(name).type) for name in names}
            if decode_class_labels:
                converters |= _build_class_label_converters(schema, names)
            for batch in read_batches(names or schema.names[:1]):
                for stored in batch.to_pylist():
                    values = {name: convert(stored[name]) for name, convert in converters.items()}
                    row_number += 1
                    location = f"{path.name}, row {row_number}"
                    yield TableRow(location, dict.fromkeys(schema.names, "") | values)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        location = f"{path.name}, after row {row_number}," if row_number else path.name
        cause = summarize_error(str(error).replace(str(path), path.name))
        raise InputError(f"{location} cannot be read as {file_format}: {cause}.") from None


def _open_parquet(source: Any, path: Path) -> tuple[Any, Callable[[list[str]], Iterator[Any]]]:
    parquet = import_data_extra("pyarrow.parquet", path.name)
    reader = parquet.ParquetFile(source, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False)

    def read_batches(names: list[str]) -> Iterator[Any]:
        yield from reader.iter_batches(_BATCH_ROW_COUNT, columns=names, use_threads=False)

    return reader.schema_arrow, read_batches


def _open_arrow(source: Any, path: Path) -> tuple[Any, Callable[[list[str]], Iterator[Any]]]:
    ipc = import_data_extra("pyarrow.ipc", path.name)
    if read_head(path).startswith(b"ARROW1"):
        reader = ipc.open_file(source)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        reader = batches = ipc.open_stream(source)

    def read_batches(names: list[str]) -> Iterator[Any]:
        for batch in batches:
            for start in range(0, batch.num_rows, _BATCH_ROW_COUNT):
                yield batch.select(names).slice(start, _BATCH_ROW_COUNT)

    return reader.schema, read_batches


def _build_class_label_converters(schema: Any, names: list[str]) -> dict[str, Converter]:
    """Map the IDs of each `ClassLabel` column to its names, and -1 (no label) to an empty cell."""

    def build_converter(class_names: list[str]) -> Converter:
        names_by_id = dict(enumerate(class_names))
        return lambda value: "" if value in (None, -1) else names_by_id.get(value, value)

    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features") or {}
    return {
        name: build_converter(feature["names"])
        for name in names
        if isinstance(feature := features.get(name), dict) and feature.get("_type") == "ClassLabel"
    }


def _build_column_converter(data_type: Any) -> Converter:
    """Build a column's converter. A null becomes an empty cell, as it does in CSV."""
    convert = _build_converter(data_type)
    return lambda value: "" if value is None else convert(value)


def _build_converter(data_type: Any) -> Converter:
    """Undo what a columnar schema does to nested values.

    A struct has the fields of all its rows, with nulls for those that a row never had. A chat
    template would print them, for example among a tool call's arguments, so they are dropped.
    """
    from pyarrow import types

    if getattr(data_type, "extension_name", None) == "arrow.json":  # the `Json` of `datasets`
        return parse_json
    if types.is_struct(data_type):
        fields = {field.name: _build_converter(field.type) for field in data_type}
        return lambda struct: {k: fields[k](v) for k, v in struct.items() if v is not None}
    if types.is_map(data_type):
        convert = _build_converter(data_type.item_type)
        return lambda pairs: {k: None if v is None else convert(v) for k, v in pairs}
    if hasattr(data_type, "value_field"):  # every list type
        convert = _build_converter(data_type.value_type)
        return lambda items: [None if item is None else convert(item) for item in items]
    return lambda value: value
