"""The low precisions as cells of a matrix, and the metrics of their claims."""

import pytest

from tests.support.cli import read_csv, run_cli, write_matrix
from tests.support.jobs import create_small_job, estimate_in_process, measure_in_process

HIDDEN_WEIGHT_COUNT = 2 * (4 * 32 * 32 + 3 * 32 * 96)


@pytest.mark.parametrize(
    ("precision", "bytes_per_weight"),
    [
        ("fp32", 4),
        ("fp8", 4),
        ("{name: mxfp8, master_weights: false}", 33 / 32),
        ("{name: mxfp4, master_weights: false}", 17 / 32),
    ],
)
def test_layer_bytes_match_the_storage_format(precision, bytes_per_weight):
    outcome = measure_in_process(create_small_job("memory", precision=precision))
    assert outcome.memory.layer_bytes == HIDDEN_WEIGHT_COUNT * bytes_per_weight
    assert outcome.basis == ("measured" if precision == "fp32" else "emulated")


@pytest.mark.slow
def test_an_estimate_on_fake_tensors_gives_the_same_bytes():
    job = create_small_job("memory", precision="{name: mxfp4, master_weights: false}")
    traced, measured = estimate_in_process(job).memory, measure_in_process(job).memory
    assert traced.param_bytes == measured.param_bytes
    assert traced.activation_bytes == pytest.approx(measured.activation_bytes, rel=0.02)


def test_each_mantissa_bit_halves_the_quantization_error():
    metrics = measure_in_process(
        create_small_job("convergence", precision="fp8", steps=2)
    ).convergence.figures
    # With m mantissa bits, the relative rounding error is about 0.21 / 2^m.
    expected = {"weight_error": 0.21 / 8, "activation_error": 0.21 / 8, "gradient_error": 0.21 / 4}
    expected["quantization_error"] = sum(expected.values()) / 3
    assert metrics == pytest.approx(expected, rel=0.05)


@pytest.mark.slow
def test_the_claims_get_their_verdicts(tmp_path):
    verdicts = {
        "mxfp8-weights": "confirmed",
        "mxfp8-weights-master": "refuted",
        "mxfp8-accuracy": "confirmed",
        "fp8-overhead": "not measured",
    }
    matrix = f"""
        matrix: {{precision: [bf16], model: {{width: 32}}}}  # shorter rows store a full scale too
        measure: [memory]
        claims: {list(verdicts)}
    """
    result = run_cli("run", write_matrix(tmp_path, matrix), "--out", tmp_path / "out")
    assert result.exit_code == 0, result.output
    assert {
        row["claim"]: row["verdict"] for row in read_csv(tmp_path / "out/claims.csv")
    } == verdicts
