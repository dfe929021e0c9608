"""Plug-ins, run through the command line."""

import sys

import pytest
import torch

from tests.support.cli import start_cli, write_matrix

SGD = """
    import torch

    def make(params, lr=0.25, momentum=0.0):
        return torch.optim.SGD(params, lr=lr, momentum=momentum)
"""
LOSS = """
    import torch.nn.functional as F

    def times(model, batch, factor):
        return factor * F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())

    def constant(model, batch):
        return 0 * times(model, batch, 1) + 7
"""


def get_losses(rows):
    return [float(row["val_loss"]) for row in rows]


def test_optimizer_keeps_default_lr_and_can_receive_model(project):
    project.write(
        "opt/plugin.py",
        SGD
        + """
    def from_model(model, lr):
        return torch.optim.SGD(model.parameters(), lr=lr / 100)

    def fixed(params):
        return torch.optim.SGD(params, lr=0.25)
    """,
    )
    rows = project.run_and_read_rows("""
        matrix:
          optimizer:
            - {name: torch.optim:SGD, lr: 0.25}
            - opt/plugin.py:make
            - opt.plugin:fixed
            - {name: opt/plugin.py:from_model, lr: 25}
            - {name: opt/plugin.py:make, momentum: 0.9}
        """)
    assert [row["lr"] for row in rows] == ["0.25", "0.25", "0.25", "25.0", "0.25"]
    first, *same, other = get_losses(rows)
    assert same == pytest.approx([first] * 3, rel=1e-6)
    assert other != pytest.approx(first, rel=1e-4)
    for file in project.output_directory.rglob("*.*"):
        assert str(project.directory.parent).encode() not in file.read_bytes()
    assert not list(project.directory.rglob("__pycache__"))


def test_search_starts_at_plugin_default_lr(project):
    project.write("plugin.py", SGD)
    (row,) = project.run_and_read_rows("matrix: {optimizer: plugin.py:make}\ntune: {trials: 3}")
    lrs = {record["settings"]["optimizer"]["lr"] for record in project.load_records().values()}
    assert sorted(lrs) == pytest.approx([0.25 / 10**0.5, 0.25, 0.25 * 10**0.5], rel=0.01)
    assert float(row["lr"]) in lrs


def test_custom_loss_scores_cells_unless_losses_differ(project):
    project.write("plugin.py", LOSS)
    half = "name: plugin.py:times, factor: 0.5"
    lrs = "optimizer: {name: torch.optim:SGD, lr: {sweep: [0.2, 0.4]}}, clip: none"
    baseline, _, _, halved = get_losses(
        project.run_and_read_rows(f"matrix: {{loss: [cross_entropy, {{{half}}}], {lrs}}}")
    )
    assert halved == pytest.approx(baseline, rel=1e-5)
    alone = project.run_and_read_rows(f"matrix: {{loss: {{{half}}}, {lrs}}}")
    assert get_losses(alone)[1] == pytest.approx(baseline / 2, rel=1e-5)
    assert get_losses(
        project.run_and_read_rows(f"matrix: {{loss: {{{half}, score: constant}}}}")
    ) == [7]


def test_growing_optimizer_state_is_measured_at_full_size(project):
    project.write(
        "plugin.py",
        """
        import torch

        class History(torch.optim.SGD):
            history = ()

            def step(self):
                self.history = (*self.history[-7:], torch.zeros(250))
                super().step()
        """,
    )
    matrix = "matrix: {optimizer: 'plugin.py:History', steps: [6, 30]}"
    rows = project.run_and_read_rows(matrix, measure="memory")
    short_run, long_run = (int(row["optimizer_bytes"]) for row in rows)
    assert 6000 <= short_run < long_run == 8000


def test_closure_optimizer_is_skipped_with_loss_scaling(project):
    rows = project.run_and_read_rows("""
        matrix:
          optimizer: {name: torch.optim:LBFGS, max_iter: 2, lr: 0.1}
          precision: [fp32, fp16]
        """)
    assert [row["status"] for row in rows] == ["ok", "skipped"]
    assert "needs a closure" in rows[1]["reason"]


@pytest.mark.parametrize(
    ("setting", "code", "expected"),
    [
        ("optimizer", "def g(): pass", 'its module has no "f"'),
        ("optimizer", "f = 3", "is a value of type int"),
        ("optimizer", "import absent_package", "No module named 'absent_package' (at plugin.py:1)"),
        ("optimizer", "def f(:", "SyntaxError"),
        ("optimizer", "import sys; sys.exit(2)", 'under `if __name__ == "__main__":`'),
        ("optimizer", "import os; os._exit(9)", "its process ended with code 9"),
        ("optimizer", "def f(params): return params", "list. It must return a torch.optim.Opt"),
        (
            "optimizer",
            "def f(params, lr):\n  raise KeyError('no')",
            "KeyError: 'no' (at plugin.py:2)",
        ),
        ("optimizer", "def f(params, gamma): pass", "missing 1 required positional argument: 'gam"),
        (
            "optimizer",
            "import torch\nclass f(torch.optim.SGD):\n  def step(self): 1 / 0",
            "the first step raised ZeroDivisionError: division by zero (at plugin.py:3)",
        ),
        ("loss", "def f(model, batch): return model(batch[0])", "shape (4, 8, 256). It must"),
        ("loss", "def f(model, batch): return model(batch[0]).sum().detach()", "has a gradient"),
        ("step", "def f(model, optimizer, batch): pass", "returned None. It must return the loss"),
        ("step", "def f(model, batch): pass", "takes 2 positional arguments but 3 were given"),
    ],
)
def test_invalid_plugin_is_reported_before_sweep(project, setting, code, expected):
    project.write("plugin.py", code)
    result = project.run(f"matrix: {{{setting}: plugin.py:f}}")
    assert result.exit_code == 2
    assert f'{setting} "plugin.py:f"' in result.output
    assert expected in result.output
    assert not project.output_directory.exists()


def test_late_failure_or_hang_affects_only_its_cell(project):
    project.write(
        "plugin.py",
        """
        import time

        def fails(model, optimizer, batch, calls=[]):
            calls.append(1)
            return 1 / (3 - len(calls))

        def hangs(model, optimizer, batch):
            time.sleep(1000)
        """,
    )
    result = project.run("""
        matrix: {step: [nexus, plugin.py:fails]}
        include: {step: plugin.py:hangs, timeout: 0.2}
        """)
    assert result.exit_code == 3
    statuses = {r["settings"]["step"]["name"]: r["status"] for r in project.load_records().values()}
    assert statuses == {"nexus": "ok", "plugin.py:fails": "failed", "plugin.py:hangs": "timeout"}


@pytest.mark.slow
def test_compiled_custom_step_is_measured_compiled(project):
    project.write(
        "plugin.py",
        """
        import torch

        @torch.compile
        def chain(x):
            return x.exp().sin().cos().sum()

        def step(model, optimizer, batch):
            return chain(torch.ones(1_000_000))
        """,
    )
    (row,) = project.run_and_read_rows("matrix: {step: plugin.py:step}", measure="memory")
    assert 4e6 < int(row["peak_bytes"]) < 5e6  # run eagerly, it holds three such tensors


def test_gpu_plugin_passes_preflight_without_gpu(project):
    project.write("plugin.py", "def step(model, optimizer, batch): return batch[0].cuda().sum()")
    result = project.run("matrix: {step: plugin.py:step, device: cuda}", "--dry-run")
    assert "1 cell, " in result.stdout
    assert result.exit_code == (0 if torch.cuda.is_available() else 3)


def test_seed_set_at_import_does_not_override_run_seed(project):
    project.write(
        "random.py",  # it must not be confused with the standard library's module
        """
        import torch
        torch.manual_seed(0)

        def build(vocab_size):  # it takes none of the options in the tests' `base`
            return torch.nn.Embedding(vocab_size, vocab_size)
        """,
    )
    project.run_and_read_rows("matrix: {model: random.py:build}", "--set=seeds=2")
    assert (
        len({r["convergence"]["curve"][0]["val_loss"] for r in project.load_records().values()})
        == 2
    )


@pytest.mark.slow
def test_runner_imports_neither_torch_nor_plugins(project):
    project.write("plugin.py", SGD)
    matrix = write_matrix(project.directory, "matrix: {optimizer: plugin.py:make}\nmeasure: memory")
    environment = {"PYTHONPROFILEIMPORTTIME": "1", "PATH": sys.prefix}
    command = start_cli("run", matrix, "--out", project.output_directory, env=environment)
    imported = {line.rpartition("|")[2].strip() for line in command.communicate()[0].splitlines()}
    assert command.returncode == 0
    assert "pydantic" in imported
    assert imported.isdisjoint({"torch", "plugin"})
