"""The message format that chat templates read, which follows the OpenAI chat API."""

from collections.abc import Callable
from typing import Any

Message = dict[str, Any]
Function = dict[str, Any]  # of a tool call or of a tool's schema

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


def get_function(entry: Any) -> Function:
    """Return the function of a tool call or schema, or {} if `entry` is malformed.

    An entry either is the function, or wraps it under the key "function".
    """
    match entry:
        case {"function": function}:
            return get_function(function)
        case dict():
            return entry
    return {}


def map_function(entry: Any, transform: Callable[[Function], Function]) -> Any:
    """Return a tool call or schema with `transform` applied to its function."""
    match entry:
        case {"function": function}:
            return entry | {"function": map_function(function, transform)}
        case dict():
            return transform(entry)
    return entry
