"""What a training step must add under context, tensor or pipeline parallelism.

Each of these leaves a rank with only part of the targets, of the gradient norm, or of the gradients
that may have overflowed. A step that acted on the local part alone would silently compute a
different update.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from nexus._torch import is_fake, tree_flatten
from nexus.compatibility import require_compatible
from nexus.training._utils.constants import IGNORE
from nexus.training._utils.dtensor import get_local_tensor, get_sharding_spec, sum_over_shards
from nexus.training._utils.labels import get_inputs, get_targets, is_causal_lm, unwrap_single_input
from nexus.training._utils.mesh import Mesh, mesh_of
from nexus.training._utils.ring_communicator import RingCommunicator
from nexus.training.distributed.context_parallelism.sequence_sharding import shard_sequence
from nexus.training.distributed.pipeline_parallelism.api import get_pipeline
from nexus.training.distributed.unused_parameters import UnusedParameterTracker


class ModelParallelState:
    """Shards the targets and synchronizes the gradients of a model-parallel model."""

    def __init__(self, model: nn.Module, mesh: Mesh, optimizer: Optimizer) -> None:
        require_compatible(
            {"optimizer": type(optimizer).__name__},
            model_parallel=True,
            double_backward=getattr(optimizer, "needs_double_backward", False),
        )
        if getattr(optimizer, "process_group", None) is not None:
            raise ValueError(
                f"{type(optimizer).__name__} averages gradients over all ranks, but model-parallel "
                "ranks hold different parameters. Use FSDP2Config(zero_plusplus=...) instead."
            )
        self._model, self._mesh, self.pipeline = model, mesh, get_pipeline(model)
        is_wrapped = isinstance(model, DistributedDataParallel | FSDPModule)
        if is_wrapped and mesh.pp > 1:
            raise ValueError(
                "a pipeline stage cannot be wrapped in DDP or FSDP2. Pass it unwrapped, because "
                "TrainingStep averages its gradients."
            )
        self._has_checked_batch = False
        self.stages = self.pipeline.group if self.pipeline else None
        self._replica_group = (
            mesh.replicas.get_group() if mesh.dp * mesh.cp > 1 and not is_wrapped else None
        )
        self._unused_tracker = self._replica_group and UnusedParameterTracker(
            model, self._replica_group, mesh.device_type
        )
        if self.stages and hasattr(optimizer, "set_pipeline_group"):
            optimizer.set_pipeline_group(self.stages)
        for parameter in model.parameters() if self._replica_group else ():
            dist.broadcast(
                get_local_tensor(parameter.detach()), group=self._replica_group, group_src=0
            )

    @classmethod
    def from_model(cls, model: nn.Module, optimizer: Optimizer) -> Self | None:
        mesh = mesh_of(model)
        return cls(model, mesh, optimizer) if mesh and mesh.pp * mesh.cp * mesh.tp > 1 else None

    def get_local_microbatches(self, batches: Sequence[Any]) -> tuple[Any, ...]:
        """Split `batches` into pipeline micro-batches that hold the targets of the local tokens."""
        microbatches = (
            self.pipeline.split_microbatches([*map(_to_dict, batches)])
            if self.pipeline
            else batches
        )
        return tuple(map(self.shard_targets, microbatches))

    def shard_targets(self, batch: Any) -> Any:
        batch = _to_dict(batch)
        if not self._has_checked_batch:  # only once, because it synchronizes with the host
            self._require_same_batch(batch)
        if self._mesh.cp == 1:
            return batch
        if isinstance(batch, dict):
            batch = self._to_pair(batch)
        is_pair = (
            isinstance(batch, tuple | list) and len(batch) == 2 and isinstance(batch[1], Tensor)
        )
        if not is_pair or batch[1].ndim != 2:
            raise ValueError(
                "context parallelism needs (inputs, targets) pairs or dicts with labels, with a "
                "target for each token: (batch, length)"
            )
        return batch[0], shard_sequence(batch[1], self._mesh.context.get_group(), fill=IGNORE)

    @torch.no_grad()
    def synchronize_gradients(self, may_overflow: bool) -> None:
        self._average_gradients()
        grads = [get_local_tensor(p.grad) for p in self._model.parameters() if p.grad is not None]
        if self.stages and may_overflow:
            # The flag is 0, or NaN if any stage overflowed, which every stage's scaler then
            # detects.
            max_norm = nn.utils.get_total_norm(grads, torch.inf)
            overflow_flag = max_norm.to(self._get_device(), torch.float32) * 0
            dist.all_reduce(overflow_flag, group=self.stages)
            for grad in grads:
                grad += overflow_flag

    @torch.no_grad()
    def compute_grad_norm(self, gradients: Sequence[Tensor]) -> Tensor:
        """Return the global L2 norm of the gradient, counting each replicated weight once."""
        grads_by_layout: dict[Hashable, list[Tensor]] = defaultdict(list)
        for grad in gradients:
            grads_by_layout[get_sharding_spec(grad)].append(grad)
        squared_norm = torch.zeros((), device=self._get_device())
        for grads in grads_by_layout.values():
            norm = nn.utils.get_total_norm([get_local_tensor(grad) for grad in grads])
            squared_norm += sum_over_shards(grads[0], norm.to(squared_norm).square())
        if self.stages:
            dist.all_reduce(squared_norm, group=self.stages)
        return squared_norm.sqrt()

    def _to_pair(self, batch: dict[str, Any]) -> tuple[Any, Tensor]:
        """Shift the labels before the sequences are sharded, and drop a mask that has no effect."""
        inputs, mask = get_inputs(batch), batch.get("attention_mask")
        if isinstance(mask, Tensor) and mask.ndim == 2:
            is_right_padded = is_causal_lm(self._model) and (mask[:, 1:] <= mask[:, :-1]).all()
            if is_right_padded or mask.all():
                del inputs["attention_mask"]
        return unwrap_single_input(inputs), get_targets(batch, self._model)

    def _average_gradients(self) -> None:
        """All-reduce the gradients, because DDP supports neither DTensors nor pipeline stages."""
        if not (self._replica_group and self._unused_tracker):
            return
        params = [param for param in self._model.parameters() if param.requires_grad]
        self._unused_tracker.report(params)
        grads = []
        for param in params:
            param.grad = torch.zeros_like(param) if param.grad is None else param.grad
            grads.append(get_local_tensor(param.grad))
        transfers = [
            dist.all_reduce(grad, group=self._replica_group, async_op=True) for grad in grads
        ]
        for grad, transfer in zip(grads, transfers, strict=True):
            transfer.wait()
            grad /= self._replica_group.size()
        self._unused_tracker.resolve()

    def _require_same_batch(self, batch: Any) -> None:
        """Reject data that was divided by global rank, which would mix different sequences."""
        tensors = [leaf for leaf in tree_flatten(batch)[0] if isinstance(leaf, Tensor)]
        indices = [t.flatten() for t in tensors if not (t.is_floating_point() or is_fake(t))]
        checksum = sum(
            int((t * torch.arange(1, len(t) + 1, device=t.device)).sum()) for t in indices
        )
        if indices:
            checksums = RingCommunicator(dist.group.WORLD).all_gather_integers(
                [self._mesh.data_rank, checksum], self._get_device()
            )
            if len(set(map(tuple, checksums))) > len({data_rank for data_rank, _ in checksums}):
                raise ValueError(
                    "ranks that process the same sequences were given different batches. Divide "
                    "the data into mesh.dp parts by mesh.data_rank, where mesh = mesh_of(model), "
                    "and not by the global rank."
                )
        self._has_checked_batch = True

    def _get_device(self) -> torch.device:
        return torch.device(self._mesh.device_type)


def _to_dict(batch: Any) -> Any:
    """Convert a mapping such as `BatchEncoding`, a pytree leaf, to a dict with tokens first."""
    if not isinstance(batch, Mapping):
        return batch
    return dict(sorted(batch.items(), key=lambda item: item[0] != "input_ids"))
