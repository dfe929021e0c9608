"""Newton-Schulz orthogonalization, which moves singular values towards 1 using only matmuls.

One iteration is X <- P X, with P = a + b R + c R² and the Gram matrix R = X Xᵀ. The next Gram
matrix is P R P, so consecutive iterations on a wide matrix can work on the small R alone, and
multiply X only at the end. Rounding errors give R small negative eigenvalues, which grow twelvefold
per iteration. fp32 tolerates five iterations; in fp16, R is recomputed from X after the second.
"""

import torch
from torch import Tensor

from nexus.kernels import SymmetricMatmul, batched_matmul

# Tuned for fast growth, not convergence: five iterations give singular values of about 0.7 to 1.2.
A, B, C = 3.4445, -4.7750, 2.0315


def orthogonalize_matrices(
    matrices: Tensor,
    steps: int = 5,
    dtype: torch.dtype | None = None,
    matmul: SymmetricMatmul = batched_matmul,
) -> Tensor:
    """Approximately orthogonalize a batch of matrices, with matmuls and a result in `dtype`.

    `matrices` may be overwritten.
    """
    _, rows, columns = matrices.shape
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    x = matrices if dtype in (None, matrices.dtype) else torch.empty_like(matrices, dtype=dtype)
    torch.div(matrices, norms.clamp_(min=1e-7), out=x)  # normalizes and downcasts in one pass
    for length in _get_restart_intervals(steps, max(rows, columns) / min(rows, columns), x.dtype):
        gram = matmul(x.mT, x) if rows > columns else matmul(x, x.mT)
        multiplier, identity_coefficient = _iterate_on_gram(gram, length, matmul)
        left, right = (x, multiplier.mT) if rows > columns else (multiplier, x)
        x = batched_matmul(left, right, x if identity_coefficient else None, identity_coefficient)
    return x


def _get_restart_intervals(steps: int, aspect_ratio: float, dtype: torch.dtype) -> list[int]:
    # Iterating on the Gram matrix saves nothing for near-square matrices, and adds error in bf16.
    if aspect_ratio < 1.5 or dtype == torch.bfloat16:
        return [1] * steps
    first, later = (2, 3) if dtype == torch.float16 else (5, 5)
    return [min(steps, first)] + [min(steps - done, later) for done in range(first, steps, later)]


def _iterate_on_gram(gram: Tensor, length: int, matmul: SymmetricMatmul) -> tuple[Tensor, float]:
    """Return M and k such that k I + M is the product of the next `length` factors P = a I + Z.

    All factors are polynomials in R, so they commute and their products are symmetric. Where
    possible, the term a is added in the matmul's accumulator: in 16 bits it would round away Z's
    diagonal.
    """
    z = matmul(gram, gram, gram, B, C)
    if length == 1:
        return z, A
    total = z.clone()
    total.diagonal(dim1=1, dim2=2).add_(A)
    for _ in range(length - 1):
        gram = matmul(gram, z, gram, A)
        gram = matmul(z, gram, gram, A)
        z = matmul(gram, gram, gram, B, C)
        total = matmul(z, total, total, A)
    return total, 0.0
