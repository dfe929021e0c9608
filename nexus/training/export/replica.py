"""A copy of a model's module tree that holds the gathered weights, for serialization only.

`save_pretrained` and PEFT's merge modify the model that they are called on, and need all of its
weights. A deep copy would duplicate shards, process groups and compiled graphs. Calling the
constructor would need its arguments, and would initialize adapters again.
"""

import copy
from typing import Any, cast

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

_CONFIG_ATTRIBUTES = ("config", "generation_config", "peft_config")
_INSTANCE_OVERRIDES = ("forward", "save_pretrained", "merge_and_unload")  # bound to the original


def build_replica(model: nn.Module, weights: dict[str, Tensor]) -> nn.Module:
    """Return a replica of `model` that holds the full state dict `weights`, without copying it."""
    config_memo: dict[int, Any] = {}  # a config that modules share stays shared
    replicas = {module: _copy_module(module, config_memo) for module in model.modules()}
    by_path: dict[str, nn.Module] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        by_path[path] = replicas[module]
        if path:
            parent_path, _, name = path.rpartition(".")
            setattr(by_path[parent_path], name, by_path[path])

    parameters: dict[Tensor, nn.Parameter] = {}  # tied weights stay tied
    for key, tensor in weights.items():
        path, _, name = key.rpartition(".")
        if (owner := by_path.get(path)) is None:  # a key that a state dict hook has renamed
            continue
        # A pipeline stage has plain attributes in place of the other stages' parameters.
        if name in vars(owner) or isinstance(getattr(owner, name, None), nn.Parameter):
            tensor = parameters.setdefault(tensor, nn.Parameter(tensor, requires_grad=False))
        setattr(owner, name, tensor)
    return replicas[model]


def _copy_module(module: nn.Module, config_memo: dict[int, Any]) -> nn.Module:
    module_class = next(c for c in type(module).__mro__ if not issubclass(c, FSDPModule))
    replica = cast(nn.Module, object.__new__(module_class))
    for name, value in vars(module).items():
        if name in _CONFIG_ATTRIBUTES:
            value = copy.deepcopy(value, config_memo)
        elif isinstance(value, dict | list | set):
            value = copy.copy(value)
        if name not in _INSTANCE_OVERRIDES:
            vars(replica)[name] = value
    return replica
