"""Digests of values and of source code, for record keys and cache keys."""

import contextlib
import hashlib
import hmac
import json
import os
import platform
import secrets
import tempfile
from functools import cache
from importlib import metadata, resources
from pathlib import Path
from typing import Any

from nexus import __version__
from nexus_bench.workloads.cache import get_cache_directory


def compute_digest(*parts: Any) -> str:
    """Return a 20-digit hexadecimal hash of the JSON-serializable `parts`."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def compute_private_digest(*parts: Any) -> str:
    """Return a digest from which `parts` cannot be guessed, for values that may be secrets.

    It is an HMAC whose key stays in this user's cache directory, so only they can reproduce it.
    """
    key = _load_private_key(get_cache_directory() / "digest-key")
    return hmac.new(key, json.dumps(parts).encode(), "sha256").hexdigest()[:20]


@cache
def _load_private_key(path: Path) -> bytes:
    key = secrets.token_bytes(32)
    # Without a writable cache the key lasts for one process, so no such digest ever matches.
    with contextlib.suppress(OSError):
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as temporary:
                temporary.write(key)
                os.link(temporary.name, path)  # atomic, and fails if another process was first
    with contextlib.suppress(OSError):
        return path.read_bytes()
    return key


@cache
def get_package_versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "nexus": __version__}
    for package in ("torch", "triton", "numpy"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


@cache
def compute_source_digest() -> str:
    """Hash the library and the measurement code. Changes to report code invalidate no record."""
    return hash_packages(
        "nexus", "nexus_bench.harness", "nexus_bench.workloads", "nexus_bench.techniques"
    )


def hash_packages(*package_names: str) -> str:
    """Hash the Python source of packages, including their subpackages."""
    roots = [Path(str(resources.files(name))) for name in package_names]
    return compute_digest(
        *(path.read_text("utf-8") for root in roots for path in sorted(root.rglob("*.py")))
    )
