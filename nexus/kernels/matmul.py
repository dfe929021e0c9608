"""Batched matmuls, and a variant that skips almost half of the FLOPs if the result is symmetric.

The Gram matrix X Xᵀ is symmetric, and so is the product of two polynomials of one symmetric matrix.
Such matmuls are most of the FLOPs in Muon and a third of those in SOAP.
"""

from typing import Any, Protocol

import torch
from torch import Tensor

from nexus.kernels.backends import register_kernel

# Narrower panels skip more of the upper triangle, but reach less of the CPU's peak FLOP/s.
_PANEL_WIDTH = 128


class SymmetricMatmul(Protocol):
    """A `batched_matmul` whose caller guarantees that every result matrix is symmetric."""

    def __call__(
        self,
        left: Tensor,
        right: Tensor,
        addend: Tensor | None = None,
        beta: float = 1.0,
        alpha: float = 1.0,
        /,
    ) -> Tensor: ...


@register_kernel("symmetric_matmul", "torch")  # a GPU is fastest with one full matmul
def batched_matmul(
    left: Tensor,
    right: Tensor,
    addend: Tensor | None = None,
    beta: float = 1.0,
    alpha: float = 1.0,
    out: Tensor | None = None,
) -> Tensor:
    """Return `beta * addend + alpha * left @ right` for batches of matrices.

    Args:
        left: The left operands, of shape (batch, rows, inner).
        right: The right operands, of shape (batch, inner, columns).
        addend: An optional tensor of the result's shape.
        beta: The factor on `addend`.
        alpha: The factor on the matmul.
        out: An optional tensor to write the result to.
    """
    if out is None:
        out = left.new_empty(*left.shape[:2], right.shape[2])
    if addend is None:
        addend, beta = out, 0.0
    if len(left) == 1:
        # MKL's batched GEMM takes up to 2.5x as long on one tall matrix.
        torch.addmm(addend[0], left[0], right[0], beta=beta, alpha=alpha, out=out[0])
        return out
    return torch.baddbmm(addend, left, right, beta=beta, alpha=alpha, out=out)


@register_kernel("symmetric_matmul", "torch", "cpu")
def symmetric_matmul(
    left: Tensor, right: Tensor, addend: Tensor | None = None, beta: float = 1.0, alpha: float = 1.0
) -> Tensor:
    """Compute the lower triangle in column panels, and mirror it into the upper triangle."""
    batch_size, size, _ = left.shape
    if size < 3 * _PANEL_WIDTH:
        return batched_matmul(left, right, addend, beta, alpha)
    result = left.new_empty(batch_size, size, size)
    for start in range(0, size, _PANEL_WIDTH):
        end = start + _PANEL_WIDTH
        panel = result[:, start:, start:end]
        panel_addend = None if addend is None else addend[:, start:, start:end]
        batched_matmul(
            left[:, start:], right[:, :, start:end], panel_addend, beta, alpha, out=panel
        )
        result[:, start:end, end:] = result[:, end:, start:end].mT
    return result


@register_kernel("symmetric_matmul", "triton", "cuda")
def _launch_triton_symmetric_matmul(*arguments: Any) -> Tensor:
    from nexus.kernels.triton.symmetric_matmul import triton_symmetric_matmul  # Triton is optional

    return triton_symmetric_matmul(*arguments)
