"""Gathers a model's state dict on rank 0, one tensor at a time, as plain tensors on the host."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from nexus.training._utils.module_wrappers import unwrap_module
from nexus.training._utils.process_group import get_rank
from nexus.training.checkpoint.stateful import ModuleAdapter
from nexus.training.distillation.objective import StudentWithTemperature
from nexus.training.distributed.data_parallel import reshard_model
from nexus.training.distributed.fsdp2.state import find_scalar_parameters
from nexus.training.mixed_precision.packed import unpacked

TensorNames = tuple[str, ...]  # of one tensor; a tied weight has several


def unwrap_model(model: nn.Module) -> nn.Module:
    """Return the user's model from inside the wrappers of DDP, compilation and distillation."""
    model = unwrap_module(model)
    return unwrap_model(model.student) if isinstance(model, StudentWithTemperature) else model


def gather_weights(
    model: nn.Module, device: torch.device, stages: dist.ProcessGroup | None
) -> dict[str, Tensor]:
    """Return a copy of the full state dict on rank 0, and an empty one on the other ranks.

    Tied weights are one tensor under several names. Buffers are those of rank 0.

    Args:
        model: The unwrapped model, on every rank.
        device: The device on which the ranks exchange tensors.
        stages: This rank's pipeline group, if the model is one stage of a pipeline.
    """
    reshard_model(model)
    local_tensors = _group_tied_names(model)
    if stages is None:
        tensors = ((names, _gather_shards(t, device)) for names, t in local_tensors.items())
        return _copy_to_rank_zero(tensors)
    return _copy_to_rank_zero(_gather_stages(local_tensors, device, stages))


def restore_scalar_shapes(wrapped_model: nn.Module, weights: dict[str, Tensor]) -> None:
    """Undo FSDP2's reshaping of scalars to (1,) in `weights`, which `from_pretrained` rejects."""
    scalars = find_scalar_parameters(wrapped_model)
    for name, parameter in ModuleAdapter(unwrap_model(wrapped_model)).named_parameters():
        if parameter in scalars:
            weights[name].squeeze_()


def _group_tied_names(model: nn.Module) -> dict[TensorNames, Tensor]:
    adapter = ModuleAdapter(model)
    state, parameters = adapter.get_state(), dict(adapter.named_parameters())
    tensors = state.shared | state.per_rank
    names_by_id: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        names_by_id.setdefault(id(parameters.get(name, tensor)), []).append(name)
    return {tuple(names): tensors[names[0]] for names in names_by_id.values()}


def _gather_shards(tensor: Tensor, device: torch.device) -> Tensor:
    tensor = unpacked(tensor)
    if not isinstance(tensor, DTensor):
        return tensor
    on_device = tensor.to(device)  # `cpu_offload` keeps the shards on the host
    assert isinstance(on_device, DTensor)
    return on_device.full_tensor()


def _gather_stages(
    local_tensors: dict[TensorNames, Tensor], device: torch.device, stages: dist.ProcessGroup
) -> Iterator[tuple[TensorNames, Tensor]]:
    """Yield the tensors of all stages, each broadcast by the first stage that holds it."""
    local_specs = {names: (t.shape, t.dtype) for names, t in local_tensors.items()}
    specs_by_stage = [local_specs] * stages.size()
    dist.all_gather_object(specs_by_stage, local_specs, group=stages)
    sent: set[TensorNames] = set()
    for stage, specs in enumerate(specs_by_stage):
        for names, (shape, dtype) in specs.items():
            if names in sent:
                continue
            sent.add(names)
            if stage == stages.rank():
                tensor = _gather_shards(local_tensors[names], device).to(device).contiguous()
            else:
                tensor = torch.empty(shape, dtype=dtype, device=device)
            dist.broadcast(tensor, group=stages, group_src=stage)
            yield names, tensor


def _copy_to_rank_zero(tensors: Iterator[tuple[TensorNames, Tensor]]) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    try:
        for names, tensor in tensors if get_rank() == 0 else ():
            copy = tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
            weights |= dict.fromkeys(names, copy)
    finally:
        # The iterator runs collectives, which rank 0 must join even if its host memory ran out.
        for _ in tensors:
            pass
    return weights
