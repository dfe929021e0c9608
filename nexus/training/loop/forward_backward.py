"""Forward and backward passes with gradient accumulation, under any parallelism.

The mean of per-micro-batch means equals the batch mean only if all micro-batches have the same
number of targets. Each loss is therefore weighted by its fraction of the targets on all ranks, so
the gradient equals that of the global batch however it is split.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from nexus.compatibility import require_compatible
from nexus.training._utils.host_copy import to_device
from nexus.training.distributed import ZeroPlusPlusOptimizer
from nexus.training.distributed.data_parallel import disable_gradient_sync, get_gradient_group
from nexus.training.distributed.fsdp2.api import get_compute_device
from nexus.training.distributed.model_parallel import ModelParallelState
from nexus.training.distributed.unused_parameters import allow_unused_parameters_in_ddp
from nexus.training.losses._base import PairedLoss

Batches = Sequence[Any]
BatchLoss = Callable[[Any], Tensor]
CountFunction = Callable[[Any], Tensor | int]


class ForwardBackward:
    """Runs the passes where each rank executes the full model: single-process, DDP or FSDP2."""

    is_model_parallel = False
    pipeline_group: dist.ProcessGroup | None = None

    def __init__(self, model: nn.Module, optimizer: Optimizer, no_sync: bool | None) -> None:
        self.group = get_gradient_group(model)  # the ranks that split the global batch
        self._disable_gradient_sync: Callable[[], Any] = partial(disable_gradient_sync, model)
        if isinstance(optimizer, ZeroPlusPlusOptimizer) and optimizer.process_group:
            self.group, self._disable_gradient_sync = optimizer.process_group, optimizer.no_sync
        if isinstance(model, DistributedDataParallel):
            allow_unused_parameters_in_ddp(model)
        self._no_sync = not isinstance(model, FSDPModule) if no_sync is None else no_sync
        self._device = get_compute_device(model)
        self._has_contrastive_loss = any(
            isinstance(module, PairedLoss) for module in model.modules()
        )

    def get_local_microbatches(self, batches: Batches) -> Batches:
        """Return the micro-batches that this rank runs."""
        require_compatible(
            contrastive_loss=self._has_contrastive_loss, accumulation=len(batches) > 1
        )
        return batches

    def compute_gradients(
        self, micro_batches: Batches, loss: BatchLoss, count: CountFunction, scaler: GradScaler
    ) -> Tensor:
        """Accumulate the scaled gradients of the global batch, and return this rank's loss."""

        def run_backward(weighted_loss: Tensor) -> Tensor:
            scaler.scale(weighted_loss).backward()
            return weighted_loss.detach()

        if len(micro_batches) == 1 and self.group is None:
            return run_backward(loss(micro_batches[0]))
        *earlier, (last, last_weight) = zip(
            micro_batches, self._compute_loss_weights(micro_batches, count), strict=True
        )
        with self._disable_gradient_sync() if self._no_sync and earlier else nullcontext():
            losses = [run_backward(loss(batch) * weight) for batch, weight in earlier]
        return sum(losses, start=run_backward(loss(last) * last_weight))

    def compute_mean_loss(
        self, batches: Iterable[Any], score: BatchLoss, count: CountFunction
    ) -> float:
        """Return the mean of `score` over the targets of all ranks."""
        sums = self._sum_losses_and_counts(batches, score, count)
        if self.group is not None:
            dist.all_reduce(sums, group=self.group)
        return (sums[0] / sums[1]).item()

    def compute_grad_norm(self, gradients: Sequence[Tensor]) -> Tensor:
        norm = nn.utils.get_total_norm(gradients)
        return norm.full_tensor() if isinstance(norm, DTensor) else norm

    def _sum_losses_and_counts(
        self, batches: Iterable[Any], score: BatchLoss, count: CountFunction
    ) -> Tensor:
        sums = torch.zeros(2, dtype=torch.float64, device=self._device)
        for batch in batches:
            target_count = count(batch)
            sums[0] += score(batch).double() * target_count
            sums[1] += target_count
        return sums

    def _compute_loss_weights(self, micro_batches: Batches, count: CountFunction) -> Tensor:
        counts = torch.stack([to_device(count(batch), self._device) for batch in micro_batches])
        total = counts.sum()
        if self.group is not None:
            dist.all_reduce(total, group=self.group)
            counts = counts * self.group.size()  # DDP and FSDP2 divide by the number of ranks
        return counts / total.clamp(min=1)


class ModelParallelForwardBackward(ForwardBackward):
    """Runs the passes under context, tensor or pipeline parallelism."""

    is_model_parallel = True

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        no_sync: bool | None,
        parallel_state: ModelParallelState,
    ) -> None:
        super().__init__(model, optimizer, no_sync)
        self._parallel_state = parallel_state
        self._pipeline, self.pipeline_group = parallel_state.pipeline, parallel_state.stages

    def get_local_microbatches(self, batches: Batches) -> Batches:
        return super().get_local_microbatches(self._parallel_state.get_local_microbatches(batches))

    def compute_gradients(
        self, micro_batches: Batches, loss: BatchLoss, count: CountFunction, scaler: GradScaler
    ) -> Tensor:
        if self._pipeline:
            total = self._pipeline.backward(
                micro_batches, loss, self._compute_loss_weights(micro_batches, count), scaler
            )
        else:
            total = super().compute_gradients(micro_batches, loss, count, scaler)
        self._parallel_state.synchronize_gradients(may_overflow=scaler.is_enabled())
        return total

    def compute_grad_norm(self, gradients: Sequence[Tensor]) -> Tensor:
        return self._parallel_state.compute_grad_norm(gradients)

    def _sum_losses_and_counts(
        self, batches: Iterable[Any], score: BatchLoss, count: CountFunction
    ) -> Tensor:
        sums = self._pipeline.evaluate if self._pipeline else super()._sum_losses_and_counts
        return sums(map(self._parallel_state.shard_targets, batches), score, count)


def create_forward_backward(
    model: nn.Module, optimizer: Optimizer, no_sync: bool | None
) -> ForwardBackward:
    """Return the implementation that matches the parallelism of `model`."""
    if parallel_state := ModelParallelState.from_model(model, optimizer):
        return ModelParallelForwardBackward(model, optimizer, no_sync, parallel_state)
    return ForwardBackward(model, optimizer, no_sync)
