"""Builds training examples whose scored text is exactly what the assistant would generate.

Each answer is derived from its own prompt. The template renders the conversation before the answer
with a generation prompt, and then with the answer. The difference, up to the stop token, is scored.
A template's `{% generation %}` blocks narrow that difference.

An answer joins the example of the previous answer if its prompt continues that example's text. If
the template rewrote the history instead, as by dropping earlier reasoning, it starts a new example.

Rendering every prefix takes quadratic time. A long conversation is therefore derived in windows of
a few answers, and the result is used only if it equals the rendering of the whole conversation.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nexus_bench.errors import InputError
from nexus_bench.techniques.data import PLAIN_TEMPLATE
from nexus_bench.workloads.digests import compute_digest
from nexus_bench.workloads.files.chat.conventions import (
    SENTINEL,
    TemplateConventions,
    adapt_content_type,
    measure_common_prefix,
    probe_conventions,
)
from nexus_bench.workloads.files.chat.dropped_content import (
    create_dropped_error,
    hash_structure,
    require_message,
    require_tools,
    tag_messages,
)
from nexus_bench.workloads.files.chat.messages import Message
from nexus_bench.workloads.files.chat.reasoning import restore_reasoning
from nexus_bench.workloads.files.chat.templates import (
    Renderer,
    Variables,
    create_jinja_renderer,
    create_plain_renderer,
)
from nexus_bench.workloads.files.text_reader import open_text
from nexus_bench.workloads.files.tokenizers import (
    AnnotatedText,
    HuggingFaceTokenizer,
    Span,
    Tokenizer,
)

WINDOW_ANSWER_COUNT = 8
MAX_REWRITTEN_ANSWER_COUNT = 1000  # a rewritten history takes quadratic time and space

_PREFILLED_BLOCK = re.compile(r"\s*<(\w+)>\s*(</\1>\s*)?")


class ChatFormat:
    """Renders conversations with one tokenizer and chat template."""

    def __init__(self, tokenizer: Tokenizer, template: Path | str | None) -> None:
        """`template` is a Jinja file, PLAIN_TEMPLATE, or None for the tokenizer's template."""
        self._tokenizer = tokenizer
        self._wrapped = tokenizer.wrapped if isinstance(tokenizer, HuggingFaceTokenizer) else None
        self._plain = template == PLAIN_TEMPLATE or self._wrapped is None
        self._source = None
        if isinstance(template, Path):
            if self._wrapped is None:
                raise InputError("a chat_template file needs a tokenizer. Add `tokenizer: hf:ID`.")
            with open_text(template) as stream:
                self._source = stream.read()
        tokenizer_template = self._wrapped and (
            self._wrapped.chat_template,
            self._wrapped.special_tokens_map,
        )
        self.digest = compute_digest(self._plain, self._source, tokenizer_template)
        # By whether there are tools, for which a tokenizer may have a second template.
        self._templates: dict[bool, tuple[Renderer, TemplateConventions]] = {}
        self._checked_structures: set[int] = set()

    def render_examples(
        self, messages: list[Message], scored_indices: list[int], variables: Variables
    ) -> list[AnnotatedText]:
        """Render a conversation as one or more examples.

        Args:
            messages: Normalized messages, as `render_conversation` produces them.
            scored_indices: The ascending indices of the assistant messages to train on.
            variables: Other template variables. `tools` is required, and may be None.

        Raises:
            ValueError: If the template refuses the conversation or drops part of it.
        """
        tools = variables["tools"]
        if bool(tools) not in self._templates:
            render = self._create_renderer(tools)
            self._templates[bool(tools)] = render, probe_conventions(render, self._tokenizer, tools)
        template = self._templates[bool(tools)]
        conversation = _Conversation(messages, variables, *template, self._tokenizer)
        examples = conversation.render(scored_indices)
        # A short text may also occur elsewhere, so each structure is checked once with unique tags.
        structure = hash((hash_structure(messages), *scored_indices, bool(tools), *variables))
        if structure not in self._checked_structures:
            tagged = _Conversation(tag_messages(messages), variables, *template, self._tokenizer)
            tagged.render(scored_indices)
            self._checked_structures.add(structure)
        split_key = examples[-1].text if len(examples) > 1 else None
        return [
            AnnotatedText(e.text, [span for spans in e.answers for span in spans], True, split_key)
            for e in examples
        ]

    def _create_renderer(self, tools: list[Any] | None) -> Renderer:
        if self._plain or self._wrapped is None:
            return create_plain_renderer(self._tokenizer)
        if not (self._source or self._wrapped.chat_template):
            raise ValueError(
                "the tokenizer has no chat template. Set the data option "
                f"`chat_template: {PLAIN_TEMPLATE}`, or the name of a Jinja file"
            )
        source = self._source or self._wrapped.get_chat_template(tools=tools)
        render = create_jinja_renderer(source, self._wrapped.special_tokens_map)
        return restore_reasoning(adapt_content_type(render))


@dataclass(slots=True)
class _ChatExample:
    text: str  # ends with the last answer
    answers: list[list[Span]]  # the scored spans of each answer
    prompt_length: int  # of the last answer
    epilogue: str  # what the template renders after the last answer


class _Conversation:
    def __init__(
        self,
        messages: list[Message],
        variables: Variables,
        render: Renderer,
        conventions: TemplateConventions,
        tokenizer: Tokenizer,
    ) -> None:
        self._messages, self._variables = messages, variables
        self._render, self._conventions, self._tokenizer = render, conventions, tokenizer
        self._inputs = list(map(conventions.tool_call_format.convert_message, messages))

    def render(self, scored_indices: list[int]) -> list[_ChatExample]:
        examples = None
        if len(scored_indices) > WINDOW_ANSWER_COUNT:
            examples = self._derive_in_windows(scored_indices)
        if examples is None:
            if len(scored_indices) > MAX_REWRITTEN_ANSWER_COUNT:
                raise ValueError(
                    f"the conversation has {len(scored_indices):,} answers, and the limit is "
                    f"{MAX_REWRITTEN_ANSWER_COUNT:,} for a chat template that rewrites earlier "
                    "turns. Split the conversation"
                )
            examples = self._derive_examples(scored_indices, range(0))
        last = examples[-1]
        if scored_indices[-1] + 1 == len(self._inputs):
            last.text += last.epilogue
            return examples
        text = self._render(self._inputs, self._variables, False)[0]
        for index in range(scored_indices[-1] + 1, len(self._messages)):
            require_message(self._messages[index], index, text, is_scored=False)
        if text.startswith(last.text):
            last.text = text
        return examples

    def _derive_in_windows(self, scored_indices: list[int]) -> list[_ChatExample] | None:
        """Return the single example in linear time, or None if the history is rewritten."""
        roles = [message["role"] for message in self._messages]
        opening_length = roles.index("assistant", 1)  # each window keeps the first prompt
        segments, answers, length = [], [], 0
        # Consecutive windows share an answer, and are joined at its start.
        for first in range(0, len(scored_indices), WINDOW_ANSWER_COUNT):
            indices = scored_indices[first : first + WINDOW_ANSWER_COUNT + 1]
            omitted = range(opening_length, indices[0]) if first else range(0)
            window, *others = self._derive_examples(indices, omitted)
            if others:
                return None
            start = window.answers[0][0][0] if first else 0
            has_next = len(indices) > WINDOW_ANSWER_COUNT
            segments.append(window.text[start : window.answers[-1][0][0] if has_next else None])
            kept = window.answers[:WINDOW_ANSWER_COUNT]
            answers += [_shift_spans(spans, length - start) for spans in kept]
            length += len(segments[-1])
        full_example = self._derive_answer(scored_indices[-1], range(0))
        if "".join(segments) != full_example.text:
            return None
        full_example.answers = answers
        return [full_example]

    def _derive_examples(self, scored_indices: list[int], omitted: range) -> list[_ChatExample]:
        """Derive each answer, leaving the messages at the indices `omitted` out of its prompt."""
        examples: list[_ChatExample] = []
        unchecked_index = scored_indices[0] if omitted else 0
        for index in scored_indices:
            example, new_text_start = self._derive_answer(index, omitted), 0
            if examples and (answers := self._locate_answers(examples[-1], example)):
                examples.pop()
                example.answers[:0] = answers
                new_text_start = answers[-1][-1][1]
            examples.append(example)

            prompt = example.text[new_text_start : example.prompt_length]
            if not unchecked_index and (tools := self._variables["tools"]):
                require_tools(tools, prompt)
            for earlier in range(unchecked_index, index):
                require_message(self._messages[earlier], earlier, prompt, is_scored=False)
            completion = example.text[example.prompt_length :]
            require_message(self._messages[index], index, completion, is_scored=True)
            unchecked_index = index + 1
        return examples

    def _locate_answers(
        self, earlier: _ChatExample, later: _ChatExample
    ) -> list[list[Span]] | None:
        """Return the spans of `earlier` in the prompt of `later`, unless it was rewritten."""
        if later.text.startswith(earlier.text, 0, later.prompt_length):
            return earlier.answers
        # A mere change of stop token does not justify another copy of the conversation.
        history_stop = self._conventions.history_stop
        if history_stop and (stop := self._tokenizer.find_last_token(earlier.text)):
            text = earlier.text.removesuffix(stop) + history_stop
            if later.text.startswith(text, 0, later.prompt_length):
                *spans, (start, _) = earlier.answers[-1]
                return [*earlier.answers[:-1], [*spans, (start, len(text))]]
        return None

    def _derive_answer(self, index: int, omitted: range) -> _ChatExample:
        """Return the message at `index` after its own prompt."""
        answer, conventions = self._inputs[index], self._conventions
        history = self._inputs[: omitted.start] + self._inputs[omitted.stop : index]
        rendered, blocks = self._render([*history, answer], self._variables, False)
        if not history:  # templates cannot render an empty conversation
            start = blocks[0][0] if blocks else self._find_first_answer(rendered)
            prompt = rendered[:start]
        elif rendered.startswith(prompt := self._render(history, self._variables, True)[0]):
            start = len(prompt)
        else:
            prompt, completion_length = self._align_prompt(prompt, history, index)
            start = len(rendered) - completion_length

        completion = rendered[start:].removesuffix(conventions.epilogue)
        if self._tokenizer.find_last_token(completion.rstrip()) and conventions.epilogue:
            completion = completion.rstrip()
        is_call = "tool_calls" in answer
        role_token = conventions.tool_role_token if is_call else conventions.user_role_token
        text = prompt + completion + role_token
        if is_call and not text.endswith(conventions.parallel_call_stop):
            text += conventions.parallel_call_stop
        epilogue = rendered[start + len(completion) :]
        spans = [(len(prompt), len(text))]
        # A block may also cover the role's header and the epilogue, which are not generated.
        end = start + len(completion)
        if blocks := [(max(a, start), min(b, end)) for a, b in blocks if b > start and a < end]:
            blocks = _shift_spans(blocks, len(prompt) - start)
            spans = self._complete_blocks(blocks, text, len(prompt))
        return _ChatExample(text, [spans], len(prompt), epilogue)

    def _complete_blocks(self, blocks: list[Span], text: str, prompt_length: int) -> list[Span]:
        """Add the stop token, and whitespace after the prompt, where generation blocks omit it."""
        if text[prompt_length : blocks[0][0]].isspace():
            blocks[0] = (prompt_length, blocks[0][1])
        stop_start = len(text.removesuffix(self._tokenizer.find_last_token(text)).rstrip())
        if stop_start <= blocks[-1][1]:
            return [*blocks[:-1], (blocks[-1][0], len(text))]
        return [*blocks, (stop_start, len(text))]

    def _find_first_answer(self, rendered: str) -> int:
        header = self._conventions.generation_header
        if not header or header not in rendered:
            raise ValueError(
                "message 1 is an answer, and the chat template has no generation prompt for it. "
                'Add a user message before it, or set its "weight": 0'
            )
        return rendered.index(header) + len(header)

    def _align_prompt(self, prompt: str, history: list[Message], index: int) -> tuple[str, int]:
        """Return the prompt and the completion's length, when the prompt is not a prefix.

        Only the text after the previous message is compared, because the history may differ:
        Mistral renders the system prompt in the last message, if that is a user's.
        """
        *earlier, previous = history
        history = [*earlier, _append_sentinel(previous)]
        # Gemma 4 renders the text of a tool call after its results, so that text may come last.
        call_index = max((i for i, m in enumerate(history) if m["role"] != "tool"), default=-1)
        if previous["role"] == "tool" and call_index >= 0 and history[call_index]["content"]:
            history[call_index] = _append_sentinel(history[call_index])
        _, found, header = self._render(history, self._variables, True)[0].rpartition(SENTINEL)
        answered = self._render([*history, self._inputs[index]], self._variables, False)[0]
        if not (found and SENTINEL in answered):
            raise create_dropped_error(f"the content of message {index} ({previous['role']})")
        turn = answered.rpartition(SENTINEL)[2]
        shared_length = measure_common_prefix(header, turn, self._tokenizer)
        prefill, completion = header[shared_length:], turn[shared_length:]
        # A prefilled `<think>` is kept if the answer closes it, and `<think></think>` if it does
        # not. Any other prefill contradicts the answer, which then keeps its own header.
        block = _PREFILLED_BLOCK.fullmatch(prefill)
        is_consistent = block and bool(block[2]) != (f"</{block[1]}>" in completion)
        return prompt if is_consistent else prompt.removesuffix(prefill), len(completion)


def _append_sentinel(message: Message) -> Message:
    return message | {"content": (message["content"] or "") + SENTINEL}


def _shift_spans(spans: list[Span], offset: int) -> list[Span]:
    return [(start + offset, end + offset) for start, end in spans]
