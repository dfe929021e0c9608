"""Finds a dataset's splits, and chooses the files for training and for validation."""

import re
from collections.abc import Collection
from dataclasses import replace
from operator import itemgetter
from pathlib import Path

from nexus_bench.errors import InputError, format_suggestion
from nexus_bench.techniques.data import FilesSpec, expand_pattern
from nexus_bench.workloads.files.discovery import (
    FileListing,
    build_listing,
    is_metadata,
    list_files_recursively,
    list_visible_entries,
)
from nexus_bench.workloads.files.formats import FORMAT_BY_SUFFIX, get_data_suffix, is_table
from nexus_bench.workloads.files.hub import (
    check_disk_space,
    download_dataset_files,
    get_table_patterns,
)
from nexus_bench.workloads.files.repositories import CARD_NAME, read_card_config, read_saved_splits

Splits = dict[str, list[Path]]  # files, directories or patterns, by split name

# The file name keywords of each split. Validation uses the first split after train that exists.
SPLIT_KEYWORDS = {
    split: re.compile(rf"(?<![a-z])({words})(?![a-z])", re.IGNORECASE)
    for split, words in {
        "train": "train|training",
        "validation": "val|valid|validation",
        "dev": "dev|eval",
        "test": "test",
    }.items()
}
_SHARD_NAME = re.compile(r"(\w+)-\d{5}-of-\d{5}.*")


def list_splits(data: FilesSpec) -> tuple[FileListing, FileListing | None]:
    """Return the training files, and the validation files if there are separate ones."""
    root = _download_dataset(data) if data.get_hub_id() else data.path
    expects_table = data.columns is not None
    splits = _find_splits(root, data.config)
    if not splits and (data.split or data.validation_split):
        raise InputError("it has no splits. Remove `split` and `validation_split`.")
    splits = splits or {"train": [root]}
    train_name, validation_name = choose_splits(splits, data)
    train = build_listing(_expand_patterns(splits[train_name]), root, expects_table)

    if validation_root := data.resolve_option_path(data.validation):
        patterns = _find_validation_patterns(validation_root)
    elif validation_name:
        patterns = splits[validation_name]
    else:
        return train, None
    validation = build_listing(_expand_patterns(patterns), validation_root or root, expects_table)
    if validation.kind != train.kind:
        raise InputError(
            f"the training data is of kind {train.kind}, but `validation` is {validation.kind}."
        )
    validation_paths = {path.resolve() for path in validation.files}
    formats = {
        path: f for path, f in train.formats.items() if path.resolve() not in validation_paths
    }
    if not formats:
        raise InputError(
            "`validation` matches the training data. Remove it for an automatic split."
        )
    return replace(train, formats=formats), validation


def _download_dataset(data: FilesSpec) -> Path:
    """Download the card, and then only the splits that are used, from the same commit."""
    hub_id = str(data.get_hub_id())
    directory = download_dataset_files(hub_id, data.revision, [CARD_NAME])
    config = read_card_config(directory, data.config)
    if config and (splits := config.get_patterns()):
        patterns = [p for name in choose_splits(splits, data) if name for p in splits[name]]
    else:
        patterns = get_table_patterns(config.data_dir if config else "")
    check_disk_space(hub_id, directory, patterns)
    download_dataset_files(hub_id, directory.name, patterns)
    if all(map(is_metadata, list_files_recursively([directory]))):
        raise InputError("its repository has no table files, and a loading script is never run.")
    return directory


def choose_splits(names: Collection[str], data: FilesSpec) -> tuple[str, str | None]:
    """Return which of `names` is the training split, and which if any is for validation."""
    for name in (data.split, data.validation_split):
        if name is not None and name not in names:
            raise InputError(f'it has no split "{name}". {format_suggestion(name, names)}')
    candidates = [name for name in names if SPLIT_KEYWORDS["train"].search(name)] or list(names)
    if not data.split and "train" not in names and len(candidates) > 1:
        raise InputError(f"it has several splits. Set `split` to one of: {', '.join(names)}.")
    train_name = data.split or ("train" if "train" in names else candidates[0])
    if data.validation or data.validation_split:
        return train_name, data.validation_split
    return train_name, _choose_validation_split(names, train_name)


def _choose_validation_split(names: Collection[str], train_name: str) -> str | None:
    """Prefer a split whose name differs only in its keyword: test_sft for train_sft."""
    expected = SPLIT_KEYWORDS["train"].sub("*", train_name)
    candidates = [
        (name, keyword.sub("*", name) == expected)
        for keyword in list(SPLIT_KEYWORDS.values())[1:]
        for name in names
        if name != train_name and keyword.search(name)
    ]
    return max(candidates, key=itemgetter(1))[0] if candidates else None


def _find_validation_patterns(root: Path) -> list[Path]:
    splits = _find_declared_splits(root, None) if root.is_dir() else {}
    if len(splits) <= 1:
        return next(iter(splits.values()), [root])
    if name := _choose_validation_split(splits, "train"):
        return splits[name]
    raise InputError(f"validation has the splits {', '.join(splits)}. Set it to the files of one.")


def _find_splits(root: Path, config_name: str | None) -> Splits:
    if splits := _find_declared_splits(root, config_name):
        return splits
    return _infer_splits(root) if root.is_dir() else {}


def _find_declared_splits(root: Path, config_name: str | None) -> Splits:
    config = read_card_config(root, config_name)
    if config is None:
        return read_saved_splits(root)
    if patterns := config.get_patterns():
        return {name: [root / pattern for pattern in patterns[name]] for name in patterns}
    directory = root / config.data_dir
    return _infer_splits(directory) or {"train": [directory]}


def _infer_splits(directory: Path) -> Splits:
    return (
        _group_shards(directory)
        or _group_top_level_entries(directory)
        or _group_shards(directory / "data")
        or _group_nested_tables(directory)
    )


def _group_shards(directory: Path) -> Splits:
    """Group files that are named as `push_to_hub` names them: train-00000-of-00002.parquet."""
    splits: Splits = {}
    for path in list_visible_entries(directory) if directory.is_dir() else []:
        if not is_metadata(path):
            if not (match := _SHARD_NAME.fullmatch(path.name)):
                return {}
            splits.setdefault(match[1], []).append(path)
    return splits if any(map(SPLIT_KEYWORDS["train"].search, splits)) else {}


def _group_top_level_entries(directory: Path) -> Splits:
    """Group entries such as train.bin, fineweb_val_001.bin or test/."""
    entries = [
        entry
        for entry in list_visible_entries(directory)
        if get_data_suffix(entry) in (*FORMAT_BY_SUFFIX, "") and not is_metadata(entry)
    ]
    splits = _group_by_keyword(entries, directory)
    # In a large text collection, night_train.txt and test.txt are not splits.
    grouped = {entry for group in splits.values() for entry in group}
    for entry in entries if splits else []:
        if entry not in grouped and entry.suffix == splits["train"][0].suffix:
            raise InputError(
                f"{splits['train'][0].name} is named as a split, but {entry.name} is not. Set "
                f"the training files and `validation`, or use all files with {directory.name}/*."
            )
    return splits


def _group_nested_tables(directory: Path) -> Splits:
    """Group tables such as en/train.csv and en/test.csv, if each file is of exactly one split."""
    paths = [path for path in list_files_recursively([directory]) if not is_metadata(path)]
    if not all(is_table(FORMAT_BY_SUFFIX.get(get_data_suffix(path), "text")) for path in paths):
        return {}
    splits = _group_by_keyword(paths, directory)
    return splits if sorted(path for group in splits.values() for path in group) == paths else {}


def _group_by_keyword(paths: list[Path], directory: Path) -> Splits:
    """Return nothing unless the paths name both a training split and another."""
    splits = {
        name: group
        for name, keyword in SPLIT_KEYWORDS.items()
        if (group := [p for p in paths if keyword.search(str(p.relative_to(directory)))])
    }
    return splits if "train" in splits and len(splits) > 1 else {}


def _expand_patterns(patterns: list[Path]) -> list[Path]:
    paths = []
    for pattern in patterns:
        if not (matched_paths := expand_pattern(pattern)):
            raise InputError(f"it lists {pattern.parent.name}/{pattern.name}, which is missing.")
        paths += matched_paths
    return paths
