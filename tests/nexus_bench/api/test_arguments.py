"""A matrix and overrides that are Python objects."""

import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nexus_bench import InputError, optimize_recipe, run_matrix
from nexus_bench.spec.builtin_matrices import list_builtin_matrices
from nexus_bench.spec.python_values import format_overrides
from nexus_bench.spec.sources import load_source
from nexus_bench.spec.yaml_parser import parse_yaml, read_document

SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats(allow_nan=False)
FRAGMENTS = ["null", "1e-3", "no", "a", *" :,#'\"[]{}\\\n\t\x00é😀"]
TEXT = st.lists(st.sampled_from(FRAGMENTS), max_size=3).map("".join)
VALUES = st.recursive(
    SCALARS | TEXT,
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.sampled_from("ab"), values),
    max_leaves=5,
)
CYCLE = {}
CYCLE["base"] = CYCLE


def build_in_notebook():
    """Stands for a function that a notebook cell defines."""


build_in_notebook.__module__ = "__main__"


def test_dict_gives_the_matrix_of_its_yaml():
    document = read_document(list_builtin_matrices()["quickstart"], "").to_python()
    assert load_source(document) == load_source("quickstart")


def test_arrays_ranges_paths_and_importable_callables_are_accepted(tmp_path):
    (tmp_path / "notes.txt").write_text("text")
    optimizer = {"name": torch.optim.SGD, "lr": {"sweep": np.logspace(-2, -1, 2)}}
    base = {"steps": np.int64(7), "data": tmp_path / "notes.txt"}
    matrix = load_source(
        {"base": base, "matrix": {"optimizer": (optimizer,)}, "seeds": range(4, 6)}
    )
    settings = [cell.settings for cell in matrix.cells]
    assert [(s.steps, s.optimizer.name, s.optimizer.lr) for s in settings] == [
        (7, "torch.optim.sgd:SGD", pytest.approx(lr)) for lr in (0.01, 0.1)
    ]
    assert matrix.seeds == [4, 5]


@given(VALUES)
def test_override_keeps_its_value_and_type(value):
    (assignment,) = format_overrides({"model.option": value})
    key, _, text = assignment.partition("=")
    assert (key, repr(parse_yaml(text.encode(), "").to_python())) == ("model.option", repr(value))


@pytest.mark.parametrize("function", [run_matrix, optimize_recipe])
@pytest.mark.parametrize(
    ("matrix", "options", "expected"),
    [
        ({"matrix": {"optimizer": ["adamw", "lionn"]}}, {}, 'matrix["matrix"]["optimizer"][1]: '),
        ({"steps": 5}, {}, "Put it under `base`"),
        ({"base": {"model": torch.nn.Linear(1, 1)}}, {}, "a value of type Linear cannot be sent"),
        ({"base": {"optimizer": partial(torch.optim.SGD)}}, {}, "a value of type partial"),
        ({"base": {"model": {"name": "a:b", "loss": torch.nn.L1Loss}}}, {}, "cannot be sent"),
        ({"base": {"model": build_in_notebook}}, {}, "%%writefile"),
        ({"base": {"model": "__main__:build"}}, {}, "%%writefile"),
        ({}, {"overrides": {"loss": lambda model, batch: 0}}, "<lambda> cannot be imported"),
        ({"seeds": range(10**9)}, {}, "at most 10,000 values"),
        ({"base": {"steps": 10**5000}}, {}, "less than 2^64"),
        (CYCLE, {}, "contains itself"),
        (["quickstart"], {}, "matrix has type list"),
        (Path("missing.yaml"), {}, "missing.yaml: no such file"),
        ("quickstart", {"overrides": "steps=5"}, "Give a dict"),
        ("quickstart", {"overrides": {"step_count": 5}}, '"step_count" is neither'),
        ("quickstart", {"executor": "rey"}, 'Did you mean "ray"?'),
        ("quickstart", {"time_limit_s": "8m"}, "a positive number of seconds"),
        ("quickstart", {"time_limit_s": 0}, "a positive number of seconds"),
        ("quickstart", {"budget": 80}, "give a unit"),
    ],
)
def test_bad_input_raises_and_writes_nothing(function, matrix, options, expected, tmp_path):
    with pytest.raises(InputError, match=re.escape(expected)):
        function(matrix, output_directory=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
