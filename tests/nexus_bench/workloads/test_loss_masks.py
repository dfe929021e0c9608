"""The scored tokens of a conversation are exactly those that the assistant would generate."""

import copy
import json
import re
from datetime import date
from functools import cache

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from nexus_bench.workloads.files.chat import loss_masks as chats
from nexus_bench.workloads.files.chat.conversations import render_conversation
from nexus_bench.workloads.files.tokenizers import AnnotatedText, HuggingFaceTokenizer
from tests.nexus_bench.workloads.chat_families import (
    FAMILIES,
    GLM,
    PHI,
    QWEN_2_5,
    QWEN_3,
    ChatFamily,
)

TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}]
DATE = re.compile(r"{{ strftime_now\('(.*?)'\) }}")
EACH = "{% for m in messages %}<|im_start|>{{ m.role }}\n"
CHATML = EACH + "{{ m.content }}<|im_end|>\n{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n@{% endif %}"


def create_message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def create_call(arguments):
    return {"type": "function", "function": {"name": "look_up", "arguments": arguments}}


def create_turns(count, **answer_fields):
    return [
        message
        for index in range(count)
        for message in (
            create_message("user", f"Q{index}"),
            create_message("assistant", f"A{index}", **answer_fields),
        )
    ]


def create_family(template):
    return ChatFamily(template, "<|im_end|> <|im_start|>", None)


@cache
def create_format(family):
    return chats.ChatFormat(HuggingFaceTokenizer(family.create_tokenizer()), None)


def render(family, messages, **row):
    return render_conversation(messages, 0, row, create_format(family))


def mark_examples(examples):
    """Return each example's text with its scored spans in brackets."""
    texts = []
    for text, spans, *_ in examples:
        for start, end in reversed(spans):
            text = f"{text[:start]}[[{text[start:end]}]]{text[end:]}"
        texts.append(text)
    return texts


def list_scored(examples):
    return [example.text[start:end] for example in examples for start, end in example.spans]


def render_reference_prompt(family, messages, tools):
    messages = copy.deepcopy(messages)
    for message in messages:
        if "reasoning_content" in message:
            message["thinking"] = message["reasoning_content"]
        for call in message.get("tool_calls", []) * (family is FAMILIES["deepseek"]):
            function = call["function"]
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return family.create_tokenizer().apply_chat_template(
        messages,
        tools=tools,
        add_generation_prompt=True,
        tokenize=False,
        chat_template=DATE.sub(lambda match: date(2024, 7, 26).strftime(match[1]), family.template),
    )


def assert_matches_reference(family, messages, tools):
    """Each answer is scored once, as the family generates it, after its inference prompt."""
    examples = render(family, messages, tools=tools)
    actual = [(e.text[:start], e.text[start:end]) for e in examples for start, end in e.spans]
    is_example_end = [span == e.spans[-1] for e in examples for span in e.spans]
    indices = [i for i, m in enumerate(messages) if m["role"] == "assistant" and m.get("weight", 1)]
    for index, pair, is_last in zip(indices, actual, is_example_end, strict=True):
        answer = family.generate_answer(messages[index])
        expected = answer if is_last else answer.replace(*family.history_stops)
        assert pair == (render_reference_prompt(family, messages[:index], tools), expected)

    tokenizer = HuggingFaceTokenizer(family.create_tokenizer())
    for example, (tokens, mask) in zip(
        examples, tokenizer.encode_with_masks(examples), strict=True
    ):
        assert tokenizer.decode(tokens.tolist()) == example.text
        assert tokenizer.decode(tokens[mask].tolist()) == "".join(list_scored([example]))
    return examples


# Texts that repeat, merge across boundaries, and imitate roles and headers.
TEXTS = st.lists(
    st.sampled_from(
        ["red", " teal", "\n", " ", "user", "assistant", 'é"\\\x1b', "<b>", "<|im_end|>"]
    ),
    max_size=3,
).map("".join)


@st.composite
def generate_conversations(draw, family):
    def draw_answer(**fields):
        if family.has_reasoning and (reasoning := draw(TEXTS)):
            fields["reasoning_content"] = reasoning
        if len(messages) > 2 and draw(st.integers(0, 4)) == 0:
            fields["weight"] = 0
        return create_message("assistant", draw(TEXTS), **fields)

    tools = TOOLS if family.has_tools and draw(st.booleans()) else None
    messages = [create_message("system", draw(TEXTS))] * draw(st.booleans())
    for _ in range(draw(st.integers(1, 3))):
        messages.append(create_message("user", draw(TEXTS)))
        for _ in range(draw(st.integers(0, 2)) if tools else 0):
            calls = [create_call({"key": draw(TEXTS)}) for _ in range(draw(st.integers(1, 2)))]
            messages.append(draw_answer(tool_calls=calls))
            messages.append(create_message("tool", draw(TEXTS)))
        messages.append(draw_answer())
    return messages, tools


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=30)
@given(data=st.data(), window_size=st.sampled_from([1, 2, chats.WINDOW_ANSWER_COUNT]))
def test_generated_conversations_match_the_reference(name, data, window_size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chats, "WINDOW_ANSWER_COUNT", window_size)
        assert_matches_reference(FAMILIES[name], *data.draw(generate_conversations(FAMILIES[name])))


@pytest.mark.parametrize("name", FAMILIES)
def test_only_a_rewritten_history_adds_examples(name):
    family = FAMILIES[name]
    reasoning = {"reasoning_content": "Hm."} if family.has_reasoning else {}
    messages = [create_message("system", "Rules."), *create_turns(3, **reasoning)]
    examples = assert_matches_reference(family, messages, None)
    assert len(examples) == (3 if family.has_reasoning or name == "mistral" else 1)
    assert len({example.split_key for example in examples}) == 1


def test_a_change_of_stop_token_does_not_add_examples():
    examples = render(FAMILIES["gpt-oss"], create_turns(2))
    assert len(examples) == 1
    assert [text.rpartition("<|message|>")[2] for text in list_scored(examples)] == [
        "A0<|end|>",
        "A1<|return|>",
    ]


def test_a_role_token_is_scored_only_where_it_stops_the_answer():
    first, answer, *rest = create_turns(2)
    examples = render(GLM, [first, answer, create_message("system", "Rules."), *rest])
    assert [text[-10:] for text in list_scored(examples)] == ["A0<|user|>", "A1<|user|>"]


@pytest.mark.parametrize(
    ("prefill", "content", "expected"),
    [
        ("<think>\n", "<b>", "[[<b><|im_end|>]]"),
        ("<think>\n", "Hm.</think>A", "<think>\n[[Hm.</think>A<|im_end|>]]"),
        ("<think>\n", "<think>Hm.</think>A", "<think>[[Hm.</think>A<|im_end|>]]"),
        ("<think></think>", "A", "<think></think>[[A<|im_end|>]]"),
        ("<think></think>", "<think>Hm.</think>A", "<think>[[Hm.</think>A<|im_end|>]]"),
        ("Sure:", "Surely", "[[Surely<|im_end|>]]"),
    ],
)
def test_a_generation_prompt_that_is_not_a_prefix(prefill, content, expected):
    family = create_family(CHATML + PROMPT.replace("@", prefill))
    messages = [create_message("user", "Q"), create_message("assistant", content)]
    prompt = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
    assert mark_examples(render(family, messages)) == [f"{prompt}{expected}\n"]


def test_a_header_that_is_always_appended_is_not_scored():
    family = create_family(CHATML + "<|im_start|>assistant:")
    assert list_scored(render(family, create_turns(2))) == ["\nA0<|im_end|>", "\nA1<|im_end|>"]


def test_a_first_message_that_is_an_answer():
    messages = create_turns(2)[1:]
    assert list_scored(render(QWEN_2_5, messages)) == ["A0<|im_end|>", "A1<|im_end|>"]
    with pytest.raises(ValueError, match="message 1 is an answer"):
        render(create_family(CHATML), messages)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("{% generation %}@<|im_end|>{% endgeneration %}", "[[A0<|im_end|>]]"),
        ("{%- generation -%} @ {%- endgeneration -%} <|im_end|>", "[[A0<|im_end|>]]"),
        ("-{% generation %}@{% endgeneration %}-<|im_end|>", "-[[A0]]-[[<|im_end|>]]"),
        (
            "{% macro say(m) %}-{% generation %}@{% endgeneration %}{% endmacro %}"
            "{{ '+' + say(m) }}<|im_end|>",
            "+-[[A0<|im_end|>]]",
        ),
    ],
)
def test_generation_blocks_take_precedence_and_gain_the_stop_token(body, expected):
    body = body.replace("@", "{{ m.content }}")
    family = create_family(
        EACH + "{% if m.role == 'assistant' %}" + body + "{% else %}{{ m.content }}<|im_end|>"
        "{% endif %}{{ '\n' }}{% endfor %}"
    )
    messages = create_turns(1) * 11
    messages[3] = messages[3] | {"loss_weight": 0}
    turn = f"<|im_start|>user\nQ0<|im_end|>\n<|im_start|>assistant\n{expected}\n"
    unscored = turn.replace("[[", "").replace("]]", "")
    assert mark_examples(render(family, messages)) == [turn + unscored + turn * 9]


def test_a_generation_block_does_not_score_the_header_or_the_epilogue():
    turn = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\n' }}"
    family = create_family(
        "{% for m in messages %}{% if m.role == 'user' %}" + turn + "{% else %}{% generation %}"
        f"{turn}{{% endgeneration %}}{{% endif %}}{{% endfor %}}{PROMPT.replace('@', '')}"
    )
    examples = assert_matches_reference(
        ChatFamily(family.template, "<|im_end|> <|im_start|>", QWEN_2_5.generate),
        create_turns(2),
        None,
    )
    assert list_scored(examples) == ["A0<|im_end|>", "A1<|im_end|>"]


@pytest.mark.parametrize(
    ("history_header", "prefill", "generated"),
    [("", "<think>\n", "A\n</think>\n\nA"), ("</think>", "<think>", "A</think>A")],
)
@pytest.mark.parametrize("form", ["field", "inline", "unopened"])
def test_reasoning_that_the_prompt_opens_is_restored(history_header, prefill, generated, form):
    body = f"'{history_header}' * (m.role == 'assistant') + m.content.split('</think>')[-1]"
    family = create_family(CHATML.replace("m.content", body) + PROMPT.replace("@", prefill))
    answer = {
        "field": create_message("assistant", "A", reasoning_content="A"),
        "inline": create_message("assistant", prefill + generated),
        "unopened": create_message("assistant", generated),
    }[form]
    first, second = mark_examples(render(family, [create_message("user", "Q"), answer] * 2))
    for text in (first, second):
        assert f"assistant\n{prefill}[[{generated}<|im_end|>]]" in text
        assert text.count("<think>") == 1


@pytest.mark.parametrize("call_count", [1, 2])
def test_a_single_tool_call_gains_the_stop_token_of_parallel_calls(call_count):
    calls = (
        "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
        "{{ '.<|im_end|>' if not loop.first }}{% else %}{{ m.content }}<|im_end|>{% endfor %}"
    )
    family = create_family(EACH + calls + "{% endfor %}" + PROMPT.replace("@", ""))
    answer = create_message("assistant", "", tool_calls=[create_call({})] * call_count)
    examples = render(family, [create_message("user", "Q"), answer])
    assert list_scored(examples) == ["look_up{}" * call_count + ".<|im_end|>"]


def test_tool_call_text_that_is_rendered_after_the_result_is_scored_once():
    # As in Gemma 4, the next answer continues that text, with no stop token in between.
    template = (
        "{% for m in messages %}{% if m.tool_calls %}{{ m.tool_calls[0].function.name }}"
        "{{ m.tool_calls[0].function.arguments | tojson }}{{ m.content if loop.last }}<|im_end|>"
        "{% elif m.role == 'tool' %}({{ m.content }})"
        "{{ loop.previtem.content }}{{ '<|im_end|>' if loop.last }}"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
    )
    messages = [
        create_message("user", "Q"),
        create_message("assistant", "Wait", tool_calls=[create_call({})]),
        create_message("tool", "R"),
        create_message("assistant", "A"),
    ]
    assert mark_examples(render(create_family(template), messages)) == [
        "Q<|im_end|>[[look_up{}Wait<|im_end|>]]",
        "Q<|im_end|>look_up{}<|im_end|>(R)Wait[[A<|im_end|>]]",
    ]


def test_a_template_that_reads_only_content_parts_accepts_plain_text():
    template = CHATML.replace("m.content", "m.content | map(attribute='text') | join")
    family = create_family(template + PROMPT.replace("@", ""))
    assert list_scored(render(family, create_turns(2))) == ["A0<|im_end|>", "A1<|im_end|>"]


def test_a_null_argument_is_kept_only_if_the_schema_requires_it():
    tools = [{"function": {"name": "look_up", "parameters": {"required": ["parent"]}}}]
    call = create_call({"parent": None, "other_row": None, "key": 1})
    examples = render(QWEN_2_5, create_turns(1, tool_calls=[call]), tools=tools)
    assert '{"parent": null, "key": 1}' in list_scored(examples)[0]


def test_chat_template_kwargs_reach_the_template():
    prefill = "{{ '<think></think>' if enable_thinking is false }}"
    family = create_family(CHATML + PROMPT.replace("@", prefill))
    for options, expected in (('{"enable_thinking": false}', "</think>[[A0"), (None, "\n[[A0")):
        examples = render(family, create_turns(1), chat_template_kwargs=options)
        assert expected in mark_examples(examples)[0]


@pytest.mark.parametrize("expression", ["messages.pop()", "messages[0].__class__.__name__"])
def test_templates_stay_in_the_sandbox(expression):
    # The same attribute name is allowed on another type first.
    family = create_family("{{ namespace(pop=1).pop }}{{ " + expression + " }}" + CHATML)
    with pytest.raises(ValueError, match="is unsafe"):
        render(family, create_turns(1))


def test_reasoning_is_scored_under_any_of_its_keys():
    for family in (QWEN_3, FAMILIES["gpt-oss"]):
        expected = render(family, create_turns(2, reasoning_content="Hm."))
        assert "Hm." in list_scored(expected)[0]
        assert render(family, create_turns(2, reasoning="Hm.", thinking=None)) == expected
        assert render(family, create_turns(2, thinking="Hm.")) == expected


@pytest.mark.parametrize("name", ["llama-3", "deepseek"])
def test_every_spelling_of_a_tool_call_gives_the_same_example(name):
    def create_row(answer, result_role="tool", **row):
        answer = create_message("assistant", None, **answer)
        turn = [create_message("user", "Q"), answer, create_message(result_role, "12")]
        return {"messages": [*turn, create_message("assistant", "A")], **row}

    arguments = {"city": "Łódź", "days": [1]}
    call, string_call = create_call(arguments), create_call(json.dumps(arguments))
    row = create_row({"tool_calls": [call]}, tools=TOOLS)
    other_tools = [{"function": {"parameters": {"required": ["port"]}}}]
    other_row = create_row({"tool_calls": [create_call({"port": 1})]}, tools=other_tools)
    variants = [
        create_row({"tool_calls": [string_call]}, tools=json.dumps(TOOLS)),
        create_row({"tool_calls": json.dumps([call])}, tools=[json.dumps(TOOLS[0])]),
        create_row(
            {"function_call": string_call["function"]}, "function", functions=[TOOLS[0]["function"]]
        ),
        pa.array([row, other_row]).to_pylist()[0],  # adds the other row's fields as nulls
    ]
    original = copy.deepcopy(variants)
    expected = render(FAMILIES[name], **row)
    assert '{"city": "Łódź", "days": [1]}' in list_scored(expected)[0]
    for variant in variants:
        assert render(FAMILIES[name], **variant) == expected
    assert variants == original


@pytest.mark.parametrize("condition", ["m.tool_calls", "m.content is none"])
def test_a_template_that_prints_arguments_gets_json(condition):
    function = "m.tool_calls[0].function"
    body = f"{{{{ {function}.name ~ {function}.arguments if {condition} else m.content }}}}"
    family = create_family(CHATML.replace("{{ m.content }}", body) + PROMPT.replace("@", ""))
    call = create_message("assistant", "", tool_calls=[create_call({"key": True})])
    examples = render(family, [create_message("user", "Q"), call])
    assert list_scored(examples) == ['look_up{"key": true}<|im_end|>']


STRIPS_REASONING = create_family(CHATML.replace("m.content", "m.content.split('</think>')[-1]"))
QUESTION, ANSWER = create_turns(1)


@pytest.mark.parametrize(
    ("family", "row", "error"),
    [
        (
            FAMILIES["mistral"],
            {"messages": [QUESTION, create_message("system", "Be kind."), ANSWER]},
            r'drops the content of message 2 \(system\): "Be kind."',
        ),
        (
            FAMILIES["mistral"],
            {"messages": [QUESTION, ANSWER, create_message("developer", "Be kind.")]},
            r"drops the content of message 3 \(developer\)",
        ),
        (
            QWEN_2_5,
            {"messages": create_turns(20) + create_turns(1, thinking="Work it out.")},
            r'drops the reasoning of message 42 \(assistant\): "Work it out."',
        ),
        (
            STRIPS_REASONING,
            {"messages": [QUESTION, create_message("assistant", "<think>Why?</think>So.")]},
            r'drops the content of message 2 \(assistant\): "Why',
        ),
        (
            PHI,
            {"messages": create_turns(1, tool_calls=[create_call({})])},
            'drops the tool_calls of message 2 .*"look_up"',
        ),
        (
            FAMILIES["mistral"],
            {"messages": [QUESTION, create_message("system", "Q0"), ANSWER]},
            r'drops the content of message 2 \(system\): "Q0"',
        ),
        (
            QWEN_2_5,
            {"messages": create_turns(1, thinking="0")},
            r'drops the reasoning of message 2 \(assistant\): "0"',
        ),
        (
            create_family(
                CHATML.replace("m.content", "m.tool_calls[0] if m.tool_calls else m.content")
            ),
            {"messages": [QUESTION, ANSWER | {"content": "", "tool_calls": [create_call({})] * 2}]},
            'drops the tool_calls of message 2 .*"look_up"',
        ),
        (PHI, {"messages": create_turns(1), "tools": TOOLS}, 'drops "tools": "look_up"'),
        (PHI, {"messages": create_turns(1), "tools": "{}"}, '"tools" must be a JSON list'),
        (PHI, {"messages": create_turns(1, loss_weight=2)}, '"loss_weight" of message 2 must be'),
        (QWEN_3, {"messages": create_turns(1, thinking="a", reasoning="b")}, "must be one text"),
        (
            QWEN_3,
            {"messages": create_turns(1, tool_calls=[create_call("{'a': 1}")])},
            '"arguments" of the call to "look_up" in message 2 must be valid JSON',
        ),
        (
            PHI,
            {"messages": [create_message("system", "a"), QUESTION, ANSWER], "system": "b"},
            '"system" differs',
        ),
        (QWEN_3, {"messages": create_turns(1001)}, "1,001 answers, and the limit is 1,000"),
        (create_family("{% for %}"), {"messages": create_turns(1)}, "does not compile"),
    ],
)
def test_invalid_or_dropped_content_is_named(family, row, error):
    with pytest.raises(ValueError, match=error):
        render(family, **row)


def test_rendering_work_is_linear_in_the_conversation_length(monkeypatch):
    def create_counting_renderer(*arguments):
        def count_and_render(messages, *options):
            message_counts.append(len(messages))
            return renderer(messages, *options)

        renderer = create_renderer(*arguments)
        return count_and_render

    create_renderer, totals = chats.create_jinja_renderer, []
    monkeypatch.setattr(chats, "create_jinja_renderer", create_counting_renderer)
    for turn_count in (120, 1200):
        message_counts = []
        chat_format = chats.ChatFormat(HuggingFaceTokenizer(PHI.create_tokenizer()), None)
        examples = render_conversation(create_turns(turn_count), 0, {}, chat_format)
        assert list_scored(examples) == [f"A{index}<|end|>" for index in range(turn_count)]
        totals.append(sum(message_counts))
    assert totals[1] < 10.5 * totals[0]


def test_a_template_that_depends_on_distant_turns_is_not_derived_in_windows():
    template = CHATML.replace("{{ m.role }}\n", "{{ m.role }} {{ loop.index }}:")
    template += "{% if add_generation_prompt %}<|im_start|>assistant {{ messages | length + 1 }}:"
    examples = assert_matches_reference(
        ChatFamily(template + "{% endif %}", "<|im_end|>", QWEN_2_5.generate),
        create_turns(20),
        None,
    )
    assert len(examples) == 1


def test_no_token_spans_the_prompt_and_the_answer():
    reference = PHI.create_tokenizer()
    prompt, completion = "red gr", "een teal"
    assert len(reference.encode(prompt + completion)) == 3
    example = AnnotatedText(
        prompt + completion, [(len(prompt), len(prompt + completion))], has_special_tokens=True
    )
    ((tokens, mask),) = HuggingFaceTokenizer(reference).encode_with_masks([example])
    assert tokens[~mask].tolist() == reference.encode(prompt)
    assert tokens[mask].tolist() == reference.encode(completion)


@pytest.mark.parametrize("prompt", ["red", "red ", "red gr"])
def test_a_plain_prompt_and_its_completion_are_tokenized_as_one_text(prompt):
    reference, text = PHI.create_tokenizer(), "red green teal"
    examples = [
        AnnotatedText("teal"),
        AnnotatedText(text, [(len(prompt), len(text))]),
        AnnotatedText("", []),
    ]
    _, (tokens, mask), _ = HuggingFaceTokenizer(reference).encode_with_masks(examples)
    assert tokens.tolist() == reference.encode(text)
    assert mask.tolist() == [False, True, True]


@pytest.mark.parametrize("style", ["metaspace", "legacy"])
@pytest.mark.parametrize("rstrip", [False, True])
def test_sentencepiece_segments_equal_the_whole_text_where_nothing_merges(style, rstrip):
    vocabulary = {token: index for index, token in enumerate(["?", "▁", "a", "\n", ":", "▁a"])}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "a")], unk_token="?"))
    if style == "legacy":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(steps)
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.add_special_tokens([AddedToken("<t>", rstrip=rstrip, normalized=False)])
    tokenizer = HuggingFaceTokenizer(PreTrainedTokenizerFast(tokenizer_object=backend))
    for prompt in ("a:", "a\n", "<t>", "<t>\n", ""):
        for answer in ("a<t>", " a<t>"):
            text = f"{prompt}{answer}\na"
            example = AnnotatedText(text, [(len(prompt), len(text) - 2)], has_special_tokens=True)
            ((tokens, _),) = tokenizer.encode_with_masks([example])
            assert tokens.tolist() == backend.encode(text).ids


@pytest.mark.slow
def test_smollm2_matches_transformers():
    reference = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer, messages = HuggingFaceTokenizer(reference), create_turns(20)
    examples = render_conversation(messages, 0, {}, chats.ChatFormat(tokenizer, None))
    ((tokens, mask),) = tokenizer.encode_with_masks(examples)
    assert tokens.tolist() == reference.apply_chat_template(messages)["input_ids"]
    assert reference.decode(tokens[mask]) == "".join(f"A{index}<|im_end|>" for index in range(20))
