"""Fast 16-bit training on a CPU that has no 16-bit matmul instructions."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor

from nexus_bench.harness._torch import override_kernels


def emulate_16_bit_matmul() -> AbstractContextManager[None]:
    """Compute 16-bit CPU matmuls with the fp32 kernel, and round the result once.

    This matches the arithmetic of 16-bit matmul hardware, and of torch's own fallback, which is ten
    times slower.
    """
    return override_kernels({torch.ops.aten.mm.default: _multiply_in_fp32}, "CPU")


def _multiply_in_fp32(left: Tensor, right: Tensor) -> Tensor:
    compute_dtype = torch.promote_types(left.dtype, torch.float32)
    output = left.new_empty(len(left), right.shape[1], dtype=compute_dtype)
    return torch.mm(left.to(compute_dtype), right.to(compute_dtype), out=output).to(left.dtype)
