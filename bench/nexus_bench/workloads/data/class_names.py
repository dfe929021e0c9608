"""Assigns class IDs to labels, so that a checkpoint's trained head is kept where it applies."""

import re
from collections.abc import Collection, Sequence

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def choose_class_ids(
    labels: Collection[str], checkpoint_names: Sequence[str] = ()
) -> tuple[tuple[str, ...], dict[str, int]]:
    """Return the class names in the order of their IDs, and the ID of each of `labels`.

    The classes are `checkpoint_names` if they include every label, in any case, or if the labels
    are exactly their IDs. Otherwise they are the labels in sorted order, integers by value.
    """
    ids = {name.strip().casefold(): index for index, name in enumerate(checkpoint_names)}
    matches = {label: ids[label.casefold()] for label in labels if label.casefold() in ids}
    if len(set(matches.values())) == len(labels):
        return tuple(checkpoint_names), matches
    if set(labels) == set(map(str, range(len(checkpoint_names)))):
        return tuple(checkpoint_names), {label: int(label) for label in labels}
    names = sorted(labels, key=int if all(map(is_integer, labels)) else None)
    return tuple(names), {name: index for index, name in enumerate(names)}


def is_integer(label: str) -> bool:
    """Return whether `label` is an integer as `str` writes it."""
    return _INTEGER.fullmatch(label) is not None
