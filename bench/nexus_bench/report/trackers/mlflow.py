"""Writes runs to the MLflow server at `MLFLOW_TRACKING_URI`.

The server chooses a run's ID, so a tag that is created with the run holds ours. `MlflowClient`,
unlike `mlflow.start_run`, adds no tag with the user, the script or the repository.
"""

import math
import os
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag, ViewType

from nexus_bench.records.record import FAILURES
from nexus_bench.report.trackers.runs import METRIC_COLUMNS, UNFINISHED, TrackedRun, TrackedSweep

_SWEEP_ID_TAG, _RUN_ID_TAG, _DIGEST_TAG = "nexus.sweep_id", "nexus.run_id", "nexus.digest"
_STATUSES = dict.fromkeys([*FAILURES, "diverged"], "FAILED") | {UNFINISHED: "RUNNING"}


class MlflowWriter:
    def __init__(self, sweep: TrackedSweep, output_directory: Path) -> None:
        self._sweep, self._client = sweep, MlflowClient()
        self._experiment_id = os.environ.get("MLFLOW_EXPERIMENT_ID") or self._open_experiment(
            os.environ.get("MLFLOW_EXPERIMENT_NAME") or sweep.name
        )
        self._stored_runs = {run.data.tags[_RUN_ID_TAG]: run for run in self._list_stored_runs()}

    def write_run(self, run: TrackedRun) -> None:
        timestamp_ms = round(1000 * run.finished.timestamp())
        stored = self._stored_runs.get(run.id) or self._client.create_run(
            self._experiment_id,
            timestamp_ms,
            {"sweep": self._sweep.name, _SWEEP_ID_TAG: self._sweep.id, _RUN_ID_TAG: run.id},
            run.name,
        )
        run_id, data = stored.info.run_id, stored.data
        if data.tags.get(_DIGEST_TAG) == run.digest or stored.info.lifecycle_stage == "deleted":
            return
        self._client.log_batch(
            run_id,
            self._list_missing_metrics(run, stored, timestamp_ms),
            [Param(key, str(v)) for key, v in run.settings.items() if key not in data.params],
            [RunTag(key, text) for key, text in run.labels.items() if text or key in data.tags],
            synchronous=True,
        )
        if stored.info.run_name != run.name:
            self._client.update_run(run_id, name=run.name)
        status = _STATUSES.get(run.labels["status"], "FINISHED")
        if status != "RUNNING":
            self._client.set_terminated(run_id, status, timestamp_ms)
        # This is last, so that an export that was killed earlier is repeated.
        self._client.set_tag(run_id, _DIGEST_TAG, run.digest, synchronous=True)

    def _open_experiment(self, name: str) -> str:
        experiment = self._client.get_experiment_by_name(name)
        return str(experiment.experiment_id if experiment else self._client.create_experiment(name))

    def _list_stored_runs(self) -> list[Run]:
        runs: list[Run] = []
        query, token = f"tags.`{_SWEEP_ID_TAG}` = '{self._sweep.id}'", None
        while True:
            page = self._client.search_runs(
                [self._experiment_id], query, ViewType.ALL, page_token=token
            )
            runs += page
            if not (token := page.token):
                return runs

    def _list_missing_metrics(
        self, run: TrackedRun, stored: Run, timestamp_ms: int
    ) -> list[Metric]:
        histories = {
            key: self._client.get_metric_history(stored.info.run_id, key)
            for key in stored.data.metrics
        }
        logged = {(key, point.step) for key, history in histories.items() for point in history}
        metrics = [
            Metric(key, value, timestamp_ms, step)
            for step, values in run.curves.items()
            for key, value in values.items()
            if (key, step) not in logged
        ]
        # A metric cannot be deleted, so NaN withdraws it. MLflow shows the highest step's value.
        withdrawn = {key: math.nan for key in METRIC_COLUMNS if key in histories}
        for key, value in (withdrawn | run.metrics).items():
            if repr(stored.data.metrics.get(key)) != repr(float(value)):
                metrics.append(Metric(key, value, timestamp_ms, len(histories.get(key, ()))))
        return metrics
