"""Each directory that the commands write to, on a full, nearly full or read-only disk.

Permissions do not apply to root, so the directory is a small tmpfs in a mount namespace.
"""

import re
import shutil

import pytest

from nexus_bench.records.ownership import MARKER
from tests.integration.faults.data_files import TEXT
from tests.support.cli import load_records, read_csv, run_cli, run_in_namespace

MATRIX = """
base: {model: {layers: 1, width: 8}, data: a.txt, steps: 4, batch_size: 2, seq_len: 8, device: cpu}
matrix: {parallelism: [single, ddp]}
measure: convergence
seeds: 2
"""
COMMANDS = {
    "run": "run $ROOT/m.yaml --out $ROOT/results/incomplete",
    "report": "report $ROOT/results/complete",
    "compare": "compare $ROOT/results/complete $ROOT/results/complete",
    "init": "init $TARGET/new.yaml",
}
FULL, READ_ONLY = "No space left on device", "Read-only file system"
NO_TEMPORARY = "No usable temporary directory"
FAULT_COMMANDS = {
    "full": "cat /dev/zero > $TARGET/filler",
    "nearly full": "cat /dev/zero > $TARGET/filler; truncate -s -$FREE_SPACE $TARGET/filler",
    "read-only": "mount -o remount,ro $TARGET",
}
# Otherwise, Python would fall back from TMPDIR to these, and then to the working directory.
NO_OTHER_TEMPORARY = """
mount --rbind $ROOT $ROOT
for other in /tmp /var/tmp; do mount --rbind $other $other; mount -o remount,bind,ro $other; done
cd $TARGET
"""
# The exit code and message of each command that must fail, except init.
FAILURES = {
    ("results", "full"): dict.fromkeys(("run", "report", "compare"), (3, f"results/.*: {FULL}")),
    ("results", "nearly full"): dict.fromkeys(
        ("run", "report", "compare"), (3, f"results/.*: {FULL}")
    ),
    ("results", "read-only"): dict.fromkeys(
        ("run", "report", "compare"), (2, f"results/.*: {READ_ONLY}. Choose another --out")
    ),
    ("cache", "full"): {"run": (2, f"cache: {FULL}. Set NEXUS_BENCH_CACHE")},
    ("cache", "read-only"): {"run": (2, f"cache.*: {READ_ONLY}. Set NEXUS_BENCH_CACHE")},
    ("temporary", "full"): {"run": (3, NO_TEMPORARY)},
    ("temporary", "nearly full"): {},
    ("temporary", "read-only"): {"run": (3, NO_TEMPORARY)},
    ("home", "full"): {"run": (2, f"home/.cache.*: {FULL}. Set NEXUS_BENCH_CACHE")},
    ("home", "read-only"): {"run": (2, f"home/.cache.*: {READ_ONLY}. Set NEXUS_BENCH_CACHE")},
}


@pytest.fixture(scope="module")
def reference_directory(tmp_path_factory):
    """Create a complete result directory, and one that has only its first record."""
    directory = tmp_path_factory.mktemp("reference")
    (directory / "a.txt").write_text(TEXT, "utf-8")
    (directory / "m.yaml").write_text(MATRIX)
    complete, incomplete = directory / "results/complete", directory / "results/incomplete"
    assert run_cli("run", directory / "m.yaml", "--out", complete).exit_code == 0
    shutil.copytree(complete, incomplete)
    for path in sorted(incomplete.glob("records/*"))[1:]:
        path.unlink()
    for target in ("cache", "temporary", "home", "logs"):
        (directory / target).mkdir()
    return directory


def run_commands_with_fault(directory, target, state):
    """Run `COMMANDS`, then copy the results and the faulty directory to `after`."""
    script = [
        "cp -a $TARGET contents; mount -t tmpfs -o size=4m tmpfs $TARGET; cp -a contents/. $TARGET",
        FAULT_COMMANDS[state],
        NO_OTHER_TEMPORARY * (target == "temporary"),
        *(
            f"nexus-bench {command} &> $ROOT/logs/{name}; echo $? > $ROOT/logs/{name}.code"
            for name, command in COMMANDS.items()
        ),
        "cd $ROOT; mkdir after; cp -a results after; cp -a $TARGET after/target",
    ]
    environment = {"TMPDIR": directory / "temporary", "NEXUS_BENCH_CACHE": directory / "cache"}
    if target == "home":
        cleared_variables = (
            "NEXUS_BENCH_CACHE",
            "XDG_CACHE_HOME",
            "XDG_CONFIG_HOME",
            "MPLCONFIGDIR",
        )
        environment |= dict.fromkeys(cleared_variables, "") | {"HOME": directory / "home"}
    environment |= {"ROOT": directory, "TARGET": directory / target}
    free_space = "8K" if target == "results" else "4K"
    run_in_namespace(
        "\n".join(script),
        directory,
        FREE_SPACE=free_space,
        **{k: str(v) for k, v in environment.items()},
    )
    log_directory = directory / "logs"
    return {
        n: (int((log_directory / f"{n}.code").read_text()), (log_directory / n).read_text())
        for n in COMMANDS
    }


def read_losses(output_directory):
    return [
        (row["cell"], row["seed"], row["val_loss"])
        for row in read_csv(output_directory / "results.csv")
    ]


@pytest.mark.faults
@pytest.mark.parametrize(("target", "state"), FAILURES)
def test_unwritable_directory_gives_a_clear_error_and_loses_no_record(
    reference_directory, tmp_path, target, state
):
    shutil.copytree(reference_directory, tmp_path, dirs_exist_ok=True)
    failures = FAILURES[target, state]
    if failures:
        failures = failures | {"init": (2, f"new.yaml: {FULL if 'full' in state else READ_ONLY}")}
    for name, (code, output) in run_commands_with_fault(tmp_path, target, state).items():
        expected, message = failures.get(name, (0, ""))
        assert (name, code, "Traceback" in output) == (name, expected, False), output
        assert re.search(message, output), output

    after, complete = tmp_path / "after", reference_directory / "results/complete"
    assert (after / "target/new.yaml").exists() == ("init" not in failures)
    assert not list(after.rglob("*.partial"))
    for file in (path for path in complete.rglob("*") if path.is_file()):
        content = (after / file.relative_to(reference_directory)).read_bytes()
        if file.name == MARKER:  # append-only: `compare` registers its outputs before writing them
            assert content.startswith(file.read_bytes())
        elif file.stem == "report" and "compare" not in failures:  # it adds the gate's outcome
            lines = iter(content.splitlines())
            assert all(line in lines for line in file.read_bytes().splitlines()), file.name
            assert b"Regression gate" in content
        else:
            assert content == file.read_bytes(), file.name

    incomplete = after / "results/incomplete"
    surviving_records = load_records(incomplete)
    assert (
        load_records(reference_directory / "results/incomplete").items()
        <= surviving_records.items()
    )
    if (target, state) == ("results", "nearly full"):
        assert 1 < len(surviving_records) < len(load_records(complete))
    assert run_cli("run", tmp_path / "m.yaml", "--out", incomplete).exit_code == 0
    assert surviving_records.items() <= load_records(incomplete).items()
    assert read_losses(incomplete) == read_losses(complete)


@pytest.mark.faults
def test_read_only_results_are_reported_elsewhere(reference_directory, tmp_path):
    script = f"""
        mkdir results; mount --bind {reference_directory}/results results
        mount -o remount,bind,ro results
        nexus-bench report results/complete --out out &&
        nexus-bench compare results/complete results/complete --out out
    """
    assert run_in_namespace(script, tmp_path).returncode == 0
    assert read_losses(tmp_path / "out") == read_losses(reference_directory / "results/complete")
