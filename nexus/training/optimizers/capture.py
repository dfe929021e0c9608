"""Optimizer steps in CUDA graphs.

A graph replays its kernels with fixed arguments, but the learning rate, the bias corrections and
the rounding keys change in every step. A captured step therefore reads them from one static buffer.
Before each replay, the optimizer's host code runs without its kernels, and refills that buffer.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from nexus.training.optimizers._step_context import ALIGNMENT, Uploader
from nexus.training.optimizers.base import RuleOptimizer

# Upper bounds on the address tables of a parameter and on the coefficients of a batch.
_BYTES_PER_PARAM = 512
_BYTES_PER_BATCH = 4096


class CapturedStep(Uploader):
    """Keeps the coefficients of a captured `optimizer.step()` up to date.

    Create it before the capture, and after an eager step with the same arguments, which allocates
    the state and compiles the kernels. Capture one `step` inside `recording()`, and call
    `prepare_replay()` before every replay of the graph.

    Args:
        optimizer: An optimizer whose `is_capturable` is true, with its parameters on one device.
    """

    def __init__(self, optimizer: RuleOptimizer) -> None:
        name, batches = type(optimizer).__name__, optimizer._param_batches
        if not optimizer.is_capturable:
            raise ValueError(f"{name} cannot be captured. Call its step() outside the graph.")
        devices = {batch.params[0].device for batch in batches}
        if len(devices) != 1:
            raise ValueError(
                f"{name} can be captured only after an eager step on one device, but its last "
                f"step updated parameters on {len(devices)} devices."
            )
        self._optimizer, self._batches = optimizer, batches
        size = sum(_BYTES_PER_BATCH + _BYTES_PER_PARAM * len(batch.params) for batch in batches)
        self._host_buffer = torch.zeros(size, dtype=torch.uint8, device="cpu")
        # Memory that is allocated during a capture is shared with the graph's temporaries.
        self._device_buffer = torch.empty_like(self._host_buffer, device=devices.pop())
        self._used_bytes = 0
        self._coefficient_offsets: list[int] = []
        self._remaining_offsets: Iterator[int] = iter(())
        self._is_prepared = False

    @property
    def is_valid(self) -> bool:
        """False if the optimizer has since loaded a state or updated other parameters."""
        return self._optimizer._param_batches is self._batches

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Make the step inside this context read its coefficients from the static buffer."""
        with self._replace_uploader(launches_kernels=True):
            yield
        self._check_validity()
        self._is_prepared = True  # the captured step has advanced the counters, but has not run

    def prepare_replay(self) -> None:
        """Advance the step counters, and upload the next coefficients without synchronizing."""
        self._check_validity()
        if not self._is_prepared:
            self._remaining_offsets = iter(self._coefficient_offsets)
            with self._replace_uploader(launches_kernels=False):
                self._optimizer._update_batches(self._batches)
                self._optimizer._end_step()
        self._is_prepared = False
        used = self._host_buffer[: self._used_bytes]
        source = used.pin_memory() if self._device_buffer.is_cuda else used
        self._device_buffer[: len(used)].copy_(source, non_blocking=source is not used)

    def _check_validity(self) -> None:
        if not self.is_valid:
            raise RuntimeError(
                f"the state of {type(self._optimizer).__name__} or its parameters with gradients "
                "changed after CapturedStep was created. Take an eager step and capture again."
            )

    @contextmanager
    def _replace_uploader(self, launches_kernels: bool) -> Iterator[None]:
        context = self._optimizer._context
        previous, context.uploader = context.uploader, self
        self.launches_kernels = launches_kernels
        try:
            yield
        finally:
            context.uploader = previous

    def _copy_coefficients(self, host: Tensor, device: torch.device) -> Tensor:
        if not self.launches_kernels:
            return self._write_buffer(host, next(self._remaining_offsets))
        self._coefficient_offsets.append(self._used_bytes)
        return self._copy_tensor(host, device)

    def _copy_tensor(self, host: Tensor, device: torch.device) -> Tensor:
        offset = self._used_bytes
        self._used_bytes += host.nbytes + -host.nbytes % ALIGNMENT
        return self._write_buffer(host, offset)

    def _write_buffer(self, host: Tensor, offset: int) -> Tensor:
        """Write `host` to the host buffer, and return the view in which a replay will find it."""
        self._host_buffer.narrow(0, offset, host.nbytes).view(host.dtype).copy_(host)
        return self._device_buffer.narrow(0, offset, host.nbytes).view(host.dtype)
