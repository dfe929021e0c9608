"""Writes one table in each format, with each format's usual library, and reads data back."""

import bz2
import csv
import gzip
import json
import lzma

import pyarrow as pa
import pyarrow.parquet as pq

from nexus_bench.workloads.files.chat.loss_masks import ChatFormat
from nexus_bench.workloads.files.splits import list_splits
from nexus_bench.workloads.files.tables.reader import read_examples
from nexus_bench.workloads.files.tokenizers import ByteTokenizer
from tests.support.data_samples import load_settings, write_lines

_COMPRESSORS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}
PLAIN_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".feather")
SUFFIXES = (*PLAIN_SUFFIXES, ".jsonl.gz", ".json.bz2", ".csv.xz", ".jsonl.zst", ".tsv.gz")


def write_table(path, rows):
    """Write `rows` in the format that the suffix of `path` names, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    names = list(dict.fromkeys(name for row in rows for name in row))
    if path.suffix in _COMPRESSORS:
        plain_path = write_table(path.with_name(f".{path.stem}"), rows)
        path.write_bytes(_COMPRESSORS[path.suffix](plain_path.read_bytes()))
        plain_path.unlink()
    elif path.suffix == ".jsonl":
        write_lines(path, rows)
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=1))
    elif path.suffix in (".csv", ".tsv"):
        with path.open("w", encoding="utf-8", newline="") as stream:
            writer = csv.DictWriter(stream, names, delimiter="\t" if "t" in path.suffix else ",")
            writer.writeheader()
            writer.writerows(
                {k: json.dumps(v) if isinstance(v, list) else v for k, v in row.items()}
                for row in rows
            )
    else:
        table = pa.table({name: [row.get(name) for row in rows] for name in names})
        if path.suffix == ".parquet":
            pq.write_table(table, path)
        else:
            open_writer = pa.ipc.new_stream if path.suffix == ".arrow" else pa.ipc.new_file
            with open_writer(path, table.schema) as writer:
                writer.write_table(table)
    return path


def read_splits(directory, data, tokenizer=None):
    """Return the examples for training and for validation. Validation may be None."""
    settings = load_settings(directory, data=data).data
    chat_format = ChatFormat(tokenizer or ByteTokenizer(), None)
    return [
        listing and list(read_examples(listing, settings.columns, chat_format))
        for listing in list_splits(settings)
    ]


def read_scored_text(directory, data):
    """Return each training example's text, with its scored spans in angle brackets."""
    texts = []
    for example in read_splits(directory, data)[0]:
        text = example.text
        for start, end in reversed([(0, len(text))] if example.spans is None else example.spans):
            text = f"{text[:start]}<{text[start:end]}>{text[end:]}"
        texts.append(text)
    return texts
