"""Commands replace and delete only the files that Nexus wrote."""

import os
import shutil
from pathlib import Path

import pytest

from nexus_bench.records.ownership import COMPARISON_OUTPUTS, MARKER, RUN_OUTPUTS
from nexus_bench.workloads.cache import get_or_create_entry
from tests.support.cli import run_cli, write_matrix

USER_TEXT = "Written by the user, about nexus-bench run"


@pytest.fixture(autouse=True)
def _skip_figures(monkeypatch):
    monkeypatch.setattr("nexus_bench.report.exporters.files.render_figures", lambda study: [])


@pytest.fixture
def matrix(tmp_path):
    return write_matrix(tmp_path, "measure: memory\nseeds: 1")


@pytest.fixture
def results(matrix, tmp_path):
    assert run_cli("run", matrix, "--out", tmp_path / "results").exit_code == 0
    return tmp_path / "results"


def write_user_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(USER_TEXT)
    return [directory / name for name in names]


def assert_unchanged(paths):
    assert [path.read_text() for path in paths] == [USER_TEXT] * len(paths)


@pytest.mark.parametrize("command", ["run", "estimate"])
@pytest.mark.parametrize("name", [*RUN_OUTPUTS, "records/run-20240102.json"])
def test_directory_with_user_file_of_output_name_is_rejected(matrix, command, name):
    directory = matrix.parent / "user"
    paths = write_user_files(directory, "records/run-20240101.json", name)
    before = sorted(directory.rglob("*"))
    assert run_cli(command, matrix, "--out", directory).exit_code == 2
    assert sorted(directory.rglob("*")) == before
    assert_unchanged(paths)


def test_owning_one_output_does_not_allow_overwriting_others(matrix, results, tmp_path):
    directory = tmp_path / "user"
    kept = write_user_files(directory, ".checkpoints-old/model.pt", ".lock", "logs/train.log")
    assert run_cli("compare", results, results, "--out", directory).exit_code == 0
    (table,) = write_user_files(directory, "results.csv")
    for command in (("run", matrix), ("report", results)):
        result = run_cli(*command, "--out", directory)
        assert (result.exit_code, "results.csv: would be overwritten" in result.output) == (2, True)
    assert_unchanged([table])

    table.unlink()
    assert run_cli("run", matrix, "--out", directory).exit_code == 0
    assert_unchanged(kept)


@pytest.mark.parametrize("has_output_list", [True, False])
def test_files_added_to_output_directory_are_kept(matrix, results, has_output_list):
    if not has_output_list:
        (results / MARKER).write_text("")
    paths = write_user_files(results, "records/run-20240101.json", *COMPARISON_OUTPUTS)
    assert run_cli("run", matrix, "--out", results).stderr == "No run was missing.\n"
    assert run_cli("compare", results, results).exit_code == 2
    assert_unchanged(paths)


def test_user_file_with_figure_name_is_not_deleted(results):
    paths = write_user_files(results, "figures/throughput.svg")
    assert run_cli("report", results).exit_code == 0
    assert_unchanged(paths)


def test_directories_without_an_output_list_are_recognized(matrix, results, tmp_path):
    commands = [("report", results), ("compare", results, results)]
    for _ in range(2):
        for index, command in enumerate(commands):
            assert run_cli(*command, "--out", tmp_path / str(index)).exit_code == 0
            (tmp_path / str(index) / MARKER).write_text("")

    published = shutil.copytree(Path(__file__).parents[3] / "reports/scale", tmp_path / "scale")
    assert run_cli("run", matrix, "--out", published).exit_code == 0


def test_cache_eviction_keeps_a_users_directory_with_a_hexadecimal_name(tmp_path, monkeypatch):
    monkeypatch.setenv("NEXUS_BENCH_CACHE", str(tmp_path))
    paths = write_user_files(tmp_path, "tokens/2024010120240102/train.bin")
    os.utime(paths[0].parent, (0, 0))
    get_or_create_entry(f"tokens/{'a' * 20}", lambda directory: None)
    assert_unchanged(paths)
