"""Exporting a sweep to an MLflow server on loopback, against loops on MLflow's two APIs."""

import itertools
import os
import subprocess
import sys

import pytest

from nexus_bench.report.trackers.runs import load_tracked_sweep
from tests.support.result_builder import ResultBuilder
from tests.support.trackers import run_mlflow_server, write_in_process

EXTRA_REQUESTS = {
    "cause": "a fourth request marks each run as complete, so that an interrupted export resumes "
    "without duplicates",
    "tolerated": 0.6,
}


@pytest.fixture
def mlflow_server(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("MLFLOW_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    with run_mlflow_server(tmp_path) as address:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
        yield


@pytest.mark.parametrize("cell_count", [2, 20])
def test_export(time_interleaved, compare, tmp_path, monkeypatch, mlflow_server, cell_count):
    import mlflow  # after the fixture has disabled its telemetry
    from mlflow.entities import Metric, Param

    from nexus_bench.report.trackers.mlflow import MlflowWriter

    builder = ResultBuilder(tmp_path / "results")
    for index in range(cell_count):
        builder.add_cell(f"optimizer{index}")
    directory, experiment_indices = builder.write(), itertools.count()
    runs = load_tracked_sweep(directory).runs

    def create_experiment():
        """Every export needs its own, because a run that is already stored is skipped."""
        experiment_id = mlflow.create_experiment(f"export {next(experiment_indices)}")
        monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", experiment_id)
        return experiment_id

    def export_in_process():
        create_experiment()
        write_in_process(MlflowWriter, directory)

    def export_with_command():
        create_experiment()
        command = [sys.executable, "-m", "nexus_bench", "export", directory, "--to=mlflow"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    def export_with_fluent_api():
        experiment_id = create_experiment()
        for run in runs:
            with mlflow.start_run(experiment_id=experiment_id, run_name=run.name, tags=run.labels):
                mlflow.log_params(run.settings)
                mlflow.log_metrics(run.metrics)
                for step, values in run.curves.items():
                    mlflow.log_metrics(values, step)

    def export_with_log_batch():
        client, experiment_id = mlflow.MlflowClient(), create_experiment()
        for run in runs:
            run_id = client.create_run(experiment_id, None, run.labels, run.name).info.run_id
            points = [*run.curves.items(), (0, run.metrics)]
            metrics = [Metric(k, v, 0, step) for step, row in points for k, v in row.items()]
            client.log_batch(run_id, metrics, [Param(k, str(v)) for k, v in run.settings.items()])
            client.set_terminated(run_id)

    peers = export_with_log_batch, export_with_fluent_api
    ours, batch_s, fluent_s, command_s = time_interleaved(
        export_in_process, *peers, export_with_command, rounds=3
    )
    size = f"{len(runs)} runs"
    row = "Exporting to MLflow", size, ours
    compare(*row, batch_s, "`log_batch`", package="mlflow", at_least=1, **EXTRA_REQUESTS)
    compare(*row, fluent_s, "`log_metrics` at each step", package="mlflow")
    compare("`nexus-bench export --to mlflow`", size, command_s)
