"""Adapters that get and set each kind of object's state in a form independent of the world size.

`torch.distributed.checkpoint.state_dict` would run a hidden optimizer step to initialize the state,
and load only the keys that this creates. Here the checkpoint determines which keys are loaded.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import tensor as dtensor
from torch.distributed.tensor import DTensor, Shard
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from nexus.training._utils.module_wrappers import get_canonical_name, unwrap_module
from nexus.training._utils.weight_layouts import WeightLayout, get_weight_layout
from nexus.training.checkpoint.arguments import (
    apply_changed_arguments,
    get_group_arguments,
    get_scheduler_arguments,
    require_same_arguments,
)
from nexus.training.checkpoint.serialization import KeyPath, allocate_host_like, map_tensors
from nexus.training.optimizers.base import RuleOptimizer
from nexus.training.schedulers import set_learning_rates

_KERNEL_OPTIONS = ("fused", "foreach", "capturable")  # torch's; they depend on the device
_ARGUMENTS_KEY = "nexus_arguments"


class ComponentState(NamedTuple):
    shared: dict[str, Any]  # one global value per name: replicated or a DTensor
    per_rank: dict[str, Any]  # values that may differ between ranks


class StatefulAdapter:
    """Adapts any object with `state_dict` and `load_state_dict`."""

    def __init__(self, target: Any) -> None:
        self.target = target

    def get_state(self) -> ComponentState:
        return ComponentState({}, {"state": self.target.state_dict()})

    def set_state(self, state: ComponentState) -> None:
        self.target.load_state_dict(state.per_rank["state"])

    def resolve_saved_names(self, live: ComponentState, saved: Mapping[str, Any]) -> dict[str, str]:
        """Map each name in `live.shared` to the name under which it was saved."""
        return {name: name for name in live.shared}

    def allocate_destination(
        self, keys: KeyPath, live: Any, shape: torch.Size, dtype: torch.dtype
    ) -> Tensor:
        """Allocate the buffer for a saved tensor. `live` is the current value at `keys`, if any."""
        if isinstance(live, Tensor) and live.shape == shape:
            return allocate_host_like(live, dtype)
        return torch.empty(shape, dtype=dtype)

    def iter_named_objects(self) -> Iterator[tuple[str, Any]]:
        """Yield the objects that may have a `rank_state_dict`, with their qualified names."""
        yield "", self.target


class GeneratorAdapter(StatefulAdapter):
    def get_state(self) -> ComponentState:
        return ComponentState({}, {"state": self.target.get_state()})

    def set_state(self, state: ComponentState) -> None:
        self.target.set_state(state.per_rank["state"])


class SchedulerAdapter(StatefulAdapter):
    """Adapts a third-party scheduler, whose state dict would overwrite its arguments."""

    def __init__(self, scheduler: LRScheduler) -> None:
        self.target: LRScheduler = scheduler
        # A tuple of pairs, because a rollback halves the learning rates in dicts.
        self._arguments = tuple(get_scheduler_arguments(scheduler).items())

    def get_state(self) -> ComponentState:
        return ComponentState(
            {}, {"state": self.target.state_dict() | {_ARGUMENTS_KEY: self._arguments}}
        )

    def set_state(self, state: ComponentState) -> None:
        values = dict(state.per_rank["state"])
        saved = dict(values.pop(_ARGUMENTS_KEY, ()))
        require_same_arguments(type(self.target).__name__, saved, dict(self._arguments))
        self.target.load_state_dict(values)
        if isinstance(self.target, LambdaLR):  # its function is not saved, and may have changed
            pairs = zip(self.target.base_lrs, self.target.lr_lambdas, strict=True)
            lrs = [base_lr * function(self.target.last_epoch) for base_lr, function in pairs]
            set_learning_rates(self.target.optimizer, lrs)


class ModuleAdapter(StatefulAdapter):
    """Adapts a module, under its unwrapped names. Buffers are per rank, as BatchNorm needs."""

    def __init__(self, module: nn.Module) -> None:
        self.target: nn.Module = unwrap_module(module)

    def get_state(self) -> ComponentState:
        buffers = {
            get_canonical_name(name)
            for name, _ in self.target.named_buffers(remove_duplicate=False)
        }
        state = ComponentState({}, {})
        for key, value in self.target.state_dict().items():
            name = get_canonical_name(key)
            is_parameter = isinstance(value, Tensor) and name not in buffers
            is_replicated = is_parameter and not key.endswith("_extra_state")
            is_per_rank = not (is_replicated or isinstance(value, DTensor))
            (state.per_rank if is_per_rank else state.shared)[name] = value
        return state

    def set_state(self, state: ComponentState) -> None:
        # The live dict has the wrapped names, and the version metadata that modules read.
        values, saved = self.target.state_dict(), state.shared | state.per_rank
        values.update({key: saved[get_canonical_name(key)] for key in values})
        self.target.load_state_dict(values)

    def allocate_destination(
        self, keys: KeyPath, live: Any, shape: torch.Size, dtype: torch.dtype
    ) -> Tensor:
        is_weight = len(keys) == 1 and not keys[0].endswith("_extra_state")
        if is_weight and isinstance(live, Tensor) and live.shape != shape:
            raise ValueError(
                f"it belongs to a different model: {keys[0]} has shape {tuple(shape)} in the "
                f"checkpoint, and {tuple(live.shape)} in this model"
            )
        return super().allocate_destination(keys, live, shape, dtype)

    def iter_named_objects(self) -> Iterator[tuple[str, Any]]:
        return ((get_canonical_name(name), module) for name, module in self.target.named_modules())

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        named = self.target.named_parameters(remove_duplicate=False)
        return ((get_canonical_name(name), parameter) for name, parameter in named)


class OptimizerAdapter(StatefulAdapter):
    """Adapts an optimizer, keyed by parameter name. It also saves parameters of no module."""

    def __init__(self, optimizer: Optimizer, modules: Mapping[str, ModuleAdapter]) -> None:
        self.target: Optimizer = optimizer
        self._modules = modules
        self._params_by_name: dict[str, tuple[Tensor, dict[str, Any]]] = {}
        self._arguments: dict[Tensor, dict[str, Any]] = {}  # the initial ones
        for group in optimizer.param_groups:
            self._arguments |= dict.fromkeys(group["params"], get_group_arguments(optimizer, group))

    def get_state(self) -> ComponentState:
        saved = dict(self.target.state_dict())
        states, groups = dict(saved.pop("state")), saved.pop("param_groups")
        indices = [(index, group) for group in groups for index in group["params"]]
        shared = {}
        for (name, aliases, param), (index, group) in zip(
            self._list_named_params(), indices, strict=True
        ):
            options = {k: v for k, v in group.items() if k not in ("params", "param_names")}
            shared[name] = {"names": aliases, "options": options, "state": states.pop(index, {})}
            shared[name]["arguments"] = self._arguments.get(param, {})
            if not aliases:
                shared[name]["weight"] = param.detach()
        return ComponentState(shared, {"rest": saved | {"state": states}})

    @torch.no_grad()
    def set_state(self, state: ComponentState) -> None:
        names = {param: name for name, _, param in self._list_named_params()}
        indices = {param: index for index, param in enumerate(names)}
        states, groups = dict(state.per_rank["rest"]["state"]), []
        for group in self.target.param_groups:
            entries = [state.shared[names[param]] for param in group["params"]]
            members = _select_group_members(group, entries)
            options = [map_tensors(Tensor.tolist, entry["options"]) for entry in members]
            if any(member_options != options[0] for member_options in options):
                raise ValueError("its optimizer grouped the parameters differently")
            restored = dict(group)
            if entries:
                live = self._arguments.get(group["params"][0], {})
                saved = members[0].get("arguments", {})
                restored |= apply_changed_arguments(members[0]["options"], saved, live)
                restored |= {name: group[name] for name in _KERNEL_OPTIONS if name in group}
            if isinstance(lr := group.get("lr"), Tensor):
                restored["lr"] = torch.as_tensor(restored["lr"]).to(lr)
            groups.append(restored | {"params": [indices[param] for param in group["params"]]})
            for param, entry in zip(group["params"], entries, strict=True):
                if entry["state"]:
                    states[indices[param]] = _move_dtensors_to_param_device(param, entry["state"])
                if "weight" in entry:
                    param.copy_(entry["weight"])
        self.target.load_state_dict(
            state.per_rank["rest"] | {"state": states, "param_groups": groups}
        )

    def resolve_saved_names(self, live: ComponentState, saved: Mapping[str, Any]) -> dict[str, str]:
        # A tied weight has several names, of which a pipeline stage may know only one.
        saved_names = {alias: name for name, entry in saved.items() for alias in entry["names"]}
        return {name: saved_names.get(name, name) for name in live.shared}

    def allocate_destination(
        self, keys: KeyPath, live: Any, shape: torch.Size, dtype: torch.dtype
    ) -> Tensor:
        if keys[0] not in self._params_by_name or keys[1] == "options":
            return torch.empty(shape, dtype=dtype)
        param, group = self._params_by_name[keys[0]]
        follows_param = shape == param.shape
        if isinstance(self.target, RuleOptimizer) and keys[1] == "state":
            # Shape alone is ambiguous: a counter or a factor can have its parameter's shape.
            follows_param = keys[2] in ("y", *self.target._get_state_shapes(param, group))
        if follows_param and shape == param.shape:
            return allocate_host_like(param, dtype)
        if follows_param and shape and isinstance(param, DTensor):
            mesh = param.device_mesh
            placements = [Shard(0)] * mesh.ndim
            return dtensor.empty(shape, dtype=dtype, device_mesh=mesh, placements=placements).cpu()
        return torch.empty(shape, dtype=dtype)

    def _list_named_params(self) -> list[tuple[str, list[str], Tensor]]:
        aliases: dict[Tensor, list[str]] = {}
        for component_name, module in self._modules.items():
            for name, param in module.named_parameters():
                aliases.setdefault(param, []).append(
                    name if component_name == "model" else f"{component_name}:{name}"
                )
        named, unnamed_count, self._params_by_name = [], 0, {}
        for group in self.target.param_groups:
            for param in group["params"]:
                unnamed_count += param not in aliases
                name = aliases.get(param, [f"unnamed:{unnamed_count}"])[0]
                self._params_by_name[name] = param, group
                named.append((name, aliases.get(param, []), param))
        return named


def _select_group_members(group: dict[str, Any], entries: list[dict[str, Any]]) -> list[Any]:
    """Return the entries of the parameters that also belonged to `group` when they were saved.

    Earlier versions grouped stacked biases, and some heads, with the hidden matrices.
    """
    members = [
        entry
        for param, entry in zip(group["params"], entries, strict=True)
        if get_weight_layout(param) is not WeightLayout.STACKED_VECTORS
        and entry["options"].get("use_muon") == group.get("use_muon")
    ]
    return members or entries


def _move_dtensors_to_param_device(param: Tensor, state: dict[str, Any]) -> Any:
    """Move DTensor state, which an optimizer may all-gather before it moves the state itself."""
    return map_tensors(lambda t: t.to(param.device) if isinstance(t, DTensor) else t, state)
