"""Initializes a model that was built on the meta device, one FSDP2 unit at a time.

Each unit is initialized in full and then sharded. Initializing the shards instead would repeat the
same rows on every rank of a CPU mesh, and make the weights depend on the world size.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from nexus._torch import is_in_dispatch_mode
from nexus.training.distributed.fsdp2.wrap_policy import FSDPUnit

ModuleInitializer = Callable[[nn.Module], object]


def materialize_unit(
    unit: FSDPUnit, model: nn.Module, device: torch.device, initialize: ModuleInitializer | None
) -> None:
    """Allocate and initialize the meta tensors of `unit`. Other tensors keep their values."""
    entries = [
        (member, name, old) for member in unit.members for name, old in _list_direct_tensors(member)
    ]
    if not any(old.is_meta for *_, old in entries):
        return
    placeholders = {old: _allocate_placeholder(old, device) for *_, old in entries}
    for member, name, old in entries:
        setattr(member, name, placeholders[old])
    with torch.no_grad():
        for member in unit.members:
            (initialize or _get_default_initializer(member, model))(member)
        if initialize is None and not is_in_dispatch_mode():
            _require_initialized(
                [(member, name) for member, name, old in entries if old.is_meta], model
            )
        replacements: dict[Tensor, Tensor] = {}  # keeps tied weights tied
        for member, name, old in entries:
            if old not in replacements:
                replacements[old] = (
                    _convert_like(old, getattr(member, name)) if old.is_meta else old
                )
            setattr(member, name, replacements[old])


def _list_direct_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [
        *module.named_parameters(recurse=False, remove_duplicate=False),
        *module.named_buffers(recurse=False, remove_duplicate=False),
    ]


def _allocate_placeholder(like: Tensor, device: torch.device) -> Tensor:
    tensor = torch.full(like.shape, _get_sentinel(like.dtype), dtype=like.dtype, device=device)
    return nn.Parameter(tensor, like.requires_grad) if isinstance(like, nn.Parameter) else tensor


def _get_sentinel(dtype: torch.dtype) -> float:
    """Return a value with which no initializer fills an entire tensor."""
    if dtype == torch.bool:
        return False
    return math.nan if dtype.is_floating_point or dtype.is_complex else torch.iinfo(dtype).max


def _get_default_initializer(member: nn.Module, model: nn.Module) -> ModuleInitializer:
    # Hugging Face models initialize their submodules. The innermost model takes precedence.
    owners = [m for m in model.modules() if hasattr(m, "_init_weights") and member in m.modules()]
    return _reset_parameters if not owners else getattr(owners[-1], "_init_weights")  # noqa: B009


def _reset_parameters(module: nn.Module) -> None:
    # torch's MultiheadAttention and Transformer name the method with a leading underscore.
    if reset := getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None)):
        reset()


def _require_initialized(entries: list[tuple[nn.Module, str]], model: nn.Module) -> None:
    def is_uninitialized(tensor: Tensor) -> bool:
        is_sentinel = tensor.isnan() | (tensor == _get_sentinel(tensor.dtype))
        return tensor.numel() > 0 and bool(is_sentinel.all())

    if missing := [
        (member, name) for member, name in entries if is_uninitialized(getattr(member, name))
    ]:
        paths = {module: path for path, module in model.named_modules()}
        names = [f"{paths[member]}.{name}".lstrip(".") for member, name in missing]
        raise ValueError(
            f"wrap_model_fsdp2: {', '.join(names)} is on the meta device, and no "
            "reset_parameters() initializes it. Add that method, or pass initialize=, a function "
            "that is called on each module. It may do nothing if you load weights afterwards."
        )


def _convert_like(old: Tensor, values: Tensor) -> Tensor:
    """Return `values` as a DTensor or a quantized tensor, if `old` is one."""
    if type(old) in (Tensor, nn.Parameter):
        return values
    new = torch.empty_like(old, device=values.device)
    if isinstance(old, DTensor):
        values = distribute_tensor(values.detach(), old.device_mesh, old.placements)
    new.copy_(values)
    return nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
