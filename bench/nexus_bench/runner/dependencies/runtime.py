"""Turns the accesses of a run into named digests, and compares stored digests with current ones.

A name is `KIND:TARGET`. Records are shared, so a path is relative to the matrix's directory. Where
that would reveal a private location, the name holds an opaque ID instead, which only this user's
cache directory maps back to the path.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from nexus_bench.errors import RunnerError
from nexus_bench.harness.input_tracking.journal import (
    MISSING,
    Access,
    exclude_outputs,
    get_signature,
)
from nexus_bench.records.ownership import MARKER
from nexus_bench.runner.dependencies.named_inputs import list_configured_files, list_named_inputs
from nexus_bench.techniques.component import resolve_path
from nexus_bench.techniques.plugin import Plugin
from nexus_bench.workloads.cache import get_cache_directory
from nexus_bench.workloads.digests import compute_digest, compute_private_digest
from nexus_bench.workloads.file_digest import compute_file_digest
from nexus_bench.workloads.files.discovery import list_files_recursively

UNTRACKED = "untracked:"
MODIFIED = "modified during the run"  # equals no digest, so the result is never reused
UNKNOWN = "unknown location"
MAX_FILES_BY_NAME = 32  # more files below one directory are stored as that directory
# Beyond either limit, a directory is identified by its files' sizes and timestamps.
MAX_HASHED_FILES = 10_000
MAX_HASHED_BYTES = 2**36
MAX_GUESSABLE_BYTES = 128  # a file this short, or a hidden one, may be a password

_OPAQUE_LOCATION = re.compile(r"@([0-9a-f]{20})/")
_NAME_PREFIXES = {"read": "file", "reference": "file"}


class RuntimeDependencies:
    """The inputs of one command's plug-ins, whose paths are relative to `matrix_directory`."""

    def __init__(self, matrix_directory: Path) -> None:
        self._root = matrix_directory.resolve()
        self._digests: dict[tuple[str, str, str | None], str] = {}
        self._digests_read: dict[str, str] = {}

    def sign_named_inputs(self, plugin: Plugin) -> Iterator[Access]:
        """Yield the inputs that `plugin` names. A directory's signature is its digest."""
        for access in list_named_inputs(plugin):
            if access.kind == "directory":
                yield access._replace(signature=self._compute_digest(access.kind, access.target))
            else:
                yield access

    def collect(self, accesses: set[Access]) -> dict[str, str]:
        """Return a digest, by name, for each input among the accesses of a finished run.

        Raises:
            RunnerError: If the runs of this command read different contents from one file.
        """
        configs = [Path(access.target) for access in accesses if access.kind == "read"]
        named = {file for path in configs for file in list_configured_files(path, self._root)}
        inputs = exclude_outputs(accesses | named)
        written = {access.target for access in accesses if access.kind == "write"}
        modified = {access for access in inputs if not access.is_current()}
        dependencies = {}
        for access in [*self._group_files(inputs - modified), *modified]:
            kind = _NAME_PREFIXES.get(access.kind, access.kind)
            value = MODIFIED if access in modified else self._compute_digest(kind, access.target)
            if access.kind == "read" and access.target not in written:
                self._require_same_content(access, value)
            if (kind, value) != ("directory", MISSING):
                dependencies[f"{kind}:{self._name_target(kind, access.target)}"] = value
        return dict(sorted(dependencies.items()))

    def find_changes(self, dependencies: Mapping[str, str]) -> dict[str, str]:
        """Return the current digest of each dependency that differs from its stored one."""
        changes = {}
        for name, stored in dependencies.items():
            kind, _, location = name.partition(":")
            target = self._resolve_target(kind, location)
            current = UNKNOWN if target is None else self._compute_digest(kind, target)
            if current != stored or kind == "untracked":
                changes[name] = current
        return changes

    def _require_same_content(self, access: Access, value: str) -> None:
        if MISSING in (access.signature, value):  # another run may have created it, as a cache
            return
        if value == MODIFIED or self._digests_read.setdefault(access.target, value) != value:
            raise RunnerError(
                f"{Path(access.target).name} changed during the sweep, or differs on a node. "
                "Run the command again"
            )

    def _group_files(self, accesses: set[Access]) -> Iterable[Access]:
        """Replace many files below one directory with that directory.

        A dataset has many files, and each run reads a different sample of them.
        """
        by_parent: dict[Path, set[Access]] = defaultdict(set)
        result = {access for access in accesses if access.kind in ("environment", "untracked")}
        for access in accesses - result:
            by_parent[Path(access.target).parent].add(access)
        for depth in range(max((len(parent.parts) for parent in by_parent), default=0), 0, -1):
            for parent in [parent for parent in by_parent if len(parent.parts) == depth]:
                group = by_parent.pop(parent)
                home = resolve_path(Path(), "~")
                if self._root.is_relative_to(parent) or home.is_relative_to(parent):
                    result |= group
                    continue
                covered = {access for access in group if _is_in_tree_digest(access, parent)}
                if len(covered) > MAX_FILES_BY_NAME:
                    group = (group - covered) | {Access("directory", str(parent))}
                by_parent[parent.parent] |= group
        return result

    def _compute_digest(self, kind: str, target: str) -> str:
        if kind in ("environment", "listing"):
            return str(get_signature("listing" if kind == "listing" else "environment", target))
        if kind == "untracked":
            return "unknown"
        memo_key = kind, target, get_signature("read", target)
        if memo_key not in self._digests:
            try:
                compute = _compute_tree_digest if kind == "directory" else _compute_path_digest
                self._digests[memo_key] = compute(Path(target))
            except OSError:
                self._digests[memo_key] = MISSING
        return self._digests[memo_key]

    def _name_target(self, kind: str, target: str) -> str:
        if kind in ("environment", "untracked"):
            return target
        path, user = Path(target), resolve_path(Path(), "~").name
        relative = os.path.relpath(target, self._root)
        if path.is_relative_to(self._root):
            return path.relative_to(self._root).as_posix()
        if os.path.commonpath([target, self._root]) != "/" and user not in relative:
            return relative
        location_id = compute_private_digest(str(self._root), target)
        with suppress(OSError):  # without it, the next command repeats the run and says why
            self._get_location_file(location_id).parent.mkdir(parents=True, exist_ok=True)
            self._get_location_file(location_id).write_bytes(os.fsencode(target))
        return f"@{location_id}/{'~' if path.name == user else path.name}"

    def _resolve_target(self, kind: str, location: str) -> str | None:
        if kind in ("environment", "untracked"):
            return location
        if not (match := _OPAQUE_LOCATION.match(location)):
            return str(self._root / location)
        with suppress(OSError):
            target = os.fsdecode(self._get_location_file(match[1]).read_bytes())
            # After a move, the code may derive another path from its own location.
            if compute_private_digest(str(self._root), target) == match[1]:
                return target
        return None

    def _get_location_file(self, location_id: str) -> Path:
        return get_cache_directory() / "input-locations" / location_id


def fingerprint_accesses(accesses: set[Access]) -> dict[Access, str | None]:
    """Return each access with a digest of its target that is comparable between machines."""
    return {access: _compute_portable_digest(access) for access in accesses}


def localize_access(access: Access, remote_digest: str | None) -> Access:
    """Return another machine's access as a local one, which is current if the digests agree."""
    local = access._replace(signature=get_signature(access.kind, access.target))
    if _compute_portable_digest(local) == remote_digest:
        return local
    if access.kind == "read" and local.signature == MISSING:  # such as a node's own cache
        return Access("reference", access.target, MODIFIED)
    return access._replace(signature=MODIFIED)


def _compute_portable_digest(access: Access) -> str | None:
    if access.kind == "environment":
        return compute_digest(os.environ.get(access.target))
    if access.kind in ("read", "reference") and access.is_current():
        with suppress(OSError):
            if Path(access.target).is_file():
                return compute_file_digest(Path(access.target))
    return access.signature if access.kind in ("read", "reference") else None


def _is_in_tree_digest(access: Access, directory: Path) -> bool:
    parts = Path(access.target).relative_to(directory).parts
    return not access.target.endswith(".py") and not any(part.startswith(".") for part in parts)


def _compute_path_digest(path: Path) -> str:
    if not path.is_file():
        return str(get_signature("read", str(path)))
    content_digest = compute_file_digest(path)
    if path.name.startswith(".") or path.stat().st_size <= MAX_GUESSABLE_BYTES:
        return compute_private_digest(content_digest)
    return compute_digest(content_digest)


def _compute_tree_digest(directory: Path) -> str:
    """Return a digest of the files in `directory`. Modules are tracked separately."""
    if not directory.is_dir() or (directory / MARKER).exists():
        return MISSING
    files = [
        path
        for path in list_files_recursively([directory])
        if path.suffix != ".py" and path.is_file()
    ]
    is_small = (
        len(files) <= MAX_HASHED_FILES
        and sum(path.stat().st_size for path in files) <= MAX_HASHED_BYTES
    )
    entries = [
        (
            path.relative_to(directory).as_posix(),
            _compute_path_digest(path) if is_small else get_signature("read", str(path)),
        )
        for path in files
    ]
    return compute_digest(entries) if entries else MISSING
