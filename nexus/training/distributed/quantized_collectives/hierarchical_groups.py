"""Two-hop collectives, in which each byte crosses the slow inter-node link only once.

A rank's inter-node peers are the ranks with the same local index on the other nodes. An all-gather
runs among those peers first, and then within the node. A reduction uses the opposite order.
"""

import math
import os
import socket
from collections import Counter
from dataclasses import dataclass
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from nexus.training._utils.mesh import Mesh
from nexus.training.distributed._torch import all_gather_flat


@dataclass(frozen=True)
class CommGroup:
    """A process group. With `group=None` it is this rank alone, and sends nothing."""

    group: dist.ProcessGroup | None = None

    @property
    def size(self) -> int:
        return 1 if self.group is None else self.group.size()

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank()

    def all_gather(self, chunk: Tensor) -> Tensor:
        """Return every rank's `chunk`, stacked along a new first dimension."""
        if self.size == 1:
            return chunk.unsqueeze(0)
        chunks = chunk.new_empty(self.size, *chunk.shape)
        all_gather_flat(chunks.view(-1), chunk.reshape(-1), self.group)
        return chunks

    def drop_local_chunk(self, chunks: Tensor) -> Tensor:
        """Return a copy of `chunks`, which has one entry per rank, without this rank's entry."""
        return torch.cat((chunks[: self.rank], chunks[self.rank + 1 :]))

    def all_to_all(self, chunks: Tensor) -> Tensor:
        """Send one chunk to each other rank, and return the chunks received from them."""
        received = torch.empty_like(chunks)
        counts = [int(rank != self.rank) for rank in range(self.size)]
        dist.all_to_all_single(received, chunks, counts, counts, self.group)
        return received


@dataclass(frozen=True)
class HierarchicalGroups:
    """The ranks that share a model's shards. Rank r is on node `r // intra_node.size`."""

    intra_node: CommGroup
    inter_node: CommGroup = CommGroup()

    @classmethod
    def from_mesh(cls, mesh: Mesh, ranks_per_node: int | None) -> Self:
        size = count_replicas_per_node(mesh, ranks_per_node)
        if size == mesh.dp * mesh.cp:
            return cls(CommGroup(mesh.replicas.get_group()))
        hybrid_mesh = mesh.get_hybrid_mesh(size)
        return cls(
            CommGroup(hybrid_mesh.get_group("shard")), CommGroup(hybrid_mesh.get_group("replicate"))
        )

    @property
    def size(self) -> int:
        return self.inter_node.size * self.intra_node.size

    def all_gather_intra_node(self, from_peers: Tensor) -> Tensor:
        """Complete an all-gather: turn the result of the inter-node hop into one row per rank."""
        return self.intra_node.all_gather(from_peers).transpose(0, 1).flatten(0, 1)


def count_replicas_per_node(mesh: Mesh, ranks_per_node: int | None = None) -> int:
    """Return how many of the ranks that hold the same weights are on one node."""
    ranks_per_node, world_size = ranks_per_node or _count_ranks_per_node(), dist.get_world_size()
    if world_size % ranks_per_node:
        raise ValueError(
            f"nodes of {ranks_per_node} ranks do not divide the world size of {world_size}. Start "
            "the same number of ranks on each node, and pass that number as ranks_per_node."
        )
    return math.gcd(max(ranks_per_node // mesh.tp, 1), mesh.dp * mesh.cp)


def _count_ranks_per_node() -> int:
    """All-gather the node IDs, so that every rank rejects uneven nodes with the same error."""
    if dist.get_backend() == "fake":
        return dist.get_world_size()
    nodes = [""] * dist.get_world_size()
    dist.all_gather_object(nodes, os.environ.get("GROUP_RANK", socket.gethostname()))
    size = nodes.count(nodes[0])
    if nodes != [node for node in dict.fromkeys(nodes) for _ in range(size)]:
        raise ValueError(
            f"the nodes hold {list(Counter(nodes).values())} ranks. Start the same number on each "
            "node, with consecutive rank numbers, or set ranks_per_node or shard_size."
        )
    return size
