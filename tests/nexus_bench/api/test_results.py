"""The DataFrames and the summary, on result directories with known contents."""

import gc
import json
import math
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from nexus_bench import InputError, load_results
from nexus_bench.report.exporters.files import EXPORTERS
from tests.support.cli import read_csv
from tests.support.docs import ROOT
from tests.support.result_builder import LENGTHS, NOT_RUN, ResultBuilder, build_full_study

FILES = {
    "runs": "results.csv",
    "curves": "curves.csv",
    "trials": "trials.csv",
    "claims": "claims.csv",
}


@pytest.fixture(scope="module")
def full_results(tmp_path_factory):
    return load_results(build_full_study(tmp_path_factory.mktemp("full"), 6).write())


def load_cells(builder):
    return load_results(builder.write()).cells.set_index("cell")


def assert_equals_csv(results, table, path):
    path.write_bytes(EXPORTERS[FILES[table]](results.study, None))
    frame, rows = getattr(results, table), read_csv(path)
    assert list(frame.columns) == path.read_text().partition("\n")[0].split(",")
    for row, record in zip(rows, frame.to_dict("records"), strict=True):
        for column, value in record.items():
            if isinstance(value, tuple):
                assert list(value) == json.loads(row[column])
            elif pd.isna(value):
                assert row[column] == "", column
            elif isinstance(value, float):
                assert value == float(row[column]), column
            else:
                assert row[column] in (str(value), f"'{value}"), column


@pytest.mark.parametrize("table", FILES)
def test_frame_has_the_values_of_its_csv_file(full_results, table, tmp_path):
    assert len(getattr(full_results, table)) >= 3
    assert_equals_csv(full_results, table, tmp_path / "table.csv")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [path.parent.name for path in ROOT.glob("reports/*/manifest.json")]
)
def test_published_results_load(name, tmp_path):
    results = load_results(ROOT / "reports" / name)
    for table in FILES:
        assert_equals_csv(results, table, tmp_path / "table.csv")
    assert list(results.cells.cell) == list(results.runs.cell.unique())


@pytest.mark.parametrize("table", [*FILES, "cells"])
def test_dtypes_do_not_depend_on_what_was_measured(full_results, table, tmp_path):
    skipped = load_results(ResultBuilder(tmp_path).add_cell("adamw", skipped="no GPU").write())
    dtypes = getattr(full_results, table).dtypes.astype(str)
    assert getattr(skipped, table).dtypes.astype(str).to_dict() == dtypes.to_dict()
    assert "object" not in set(dtypes)


def test_counts_stay_integers_and_settings_take_their_types(tmp_path):
    builder = ResultBuilder(tmp_path)
    optimizers = [{"name": "a", "betas": [0.9, 0.99], "rho": 1}, {"name": "b", "betas": [0.8, 0.9]}]
    optimizers[1]["rho"] = 0.5
    builder.add_cell("a", memory={"peak_bytes": 2**53 + 1}, settings={"optimizer": optimizers[0]})
    builder.add_cell("b", skipped="no GPU", settings={"optimizer": optimizers[1], "estimate": True})
    runs = load_results(builder.write()).runs
    assert runs.peak_bytes[0] == 2**53 + 1
    columns = ["peak_bytes", "steps", "estimate", "optimizer", "optimizer.rho", "val_loss"]
    expected = ["Int64", "Int64", "boolean", "string", "float64", "float64"]
    assert list(runs.dtypes[columns].astype(str)) == expected
    assert runs.groupby("optimizer.betas").size().to_dict() == {(0.8, 0.9): 3, (0.9, 0.99): 3}


@pytest.mark.parametrize("label", ["=1+1", "NA", "007", "a\tb", "<script>[red]x</script>"])
def test_text_is_unescaped_in_a_frame_and_escaped_in_html(tmp_path, label):
    results = load_results(ResultBuilder(tmp_path).add_cell(label).write())
    assert set(results.runs.cell) == set(results.cells.optimizer) == {label}
    assert "<script" not in results._repr_html_()
    assert " ".join(label.split()) in repr(results)


def test_cells_have_paired_t_intervals_on_logarithms(tmp_path):
    adamw, lion = np.array([2.0, 2.2, 1.9]), np.array([1.8, 2.05, 1.7])
    builder = ResultBuilder(tmp_path).add_cell("adamw", losses=adamw.tolist())
    cells = load_cells(builder.add_cell("lion", losses=lion.tolist(), memory={"peak_bytes": 14e6}))
    for name, samples in (("val_loss", lion), ("val_loss_ratio", lion / adamw)):
        interval = stats.ttest_1samp(np.log(samples), 0).confidence_interval()
        actual = cells.loc["lion", [name, f"{name}_low", f"{name}_high"]]
        assert list(actual) == pytest.approx([stats.gmean(samples), *np.exp(interval)])
    assert list(cells.peak_bytes_ratio) == pytest.approx([1, 14 / 21])
    assert list(cells.loc["adamw", ["val_loss_ratio", "val_loss_ratio_high"]]) == [1, 1]
    assert list(cells.index[cells.recommended]) == ["lion"]


def test_cells_have_no_mean_after_divergence_or_a_missed_target(tmp_path):
    builder = ResultBuilder(tmp_path).add_cell("adamw").add_cell("lion", losses=(1.0, 1.0, None))
    builder.add_cell("sgd", losses=(3.0, 3.1, 3.2), lengths=[dict.fromkeys(LENGTHS, 3.0)] * 3)
    cells = load_cells(builder)
    assert list(cells.status) == ["ok", "diverged", "ok"]
    assert cells.loc["lion", ["val_loss", "val_loss_ratio", "perplexity"]].isna().all()
    assert math.isnan(cells.steps_to_target["sgd"])
    assert cells.steps_to_target_high["sgd"] == math.inf


@pytest.mark.parametrize("metric", ["accuracy", "token_accuracy"])
def test_cells_have_no_accuracy_after_divergence(tmp_path, metric):
    builder = ResultBuilder(tmp_path).add_cell("adamw").add_cell("lion", losses=(1.0, 1.0, None))
    for path in builder.write().glob("records/*.json"):
        record = json.loads(path.read_text())
        if record["status"] == "ok" and record.get("convergence"):
            record["convergence"]["figures"] = {metric: 0.5}
            path.write_text(json.dumps(record))
    cells = load_results(tmp_path).cells.set_index("cell")
    assert cells[metric]["adamw"] == pytest.approx(0.5)
    assert cells.loc["lion", [metric, f"{metric}_high", f"{metric}_ratio"]].isna().all()


@pytest.mark.parametrize(
    ("last_loss", "expected"), [(2.0, True), (None, True), ("oom", False), (NOT_RUN, False)]
)
def test_failed_or_missing_run_makes_results_incomplete(tmp_path, last_loss, expected):
    builder = ResultBuilder(tmp_path).add_cell("adamw", losses=(2.0, 2.0, last_loss))
    assert load_results(builder.add_cell("lion", skipped="no GPU").write()).is_complete == expected


def test_load_results_merges_directories_and_writes_nothing(tmp_path):
    first = ResultBuilder(tmp_path / "a").add_cell("adamw").write()
    second = ResultBuilder(tmp_path / "b").add_cell("lion").write()
    before = sorted(tmp_path.rglob("*"))
    assert list(load_results(str(first), second).cells.cell) == ["adamw", "lion"]
    assert sorted(tmp_path.rglob("*")) == before
    with pytest.raises(InputError, match="no results here"):
        load_results(tmp_path)


def test_load_results_leaves_a_disabled_garbage_collector_disabled(full_results):
    gc.disable()
    try:
        load_results(full_results.directory)
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_package_imports_its_api_lazily():
    code = "import sys, nexus_bench; assert 'run_matrix' in dir(nexus_bench); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"pandas", "pydantic", "rich", "torch"}.isdisjoint(imported)
