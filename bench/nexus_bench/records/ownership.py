"""Tracks which files of an output directory Nexus wrote, so it never replaces or deletes others.

Records, logs and checkpoints have a run's key in their names, which identifies them. Every other
output has a common name such as results.csv, so its path is listed in the directory's marker file
before it is first written. Where that list is empty or missing, as in a directory from an earlier
version or a copy without hidden files, the outputs are recognized by their contents.
"""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

from nexus_bench.errors import InputError

MARKER = ".nexus-bench"
MANIFEST = "manifest.json"
RECORDS = "records"
COMPRESSED_RECORDS = "records.jsonl.xz"
KEY_PATTERN = "[0-9a-f]{20}"
RECORD_NAME = re.compile(rf"[a-z_]+-{KEY_PATTERN}(-[0-9a-f]{{8}})?\.json")

TRIALS = "trials.csv"
TRIAL_COLUMNS = ("cell", "trial", "status", "val_loss", "selected", "at_edge", "warm_start", "lr")
REPORT_OUTPUTS = (
    *("report.html", "report.md", "results.csv", "curves.csv", "claims.csv", TRIALS, "figures"),
)
COMPARISON_OUTPUTS = ("comparison.html", "comparison.md", "junit.xml")
RUN_OUTPUTS = (MANIFEST, *REPORT_OUTPUTS)


def require_no_foreign_outputs(directory: Path, names: Iterable[str]) -> None:
    """Raise `InputError` if one of `names` exists in `directory`, and Nexus did not write it."""
    existing = [name for name in names if os.path.lexists(directory / name)]
    owned = list_owned_outputs(directory)
    for name in existing:
        if name not in owned:
            raise InputError(
                f"{directory / name}: would be overwritten, and nexus-bench did not write it. "
                "Move it, or choose another --out."
            )


def require_no_foreign_records(directory: Path) -> None:
    """Raise `InputError` if `directory` holds no results, but JSON files where records go."""
    if MANIFEST in list_owned_outputs(directory):
        return
    for path in directory.glob(f"{RECORDS}/[!.]*.json"):
        if not RECORD_NAME.fullmatch(path.name):
            raise InputError(f"{path}: is not a record of nexus-bench. Choose another --out.")


def register_output(directory: Path, name: str) -> None:
    """Record `name` as written by Nexus. The caller holds the lock, and then writes it.

    Args:
        directory: The output directory.
        name: The path of a file or subdirectory, relative to `directory`.

    Raises:
        InputError: If `name` exists, and Nexus did not write it.
    """
    require_no_foreign_outputs(directory, [name])
    names = list_owned_outputs(directory) | {name}
    if unlisted := sorted(names - _read_marker(directory)):
        # A leading newline terminates a line that a full disk has truncated.
        with (directory / MARKER).open("a", encoding="utf-8") as marker:
            marker.write("".join(f"\n{entry}" for entry in unlisted))


def list_owned_outputs(directory: Path) -> set[str]:
    """Return the relative paths of the outputs that Nexus wrote, and of their parents."""
    names = _read_marker(directory) or _recognize_outputs(directory)
    return names | {name.partition("/")[0] for name in names}


def _read_marker(directory: Path) -> set[str]:
    return set(_read_if_file(directory / MARKER).decode(errors="replace").split("\n")) - {""}


def _recognize_outputs(directory: Path) -> set[str]:
    has_results = _is_manifest(directory / MANIFEST) or any(
        RECORD_NAME.fullmatch(path.name) for path in directory.glob(f"{RECORDS}/*.json")
    )
    if not (has_results or (directory / MARKER).is_file()):
        return set()
    patterns = [MANIFEST] if has_results else []
    if has_results or _is_generated_page(directory / "report.html"):
        patterns += [*REPORT_OUTPUTS, "figures/*.svg", "figures/*.pdf"]
        # An earlier version wrote no such file, so one in its directory may be the user's.
        if not _read_if_file(directory / TRIALS).startswith(",".join(TRIAL_COLUMNS).encode()):
            patterns.remove(TRIALS)
    if _is_generated_page(directory / "comparison.html"):
        patterns += COMPARISON_OUTPUTS
    paths = (path for pattern in patterns for path in directory.glob(pattern))
    return {path.relative_to(directory).as_posix() for path in paths}


def _is_manifest(path: Path) -> bool:
    try:
        keys = set(json.loads(_read_if_file(path)).keys())
    except (ValueError, AttributeError, RecursionError):
        return False
    return {"format", "command", "measure", "cells"} <= keys


def _is_generated_page(path: Path) -> bool:
    content = _read_if_file(path)
    return b'<link rel="icon" href="data:,">' in content and b"How it was measured" in content


def _read_if_file(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""
