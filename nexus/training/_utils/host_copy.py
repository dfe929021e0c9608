"""Reads a tensor on the host without waiting for the kernels that are queued after it.

`Tensor.item` waits until the device's queue is empty, so the device then idles until the host has
launched more kernels. A non-blocking copy that is read later leaves the queue filled.
"""

from typing import Any

import torch
from torch import Tensor


def is_asynchronous(device: torch.device) -> bool:
    """Return whether the host runs ahead of `device`, so that reading a tensor there waits."""
    return device.type == "cuda"


def to_device(value: Tensor | float, device: torch.device) -> Tensor:
    """Return a scalar as a tensor on `device`. `torch.as_tensor` would wait for its copy."""
    if isinstance(value, Tensor):
        return value.to(device, non_blocking=is_asynchronous(device))
    return torch.full((), value, device=device)


class HostCopy:
    """Starts copying `tensor` to the host. Later writes to `tensor` on a GPU do not affect it."""

    def __init__(self, tensor: Tensor) -> None:
        self._values = tensor.detach().to("cpu", non_blocking=tensor.is_cuda)  # to pinned memory
        stream = torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None
        self._copied = None if stream is None else stream.record_event()

    def tolist(self) -> Any:
        """Wait for the copy, and return the values as `Tensor.tolist` does."""
        if self._copied is not None:
            self._copied.synchronize()
        return self._values.tolist()
