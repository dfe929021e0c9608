"""Removes the wrapper modules of DDP, `torch.compile` and torch's activation checkpointing."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel

_COMPILED_CHILD = "_orig_mod"
_WRAPPER_CHILDREN = (_COMPILED_CHILD, "_checkpoint_wrapped_module")


def unwrap_module(module: nn.Module) -> nn.Module:
    """Return the module inside any nesting of DDP and `torch.compile` wrappers."""
    if isinstance(module, DistributedDataParallel):
        return unwrap_module(module.module)
    if _COMPILED_CHILD in dict(module.named_children()):
        return unwrap_module(module.get_submodule(_COMPILED_CHILD))
    return module


def get_canonical_name(name: str) -> str:
    """Return the qualified `name` of a parameter or submodule without the wrappers' components."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_CHILDREN)
