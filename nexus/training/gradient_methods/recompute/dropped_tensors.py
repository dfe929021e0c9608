"""Drops the tensors that autograd saves during one call, and recomputes them on demand.

The method is that of torch's non-reentrant checkpoint: saved-tensor hooks leave a placeholder in
the graph, and the first one that the backward pass reads reruns the function to fill them all.
torch compares only metadata. These hooks also compare values and detect in-place mutations.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import CheckpointError

from nexus._torch import disable_tracing, skip_tracing
from nexus.training.gradient_methods.recompute.mismatch import describe_mismatch
from nexus.training.gradient_methods.recompute.verification import RecomputeVerifier
from nexus.training.gradient_methods.storage import SavedTensor, is_parameter


class _Placeholder:
    """Replaces a saved tensor. The graph owns it, and frees it with its node."""

    saved: SavedTensor | None = None


class _EarlyStop(Exception):  # noqa: N818 (not an error)
    """Ends a recomputation at the last tensor that the forward pass saved."""


class DroppedTensors:
    """The saved tensors of one call. `recompute` must save the same tensors in the same order."""

    def __init__(self, recompute: Callable[[], None], verifier: RecomputeVerifier) -> None:
        self._recompute, self._verifier = recompute, verifier
        self._placeholders: list[weakref.ref[_Placeholder]] = []

    @contextmanager
    def intercept(self) -> Iterator[None]:
        """Drop the tensors that are saved inside the context, which runs the forward pass."""
        try:
            with saved_tensors_hooks(self._pack, self._unpack):
                yield
            self._verifier.fingerprint_pending()
        finally:
            self._verifier.discard_pending()

    @skip_tracing
    def _pack(self, tensor: Tensor) -> _Placeholder | SavedTensor:
        placeholder = _Placeholder()
        self._placeholders.append(weakref.ref(placeholder))
        if is_parameter(tensor):  # dropping it would free nothing
            return SavedTensor(tensor, detach=False)
        self._verifier.record(len(self._placeholders) - 1, tensor)
        return placeholder

    def _unpack(self, placeholder: _Placeholder | SavedTensor) -> Tensor:
        if isinstance(placeholder, SavedTensor):
            return placeholder.unpack()
        if placeholder.saved is None:
            self._fill_placeholders()
        saved, placeholder.saved = placeholder.saved, None  # a retained graph must not keep it
        assert saved is not None
        return saved.unpack()

    @disable_tracing
    def _fill_placeholders(self) -> None:
        self._verifier.fingerprint_pending()  # the function may run a backward pass itself
        expected_count = len(self._placeholders)
        tensors: list[Tensor] = []
        saved: list[SavedTensor] = []

        # The recomputation's graph holds only indices, so its tensors need no `detach`.
        @skip_tracing
        def pack(tensor: Tensor) -> int:
            if len(tensors) < expected_count:  # the function may catch the first `_EarlyStop`
                tensors.append(tensor)
                saved.append(SavedTensor(tensor, detach=False))
            if len(tensors) == expected_count:
                raise _EarlyStop
            return len(tensors) - 1

        try:
            hooks = saved_tensors_hooks(pack, tensors.__getitem__)
            with suppress(_EarlyStop), hooks, torch.enable_grad():
                self._recompute()
            if len(tensors) < expected_count:
                difference = f"saved {len(tensors)} tensors, not {expected_count}"
                raise CheckpointError(describe_mismatch(self._verifier.name, difference))
            self._verifier.verify(tensors)
            for reference, saved_tensor in zip(self._placeholders, saved, strict=True):
                if placeholder := reference():
                    placeholder.saved = saved_tensor
        finally:  # that graph references both lists through its hooks
            tensors.clear()
            saved.clear()
