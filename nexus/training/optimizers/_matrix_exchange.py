"""Gathers each sharded matrix on the rank that owns it, and scatters the result back.

Muon and SOAP need full matrices. An all-gather would repeat the computation on every rank, whereas
two all-to-alls divide it and send each element only twice. A stack of experts that is sharded by
expert needs no communication, because each shard holds full matrices.
"""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor

from nexus.training._utils import dtensor


class MatrixExchange:
    """The exchange for a replicated parameter: every rank computes, and nothing is sent."""

    rank = 0
    world_size = 1

    def __init__(self, param: Tensor) -> None:
        self.param = param

    def gather_to_owners(self, shards: Tensor, owners: Sequence[int]) -> Tensor:
        """Turn this rank's flattened shards, ordered by owner, into the matrices that it owns."""
        return shards.view(len(owners), *self.get_owned_shape(self.param.shape))

    def scatter_from_owners(self, matrices: Tensor, owners: Sequence[int]) -> Tensor:
        """Invert `gather_to_owners`."""
        return matrices.view(-1)

    def distribute_state(self, owned: Tensor, owner: int) -> Tensor:
        """Convert state that only `owner` holds into a tensor that a checkpoint can reshard."""
        if not isinstance(self.param, DTensor):
            return owned
        return DTensor.from_local(owned, self.param.device_mesh)

    def get_owned_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Return the shape in which the owner holds a state tensor of the given full shape."""
        return tuple(shape)

    def gather_state(self, saved: Tensor) -> Tensor:
        """Invert `distribute_state`. Every rank must call it."""
        return saved.full_tensor() if isinstance(saved, DTensor) else saved


class ExpertExchange(MatrixExchange):
    """The exchange for a stack that is sharded by expert: each rank owns its local experts."""

    param: DTensor

    def distribute_state(self, owned: Tensor, owner: int) -> Tensor:
        full = torch.empty(len(self.param), *owned.shape[1:], device="meta")
        mesh, placements = self.param.device_mesh, self.param.placements
        return DTensor.from_local(owned, mesh, placements, shape=full.shape, stride=full.stride())

    def get_owned_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return len(dtensor.get_local_tensor(self.param)), *shape[1:]

    def gather_state(self, saved: Tensor) -> Tensor:
        assert isinstance(saved, DTensor)
        return saved.redistribute(placements=self.param.placements).to_local()


class ShardExchange(MatrixExchange):
    """The all-to-all exchange along the first mesh axis that shards the parameter.

    Ranks along the other mesh axes repeat the computation.
    """

    param: DTensor

    def __init__(self, param: DTensor, axes: list[int]) -> None:
        super().__init__(param)
        self._mesh = param.device_mesh
        self._group = self._mesh.get_group(axes[0])
        self.rank, self.world_size = self._group.rank(), self._group.size()
        placement = param.placements[axes[0]]
        # FSDP2 with tensor parallelism shards a matrix twice, so it is resharded to one axis first.
        self._is_single_shard = len(axes) == 1 and type(placement) is Shard
        self._dim = placement.dim if self._is_single_shard and isinstance(placement, Shard) else 0
        self._placements: list[Placement] = [Replicate()] * self._mesh.ndim
        self._placements[axes[0]] = Shard(self._dim)

        length = param.shape[self._dim]
        chunk_size = math.ceil(length / self.world_size)
        self._lengths = [
            max(min(chunk_size, length - rank * chunk_size), 0) for rank in range(self.world_size)
        ]
        leading, trailing = param.shape[: self._dim], param.shape[self._dim + 1 :]
        self._shapes = [(*leading, length, *trailing) for length in self._lengths]

    def gather_to_owners(self, shards: Tensor, owners: Sequence[int]) -> Tensor:
        if not self._is_single_shard:
            shape = dtensor.get_local_tensor(self.param).shape
            parts = shards.view(len(owners), *shape)
            shards = self._reshard(parts, self.param.placements, self._placements)
        send_sizes, receive_sizes = self._compute_split_sizes(owners)
        chunks = self._all_to_all(shards, send_sizes, receive_sizes).split(receive_sizes)
        count = owners.count(self.rank)
        stacks = [p.view(count, *shape) for p, shape in zip(chunks, self._shapes, strict=True)]
        return torch.cat(stacks, self._dim + 1)

    def scatter_from_owners(self, matrices: Tensor, owners: Sequence[int]) -> Tensor:
        chunks = matrices.view(-1, *self.param.shape).split(self._lengths, self._dim + 1)
        send_sizes, receive_sizes = self._compute_split_sizes(owners)
        shards = self._all_to_all(
            torch.cat([p.flatten() for p in chunks]), receive_sizes, send_sizes
        )
        if self._is_single_shard:
            return shards
        parts = shards.view(len(owners), *self._shapes[self.rank])
        return self._reshard(parts, self._placements, self.param.placements)

    def distribute_state(self, owned: Tensor, owner: int) -> Tensor:
        dist.broadcast(owned, group=self._group, group_src=owner)
        return distribute_tensor(owned, self._mesh, self._placements, src_data_rank=None)

    def _compute_split_sizes(self, owners: Sequence[int]) -> tuple[list[int], list[int]]:
        """Return the element counts sent to each owner, and received from each rank."""
        sizes = [math.prod(shape) for shape in self._shapes]
        send_sizes = [owners.count(rank) * sizes[self.rank] for rank in range(self.world_size)]
        return send_sizes, [owners.count(self.rank) * size for size in sizes]

    def _all_to_all(self, vector: Tensor, sent: list[int], received: list[int]) -> Tensor:
        result = vector.new_empty(sum(received))
        dist.all_to_all_single(result, vector, received, sent, group=self._group)
        return result

    def _reshard(self, parts: Tensor, old: Sequence[Placement], new: Sequence[Placement]) -> Tensor:
        shape, stride = self.param.shape, self.param.stride()
        dtensors = (
            DTensor.from_local(p, self._mesh, old, shape=shape, stride=stride) for p in parts
        )
        return torch.cat([t.redistribute(placements=new).to_local().flatten() for t in dtensors])


def create_exchange(param: Tensor, is_matrix_batch: bool) -> MatrixExchange:
    if not isinstance(param, DTensor):
        return MatrixExchange(param)
    axes = [axis for axis, placement in enumerate(param.placements) if not placement.is_replicate()]
    if is_matrix_batch and [param.placements[axis] for axis in axes] == [Shard(0)]:
        return ExpertExchange(param)
    return ShardExchange(param, axes) if axes else MatrixExchange(param)
