"""`nexus-bench history` on real repositories."""

import json
import os
import shutil
import signal
import textwrap
from importlib import resources
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from unittest.mock import Mock

import pytest

from nexus_bench.analysis.study import load_study
from nexus_bench.harness.preflight.results import CodeDependencies
from nexus_bench.history import commits as commit_listing
from nexus_bench.runner.repository import Repository
from nexus_bench.runner.revision_comparison import BaseRevision
from tests.support.cli import BASE, read_csv, run_cli, start_cli, wait_until
from tests.support.history import TRAINING_SCRIPT, GitRepository, format_costs, format_matrix

OUT = Path("../out")
PROJECT = {
    "train.py": TRAINING_SCRIPT,
    "costs.py": format_costs(),
    "m.yaml": format_matrix("measure: memory"),
}


@pytest.fixture
def repository(tmp_path, monkeypatch):
    repository = GitRepository(tmp_path / "project")
    monkeypatch.chdir(repository.directory)
    return repository


def run_history(revisions, *options):
    """Return the exit code, the output and the CSV rows of the command, run in this process."""
    result = run_cli("history", "m.yaml", revisions, f"--out={OUT}", *options)
    table = OUT / "history.csv"
    return result.exit_code, result.output, read_csv(table) if table.exists() else []


def list_changes(rows):
    return [(row["commit"], row["metric"], row["change"]) for row in rows if row["change"]]


def list_invocations(commit):
    study = load_study([OUT / "commits" / commit])
    return [record.sitting for cell in study.cells for record in cell.records]


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_an_edited_setting_is_a_change_and_nothing_is_measured_twice(repository):
    matrix = BASE + "measure: memory"
    repository.commit("Start", {"m.yaml": matrix})
    edit = repository.commit("Grow", {"m.yaml": matrix.replace("batch_size: 4", "batch_size: 8")})
    exit_code, output, rows = run_history("main", "--set=optimizer=lion")
    assert exit_code == 1, output
    assert (edit, "activation_bytes", "regression") in list_changes(rows)
    exit_code, output, repeated_rows = run_history("main", "--set=optimizer=lion")
    assert (exit_code, "Measuring" in output, repeated_rows) == (1, False, rows)


@pytest.mark.slow
def test_a_buffer_is_attributed_to_its_commit_across_gaps(repository):
    missing = repository.commit("Start")
    first = repository.commit("Add the matrix", PROJECT)
    broken = repository.commit("Break the matrix", {"m.yaml": "base: {optimizer: lionn}"})
    repaired = repository.commit("Repair it", PROJECT)
    subject = "=1+1 <script>alert(1)</script> [bold]"
    buffer = repository.commit(subject, {"costs.py": format_costs(buffer_size=1000)})
    (repository.directory / "costs.py").write_text("an uncommitted edit")
    before = read_tree(repository.directory)

    exit_code, output, rows = run_history("main~4..main")
    assert exit_code == 1, output
    assert read_tree(repository.directory) == before
    assert list_changes(rows) == [(buffer, "peak_bytes", "regression")]
    peaks = {row["commit"]: int(row["value"]) for row in rows if row["metric"] == "peak_bytes"}
    assert peaks[buffer] - peaks[first] == 4 * 1000
    gaps = {row["commit"]: row["note"] for row in rows if not row["metric"]}
    assert gaps.keys() == {missing, broken}
    assert 'Did you mean "lion"' in gaps[broken]
    assert list_invocations(repaired) == list_invocations(first) != list_invocations(buffer)

    page = (OUT / "history.html").read_text()
    assert rows[-1]["subject"] == f"'{subject}"
    assert "&lt;script&gt;alert(1)" in page
    assert "<script>alert" not in page
    assert "nexus-bench-" not in page + (OUT / "history.csv").read_text()  # the checkout's path
    entries = json.loads((OUT / "benchmark.json").read_text())
    expected = {"name": "torch.optim:SGD: peak_bytes", "unit": "bytes", "value": peaks[buffer]}
    assert expected | {"extra": f"commit {buffer}"} in entries


@pytest.mark.parametrize(
    ("revisions", "message"),
    [
        ("main~9..main", '"main~9" is not a commit'),
        ("main~1..mian", '"mian" is not a commit'),
        ("main~1...main", "is not a range"),
        ("main..main~1", "Put the older revision first"),
        ("main", "no commit of main has m.yaml"),
    ],
)
def test_bad_range_is_refused_before_anything_is_written(repository, revisions, message):
    repository.commit("One")
    repository.commit("Two")
    exit_code, output, _ = run_history(revisions)
    assert (exit_code, message in output) == (2, True), output
    assert not OUT.exists()


def test_range_above_the_limit_is_refused(repository, monkeypatch):
    monkeypatch.setattr(commit_listing, "MAX_COMMITS", 2)
    for subject in "abc":
        repository.commit(subject)
    for revisions in ("main", "main~2..main"):
        assert "more than 2 commits" in run_history(revisions)[1]


def test_secrets_in_subjects_are_redacted(repository, monkeypatch):
    monkeypatch.setenv("DEPLOY_TOKEN", "hunter22")
    for subject in ("", "Log in with hunter22", "Third"):
        repository.commit(subject)
    commits = commit_listing.list_commits(Repository(Path(), "history"), "main", False)
    assert [commit.subject for commit in commits] == ["", "Log in with [redacted]", "Third"]


def test_a_ref_that_resembles_an_option_writes_no_file(repository):
    commit = repository.commit("Start")
    repository.run_git("update-ref", "refs/tags/--output=diff", commit)
    extension = repository.directory.resolve() / f"kernel{EXTENSION_SUFFIXES[0]}"
    BaseRevision("--output=diff", "quickstart", CodeDependencies({extension: ""}, {}))
    assert not Path("diff").exists()


def test_an_untracked_environment_is_not_imported_through_the_checkout(
    repository, tmp_path, monkeypatch
):
    commit = repository.commit("Start", {"src/module.py": ""})
    environment = repository.directory.resolve() / ".venv"
    environment.mkdir()
    monkeypatch.syspath_prepend(environment)
    monkeypatch.syspath_prepend(repository.directory / "src")
    (checkout := tmp_path.resolve() / "checkout").mkdir()
    source = Repository(Path(), "history")
    source.check_out(commit, checkout)
    assert source.build_import_path(checkout, [])[:2] == [str(checkout / "src"), str(environment)]


def test_range_follows_first_parents_from_the_fork_point(repository):
    start = repository.commit("Start")
    repository.run_git("switch", "-qc", "feature")
    feature = repository.commit("")
    repository.run_git("switch", "-q", "main")
    second = repository.commit("Second")

    def list_ids(revisions):
        commits = commit_listing.list_commits(Repository(Path(), "history"), revisions, False)
        return [commit.id for commit in commits]

    assert list_ids("main..feature") == [start, feature]
    repository.run_git("merge", "-q", "--no-edit", "feature")
    assert list_ids("main~2..") == [start, second, repository.run_git("rev-parse", "HEAD")]


@pytest.mark.slow
def test_later_invocations_measure_only_new_commits(repository, monkeypatch):
    def count_measured(revisions, expected_code, *options):
        exit_code, output, _ = run_history(revisions, *options)
        assert exit_code == expected_code, output
        return output.count("Measuring")

    repository.commit("Start", PROJECT)
    repository.commit("Second")
    assert count_measured("main", 0) == 2
    assert count_measured("main", 0) == 0
    repository.commit("Grow", {"costs.py": format_costs(1000)})
    assert count_measured("main~1..main", 1) == 1
    repository.run_git("commit", "--amend", "-qm", "Reworded")
    assert count_measured("main~1..main", 1) == 1
    assert count_measured("main~1..main", 1, "--set=batch_size=4") == 2

    # A change of the environment must not be attributed to the commit that follows it.
    repository.commit("Unrelated")
    monkeypatch.setenv("MALLOC_ARENA_MAX", "3")
    assert count_measured("main~2..main", 1, "--set=batch_size=4") == 3

    # The rewritten history no longer has the reference commit.
    repository.run_git("switch", "-q", "--orphan", "rewritten")
    repository.commit("Start again", PROJECT)
    repository.commit("Break the model", {"costs.py": "def"})
    repository.run_git("branch", "-qD", "main")
    repository.run_git("reflog", "expire", "--expire=now", "--all")
    repository.run_git("gc", "-q", "--prune=now")
    exit_code, output, _ = run_history("HEAD", "--set=batch_size=4")
    assert (exit_code, "no longer runs" in output) == (3, True), output


@pytest.mark.slow
def test_a_moving_shallow_clone_keeps_its_replacement_reference(repository, monkeypatch):
    def count_measured_in_new_clone():
        clone = repository.directory.with_name(repository.commit("Edit"))
        repository.run_git("clone", "-q", "--depth=3", repository.directory.as_uri(), clone)
        monkeypatch.chdir(clone)
        exit_code, output, _ = run_history("main~2..main")
        assert exit_code == 0, output
        return output.count("Measuring")

    repository.commit("Start", PROJECT)
    repository.commit("Second")
    # The second clone lacks the first reference, which only a measurement reveals.
    assert [count_measured_in_new_clone() for _ in range(4)] == [3, 4, 1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("measure", ["throughput", "[memory, throughput]"])
def test_a_failed_run_of_the_reference_discards_no_measurement(repository, tmp_path, measure):
    marker = tmp_path / "is_out_of_memory"
    # Plug-in validation takes fewer steps, and so does not see the failure.
    script = TRAINING_SCRIPT + textwrap.dedent(f"""
        import itertools, os
        original_step, step_counter = train_step, itertools.count()

        def train_step(model, optimizer, batch):
            if next(step_counter) == 20 and os.path.exists({str(marker)!r}):
                raise torch.OutOfMemoryError("the device is shared")
            return original_step(model, optimizer, batch)
        """)
    matrix = format_matrix(f"measure: {measure}\nrounds: 2\ngate: {{time: 100}}")
    first = repository.commit("Start", PROJECT | {"train.py": script, "m.yaml": matrix})
    repository.commit("Second", {"train.py": TRAINING_SCRIPT})
    run_history("main")
    stored = read_tree(OUT / "commits")
    assert json.loads(stored[OUT / "commits/setup.json"])["reference"] == first
    repository.commit("Third")
    marker.touch()
    exit_code, output, _ = run_history("main~1..main")
    assert (exit_code, "at the reference commit" in output) == (3, True), output
    assert read_tree(OUT / "commits") == stored


@pytest.mark.slow
def test_an_edited_untracked_input_is_not_attributed_to_the_next_commit(repository):
    Path("size.txt").write_text("0")
    costs = "BUFFER_SIZE, SLOWDOWN = int(open('size.txt').read()), 1"
    repository.commit("Start", PROJECT | {"costs.py": costs})
    repository.commit("Second")
    assert run_history("main")[0] == 0
    repository.commit("Third")
    assert run_history("main")[1].count("Measuring") == 1
    Path("size.txt").write_text("1000")
    repository.commit("Fourth")
    exit_code, output, rows = run_history("main~1..main")
    assert (exit_code, list_changes(rows)) == (0, []), output


@pytest.mark.slow
def test_exit_code_ignores_what_happened_between_the_ends(repository):
    matrix = BASE + "measure: [memory, convergence]\nseeds: 1\nmatrix: {optimizer: [adamw]}"
    repository.commit("Start", {"m.yaml": matrix})
    added = matrix.replace("[adamw]", "[adamw, lion]")
    repository.commit("Add a cell", {"m.yaml": added})
    repository.commit("Grow", {"m.yaml": added.replace("seq_len: 8", "seq_len: 16")})
    repository.commit("Revert both", {"m.yaml": matrix})
    exit_code, output, rows = run_history("main")
    assert exit_code == 0, output
    assert any(row["cell"] == "lion" and row["change"] == "regression" for row in rows)


@pytest.mark.slow
def test_the_reason_for_a_gap_has_no_absolute_path(repository, tmp_path):
    repository.commit("Start", PROJECT)
    repository.commit("Break", {"costs.py": f"open({str(tmp_path / 'private/sizes.txt')!r})"})
    exit_code, output, rows = run_history("main")
    assert exit_code == 3, output
    assert "sizes.txt" in rows[-1]["note"]
    assert str(tmp_path) not in rows[-1]["note"] + (OUT / "history.html").read_text()


@pytest.mark.slow
def test_an_installed_copy_that_only_later_commits_import_is_rejected(
    repository, tmp_path, monkeypatch
):
    (installed := tmp_path / "site-packages").mkdir()
    (installed / "package.py").write_text(format_costs())
    monkeypatch.syspath_prepend(installed)
    repository.commit("Start", PROJECT)
    files = {"costs.py": "from package import *", "src/package/__init__.py": format_costs(1000)}
    repository.commit("Move the costs to a package", files)
    exit_code, output, _ = run_history("main")
    assert (exit_code, "pip install -e" in output) == (2, True), output


@pytest.mark.slow
def test_bisection_of_a_shallow_clone_measures_at_most_8_commits(repository, monkeypatch):
    commits = [repository.commit("Start", PROJECT)]
    for index in range(1, 45):
        commits.append(repository.commit("Edit", {"costs.py": format_costs(1000 * (index >= 31))}))
    repository.run_git("clone", "-q", "--depth=40", repository.directory.as_uri(), "../clone")
    monkeypatch.chdir("../clone")
    assert "In a shallow clone" in run_history("main~44..main")[1]
    exit_code, output, rows = run_history("main~39..main", "--bisect")
    assert exit_code == 1, output
    assert list_changes(rows) == [(commits[31], "peak_bytes", "regression")]
    assert output.count("Measuring") == len({row["commit"] for row in rows}) <= 8


@pytest.mark.slow
def test_a_cell_that_always_fails_leaves_its_commit_eligible_for_retiming(repository, monkeypatch):
    script = TRAINING_SCRIPT + textwrap.dedent("""
        import itertools
        original_step, step_counter = train_step, itertools.count()

        def train_step(model, optimizer, batch):
            if next(step_counter) == 20 and len(batch[0]) == 16:
                raise torch.OutOfMemoryError("the batch is too large")
            return original_step(model, optimizer, batch)
        """)
    matrix = format_matrix("matrix: {batch_size: [8, 16]}\nmeasure: convergence\nseeds: 1")
    matrix = matrix.replace("steps: 4", "steps: 30").replace("  batch_size: 8\n", "")
    repository.commit("Start", PROJECT | {"train.py": script, "m.yaml": matrix})
    repository.commit("Second")
    select_next_commit = Mock(return_value=None)
    monkeypatch.setattr("nexus_bench.history.measuring.select_next_commit", select_next_commit)
    _, output, _ = run_history("main")
    assert "the batch is too large" in output
    _, attempt_counts, *_ = select_next_commit.call_args.args
    assert attempt_counts.keys() == {0, 1}


@pytest.mark.slow
def test_a_cell_that_starts_to_fail_is_a_regression(repository):
    matrix = format_matrix("measure: [memory, convergence]\nseeds: 1")
    repository.commit("Start", PROJECT | {"m.yaml": matrix})
    script = TRAINING_SCRIPT.replace("    loss.backward()", "    (1e30 * loss).backward()")
    failing = repository.commit("Diverge", {"train.py": script})
    exit_code, output, rows = run_history("main")
    assert exit_code == 1, output
    assert (failing, "has_failure", "regression") in list_changes(rows)


@pytest.mark.slow
def test_timed_runs_alternate_and_resume_after_ctrl_c(repository):
    matrix = format_matrix("measure: [memory, throughput]\nrounds: 2\ngate: {time: 100}")
    first = repository.commit("Start", PROJECT | {"m.yaml": matrix})
    second = repository.commit("Second")
    commits = repository.directory / "out/commits"
    command = start_cli("history", "m.yaml", "main", "--out=out")
    wait_until((commits / first / "measurement.json").exists, seconds=200)
    command.send_signal(signal.SIGINT)
    assert "Run the same command to resume" in command.communicate()[0]

    exit_code, output, _ = repository.run_history("main")
    assert exit_code in (0, 3), output  # a busy machine leaves the time undecided
    own, reference = (load_study([commits / second / side]).cells[0] for side in ("", "reference"))
    assert own.timings.keys() == reference.timings.keys()
    assert all(
        timing.lockstep_span for side in (own, reference) for timing in side.timings.values()
    )
    # Each side starts before the other ends.
    assert own.timed_runs[0].finished < reference.timed_runs[-1].finished
    assert reference.timed_runs[0].finished < own.timed_runs[-1].finished


@pytest.mark.slow
@pytest.mark.parametrize("preload", ["", "import package"], ids=["lazy", "preloaded"])
def test_each_commit_imports_its_own_package_under_an_editable_install(
    repository, tmp_path, preload
):
    # Like setuptools' editable install, the finder maps a name without using `sys.path`.
    (tmp_path / "sitecustomize.py").write_text(f"""
import sys
from importlib.machinery import PathFinder

class Finder:
    def find_spec(name, path=None, target=None):
        if name == "package":
            return PathFinder.find_spec(name, [{str(repository.directory / "src")!r}])

sys.meta_path.append(Finder)
{preload}
""")
    files = {"costs.py": "from package import *", "src/package/__init__.py": format_costs()}
    repository.commit("Start", PROJECT | files)
    buffer = repository.commit("Grow", {"src/package/__init__.py": format_costs(1000)})
    Path("src/package/__init__.py").write_text("")  # no commit can run with the working tree's
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    _, output, rows = repository.run_history("main", env=os.environ | {"PYTHONPATH": path})
    assert list_changes(rows) == [(buffer, "peak_bytes", "regression")], output


@pytest.mark.slow
def test_each_commit_runs_its_own_copy_of_nexus(repository):
    matrix = BASE + "measure: [memory, throughput]\nrounds: 2\ngate: {time: 100}"
    shutil.copytree(str(resources.files("nexus")), "nexus", ignore=lambda *_: ["__pycache__"])
    repository.run_git("add", "nexus")
    repository.commit("Start", {"m.yaml": matrix})
    repository.commit("Break the matrix", {"m.yaml": "base: {optimizer: lionn}"})
    source = Path("nexus/training/loop/step.py").read_text()
    patch = """
import torch

_original_call = TrainingStep.__call__


def _call_with_buffer(self, *micro_batches):
    buffer = torch.ones(2**20)
    return _original_call(self, *micro_batches)


TrainingStep.__call__ = _call_with_buffer
"""
    files = {"m.yaml": matrix, "nexus/training/loop/step.py": source + patch}
    buffer = repository.commit("Allocate a buffer", files)
    path = os.pathsep.join(filter(None, [str(Path.cwd()), os.environ.get("PYTHONPATH")]))
    _, output, rows = repository.run_history("main", env=os.environ | {"PYTHONPATH": path})
    assert (buffer, "peak_bytes", "regression") in list_changes(rows), output
    assert any('Did you mean "lion"' in row["note"] for row in rows)
    own, reference = (load_study([Path("out/commits", buffer, side)]) for side in ("", "reference"))
    assert reference.cells[0].timed_runs[0].finished < own.cells[0].timed_runs[-1].finished
