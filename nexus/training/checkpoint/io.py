"""Writes a `TrainingState` to one checkpoint, and loads it at any world size.

A load reads and verifies everything in host memory before it modifies the live state, and restores
that state if a component's `load_state_dict` raises.
"""

import warnings
from collections import ChainMap
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from nexus.training._utils.process_group import all_gather_objects, get_rank, get_world_size
from nexus.training.checkpoint.errors import CheckpointError, propagate_rank_errors
from nexus.training.checkpoint.reader import (
    CheckpointReader,
    get_component_kind,
    get_rank_qualified_name,
)
from nexus.training.checkpoint.serialization import (
    KeyPath,
    encode_tree,
    format_key_path,
    format_names,
)
from nexus.training.checkpoint.storage import write_files
from nexus.training.checkpoint.training_state import StateSnapshot, TrainingState
from nexus.training.optimizers.schedule_free import ScheduleFreeAdamW, compute_averaged_weights


def write_checkpoint(
    state: TrainingState, directory: Path, context: str, **extra_fields: Any
) -> None:
    """Write `state` to the existing `directory`, with `extra_fields` in the manifest.

    Call it on every rank. `context` prefixes the message of any `CheckpointError`.
    """
    tensors: dict[str, Tensor] = {}

    def encode_values(values: dict[str, Any], prefix: str, is_per_rank: bool) -> dict[str, Any]:
        register = partial(_register_tensor, tensors, is_per_rank)
        return {key: encode_tree(value, register, (prefix, key)) for key, value in values.items()}

    with propagate_rank_errors(context):
        snapshot = state.get_snapshot()
        components = snapshot.components.items()
        shared = {name: encode_values(c.shared, name, False) for name, c in components}
        per_rank = {
            "parts": {name: encode_values(c.per_rank, name, True) for name, c in components},
            "rank_state": encode_values(snapshot.rank_state, "rank_state", True),
        }
        kinds = {name: get_component_kind(adapter) for name, adapter in state.components.items()}
        manifest = {"step": int(state.step), "best": state.best, "kinds": kinds, **extra_fields}
    all_shared, manifest["ranks"] = zip(*all_gather_objects((shared, per_rank)), strict=True)
    manifest["shared"] = {
        name: dict(ChainMap(*(rank_values.get(name, {}) for rank_values in all_shared)))
        for name in shared
    }
    with propagate_rank_errors(context):
        write_files(directory, tensors, manifest)


def load_checkpoint(state: TrainingState, path: Path | str) -> None:
    """Load a checkpoint into `state`. Call it on every rank.

    Components of the checkpoint that `state` does not have are ignored, so `TrainingState(model)`
    loads only the weights.

    Args:
        state: The state to restore. It may use another world size or parallelism than the saved
            one.
        path: The directory of one checkpoint.

    Raises:
        CheckpointError: On every rank, if the load failed. `state` is unchanged.
    """
    context = f"cannot load {path}"
    with propagate_rank_errors(context):
        reader = CheckpointReader(path)
    with propagate_rank_errors(context):
        backup = state.get_snapshot().copy()
    names = all_gather_objects(
        {name: [*p.shared, *p.per_rank] for name, p in backup.components.items()}
    )
    with propagate_rank_errors(context):
        components = {}
        for name, component in state.components.items():
            global_keys = {key for rank_values in names for key in rank_values.get(name, ())}
            components[name] = reader.decode_component(
                name, component, backup.components[name], global_keys
            )
        snapshot = StateSnapshot(
            reader.manifest["step"], components, reader.decode_rank_state(backup.rank_state)
        )
        reader.read_tensors()
    try:
        # Synchronize after each component, so that no rank blocks in a later component's collective
        # after another rank has failed.
        for name, loaded in snapshot.components.items():
            with propagate_rank_errors(f"{context}, because of its {name}"):
                state.components[name].set_state(loaded)
        with propagate_rank_errors(context):
            state.restore_snapshot(StateSnapshot(snapshot.step, {}, snapshot.rank_state))
    except BaseException:
        state.restore_snapshot(backup)
        raise
    state.best = reader.manifest["best"]
    saved_world_size, unrestored_names = reader.saved_world_size, reader.unrestored_names
    del backup, snapshot, components, reader  # a Rollback hook allocates another copy
    for hook in state.post_load_hooks:
        hook()
    if unrestored_names:
        warnings.warn(
            f"{path} was saved by {saved_world_size} rank(s) and loaded by {get_world_size()}. "
            f"Per-rank state was not restored for {format_names(unrestored_names)}, so training "
            "continues, but is not bitwise reproducible.",
            stacklevel=2,
        )


def export_state_dict(path: Path | str, component: str = "model") -> dict[str, Any]:
    """Read a module's full, dequantized state dict from a checkpoint, in a single process.

    The result fits the `load_state_dict` of the unwrapped model. With Schedule-Free it holds the
    averaged weights, which are the ones to evaluate.

    Args:
        path: The directory of one checkpoint, written under any parallelism.
        component: The name of the module in the `TrainingState`.

    Raises:
        CheckpointError: If the checkpoint cannot be read, or has no such module.
    """
    try:
        reader = CheckpointReader(path)
        reader.require_component(component, "module")
        weights = {
            name: reader.decode_value(node, (name,), None, _allocate_full_tensor, rank)
            for name, (node, rank) in reader.get_nodes(component, preferred_rank=0).items()
        }
        # In train mode, a Schedule-Free model holds the gradient point instead of the average.
        entries = [
            reader.decode_value(
                reader.manifest["shared"][owner][name], (), None, _allocate_full_tensor
            )
            for owner in reader.manifest["kinds"]
            for name, entry in reader.decode_structure(owner).items()
            if isinstance(entry, dict)
            and entry["options"].get("algorithm") == ScheduleFreeAdamW.algorithm
        ]
        reader.read_tensors()
    except (OSError, ValueError) as error:
        raise CheckpointError(f"cannot export {path}: {error}.") from error
    prefix = "" if component == "model" else f"{component}:"
    for entry in entries:
        if entry["state"] and entry["options"]["train_mode"]:
            names = [
                name.removeprefix(prefix) for name in entry["names"] if name.startswith(prefix)
            ]
            average = compute_averaged_weights(entry["options"], entry["state"])
            weights.update({name: average for name in names if name in weights})
    return weights


def _register_tensor(
    tensors: dict[str, Tensor], is_per_rank: bool, keys: KeyPath, tensor: Tensor
) -> str:
    name = format_key_path(keys)
    # The shards of a DTensor form one global tensor, even in per-rank state.
    rank = get_rank() if is_per_rank and not isinstance(tensor, DTensor) else None
    while get_rank_qualified_name(name, rank) in tensors:  # as with the keys 1 and "1"
        name += "'"
    tensors[get_rank_qualified_name(name, rank)] = tensor
    return name


def _allocate_full_tensor(
    keys: KeyPath, live: Any, shape: torch.Size, dtype: torch.dtype
) -> Tensor:
    return torch.empty(shape, dtype=dtype)
