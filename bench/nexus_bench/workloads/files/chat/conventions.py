"""Finds a chat template's conventions by rendering small probe conversations."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product, takewhile
from typing import Any

from nexus_bench.workloads.files.chat.messages import Function, Message, map_function
from nexus_bench.workloads.files.chat.templates import Renderer, Rendering, Variables
from nexus_bench.workloads.files.tokenizers import Tokenizer

# Digits survive trimming, case conversion and JSON escaping.
SENTINEL = "7031846295310"
_ANSWER, _FOLLOW_UP, _ARGUMENT = "7031846295321", "7031846295332", "7031846295343"
_CALL_ID = "a1b2c3d4e"  # Mistral requires nine alphanumeric characters


@dataclass(frozen=True)
class ToolCallFormat:
    """The form in which a template expects a message with `tool_calls`."""

    string_arguments: bool = False
    null_content: bool = False

    def convert_message(self, message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        content = None if self.null_content and not message["content"] else message["content"]
        calls = [map_function(call, self._convert_function) for call in message["tool_calls"]]
        return message | {"content": content, "tool_calls": calls}

    def _convert_function(self, function: Function) -> Function:
        if not (self.string_arguments and "arguments" in function):
            return function
        arguments = json.dumps(function["arguments"], ensure_ascii=False, default=str)
        return function | {"arguments": arguments}


@dataclass(frozen=True)
class TemplateConventions:
    generation_header: str  # what `add_generation_prompt` appends
    epilogue: str  # follows the stop token of a final answer, as a newline does in ChatML
    history_stop: str  # may replace the stop token of an earlier answer, as in gpt-oss
    # Where an answer has no stop token, as in GLM, the next role's token ends it. Otherwise empty.
    user_role_token: str
    tool_role_token: str
    tool_call_format: ToolCallFormat
    parallel_call_stop: str  # ends several calls but is omitted after one, as in DeepSeek-R1


def adapt_content_type(render: Renderer) -> Renderer:
    """Pass content as a list of parts if `render` drops a string, as SmolVLM's template does."""

    def render_parts(messages: list[Message], variables: Variables, is_prompt: bool) -> Rendering:
        converted = [
            m | {"content": [{"type": "text", "text": m["content"] or ""}]} for m in messages
        ]
        return render(converted, variables, is_prompt)

    for candidate in (render, render_parts):
        with suppress(ValueError):
            if SENTINEL in candidate([{"role": "user", "content": SENTINEL}], {}, False)[0]:
                return candidate
    return render


def probe_conventions(render: Renderer, tokenizer: Tokenizer, tools: Any) -> TemplateConventions:
    """Find the conventions of `render`. Raises ValueError if it refuses every conversation."""

    def render_text(*messages: Message, is_prompt: bool = False) -> str:
        return render([*system, *messages], {"tools": tools}, is_prompt)[0]

    system: list[Message] = []
    question = {"role": "user", "content": SENTINEL}
    answer = {"role": "assistant", "content": _ANSWER}
    try:
        unanswered = render_text(question)
    except ValueError:
        system.append({"role": "system", "content": "Answer."})
        unanswered = render_text(question)
    prompt = render_text(question, is_prompt=True)
    final_suffix = render_text(question, answer).partition(_ANSWER)[2]
    continued = render_text(question, answer, question | {"content": _FOLLOW_UP}, is_prompt=True)
    history_suffix = continued.partition(_ANSWER)[2].partition(_FOLLOW_UP)[0]

    terminator = _find_terminator(final_suffix, history_suffix, tokenizer)
    history_stop = _match_token(history_suffix, tokenizer.added_tokens)
    user_role_token = tool_role_token = ""
    if not terminator:
        user_role_token = _match_token(
            history_suffix.removeprefix(final_suffix), tokenizer.added_tokens
        )

    tool_call_format = ToolCallFormat()
    for candidate in (ToolCallFormat(*flags) for flags in product((False, True), repeat=2)):
        call = candidate.convert_message(_create_tool_call())
        with suppress(ValueError):  # the template refuses this format
            called = render_text(question, call)
            # A wrong format shows as a Python repr, or as JSON inside a JSON string.
            if _ARGUMENT in called and not re.search(rf"""'{_ARGUMENT}'}}|{_ARGUMENT}\\""", called):
                tool_call_format = candidate
                if user_role_token:
                    result = {"role": "tool", "tool_call_id": _CALL_ID, "content": _FOLLOW_UP}
                    suffix = render_text(question, call, result).removeprefix(called)
                    tool_role_token = _match_token(suffix, tokenizer.added_tokens)
                break

    parallel_call_stop, call = "", tool_call_format.convert_message(_create_tool_call())
    with suppress(ValueError):  # the template refuses tool calls, or parallel ones
        _, found, single = render_text(question, call).rpartition(_ARGUMENT)
        parallel = render_text(question, call | {"tool_calls": call["tool_calls"] * 2})
        if found and (suffix := parallel.rpartition(_ARGUMENT)[2]).startswith(single):
            parallel_call_stop = suffix.removeprefix(single)

    return TemplateConventions(
        generation_header=prompt[measure_common_prefix(prompt, unanswered, tokenizer) :],
        epilogue="" if user_role_token else final_suffix[len(terminator) :],
        # A token that also closes a user message is a terminator, and not the next role's header.
        history_stop=history_stop if history_stop in unanswered.partition(SENTINEL)[2] else "",
        user_role_token=user_role_token,
        tool_role_token=tool_role_token or user_role_token,
        tool_call_format=tool_call_format,
        parallel_call_stop=parallel_call_stop,
    )


def _create_tool_call() -> Message:
    function = {"name": "probe", "arguments": {"value": _ARGUMENT}}
    call = {"id": _CALL_ID, "type": "function", "function": function}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _find_terminator(final_suffix: str, history_suffix: str, tokenizer: Tokenizer) -> str:
    """Return the prefix of `final_suffix`, the text after a final answer, up to its stop token."""
    # Phi appends the end token to the conversation, after the token that stops each answer.
    ends_each_answer = [tokenizer.eos_token] if tokenizer.eos_token in history_suffix else []
    for tokens in (ends_each_answer, tokenizer.special_tokens, tokenizer.added_tokens):
        if found := [token for token in tokens if token and token in final_suffix]:
            return final_suffix[: min(final_suffix.index(token) + len(token) for token in found)]
    return final_suffix.rstrip()


def _match_token(text: str, tokens: Sequence[str]) -> str:
    """Return the leading whitespace and token of `text`, or "" if it starts with none."""
    stripped = text.lstrip()
    token = next(filter(stripped.startswith, tokens), None)
    return text[: len(text) - len(stripped) + len(token)] if token else ""


def measure_common_prefix(first: str, second: str, tokenizer: Tokenizer) -> int:
    """Return the length of the common prefix, without splitting an added token, a tag or a word."""
    tokens = [re.escape(token) for token in tokenizer.added_tokens if token in first]
    unit = re.compile("|".join([*tokens, r"<[^<>\s]+>", r"\w+", "."]), re.DOTALL)
    pairs = zip(unit.finditer(first), unit.finditer(second), strict=False)
    return sum(len(left[0]) for left, _ in takewhile(lambda pair: pair[0][0] == pair[1][0], pairs))
