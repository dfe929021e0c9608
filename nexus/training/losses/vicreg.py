"""VICReg: variance, invariance and covariance regularization of two views' features.

With C the unbiased covariance matrix of one view's D features:

    invariance = mean (a - b)^2
    variance   = mean_d relu(1 - sqrt(C[d, d] + eps)), averaged over the two views
    covariance = sum_{d != e} C[d, e]^2 / D, summed over the two views

D often exceeds the batch size. In that case the D x D matrix is never materialized, because X (Xᵀ
X) = (X Xᵀ) X. Bardes et al. 2022, arXiv 2105.04906.
"""

import math
from collections.abc import Sequence

import torch.distributed as dist
from torch import Tensor

from nexus.training.losses._base import Gradients, PairBatch, PairedLoss
from nexus.training.losses._tiled_similarity import accumulate_matmul


class VICRegLoss(PairedLoss):
    """Match two views' features, while keeping each feature's variance up and decorrelating them.

    It is computed in at least fp32, because the square of a covariance above 256 overflows fp16.

    Args:
        invariance_weight: The weight of the mean squared error between the views.
        variance_weight: The weight of the hinge loss on each feature's standard deviation.
        covariance_weight: The weight of the squared off-diagonal covariances.
        eps: The constant that is added to the variance before the square root.
        group: The process group whose ranks together hold the batch. None uses only this rank.
    """

    min_batch_size = 2

    def __init__(
        self,
        invariance_weight: float = 25.0,
        variance_weight: float = 25.0,
        covariance_weight: float = 1.0,
        *,
        eps: float = 1e-4,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(group)
        self.invariance_weight = invariance_weight
        self.variance_weight = variance_weight
        self.covariance_weight = covariance_weight
        self.eps = eps
        for name in ("invariance_weight", "variance_weight", "covariance_weight"):
            if not 0 <= (weight := getattr(self, name)) < math.inf:
                raise ValueError(f"{name} must be finite and not negative, not {weight}")
        if not 0 < eps < math.inf:
            raise ValueError(f"eps must be positive and finite, not {eps}")

    def _compute_loss_and_gradients(
        self, batch: PairBatch, *scalars: Tensor
    ) -> tuple[Tensor, Gradients, list[Tensor]]:
        a, b = batch.a.to(batch.dtype), batch.b.to(batch.dtype)
        a_loss, a_grad = self._compute_regularizers(a, batch)
        b_loss, b_grad = self._compute_regularizers(b, batch)
        difference = a - b
        weight = self.invariance_weight / (batch.size * a.shape[1])
        a_grad.add_(difference, alpha=2 * weight)
        b_grad.sub_(difference, alpha=2 * weight)
        return weight * difference.square_().sum() + a_loss + b_loss, [a_grad, b_grad], []

    def _compute_regularizers(self, view: Tensor, batch: PairBatch) -> tuple[Tensor, Tensor]:
        """Return one view's local variance and covariance terms, and their gradient."""
        ring, width, degrees_of_freedom = batch.ring, view.shape[1], batch.size - 1
        centered = (view - ring.all_reduce_(view.sum(0)) / batch.size).contiguous()
        squares = ring.all_reduce_(centered.square().sum(0))
        std = (squares / degrees_of_freedom + self.eps).sqrt()
        hinge_weight = self.variance_weight / (2 * width)
        hinge = hinge_weight * (1 - std).relu().sum() / ring.size

        covariance_grad = _multiply_by_off_diagonal_gram(centered, squares, batch)
        covariance_grad.mul_(self.covariance_weight / (width * degrees_of_freedom**2))
        loss = hinge + (centered * covariance_grad).sum()
        # Both gradients sum to zero over the batch, so centering passes them on unchanged.
        hinge_grad = (std < 1) / std * (-hinge_weight / degrees_of_freedom)
        return loss, covariance_grad.mul_(4).addcmul_(centered, hinge_grad)


def _multiply_by_off_diagonal_gram(x: Tensor, squares: Tensor, batch: PairBatch) -> Tensor:
    """Return x @ (Xᵀ X without its diagonal `squares`), where X concatenates x of all ranks."""
    if batch.size >= x.shape[1]:
        return x @ batch.ring.all_reduce_(x.T @ x).fill_diagonal_(0)
    result = x * -squares

    def visit(block: Sequence[Tensor], is_local: bool) -> None:
        accumulate_matmul(result, x @ block[0].T, block[0])

    batch.ring.circulate_blocks(batch.row_counts, [x], visit)
    return result
