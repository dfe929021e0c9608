"""How a matrix refers to plug-ins. These tests never import the plug-ins."""

import json
import pickle

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nexus_bench.errors import InputError
from nexus_bench.runner.provenance import format_command
from nexus_bench.spec.compatibility import get_skip_reason
from nexus_bench.spec.matrix import load_matrix
from nexus_bench.spec.schema import build_matrix_schema
from nexus_bench.spec.yaml_parser import read_document
from nexus_bench.techniques.plugin_types import OptimizerPlugin


@pytest.fixture
def load(project):
    project.write("mine.py", "raise AssertionError('reading a matrix ran its code')")
    return lambda text, *overrides: load_matrix(project.write("m.yaml", text), overrides, "m.yaml")


def get_labels(matrix):
    return [cell.label for cell in matrix.cells]


def test_plugin_options_can_be_swept_labeled_and_selected(load, project):
    matrix = load("""
        matrix:
          optimizer:
            - adamw
            - {name: torch.optim:SGD, momentum: {sweep: [0, 0.9, 0.99]}, nesterov: false}
            - {name: mine.py:make, betas: [0.8, 0.9], shape: {kind: Cosine}, label: ours}
            - mine.py:make
            - {name: mine.py:make, reduction: none, mask: None}
        exclude: {optimizer: {momentum: 0.99}}
        baseline: {optimizer: {name: mine.py:make, betas: [0.8, 0.9]}}
        """)
    assert get_labels(matrix) == [
        "adamw",
        "torch.optim:SGD momentum=0",
        "torch.optim:SGD momentum=0.9",
        "ours",
        "mine.py:make",
        "mine.py:make reduction=none mask=none",
    ]
    assert {cell.baseline for cell in matrix.cells} == {"ours"}
    assert [cell.settings.optimizer.model_extra for cell in matrix.cells[3:]] == [
        {"betas": [0.8, 0.9], "shape": {"kind": "Cosine"}},
        {},
        {"reduction": "none", "mask": None},
    ]
    document = read_document(project.directory / "m.yaml", "m.yaml").to_python()
    jsonschema.validate(document, json.loads(json.dumps(build_matrix_schema())))


def test_overrides_claims_and_search_space_apply_to_plugin(load):
    matrix = load(
        """
        matrix: {optimizer: [adamw, mine.py:make]}
        tune: {trials: 6, space: {gamma: [1, 2]}}
        claims:
          - {id: c, metric: val_loss, kind: better, baseline: {optimizer: mine.py:make},
             cell: {optimizer: {gamma: 3}}}
        """,
        "optimizer.weight_decay=0",
    )
    built_in, custom, claimed = (cell.settings for cell in matrix.cells)
    assert claimed.optimizer.model_extra == {"weight_decay": 0, "gamma": 3}
    spaces = [matrix.tuning.get_space(settings) for settings in (built_in, custom, claimed)]
    assert [space.choices for space in spaces] == [{}, {"optimizer.gamma": [1, 2]}, {}]


def test_records_contain_no_absolute_path(load, project, tmp_path):
    (tmp_path / "far.py").touch()
    (cell,) = load(f"""
        base:
          step: {project.directory}/mine.py:step
          optimizer: {{name: {tmp_path}/far.py:make, files: [{tmp_path}/a/b.json, ~/c]}}
        """).cells
    stored = cell.settings.to_dict()
    assert stored["step"]["name"] == "mine.py:step"
    assert (stored["optimizer"]["name"], stored["optimizer"]["files"]) == (
        "far.py:make",
        ["b.json", "c"],
    )
    assert cell.settings.optimizer.get_arguments()["files"][0] == f"{tmp_path}/a/b.json"
    overrides = ["step=/home/a b/t.py:f", "model=[hf:/x/y/m, hf:org/m]", "data=~/c.txt"]
    assert format_command("run", "/x/m.yaml", overrides) == (
        "nexus-bench run m.yaml --set step=t.py:f --set 'model=[hf:m, hf:org/m]' --set data=c.txt"
    )


def test_records_contain_no_user_name(load, monkeypatch):
    monkeypatch.setenv("HOME", "/home/kim")
    paths = ["~/", "/home/kim", "file:///home/kim/a", "--at=/home/kim", "my/home/kim"]
    (cell,) = load(f"base: {{step: {{name: mine.py:step, paths: {paths}}}}}").cells
    stored_paths = cell.settings.to_dict()["step"]["paths"]
    assert stored_paths == ["~", "~", "file://~/a", "--at=~", "my/home/kim"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("base: {optimizer: mien.py:make}", 'there is no file .*mien.py.*Did you mean "mine.py"'),
        ("base: {optimizer: mine.py}", "names no callable. Write file.py:callable"),
        ("base: {optimizer: {mine.py:make: {a: 1}}}", "{name: mine.py:make, option: value}"),
        ("base: {optimizer: {name: mine.py:make, lr: -1}}", "lr in .* greater than 0"),
        ("base: {schedule: mine.py:make}", "is unknown"),
        ("base: {step: train}", "Choose from: nexus, file.py:callable"),
        ("base: {step: {name: mine.py:f, at: {sweep: [/a/x, /b/x]}}}", "relative to the matrix"),
    ],
)
def test_invalid_plugin_reference_reports_its_line(load, text, expected):
    with pytest.raises(InputError, match=f"^m.yaml:1: .*{expected}"):
        load(text)


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("precision: fp16", "fp16's loss scaling"),
        ("accumulation: 2", "accumulation"),
        ("clip: 1", "clipping"),
        ("zero_grad: in_place", "zero_grad"),
        ("optimizer: sophia", "Sophia's Hessian pass"),
        ("precision: bf16, checkpointing: all, parallelism: fsdp2", None),
    ],
)
def test_custom_step_skips_features_of_library_step(load, setting, reason):
    (cell,) = load(f"base: {{step: mine.py:step, device: cpu, {setting}}}").cells
    expected = reason and f"{reason} is part of the library's step, which mine.py:step replaces"
    assert get_skip_reason(cell.settings, ()) == expected


def test_cells_with_different_losses_use_task_score(load):
    (single,) = load("base: {loss: mine.py:f}").cells
    _, compared = load("matrix: {loss: [cross_entropy, mine.py:f]}").cells
    assert (single.settings.loss.score, compared.settings.loss.score) == ("itself", "task")


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@given(value=VALUES)
def test_any_option_survives_pickling_and_json(tmp_path_factory, value):
    cls = OptimizerPlugin.create_subclass("a.b:c", tmp_path_factory.getbasetemp())
    plugin = cls.model_validate({"option": value}).with_attributes(code_digest="1")
    restored = pickle.loads(pickle.dumps(plugin))
    assert {plugin: 1}[restored] == 1
    assert (restored.code_digest, restored.get_arguments()["option"]) == ("1", value)
    json.dumps(restored.model_dump(mode="json"), allow_nan=False)
