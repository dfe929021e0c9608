"""Renders messages as text, with a Jinja chat template or the plain one."""

import re
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

from nexus_bench.workloads.files.chat.messages import Message
from nexus_bench.workloads.files.tokenizers import HuggingFaceTokenizer, Span, Tokenizer

Variables = dict[str, Any]  # `tools`, and the row's `chat_template_kwargs`
Rendering = tuple[str, list[Span]]  # a text and the spans of its generation blocks
Renderer = Callable[[list[Message], Variables, bool], Rendering]  # bool: add_generation_prompt

# The fixed date that templates print. It is the default of the Llama 3.1 template.
TEMPLATE_DATE = datetime(2024, 7, 26)

_DELIMITER = "\ufdd0generation\ufdd1"  # Unicode noncharacters, reserved for internal use
_BLOCK_START = re.compile(r"\{%([-+]?)\s*generation\s*([-+]?)%\}")
_BLOCK_END = re.compile(r"\{%([-+]?)\s*endgeneration\s*([-+]?)%\}")


def create_jinja_renderer(source: str, special_tokens: Mapping[str, Any]) -> Renderer:
    """Compile `source` in transformers' sandbox. Template errors are raised as ValueError.

    The text equals that of `apply_chat_template`, which copies and validates every message on each
    call and so takes several times as long.
    """
    from transformers.utils.chat_template_utils import _compile_jinja_template

    # transformers' own offsets are wrong inside macros, so the blocks print delimiters instead.
    source = _BLOCK_START.sub(rf"{{%\1 with %}}{_DELIMITER}{{% if true \2%}}", source)
    source = _BLOCK_END.sub(rf"{{%\1 endif %}}{_DELIMITER}{{% endwith \2%}}", source)
    environment = _compile_jinja_template("").environment.overlay()
    environment.is_safe_attribute = _cache_by_type(environment.is_safe_attribute)
    try:
        template = environment.from_string(source)
    except Exception as error:
        raise ValueError(f"the chat template does not compile: {error}") from None
    constants = {
        **template.globals,
        **special_tokens,
        "documents": None,
        "strftime_now": TEMPLATE_DATE.strftime,
    }

    def render(messages: list[Message], variables: Variables, is_prompt: bool) -> Rendering:
        context = constants | variables | {"messages": messages, "add_generation_prompt": is_prompt}
        try:
            text = "".join(template.root_render_func(template.new_context(context, shared=True)))
        except Exception as error:  # a template can raise any exception
            raise ValueError(f"the chat template refuses it: {error}") from None
        return _extract_generation_spans(text) if _DELIMITER in text else (text, [])

    return render


def _cache_by_type(is_safe: Callable[[Any, str, Any], bool]) -> Callable[[Any, str, Any], bool]:
    """Cache the sandbox's attribute check, which depends only on the type and the name."""
    results: dict[tuple[type, str], bool] = {}

    def is_safe_attribute(owner: Any, name: str, value: Any) -> bool:
        if (key := (type(owner), name)) not in results:
            results[key] = is_safe(owner, name, value)
        return results[key]

    return is_safe_attribute


def _extract_generation_spans(text: str) -> Rendering:
    parts, spans, end = text.split(_DELIMITER), [], 0
    for outside, inside in zip(parts[::2], parts[1::2], strict=False):
        start = end + len(outside)
        end = start + len(inside)
        spans.append((start, end))
    return "".join(parts), spans


def create_plain_renderer(tokenizer: Tokenizer) -> Renderer:
    """Render `role: content` lines, with the end token after each assistant message."""
    # In a subword vocabulary, the space belongs to the first token of the answer.
    header = "assistant:" if isinstance(tokenizer, HuggingFaceTokenizer) else "assistant: "

    def render(messages: list[Message], variables: Variables, is_prompt: bool) -> Rendering:
        lines = (
            f"{m['role']}: {m['content']}{tokenizer.eos_token * (m['role'] == 'assistant')}\n"
            for m in messages
        )
        return "".join(lines) + header * is_prompt, []

    return render
