"""The suite's use of checkpoints, health checks and rollback."""

import math
from dataclasses import replace

import pytest

from nexus_bench.harness.probes.convergence import detect_divergence
from nexus_bench.harness.training import TrainingRun
from nexus_bench.harness.worker import measure_job
from nexus_bench.records.record import CurvePoint
from nexus_bench.runner.preparation import get_corpus
from tests.support.cli import (
    list_workers,
    load_records,
    read_csv,
    run_cli,
    wait_until,
    write_matrix,
)
from tests.support.jobs import create_small_job, measure_in_process, measure_on_ranks


class Interrupt(BaseException):
    pass


def run_until_interrupted(job, at):
    def heartbeat(fraction):
        if fraction >= at:
            raise Interrupt

    with pytest.raises(Interrupt):
        measure_job(job, get_corpus(job.settings), heartbeat)


def create_saving_job(directory, **settings):
    return replace(create_small_job("convergence", **settings), checkpoint_directory=directory)


def drop_resumed_from(outcome):
    return outcome.convergence.model_copy(update={"resumed_from": None})


@pytest.mark.parametrize("settings", [{"precision": "fp16"}, {"parallelism": "fsdp2"}])
def test_interrupted_run_resumes_to_same_record(ranks, tmp_path, settings):
    job = create_saving_job(tmp_path, save_interval=1e-9, eval_interval=2, **settings)
    ranks.run(job.settings.ranks, run_until_interrupted, job, 0.9)
    resumed = measure_on_ranks(ranks, job)
    assert resumed.convergence.resumed_from
    expected = measure_on_ranks(ranks, replace(job, checkpoint_directory=None))
    assert drop_resumed_from(resumed) == expected.convergence


def test_short_run_writes_no_checkpoint(tmp_path):
    measure_in_process(create_saving_job(tmp_path / "checkpoints"))
    assert not list(tmp_path.iterdir())


def test_corrupt_checkpoint_restarts_run(tmp_path):
    job = create_saving_job(tmp_path / "checkpoints", save_interval=1e-9)
    run_until_interrupted(job, 0.9)
    next(tmp_path.glob("*/*/rank-0.bin")).write_bytes(b"")
    assert measure_in_process(job) == measure_in_process(replace(job, checkpoint_directory=None))


def test_failed_save_is_reported_and_run_continues(tmp_path):
    (tmp_path / "file").touch()
    outcome = measure_in_process(
        create_saving_job(tmp_path / "file/checkpoints", save_interval=1e-9)
    )
    (finding,) = outcome.convergence.findings
    assert outcome.status == "ok"
    assert finding.message.endswith("in its checkpoint directory: Not a directory.")


def test_killed_run_resumes_and_deletes_its_checkpoint(tmp_path, monkeypatch):
    text = "measure: convergence\nseeds: 1\ninclude: [{steps: 150, save_interval: 0.001}]"
    command = "run", write_matrix(tmp_path, text), "--out", tmp_path / "out"

    def kill_after_a_save(_, running):
        if any(run.job.settings.steps == 150 for run in running):
            wait_until(lambda: list(tmp_path.glob("out/.checkpoints-*/0*")))
            for worker in list_workers():
                worker.kill()

    with monkeypatch.context() as patch:
        patch.setattr("nexus_bench.runner.progress.ProgressBar.draw", kill_after_a_save)
        assert run_cli(*command).exit_code == 3
    (checkpoint_directory,) = tmp_path.glob("out/.checkpoints-*")

    short_matrix = write_matrix(tmp_path, "measure: convergence\nseeds: 1", "short.yaml")
    assert run_cli("run", short_matrix, "--out", tmp_path / "out", "--set=steps=2").exit_code == 0
    assert checkpoint_directory.is_dir()

    assert run_cli(*command).exit_code == 0
    (long_record,) = (
        r for r in load_records(tmp_path / "out").values() if r["settings"]["steps"] == 150
    )
    assert 0 < long_record["convergence"]["resumed_from"] < 150
    assert not list(tmp_path.glob("out/.checkpoints-*"))


def measure_with_bad_batches(monkeypatch, positions, **settings):
    advance = TrainingRun.run_step

    def corrupt_and_advance(training):
        if training.batches.state_dict()["batches"] + 1 in positions:
            training.step.model.norm.weight.data.fill_(math.nan)
        return advance(training)

    monkeypatch.setattr(TrainingRun, "run_step", corrupt_and_advance)
    outcome = measure_in_process(create_small_job("convergence", eval_interval=2, **settings))
    return outcome, {finding.check: finding.message for finding in outcome.convergence.findings}


def test_divergence_is_reported_without_rollback(monkeypatch):
    outcome, findings = measure_with_bad_batches(monkeypatch, {5})
    assert (outcome.status, list(findings)) == ("diverged", ["non_finite"])
    assert "step 5 the weights of norm.weight were" in findings["non_finite"]


def test_rolled_back_run_has_one_curve_and_a_finding(monkeypatch):
    outcome, findings = measure_with_bad_batches(monkeypatch, {5}, rollback=True)
    assert outcome.status == "ok"
    assert [point.step for point in outcome.convergence.curve] == [0, 2, 4, 6]
    assert findings["rollback"].startswith(
        "It took 1 rollback, and ended at 0.5 of its learning rate."
    )


def test_exhausted_rollback_is_divergence(monkeypatch):
    outcome, _ = measure_with_bad_batches(monkeypatch, range(3, 99), rollback=True)
    assert (outcome.status, outcome.convergence.val_loss) == ("diverged", None)
    assert outcome.reason.startswith("Rollback gave up after 3 rollbacks")


@pytest.mark.parametrize(
    ("first", "last", "diverged"),
    [(2, 2.09, False), (2, 2.11, True), (-2, -2.05, False), (-2, -1.91, False), (-2, -1.89, True)],
)
def test_loss_of_either_sign_diverges_when_it_rises_five_percent(first, last, diverged):
    curve = [CurvePoint(step=0, train_loss=None, val_loss=loss) for loss in (first, last)]
    assert bool(detect_divergence(curve)) == diverged


def test_overfitting_check_does_not_change_run():
    checked, unchecked = (
        measure_in_process(create_small_job("convergence", overfit=on)) for on in (True, False)
    )
    assert checked == unchecked


def test_findings_appear_with_their_cell_and_claims_hold(tmp_path):
    text = "matrix: {clip: [99, 0.001], steps: 70}\nmeasure: convergence\nseeds: 2\n"
    matrix = write_matrix(tmp_path, text + "claims: [initial-loss, resume]")
    assert run_cli("run", matrix, "--out", tmp_path / "out").exit_code == 0

    rows = (tmp_path / "out/report.md").read_text().splitlines()
    assert not any("Quantization error" in row for row in rows)  # no column is empty
    summary_row, detail_row = (row for row in rows if "often clipped" in row)
    assert "0.001" in summary_row.split("|")[1]
    assert "clipped on 100% of steps 51 to 70" in detail_row
    assert "on 2 of 2 seeds" in detail_row

    claims = {row["claim"]: row for row in read_csv(tmp_path / "out/claims.csv")}
    assert (claims["resume"]["verdict"], float(claims["resume"]["value"])) == ("confirmed", 1)
    assert float(claims["initial-loss"]["value"]) == pytest.approx(1, abs=0.01)
    resumed = [r["convergence"]["resumed_from"] for r in load_records(tmp_path / "out").values()]
    assert sorted(filter(None, resumed)) == [35, 35]


def test_weights_digest_distinguishes_weights():
    runs = [
        measure_in_process(create_small_job("convergence", steps=steps)).convergence
        for steps in (2, 2, 3)
    ]
    assert runs[0].weights_digest == runs[1].weights_digest != runs[2].weights_digest


@pytest.mark.slow
def test_quickstart_cells_have_no_findings(tmp_path):
    only_training = "--set", "measure=convergence", "--set", "claims=[]"
    assert run_cli("run", "quickstart", *only_training, "--out", tmp_path).exit_code == 0
    reported = {int(row["seed"]) for row in read_csv(tmp_path / "results.csv")}
    runs = [r["convergence"] for r in load_records(tmp_path).values() if r["seed"] in reported]
    assert [run["findings"] for run in runs] == [[]] * 15
