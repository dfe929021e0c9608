"""Every block of the manual is run: here, or by the test that DEDICATED_TESTS names.

What cannot run is in NOT_RUN or RUN_OUTSIDE_PYTEST, and is checked as far as it can be.
"""

import re
import subprocess
import tomllib
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import get_args

import pytest
import torch
from ruamel.yaml import YAML

from nexus.training.mixed_precision.config import PrecisionConfig, PrecisionName
from nexus_bench.cli import main
from nexus_bench.spec.builtin_matrices import locate_matrix
from nexus_bench.spec.gpus import COMPUTE_CAPABILITIES
from nexus_bench.spec.matrix import load_matrix
from tests.support.cli import load_records, run_cli
from tests.support.docs import (
    PAGES,
    ROOT,
    execute_page,
    get_page_path,
    list_block_texts,
    list_code_blocks,
    parse_markdown,
    run_python,
)

# By page: the test that runs its Python, or ALL of it, because it needs ranks or asserts more.
PYTHON, ALL = {"python"}, {"python", "yaml", "json", "sh"}
DEDICATED_TESTS = {
    "activation-memory.md": (PYTHON, "nexus/gradient_methods/test_composition.py"),
    "checkpoints.md": (PYTHON, "nexus/checkpoint/test_resume.py"),
    "distillation.md": (PYTHON, "nexus/distillation/test_student.py"),
    "health.md": (PYTHON, "nexus/checkpoint/test_resume.py"),
    "losses.md": (PYTHON, "nexus/losses/test_values.py"),
    "parallelism.md": (PYTHON, "nexus/distributed/test_launch.py"),
    "python.md": (PYTHON, "integration/docs/test_notebook.py"),
    "sharding.md": (PYTHON, "nexus/distributed/test_sharding_composition.py"),
    "exporting-recipes.md": (PYTHON, "nexus_bench/workloads/test_tutorial.py"),
    "CONTRIBUTING.md": (ALL, "integration/docs/test_contributing.py"),
    "image-classification.md": (ALL, "nexus_bench/workloads/test_image_models.py"),
    "plugins.md": (ALL, "nexus_bench/plugins/test_tutorials.py"),
    "text-tasks.md": (ALL, "nexus_bench/workloads/test_text_tasks.py"),
    "tutorials/fine-tuning.md": (ALL, "nexus_bench/workloads/test_tutorial.py"),
    "tutorials/gate-your-step.md": (ALL, "nexus_bench/plugins/test_tutorials.py"),
    "tutorials/new-optimizer.md": (ALL, "nexus_bench/plugins/test_tutorials.py"),
}
# By page: words of a block that cannot run here, and what it needs. The page must say so.
NOT_RUN = {
    "clusters.md": {"--executor slurm": "Slurm"},
    "gate.md": {"runs-on:": "GitHub Actions"},
}
# pip downloads, and the other two would start these tests again. .ci/run runs the README's line,
# and test_install.py installs the wheel.
RUN_OUTSIDE_PYTEST = ("pip install", "nox", "pytest")
SHOWN_ONLY = {"text", "math"}  # output, layouts and formulas

SMALL_OVERRIDES = [
    "model.layers=1",
    "model.width=16",
    "model.heads=2",
    "seq_len=8",
    "steps=2",
    "seeds=1",
]
SMALL_OVERRIDES += ["rounds=1", "tune=off", "device=cpu", "threads=1"]
PAGE_OVERRIDES = {
    "choosing.md": ["compile=none"],
    "claims.md": ["claims=[lion-state, lion-quality]"],
    "distillation.md": ["teacher.layers=1", "teacher.width=16", "teacher.heads=2"],
    "precision.md": ["model.layers=2"],
}
QUICK = {"README.md"}  # the other pages' matrices and commands take too long for every run


def get_dedicated_languages(page):
    return DEDICATED_TESTS.get(page, [set()])[0]


def is_skipped(page, text):
    """Whether a block, or one command of it, is only checked."""
    runs_outside = text.startswith(RUN_OUTSIDE_PYTEST) and "\n" not in text
    return runs_outside or any(words in text for words in NOT_RUN.get(page, ()))


def list_pages_with(*languages):
    """Return the pages with a block in one of `languages` that this file runs."""
    return [
        page
        for page in PAGES
        if any(
            block.language in set(languages) - get_dedicated_languages(page)
            and not is_skipped(page, block.text)
            for block in list_code_blocks(page)
        )
    ]


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(
        "nexus_bench.report.exporters.files.render_figures", lambda study: []
    )  # slow, and tested
    torch.manual_seed(0)
    return tmp_path


@pytest.mark.parametrize("page", PAGES)
def test_every_code_block_has_a_test(page):
    text = get_page_path(page).read_text(encoding="utf-8")
    prose = " ".join(
        token.content for token in parse_markdown(get_page_path(page)) if token.type == "inline"
    )
    for block in list_code_blocks(page):
        location = f"{page}:{block.line}"
        assert block.language in ALL | SHOWN_ONLY, f"{location}: no test runs `{block.language}`"
        if block.language in SHOWN_ONLY:
            assert not re.match(r"(nexus-bench|pip|import|from|matrix:) ", block.text), location
        if block.language == "json":
            assert block.title or get_dedicated_languages(page) == ALL, (
                f"{location}: give it a file's name"
            )
        if block.title and block.file:
            assert f"`{block.file}`" in prose, f"{location}: GitHub hides titles, so name the file"
        if block.title and block.language in ("python", "json"):
            used = any(
                Path(block.file).stem in b.text for b in list_code_blocks(page) if b != block
            )
            assert used, f"{location}: no other block uses {block.file}"
    for words, needs in NOT_RUN.get(page, {}).items():
        assert any(words in block.text for block in list_code_blocks(page)), f"{words} is gone"
        assert re.search(r"not\s+been\s+run", text), f"{page} must say that it needs {needs}"
    if page in DEDICATED_TESTS:
        test = (ROOT / "tests" / DEDICATED_TESTS[page][1]).read_text(encoding="utf-8")
        assert re.search(rf'["/]{Path(page).stem}(\.md)?"', test), (
            f"that test no longer runs {page}"
        )


@pytest.mark.parametrize("page", list_pages_with("python"))
def test_python_blocks_run(working_directory, page):
    variables = run_python(page)
    if page in ("README.md", "training.md"):
        assert 4 < variables["loss"] < 7  # near ln 256
    if page == "tutorial.md":
        assert variables["loss"] < 1.8  # AdamW ends near 1.9


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[] if page in QUICK else pytest.mark.slow)
        for page in list_pages_with("yaml", "sh")
    ],
)
def test_matrices_and_commands_run(working_directory, page):
    execute_page(page, SMALL_OVERRIDES + PAGE_OVERRIDES.get(page, []), partial(is_skipped, page))


@pytest.mark.parametrize("page", PAGES)
def test_matrices_and_commands_are_valid_at_full_size(working_directory, page):
    """Also those that cannot run, and the commands inside sentences."""
    to_write = {block.title for block in list_code_blocks(page)}
    commands = [t.content for t in list_inline_tokens(page) if t.type == "code_inline"]
    commands = [command for command in commands if command not in to_write]
    for block in list_code_blocks(page):
        if block.language == "sh":
            subprocess.run(["bash", "-n"], input=block.text, text=True, check=True)
            commands += block.commands
        elif block.file:
            (working_directory / Path(block.file).name).write_text(block.text, encoding="utf-8")
        if block.is_matrix and get_dedicated_languages(page) != ALL:
            assert load_matrix(working_directory / block.file).cells
        elif block.language == "yaml" and not block.is_matrix:
            workflow = YAML(typ="safe").load(block.text)
            if "pull_request.labels" in block.text:  # by default, a new label starts no run
                assert {"labeled", "unlabeled"} <= set(workflow["on"]["pull_request"]["types"])
            jobs = workflow["jobs"].values()
            commands += [step["run"] for job in jobs for step in job["steps"] if "run" in step]
    for command in commands:
        check_command(command)


def check_command(command):
    if found := re.search(r"(?:^|\s)(?:nexus-bench|-m nexus_bench) (\w+)(.*)", command):
        name, arguments = found[1], found[2].split()
        options = {option for each in main.commands[name].params for option in each.opts}
        own_arguments = re.sub(r"(?<=--sbatch) '[^']*'", "", found[2])
        assert set(re.findall(r"--[a-z-]+", own_arguments)) <= options | {"--help"}, command
        if name in ("run", "estimate") and re.fullmatch(r"[a-z-]+", "".join(arguments[:1])):
            changes = re.findall(r"--set '?([^' ]+=(?:\[.*?\]|[^' ]+))", found[2])
            assert load_matrix(locate_matrix(arguments[0]), changes).cells
    if command.startswith("pip install"):
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        for source, extra in re.findall(r'"(.*)\[(\w+)\]"', command):
            assert source == ".", f"{command}: nexus-bench is not on PyPI"
            assert extra in project["optional-dependencies"], command
    for session in re.findall(r"^nox -s (\w+)", command):
        assert f"def {session}(" in (ROOT / "noxfile.py").read_text(), command
    for path in re.findall(
        r"(?:^|\s)((?:tests|bench|nexus|experiments|reports)/[\w./-]*)", command
    ):
        assert (ROOT / path).exists(), command


def list_inline_tokens(page):
    return [
        child for token in parse_markdown(get_page_path(page)) for child in token.children or ()
    ]


def list_links(page):
    """Return the target file and the anchor of each relative link."""
    targets = [
        token.attrs.get("href") or token.attrs.get("src") for token in list_inline_tokens(page)
    ]
    parts = [t.partition("#") for t in targets if t and not t.startswith("https://")]
    here = get_page_path(page)
    return [((here.parent / file).resolve() if file else here, anchor) for file, _, anchor in parts]


def list_anchors(path):
    parsed = parse_markdown(path)
    titles = [parsed[i + 1].content for i, t in enumerate(parsed) if t.type == "heading_open"]
    slugs = {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}
    return slugs | set(re.findall(r'<a id="([^"]+)">', path.read_text("utf-8")))


@pytest.mark.parametrize("page", PAGES)
def test_link_targets_exist(page):
    assert [
        f"{file.name}#{anchor}"
        for file, anchor in list_links(page)
        if not file.exists() or (anchor and anchor not in list_anchors(file))
    ] == []


def test_readme_links_to_every_page():
    linked = {file for file, _ in list_links("README.md")}
    assert [page for page in PAGES[1:] if get_page_path(page).resolve() not in linked] == []


def test_tutorial_recipe_equals_the_generated_script(working_directory):
    (_, program), (matrix,) = (
        list_block_texts("tutorial.md", "python"),
        list_block_texts("tutorial.md", "yaml"),
    )
    (working_directory / "byte_lm.py").write_text(list_block_texts("tutorial.md", "python")[0])
    (working_directory / "m.yaml").write_text(matrix)
    changes = ["optimizer=muon", "optimizer.lr=0.032", "measure=memory", "claims=[]", "device=cpu"]
    assert run_cli("run", "m.yaml", *(f"--set={change}" for change in changes)).exit_code == 0
    (record,) = load_records(working_directory / "results/m").values()
    assert re.search(r"^recipe = .*?^\)", record["code"], re.MULTILINE | re.DOTALL)[0] in program


@pytest.mark.parametrize("gpu", COMPUTE_CAPABILITIES)
def test_documented_gpu_formats_match_the_library(monkeypatch, gpu):
    major, minor = COMPUTE_CAPABILITIES[gpu]
    properties = SimpleNamespace(major=major, minor=minor)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, minor))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    lines = (
        get_page_path("choosing.md")
        .read_text(encoding="utf-8")
        .lower()
        .replace(" ", "")
        .splitlines()
    )
    rows = [line.split("|")[1:] for line in lines if line.startswith("|")]
    ((_, capabilities, formats, *_),) = (row for row in rows if gpu in row[0].split(","))
    native = {
        n for n in get_args(PrecisionName) if PrecisionConfig(n).is_native(torch.device("cuda"))
    }
    assert f"{major}.{minor}" in capabilities
    assert set(re.findall(r"\w+", formats)) == native - {"fp32"}
