"""The Ray and torchrun executors match the local one, which assigns GPUs exclusively."""

import os
import pickle
import socket
import tempfile
from dataclasses import replace
from pathlib import Path
from threading import Thread

import pytest

from nexus_bench.errors import InputError, RunnerError
from nexus_bench.records.record import Outcome
from nexus_bench.runner.executors import select_executor
from nexus_bench.runner.executors.file_staging import StagedFiles, deserialize_job, fingerprint_path
from nexus_bench.runner.executors.local import LocalExecutor
from nexus_bench.runner.machine import detect_machine
from nexus_bench.runner.resources import get_resource_request
from nexus_bench.spec.gpus import Gpu
from nexus_bench.spec.matrix import load_matrix
from tests.support.cli import read_csv, run_cli, run_in_namespace, write_matrix
from tests.support.jobs import create_small_job

MATRIX = """
base:
  model: {layers: 1, width: 16}
  data: {name: text/corpus.txt, validation_tokens: 64}
  optimizer: {name: "plugin.py:Sgd", lr: 0.1}
  steps: 8
  batch_size: 4
  seq_len: 8
  device: cpu
  threads: 1
matrix: {parallelism: [single, {name: fsdp2, ranks_per_node: 1}]}
include: [{data: synthetic}]
measure: [memory, communication, convergence]
seeds: 1
"""
OPTIMIZER = """
import os, time
import psutil, torch
from helper import MOMENTUM

class Sgd(torch.optim.SGD):
    def __init__(self, params, lr):
        super().__init__(params, lr, momentum=MOMENTUM)
        self.steps = 0

    def step(self):
        self.steps += 1
        if self.steps == 7 and "SCRATCH" in os.environ:
            worker = next(p for p in psutil.Process().parents() if p.name().startswith("ray::"))
            try:
                with open(os.environ["SCRATCH"] + "/worker_pid", "x") as file:
                    file.write(str(worker.pid))
                time.sleep(600)
            except FileExistsError:
                pass
        if self.steps == 7 and os.environ.get("FAILING_RANK") == os.environ.get("RANK", ""):
            raise RuntimeError("injected")
        super().step()
"""
TIMED_MATRIX = """
base: {model: {layers: 1, width: 16}, data: synthetic, seq_len: 8, device: cpu, threads: 1}
matrix: {optimizer: "timed.py:Sgd"}
measure: throughput
rounds: 4
"""
TIMED_OPTIMIZER = """
import os, socket, time
from pathlib import Path
import psutil, torch

class Sgd(torch.optim.SGD):
    steps = 0

    def step(self):
        self.steps += 1
        if self.steps == 7:
            hosts = Path(os.environ["SCRATCH"], "hosts")
            with hosts.open("a") as file:
                print(socket.gethostname(), file=file)
            if len(hosts.read_text().split()) == 3:
                raylet = next(p for p in psutil.Process().parents() if p.name() == "raylet")
                hosts.with_name("raylet_pid").write_text(str(raylet.pid))
                time.sleep(600)
        super().step()
"""
DETERMINISTIC_COLUMNS = (
    "cell",
    "status",
    "peak_bytes",
    "optimizer_bytes",
    "cross_node_bytes",
    "val_loss",
)


def read_deterministic_columns(output_directory):
    return [
        [row[column] for column in DETERMINISTIC_COLUMNS]
        for row in read_csv(output_directory / "results.csv")
    ]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("project")
    (directory / "text").mkdir()
    (directory / "text/corpus.txt").write_text(
        "".join(f"{n} times {n} is {n * n}\n" for n in range(300))
    )
    for name, text in {
        "m.yaml": MATRIX,
        "plugin.py": OPTIMIZER,
        "timed.yaml": TIMED_MATRIX,
        "timed.py": TIMED_OPTIMIZER,
        "helper.py": "MOMENTUM = 0.5",
    }.items():
        (directory / name).write_text(text)
    result = run_cli("run", directory / "m.yaml", "--out", directory / "local")
    assert result.exit_code == 0, result.output
    return directory


@pytest.mark.slow
def test_two_ray_nodes_match_local_results_after_worker_is_killed(project):
    pytest.importorskip("ray")
    script = Path(__file__).with_name("ray_scenario.sh").read_text()
    with tempfile.TemporaryDirectory() as scratch:  # short, since Ray keeps sockets in it
        process = run_in_namespace(
            script, project, SCRATCH=scratch, NEXUS_BENCH_CACHE=f"{scratch}/cache"
        )
    logs = {path.stem: path.read_text() for path in project.glob("*.log")}
    assert process.returncode == 0, (process.stderr, logs)
    assert "Running on 2 nodes." in logs["ray"]
    assert read_deterministic_columns(project / "ray") == read_deterministic_columns(
        project / "local"
    )
    assert "No run was missing." in logs["resumed"]
    hosts = logs["hosts"].split()
    assert (hosts[:3], set(hosts[3:])) == (["node-1"] * 3, {"node-2"})
    assert "needs 3 CPUs on one node" in logs["small"]
    assert "corpus.txt is missing on 2 nodes" in " ".join(logs["absent"].split())
    assert [logs[name][-7:] for name in ("small", "absent")] == ["exit 2\n"] * 2


@pytest.mark.slow
def test_node_with_different_model_revision_fails_run(project):
    pytest.importorskip("ray")
    from nexus_bench.runner.executors import ray as ray_executor

    job = create_small_job("memory", data=str(project / "text/corpus.txt"))
    expected = ray_executor._get_input_digests(job.settings) | {"model": "another commit"}
    with pytest.raises(RunnerError, match="its model differs from the driver's"):
        ray_executor._run_on_node._function(pickle.dumps(job), None, expected)


def test_unreachable_cluster_is_input_error(project, monkeypatch):
    pytest.importorskip("ray")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        for value, cause in {address: "no Ray cluster answers", "auto": "HOST:PORT"}.items():
            monkeypatch.setenv("RAY_ADDRESS", value)
            result = run_cli("run", project / "m.yaml", "--executor=ray", "--out", project / "none")
            assert (result.exit_code, cause in result.output) == (2, True)
    assert not (project / "none").exists()


@pytest.mark.parametrize(
    ("response", "cause"), [(b"HTTP/1.0 400\r\n", "another"), (b"", "timed out")]
)
def test_port_without_ray_is_rejected_quickly(tmp_path, monkeypatch, response, cause):
    """Examples are Ray's dashboard, and a tunnel whose remote end is closed."""
    pytest.importorskip("ray")
    monkeypatch.setattr(
        "nexus_bench.runner.executors.ray_address.CONNECT_TIMEOUT_S", 5 if response else 0.1
    )

    def serve():
        with server.accept()[0] as connection:
            connection.sendall(response)
            while connection.recv(99) and not response:
                pass

    with socket.create_server(("127.0.0.1", 0)) as server:
        Thread(target=serve, daemon=True).start()
        monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{server.getsockname()[1]}")
        result = run_cli(
            "run", write_matrix(tmp_path, ""), "--executor=ray", "--out", tmp_path / "o"
        )
    assert (result.exit_code, cause in result.output) == (2, True), result.output


def test_torchrun_executor_is_selected_only_under_torchrun(monkeypatch):
    monkeypatch.delenv("TORCHELASTIC_RUN_ID", raising=False)
    assert [select_executor(name) for name in ("local", "ray")] == ["local", "ray"]
    with pytest.raises(InputError, match="needs `torchrun"):
        select_executor("torchrun")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "1")
    assert select_executor("local") == select_executor("torchrun") == "torchrun"
    with pytest.raises(InputError, match="ray is incompatible with torchrun"):
        select_executor("ray")


TWO_NODES = """
node() {
  GLOO_SOCKET_IFNAME=lo torchrun --nnodes=2 --node-rank=$1 --master-addr=127.0.0.1 \\
    -m nexus_bench run m.yaml --out "$OUT"
}
node 1 & node 0
"""


@pytest.mark.slow
def test_cell_spans_two_nodes_under_torchrun(project):
    process = run_in_namespace(TWO_NODES, project, OUT="spanning")
    assert process.returncode == 0, process.stdout + process.stderr
    assert read_deterministic_columns(project / "spanning") == read_deterministic_columns(
        project / "local"
    )


@pytest.mark.faults
def test_failure_on_remote_node_affects_only_its_cell(project):
    run_in_namespace(TWO_NODES, project, OUT="failing", FAILING_RANK="1")
    single, sharded, other = read_csv(project / "failing/results.csv")
    assert (single["status"], sharded["status"], other["status"]) == ("ok", "failed", "ok")
    assert sharded["reason"] == "rank 1: RuntimeError: injected"


@pytest.mark.faults
def test_node_with_different_data_fails_its_cell(project, tmp_path):
    (tmp_path / "corpus.txt").write_text("".join(f"line {n} differs\n" for n in range(300)))
    script = TWO_NODES.replace(
        "node 1 &",
        f"export -f node; unshare --mount bash -c 'mount --bind {tmp_path} text && node 1' &",
    )
    run_in_namespace(script, project, OUT="different")
    single, sharded, _ = read_csv(project / "different/results.csv")
    assert (single["status"], sharded["status"]) == ("ok", "failed")
    assert sharded["reason"].startswith("rank 1: its data differs from rank 0's")


def test_timeout_reports_stack_frame_of_each_rank(tmp_path, monkeypatch):
    (tmp_path / "plugin.py").write_text(
        "import pathlib, time, torch\n"
        "class Stuck(torch.optim.SGD):\n"
        "    def step(self):\n"
        "        if torch.distributed.is_initialized() and torch.distributed.get_rank() == 1:\n"
        f"            pathlib.Path('{tmp_path}/hangs').touch(); time.sleep(600)\n"
    )
    # The timeout expires only once the rank hangs, however slowly the run starts.
    elapsed_s = property(lambda run: 1000 * (tmp_path / "hangs").exists())
    monkeypatch.setattr("nexus_bench.runner.processes.active_run.ActiveRun.elapsed_s", elapsed_s)
    optimizer = "{name: 'plugin.py:Stuck', lr: 0.1}"
    text = f"matrix: {{optimizer: {optimizer}, parallelism: ddp, timeout: 999}}\nmeasure: memory"
    result = run_cli("run", write_matrix(tmp_path, text + "\nseeds: 1"), "--out", tmp_path / "out")
    (row,) = read_csv(tmp_path / "out/results.csv")
    assert (result.exit_code, row["status"]) == (3, "timeout")
    assert "rank 1: in step (plugin.py:5)" in row["reason"]
    assert "rank 0: in " in row["reason"]


def test_only_used_files_are_staged(tmp_path):
    files = ["work/plugin.py", "work/images/a/1.png", "work/images/b/2.png", "shared/corpus.txt"]
    for name in [*files, "work/secret.txt", "work/images/.token", "shared/other.txt"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    matrix = tmp_path / "work/m.yaml"
    matrix.write_text("base: {model: 'plugin.py:model', data: ../shared/corpus.txt}")
    (cell,) = load_matrix(matrix).cells
    staged_files, staged = (
        StagedFiles([cell.settings], [tmp_path / f for f in files[:2]]),
        tmp_path / "to",
    )
    staged_files.copy_to(staged)
    assert {str(p.relative_to(staged)) for p in staged.rglob("*") if p.is_file()} == set(files)

    job = deserialize_job(
        staged_files.serialize_job(replace(create_small_job("memory"), settings=cell.settings)),
        staged,
    )
    assert job.settings.data.path.resolve() == staged / "shared/corpus.txt"
    assert job.settings.model.get_file() == staged / "work/plugin.py"


def test_symlinked_subdirectory_is_staged(tmp_path):
    for name in ("work/texts/a.txt", "elsewhere/b.txt"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "work/texts/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "work/m.yaml").write_text("base: {data: texts}")
    (cell,) = load_matrix(tmp_path / "work/m.yaml").cells
    StagedFiles([cell.settings], []).copy_to(tmp_path / "to")
    assert (tmp_path / "to/texts/more/b.txt").read_text() == "elsewhere/b.txt"


def test_unstaged_file_is_fingerprinted_by_contents(tmp_path):
    corpus, matrix = tmp_path / "corpus.txt", tmp_path / "work/m.yaml"
    corpus.write_text("a" * 1000)
    matrix.parent.mkdir()
    matrix.write_text(f"base: {{data: {corpus}}}")
    staged_files = StagedFiles([cell.settings for cell in load_matrix(matrix).cells], [])
    staged_files.copy_to(tmp_path / "to")
    assert not (tmp_path / "to").exists()
    os.utime(corpus, (0, 0))
    assert staged_files.expected_fingerprints == {corpus: fingerprint_path(corpus)}
    corpus.write_text("a" * 999 + "b")
    assert staged_files.expected_fingerprints[corpus] != fingerprint_path(corpus)


class StubRun:
    """Replaces a run on GPUs. It finishes after as many polls as its job's seed."""

    is_paused = False

    def __init__(self, server, job, corpus, assignments):
        self.job, self.gpus, self.pipes, self._polls = job, assignments[0].gpus, [], job.seed

    def poll(self):
        self._polls -= 1
        return Outcome() if self._polls < 0 else None

    def close(self):
        pass


def test_concurrent_runs_get_disjoint_gpus(monkeypatch):
    monkeypatch.setattr("nexus_bench.runner.executors.local.ActiveRun", StubRun)
    monkeypatch.setattr("nexus_bench.runner.executors.local.wait", lambda *_: None)
    gpus = tuple(Gpu("H100", (9, 0), id) for id in "2357")
    machine = replace(detect_machine(), cores=16, gpus=gpus)
    jobs = [
        create_small_job(
            "throughput", polls, device="cuda", parallelism=f"{{name: ddp, ranks: {ranks}}}"
        )
        for polls, ranks in [(5, 1), (1, 2), (5, 1), (2, 1), (1, 4)]
    ]
    gpus_per_poll = []

    def on_poll(running):
        gpus_per_poll.append([gpu for run in running for gpu in run.gpus])

    finished = [run for run, _ in LocalExecutor(machine).run_jobs(jobs, lambda job: True, on_poll)]
    assert [len(run.gpus) for run in finished] == [2, 1, 1, 1, 4]
    assert gpus_per_poll[0] == list("2357")
    assert all(len(set(used_gpus)) == len(used_gpus) for used_gpus in gpus_per_poll)
    assert get_resource_request(jobs[1], machine) == (8, 2)


@pytest.mark.slow
def test_sweep_resumes_under_new_torchrun_launch(project):
    script = """
        launch() { torchrun --nproc-per-node=2 --rdzv-id=$1 --master-addr=127.0.0.1 \\
            --master-port=$1 -m nexus_bench run m.yaml --set measure=memory --out resumed; }
        export GLOO_SOCKET_IFNAME=lo
        launch 29500 > first.txt 2>&1 && NCCL_DEBUG=INFO PATH=/nonexistent:$PATH launch 29501
    """
    process = run_in_namespace(script, project)
    assert "3 runs finished." in (project / "first.txt").read_text()
    assert "No run was missing." in process.stderr, process.stdout + process.stderr
