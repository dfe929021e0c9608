"""The documentation's examples in a process pool and under torchrun, and parallelism on GPUs."""

import pytest
import torch

from tests.support.cli import read_csv, run_cli, run_in_namespace, write_matrix
from tests.support.docs import list_block_texts

EXAMPLES = "".join(list_block_texts("parallelism.md", "python"))


def _run_examples():
    variables = {}
    exec(EXAMPLES.replace('dist.init_process_group("gloo")', ""), variables)
    return variables["loss"], tuple(variables["output"].shape)


def test_documentation_examples_run(ranks):
    ((loss, shape),) = set(ranks.run(4, _run_examples))
    assert 4 < loss < 5.5
    assert shape == (2, 100, 64)


@pytest.mark.slow
def test_documentation_examples_run_under_torchrun(ranks, tmp_path):
    """Run in a network namespace, because torchrun's store listens on every interface."""
    epilogue = (
        "open(f'loss-{dist.get_rank()}', 'w').write(str(loss))\ndist.destroy_process_group()\n"
    )
    (tmp_path / "train.py").write_text(EXAMPLES + epilogue)
    launch = "--nproc-per-node 4 --master-addr 127.0.0.1 --master-port 29500 train.py"
    result = run_in_namespace(
        f"python -m torch.distributed.run {launch}", tmp_path, GLOO_SOCKET_IFNAME="lo"
    )
    assert result.returncode == 0, result.stderr
    losses = [float(path.read_text()) for path in tmp_path.glob("loss-*")]
    assert losses == pytest.approx([loss for loss, _ in ranks.run(4, _run_examples)])


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.02), ("fp16", 0.02)]
)
def test_each_parallelism_matches_single_gpu(tmp_path, precision, tolerance):
    matrix = f"""
        matrix:
          device: cuda
          precision: {precision}
          model: {{layers: 2, width: 64}}
          seq_len: 75
          parallelism: [single, cp, tp, pp, {{name: fsdp2, cp: 2}}, {{name: fsdp2, tp: 2}}]
        measure: convergence
        seeds: 1
    """
    result = run_cli("run", write_matrix(tmp_path, matrix), "--out", tmp_path / "out")
    assert result.exit_code == 0, result.output
    single_gpu_loss, *others = (
        float(row["val_loss"]) for row in read_csv(tmp_path / "out/results.csv")
    )
    assert others == pytest.approx([single_gpu_loss] * 5, rel=tolerance)
