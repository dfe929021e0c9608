"""Meters for live tensor memory, based on operator outputs or on the CPU or CUDA allocator."""

import weakref
from contextlib import AbstractContextManager, ExitStack
from itertools import accumulate
from typing import Any, Self
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import UntypedStorage

from nexus._torch import OpOverload
from nexus_bench.harness._torch import (
    OperatorObserver,
    iter_plain_tensors,
    record_allocations,
    run_on_copies,
)
from nexus_bench.harness.probes.collectives import get_collective_kind


def collect_storages(tensors: Any) -> set[UntypedStorage]:
    """Return the storages of all tensors in the nested containers `tensors`."""
    return {tensor.untyped_storage() for tensor in iter_plain_tensors(tensors)}


def count_storage_bytes(tensors: Any) -> int:
    """Return the total size of `tensors`, counting each shared storage once."""
    return sum(storage.nbytes() for storage in collect_storages(tensors))


class StorageTracker(OperatorObserver):
    """Tracks each storage from the operator that returns it until it is freed.

    It reads only sizes, so it also works on fake tensors. It does not see workspace that an
    operator frees before returning, or the buffers of a communication backend. Each size is rounded
    up to a multiple of `block_bytes`.
    """

    method = "live storage"

    def __init__(self, block_bytes: int = 1) -> None:
        super().__init__()
        self._block_bytes = block_bytes
        self.live = self.peak = 0
        self._sizes: dict[int, int] = {}

    def install_hooks(self) -> AbstractContextManager[Any]:
        """Track `resize_`, which frees FSDP2's gathered weights and bypasses the dispatcher."""
        resize = UntypedStorage.resize_

        def tracked_resize(storage: UntypedStorage, size: int) -> Any:
            resized = resize(storage, size)
            self._track(storage)
            return resized

        return patch.object(UntypedStorage, "resize_", tracked_resize)

    def reset_peak(self) -> None:
        self.peak = self.live

    def observe(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # gloo's threads release a tensor at a nondeterministic time.
        needs_copies = (
            get_collective_kind(op) not in (None, "send") and dist.get_backend() == "gloo"
        )
        result = run_on_copies(op, args, kwargs) if needs_copies else op(*args, **kwargs)
        self.track_tensors(result)
        return result

    def track_tensors(self, tensors: Any) -> None:
        """Track the storages in the nested containers `tensors`, if they are not tracked yet."""
        for tensor in iter_plain_tensors(tensors):
            if tensor.device.type != "meta":
                self._track(tensor.untyped_storage())

    def _track(self, storage: UntypedStorage) -> None:
        key = id(storage)
        if key not in self._sizes:
            weakref.finalize(storage, self._untrack, key)
        size = storage.nbytes() + -storage.nbytes() % self._block_bytes
        self.live += size - self._sizes.get(key, 0)
        self._sizes[key] = size
        self.peak = max(self.peak, self.live)

    def _untrack(self, key: int) -> None:
        self.live -= self._sizes.pop(key)


class CpuAllocatorMeter:
    """Reads live and peak bytes from the CPU allocator's events, which cover compiled code.

    It sees only allocations made while it is active, so `live` gives the initial byte count.
    """

    method = "CPU allocator events"

    def __init__(self, live: int) -> None:
        self._live = self._peak = live
        self._profiling = ExitStack()

    def __enter__(self) -> Self:
        self._sizes = self._profiling.enter_context(record_allocations())
        return self

    def __exit__(self, *exception: Any) -> None:
        self._profiling.close()

    @property
    def live(self) -> int:
        self._read_events()
        return self._live

    @property
    def peak(self) -> int:
        self._read_events()
        return self._peak

    def reset_peak(self) -> None:
        self._peak = self.live

    def _read_events(self) -> None:
        self._profiling.close()  # the profiler returns its events only when it stops
        levels = list(accumulate(self._sizes, initial=self._live))
        self._live, self._peak = levels[-1], max(self._peak, *levels)
        self.__enter__()


class CudaAllocatorMeter:
    """Reads live and peak bytes from the current GPU's allocator, including workspaces."""

    method = "CUDA allocator"

    @property
    def live(self) -> int:
        return torch.cuda.memory_allocated()

    @property
    def peak(self) -> int:
        return torch.cuda.max_memory_allocated()

    def reset_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats()
