"""Context parallelism: each of N ranks holds 1/N of every sequence, and so of the activations.

Only attention mixes tokens, and `ring_attention` computes it without gathering the sequence. The
weights are replicated, so gradients must be averaged over these ranks as over data-parallel ones.
Communication is hidden by computation once each rank has a few thousand tokens.
"""

from nexus.training.distributed.context_parallelism.api import (
    ContextParallelConfig,
    apply_context_parallel,
)
from nexus.training.distributed.context_parallelism.attention import (
    ContextParallelAttention,
    init_context_parallel_group,
)
from nexus.training.distributed.context_parallelism.ring import ring_attention
from nexus.training.distributed.context_parallelism.sequence_sharding import (
    gather_sequence,
    sequence_positions,
    shard_sequence,
)

__all__ = [
    "ContextParallelAttention",
    "ContextParallelConfig",
    "apply_context_parallel",
    "gather_sequence",
    "init_context_parallel_group",
    "ring_attention",
    "sequence_positions",
    "shard_sequence",
]
