"""Matches a row's columns to a layout, and builds its training examples."""

import ast
import json
import math
import re
from collections.abc import Container, Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from nexus_bench.techniques.columns import (
    ALPACA,
    CHAT,
    COMPLETION,
    LABELED_TEXT,
    TEXT,
    ColumnLayout,
    Columns,
    get_default_column_names,
)
from nexus_bench.workloads.files.chat.conversations import render_conversation
from nexus_bench.workloads.files.chat.loss_masks import ChatFormat
from nexus_bench.workloads.files.tables.json_rows import describe_syntax_error, parse_json
from nexus_bench.workloads.files.tokenizers import AnnotatedText

_MAX_LISTED_COLUMN_COUNT = 30
_SERIALIZED_MESSAGES = re.compile(r"""\s*\[\s*\{.*["'](role|from)["']\s*:""", re.DOTALL)
_PAIR_SUFFIX = re.compile(r"[ _]?[12]$|[ _](a|b|pair)$")  # sentence2, text_b, text_pair
_PAIR_NAMES = ({"premise", "hypothesis"}, {"question", "sentence"}, {"question", "passage"})
_SHAREGPT_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}

LayoutMatch = tuple[
    ColumnLayout, dict[str, str]
]  # with the column name of each field that the row has


def _normalize_name(name: str) -> str:
    return name.strip().lower()


class ColumnMatcher:
    """Finds the layout of each row. Column names match whatever their case and outer spaces."""

    def __init__(self, columns: Columns | None, layout: ColumnLayout | None = None) -> None:
        """Accept only `layout` if it is given, and otherwise any that `columns` allows."""
        columns = columns or Columns()
        self._mapping = columns.get_mapping()
        self._layouts = [layout] if layout else columns.get_layouts()
        self.has_fixed_layout = layout is not None
        self.unused_names: dict[str, None] = {}  # of the rows so far, if the layout is fixed
        mapped_names = set(map(_normalize_name, self._mapping.values()))
        self._accepted_names = {
            field: set(get_default_column_names(field)) - mapped_names
            for layout in self._layouts
            for field in layout.fields
        } | {field: {_normalize_name(name)} for field, name in self._mapping.items()}
        self._get_matches = lru_cache(maxsize=256)(self._find_matches)

    def is_used_column(self, name: str) -> bool:
        return any(_normalize_name(name) in names for names in self._accepted_names.values())

    def select_fields(self, row: dict[str, Any]) -> tuple[ColumnLayout, dict[str, Any]]:
        """Return the row's layout and its values by field, without the empty ones.

        A table may mix layouts, with empty cells in the columns that a row does not use.

        Raises:
            ValueError: If the row fits no layout, or several.
        """
        candidates = [
            (layout, {field: row[name] for field, name in names.items()})
            for layout, names in self._get_matches(tuple(row))
            if all(row[names[field]] is not None for field in layout.required)
        ]
        if not candidates:
            raise self._build_missing_error(row)
        filled = [(x, values) for x, values in candidates if not _is_empty(values[x.required[-1]])]
        if len(filled) == 2 and filled[0][0] is TEXT and _is_rendering(filled[0][1], *filled[1]):
            del filled[0]
        if len(filled) > 1:
            choices = " or ".join(
                _format_option({field: names[field] for field in layout.required})
                for layout, names in self._get_matches(tuple(row))
                if layout in dict(filled)
            )
            raise ValueError(f"the columns {format_names(row)} are ambiguous. Set {choices}")
        layout, values = (filled or candidates)[0]
        return layout, {
            field: value
            for field, value in values.items()
            if value != "" and (field in layout.required or not _is_empty(value))
        }

    def _build_missing_error(self, row: dict[str, Any]) -> ValueError:
        required = ", or ".join(" and ".join(map(json.dumps, x.required)) for x in self._layouts)
        null_names = [name for name, value in row.items() if value is None]
        is_labeled = self._layouts == [LABELED_TEXT]
        fields = (LABELED_TEXT if is_labeled else COMPLETION).required
        remedy = f"Map other names with {_format_option(dict(zip(fields, 'AB', strict=True)))}"
        if self._get_matches(tuple(row)) and is_labeled:
            remedy = "Remove the row, or fill in its value"
        elif self._get_matches(tuple(row)):
            remedy = 'Remove the row, or replace its null with ""'
        return ValueError(f"it needs {required}, and has {format_names(row, null_names)}. {remedy}")

    def _find_matches(self, column_names: tuple[str, ...]) -> list[LayoutMatch]:
        names = {
            field: name
            for field in self._accepted_names
            if (name := self._find_column(field, column_names)) is not None
        }
        for field, name in self._mapping.items():
            if field not in names:
                raise ValueError(
                    f'`columns` takes {field} from "{name}", but the columns are '
                    f"{format_names(column_names)}"
                )
        if self.has_fixed_layout:
            unused = [name for name in column_names if name.strip() and name not in names.values()]
            self.unused_names |= dict.fromkeys(unused)
            if "text" in names:
                _reject_text_pair(names["text"], unused)
        return [
            (layout, {field: names[field] for field in layout.fields if field in names})
            for layout in self._layouts
            if names.keys() >= set(layout.required)
        ]

    def _find_column(self, field: str, column_names: tuple[str, ...]) -> str | None:
        found = [n for n in column_names if _normalize_name(n) in self._accepted_names[field]]
        if (exact_name := self._mapping.get(field)) in found:
            return exact_name
        if len(found) > 1:
            raise ValueError(
                f"the columns {format_names(found)} are ambiguous: each could be {field}. "
                f"Remove one, or set {_format_option({field: found[0]})}"
            )
        return found[0] if found else None


def _reject_text_pair(text_name: str, unused_names: list[str]) -> None:
    """Raise `ValueError` if an unused column is named as the other half of a sentence pair."""
    for name in unused_names:
        stems = {_PAIR_SUFFIX.sub("", _normalize_name(n)) for n in (text_name, name)}
        if len(stems) == 1 or stems in _PAIR_NAMES:
            raise ValueError(
                f"the columns {format_names([text_name, name])} are a pair of texts, and a "
                "classifier reads one column. Join them in one column, or remove one"
            )


def build_examples(
    layout: ColumnLayout, fields: dict[str, Any], chat_format: ChatFormat
) -> list[AnnotatedText]:
    """Build the examples of one row, from what `ColumnMatcher.select_fields` returned.

    Raises:
        ValueError: If a value has the wrong type, or the chat template rejects it.
    """
    fields = format_integers(fields)
    if layout.required[-1] not in fields:
        return [AnnotatedText("", [])]  # counted in the report as having nothing to score
    if layout is TEXT:
        return [AnnotatedText(get_text(fields, "text"))]
    if layout is LABELED_TEXT:
        return [_join_completion(get_text(fields, "text") + "\n", get_text(fields, "label"))]
    if layout is CHAT:
        return render_conversation(_parse_messages(fields["messages"]), 0, fields, chat_format)
    if layout is ALPACA:
        return render_conversation(_build_alpaca_messages(fields), 0, fields, chat_format)

    prompt, completion = fields.get("prompt"), fields["completion"]
    if _contains_messages(completion) and (prompt is None or _contains_messages(prompt)):
        prompt, completion = _parse_messages(prompt or []), _parse_messages(completion)
        return render_conversation(prompt + completion, len(prompt), fields, chat_format)
    if not (isinstance(prompt, str | None) and isinstance(completion, str)):
        raise ValueError('"prompt" and "completion" must both be text, or lists of messages')
    return [_join_completion(prompt or "", completion)]


def format_integers(fields: dict[str, Any]) -> dict[str, Any]:
    """Return `fields` with each integer as its digits, which is what a CSV file gives."""
    return {name: str(value) if type(value) is int else value for name, value in fields.items()}


def _is_empty(value: Any) -> bool:
    """Return whether a cell is empty. pandas writes NaN for an empty cell."""
    return value in (None, "", []) or (isinstance(value, float) and math.isnan(value))


def _is_rendering(
    text_values: dict[str, Any], layout: ColumnLayout, values: dict[str, Any]
) -> bool:
    """Return whether `text` repeats another layout's fields in order, as many datasets' does."""
    parts = []
    for value in (values[field] for field in layout.required):
        if not _contains_messages(value):
            parts.append(value)
        else:
            parts += [m.get("content") for m in _parse_messages(value) if isinstance(m, dict)]
    remainder = str(text_values["text"])
    for part in (part.strip() for part in parts if isinstance(part, str)):
        if (index := remainder.find(part)) < 0:
            return False
        remainder = remainder[index + len(part) :]
    return any(isinstance(part, str) for part in parts)


def get_text(fields: dict[str, Any], field: str) -> str:
    if not isinstance(value := fields.get(field, ""), str):
        raise ValueError(f'"{field}" must be text, not {type(value).__name__}: {value!r:.40}')
    return value


def _join_completion(prompt: str, completion: str) -> AnnotatedText:
    return AnnotatedText(prompt + completion, [(len(prompt), len(prompt) + len(completion))])


def _build_alpaca_messages(fields: dict[str, Any]) -> list[dict[str, Any]]:
    parts = (get_text(fields, "instruction"), get_text(fields, "input"))
    history = _parse_nested(fields.get("history", []), "history")
    if not isinstance(history, list) or any(type(t) is not list or len(t) != 2 for t in history):
        raise ValueError('"history" must be a list of [instruction, output] pairs')
    turns = [*history, ("\n\n".join(filter(None, parts)), get_text(fields, "output"))]
    return [
        {"role": role, "content": content}
        for turn in turns
        for role, content in zip(("user", "assistant"), turn, strict=True)
    ]


def _contains_messages(value: Any) -> bool:
    if isinstance(value, str):
        return _SERIALIZED_MESSAGES.match(value) is not None
    return isinstance(value, list)


def _parse_nested(value: Any, field: str) -> Any:
    """Decode a list that a cell holds as JSON, or as the Python literal that pandas writes."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        return parse_json(value)
    except json.JSONDecodeError as error:
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return json.loads(json.dumps(ast.literal_eval(value.strip())))
        raise ValueError(
            f'"{field}" is not JSON: {describe_syntax_error(error)} at character {error.pos + 1}'
        ) from None


def _parse_messages(value: Any) -> Any:
    """Return OpenAI messages. What is malformed passes through to `render_conversation`."""
    messages = _parse_nested(value, "messages")
    if isinstance(messages, dict) and all(isinstance(v, list) for v in messages.values()):
        # `datasets` stores a Sequence of dicts as a dict of lists.
        if len(set(map(len, messages.values()))) != 1:
            return messages
        rows = zip(*messages.values(), strict=True)
        messages = [dict(zip(messages, row, strict=True)) for row in rows]
    if not isinstance(messages, list):
        return messages
    return [_convert_sharegpt_message(message) for message in messages]


def _convert_sharegpt_message(message: Any) -> Any:
    if not isinstance(message, dict):
        return message
    if "role" not in message and {"from", "value"} <= message.keys():
        message = dict(message)
        message["role"], message["content"] = message.pop("from"), message.pop("value")
    if not isinstance(role := message.get("role"), str):
        return message
    role = role.strip().lower()
    if role != "function_call":
        return message | {"role": _SHAREGPT_ROLES.get(role, role)}
    calls = _parse_nested(message.get("content"), "function_call")
    calls = calls if isinstance(calls, list) else [calls]
    tool_calls = [{"type": "function", "function": call} for call in calls]
    return message | {"role": "assistant", "content": "", "tool_calls": tool_calls}


def format_names(column_names: Iterable[str], null_names: Container[str] = ()) -> str:
    labels = [
        json.dumps(name[:40], ensure_ascii=False) + ": null" * (name in null_names)
        for name in column_names
    ]
    if len(labels) > _MAX_LISTED_COLUMN_COUNT:
        labels[_MAX_LISTED_COLUMN_COUNT:] = [f"and {len(labels) - _MAX_LISTED_COLUMN_COUNT} more"]
    return ", ".join(labels) or "nothing"


def _format_option(names: dict[str, str]) -> str:
    return (
        f"`columns: {{{', '.join(f'{field}: {name.strip()}' for field, name in names.items())}}}`"
    )
