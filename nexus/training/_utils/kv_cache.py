"""Disables the key-value cache of Hugging Face decoders, which only generation needs.

A decoder fills the cache in every forward pass by default. That holds each layer's keys and values
until the pass ends, and a recomputed block would append them a second time.
"""

import inspect
from collections.abc import Container
from functools import partial
from typing import Any

import torch
from torch import nn


def disable_kv_cache(
    model: nn.Module, *, allow_generation: bool, exclude: Container[nn.Module] = ()
) -> None:
    """Make `model` and the decoders inside it run with `use_cache=False`.

    Args:
        model: The model to modify in place.
        allow_generation: If True, calls under `torch.no_grad()` keep the cache, and requesting it
            while gradients are recorded is an error. If False, no call uses it, and the
            `use_cache` of each config is cleared.
        exclude: Submodules that get no hook.
    """
    for module in model.modules():
        config: Any = getattr(module, "config", None)
        if not allow_generation and getattr(config, "use_cache", False):
            config.use_cache = False
        needs_hook = hasattr(config, "use_cache") if allow_generation else module is model
        if module in exclude or not needs_hook:
            continue
        if "use_cache" in inspect.signature(module.forward).parameters:
            hook = partial(_override_use_cache, allow_generation)
            module.register_forward_pre_hook(hook, with_kwargs=True)


def _override_use_cache(
    allow_generation: bool, _: nn.Module, args: Any, kwargs: dict[str, Any]
) -> Any:
    if allow_generation and not torch.is_grad_enabled():
        return None
    if allow_generation and (kwargs.get("use_cache") or kwargs.get("past_key_values") is not None):
        raise ValueError(
            "a checkpointed model cannot use a key-value cache while it records gradients; "
            "pass use_cache=False, or generate under torch.no_grad()"
        )
    return args, {**kwargs, "use_cache": False}
