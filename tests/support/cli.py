"""The command line: in this process, where tests share one fork server, or in one of its own."""

import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from importlib import resources
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

from nexus_bench.cli import main

BASE = """\
base:
  model: {layers: 1, width: 16}
  data: {name: synthetic, validation_tokens: 64}
  steps: 8
  batch_size: 4
  seq_len: 8
  device: cpu
"""
_UNSHARE_COMMAND = "unshare --map-root-user --net --mount --pid --fork --kill-child --mount-proc"


def write_matrix(directory, text, name="m.yaml"):
    (directory / name).write_text(BASE + textwrap.dedent(text))
    return directory / name


def run_cli(*arguments):
    return CliRunner().invoke(main, [str(word) for word in arguments], catch_exceptions=False)


def start_cli(*arguments, **options):
    return subprocess.Popen(
        [sys.executable, "-m", "nexus_bench", *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        # Tests started in a shell's background ignore Ctrl-C, and so would the command.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
        **options,
    )


def run_in_namespace(script, directory, **variables):
    """Run bash where loopback is the only network, and all that it starts ends with it."""
    if subprocess.run(f"{_UNSHARE_COMMAND} ip link", shell=True, capture_output=True).returncode:
        pytest.skip("needs `unshare` and `ip`, to keep servers off the network")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.run(
        [*_UNSHARE_COMMAND.split(), "bash", "-c", f"ip link set lo up\n{script}"],
        cwd=directory,
        env=os.environ | {"PATH": path} | variables,
        capture_output=True,
        text=True,
        timeout=900,
    )


def commit_with_library(directory):
    """Make `directory` a repository of its matrix and a copy of `nexus`."""
    shutil.copytree(str(resources.files("nexus")), directory / "nexus")
    commit_all(directory, "nexus", "m.yaml")


def commit_all(directory, *paths):
    """Create a repository in `directory`, and commit `paths` or else all of its files."""
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "--all", *paths], [*identity, "commit", "-m", "Start"]):
        subprocess.run(["git", *command], cwd=directory, check=True, capture_output=True)


def run_against_head(repository, appended_to_step):
    shutil.rmtree(repository / "out", ignore_errors=True)
    subprocess.run(["git", "checkout", "--quiet", "nexus"], cwd=repository, check=True)
    with (repository / "nexus/training/loop/step.py").open("a") as step:
        step.write(appended_to_step)
    import_paths = filter(None, [str(repository), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(import_paths)}
    command = start_cli(
        "run",
        "m.yaml",
        "--against=HEAD",
        "--out=out",
        cwd=repository,
        env=environment,
    )
    output = command.communicate()[0]
    return command.returncode, output


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def load_records(output_directory):
    return {
        path.name: json.loads(path.read_bytes()) for path in output_directory.glob("records/*.json")
    }


def list_workers(pid=None):
    """The processes that a command's fork server has started: keeper, then server, then these."""
    keepers = [
        c
        for c in psutil.Process(pid).children()
        if "nexus_bench.runner.processes.fork_server" in c.cmdline()
    ]
    return [w for keeper in keepers for server in keeper.children() for w in server.children()]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was false for {seconds} s"
        time.sleep(0.02)
    return value
