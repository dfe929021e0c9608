"""`nexus-bench run` turns a matrix into a report, and reuses its results."""

import getpass
import json
import shutil
import socket
import subprocess
import sys
from dataclasses import replace

import pytest

from nexus_bench.runner.machine import detect_machine
from tests.support.cli import load_records, read_csv, run_cli, write_matrix

MATRIX = """
    matrix:
      optimizer: [adamw, lion]
    include: [{parallelism: fsdp2}, {precision: tf32}]
    seeds: 2
    rounds: 1
    claims:
      - lion-state
      - {id: smaller, metric: param_bytes, cell: {optimizer: lion}, kind: at_most, figure: 0.9}
"""
DETERMINISTIC_COLUMNS = (
    "cell",
    "seed",
    "status",
    "peak_bytes",
    "activation_bytes",
    "comm_bytes",
    "val_loss",
)


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("first")
    matrix = write_matrix(directory, MATRIX)
    dry_run = run_cli("run", matrix, "--out", directory / "out", "--dry-run")
    assert not (directory / "out").exists()
    result = run_cli("run", matrix, "--out", directory / "out")
    assert result.exit_code == 0, result.output
    return matrix, directory / "out", dry_run.output


@pytest.fixture
def copied_run(first_run, tmp_path):
    shutil.copytree(first_run[1], tmp_path / "out")
    return first_run[0], tmp_path / "out"


def test_results_have_a_row_per_cell_and_seed(first_run):
    rows = read_csv(first_run[1] / "results.csv")
    assert [(row["cell"], row["ranks"], row["status"]) for row in rows[::2]] == [
        ("adamw", "1", "ok"),
        ("lion", "1", "ok"),
        ("adamw / fsdp2", "2", "ok"),
        ("adamw / tf32", "1", "skipped"),
    ]
    assert "compute capability 8.0" in rows[-1]["reason"]
    assert rows[0]["val_loss"] != rows[1]["val_loss"]
    assert float(rows[0]["tokens_per_s"]) == pytest.approx(32 / float(rows[0]["step_s"]), rel=1e-3)
    assert {"report.html", "report.md", "curves.csv"} <= {
        path.name for path in first_run[1].iterdir()
    }


def test_true_claim_is_confirmed_and_false_claim_refuted(first_run):
    verdicts = {row["claim"]: row["verdict"] for row in read_csv(first_run[1] / "claims.csv")}
    assert verdicts == {"lion-state": "confirmed", "smaller": "refuted"}


def test_dry_run_predicts_run_and_token_counts(first_run):
    assert len(load_records(first_run[1])) == 15
    assert "4 cells, 15 runs to do" in first_run[2]
    assert f"{6 * 8 * 32:,} tokens" in first_run[2]


@pytest.mark.slow
def test_second_output_directory_gets_same_bytes_and_losses(first_run, tmp_path):
    run_cli(
        "run",
        first_run[0],
        "--out",
        tmp_path,
        "--set",
        "measure=[memory, communication, convergence]",
    )
    actual, expected = (
        read_csv(output_directory / "results.csv") for output_directory in (tmp_path, first_run[1])
    )
    assert [[row[c] for c in DETERMINISTIC_COLUMNS] for row in actual] == [
        [row[c] for c in DETERMINISTIC_COLUMNS] for row in expected
    ]
    assert run_cli("compare", first_run[1], tmp_path).exit_code == 0


def test_second_run_reuses_results_for_equivalent_matrix(copied_run, tmp_path):
    before = load_records(copied_run[1])
    reordered = MATRIX.replace("[adamw, lion]", "[{weight_decay: 0.1, name: AdamW}, lion]")
    result = run_cli(
        "run", write_matrix(tmp_path, reordered), "--out", copied_run[1], "--set", "timeout=99"
    )
    assert (result.exit_code, load_records(copied_run[1])) == (0, before)


@pytest.mark.slow
def test_missing_timed_run_repeats_only_itself_and_baseline(copied_run):
    def get_run_type(record):
        return record["probe"], record["settings"]["optimizer"]["name"]

    for name, record in load_records(copied_run[1]).items():
        if get_run_type(record) == ("throughput", "lion"):
            (copied_run[1] / "records" / name).unlink()
    before = load_records(copied_run[1])
    run_cli("run", copied_run[0], "--out", copied_run[1])
    after = load_records(copied_run[1])
    assert before.items() <= after.items()
    assert sorted(get_run_type(after[name]) for name in after.keys() - before.keys()) == [
        ("throughput", "adamw"),
        ("throughput", "lion"),
    ]


def test_source_change_invalidates_every_run(copied_run, monkeypatch):
    edited = replace(detect_machine(), software=(("source", "edited"),))
    monkeypatch.setattr("nexus_bench.runner.executors.local.detect_machine", lambda: edited)
    assert (
        "15 runs to do" in run_cli("run", copied_run[0], "--out", copied_run[1], "--dry-run").output
    )


def test_report_rebuilds_the_same_files(copied_run):
    names = ("report.html", "report.md", "results.csv", "curves.csv", "claims.csv")
    before = [(copied_run[1] / name).read_bytes() for name in names]
    for name in names:
        (copied_run[1] / name).unlink()
    assert run_cli("report", copied_run[1]).exit_code == 0
    assert [(copied_run[1] / name).read_bytes() for name in names] == before


def test_results_contain_no_path_user_or_host(first_run):
    private = [
        str(first_run[1].parent),
        sys.prefix,
        f"/{getpass.getuser()}",
        f'"{socket.gethostname()}"',
    ]
    for path in first_run[1].rglob("*"):
        if path.suffix in (".json", ".csv", ".md", ".html"):
            assert not [text for text in private if text in path.read_text()], path


def test_tuning_selects_best_trial_and_measures_time_to_target(tmp_path):
    matrix = """
        matrix:
          optimizer: [adamw, {name: lion, lr: 1e-7}]
          accumulation: [1, 2]
        exclude: {optimizer: lion, accumulation: 2}
        measure: time_to_target
        seeds: 1
        rounds: 1
        tune: {trials: 5, space: {schedule.warmup: [0.1, 0.5]}}
    """
    assert run_cli("run", write_matrix(tmp_path, matrix), "--out", tmp_path / "out").exit_code == 0
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    by_key = {record["key"]: record for record in load_records(tmp_path / "out").values()}

    (search,) = manifest["searches"]
    assert search["cells"] == ["adamw / accumulation=1", "adamw / accumulation=2"]
    trials = [by_key[trial["key"]] for trial in search["trials"]]
    assert [trial["settings"]["schedule"]["warmup"] for trial in trials] == [0.1] * 4 + [0.5]
    assert {trial["seed"] for trial in trials}.isdisjoint(manifest["seeds"])
    best = min(trials, key=lambda trial: trial["convergence"]["val_loss"])["settings"]
    used = by_key[manifest["cells"][1]["runs"]["convergence"]["0"]]["settings"]
    assert (used["optimizer"], used["schedule"]) == (best["optimizer"], best["schedule"])

    curves = {
        record["settings"]["steps"]: [point["step"] for point in record["convergence"]["curve"]]
        for record in by_key.values()
        if record.get("convergence") and record["seed"] in manifest["seeds"]
    }
    assert curves.pop(8) == list(range(9))
    assert len(curves) > 1
    assert curves == {steps: [0, steps] for steps in curves}  # the other lengths have no curve

    adamw, _, lion = read_csv(tmp_path / "out/results.csv")
    assert (float(adamw["lr"]), float(adamw["steps_to_target"])) == (best["optimizer"]["lr"], 8)
    assert (float(lion["lr"]), lion["target"]) == (1e-7, "not reached")


def test_no_measured_cell_exits_with_code_3(tmp_path):
    result = run_cli(
        "run", write_matrix(tmp_path, "matrix: {precision: tf32}"), "--out", tmp_path / "o"
    )
    assert result.exit_code == 3


def test_invalid_input_exits_with_code_2_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_matrix(tmp_path, "matrix: {optimizer: lionn}")
    (tmp_path / "report.md").write_text("user text")
    for arguments, expected in [
        (["run", "m.yaml"], 'm.yaml:8: optimizer "lionn" is unknown. Did you mean "lion"?'),
        (["run", "quikstart"], 'Did you mean "quickstart"?'),
        (["run", "m.yaml", "--set=optimizer=lion", "--out=."], "report.md: would be overwritten"),
        (["run", "m.yaml", "--set=optimizer=lion", "--out=m.yaml/x"], "Not a directory"),
        (["run", "m.yaml", "--set=optimizer=lion", "--against=HEAD"], "not in a git repository"),
        (["init", "m.yaml"], "File exists"),
        (["report", "."], "no results here"),
        (["compare", "a", "b"], "no results here"),
    ]:
        result = run_cli(*arguments)
        assert (result.exit_code, expected in result.stderr) == (2, True), result.output
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.yaml", "report.md"]
    assert (tmp_path / "report.md").read_text() == "user text"


def test_init_list_and_schema_commands_succeed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_cli("init").exit_code == 0
    assert "3 cells, " in run_cli("run", "matrix.yaml", "--dry-run").output
    assert {"lion", "fsdp2", "quickstart", "lion-state"} <= set(run_cli("list").output.split())
    assert "matrix" in json.loads(run_cli("schema").stdout)["properties"]


@pytest.mark.parametrize(
    ("arguments", "forbidden"),
    [
        (["--help"], {"torch", "pandas", "pydantic", "rich"}),
        (["run", "quickstart", "--dry-run"], {"torch", "pandas"}),
    ],
)
def test_commands_import_only_what_they_need(arguments, forbidden, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "nexus_bench", *arguments]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in process.stderr.splitlines()}
    assert imported & (forbidden | {"click"}) == {"click"}
