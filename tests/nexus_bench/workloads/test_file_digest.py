"""Files are identified by content, whatever their size and timestamps."""

import hashlib
import os
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

from nexus_bench.workloads import file_digest
from nexus_bench.workloads.file_digest import MIN_MEMOIZED_BYTES, compute_file_digest

GRANULARITY_S = 0.03  # above the kernel's tick, which is at most 10 ms


@pytest.fixture
def large_file(tmp_path, monkeypatch):
    monkeypatch.setenv("NEXUS_BENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(file_digest, "TIMESTAMP_GRANULARITY_NS", int(GRANULARITY_S * 1e9))
    monkeypatch.setattr(file_digest, "_is_on_tmpfs", lambda status: False)  # tmp_path may be
    path = tmp_path / "tokens.bin"
    path.write_bytes(np.random.default_rng(0).bytes(MIN_MEMOIZED_BYTES + 1))
    return path


def assert_digest_is_current(path):
    time.sleep(2 * GRANULARITY_S)
    assert compute_file_digest(path) == hashlib.sha256(path.read_bytes()).hexdigest()


def test_touched_and_copied_files_keep_their_digest(large_file, tmp_path):
    assert_digest_is_current(large_file)
    expected = compute_file_digest(large_file)
    large_file.touch()
    assert compute_file_digest(large_file) == expected
    assert compute_file_digest(shutil.copy(large_file, tmp_path / "copy.bin")) == expected


def test_unchanged_file_is_hashed_once(large_file, monkeypatch):
    assert_digest_is_current(large_file)
    monkeypatch.delattr(hashlib, "file_digest")
    assert_digest_is_current(large_file)


def test_edit_that_restores_the_modification_time_changes_the_digest(large_file):
    assert_digest_is_current(large_file)
    status = large_file.stat()
    with large_file.open("r+b") as stream:
        stream.seek(700_001)
        stream.write(b"edit")
    os.utime(large_file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert_digest_is_current(large_file)


def test_edit_within_one_timestamp_tick_changes_the_digest(large_file, monkeypatch):
    monkeypatch.setattr(file_digest, "TIMESTAMP_GRANULARITY_NS", 3600 * 10**9)
    monkeypatch.setattr(file_digest, "_format_signature", lambda status: "same tick")
    assert_digest_is_current(large_file)
    large_file.write_bytes(large_file.read_bytes()[::-1])
    assert_digest_is_current(large_file)


@pytest.mark.parametrize("directory", [None, "/dev/shm"])
def test_write_through_an_open_memory_map_changes_the_digest(directory, monkeypatch):
    monkeypatch.setattr(file_digest, "TIMESTAMP_GRANULARITY_NS", int(GRANULARITY_S * 1e9))
    with tempfile.NamedTemporaryFile(dir=directory) as file:
        tokens = np.memmap(file.name, np.uint8, "w+", shape=MIN_MEMOIZED_BYTES)
        for token in (1, 2):
            tokens[0] = token
            assert_digest_is_current(Path(file.name))


def test_truncated_memo_is_ignored(large_file, tmp_path):
    assert_digest_is_current(large_file)
    (memo_path,) = (tmp_path / "cache" / "file-digests").iterdir()
    memo_path.write_text(memo_path.read_text()[:-1])
    assert_digest_is_current(large_file)


def test_digest_needs_no_writable_cache(large_file, monkeypatch):
    monkeypatch.setenv("NEXUS_BENCH_CACHE", str(large_file / "cache"))
    assert_digest_is_current(large_file)
