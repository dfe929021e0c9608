"""Markdown helpers for the project's pages. Unlike in a report, text may hold links and code."""

import re
import textwrap
from collections.abc import Iterable, Mapping
from typing import Final

from nexus_bench.errors import InputError

NOTICE: Final = "<!-- Written by `nox -s publish` from the records in reports/. Do not edit. -->"
UNPUBLISHED: Final = "No run has been published yet."

MarkdownRow = Mapping[str, str]  # by column

_WIDTH: Final = 100


def render_table(rows: Iterable[MarkdownRow]) -> str:
    """Render `rows` as a table, omitting the columns that are empty in every row."""
    rows = list(rows)
    columns = [c for c in dict.fromkeys(c for row in rows for c in row) if _has_content(c, rows)]
    lines = [columns, *([row.get(column, "") for column in columns] for row in rows)]
    head, *body = ("| " + " | ".join(map(_escape_cell, line)) + " |" for line in lines)
    return "\n".join([head, "|---" * len(columns) + "|", *body])


def render_notes(title: str, notes: Iterable[tuple[str, str]]) -> str:
    """Render (subject, text) pairs as a list under `title`, omitting those with no text."""
    items = [f"- {subject}: {_escape_cell(text)}" for subject, text in notes if text]
    return join_blocks(f"{title}:", "\n".join(items)) if items else ""


def wrap_paragraph(text: str) -> str:
    """Wrap `text`, without breaking inside link text or inline code."""
    protected = re.sub(
        r"`.*?`|\[.*?\]", lambda span: span[0].replace(" ", "\0"), " ".join(text.split())
    )
    lines = textwrap.fill(protected, _WIDTH, break_long_words=False, break_on_hyphens=False)
    return lines.replace("\0", " ")


def join_blocks(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


def replace_block(page: str, name: str, text: str) -> str:
    """Return `page` with `text` between the two markers of the block `name`."""
    markers = re.compile(rf"(^<!-- generated: {name} -->\n).*?(^<!-- end -->$)", re.M | re.S)
    result, count = markers.subn(lambda match: f"{match[1]}\n{text}\n\n{match[2]}", page)
    if count != 1:
        raise InputError(f"needs one block from <!-- generated: {name} --> to <!-- end -->.")
    return result


def _has_content(column: str, rows: list[MarkdownRow]) -> bool:
    return any(row.get(column) for row in rows)


def _escape_cell(text: str) -> str:
    return text.strip().replace("|", r"\|").replace("\n", "<br>")
