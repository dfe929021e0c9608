"""Sweeps on a real Slurm cluster give the local executor's results, whatever happens to jobs."""

import getpass
import json
import shutil
import signal
import tempfile
import time
from pathlib import Path

import pytest

from nexus_bench.runner.executors.slurm.spool import SPOOL_NAME
from nexus_bench.workloads.digests import compute_digest
from tests.support.cli import read_csv, run_cli
from tests.support.slurm_cluster import finish_process, start_slurm_cluster, wait_until

pytestmark = pytest.mark.slow

MATRIX = """
base:
  model: "plugin.py:Model"
  data: {name: synthetic, validation_tokens: 64}
  optimizer: {name: adamw, lr: 0.01}
  steps: 8
  batch_size: 4
  seq_len: 8
  device: cpu
  threads: 1
  save_interval: 0.000001
measure: [memory, communication, convergence]
seeds: 2
"""
# In a Slurm job, the fifth step waits while the file `pause` exists.
PLUGIN = """
import ctypes, time, torch
libc = ctypes.CDLL(None)  # input tracking would see these variables and files through `os`
libc.getenv.restype = ctypes.c_char_p

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = torch.nn.Embedding(256, 16), torch.nn.Linear(16, 256)
        self.step_count = 0

    def forward(self, tokens):
        self.step_count += self.training
        signals = libc.getenv(b"SIGNALS")
        if signals and libc.getenv(b"SLURM_JOB_ID") and self.step_count == 5:
            while libc.access(signals + b"/pause", 0) == 0:
                libc.mkdir(signals + b"/paused-" + libc.getenv(b"SLURM_JOB_ID"), 0o700)
                time.sleep(0.05)
        return self.head(self.embedding(tokens))
"""
COLUMNS = ("cell", "status", "peak_bytes", "optimizer_bytes", "cross_node_bytes", "val_loss")
ONE_JOB = "--sbatch=--array=%1"
CONVERGENCE = ("--set", "measure=convergence")


@pytest.fixture(scope="module")
def cluster():
    with start_slurm_cluster() as started:
        yield started


@pytest.fixture
def project(cluster):
    with tempfile.TemporaryDirectory(dir=cluster.root, prefix="a project's ") as name:
        Path(name, "m.yaml").write_text(MATRIX)
        Path(name, "plugin.py").write_text(PLUGIN)
        yield Path(name)


def start_sweep(cluster, project, *arguments, **variables):
    command = ["python", "-m", "nexus_bench", "run", "m.yaml", "--executor=slurm", "--out=out"]
    return cluster.start(*command, *arguments, cwd=project, SIGNALS=str(project), **variables)


def run_sweep(cluster, project, *arguments, exit_code=0, **variables):
    output = finish_process(start_sweep(cluster, project, *arguments, **variables), exit_code)
    return " ".join(output.split())


def start_paused_sweep(cluster, project, *arguments):
    """Return the driver, and the ID of the job in which a run waits at its fifth step."""
    (project / "pause").touch()
    driver = start_sweep(cluster, project, *CONVERGENCE, ONE_JOB, *arguments)
    wait_until(lambda: list(project.glob("paused-*")) or driver.poll() is not None)
    assert driver.poll() is None, finish_process(driver)
    return driver, next(project.glob("paused-*")).name.removeprefix("paused-")


def read_records(directory):
    records = [json.loads(path.read_text()) for path in directory.glob("records/*.json")]
    return sorted(records, key=lambda record: record["finished"])


def assert_matches_local_run(project, *arguments):
    result = run_cli("run", project / "m.yaml", "--out", project / "local", *arguments)
    assert result.exit_code == 0, result.output
    actual, expected = (
        (
            [[row.get(column) for column in COLUMNS] for row in read_csv(path / "results.csv")],
            sorted(
                r["convergence"]["weights_digest"]
                for r in read_records(path)
                if r.get("convergence")
            ),
        )
        for path in (project / "out", project / "local")
    )
    assert actual == expected
    assert actual[1]


def list_resumed_steps(project):
    return [record["convergence"].get("resumed_from") for record in read_records(project / "out")]


def test_sweep_across_nodes_matches_local_run(cluster, project):
    axis = "parallelism=[single, ddp, {name: fsdp2, ranks: 4, ranks_per_node: 2}]"
    arguments = ["--set", axis, "--set", "model={name: gpt-tiny, layers: 1, width: 16}"]
    comment = f'--sbatch="--comment=$(touch {cluster.root}/injected) `id`; it\'s # text"'
    job_count = len(cluster.list_ended_jobs())
    driver = start_sweep(cluster, project, *arguments, "--sbatch=-a %2", comment)
    job_counts, comments = set(), set()
    while driver.poll() is None:
        lines = cluster.run("squeue", "-r", "-h", "-t", "R,PD", "-o", "%k").splitlines()
        job_counts.add(len(lines))
        comments.update(lines)
        time.sleep(0.5)
    assert "12 runs finished." in finish_process(driver)
    assert max(job_counts) == 2
    assert comments == {f"$(touch {cluster.root}/injected) `id`; it's # text"}
    assert not (cluster.root / "injected").exists()
    assert cluster.list_jobs("%i", "--states=R,PD") == []
    jobs = cluster.list_ended_jobs()[job_count:]
    assert {job["NodeCnt"] for job in jobs} >= {"1", "2"}
    assert any("ArrayJobId" in job for job in jobs)
    assert_matches_local_run(project, *arguments)
    for path in filter(Path.is_file, (project / "out").rglob("*")):
        for private in (str(cluster.root), "cpu1", "cpu[1", "localhost", f"/{getpass.getuser()}/"):
            assert private.encode() not in path.read_bytes(), path

    job_count = len(cluster.list_ended_jobs())
    assert "No run was missing." in run_sweep(cluster, project, *arguments)
    assert "0 runs to do" in run_sweep(cluster, project, *arguments, "--dry-run")
    assert len(cluster.list_ended_jobs()) == job_count


@pytest.mark.parametrize(
    "command",
    ["scancel {}", "scontrol requeue {}", "scontrol update JobId={} EndTime=now+1"],
    ids=["cancelled", "requeued", "time limit"],
)
def test_interrupted_run_resumes_from_checkpoint(cluster, project, command):
    driver, job_id = start_paused_sweep(cluster, project)
    cluster.run(*command.format(job_id).split())
    wait_until(lambda: cluster.list_jobs("%i", "--states=R,CG") == [])
    (project / "pause").unlink()
    if "requeue" in command:  # Slurm would delay the restart by two minutes
        cluster.run("scontrol", "update", f"JobId={job_id}", "StartTime=now")
    assert "2 runs finished." in finish_process(driver)
    first, second = list_resumed_steps(project)
    assert (0 < first < 5, second) == (True, None)
    assert_matches_local_run(project, *CONVERGENCE)


def test_job_stops_when_its_claim_is_revoked(cluster, project):
    """The driver renames the claim in this way if Slurm reports that the job's node is lost."""
    driver, job_id = start_paused_sweep(cluster, project, "--set=seeds=1")
    (claim,) = project.glob(f"out/{SPOOL_NAME}/session-*/claims/*")
    claim.rename(claim.with_name(claim.name.replace(f"@{job_id}@", "@0@")))
    wait_until(lambda: job_id not in cluster.list_jobs("%A", "--states=R"), timeout_s=30)
    (project / "pause").unlink()
    assert "1 run finished." in finish_process(driver)
    assert 0 < list_resumed_steps(project)[0] < 5


def test_time_limit_ends_wait_for_inspection(cluster, project):
    arguments = ["--set=model=gpt-tiny", "--sbatch=--begin=now+1hour", "--time-limit=1s"]
    output = run_sweep(cluster, project, *arguments, exit_code=3)
    assert "--time-limit ended the wait in Slurm's queue" in output
    assert cluster.list_jobs("%i", "--states=R,PD") == []


def test_interrupt_cancels_only_own_jobs(cluster, project):
    other = cluster.run("sbatch", "--parsable", "--output=/dev/null", "--wrap=sleep 600").strip()
    driver, _ = start_paused_sweep(cluster, project)
    driver.send_signal(signal.SIGINT)
    assert "Interrupted." in finish_process(driver, exit_code=130)
    assert cluster.list_jobs("%i,%T", "--states=R,PD") == [f"{other},RUNNING"]
    cluster.run("scancel", other)


def test_killed_driver_loses_and_repeats_no_run(cluster, project):
    driver, job_id = start_paused_sweep(cluster, project)
    driver.kill()
    finish_process(driver, exit_code=-signal.SIGKILL)
    (project / "pause").unlink()
    wait_until(lambda: len(list(project.glob(f"out/{SPOOL_NAME}/results/[!.]*"))) == 2)
    job_count = len(cluster.list_ended_jobs())
    # The plug-in calls ctypes, so a later command reuses its results only on request.
    assert "2 runs finished." in run_sweep(cluster, project, *CONVERGENCE, "--reuse-untracked")
    assert [job["JobId"] for job in cluster.list_ended_jobs()[job_count:]] == [job_id]
    assert cluster.list_jobs() == []
    assert_matches_local_run(project, *CONVERGENCE)


def test_timed_runs_stay_on_one_exclusive_node(cluster, project):
    """The first node is free when the timed job is replaced, and Slurm would prefer it."""
    blocker = cluster.run(
        "sbatch", "--parsable", "--nodelist=cpu1", "--output=/dev/null", "--wrap=sleep 600"
    ).strip()
    job_count = len(cluster.list_ended_jobs())
    arguments = ["--set=measure=throughput", "--set=rounds=3", "--set=optimizer=[adamw, lion]"]
    driver = start_sweep(cluster, project, *arguments)
    wait_until(lambda: list(project.glob("out/records/*.json")) or driver.poll() is not None)
    (project / "pause").touch()
    job_id = wait_until(lambda: list(project.glob("paused-*")))[0].name.removeprefix("paused-")
    cluster.run("scancel", blocker, job_id)
    (project / "pause").unlink()
    finish_process(driver)
    _, *timed = [job for job in cluster.list_ended_jobs()[job_count:] if job["JobId"] != blocker]
    assert [(job["NodeList"], job["ProcCnt"]) for job in timed] == [("cpu2", "2")] * 2
    records = read_records(project / "out")
    assert len({record["key"] for record in records}) == 6
    # The gate compares the step times of two commands if they have the same machine.
    node_id = compute_digest("cpu[1-2],odd cpu2", 2)
    assert {record["provenance"]["machine"] for record in records} == {node_id}


def test_node_with_other_software_is_excluded(cluster, project):
    output = run_sweep(cluster, project, *CONVERGENCE, "--set=threads=2", SBATCH_PARTITION="mixed")
    assert "Excluded odd, which has other environment:OMP_SCHEDULE." in output
    assert "2 runs finished." in output


def test_python_api_optimizes_recipe(cluster, project):
    script = """
import nexus_bench
overrides = {"model": {"name": "gpt-tiny", "layers": 1, "width": 16}, "tune": "off", "seeds": 1}
overrides |= {"precision": "fp32", "compile": "none", "optimizer": ["adamw", "lion"], "rounds": 1}
results = nexus_bench.optimize_recipe(
    "m.yaml", overrides=overrides, objective="loss", executor="slurm", sbatch_options="-a %1 -t 9"
)
assert results.recommendation
"""
    job_count = len(cluster.list_ended_jobs())
    cluster.run("python", "-c", script, cwd=project)
    assert {job["TimeLimit"] for job in cluster.list_ended_jobs()[job_count:]} == {"9"}


def test_gpu_job_requests_one_gpu_of_gpu_partition(cluster, project):
    """The node's GPUs are only declared, so the inspection finds none."""
    arguments = ["--set=device=cuda", "--sbatch=-p gpu --gres=gpu:fake:2", "--dry-run"]
    driver = start_sweep(cluster, project, *arguments)
    assert wait_until(lambda: cluster.list_jobs("%N,%C,%b", "-t", "R")) == [
        "gpu1,2,gres:gpu:fake:1"
    ]
    assert "torch finds none" in finish_process(driver, exit_code=2)
    assert {path.name for path in project.iterdir()} <= {"m.yaml", "plugin.py", "__pycache__"}


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--sbatch=--partition=absent", "invalid partition specified: absent"),
        ("--sbatch=--partition=closed", "cannot start a job on 1 node with 1 core: PartitionDown"),
        ("--sbatch=--bogus", "unrecognized option '--bogus'"),
        # The reason is PartitionTimeLimit or PartitionConfig, depending on the scheduling pass.
        ("--sbatch=--time=2:00:00", "cannot start a job on 1 node with 1 core: Partition"),
        ("--sbatch=--gpus-per-node=3", "no Slurm node has 1 CPU and 3 GPUs"),
        ("--set=device=cuda", "cannot run a job on 1 node with 2 cores and 1 GPU"),
        ("--set=parallelism={name: ddp, ranks: 4}", "set `ranks_per_node`"),
        ("--set=parallelism={name: ddp, ranks: 4, ranks_per_node: 1}", "a job on 4 nodes"),
        ("--out=../unshared/out", "the nodes cannot see this directory"),
    ],
)
def test_unsatisfiable_request_is_input_error(cluster, project, argument, message):
    assert message in run_sweep(cluster, project, "--set=model=gpt-tiny", argument, exit_code=2)
    assert cluster.list_jobs("%i", "--states=R,PD") == []


def test_partition_without_working_node_is_input_error(cluster, project):
    cluster.run("scontrol", "update", "NodeName=cpu[1-2]", "State=DRAIN", "Reason=test")
    try:
        assert "Slurm cannot" in run_sweep(cluster, project, "--set=model=gpt-tiny", exit_code=2)
    finally:
        cluster.run("scontrol", "update", "NodeName=cpu[1-2]", "State=RESUME")


def test_unreachable_controller_is_input_error(cluster, project):
    configuration = shutil.copy(cluster.root / "slurm.conf", project)
    with Path(configuration).open("a") as file:
        file.write("SlurmctldPort=17999\n")
    output = run_sweep(
        cluster, project, "--set=model=gpt-tiny", exit_code=2, SLURM_CONF=configuration
    )
    assert "cannot reach Slurm's controller" in output
    assert not (project / "out").exists()
