"""The inputs that all parameter batches of a step share, and their transfer to the device."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from nexus.kernels import KernelDispatcher

# Inductor copies an input whose address is not a multiple of this many bytes.
ALIGNMENT = 16


class Uploader:
    """Copies host values to a device without synchronizing.

    Every copy has its own pinned source, which torch's allocator reuses only after the copy has
    run, and its own destination. So the host may run any number of steps ahead of the device.
    """

    launches_kernels = True  # False while a step only computes its coefficients

    def upload_scalars(
        self, values: Sequence[float], dtype: torch.dtype, device: torch.device
    ) -> Sequence[Tensor]:
        """Return `values` as 0-d tensors, which one copy fills."""
        stride = ALIGNMENT // dtype.itemsize
        padded = [value for value in values for _ in range(stride)]
        host = torch.tensor(padded, dtype=dtype, device="cpu")
        return self._copy_coefficients(host, device)[::stride].unbind()

    def upload_table(self, values: Sequence[int], device: torch.device) -> Tensor:
        """Return addresses or sizes as an int64 tensor."""
        return self._copy_tensor(torch.frombuffer(array("q", values), dtype=torch.int64), device)

    def _copy_coefficients(self, host: Tensor, device: torch.device) -> Tensor:
        return self._copy_tensor(host, device)

    def _copy_tensor(self, host: Tensor, device: torch.device) -> Tensor:
        if device.type == "cuda":
            return host.pin_memory().to(device, non_blocking=True)
        return host.to(device)


@dataclass
class StepContext:
    """The code path of the current step, and the factor on its gradients."""

    dispatcher: KernelDispatcher
    uploader: Uploader = field(default_factory=Uploader)
    grad_scale: Tensor | None = None
