"""Text formatting for the terminal and reports."""

import re

_MAX_STEM_LENGTH = 60


def escape_unprintable(text: str) -> str:
    """Return `text` on one line, with control characters and invisible characters escaped."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in " ".join(text.split()))


def format_file_stem(label: str) -> str:
    """Return the letters and digits of `label`, in lower case and joined by hyphens."""
    return "-".join(re.findall(r"[a-z0-9]+", label.lower()))[:_MAX_STEM_LENGTH]


def format_count(count: int, noun: str) -> str:
    """Return `count` and `noun`, with the noun in the plural unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
