"""Workers get their assigned GPUs. The device is mocked."""

import os
import textwrap
import time
from dataclasses import replace

import pytest

from nexus_bench.runner.machine import detect_machine
from nexus_bench.runner.processes.client import ForkServer
from nexus_bench.runner.processes.visible_gpus import get_visible_gpu_ids, restrict_visible_gpus
from nexus_bench.spec.gpus import Gpu
from tests.support.jobs import create_small_job

UNSAFE_IMPORTS = {
    "initializes_cuda": "torch.cuda._initialized = True",
    "starts_thread": "threading.Thread(target=threading.Event().wait, daemon=True).start()",
    "raises": "raise RuntimeError('no device')",
    "crashes": "os.abort()",
}
INSPECTOR = """
    import sys
    import torch

    def inspect_worker(names):
        torch.set_num_threads(2)
        total = torch.ones(2**20).sum().item()  # hangs if the parent had started OpenMP's threads
        return [name for name in names if name in sys.modules], torch.cuda.is_initialized(), total
"""


def test_fork_server_keeps_only_imports_that_leave_forking_safe(tmp_path, monkeypatch):
    imports = UNSAFE_IMPORTS | {"computes": "torch.ones(2**20).sum()"}
    for name, statement in imports.items():
        (tmp_path / f"{name}.py").write_text(f"import os, threading, torch\n{statement}\n")
    (tmp_path / "inspector.py").write_text(textwrap.dedent(INSPECTOR))
    monkeypatch.syspath_prepend(tmp_path)
    server = ForkServer()
    try:
        for name in imports:
            server.preload([name])
        worker = server.start_call("inspector:inspect_worker", (list(imports),), tmp_path / "log")
        assert worker.pipe.poll(120)
        assert worker.pipe.recv() == ("value", (["computes"], False, 2**20))
        standby = worker.process.parent()
    finally:
        server.close()
    deadline = time.monotonic() + 10
    while standby.is_running() and standby.status() != "zombie":
        assert time.monotonic() < deadline, "the standby outlived the server"


@pytest.mark.parametrize(
    ("variables", "is_rocm", "expected"),
    [
        ({}, False, ["0", "1"]),
        ({"CUDA_VISIBLE_DEVICES": "5, 3", "HIP_VISIBLE_DEVICES": "6,7"}, False, ["5", "3"]),
        ({"CUDA_VISIBLE_DEVICES": "5,3", "HIP_VISIBLE_DEVICES": "6,7"}, True, ["6", "7"]),
        ({"CUDA_VISIBLE_DEVICES": "5,3"}, True, ["5", "3"]),
        ({"ROCR_VISIBLE_DEVICES": "4,6"}, True, ["0", "1"]),
    ],
)
def test_worker_sees_only_its_own_gpu(monkeypatch, variables, is_rocm, expected):
    import torch

    monkeypatch.setattr(os, "environ", dict(variables))
    monkeypatch.setattr(torch.version, "hip", "7" if is_rocm else None)
    assert get_visible_gpu_ids(2, is_rocm) == expected
    restrict_visible_gpus(expected[1:])
    assert torch.cuda._parse_visible_devices() == [int(expected[1])]


@pytest.mark.parametrize(
    ("device", "rank_count", "expected"),
    [("cuda", 1, 8), ("cuda", 8, 64), ("cuda", 16, 128), ("cpu", 1, 64), ("cpu", 16, 128)],
)
def test_ranks_share_only_cores_of_their_node(device, rank_count, expected):
    node = replace(detect_machine(), cores=64, gpus=(Gpu("H100", (9, 0)),) * 8)
    parallelism = f"{{name: ddp, ranks: {rank_count}}}"
    settings = create_small_job("throughput", device=device, parallelism=parallelism).settings
    assert node.span_nodes(world_size=16, ranks_per_node=8).get_core_count(settings) == expected
