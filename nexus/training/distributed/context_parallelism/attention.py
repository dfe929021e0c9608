"""A self-attention module and a process group for writing a context-parallel model by hand."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from nexus.training._utils.mesh import build_mesh, require_degree, require_process_group
from nexus.training._utils.ring_communicator import RingCommunicator
from nexus.training.distributed.context_parallelism.ring import ring_attention


def init_context_parallel_group(cp_size: int) -> dist.ProcessGroup:
    """Return the group of adjacent ranks that divide this rank's sequences. Call it on every rank.

    Args:
        cp_size: The number of ranks in each group. It must divide the world size.
    """
    require_process_group("init_context_parallel_group")
    require_degree("cp_size", cp_size)
    # The groups inherit the default group's backends, whatever the mesh's device type.
    return build_mesh("cpu", cp=cp_size).context.get_group()


class ContextParallelAttention(nn.Module):
    """Multi-head self-attention over a sequence that `shard_sequence` has sharded.

    It applies no positional encoding.

    Args:
        hidden_size: The number of input and output features.
        num_heads: The number of query heads.
        cp_group: The ranks that divide each sequence. None uses all ranks.
        num_kv_heads: The number of key and value heads, for grouped-query attention, which reduces
            communication proportionally. None uses `num_heads`.
        causal: Whether to apply a causal mask.
        bias: Whether the projections have biases.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
    """

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        cp_group: dist.ProcessGroup | None = None,
        *,
        num_kv_heads: int | None = None,
        causal: bool = True,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        require_process_group("ContextParallelAttention")
        num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        if num_heads < 1 or hidden_size % num_heads:
            raise ValueError(f"num_heads {num_heads} does not divide hidden_size {hidden_size}")
        if num_kv_heads < 1 or num_heads % num_kv_heads:
            raise ValueError(f"num_kv_heads {num_kv_heads} does not divide num_heads {num_heads}")
        self.causal, self.head_dim = causal, hidden_size // num_heads
        self._ring = RingCommunicator(cp_group or dist.group.WORLD)
        self._has_checked_shapes = False
        kv_size = num_kv_heads * self.head_dim
        self.q_proj = nn.Linear(hidden_size, hidden_size, bias, device, dtype)
        self.k_proj = nn.Linear(hidden_size, kv_size, bias, device, dtype)
        self.v_proj = nn.Linear(hidden_size, kv_size, bias, device, dtype)
        self.o_proj = nn.Linear(hidden_size, hidden_size, bias, device, dtype)

    def forward(self, hidden_states: Tensor, length: int | None = None) -> Tensor:
        """Return the attention output for this rank's tokens.

        Args:
            hidden_states: The local shard, of shape (batch, tokens, hidden_size).
            length: The length of the full sequence, which masks padding in non-causal attention.
        """
        if not self._has_checked_shapes:  # only once, because it synchronizes with the host
            self._require_equal_shards(hidden_states)
        query, key, value = (
            projection(hidden_states).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        assert self._ring.group is not None
        attended = ring_attention(
            query, key, value, self._ring.group, is_causal=self.causal, length=length
        )
        output: Tensor = self.o_proj(attended.transpose(1, 2).flatten(2))
        return output

    def _require_equal_shards(self, hidden_states: Tensor) -> None:
        shapes = self._ring.all_gather_integers(list(hidden_states.shape[:2]), hidden_states.device)
        if any(shape != shapes[0] for shape in shapes):
            raise ValueError(
                f"the ranks hold (batch, tokens) shapes of {shapes}, which must be equal. Give all "
                "ranks the same sequences, and shard them with shard_sequence."
            )
        self._has_checked_shapes = True
