"""The functions that Slurm's jobs call, once on each node of their allocation."""

import os
import re
import signal
import socket
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

from pydantic import TypeAdapter
from submitit import JobEnvironment

from nexus_bench.errors import InputError, RunnerError
from nexus_bench.harness.input_tracking.journal import read_journal
from nexus_bench.records.record import FAILURES, Outcome
from nexus_bench.redaction import anonymize_text
from nexus_bench.runner.executors import POLL_INTERVAL_S, RunHandle
from nexus_bench.runner.executors.process_team import ProcessTeam
from nexus_bench.runner.executors.slurm.nodes import Allocation
from nexus_bench.runner.executors.slurm.spool import (
    Claim,
    Spool,
    SpoolStore,
    Task,
    TaskResult,
    publish_file,
)
from nexus_bench.runner.machine import Machine, detect_machine
from nexus_bench.runner.preparation import get_corpus, require_same_inputs
from nexus_bench.runner.processes.active_run import ActiveRun, assign_local_ranks
from nexus_bench.runner.processes.client import get_fork_server

IDLE_TIMEOUT_S = 60  # long enough for the driver to plan the next stage
PROGRESS_INTERVAL_S = 5
# Slurm signals all processes of a job, so a run can fail just before its worker is terminated.
_TERMINATION_GRACE_PERIOD_S = 2
_PEER_ADDRESS = r"\d+(\.\d+){3}(?=\]?[:<]\d)"  # followed by a port, as gloo and NCCL print it
MACHINE_ADAPTER = TypeAdapter(Machine)


def inspect_node(spool: Spool) -> None:
    """Write the hardware and software of this node to the session's directory."""
    machine = replace(detect_machine(), instance_id="", gpu_visibility=())
    publish_file(spool.get_path("", "inspection"), MACHINE_ADAPTER.dump_json(machine))
    sys.exit()  # on a return, submitit would write to a directory that the driver may have deleted


def serve_tasks(spool: Spool, allocation: Allocation, expected: Machine) -> None:
    """Run the tasks for `allocation` until none arrives any more, if this node is as `expected`."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # submitit ignores it
    environment = JobEnvironment()
    get_fork_server()  # it imports torch in the meantime
    started_path = spool.get_path("started", environment.job_id)
    if differences := list_differences(detect_machine(), expected, allocation):
        path = spool.get_path("rejected", os.environ["SLURMD_NODENAME"])
        publish_file(path, ", ".join(differences).encode())
        publish_file(started_path, b"")  # the driver excludes the node, and counts no failed start
        sys.exit(1)
    restart_count = os.environ.get("SLURM_RESTART_COUNT", "0")
    team = None
    if allocation.nodes > 1:
        store = SpoolStore(spool, f"{environment.job_id}@{restart_count}")
        _server = _join_nodes(store, environment.node, allocation.nodes)  # alive until the exit
        team = ProcessTeam(store, environment.node, "runs")
        if environment.node > 0:
            team.serve_jobs()
            sys.exit()
    publish_file(started_path, b"")
    hostnames = [*environment.hostnames, socket.gethostname().partition(".")[0]]
    idle_since = time.monotonic()
    while time.monotonic() - idle_since < IDLE_TIMEOUT_S and "stop" not in spool.list_names(""):
        if claimed := spool.claim_task(allocation, environment.job_id, restart_count):
            claim, task = claimed
            result = redact_hostnames(_run_task(claim, task, spool, team), hostnames)
            _exit_if_revoked(claim, spool)
            spool.write_result(task.key, result)
            idle_since = time.monotonic()
        else:
            time.sleep(POLL_INTERVAL_S)
    if team:
        team.shutdown_workers()
    get_fork_server().close()
    sys.exit()


def list_differences(actual: Machine, expected: Machine, allocation: Allocation) -> list[str]:
    """Name the hardware and software in which `actual` would give other keys than `expected`."""
    differences = sorted({name for name, _ in set(actual.software) ^ set(expected.software)})
    if (actual.processor, actual.instructions) != (expected.processor, expected.instructions):
        differences.append("processor")
    gpu_names = [[gpu.name for gpu in m.gpus[: allocation.gpus]] for m in (actual, expected)]
    return differences + ["GPUs"] * (gpu_names[0] != gpu_names[1])


def redact_hostnames(result: TaskResult, hostnames: Iterable[str]) -> TaskResult:
    """Return `result` without `hostnames` and peer addresses in its reason and its log."""
    names = "|".join(map(re.escape, hostnames))
    pattern = re.compile(rf"\b({names})\b([.-]\w+)*|{_PEER_ADDRESS}")
    reason, log = (pattern.sub("a node", text) for text in (result.outcome.reason, result.log))
    outcome = result.outcome.model_copy(update={"reason": reason})
    return result.model_copy(update={"outcome": outcome, "log": log})


def _exit_if_revoked(claim: Claim, spool: Spool) -> None:
    """Exit if the driver has taken `claim` back, since another job may now resume its run.

    A job keeps running after Slurm has ended it if its node cannot reach the controller.
    """
    if claim not in spool.list_claims():
        sys.exit("the driver has revoked the claim of this job")


def _join_nodes(store: SpoolStore, node_index: int, node_count: int) -> Any:
    """Wait for all nodes, and return the first one's TCPStore, at which the ranks rendezvous."""
    server = None
    if node_index == 0:
        host = socket.gethostname()
        server = resolve_name("torch.distributed:TCPStore")(
            host, 0, is_master=True, wait_for_workers=False
        )
        store.set("address", f"{host} {server.port}")
    os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"] = store.get("address").decode().split()
    store.set(f"joined/{node_index}", "")
    for index in range(node_count):
        store.get(f"joined/{index}")
    return server


def _run_task(claim: Claim, task: Task, spool: Spool, team: ProcessTeam | None) -> TaskResult:
    job, last_report_time = task.job, time.monotonic()

    def report_progress(running: Sequence[RunHandle]) -> None:
        nonlocal last_report_time
        if not job.needs_idle_device and time.monotonic() - last_report_time > PROGRESS_INTERVAL_S:
            last_report_time = time.monotonic()
            _exit_if_revoked(claim, spool)
            progress = f"{running[0].fraction} {running[0].elapsed_s}"
            publish_file(spool.get_path("progress", task.key), progress.encode())

    try:
        require_same_inputs(job.settings, task.input_digests)
        if team and task.ranks_per_node < job.process_count:
            run, outcome = team.run_job(job, task.ranks_per_node, report_progress)
        else:
            ranks = assign_local_ranks(job, gpus=())
            run = ActiveRun(get_fork_server(), job, get_corpus(job.settings), ranks)
            outcome = run.wait_for_outcome(lambda: report_progress([run]))
        result = TaskResult(outcome=outcome, elapsed_s=run.elapsed_s, log=run.log)
    except (InputError, RunnerError) as error:
        reason = f"on its node: {anonymize_text(str(error))}"[:300]
        result = TaskResult(outcome=Outcome(status="failed", reason=reason))
    if result.outcome.status in FAILURES:
        time.sleep(_TERMINATION_GRACE_PERIOD_S)
    result.hostlist = os.environ["SLURM_JOB_NODELIST"]
    result.accesses = read_journal(job.input_journal) if job.input_journal else set()
    return result
