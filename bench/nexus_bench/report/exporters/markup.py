"""Renders a document with Jinja templates. Every value is escaped, to prevent markup injection."""

import base64
import re
from collections import UserString
from collections.abc import Callable
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined

from nexus_bench.report.document import Document, Table
from nexus_bench.text import escape_unprintable

# Characters that Markdown or GitHub's math syntax would interpret. An underscore inside a word is
# safe.
_MARKUP = r"[\\`*\[\]<>|&~$#]|(?<!\w)_|_(?![^\W_])|^[-+=](?!\d)|(?<=\d)[.)](?=\s)"
# GitHub autolinks mentions, references and URLs even if they are escaped, but not in code spans.
_IN_WORD = r"[^\s`|\\]"
_LINKED_WORD = rf"(?<!{_IN_WORD}){_IN_WORD}*?(?:@[\w-]|#\d|gh-\d|://|www\.){_IN_WORD}*"
_UNSAFE_MARKDOWN = re.compile(f"(?P<linked>{_LINKED_WORD})|{_MARKUP}", re.IGNORECASE)


def render_html(document: Document) -> bytes:
    return render_markup("page.html.jinja", document=document)


def render_markdown(document: Document) -> bytes:
    return _render_markdown_template("page.md.jinja", document=document).encode()


def render_markdown_table(table: Table) -> str:
    return _render_markdown_template("table.md.jinja", table=table).rstrip()


def render_markup(template: str, **values: object) -> bytes:
    """Render the HTML or XML `template` with `values`."""
    environment = _create_environment(escape_unprintable, autoescape=True)
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    return environment.get_template(template).render(values).encode()


def _render_markdown_template(template: str, **values: object) -> str:
    environment = _create_environment(
        lambda text: _UNSAFE_MARKDOWN.sub(_escape_markdown_match, escape_unprintable(text))
    )
    # Percent-encoding replaces Markdown's escapes, which apply only to `str` values.
    environment.filters["url"] = lambda url: UserString(quote(url, safe="/#%"))
    return environment.get_template(template).render(values)


def _escape_markdown_match(match: re.Match[str]) -> str:
    return f"`{match[0]}`" if match["linked"] else f"\\{match[0]}"


def _create_environment(escape: Callable[[str], str], autoescape: bool = False) -> Environment:
    return Environment(
        loader=PackageLoader("nexus_bench.report"),
        autoescape=autoescape,
        finalize=lambda value: escape(value) if isinstance(value, str) else value,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
