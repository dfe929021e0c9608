"""Running a ladder: the order of its rungs, and `--time-limit`."""

import pytest

from tests.support.cli import load_records, read_csv, run_cli, write_matrix

LADDER = """
    ladder: [{steps: 2}, {steps: %d}]
    measure: [convergence]
    seeds: 1
    tune: 3
    claims: [{id: same, metric: val_loss, cell: {accumulation: 2}, kind: at_most, figure: 2}]
"""


@pytest.mark.slow
def test_lower_rung_finishes_before_the_next_starts(tmp_path):
    result = run_cli("run", write_matrix(tmp_path, LADDER % 4), "--out", tmp_path / "out")
    assert result.exit_code == 0
    records = sorted(load_records(tmp_path / "out").values(), key=lambda record: record["finished"])
    assert [record["settings"]["steps"] for record in records] == [2] * 5 + [4] * 5


@pytest.mark.slow
def test_time_limit_ends_the_active_runs_and_reports_the_complete_rung(tmp_path):
    matrix, output_directory = write_matrix(tmp_path, LADDER % 10**7), tmp_path / "out"
    assert (
        run_cli("run", matrix, "--out", output_directory, "--set", "ladder=[{steps: 2}]").exit_code
        == 0
    )
    finished = load_records(output_directory)

    result = run_cli("run", matrix, "--out", output_directory, "--time-limit", "1s")
    assert result.exit_code == 3
    assert "Run the same command to resume" in result.output
    assert load_records(output_directory) == finished
    (claim,) = read_csv(output_directory / "claims.csv")
    assert claim["scale_count"] == "1"
    assert "no complete result at 320M tokens" in claim["note"]


@pytest.mark.parametrize(
    "arguments", [["8"], ["0m"], ["-1m"], ["8 minutes"], ["8m", "--against", "HEAD"]]
)
def test_invalid_time_limit_is_rejected(arguments):
    result = run_cli("run", "quickstart", "--time-limit", *arguments)
    assert result.exit_code == 2
    assert "--time-limit" in result.output
