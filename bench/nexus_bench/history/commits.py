"""Lists the commits of a revision range."""

from collections.abc import Sequence
from pathlib import Path

from nexus_bench.analysis.history.result import Commit
from nexus_bench.errors import InputError
from nexus_bench.redaction import redact_secrets
from nexus_bench.runner.repository import Repository

MAX_COMMITS = 1_000
MAX_BISECTED_COMMITS = 100_000


def list_commits(repository: Repository, revisions: str, bisect: bool) -> list[Commit]:
    """Return the commits of `revisions` along first parents, oldest first.

    `A..B` starts with the commit on which its commits build, normally A. A single revision stands
    for all of its history.
    """
    start, separator, end = revisions.rpartition("..")
    if "..." in revisions or not revisions:
        raise InputError(f'history: "{revisions}" is not a range. Write it as main~20..main.')
    tip = repository.resolve_commit(end or "HEAD")
    limit = MAX_BISECTED_COMMITS if bisect else MAX_COMMITS
    count = limit + 1
    if separator:
        excluded = f"^{repository.resolve_commit(start or 'HEAD')}"
        options = ("--first-parent", "--count", f"--max-count={count}")
        count = 1 + int(repository.run_git("rev-list", *options, tip, excluded))
    # Unlike `git log`, this is not affected by the user's configuration.
    options = ("--first-parent", "--encoding=UTF-8", "--format=%s.")
    lines = repository.run_git("rev-list", *options, f"--max-count={count}", tip).split("\n")
    # One call for each subject would scan the environment that often.
    subjects = redact_secrets("\n".join(line[:-1] for line in lines[1::2])).split("\n")
    commits = [
        Commit(header.removeprefix("commit "), subject)
        for header, subject in zip(lines[::2], subjects, strict=True)
    ]
    if len(commits) > limit:
        remedy = "" if bisect else ", or add --bisect"
        raise InputError(
            f"history: {revisions} has more than {limit:,} commits. Give a shorter range{remedy}."
        )
    if len(commits) < 2:
        raise InputError(
            f"history: {revisions} has no two commits to compare. Put the older revision first, as "
            "in main~20..main. In a shallow clone, run `git fetch --unshallow`."
        )
    return commits[::-1]


def find_commits_without(repository: Repository, file: Path, commits: Sequence[Commit]) -> set[int]:
    """Return the positions of the `commits` that lack `file`, a path from the root."""
    names = "".join(f"{commit.id}:{file.as_posix()}\n" for commit in commits)
    kinds = repository.run_git("cat-file", "--batch-check=%(objecttype)", stdin=names).split("\n")
    return {position for position, kind in enumerate(kinds) if kind != "blob"}
