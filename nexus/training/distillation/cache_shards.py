"""The shard files of a logit cache. Each is written once, under a temporary name until complete.

    records | index entries: key, offset, shape | JSON footer | footer length | MAGIC

Each footer identifies the teacher and the encoding, so the directory needs no shared manifest and
no lock. A killed writer leaves only a partial file, which readers ignore.
"""

import contextlib
import hashlib
import json
import math
import mmap
import os
import secrets
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

FORMAT = 1
MAGIC = b"NXLOGITS"
KEY_BYTES = 16
SHARD_BYTES = 1 << 28  # the most work that an interruption loses
ABANDONED_AFTER_S = 24 * 3600
MAX_OPEN_MAPS = 128  # each holds a file descriptor

_ENTRY = struct.Struct(f"<{KEY_BYTES}sQI")
_TRAILER = struct.Struct(f"<Q{len(MAGIC)}s")

Shape = tuple[int, ...]  # of a record's bytes


class LogitCacheError(ValueError):
    """The cache cannot provide this teacher's logits for these inputs."""


class ShardLocation(NamedTuple):
    file: str
    offset: int
    shape: Shape


class ShardReader:
    """Looks up records by key, and reads them through memory maps."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.locations: dict[bytes, ShardLocation] = {}
        self._indexed_files: set[str] = set()
        self._maps: dict[str, mmap.mmap] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_maps": {}}  # a loader's workers map the files again

    def iter_new_shards(self) -> Iterator[tuple[dict[str, Any], dict[bytes, ShardLocation]]]:
        """Yield the origin and the index of each new shard. The caller adds accepted locations."""
        for name in sorted(
            {path.name for path in self.directory.glob("*.logits")} - self._indexed_files
        ):
            yield self._read_index(name)
            self._indexed_files.add(name)

    def read_records(self, locations: list[ShardLocation]) -> bytearray:
        size = math.prod(locations[0].shape)
        return bytearray().join(
            memoryview(self._get_memory_map(file))[offset : offset + size]
            for file, offset, _ in locations
        )

    def _get_memory_map(self, name: str) -> mmap.mmap:
        if (mapped := self._maps.get(name)) is None:
            if len(self._maps) >= MAX_OPEN_MAPS:
                self._maps.clear()
            with (self.directory / name).open("rb") as file:
                mapped = self._maps[name] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return mapped

    def _read_index(self, name: str) -> tuple[dict[str, Any], dict[bytes, ShardLocation]]:
        try:
            content = self._get_memory_map(name)
            length, magic = _TRAILER.unpack(content[-_TRAILER.size :])
            start = len(content) - _TRAILER.size - length
            if magic != MAGIC or start < 0:
                raise ValueError
            footer = json.loads(content[start : -_TRAILER.size])
            if footer["format"] == FORMAT:
                shapes = [tuple(shape) for shape in footer["shapes"]]
                table = content[footer["record_bytes"] : start]
                if _compute_digest(footer["origin"], table) != footer["digest"]:
                    raise ValueError
                entries = _ENTRY.iter_unpack(table)
                return footer["origin"], {
                    key: ShardLocation(name, offset, shapes[shape_index])
                    for key, offset, shape_index in entries
                }
        except (ValueError, LookupError, TypeError, struct.error):
            raise LogitCacheError(
                f"{self.directory / name} is truncated, or is not a logit cache file. Delete it, "
                "and LogitCache.build will recompute its logits."
            ) from None
        raise LogitCacheError(
            f"{self.directory / name} has format {footer['format']}, and this release reads format "
            f"{FORMAT}. Upgrade nexus-bench, or build the cache in another directory."
        )


class ShardWriter:
    """Streams records to a partial file, which `commit` renames and `close` discards."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._file: BinaryIO | None = None
        self.entries: dict[bytes, bytes] = {}
        self._shapes: dict[Shape, int] = {}
        directory.mkdir(parents=True, exist_ok=True)
        self._partial_path = directory / f"{secrets.token_hex(8)}.partial"
        for path in directory.glob("*.partial"):
            with contextlib.suppress(FileNotFoundError):  # its writer has just finished
                if time.time() - path.stat().st_mtime > ABANDONED_AFTER_S:
                    path.unlink()

    @property
    def is_full(self) -> bool:
        return self._file is not None and self._file.tell() >= SHARD_BYTES

    def add_record(self, key: bytes, record: memoryview, shape: Shape) -> None:
        self._file = self._file or self._partial_path.open("xb")
        shape_index = self._shapes.setdefault(shape, len(self._shapes))
        self.entries[key] = _ENTRY.pack(key, self._file.tell(), shape_index)
        self._file.write(record)

    def commit(self, origin: dict[str, Any]) -> None:
        if self._file is None:
            return
        table = b"".join(self.entries.values())
        digest = _compute_digest(origin, table)
        footer = {
            "format": FORMAT,
            "origin": origin,
            "shapes": list(self._shapes),
            "record_bytes": self._file.tell(),
            "digest": digest,
        }
        text = json.dumps(footer).encode()
        self._file.write(table + text + _TRAILER.pack(len(text), MAGIC))
        self._file.flush()
        os.fsync(self._file.fileno())
        self._file.close()
        # Concurrent runs with identical content produce the same name, so one file remains.
        self._partial_path.replace(self._directory / f"{digest}.logits")
        self.close()

    def close(self) -> None:
        if self._file is not None:
            self._partial_path.unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # on a full disk, the final flush fails again
                self._file.close()
        self._file, self.entries, self._shapes = None, {}, {}


def _compute_digest(origin: dict[str, Any], table: bytes) -> str:
    return hashlib.sha256(json.dumps(origin, sort_keys=True).encode() + table).hexdigest()[:32]
