"""A stored result is reused exactly as long as the code that it measured is unchanged."""

import shutil

import pytest

MATRIX = "matrix: {optimizer: [adamw, {name: src/plugin.py:make, table: table.bin}]}"
FILES = {
    "src/plugin.py": """
        import importlib, pathlib, torch
        from helpers import scale

        def make(params, lr=0.1, table=None):
            importlib.import_module("by_" + "name")
            exec(pathlib.Path("config.py").read_text())
            with open("calls.log", "a") as log:
                log.write("called")
            return torch.optim.SGD(params, lr=lr * scale.FACTOR)

        def not_called_yet():
            from helpers.late import value
        """,
    "src/helpers/__init__.py": "",
    "src/helpers/scale.py": "FACTOR = 1\ndef f():\n    from . import deep",
    "src/helpers/deep.py": "",
    "src/helpers/late.py": "value = 1",
    "src/by_name.py": "",
    "src/unused.py": "",
    "config.py": "",
    "table.bin": "",
}


def list_new_runs(project, matrix=MATRIX):
    before = project.load_records()
    project.run_and_read_rows(matrix)
    added = (record for name, record in project.load_records().items() if name not in before)
    return [record["settings"]["optimizer"]["name"] for record in added]


def append_newline(path):
    path.write_text(path.read_text() + "\n")


@pytest.mark.slow
def test_only_edits_to_used_files_repeat_plugin_runs(project):
    for name, text in FILES.items():
        project.write(name, text)
    assert len(list_new_runs(project)) == 2
    append_newline(project.directory / "src/unused.py")
    assert list_new_runs(project) == []
    for name in FILES.keys() - {"src/unused.py"}:
        append_newline(project.directory / name)
        assert list_new_runs(project) == ["src/plugin.py:make"], name

    project.directory = shutil.copytree(project.directory, project.directory.with_name("moved"))
    assert list_new_runs(project) == []


def test_edit_within_the_same_second_takes_effect(project):
    source = "import torch\ndef make(params): return torch.optim.SGD(params, lr={})"
    for lr in ("0.1", "0.2"):
        project.write("plugin.py", source.format(lr))
        assert project.run_and_read_rows("matrix: {optimizer: plugin.py:make}")[0]["lr"] == lr


@pytest.mark.parametrize("edited", ["fancy/rules.py", "other-1.dist-info/METADATA"])
@pytest.mark.slow
def test_change_in_installed_package_repeats_runs(project, edited):
    installed = {
        "fancy/__init__.py": "from fancy.rules import Rule",
        "fancy/rules.py": "from torch.optim import SGD as Rule\nVersion: 1",
        "other.py": "",
        "other-1.dist-info/METADATA": "Name: other\nVersion: 1",
    }
    for name, text in installed.items():
        project.write(f"site-packages/{name}", text)
    if edited.startswith("fancy"):
        project.directory /= "site-packages"  # the matrix's directory is searched first
        matrix, file = "matrix: {optimizer: fancy:Rule}", project.directory / edited
    else:
        project.write(
            "plugin.py",
            "import sys; sys.path.append('site-packages'); import other\nfrom torch.optim import *",
        )
        matrix, file = (
            "matrix: {optimizer: plugin.py:SGD}",
            project.directory / "site-packages" / edited,
        )
    assert [len(list_new_runs(project, matrix)) for _ in range(2)] == [1, 0]
    file.write_text(file.read_text().replace("Version: 1", "Version: 2"))
    assert len(list_new_runs(project, matrix)) == 1


def test_edit_during_sweep_stores_no_record(project):
    project.write(
        "plugin.py",
        """
        def step(model, optimizer, batch, calls=[]):
            calls.append(1)
            if len(calls) == 5:
                with open(__file__, "a") as source:
                    source.write("# edited")
            return 1.0
        """,
    )
    result = project.run("matrix: {step: plugin.py:step}")
    assert result.exit_code == 3
    assert "plugin.py changed during the sweep" in result.output
    assert not project.load_records()
