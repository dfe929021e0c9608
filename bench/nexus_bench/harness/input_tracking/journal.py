"""The inputs that a plug-in accessed during a run, and their journal. Does not import torch."""

import json
import os
import re
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from nexus_bench.records.ownership import MARKER
from nexus_bench.workloads.digests import compute_digest, compute_private_digest

AccessKind = Literal[
    "read",  # a file that was opened for reading, or that was missing
    "reference",  # a path that was tested or named, which native code may read or write
    "directory",  # a directory that was named, below which native code may read any file
    "listing",  # the names in a directory
    "environment",  # an environment variable
    "untracked",  # a source of input whose content is unknown, such as "network"
    "write",  # an output, which is no dependency
]
MISSING = "missing"
# These variables differ between ranks, jobs or shells, and do not affect what a run computes.
LAUNCH_VARIABLE = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*|.*_VISIBLE_DEVICES"
    r"|SLURM_(JOB_?ID|PROCID|LOCALID|NODEID)|(PYTHON)?PATH|HOME|PWD|TMPDIR|TE?MP|TERM|COLUMNS|LINES"
)


class Access(NamedTuple):
    kind: AccessKind
    target: str  # an absolute path, or a name
    signature: str | None = None  # of the target at the time of the access, if it is known

    def is_current(self) -> bool:
        """Return whether the target is still in the state that the code saw."""
        if self.kind == "directory":  # too costly to check for each run
            return True
        return self.signature in (None, get_signature(self.kind, self.target))


def get_signature(kind: AccessKind, target: str) -> str | None:
    """Return a string that changes whenever `target` does, without reading file contents."""
    if kind == "environment":
        value = os.environ.get(target)
        return MISSING if value is None else compute_private_digest(value)
    if kind not in ("read", "reference", "listing"):
        return None
    try:
        if kind == "listing":
            return compute_digest(_list_entry_names(Path(target)))
        status = os.stat(target)  # noqa: PTH116
    except (OSError, ValueError):
        return MISSING
    if not stat.S_ISREG(status.st_mode):
        return "directory" if stat.S_ISDIR(status.st_mode) else "special file"
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _list_entry_names(directory: Path) -> list[str]:
    """List the entries of `directory`, except those that running a matrix creates."""
    with os.scandir(directory) as entries:
        return sorted(
            entry.name
            for entry in entries
            if entry.name != "__pycache__"
            and not (entry.is_dir() and _is_results_directory(entry.path))
        )


def _is_results_directory(directory: str) -> bool:
    path = Path(directory)
    return os.path.exists(path / MARKER) or (  # noqa: PTH110 (Path's can raise)
        path.name == "results" and any(path.glob(f"*/{MARKER}"))
    )


def make_absolute(path: str | bytes | os.PathLike[str]) -> str:
    """Make `path` absolute, resolving symlinks only before `..` so that retargeting is detected."""
    absolute = Path(os.fsdecode(path)).absolute()
    if ".." not in absolute.parts:
        return str(absolute)
    end = len(absolute.parts) - absolute.parts[::-1].index("..")
    return str(Path(os.path.realpath(Path(*absolute.parts[:end])), *absolute.parts[end:]))


def append_to_journal(journal: Path, writer: str, accesses: Iterable[Access]) -> None:
    """Append `accesses` to the file of `writer` in the directory `journal`.

    Each rank has its own file, because appends from several NFS clients can overlap.
    """
    # The leading newline terminates a line that a killed process left incomplete.
    content = "".join(f"\n{json.dumps(access)}" for access in accesses).encode()
    with (journal / writer).open("ab", buffering=0) as stream:
        stream.write(content)


def read_journal(journal: Path) -> set[Access]:
    """Return the accesses in all files of the directory `journal`."""
    lines = (line for path in journal.glob("*") for line in path.read_text().splitlines())
    return {Access(*json.loads(line)) for line in lines if line.endswith(('"]', "null]"))}


def exclude_outputs(accesses: set[Access]) -> set[Access]:
    """Return the inputs in `accesses`. A written path is an input only if it was read first."""
    written = {access.target for access in accesses if access.kind == "write"}
    written_parents = {str(parent) for target in written for parent in Path(target).parents}

    def is_output(access: Access) -> bool:
        if access.kind == "directory":
            return access.target in written or access.target in written_parents
        was_read = access.kind == "read" and access.signature != MISSING
        return access.target in written and not was_read and access.kind != "listing"

    return {access for access in accesses if not is_output(access)}
