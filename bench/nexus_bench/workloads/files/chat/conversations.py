"""Validates and normalizes a conversation, and renders it as training examples."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

from nexus_bench.errors import format_suggestion
from nexus_bench.workloads.files.chat.loss_masks import ChatFormat
from nexus_bench.workloads.files.chat.messages import (
    REASONING_KEYS,
    Function,
    Message,
    get_function,
    map_function,
)
from nexus_bench.workloads.files.tokenizers import AnnotatedText

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_WEIGHT_KEYS = ("weight", "loss_weight")


def render_conversation(
    messages: Any, first_scored_index: int, row: Mapping[str, Any], chat_format: ChatFormat
) -> list[AnnotatedText]:
    """Render a conversation as one or more training examples.

    Args:
        messages: The messages as they were read. They are not modified.
        first_scored_index: Assistant messages before this index belong to the prompt.
        row: The table row, which may have `system`, `chat_template_kwargs`, and `tools` or the
            legacy `functions`.
        chat_format: The chat template and tokenizer.

    Raises:
        ValueError: If the conversation is invalid, or the template refuses or drops part of it.
    """
    if not isinstance(messages, list):
        raise ValueError('"messages" must be a list')
    try:
        options = _drop_nulls(row.get("chat_template_kwargs"))
        variables = _parse_json(options, dict, '"chat_template_kwargs"')
        variables["tools"] = _normalize_tools(row) or variables.get("tools")
        tools = variables["tools"]
        messages = [_normalize_message(m, number, tools) for number, m in enumerate(messages, 1)]
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if messages and (system := row.get("system")):
        system = _normalize_message({"role": "system", "content": system}, 0, None)
        if messages[0]["role"] != "system":
            messages.insert(0, system)
            first_scored_index += 1
        elif messages[0]["content"] != system["content"]:
            raise ValueError('"system" differs from the system message in "messages". Keep one')
    scored_indices = [
        index
        for index, message in enumerate(messages[first_scored_index:], first_scored_index)
        if message["role"] == "assistant" and 0 not in map(message.get, _WEIGHT_KEYS)
    ]
    if not scored_indices:
        return [AnnotatedText("", [])]
    return chat_format.render_examples(messages, scored_indices, variables)


def _normalize_message(message: Any, number: int, tools: Any) -> Message:
    if not isinstance(message, dict) or not isinstance(role := message.get("role"), str):
        raise ValueError(f'message {number} must be an object with "role" and "content"')
    role = role.strip().lower()
    if role not in _ROLES:
        raise ValueError(
            f'message {number} has the role "{role[:40]}". {format_suggestion(role, _ROLES)}'
        )
    normalized = {"role": "tool" if role == "function" else role}
    if len(message) > 2 or "content" not in message:
        fields = _drop_nulls(message, tools)
        normalized = _normalize_optional_fields(fields, number) | normalized
    match message.get("content"):
        case str(content):
            pass
        case None if normalized.keys() & {"tool_calls", "reasoning_content"}:
            content = ""
        case list(parts) if all(isinstance(p, dict) and type(p.get("text")) is str for p in parts):
            content = "".join(part["text"] for part in parts)
        case _:
            raise ValueError(f'the "content" of message {number} must be text')
    normalized["content"] = content
    return normalized


def _normalize_optional_fields(message: Message, number: int) -> Message:
    for key in _WEIGHT_KEYS:
        if message.get(key, 1) not in (0, 1):
            raise ValueError(f'the "{key}" of message {number} must be 0 or 1, without quotes')

    reasonings = [value for key in REASONING_KEYS if (value := message.pop(key, None))]
    if any(not isinstance(value, str) or value != reasonings[0] for value in reasonings):
        keys = ", ".join(f'"{key}"' for key in REASONING_KEYS)
        raise ValueError(f"the reasoning of message {number} must be one text, in one of {keys}")
    if reasonings:  # each template reads one of the keys
        message |= dict.fromkeys(REASONING_KEYS, reasonings[0])

    calls = _parse_json(message.pop("tool_calls", ""), list, f'"tool_calls" of message {number}')
    legacy = message.pop("function_call", "")
    if function := _parse_json(legacy, dict, f'"function_call" of message {number}'):
        calls = [*calls, {"type": "function", "function": function}]
    if calls:  # templates test for the key
        message["tool_calls"] = [
            map_function(call, partial(_parse_arguments, number)) for call in calls
        ]
    return message


def _parse_arguments(message_number: int, function: Function) -> Function:
    if "name" not in function:
        return function
    description = f'"arguments" of the call to "{function["name"]}" in message {message_number}'
    return function | {"arguments": _parse_json(function.get("arguments", ""), dict, description)}


def _normalize_tools(row: Mapping[str, Any]) -> list[Any] | None:
    if not (row.get("tools") or row.get("functions")):
        return None
    tools, functions = (
        _parse_json(_drop_nulls(row.get(key) or ""), list, f'"{key}"')
        for key in ("tools", "functions")
    )
    tools = [_parse_schema(tool) for tool in tools]
    return tools + [{"type": "function", "function": _parse_schema(f)} for f in functions] or None


def _parse_schema(tool: Any) -> dict[str, Any]:
    schema: dict[str, Any] = _parse_json(tool, dict, "schema of each tool")
    match schema:
        case {"function": function}:
            return schema | {"function": _parse_schema(function)}
        case {"parameters": parameters}:
            return schema | {"parameters": _parse_json(parameters, dict, '"parameters" of a tool')}
    return schema


def _parse_json(value: Any, expected_type: type, description: str) -> Any:
    """Return `value` as a list or dict, decoding it if it is a JSON string."""
    if isinstance(value, str):
        try:
            value = json.loads(value) if value.strip() else None
        except json.JSONDecodeError as error:
            raise ValueError(f"the {description} must be valid JSON: {error}") from None
    if not isinstance(value, expected_type | None):
        kind = "list" if expected_type is list else "object"
        raise ValueError(f"the {description} must be a JSON {kind}, not {str(value)[:40]!r}")
    return value or expected_type()


def _drop_nulls(value: Any, tools: Any = None) -> Any:
    """Copy `value` without null fields, which Arrow adds to give all rows the same struct type.

    A null argument is kept if `tools` requires that argument, because the call must have had it.
    """
    if isinstance(value, list):
        return [_drop_nulls(item, tools) for item in value]
    if not isinstance(value, dict):
        return value
    copy = {key: _drop_nulls(item, tools) for key, item in value.items() if item is not None}
    if tools and isinstance(arguments := value.get("arguments"), dict):
        kept = {*copy["arguments"], *_list_required_arguments(tools, value.get("name"))}
        copy["arguments"] = {key: copy["arguments"].get(key) for key in arguments if key in kept}
    return copy


def _list_required_arguments(tools: Any, function_name: Any) -> list[str]:
    for tool in tools if isinstance(tools, list) else []:
        match get_function(tool):
            case {"name": name, "parameters": {"required": list(required)}} if (
                name == function_name
            ):
                return list(map(str, required))
    return []
