"""The records of one output directory, used as a cache of finished runs."""

import secrets
from collections.abc import Iterable
from datetime import UTC, datetime
from functools import cache
from itertools import chain
from operator import attrgetter
from pathlib import Path

from nexus_bench.harness.input_tracking.journal import read_journal
from nexus_bench.harness.job import Job
from nexus_bench.records.io import read_records, write_atomically, write_record
from nexus_bench.records.record import FAILURES, UNKEYED_SETTINGS, Outcome, PlainSettings, Record
from nexus_bench.runner.dependencies.runtime import UNTRACKED, RuntimeDependencies
from nexus_bench.runner.provenance import RunContext
from nexus_bench.runner.run_state import (
    attach_run_state,
    delete_checkpoints,
    delete_unused_journals,
)
from nexus_bench.workloads.digests import compute_digest


class RecordStore:
    """Looks up and writes the records in `directory`.

    Args:
        directory: The output directory.
        context: The context in which the keys of jobs are computed.
        invocation_id: Identifies this command's records. It is random by default.
    """

    def __init__(
        self, directory: Path, context: RunContext, invocation_id: str | None = None
    ) -> None:
        self.directory, self.context = directory, context
        self.invocation_id = invocation_id or secrets.token_hex(4)
        self._records = read_records(directory)
        self._keys: dict[Job, str] = {}
        self._runtime_dependencies = cache(RuntimeDependencies)
        self._previous_results = {
            _identify_run(record.settings, record.probe, record.seed): record
            for record in sorted(chain(*self._records.values()), key=attrgetter("finished"))
            if record.status not in FAILURES
        }
        self._failed_series: set[tuple[object, ...]] = set()

    def renew_invocation_id(self) -> None:
        """Start a new invocation, so that later timed runs are not paired with earlier ones."""
        self.invocation_id = secrets.token_hex(4)

    def get_key(self, job: Job) -> str:
        if job not in self._keys:
            self._keys[job] = self._resolve_key(job)
        return self._keys[job]

    def _resolve_key(self, job: Job) -> str:
        """Follow a chain of keys past each record whose runtime dependencies have changed.

        The old records stay under their own keys, so undoing an edit makes them valid again.
        """
        key = self.context.compute_key(job)
        while changes := self._find_changes(job, self._records.get(key, [])):
            next_key = compute_digest(key, changes)
            is_untracked = all(name.startswith(UNTRACKED) for name in changes)
            if is_untracked and self.context.reuse_untracked and not self._has_result(next_key):
                break
            key = next_key
        return key

    def _has_result(self, key: str) -> bool:
        return any(record.status not in FAILURES for record in self._records.get(key, []))

    def _find_changes(self, job: Job, records: Iterable[Record]) -> dict[str, str]:
        changes: dict[str, str] = {}
        for record in records:
            stored = record.provenance.runtime_dependencies
            if stored and record.sitting != self.invocation_id:
                changes |= self._get_runtime_dependencies(job).find_changes(stored)
        return changes

    def _get_runtime_dependencies(self, job: Job) -> RuntimeDependencies:
        return self._runtime_dependencies(
            next(iter(job.settings.plugins.values())).matrix_directory
        )

    def list_changed_dependencies(self, job: Job) -> set[str]:
        """Return the names that keep the latest result of `job`'s settings from being reused."""
        identity = _identify_run(job.settings.to_dict(), job.probe, job.seed)
        previous = self._previous_results.get(identity)
        if previous is None or self.get_latest_record(job):
            return set()
        stored = previous.provenance.dependencies
        current = self.context.collect_dependencies(job.settings)
        if not stored:
            return {"source"}
        changed = {name for name, _ in stored.items() ^ current.items()}
        if previous.settings.get("threads") != job.settings.threads:
            changed.add("threads")
        return changed.union(self._find_changes(job, [previous]))

    def get_latest_record(self, job: Job) -> Record | None:
        """Return the newest record of `job`, ignoring an unusable one of an earlier invocation."""
        if not (records := self._records.get(self.get_key(job))):
            return None
        latest = records[-1]
        is_unusable = latest.status in FAILURES or (latest.profile and latest.profile.is_contended)
        return None if is_unusable and latest.sitting != self.invocation_id else latest

    def add_in_memory(self, records: Iterable[Record]) -> None:
        """Add `records` without writing them, for a dry run."""
        self._records |= {record.key: [record] for record in records}

    def get_timed_records(self, job: Job) -> list[Record]:
        """Return the job's records that have a step time, oldest first."""
        return [record for record in self._records.get(self.get_key(job), []) if record.throughput]

    def should_run(self, job: Job) -> bool:
        """Return False if another seed or round of `job` has failed in this invocation."""
        return _get_series_key(job) not in self._failed_series

    def add_record(
        self, job: Job, outcome: Outcome, wall_s: float, log: str, instance_id: str = ""
    ) -> None:
        """Write the record of a finished run, and its log if it failed.

        `instance_id` identifies the nodes that ran it, if the context's machine stands for many.
        """
        runtime_dependencies = {}
        if job.input_journal and outcome.status not in FAILURES:
            plugins = job.settings.plugins.values()
            modules = {str(file) for plugin in plugins for file, _ in plugin.files}
            accesses = {a for a in read_journal(job.input_journal) if a.target not in modules}
            runtime_dependencies = self._get_runtime_dependencies(job).collect(accesses)
            # Another invocation may have seen other content, so its results must not be pooled.
            untracked = (name for name in runtime_dependencies if name.startswith(UNTRACKED))
            runtime_dependencies |= dict.fromkeys(untracked, self.invocation_id)
        record = Record(
            **dict(outcome),
            key=self.get_key(job),
            probe=job.probe,
            settings=job.settings.to_dict(),
            seed=job.seed,
            sitting=self.invocation_id,
            finished=datetime.now(UTC),
            wall_s=round(wall_s, 3),
            provenance=self.context.build_provenance(
                job.settings, runtime_dependencies, instance_id
            ),
        )
        write_record(self.directory, record)
        self._records.setdefault(record.key, []).append(record)
        if record.status in FAILURES:
            self._failed_series.add(_get_series_key(job))
            if log:
                self.get_log_path(job).parent.mkdir(exist_ok=True)
                write_atomically(self.get_log_path(job), log.encode())
        else:
            delete_checkpoints(self.directory, {record.key})
            self.get_log_path(job).unlink(missing_ok=True)  # of an earlier failure

    def attach_run_state(self, job: Job) -> Job:
        """Return `job` with the directories that keep its state until it has a result."""
        named_inputs = {
            access
            for plugin in job.settings.plugins.values()
            for access in self._runtime_dependencies(plugin.matrix_directory).sign_named_inputs(
                plugin
            )
        }
        directory = self.directory.resolve()
        return attach_run_state(
            job, directory, self.get_key(job), named_inputs, self.context.reuse_untracked
        )

    def delete_unneeded_state(self) -> None:
        """Delete leftover checkpoints and journals, except those of unfinished runs."""
        delete_checkpoints(self.directory, set(filter(self._has_result, self._records)))
        delete_unused_journals(self.directory)

    def get_log_path(self, job: Job) -> Path:
        return self.directory / "logs" / f"{job.probe}-{self.get_key(job)}.log"


def _identify_run(settings: PlainSettings, probe: str, seed: int) -> str:
    identifying = {k: v for k, v in settings.items() if k not in (*UNKEYED_SETTINGS, "threads")}
    return compute_digest(identifying, probe, seed)


def _get_series_key(job: Job) -> tuple[object, ...]:
    return job.probe, job.settings, job.trial
