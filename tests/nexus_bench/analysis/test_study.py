import json

import pytest

from nexus_bench.analysis.metrics import estimate_metric, estimate_metric_ratio
from nexus_bench.analysis.study import load_study
from nexus_bench.analysis.table import iter_curve_rows, iter_result_rows
from nexus_bench.errors import InputError
from tests.support.result_builder import NOT_RUN, TOKENS_PER_STEP, ResultBuilder


def get_column(study, name):
    return [row[name] for row in iter_result_rows(study)]


@pytest.mark.parametrize(
    ("cell", "statuses", "exit_code"),
    [
        ({}, ["ok", "ok", "ok"], 0),
        ({"losses": (2.0, None, 2.0)}, ["ok", "diverged", "ok"], 0),
        ({"losses": (None, "timeout", NOT_RUN)}, ["diverged", "timeout", "skipped"], 3),
        ({"losses": (2.0, 2.0, NOT_RUN)}, ["ok", "ok", "skipped"], 0),
        ({"times": (0.1, "oom"), "losses": (2.0, None, 2.0)}, ["oom", "oom", "oom"], 3),
        ({"skipped": "it needs a GPU"}, ["skipped", "skipped", "skipped"], 3),
    ],
)
def test_each_seed_has_the_worst_status_of_its_runs(tmp_path, cell, statuses, exit_code):
    study = ResultBuilder(tmp_path).add_cell("only", **cell).load_study()
    assert get_column(study, "status") == statuses
    assert [bool(reason) for reason in get_column(study, "reason")] == [s != "ok" for s in statuses]
    assert study.exit_code == exit_code


def test_the_newest_record_of_a_key_gives_its_status(tmp_path):
    builder = ResultBuilder(tmp_path).add_cell("only", times=["failed"])
    builder.add_timings("only", [0.1], sitting="b")
    assert builder.load_study().exit_code == 0


def test_records_that_the_manifest_does_not_name_are_ignored(tmp_path):
    builder = ResultBuilder(tmp_path).add_cell("kept").add_cell("dropped", losses=["failed"])
    builder.cells.pop()
    assert builder.load_study().exit_code == 0


@pytest.mark.parametrize(
    ("trials", "status", "exit_code"),
    [((None, None), "diverged", 0), ((None, "oom"), "oom", 3), ((None, NOT_RUN), "skipped", 3)],
)
def test_a_cell_with_no_usable_trial_takes_their_status(tmp_path, trials, status, exit_code):
    builder = ResultBuilder(tmp_path).add_cell("only", runs={})
    study = builder.add_search(["only"], dict(zip((0.1, 1.0), trials, strict=True))).load_study()
    assert (set(get_column(study, "status")), study.exit_code) == ({status}, exit_code)


def test_a_trial_that_fails_after_others_gives_the_cell_its_status_and_reason(tmp_path):
    builder = ResultBuilder(tmp_path).add_cell("only", runs={})
    builder.add_search(["only"], {0.1: 2.0, 0.3: "timeout", 1.0: NOT_RUN})
    builder.searches[0] = builder.searches[0].model_copy(update={"best": None})
    row, *_ = iter_result_rows(builder.load_study())
    assert row["status"] == "timeout"
    assert "planted timeout" in row["reason"]


def test_a_lone_baseline_reaches_its_target_with_no_other_lengths(tmp_path):
    builder = ResultBuilder(tmp_path, seeds=[0], manifest={"measure": ["time_to_target"]})
    study = builder.add_cell("only", times=[0.1]).load_study()
    assert get_column(study, "seconds_to_target") == [pytest.approx(10)]
    assert (get_column(study, "status"), study.exit_code) == (["ok"], 0)


def test_rows_have_every_setting_and_the_options_that_vary(tmp_path):
    builder = ResultBuilder(tmp_path, seeds=[0])
    for label, decay in (("a", 0.1), ("b", 0.1)):
        optimizer = {"name": "lion", "lr": None, "weight_decay": decay, "beta": 0.9}
        tuned = {"optimizer.weight_decay": 0.5} if label == "b" else {}
        builder.add_cell(label, settings={"optimizer": optimizer, "future": 7}, tuned=tuned)
    first, second = iter_result_rows(builder.load_study())
    assert (first["optimizer"], first["future"], first["lr"]) == ("lion", 7, 0.003)
    assert (first["optimizer.weight_decay"], second["optimizer.weight_decay"]) == (0.1, 0.5)
    assert "optimizer.beta" not in first


def test_a_target_that_was_not_reached_has_no_number(tmp_path):
    builder = ResultBuilder(tmp_path, seeds=[0]).add_cell("base", losses=[2.0], times=[0.1])
    study = builder.add_cell("slow", losses=[2.4], lengths=[{35: 2.9, 140: 2.2}]).load_study()
    assert get_column(study, "target") == ["reached", "not reached"]
    assert get_column(study, "seconds_to_target") == [pytest.approx(10), None]


def test_curve_time_is_steps_times_the_steady_step_time(tmp_path):
    *_, last = iter_curve_rows(
        ResultBuilder(tmp_path).add_cell("only", times=[0.25] * 3).load_study()
    )
    assert (last["step"], last["tokens"], last["seconds"]) == (100, 100 * TOKENS_PER_STEP, 25)


def load_merged_study(*builders):
    return load_study([builder.write() for builder in builders])


def test_the_same_cell_in_two_directories_pools_its_seeds_and_claims(tmp_path):
    builders = [
        ResultBuilder(tmp_path / name, seeds=seeds, invocation_id=name)
        .add_cell("base", settings={"timeout": seeds[0]})
        .add_cell("lion")
        .add_claim("val_loss", "at_most", {"lion": 1})
        for name, seeds in (("a", [0, 1, 2]), ("b", [2, 3, 4]))
    ]
    study = load_merged_study(*builders)
    assert get_column(study, "seed") == [0, 1, 2, 3, 4] * 2
    assert estimate_metric_ratio(*study.cells, "step_s").replicate_count == 10
    assert [claim.weakest_result.ratio.replicate_count for claim in study.claims] == [5]


def test_a_directory_given_twice_counts_once(tmp_path):
    builder = ResultBuilder(tmp_path).add_cell("base").add_cell("lion")
    once, twice = load_merged_study(builder).cells[1], load_merged_study(builder, builder).cells[1]
    for metric in ("step_s", "val_loss"):
        assert estimate_metric(once, metric) == estimate_metric(twice, metric)


@pytest.mark.parametrize("difference", [{"data": "x"}, {"source": "x"}, {"hardware": "x"}])
def test_cells_from_other_conditions_stay_separate_with_their_own_baseline(tmp_path, difference):
    first = ResultBuilder(tmp_path / "a").add_cell("base").add_cell("lion")
    study = load_merged_study(
        first, ResultBuilder(tmp_path / "b", **difference).add_cell("base").add_cell("lion")
    )
    assert [(cell.label, cell.baseline.label) for cell in study.cells] == [
        ("base", "base"),
        ("lion", "base"),
        ("base (2)", "base (2)"),
        ("lion (2)", "base (2)"),
    ]


def test_a_cell_in_two_directories_links_their_times(tmp_path):
    slow = ResultBuilder(tmp_path / "b", seeds=[3], machine="second")
    slow.add_cell("base", times=[9.0] * 2).add_cell("lion", times=[4.5] * 2)
    study = load_merged_study(ResultBuilder(tmp_path / "a").add_cell("base", times=[0.1] * 5), slow)
    assert [estimate_metric(cell, "step_s").value for cell in study.cells] == pytest.approx(
        [0.1, 0.05]
    )
    assert study.cells[0].seeds == [0, 1, 2, 3]


@pytest.mark.parametrize("missing_run", [{"skipped": "no GPU"}, {"losses": ["failed"] * 3}])
def test_a_result_in_one_directory_replaces_a_failure_in_another(tmp_path, missing_run):
    builders = (
        ResultBuilder(tmp_path / "a").add_cell("base", **missing_run),
        ResultBuilder(tmp_path / "b").add_cell("base"),
    )
    for order in (builders, builders[::-1]):
        assert get_column(load_merged_study(*order), "status") == ["ok"] * 3


def test_an_empty_directory_is_rejected(tmp_path):
    with pytest.raises(InputError, match="no results here"):
        load_study([tmp_path])


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("manifest.json", lambda m: m.update(format=99), "Upgrade"),
        ("manifest.json", lambda m: m.update(cells=[]), "no cells"),
        ("manifest.json", lambda m: m["cells"].append(m["cells"][0]), "same label"),
        ("manifest.json", lambda m: m["cells"][0].update(baseline="gone"), '"gone"'),
        ("manifest.json", lambda m: m["cells"][0].update(settings={}), "no steps"),
        ("manifest.json", lambda m: m["claims"][0].update(cases=[]), "no `figure` to evaluate"),
        ("manifest.json", lambda m: m["searches"][0].update(best=5), "chose a trial"),
        ("records/0.json", lambda r: r.update(memory=None), "has no result"),
        ("records/1.json", lambda r: r["throughput"].update(step_s=0), "has no result"),
        ("records/1.json", lambda r: r.pop("provenance"), "corrupt"),
    ],
)
def test_a_damaged_or_newer_directory_is_rejected(tmp_path, file, damage, message):
    builder = ResultBuilder(tmp_path).add_cell("base").add_search(["base"], {0.1: 2.0})
    path = builder.add_claim("val_loss", "at_most", {"base": 1}).write() / file
    content = json.loads(path.read_text())
    damage(content)
    path.write_text(json.dumps(content))
    with pytest.raises(InputError, match=message):
        load_study([tmp_path])
