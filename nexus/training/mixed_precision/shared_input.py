"""Quantizes an input once for the layers that share it, such as the query, key and value.

The cache holds one input, and exists only during a forward pass of the layers' parent. Compiled
code needs no cache, because the compiler merges identical operators.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from nexus._torch import get_saved_tensor_hooks, get_version_counter
from nexus.training._utils.forward_wrapper import list_forward_wrappers, wrap_forward
from nexus.training._utils.outer_layers import get_base_layer

Quantizations = dict[Hashable, Any]  # of one input, by the options that produced them


class _InputCache:
    def __init__(self) -> None:
        self.hooks = get_saved_tensor_hooks()
        self._input: Callable[[], Tensor | None] = lambda: None
        self._version = 0
        self._quantizations: Quantizations = {}

    def get_quantizations(self, inputs: Tensor) -> Quantizations:
        version = get_version_counter(inputs)
        if self._input() is not inputs or self._version != version:
            self._input, self._version, self._quantizations = weakref.ref(inputs), version, {}
        return self._quantizations


_CACHE: ContextVar[_InputCache | None] = ContextVar("input_cache", default=None)


def share_inputs(model: nn.Module, layers: Collection[nn.Module]) -> None:
    """Enable the cache for those of `layers` that have a sibling of the same input width."""
    for parent in model.modules():
        if isinstance(parent, nn.Sequential | nn.ModuleList | nn.ModuleDict):
            continue
        by_width = defaultdict(list)
        for layer in map(get_base_layer, parent.children()):
            if layer in layers:
                by_width[layer.in_features if isinstance(layer, nn.Linear) else layer.nx].append(
                    layer
                )
        siblings = [layer for group in by_width.values() if len(group) > 1 for layer in group]
        for layer in siblings:
            vars(layer)["may_share_input"] = True
        if siblings and all(w.call is not _run_with_cache for w in list_forward_wrappers(parent)):
            wrap_forward(parent, _run_with_cache)


def find_quantizations(inputs: Tensor) -> Quantizations | None:
    """Return the cached quantizations of `inputs`, to read and extend, or None without a cache."""
    # An inference tensor has no version counter to reveal an in-place edit.
    if torch.compiler.is_compiling() or (cache := _CACHE.get()) is None or inputs.is_inference():
        return None
    # Other hooks mean a checkpoint inside the parent, which is recomputed without the cache. Both
    # passes must run the same operators.
    return cache.get_quantizations(inputs) if cache.hooks == get_saved_tensor_hooks() else None


def _run_with_cache(_: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return forward(*args, **kwargs)
    token = _CACHE.set(_InputCache())
    try:
        return forward(*args, **kwargs)
    finally:
        _CACHE.reset(token)
