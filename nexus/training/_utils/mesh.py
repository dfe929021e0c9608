"""The device mesh that every kind of parallelism shares, and the state that a model keeps of it.

Ranks fill a grid of pipeline x data x context x tensor. The last axis varies fastest, so the ranks
that communicate most are adjacent and on one node. Ranks along the data and context axes hold the
same weights and process different tokens. Together they are the replicas, over which DDP averages
and FSDP2 shards.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Self

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from nexus._torch import disable_dispatch_modes, unset_fake_temporarily

_STATE_ATTRIBUTE = "nexus_parallel_state"


class CannotSplitError(ValueError):
    """Context, tensor or pipeline parallelism would change what the model computes."""


@dataclass(frozen=True)
class Mesh:
    """The arrangement of all ranks. Create it with `build_mesh`.

    Without a pipeline, each process group is created at its first use, which all ranks must reach.

    Args:
        device_type: The type of the training device, such as "cuda".
        pp: The number of pipeline stages.
        dp: The data-parallel degree.
        cp: The context-parallel degree.
        tp: The tensor-parallel degree.
    """

    device_type: str
    pp: int
    dp: int
    cp: int
    tp: int

    @property
    def stage(self) -> int:
        """The index of this rank's pipeline stage."""
        return dist.get_rank() // (self.dp * self.cp * self.tp)

    @property
    def data_rank(self) -> int:
        """The index of this rank's part of a batch, out of `dp`. Equal indices load equal data."""
        return dist.get_rank() // (self.cp * self.tp) % self.dp

    @cached_property
    def pipeline(self) -> DeviceMesh:
        """The submesh that has one rank of each pipeline stage."""
        return self._get_submesh(1, pp=self.pp)

    @cached_property
    def replicas(self) -> DeviceMesh:
        """The submesh of the data- and context-parallel ranks, which hold the same weights."""
        return self._get_submesh(self.pp, replicas=self.dp * self.cp)

    @cached_property
    def context(self) -> DeviceMesh:
        """The submesh of the context-parallel ranks, which divide the same sequences."""
        return self._get_submesh(self.pp * self.dp, cp=self.cp)

    @cached_property
    def sequence_peers(self) -> DeviceMesh:
        """The submesh of the ranks that run the same blocks on the same sequences."""
        return self._get_submesh(self.pp * self.dp, shared=self.cp * self.tp)

    @cached_property
    def tensor(self) -> DeviceMesh:
        """The submesh of the tensor-parallel ranks, which divide the same layers."""
        return self._get_submesh(self.pp * self.dp * self.cp, tp=self.tp)

    def get_hybrid_mesh(self, shard_size: int) -> DeviceMesh:
        """Return the replicas as a 2-D submesh with the axes "replicate" and "shard".

        Args:
            shard_size: The number of adjacent ranks along "shard".
        """
        replica_count = self.dp * self.cp
        if shard_size < 1 or replica_count % shard_size:
            raise ValueError(
                f"groups of {shard_size} ranks do not divide the {replica_count} ranks that hold "
                "the same weights. Choose a shard_size that does."
            )
        return self._get_submesh(self.pp, replicate=replica_count // shard_size, shard=shard_size)

    def all_reduce_max(self, numbers: list[int]) -> list[int]:
        """Return the elementwise maximum over the `sequence_peers`.

        Args:
            numbers: This rank's values. The list has the same length on every rank.
        """
        if self.cp * self.tp == 1:
            return numbers
        group = self.sequence_peers.get_group()
        with disable_dispatch_modes():
            values = torch.tensor(numbers, device=self.device_type)
            dist.all_reduce(values, dist.ReduceOp.MAX, group)
            return values.tolist()

    def attach(self, model: nn.Module) -> None:
        """Record that a model is parallelized over this mesh, for the techniques applied later.

        Args:
            model: The model. It must not have a different mesh.
        """
        if (existing := mesh_of(model)) not in (None, self):
            raise ValueError(
                f"the model is already parallelized over {existing}, so it cannot use {self}"
            )
        if _STATE_ATTRIBUTE not in vars(model):
            ParallelState(self).attach(model)

    def __deepcopy__(self, memo: object) -> Self:
        return self  # process groups cannot be copied

    def _get_submesh(self, outer: int, **sizes: int) -> DeviceMesh:
        """Return consecutive axes of the grid. `outer` is the product of the sizes before them."""
        inner = dist.get_world_size() // (outer * math.prod(sizes.values()))
        # Omit axes of size 1, each of which would cost one process group per rank.
        axes = {"outer": outer, **sizes, "inner": inner}
        axes = {name: size for name, size in axes.items() if size > 1 or name in sizes}
        cache = _get_device_mesh_cache(dist.group.WORLD)
        key = self.device_type, tuple(axes.values()), tuple(axes)
        with unset_fake_temporarily():  # rank tensors must be real even under FakeTensorMode
            if key not in cache:
                cache[key] = init_device_mesh(key[0], key[1], mesh_dim_names=key[2])
            return cache[key][tuple(sizes)]


@dataclass(eq=False)
class ParallelState:
    """How a model is parallelized. FSDP2 and pipeline parallelism add their state in subclasses."""

    mesh: Mesh

    def attach(self, model: nn.Module) -> None:
        """Store this state on `model`, in place of any earlier one."""
        setattr(model, _STATE_ATTRIBUTE, self)


def get_parallel_state(model: nn.Module) -> ParallelState | None:
    """Return the state of `model`, looking through wrappers such as DDP."""
    states = (vars(module).get(_STATE_ATTRIBUTE) for module in model.modules())
    return next(filter(None, states), None)


@lru_cache(maxsize=1)
def _get_device_mesh_cache(world: object) -> dict[Hashable, DeviceMesh]:
    """Return the cache that all models share: torch never frees a group's sockets and threads."""
    return {}


def build_mesh(
    device_type: str, *, pp: int = 1, dp: int | None = None, cp: int = 1, tp: int = 1
) -> Mesh:
    """Arrange all ranks in a mesh. Call it on every rank.

    Args:
        device_type: The type of the training device, such as "cuda".
        pp: The number of pipeline stages.
        dp: The data-parallel degree. By default, the world size divided by the other degrees.
        cp: The context-parallel degree.
        tp: The tensor-parallel degree.
    """
    require_process_group("build_mesh")
    degrees = {"pp": pp, "dp": dp, "cp": cp, "tp": tp}
    specified = {name: degree for name, degree in degrees.items() if degree is not None}
    for name, degree in specified.items():
        require_degree(name, degree)
    world_size, product = dist.get_world_size(), math.prod(specified.values())
    if world_size % product or (dp is not None and product != world_size):
        factors = " x ".join(f"{name} {degree}" for name, degree in specified.items())
        relation = "divide" if dp is None else "equal"
        raise ValueError(
            f"the degrees {factors} multiply to {product}, which does not {relation} the world "
            f"size of {world_size}. Change a degree, or the number of ranks."
        )
    mesh = Mesh(device_type, pp, dp or world_size // product, cp, tp)
    if pp > 1:
        _create_groups(mesh)
    return mesh


def _create_groups(mesh: Mesh) -> None:
    """Create every process group now, because pipeline stages never run in lockstep later."""
    sizes = {
        "pipeline": mesh.pp,
        "replicas": mesh.dp * mesh.cp,
        "context": mesh.cp,
        "tensor": mesh.tp,
        "sequence_peers": mesh.cp * mesh.tp,
    }
    for axis, size in sizes.items():
        if size > 1:
            getattr(mesh, axis)


def mesh_of(model: nn.Module) -> Mesh | None:
    """Return the mesh over which a model is parallelized, or None.

    Args:
        model: The model, or a wrapper of it such as DDP.
    """
    return state.mesh if (state := get_parallel_state(model)) else None


def require_degree(name: str, degree: int) -> None:
    if not isinstance(degree, int) or isinstance(degree, bool) or degree < 1:
        raise ValueError(f"{name} is a number of ranks and must be 1 or more, not {degree!r}")


def require_process_group(caller: str) -> None:
    if not dist.is_initialized():
        raise RuntimeError(
            f"{caller} needs a process group. Start the program with torchrun and call "
            "torch.distributed.init_process_group() first."
        )
