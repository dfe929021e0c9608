"""Tokenizes tables whose rows have an input and a separate target: a class label or a text."""

import json
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from nexus_bench.errors import InputError
from nexus_bench.techniques.columns import LABELED_TEXT, ColumnLayout
from nexus_bench.techniques.data import FilesSpec
from nexus_bench.workloads.digests import compute_digest
from nexus_bench.workloads.files.discovery import FileListing, hash_files
from nexus_bench.workloads.files.splits import list_splits
from nexus_bench.workloads.files.tables.labels import MAX_CLASS_COUNT, Label, parse_label
from nexus_bench.workloads.files.tables.layouts import ColumnMatcher, format_integers, get_text
from nexus_bench.workloads.files.tables.reader import parse_rows
from nexus_bench.workloads.files.text_reader import summarize_error
from nexus_bench.workloads.files.token_cache import (
    TokenizedData,
    TokenWriter,
    get_or_write_tokens,
    group_by_size,
    hash_example,
)
from nexus_bench.workloads.files.tokenizers import HuggingFaceTokenizer, Tokenizer

# One entry per example. Its target tokens follow its input tokens. `label` indexes `read_labels`.
ROW_DTYPE = np.dtype(
    [("start", "<i8"), ("input", "<i8"), ("target", "<i8"), ("label", "<i8"), ("hash", "<u8")]
)
_FILE_NAMES = ["tokens", "rows", "labels", "unused_columns"]


def tokenize_tables(
    data: FilesSpec, layout: ColumnLayout, tokenizer: Tokenizer
) -> list[TokenizedData]:
    """Tokenize the training files of `data`, and then its validation files if it has any."""
    fields = " and ".join(layout.fields)
    splits = [split for split in list_splits(data) if split]
    if splits[0].kind != "table":
        raise InputError(
            f"{splits[0].files[0].name} is not a table, and the task needs the columns {fields}."
        )
    mapping = data.columns.get_mapping() if data.columns else {}
    if unused := [field for field in mapping if field not in layout.fields]:
        raise InputError(f"`columns` names {unused[0]}, but the task reads only {fields}.")
    if data.chat_template:
        raise InputError(f"the task reads {fields} as plain text. Remove `chat_template`.")
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        raise InputError("the task needs a model's tokenizer. Set the option `tokenizer: hf:ID`.")
    target_probe = None if layout is LABELED_TEXT else encode_texts(tokenizer, "text_target", ["a"])
    sources = []
    for split in splits:
        key = compute_digest(
            hash_files(split.files),
            [(path.name, file_format) for path, file_format in split.formats.items()],
            [layout.fields, mapping, target_probe],
        )
        write = partial(_write_rows, split, ColumnMatcher(data.columns, layout), layout, tokenizer)
        sources.append(get_or_write_tokens(key, tokenizer, _FILE_NAMES, write))
        if not len(sources[-1].memory_map("rows", ROW_DTYPE)):
            raise InputError(f"{split.files[0].name} has no row with {fields}.")
    return sources


def read_labels(source: TokenizedData) -> list[Label]:
    """Return the distinct labels of `source`, in the order in which they first occur."""
    return [Label(*label) for label in json.loads((source.directory / "labels").read_bytes())]


def read_unused_columns(source: TokenizedData) -> list[str]:
    """Return the names of the columns of `source` that supply no field."""
    return list(json.loads((source.directory / "unused_columns").read_bytes()))


def encode_texts(tokenizer: Any, keyword: str, texts: list[str], **options: Any) -> dict[str, Any]:
    """Encode `texts` with special tokens. `keyword` is "text", or "text_target" for a decoder."""
    try:
        return dict(tokenizer.wrapped(**{keyword: texts}, verbose=False, **options))
    except (KeyError, TypeError, ValueError) as error:  # such as a target language that is not set
        raise InputError(f"the tokenizer cannot encode it: {summarize_error(error)}.") from None


def _parse_row(layout: ColumnLayout, fields: dict[str, Any]) -> tuple[str, str]:
    input_field, target_field = layout.fields
    get_field: Callable[[str], str] = partial(_get_encodable_text, format_integers(fields))
    text = get_field(input_field)
    if layout is not LABELED_TEXT:
        return text, get_field(target_field)
    is_blank_row = not (text.strip() or target_field in fields)
    return text, "" if is_blank_row else parse_label(fields.get(target_field, ""))


def _get_encodable_text(fields: dict[str, Any], field: str) -> str:
    return get_text(fields, field).encode().decode()  # fails for an unpaired surrogate


def _write_rows(
    listing: FileListing,
    matcher: ColumnMatcher,
    layout: ColumnLayout,
    tokenizer: Tokenizer,
    writer: TokenWriter,
) -> None:
    labels: dict[str, tuple[int, str]] = {}  # the index and first location of each
    label_counts, start = Counter[str](), 0
    parsed_rows = parse_rows(listing, matcher, _parse_row)
    for group in group_by_size(parsed_rows, lambda row: sum(map(len, row[1])) + 1):
        rows = [(location, *texts) for location, texts in group if all(map(str.strip, texts))]
        writer.unscored_count += len(group) - len(rows)
        if not rows:
            continue
        locations, texts, targets = map(list, zip(*rows, strict=True))
        input_ids = encode_texts(tokenizer, "text", texts)["input_ids"]
        if layout is LABELED_TEXT:
            target_ids: list[list[int]] = [[]] * len(rows)
            label_counts.update(targets)
            for location, label in zip(locations, targets, strict=True):
                labels.setdefault(label, (len(labels), location))
        else:
            target_ids = encode_texts(tokenizer, "text_target", targets)["input_ids"]
        if len(labels) > MAX_CLASS_COUNT:
            raise InputError(
                f"{locations[-1]}: there are more than {MAX_CLASS_COUNT:,} different labels, which "
                "is the limit. Name the right column with `columns: {label: NAME}`."
            )
        index = []
        for text, target, *ids in zip(texts, targets, input_ids, target_ids, strict=True):
            # The split depends on the text alone, so that all tokenizers get the same one.
            hashed = hash_example(" ".join(text.split()).encode())
            index.append((start, *map(len, ids), labels[target][0] if labels else -1, hashed))
            start += sum(map(len, ids))
        writer.append_arrays("tokens", map(list.__add__, input_ids, target_ids))
        writer.append_arrays("rows", [index], ROW_DTYPE)
    writer.write_json("unused_columns", list(matcher.unused_names))
    writer.write_json(
        "labels", [(name, location, label_counts[name]) for name, (_, location) in labels.items()]
    )
