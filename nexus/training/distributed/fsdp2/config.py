"""Options for how FSDP2 shards a model, and for the dtypes that it communicates in."""

from dataclasses import dataclass
from typing import Literal, get_args

import torch

from nexus.training._utils.mesh import require_degree
from nexus.training.distributed.quantized_collectives.config import ZeroPlusPlusConfig
from nexus.training.gradient_methods import SelectiveCheckpointConfig

ShardingStrategy = Literal["full", "shard_grad_op", "hybrid"]

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_FIELD_TYPES = {
    "mixed_precision": (bool, "True or False; the format is param_dtype, or fp8=True"),
    "fp8": (bool, "True or False"),
    "cpu_offload": (bool, "True or False"),
    "activation_checkpointing": (
        bool | SelectiveCheckpointConfig,
        "True, False or a SelectiveCheckpointConfig",
    ),
    "zero_plusplus": (ZeroPlusPlusConfig | None, "None or a ZeroPlusPlusConfig"),
}


@dataclass(frozen=True)
class FSDP2Config:
    """Options of fully sharded data parallelism.

    Args:
        sharding_strategy: "full" all-gathers a block's weights for each pass. "shard_grad_op" keeps
            them from the forward to the backward pass. "hybrid" shards within a node and replicates
            across nodes.
        mixed_precision: Whether to all-gather and compute in `param_dtype`. The shards keep their
            dtype.
        param_dtype: The dtype of the gathered weights under `mixed_precision`.
        reduce_dtype: The dtype in which gradients are reduced under `mixed_precision`.
        activation_checkpointing: A checkpointing config, or True for policy "all".
        fp8: Whether linear layers run their matmuls in FP8, and all-gather their weights in FP8.
        cpu_offload: Whether shards, their gradients and the optimizer state stay on the host.
        prefetch: The number of blocks to all-gather in advance. With 0, torch overlaps one.
        shard_size: The number of ranks that share one replica under "hybrid". None uses the number
            on one node.
        zero_plusplus: The ZeRO++ options, or None for torch's own collectives.
    """

    sharding_strategy: ShardingStrategy = "full"
    mixed_precision: bool = False
    param_dtype: torch.dtype = torch.bfloat16
    reduce_dtype: torch.dtype = torch.float32
    activation_checkpointing: bool | SelectiveCheckpointConfig = False
    fp8: bool = False
    cpu_offload: bool = False
    prefetch: int = 0
    shard_size: int | None = None
    zero_plusplus: ZeroPlusPlusConfig | None = None

    def __post_init__(self) -> None:
        if self.sharding_strategy not in get_args(ShardingStrategy):
            raise ValueError(
                f"sharding_strategy {self.sharding_strategy!r} is unknown; "
                "choose 'full', 'shard_grad_op' or 'hybrid'"
            )
        for name, (expected_type, description) in _FIELD_TYPES.items():
            if not isinstance(value := getattr(self, name), expected_type):
                raise TypeError(f"{name} must be {description}, not {value!r}")
        for name in ("param_dtype", "reduce_dtype"):
            if (value := getattr(self, name)) not in _DTYPES:
                raise ValueError(
                    f"{name} cannot be {value!r}; choose from {list(_DTYPES)}. "
                    "For 8 bits, set fp8=True or zero_plusplus."
                )
        if type(self.prefetch) is not int or self.prefetch < 0:
            raise ValueError(f"prefetch must be an integer of 0 or more, not {self.prefetch!r}")
        is_hybrid = self.sharding_strategy == "hybrid"
        if self.shard_size is not None:
            require_degree("shard_size", self.shard_size)
            if not is_hybrid:
                raise ValueError("shard_size needs sharding_strategy='hybrid'")
        if is_hybrid and self.zero_plusplus:
            raise ValueError(
                "sharding_strategy='hybrid' runs the collectives that ZeRO++ quantizes within a "
                "node, so ZeRO++ would save nothing between nodes. Use zero_plusplus with "
                "sharding_strategy='full'."
            )

    @property
    def checkpointing(self) -> SelectiveCheckpointConfig | None:
        """`activation_checkpointing` as a config, or None if it is off."""
        if isinstance(self.activation_checkpointing, bool):
            return SelectiveCheckpointConfig("all") if self.activation_checkpointing else None
        return self.activation_checkpointing
