"""`nexus-bench estimate` and `--budget`."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nexus_bench.analysis.drift_correction import estimate_step_time_ratio
from nexus_bench.analysis.study import load_study
from nexus_bench.runner.planning.memory_budget import propose_rank_count
from nexus_bench.spec.compatibility import get_skip_reason
from nexus_bench.spec.gpus import COMPUTE_CAPABILITIES, Gpu
from nexus_bench.spec.matrix import load_matrix
from tests.support.cli import load_records, read_csv, run_cli, write_matrix
from tests.support.jobs import create_small_job

# 52M parameters: 16 bytes for each are 0.85 GB, and the activations are negligible.
LARGE_MODEL_MATRIX = """
base: {model: {layers: 4, width: 1024, heads: 8}, batch_size: 8, seq_len: 8, device: h100}
matrix:
  parallelism: [single, {name: fsdp2, ranks: {sweep: [1, 2]}}]
claims:
  - lion-overhead
  - {id: small, metric: param_bytes, unit: GB, kind: at_most, figure: 0.2, cell: {clip: 1}}
"""


@pytest.fixture(scope="module")
def estimate(tmp_path_factory):
    directory = tmp_path_factory.mktemp("estimate")
    (directory / "m.yaml").write_text(LARGE_MODEL_MATRIX)
    result = run_cli(
        "estimate", directory / "m.yaml", "--out", directory / "out", "--budget", "0.35 gb"
    )
    assert result.exit_code == 0, result.output
    return directory / "out", result.output


def test_estimated_rows_have_no_step_time_or_loss(estimate):
    rows = [row for row in read_csv(estimate[0] / "results.csv") if row["status"] == "ok"]
    assert {(row["basis"], row["step_s"], row["val_loss"]) for row in rows} == {
        ("estimated", "", "")
    }
    assert int(rows[0]["param_bytes"]) == 4 * int(rows[0]["parameters"])
    assert (estimate[0] / "figures/memory-by-ranks.svg").exists()


def test_minimum_rank_count_fits_and_one_fewer_does_not(estimate):
    rows = [row for row in read_csv(estimate[0] / "results.csv") if row["parallelism"] == "fsdp2"]
    peaks = {int(row["ranks"]): int(row["peak_bytes"]) for row in rows}
    min_ranks = min(ranks for ranks, peak in peaks.items() if peak <= 0.35e9)
    assert peaks[min_ranks - 1] > 0.35e9
    assert f"The minimum number of ranks is {min_ranks}," in " ".join(estimate[1].split())


def test_estimate_evaluates_byte_claims_but_not_time_claims(estimate):
    claims = {row["claim"]: row for row in read_csv(estimate[0] / "claims.csv")}
    assert claims["lion-overhead"]["verdict"] == "not measured"
    assert (claims["small"]["verdict"], claims["small"]["basis"]) == ("refuted", "estimated")
    weights = 4 * (4 * 1024**2 + 3 * 1024 * 2816 + 2 * 1024) + 2 * 256 * 1024 + 1024
    assert float(claims["small"]["value"]) == pytest.approx(4 * weights / 1e9)


def test_run_skips_cells_over_budget(tmp_path):
    matrix = write_matrix(tmp_path, "matrix: {seq_len: [8, 512]}\nmeasure: memory\nseeds: 1")
    result = run_cli("run", matrix, "--out", tmp_path / "out", "--budget", "1MiB")
    assert result.exit_code == 0, result.output
    small, large = read_csv(tmp_path / "out/results.csv")
    assert (small["status"], small["basis"]) == ("ok", "measured")
    assert (large["status"], large["peak_bytes"]) == ("skipped", "")
    assert "over the budget of 1,048,576" in large["reason"]
    assert [r["basis"] for r in load_records(tmp_path / "out").values()].count("measured") == 1


@pytest.mark.slow
def test_a_later_cell_is_timed_with_the_first_cell_that_fits(tmp_path):
    matrix = write_matrix(tmp_path, "measure: throughput\nrounds: 1\nbudget: 1MiB")
    for batch_sizes in ("512, 2", "512, 2, 4"):
        overrides = ["--set", f"batch_size=[{batch_sizes}]"]
        result = run_cli("run", matrix, "--out", tmp_path / "out", *overrides)
        assert result.exit_code == 0, result.output
    skipped, first, later = load_study([tmp_path / "out"]).cells
    assert (later.replaced_baseline, later.baseline) == (skipped, first)
    assert estimate_step_time_ratio(later, first)


def test_data_dependent_model_is_skipped_with_operator_name(tmp_path):
    (tmp_path / "plugin.py").write_text(
        "import torch\n"
        "class Routed(torch.nn.Embedding):\n"
        "    def forward(self, tokens):\n"
        "        return super().forward(tokens) * tokens.nonzero().numel()\n"
        "def model(vocab_size):\n"
        "    return Routed(vocab_size, vocab_size)\n"
    )
    matrix = write_matrix(tmp_path, "matrix: {model: [gpt-tiny, 'plugin.py:model']}\nseeds: 1")
    result = run_cli("estimate", matrix, "--out", tmp_path / "out")
    assert result.exit_code == 0, result.output
    _, plugin_row = read_csv(tmp_path / "out/results.csv")
    assert plugin_row["status"] == "skipped"
    assert "aten.nonzero" in plugin_row["reason"]


def test_named_gpu_determines_skipped_cells(tmp_path):
    text = "matrix: {device: [v100, a100], precision: tf32, seq_len: 1000000}\nseeds: 1"
    matrix = write_matrix(tmp_path, text)
    run_cli("estimate", matrix, "--out", tmp_path / "out")
    old, new = read_csv(tmp_path / "out/results.csv")
    assert "capability 8.0" in old["reason"]
    assert int(new["activation_bytes"]) > 4 * 1_000_000 * 256 * 4  # the logits alone
    assert "needs a GPU of type a100" in " ".join(
        run_cli("run", matrix, "--dry-run").output.split()
    )


def test_offloading_is_not_estimated():
    for settings in ({"offload": True}, {"parallelism": "{name: fsdp2, cpu_offload: true}"}):
        job = create_small_job("memory", estimate=True, device="h100", **settings)
        assert "offloading cannot be estimated" in get_skip_reason(job.settings, ())


@pytest.mark.parametrize(
    ("name", "gpu_model"),
    [
        ("NVIDIA L40S", "l40s"),
        ("NVIDIA L4", "l4"),
        ("NVIDIA A10G", "a10"),
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA GeForce RTX 4090", "rtx4090"),
    ],
)
def test_gpu_name_matches_exactly_one_model(name, gpu_model):
    assert [
        k
        for k in COMPUTE_CAPABILITIES
        if Gpu(name, COMPUTE_CAPABILITIES[gpu_model]).matches_name(k)
    ] == [gpu_model]


@pytest.mark.parametrize(
    ("text", "size"), [("80GB", 80e9), ("80gb", 80e9), ("80 GiB", 80 * 2**30), ("0.5TB", 5e11)]
)
def test_budget_accepts_decimal_and_binary_units(tmp_path, text, size):
    assert load_matrix(write_matrix(tmp_path, ""), [f"budget={text}"]).budget == size


@pytest.mark.parametrize("text", ["80", "-1GB", "much", ""])
def test_invalid_budget_is_rejected(tmp_path, text):
    result = run_cli(
        "estimate", write_matrix(tmp_path, ""), "--out", tmp_path / "o", f"--budget={text}"
    )
    assert (result.exit_code, "budget" in result.output) == (2, True)


@given(
    floor=st.integers(0, 100),
    sharded=st.integers(0, 10**5),
    rows=st.integers(0, 512),
    spacing=st.sampled_from([1, 8]),
    start=st.integers(0, 60),
)
def test_rank_search_matches_exhaustive_search(floor, sharded, rows, spacing, start):
    def compute_peak(ranks):
        return 1 + floor + sharded // ranks + 10 * -(-rows // ranks)

    counts = list(range(spacing, 513, spacing))
    peaks = {counts[start]: compute_peak(counts[start])}
    while ranks := propose_rank_count(counts, peaks, budget=300, interpolate=len(peaks) <= 5):
        peaks[ranks] = compute_peak(ranks)
    fitting = [ranks for ranks in counts if compute_peak(ranks) <= 300]
    assert min((n for n in peaks if peaks[n] <= 300), default=None) == min(fitting, default=None)
    assert len(peaks) <= 16
