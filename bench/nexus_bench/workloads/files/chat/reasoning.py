"""Renders the reasoning that a chat template asks for and then removes, as DeepSeek-R1's does.

Such a template is written for inference, where an answer is only ever rendered as history. Its
generation prompt opens a `<think>` block, so the model generates the reasoning and closes it.
"""

from nexus_bench.workloads.files.chat.messages import REASONING_KEYS, Message
from nexus_bench.workloads.files.chat.templates import Renderer, Rendering, Variables

_OPENING_TAG, _CLOSING_TAG = "<think>", "</think>"


def restore_reasoning(render: Renderer) -> Renderer:
    """Wrap `render` so that a final answer keeps its reasoning if its prompt opens `<think>`."""

    def render_with_reasoning(
        messages: list[Message], variables: Variables, is_prompt: bool
    ) -> Rendering:
        rendering, answer = render(messages, variables, is_prompt), messages[-1]
        inline, closing_tag, content = (answer["content"] or "").rpartition(_CLOSING_TAG)
        field = answer.get("reasoning_content")
        is_answer = answer["role"] == "assistant" and len(messages) > 1 and not is_prompt
        if not is_answer or bool(closing_tag) == bool(field):
            return rendering
        prompt = render(messages[:-1], variables, True)[0]
        header, opening_tag, spacing = prompt.rpartition(_OPENING_TAG)
        if not opening_tag or spacing.strip() or not rendering[0].startswith(header):
            return rendering
        completion = rendering[0][len(header) :]
        if completion.startswith(_OPENING_TAG):
            return rendering
        stripped = {key: value for key, value in answer.items() if key not in REASONING_KEYS}
        if closing_tag:
            stripped["content"] = content
        if render([*messages[:-1], stripped], variables, False) != rendering:
            return rendering

        if field:  # a newline after the opening tag implies one before the closing tag, two after
            reasoning = field.strip() + spacing + _CLOSING_TAG + spacing * 2
        else:
            reasoning = inline.lstrip().removeprefix(_OPENING_TAG).removeprefix(spacing)
            reasoning += _CLOSING_TAG
        return prompt + reasoning + completion.removeprefix(_CLOSING_TAG), []

    return render_with_reasoning
