"""Writes runs to Weights & Biases, in the mode and project that its environment variables select.

Online, a run is resumed by its ID, and the server tells which steps it has. Offline, the run's
directory is replaced by a complete one. Opening a run can take seconds, so a marker file in its
directory lets a later export skip it.
"""

import json
import os
import shutil
from pathlib import Path

import wandb

from nexus_bench.report.trackers.runs import METRIC_COLUMNS, Scalar, TrackedRun, TrackedSweep
from nexus_bench.workloads.digests import compute_digest

DEFAULT_PROJECT = "nexus-bench"
# By default the client uploads the host name, paths, the repository, the packages and the output.
_PRIVATE_SETTINGS = wandb.Settings(
    host="",
    console="off",
    disable_code=True,
    disable_git=True,
    save_code=False,
    sagemaker_disable=True,
    symlink=False,
    x_disable_machine_info=True,
    x_disable_meta=True,
    x_disable_stats=True,
    x_save_requirements=False,
)


class WandbWriter:
    def __init__(self, sweep: TrackedSweep, output_directory: Path) -> None:
        # These would attach to the calling program's service, which no timeout ends, or its sweep.
        for variable in ("WANDB_SERVICE", "WANDB_SWEEP_ID"):
            os.environ.pop(variable, None)
        settings = wandb.setup(_PRIVATE_SETTINGS).settings
        self._group, self._project = sweep.name, settings.project or DEFAULT_PROJECT
        self._directory = Path(settings.wandb_dir)
        self._is_offline = settings.run_mode == "offline-run"
        self._destination = self._is_offline, settings.base_url, settings.entity, self._project

    def write_run(self, run: TrackedRun) -> None:
        marker = f"{compute_digest(self._destination, run.digest)}.exported"
        directories = list(self._directory.glob(f"*run-*-{run.id}*"))
        if any((directory / marker).exists() for directory in directories):
            return
        for directory in directories:
            shutil.rmtree(directory)
        # W&B reads a period in a key as nesting, and "optimizer" cannot both have a value and nest.
        config = {
            key.replace(".", "/"): _escape_value(value)
            for key, value in (run.settings | run.labels).items()
        }
        with wandb.init(
            project=self._project,
            group=self._group,
            id=run.id,
            name=run.name,
            config=config,
            resume="never" if self._is_offline else "allow",
        ) as opened:
            next_step = opened.step
            for step, values in run.curves.items():
                if step >= next_step:
                    opened.log(values, step=step, commit=True)
            for key in set(opened.summary.keys()) & set(METRIC_COLUMNS) - run.metrics.keys():
                del opened.summary[key]
            opened.summary.update(run.metrics)
        if not opened.disabled:
            shutil.rmtree(opened.settings.log_dir)  # its debug logs hold absolute paths
            Path(opened.settings.sync_dir, marker).touch()


def _escape_value(value: Scalar) -> Scalar:
    """Quote text that the client would otherwise resolve as a reference to an artifact."""
    return json.dumps(value) if str(value).startswith("wandb-artifact://") else value
