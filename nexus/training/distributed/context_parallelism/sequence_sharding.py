"""Assigns the tokens of a sequence to the ranks of a context-parallel group.

Under a causal mask, late tokens cost more than early ones. So a sequence is split into 2N chunks
for N ranks, and rank r takes chunks r and 2N - 1 - r. Every rank then has the same amount of work
at every ring step. A length that 2N does not divide is padded at the end.
"""

import math

import torch
import torch.distributed as dist
from torch import Tensor


def shard_sequence(
    tensor: Tensor, group: dist.ProcessGroup, dim: int = 1, fill: float = 0
) -> Tensor:
    """Return this rank's shard of full sequences.

    Args:
        tensor: The full sequences, identical on all ranks of `group`.
        group: The context-parallel process group.
        dim: The sequence dimension.
        fill: The padding value. Use -100 for labels, so that the loss ignores the padding.
    """
    return get_sequence_shard(tensor, group.rank(), group.size(), dim, fill)


def sequence_positions(
    length: int, group: dist.ProcessGroup, device: torch.device | str | None = None
) -> Tensor:
    """Return the positions of this rank's tokens in the full sequence, with shape (1, tokens).

    Args:
        length: The length of the full sequence.
        group: The context-parallel process group.
        device: The device of the result.
    """
    return shard_sequence(torch.arange(length, device=device)[None], group)


def gather_sequence(
    shard: Tensor, group: dist.ProcessGroup, dim: int = 1, length: int | None = None
) -> Tensor:
    """All-gather the shards into the full sequence, which inverts `shard_sequence`.

    The result is detached, so no gradient flows through it.

    Args:
        shard: This rank's shard.
        group: The context-parallel process group.
        dim: The sequence dimension.
        length: The length before padding. None keeps the padding.
    """
    shard = shard.detach().contiguous()
    shards = [torch.empty_like(shard) for _ in range(group.size())]
    dist.all_gather(shards, shard, group=group)
    early, late = zip(*(shard.chunk(2, dim) for shard in shards), strict=True)
    full = torch.cat((*early, *reversed(late)), dim)
    return full if length is None else full.narrow(dim, 0, length)


def get_sequence_shard(
    tensor: Tensor, rank: int, rank_count: int, dim: int = 1, fill: float = 0
) -> Tensor:
    length = tensor.shape[dim]
    if not length:
        raise ValueError(f"there is no sequence to shard: axis {dim} of {tensor.shape} is empty")
    chunks = [tensor.narrow(dim, *span) for span in _get_chunk_spans(length, rank, rank_count)]
    shape = list(tensor.shape)
    shape[dim] = get_shard_length(length, rank_count) - sum(chunk.shape[dim] for chunk in chunks)
    return torch.cat((*chunks, tensor.new_full(shape, fill)), dim)


def get_shard_length(length: int, rank_count: int) -> int:
    return 2 * math.ceil(length / (2 * rank_count))


def count_unpadded_tokens(length: int, rank: int, rank_count: int) -> int:
    """Return the number of tokens of `rank` that precede its padding."""
    return sum(count for _, count in _get_chunk_spans(length, rank, rank_count))


def _get_chunk_spans(length: int, rank: int, rank_count: int) -> list[tuple[int, int]]:
    chunk_length = get_shard_length(length, rank_count) // 2
    starts = [min(index * chunk_length, length) for index in (rank, 2 * rank_count - 1 - rank)]
    return [(start, min(chunk_length, length - start)) for start in starts]
