"""The parts of the Slurm executor that need no cluster: options, allocations and the queue."""

import sys
from dataclasses import replace
from unittest.mock import Mock

import pytest

pytest.importorskip("submitit")

from nexus_bench.errors import InputError
from nexus_bench.harness.input_tracking.journal import Access, get_signature
from nexus_bench.records.record import Outcome
from nexus_bench.runner.executors.slurm import commands
from nexus_bench.runner.executors.slurm import executor as executor_module
from nexus_bench.runner.executors.slurm.executor import MAX_ATTEMPTS, SlurmExecutor
from nexus_bench.runner.executors.slurm.nodes import Allocation, NodeGroup, select_node_group
from nexus_bench.runner.executors.slurm.options import SbatchOptions, parse_sbatch_options
from nexus_bench.runner.executors.slurm.spool import Spool, SpoolStore, TaskResult
from nexus_bench.runner.executors.slurm.worker import redact_hostnames
from nexus_bench.runner.machine import detect_machine
from nexus_bench.spec.gpus import Gpu
from nexus_bench.spec.matrix import load_matrix
from tests.support.cli import run_cli, write_matrix
from tests.support.jobs import create_small_job


def test_options_are_parsed_as_sbatch_does_and_override_variables(monkeypatch):
    monkeypatch.setenv("SBATCH_PARTITION", "short")
    monkeypatch.setenv("SBATCH_ACCOUNT", "lab")
    arguments = ["-p gpu -t1:00:00 --comment 'a; $(b)'", "--gres=gpu:h100:4,tmp:1G -a %3 -c 32"]
    forwarded = {"partition": "gpu", "account": "lab", "time": "1:00:00", "comment": "a; $(b)"}
    assert parse_sbatch_options(arguments) == SbatchOptions(
        forwarded, 3, 32, 4, "h100", ("tmp:1G",)
    )


@pytest.mark.parametrize("name", ["SBATCH_EXCLUSIVE", "SBATCH_GPUS_PER_TASK", "SBATCH_OVERCOMMIT"])
def test_variable_that_would_override_allocation_does_not_reach_sbatch(monkeypatch, name):
    monkeypatch.setenv(name, "user")
    assert f"{name}=" not in commands.run_command("env")


def test_option_overrides_variables_of_its_alternatives(monkeypatch):
    monkeypatch.setenv("SBATCH_MEM_PER_CPU", "2G")
    monkeypatch.setenv("SBATCH_GRES", "gpu:1")
    options = parse_sbatch_options("--mem=9G --gpus-per-node=2")
    assert options == SbatchOptions({"mem": "9G"}, max_gpus=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--comment='a\ntouch x'", "control character"),
        ("--comment='a", "No closing quotation"),
        ("partition=gpu", "not a long option"),
        ("-N 2", "--nodes cannot be set"),
        ("--job-n=mine", "cannot be set"),
        ("--arr=0-9", "Write --array"),
        ("--array=0-9", "as in --array=%4"),
        ("--gpus-per-node=2 --gres=gpu:4", "Give one"),
        ({"partition": "gpu"}, "must be a string or a list"),
    ],
)
def test_invalid_option_is_rejected(arguments, message):
    with pytest.raises(InputError, match=message):
        parse_sbatch_options(arguments)


def test_missing_slurm_is_input_error(tmp_path, monkeypatch):
    def run_sweep(*arguments):
        result = run_cli("run", write_matrix(tmp_path, ""), "--out", tmp_path / "out", *arguments)
        assert result.exit_code == 2
        return result.output

    assert "no effect with --executor local" in run_sweep("--sbatch=-p gpu")
    with monkeypatch.context() as patch:
        patch.setattr("nexus_bench.runner.executors.slurm.session.check_cluster", Mock())
        assert "Slurm interprets a %" in run_sweep("--executor=slurm", "--out", tmp_path / "50%")
    monkeypatch.setattr("nexus_bench.api.running.infer_tasks", None)  # it can take minutes
    assert "as in --array=%4" in run_sweep("--executor=slurm", "--sbatch=--array=0-9")
    monkeypatch.setattr("nexus_bench.runner.executors.slurm.commands.shutil", Mock(which={}.get))
    assert "needs sbatch, which is not on PATH" in run_sweep("--executor=slurm")
    monkeypatch.setitem(sys.modules, "submitit", None)
    for name in [name for name in sys.modules if "executors.slurm" in name]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr("nexus_bench.runner.executors.slurm")
    assert 'pip install ".[slurm]"' in run_sweep("--executor=slurm")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("command", [["run"], ["run", "--dry-run"], ["optimize"]])
def test_request_is_rejected_before_data_is_prepared(tmp_path, monkeypatch, command):
    monkeypatch.setattr(commands, "require_controller", Mock())
    monkeypatch.setattr(commands, "run_command", lambda *_: "c[1-9]|64|1|(null)\n")
    for module in ("api.running", "optimize.search"):
        monkeypatch.setattr(f"nexus_bench.{module}.infer_tasks", None)
    options = ["--executor=slurm", "--sbatch=--gpus-per-node=3", "--out", tmp_path / "out"]
    result = run_cli(*command, write_matrix(tmp_path, ""), *options)
    assert result.exit_code == 2
    assert "no Slurm node has 1 CPU and 3 GPUs" in result.output


def test_gpu_runs_request_their_part_of_the_largest_nodes(tmp_path, monkeypatch):
    sinfo = "c[1-9]|256|2|(null)\na[1-4]|64|1|gpu:a100:4\nh[1-4]|128|2|gpu:h100:8(S:0-1),tmp:9\n"
    monkeypatch.setattr("nexus_bench.runner.executors.slurm.commands.run_command", lambda *_: sinfo)
    two_nodes = "{name: fsdp2, ranks: 16, ranks_per_node: 8}"
    (tmp_path / "m.yaml").write_text(f"matrix: {{parallelism: [single, {two_nodes}]}}")
    group = select_node_group(load_matrix(tmp_path / "m.yaml"), SbatchOptions({"time": "9"}))

    def get_allocation(probe, parallelism):
        return group.get_allocation(create_small_job(probe, device="cuda", parallelism=parallelism))

    assert get_allocation("convergence", "single") == Allocation(1, 8, 1)
    assert get_allocation("memory", "{name: ddp, ranks: 4}") == Allocation(1, 32, 4)
    assert get_allocation("memory", two_nodes) == Allocation(2, 64, 8)
    assert get_allocation("throughput", "single") == get_allocation("throughput", two_nodes)
    assert group.build_arguments(get_allocation("throughput", "single")) == {
        "time": "9",
        "nodes": "2",
        "ntasks-per-node": "1",
        "cpus-per-task": "128",
        "gres": "gpu:8",
        "exclude": "c[1-9],a[1-4]",
        "exclusive": True,
        "no-requeue": True,
    }
    machine = group.build_machine(replace(detect_machine(), gpus=(Gpu("H100", (9, 0)),)))
    assert (len(machine.gpus), machine.ranks_per_node, machine.cores) == (16, 8, 64)


class StubCluster:
    """At each poll, a worker claims a task. It finishes it, unless its job `is_killed`."""

    def __init__(self, directory, is_killed=False):
        self.spool, self.claimed_jobs, self._is_killed = Spool(directory, "id"), [], is_killed
        self.spool.create_session()
        self._group = NodeGroup(SbatchOptions({}), "n1", cores=1, gpus=0, threads_per_core=1)
        pool = Mock(timed_hostlist=None, is_alive=lambda claim: not is_killed)
        self.executor = SlurmExecutor(detect_machine(), self._group, self.spool, pool, False)

    def run_jobs(self, jobs):
        def serve_task(running):
            allocation = self._group.get_allocation(jobs[0])
            if claimed := self.spool.claim_task(allocation, "1", "0"):
                _, task = claimed
                self.claimed_jobs.append(task.job)
                if not self._is_killed:
                    self.spool.write_result(task.key, TaskResult(outcome=Outcome(), hostlist="n1"))

        finished = self.executor.run_jobs(jobs, lambda job: True, serve_task)
        return [outcome for _, outcome in finished]

    def leave_result(self, job, **fields):
        result = TaskResult(outcome=Outcome(), hostlist="n1", **fields)
        self.spool.write_result(self.executor._create_run(job).key, result)


@pytest.fixture
def create_job(tmp_path, monkeypatch):
    monkeypatch.setattr(executor_module, "POLL_INTERVAL_S", 0)

    def create(probe, seed=0, round=0, **fields):
        directory = tmp_path / f"checkpoints-{seed}-{round}"
        job = create_small_job(probe, seed)
        return replace(job, round=round, checkpoint_directory=directory, **fields)

    return create


def test_run_that_never_saves_a_checkpoint_is_not_requeued_for_ever(tmp_path, create_job):
    cluster = StubCluster(tmp_path, is_killed=True)
    (outcome,) = cluster.run_jobs([create_job("convergence")])
    assert (outcome.status, len(cluster.claimed_jobs)) == ("failed", MAX_ATTEMPTS)
    assert "Raise --time" in outcome.reason


def test_only_complete_timed_rounds_of_killed_driver_are_adopted(tmp_path, create_job):
    jobs = [create_job("throughput", cell, round) for round in (0, 1) for cell in (0, 1)]
    cluster = StubCluster(tmp_path)
    for job in jobs[:3]:
        cluster.leave_result(job)
    assert len(cluster.run_jobs(jobs)) == 4
    assert cluster.claimed_jobs == jobs[2:]
    assert cluster.spool.list_result_keys() == []


def test_result_with_shell_code_for_hostlist_is_not_read(tmp_path):
    spool = StubCluster(tmp_path).spool
    spool.write_result("key", TaskResult(outcome=Outcome(), hostlist="gpu-a[01-04,7],b.1"))
    assert spool.read_result("key")
    path = tmp_path / "results" / "key"
    path.write_text(path.read_text().replace("b.1", "b\\ntouch x"))
    assert spool.read_result("key") is None


def test_store_keeps_first_outcome_of_each_job(tmp_path):
    spool = StubCluster(tmp_path).spool
    store, restarted = SpoolStore(spool, "7@0"), SpoolStore(spool, "7@1")
    store.set("runs/0", "job")
    for outcome in (b"cause", b"consequence"):
        store.compare_set("runs/0/outcome", "", outcome)
    assert (store.get("runs/0"), store.get("runs/0/outcome")) == (b"job", b"cause")
    assert not store.check(["runs/0", "runs/1"])
    assert not restarted.check(["runs/0"])


def test_failure_names_no_node():
    text = "NCCL 2.27.3.1: gpu07:41 lost gpu08.example.org, [10.0.0.8]:4711 and 10.0.0.9<80>"
    result = TaskResult(outcome=Outcome(status="failed", reason=text), log=text)
    redacted = redact_hostnames(result, ["gpu07", "gpu08"])
    expected = "NCCL 2.27.3.1: a node:41 lost a node, [a node]:4711 and a node<80>"
    assert (redacted.outcome.reason, redacted.log) == (expected, expected)


@pytest.mark.parametrize("is_changed", [False, True])
def test_result_of_killed_driver_needs_unchanged_inputs(tmp_path, create_job, is_changed):
    file, journal = tmp_path / "input.txt", tmp_path / "journal"
    file.write_text("a")
    journal.mkdir()
    job, cluster = create_job("memory", input_journal=journal), StubCluster(tmp_path)
    cluster.leave_result(
        job, accesses={Access("read", str(file), get_signature("read", str(file)))}
    )
    if is_changed:
        file.write_text("bb")
    cluster.run_jobs([job])
    assert cluster.claimed_jobs == [job] * is_changed
