"""Every invalid matrix gets an error with the line, the cause and a remedy."""

import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nexus_bench.errors import InputError
from nexus_bench.spec.matrix import TOP_LEVEL_KEYS, load_matrix
from nexus_bench.spec.settings import Settings

ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]\n" for n in range(1, 30)
)
MERGE_BOMB = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n}: &a{n} {{<<: [*a{n - 1}, *a{n - 1}]}}\n" for n in range(1, 60)
)
HUNDRED = list(range(1, 101))
CLAIM = "claims:\n  - id: c\n    kind: better\n"


@pytest.mark.parametrize(
    ("text", "line", "expected"),
    [
        ("name: x\nmatrx: {}", 2, 'no key "matrx". Did you mean "matrix"?'),
        ("steps: 5", 1, "Put it under `base`"),
        ("base:\n  stps: 5", 2, 'Did you mean "steps"?'),
        ("base:\n  lr: 0.1", 2, "`optimizer: {name: adamw, lr: ...}`"),
        (
            "matrix:\n  optimizer:\n  - adamw\n  - lionn",
            4,
            '"lionn" is unknown. Did you mean "lion"?',
        ),
        ("base:\n  optimizer:\n    name: lion\n    beta: 1", 4, 'Did you mean "betas"?'),
        ("base:\n  optimizer: {betas: 0.9}", 2, "a list of two"),
        ("base:\n  optimizer: {lion: {lr: 1}}", 2, "{name: lion, option: value}"),
        ("base:\n  optimizer: {lr: .nan}", 2, "finite"),
        ("base:\n  optimizer: {lr: -1}\nmatrix: {optimizer: lion}", 2, "greater than 0"),
        ("base:\n  optimizer: [adamw, lion]", 2, "under `matrix`"),
        ("base:\n  optimizer:", 2, "must be a name, not nothing"),
        ("base:\n  steps: many", 2, 'cannot be "many"'),
        ("base:\n  steps: true", 2, "true and false"),
        ("base:\n  steps: 2.5", 2, "integer"),
        ("base:\n  device: cudaa", 2, 'Did you mean "cuda"?'),
        ("base:\n  model: {width: 30, heads: 4}", 2, "multiple of twice the 4 heads"),
        ("base:\n  parallelism: {name: ddp, ranks: 3, ranks_per_node: 2}", 2, "must divide"),
        ("base:\n  parallelism: {ranks: 2}", 2, "ddp"),
        ("matrix:\n  optimizer: []", 2, "is empty"),
        ("matrix:\n  optimizer:", 2, "is empty"),
        ("matrix:\n  optimizer: {lr: {sweep: []}}", 2, "is empty"),
        ("matrix: [adamw]", 1, "must be a mapping"),
        ("base:\n  steps: 1\n  steps: 2", 3, 'duplicate key "steps", first on line 2'),
        ("name: x\nexclude:\n  - {optimizer: lion}", 3, "No cell has optimizer lion"),
        ("name: x\nexclude:\n  - {optimizer: adamw}", 2, "removes every cell"),
        ("name: x\nexclude:\n  - {optimizer: {rate: 1}}", 3, 'option "rate"'),
        ("name: x\nbaseline: {precision: bf16}", 2, "matches no cell"),
        ("name: x\nseeds: 0", 2, "seeds"),
        ("seeds:\n- 1\n- -2", 3, "greater than or equal to 0"),
        ("measure: [memry]", 1, 'Did you mean "memory"?'),
        ("tune: {trials: 2}", 1, "greater than or equal to 3"),
        ("tune:\n  space: {weight_decy: [0]}", 2, "optimizer.weight_decay"),
        ("tune:\n  space:\n    weight_decay: [-1]", 3, "greater than or equal to 0"),
        ("tune: {trials: 3, space: {weight_decay: [0, 0.1]}}", 1, "needs 4 trials"),
        ("gate: {tim: 1}", 1, 'Did you mean "time"?'),
        ("claims: [lion-stat]", 1, 'Did you mean "lion-state"?'),
        ("claims: [lion-state, lion-state]", 1, "twice"),
        (CLAIM + "    cell: {steps: 1}\n    metric: peak_byte", 5, 'Did you mean "peak_bytes"?'),
        (CLAIM + "    metric: step_s\n    cell: lion", 5, "matches no cell"),
        (CLAIM + "    metric: step_s\n    cell: {optimizer: adamw}", 2, "with itself"),
        (CLAIM + "    metric: step_s", 2, "needs a `cell`"),
        (
            "claims: lion-state\nmatrix: {optimizer: [adamw, lion]}\nexclude: {optimizer: lion}",
            1,
            "`exclude` removes",
        ),
        ("base:\n\tsteps: 1", 2, "not valid YAML"),
        ("name: x\nmatrix: {optimizer: [adamw}", 2, "not valid YAML"),
        ("name: !!python/object/apply:os.getcwd x", 1, "not valid YAML"),
        ("# nothing", 1, "nexus-bench init"),
        (b"name: caf\xe9", 1, "UTF-8"),
        ("base: &a {steps: *a}", 1, "contains itself"),
        ("base: " + "[" * 50 + "]" * 50, 1, "nested"),
        ("seeds:\n" + "- 1\n" * 10_001, 2, "at most 10,000"),
        (ALIAS_BOMB, 7, "aliases expand"),
        (MERGE_BOMB, 18, "aliases expand"),
        (f"matrix: {{steps: {HUNDRED}, seq_len: {HUNDRED}, clip: [1, 2]}}", 1, "20,000 cells"),
        (f"include: {{steps: {HUNDRED}, seq_len: {HUNDRED}, clip: {HUNDRED}}}", 1, "10,000 cells"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_matrix_reports_line_and_cause(load, text, line, expected):
    with pytest.raises(InputError) as raised:
        load(text)
    assert str(raised.value).startswith(f"m.yaml:{line}: ")
    assert expected in str(raised.value)


@pytest.mark.parametrize("scalar", ["a\tb", '"a\tb"', "'a\tb'", "|-\n  a\tb"])
def test_tabs_separate_tokens_and_are_preserved_in_strings(load, scalar):
    matrix = load(f"seeds:\t2\t# two\n\t\nname:\t{scalar}\n")
    assert (matrix.name, matrix.seeds) == ("a\tb", [0, 1])


def test_file_over_size_limit_is_not_parsed(load):
    with pytest.raises(InputError, match="larger than 1 MB"):
        load("[" * 1_000_001)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("steps", "KEY=VALUE"),
        ("seeds=", "KEY=VALUE"),
        ("seeds=''", "integer"),
        ("step=5", 'Did you mean "steps"?'),
        ("steps=x", "integer"),
        ("steps.x=1", "not an option"),
        ("lr=1", "It is an option"),
        ("optimizer.beta=1", 'Did you mean "betas"?'),
        ("optimizer=[a", "not valid YAML"),
    ],
)
def test_invalid_override_reports_assignment_and_cause(load, override, expected):
    with pytest.raises(InputError) as raised:
        load("name: x", override)
    assert str(raised.value).startswith(f"--set {override}: ")
    assert expected in str(raised.value)


def test_override_relaxes_only_selectors_on_changed_setting(load):
    with pytest.raises(InputError, match="No cell has steps 9"):
        load("exclude: {optimizer: lion, steps: 9}", "optimizer.lr=1e-3")


KEYS = st.sampled_from(
    [*Settings.model_fields, "name", "label", "sweep", "lr", "ranks", "space", "trials", "cell"]
)
VALUES = st.recursive(
    st.sampled_from([None, True, 0, 2, -1, 0.5, "", "lion", "ddp", "bf16", "lion-state"]),
    lambda values: st.lists(values, max_size=2) | st.dictionaries(KEYS, values, max_size=2),
    max_leaves=5,
)


@settings(max_examples=400)
@given(
    st.dictionaries(st.sampled_from(TOP_LEVEL_KEYS), VALUES, min_size=1, max_size=2), KEYS, VALUES
)
def test_any_document_is_a_matrix_or_an_input_error(tmp_path_factory, document, key, value):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    path.write_text(json.dumps(document))
    for overrides in ([], [f"{key}={json.dumps(value)}"]):
        with contextlib.suppress(InputError):
            cells = load_matrix(path, overrides).cells
            assert len({cell.label for cell in cells}) == len({cell.settings for cell in cells}) > 0


@pytest.mark.parametrize(
    ("keys", "run_count"),
    [
        ("seeds: 1000", "1,007,000"),
        ("rounds: 1000", "1,005,000"),
        ("seeds: 30\nmeasure: [time_to_target]\ntune: {trials: 16}", "201,000"),
    ],
)
def test_too_many_runs_are_rejected(load, keys, run_count):
    with pytest.raises(InputError, match=f"up to {run_count} runs, and the limit is 200,000"):
        load(f"matrix: {{steps: {list(range(1, 1001))}}}\n{keys}")
