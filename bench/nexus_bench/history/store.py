"""The stored measurements of a history.

commits/ID/             a result directory with that commit's records
commits/ID/reference/   the reference commit's records that were interleaved with them
commits/setup.json      what all current measurements have in common
cache/                  the directories in which the sweeps run, and all untimed records
"""

from pathlib import Path
from statistics import median
from typing import TypeVar

from pydantic import ValidationError

from nexus_bench.analysis.history.series import Measurement
from nexus_bench.analysis.study import Study, load_study
from nexus_bench.errors import InputError
from nexus_bench.records.io import (
    read_records,
    write_atomically,
    write_compressed_records,
    write_manifest,
    write_record,
)
from nexus_bench.records.ownership import RECORDS, register_output
from nexus_bench.records.record import Record, RecordModel
from nexus_bench.redaction import redact_secrets
from nexus_bench.runner.dependencies.runtime import UNTRACKED
from nexus_bench.workloads.digests import compute_digest

STORE_OUTPUTS = ("commits", "cache")
_STAMP = "measurement.json"  # written last, so an interrupted measurement has none


class Setup(RecordModel):
    """Measurements are comparable if they agree in the first three fields."""

    command: str  # a digest of the matrix's name and the overrides
    reference: str = ""  # a commit's hash
    environment: str = ""  # a digest of the hardware, packages and data that the reference used
    step_times: dict[str, float] = {}  # of the reference's cells, when each was first timed

    @property
    def digest(self) -> str:
        return compute_digest(self.command, self.reference, self.environment)


class _Stamp(RecordModel):
    setup: str
    attempt_count: int


_Model = TypeVar("_Model", Setup, _Stamp)


class HistoryStore:
    """Reads and writes the measurements in `directory`, whose lock the caller holds.

    Args:
        directory: The output directory.
        command: The matrix's name and the overrides. Measurements of another are ignored.
    """

    def __init__(self, directory: Path, command: list[str]) -> None:
        for name in STORE_OUTPUTS:
            register_output(directory, name)
        self._commits = directory.resolve() / "commits"
        self.commit_cache = directory.resolve() / "cache" / "commit"
        self.reference_cache = directory.resolve() / "cache" / "reference"
        for path in (self._commits, self.commit_cache, self.reference_cache):
            path.mkdir(parents=True, exist_ok=True)
        self.setup = Setup(command=compute_digest(*map(redact_secrets, command)))
        stored = _read_model(self._commits / "setup.json", Setup)
        if stored and stored.command == self.setup.command:
            self.setup = stored
        self.has_other_command = stored not in (None, self.setup)
        self._inputs_digest = ""

    def list_commits(self) -> set[str]:
        """Return the hashes of the commits that were measured with the current setup."""
        return {path.name for path in self._commits.iterdir() if self._count_attempts(path.name)}

    def load_measurement(self, commit: str) -> Measurement:
        directory = self._commits / commit
        studies = load_study([directory]), load_study([directory / "reference"])
        return Measurement(*studies, self._count_attempts(commit))

    def set_reference(self, commit: str) -> None:
        """Make `commit` the reference. It is stored with the next measurement."""
        self.setup = Setup(command=self.setup.command, reference=commit)
        self._inputs_digest = ""

    def delete_cached_times(self) -> None:
        """Delete the timed records of the previous sweeps, so that the next ones repeat them."""
        for cache in (self.commit_cache, self.reference_cache):
            for path in cache.glob(f"{RECORDS}/throughput-*.json"):
                path.unlink()

    def share_untimed_records(self) -> None:
        """Copy the untimed records of the current commit's sweep to the reference's cache."""
        for record in _list_records(load_study([self.commit_cache])):
            if record.probe != "throughput":
                write_record(self.reference_cache, record)

    def save_measurement(self, commit: str, study: Study, reference: Study) -> None:
        """Store the results of two sweeps. A changed environment invalidates all earlier ones."""
        setup = self.setup
        # Once per invocation, since a plug-in may name a directory that another job keeps writing.
        self._inputs_digest = self._inputs_digest or _identify_plugin_inputs(reference)
        environment = compute_digest(_identify_environment(reference), self._inputs_digest)
        if environment != setup.environment:
            setup = setup.model_copy(update={"environment": environment, "step_times": {}})
        times = {c.label: median(c.step_times.values()) for c in reference.cells if c.timings}
        self.setup = setup.model_copy(update={"step_times": times | setup.step_times})
        write_atomically(self._commits / "setup.json", self.setup.model_dump_json().encode())

        directory, attempt_count = self._commits / commit, self._count_attempts(commit)
        (directory / _STAMP).unlink(missing_ok=True)
        for path, results in ((directory, study), (directory / "reference", reference)):
            path.mkdir(exist_ok=True)
            earlier = read_records(path).values() if attempt_count else ()
            timed = [record for records in earlier for record in records if record.throughput]
            write_manifest(path, results.manifests[0])
            write_compressed_records(path, timed + _list_records(results))
        stamp = _Stamp(setup=self.setup.digest, attempt_count=attempt_count + 1)
        write_atomically(directory / _STAMP, stamp.model_dump_json().encode())

    def _count_attempts(self, commit: str) -> int:
        stamp = _read_model(self._commits / commit / _STAMP, _Stamp)
        return stamp.attempt_count if stamp and stamp.setup == self.setup.digest else 0


def _list_records(study: Study) -> list[Record]:
    trials = (trial.record for search in study.searches for trial in search.trials)
    return [*(record for cell in study.cells for record in cell.records), *filter(None, trials)]


def _identify_environment(reference: Study) -> str:
    """Return a digest of the reference's dependencies, which only the environment can change."""
    records = _list_records(reference)
    dependencies = {item for record in records for item in record.provenance.dependencies.items()}
    # An option may hold the checkout's path.
    return compute_digest(sorted(d for d in dependencies if not d[0].startswith("options:")))


def _identify_plugin_inputs(reference: Study) -> str:
    """Return a digest of the files and variables that the reference's untimed runs read."""
    inputs = {
        (name.rpartition("/")[2], digest)  # the rest of a name may depend on the checkout's path
        for record in _list_records(reference)
        for name, digest in record.provenance.runtime_dependencies.items()
        if record.probe != "throughput" and not name.startswith(UNTRACKED)
    }
    return compute_digest(sorted(inputs))


def _read_model(path: Path, model_class: type[_Model]) -> _Model | None:
    try:
        return model_class.model_validate_json(path.read_bytes()) if path.is_file() else None
    except ValidationError:
        raise InputError(f"{path}: is corrupt. Delete it and run the command again.") from None
