"""`run_matrix` and `optimize_recipe`, in a process that does other work between the calls."""

import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from nexus_bench import IncompleteResultsWarning, load_results, optimize_recipe, run_matrix
from nexus_bench.runner import machine
from nexus_bench.spec.gpus import Gpu
from tests.support.cli import run_cli, write_matrix
from tests.support.formula_executor import FormulaExecutor

BASE = {
    "model": {"layers": 1, "width": 16},
    "data": {"name": "synthetic", "validation_tokens": 64},
    "steps": 8,
    "batch_size": 4,
    "seq_len": 8,
    "device": "cpu",
}
MATRIX = {"base": BASE, "measure": "convergence", "seeds": 1}
FAILING_OPTIMIZER = """
import torch

class Failing(torch.optim.SGD):
    step_count = 0

    def step(self):
        self.step_count += 1
        if self.step_count > 6:
            raise SystemExit("step 7")
"""


@pytest.fixture(autouse=True)
def _use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Rendering figures takes longer than these runs, and is tested elsewhere.
    monkeypatch.setattr("nexus_bench.report.exporters.files.render_figures", lambda study: [])


def run_script(source):
    Path("script.py").write_text(f"MATRIX = {MATRIX}\n{textwrap.dedent(source)}")
    script = subprocess.run([sys.executable, "script.py"], capture_output=True, timeout=300)
    assert script.returncode == 0, script.stderr.decode()
    return script.stdout.decode()


def test_concurrent_threads_get_their_own_results_and_share_runs_with_the_command(tmp_path, capsys):
    def run_optimizer(name):
        return run_matrix(MATRIX | {"name": name}, overrides={"optimizer": name}, quiet=True)

    with ThreadPoolExecutor(2) as pool:
        adamw, lion = pool.map(run_optimizer, ["adamw", "lion"])
    assert tuple(capsys.readouterr()) == ("", "")
    assert (list(adamw.runs.optimizer), list(lion.runs.optimizer)) == (["adamw"], ["lion"])
    assert lion.is_complete
    assert lion.runs.equals(load_results("results/lion").runs)
    matrix = write_matrix(tmp_path, "measure: convergence\nseeds: 1", "lion.yaml")
    assert " 0 runs to do" in run_cli("run", matrix, "--set=optimizer=lion", "--dry-run").stdout


def test_failed_cell_is_in_the_warning_the_frames_and_the_summary(tmp_path, monkeypatch):
    run_matrix(MATRIX)  # the fork server is older than the import path
    (tmp_path / "library").mkdir()
    (tmp_path / "library/failing.py").write_text(FAILING_OPTIMIZER)
    monkeypatch.syspath_prepend(tmp_path / "library")
    with pytest.warns(IncompleteResultsWarning, match="Failing.*: failed: .*step 7") as caught:
        results = run_matrix(MATRIX | {"matrix": {"optimizer": ["adamw", "failing:Failing"]}})
    assert caught[0].filename == __file__
    assert list(results.cells.status) == list(results.runs.status) == ["ok", "failed"]
    assert not results.is_complete
    assert "step 7" in repr(results)


def test_time_limit_returns_partial_results():
    with pytest.warns(IncompleteResultsWarning, match=r"Stopped early \(time limit\)"):
        results = run_matrix(MATRIX, overrides={"steps": 10**6}, time_limit_s=1e-3)
    assert (results.stopped_by, list(results.cells.status)) == ("time limit", ["skipped"])


@pytest.mark.parametrize(("batch_sizes", "exit_code"), [([1], 3), ([1, 4], 0)])
def test_dry_run_fails_only_if_every_cell_is_skipped(tmp_path, batch_sizes, exit_code):
    matrix = write_matrix(tmp_path, f"matrix: {{parallelism: ddp, batch_size: {batch_sizes}}}")
    result = run_cli("run", matrix, "--dry-run")
    assert result.exit_code == exit_code
    assert ("every cell is skipped:\n  1 cell: " in result.stderr) == bool(exit_code)


@pytest.mark.parametrize(("gpu_count", "exit_code"), [(0, 3), (1, 0)])
def test_dry_run_plans_for_the_hardware_of_the_executor(monkeypatch, gpu_count, exit_code):
    gpus = (Gpu("NVIDIA H100", (9, 0), "", 80 * 2**30),) * gpu_count
    cluster = SimpleNamespace(machine=replace(machine.detect_machine(), gpus=gpus))
    executors = {"ray": nullcontext(cluster)}
    monkeypatch.setattr("nexus_bench.cli.dry_run.open_executor", lambda name, *_: executors[name])
    matrix = write_matrix(Path.cwd(), "measure: [memory]")
    result = run_cli("run", matrix, "--set=device=cuda", "--dry-run", "--executor=ray")
    assert result.exit_code == exit_code, result.output
    assert f"1 cell, {gpu_count} run" in result.stdout


@pytest.mark.slow
def test_search_returns_its_answer_with_the_frames(monkeypatch):
    monkeypatch.setattr("nexus_bench.optimize.search.open_executor", FormulaExecutor().open)
    monkeypatch.setattr("nexus_bench.records.io.os.fsync", lambda descriptor: None)
    base = {"data": "synthetic", "steps": 200, "batch_size": 16, "optimizer": "adamw"}
    matrix = {"name": "Mine", "base": base, "tune": "off", "rounds": 2}
    results = optimize_recipe(matrix, objective="memory", budget=10**8, quiet=True)
    answer = results.recommendation
    winner = results.cells.set_index("cell").loc[answer.label]
    assert winner.recommended
    assert winner.peak_bytes_ratio == answer.ratio < 1
    assert load_results("results/mine-optimize").recommendation == answer
    assert f"Recipe: {answer.label}" in repr(results)


def test_gpus_are_detected_again_when_their_visibility_changes(monkeypatch):
    monkeypatch.setattr(machine, "detect_machine", cache(machine.detect_machine.__wrapped__))
    monkeypatch.setattr(machine, "get_fork_server", lambda: SimpleNamespace(close=lambda: None))
    machine.detect_machine()
    monkeypatch.setattr(machine, "_has_gpu_driver", lambda: True)
    monkeypatch.setattr(machine, "_list_gpus", lambda: (Gpu("H100", (9, 0), "7"),))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    machine.refresh_software()
    assert [gpu.id for gpu in machine.detect_machine().gpus] == ["7"]


@pytest.mark.slow
def test_script_needs_no_main_guard_and_survives_interrupts_and_forks():
    output = run_script(
        """
        import multiprocessing, os, signal, sys, threading
        import nexus_bench
        from nexus_bench.runner.processes.client import call_in_worker, get_fork_server

        print("started", flush=True)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:  # the server is still importing torch
            call_in_worker("time:sleep", 60)
        except KeyboardInterrupt:
            print("interrupted")
        results = nexus_bench.run_matrix(MATRIX)
        assert results.is_complete and "pandas" not in sys.modules and "torch" not in sys.modules
        assert not call_in_worker("builtins:eval", "'pandas' in __import__('sys').modules")

        os.chdir("results")
        assert call_in_worker("os:getcwd") == os.getcwd()
        multiprocessing.get_context("fork").Process(target=signal.pause, daemon=True).start()
        get_fork_server().close()
        """
    )
    assert output.split() == ["started", "interrupted"]


@pytest.mark.gpu
def test_runs_use_the_gpu_after_the_caller_has_initialized_cuda(capsys):
    held = torch.ones(2**20, device="cuda")
    results = run_matrix(MATRIX, overrides={"device": "cuda"})
    assert list(results.runs.status) == ["ok"]
    assert "of GPU memory, which the runs cannot use" in capsys.readouterr().err
    assert held.sum() == 2**20
