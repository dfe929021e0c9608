"""Copies between one GPU and pinned host memory on a dedicated CUDA stream.

The host never blocks, because events order the copies against the computation. Only this stream
accesses the host buffers, so a buffer can be reused as soon as its contents are no longer needed.
GPU memory is freed after a `wait`, because `record_stream` would delay frees as the host runs
ahead.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor


class CopyStream:
    """The CUDA operations that offloading needs."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)

    def allocate_host(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def copy(self, target: Tensor, source: Tensor) -> Any:
        """Enqueue a copy after the computation queued so far, and return a handle for `wait`."""
        compute_stream = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(compute_stream)
        with torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)
        return self._stream.record_event(), compute_stream

    def wait(self, handle: Any) -> None:
        """Make all computation that is queued from now on wait for the copy with this `handle`."""
        event, compute_stream = handle
        for stream in {compute_stream, torch.cuda.current_stream(self._device)}:
            stream.wait_event(event)

    def record_usage(self, tensor: Tensor) -> None:
        """Tell the allocator that the current stream uses `tensor`, which another allocated."""
        tensor.record_stream(torch.cuda.current_stream(self._device))


class PinnedBufferPool:
    """Reuses pinned host buffers across steps, because pinning memory is slow."""

    def __init__(self, stream: CopyStream) -> None:
        self.stream = stream
        self.allocated_bytes = 0
        self._free: defaultdict[int, list[Tensor]] = defaultdict(list)

    def acquire(self, size: int) -> Tensor:
        # torch rounds pinned allocations up to a power of two too. Doing it here lets batches of
        # varying length share buffers.
        capacity = 1 << (size - 1).bit_length()
        if self._free[capacity]:
            return self._free[capacity].pop()
        self.allocated_bytes += capacity
        return self.stream.allocate_host(capacity)

    def release(self, buffer: Tensor) -> None:
        self._free[len(buffer)].append(buffer)
