"""The installed package, outside the checkout, with no Triton and no compiler."""

import shutil
import subprocess
import sys

import pytest

from nexus import __version__
from tests.support.cli import commit_all, load_records
from tests.support.docs import ROOT


def run_python(*arguments, **options):
    ran = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


def build_wheel(directory):
    """`build` makes the wheel from the source archive, so this checks both."""
    run_python("-m", "build", "--no-isolation", "--outdir", directory, ROOT)
    (wheel,) = directory.glob("*.whl")
    return wheel


def create_git_url(directory):
    repository = directory / "repository"
    for name in ("nexus", "bench", "experiments"):
        shutil.copytree(ROOT / name, repository / name, symlinks=True)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    commit_all(repository)
    return f"git+{repository.as_uri()}"


@pytest.mark.parametrize(
    "create_requirement", [build_wheel, pytest.param(create_git_url, marks=pytest.mark.slow)]
)
def test_installed_package_runs_the_quickstart(tmp_path, create_requirement):
    site, offline = tmp_path / "site", ["--no-deps", "--no-index", "--no-build-isolation"]
    run_python("-m", "pip", "install", *offline, "--target", site, create_requirement(tmp_path))
    assert (site / f"nexus_bench-{__version__}.dist-info").is_dir()
    (site / "sitecustomize.py").write_text("import sys; sys.modules['triton'] = None")

    bare = {"cwd": tmp_path, "env": {"PYTHONPATH": str(site), "PATH": "", "HOME": str(tmp_path)}}
    assert str(site) in run_python("-c", "import nexus_bench; print(nexus_bench.__file__)", **bare)
    shorter = ["measure=memory", "claims=lion-state", "precision=fp32", "optimizer=lion"]
    larger = ["model.width=512", "batch_size=2", "seq_len=4", "device=cpu"]  # enough to compile
    settings = [f"--set={setting}" for setting in shorter + larger]
    run_python(site / "bin/nexus-bench", "run", "quickstart", *settings, **bare)

    assert (tmp_path / "results/quickstart/report.html").exists()
    paths = {
        r["code_path"]["optimizer"] for r in load_records(tmp_path / "results/quickstart").values()
    }
    assert any(path.startswith("eager") and "compiler" in path for path in paths), paths
