"""Raises an error for a recomputation that differs, before an optimizer can apply its gradient.

On a GPU, reading each block's result at once would drain the queue of kernels. In a block's first
passes, it is copied to pinned memory asynchronously and read when the backward pass ends. Later
passes and CUDA graphs never wait: a device-side assertion stops the GPU before the next kernel.
"""

import weakref
from functools import cache

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.checkpoint import CheckpointError

from nexus._torch import assert_on_device, is_in_backward, queue_post_backward_callback

HOST_DEVICE_TYPES = {"cpu"}
# The callbacks of the backward pass hold the strong references.
_pending_results: "weakref.WeakSet[_PendingResult]" = weakref.WeakSet()


def is_host(device: torch.device) -> bool:
    """Whether kernels on `device` run synchronously and are reproducible."""
    return device.type in HOST_DEVICE_TYPES


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured. Its replays run no Python."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def describe_mismatch(name: str, difference: str) -> str:
    return (
        f"the recomputation of {name} {difference}, so its gradient would be wrong. A checkpointed "
        "function must compute the same values in both passes: change hooks, globals, NumPy "
        "arrays, configs and weights only after backward(), or exclude this block with "
        "blocks=[...]"
    )


def report_mismatch(name: str, error: Tensor, tolerance: float, may_wait: bool) -> None:
    """Fail if the scalar `error` exceeds `tolerance`. Without `may_wait`, a GPU is not read."""
    if not (may_wait or is_host(error.device)):
        _assert_within_tolerance(name, error, tolerance)
    elif is_host(error.device) or not is_in_backward():
        _raise_above_tolerance(name, error, tolerance)
    else:
        _register_optimizer_hook()
        queue_post_backward_callback(_PendingResult(name, error, tolerance).check)


def assert_pending_results(*_: object) -> None:
    """Enqueue a device-side assertion for each unread result, ahead of an optimizer update."""
    if torch.compiler.is_compiling():
        return
    for result in list(_pending_results):
        _pending_results.discard(result)
        _assert_within_tolerance(result.name, result.error, result.tolerance)


class _PendingResult:
    def __init__(self, name: str, error: Tensor, tolerance: float) -> None:
        self.name, self.error, self.tolerance = name, error, tolerance
        self._host_error = error.to("cpu", non_blocking=True)
        module = torch.get_device_module(error.device)
        self._copied = module.Event()
        self._copied.record(module.current_stream(error.device))
        _pending_results.add(self)

    def check(self) -> None:
        self._copied.synchronize()
        if self._host_error.item() > self.tolerance:
            _pending_results.clear()  # the traceback keeps results alive, and they are reported now
        _pending_results.discard(self)
        _raise_above_tolerance(self.name, self._host_error, self.tolerance)


@cache
def _register_optimizer_hook() -> None:
    register_optimizer_step_pre_hook(assert_pending_results)


def _assert_within_tolerance(name: str, error: Tensor, tolerance: float) -> None:
    message = (  # CUDA accepts at most 254 bytes
        f"activation checkpointing: the recomputation of {name!a:.60} differs from the forward "
        "pass. Change hooks, globals, NumPy arrays, configs and weights only after backward()"
    )
    assert_on_device(error <= tolerance, message)


def _raise_above_tolerance(name: str, error: Tensor, tolerance: float) -> None:
    if (value := error.item()) > tolerance:
        difference = f"differs from the forward pass by a relative error of {value:.2g}"
        raise CheckpointError(describe_mismatch(name, difference))
