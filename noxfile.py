"""The project's checks. They run in the current environment, because torch is gigabytes."""

import shutil
import tempfile
from pathlib import Path

import nox

nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "types", "tests", "gate"]

BASELINE = Path("reports/baseline")


def run_tests(session: nox.Session, *options: str) -> None:
    """Run pytest with `options` on two workers."""
    # Containers often forbid bytecode, and each process of a test would compile the project anew.
    caching = {"PYTHONDONTWRITEBYTECODE": None}
    workers = ("--numprocesses=2", "--dist=loadfile")
    session.run("pytest", *workers, *options, *session.posargs, env=caching)


@nox.session
def lint(session: nox.Session) -> None:
    """Style, and the layers of imports."""
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("lint-imports")


@nox.session
def types(session: nox.Session) -> None:
    """Strict types on the source."""
    session.run("mypy")


@nox.session
def tests(session: nox.Session) -> None:
    """The tests. Here and below, arguments after -- go to pytest."""
    run_tests(session)


@nox.session
def parity(session: nox.Session) -> None:
    """The long checks against references, and the whole examples."""
    run_tests(session, "-m", "slow and not (faults or pairs)")


@nox.session
def faults(session: nox.Session) -> None:
    """The long runs of kills, full disks and bad input."""
    run_tests(session, "-m", "faults and not pairs")


@nox.session
def pairs(session: nox.Session) -> None:
    """Every pair of techniques trains correctly, or is skipped with a true reason."""
    run_tests(session, "-m", "pairs")


@nox.session
def gate(session: nox.Session) -> None:
    """Bytes and losses against the committed baseline."""
    session.run("nexus-bench", "run", "gate", "--out", "results/gate", silent=True)
    session.run("nexus-bench", "compare", str(BASELINE), "results/gate")


@nox.session
def baseline(session: nox.Session) -> None:
    """Accept the current bytes and losses as the gate's baseline."""
    with tempfile.TemporaryDirectory() as measured:
        session.run("nexus-bench", "run", "gate", "--out", measured)
        shutil.rmtree(BASELINE, ignore_errors=True)
        shutil.copytree(Path(measured, "records"), BASELINE / "records")
        shutil.copy(Path(measured, "manifest.json"), BASELINE)


@nox.session
def peers(session: nox.Session) -> None:
    """Speed beside other packages. Needs the `peers` extra and an idle machine."""
    brief = ("--benchmark-quiet", "--benchmark-columns=median")
    session.run("pytest", "--capture=no", *brief, *(session.posargs or ["bench/peers"]))


@nox.session
def publish(session: nox.Session) -> None:
    """Renew the reference reports and the generated pages. Takes NAME=PATH for new results."""
    session.run("python", "-m", "publish", *session.posargs)
