"""Helpers that treat plain tensors and `DTensor`s uniformly."""

from collections.abc import Hashable

import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from nexus._torch import set_local_tensor


def get_local_tensor(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a `DTensor`, or a plain tensor unchanged."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def get_local_grad(param: Tensor) -> Tensor:
    """Return this rank's shard of `param.grad`, in the placements of `param`."""
    grad = param.grad
    assert isinstance(param, DTensor)
    assert isinstance(grad, DTensor)
    # Under tensor parallelism, a replicated weight can have a `Partial` gradient.
    if grad.placements != param.placements:
        grad = grad.redistribute(placements=param.placements)
    return grad.to_local()


def get_sharding_spec(param: Tensor) -> Hashable:
    """Return the device mesh and placements of a `DTensor`, or None for a plain tensor."""
    return (param.device_mesh, param.placements) if isinstance(param, DTensor) else None


def get_mesh_shape(tensor: Tensor) -> tuple[int, ...] | None:
    """Return the shape of a `DTensor`'s device mesh, or None for a plain tensor."""
    return tensor.device_mesh.shape if isinstance(tensor, DTensor) else None


def to_dtensor_like(param: Tensor, shard: Tensor) -> Tensor:
    """Wrap `shard` as this rank's part of a tensor that is sharded like `param`."""
    if not isinstance(param, DTensor):
        return shard
    # A DTensor inherits its shard's storage offset, which `async_save` would then misapply.
    placeholder = shard.as_strided(shard.shape, shard.stride(), storage_offset=0)
    dtensor = DTensor.from_local(
        placeholder, param.device_mesh, param.placements, shape=param.shape, stride=param.stride()
    )
    set_local_tensor(dtensor, shard)
    return dtensor


def sum_over_shards(param: Tensor, partial: Tensor) -> Tensor:
    """All-reduce `partial` in place over the ranks that hold different shards of `param`."""
    if isinstance(param, DTensor):
        for axis, placement in enumerate(param.placements):
            if not placement.is_replicate():
                dist.all_reduce(partial, group=param.device_mesh.get_group(axis))
    return partial
