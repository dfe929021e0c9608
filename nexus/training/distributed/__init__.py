"""Data, tensor, context and pipeline parallelism, built on `torch.distributed`."""

from nexus.training._utils.mesh import CannotSplitError, Mesh, build_mesh, mesh_of
from nexus.training.distributed.context_parallelism import (
    ContextParallelAttention,
    ContextParallelConfig,
    apply_context_parallel,
    gather_sequence,
    init_context_parallel_group,
    ring_attention,
    sequence_positions,
    shard_sequence,
)
from nexus.training.distributed.data_parallel import DDPConfig, wrap_model_ddp
from nexus.training.distributed.fsdp2 import FSDP2Config, wrap_model_fsdp2
from nexus.training.distributed.pipeline_parallelism import PipelineConfig, apply_pipeline
from nexus.training.distributed.tensor_parallelism import (
    TensorParallelConfig,
    apply_tensor_parallel,
)
from nexus.training.distributed.zero_plusplus import ZeroPlusPlusConfig, ZeroPlusPlusOptimizer

__all__ = [
    "CannotSplitError",
    "ContextParallelAttention",
    "ContextParallelConfig",
    "DDPConfig",
    "FSDP2Config",
    "Mesh",
    "PipelineConfig",
    "TensorParallelConfig",
    "ZeroPlusPlusConfig",
    "ZeroPlusPlusOptimizer",
    "apply_context_parallel",
    "apply_pipeline",
    "apply_tensor_parallel",
    "build_mesh",
    "gather_sequence",
    "init_context_parallel_group",
    "mesh_of",
    "ring_attention",
    "sequence_positions",
    "shard_sequence",
    "wrap_model_ddp",
    "wrap_model_fsdp2",
]
