"""A corpus for GPU runs that needs no download: the installed source of torch and its ecosystem.

The files are read, never imported. Their contents depend on the installed versions, so the digest
does too, and results from installations that differ are neither pooled nor compared.
"""

import hashlib
import mmap
import zlib
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Final

from nexus_bench.errors import InputError
from nexus_bench.workloads.cache import get_or_create_entry
from nexus_bench.workloads.data.builtin_text import TEXT_SPLITS, TextCorpus, TextSplit
from nexus_bench.workloads.digests import compute_digest

# torch, its large dependencies and the suite's, so that every installation has all of them.
PACKAGES: Final = ("torch", "sympy", "mpmath", "networkx", "jinja2", "fsspec", "numpy", "scipy")
_BUCKET_COUNT: Final = 40  # one is for validation, one for tuning, and the rest for training


@dataclass(frozen=True)
class MappedTextCorpus(TextCorpus):
    """A cache entry with one file per split. Workers share its pages through a memory map."""

    directory: Path
    content_digest: str

    @property
    def digest(self) -> str:
        return self.content_digest

    def get_text(self, split: TextSplit) -> memoryview:
        with (self.directory / split).open("rb") as file:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def load_torch_source() -> MappedTextCorpus:
    return load_source_corpus({package: _locate_package(package) for package in PACKAGES})


def load_source_corpus(roots: Mapping[str, Path]) -> MappedTextCorpus:
    """Return the Python files under each package's directory in `roots`, split by file."""
    files = {
        f"{package}/{path.relative_to(root).as_posix()}": path
        for package, root in roots.items()
        for path in root.rglob("*.py")
    }
    files = dict(sorted(files.items()))
    statuses = ((name, path.stat()) for name, path in files.items())
    key = compute_digest(
        Path(__file__).read_text("utf-8"),
        [
            (name, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            for name, status in statuses
        ],
    )
    directory = get_or_create_entry(f"source/{key}", lambda entry: _write_splits(files, entry))
    return MappedTextCorpus(directory, (directory / "digest").read_text())


def _locate_package(package: str) -> Path:
    spec = find_spec(package)
    if spec is None or not (spec.origin or "").endswith(".py"):
        raise InputError(
            f'data "torch-source" needs the Python source of {package}: pip install {package}'
        )
    return Path(str(spec.origin)).parent


def _write_splits(files: Mapping[str, Path], directory: Path) -> None:
    """Assign each file to a split by its name, and keep one of the files with equal content."""
    hashes = {split: hashlib.sha256() for split in TEXT_SPLITS}
    seen: set[bytes] = set()
    with ExitStack() as stack:
        outputs = {
            split: stack.enter_context((directory / split).open("wb")) for split in TEXT_SPLITS
        }
        for name, path in files.items():
            source = path.read_bytes()
            fingerprint = hashlib.sha256(source.translate(None, b" \t\r\n")).digest()
            if fingerprint not in seen:
                seen.add(fingerprint)
                split = _assign_split(name)
                outputs[split].write(source)
                hashes[split].update(source)
    (directory / "digest").write_text(compute_digest([h.hexdigest() for h in hashes.values()]))


def _assign_split(name: str) -> TextSplit:
    bucket = zlib.crc32(name.encode()) % _BUCKET_COUNT
    return "validation" if bucket == 0 else "tuning" if bucket == 1 else "train"
