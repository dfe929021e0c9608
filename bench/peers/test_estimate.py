"""The time and memory that estimating a 7B model takes, through the command line."""

import contextlib
import subprocess
import sys
import time

import psutil
import pytest

from nexus_bench.records.io import read_records

MATRIX = """
base: {{model: llama-7b, device: h100, precision: bf16, seq_len: 4096, batch_size: {ranks}}}
matrix: {{parallelism: {{name: {parallelism}, ranks: {ranks}, ranks_per_node: 8}}}}
"""
QUANTIZER_CAUSE = (
    "each operator on fake tensors takes about 0.3 ms of Python, and the quantized collectives "
    "nearly double their number"
)


@pytest.mark.parametrize("parallelism", ["fsdp2", "zero++"])
@pytest.mark.parametrize(("ranks", "limit_s"), [(8, 10), (1024, 30)])
def test_a_7b_cell(compare, tmp_path, parallelism, ranks, limit_s):
    (tmp_path / "m.yaml").write_text(MATRIX.format(parallelism=parallelism, ranks=ranks))
    command = [sys.executable, "-m", "nexus_bench", "estimate", "m.yaml", "--out", "out"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as process:
        peak_rss = 0
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                processes = psutil.Process(process.pid).children(recursive=True)
                peak_rss = max([peak_rss, *(child.memory_info().rss for child in processes)])
            time.sleep(0.2)
    ((record,),) = read_records(tmp_path / "out").values()
    assert record.status == "ok"
    size = f"llama-7b, {parallelism} on {ranks:,} ranks"
    known_miss = {"cause": QUANTIZER_CAUSE, "tolerated": 2 * limit_s} if "++" in parallelism else {}
    compare("Estimating a cell", size, record.wall_s, at_most=limit_s, **known_miss)
    compare("The memory of its process", size, peak_rss / 1e9, unit="GB", at_most=2)
