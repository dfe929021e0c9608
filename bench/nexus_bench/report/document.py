"""The document model that the HTML, Markdown and terminal exporters render."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Literal, NamedTuple

from nexus_bench.text import escape_unprintable

Tone = Literal["plain", "good", "bad", "warning", "muted", "code"]

_MAX_STATIC_ROWS = 12


class Line(NamedTuple):
    """One line of text in a table entry, with an optional confidence interval."""

    text: str
    tone: Tone = "plain"
    interval: str = ""
    margin: str = ""  # the interval as a half-width, for the terminal
    link: str = ""  # a relative URL
    anchor: str = ""  # the ID by which links refer to it
    is_inline: bool = False  # consecutive inline lines are joined


class TableEntry(NamedTuple):
    lines: Sequence[Line] = ()
    sort_key: float | None = None  # for a numeric column


class Column(NamedTuple):
    title: str
    kind: Literal["name", "number", "word", "prose"] = "prose"


CELL_COLUMN = Column("Cell", "name")


@dataclass(frozen=True)
class Table:
    columns: Sequence[Column]
    rows: Sequence[Sequence[TableEntry]]
    interactive: bool = False  # sortable and filterable in HTML
    title: str = ""

    def select_columns(self, *titles: str) -> "Table":
        return self._select_indices(
            [index for index, column in enumerate(self.columns) if column.title in titles]
        )

    def drop_empty_columns(self) -> "Table":
        return self._select_indices(
            [
                index
                for index in range(len(self.columns))
                if any(row[index].lines for row in self.rows)
            ]
        )

    def make_interactive_if_long(self) -> "Table":
        return replace(self, interactive=len(self.rows) > _MAX_STATIC_ROWS)

    def _select_indices(self, indices: list[int]) -> "Table":
        rows = [[row[index] for index in indices] for row in self.rows]
        return replace(self, columns=[self.columns[index] for index in indices], rows=rows)


class RenderedFigure(NamedTuple):
    """A figure in both output formats."""

    name: str  # the stem of its files
    title: str
    caption: str
    svg: bytes
    pdf: bytes


class CodeListing(NamedTuple):
    """A titled Python script."""

    title: str
    code: str  # Python
    anchor: str

    @property
    def lines(self) -> list[str]:
        return [escape_unprintable(line) for line in self.code.splitlines()]

    @property
    def fenced(self) -> "FencedCode":
        return FencedCode(self.lines)


@dataclass(frozen=True)
class FencedCode:
    """A Markdown code block. Its fence is longer than any run of backticks in `lines`."""

    lines: Sequence[str]

    def __str__(self) -> str:
        code = "\n".join(self.lines)
        fence = "`" * max(len(run) + 1 for run in ("``", *re.findall("`+", code)))
        return f"{fence}python\n{code}\n{fence}"


class SummaryFinding(NamedTuple):
    """One conclusion in the summary at the top of a report."""

    topic: str
    answer: str
    detail: str = ""
    tone: Tone = "plain"
    is_primary: bool = False  # displayed at full width
    answer_link: str = ""
    links: Mapping[str, str] = MappingProxyType({})  # a URL for each word of `detail` that has one

    @property
    def detail_parts(self) -> list[Line]:
        """`detail`, split around its linked words."""
        if not self.links:
            return [Line(self.detail)]
        words = "|".join(map(re.escape, sorted(self.links, key=len, reverse=True)))
        parts = re.split(rf"(?<=\s)({words})(?=[,.]?(?:\s|$))", self.detail)
        return [Line(part, link=self.links.get(part, "")) for part in parts]


@dataclass(frozen=True)
class Section:
    """A part of a report. It is false if it has no content."""

    title: str
    introduction: str = ""
    figures: Sequence[RenderedFigure] = ()
    tables: Sequence[Table] = ()
    notes: Sequence[str] = ()
    listings: Sequence[CodeListing] = ()
    is_filterable: bool = False  # in HTML, as it also is with an interactive table

    def __bool__(self) -> bool:
        has_rows = any(table.rows for table in self.tables)
        return bool(self.figures or self.notes or self.listings or has_rows)


@dataclass(frozen=True)
class Document:
    title: str
    subtitle: str
    findings: Sequence[SummaryFinding]
    sections: Sequence[Section]
    opening: Section | None = None  # shown before the findings
    alerts: Sequence[SummaryFinding] = ()  # shown before everything else
    files: Sequence[str] = ()  # beside the HTML page, which links to them


def build_entry(*texts: str, tone: Tone = "plain") -> TableEntry:
    """Build an entry with the first of `texts` in `tone`, and the others muted below it."""
    lines = (Line(text, "muted" if index else tone) for index, text in enumerate(texts))
    return TableEntry([line for line in lines if line.text])
