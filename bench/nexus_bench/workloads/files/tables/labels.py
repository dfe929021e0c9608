"""Reads class labels, which mean the same whichever program or format saved them."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from nexus_bench.errors import InputError, format_suggestion
from nexus_bench.workloads.data.class_names import choose_class_ids, is_integer

MAX_CLASS_COUNT = 100_000
_MIN_SUSPICIOUS_CLASS_COUNT = 20
# Programs write 1 as 1.0, 1,00 or 1.0e+00. A leading zero marks a code, which stays text.
_NUMBER = re.compile(r"[-+]?((0|[1-9][0-9]{0,17})(\.[0-9]*|,00?)?|\.[0-9]+)(e[-+][0-9]{1,2})?")
# What pandas, databases and spreadsheets write for a value that is absent or was not computed.
_MISSING = re.compile(r"|nan|-?inf|<na>|\\n|#n/a|#name\?|#(div/0|value|ref|num|null)!")
_MISSING_NUMBER_MARKERS = {"na", "n/a", "null", "none", "?", "-"}  # can be classes among words


class Label(NamedTuple):
    """A distinct label of one split."""

    name: str
    location: str  # of the first row that has it
    row_count: int


def parse_label(value: Any) -> str:
    """Return the text of a table's `value`, or raise `ValueError` if it is not one class."""
    if isinstance(value, list | dict | bytes):
        raise ValueError(
            f'"label" must be one class, not {type(value).__name__}: {value!r:.40}. '
            "Multi-label classification needs a data and a loss plug-in"
        )
    name = unicodedata.normalize("NFC", " ".join(str(value).split()))
    name.encode()  # fails for an unpaired surrogate
    key = _normalize_label(name)
    if _MISSING.fullmatch(key):
        raise ValueError("the label is missing. Remove the row, or give it a label")
    if not _NUMBER.fullmatch(key):
        return key if key in ("true", "false") else name
    if (number := Decimal(key.replace(",", "."))) != int(number):
        raise ValueError(
            f"the label {name:.40} is a fraction, not a class. Use integers or names. "
            "Regression needs a data and a loss plug-in"
        )
    return str(int(number))


def assign_class_ids(
    splits: list[list[Label]], checkpoint_names: Sequence[str]
) -> tuple[tuple[str, ...], list[list[int]]]:
    """Return the class names by ID, and the class ID of each label of each of `splits`.

    Labels that differ only in case or width are one class, which has their most frequent spelling.

    Raises:
        InputError: If the training labels cannot be classes, or a later split has another label.
    """
    by_frequency = sorted(splits[0], key=lambda label: (label.row_count, label.name))
    spellings = {_normalize_label(label.name): label.name for label in by_frequency}
    _check_training_labels(splits[0], len(spellings))
    names, ids = choose_class_ids(list(spellings.values()), checkpoint_names)
    if len(names) < 2:
        raise InputError(
            f'every training row has the label "{names[0]:.40}". Classification needs two classes.'
        )
    known_ids = {_normalize_label(name): index for index, name in enumerate(names)}
    known_ids |= {_normalize_label(label): index for label, index in ids.items()}
    for label in (label for split in splits[1:] for label in split):
        if _normalize_label(label.name) not in known_ids:
            raise InputError(
                f'{label.location}: the label "{label.name:.40}" is unknown: no training row has '
                f"it. {format_suggestion(label.name, sorted(ids)[:20])}"
            )
    return names, [[known_ids[_normalize_label(label.name)] for label in split] for split in splits]


def _normalize_label(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()


def _check_training_labels(labels: list[Label], class_count: int) -> None:
    row_count = sum(label.row_count for label in labels)
    if class_count > max(_MIN_SUSPICIOUS_CLASS_COUNT, row_count // 2):
        raise InputError(
            f"its {row_count:,} training rows have {class_count:,} different labels, which is too "
            "many for classes. Name the right column with `columns: {label: NAME}`."
        )
    frequent = {_normalize_label(label.name) for label in labels if label.row_count > 1}
    classes = frequent - _MISSING_NUMBER_MARKERS
    are_integers = classes and all(map(is_integer, classes))
    for label in labels:
        key = _normalize_label(label.name)
        if are_integers and not is_integer(key):
            cause = "the other labels are integers"
        elif key not in frequent and (similar := key.strip(".,;:'\"")) in frequent:
            cause = f'other rows have "{similar:.40}"'
        else:
            continue
        raise InputError(
            f'{label.location}: the label "{label.name:.40}" is unknown: {cause}. '
            "Correct it, or remove the row."
        )
