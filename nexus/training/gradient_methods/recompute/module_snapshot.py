"""Snapshots a block's modules before the forward pass and restores them for the recomputation.

Module state can change between the two passes: spectral norm iterates on a buffer, the first call
builds a lookup table, a list grows, `functional_call` substitutes weights, or `eval()` precedes
`backward()`. The recomputation runs on copies of the changed values, so it has no side effects.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parameter import is_lazy

from nexus.training.gradient_methods.recompute.mutation_tracking import TensorBackups
from nexus.training.gradient_methods.recompute.value_trees import (
    PRIMITIVE_TYPES,
    are_identical,
    can_snapshot,
    copy_tree,
    iter_leaves,
)

# torch's internal attributes, and the Hugging Face config that all layers share.
_SKIPPED_ATTRIBUTES = frozenset(vars(nn.Module())) - {"training"} | {"config"}
_ATTRIBUTE_DICTS = ("__dict__", "_buffers", "_parameters", "_modules")
_ABSENT = object()


class ModuleSnapshot:
    """The attributes, buffers and parameters of the modules that one checkpointed call runs."""

    def __init__(self, expect_mutations: bool) -> None:
        self.backups = TensorBackups(expect_mutations)
        self._modules: set[nn.Module] = set()
        self._snapshots: list[_DictSnapshot] = []
        self._empty_dicts: list[dict[str, Any]] = []  # about half of all dicts, with a faster path
        self._memo: dict[int, Any] = {}  # preserves the identity of a list that modules share
        self._scratch_ids: set[int] = set()  # tensors to copy, whose original values do not matter

    @contextmanager
    def capture(self, owner: object) -> Iterator[None]:
        """Snapshot `owner` if it is a module, or else each module that runs inside the context."""
        if isinstance(owner, nn.Module):
            self._add_module(owner)
            yield
        else:
            with register_module_forward_pre_hook(self._add_module):
                yield
        self.backups.finish()
        self._memo = {}

    def get_retained_tensors(self) -> list[Tensor]:
        """Return the tensors that only this snapshot keeps alive after the forward pass."""
        replaced = (
            snapshot.get_changed_values(set())
            for snapshot in self._snapshots
            if not snapshot.holds_parameters
        )
        tensors = (
            leaf
            for changed in replaced
            for leaf in iter_leaves(changed)
            if isinstance(leaf, Tensor)
        )
        return [*self.backups.copies.values(), *tensors]

    @contextmanager
    def restore_snapshot(self) -> Iterator[None]:
        """Set the captured state inside the context, and the current state again after it."""
        backups = self.backups.copies
        stale_ids = self._scratch_ids | backups.keys()

        def copy_if_stale(tensor: Tensor) -> Tensor:
            if id(tensor) not in stale_ids:
                return tensor
            copy = backups.get(id(tensor), tensor).detach().clone()
            return copy.requires_grad_(tensor.requires_grad)

        memo: dict[int, Any] = {}
        with ExitStack() as stack:
            for target in filter(None, self._empty_dicts):
                stack.enter_context(_patch_dict(target, dict.fromkeys(target, _ABSENT)))
            for snapshot in self._snapshots:
                if changed := snapshot.get_changed_values(stale_ids):
                    values = {
                        key: copy_tree(value, copy_if_stale, memo) for key, value in changed.items()
                    }
                    stack.enter_context(_patch_dict(snapshot.target, values))
            yield

    def _add_module(self, module: nn.Module, *_: Any) -> None:
        if torch.compiler.is_compiling() or module in self._modules:
            return
        for layer in module.modules():
            if layer not in self._modules:
                self._modules.add(layer)
                for name in _ATTRIBUTE_DICTS:
                    if target := getattr(layer, name):
                        self._snapshots.append(_DictSnapshot(layer, name, self._snapshot_value))
                    else:
                        self._empty_dicts.append(target)

    def _snapshot_value(self, snapshot: "_DictSnapshot", value: Any) -> Any:
        if type(value) is nn.Parameter:  # fast path
            self.backups.track(value, is_weight=True)
            return value
        return copy_tree(value, partial(self._track_tensor, snapshot), self._memo)

    def _track_tensor(self, snapshot: "_DictSnapshot", tensor: Tensor) -> Tensor:
        if tensor.grad_fn is not None:  # its graph may reference those of all earlier steps
            tensor = tensor.detach().requires_grad_()
        if snapshot.holds_statistics:
            self._scratch_ids.add(id(tensor))
        elif not is_lazy(tensor):
            self.backups.track(
                tensor, snapshot.holds_parameters or isinstance(tensor, nn.Parameter)
            )
        return tensor


class _DictSnapshot:
    """A snapshot of one of the dictionaries in which a module stores its attributes."""

    def __init__(
        self, layer: nn.Module, name: str, snapshot_value: Callable[["_DictSnapshot", Any], Any]
    ) -> None:
        self.target: dict[str, Any] = getattr(layer, name)
        self.holds_parameters = name == "_parameters"
        # BatchNorm does not read its running statistics while it updates them, so they need no
        # backup.
        self.holds_statistics = name == "_buffers" and vars(layer).get("track_running_stats")
        self._keys = set(self.target)
        self._values: dict[str, Any] = {}
        for key in self._keys - _SKIPPED_ATTRIBUTES if name != "_modules" else ():
            if type(value := self.target[key]) in PRIMITIVE_TYPES:
                self._values[key] = value
            elif can_snapshot(value):
                self._values[key] = snapshot_value(self, value)

    def get_changed_values(self, stale_ids: set[int]) -> dict[str, Any]:
        """Return the old values of the attributes that changed or hold a tensor in `stale_ids`."""
        has_same_keys = self.target.keys() == self._keys
        changed = {} if has_same_keys else dict.fromkeys(self.target.keys() - self._keys, _ABSENT)
        for key, value in self._values.items():
            current = self.target.get(key, _ABSENT)
            if (current is value and not stale_ids) or (
                self.holds_parameters and _is_resharded(value, current)
            ):
                continue
            if not (
                stale_ids.isdisjoint(map(id, iter_leaves(value))) and are_identical(value, current)
            ):
                changed[key] = value
        return changed


def _is_resharded(previous: object, current: object) -> bool:
    """Return whether FSDP2 swapped a sharded and an unsharded parameter, which it manages."""
    return type(previous) is not type(current) and isinstance(previous, nn.Parameter)


@contextmanager
def _patch_dict(target: dict[str, Any], values: dict[str, Any]) -> Iterator[None]:
    def assign_values(values: dict[str, Any]) -> None:
        for key, value in values.items():
            if value is _ABSENT:
                target.pop(key, None)
            else:
                target[key] = value

    current_values = {key: target.get(key, _ABSENT) for key in values}
    assign_values(values)
    try:
        yield
    finally:
        assign_values(current_values)
