"""`--against` on a copy of the library, with regressions injected into its code."""

import shutil
from xml.etree import ElementTree

import pytest

from tests.support.cli import (
    commit_with_library,
    load_records,
    run_against_head,
    run_cli,
    write_matrix,
)

MATRIX = """
    matrix: {optimizer: {name: lion, lr: 0.01}, parallelism: [single, ddp]}
    seeds: 2
    rounds: 1
"""
REGRESSION_PATCH = """
import torch
import torch.distributed as dist

_original_update = TrainingStep._update_weights


def _regressed_update(self, *arguments):
    for parameter in self.model.parameters():
        self.optimizer.state[self]["extra"] = torch.zeros(256)
        parameter.grad.neg_()
    if self.forward_backward.group is not None:
        dist.all_reduce(torch.zeros(1))
    return _original_update(self, *arguments)


TrainingStep._update_weights = _regressed_update
"""


@pytest.fixture
def repository(tmp_path):
    write_matrix(tmp_path, MATRIX)
    commit_with_library(tmp_path)
    return tmp_path


def test_injected_regressions_fail_and_timed_runs_alternate(repository):
    code, output = run_against_head(repository, REGRESSION_PATCH)
    assert code == 1, output

    cases = ElementTree.parse(repository / "out/junit.xml").iter("testcase")
    failed = " ".join(case.get("name") for case in cases if case.find("failure") is not None)
    for regression in ("optimizer_bytes", "collective_calls", "val_loss"):
        assert regression in failed
    assert "param_bytes" not in failed

    timed = sorted(
        (record["finished"], directory, record["sitting"])
        for directory in ("out", "out/base")
        for record in load_records(repository / directory).values()
        if record["probe"] == "throughput"
    )
    assert [directory for _, directory, _ in timed] == ["out/base", "out"] * 2
    assert len({invocation_id for *_, invocation_id in timed}) == 1


def test_unusable_revision_is_input_error(repository, monkeypatch):
    monkeypatch.chdir(repository)

    def get_error(matrix, ref):
        result = run_cli("run", matrix, "--against", ref)
        assert result.exit_code == 2
        return result.stderr

    assert "both revisions would run the same code" in get_error("m.yaml", "HEAD")
    shutil.rmtree("nexus")
    assert "not a commit" in get_error("m.yaml", "nope")
    assert "HEAD has no new.yaml" in get_error(shutil.copy("m.yaml", "new.yaml"), "HEAD")
    assert not (repository / "results").exists()
