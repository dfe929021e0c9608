"""Failed runs and killed commands affect nothing else, and can be resumed."""

import ipaddress
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import psutil
import pytest

from nexus_bench.redaction import anonymize_text
from tests.support.cli import (
    list_workers,
    load_records,
    read_csv,
    run_cli,
    start_cli,
    wait_until,
    write_matrix,
)

LONG_MATRIX = "matrix: {steps: [1000000, 2], parallelism: ddp}\nmeasure: convergence\nseeds: 2\n"


def read_statuses(output_directory):
    return [(row["status"], row["reason"]) for row in read_csv(output_directory / "results.csv")]


def find_connected_ranks():
    """Return both ranks of the run once they have connected to each other, or else False."""
    ranks = list_workers()
    connected = len(ranks) == 2 and all(
        any(connection.raddr for connection in rank.net_connections("tcp")) for rank in ranks
    )
    return connected and sorted(ranks, key=lambda rank: (rank.create_time(), rank.pid))


@pytest.mark.parametrize(
    ("signal_number", "status", "reason"),
    [
        (signal.SIGSEGV, "failed", "rank 1: ended by signal 11"),
        (signal.SIGKILL, "oom", "rank 1: the system ran out of memory"),
        (signal.SIGSTOP, "timeout", "no step finished in 2 s"),
    ],
)
def test_crashed_or_hung_rank_affects_only_its_cell(
    tmp_path, monkeypatch, signal_number, status, reason
):
    monkeypatch.setattr(
        "nexus_bench.runner.processes.active_run.read_oom_kill_count", count().__next__
    )

    def send_signal():
        ranks = wait_until(find_connected_ranks)
        addresses = {
            connection.laddr.ip for rank in ranks for connection in rank.net_connections("tcp")
        }
        ranks[1].send_signal(signal_number)
        if signal_number == signal.SIGSTOP:
            monkeypatch.setattr("nexus_bench.runner.processes.active_run.IDLE_TIMEOUT_S", 2)
            wait_until(lambda: not ranks[1].is_running())
            monkeypatch.undo()
        return addresses

    with ThreadPoolExecutor() as thread:
        addresses = thread.submit(send_signal)
        result = run_cli("run", write_matrix(tmp_path, LONG_MATRIX), "--out", tmp_path / "out")

    assert all(ipaddress.ip_address(address).is_loopback for address in addresses.result())
    first, _, *others = read_statuses(tmp_path / "out")
    assert (result.exit_code, first[0], others) == (3, status, [("ok", "")] * 2)
    assert reason in first[1]
    assert not list_workers()


FULL_DISK_PLUGIN = """
from pathlib import Path
from nexus.kernels import compile as kernels
from nexus.training.optimizers import Lion

def raise_disk_full(*_):
    raise OSError("No space left on device")

def lion(params, lr=0.001):
    kernels._compile_elementwise_kernel = raise_disk_full
    kernels.find_missing_toolchain = lambda device: None
    return Lion(params, lr=lr, compile=Path("full").exists())
"""


def test_compiler_failure_fails_run_and_is_retried(tmp_path):
    (tmp_path / "plugin.py").write_text(FULL_DISK_PLUGIN)
    text = "matrix: {optimizer: plugin.py:lion}\nmeasure: convergence\nseeds: 1\n"
    command = "run", write_matrix(tmp_path, text), "--out", tmp_path / "out"
    (tmp_path / "full").touch()
    assert run_cli(*command).exit_code == 3
    ((status, reason),) = read_statuses(tmp_path / "out")
    assert (status, reason.startswith("the compiler failed")) == ("failed", True)
    (log,) = tmp_path.glob("out/logs/*")
    assert "No space left on device" in log.read_text()

    (tmp_path / "full").unlink()
    assert run_cli(*command).exit_code == 0
    assert read_statuses(tmp_path / "out") == [("ok", "")]


FAULTY_MODEL = """
import os, time
import torch.distributed as dist
from nexus_bench.workloads.decoder import Decoder

def decoder(vocab_size):
    model, passes = Decoder(2, 16, 2, vocab_size, False), []

    def fault(*_):
        passes.append(None)
        if dist.is_initialized() and dist.get_rank() == 1 and len(passes) > 20:
            {}

    model.blocks[1].register_forward_pre_hook(fault)
    return model
"""


@pytest.mark.faults
@pytest.mark.parametrize("parallelism", ["cp", "tp", "pp", "zero++"])
@pytest.mark.parametrize(
    ("fault", "status", "reason"),
    [
        ("raise OSError('the link is down')", "failed", "rank 1: OSError: the link is down"),
        ("os._exit(7)", "failed", "rank 1: exited with code 7"),
        ("time.sleep(1000)", "timeout", "after the timeout of 15 s"),
    ],
)
def test_fault_under_model_parallelism_is_attributed_to_its_rank(
    tmp_path, parallelism, fault, status, reason
):
    """The other rank is blocked in a collective, and must not be reported as the cause."""
    (tmp_path / "faulty.py").write_text(FAULTY_MODEL.format(fault))
    text = f"""
        matrix: {{model: 'faulty.py:decoder', parallelism: {parallelism}, steps: 99, timeout: 15}}
        measure: convergence
        seeds: 1
    """
    result = run_cli("run", write_matrix(tmp_path, text), "--out", tmp_path / "out")
    ((actual_status, actual_reason),) = read_statuses(tmp_path / "out")
    assert (result.exit_code, actual_status) == (3, status)
    assert reason in actual_reason
    assert not list_workers()


def test_failures_are_retried_and_divergence_is_not(tmp_path):
    matrix = """
        include:
          - {optimizer: {lr: 1e30}}
          - {model: {vocab_size: 1e13}}
          - {steps: 1000000, timeout: 0.5}
        measure: convergence
        seeds: 1
    """
    command = ("run", write_matrix(tmp_path, matrix), "--out", tmp_path / "out")
    assert run_cli(*command).exit_code == 3
    assert [status for status, _ in read_statuses(tmp_path / "out")] == [
        "ok",
        "diverged",
        "oom",
        "timeout",
    ]
    (log,) = (tmp_path / "out/logs").iterdir()
    assert 'File "decoder.py"' in log.read_text()

    before = load_records(tmp_path / "out")
    assert run_cli(*command).exit_code == 3
    repeated = [
        r["status"] for name, r in load_records(tmp_path / "out").items() if r != before[name]
    ]
    assert sorted(repeated) == ["oom", "timeout"]


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.slow
def test_killed_command_leaves_no_process_and_resumes(tmp_path, signal_number):
    text = "matrix: {steps: [2, 3, 1000000], parallelism: ddp}\nmeasure: convergence\nseeds: 1"
    matrix, output_directory = write_matrix(tmp_path, text), tmp_path / "out"
    (scratch := tmp_path / "scratch").mkdir()
    command = start_cli(
        "run", matrix, "--out", output_directory, env=os.environ | {"TMPDIR": str(scratch)}
    )
    wait_until(
        lambda: len(load_records(output_directory)) == 2 and len(list_workers(command.pid)) == 2
    )
    descendants, finished = (
        psutil.Process(command.pid).children(recursive=True),
        load_records(output_directory),
    )

    second = run_cli("run", matrix, "--out", output_directory)
    assert (second.exit_code, "another nexus-bench" in second.stderr) == (2, True)

    os.killpg(command.pid, signal_number)
    assert "Traceback" not in command.communicate()[0]
    assert command.returncode == (130 if signal_number == signal.SIGINT else -signal_number)
    wait_until(lambda: not any(map(is_alive, descendants)), seconds=10)
    assert not list(scratch.glob("nexus-bench-*"))

    run_cli("report", output_directory)
    assert [status for status, _ in read_statuses(output_directory)] == ["ok", "ok", "skipped"]
    assert (
        "1 run finished"
        in run_cli("run", matrix, "--out", output_directory, "--set=steps=[2, 3, 4]").stderr
    )
    assert finished.items() < load_records(output_directory).items()


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        ('File "/home/ada lovelace/my code/model.py", line 3', 'File "model.py", line 3'),
        ("cannot open /scratch/ada/data.bin: no space", "cannot open data.bin: no space"),
        (
            "3/4 of a/b, see https://pytorch.org/docs/x",
            "3/4 of a/b, see https://pytorch.org/docs/x",
        ),
    ],
)
def test_anonymize_text_removes_directories(error, expected):
    assert anonymize_text(error) == expected
