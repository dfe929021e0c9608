"""`--against` runs each revision's code, or rejects the command."""

import os
from importlib.machinery import EXTENSION_SUFFIXES
from xml.etree import ElementTree

import pytest

from nexus_bench.errors import InputError
from nexus_bench.harness.preflight.results import CodeDependencies
from nexus_bench.runner.revision_comparison import BaseRevision
from tests.support.cli import commit_all, load_records, start_cli, write_matrix

STEP = """
    import torch

    def step(model, optimizer, batch):
        torch.ones(int(open("../sizes/floats").read()) * {factor})
        return 1.0
"""
MATRIX = "matrix: {{step: '{}'}}\nmeasure: memory"


def run_gate_on_regression(project, name, import_path=""):
    project.write(".gitignore", "sizes")
    project.write("sizes/floats", "1000000")
    project.write("src/trainer/__init__.py", STEP.format(factor=1))
    (project.directory / "ci").mkdir()
    write_matrix(project.directory / "ci", MATRIX.format(name))
    commit_all(project.directory)
    project.write("src/trainer/__init__.py", STEP.format(factor=2))
    paths = os.pathsep.join(filter(None, [str(import_path), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths}
    command = start_cli(
        "run", "ci/m.yaml", "--against=HEAD", cwd=project.directory, env=environment
    )
    return command.communicate()[0], command.returncode


@pytest.mark.slow
def test_editable_install_with_import_finder_uses_each_revision(project, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys, importlib.machinery as m\n"
        "class Finder:\n"
        "    def find_spec(name, path=None, target=None):\n"
        f"        return m.PathFinder.find_spec(name, [{str(project.directory / 'src')!r}])\n"
        "sys.meta_path.append(Finder)\n"
    )
    output, code = run_gate_on_regression(project, "trainer:step", tmp_path)
    assert code == 1, output
    assert "peak" in output.lower()


def test_changed_source_of_built_extension_is_rejected(project):
    matrix = write_matrix(project.directory, "")
    project.write("kernel.cu", "// before")
    commit_all(project.directory)
    extension = project.write(f"kernel{EXTENSION_SUFFIXES[0]}", "").resolve()
    BaseRevision("HEAD", matrix, CodeDependencies({extension: ""}, {}))
    project.write("kernel.cu", "// after")
    BaseRevision("HEAD", matrix, CodeDependencies({}, {}))
    with pytest.raises(InputError, match=r"kernel\.cu differs from HEAD"):
        BaseRevision("HEAD", matrix, CodeDependencies({extension: ""}, {}))


def run_gate(project):
    command = start_cli("run", "m.yaml", "--against=HEAD", "--out=out", cwd=project.directory)
    return command.communicate()[0], command.returncode


@pytest.mark.slow
def test_loss_is_gated_after_the_training_data_changes_but_not_the_scorer(project):
    source = """
        import torch
        import torch.nn.functional as F

        def build_model():
            return torch.nn.Linear(4, 4)

        def build_dataset(split):
            points = torch.randn(64, 4)
            labels = points.argmax(1)
            return list(zip(points, labels if split == "train" else points.argmax(1)))

        def compute_loss(model, batch):
            return F.cross_entropy(model(batch[0]), batch[1])
    """
    project.write("plugin.py", source)
    project.write(
        "m.yaml",
        """
        base: {task: classify, model: "plugin.py:build_model", data: "plugin.py:build_dataset",
               loss: "plugin.py:compute_loss", optimizer: {name: adamw, lr: 0.1}, steps: 20,
               batch_size: 16, device: cpu}
        measure: convergence
        seeds: 1
        """,
    )
    commit_all(project.directory)
    assert run_gate(project)[1] == 0

    project.write(
        "plugin.py", source.replace("labels = points.argmax(1)", "labels = points[:, :3].argmax(1)")
    )
    output, code = run_gate(project)
    assert code == 1, output
    assert (
        ElementTree.parse(project.output_directory / "junit.xml").find(".//*[failure]").get("name")
        == "val_loss"
    )

    project.write("plugin.py", source.replace("return F.cross", "return 0.5 * F.cross"))
    output, code = run_gate(project)
    assert code == 3, output
    assert "different functions" in (project.output_directory / "comparison.md").read_text()


@pytest.mark.slow
def test_undecided_step_time_is_retimed_once_with_triple_rounds(project):
    project.write("step.py", "def step(model, optimizer, batch): return 1.0")
    write_matrix(
        project.directory, "matrix: {step: 'step.py:step'}\nmeasure: throughput\nrounds: 2"
    )
    commit_all(project.directory)
    counter = project.write("../counter", "")
    source = f"""
        import os, time

        is_counted = False

        def step(model, optimizer, batch):
            global is_counted
            if not is_counted:  # every other process is slow
                with open({str(counter)!r}, "ab", buffering=0) as file:
                    is_counted = file.write(b"x") and file.tell()
            time.sleep(0.02 if is_counted % 2 else 0)
            return 1.0
    """
    project.write("step.py", source)
    output, code = run_gate(project)
    assert code in (1, 3), output
    assert output.count("Retiming both revisions") == 1, output
    for directory in (project.output_directory, project.output_directory / "base"):
        assert len(load_records(directory)) == 2 + 6


@pytest.mark.slow
def test_installed_copy_is_rejected(project, tmp_path):
    installed = tmp_path / "site-packages"
    installed.mkdir()
    (installed / "trainer.py").write_text("def step(*_): return 1.0")
    output, code = run_gate_on_regression(project, "trainer:step", installed)
    assert (code, "pip install -e" in output) == (2, True), output


@pytest.mark.slow
def test_absolute_path_into_working_tree_is_rejected(project):
    output, code = run_gate_on_regression(
        project, f"{project.directory}/src/trainer/__init__.py:step"
    )
    assert (code, "is imported from the working tree" in output) == (2, True), output
