"""The files through which the driver and the workers communicate.

A worker claims a task by renaming its file, which is atomic on a shared file system. Both sides
poll by listing directories, because NFS caches the absence of a file. Nothing is locked, because
NFS and Lustre can be mounted with locks that other nodes do not see. What outlives a command is
JSON, so that opening another person's output directory unpickles nothing.
"""

import contextlib
import os
import pickle
import secrets
import shutil
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, Field, ValidationError

from nexus_bench.harness.input_tracking.journal import Access
from nexus_bench.harness.job import Job
from nexus_bench.records.record import Outcome
from nexus_bench.runner.executors import POLL_INTERVAL_S
from nexus_bench.runner.executors.slurm.nodes import Allocation

SPOOL_NAME = ".nexus-bench.slurm"
STORE_TIMEOUT_S = 300


class Task(NamedTuple):
    key: str
    job: Job
    ranks_per_node: int
    input_digests: dict[str, str | None]  # on the driver


class TaskResult(BaseModel, ser_json_inf_nan="constants"):
    outcome: Outcome
    elapsed_s: float = 0.0
    log: str = ""
    hostlist: str = Field("", pattern=r"^[\w.,\[\]-]*$")  # it is written to a batch script
    accesses: set[Access] = set()  # the journal, which a later command resets


class Claim(NamedTuple):
    """A task that a worker has taken. Slurm increments `restart_count` when it requeues a job."""

    queue_index: str
    key: str
    job_id: str
    restart_count: str


@dataclass(frozen=True)
class Spool:
    """A directory with the results that have no record yet, and the files of one command."""

    directory: Path
    session_id: str

    @property
    def session_directory(self) -> Path:
        return self.directory / f"session-{self.session_id}"

    @property
    def log_directory(self) -> Path:
        return self.session_directory / "logs"

    def get_path(self, kind: str, name: str) -> Path:
        """Return the path of a file of this session. `kind` is the name of its directory."""
        return self.session_directory / kind / name

    def list_names(self, kind: str) -> list[str]:
        return _list_names(self.session_directory / kind)

    def create_session(self) -> None:
        """Create this session's directories, and delete those of earlier sessions."""
        for directory in self.directory.glob("session-*"):
            shutil.rmtree(directory, ignore_errors=True)
        (self.directory / "results").mkdir(parents=True, exist_ok=True)
        self.session_directory.mkdir(mode=0o700)  # the workers unpickle its files
        for kind in ("queue", "claims", "progress", "started", "rejected", "stores", "logs"):
            (self.session_directory / kind).mkdir()

    def add_task(self, index: int, allocation: Allocation, task: Task) -> Path:
        """Queue `task` for the workers with `allocation`, which take the lowest `index` first."""
        path = self.get_path("queue", f"{index:09}@{task.key}@{_format_allocation(allocation)}")
        publish_file(path, pickle.dumps(task))
        return path

    def claim_task(
        self, allocation: Allocation, job_id: str, restart_count: str
    ) -> tuple[Claim, Task] | None:
        """Take the next task for `allocation` from the queue, if there is one."""
        for name in self.list_names("queue"):
            index, key, requested = name.split("@")
            if requested == _format_allocation(allocation):
                claim = Claim(index, key, job_id, restart_count)
                claimed = self.get_claim_path(claim)
                with contextlib.suppress(FileNotFoundError):  # another worker was faster
                    self.get_path("queue", name).rename(claimed)
                    return claim, pickle.loads(claimed.read_bytes())
        return None

    def list_claims(self) -> list[Claim]:
        return [Claim(*name.split("@")) for name in self.list_names("claims")]

    def get_claim_path(self, claim: Claim) -> Path:
        return self.get_path("claims", "@".join(claim))

    def write_result(self, key: str, result: TaskResult) -> None:
        publish_file(self.directory / "results" / key, result.model_dump_json().encode())

    def list_result_keys(self) -> list[str]:
        return _list_names(self.directory / "results")

    def read_result(self, key: str) -> TaskResult | None:
        """Return the result of the task `key`, or None if it has no valid one."""
        with contextlib.suppress(FileNotFoundError, ValidationError):
            return TaskResult.model_validate_json((self.directory / "results" / key).read_bytes())
        return None

    def delete_result(self, key: str) -> None:
        (self.directory / "results" / key).unlink(missing_ok=True)

    def read_last_log_line(self, job_id: str) -> str | None:
        """Return the last line that a job printed, or None if it could not create its log."""
        names = [name for name in self.list_names("logs") if name == f"{job_id}_0_log.out"]
        if not names:
            return None
        lines = (self.log_directory / names[0]).read_text(errors="replace").splitlines()
        own_lines = [line for line in lines if line.strip() and not line.startswith("srun: ")]
        return (own_lines or lines or ["it printed nothing"])[-1].rstrip(".")


@dataclass(frozen=True)
class SpoolStore:
    """The methods of `torch.distributed.Store` that `ProcessTeam` calls, with a file for each key.

    A FileStore needs locks, and other users could write pickles to a TCPStore.
    """

    spool: Spool
    prefix: str

    def set(self, key: str, value: str | bytes) -> None:
        publish_file(self._get_path(key), value.encode() if isinstance(value, str) else value)

    def compare_set(self, key: str, _: str, value: bytes) -> None:
        """Set `key` unless it has a value. Of two simultaneous calls, either may take effect."""
        if not self.check([key]):
            self.set(key, value)

    def check(self, keys: Iterable[str]) -> bool:
        return {self._get_path(key).name for key in keys}.issubset(self.spool.list_names("stores"))

    def get(self, key: str) -> bytes:
        deadline = time.monotonic() + STORE_TIMEOUT_S
        while not self.check([key]):
            if time.monotonic() > deadline:
                raise TimeoutError(f"no node has set {key} within {STORE_TIMEOUT_S} s")
            time.sleep(POLL_INTERVAL_S)
        return self._get_path(key).read_bytes()

    def _get_path(self, key: str) -> Path:
        return self.spool.get_path("stores", f"{self.prefix}@{key.replace('/', '@')}")


def publish_file(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically. Several nodes may write to one directory."""
    temporary_path = path.with_name(f".{secrets.token_hex(8)}")
    with temporary_path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)


def _list_names(directory: Path) -> list[str]:
    return sorted(path.name for path in directory.iterdir() if not path.name.startswith("."))


def _format_allocation(allocation: Allocation) -> str:
    return "-".join(str(int(value)) for value in allocation)
