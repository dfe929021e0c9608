"""The on-disk format: a JSON manifest, and one file of raw tensor bytes per rank.

`torch.distributed.checkpoint` (DCP) plans which rank writes each chunk, and which chunks a rank
reads at another world size. DCP's own files are pickles, which can execute code when loaded, so
this module replaces its storage layer. docs/checkpoints.md specifies the format.
"""

import ctypes
import json
import os
import warnings
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from io import BufferedReader
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from nexus.training._utils.process_group import get_rank, get_world_size
from nexus.training.checkpoint.serialization import DTYPES, is_wrapper_subclass

FORMAT = "nexus-checkpoint"
VERSION = 1
MANIFEST = "manifest.json"
_MIN_BYTES_PER_THREAD = 1 << 24

Slices = tuple[slice, ...]


class ChunkMetadata(NamedTuple):
    """The position of a chunk in its tensor and in a rank's file. It is stored as a list."""

    offsets: list[int]
    shape: list[int]
    rank: int
    file_offset: int
    crc32: int


class _ReadRequest(NamedTuple):
    name: str
    chunk: ChunkMetadata
    target: Tensor
    slices: Slices  # the region of the chunk to copy into the target


def write_files(directory: Path, tensors: Mapping[str, Tensor], manifest: dict[str, Any]) -> None:
    """Write and fsync `tensors` and `manifest` in `directory`. Call it on every rank."""
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    with _unwrap_dcp_errors():
        writer = _StorageWriter(directory, manifest)
        dcp.save(
            dict(tensors), storage_writer=writer, planner=planner, no_dist=get_world_size() == 1
        )


def read_tensors(
    directory: Path, manifest: dict[str, Any], destinations: dict[str, Tensor]
) -> None:
    """Read this rank's shard of each tensor into `destinations`, without collectives."""
    requests, sharded = [], {}
    for name, destination in destinations.items():
        chunks = manifest["tensors"][name]["pieces"]
        # DCP's planning would take longer than the read.
        if type(destination) is Tensor and len(chunks) == 1:
            requests.append(_ReadRequest(name, ChunkMetadata(*chunks[0]), destination, ()))
        else:
            sharded[name] = destination
    _read_chunks(directory, requests)
    if sharded:
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        with _unwrap_dcp_errors():
            reader = _StorageReader(
                directory, {name: manifest["tensors"][name] for name in sharded}
            )
            dcp.load(sharded, storage_reader=reader, planner=planner, no_dist=True)


def read_manifest(directory: Path) -> dict[str, Any]:
    """Return the verified content of the manifest. Raise `ValueError` if it is invalid."""
    if not (directory / MANIFEST).is_file():
        raise ValueError(
            f"it is not a Nexus checkpoint, which is a directory with a {MANIFEST}"
            if directory.exists()
            else "it does not exist"
        )
    try:
        stored = json.loads((directory / MANIFEST).read_bytes())
    except (ValueError, RecursionError):
        raise ValueError(f"its {MANIFEST} is truncated or corrupt") from None
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise ValueError(f"its {MANIFEST} was written by another program")
    if isinstance(version := stored.get("version"), int) and version > VERSION:
        raise ValueError(
            f"it has format version {version}, and this release reads up to {VERSION}. Upgrade "
            "nexus-bench"
        )
    if version != VERSION or stored.get("crc32") != _compute_json_crc32(stored.get("content")):
        raise ValueError(f"its {MANIFEST} is corrupt")
    content: dict[str, Any] = stored["content"]
    return content


def sync_directory(directory: Path) -> None:
    """Fsync `directory`, which persists the names of its files. Syncing a file does not."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class _StorageDefaults:
    """No-op implementations of the abstract DCP storage methods that are not needed."""

    def reset(self, checkpoint_id: Any = None) -> None: ...

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: Any) -> Any:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return True


class _StorageWriter(_StorageDefaults, dcp.StorageWriter):
    def __init__(self, directory: Path, manifest: dict[str, Any]) -> None:
        self._directory, self._manifest = directory, manifest

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None: ...

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[Any]:
        results = []
        with (
            (self._directory / _get_file_name(get_rank())).open("wb") as file,
            ThreadPoolExecutor(1) as executor,
        ):
            for item in plan.items:
                tensor = planner.resolve_data(item)
                assert isinstance(tensor, Tensor)
                if is_wrapper_subclass(tensor) or not tensor.is_cpu or not tensor.is_contiguous():
                    tensor = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
                tensor = tensor.resolve_conj()
                # The checksum takes about as long as the write, so a second thread overlaps it.
                checksum, offset = executor.submit(_compute_tensor_crc32, tensor), file.tell()
                file.write(_view_bytes(tensor))
                offsets = list(item.index.offset or ())
                chunk = ChunkMetadata(
                    offsets, list(tensor.shape), get_rank(), offset, checksum.result()
                )
                results.append(WriteResult(item.index, tensor.nbytes, chunk))
            file.flush()
            os.fsync(file.fileno())
        return _create_completed_future(results)

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        tensors: dict[str, Any] = {
            name: {"dtype": str(entry.properties.dtype), "shape": list(entry.size), "pieces": []}
            for name, entry in metadata.state_dict_metadata.items()
            if isinstance(entry, dcp.TensorStorageMetadata)
        }
        for result in (result for rank_results in results for result in rank_results):
            tensors[result.index.fqn]["pieces"].append(result.storage_data)
        content = self._manifest | {"tensors": tensors}
        stored = {"format": FORMAT, "version": VERSION, "crc32": _compute_json_crc32(content)}
        with (self._directory / MANIFEST).open("wb") as file:
            file.write(_dump_compact_json(stored | {"content": content}))
            file.flush()
            os.fsync(file.fileno())
        sync_directory(self._directory)


class _StorageReader(_StorageDefaults, dcp.StorageReader):
    def __init__(self, directory: Path, tensors: dict[str, Any]) -> None:
        self._directory, self._tensors = directory, tensors

    def set_up_storage_reader(self, *args: Any, **kwargs: Any) -> None: ...

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        def create_metadata(entry: dict[str, Any]) -> dcp.TensorStorageMetadata:
            chunks = [dcp.ChunkStorageMetadata(*map(torch.Size, p[:2])) for p in entry["pieces"]]
            properties = TensorProperties(DTYPES[entry["dtype"]])
            return dcp.TensorStorageMetadata(properties, torch.Size(entry["shape"]), chunks)

        return dcp.Metadata({name: create_metadata(entry) for name, entry in self._tensors.items()})

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[Any]:
        def create_request(item: dcp.ReadItem) -> _ReadRequest:
            index, spans = item.storage_index, zip(item.storage_offsets, item.lengths, strict=True)
            chunk = ChunkMetadata(*self._tensors[index.fqn]["pieces"][index.index])
            slices = tuple(slice(start, start + length) for start, length in spans)
            return _ReadRequest(index.fqn, chunk, planner.resolve_tensor(item), slices)

        _read_chunks(self._directory, list(map(create_request, plan.items)))
        return _create_completed_future(None)


def _read_chunks(directory: Path, requests: list[_ReadRequest]) -> None:
    """Read on several threads, because file reads and CRC32 both release the GIL."""

    def read_requests(thread_requests: list[_ReadRequest]) -> None:
        for rank, file_requests in groupby(thread_requests, lambda request: request.chunk.rank):
            if not (path := directory / _get_file_name(rank)).is_file():
                raise ValueError(f"its {path.name} is missing")
            with path.open("rb") as file, torch.inference_mode(is_inference):
                for request in file_requests:
                    _read_chunk(file, *request)

    requests = sorted(requests, key=lambda request: (request.chunk.rank, request.chunk.file_offset))
    total_bytes = sum(request.target.nbytes for request in requests)
    thread_count = min(torch.get_num_threads(), 1 + total_bytes // _MIN_BYTES_PER_THREAD)
    is_inference = torch.is_inference_mode_enabled()  # a new thread does not inherit it
    with ThreadPoolExecutor(thread_count) as pool:
        partitions = (requests[index::thread_count] for index in range(thread_count))
        list(pool.map(read_requests, partitions))


def _read_chunk(
    file: BufferedReader, name: str, chunk: ChunkMetadata, target: Tensor, slices: Slices
) -> None:
    is_full_chunk = list(target.shape) == chunk.shape and target.is_contiguous()
    buffer = target if is_full_chunk else target.new_empty(chunk.shape)
    file.seek(chunk.file_offset)
    if file.readinto(_view_bytes(buffer)) < buffer.nbytes:
        raise ValueError(f"its {_get_file_name(chunk.rank)} is truncated")
    if _compute_tensor_crc32(buffer) != chunk.crc32:
        raise ValueError(
            f"its {_get_file_name(chunk.rank)} is corrupt: the checksum of {name} differs"
        )
    if not is_full_chunk:
        target.copy_(buffer[slices])


@contextmanager
def _unwrap_dcp_errors() -> Iterator[None]:
    """Re-raise the first error in DCP's `BaseException`, and hide its single-process warning."""
    with warnings.catch_warnings(), torch.no_grad():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        try:
            yield
        except dcp.CheckpointException as error:
            raise error.failures[min(error.failures)][0] from None


def _get_file_name(rank: int) -> str:
    return f"rank-{rank:d}.bin"


def _view_bytes(tensor: Tensor) -> memoryview:
    """Return a view of a contiguous CPU tensor's memory, valid while the tensor is alive."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))


def _compute_tensor_crc32(tensor: Tensor) -> int:
    return zlib.crc32(_view_bytes(tensor))


def _dump_compact_json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _compute_json_crc32(content: Any) -> int:
    return zlib.crc32(_dump_compact_json(content))


def _create_completed_future(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future
