"""The manual's pages, parsed as a renderer parses them, and followed as a reader would.

A page is named by its path below docs/, or is one of ROOT_PAGES. See CONTRIBUTING.md.
"""

import os
import re
import shlex
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

from tests.support.cli import read_csv, run_cli

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
ROOT_PAGES = ["README.md", "CONTRIBUTING.md"]
PAGES = [*ROOT_PAGES, *sorted(page.relative_to(DOCS).as_posix() for page in DOCS.rglob("*.md"))]
AUTHOR = {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in (("NAME", "test"), ("EMAIL", "test@example.com"))
}


class Block(NamedTuple):
    line: int
    language: str
    title: str  # the file to save it as; for `sh`, "exits with 1"
    text: str

    @property
    def file(self):
        default = "matrix.yaml" if self.language == "yaml" else ""
        return "" if self.language == "sh" else self.title or default

    @property
    def is_matrix(self):
        return self.language == "yaml" and not re.search("^jobs:", self.text, re.MULTILINE)

    @property
    def commands(self):
        lines = re.sub(r"(^|\s)#.*", "", self.text.replace("\\\n", " ")).replace("&&", "\n")
        return [line.strip() for line in lines.splitlines() if line.strip()]


def get_page_path(page):
    return ROOT / page if page in ROOT_PAGES else DOCS / page


@cache
def parse_markdown(path):
    return MarkdownIt().enable("table").parse(path.read_text(encoding="utf-8"))


def list_code_blocks(page):
    """Every block of code. One that is only indented has no language."""
    found = []
    for token in parse_markdown(get_page_path(page)):
        if token.type in ("fence", "code_block"):
            language, title = re.fullmatch(r'(.*?)(?: title="(.*)")?', token.info).groups("")
            found.append(Block(token.map[0] + 1, language, title, token.content))
    return found


def list_block_texts(page, language):
    return [block.text for block in list_code_blocks(page) if block.language == language]


def run_python(page):
    """Run a page's Python in order, beside the files that it saves. Returns its variables."""
    variables = {}
    for block in list_code_blocks(page):
        if block.language == "python" and not block.title:
            exec(compile("\n" * block.line + block.text, get_page_path(page), "exec"), variables)
        elif block.title and block.file:
            _save_block(block)
    assert variables, f"{page} has no Python to run"
    return variables


def execute_page(page, overrides=(), is_skipped=lambda text: False):
    """In the current directory, save a page's files, and run its commands and its matrices.

    Each run gets `overrides` as --set. `is_skipped` is asked about each block and each command.
    """
    pending = set()  # matrices that no command of the page has run yet

    def run_pending(names):
        for name in sorted(pending & names):
            run_command(f"nexus-bench run {name}")

    def run_command(command, expected=0):
        code, output = _run_command(command, overrides)
        assert code == expected, f"{page}: {command}\n{output}"
        if report := re.search(r"^Report: (.*)report\.html", output, re.MULTILINE):
            pending.difference_update(shlex.split(command))
            rows = read_csv(Path(report[1], "results.csv"))
            skipped = {row["cell"]: row["reason"] for row in rows if row["status"] == "skipped"}
            assert all("GPU" in why for why in skipped.values()), f"{page}: {command}\n{skipped}"

    for block in list_code_blocks(page):
        if is_skipped(block.text):
            continue
        if block.file:
            run_pending({block.file})
            _save_block(block)
            pending.update([block.file] * block.is_matrix)
        elif block.language == "sh":
            for command in block.commands:
                if not is_skipped(command):
                    run_command(command, int(block.title.removeprefix("exits with ") or 0))
    run_pending(pending)


def _save_block(block):
    Path(block.file).parent.mkdir(parents=True, exist_ok=True)
    Path(block.file).write_text(block.text, encoding="utf-8")


def _run_command(command, overrides):
    program, *arguments = shlex.split(command)
    if program == "nexus-bench":
        if arguments[0] in ("run", "estimate", "optimize"):
            has_seeds = "seeds=[" in command  # fresh seeds are the point of such a command
            arguments += [f"--set={s}" for s in overrides if not (has_seeds and "seeds=" in s)]
        if "--against" not in arguments:  # which starts the command anew, for the other revision
            result = run_cli(*arguments)
            return result.exit_code, result.output
        command = shlex.join([sys.executable, "-m", "nexus_bench", *arguments])
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | AUTHOR | {"PATH": path}
    ran = subprocess.run(command, shell=True, env=environment, capture_output=True, text=True)
    return ran.returncode, ran.stdout + ran.stderr
