"""Every import, attribute and keyword that a released manual shows still exists."""

import inspect
from pathlib import Path
from pkgutil import resolve_name

LINES = Path(__file__).with_name("released_names.txt").read_text().splitlines()


def find_missing_names(name, *keywords):
    try:
        target = resolve_name(name)
    except (ImportError, AttributeError):
        return [name]
    parameters = inspect.signature(target).parameters if keywords else {}
    return [f"{name}({keyword}=)" for keyword in keywords if keyword not in parameters]


def test_released_names_and_keywords_exist():
    entries = [line.split() for line in LINES if not line.startswith("#")]
    assert len(entries) > 150
    assert [name for entry in entries for name in find_missing_names(*entry)] == []
