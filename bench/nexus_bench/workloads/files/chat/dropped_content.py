"""Checks that a chat template rendered the content that it was given."""

import json
import re
from collections.abc import Iterator
from itertools import count
from typing import Any

from nexus_bench.workloads.files.chat.messages import (
    REASONING_KEYS,
    Function,
    Message,
    get_function,
    map_function,
)

# Templates interpret these, and need not reproduce them.
_REASONING_MARKUP = re.compile(r"</?think>|/(?:no_?)?think\b")
_TAG_PREFIX = "5820397164"  # digits survive trimming, case conversion and JSON escaping
_TAG = re.compile(rf" ?{_TAG_PREFIX}\d+x")
_WORD_OR_SYMBOL = re.compile(r"\w+|[^\s\x00-\x1f]")  # JSON escapes control characters


def hash_structure(messages: list[Message]) -> int:
    """Hash what a template's control flow usually depends on: the roles and the filled fields."""
    return hash(
        tuple(
            (m["role"], bool(m["content"]), "reasoning_content" in m, len(m.get("tool_calls", ())))
            for m in messages
        )
    )


def tag_messages(messages: list[Message]) -> list[Message]:
    """Append a unique tag to each text and function name, which no other text can then match."""
    tags = (f"{_TAG_PREFIX}{index}x" for index in count())

    def tag_function(function: Function) -> Function:
        name = function.get("name")
        return function | {"name": name + next(tags)} if isinstance(name, str) else function

    tagged = [dict(message) for message in messages]
    for message in tagged:
        if _REASONING_MARKUP.sub("", message["content"]).strip():
            message["content"] += f" {next(tags)}"
        if (reasoning := message.get("reasoning_content", "")).strip():
            message |= dict.fromkeys(REASONING_KEYS, f"{reasoning} {next(tags)}")
        if "tool_calls" in message:
            message["tool_calls"] = [
                map_function(call, tag_function) for call in message["tool_calls"]
            ]
    return tagged


def require_message(message: Message, index: int, rendered: str, is_scored: bool) -> None:
    """Raise ValueError if `rendered` lacks part of the message at `index`."""
    content = message["content"] or ""
    if message["role"] == "assistant" and not is_scored:
        # Templates omit earlier reasoning by design. In gpt-oss, text before a call is reasoning.
        content = "" if "tool_calls" in message else content.rpartition("</think>")[2]
    fields = [("content", content)]
    if is_scored and "reasoning_content" in message:
        fields.append(("reasoning", message["reasoning_content"]))
    if "tool_calls" in message:
        fields += [("tool_calls", text) for text in _list_call_values(message["tool_calls"])]
    for field, text in fields:
        if text not in rendered:
            _require_text(text, rendered, f"the {field} of message {index + 1} ({message['role']})")


def require_tools(tools: list[Any], rendered: str) -> None:
    """Raise ValueError if `rendered` lacks the name of one of `tools`."""
    for tool in tools:
        if isinstance(name := get_function(tool).get("name"), str):
            _require_text(name, rendered, '"tools"')


def create_dropped_error(description: str) -> ValueError:
    return ValueError(
        f"the chat template drops {description}. Remove it from the data, or set `chat_template` "
        "to a template that renders it"
    )


def _list_call_values(calls: list[Any]) -> Iterator[str]:
    """Yield the function names and the string and integer arguments of tool calls."""
    for call in calls:
        function = get_function(call)
        is_named = "name" in function
        yield from _list_leaves([function["name"], function.get("arguments")] if is_named else call)


def _list_leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _list_leaves(item)
    elif type(value) in (str, int):  # templates spell floats and booleans in several ways
        yield str(value)


def _require_text(text: str, rendered: str, description: str) -> None:
    """Accept `text` after trimming, case conversion, escaping or moving its reasoning."""
    if text.strip() in rendered:
        return
    missing = _find_missing_suffix(text, rendered)
    if missing and _find_missing_suffix(json.dumps(text.strip())[1:-1], rendered):
        missing = _TAG.sub("", missing) or _TAG.sub("", text).strip()
        excerpt = json.dumps(missing[:40] + "..." * (len(missing) > 40), ensure_ascii=False)
        raise create_dropped_error(f"{description}: {excerpt}")


def _find_missing_suffix(text: str, rendered: str) -> str:
    """Return `text` from the first word that does not occur, in order, in `rendered`."""
    text, rendered, offset = _REASONING_MARKUP.sub(" ", text), rendered.casefold(), 0
    for match in _WORD_OR_SYMBOL.finditer(text):
        word = match[0].casefold()
        if (offset := rendered.find(word, offset)) < 0:
            return text[match.start() :].rstrip()
        offset += len(word)
    return ""
