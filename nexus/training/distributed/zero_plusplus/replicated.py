"""ZeRO++ for an unsharded model: every rank holds all weights, and updates only its shard.

The backward pass ends by reducing the gradients, and leaves each `.grad` as a `DTensor` of this
rank's rows. Gradient clipping and loss scaling therefore see the global gradient, and agree on all
ranks.

Since every rank has the previous weights, only the update is all-gathered. Its rounding error is
relative to the update rather than to the weight, and is kept as a residual for the next step.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import ref

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from nexus._torch import queue_post_backward_callback
from nexus.training._utils.mesh import build_mesh
from nexus.training.distributed.quantized_collectives.codec import ShardCodec, ShardLayout
from nexus.training.distributed.quantized_collectives.config import ZeroPlusPlusConfig
from nexus.training.distributed.quantized_collectives.hierarchical_groups import HierarchicalGroups
from nexus.training.distributed.quantized_collectives.reduce_scatter import QuantizedReduceScatter
from nexus.training.distributed.zero_plusplus.param_shard import ParamShard, flatten_and_pad
from nexus.training.mixed_precision.packed import get_quantizer

_BUCKET_ELEMENTS = 1 << 24  # bounds the temporaries of one collective


class ReplicatedParams:
    """Reduces the gradients and all-gathers the updates of replicated parameters."""

    def __init__(self, device: torch.device, config: ZeroPlusPlusConfig) -> None:
        mesh = build_mesh(device.type)
        self.mesh, self._config = mesh.replicas, config
        self._groups = HierarchicalGroups.from_mesh(mesh, config.ranks_per_node)
        self.shards: dict[Tensor, ParamShard] = {}
        self._buckets: list[tuple[list[ParamShard], QuantizedReduceScatter]] = []
        self._accumulators: list[object] = []  # keeps the nodes and their hooks alive
        self.should_sync = True
        self.is_reduction_pending = self._has_reduced = False

    @torch.no_grad()
    def add_params(self, params: Sequence[Tensor]) -> list[Tensor]:
        """Broadcast `params` from rank 0, and return the master weight of each local shard."""
        if any(
            isinstance(p, DTensor) or get_quantizer(p) or not p.is_floating_point() for p in params
        ):
            raise ValueError(
                "ZeroPlusPlusOptimizer shards only plain floating-point parameters. For quantized "
                "or tensor-parallel parameters, shard the model with "
                "FSDP2Config(zero_plusplus=...)."
            )
        self._require_same_shapes(params)
        for param in params:
            dist.broadcast(values := param.detach().contiguous(), 0)
            param.copy_(values)
            shard = self.shards[param] = ParamShard(param, self.mesh)
            bucket = self._buckets[-1][0] if self._buckets else []
            is_full = sum(member.param.numel() for member in bucket) >= _BUCKET_ELEMENTS
            if not bucket or is_full or bucket[0].param.dtype != param.dtype:
                self._buckets.append(([], QuantizedReduceScatter(self._groups, self._config)))
            self._buckets[-1][0].append(shard)
        for param in params:
            self._register_gradient_hook(param)
        return [self.shards[param].master for param in params]

    def _require_same_shapes(self, params: Sequence[Tensor]) -> None:
        shapes = [[(tuple(param.shape), str(param.dtype)) for param in params]] * self._groups.size
        if dist.get_backend() != "fake":
            dist.all_gather_object(shapes, shapes[0])
        mismatched_ranks = [rank for rank, other in enumerate(shapes) if other != shapes[0]]
        if mismatched_ranks:
            raise ValueError(
                f"ZeroPlusPlusOptimizer: ranks {mismatched_ranks} have different parameter shapes "
                "or dtypes than rank 0. For a model-parallel model, use "
                "FSDP2Config(zero_plusplus=...)."
            )

    def _register_gradient_hook(self, param: Tensor) -> None:
        requires_grad = param.requires_grad
        with torch.enable_grad():  # also hook frozen parameters, which may be unfrozen
            accumulator = torch.autograd.graph.get_gradient_edge(param.requires_grad_()).node
        param.requires_grad_(requires_grad)
        # Use weak references, so that a discarded optimizer stops reducing.
        accumulator.register_prehook(
            partial(_prepare_accumulation, ref(self), ref(self.shards[param]))
        )
        self._accumulators.append(accumulator)

    def finish_backward(self) -> None:
        if self.is_reduction_pending:
            self.reduce_gradients()

    @torch.no_grad()
    def begin_step(self) -> None:
        """Reduce any gradients that no backward pass has reduced, and refresh the masters."""
        if not self._has_reduced or any(_is_unreduced(param.grad) for param in self.shards):
            self.reduce_gradients()
        self._has_reduced = False
        for shard in self.shards.values():
            shard.load_from_model()

    @torch.no_grad()
    def reduce_gradients(self) -> None:
        """Average the gradients over all ranks, sending zeros for those that are missing here."""
        trainable = [shard for shard in self.shards.values() if shard.param.requires_grad]
        used = self._find_used_on_any_rank(trainable)
        for shards, reduction in self._iter_trainable_buckets():
            codec = self._build_codec(shards, self._config.quantize_gradients)
            grads = [s.param.grad if _is_unreduced(s.param.grad) else None for s in shards]
            chunks = [
                shard.split_by_rank(
                    torch.zeros_like(shard.param) if grad is None else grad.to_dense()
                )
                for shard, grad in zip(shards, grads, strict=True)
            ]
            mean = reduction(codec.pack_rows(chunks), codec) / self._groups.size
            for shard, flat in zip(shards, codec.unpack_rows(mean), strict=True):
                previous = (
                    shard.reduced_grad if _is_unreduced(shard.param.grad) else shard.param.grad
                )
                if shard in used:
                    grad = shard.to_gradient(flat)
                    shard.param.grad = grad if previous is None else previous.add_(grad)
                shard.reduced_grad = None
        self.is_reduction_pending, self._has_reduced = False, True

    def _find_used_on_any_rank(self, shards: list[ParamShard]) -> set[ParamShard]:
        has_local_grad = [_is_unreduced(shard.param.grad) for shard in shards]
        user_counts = torch.tensor(has_local_grad, dtype=torch.int32, device=self.mesh.device_type)
        dist.all_reduce(user_counts)
        # Reading a count synchronizes with the host, so do it only for a missing gradient.
        return {s for i, s in enumerate(shards) if has_local_grad[i] or user_counts[i].item()}

    @contextmanager
    def attach_master_gradients(self) -> Iterator[None]:
        """Give the masters their gradients. If the optimizer clears one, clear the model's too."""
        for shard in self.shards.values():
            shard.master.grad = shard.get_master_gradient()
        attached = [shard for shard in self.shards.values() if shard.master.grad is not None]
        yield
        for shard in attached:
            if shard.master.grad is None:
                shard.param.grad = None
            shard.master.grad = None

    @torch.no_grad()
    def all_gather_updates(self) -> None:
        config = self._config
        quantizer = (
            config.difference_quantizer if config.difference_bits else config.weight_quantizer
        )
        for shards, _ in self._iter_trainable_buckets():
            codec = self._build_codec(shards, config.quantize_weights)
            updates = [flatten_and_pad(shard.compute_residual(), shard.size) for shard in shards]
            encoded = self._groups.inter_node.all_gather(
                codec.encode(codec.pack_rows(updates), quantizer)
            )
            rows = codec.decode(self._groups.all_gather_intra_node(encoded), quantizer)
            for shard, update in zip(shards, codec.unpack_rows(rows), strict=True):
                if shard.param.grad is not None:
                    shard.param.add_(shard.merge_ranks(update))
                    shard.residual = shard.to_dtensor(shard.compute_residual())

    @torch.no_grad()
    def switch_weights(self, update_masters: Callable[[], object]) -> None:
        """Run `update_masters` and all-gather its result unquantized, so that it is reversible."""
        for param, shard in self.shards.items():
            local_rows = shard.slice_local_rows(param)
            shard.values.copy_(
                shard.values.where(shard.values.to(local_rows.dtype) == local_rows, local_rows)
            )
        update_masters()
        for param, shard in self.shards.items():
            local_shard = flatten_and_pad(shard.values.to(param.dtype), shard.size)
            from_peers = self._groups.inter_node.all_gather(local_shard)
            param.copy_(shard.merge_ranks(self._groups.all_gather_intra_node(from_peers)))

    def load_residuals(self, residuals: list[DTensor | None]) -> None:
        for shard, residual in zip(self.shards.values(), residuals, strict=True):
            if residual is not None:
                residual = shard.to_dtensor(residual.to_local().to(shard.values))
            shard.residual = residual

    def state_dict(self) -> dict[str, Any]:
        return {
            "error_feedback": [reduction.error for _, reduction in self._buckets],
            "made_by": self._config.describe(self._groups),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        can_resume = self._config.can_resume(state, self._groups)
        errors = state["error_feedback"] if can_resume else [None] * len(self._buckets)
        for (_, reduction), error in zip(self._buckets, errors, strict=True):
            reduction.error = None if error is None else error.clone()

    def _iter_trainable_buckets(self) -> Iterator[tuple[list[ParamShard], QuantizedReduceScatter]]:
        for shards, reduction in self._buckets:
            if trainable := [shard for shard in shards if shard.param.requires_grad]:
                yield trainable, reduction

    def _build_codec(self, shards: list[ParamShard], quantize: bool) -> ShardCodec:
        layouts = [ShardLayout(shard.size, quantize and shard.param.ndim >= 2) for shard in shards]
        return ShardCodec(layouts, self._config.block_size, shards[0].param.dtype)


def _prepare_accumulation(
    replicas_ref: ref[ReplicatedParams], shard_ref: ref[ParamShard], grads: Any
) -> None:
    replicas, shard = replicas_ref(), shard_ref()
    if replicas is None or shard is None or grads[0] is None:
        return
    if not _is_unreduced(shard.param.grad):
        shard.reduced_grad, shard.param.grad = shard.param.grad, None
    if replicas.should_sync:
        replicas.is_reduction_pending = True
        queue_post_backward_callback(replicas.finish_backward)


def _is_unreduced(grad: Tensor | None) -> bool:
    return grad is not None and not isinstance(grad, DTensor)
