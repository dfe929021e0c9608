"""The `save_model` key: selects the run that saves each cell's model, and its directory."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from nexus_bench.harness.job import Job
from nexus_bench.runner.store import RecordStore
from nexus_bench.text import format_file_stem

MODELS_DIRECTORY = "models"


class SavedModels:
    """The models to save. A directory's name ends with its run's key, to avoid a user's files.

    Args:
        jobs: The convergence run that saves the model of each cell, by the cell's label.
        store: The records of the output directory.
    """

    def __init__(self, jobs: Mapping[str, Job], store: RecordStore) -> None:
        self._jobs, self._store = jobs, store
        self._paths = {job: self._choose_path(label, job) for label, job in jobs.items()}

    def get_path(self, label: str) -> str | None:
        """Return the cell's model relative to the output directory, if it has been saved."""
        job = self._jobs.get(label)
        return self._paths[job].as_posix() if job and self._is_saved(job) else None

    def needs_retraining(self, job: Job) -> bool:
        """Return whether an earlier command ran `job` successfully, and its model is missing."""
        record = self._store.get_latest_record(job) if job in self._paths else None
        if record is None or record.status != "ok" or record.sitting == self._store.invocation_id:
            return False
        return not self._is_saved(job)

    def attach_directory(self, job: Job) -> Job:
        """Return `job` with its `model_directory`, if it is one that saves a model."""
        if job not in self._paths:
            return job
        return replace(job, model_directory=self._store.directory.resolve() / self._paths[job])

    def _choose_path(self, label: str, job: Job) -> Path:
        """Prefer an existing directory, because a label can change while the run stays the same."""
        key = self._store.get_key(job)
        existing = sorted((self._store.directory / MODELS_DIRECTORY).glob(f"*-{key}"))
        new_name = f"{format_file_stem(label) or 'model'}-{key}"
        return Path(MODELS_DIRECTORY, existing[0].name if existing else new_name)

    def _is_saved(self, job: Job) -> bool:
        directory = self._store.directory / self._paths[job]
        index = directory / "model.safetensors.index.json"
        names = ["model.safetensors"]
        if index.is_file():
            names = json.loads(index.read_bytes())["weight_map"].values()
        return all((directory / name).is_file() for name in set(names))
