"""Which results are pooled, compared and ranked, and which times are marked as contended."""

import numpy as np
import pytest
from scipy import stats

from nexus_bench.analysis.intervals import Estimate
from nexus_bench.analysis.metrics import MissingValue, estimate_metric, estimate_metric_ratio
from nexus_bench.analysis.multiple_testing import select_discoveries
from nexus_bench.analysis.ranking import rank_cells
from nexus_bench.analysis.recommendation import recommend_recipe
from nexus_bench.analysis.study import load_study
from nexus_bench.analysis.table import iter_result_rows
from nexus_bench.report.sections.results import build_results_table
from tests.support.result_builder import ResultBuilder, build_contended_timing

LOWER_LOSSES = (1.0, 1.01, 0.99)
CUSTOM_MODEL = {"model": {"name": "model.py:build"}}
CUSTOM_LOSS = {"loss": {"name": "loss.py:compute", "score": "itself"}}


def count_merged_cells(*builders):
    return len(load_study([builder.write() for builder in builders]).cells)


@pytest.mark.parametrize(
    ("first", "second", "cell_count"),
    [
        ({"dependencies": {"plugin:model": "a"}}, {"dependencies": {"plugin:model": "a"}}, 1),
        ({"dependencies": {"plugin:model": "a"}}, {"dependencies": {"plugin:model": "b"}}, 2),
        ({"dependencies": {"plugin:model": "a"}}, {}, 2),
        ({}, {}, 2),  # older records do not say which version of the plug-in ran
    ],
)
def test_cells_pool_only_with_equal_dependencies(tmp_path, first, second, cell_count):
    losses = ResultBuilder(tmp_path / "a", **first)
    losses.add_cell("cell", settings=CUSTOM_MODEL, memory=None, times=())
    memory = ResultBuilder(tmp_path / "b", **second)
    memory.add_cell("cell", settings=CUSTOM_MODEL, losses=(), times=())
    assert count_merged_cells(losses, memory) == cell_count


def test_older_records_of_a_plugin_pool_if_they_share_a_key(tmp_path):
    builders = (
        ResultBuilder(tmp_path / name).add_cell("cell", settings=CUSTOM_MODEL) for name in "ab"
    )
    assert count_merged_cells(*builders) == 1


@pytest.mark.parametrize(("inputs", "cell_count"), [({"file:x": "b"}, 2), ({"file:y": "b"}, 1)])
def test_cells_that_read_different_versions_of_a_file_are_not_pooled(tmp_path, inputs, cell_count):
    first = ResultBuilder(tmp_path / "a", runtime_dependencies={"file:x": "a"}).add_cell("cell")
    second = ResultBuilder(tmp_path / "b", runtime_dependencies=inputs).add_cell("cell")
    assert count_merged_cells(first, second) == cell_count


@pytest.mark.parametrize(
    ("default_options", "other"),
    [
        ({"digests": ("data", "cross entropy")}, {"digests": ("data", "halved")}),
        ({"digests": ("data", "cross entropy")}, {"digests": ("easier", "cross entropy")}),
        ({}, {"settings": CUSTOM_LOSS}),  # older records have only their settings
    ],
)
def test_losses_on_another_scale_get_no_ratio_rank_or_verdict(tmp_path, default_options, other):
    builder = (
        ResultBuilder(tmp_path)
        .add_cell("base", **default_options)
        .add_cell("lion", **default_options)
    )
    builder.add_cell("other", losses=LOWER_LOSSES, lengths=[{35: 1.5, 140: 0.9}] * 3, **other)
    study = builder.add_claim("val_loss", "better", {"other": None}).load_study()
    base, lion, incomparable = study.cells
    assert isinstance(estimate_metric_ratio(incomparable, base, "val_loss"), MissingValue)
    assert isinstance(estimate_metric(incomparable, "steps_to_target"), MissingValue)
    assert set(rank_cells(study.cells, "val_loss").cells) == {base, lion}
    assert study.claims[0].verdict == "not measured"


def test_one_corpus_in_other_batch_layouts_is_compared(tmp_path):
    builder = ResultBuilder(tmp_path).add_cell("short", digests=("short windows", "scorer"))
    builder.add_cell("long", digests=("long windows", "scorer"), settings={"seq_len": 64})
    assert estimate_metric_ratio(*builder.load_study().cells, "val_loss").value == 1


def test_discoveries_agree_with_scipy():
    rng = np.random.default_rng(0)
    logs = rng.normal(rng.choice([0, 0.02, -0.05], (60, 1)), 0.01, (60, 3))
    adjusted = stats.false_discovery_control(stats.ttest_1samp(logs, 0, axis=1).pvalue)
    ratios = {index: Estimate.from_samples(np.exp(row)) for index, row in enumerate(logs)}
    assert set() < select_discoveries(ratios) == set(np.flatnonzero(adjusted <= 0.05))


def test_false_discovery_control_leaves_equal_cells_unmarked(tmp_path):
    rng, builder = np.random.default_rng(0), ResultBuilder(tmp_path)
    for index in range(100):
        losses = rng.lognormal(1, 0.01, 3).tolist() if index else [float(np.e)] * 3
        builder.add_cell(str(index), losses=losses, times=(), memory=None)
    study = builder.load_study()
    assert any(
        estimate_metric_ratio(cell, cell.baseline, "val_loss").is_above_one for cell in study.cells
    )
    rows = build_results_table(study).select_columns("Validation loss").rows
    assert {line.tone for (entry,) in rows for line in entry.lines}.isdisjoint({"good", "bad"})


def test_a_diverged_cell_is_excluded_from_every_ranking(tmp_path):
    builder = (
        ResultBuilder(tmp_path)
        .add_cell("base")
        .add_cell("lion", memory={"peak_bytes": 10}, times=[0.05] * 5)
    )
    builder.add_cell("wild", losses=(1.0, None, 1.0), memory={"peak_bytes": 1}, times=[0.01] * 5)
    _, lion, wild = cells = builder.load_study().cells
    for objective in ("memory", "throughput"):
        recommendation = recommend_recipe(cells, objective)
        assert recommendation.cell is lion
        assert recommendation.ranking.exclusion_reasons == {wild: "diverged"}


@pytest.mark.parametrize("times", [(0.041, 0.57, 0.042), [build_contended_timing(0.01)] * 3])
def test_a_contended_time_is_marked_everywhere(tmp_path, times):
    builder = (
        ResultBuilder(tmp_path, seeds=[0])
        .add_cell("base")
        .add_cell("lion")
        .add_cell("busy", times=times)
    )
    study = builder.add_claim("step_s", "better", {"busy": None}).load_study()
    reason = study.cells[2].contention
    assert reason.startswith("contention")
    assert [row["contention"] for row in iter_result_rows(study)] == ["", "", reason]
    (step_time,) = build_results_table(study).select_columns("Step time").rows[2]
    assert step_time.lines[-1].text == "contended"
    assert rank_cells(study.cells, "tokens_per_s").exclusion_reasons == {study.cells[2]: reason}
    assert (study.claims[0].verdict, study.claims[0].note) == ("inconclusive", f"busy: {reason}.")
    assert "step time of 1 cell unusable" in study.warnings[0]


def test_contended_rounds_are_replaced_by_a_later_invocation(tmp_path):
    builder = ResultBuilder(tmp_path).add_cell("cell", times=(0.041, 0.57, 0.042))
    builder.start_invocation("idle").add_timings("cell", [0.04] * 3)
    (cell,) = builder.load_study().cells
    assert (cell.contention, estimate_metric(cell, "step_s").interval) == ("", (0.04, 0.04))
