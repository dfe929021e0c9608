"""A gradient scaler that counts skipped updates and warns when the loss scale collapses.

Loss scaling multiplies the loss so that fp16 gradients do not underflow. When they overflow, the
scaler skips the update and halves the scale. If the cause is a NaN, no scale helps: every update is
skipped, and the run continues without learning.
"""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from nexus._torch import get_overflow_flags
from nexus.training._utils.host_copy import HostCopy


class LossScaleCollapseWarning(RuntimeWarning):
    """Warns that updates are skipped at a loss scale too low to be the cause.

    To stop a run on it, call `warnings.simplefilter("error", LossScaleCollapseWarning)`.
    """


class GradScaler(torch.amp.GradScaler):
    """A `torch.amp.GradScaler` that counts skipped updates and warns when its scale collapses.

    Args:
        *args: The positional arguments of `torch.amp.GradScaler`.
        collapse_below: The scale below which a skipped update issues a `LossScaleCollapseWarning`.
        **kwargs: The keyword arguments of `torch.amp.GradScaler`.

    Attributes:
        skipped_steps: The total number of skipped updates.
        skipped_in_a_row: The number of consecutive skipped updates up to the latest step.
    """

    def __init__(self, *args: Any, collapse_below: float = 1.0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.collapse_below = collapse_below
        self.skipped_steps = 0
        self.skipped_in_a_row = 0
        self._flag_copies: dict[Tensor, HostCopy] = {}

    @property
    def collapsed(self) -> bool:
        """Whether the latest update was skipped and the scale is below `collapse_below`."""
        return self.skipped_in_a_row > 0 and self.get_scale() < self.collapse_below

    def unscale_(self, optimizer: Optimizer) -> None:
        """Unscale the gradients, and start copying the overflow flag to the host.

        Args:
            optimizer: The optimizer whose gradients are unscaled in place.
        """
        super().unscale_(optimizer)
        if self.is_enabled():
            self._flag_copies = {flag: HostCopy(flag) for flag in get_overflow_flags(self)}

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Update the scale and the skip counters. It waits for the overflow check on a GPU.

        Args:
            new_scale: If given, the scale to set. The counters then stay unchanged.
        """
        copies, self._flag_copies = self._flag_copies, {}
        if not self.is_enabled() or new_scale is not None:
            super().update(new_scale)
            return
        flags, was_collapsed = get_overflow_flags(self), self.collapsed
        skipped = any((copies.get(flag) or HostCopy(flag)).tolist() for flag in flags)
        super().update()
        self.skipped_steps += skipped
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if skipped else 0
        if self.collapsed and not was_collapsed:
            warnings.warn(
                f"The loss scale has collapsed to {self.get_scale():.3g}, with "
                f"{self.skipped_in_a_row} consecutive updates skipped. The gradients are not "
                "finite even unscaled: look for a NaN in the data or an activation above 65504, "
                "lower the learning rate, or train in bf16.",
                LossScaleCollapseWarning,
                stacklevel=2,
            )

    def state_dict(self) -> dict[str, Any]:
        """Return torch's scaler state with the skip counters added."""
        state = super().state_dict()
        counts = {"skipped_steps": self.skipped_steps, "skipped_in_a_row": self.skipped_in_a_row}
        return state | counts if self.is_enabled() else state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the scale and the skip counters.

        Args:
            state_dict: The state of this class or of `torch.amp.GradScaler`.
        """
        super().load_state_dict(state_dict)
        self.skipped_steps = state_dict.get("skipped_steps", 0)
        self.skipped_in_a_row = state_dict.get("skipped_in_a_row", 0)


def update_loss_scale(scaler: torch.amp.GradScaler) -> bool:
    """Call `scaler.update`, and return False if the step's update was skipped."""
    if isinstance(scaler, GradScaler):
        scaler.update()
        return not scaler.skipped_in_a_row
    scale = scaler.get_scale()
    scaler.update()
    return 0 < scale <= scaler.get_scale()  # the scale drops only on a skipped update
