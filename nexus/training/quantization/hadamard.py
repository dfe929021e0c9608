"""A Hadamard transform over groups of 64 tokens, which spreads outliers before quantization.

An outlier would otherwise flush the other values of its block to zero. The transform is orthogonal,
so applying it to both operands of the weight gradient along the token axis changes only the
rounding error. Tseng et al. 2025, arXiv 2502.20586.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_LOG2_SIZE = 6
_SIZE = 1 << _LOG2_SIZE  # an even power of two, so that every entry is exactly +-1/8


def apply_hadamard_transform(matrix: Tensor) -> Tensor:
    """Transform each group of 64 rows, padding the last group with zero rows."""
    if padding := -len(matrix) % _SIZE:
        matrix = F.pad(matrix, (0, 0, 0, padding))
    groups = matrix.unflatten(0, (len(matrix) // _SIZE, _SIZE))
    return torch.matmul(_build_hadamard_matrix(matrix.device).to(matrix.dtype), groups).flatten(
        0, 1
    )


def _build_hadamard_matrix(device: torch.device) -> Tensor:
    indices = torch.arange(_SIZE, device=device)
    bits = ((indices[:, None] >> indices[:_LOG2_SIZE]) & 1).float()
    # A plain Hadamard matrix concentrates the mean of the tokens in one outlier. These sign flips,
    # a bent function, spread a constant input evenly too.
    sign_flips = (bits[:, : _LOG2_SIZE // 2] * bits[:, _LOG2_SIZE // 2 :]).sum(1)
    return torch.where((bits @ bits.T + sign_flips) % 2 == 0, _SIZE**-0.5, -(_SIZE**-0.5))
