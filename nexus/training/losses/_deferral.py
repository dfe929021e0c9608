"""The state of one forward pass with deferred logits, and the contexts that forbid deferring."""

import inspect
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from nexus._torch import assert_on_device, get_saved_tensor_hooks, is_in_function_transform
from nexus.training._utils.host_copy import HostCopy
from nexus.training.losses._torch import is_in_forward_ad

CHECKPOINTED_HEAD = "the head is in a checkpointed block"
_CHECKPOINT_MODULES = (  # which define the pack hooks that drop saved tensors
    "torch.utils.checkpoint",
    "nexus.training.gradient_methods.recompute.dropped_tensors",
)
_LIBRARY_PACKAGES = ("nexus.", "torch.autograd.", "torch.distributed.", "torch.utils.")


@dataclass
class Deferral:
    """The state that the deferred logits of one forward pass share."""

    copies_weights: bool = False  # FSDP2 may free them before the loss is computed
    label_count: HostCopy | None = None  # an upper bound on the number of scored tokens
    verifies_bound: bool = False  # whether to wait for the device to check that bound
    is_bound_valid: bool | None = None  # the result of that check
    is_grad_enabled: bool = field(default_factory=torch.is_grad_enabled)
    is_deferred: bool = False
    is_fused: bool = False
    refusal: str | None = None  # why the head was not deferred
    reader: str | None = None  # the first operator that needed the real logits
    has_run_backward: bool = False

    @property
    def can_defer(self) -> bool:
        # A custom autograd function disables gradients, and its backward pass must not be bypassed.
        return (
            self.reader is None
            and torch.is_grad_enabled() == self.is_grad_enabled
            and describe_unsupported_context() is None
        )

    def get_max_scored(self, loss_mask: Tensor) -> int | None:
        """Return the bound that was copied before the forward pass, if there is a valid one."""
        if self.label_count is None or self.is_bound_valid is False:
            return None
        count: int = self.label_count.tolist()
        if count >= len(loss_mask):
            return count
        is_valid = loss_mask.sum() <= count
        if self.verifies_bound:  # a model may score other targets than its labels
            self.is_bound_valid = bool(is_valid)
            return count if self.is_bound_valid else None
        assert_on_device(
            is_valid,
            "the model scores more tokens than the batch has labels. Set fused_loss=False.",
        )
        return count

    def record_backward(self, _: Tensor | None) -> None:
        """Note that an update may follow. Fused optimizers increment no version counter."""
        self.has_run_backward = True


def describe_unsupported_context() -> str | None:
    """Return why logits cannot be deferred under the current autograd state, or None."""
    if is_in_function_transform() or is_in_forward_ad():
        return "the loss runs under torch.func or forward-mode AD"
    # Recomputation runs without deferral, and must save the same tensors as the forward pass.
    hooks = get_saved_tensor_hooks()
    if hooks and _get_module_name(inspect.unwrap(hooks[0])) in _CHECKPOINT_MODULES:
        return CHECKPOINTED_HEAD
    return None


def is_library_hook(hook: Any) -> bool:
    """Return whether `hook` is one of torch's or of Nexus's, which accept deferred logits."""
    return _get_module_name(hook).startswith(_LIBRARY_PACKAGES)


def _get_module_name(function: Any) -> str:
    return getattr(getattr(function, "func", function), "__module__", None) or ""
