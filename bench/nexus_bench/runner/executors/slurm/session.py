"""Opens the Slurm executor: validates the requests, inspects a node, and ends the jobs on exit."""

import contextlib
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from pydantic import ValidationError
from rich.console import Console

from nexus_bench.errors import InputError
from nexus_bench.records.io import lock_directory
from nexus_bench.runner.executors import POLL_INTERVAL_S, ExecutorOptions
from nexus_bench.runner.executors.local import LocalExecutor
from nexus_bench.runner.executors.slurm import commands
from nexus_bench.runner.executors.slurm.executor import SlurmExecutor
from nexus_bench.runner.executors.slurm.monitor import JobMonitor, wait_for_jobs_to_end
from nexus_bench.runner.executors.slurm.nodes import Allocation, NodeGroup, select_node_group
from nexus_bench.runner.executors.slurm.options import parse_sbatch_options
from nexus_bench.runner.executors.slurm.pool import NodeMismatchError, WorkerPool
from nexus_bench.runner.executors.slurm.spool import SPOOL_NAME, Spool, publish_file
from nexus_bench.runner.executors.slurm.worker import MACHINE_ADAPTER, inspect_node
from nexus_bench.runner.machine import Machine, detect_machine
from nexus_bench.spec.matrix import Matrix
from nexus_bench.text import format_count
from nexus_bench.workloads.digests import compute_digest

CANCEL_TIMEOUT_S = 120  # Slurm kills a job 30 s after it signals it, and then runs the epilog
EXIT_TIMEOUT_S = 3  # for idle workers, so that their jobs count as completed


def check_cluster(matrix: Matrix, sbatch_options: str | Sequence[str]) -> None:
    """Raise InputError unless Slurm responds, and accepts the requests of `matrix`'s cells."""
    options = parse_sbatch_options(sbatch_options)
    commands.require_controller()
    select_node_group(matrix, options)


@contextlib.contextmanager
def open_slurm_executor(
    matrix: Matrix, _: Sequence[Path], console: Console, options: ExecutorOptions
) -> Iterator[SlurmExecutor | LocalExecutor]:
    """Select the compute nodes for `matrix`, and yield an executor for them."""
    sbatch_options = parse_sbatch_options(options.sbatch_options)
    directory = options.output_directory.resolve()
    if not str(directory).isprintable() or set(str(directory)) & set("%\\"):
        raise InputError(
            f"{directory}: Slurm interprets a % or a backslash in the path of a log, and cannot "
            "take a control character. Choose another --out."
        )
    group = select_node_group(matrix, sbatch_options)
    # Later commands plan for the same node, so that their keys match on a mixed partition.
    constraints = [sbatch_options.forwarded.get(name) for name in ("partition", "constraint")]
    constraints += [sbatch_options.gpu_type, *group.excluded]
    node_key = compute_digest(group.hostlist, group.gpus, detect_machine().software, constraints)
    node_path = directory / SPOOL_NAME / f"node-{node_key}.json"
    if options.is_dry_run:
        node = _read_node(node_path) or _inspect_without_output(group, console, options)
        yield LocalExecutor(group.build_machine(node))  # only its machine is used
        return
    with lock_directory(directory), _open_session(directory / SPOOL_NAME) as (spool, job_name):
        monitor = JobMonitor(job_name, console, options.deadline)
        node = _read_node(node_path) or _inspect_node(spool, monitor, group)
        publish_file(node_path, MACHINE_ADAPTER.dump_json(node))
        machine = group.build_machine(node)
        console.out(
            f"Running up to {format_count(sbatch_options.max_jobs, 'Slurm job')} at a time, "
            f"named {job_name}, on {'GPUs' if group.gpus else 'CPUs'}."
        )
        pool = WorkerPool(monitor, group, machine, spool)
        try:
            yield SlurmExecutor(machine, group, spool, pool, options.reuse_untracked)
        except NodeMismatchError:
            node_path.unlink()
            raise


@contextlib.contextmanager
def _open_session(directory: Path) -> Iterator[tuple[Spool, str]]:
    """Yield a new session and the name of its jobs, which is that of a killed command's too."""
    spool = Spool(directory, secrets.token_hex(4))
    job_name = f"nexus-{compute_digest(str(directory))[:12]}"
    commands.cancel_jobs(job_name)
    if not wait_for_jobs_to_end(job_name, CANCEL_TIMEOUT_S):
        raise InputError(f"an earlier command's jobs, named {job_name}, are still ending. Retry.")
    spool.create_session()
    try:
        yield spool, job_name
        with contextlib.suppress(commands.SlurmError):
            spool.get_path("", "stop").touch()
            wait_for_jobs_to_end(job_name, EXIT_TIMEOUT_S)
    finally:
        # Without a controller, the workers exit once their queue is gone.
        with contextlib.suppress(commands.SlurmError):
            commands.cancel_jobs(job_name)
        shutil.rmtree(spool.session_directory, ignore_errors=True)


def _read_node(path: Path) -> Machine | None:
    with contextlib.suppress(OSError, ValidationError):
        return MACHINE_ADAPTER.validate_json(path.read_bytes())
    return None


def _inspect_without_output(
    group: NodeGroup, console: Console, options: ExecutorOptions
) -> Machine:
    """Inspect a node through a temporary directory on the output directory's file system."""
    directory = options.output_directory.resolve()
    parent = next(filter(Path.is_dir, (directory, *directory.parents)))
    with (
        tempfile.TemporaryDirectory(prefix=SPOOL_NAME, dir=parent, ignore_cleanup_errors=True) as d,
        _open_session(Path(d)) as (spool, job_name),
    ):
        return _inspect_node(spool, JobMonitor(job_name, console, options.deadline), group)


def _inspect_node(spool: Spool, monitor: JobMonitor, group: NodeGroup) -> Machine:
    """Return the machine that a job sees, which can differ from the login node in everything."""
    allocation = group.get_smallest_allocation()
    arguments = group.build_arguments(allocation) | {"job-name": monitor.job_name}
    try:
        function = partial(inspect_node, spool)
        (job_id,) = commands.submit_array(spool.log_directory, arguments, 1, function)
    except commands.SlurmError as error:
        raise InputError(f"Slurm rejects the job: {error}. Check --sbatch.") from None
    monitor.console.out(f"Inspecting a compute node in Slurm job {job_id}.")
    _wait_for_inspection(spool, monitor, job_id, allocation)
    node = MACHINE_ADAPTER.validate_json(spool.get_path("", "inspection").read_bytes())
    if dict(node.software)["source"] != dict(detect_machine().software)["source"]:
        raise InputError(
            "the compute node has another version of Nexus. Install it on shared disk."
        )
    if group.gpus and not node.gpus:
        raise InputError(
            "Slurm allocated a GPU, and torch finds none on the node. Install a build of torch for "
            "its GPUs, or use --set device=cpu."
        )
    return node if group.gpus else replace(node, gpus=())


def _wait_for_inspection(
    spool: Spool, monitor: JobMonitor, job_id: str, allocation: Allocation
) -> None:
    while "inspection" not in spool.list_names(""):
        time.sleep(POLL_INTERVAL_S)
        if not monitor.refresh_statuses():
            continue
        if job_id in monitor.statuses:
            monitor.check_pending_jobs({job_id: allocation}, has_started=False)
        elif "inspection" not in spool.list_names(""):
            if cause := spool.read_last_log_line(job_id):
                raise InputError(
                    f"a compute node cannot run the suite: {cause}. The nodes need this Python "
                    "environment at the same path."
                )
            raise InputError(
                f"{spool.directory.parent}: Slurm job {job_id} ended without writing here. Unless "
                "it was cancelled, the nodes cannot see this directory. Choose an --out on a "
                "shared file system."
            )
