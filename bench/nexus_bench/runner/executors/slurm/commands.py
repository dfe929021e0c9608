"""Calls Slurm's commands, without a shell. submitit writes and submits the batch scripts.

Job states come from squeue, because submitit's come from sacct, which needs an accounting database.
"""

import contextlib
import io
import os
import re
import secrets
import shutil
import subprocess
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError

from nexus_bench.errors import InputError, RunnerError
from nexus_bench.runner.executors.slurm.options import OPTION_VARIABLES
from nexus_bench.runner.processes.client import list_import_paths
from nexus_bench.runner.processes.visible_gpus import VISIBILITY_VARIABLES

COMMAND_TIMEOUT_S = 60
PING_TIMEOUT_S = 8
SbatchArguments = Mapping[str, str | bool]

# Variables that would filter a command's output or override its arguments, such as those of a job
# that the driver runs in. SLURM_CONF, SLURM_CLUSTERS and SLURM_JWT select the cluster, and stay.
_OVERRIDING_VARIABLE = re.compile(
    r"(SCANCEL|SINFO|SQUEUE|SRUN|SUBMITIT)_.*|SLURM_(?!CONF|CLUSTERS|JWT).*"
    r"|SBATCH_(ARRAY_INX|JOB_NAME|OUTPUT|ERROR|OPEN_MODE|EXPORT|SIGNAL|WAIT|(NO_)?REQUEUE"
    r"|CPUS_PER_GPU|(GPUS|TRES)_PER_TASK|OVERCOMMIT)|"
    + "|".join([*OPTION_VARIABLES, *VISIBILITY_VARIABLES])
)
# Reasons for which a job stays pending until someone changes the job or the cluster.
_PERMANENT_REASON = re.compile(
    r"Partition(Config|NodeLimit|TimeLimit)|BadConstraints|Invalid(Account|QOS)|.*NotAllowed"
    r"|DependencyNeverSatisfied|(Assoc|QOS)(Max.*Per(Job|Node).*|Min.*)"
)
# Slurm prints "launch failed requeued held" with spaces or with underscores.
_FAILURE_HOLD_REASON = re.compile(r"requeued.held|JobHoldMaxRequeue")
# The controller is overloaded or restarting, or the user has reached a limit on submitted jobs.
_TRANSIENT_ERROR = re.compile(r"timed out|Unable to contact|temporarily|Zero Bytes|(Max|Grp)Submit")


class SlurmError(RunnerError):
    """A command of Slurm failed, or did not respond."""

    @property
    def is_transient(self) -> bool:
        return bool(_TRANSIENT_ERROR.search(str(self)))


class JobStatus(NamedTuple):
    state: str
    restart_count: str
    partition: str  # a pending job may list several
    qos: str
    reason: str

    @property
    def is_pending(self) -> bool:
        return self.state in ("PENDING", "REQUEUED", "SPECIAL_EXIT") or self.state.endswith("_HOLD")

    @property
    def is_held_after_failure(self) -> bool:
        """Whether Slurm has requeued and held it, as it does if a node fails to launch it."""
        is_held = self.state == "SPECIAL_EXIT" or bool(_FAILURE_HOLD_REASON.search(self.reason))
        return self.is_pending and is_held

    def can_never_start(self, has_sweep_started: bool = False) -> bool:
        """A partition that closes after the sweep has started is assumed to be in maintenance."""
        if self.is_held_after_failure:
            return True
        if "," in self.partition:  # the reason may apply to only one of them
            return False
        is_closed = self.reason in ("PartitionDown", "PartitionInactive") and not has_sweep_started
        return self.is_pending and (is_closed or bool(_PERMANENT_REASON.fullmatch(self.reason)))


def require_controller() -> None:
    """Raise InputError unless Slurm's commands are installed, and a controller responds."""
    for program in ("sbatch", "srun", "squeue", "scancel", "sinfo", "scontrol"):
        if not shutil.which(program):
            raise InputError(
                f"--executor slurm needs {program}, which is not on PATH. "
                "Run the command on a login node of the cluster."
            )
    try:
        run_command("sinfo", "--summarize", timeout_s=PING_TIMEOUT_S)
    except SlurmError as error:
        raise InputError(
            f"cannot reach Slurm's controller: {error}. Check it with `scontrol ping`."
        ) from None


def run_command(*command: str, timeout_s: float = COMMAND_TIMEOUT_S) -> str:
    """Return the standard output of `command`, or raise SlurmError."""
    try:
        process = subprocess.run(
            command,
            env=_build_environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=timeout_s,
        )
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{command[0]} did not respond within {timeout_s} s") from None
    if process.returncode:
        raise SlurmError(_summarize_errors(process.stderr))
    return process.stdout


def expand_hostlist(hostlist: str) -> list[str]:
    """Return the node names in a list such as "gpu[1-4]"."""
    return run_command("scontrol", "show", "hostnames", hostlist).split()


def has_failed_node(hostlist: str) -> bool:
    """Return whether Slurm reports that a node in `hostlist` accepts no jobs."""
    with contextlib.suppress(SlurmError):
        filters = [f"--nodes={hostlist}", "--states=down,drain,fail"]
        return bool(run_command("sinfo", "--all", "--noheader", "--format=%N", *filters).strip())
    return False


def validate_request(arguments: SbatchArguments) -> None:
    """Raise SlurmError if Slurm could not run a job with `arguments`. No job is submitted."""
    run_command("sbatch", "--test-only", *_format_flags(arguments), "--wrap=true")


def query_held_job(arguments: SbatchArguments) -> JobStatus:
    """Return the status of a job with `arguments`, which is submitted on hold and cancelled."""
    job_name = f"nexus-{secrets.token_hex(6)}"
    overrides = {"job-name": job_name, "mail-type": "NONE", "output": os.devnull, "wrap": "true"}
    try:
        run_command("sbatch", "--hold", *_format_flags({**arguments, **overrides}))
        statuses = list(list_jobs(job_name).values())
    finally:
        cancel_jobs(job_name)
    if not statuses:
        raise SlurmError(f"squeue does not list the job {job_name}")
    return statuses[0]


def submit_array(
    directory: Path, arguments: SbatchArguments, size: int, function: Callable[[], None]
) -> list[str]:
    """Submit `size` jobs that each call `function` once on each node, and return their IDs.

    Args:
        directory: Where submitit keeps the scripts and logs.
        arguments: The options of sbatch, by long name.
        size: The number of jobs in the array.
        function: A picklable function.
    """
    srun_arguments = ["--kill-on-bad-exit", "--cpu-bind=none"]
    if "cpus-per-task" in arguments:  # srun does not inherit it in Slurm 22.05
        srun_arguments.append(f"--cpus-per-task={arguments['cpus-per-task']}")
    executor = submitit.SlurmExecutor(directory)
    parameters: dict[str, Any] = dict(arguments)
    executor.update_parameters(
        job_name=parameters.pop("job-name"),
        time=None,  # submitit's defaults are 5 minutes, its own wckey, and a signal before the end
        wckey=None,
        signal_delay_s=0,
        stderr_to_stdout=True,
        srun_args=srun_arguments,
        additional_parameters=parameters,
    )
    try:
        # submitit prints sbatch's errors, and passes it the environment of this process.
        with contextlib.redirect_stderr(io.StringIO()), _replace_environment():
            return [job.job_id for job in executor.submit_array([function] * size)]
    except (FailedJobError, FailedSubmissionError) as error:
        raise SlurmError(_summarize_errors(str(error))) from None


def list_jobs(job_name: str) -> dict[str, JobStatus]:
    """Return the status, by ID, of this user's unfinished jobs that are named `job_name`."""
    columns = "JobArrayID:64|,State:32|,RestartCnt:16|,Partition:200|,QOS:200|,Reason:200"
    output = run_command(
        "squeue", *_select_jobs(job_name), "--all", "--array", "--noheader", f"--Format={columns}"
    )
    rows = ([field.strip() for field in line.split("|", 5)] for line in output.splitlines())
    return {row[0]: JobStatus(*row[1:]) for row in rows if len(row) == 6}


def cancel_jobs(job_name: str, job_ids: Iterable[str] = ()) -> None:
    """Cancel this user's jobs that are named `job_name`: those in `job_ids`, or else all."""
    run_command("scancel", "--quiet", *_select_jobs(job_name), *job_ids)


def _format_flags(arguments: SbatchArguments) -> list[str]:
    return [f"--{key}" if value is True else f"--{key}={value}" for key, value in arguments.items()]


def _select_jobs(job_name: str) -> list[str]:
    return [f"--name={job_name}", f"--user={os.getuid()}"]


def _build_environment() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if not _OVERRIDING_VARIABLE.fullmatch(name)
    } | {"PYTHONPATH": os.pathsep.join(list_import_paths())}  # the code that the keys cover


@contextlib.contextmanager
def _replace_environment() -> Iterator[None]:
    original, replacement = dict(os.environ), _build_environment()
    for name in original.keys() - replacement.keys():
        del os.environ[name]
    os.environ.update(replacement)
    try:
        yield
    finally:
        del os.environ["PYTHONPATH"]
        os.environ.update(original)


def _summarize_errors(output: str) -> str:
    lines = (re.sub(r"^\w+: (error: |fatal: )?", "", line) for line in output.splitlines())
    return "; ".join(dict.fromkeys(filter(None, lines))).rstrip(".")[-500:]
