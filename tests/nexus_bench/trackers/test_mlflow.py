"""The MLflow export, against a real server on loopback."""

import getpass
import math
import os
import re
import socket

import pytest

from tests.support.cli import run_cli
from tests.support.result_builder import ResultBuilder
from tests.support.trackers import run_mlflow_server, write_in_process, write_results

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server_address(tmp_path_factory):
    with run_mlflow_server(tmp_path_factory.mktemp("mlflow")) as address:
        yield address


@pytest.fixture
def client(server_address, closed_address, monkeypatch, request):
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_TRACKING_URI", server_address)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", request.node.name)
    return MlflowClient()


def export_in_process(directory):
    from nexus_bench.report.trackers.mlflow import MlflowWriter

    write_in_process(MlflowWriter, directory)


def list_runs(client):
    experiment = client.get_experiment_by_name(os.environ["MLFLOW_EXPERIMENT_NAME"])
    return sorted(client.search_runs([experiment.experiment_id]), key=lambda r: r.info.run_name)


def get_history(client, run, key):
    return sorted((p.step, p.value) for p in client.get_metric_history(run.info.run_id, key))


def test_command_exports_each_run_to_the_experiment_of_its_sweep(client, tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME")
    result = run_cli("export", write_results(tmp_path / "out"), "--to=mlflow")
    assert (result.exit_code, result.output) == (0, "Exported 8 runs to mlflow.\n")
    (experiment,) = client.search_experiments(filter_string="name LIKE 'A/B%'")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", experiment.name)
    contended, _, adamw, _, emulated, diverged, skipped, _ = runs = list_runs(client)
    assert {run.data.tags["sweep"] for run in runs} == {experiment.name}
    assert adamw.data.params.items() >= {"optimizer": "adamw", "lr": "0.003"}.items()
    assert adamw.data.metrics.items() >= {"val_loss": 2.0, "peak_bytes": 21e6}.items()
    assert get_history(client, adamw, "curves/val_loss")[::10] == [(0, 5.5), (100, 2.0)]
    assert (emulated.data.tags["basis"], emulated.info.status) == ("emulated", "FINISHED")
    assert (diverged.info.status, skipped.data.tags["status"]) == ("FAILED", "skipped")
    assert "waited for a CPU" in contended.data.tags["contention"]
    assert "[link](x) **y**" in contended.data.params.values()
    private = map(re.escape, ["planted", str(tmp_path), socket.gethostname(), getpass.getuser()])
    stored = [(run.info.user_id, run.data.params, run.data.tags) for run in runs]
    assert not re.search(rf"(?<!\w)({'|'.join(private)})\b", str(stored))


@pytest.mark.parametrize("method", ["create_run", "log_batch", "set_terminated", "set_tag"])
def test_interrupted_and_repeated_exports_duplicate_nothing(client, tmp_path, monkeypatch, method):
    def call_then_interrupt(*arguments, **options):
        original(*arguments, **options)
        raise KeyboardInterrupt

    if method != "create_run":
        export_in_process(write_results(tmp_path, is_complete=False))
        assert list_runs(client)[0].info.status == "RUNNING"
    original = getattr(type(client), method)
    with monkeypatch.context() as patch:
        patch.setattr(type(client), method, call_then_interrupt)
        with pytest.raises(KeyboardInterrupt):
            export_in_process(write_results(tmp_path))
    for _ in range(2):
        export_in_process(tmp_path)
    runs = list_runs(client)
    assert len(runs) == 8
    assert (runs[2].info.status, runs[2].data.tags.get("reason", "")) == ("FINISHED", "")
    keys = ("curves/val_loss", "val_loss", "peak_bytes")
    assert [len(get_history(client, runs[2], key)) for key in keys] == [11, 1, 1]


def test_changed_metric_is_updated_and_a_deleted_run_stays_deleted(client, tmp_path):
    def export_times(name, times):
        builder = ResultBuilder(tmp_path / name, seeds=(0, 1)).add_cell("adamw", times=times)
        export_in_process(builder.write())
        return list_runs(client)

    client.delete_run(export_times("a", [0.5])[1].info.run_id)
    (run,) = export_times("b", [0.25])
    assert run.data.metrics["step_s"] == 0.25
    assert math.isnan(export_times("c", [])[0].data.metrics["step_s"])
