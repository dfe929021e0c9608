"""ZeRO++ as the custom all-gather and reduce-scatter of a model that FSDP2 has sharded.

qwZ quantizes each shard before the all-gather. hpZ caches the result of the inter-node hop, so the
backward pass repeats only the intra-node hop. The cache holds the encoded bytes: half the size of a
16-bit copy, and exactly the weights that the forward pass used.

With `difference_bits`, each node keeps an unquantized copy across steps, and only its difference
from the true weights is sent. The rounding error is part of the next difference, so the copy lags
by about one update at most. Jia et al. 2024, arXiv 2410.15526.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.module_tracker import ModuleTracker

from nexus.training.distributed.fsdp2.wrap_policy import ParamRef
from nexus.training.distributed.quantized_collectives.codec import ShardCodec, ShardLayout
from nexus.training.distributed.quantized_collectives.config import ZeroPlusPlusConfig
from nexus.training.distributed.quantized_collectives.hierarchical_groups import HierarchicalGroups
from nexus.training.distributed.quantized_collectives.reduce_scatter import QuantizedReduceScatter

ParamPredicate = Callable[[ParamRef], bool]

_MODULE_TRACKER = ModuleTracker()


class _Collective:
    """The allocation method that FSDP2 requires of a custom collective."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class WeightAllGather(_Collective):
    """All-gathers one unit's weights. If `layouts` is None, nothing is quantized."""

    def __init__(
        self,
        layouts: list[ShardLayout] | None,
        groups: HierarchicalGroups,
        config: ZeroPlusPlusConfig,
        reshards_after_forward: bool,
    ) -> None:
        self._layouts, self._groups, self._config = layouts, groups, config
        self._should_cache = config.hierarchical_partition and reshards_after_forward
        self._cached_bytes: Tensor | None = None  # held from the forward to the backward pass
        self.weight_copy: Tensor | None = None  # the rows to which differences are added
        self.is_training = False  # whether the current forward pass records gradients

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: object, async_op: bool = False
    ) -> None:
        layouts = self._layouts or [ShardLayout(len(input_tensor), is_quantized=False)]
        codec = ShardCodec(layouts, self._config.block_size, input_tensor.dtype)
        shards = input_tensor.split([layout.size for layout in layouts])
        is_backward = _MODULE_TRACKER.is_bw
        # Evaluation does not update the copy, so that it has no effect on training.
        if self._config.difference_bits and (self.is_training or is_backward):
            rows = self._gather_differences(shards, codec, is_backward)
        else:
            rows = self._gather_quantized(shards, codec, is_backward)
        rows = rows.to(output_tensor.dtype)
        torch.cat(codec.unpack_rows(rows), 1, out=output_tensor.view(self._groups.size, -1))

    def _gather_quantized(
        self, shards: Sequence[Tensor], codec: ShardCodec, is_backward: bool
    ) -> Tensor:
        quantizer = self._config.weight_quantizer
        encoded = self._cached_bytes if is_backward else None
        if encoded is None:
            local_bytes = codec.encode(codec.pack_rows(shards), quantizer)
            encoded = self._groups.inter_node.all_gather(local_bytes)
        should_cache = self._should_cache and self.is_training and not is_backward
        self._cached_bytes = encoded if should_cache else None
        return codec.decode(self._groups.all_gather_intra_node(encoded), quantizer)

    def _gather_differences(
        self, shards: Sequence[Tensor], codec: ShardCodec, is_backward: bool
    ) -> Tensor:
        inter_node, quantizer = self._groups.inter_node, self._config.difference_quantizer
        if self.weight_copy is None:
            self.weight_copy = inter_node.all_gather(codec.pack_rows(shards))
        elif not is_backward:
            self.weight_copy = self.weight_copy.to(shards[0])
            difference = codec.pack_rows(shards) - self.weight_copy[inter_node.rank]
            encoded = codec.encode(difference, quantizer)
            self.weight_copy += codec.decode(inter_node.all_gather(encoded), quantizer)
        return self._groups.all_gather_intra_node(self.weight_copy)

    def clear_cache(self) -> None:
        self._cached_bytes = self.weight_copy = None


class GradientReduceScatter(_Collective):
    """Reduce-scatters one unit's gradients, quantizing those of matrices."""

    def __init__(
        self, params: list[ParamRef], groups: HierarchicalGroups, config: ZeroPlusPlusConfig
    ) -> None:
        self._params, self._groups, self._config = params, groups, config
        self.reduction = QuantizedReduceScatter(groups, config)
        self._hooked: set[ParamRef] = set()
        self._with_gradient: set[ParamRef] = set()

    def register_gradient_hooks(self, *_: object) -> None:
        """Record which parameters get a gradient, since FSDP2's buffer silently omits the rest."""
        for ref in self._params if torch.is_grad_enabled() else ():
            if ref not in self._hooked and ref.parameter.requires_grad:
                ref.parameter.register_post_accumulate_grad_hook(
                    partial(self._record_gradient, ref)
                )
                self._hooked.add(ref)

    def _record_gradient(self, ref: ParamRef, gathered: Tensor) -> None:
        if gathered.grad is not None:
            self._with_gradient.add(ref)

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: object,
        op: object,
        async_op: bool = False,
    ) -> None:
        if op not in (dist.ReduceOp.AVG, dist.ReduceOp.SUM):
            raise ValueError(
                "ZeRO++ does not support a gradient divide factor. Scale the loss instead."
            )
        # Send zeros for missing gradients, so that the error feedback keeps its offsets.
        trainable = [ref for ref in self._params if ref in self._hooked]
        with_gradient = [ref for ref in trainable if ref in self._with_gradient]
        self._with_gradient.clear()
        by_rank = input_tensor.view(self._groups.size, -1)
        sizes = [ref.shard_size for ref in with_gradient]
        grads = dict(zip(with_gradient, by_rank.split(sizes, 1), strict=True))
        shards = [
            grads[ref] if ref in grads else by_rank.new_zeros(len(by_rank), ref.shard_size)
            for ref in trainable
        ]
        layouts = _build_layouts(
            trainable, lambda ref: self._config.quantize_gradients and is_matrix(ref)
        )
        codec = ShardCodec(layouts, self._config.block_size, input_tensor.dtype)
        total = self.reduction(codec.pack_rows(shards), codec)
        if op == dist.ReduceOp.AVG:
            total /= self._groups.size
        sums = dict(zip(trainable, codec.unpack_rows(total.to(output_tensor.dtype)), strict=True))
        torch.cat([sums[ref] for ref in with_gradient], out=output_tensor)


class QuantizedCollectives:
    """Installs the collectives in a sharded model, and holds their per-rank checkpoint state."""

    def __init__(
        self, model: nn.Module, groups: HierarchicalGroups, config: ZeroPlusPlusConfig
    ) -> None:
        self._groups, self._config = groups, config
        self._gathers: list[WeightAllGather] = []
        self._reductions: list[QuantizedReduceScatter] = []
        # Set the flag for all units at once, because a prefetch precedes its unit's hooks.
        model.register_forward_pre_hook(
            lambda *_: self._set_training(torch.is_grad_enabled()), prepend=True
        )
        model.register_forward_hook(lambda *_: self._set_training(False), always_call=True)
        vars(model).update(
            rank_state_dict=self.state_dict, load_rank_state_dict=self.load_state_dict
        )

    def install_all_gather(
        self,
        unit: nn.Module,
        params: list[ParamRef],
        should_quantize: ParamPredicate | None,
        reshards_after_forward: bool,
    ) -> None:
        assert isinstance(unit, FSDPModule)
        layouts = _build_layouts(params, should_quantize) if should_quantize else None
        all_gather = WeightAllGather(layouts, self._groups, self._config, reshards_after_forward)
        unit.set_custom_all_gather(all_gather)  # type: ignore[arg-type]
        _call_after_load(unit, all_gather.clear_cache)
        self._gathers.append(all_gather)

    def install_reduce_scatter(self, unit: nn.Module, params: list[ParamRef]) -> None:
        assert isinstance(unit, FSDPModule)
        reduce_scatter = GradientReduceScatter(params, self._groups, self._config)
        unit.set_custom_reduce_scatter(reduce_scatter)  # type: ignore[arg-type]
        unit.register_forward_pre_hook(reduce_scatter.register_gradient_hooks)
        _call_after_load(unit, partial(setattr, reduce_scatter.reduction, "error", None))
        self._reductions.append(reduce_scatter.reduction)

    def state_dict(self) -> dict[str, Any]:
        return {
            "error_feedback": [reduction.error for reduction in self._reductions],
            "weight_copies": [all_gather.weight_copy for all_gather in self._gathers],
            "made_by": self._config.describe(self._groups),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not self._config.can_resume(state, self._groups):
            return
        for reduction, error in zip(self._reductions, state["error_feedback"], strict=True):
            reduction.error = None if error is None else error.clone()
        for all_gather, copy in zip(self._gathers, state["weight_copies"], strict=True):
            all_gather.weight_copy = None if copy is None else copy.clone()

    def _set_training(self, is_training: bool) -> None:
        for all_gather in self._gathers:
            all_gather.is_training = is_training


def _call_after_load(unit: nn.Module, callback: Callable[[], None]) -> None:
    unit.register_load_state_dict_post_hook(lambda *_: callback())


def is_matrix(ref: ParamRef) -> bool:
    return ref.parameter.ndim >= 2


def _build_layouts(params: list[ParamRef], should_quantize: ParamPredicate) -> list[ShardLayout]:
    return [ShardLayout(ref.shard_size, should_quantize(ref)) for ref in params]
