"""Identifies files by content. This module does not import torch.

Hashing a large file takes seconds, so its digest is memoized in the cache directory together with
the file's stat signature. The signature includes the inode's change time, which every write
updates and no program can set. As in git's index, a signature is trusted only if that time is
clearly in the past: a second write within one timestamp tick would leave it unchanged.
"""

import hashlib
import os
import re
import time
from contextlib import suppress
from pathlib import Path

import psutil

from nexus_bench.workloads.cache import get_cache_directory

MIN_MEMOIZED_BYTES = 2**20
TIMESTAMP_GRANULARITY_NS = 2 * 10**9  # the coarsest in use, which is FAT's


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of a file's bytes, in hexadecimal.

    A touched or copied file has the same digest. An unchanged large file is read only once.

    Args:
        path: A regular file, or a symbolic link to one.

    Raises:
        OSError: If `path` cannot be read.
    """
    start_time_ns = time.time_ns()
    with path.open("rb") as stream:
        status = os.fstat(stream.fileno())
        is_recent = status.st_ctime_ns > start_time_ns - TIMESTAMP_GRANULARITY_NS
        if status.st_size < MIN_MEMOIZED_BYTES or is_recent:
            return hashlib.file_digest(stream, "sha256").hexdigest()

        signature, memo_path = _format_signature(status), _get_memo_path(path)
        with suppress(OSError, UnicodeDecodeError):
            if match := re.fullmatch(rf"{signature} ([0-9a-f]{{64}})", memo_path.read_text()):
                return match[1]
        # A write through a memory map updates the timestamps only if its page was clean.
        with suppress(OSError):  # read-only file systems reject fsync
            os.fsync(stream.fileno())
        digest = hashlib.file_digest(stream, "sha256").hexdigest()

    if _is_on_tmpfs(status):  # on tmpfs, a write through mmap may update no timestamp
        return digest
    # A write during hashing changes the signature, so a digest of mixed content never matches.
    with suppress(OSError):  # without a writable cache, the digest is only slower to get
        memo_path.parent.mkdir(parents=True, exist_ok=True)
        memo_path.write_text(f"{signature} {digest}")
    return digest


def _format_signature(status: os.stat_result) -> str:
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _is_on_tmpfs(status: os.stat_result) -> bool:
    for mount in psutil.disk_partitions(all=True):
        with suppress(OSError):
            if mount.fstype == "tmpfs" and Path(mount.mountpoint).stat().st_dev == status.st_dev:
                return True
    return False


def _get_memo_path(path: Path) -> Path:
    name = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]
    return get_cache_directory() / "file-digests" / name
