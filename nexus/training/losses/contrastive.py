"""Contrastive losses, which maximize the similarity of (a[i], b[i]) relative to all other pairs.

With z[i, j] = cos(a[i], b[j]) / temperature on a batch of N pairs:

    InfoNCE = mean_i (logsumexp z[i, :] + logsumexp z[:, i]) / 2 - z[i, i]
    SigLIP  = sum_ij softplus(z[i, j] + bias, negated where i = j) / N

The gradient of a softmax depends on its row and column normalizers, so InfoNCE makes two passes
over the tiles of z. SigLIP scores each pair independently and makes one pass.
Radford et al. 2021, arXiv 2103.00020; Zhai et al. 2023, arXiv 2303.15343.
"""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from nexus.training.losses._base import Gradients, PairBatch, PairedLoss
from nexus.training.losses._tiled_similarity import LogitTile, TiledSimilarities, clamped_exp2_


class LearnableScalar(nn.Module):
    """A scalar that is parameterized as an offset from its initial value.

    Weight decay therefore pulls it to the initial value instead of zero, and 16-bit formats resolve
    its changes: near a bias of -10, the spacing of bf16 is 0.06.
    """

    def __init__(self, initial: float, learnable: bool) -> None:
        super().__init__()
        self.initial = initial
        # FSDP2 cannot shard a 0-d parameter.
        self.offset = nn.Parameter(torch.zeros(1)) if learnable else None

    def get_value(self, dtype: torch.dtype = torch.float32) -> Tensor:
        if self.offset is None:
            return torch.full((), self.initial, dtype=dtype)
        return self.offset.sum(dtype=dtype) + self.initial

    def extra_repr(self) -> str:
        return f"initial={self.initial:.4g}, learnable={self.offset is not None}"


class _ContrastiveLoss(PairedLoss):
    def __init__(
        self,
        temperature: float,
        learnable: bool,
        tile_size: int | None,
        group: dist.ProcessGroup | None,
    ) -> None:
        super().__init__(group)
        if not 0 < temperature < math.inf:
            raise ValueError(f"temperature must be positive and finite, not {temperature}")
        if tile_size is not None and not (isinstance(tile_size, int) and tile_size > 0):
            raise ValueError(f"tile_size must be a positive integer or None, not {tile_size}")
        self.log_scale = LearnableScalar(-math.log(temperature), learnable)
        self.tile_size = tile_size

    @property
    def temperature(self) -> Tensor:
        """The current temperature, detached from the autograd graph."""
        return self.log_scale.get_value().detach().neg().exp()


class InfoNCELoss(_ContrastiveLoss):
    """CLIP's loss: the mean of the a-to-b and the b-to-a cross-entropy over cosine similarities.

    Args:
        temperature: The initial temperature that divides the similarities.
        learnable: Whether the temperature is a parameter.
        tile_size: The maximum number of rows and columns of logits that are materialized at once.
            None uses 1,024 on a CPU and 4,096 on a GPU.
        group: The process group whose ranks together hold the batch. None uses only this rank.
    """

    def __init__(
        self,
        temperature: float = 0.07,
        *,
        learnable: bool = True,
        tile_size: int | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(temperature, learnable, tile_size, group)

    def _get_scalars(self, dtype: torch.dtype) -> Sequence[Tensor]:
        return [self.log_scale.get_value(dtype)]

    def _compute_loss_and_gradients(
        self, batch: PairBatch, *scalars: Tensor
    ) -> tuple[Tensor, Gradients, list[Tensor]]:
        (log_scale,) = scalars
        # Logits are in base 2, because exp2 is faster than exp. `weight` converts back to base e.
        similarities = TiledSimilarities(batch, log_scale.exp() / math.log(2), self.tile_size)
        row_lse, column_lse, positives = similarities.compute_logsumexp2()
        weight = math.log(2) / (2 * batch.size)
        loss = ((row_lse - positives) + (column_lse - positives)).sum() * weight
        if not batch.needs_grad:
            return loss, [], []

        def compute_logit_grad(tile: LogitTile, tile_column_lse: Tensor) -> Tensor:
            row_softmax = clamped_exp2_(tile.logits - row_lse[tile.rows, None])
            logit_grad = clamped_exp2_(tile.logits.sub_(tile_column_lse)).add_(row_softmax)
            if tile.has_positives:
                logit_grad.diagonal().sub_(2)
            return logit_grad

        feature_grads, log_scale_grad = similarities.compute_gradients(
            compute_logit_grad, weight, column_lse
        )
        return loss, feature_grads, [log_scale_grad]


class SigmoidContrastiveLoss(_ContrastiveLoss):
    """SigLIP's loss: binary cross-entropy on whether each of the N x N pairs is a positive pair.

    Args:
        temperature: The initial temperature that divides the cosine similarities.
        bias: The initial bias that is added to the logits.
        learnable: Whether the temperature and the bias are parameters.
        tile_size: The maximum number of rows and columns of logits that are materialized at once.
            None uses 1,024 on a CPU and 4,096 on a GPU.
        group: The process group whose ranks together hold the batch. None uses only this rank.
    """

    def __init__(
        self,
        temperature: float = 0.1,
        bias: float = -10.0,
        *,
        learnable: bool = True,
        tile_size: int | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(temperature, learnable, tile_size, group)
        if not math.isfinite(bias):
            raise ValueError(f"bias must be finite, not {bias}")
        self.logit_bias = LearnableScalar(bias, learnable)

    @property
    def bias(self) -> Tensor:
        """The current logit bias, detached from the autograd graph."""
        return self.logit_bias.get_value().detach()

    def _get_scalars(self, dtype: torch.dtype) -> Sequence[Tensor]:
        return [self.log_scale.get_value(dtype), self.logit_bias.get_value(dtype)]

    def _compute_loss_and_gradients(
        self, batch: PairBatch, *scalars: Tensor
    ) -> tuple[Tensor, Gradients, list[Tensor]]:
        log_scale, bias = scalars
        similarities = TiledSimilarities(batch, log_scale.exp(), self.tile_size)
        total, bias_grad = torch.zeros_like(bias), torch.zeros_like(bias)
        weight = 1 / batch.size

        def accumulate_loss(tile: LogitTile) -> None:
            tile.logits.add_(bias)
            _negate_positives(tile)
            total.add_(_sum_softplus(tile.logits))

        def compute_logit_grad(tile: LogitTile) -> Tensor:
            accumulate_loss(tile)
            tile.logits.sigmoid_()
            _negate_positives(tile)
            bias_grad.add_(tile.logits.sum())
            return tile.logits

        if not batch.needs_grad:
            similarities.visit_tiles(accumulate_loss)
            return total * weight, [], []
        feature_grads, log_scale_grad = similarities.compute_gradients(compute_logit_grad, weight)
        return total * weight, feature_grads, [log_scale_grad, bias_grad * weight]


def _sum_softplus(logits: Tensor) -> Tensor:
    """Return the sum of max(z, 0) + log(1 + e^-|z|), avoiding `log1p`, 10x slower on a CPU."""
    if not logits.is_cpu:
        return F.softplus(logits, threshold=40).sum()  # exact in fp64 too
    buffer = logits.relu()
    total = buffer.sum()
    negative_abs = torch.sub(logits, buffer, alpha=2, out=buffer)
    exponentials = clamped_exp2_(negative_abs.mul_(math.log2(math.e)))
    # Add back the rounding error of 1 + e^-|z|, since the logarithm's derivative at 1 is 1.
    rounding_error = exponentials.sum() - exponentials.add_(1).sub_(1).sum()
    return total + exponentials.add_(1).log_().sum() + rounding_error


def _negate_positives(tile: LogitTile) -> None:
    if tile.has_positives:
        tile.logits.diagonal().neg_()
