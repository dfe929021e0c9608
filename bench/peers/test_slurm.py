"""The overhead of the Slurm executor, on an idle cluster that runs on this machine."""

import time

from nexus_bench.records.io import read_records
from nexus_bench.runner.machine import detect_machine
from tests.support.slurm_cluster import start_slurm_cluster

RUN_COUNT = 100
MATRIX = f"""
base:
  model: {{name: gpt-tiny, layers: 1, width: 16}}
  data: {{name: synthetic, validation_tokens: 64}}
  optimizer: {{name: adamw, lr: 0.01}}
  steps: 1
  batch_size: 4
  seq_len: 8
  device: cpu
  threads: 1
measure: convergence
seeds: {RUN_COUNT}
"""


def time_sweep(cluster, name, *arguments):
    """Return the seconds until the first record, and the mean seconds between records."""
    start_time = time.time()
    cluster.run("python", "-m", "nexus_bench", "run", "m.yaml", "--out", name, *arguments)
    times = [
        record.finished.timestamp() for (record,) in read_records(cluster.root / name).values()
    ]
    assert len(times) == RUN_COUNT
    return min(times) - start_time, (max(times) - min(times)) / (RUN_COUNT - 1)


def test_overhead_of_a_run(compare):
    with start_slurm_cluster() as cluster:
        (cluster.root / "m.yaml").write_text(MATRIX)
        cap = f"--sbatch=--array=%{detect_machine().cores}"
        local = time_sweep(cluster, "local")
        slurm = time_sweep(cluster, "slurm", "--executor=slurm", cap)
    size, peer = f"{RUN_COUNT} runs of one step", "the local executor"
    compare("Time to the first result under Slurm", size, slurm[0], local[0], peer, at_most=3)
    compare("Each further run under Slurm", size, slurm[1], local[1], peer, at_most=1.5)
