"""What a report shows of a joint search."""

import pytest

from nexus_bench.analysis.study import load_study
from nexus_bench.errors import InputError
from nexus_bench.records.io import read_manifest, read_records
from nexus_bench.records.ownership import MARKER, RUN_OUTPUTS, require_no_foreign_outputs
from nexus_bench.report.figures.tuning import plot_loss_by_option
from tests.support.cli import read_csv, run_cli

MATRIX = """
base:
  model: {name: gpt-tiny, layers: 1, width: 16}
  data: synthetic
  optimizer: {lr: 0.01, weight_decay: 0}
  seq_len: 8
  eval_interval: 8
matrix: {steps: [4, 8]}
measure: convergence
seeds: 1
tune: {trials: [2, 1], space: auto}
"""


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("tuning")
    (root / "m.yaml").write_text(MATRIX)
    assert run_cli("run", root / "m.yaml", "--out", root / "out").exit_code == 0
    return root / "out"


def test_trials_csv_agrees_with_records(directory):
    rows, records = read_csv(directory / "trials.csv"), read_records(directory)
    trials = [trial for search in read_manifest(directory).searches for trial in search.trials]
    assert [(row["trial"], row["warm_start"]) for row in rows] == [
        *(("0", ""), ("1", "")),
        ("0", rows[0]["cell"]),
    ]
    for row, trial in zip(rows, trials, strict=True):
        (record,) = records[trial.key]
        assert float(row["val_loss"]) == record.convergence.val_loss
        assert float(row["optimizer.betas.1"]) == record.settings["optimizer"]["betas"][1]
    best = min(rows[:2], key=lambda row: float(row["val_loss"]))
    assert [row for row in rows if row["selected"] == "True"] == [best, rows[2]]


def test_plot_has_a_panel_for_each_option(directory):
    assert (directory / "figures/loss-by-option.svg").is_file()
    panels = plot_loss_by_option(load_study([directory])).axes.child_axes
    assert [panel.get_xlabel() for panel in panels] == ["betas.0", "betas.1", "schedule.warmup"]
    losses = [float(row["val_loss"]) for row in read_csv(directory / "trials.csv")[:2]]
    expected = [loss / min(losses) - 1 for loss in losses]
    assert list(panels[0].lines[0].get_ydata()) == pytest.approx(expected)


def test_foreign_trials_csv_in_unmarked_directory_is_kept(directory, tmp_path):
    for name in ("manifest.json", "trials.csv"):
        (tmp_path / name).write_bytes((directory / name).read_bytes())
    assert not (tmp_path / MARKER).exists()
    require_no_foreign_outputs(tmp_path, RUN_OUTPUTS)
    (tmp_path / "trials.csv").write_text("patient,dose\n")
    with pytest.raises(InputError, match=r"trials\.csv: would be overwritten"):
        require_no_foreign_outputs(tmp_path, RUN_OUTPUTS)


def test_trial_stops_early_only_if_its_loss_is_not_finite(tmp_path):
    matrix = MATRIX.replace("matrix: {steps: [4, 8]}", "").replace("auto", "{lr: [1e-3, 1e38]}")
    matrix = matrix.replace("optimizer: {lr: 0.01, weight_decay: 0}", "steps: 24")
    (tmp_path / "m.yaml").write_text(matrix)
    assert run_cli("run", tmp_path / "m.yaml", "--out", tmp_path / "out").exit_code == 0
    (search,) = load_study([tmp_path / "out"]).searches
    curves = [trial.record.convergence.curve for trial in search.trials]
    assert [[point.step for point in curve] for curve in curves] == [[0, 24], [0, 8]]
