"""SOAP's linear algebra. Axis 0 is the batch axis, and bases are keyed by the axis they rotate."""

import torch
from torch import Tensor

from nexus.kernels import SymmetricMatmul, batched_matmul


def rotate_to_bases(tensors: Tensor, bases: dict[int, Tensor]) -> Tensor:
    """Project each tensor onto the columns of its bases, one axis at a time."""
    for axis, basis in bases.items():
        batch_size, length = len(tensors), tensors.shape[axis]
        if axis == 1:
            tensors = batched_matmul(basis.mT, tensors.reshape(batch_size, length, -1)).view(
                tensors.shape
            )
        else:
            moved = tensors.movedim(axis, -1)
            rotated = batched_matmul(moved.reshape(batch_size, -1, length), basis)
            tensors = rotated.view(moved.shape).movedim(-1, axis)
    return tensors


def rotate_from_bases(tensors: Tensor, bases: dict[int, Tensor]) -> Tensor:
    return rotate_to_bases(tensors, {axis: basis.mT for axis, basis in bases.items()})


def update_factor(
    factor: Tensor, grads: Tensor, axis: int, beta: float, matmul: SymmetricMatmul
) -> None:
    """Update the moving average of the gradients' Gram matrix along `axis`."""
    rows = grads.movedim(axis, 1).flatten(2)
    if rows.dtype == factor.dtype:
        factor.copy_(matmul(rows, rows.mT, factor, beta, 1 - beta))
    else:
        factor.lerp_(matmul(rows, rows.mT).to(factor.dtype), 1 - beta)


def compute_eigenbasis(factor: Tensor) -> Tensor:
    """Return the eigenvectors as columns, in descending order of eigenvalue."""
    # eigh would raise on NaN, and on one rank only. The NaN stays in the factor and surfaces later.
    # In fp32, eigh also fails to converge with many zero rows, such as those of unseen tokens.
    vectors: Tensor = torch.linalg.eigh(
        _normalize_factor(factor).nan_to_num_().double()
    ).eigenvectors
    return vectors.flip(-1).to(factor.dtype)


def run_power_iteration(factor: Tensor, basis: Tensor) -> tuple[Tensor, Tensor]:
    """Return the basis after one power iteration, and the previous index of each column."""
    projected = batched_matmul(_normalize_factor(factor), basis)
    order = (projected * basis).sum(1).argsort(dim=1, descending=True, stable=True)
    return torch.linalg.qr(permute_axis(projected, 2, order)).Q, order


def permute_axis(tensors: Tensor, axis: int, order: Tensor) -> Tensor:
    """Reorder `axis` of each tensor by the corresponding row of `order`."""
    shape = [1] * tensors.ndim
    shape[0], shape[axis] = order.shape
    return tensors.gather(axis, order.view(shape).expand_as(tensors))


def _normalize_factor(factor: Tensor) -> Tensor:
    # Scaling preserves the eigenvectors, and keeps a tiny factor from underflowing in the solver.
    largest = factor.diagonal(dim1=1, dim2=2).amax(1)
    return factor / largest.clamp(min=torch.finfo(factor.dtype).tiny)[:, None, None]
