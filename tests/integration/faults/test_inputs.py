"""An input file gives the same result as the clean file, or exit code 2 and a one-line error."""

import json
import os
import re
from dataclasses import replace
from functools import cache

import pytest

from nexus_bench.spec.matrix import load_matrix
from tests.integration.faults import data_files, matrices
from tests.support.cli import read_csv, run_cli, start_cli

# The vocabulary covers any text that is read as uint16, so a misread file is not rejected by
# chance.
BASE_SETTINGS = {"model": {"layers": 1, "width": 8, "vocab_size": 2**15 + 2**14}, "device": "cpu"}
BASE_SETTINGS |= {"steps": 2, "batch_size": 2, "seq_len": 64, "eval_interval": 2}


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if callable(content):
        content(path)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_data_matrix(case, directory):
    for name, content in case.files.items():
        write_file(directory / name, content)
    tree = {"base": BASE_SETTINGS | {"data": case.data}, "measure": "convergence", "seeds": 1}
    return write_file(directory / "m.yaml", json.dumps(tree))


def run_matrix(matrix):
    result = run_cli("run", matrix, "--out", matrix.parent / "out")
    assert result.exit_code == 0, result.output
    return matrix.parent / "out"


def has_no_pending_runs(output_directory, matrix):
    """Return whether `matrix` reuses every run in `output_directory`, and so has its results."""
    result = run_cli("run", matrix, "--out", output_directory, "--dry-run")
    assert (result.exit_code, result.stderr) == (0, "")
    return " 0 runs to do" in result.stdout


def assert_rejected(matrix, cause):
    result = run_cli("run", matrix, "--out", matrix.parent / "out")
    assert result.exit_code == 2, result.output
    assert re.search(cause, result.stderr), result.stderr
    assert len(result.output.splitlines()) == 1
    assert not list(matrix.parent.glob("out/[!.]*"))


@pytest.fixture(scope="module")
def clean_matrix(tmp_path_factory):
    matrix = write_file(tmp_path_factory.mktemp("clean") / "m.yaml", matrices.CLEAN)
    return load_matrix(matrix), run_matrix(matrix)


@pytest.fixture(scope="module")
def clean_data(tmp_path_factory):
    return cache(
        lambda kind: run_matrix(
            write_data_matrix(data_files.CLEAN[kind], tmp_path_factory.mktemp(kind))
        )
    )


@pytest.mark.faults
@pytest.mark.filterwarnings("error::ruamel.yaml.error.ReusedAnchorWarning")
@pytest.mark.parametrize("name", matrices.EQUIVALENT)
def test_equivalent_matrix_reuses_all_runs(tmp_path, clean_matrix, name):
    (expected, output_directory), matrix = (
        clean_matrix,
        write_file(tmp_path / "m.yaml", matrices.EQUIVALENT[name]),
    )
    assert has_no_pending_runs(output_directory, matrix)
    # A default that is written out is an explicit key.
    loaded = replace(load_matrix(matrix), explicit_keys=expected.explicit_keys)
    assert loaded == replace(expected, directory=tmp_path)


@pytest.mark.faults
def test_label_is_escaped_on_an_ascii_terminal(tmp_path):
    matrix = write_file(tmp_path / "m.yaml", "base: {optimizer: {label: café}}")
    command = start_cli("run", matrix, "--dry-run", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert ("caf\\xe9" in command.communicate()[0], command.returncode) == (True, 0)


@pytest.mark.parametrize("name", matrices.REJECTED)
def test_malformed_matrix_is_rejected(tmp_path, name):
    text, cause = matrices.REJECTED[name]
    assert_rejected(write_file(tmp_path / "m.yaml", text), cause)


@pytest.mark.faults
@pytest.mark.parametrize(
    ("kind", "name"),
    [(kind, name) for kind, cases in data_files.EQUIVALENT.items() for name in cases],
)
def test_equivalent_data_gives_the_same_loss(tmp_path, clean_data, kind, name):
    matrix = write_data_matrix(data_files.EQUIVALENT[kind][name], tmp_path)
    if not has_no_pending_runs(clean_data(kind), matrix):
        (actual,), (clean,) = (
            read_csv(o / "results.csv") for o in (run_matrix(matrix), clean_data(kind))
        )
        assert float(actual["val_loss"]) == float(clean["val_loss"])


@pytest.mark.faults
@pytest.mark.parametrize("name", data_files.REJECTED)
def test_malformed_data_is_rejected(tmp_path, name):
    case, cause = data_files.REJECTED[name]
    assert_rejected(write_data_matrix(case, tmp_path), cause)
