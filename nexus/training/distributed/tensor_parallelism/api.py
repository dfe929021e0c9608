"""Shards the projections of each tensor-parallel region, and adds the all-reduces around it.

Every parameter becomes a `DTensor`, which FSDP2, optimizers and checkpoints support. Each layer
computes on its plain local shard, so low-precision layers work unchanged, and operators avoid the
dispatch overhead of `DTensor`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from nexus._torch import is_fake, tree_flatten, tree_unflatten
from nexus.training._utils.forward_wrapper import wrap_forward
from nexus.training._utils.mesh import Mesh
from nexus.training._utils.rng import PerRankRNG, get_default_generator
from nexus.training.distributed.tensor_parallelism.regions import (
    TensorParallelConfig,
    TensorParallelRegion,
    find_checked_regions,
)
from nexus.training.mixed_precision.packed import unpacked_weights


def apply_tensor_parallel(
    model: nn.Module, mesh: Mesh, config: TensorParallelConfig | None = None
) -> nn.Module:
    """Apply tensor parallelism in place, before checkpointing and sharding, and return the model.

    The first rank of each group broadcasts its weights and its RNG state, because the ranks must
    apply the same dropout masks to replicated activations.

    Args:
        model: A language model with separate `nn.Linear` projections.
        mesh: The mesh, whose `tp` is the tensor-parallel degree.
        config: The names of the projections to shard. None uses the default names.

    Raises:
        CannotSplitError: If sharding would change the model's output.
    """
    plan_tensor_parallel(model, mesh, config or TensorParallelConfig(mesh.tp))()
    return model


def plan_tensor_parallel(
    model: nn.Module, mesh: Mesh, config: TensorParallelConfig
) -> Callable[[], None]:
    """Run the equivalence check, and return a function that parallelizes `model`."""
    return partial(_shard_model, model, mesh, find_checked_regions(model, mesh, config))


def _shard_model(model: nn.Module, mesh: Mesh, regions: list[TensorParallelRegion]) -> None:
    mesh.attach(model)
    region_modules = {module for region in regions for module in region.module.modules()}
    row_layers = {region.row_layer for region in regions}
    if not any(map(is_fake, model.parameters())):
        _broadcast_rng_state(mesh.tensor)
    with unpacked_weights(model):
        _distribute_parameters(model, regions, mesh.tensor)
    for module in model.modules():
        if direct_params := dict(module.named_parameters(recurse=False, remove_duplicate=False)):
            flags = module in region_modules, module in row_layers
            wrap_forward(module, partial(_run_on_local_shards, tuple(direct_params), *flags))
    for region in regions:
        wrap_forward(region.module, partial(_run_and_all_reduce, mesh.tensor))
        if region.uses_rng:
            _seed_region_dropout(region, mesh.tensor)


def _seed_region_dropout(region: TensorParallelRegion, mesh: DeviceMesh) -> None:
    """Use a per-rank RNG between the projections, where each rank has different activations."""
    rng = PerRankRNG(mesh.device_type, mesh.get_local_rank())
    for name in region.columns:
        region.module.get_submodule(name).register_forward_hook(rng.enter)
    region.row_layer.register_forward_pre_hook(rng.exit)
    wrap_forward(region.module, rng.run_forward_and_exit)


def _distribute_parameters(
    model: nn.Module, regions: list[TensorParallelRegion], mesh: DeviceMesh
) -> None:
    placements = {
        parameter: Shard(region.shard_dims[name])
        for region in regions
        for name, parameter in region.module.named_parameters()
        if name in region.shard_dims
    }
    distributed: dict[Tensor, nn.Parameter] = {}  # tied weights stay tied
    for module in model.modules():
        for name, param in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if param not in distributed:
                dtensor = distribute_tensor(
                    param.detach(), mesh, [placements.get(param, Replicate())]
                )
                distributed[param] = nn.Parameter(dtensor, param.requires_grad)
            setattr(module, name, distributed[param])


def _broadcast_rng_state(mesh: DeviceMesh) -> None:
    generator = get_default_generator(mesh.device_type)
    state = generator.get_state().to(mesh.device_type)
    dist.broadcast(state, group=mesh.get_group(), group_src=0)
    generator.set_state(state.cpu())


def _run_on_local_shards(
    names: tuple[str, ...],
    is_in_region: bool,
    is_row_layer: bool,
    module: nn.Module,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Run `forward` with each parameter shadowed by an attribute that holds its local tensor."""
    shards = {}
    for name in names:
        parameter = getattr(module, name)
        shards[name] = parameter.to_local()
        if is_in_region and parameter.placements[0].is_replicate():
            shards[name] = _all_reduce_in_backward(shards[name], parameter.device_mesh)
            if is_row_layer:  # every rank adds the bias, and the outputs are summed
                shards[name] = shards[name] / parameter.device_mesh.size()
    vars(module).update(shards)
    try:
        return forward(*args, **kwargs)
    finally:
        for name in names:
            del vars(module)[name]


def _all_reduce_in_backward(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    """Return `tensor` unchanged, and sum its partial gradients over the ranks in backward."""
    return DTensor.from_local(tensor, mesh, [Replicate()]).to_local(grad_placements=[Partial()])


def _run_and_all_reduce(
    mesh: DeviceMesh, _: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    leaves, structure = tree_flatten((args, kwargs))
    leaves = [
        _all_reduce_in_backward(x, mesh) if isinstance(x, Tensor) and x.requires_grad else x
        for x in leaves
    ]
    args, kwargs = tree_unflatten(leaves, structure)
    output = forward(*args, **kwargs)
    partial_output = output[0] if isinstance(output, tuple) else output
    total = DTensor.from_local(partial_output, mesh, [Partial()]).full_tensor()
    return (total, *output[1:]) if isinstance(output, tuple) else total
