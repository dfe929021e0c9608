"""What every tracker receives, and which changes keep a run's ID."""

import random
import re
import shutil
import socket

import pytest

from nexus_bench.records.io import read_manifest
from nexus_bench.report.trackers.runs import _clean_key, load_tracked_sweep
from tests.support.docs import ROOT
from tests.support.result_builder import ResultBuilder
from tests.support.trackers import write_results


def list_ids(directory):
    return [run.id for run in load_tracked_sweep(directory).runs]


def test_run_has_its_settings_curve_and_final_metrics(tmp_path):
    run = load_tracked_sweep(write_results(tmp_path)).runs[1]
    assert run.name == "adamw, seed 1"
    assert run.settings.items() >= {"optimizer": "adamw", "lr": 0.003, "seed": 1}.items()
    assert run.metrics.items() >= {"val_loss": 2.02, "peak_bytes": 21_000_000}.items()
    assert run.metrics["step_s"] == pytest.approx(0.1, rel=1e-3)
    assert list(run.curves) == list(range(0, 101, 10))
    assert run.curves[100] == {"curves/val_loss": 2.02, "curves/tokens": 51_200}


def test_labels_are_in_the_name_and_beside_the_values(tmp_path):
    _, _, emulated, diverged, contended, _, skipped, _ = load_tracked_sweep(
        write_results(tmp_path)
    ).runs
    assert (emulated.name, emulated.labels["basis"]) == ("fp8, seed 0 (emulated)", "emulated")
    assert diverged.name == "fp8, seed 1 (emulated, diverged)"
    assert "val_loss" not in diverged.metrics
    assert contended.name.endswith(", seed 0 (contended)")
    assert contended.labels["contention"] == "contention: 5 of 5 rounds waited for a CPU"
    assert (skipped.name, skipped.labels["reason"]) == ("fsdp2, seed 0 (skipped)", "needs 2 GPUs")


def test_text_has_no_secret_path_or_host_name(tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "planted-host")
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "planted-token")
    text = "planted-host read /home/planted-user/a.txt with planted-token"
    builder = ResultBuilder(tmp_path, manifest={"name": text}, hardware=text)
    options = {"name": "x", "password": "planted-password", text: [text]}
    builder.add_cell(text, settings={"optimizer": options})
    assert "planted" not in repr(load_tracked_sweep(builder.write()))


def test_keys_are_valid_and_distinct():
    rng = random.Random(0)
    options = {"".join(rng.choices("a_./ :'\n\0é日", k=k)) for k in (1, 2, 3, 300) * 40}
    keys = {_clean_key(f"model.{option}") for option in options}
    assert len(keys) == len(options)
    assert all(re.fullmatch(r"[a-zA-Z0-9_.]{1,250}", key) for key in keys)


def test_ids_survive_later_probes_and_a_copy(tmp_path):
    partial = load_tracked_sweep(write_results(tmp_path / "a", is_complete=False)).runs
    assert partial[0].labels["status"] == "unfinished"
    assert not partial[0].curves
    shutil.copytree(write_results(tmp_path / "a"), tmp_path / "b")
    assert list_ids(tmp_path / "b") == [run.id for run in partial]
    assert len(set(list_ids(tmp_path / "b"))) == 8


def test_ids_survive_a_new_label_timeout_and_cell(tmp_path):
    before = list_ids(ResultBuilder(tmp_path).add_cell("adamw").write())
    builder = ResultBuilder(tmp_path).add_cell("adamw", settings={"timeout": 5})
    builder.cells[0] |= {"label": "adamw · fp32", "baseline": None}
    builder.start_invocation("later").add_cell("lion", baseline=None)
    assert list_ids(builder.write())[:3] == before


@pytest.mark.parametrize(
    "change",
    [{"source": "edited"}, {"invocation_id": "other"}, {"manifest": {"command": "a --pilot b"}}],
)
def test_other_code_or_another_sweep_has_other_ids(tmp_path, change):
    first = ResultBuilder(tmp_path / "a").add_cell("adamw").write()
    second = ResultBuilder(tmp_path / "b", **change).add_cell("adamw").write()
    assert set(list_ids(first)).isdisjoint(list_ids(second))


def test_retraining_on_a_changed_plugin_input_is_a_new_run(tmp_path):
    builder = ResultBuilder(tmp_path, seeds=[0]).add_cell("adamw")
    before = list_ids(builder.write())
    keys = builder.cells[0]["runs"]["convergence"]
    original, keys[0] = keys[0], builder._add_training_run("retrained", 0, 100, 1.5)
    assert list_ids(builder.write()) != before
    keys[0] = original  # the edit is undone
    assert list_ids(builder.write()) == before


def test_cells_with_equal_settings_have_their_own_runs(tmp_path):
    builder = ResultBuilder(tmp_path, seeds=[0])
    for label in "ab":
        builder.add_cell(label, settings={"optimizer": {"name": "adamw"}})
    assert len(set(list_ids(builder.write()))) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", sorted(p.parent.name for p in ROOT.glob("reports/*/manifest.json"))
)
def test_stored_report_has_a_run_for_each_cell_and_seed(name):
    manifest = read_manifest(ROOT / "reports" / name)
    runs = load_tracked_sweep(ROOT / "reports" / name).runs
    exported = {(run.labels["cell"], run.settings["seed"]) for run in runs}
    assert len(exported) == len({run.id for run in runs}) == len(runs)
    assert exported >= {
        (cell.label, seed)
        for cell in manifest.cells
        for seed in cell.seeds or manifest.seeds
        if cell.runs.memory and cell.rung in (None, 0)
    }
    assert runs
