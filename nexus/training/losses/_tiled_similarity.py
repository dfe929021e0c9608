"""Computes the matrix of scaled cosine similarities one tile at a time, without materializing it.

A rank computes the rows for its local `a`, and receives the columns through the ring. A loss
supplies its gradient with respect to each tile of logits, and two more matmuls turn that into the
gradients of the features.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from nexus.training._utils.device_profile import get_device_profile
from nexus.training.losses._base import Gradients, PairBatch

# Most logit gradients are near 1 / batch size, where fp16 underflows. None exceeds 2.
_FP16_GRAD_SCALE = 2.0**14


class LogitTile(NamedTuple):
    logits: Tensor  # may be overwritten
    rows: slice  # indexes this rank's pairs
    columns: slice  # indexes the pairs of the received block
    has_positives: bool  # whether the diagonal holds positive pairs


class TiledSimilarities:
    """The logits `scale * cos(a[i], b[j])`, for this rank's i and every rank's j."""

    def __init__(self, batch: PairBatch, scale: Tensor, tile_size: int | None) -> None:
        self._batch = batch
        self._circulate = partial(batch.ring.circulate_blocks, batch.row_counts)
        self._scale = scale
        self._tile_size = tile_size or get_device_profile(batch.a.device).tile_size
        # The losses are symmetric, and only the columns' gradient can be skipped.
        self._is_swapped = batch.b_requires_grad and not batch.a_requires_grad
        self._columns_require_grad = batch.a_requires_grad and batch.b_requires_grad
        a, b = (batch.b, batch.a) if self._is_swapped else (batch.a, batch.b)
        self._a, self._a_norms = _normalize_rows(a, batch)
        self._b, self._b_norms = _normalize_rows(b, batch)

    def visit_tiles(self, callback: Callable[[LogitTile], None]) -> None:
        def visit_block(block: Sequence[Tensor], is_local: bool) -> None:
            for tile in self._iter_tiles(block[0], is_local):
                callback(tile)

        self._circulate([self._b], visit_block)

    def compute_logsumexp2(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the base-2 logsumexp of the local pairs' rows and columns, and their logits."""
        row_lse = self._a_norms.new_full([len(self._a)], -torch.inf)
        positives = torch.empty_like(row_lse)

        def visit_block(block: Sequence[Tensor], is_local: bool) -> Tensor:
            column_lse = row_lse.new_full([len(block[0])], -torch.inf)
            for logits, rows, columns, has_positives in self._iter_tiles(block[0], is_local):
                row_lse[rows] = row_lse[rows].logaddexp2(_compute_logsumexp2(logits, 1))
                column_lse[columns] = column_lse[columns].logaddexp2(_compute_logsumexp2(logits, 0))
                if has_positives:
                    positives[rows] = logits.diagonal()
            return column_lse

        column_lse = self._circulate([self._b], visit_block, torch.logaddexp2)
        assert column_lse is not None
        return row_lse, column_lse, positives

    def compute_gradients(
        self, compute_logit_grad: Callable[..., Tensor], weight: float, *per_column: Tensor
    ) -> tuple[Gradients, Tensor]:
        """Return the gradients of a and b, and this rank's term of the gradient of log(scale).

        The gradient with respect to a tile of logits is `weight * compute_logit_grad(tile, ...)`.
        Tensors in `per_column` are sent along with b, and `compute_logit_grad` receives their
        values for the tile's columns.
        """
        dtype, is_low_precision = self._batch.dtype, self._batch.low_precision
        grad_scale = _FP16_GRAD_SCALE if is_low_precision else 1.0
        a_grad = torch.zeros_like(self._a, dtype=dtype)

        def visit_block(block: Sequence[Tensor], is_local: bool) -> Tensor | None:
            b, *extras = block
            b_grad = torch.zeros_like(b, dtype=dtype) if self._columns_require_grad else None
            for tile in self._iter_tiles(b, is_local):
                logit_grad = compute_logit_grad(tile, *(extra[tile.columns] for extra in extras))
                if is_low_precision:
                    logit_grad = logit_grad.mul_(grad_scale).half()
                accumulate_matmul(a_grad[tile.rows], logit_grad, b[tile.columns])
                if b_grad is not None:
                    accumulate_matmul(b_grad[tile.columns], logit_grad.T, self._a[tile.rows])
            return b_grad

        b_grad = self._circulate([self._b, *per_column], visit_block)
        factor = self._scale * (weight / grad_scale)
        # Scaling all rows of a is equivalent to changing the scale.
        log_scale_grad = self._backward_normalize_(a_grad, self._a, factor / self._a_norms) * factor
        if b_grad is not None:
            self._backward_normalize_(b_grad, self._b, factor / self._b_norms)
        return (b_grad, a_grad) if self._is_swapped else (a_grad, b_grad), log_scale_grad

    def _iter_tiles(self, b: Tensor, is_local: bool) -> Iterator[LogitTile]:
        for rows in self._get_tile_slices(len(self._a)):
            for columns in self._get_tile_slices(len(b)):
                logits = _matmul_with_fp32_output(self._a[rows], b[columns].T).mul_(self._scale)
                yield LogitTile(logits, rows, columns, is_local and rows == columns)

    def _get_tile_slices(self, length: int) -> list[slice]:
        """Return slices of nearly equal length, because a thin last tile makes a slow matmul."""
        count = -(-length // self._tile_size)
        return [slice(length * i // count, length * (i + 1) // count) for i in range(count)]

    def _backward_normalize_(self, grad: Tensor, unit_vectors: Tensor, factors: Tensor) -> Tensor:
        """Backpropagate through row normalization in place. Return the summed radial components."""
        radial = torch.empty_like(factors)
        for rows in self._get_tile_slices(len(grad)):
            radial[rows] = (grad[rows] * unit_vectors[rows]).sum(1, keepdim=True)
            grad[rows].addcmul_(radial[rows], unit_vectors[rows], value=-1).mul_(factors[rows])
        return radial.sum()


def clamped_exp2_(exponents: Tensor) -> Tensor:
    """Compute exp2 in place, clamped at 1e-24, since subnormal numbers are slow on a CPU."""
    return exponents.clamp_(min=-80).exp2_()


def _compute_logsumexp2(logits: Tensor, dim: int) -> Tensor:
    maximum = logits.amax(dim)
    return clamped_exp2_(logits - maximum.unsqueeze(dim)).sum(dim).log2_().add_(maximum)


def _normalize_rows(features: Tensor, batch: PairBatch) -> tuple[Tensor, Tensor]:
    norms = torch.linalg.vector_norm(features, dim=1, keepdim=True, dtype=batch.dtype)
    # A zero row has no direction, and dividing by a small epsilon would give it a huge gradient.
    norms.masked_fill_(norms == 0, 1)
    # Unit vectors need little range, so bf16 runs use fp16 too: it has three more mantissa bits.
    dtype = torch.float16 if batch.low_precision else batch.dtype
    return torch.div(features, norms, out=features.new_empty(features.shape, dtype=dtype)), norms


def _matmul_with_fp32_output(left: Tensor, right: Tensor) -> Tensor:
    """Multiply without rounding to 16 bits, an error that the scale would magnify up to 100x."""
    if left.dtype != torch.float16:
        return left @ right
    if left.is_cuda:
        return torch.mm(left, right, out_dtype=torch.float32)
    return left.float() @ right.float()


def accumulate_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        torch.addmm(total, left, right, out=total)  # FlopCounterMode does not count addmm_
    else:
        total.add_(_matmul_with_fp32_output(left, right))
