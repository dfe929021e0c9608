"""When a sweep exports, and what a failing tracker does to it."""

import io
import sys
from types import SimpleNamespace

import psutil
import pytest
from rich.console import Console

from nexus_bench.harness.job import Job
from nexus_bench.records.record import Outcome
from nexus_bench.runner import tracking
from nexus_bench.spec.trackers import TRACKERS
from tests.support.cli import load_records, read_csv, run_cli, start_cli, wait_until, write_matrix
from tests.support.trackers import read_tensorboard_runs, write_results


def list_export_processes(pid=None):
    children = psutil.Process(pid).children()
    return [child for child in children if "nexus_bench.report.trackers" in child.cmdline()]


class FakeExports:
    """Replaces the export processes. Each ends at poll number `poll_count`, with `error`."""

    def __init__(self, error, poll_count=3):
        self.error, self.poll_count, self.active, self.start_count = error, poll_count, [], 0

    def start(self, *_):
        self.start_count += 1
        process = SimpleNamespace(error=self.error, run_count=1, index=self.start_count)
        process.poll = iter([False] * (self.poll_count - 1) + [True]).__next__
        process.close = lambda: self.active.remove(process)
        self.active.append(process)
        return process


def run_batches(monkeypatch, batches, error="", poll_count=3):
    """Run two jobs at a time. Return the exports, and how many were active beside each job."""
    exports, active_counts = FakeExports(error, poll_count), []
    monkeypatch.setattr(tracking, "_ExportProcess", exports.start)
    monkeypatch.setattr(tracking, "EXPORT_INTERVAL_S", 0)
    monkeypatch.setattr(tracking, "_WAIT_INTERVAL_S", 0)

    def run_jobs(jobs, should_run, on_poll):
        runs = [SimpleNamespace(job=job) for job in jobs]
        for index, run in enumerate(runs):
            on_poll(runs[index : index + 2])
            active_counts.append((run.job.probe, len(exports.active)))
            yield run, Outcome()
            on_poll([])

    executor, console = (
        SimpleNamespace(machine=None, run_jobs=run_jobs),
        Console(file=io.StringIO()),
    )
    with tracking.export_to_trackers(executor, ["mlflow"], "out", console) as wrapped:
        for probes in batches:
            jobs = (Job(probe, None, seed) for seed, probe in enumerate(probes))
            list(wrapped.run_jobs(jobs, lambda job: True, lambda running: None))
    assert not exports.active
    return exports, active_counts


def test_exports_run_beside_untimed_jobs_only(monkeypatch):
    untimed = ["memory"] * 4 + ["profile", "convergence", "convergence"]
    _, counts = run_batches(monkeypatch, [untimed, ["throughput"] * 4] * 2)
    assert {probe for probe, active_count in counts if active_count} == {"convergence"}


def test_failed_tracker_is_tried_only_once_more(monkeypatch):
    exports, _ = run_batches(monkeypatch, [["convergence"] * 9] * 3, error="refused")
    assert exports.start_count == 2


def test_slow_tracker_has_a_total_limit_and_never_runs_beside_a_timed_job(monkeypatch):
    sleeps = []  # each takes one second
    clock = SimpleNamespace(sleep=sleeps.append, monotonic=sleeps.__len__)
    monkeypatch.setattr(tracking, "time", clock)
    batches = [["convergence"] * 3, ["throughput"] * 2] * 4
    _, counts = run_batches(monkeypatch, batches, poll_count=1000)
    assert len(sleeps) == 60 + 300
    assert {probe for probe, active_count in counts if active_count} == {"convergence"}


def test_unfinished_export_is_reported(monkeypatch, capsys):
    monkeypatch.setattr(tracking, "_ExportProcess", FakeExports("", poll_count=1000).start)
    assert not tracking.DirectoryExporter(["wandb"], "out", Console(quiet=True)).finish(0.01)
    assert capsys.readouterr().err.splitlines() == [
        "The export to wandb did not finish in 0.01 s.",
        "To export the results later: nexus-bench export out --to wandb",
    ]


def test_failure_is_shown_by_a_quiet_call(monkeypatch, capsys):
    monkeypatch.setattr(tracking, "_ExportProcess", FakeExports("refused").start)
    assert not tracking.DirectoryExporter(["wandb"], "my results", Console(quiet=True)).finish()
    assert capsys.readouterr().err.splitlines() == [
        "The export to wandb failed: refused",
        "To export the results later: nexus-bench export 'my results' --to wandb",
    ]


def test_sweep_exports_its_results_and_keeps_its_keys(tmp_path, monkeypatch):
    monkeypatch.setattr("nexus_bench.report.exporters.files.render_figures", lambda study: [])
    matrix = write_matrix(tmp_path, "measure: [convergence]\nseeds: 1")
    assert run_cli("run", matrix, "--out=out").exit_code == 0
    records = load_records(tmp_path / "out")
    result = run_cli("run", matrix, "--out=out", "--set=export=tensorboard")
    assert "Exported 1 run to tensorboard." in result.output
    assert load_records(tmp_path / "out") == records
    (run,) = read_tensorboard_runs(tmp_path / "out/tensorboard").values()
    expected = [float(row["val_loss"]) for row in read_csv(tmp_path / "out/curves.csv")]
    assert [point.value for point in run.Scalars("curves/val_loss")] == pytest.approx(expected)


@pytest.mark.slow
def test_sweep_exports_before_it_is_timed_and_a_resumed_one_adds_to_the_same_runs(tmp_path):
    text = "export: [tensorboard]\nseeds: 2\nrounds: 1\nmeasure: [memory]"
    assert run_cli("run", write_matrix(tmp_path, text), "--out=out").exit_code == 0
    names = set(read_tensorboard_runs(tmp_path / "out/tensorboard"))
    arguments = ["run", "m.yaml", "--out=out", "--set=measure=[memory, convergence, throughput]"]
    with start_cli(*arguments, "--set=rounds=1000") as command:
        wait_until(lambda: list(tmp_path.glob("out/records/throughput-*")), seconds=300)
        assert not list_export_processes(command.pid)
        command.kill()
    for run in read_tensorboard_runs(tmp_path / "out/tensorboard").values():
        assert len(run.Scalars("val_loss")) == 1
    assert run_cli(*arguments).exit_code == 0
    runs = read_tensorboard_runs(tmp_path / "out/tensorboard")
    assert len(runs) == 2
    assert {name[-12:] for name in runs} == {name[-12:] for name in names}
    for run in runs.values():
        assert [len(run.Scalars(tag)) for tag in ("peak_bytes", "val_loss", "step_s")] == [1, 1, 1]


@pytest.mark.slow
def test_tracker_that_is_down_does_not_fail_the_sweep(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    matrix = write_matrix(tmp_path, "measure: [memory]\nexport: [mlflow, tensorboard]")
    result = run_cli("run", matrix, "--out=out")
    assert result.exit_code == 0
    assert "The export to mlflow failed: MlflowException" in result.output
    assert "nexus-bench export out --to mlflow\n" in result.output
    assert "Exported 3 runs to tensorboard." in result.output


@pytest.mark.slow
def test_tracker_that_hangs_is_killed_at_the_timeout(tmp_path, silent_server):
    result = run_cli("export", write_results(tmp_path / "out"), "--to=mlflow", "--timeout=10s")
    assert result.exit_code == 3
    assert "The export to mlflow failed: no response in 10 s" in result.output
    assert not list_export_processes()


@pytest.mark.slow
def test_export_process_ends_with_its_parent(tmp_path, silent_server):
    directory = write_results(tmp_path / "out")
    with start_cli("export", directory, "--to=mlflow") as command, silent_server.accept()[0]:
        (process,) = list_export_processes(command.pid)
        command.kill()
        wait_until(lambda: not process.is_running() or process.status() == "zombie")


@pytest.mark.parametrize("tracker", TRACKERS)
@pytest.mark.parametrize("command", ["run", "optimize", "export"])
def test_missing_extra_is_named_before_any_run(tmp_path, monkeypatch, command, tracker):
    monkeypatch.setitem(sys.modules, tracker, None)
    matrix = write_matrix(tmp_path, f"export: [{tracker}]")
    arguments = ["results", f"--to={tracker}"] if command == "export" else [matrix]
    result = run_cli(command, *arguments, "--out=out")
    assert result.exit_code == 2
    assert f'pip install ".[{tracker}]"' in result.output
    assert not (tmp_path / "out").exists()


def test_bad_input_names_its_location(tmp_path):
    result = run_cli("run", write_matrix(tmp_path, "export: [wanb]"))
    assert 'm.yaml:8: tracker "wanb" is unknown. Did you mean "wandb"?' in result.output
    result = run_cli("export", "missing", "--to=tensorboard")
    assert (result.exit_code, "missing: no results here" in result.output) == (2, True)
