"""Decides whether a model's head is fused with its loss, and remembers why not.

The head is wrapped only while a loss runs, so every other caller sees an unmodified model. Fusion
involves no communication and no random numbers, so ranks need not agree on it.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from nexus.training._utils.constants import IGNORE
from nexus.training._utils.forward_wrapper import ForwardWrapper
from nexus.training._utils.host_copy import HostCopy, is_asynchronous
from nexus.training._utils.module_tree import find_blocks
from nexus.training._utils.module_wrappers import unwrap_module
from nexus.training.compilation import compile_function, is_compiled
from nexus.training.gradient_methods.recompute.api import is_checkpointed
from nexus.training.losses._deferral import CHECKPOINTED_HEAD, Deferral, is_library_hook
from nexus.training.losses._deferred_logits import DeferredLogits
from nexus.training.losses._head_interception import (
    ACTIVE_DEFERRAL,
    MIN_FUSED_CLASSES,
    find_fusable_heads,
    run_deferred,
)
from nexus.training.losses._linear_logits import can_read_counts
from nexus.training.losses._torch import list_output_hooks
from nexus.training.losses.fused_cross_entropy import DISPATCHER


class LossState:
    """How the loss of one model runs. It must not refer to the model, which is its key."""

    def __init__(self, model: nn.Module, is_enabled: bool) -> None:
        self.path: str | None = None  # of the latest loss
        self.head_names = list(heads := find_fusable_heads(model))
        self.is_sharded = any(isinstance(module, FSDPModule) for module in model.modules())
        self._is_compiled = is_compiled(model)
        self._compiled_functions: dict[Callable[..., Tensor], Callable[..., Tensor]] = {}
        self._wrappers: dict[str, ForwardWrapper] = {}
        self.unsupported_reason: str | None = None
        self.is_bound_valid: bool | None = None  # whether the labels bound the scored tokens
        if not is_enabled:
            self.unsupported_reason = "fused_loss=False"
        elif not self.head_names:
            self.unsupported_reason = f"no linear head with {MIN_FUSED_CLASSES} or more classes"
        elif is_checkpointed(model) and any(
            is_checkpointed(head) or any(head in block.modules() for block in find_blocks(model))
            for head in heads.values()
        ):
            self.unsupported_reason = CHECKPOINTED_HEAD

    def wrap_heads(self, model: nn.Module, stack: ExitStack) -> None:
        """Defer the heads until `stack` closes. The compiler would retrace for a new wrapper."""
        for name in self.head_names:
            head, wrapper = model.get_submodule(name), self._wrappers.get(name)
            if wrapper is None or wrapper.__wrapped__ != head.forward:
                wrapper = self._wrappers[name] = ForwardWrapper(head, run_deferred)
            head.forward = wrapper
            stack.callback(wrapper.remove)

    def select_function(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Return `function`, compiled if the model is."""
        if self._is_compiled and function not in self._compiled_functions:
            self._compiled_functions[function] = compile_function(function)
        return self._compiled_functions.get(function, function)


# Outside the models, so that copies and pickles do not include it.
_STATES = WeakKeyDictionary[nn.Module, LossState]()


def configure_fused_loss(model: nn.Module, is_enabled: bool) -> None:
    """Turn fusion on or off for every later loss of `model`. It is on by default."""
    module = unwrap_module(model)
    _STATES[module] = LossState(module, is_enabled)


def get_loss_state(model: nn.Module) -> LossState:
    if (module := unwrap_module(model)) not in _STATES:
        configure_fused_loss(module, True)
    return _STATES[module]


def get_loss_path(model: nn.Module) -> str | None:
    """Return how the latest loss of a model ran: "fused", or "plain (<reason>)".

    Args:
        model: The model. The result is None if no loss of the library has run on it, or if it is a
            pipeline stage without the head.
    """
    return get_loss_state(model).path


@contextmanager
def defer_logits(model: nn.Module, labels: Tensor) -> Iterator[None]:
    """Make the head of `model` return deferred logits, if it can.

    Args:
        model: The model that is called inside the context.
        labels: The batch's labels, shifted or not. At most those that are not -100 are scored.
    """
    if torch.compiler.is_compiling():  # the caller is compiling the model and the loss together
        yield
        return
    state, module = get_loss_state(model), unwrap_module(model)
    if reason := state.unsupported_reason or _describe_hook(module, state.head_names):
        yield
        state.path = f"plain ({reason})"
        return
    deferral = Deferral(state.is_sharded, verifies_bound=state.is_bound_valid is None)
    is_bounded = state.is_bound_valid is not False
    if is_bounded and is_asynchronous(labels.device) and can_read_counts(labels):
        # The head waits only for this copy, while the forward pass keeps the device busy.
        deferral.label_count = HostCopy((labels != IGNORE).sum())
    with ExitStack() as stack:
        stack.callback(setattr, deferral, "label_count", None)
        stack.callback(ACTIVE_DEFERRAL.reset, ACTIVE_DEFERRAL.set(deferral))
        state.wrap_heads(module, stack)
        yield
    _compute_stored_logits(module, state.head_names)
    if deferral.is_bound_valid is not None:
        state.is_bound_valid = deferral.is_bound_valid
    reason = deferral.reader and f"the model reads its logits with {deferral.reader}"
    if deferral.is_grad_enabled:
        # Logits that are read cost an extra matmul in the backward pass, so stop deferring them.
        state.unsupported_reason = reason
    state.path = _describe_path(deferral, reason or deferral.refusal)


def _describe_path(deferral: Deferral, reason: str | None) -> str:
    if reason or not deferral.is_deferred:
        return f"plain ({reason or 'the head is quantized, not called, or compiled elsewhere'})"
    if not deferral.is_fused:
        return "plain (the loss does not use the head's output)"
    return "fused" + (f" (eager: {DISPATCHER.compiler_error})" if DISPATCHER.compiler_error else "")


def _list_ancestors(model: nn.Module, names: list[str]) -> list[nn.Module]:
    """Return the named modules and all modules that contain them."""
    paths = [name.split(".") for name in names]
    prefixes = {".".join(path[:length]) for path in paths for length in range(len(path) + 1)}
    return [model.get_submodule(prefix) for prefix in sorted(prefixes)]


def _compute_stored_logits(model: nn.Module, head_names: list[str]) -> None:
    """Compute the logits that a module has kept as an attribute, before the head is updated."""
    for module in _list_ancestors(model, head_names):
        for name, value in vars(module).items():
            if type(value) is DeferredLogits:
                value.get_value(f"self.{name}")


def _describe_hook(model: nn.Module, head_names: list[str]) -> str | None:
    """Name a user's hook that sees the logits or their gradient."""
    for module in _list_ancestors(model, head_names):
        if not all(map(is_library_hook, list_output_hooks(module))):
            return f"a hook on {type(module).__name__} receives the logits"
    return None
