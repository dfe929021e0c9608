"""The state that a worker inherits from the fork server."""

import subprocess
import sys

# The race is too brief to provoke under the real server's memory layout, but not under this one's.
SERVER = """
import os, pickle, sys, threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe
from pathlib import Path

import torch

from nexus_bench.runner.processes.fork_server import _run_worker

torch.set_num_threads(1)
weight, barrier = torch.ones(1 << 16), threading.Barrier(6)

def load_weight(_):
    barrier.wait()
    return weight.double().numel()

def load_model():
    with ThreadPoolExecutor(6) as pool:
        return len(list(pool.map(load_weight, range(6))))

for _ in range(20):
    ours, theirs = Pipe()
    if (pid := os.fork()) == 0:
        request = pickle.dumps(("call", "__main__:load_model", ()))
        _run_worker(theirs, request, {}, Path(sys.argv[1]))
        os._exit(0)
    print(ours.recv(), flush=True)
    ours.send(None)
    os.waitpid(pid, 0)
"""


def test_threads_that_start_at_once_can_use_torch(tmp_path):
    """transformers loads weights in this way, which could raise "Invalid thread pool"."""
    output = subprocess.check_output([sys.executable, "-c", SERVER, tmp_path / "log"], text=True)
    assert output.splitlines() == 20 * ["('value', 6)"]
