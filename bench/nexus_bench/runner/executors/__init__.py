"""The executor protocol, and the registry of executors by name.

An executor decides where jobs run. To add one, write a context manager that takes the arguments of
`open_executor` after `name`, and list it in `EXECUTORS`. The command line imports this module for
`--help`, so it imports no executor until one is selected.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, NamedTuple, Protocol

from nexus_bench.errors import InputError, format_suggestion

if TYPE_CHECKING:
    from rich.console import Console

    from nexus_bench.harness.job import Job
    from nexus_bench.records.record import Outcome
    from nexus_bench.runner.machine import Machine
    from nexus_bench.spec.matrix import Matrix

EXECUTORS = {
    "local": "nexus_bench.runner.executors.local:open_local_executor",
    "ray": "nexus_bench.runner.executors.ray:open_ray_executor",
    "slurm": "nexus_bench.runner.executors.slurm.session:open_slurm_executor",
    "torchrun": "nexus_bench.runner.executors.torchrun:open_torchrun_executor",
}
POLL_INTERVAL_S = 0.25
_EXTRA_BY_PACKAGE = {"ray": "ray", "submitit": "slurm"}


class TimeLimitError(Exception):
    """The deadline passed while runs were missing. Finished records and checkpoints are kept."""


class ExecutorOptions(NamedTuple):
    """The arguments of a command that only some executors use."""

    output_directory: Path
    sbatch_options: str | Sequence[str] = ()
    reuse_untracked: bool = False
    deadline: float = math.inf  # of --time-limit, as a value of `time.monotonic`
    is_dry_run: bool = False  # only `machine` will be used, so nothing may be left behind


class RunHandle(Protocol):
    """A run that has started, on this machine or another."""

    job: Job
    fraction: float  # of the run that is complete
    log: str
    instance_id: str  # of the nodes that ran it, or "" for that of the executor's machine

    @property
    def elapsed_s(self) -> float: ...


JobFilter = Callable[["Job"], bool]
PollCallback = Callable[[Sequence[RunHandle]], None]
FinishedRuns = Generator[tuple[RunHandle, "Outcome | None"], None, None]


class Executor(Protocol):
    """Runs jobs on the hardware that `machine` describes. Plans and records use that hardware."""

    machine: Machine

    def run_jobs(
        self, jobs: Iterable[Job], should_run: JobFilter, on_poll: PollCallback
    ) -> FinishedRuns:
        """Start `jobs` in order, and yield each run with its outcome as it ends.

        A run in lockstep is also yielded at each pause, with the outcome None.

        Args:
            jobs: The jobs to run.
            should_run: Called just before a job starts. A false result drops the job.
            on_poll: Called with the active runs about every `POLL_INTERVAL_S` seconds.
        """


_ExecutorFactory = Callable[..., AbstractContextManager[Executor | None]]


def select_executor(requested: str, sbatch_options: str | Sequence[str] = ()) -> str:
    """Return the name of the executor to use.

    Args:
        requested: The value of `--executor`. In a process that torchrun started, "local" selects
            "torchrun".
        sbatch_options: The values of `--sbatch`, which only "slurm" takes.

    Raises:
        InputError: If `requested` is unknown, lacks its extra, or does not suit how this process
            was started.
    """
    if requested not in EXECUTORS:
        hint = format_suggestion(str(requested), EXECUTORS)
        raise InputError(f'executor "{requested}" is unknown. {hint}')
    if sbatch_options and requested != "slurm":
        raise InputError(f"--sbatch has no effect with --executor {requested}. Choose slurm.")
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        if requested == "torchrun":
            raise InputError("--executor torchrun needs `torchrun ... -m nexus_bench COMMAND`.")
        _import_factory(requested)
        return requested
    if requested not in ("local", "torchrun"):
        raise InputError(f"--executor {requested} is incompatible with torchrun. Choose one.")
    return "torchrun"


def check_resources(name: str, sbatch_options: str | Sequence[str], matrix: Matrix) -> None:
    """Raise InputError if a cluster can never run `matrix`, whose data need not be prepared yet."""
    if name == "slurm":
        from nexus_bench.runner.executors.slurm.session import check_cluster

        check_cluster(matrix, sbatch_options)


def open_executor(
    name: str,
    matrix: Matrix,
    input_paths: Sequence[Path],
    console: Console,
    options: ExecutorOptions,
) -> AbstractContextManager[Executor | None]:
    """Return a context manager that starts an executor and shuts it down.

    It yields None in a process that only served another's sweep, such as torchrun's rank 1.

    Args:
        name: A key of `EXECUTORS`.
        matrix: The matrix to run. An executor rejects one that its hardware cannot hold.
        input_paths: The modules and files that the matrix's plug-ins use.
        console: Where to print messages for the user.
        options: The other arguments of the command.
    """
    return _import_factory(name)(matrix, input_paths, console, options)


def _import_factory(name: str) -> _ExecutorFactory:
    try:
        factory: _ExecutorFactory = resolve_name(EXECUTORS[name])
    except ModuleNotFoundError as error:
        if _EXTRA_BY_PACKAGE.get(str(error.name)) != name:
            raise
        raise InputError(
            f'--executor {name} needs the {name} extra: pip install ".[{name}]" in a clone'
        ) from None
    return factory
