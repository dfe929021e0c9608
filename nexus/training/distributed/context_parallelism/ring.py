"""Ring attention: each rank keeps its queries, while keys and values circulate among the ranks.

Attention over one block, in a fused kernel, overlaps with the transfer of the next. Each partial
result comes with its log-sum-exp, which suffices to merge it with the earlier ones in fp32. The
backward pass circulates the blocks again instead of storing them, and their gradients follow one
hop behind. Liu et al. 2023, arXiv 2310.01889. `sequence_sharding.py` has the load-balanced layout.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from nexus._torch import disable_tracing
from nexus.training._utils.ring_communicator import RingCommunicator
from nexus.training.distributed._torch import run_attention_backward, run_attention_forward
from nexus.training.distributed.context_parallelism.sequence_sharding import (
    count_unpadded_tokens,
    get_shard_length,
)

_ALL = slice(None)
_ALIGNMENT = 8  # fused GPU kernels require a head size that is a multiple of this


@disable_tracing
def ring_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    group: dist.ProcessGroup,
    *,
    is_causal: bool = True,
    scale: float | None = None,
    length: int | None = None,
) -> Tensor:
    """Return the attention of this rank's queries over the full sequence.

    Args:
        query: The local queries from `shard_sequence`, of shape (batch, heads, tokens, features).
        key: The local keys. Their head count must divide that of `query`.
        value: The local values, of the same shape as `key`.
        group: The ranks that divide the sequence.
        is_causal: Whether to apply a causal mask.
        scale: The factor applied to the scores. None uses `1 / sqrt(features)`.
        length: The length of the full sequence before padding. Non-causal attention needs it to
            mask the padding.
    """
    _validate_inputs(query, key, value, group.size(), is_causal, length)
    device, inputs = query.device.type, [query, key, value]
    if torch.is_autocast_enabled(device) and query.dtype != torch.float64:
        inputs = [tensor.to(torch.get_autocast_dtype(device)) for tensor in inputs]
    inputs = [tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in inputs]
    tokens, features = query.shape[2:]
    if padding := -features % _ALIGNMENT:
        inputs = [F.pad(tensor, (0, padding)) for tensor in inputs]
        scale = features**-0.5 if scale is None else scale
    schedule = _RingSchedule(group, tokens, length or tokens * group.size(), is_causal, scale)
    with torch.autocast(device, enabled=False):
        output: Tensor = _RingAttention.apply(*inputs, schedule)
    return output[..., :features] if padding else output


class _ScoreTile(NamedTuple):
    """The unmasked part of the score matrix between the local queries and one rank's keys."""

    rows: slice
    columns: slice
    is_diagonal: bool


@dataclass(frozen=True)
class _RingSchedule:
    group: dist.ProcessGroup
    token_count: int
    length: int
    is_causal: bool
    scale: float | None

    def circulate(
        self, key: Tensor, value: Tensor, visit: Callable[..., Tensor | None]
    ) -> Tensor | None:
        """Call `visit(tile, key, value)` for each block, and sum the results on its owner."""
        tiles = (self._get_tile((self.group.rank() - hop) % self.group.size()) for hop in count())
        return RingCommunicator(self.group).circulate_blocks(
            [len(key)] * self.group.size(),
            [key.contiguous(), value.contiguous()],
            lambda block, _: visit(next(tiles), *block),
        )

    def iter_head_groups(self, query: Tensor, key: Tensor) -> Iterator[tuple[slice, slice]]:
        """Yield the slices of query heads and key heads that circulate together.

        Each rank holds three blocks at once, which in a ring of 2 or 3 would be all keys and
        values. There, half of the heads circulate at a time.
        """
        heads, queries_per_key = key.shape[1], query.shape[1] // key.shape[1]
        step = -(-heads // 2) if self.group.size() in (2, 3) else heads
        for start in range(0, heads, step):
            end = start + step
            yield slice(start * queries_per_key, end * queries_per_key), slice(start, end)

    def _get_tile(self, source: int) -> _ScoreTile | None:
        rank, rank_count, half = self.group.rank(), self.group.size(), self.token_count // 2
        if not self.is_causal:
            is_padded = self.length < self.token_count * rank_count
            key_count = self.token_count
            if is_padded:
                key_count = count_unpadded_tokens(self.length, source, rank_count)
            return _ScoreTile(_ALL, slice(key_count), False) if key_count else None
        if source == rank:
            return _ScoreTile(_ALL, _ALL, True)
        # The two chunks of an earlier rank enclose the local ones. A later rank's lie between them.
        if source < rank:
            return _ScoreTile(_ALL, slice(half), False)
        return _ScoreTile(slice(half, None), _ALL, False)


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, schedule: _RingSchedule
    ) -> Tensor:
        batch, heads, tokens, features = query.shape
        compute_dtype = torch.promote_types(query.dtype, torch.float32)
        # Store tokens before heads, as the kernels do, so that merging the heads needs no copy.
        out = query.new_zeros(batch, tokens, heads, features, dtype=compute_dtype).transpose(1, 2)
        lse = query.new_full((batch, heads, tokens), -torch.inf, dtype=compute_dtype)
        for query_heads, kv_heads in schedule.iter_head_groups(query, key):
            inputs = query[:, query_heads], key[:, kv_heads], value[:, kv_heads]
            _accumulate_attention(schedule, *inputs, out[:, query_heads], lse[:, query_heads])
        out = out.to(query.dtype)
        ctx.save_for_backward(query, key, value, out, lse)
        ctx.schedule = schedule
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, out, lse = ctx.saved_tensors
        grad_query = torch.zeros_like(query, dtype=lse.dtype)
        grad_key, grad_value = torch.empty_like(key), torch.empty_like(value)
        for query_heads, kv_heads in ctx.schedule.iter_head_groups(query, key):
            query_tensors = [
                tensor[:, query_heads] for tensor in (grad, query, out, lse, grad_query)
            ]
            kv_grads = _accumulate_gradients(
                ctx.schedule, key[:, kv_heads], value[:, kv_heads], query_tensors
            )
            grad_key[:, kv_heads], grad_value[:, kv_heads] = kv_grads.unbind(1)
        return grad_query.to(query.dtype), grad_key, grad_value, None


def _accumulate_attention(
    schedule: _RingSchedule, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor
) -> None:
    def visit(tile: _ScoreTile | None, key: Tensor, value: Tensor) -> None:
        if tile is None:
            return
        rows, columns, is_diagonal = tile
        inputs = query[:, :, rows], key[:, :, columns], value[:, :, columns]
        block_out, block_lse = run_attention_forward(*inputs, is_diagonal, schedule.scale)
        weight = torch.sigmoid(block_lse - lse[:, :, rows])  # the block's softmax fraction
        out[:, :, rows].lerp_(block_out.to(out.dtype), weight.unsqueeze(-1))
        lse[:, :, rows] = torch.logaddexp(lse[:, :, rows], block_lse)

    schedule.circulate(key, value, visit)


def _accumulate_gradients(
    schedule: _RingSchedule, key: Tensor, value: Tensor, query_tensors: Sequence[Tensor]
) -> Tensor:
    """Accumulate the query gradient, and return the key and value gradients stacked on dim 1."""

    def visit(tile: _ScoreTile | None, key: Tensor, value: Tensor) -> Tensor:
        kv_grads = key.new_zeros(len(key), 2, *key.shape[1:], dtype=query_tensors[-1].dtype)
        if tile is not None:
            rows, columns, is_diagonal = tile
            grad, query, out, lse, grad_query = (tensor[:, :, rows] for tensor in query_tensors)
            inputs = query, key[:, :, columns], value[:, :, columns]
            grads = run_attention_backward(grad, inputs, out, lse, is_diagonal, schedule.scale)
            grad_query += grads[0]
            kv_grads[:, 0, :, columns], kv_grads[:, 1, :, columns] = grads[1:]
        return kv_grads

    kv_grads = schedule.circulate(key, value, visit)
    assert kv_grads is not None
    return kv_grads


def _validate_inputs(
    query: Tensor, key: Tensor, value: Tensor, rank_count: int, is_causal: bool, length: int | None
) -> None:
    shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (query, key, value))
    shapes_match = query.ndim == 4 and key.shape == value.shape and query.shape[2:] == key.shape[2:]
    if not shapes_match or len(query) != len(key) or not query.numel() * key.numel():
        raise ValueError(
            "ring attention needs query, key and value of shape (batch, heads, tokens, features), "
            f"not empty and differing only in the query's heads, but got {shapes}"
        )
    if query.shape[1] % key.shape[1]:
        raise ValueError(
            f"ring attention: {key.shape[1]} key heads do not divide {query.shape[1]} query heads"
        )
    kernels = torch.backends.cuda  # these flags also apply to the CPU
    if not (kernels.flash_sdp_enabled() or kernels.mem_efficient_sdp_enabled()):
        raise ValueError("ring attention needs a fused kernel, and sdpa_kernel allows none here")
    tokens = query.shape[2]
    if is_causal and rank_count > 1 and tokens % 2:
        raise ValueError(
            f"causal ring attention needs two equal chunks on each rank, but got {tokens} tokens. "
            "Shard the sequence with shard_sequence, which pads it."
        )
    if (
        length not in (None, tokens * rank_count)
        and get_shard_length(length or 0, rank_count) != tokens
    ):
        raise ValueError(
            f"ring attention: shard_sequence does not split length={length} into {rank_count} "
            f"shards of {tokens} tokens. Pass the length of the full sequence, before padding."
        )
