"""The Slurm executor's response to states and limits that the test cluster cannot produce."""

import io
import itertools
import math
from collections import Counter
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from rich.console import Console

pytest.importorskip("submitit")

from nexus_bench.errors import InputError, RunnerError
from nexus_bench.runner.executors import TimeLimitError
from nexus_bench.runner.executors.slurm import commands, monitor, pool, worker
from nexus_bench.runner.executors.slurm.nodes import Allocation, NodeGroup, select_node_group
from nexus_bench.runner.executors.slurm.options import SbatchOptions, parse_sbatch_options
from nexus_bench.runner.executors.slurm.spool import Spool
from nexus_bench.spec.matrix import load_matrix

ALLOCATION = Allocation(1, 1, 0)


class StubController:
    """Replaces Slurm's commands and the clock of a `WorkerPool`. A new job is pending."""

    def __init__(self, directory, monkeypatch, deadline=math.inf):
        self.time_s, self.query_count, self.submission_count = 0.0, 0, 0
        self.jobs, self.submit_error, self.submit_limit = {}, "", math.inf
        self._job_ids = map(str, itertools.count(1))
        for module in (monitor, pool):
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.time_s))
        for name in ("list_jobs", "submit_array", "cancel_jobs"):
            monkeypatch.setattr(commands, name, getattr(self, name))
        monkeypatch.setattr(commands, "run_command", lambda *_: "")
        self.spool = Spool(directory, "id")
        self.spool.create_session()
        group = NodeGroup(SbatchOptions({}), "n[1-9]", cores=1, gpus=0, threads_per_core=1)
        job_monitor = monitor.JobMonitor("name", Console(file=io.StringIO()), deadline)
        self.pool = pool.WorkerPool(job_monitor, group, None, self.spool)

    def list_jobs(self, _):
        self.query_count += 1
        return dict(self.jobs)

    def submit_array(self, _directory, _arguments, size, _function):
        self.submission_count += 1
        if len(self.jobs) + size > self.submit_limit:
            raise commands.SlurmError(self.submit_error)
        job_ids = list(itertools.islice(self._job_ids, size))
        for job_id in job_ids:
            self.set_status(job_id, "PENDING", "Priority")
        return job_ids

    def cancel_jobs(self, _, job_ids):
        for job_id in job_ids:
            del self.jobs[job_id]

    def set_status(self, job_id, state, reason="None", partition="gpu"):
        self.jobs[job_id] = commands.JobStatus(state, "0", partition, "normal", reason)
        if state == "RUNNING":
            self.spool.get_path("started", job_id).touch()

    def poll(self, task_count, duration_s=1):
        for _ in range(duration_s):
            if self.pool.refresh_statuses():
                self.pool.scale_to(Counter({ALLOCATION: task_count}), busy_job_ids=())
            self.time_s += 1


@pytest.fixture
def controller(tmp_path, monkeypatch):
    return StubController(tmp_path, monkeypatch)


def test_short_stages_do_not_raise_query_rate(controller):
    controller.poll(task_count=1)
    controller.set_status("1", "RUNNING")
    for _ in range(720):
        controller.pool.announce_tasks(Counter({ALLOCATION: 1}))
        controller.poll(task_count=1, duration_s=5)
    assert controller.query_count < 3600 / 30 + 50
    controller.pool.announce_tasks(Counter({ALLOCATION: 2}))
    controller.poll(task_count=2)
    assert len(controller.jobs) == 2


@pytest.mark.parametrize("reason", ["launch failed requeued held", "launch_failed_requeued_held"])
def test_job_that_is_held_after_failed_launch_is_replaced(controller, reason):
    controller.poll(task_count=1)
    for job_id, replacement in [("1", "2"), ("2", "3")]:
        controller.set_status(job_id, "PENDING", reason)
        controller.poll(task_count=1)
        assert list(controller.jobs) == [replacement]
    controller.set_status("3", "PENDING", reason)
    with pytest.raises(RunnerError, match=reason):
        controller.poll(task_count=1)


def test_failed_starts_do_not_cancel_running_job(controller):
    controller.poll(task_count=2)
    controller.set_status("1", "RUNNING")
    for job_id in "23456":
        del controller.jobs[job_id]
        controller.poll(task_count=2)
    assert list(controller.jobs) == ["1", "7"]


def test_jobs_on_excluded_node_are_not_failed_starts(controller, monkeypatch):
    """The jobs of an array were all submitted before the node was excluded."""
    monkeypatch.setenv("SLURMD_NODENAME", "n1")
    for name in ("signal", "get_fork_server", "detect_machine"):
        monkeypatch.setattr(worker, name, Mock())
    monkeypatch.setattr(worker, "list_differences", lambda *_: ["GPUs"])
    controller.poll(task_count=5)
    for job_id in "12345":
        monkeypatch.setattr(worker, "JobEnvironment", Mock(return_value=Mock(job_id=job_id)))
        with pytest.raises(SystemExit):
            worker.serve_tasks(controller.spool, ALLOCATION, None)
        del controller.jobs[job_id]
        controller.poll(task_count=5)
    assert list(controller.jobs) == ["6", "7", "8", "9", "10"]


def test_reason_of_one_of_several_partitions_is_not_permanent(controller):
    controller.poll(task_count=1)
    controller.set_status("1", "PENDING", "PartitionTimeLimit", partition="short,long")
    controller.poll(task_count=1)
    controller.set_status("1", "PENDING", "PartitionTimeLimit", partition="short")
    with pytest.raises(InputError, match="PartitionTimeLimit"):
        controller.poll(task_count=1)


def test_submission_limit_is_not_retried_at_each_query(controller):
    controller.submit_limit, controller.submit_error = 2, "QOSMaxSubmitJobPerUserLimit"
    controller.poll(task_count=8, duration_s=55)
    assert (len(controller.jobs), controller.submission_count) == (2, 6)


def test_transient_submission_error_is_retried_for_limited_time(controller):
    controller.submit_limit, controller.submit_error = 0, "Socket timed out on send/recv operation"
    controller.poll(task_count=1, duration_s=300)
    controller.submit_limit = 1
    controller.poll(task_count=1, duration_s=100)
    assert list(controller.jobs) == ["1"]
    controller.jobs, controller.submit_limit = {}, 0
    controller.poll(task_count=1, duration_s=500)
    with pytest.raises(RunnerError, match="Socket timed out"):
        controller.poll(task_count=1, duration_s=300)


def test_permanent_submission_error_is_not_retried(controller):
    controller.submit_limit, controller.submit_error = 0, "Invalid qos specification"
    with pytest.raises(RunnerError, match="Invalid qos"):
        controller.poll(task_count=1)


def test_deadline_ends_wait_for_pending_jobs(tmp_path, monkeypatch):
    controller = StubController(tmp_path, monkeypatch, deadline=1000)
    with pytest.raises(TimeLimitError, match=r"\(Priority\)") as caught:
        controller.poll(task_count=1, duration_s=2000)
    assert controller.time_s == 1000
    assert isinstance(caught.value, RunnerError)  # which the command line prints


@pytest.mark.parametrize(
    ("job_qos", "partition_qos", "measure", "message"),
    [
        ("small", "N/A", "throughput", "gres/gpu=8, and QOS small has a MaxTRESPerUser of 4"),
        ("large", "small", "throughput", "QOS small"),
        ("no_gpu", "N/A", "memory", "gres/gpu=1, and QOS no_gpu has a GrpTRES of 0"),
        ("small", "N/A", "memory", None),
        ("small", "large", "throughput", None),
        ("override", "small", "throughput", None),
        ("percent", "N/A", "throughput", None),
    ],
)
def test_request_above_qos_limit_is_rejected(
    tmp_path, monkeypatch, job_qos, partition_qos, measure, message
):
    """The exclusive job is allocated all 8 GPUs. The nodes without GPUs are no substitute."""
    outputs = {
        "sinfo": "c[1-9]|32|1|(null)\nh[1-4]|64|1|gpu:h100:8\n",
        "scontrol show config": "AccountingStorageEnforce = associations,limits,qos\n",
        "scontrol --all show partition": f"PartitionName=gpu\n   Default=YES QoS={partition_qos}\n",
        "sacctmgr": "small|||cpu=64,gres/gpu=4,mem=500G||\nlarge|||gres/gpu=8||\n"
        "override|NoDecay,OverPartQOS||gres/gpu=8||\npercent|Relative||gres/gpu=5||\n"
        "no_gpu|||||gres/gpu=0\n",
        "squeue": f"7|PENDING|0|gpu|{job_qos}|JobHeldUser\n",
    }
    calls = []

    def run_command(*command, timeout_s=None):
        calls.append(" ".join(command))
        return next((text for start, text in outputs.items() if calls[-1].startswith(start)), "")

    monkeypatch.setattr(commands, "run_command", run_command)
    (tmp_path / "m.yaml").write_text(f"measure: {measure}")
    matrix = load_matrix(tmp_path / "m.yaml")
    options = parse_sbatch_options("--gpus-per-node=2" if partition_qos == "small" else "")
    if message:
        with pytest.raises(InputError, match=message):
            select_node_group(matrix, options)
    else:
        assert select_node_group(matrix, options).gpus
    held_count = sum(call.startswith("sbatch --hold") for call in calls)
    assert held_count == sum(call.startswith("scancel") for call in calls) > 0
