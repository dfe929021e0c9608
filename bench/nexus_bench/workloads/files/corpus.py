"""Builds a corpus from data files: reads, tokenizes, splits and packs them."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import get_args

from nexus_bench.errors import InputError
from nexus_bench.techniques.data import FilesSpec
from nexus_bench.text import format_count
from nexus_bench.workloads.data.builtin_text import TextCorpus
from nexus_bench.workloads.data.types import Corpus, CorpusMetadata, Split
from nexus_bench.workloads.digests import compute_digest
from nexus_bench.workloads.files.chat.loss_masks import ChatFormat
from nexus_bench.workloads.files.discovery import FileListing, hash_files
from nexus_bench.workloads.files.packing import TableCorpus, build_row_layout, select_splits
from nexus_bench.workloads.files.splits import list_splits
from nexus_bench.workloads.files.tables.reader import read_examples
from nexus_bench.workloads.files.text_reader import read_chunks, read_document
from nexus_bench.workloads.files.token_cache import (
    INDEX_DTYPE,
    TokenizedData,
    tokenize_documents,
    tokenize_examples,
)
from nexus_bench.workloads.files.token_files import (
    StreamCorpus,
    TokenStream,
    find_max_token_id,
    open_token_file,
    split_off_tail,
)
from nexus_bench.workloads.files.tokenizers import Tokenizer

_PADDING_NOTE_THRESHOLD = 0.2


def load_corpus(
    data: FilesSpec,
    seq_len: int,
    tokenizer: Callable[[], Tokenizer],
    can_pack: Callable[[], bool],
    vocab_size: int | None,
) -> Corpus:
    """Load the files that `data` names.

    Args:
        data: The matrix's `data` setting.
        seq_len: The length of a row.
        tokenizer: Loads the tokenizer. It is not called for token files.
        can_pack: Tests whether the model supports packing. It is called only for tables.
        vocab_size: The model's vocabulary size, if known. Only token files use it.
    """
    with name_data_in_errors(data.name):
        train, validation = list_splits(data)
        splits = [train, validation] if validation else [train]
        if data.columns and train.kind != "table":
            raise InputError(
                f"`columns` is set, but {train.files[0].name} is not a table. Remove `columns`."
            )
        if train.kind == "tokens":
            return _load_token_files(data, splits, data.vocab_size or vocab_size)
        if train.kind == "text":
            return _load_text_files(data, splits, tokenizer())
        return _load_tables(data, splits, tokenizer(), seq_len, can_pack)


@contextmanager
def name_data_in_errors(name: str) -> Iterator[None]:
    """Raise each error of reading the data as an `InputError` that starts with its `name`."""
    try:
        yield
    except OSError as error:
        raise InputError(f'data "{name}": {error.filename}: {error.strerror}.') from None
    except InputError as error:
        raise InputError(f'data "{name}": {error}') from None


def _load_token_files(
    data: FilesSpec, splits: list[FileListing], vocab_size: int | None
) -> StreamCorpus:
    streams = [[open_token_file(file, data.dtype) for file in split.files] for split in splits]
    digests = [hash_files(split.files) for split in splits]
    max_token_id = max(map(find_max_token_id, streams, digests))
    metadata = CorpusMetadata(
        compute_digest(digests, streams[0][0].dtype), vocab_size or max_token_id + 1, max_token_id
    )
    return _split_streams(data, streams, metadata, digests)


def _load_text_files(
    data: FilesSpec, splits: list[FileListing], tokenizer: Tokenizer
) -> StreamCorpus:
    sources = [
        tokenize_documents(hash_files(s.files), map(read_document, s.files), tokenizer)
        for s in splits
    ]
    notes = tuple(note for split in splits for note in split.notes)
    streams = [[_open_stream(source)] for source in sources]
    return _split_streams(
        data, streams, _build_metadata(sources, tokenizer, notes), [s.digest for s in sources]
    )


def _split_streams(
    data: FilesSpec, splits: list[list[TokenStream]], metadata: CorpusMetadata, digests: list[str]
) -> StreamCorpus:
    if len(splits) == 1:
        metadata = replace(metadata, digest=compute_digest(metadata.digest, data.validation_share))
        return StreamCorpus(metadata, *split_off_tail(splits[0], data.validation_share))
    if digests[0] == digests[1]:
        raise InputError(
            "`validation` is a copy of the training data. Remove it for an automatic split."
        )
    return StreamCorpus(metadata, *splits)


def _load_tables(
    data: FilesSpec,
    splits: list[FileListing],
    tokenizer: Tokenizer,
    seq_len: int,
    can_pack: Callable[[], bool],
) -> TableCorpus:
    chat_format = ChatFormat(tokenizer, data.template)
    column_names = data.columns.model_dump() if data.columns else None
    sources = [
        tokenize_examples(
            compute_digest(
                hash_files(split.files), [*split.formats.values()], column_names, chat_format.digest
            ),
            read_examples(split, data.columns, chat_format),
            tokenizer,
        )
        for split in splits
    ]
    notes = []
    if unscored_count := sum(source.unscored_count for source in sources):
        notes.append(
            f"Excluded for having no scored tokens: {format_count(unscored_count, 'example')}."
        )
    hashes = [source.memory_map("index", INDEX_DTYPE)["hash"] for source in sources]
    selections, overlap_notes = select_splits(hashes, data.validation_share)
    notes += overlap_notes

    packed = data.pack and can_pack()
    train = build_row_layout(sources[0], selections[0], seq_len, packed)
    validation = build_row_layout(sources[-1], selections[1], seq_len, packed)
    notes += train.describe_truncation("training", seq_len)
    notes += validation.describe_truncation("validation", seq_len)
    if train.padding_fraction > _PADDING_NOTE_THRESHOLD:
        cause = "" if packed else ", because examples are not packed"
        notes.append(
            f"Padding is {train.padding_fraction:.0%} of the tokens that are timed{cause}."
        )
    metadata = _build_metadata(sources, tokenizer, tuple(notes))
    validation_fraction = data.validation_share if len(sources) == 1 else None
    digest = compute_digest(metadata.digest, validation_fraction, packed)
    return TableCorpus(replace(metadata, digest=digest), train, validation)


def retokenize_corpus(text: TextCorpus, tokenizer: Tokenizer) -> StreamCorpus:
    """Tokenize built-in text for a model that has its own tokenizer."""

    def read_split(split: Split) -> Iterator[str]:
        stream = io.BytesIO(text.get_text(split))
        yield from read_chunks(io.TextIOWrapper(stream, "utf-8", "replace", newline=""))

    sources = [
        tokenize_documents(compute_digest(text.digest, split), [read_split(split)], tokenizer)
        for split in get_args(Split)
    ]
    return StreamCorpus(
        _build_metadata(sources, tokenizer), *([_open_stream(source)] for source in sources)
    )


def _open_stream(source: TokenizedData) -> TokenStream:
    return TokenStream.from_file(source.directory / "tokens", source.dtype)


def _build_metadata(
    sources: list[TokenizedData], tokenizer: Tokenizer, notes: tuple[str, ...] = ()
) -> CorpusMetadata:
    max_token_id = max(source.max_token_id for source in sources)
    return CorpusMetadata(
        compute_digest([s.digest for s in sources]), tokenizer.vocab_size, max_token_id, notes
    )
