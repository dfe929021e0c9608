"""Shards a model with torch's `fully_shard`, after adapting it to what that function supports."""

from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor

from nexus._torch import get_view_base, iter_inner_tensors, tree_flatten, tree_unflatten
from nexus.training._utils.mesh import Mesh, build_mesh, mesh_of, require_process_group
from nexus.training.distributed.data_parallel import reshard_model
from nexus.training.distributed.fsdp2.config import FSDP2Config
from nexus.training.distributed.fsdp2.meta_init import ModuleInitializer, materialize_unit
from nexus.training.distributed.fsdp2.state import FSDPState
from nexus.training.distributed.fsdp2.wrap_policy import find_units
from nexus.training.distributed.quantized_collectives.hierarchical_groups import (
    count_replicas_per_node,
)
from nexus.training.distributed.unused_parameters import allow_unused_parameters_in_fsdp
from nexus.training.gradient_methods import apply_selective_checkpointing
from nexus.training.mixed_precision import account_of, convert_to_fp8
from nexus.training.mixed_precision.batch_norm import upcast_batch_norms


def wrap_model_fsdp2(
    model: nn.Module,
    config: FSDP2Config | None = None,
    *,
    initialize: ModuleInitializer | None = None,
) -> nn.Module:
    """Shard a model in place over the ranks that hold the same weights, and return it.

    Each rank keeps a slice of the weights that it initialized, so seed all ranks identically. Build
    the optimizer afterwards.

    Args:
        model: The model, on any device, including the meta device.
        config: The FSDP2 options. None uses the defaults.
        initialize: Called on each module to initialize tensors that are on the meta device. By
            default, `reset_parameters()` or a Hugging Face model's `_init_weights` is used.
    """
    require_process_group("wrap_model_fsdp2")
    config = config or FSDP2Config()
    _require_shardable(model, config)
    mesh = mesh_of(model) or build_mesh(get_shard_device_type(model))
    shard_mesh = _get_shard_mesh(mesh, config)
    policies = _build_policies(config, mesh)
    convert_fp8_layers(model, config)
    mesh.attach(model)
    if config.checkpointing:
        apply_selective_checkpointing(model, config.checkpointing)
    scalar_names = [name for name, param in model.named_parameters() if param.ndim == 0]
    _make_parameters_shardable(model)
    upcast_batch_norms(model)

    units = find_units(model)
    device = torch.device(mesh.device_type)
    state = FSDPState(mesh, model, config, {}, scalar_names)
    # Initialize the root first, because its initializers may write to unsharded submodules.
    materialize_unit(units[-1], model, device, initialize)
    for unit in units:
        materialize_unit(unit, model, device, initialize)
        state.unit_params[unit.module] = unit.list_params(shard_mesh.shape[-1])
        unit.module.register_forward_hook(_clone_output_views)
        should_reshard = state.should_reshard_after_forward(unit.module)
        fully_shard(unit.module, mesh=shard_mesh, reshard_after_forward=should_reshard, **policies)
    model.register_forward_hook(_reshard_after_inference)
    allow_unused_parameters_in_fsdp(model, mesh.replicas.get_group(), mesh.device_type)

    blocks = [cast(FSDPModule, unit.module) for unit in units if unit.is_block]
    _configure_prefetch(blocks, config.prefetch)
    if shard_mesh.ndim == 2:
        _broadcast_to_replicas(model, shard_mesh.get_group("replicate"))
    if config.zero_plusplus:
        state.enable_zero_plusplus(config.zero_plusplus)
    elif config.fp8:
        state.enable_fp8_all_gather(shard_mesh.get_group(shard_mesh.ndim - 1))
    state.attach(model)
    return model


def convert_fp8_layers(model: nn.Module, config: FSDP2Config) -> None:
    if config.fp8 and not account_of(model).converted:
        convert_to_fp8(model)


def get_shard_device_type(model: nn.Module) -> str:
    """Return the device type to train on. A large model starts on the CPU or the meta device."""
    if torch.cuda.is_available() and dist.is_initialized() and "nccl" in dist.get_backend_config():
        return "cuda"
    return next((p.device.type for p in model.parameters() if not p.is_meta), "cpu")


def get_compute_device(model: nn.Module) -> torch.device:
    """Return the device for batches, which differs from the parameters' under `cpu_offload`."""
    parameter = next(model.parameters())
    if isinstance(parameter, DTensor) and parameter.device_mesh.device_type == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    return parameter.device


def _require_shardable(model: nn.Module, config: FSDP2Config) -> None:
    if not isinstance(config, FSDP2Config):
        raise TypeError(
            f"wrap_model_fsdp2 takes an FSDP2Config, not a {type(config).__name__}. For ZeRO++, "
            "pass FSDP2Config(zero_plusplus=ZeroPlusPlusConfig())."
        )
    if any(isinstance(module, FSDPModule) for module in model.modules()):
        raise ValueError(
            "this model is already sharded. Call wrap_model_fsdp2 once, on the root module."
        )
    if next(model.parameters(), None) is None:
        raise ValueError(f"this {type(model).__name__} has no parameters to shard")


def _get_shard_mesh(mesh: Mesh, config: FSDP2Config) -> DeviceMesh:
    if config.sharding_strategy != "hybrid":
        return mesh.replicas
    return mesh.get_hybrid_mesh(config.shard_size or count_replicas_per_node(mesh))


def _build_policies(config: FSDP2Config, mesh: Mesh) -> dict[str, Any]:
    if config.cpu_offload and "cpu:" not in dist.get_backend_config():
        raise ValueError(
            "cpu_offload=True keeps gradients on the host, so clipping and saving them need a "
            "CPU backend. Call init_process_group('cpu:gloo,cuda:nccl')."
        )
    mixed_precision = MixedPrecisionPolicy(config.param_dtype, config.reduce_dtype)
    cpu_offload = CPUOffloadPolicy(pin_memory=mesh.device_type != "cpu")
    return {
        "mp_policy": mixed_precision if config.mixed_precision else MixedPrecisionPolicy(),
        "offload_policy": cpu_offload if config.cpu_offload else OffloadPolicy(),
    }


def _configure_prefetch(blocks: list[FSDPModule], depth: int) -> None:
    for index, block in enumerate(blocks):
        block.set_modules_to_forward_prefetch(blocks[index + 1 : index + 1 + depth])
        block.set_modules_to_backward_prefetch(blocks[:index][::-1][:depth])


@torch.no_grad()
def _broadcast_to_replicas(model: nn.Module, group: dist.ProcessGroup) -> None:
    """Copy the first replica's shards to the others, because training only averages gradients."""
    for parameter in model.parameters():
        for tensor in iter_inner_tensors(cast(DTensor, parameter).to_local()):
            dist.broadcast(tensor, group=group, group_src=0)


def _make_parameters_shardable(model: nn.Module) -> None:
    """Make every parameter contiguous and at least 1-D, because FSDP2 shards along dimension 0."""
    for parameter in model.parameters():
        if parameter.ndim == 0 or not parameter.is_contiguous():
            parameter.data = torch.atleast_1d(parameter.data).contiguous()


def _clone_output_views(unit: nn.Module, inputs: Any, output: Any) -> Any:
    """Clone outputs that are views: an in-place operation on a view would drop FSDP2's hook."""

    def is_view(leaf: object) -> bool:
        return isinstance(leaf, Tensor) and leaf.requires_grad and get_view_base(leaf) is not leaf

    leaves, structure = tree_flatten(output)
    if not any(map(is_view, leaves)):
        return output
    return tree_unflatten([leaf.clone() if is_view(leaf) else leaf for leaf in leaves], structure)


def _reshard_after_inference(model: nn.Module, *_: object) -> None:
    """Free the unsharded weights if no backward pass will, or they would become stale."""
    if not torch.is_grad_enabled():
        reshard_model(model)
