"""Loss masks of chats, prompts and texts."""

import json

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from nexus.training import Recipe, apply_recipe
from nexus_bench.cli import main
from nexus_bench.errors import InputError
from nexus_bench.harness.workload import Workload
from nexus_bench.workloads.files.chat.loss_masks import ChatFormat
from nexus_bench.workloads.files.tokenizers import HuggingFaceTokenizer
from tests.support.data_samples import (
    CHATML,
    create_tiny_tokenizer,
    generate_chats,
    prepare_workload,
    save_tiny_model,
    unpack_examples,
    write_lines,
)

TOKENIZER = create_tiny_tokenizer()
SEPARATE_SPLITS = {"name": "a.jsonl", "validation": "v.jsonl"}


def create_message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def decode_scored_text(tmp_path, model, record, **options):
    """Return the text of the tokens that are scored in `record`."""
    write_lines(tmp_path / "a.jsonl", [{"text": f"{n} filler " * 30} for n in range(4)])
    write_lines(tmp_path / "v.jsonl", [record])
    corpus = prepare_workload(
        tmp_path, model=model, data=SEPARATE_SPLITS | options, seq_len=128
    ).corpus
    ((_, targets),) = unpack_examples(corpus, "validation", 128)
    tokens = targets[targets >= 0].tolist()
    return TOKENIZER.decode(tokens) if model.startswith("hf:") else bytes(tokens).decode()


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"text": "red green", "id": 3, "messages": None}, " green<|im_end|>"),
        ({"prompt": "red →", "completion": " café"}, " café<|im_end|>"),
        ({"prompt": "red", "completion": " teal<|im_end|>"}, " teal<|im_end|>"),
        (
            {
                "messages": [
                    create_message("system", "é"),
                    *[create_message("user", "red"), create_message("assistant", " red ")] * 2,
                ]
            },
            "red<|im_end|>red<|im_end|>",
        ),
        (
            {
                "messages": [
                    create_message("assistant", "red", weight=0),
                    create_message("assistant", [{"text": "teal"}]),
                ]
            },
            "teal<|im_end|>",
        ),
        (
            {
                "prompt": [create_message("assistant", "red")],
                "completion": [create_message("assistant", "blue")],
            },
            "blue<|im_end|>",
        ),
        (
            {
                "messages": [
                    create_message("user", "red"),
                    create_message("assistant", None, tool_calls=[1]),
                    create_message("tool", "x"),
                ]
            },
            "[1]<|im_end|>",
        ),
    ],
)
def test_loss_mask_covers_only_the_expected_text(tmp_path, llama, record, expected):
    assert decode_scored_text(tmp_path, llama, record) == expected


def test_byte_tokenizer_scores_multibyte_characters(tmp_path):
    assert decode_scored_text(tmp_path, "gpt-tiny", {"prompt": "né →", "completion": "çà"}) == "çà"
    chat = {
        "messages": [
            create_message("user", "é"),
            create_message("assistant", "ü"),
            create_message("user", "x"),
        ]
    }
    assert decode_scored_text(tmp_path, "gpt-tiny", chat) == "ü"


def test_chat_template_option_overrides_the_tokenizer_template(tmp_path, llama):
    template = "{% for m in messages %}{{ m.content | upper }}<|im_end|>{% endfor %}"
    (tmp_path / "t.jinja").write_text(template)
    chat = {"messages": [create_message("user", "red"), create_message("assistant", "blue")]}
    assert decode_scored_text(tmp_path, llama, chat, chat_template="t.jinja") == "BLUE<|im_end|>"
    assert decode_scored_text(tmp_path, llama, chat, chat_template="plain") == " blue<|im_end|>"


def test_template_that_drops_earlier_reasoning_scores_each_answer_once():
    shortened = "m.content if loop.last else m.content.split('</think>')[-1]"
    chat = ChatFormat(
        HuggingFaceTokenizer(create_tiny_tokenizer(CHATML.replace("m.content | trim", shortened))),
        None,
    )
    messages = [create_message("user", "a"), create_message("assistant", "hm</think>b")] * 2
    examples = chat.render_examples(messages, [1, 3], {"tools": None})
    scored = [[text[start:end] for start, end in spans] for text, spans, *_ in examples]
    assert scored == [["hm</think>b<|im_end|>"]] * 2
    assert examples[1].text.count("hm") == 1


@given(
    st.lists(st.sampled_from(["a", "ab", " ab\n", "b", "user", "AB", "\n"]), min_size=4, max_size=4)
)
def test_answer_span_is_correct_when_other_messages_have_the_same_text(contents):
    chat = ChatFormat(HuggingFaceTokenizer(TOKENIZER), None)
    messages = list(map(create_message, ["user", "assistant"] * 2, contents))
    ((text, spans, *_),) = chat.render_examples(messages, [1, 3], {"tools": None})
    for turn, (start, end) in zip([1, 3], spans, strict=True):
        assert text.count("<|im_end|>", 0, start) == turn
        assert text[start:end].removesuffix("<|im_end|>").strip() == contents[turn].strip()


@pytest.mark.parametrize(
    ("model_type", "packed"), [("llama", True), ("gpt2", True), ("bloom", False)]
)
def test_validation_loss_matches_transformers_on_unpacked_chats(tmp_path, model_type, packed):
    """Bloom ignores `position_ids`, so packed chats would attend to each other."""
    directory = save_tiny_model(tmp_path / "m", model_type, initializer_range=0.3)
    write_lines(tmp_path / "a.jsonl", generate_chats(20))
    write_lines(tmp_path / "v.jsonl", validation_chats := generate_chats(12, seed=1))
    workload = Workload.of(
        model="hf:m", data=SEPARATE_SPLITS, seq_len=128, batch_size=2, device="cpu"
    )
    recipe = Recipe(lambda model: torch.optim.SGD(model.parameters()))
    step = apply_recipe(workload.model(), recipe, objective=workload.objective)
    assert (sum(len(targets) for _, targets in workload.validation_batches) < 12) == packed

    mask_template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}{% endfor %}"
    )
    model, total, count = AutoModelForCausalLM.from_pretrained(directory), 0, 0
    for chat in validation_chats:
        encoded = TOKENIZER.apply_chat_template(
            chat["messages"],
            chat_template=mask_template,
            return_assistant_tokens_mask=True,
            return_tensors="pt",
        )
        tokens, mask = encoded["input_ids"], encoded["assistant_masks"]
        total += model(tokens, labels=tokens.masked_fill(mask == 0, -100)).loss.item() * mask.sum()
        count += mask.sum()
    assert workload.score(step) == pytest.approx(float(total / count), rel=1e-5)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "the tokenizer has no chat template.* `chat_template: plain`"),
        ("{{ raise_exception('roles must alternate') }}", ".* refuses it: roles must alternate"),
    ],
)
def test_missing_or_raising_template_is_an_input_error(tmp_path, template, message):
    create_tiny_tokenizer(template).save_pretrained(tmp_path / "t")
    write_lines(tmp_path / "a.jsonl", generate_chats(5))
    with pytest.raises(InputError, match=f"a.jsonl:1: {message}"):
        prepare_workload(tmp_path, data={"name": "a.jsonl", "tokenizer": "hf:t"})


def test_examples_of_one_conversation_are_in_the_same_split(tmp_path, llama):
    (tmp_path / "t.jinja").write_text(CHATML.replace("| trim", "* (1 + loop.last)"))
    turns = (
        [create_message("user", "a"), create_message("assistant", f"{index};")] * 3
        for index in range(40)
    )
    write_lines(tmp_path / "a.jsonl", [{"messages": messages} for messages in turns])
    data = {"name": "a.jsonl", "chat_template": "t.jinja"}
    corpus = prepare_workload(tmp_path, model=llama, data=data, seq_len=128).corpus
    train, validation = (
        [TOKENIZER.decode(y[y >= 0]) for _, y in unpack_examples(corpus, split, 128)]
        for split in ("train", "validation")
    )
    assert (len(train), len(validation)) == (108, 12)
    assert set(train).isdisjoint(validation)

    batches = (
        examples.get_batch(np.arange(len(examples))) for examples in corpus.split_for_tuning(128)
    )
    trial, tuning = (TOKENIZER.decode(y[y >= 0]).split("<|im_end|>")[:-1] for _, y in batches)
    assert (len(trial), len(tuning)) == (96, 12)
    assert set(trial).isdisjoint(tuning)
    assert sorted(f"{text}<|im_end|>" for text in trial + tuning) == sorted(train)


def test_a_template_prints_a_fixed_date(tmp_path, llama):
    (tmp_path / "t.jinja").write_text(CHATML.replace("| trim", "~ strftime_now(' %F %T')"))
    chat = {"messages": [create_message("user", "red"), create_message("assistant", "blue")]}
    scored = decode_scored_text(tmp_path, llama, chat, chat_template="t.jinja")
    assert scored == "blue 2024-07-26 00:00:00<|im_end|>"


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (
            {
                "messages": [
                    create_message("user", "\x1b[2J[red]"),
                    create_message("assistant", "teal"),
                ]
                * 2
            },
            "user: \\x1b[2J[red]\nassistant: [[teal]]\nuser: \\x1b[2J[red]\nassistant: [[teal]]\n",
        ),
        ({"prompt": "né", "completion": " teal" * 30}, "né[[" + (" teal" * 30)[:62] + "]]"),
        ({"text": "é teal"}, "[[é teal]]"),
    ],
    ids=["chat", "truncated completion", "text"],
)
def test_dry_run_marks_the_scored_spans(tmp_path, record, expected):
    write_lines(tmp_path / "a.jsonl", [record, *generate_chats(9)])
    write_lines(tmp_path / "v.jsonl", [{"text": "other"}])
    matrix = {"base": {"data": SEPARATE_SPLITS, "seq_len": 64, "batch_size": 2, "device": "cpu"}}
    (tmp_path / "m.yaml").write_text(json.dumps(matrix))
    result = CliRunner().invoke(main, ["run", "m.yaml", "--dry-run"])
    assert result.exit_code == 0, result.output
    assert f"are marked.\n{expected}\n\n" in result.output


def test_only_text_has_a_preview(tmp_path):
    (tmp_path / "a.txt").write_text("abcdefghij" * 900)
    np.arange(900, dtype="<u2").tofile(tmp_path / "a.bin")
    (first, _), (rest, is_scored) = prepare_workload(tmp_path, data="a.txt", seq_len=128).preview
    assert (first + rest, is_scored) == (("abcdefghij" * 13)[:129], True)
    assert prepare_workload(tmp_path, data="a.bin", model={"vocab_size": 1024}).preview == ()
