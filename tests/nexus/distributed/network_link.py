"""Two nodes of two ranks, in private network namespaces that one veth pair connects.

The Linux interface counters measure the traffic on that link, and `tc` can limit its bandwidth. No
other host is reachable.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from nexus.training import TrainingStep
from nexus.training.distributed import FSDP2Config, ZeroPlusPlusConfig, wrap_model_fsdp2
from nexus_bench.harness.probes.collectives import CollectiveCounter
from nexus_bench.workloads.decoder import Decoder

PAPER_CONFIG = ZeroPlusPlusConfig(ranks_per_node=2)
CELLS = {
    "fsdp2": None,
    "unquantized": replace(
        PAPER_CONFIG, quantize_weights=False, quantize_gradients=False, hierarchical_partition=False
    ),
    "zero++": PAPER_CONFIG,
    "beyond": replace(PAPER_CONFIG, difference_bits=2),
}
_KEEP_ALIVE_COMMAND = [
    "sh",
    "-c",
    "echo ready; exec cat",
]  # keeps a namespace alive until stdin is closed


def measure_link(output_directory, layers, width, rounds, bandwidth=None):
    """Return each config's inter-node bytes (counted and observed) and seconds per step."""
    if not all(map(shutil.which, ["unshare", "nsenter", "ip", "tc"])):
        pytest.skip("needs unshare, nsenter, ip and tc")
    arguments = json.dumps([str(output_directory), layers, width, rounds, bandwidth])
    with ExitStack() as processes:

        def start_process(command, **options):
            process = processes.enter_context(subprocess.Popen(command, **options))
            processes.callback(process.kill)
            return process

        def create_namespace(command):
            process = start_process(
                [*command, *_KEEP_ALIVE_COMMAND], stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
            if not process.stdout.readline():
                pytest.skip("needs the right to make a network namespace")
            return process.pid

        first = create_namespace(["unshare", "--map-root-user", "--net"])
        second = create_namespace([*_build_nsenter_command(first), "unshare", "--net"])
        _run_shell(first, f"ip link add veth0 type veth peer name veth0 netns {second}")
        nodes = []
        for node, pid in enumerate((first, second)):
            _run_shell(pid, f"ip address add 192.0.2.{node + 1}/24 dev veth0")
            _run_shell(pid, "ip link set veth0 up; ip link set lo up")
            command = [*_build_nsenter_command(pid), sys.executable, __file__, str(node), arguments]
            nodes.append(start_process(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "veth0"}))
        assert [node.wait(600) for node in nodes] == [0, 0]
    return json.loads((output_directory / "result.json").read_text())


def _build_nsenter_command(pid):
    return ["nsenter", f"--target={pid}", "--user", "--net", "--preserve-credentials"]


def _run_shell(pid, script):
    subprocess.run([*_build_nsenter_command(pid), "sh", "-ec", script], check=True)


def _read_sent_bytes():
    dist.barrier()
    sent = int(Path("/proc/self/net/dev").read_text().partition("veth0:")[2].split()[8])
    dist.barrier()
    return sent


def _time_interleaved(steps, batch, rounds):
    seconds = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            dist.barrier()
            start = time.perf_counter()
            step(batch)
            dist.barrier()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in seconds.items()}


def _run_rank(local_rank, node, output_directory, layers, width, rounds, bandwidth):
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{output_directory}/store", rank=2 * node + local_rank, world_size=4
    )
    batch, steps = tuple(torch.randint(256, (2, 2, 64))), {}
    for name, zero_config in CELLS.items():
        config = FSDP2Config(
            mixed_precision=True, reduce_dtype=torch.bfloat16, zero_plusplus=zero_config
        )
        torch.manual_seed(0)
        model = wrap_model_fsdp2(Decoder(layers, width, 4, 256, tied=False), config)
        steps[name] = TrainingStep(model, torch.optim.AdamW(model.parameters(), fused=True))
    _time_interleaved(steps, batch, 2)

    result = {"fast_s": _time_interleaved(steps, batch, rounds), "kernel": {}, "counter": {}}
    for name, step in steps.items():
        before = _read_sent_bytes()
        step(batch)
        result["kernel"][name] = _read_sent_bytes() - before
    if bandwidth:
        if local_rank == 0:
            shaping_command = (
                f"tc qdisc add dev veth0 root tbf rate {bandwidth} burst 128kb latency 100ms"
            )
            subprocess.run(shaping_command.split(), check=True)
        result["slow_s"] = _time_interleaved(steps, batch, rounds)
    for name, step in steps.items():  # last, because a dispatch mode may slow later steps
        with CollectiveCounter() as counter:
            step(batch)
        inter_node_bytes = sum(
            size for _, receiver, size in counter.transfers if receiver // 2 == 1 - node
        )
        dist.all_reduce(total := torch.tensor(int(inter_node_bytes) if node == 0 else 0))
        result["counter"][name] = total.item()
    if dist.get_rank() == 0:
        Path(output_directory, "result.json").write_text(json.dumps(result))
    dist.destroy_process_group()


if __name__ == "__main__":
    rank_arguments = int(sys.argv[1]), *json.loads(sys.argv[2])
    torch.multiprocessing.start_processes(_run_rank, rank_arguments, nprocs=2, start_method="fork")
