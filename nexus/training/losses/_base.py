"""The base of the losses on paired features: cross-rank validation and the autograd interface.

Each loss computes its gradients in closed form together with its value, so no large intermediate is
saved or recomputed. The backward pass only scales those gradients.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from nexus._torch import disable_tracing
from nexus.training._utils.ring_communicator import RingCommunicator

Gradients = Sequence[Tensor | None]


@dataclass(frozen=True)
class PairBatch:
    """This rank's pairs (a[i], b[i]), and the metadata that is common to all ranks."""

    a: Tensor
    b: Tensor
    row_counts: Sequence[int]  # per rank
    ring: RingCommunicator
    dtype: torch.dtype  # the compute dtype: fp32, or fp64 for fp64 features
    low_precision: bool  # under autocast, or with 16-bit features
    a_requires_grad: bool
    b_requires_grad: bool
    scalars_require_grad: bool

    @property
    def size(self) -> int:
        return sum(self.row_counts)

    @property
    def needs_grad(self) -> bool:
        return self.a_requires_grad or self.b_requires_grad or self.scalars_require_grad


class PairedLoss(nn.Module):
    """A loss on two (batch, width) matrices in which row i of each forms a positive pair.

    Args:
        group: The process group whose ranks together hold the batch. Every rank returns the loss of
            that global batch. None uses only this rank.
    """

    min_batch_size = 1

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        super().__init__()
        self.ring = RingCommunicator(group)

    def _get_scalars(self, dtype: torch.dtype) -> Sequence[Tensor]:
        """Return the loss's 0-d inputs, such as the temperature, which are equal on all ranks."""
        return ()

    def _compute_loss_and_gradients(
        self, batch: PairBatch, *scalars: Tensor
    ) -> tuple[Tensor, Gradients, list[Tensor]]:
        """Return this rank's loss term, its feature gradients, and its scalar gradient terms."""
        raise NotImplementedError

    @disable_tracing  # the compiler would unroll the loops over tiles and ranks
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        """Return the loss of the global batch.

        Args:
            a: This rank's features, of shape (batch, width).
            b: The paired features, of the same shape.
        """
        batch = self._validate_batch(a, b)
        # A blocking copy of a constant would synchronize the host with the GPU in every step.
        scalars = [s.to(a.device, non_blocking=a.is_cuda) for s in self._get_scalars(batch.dtype)]
        with torch.no_grad(), torch.autocast(a.device.type, enabled=False):
            local_loss, feature_grads, scalar_grads = self._compute_loss_and_gradients(
                batch, *scalars
            )
            sums = self.ring.all_reduce_(torch.stack([local_loss, *scalar_grads]))
            # The scalars are replicated, so each rank takes an equal fraction of their gradient.
            loss, gradients = sums[0], [*feature_grads, *sums[1:] / self.ring.size]
        if not batch.needs_grad:
            return loss
        return cast(Tensor, PrecomputedGradients.apply(loss, gradients, self.ring, a, b, *scalars))

    def _validate_batch(self, a: Tensor, b: Tensor) -> PairBatch:
        """Validate the features on all ranks together, so that an error cannot cause a deadlock."""
        name = type(self).__name__
        mismatch = _find_feature_mismatch(a, b)
        dtype = torch.promote_types(a.dtype, b.dtype)
        is_low_precision = dtype.itemsize == 2 or torch.is_autocast_enabled(a.device.type)
        bits = 64 if dtype == torch.float64 else 16 if is_low_precision else 32
        has_trainable_params = any(p.requires_grad for p in self.parameters())
        needs_grad = [
            torch.is_grad_enabled() and needed
            for needed in (a.requires_grad, b.requires_grad, has_trainable_params)
        ]

        shape = (-1, -1) if mismatch else a.shape
        rank_metadata = self.ring.all_gather_integers([*shape, bits, *needs_grad], a.device)
        row_counts = [metadata[0] for metadata in rank_metadata]
        if -1 in row_counts:
            cause = mismatch or f"rank {row_counts.index(-1)} has mismatched features"
            raise ValueError(f"{name}: {cause}")
        for rank, metadata in enumerate(rank_metadata):
            if metadata[1:] != rank_metadata[0][1:]:
                raise ValueError(
                    f"{name}: ranks may differ only in their number of rows, but rank 0 has "
                    f"{_describe_features(*rank_metadata[0][1:])} and rank {rank} has "
                    f"{_describe_features(*metadata[1:])}"
                )
        if sum(row_counts) < self.min_batch_size:
            raise ValueError(
                f"{name} needs a batch of at least {self.min_batch_size}, not {sum(row_counts)}"
            )
        compute_dtype = torch.promote_types(dtype, torch.float32)
        return PairBatch(a, b, row_counts, self.ring, compute_dtype, bits == 16, *needs_grad)


def _find_feature_mismatch(a: Tensor, b: Tensor) -> str | None:
    if a.ndim != 2 or a.shape != b.shape or a.shape[1] == 0:
        shapes = f"{tuple(a.shape)} and {tuple(b.shape)}"
        return f"the features must be two (batch, width) matrices of one shape, not {shapes}"
    if not (a.is_floating_point() and b.is_floating_point()):
        return f"the features must be floating point, not {a.dtype} and {b.dtype}"
    if a.device != b.device:
        return f"the features must be on one device, not {a.device} and {b.device}"
    return None


def _describe_features(width: int, bits: int, *needs_grad: int) -> str:
    names = compress(("a", "b", "the parameters"), needs_grad)
    return f"width {width} in {bits} bits (gradients for {', '.join(names) or 'nothing'})"


class PrecomputedGradients(torch.autograd.Function):
    """Attaches a loss to its inputs in the autograd graph, given gradients computed with it."""

    @staticmethod
    def forward(
        ctx: Any, loss: Tensor, gradients: Gradients, ring: RingCommunicator, *_: Tensor
    ) -> Tensor:
        ctx.ring = ring
        ctx.save_for_backward(*gradients)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("this loss has no second derivative: use create_graph=False")
        # Local features affect every rank's loss, and ranks may weight their losses differently.
        weight = ctx.ring.all_reduce_(grad_output.clone())
        pairs = zip(ctx.saved_tensors, ctx.needs_input_grad[3:], strict=True)
        return None, None, None, *(grad * weight if needed else None for grad, needed in pairs)
