"""`steps`, `tokens` and `epochs`: their notation, their precedence and their conflicts."""

import pytest

from nexus_bench.errors import InputError
from nexus_bench.records.scale import serialize_recipe


def list_lengths(matrix):
    return [(cell.settings.steps, cell.settings.tokens) for cell in matrix.cells]


@pytest.mark.parametrize(
    "text", ["2M", "2m", "2e6", "2.0e+6", "2_000_000", "2000000", "2000k", "0.002B", "2 M"]
)
def test_token_count_notations_are_equivalent(load, text):
    assert list_lengths(load(f"base: {{tokens: {text}}}")) == [(1953, 2_000_000)]
    assert list_lengths(load("name: x", f"tokens={text}")) == [(1953, 2_000_000)]


def test_tokens_determine_the_steps_of_each_batch_size(load):
    matrix = load("base: {tokens: 64k, seq_len: 10}\nmatrix: {batch_size: [8, 64, 100]}")
    assert [cell.settings.steps for cell in matrix.cells] == [800, 100, 64]


@pytest.mark.parametrize(
    ("text", "overrides", "expected"),
    [
        ("base: {steps: 5}\nmatrix: {tokens: [2048, 4096]}", [], [(2, 2048), (4, 4096)]),
        ("base: {tokens: 2048}\nmatrix: {steps: [7]}", [], [(7, None)]),
        ("base: {tokens: 2048}\ninclude: [{steps: 7}]", [], [(2, 2048), (7, None)]),
        ("base: {steps: 7}\ninclude: [{tokens: 2048}]", [], [(7, None), (2, 2048)]),
        ("base: {epochs: 1}", ["tokens=2048"], [(2, 2048)]),
        ("matrix: {tokens: [1M, 2M]}\ninclude: [{epochs: 3}]", ["steps=7"], [(7, None)]),
        ("matrix: {tokens: [1M, 2M]}\nbaseline: {tokens: 1M}", ["steps=7"], [(7, None)]),
    ],
)
def test_a_more_specific_level_replaces_the_length(load, text, overrides, expected):
    matrix = load(text, *overrides)
    assert list_lengths(matrix) == expected
    assert all(cell.settings.epochs is None for cell in matrix.cells)


@pytest.mark.parametrize(
    ("text", "overrides", "expected"),
    [
        ("base:\n  steps: 5\n  tokens: 1M", [], "m.yaml:3: base has both steps and tokens"),
        ("matrix:\n  epochs: [1]\n  steps: [5]", [], "m.yaml:3: matrix has both epochs and steps"),
        ("include:\n- tokens: 1M\n  epochs: 1", [], "m.yaml:3: include has both tokens and epochs"),
        ("name: x", ["steps=5", "tokens=1M"], "--set has both steps and tokens"),
        ("base:\n  tokens: 2MB", [], "m.yaml:2: .* write a count, such as 500k"),
        ("base:\n  tokens: 0", [], "m.yaml:2: .* greater than 0"),
        ("base:\n  tokens: 1.5", [], "m.yaml:2: .* integer"),
        ("base:\n  tokens: 1e99", [], "m.yaml:2: tokens"),
        ("base:\n  tokens: none", [], "m.yaml:2: .* remove the key"),
        ("base:\n  epochs: -1\nmatrix: {steps: [5]}", [], "m.yaml:2: .* greater than 0"),
    ],
)
def test_invalid_length_is_an_error_with_its_line(load, text, overrides, expected):
    with pytest.raises(InputError, match=expected):
        load(text, *overrides)


def test_labels_show_only_the_length_in_use(load):
    matrix = load("matrix: {tokens: [500k, 1.5M, 1048576]}\ninclude: [{epochs: 0.5}]")
    labels = ["tokens=500k", "tokens=1.5M", "tokens=1048576", "epochs=0.5"]
    assert [cell.label for cell in matrix.cells] == labels


def test_stored_settings_omit_unused_lengths(load):
    by_steps, by_tokens = load("base: {steps: 2}\ninclude: [{tokens: 2048}]").cells
    assert not {"tokens", "epochs"} & by_steps.settings.to_dict().keys()
    assert by_tokens.settings.to_dict() == by_steps.settings.to_dict() | {"tokens": 2048}


def test_scales_sort_by_model_then_tokens_and_share_a_recipe(load):
    cells = load("matrix: {tokens: [8M, 2M], model: [gpt-small, gpt-tiny]}").cells
    assert [cell.label for cell in sorted(cells, key=lambda cell: cell.settings.scale)] == [
        f"tokens={tokens} / {model}"
        for model in ("gpt-tiny", "gpt-small")
        for tokens in ("2M", "8M")
    ]
    assert len({serialize_recipe(cell.settings.to_dict()) for cell in cells}) == 1
