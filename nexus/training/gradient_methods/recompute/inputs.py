"""Saves the arguments of a checkpointed call and restores them for its recomputation.

Most tensors are saved by reference. A tensor that the call mutates is saved as a copy of its
original values. Inside a segment, an output of the previous block is not saved, because that block
recomputes it.
"""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from nexus._torch import get_version_counter, tree_flatten, tree_unflatten
from nexus.training.gradient_methods.recompute.mutation_tracking import TensorBackups
from nexus.training.gradient_methods.storage import (
    SavedTensorGroup,
    copy_with_attributes,
    get_footprint,
    get_record_attributes,
    iter_tensors,
)


class SegmentOutput:
    """A block's outputs, saved inside its checkpoint so that loading them recomputes the block."""

    def __init__(self, output: Any) -> None:
        tensors = [tensor for tensor in iter_tensors(output) if get_footprint(tensor)]
        self.indices = {_get_content_key(tensor): index for index, tensor in enumerate(tensors)}
        self.saved = SavedTensorGroup(tensors)


def _get_content_key(tensor: Tensor) -> Hashable:
    """Return a key that is equal for a tensor and the aliases that hooks such as FSDP2's create."""
    if not (storage_keys := tuple(get_footprint(tensor))):
        return None
    layout = tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
    return storage_keys, layout, get_version_counter(tensor)


class _ArgumentTemplate:
    """A copy of nested arguments without their tensors, which later mutations do not affect."""

    def __init__(self, tree: Any, tensors: dict[int, Tensor], include_records: bool = True) -> None:
        """Add the tensors of `tree` to `tensors` by `id`, as attention tests `query is key`."""
        self._leaves, self._structure = tree_flatten(tree)
        self._keys: dict[int, int] = {}
        self._records: dict[int, _ArgumentTemplate] = {}
        for index, leaf in enumerate(self._leaves):
            if isinstance(leaf, Tensor):
                tensors[id(leaf)] = leaf
                self._keys[index], self._leaves[index] = id(leaf), None
            elif include_records and (attributes := get_record_attributes(leaf)):
                self._records[index] = _ArgumentTemplate(attributes, tensors, include_records=False)
                self._leaves[index] = copy_with_attributes(leaf, self._records[index].fill({}))

    def fill(self, tensors: Mapping[int, Tensor]) -> Any:
        leaves = list(self._leaves)
        for index, key in self._keys.items():
            leaves[index] = tensors.get(key)
        for index, attributes in self._records.items():
            leaves[index] = copy_with_attributes(leaves[index], attributes.fill(tensors))
        return tree_unflatten(leaves, self._structure)


class CallInputs:
    """The arguments of one call. `segment_output` is the previous block's output, if any."""

    def __init__(
        self, arguments: Any, segment_output: SegmentOutput | None, expect_mutations: bool
    ) -> None:
        self._tensors: dict[int, Tensor] = {}
        self._template = _ArgumentTemplate(arguments, self._tensors)
        self._needs_grad = {key: tensor.requires_grad for key, tensor in self._tensors.items()}
        self.backups = TensorBackups(expect_mutations)
        for tensor in self._tensors.values():
            self.backups.track(tensor)

        indices = segment_output.indices if segment_output else {}
        self._segment_indices = {
            key: indices[_get_content_key(tensor)]
            for key, tensor in self._tensors.items()
            if indices and _get_content_key(tensor) in indices
        }
        self._segment_output = segment_output if self._segment_indices else None
        self._saved_keys = [key for key in self._tensors if key not in self._segment_indices]
        self._saved: SavedTensorGroup | None = None
        self.mutated_keys: set[int] = set()

    def get_devices(self) -> set[torch.device]:
        return {tensor.device for tensor in self._tensors.values()}

    def save(self) -> list[Tensor]:
        """Save the tensors after the forward pass, and return those that are now retained."""
        self.backups.finish()
        retained = list(self._get_original_tensors().values())
        self._saved = SavedTensorGroup(retained)
        del self._tensors, self.backups
        return retained

    def load(self) -> Any:
        """Return the `(args, kwargs)` for the recomputation, detached from the graph."""
        if self._saved:
            tensors = dict(zip(self._saved_keys, self._saved.load(), strict=True))
        else:  # the call runs a backward pass itself, so it is recomputed before it returns
            tensors = self._get_original_tensors()
        if self._segment_output:
            outputs = self._segment_output.saved.load()
            tensors |= {key: outputs[index] for key, index in self._segment_indices.items()}
        for key, tensor in tensors.items():
            tensor = tensor.detach().requires_grad_(self._needs_grad[key])
            tensors[key] = tensor.clone() if key in self.mutated_keys else tensor
        return self._template.fill(tensors)

    def _get_original_tensors(self) -> dict[int, Tensor]:
        self.mutated_keys = set(copies := self.backups.copies)
        return {key: copies.get(key, self._tensors[key]) for key in self._saved_keys}
