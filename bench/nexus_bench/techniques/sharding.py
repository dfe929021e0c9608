"""Parallelism strategies that shard the weights, the gradients and the optimizer state."""

from pkgutil import resolve_name
from typing import Any, Literal, Self

from pydantic import NonNegativeInt, model_validator

from nexus_bench.techniques.component import create_registry
from nexus_bench.techniques.parallelism import ShardedSpec

_DTYPES = {"fp32": "torch:float32", "bf16": "torch:bfloat16"}


class FullyShardedSpec(ShardedSpec):
    target = "nexus.training.distributed:FSDP2Config"
    reduce_dtype: Literal["fp32", "bf16"] = "fp32"  # of gradient reduction in mixed precision
    prefetch: NonNegativeInt = 0
    cpu_offload: bool = False
    no_sync: bool = False

    def get_recipe_arguments(self) -> dict[str, Any]:
        config = self.load()(
            reduce_dtype=resolve_name(_DTYPES[self.reduce_dtype]),
            prefetch=self.prefetch,
            cpu_offload=self.cpu_offload,
            **self._get_strategy_arguments(),
        )
        return {**super().get_recipe_arguments(), "parallelism": config, "no_sync": self.no_sync}

    def get_backend(self, on_gpu: bool) -> str:
        # Offloaded gradients are clipped and saved on the CPU, which NCCL does not support.
        return "cpu:gloo,cuda:nccl" if on_gpu and self.cpu_offload else super().get_backend(on_gpu)

    def _get_strategy_arguments(self) -> dict[str, Any]:
        raise NotImplementedError


class Fsdp2Spec(FullyShardedSpec):
    """Weights, gradients and optimizer state are sharded over the ranks."""

    name = "fsdp2"
    sharding_strategy: Literal["full", "shard_grad_op", "hybrid"] = "full"

    @model_validator(mode="after")
    def _check_hybrid_tp(self) -> Self:
        if self.sharding_strategy == "hybrid" and (self.ranks_per_node or self.ranks) % self.tp:
            raise ValueError(f"hybrid shards inside a node, so tp {self.tp} must divide its ranks")
        return self

    def _get_strategy_arguments(self) -> dict[str, Any]:
        is_hybrid = self.sharding_strategy == "hybrid"
        shard_size = (self.ranks_per_node or self.ranks) // self.tp if is_hybrid else None
        return {"sharding_strategy": self.sharding_strategy, "shard_size": shard_size}


class ZeroPlusPlusSpec(FullyShardedSpec):
    """FSDP2 with quantized collectives, and a copy of the weights on each node."""

    name = "zero++"
    quantize_weights: bool = True
    quantize_gradients: bool = True
    hierarchical_partition: bool = True
    weight_format: Literal["int8", "fp8"] = "int8"
    difference_bits: Literal[4, 2] | None = None
    gradient_bits: Literal[8, 4] = 4
    block_size: Literal[64, 128] = 128
    error_feedback: bool = True

    @model_validator(mode="after")
    def _check_difference_bits(self) -> Self:
        if self.difference_bits and not (self.quantize_weights and self.hierarchical_partition):
            raise ValueError("difference_bits needs quantize_weights and hierarchical_partition")
        return self

    def _get_strategy_arguments(self) -> dict[str, Any]:
        options = {k: v for k, v in self if k not in FullyShardedSpec.model_fields}
        config = resolve_name("nexus.training.distributed:ZeroPlusPlusConfig")
        return {
            "zero_plusplus": config(**options, ranks_per_node=self.ranks_per_node or self.ranks)
        }


SHARDING = create_registry(Fsdp2Spec, ZeroPlusPlusSpec)
