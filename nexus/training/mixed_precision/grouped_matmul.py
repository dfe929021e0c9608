"""An autocast rule for the grouped matmuls that run a mixture of experts.

torch has none, so experts with fp32 master weights would multiply in fp32 under bf16 autocast.
The rule is registered with the dispatcher, like those of `mm` and `bmm`. It therefore covers any
model, and holds under recomputation and `torch.compile`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nexus._torch import OpOverload, get_grouped_matmul_ops, register_autocast_kernel

_ALIGNMENT = 8  # 16-bit elements: the kernel needs strides that are multiples of 16 bytes


def register_grouped_matmul_autocast() -> None:
    """Make grouped matmuls follow `torch.autocast` in this process. Repeated calls do nothing."""
    for name, op in get_grouped_matmul_ops().items():
        if not name.endswith("_backward"):
            for device_type in ("cpu", "cuda"):
                register_autocast_kernel(op.default, device_type, _multiply_downcast)


def _multiply_downcast(
    op: OpOverload, left: Tensor, right: Tensor, *args: Any, **kwargs: Any
) -> Any:
    device_type, column_count = left.device.type, right.shape[-1]
    dtype = torch.get_autocast_dtype(device_type)
    with torch.autocast(device_type, enabled=False):
        if left.dtype == torch.float64:
            return op(left, right, *args, **kwargs)
        left, right = left.to(dtype), right.to(dtype)
        inner_padding, column_padding = -left.shape[-1] % _ALIGNMENT, -column_count % _ALIGNMENT
        if right.ndim == 2 or not (inner_padding or column_padding):
            return op(left, right, *args, **kwargs)
        # Sizes that are aligned in fp32 need not be in 16 bits.
        left = F.pad(left, (0, inner_padding))
        right = F.pad(right, (0, column_padding, 0, inner_padding))
        return op(left, right, *args, **kwargs)[..., :column_count].contiguous()
