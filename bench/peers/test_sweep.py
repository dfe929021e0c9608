"""A full sweep, compared with the same training in a fresh process for each run."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from nexus.training._utils.device_profile import has_native_cpu_matmul
from nexus_bench.runner.machine import detect_machine
from tests.support.cli import load_records

MATRIX = """
base: {model: gpt-tiny, data: synthetic, steps: STEPS, eval_interval: STEPS, device: cpu}
matrix:
  optimizer: [adamw, lion, muon, {name: "torch.optim:SGD", lr: 0.3, momentum: 0.9}]
  precision: [fp32, bf16]
  schedule: [cosine, wsd, constant]
measure: convergence
seeds: 1
"""
KNOWN_MISS = {
    "cause": "A sweep saves only each process's startup time, and the training steps, which both "
    "sides run, take about as long",
    "tolerated": 1.4,
}


def run_python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@pytest.mark.skipif(
    not has_native_cpu_matmul(torch.bfloat16),
    reason="only the sweep would emulate bf16 matmuls in fp32, which is several times faster",
)
@pytest.mark.parametrize("steps", [200, 50])  # the default, and a short trial
def test_24_cells(time_interleaved, compare, tmp_path, steps):
    """The sweep also starts its server, checks the plug-in, and draws its report."""
    (tmp_path / "m.yaml").write_text(MATRIX.replace("STEPS", str(steps)))
    command = ["-m", "nexus_bench", "run", tmp_path / "m.yaml", "--out", tmp_path / "out"]
    (sweep_s,) = time_interleaved(lambda: run_python(*command), rounds=1, warmup=0)
    runs = list(load_records(tmp_path / "out").values())
    assert len(runs) == 24

    start = time.perf_counter()
    with ThreadPoolExecutor(detect_machine().cores) as pool:
        losses = list(pool.map(lambda run: float(run_python("-c", run["code"])), runs))
    fresh_s = time.perf_counter() - start
    for run, loss in zip(runs, losses, strict=True):
        assert run["basis"] == "emulated" or loss == run["convergence"]["val_loss"]

    miss = KNOWN_MISS if steps == 200 else {}
    size, peer = f"24 cells of {steps} steps", "a fresh process for each"
    compare("A sweep with its report", size, sweep_s, fresh_s, peer, at_least=2, **miss)
