"""The planner's steps and baselines for cells of several scales."""

import pytest

from nexus_bench.runner.machine import detect_machine
from nexus_bench.runner.planning.plan import build_plan
from nexus_bench.runner.provenance import RunContext
from nexus_bench.runner.store import RecordStore
from nexus_bench.spec.matrix import load_matrix
from tests.support.cli import read_csv, run_cli, write_matrix

SYNTHETIC_ROW_COUNT = (2**20 - 1) // 8  # at the seq_len of `write_matrix`


@pytest.fixture
def plan_cells(tmp_path):
    def plan_cells(text, *overrides):
        store = RecordStore(tmp_path / "out", RunContext(detect_machine(), "", None))
        matrix = load_matrix(write_matrix(tmp_path, text), overrides)
        return build_plan(matrix, store).manifest.cells

    return plan_cells


def test_equal_lengths_share_their_records_however_they_are_written(plan_cells):
    epochs = 8 * 4 / SYNTHETIC_ROW_COUNT
    first, *others = plan_cells(f"include: [{{tokens: 256}}, {{epochs: {epochs}}}]")
    assert [cell.runs for cell in others] == [first.runs] * 2


def test_epochs_give_the_whole_batches_that_fit(plan_cells):
    cells = plan_cells("matrix: {epochs: [0.5, 2], batch_size: [4, 1000]}")
    assert [cell.settings["steps"] for cell in cells] == [16384, 65, 65535, 262]
    assert {cell.example_count for cell in cells} == {SYNTHETIC_ROW_COUNT}


def test_a_labeled_example_counts_as_one_token(plan_cells):
    (cell,) = plan_cells("", "data=shapes", "model=resnet-tiny", "tokens=100")
    assert cell.settings["steps"] == 25


def test_a_length_below_one_batch_is_skipped(plan_cells):
    cells = plan_cells("matrix: {tokens: [31, 32]}")
    assert [cell.skipped for cell in cells] == [
        "tokens=31 is less than one batch of 4 examples",
        None,
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("matrix: {optimizer: [adamw, lion], tokens: [1k, 4k]}", [0, 1, 0, 1]),
        ("matrix: {optimizer: [adamw, lion], model: [{width: 16}, {width: 64}]}", [0, 1, 0, 1]),
        ("matrix: {optimizer: [adamw, lion], seq_len: [8, 16], tokens: [1k]}", [0, 1, 0, 1]),
        # At equal steps a larger batch trains on more tokens, which matters only for a loss.
        ("matrix: {optimizer: [adamw, lion], batch_size: [4, 16]}", [0, 1, 0, 1]),
        ("matrix: {batch_size: [4, 16]}\nmeasure: throughput", [0, 0]),
        ("matrix: {batch_size: [4, 48], tokens: [1k]}", [0, 0]),
        ("matrix: {batch_size: [4, 48], epochs: [0.001]}", [0, 0]),
        ("matrix: {model: [{tied: false}, {tied: true}]}", [0, 0]),
        ("matrix: {tokens: [1k, 4k]}\nbaseline: {tokens: 4k}", [1, 1]),
        ("include: [{optimizer: [lion, adamw], tokens: 4k}]", [0, 2, 2]),
        ("include: [{optimizer: lion, tokens: 4k}]\nbaseline: {optimizer: adamw}", [0, None]),
    ],
)
def test_a_baseline_has_the_scale_of_its_cell(plan_cells, text, expected):
    cells = plan_cells(text)
    index_by_label = {cell.label: index for index, cell in enumerate(cells)}
    assert [index_by_label.get(cell.baseline) for cell in cells] == expected


@pytest.mark.slow
def test_plugin_data_determines_the_steps_and_three_epochs_warn(tmp_path):
    (tmp_path / "rows.py").write_text(
        "import torch\n"
        "def load(split):\n"
        "    rows = torch.randint(256, (20, 6))\n"
        "    return [(row[:-1], row[1:]) for row in rows]\n"
    )
    text = """
        matrix: {data: [rows.py:load], epochs: [3]}
        include: [{tokens: 100}]
        measure: convergence
        seeds: 1
    """
    result = run_cli("run", write_matrix(tmp_path, text), "--out", tmp_path / "out")
    assert result.exit_code == 0, result.output
    rows = read_csv(tmp_path / "out/results.csv")
    assert [(row["steps"], row["data_passes"]) for row in rows] == [("15", "3.0"), ("5", "1.0")]
    assert "adamw makes up to 3 passes" in (tmp_path / "out/report.html").read_text()
