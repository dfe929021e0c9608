"""The steps of the contributor's page, carried out on a copy of the project."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cli import load_records, read_csv
from tests.support.docs import ROOT, get_page_path, list_code_blocks

PAGE = "CONTRIBUTING.md"
SOURCE = ["nexus", "bench/nexus_bench", "experiments", "tests"]


@pytest.fixture
def project(tmp_path):
    """With the page's files and entries, and no other edit."""
    for directory in SOURCE:
        shutil.copytree(ROOT / directory, tmp_path / directory, symlinks=True)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    edits = [block for block in list_code_blocks(PAGE) if block.title]
    assert [(tmp_path / edit.title).exists() for edit in edits] == 2 * [False, True]
    for edit in edits:
        with (tmp_path / edit.title).open("a") as file:
            file.write("\n\n" * bool(file.tell()) + edit.text)
    return tmp_path


def run_command(project, command):
    environment = os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join([str(project), str(project / "bench")]),
    }
    done = subprocess.run(
        command, shell=True, cwd=project, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


def find_command(start):
    commands = (
        line
        for block in list_code_blocks(PAGE)
        if block.language == "sh"
        for line in block.commands
    )
    (found,) = (line for line in commands if line.startswith(start))
    return found


def test_suite_lists_the_new_optimizer_and_claim(project):
    listed = run_command(project, find_command("nexus-bench list"))
    assert "Steps by the sign of the momentum." in " ".join(listed.split())
    assert "signum-state" in listed
    assert '"signum"' in json.dumps(json.loads(run_command(project, "nexus-bench schema")))


@pytest.mark.slow
def test_claim_is_evaluated_and_script_imports_the_new_class(project):
    run_command(project, find_command("nexus-bench run"))
    (verdict,) = read_csv(project / "results/signum/claims.csv")
    assert (verdict["claim"], verdict["verdict"]) == ("signum-state", "confirmed")
    code = "".join(record["code"] for record in load_records(project / "results/signum").values())
    assert "from nexus.training.optimizers.signum import Signum" in code


@pytest.mark.slow
def test_contract_tests_cover_the_new_optimizer(project):
    passed = re.findall(
        r"(test_\w+)\.py::.* PASSED", run_command(project, find_command("pytest") + " -v")
    )
    assert {"test_contract", "test_compiled", "test_distributed", "test_in_backward"} <= set(passed)
    run_command(project, "ruff check nexus/training/optimizers bench/nexus_bench/techniques")


def test_every_nox_session_is_documented():
    sessions = re.findall(r"@nox.session.*\ndef (\w+)", (ROOT / "noxfile.py").read_text())
    rows = get_page_path(PAGE).read_text().partition("## Layout")[0]
    named = re.findall(r"`(\w+)`", "".join(re.findall(r"^\| .*? \|", rows, re.MULTILINE)))
    assert sorted(named) == sorted(sessions)
