"""`--pilot` sizes a confirmatory run, and claim groups use their own base settings."""

import pytest

from nexus_bench.analysis.study import load_study
from nexus_bench.errors import InputError
from nexus_bench.runner.planning.pilot import resize_from_pilot
from nexus_bench.spec.matrix import TUNING_SEED, load_matrix
from tests.support.cli import load_records, run_cli, write_matrix
from tests.support.result_builder import NOT_RUN, ResultBuilder

EQUIVALENCE_CLAIM = {"kind": "within", "unit": "overhead", "tolerance": 1}
MATRIX = """
    matrix: {optimizer: [adamw, lion, muon, soap]}
    claims:
      - &equal {id: clear, metric: val_loss, cell: lion, kind: within, unit: overhead, figure: 0}
      - {<<: *equal, id: close, cell: muon}
      - {<<: *equal, id: time, metric: step_s, cell: soap}
"""


def write_pilot(path, muon_losses):
    return (
        ResultBuilder(path)
        .add_cell("adamw", losses=(2.0, 2.0, 2.0), times=(0.1,) * 5)
        .add_cell("lion", losses=(2.4, 2.41, 2.39))
        .add_cell("muon", losses=muon_losses)
        .add_cell("soap", times=(0.09, 0.11, 0.1, 0.12, 0.08))
        .add_claim("val_loss", claimed_values={"lion": 0}, id="clear", **EQUIVALENCE_CLAIM)
        .add_claim("val_loss", claimed_values={"muon": 0}, id="close", **EQUIVALENCE_CLAIM)
        .add_claim("step_s", claimed_values={"soap": 0}, id="time", **EQUIVALENCE_CLAIM)
        .write()
    )


def test_each_cell_gets_required_sample_size_on_fresh_seeds(tmp_path):
    directory = write_pilot(tmp_path / "pilot", muon_losses=(1.98, 2.0, 2.02))
    matrix = resize_from_pilot(load_matrix(write_matrix(tmp_path, MATRIX)), directory)
    # At 1% noise, (t_0.975 + t_0.8) / sqrt(n) first falls below the 1% tolerance at n = 10.
    assert {cell.label: (len(cell.seeds), cell.rounds) for cell in matrix.cells} == {
        "adamw": (10, 20),
        "lion": (3, 5),
        "muon": (10, 5),
        "soap": (3, 20),
    }
    assert matrix.seeds == list(range(3, 13))


@pytest.mark.parametrize(
    ("text", "muon_losses", "cause"),
    [
        (MATRIX, (2.0, 2.0, NOT_RUN), "the pilot is unfinished"),
        (MATRIX.replace("close", "new"), (2.0, 2.0, 2.0), 'did not try the claim "new"'),
        ("seeds: 3", (2.0, 2.0, 2.0), "this one has none"),
    ],
)
def test_unusable_pilot_is_rejected(tmp_path, text, muon_losses, cause):
    with pytest.raises(InputError, match=cause):
        resize_from_pilot(
            load_matrix(write_matrix(tmp_path, text)), write_pilot(tmp_path / "pilot", muon_losses)
        )


def test_pilot_may_omit_a_claim_about_an_exact_count(tmp_path):
    text = MATRIX + "      - {<<: *equal, id: new, metric: peak_bytes}"
    directory = write_pilot(tmp_path / "pilot", muon_losses=(1.98, 2.0, 2.02))
    matrix = resize_from_pilot(load_matrix(write_matrix(tmp_path, text)), directory)
    assert [len(cell.seeds) for cell in matrix.cells] == [10, 3, 10, 3]


def test_failing_cell_does_not_make_pilot_unfinished(tmp_path):
    directory = write_pilot(tmp_path / "pilot", muon_losses=("oom", NOT_RUN, NOT_RUN))
    matrix = resize_from_pilot(load_matrix(write_matrix(tmp_path, MATRIX)), directory)
    assert [(len(cell.seeds), cell.rounds) for cell in matrix.cells[2:]] == [(3, 5), (3, 20)]


def test_final_run_repeats_no_pilot_seed_or_trial(tmp_path):
    text = """
        measure: memory
        seeds: 2
        tune: 3
        claims:
          - base: {steps: 4}
            claims: [{id: equal, metric: val_loss, cell: {accumulation: 2}, kind: within,
                      figure: 1, tolerance: 0.01}]
    """
    matrix, first, final = write_matrix(tmp_path, text), tmp_path / "first", tmp_path / "final"
    assert run_cli("run", matrix, "--out", first).exit_code == 0
    assert "holds the pilot" in run_cli("run", matrix, "--out", first, "--pilot", first).output

    dry = run_cli("run", matrix, "--out", final, "--pilot", first, "--dry-run")
    assert ("4 runs to do (4 convergence)" in dry.output, final.exists()) == (True, False)
    result = run_cli("run", matrix, "--out", final, "--pilot", first)
    assert (result.exit_code, "4 runs finished" in result.output) == (0, True)
    trained = [run for run in load_records(final).values() if run["probe"] == "convergence"]
    assert {run["seed"] for run in trained} == {2, 3, TUNING_SEED}
    assert {run["settings"]["steps"] for run in trained} == {4}
    study = load_study([final])
    assert study.claims[0].verdict == "confirmed"
    assert study.manifests[0].command == "nexus-bench run m.yaml --pilot first"
    assert "No run was missing" in run_cli("run", matrix, "--out", final, "--pilot", first).output


def test_claim_group_requires_base_and_claims(tmp_path):
    with pytest.raises(InputError, match=r"m\.yaml:8: a group of claims needs both"):
        load_matrix(write_matrix(tmp_path, "claims: [{base: {steps: 4}}]"))
