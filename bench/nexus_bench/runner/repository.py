"""Checks out commits of the user's git repository, so that each can run its own code.

A checkout is a separate repository, because a git worktree would modify the user's.
"""

import os
import subprocess
import sys
from collections.abc import Iterable
from importlib import resources
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec
from pathlib import Path

from nexus_bench.errors import InputError
from nexus_bench.harness.preflight.results import CodeDependencies
from nexus_bench.techniques.plugin import find_import_root

_NATIVE_SOURCE_PATTERNS = [
    f"*.{suffix}" for suffix in ("c", "cc", "cpp", "h", "hpp", "cu", "cuh", "hip", "pyx", "rs")
]
# In a git hook, these would point every command at the user's own repository and index.
_LOCATION_VARIABLES = ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")


class Repository:
    """The repository that contains `directory`. Its methods raise InputError.

    Args:
        directory: A directory in its working tree.
        feature: The command or option that uses it, with which each error message starts.
    """

    def __init__(self, directory: Path, feature: str) -> None:
        self.feature, self.root = feature, directory
        message = f"{directory} is not in a git repository"
        root = self.run_git("rev-parse", "--show-toplevel", error_message=message)
        self.root = Path(root).resolve()

    def run_git(
        self,
        *arguments: str,
        error_message: str = "git cannot read the repository",
        stdin: str = "",
    ) -> str:
        """Run git in the working tree, and return its output."""
        try:
            git = subprocess.run(
                ["git", "-C", str(self.root), *arguments],
                env={k: v for k, v in os.environ.items() if k not in _LOCATION_VARIABLES},
                input=os.fsencode(stdin),
                capture_output=True,
            )
        except FileNotFoundError:
            raise InputError(f"{self.feature} needs git.") from None
        if git.returncode:
            raise InputError(f"{self.feature}: {error_message}.")
        return os.fsdecode(git.stdout).strip()

    def resolve_commit(self, ref: str) -> str:
        """Return the full hash of the commit that `ref` names."""
        return self.run_git(
            *("rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}"),
            error_message=f'"{ref}" is not a commit of this repository. '
            "In a shallow clone, fetch it first",
        )

    def get_relative_path(self, file: Path) -> Path:
        """Return the path of `file`, which may be a symbolic link, in a checkout."""
        return (file.parent.resolve() / file.name).relative_to(self.root)

    def list_tracked_files(self) -> list[Path]:
        return [self.root / name for name in self.run_git("ls-files", "-z").split("\0") if name]

    def list_importable_packages(self) -> set[Path]:
        """Return the `__init__.py` of each tracked package that this process could import."""
        files = {file for file in self.list_tracked_files() if file.name == "__init__.py"}
        top_level_names = filter(str.isidentifier, {find_import_root(file)[1] for file in files})
        specs = filter(None, map(find_spec, top_level_names))
        return files & {Path(spec.origin).resolve() for spec in specs if spec.origin}

    def check_out(self, commit: str, checkout: Path) -> None:
        """Check out `commit` into the empty directory `checkout`, and link the untracked files."""
        for command in (
            ("init", "--quiet"),
            ("fetch", "--quiet", "--depth=1", "--no-auto-gc", str(self.root), commit),
            ("checkout", "--quiet", "--detach", commit),
        ):
            message = f"{commit[:12]} cannot be checked out"
            self.run_git("-C", str(checkout), *command, error_message=message)
        # Untracked files include data and built extensions.
        untracked = self.run_git("ls-files", "-z", "--others", "--directory")
        for name in filter(None, untracked.split("\0")):
            link = checkout / name
            if link.parent.is_dir() and not os.path.lexists(link) and link.name != "__pycache__":
                link.symlink_to(self.root / name)

    def build_import_path(self, checkout: Path, module_files: Iterable[Path]) -> list[str]:
        """Return `sys.path`, with the repository's entries redirected to `checkout`.

        It also covers the packages in `module_files`, which an editable install may find without
        `sys.path`.
        """
        initializers = (file for file in module_files if file.name == "__init__.py")
        roots = sorted({find_import_root(file)[0] for file in initializers})
        entries = []
        for entry in map(Path.resolve, (*map(Path, sys.path), *roots)):
            is_inside = entry.is_relative_to(self.root)
            redirected = checkout / entry.relative_to(self.root) if is_inside else entry
            # An untracked directory, such as .venv, keeps its own path, which outlives `checkout`.
            entries.append(str(redirected.resolve() if redirected.exists() else entry))
        return entries

    def require_editable_install(self, dependencies: CodeDependencies) -> None:
        """Reject an installed copy of the repository's code, which no checkout would replace."""
        for package in dependencies.packages:
            if any((self.root / src / package / "__init__.py").is_file() for src in ("", "src")):
                raise InputError(
                    f"{self.feature}: {package} is imported from an installed copy, so both "
                    "revisions would run the same code. Install this repository with "
                    "`pip install -e .`."
                )
        imported = Path(str(resources.files("nexus"))).resolve()
        if (self.root / "nexus/training").is_dir() and imported != self.root / "nexus":
            raise InputError(
                f"{self.feature}: this repository has its own nexus, but another one is installed, "
                "so both revisions would run the same code. Install it with `pip install -e .`."
            )

    def require_unchanged_extensions(self, ref: str, dependencies: CodeDependencies) -> None:
        """Reject native sources that differ at `ref`, which loads the working tree's build."""
        extensions = [
            file
            for file in dependencies.files
            if file.name.endswith(tuple(EXTENSION_SUFFIXES)) and file.is_relative_to(self.root)
        ]
        arguments = ("diff", "--name-only", "--end-of-options", ref, "--", *_NATIVE_SOURCE_PATTERNS)
        if extensions and (changed := self.run_git(*arguments)):
            raise InputError(
                f"{self.feature}: {changed.splitlines()[0]} differs from {ref}, but both "
                f"revisions would load the same build of {extensions[0].name}. Build and run each "
                "revision, then use `nexus-bench compare`."
            )

    def require_checkout_imports(self, dependencies: CodeDependencies) -> None:
        """Reject the `dependencies` of a checkout if one is a file of the working tree."""
        for file in self.list_tracked_files():
            if file in dependencies.files:
                raise InputError(
                    f"{file.relative_to(self.root)} is imported from the working tree, so both "
                    "revisions would run the same code. Refer to it by a relative path, in the "
                    "matrix and in `sys.path`."
                )
