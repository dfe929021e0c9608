"""Matches the contents of a checkpoint to the live state, and reports any mismatch."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from nexus.training._utils.process_group import get_rank, get_world_size
from nexus.training.checkpoint.serialization import DTYPES, KeyPath, decode_tree, format_names
from nexus.training.checkpoint.stateful import (
    ComponentState,
    ModuleAdapter,
    OptimizerAdapter,
    StatefulAdapter,
)
from nexus.training.checkpoint.storage import read_manifest, read_tensors

Allocator = Callable[[KeyPath, Any, torch.Size, torch.dtype], Tensor]


class CheckpointReader:
    """Decodes a checkpoint's values with uninitialized tensors, which `read_tensors` fills."""

    def __init__(self, directory: Path | str) -> None:
        self._directory = Path(directory).expanduser()
        self._destinations: dict[str, Tensor] = {}
        self.manifest = read_manifest(self._directory)
        self.saved_world_size = len(self.manifest["ranks"])
        self.unrestored_names: list[str] = []  # components whose per-rank state was not restored
        self._is_same_world_size = self.saved_world_size == get_world_size()

    def require_component(self, name: str, kind: str) -> None:
        kinds = self.manifest["kinds"]
        if name not in kinds:
            raise ValueError(f"it has no {name}, only {', '.join(kinds)}")
        if kinds[name] != kind:
            raise ValueError(
                f"its {name} is of type {kinds[name]}, but this run's is of type {kind}"
            )

    def get_nodes(self, component: str, preferred_rank: int) -> dict[str, tuple[Any, int | None]]:
        """Return each encoded value of `component`, with the rank that owns it or None if shared.

        Per-rank values come from `preferred_rank`, or else from the lowest rank that has them.
        """
        ranks = self.manifest["ranks"]
        shared = {name: (node, None) for name, node in self.manifest["shared"][component].items()}
        per_rank: dict[str, tuple[Any, int | None]] = {}
        for rank in (preferred_rank, *range(len(ranks))):
            for name, node in ranks[rank]["parts"].get(component, {}).items():
                per_rank.setdefault(name, (node, rank))
        return per_rank | shared

    def decode_component(
        self, name: str, adapter: StatefulAdapter, live: ComponentState, global_keys: set[str]
    ) -> ComponentState:
        self.require_component(name, get_component_kind(adapter))
        nodes = self.get_nodes(name, preferred_rank=get_rank() if self._is_same_world_size else 0)
        can_restore_per_rank = (
            self._is_same_world_size
            or isinstance(adapter, ModuleAdapter)
            or self._is_equal_on_all_ranks(name)
        )
        if not can_restore_per_rank and not isinstance(adapter, OptimizerAdapter):
            raise ValueError(
                f"its {name} differs between the {self.saved_world_size} ranks that saved it, so "
                f"it cannot be loaded at world size {get_world_size()}. To load the rest, omit it "
                "from the TrainingState"
            )
        saved_names = adapter.resolve_saved_names(live, self.decode_structure(name))
        saved_names |= {key: key for key in live.per_rank}
        if missing := [key for key, saved_name in saved_names.items() if saved_name not in nodes]:
            raise ValueError(
                f"it belongs to a different model: its {name} lacks {format_names(missing)}"
            )
        unexpected = [key for key in nodes if key not in global_keys]
        if unexpected and isinstance(adapter, ModuleAdapter):
            raise ValueError(
                f"it belongs to a different model: its {name} also has {format_names(unexpected)}"
            )

        def decode_entry(key: str, value: Any) -> Any:
            node, rank = nodes[saved_names[key]]
            return self.decode_value(node, (key,), {key: value}, adapter.allocate_destination, rank)

        shared = {key: decode_entry(key, value) for key, value in live.shared.items()}
        if not can_restore_per_rank:  # an optimizer's per-rank extras, such as error feedback
            self.unrestored_names.append(name)
            return ComponentState(shared, live.per_rank)
        return ComponentState(
            shared, {key: decode_entry(key, value) for key, value in live.per_rank.items()}
        )

    def decode_structure(self, component: str) -> dict[str, Any]:
        """Return the shared values of `component`, with an empty placeholder for each tensor."""
        placeholder = torch.empty(0)
        nodes = self.manifest["shared"][component]
        return {name: decode_tree(node, lambda *_: placeholder) for name, node in nodes.items()}

    def decode_rank_state(self, live: dict[str, Any]) -> dict[str, Any]:
        nodes = self.manifest["ranks"][get_rank()]["rank_state"] if self._is_same_world_size else {}
        self.unrestored_names += [name for name in live if name not in nodes]
        allocate = StatefulAdapter(None).allocate_destination
        return {
            name: self.decode_value(nodes[name], (name,), live, allocate, get_rank())
            for name in live
            if name in nodes
        }

    def decode_value(
        self, node: Any, keys: KeyPath, live: Any, allocate: Allocator, rank: int | None = None
    ) -> Any:
        def fetch(keys: KeyPath, name: str) -> Tensor:
            name = self._resolve_tensor_name(name, rank)
            entry = self.manifest["tensors"][name]
            shape, dtype = torch.Size(entry["shape"]), DTYPES[entry["dtype"]]
            if name not in self._destinations:
                self._destinations[name] = allocate(keys, _get_at_path(live, keys), shape, dtype)
            return self._destinations[name]

        return decode_tree(node, fetch, keys)

    def read_tensors(self) -> None:
        read_tensors(self._directory, self.manifest, self._destinations)

    def _resolve_tensor_name(self, name: str, rank: int | None) -> str:
        qualified_name = get_rank_qualified_name(name, rank)
        return qualified_name if qualified_name in self.manifest["tensors"] else name

    def _is_equal_on_all_ranks(self, component: str) -> bool:
        def summarize_rank(rank: int) -> Any:
            def get_checksums(_: KeyPath, name: str) -> Any:
                chunks = self.manifest["tensors"][self._resolve_tensor_name(name, rank)]["pieces"]
                return [chunk[-1] for chunk in chunks]

            nodes = self.manifest["ranks"][rank]["parts"].get(component, {})
            return repr([decode_tree(node, get_checksums) for node in nodes.values()])

        return len(set(map(summarize_rank, range(self.saved_world_size)))) == 1


def get_rank_qualified_name(name: str, rank: int | None) -> str:
    return name if rank is None else f"{rank}:{name}"


def _get_at_path(tree: Any, keys: KeyPath) -> Any:
    for key in keys:
        try:
            tree = tree[key]
        except (LookupError, TypeError):
            return None
    return tree


def get_component_kind(adapter: StatefulAdapter) -> str:
    """Return the type to store. torch's optimizers and schedulers accept each other's state."""
    if isinstance(adapter, OptimizerAdapter) or isinstance(adapter.target, LRScheduler):
        return type(adapter.target).__name__
    return "module" if isinstance(adapter, ModuleAdapter) else "object"
