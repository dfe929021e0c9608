"""The suite on a real GPU: `pytest -m gpu`."""

import pytest
import torch

from nexus_bench.harness.training import TrainingRun
from nexus_bench.workloads.data.builtin_text import generate_synthetic
from tests.support.cli import load_records, read_csv, run_cli, write_matrix
from tests.support.jobs import create_small_job

pytestmark = pytest.mark.gpu


def test_each_precision_and_parallelism_matches_cpu_loss(tmp_path):
    ranks = min(2, torch.cuda.device_count())
    matrix = f"""
        matrix: {{device: auto, precision: [fp32, tf32, bf16, fp16]}}
        include:
          - {{parallelism: [{{name: ddp, ranks: {ranks}}}, {{name: fsdp2, ranks: {ranks}}}]}}
          - {{device: cpu}}
        measure: [memory, convergence]
        seeds: 1
    """
    result = run_cli("run", write_matrix(tmp_path, matrix), "--out", tmp_path / "out")
    assert result.exit_code == 0, result.output
    *on_gpu, on_cpu = read_csv(tmp_path / "out/results.csv")
    for row in on_gpu:
        assert (row["device"], row["status"]) == ("cuda", "ok")
        assert float(row["val_loss"]) == pytest.approx(float(on_cpu["val_loss"]), rel=0.02)
    assert on_gpu[0]["optimizer_bytes"] == on_cpu["optimizer_bytes"]
    measured = load_records(tmp_path / "out").values()
    assert "CUDA allocator" in {
        record["memory"]["method"] for record in measured if record["memory"]
    }
    assert "nccl" in {record["code_path"].get("collectives") for record in measured}


@pytest.mark.parametrize("optimizer", ["adamw", "lion"])
def test_step_never_synchronizes_gpu(optimizer):
    job = create_small_job(
        "throughput", device="cuda", precision="bf16", accumulation=2, optimizer=optimizer
    )
    training = TrainingRun(job, generate_synthetic(), lambda fraction: None)
    training.warm_up()
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = training.run_step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result.loss.isfinite()
