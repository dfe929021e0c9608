"""Activation offloading: move saved tensors to host memory until the backward pass needs them.

Nothing is recomputed and the copies overlap the computation, so offloading adds no time while the
host link keeps up. The backward pass reads tensors in roughly the reverse order of saving, so each
read also prefetches the few storages that were saved before it.
"""

import warnings
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.autograd.graph import saved_tensors_hooks

from nexus._torch import (
    disable_tracing,
    get_autograd_sequence_number,
    get_version_counter,
    get_view_base,
)
from nexus.training.gradient_methods.copy_stream import CopyStream, PinnedBufferPool
from nexus.training.gradient_methods.storage import SavedTensor, get_storages, is_parameter

MAX_STORAGE_TO_VIEW_RATIO = 8  # exceeds the number of splits of a fused projection


class ActivationOffloader:
    """Moves the tensors that autograd saves from the GPU to pinned host memory and back.

    Args:
        enabled: If False, `offload_context` does nothing.
        offload_threshold_mb: The minimum size of a storage to offload, in MiB.
        window: The maximum number of storages that are being offloaded, and that are prefetched.

    Attributes:
        offloaded_bytes: The number of bytes that the latest context offloaded.
    """

    def __init__(
        self, enabled: bool = True, offload_threshold_mb: float = 10.0, window: int = 4
    ) -> None:
        if not offload_threshold_mb >= 0:
            raise ValueError(f"offload_threshold_mb must be 0 or more, not {offload_threshold_mb}")
        if not isinstance(window, int) or window < 0:
            raise ValueError(f"window must be a non-negative integer, not {window!r}")
        self.enabled = enabled
        self.offload_threshold_mb = offload_threshold_mb
        self.window = window
        self.offloaded_bytes = 0
        self._pools: dict[torch.device, PinnedBufferPool | None] = {}

    @property
    def pinned_bytes(self) -> int:
        """The total size of the pinned host buffers."""
        return sum(pool.allocated_bytes for pool in self._pools.values() if pool)

    @contextmanager
    def offload_context(self, model: nn.Module | None = None) -> Iterator[None]:
        """Offload the tensors that are saved inside the context.

        The backward pass may run inside the context or after it. Parameters and their views are
        never offloaded.

        Args:
            model: If given, its buffers also stay on the device, as do the aliases of its
                parameters that `detach()` and compiled code create.
        """
        if not (self.enabled and torch.is_grad_enabled()):
            yield
            return
        state = chain(model.parameters(), model.buffers()) if model is not None else ()
        hook = _OffloadHook(self, {storage for tensor in state for storage in get_storages(tensor)})
        self.offloaded_bytes = 0
        with saved_tensors_hooks(hook.pack, disable_tracing(SavedTensor.unpack)):
            yield
        if hook.devices and not any(map(self._get_pool, hook.devices)):
            warnings.warn(
                "nothing was offloaded: no saved tensor is on a GPU. Set enabled=False on a CPU",
                stacklevel=3,
            )

    def _get_pool(self, device: torch.device) -> PinnedBufferPool | None:
        if device not in self._pools:
            stream = self.create_copy_stream(device)
            self._pools[device] = PinnedBufferPool(stream) if stream else None
        return self._pools[device]

    def create_copy_stream(self, device: torch.device) -> CopyStream | None:
        """Return the stream that copies from `device`, or None if it is not a GPU.

        Args:
            device: The device of a saved tensor.
        """
        return CopyStream(device) if device.type == "cuda" else None


class _OffloadedStorage:
    """The host copy of one storage, which lives as long as the graph references it."""

    def __init__(self, tensor: Tensor, pool: PinnedBufferPool) -> None:
        storage = tensor.untyped_storage()
        self._stream, self._device = pool.stream, tensor.device
        self._source = weakref.ref(storage)
        self._base, self._version = weakref.ref(get_view_base(tensor)), get_version_counter(tensor)
        buffer = pool.acquire(storage.nbytes())
        weakref.finalize(self, pool.release, buffer)
        self._host_buffer = buffer[: storage.nbytes()]
        self._device_storage: UntypedStorage | None = storage
        self._offload_event = self._stream.copy(
            self._host_buffer, _view_as_bytes(storage, self._device)
        )
        self._reload_event: Any = None
        self._is_requested = False

    def is_current_for(self, tensor: Tensor) -> bool:
        """Return whether the host copy has the current values of `tensor`, which shares it."""
        # Aliases that are not views have separate version counters, which cannot be compared.
        is_comparable = self._version == 0 or self._base() is get_view_base(tensor)
        return is_comparable and get_version_counter(tensor) == self._version

    def release_device_memory(self) -> None:
        if not self._is_requested:
            self._stream.wait(self._offload_event)  # prevents reuse while the copy reads it
            self._device_storage = None

    def prefetch(self) -> UntypedStorage:
        self._is_requested = True
        if self._device_storage is None:
            self._device_storage = self._source()  # another reference may have kept it alive
        if self._device_storage is None:
            target = torch.empty(len(self._host_buffer), dtype=torch.uint8, device=self._device)
            self._reload_event = self._stream.copy(target, self._host_buffer)
            # If the graph is freed first, the copy must not write to memory that has been reused.
            weakref.finalize(self, self._stream.wait, self._reload_event).atexit = False
            self._device_storage = target.untyped_storage()
        return self._device_storage

    def load(self) -> UntypedStorage:
        storage = self.prefetch()
        if self._reload_event is not None:
            self._stream.wait(self._reload_event)
            self._stream.record_usage(_view_as_bytes(storage, self._device))
        return storage


def _view_as_bytes(storage: UntypedStorage, device: torch.device) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


class _OffloadedTensor(SavedTensor):
    def __init__(
        self,
        tensor: Tensor,
        offloaded: _OffloadedStorage,
        predecessors: list[weakref.ref[_OffloadedStorage]],
    ):
        super().__init__(tensor)
        self._storage, self._predecessors = offloaded, predecessors
        self._view = tensor.storage_offset(), tensor.shape, tensor.stride()
        self._alias.data = tensor.new_empty(0)  # frees the storage, and keeps the version counter

    def _load_tensor(self) -> Tensor:
        storage = self._storage.load()
        for reference in reversed(self._predecessors):
            if offloaded := reference():
                offloaded.prefetch()
        return self._alias.new_empty(0).set_(storage, *self._view)


class _OffloadHook:
    """The pack hook that selects the tensors to offload in one forward pass."""

    def __init__(self, offloader: ActivationOffloader, resident: set[UntypedStorage]) -> None:
        self._offloader, self._resident = offloader, weakref.WeakSet(resident)
        self._offloaded: dict[weakref.ref[UntypedStorage], weakref.ref[_OffloadedStorage]] = {}
        self._in_flight: deque[weakref.ref[_OffloadedStorage]] = deque()
        self._last_constant: tuple[Any, weakref.ref[_OffloadedStorage]] | None = None
        self.devices: set[torch.device] = set()

    @disable_tracing  # otherwise, eager operators between compiled graphs would have it compiled
    def pack(self, tensor: Tensor) -> SavedTensor:
        self.devices.add(tensor.device)
        self._keep_rrelu_noise(tensor)
        pool = self._offloader._get_pool(tensor.device)
        if pool is None or not self._can_offload(tensor):
            return SavedTensor(tensor)
        predecessors = list(self._in_flight)
        key = weakref.ref(tensor.untyped_storage())
        offloaded = self._offloaded[key]() if key in self._offloaded else None
        if offloaded is None or not offloaded.is_current_for(tensor):
            offloaded = _OffloadedStorage(tensor, pool)
            self._offloaded[key] = weakref.ref(offloaded)
            self._in_flight.append(self._offloaded[key])
            self._offloader.offloaded_bytes += tensor.untyped_storage().nbytes()
            if not tensor.requires_grad:
                self._last_constant = (
                    (get_autograd_sequence_number(), tensor.shape),
                    self._offloaded[key],
                )
        if len(self._in_flight) > self._offloader.window and (
            oldest := self._in_flight.popleft()()
        ):
            oldest.release_device_memory()
        return _OffloadedTensor(tensor, offloaded, predecessors)

    def _keep_rrelu_noise(self, tensor: Tensor) -> None:
        """Keep the slopes of RReLU on the device, because it saves them before it samples them.

        It is recognized as one operator that saves a tensor without `requires_grad`, and then a
        tensor of the same shape with it.
        """
        constant, self._last_constant = self._last_constant, None
        if constant and tensor.requires_grad and not tensor.is_nested:
            signature, reference = constant
            if signature == (get_autograd_sequence_number(), tensor.shape) and (
                offloaded := reference()
            ):
                offloaded.prefetch()

    def _can_offload(self, tensor: Tensor) -> bool:
        # Only a plain dense tensor can be rebuilt from its bytes, its shape and its strides.
        is_special = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
        if type(tensor) is not Tensor or tensor.layout != torch.strided or is_special:
            return False
        storage = tensor.untyped_storage()
        is_large = storage.nbytes() >= max(1, self._offloader.offload_threshold_mb * 2**20)
        # For a small view, such as a batch of a dataset on the device, the owner keeps the storage
        # alive, so offloading it would free nothing.
        is_small_view = (
            not tensor.requires_grad
            and storage.nbytes() >= MAX_STORAGE_TO_VIEW_RATIO * tensor.nbytes
        )
        return is_large and not (is_small_view or is_parameter(tensor) or storage in self._resident)
