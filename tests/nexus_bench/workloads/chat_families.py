"""Chat templates that follow the conventions of model families, and what each model generates.

The templates are written for these tests. Each family's `generate` builds an answer's text in
Python, so it is a reference that shares nothing with the template or the code under test.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from tests.support.data_samples import create_tiny_tokenizer


@dataclass(frozen=True)
class ChatFamily:
    template: str
    special_tokens: str  # separated by spaces; the first is the end token
    generate: Callable[[str, str, list], str]  # (content, reasoning, [(name, arguments)])
    has_reasoning: bool = False
    has_tools: bool = False
    history_stops: tuple[str, str] = ("", "")  # a final answer's stop token, and an earlier one's

    def generate_answer(self, message):
        functions = [call["function"] for call in message.get("tool_calls", [])]
        calls = [(f["name"], json.dumps(f["arguments"], ensure_ascii=False)) for f in functions]
        return self.generate(message["content"], message.get("reasoning_content", ""), calls)

    @cache  # noqa: B019 (the families are constants)
    def create_tokenizer(self):
        tokenizer = create_tiny_tokenizer(self.template)
        tokens = self.special_tokens.split()
        tokenizer.add_special_tokens({"eos_token": tokens[0], "additional_special_tokens": tokens})
        return tokenizer


def join_calls(pattern, calls):
    return "".join(pattern % call for call in calls)


EACH = "{% for m in messages %}"
END = "{% endfor %}"
CALLS = "{% for f in (m.tool_calls or []) | map(attribute='function') %}"
TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
PROMPT = "{% if add_generation_prompt %}"
# Whether no user message follows this one.
IS_CURRENT = "'user' not in messages[loop.index:] | map(attribute='role')"

LLAMA_3 = ChatFamily(
    "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\n"
    "Date: {{ strftime_now('%d %b %Y') }}" + TOOLS + "<|eot_id|>" + EACH + "<|start_header_id|>"
    "{{ 'ipython' if m.role == 'tool' else m.role }}<|end_header_id|>\n\n"
    "{% if 'tool_calls' in m %}{{ m.content }}" + CALLS + "<|python_tag|>{{ f.name }} "
    "{{ f.arguments | tojson }}" + END + "<|eom_id|>"
    "{% else %}{{ m.content | tojson if m.role == 'tool' else m.content | trim }}<|eot_id|>"
    "{% endif %}" + END + PROMPT + "<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}",
    "<|eot_id|> <|eom_id|> <|begin_of_text|> <|start_header_id|> <|end_header_id|> <|python_tag|>",
    lambda content, _, calls: (
        content + join_calls("<|python_tag|>%s %s", calls) + "<|eom_id|>"
        if calls
        else content.strip() + "<|eot_id|>"
    ),
    has_tools=True,
)

QWEN_HEAD = (
    "{% if tools or messages[0].role != 'system' %}<|im_start|>system\nBe useful." + TOOLS
    + "<|im_end|>\n{% endif %}" + EACH
    + "<|im_start|>{{ 'user' if m.role == 'tool' else m.role }}\n"
)  # fmt: skip
QWEN_TAIL = (
    "{{ '<tool_response>%s</tool_response>' % m.content if m.role == 'tool' else m.content }}"
    + CALLS + "<tool_call>{{ f.name }} {{ f.arguments | tojson }}</tool_call>" + END
    + "<|im_end|>\n" + END + PROMPT + "<|im_start|>assistant\n{% endif %}"
)  # fmt: skip
QWEN_2_5 = ChatFamily(
    QWEN_HEAD + QWEN_TAIL,
    "<|im_end|>",
    lambda content, _, calls: (
        content + join_calls("<tool_call>%s %s</tool_call>", calls) + "<|im_end|>"
    ),
    has_tools=True,
)
QWEN_3 = ChatFamily(
    QWEN_HEAD + "{% if m.role == 'assistant' and (loop.last or m.reasoning_content) and "
    + IS_CURRENT + " %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}" + QWEN_TAIL,
    "<|im_end|> <think> </think>",
    lambda content, reasoning, calls: (
        f"<think>\n{reasoning}\n</think>\n\n" + QWEN_2_5.generate(content, "", calls)
    ),
    has_reasoning=True,
    has_tools=True,
)  # fmt: skip

GEMMA = ChatFamily(
    "<bos>{% for m in messages if m.role != 'system' %}"
    "<start_of_turn>{{ 'model' if m.role == 'assistant' else 'user' }}\n"
    "{% if loop.first and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
    "{{ m.content | trim }}<end_of_turn>\n" + END + PROMPT + "<start_of_turn>model\n{% endif %}",
    "<eos> <bos> <start_of_turn> <end_of_turn>",
    lambda content, *_: content.strip() + "<end_of_turn>",
)

# The system prompt is rendered only inside a final user message, and the tools before the latest.
MISTRAL = ChatFamily(
    "<s>" + EACH + "{% if m.role == 'user' %}{% if " + IS_CURRENT + " %}" + TOOLS + "{% endif %}"
    "[INST] {% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n"
    "{% endif %}{{ m.content }}[/INST]"
    "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.content }}[/TOOL_RESULTS]"
    "{% elif m.role == 'assistant' %}{{ ' ' + m.content | trim }}"
    + CALLS + "[TOOL_CALLS]{{ f.name }}{{ f.arguments | tojson }}" + END + "</s>{% endif %}" + END,
    "</s> <s> [INST] [/INST] [TOOL_CALLS] [TOOL_RESULTS] [/TOOL_RESULTS]",
    lambda content, _, calls: f" {content.strip()}{join_calls('[TOOL_CALLS]%s%s', calls)}</s>",
    has_tools=True,
)  # fmt: skip

PHI = ChatFamily(
    EACH + "<|{{ m.role }}|>\n{{ m.content }}<|end|>\n" + END
    + PROMPT + "<|assistant|>\n{% else %}{{ eos_token }}{% endif %}",
    "<|endoftext|> <|system|> <|user|> <|assistant|> <|end|>",
    lambda content, *_: content + "<|end|>",
)  # fmt: skip

GLM = ChatFamily(
    "[gMASK]<sop>" + TOOLS + EACH + "<|{{ 'observation' if m.role == 'tool' else m.role }}|>\n"
    "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content if " + IS_CURRENT + " }}</think>"
    "{% endif %}{{ m.content }}" + CALLS + "<tool_call>{{ f.name }} {{ f.arguments | tojson }}"
    "</tool_call>" + END + END + PROMPT + "<|assistant|>{% endif %}",
    "<|endoftext|> [gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|> </tool_call>",
    lambda content, reasoning, calls: (
        f"\n<think>{reasoning}</think>{content}"
        + join_calls("<tool_call>%s %s</tool_call>", calls)
        + ("<|observation|>" if calls else "<|user|>")
    ),
    has_reasoning=True,
    has_tools=True,
)

# Arguments are concatenated, so they must be a string. The prompt opens the reasoning block.
DEEPSEEK = ChatFamily(
    "<|begin|>" + TOOLS + EACH + "{% if m.role == 'assistant' %}<|Assistant|>"
    "{% if " + IS_CURRENT + " %}<think>{{ m.reasoning_content }}{% endif %}</think>{{ m.content }}"
    + CALLS + "{{ '<|call|>' + f.name + '<|sep|>' + f.arguments + '<|call_end|>' }}" + END
    + "<|end|>{% else %}{{ {'user': '<|User|>', 'tool': '<|output|>'}[m.role] }}{{ m.content }}"
    "{% endif %}" + END + PROMPT + "<|Assistant|><think>{% endif %}",
    "<|end|> <|begin|> <|User|> <|Assistant|> <|call|> <|sep|> <|call_end|> <|output|>",
    lambda content, reasoning, calls: (
        f"{reasoning}</think>{content}{join_calls('<|call|>%s<|sep|>%s<|call_end|>', calls)}<|end|>"
    ),
    has_reasoning=True,
    has_tools=True,
)  # fmt: skip

GPT_OSS = ChatFamily(
    "<|start|>system<|message|>Date: {{ strftime_now('%Y-%m-%d') }}" + TOOLS + "<|end|>"
    + EACH + "<|start|>{{ m.role }}{% if m.role != 'assistant' %}<|message|>{{ m.content }}<|end|>"
    "{% else %}{% if 'thinking' in m and " + IS_CURRENT + " %}"
    "<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
    "<|channel|>{{ 'commentary' if m.tool_calls else 'final' }}<|message|>{{ m.content }}"
    + CALLS + " to={{ f.name }} {{ f.arguments | tojson }}" + END
    + "{{ '<|call|>' if m.tool_calls else '<|return|>' if loop.last else '<|end|>' }}{% endif %}"
    + END + PROMPT + "<|start|>assistant{% endif %}",
    "<|return|> <|start|> <|message|> <|end|> <|channel|> <|call|>",
    lambda content, reasoning, calls: (
        f"<|channel|>analysis<|message|>{reasoning}<|end|><|start|>assistant" * bool(reasoning)
        + f"<|channel|>{'commentary' if calls else 'final'}<|message|>{content}"
        + (join_calls(" to=%s %s", calls) + "<|call|>" if calls else "<|return|>")
    ),
    has_reasoning=True,
    has_tools=True,
    history_stops=("<|return|>", "<|end|>"),
)  # fmt: skip

FAMILIES = {
    "llama-3": LLAMA_3,
    "qwen-2.5": QWEN_2_5,
    "qwen-3": QWEN_3,
    "gemma": GEMMA,
    "mistral": MISTRAL,
    "phi": PHI,
    "glm": GLM,
    "deepseek": DEEPSEEK,
    "gpt-oss": GPT_OSS,
}
