"""The documentation pages on plug-ins run as written."""

from pathlib import Path

import pytest

from tests.support.cli import load_records, read_csv
from tests.support.docs import execute_page

SMALL_OVERRIDES = [
    "steps=4",
    "model.width=16",
    "model.layers=1",
    "batch_size=2",
    "seq_len=8",
    "rounds=1",
]
SMALL_OVERRIDES += ["data=synthetic", "data.validation_tokens=16", "measure=[memory, convergence]"]
SMALL_OVERRIDES += ["tune.trials=4", "seeds=1"]


@pytest.fixture(autouse=True)
def _change_to_project_directory(project, monkeypatch):
    monkeypatch.chdir(project.directory)


@pytest.mark.slow
def test_plugins_page_example_runs():
    execute_page("plugins.md", SMALL_OVERRIDES[:-2])
    rows = read_csv(Path("results/matrix/results.csv"))
    assert [row["cell"] for row in rows][2:] == ["torch.optim:SGD lr=0.5 momentum=0.9", "slow head"]
    assert {row["status"] for row in rows} == {"ok"}


@pytest.mark.parametrize(
    "overrides", [["measure=memory"], pytest.param([], marks=pytest.mark.slow)], ids=str
)
@pytest.mark.slow
def test_gate_tutorial_detects_activation_regression(overrides):
    execute_page("tutorials/gate-your-step.md", overrides)
    base, new = (
        next(r["memory"] for r in load_records(Path(directory)).values() if r["probe"] == "memory")
        for directory in ("results/gate/base", "results/gate")
    )
    assert new["activation_bytes"] - base["activation_bytes"] == 2 * 64 * 64 * 4


@pytest.mark.parametrize(
    "overrides", [SMALL_OVERRIDES, pytest.param([], marks=pytest.mark.slow)], ids=len
)
@pytest.mark.slow
def test_optimizer_tutorial_evaluates_claims(overrides):
    execute_page("tutorials/new-optimizer.md", overrides)
    state, *loss_claims = read_csv(Path("results/paper/claims.csv"))
    assert state["verdict"] == "confirmed"
    assert [float(claim["value"]) > 0 for claim in loss_claims] == [True, True]
    assert {row["seed"] for row in read_csv(Path("results/paper/results.csv"))} == set("34567")
