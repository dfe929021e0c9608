"""Lists the images in a directory of class directories, and splits them by their content."""

import os
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from nexus_bench.errors import InputError, format_suggestion
from nexus_bench.records.ownership import MARKER
from nexus_bench.techniques.data import FilesSpec
from nexus_bench.text import escape_unprintable, format_count
from nexus_bench.workloads.file_digest import compute_file_digest
from nexus_bench.workloads.files.discovery import (
    is_metadata,
    list_files_recursively,
    list_visible_entries,
)
from nexus_bench.workloads.files.splits import SPLIT_KEYWORDS, choose_splits
from nexus_bench.workloads.images.decoding import IMAGE_SUFFIXES


class ImageFile(NamedTuple):
    """Sorting by the digest mixes the classes, in an order that file names do not affect."""

    digest: str
    label: str
    path: Path


class ImageSplits(NamedTuple):
    train: list[ImageFile]
    validation: list[ImageFile]
    notes: tuple[str, ...]


@dataclass
class _Tree:
    """The files below `root`, with the images grouped by the subdirectory that contains them."""

    root: Path
    images: dict[str, list[Path]] = field(default_factory=dict)
    unlabeled_images: list[Path] = field(default_factory=list)  # directly in `root`
    other_files: list[Path] = field(default_factory=list)
    empty_directories: list[Path] = field(default_factory=list)

    @property
    def has_class_directories(self) -> bool:
        return sum(map(len, self.images.values())) > len(self.unlabeled_images)


def list_image_splits(data: FilesSpec) -> ImageSplits:
    """Return the training and validation images of `data`. No image is in both."""
    trees, unused_directories = _find_split_trees(data)
    for tree in trees:
        if not tree.has_class_directories:
            raise InputError(
                f"{tree.root.name} has no class directories with images in them. The expected "
                f"layout is {tree.root.name}/CLASS/IMAGE.jpg."
            )
    _check_classes(trees[0], trees[-1])
    train, *others = map(_hash_images, trees)
    validation = others[0] if others else _select_validation_images(train, data.validation_share)
    validation_digests = {image.digest for image in validation}
    disjoint_train = [image for image in train if image.digest not in validation_digests]
    if not validation:
        raise InputError("each class has only one distinct image, so none is left for validation.")
    if not disjoint_train:
        raise InputError("each training image is also a validation image. Remove the copies.")

    overlap = [image.path for image in train if others and image.digest in validation_digests]
    subjects = {
        ("Excluded from training for also being in the validation set", "image"): overlap,
        ("Also in another class", "image"): _find_label_conflicts([*train, *validation]),
        ("Excluded for being in no class", "image"): [p for t in trees for p in t.unlabeled_images],
        ("Excluded for having no image suffix", "file"): [p for t in trees for p in t.other_files],
        ("Excluded for having no image", "class name"): trees[0].empty_directories,
        ("Not used", "split"): unused_directories,
    }
    notes = tuple(
        f"{cause}: {format_count(len(paths), noun)}, such as {_format_path(min(paths), data)}."
        for (cause, noun), paths in subjects.items()
        if paths
    )
    return ImageSplits(disjoint_train, validation, notes)


def _find_split_trees(data: FilesSpec) -> tuple[list[_Tree], list[Path]]:
    """Return the training tree and any validation tree, and the other directories with images."""
    root = _read_tree(data.path)
    splits = _read_split_trees(root, data)
    if not splits and (data.split or data.validation_split):
        raise InputError("it has no splits. Remove `split` and `validation_split`.")
    train_name, validation_name = choose_splits(splits, data) if splits else (None, None)
    trees = [splits[name] for name in (train_name, validation_name) if name] or [root]
    if validation_root := data.resolve_option_path(data.validation):
        if not validation_root.is_dir():
            raise InputError(f"`validation` must be a directory, and {data.validation} is not.")
        trees.append(_read_tree(validation_root))
    used = {tree.root.resolve() for tree in trees}
    unused = [data.path / name for name in root.images if (data.path / name).resolve() not in used]
    if not splits:
        root.images = {path.name: root.images[path.name] for path in unused}
        return trees, []
    # In vehicles/{car,train}/TYPE/, "train" is a class.
    unknown = [path.name for path in unused if not _is_split_name(path.name)]
    if unknown and len(trees) == 1 and not data.split:
        raise InputError(
            f"{train_name} is named as a split, but {unknown[0]} is not. Set `split: {train_name}` "
            f"if it is one, or rename {train_name} if it is a class."
        )
    return trees, unused


def _read_split_trees(root: _Tree, data: FilesSpec) -> dict[str, _Tree]:
    """Return the subdirectories that hold class directories, if one is a training split."""

    def read_splits(names: Collection[str]) -> dict[str, _Tree]:
        trees = {name: _read_tree(root.root / name) for name in names}
        return {name: tree for name, tree in trees.items() if tree.has_class_directories}

    train = read_splits([name for name in root.images if SPLIT_KEYWORDS["train"].search(name)])
    return train | read_splits(root.images.keys() - train.keys()) if train or data.split else {}


def _is_split_name(name: str) -> bool:
    return any(keyword.search(name) for keyword in SPLIT_KEYWORDS.values())


def _read_tree(root: Path) -> _Tree:
    tree = _Tree(root)
    # A link to one of these would put the images of every class into one class.
    ancestors = [root.resolve(), *root.resolve().parents]
    for entry in list_visible_entries(root):
        is_directory = entry.is_dir()
        if is_directory and (entry / MARKER).exists():
            continue
        images: list[Path] = []
        for path in list_files_recursively([entry], skipped_directories=ancestors):
            if path.suffix.lower() in IMAGE_SUFFIXES:
                images.append(path)
            elif not path.exists():  # it may have been a directory of images
                raise InputError(f"{path} is a broken symbolic link. Repair or remove it.")
            elif not is_metadata(path):
                tree.other_files.append(path)
        if not is_directory:
            tree.unlabeled_images += images
        elif images:
            tree.images[entry.name] = images
        else:
            tree.empty_directories.append(entry)
    return tree


def _check_classes(train: _Tree, validation: _Tree) -> None:
    for name in train.images:
        if name.encode(errors="replace").decode() != name:
            raise InputError(f"the class name {name!a} is not valid UTF-8. Rename its directory.")
    if len(train.images) < 2:
        raise InputError(
            f'{train.root.name} has only the class "{min(train.images)}". Set `data` to a '
            "directory with a subdirectory for each class."
        )
    if unknown := validation.images.keys() - train.images.keys():
        name = min(unknown)
        hint = format_suggestion(name, train.images)
        raise InputError(
            f"{validation.root / name} is a class with no training image, so it cannot be learned. "
            + (hint if hint.endswith("?") else f"Add it to {train.root.name}, or remove it.")
        )


def _hash_images(tree: _Tree) -> list[ImageFile]:
    return sorted(
        ImageFile(compute_file_digest(path), label, path)
        for label, paths in tree.images.items()
        for path in paths
    )


def _select_validation_images(images: list[ImageFile], fraction: float) -> list[ImageFile]:
    """Select `fraction` of each class's distinct images: at least one, but never all of them."""
    digests: dict[str, dict[str, None]] = defaultdict(dict)
    for image in images:
        digests[image.label][image.digest] = None
    selected = {
        digest
        for distinct in digests.values()
        for digest in list(distinct)[:-1][: max(1, round(fraction * len(distinct)))]
    }
    return [image for image in images if image.digest in selected]


def _find_label_conflicts(images: list[ImageFile]) -> list[Path]:
    labels: dict[str, str] = {}
    return list({i.path for i in images if labels.setdefault(i.digest, i.label) != i.label})


def _format_path(path: Path, data: FilesSpec) -> str:
    """Return `path` without the directories above the data, because notes go into reports."""
    is_inside = path.is_relative_to(data.path)
    return escape_unprintable(os.fspath(path.relative_to(data.path)) if is_inside else path.name)
