"""Wraps a module's `forward` in place, so that its class, parameter names and hooks are unchanged.

Unlike a hook on the module, a wrapper runs again when checkpointing recomputes the module.
"""

from collections.abc import Callable
from typing import Any

from torch import nn


class ForwardWrapper:
    """The `forward` attribute that `wrap_forward` sets. It can be pickled if `call` can."""

    def __init__(self, module: nn.Module, call: Callable[..., Any]) -> None:
        # As on a decorated method: trainers inspect the signature through `__wrapped__`.
        self.__self__, self.__wrapped__, self.call = module, module.forward, call
        self._previous_attribute = vars(module).get("forward")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(self.__self__, self.__wrapped__, *args, **kwargs)

    def remove(self) -> None:
        """Restore the `forward` that the module had before this wrapper."""
        del self.__self__.forward
        if self._previous_attribute is not None:
            self.__self__.forward = self._previous_attribute


def wrap_forward(module: nn.Module, call: Callable[..., Any]) -> ForwardWrapper:
    """Make `module.forward(*args, **kwargs)` run `call(module, forward, *args, **kwargs)`.

    Args:
        module: The module to modify in place.
        call: Receives the module and its previous `forward`. It must not capture either in a
            closure, or a deep copy of the module would run the original's weights.
    """
    module.forward = wrapper = ForwardWrapper(module, call)
    return wrapper


def list_forward_wrappers(module: nn.Module) -> list[ForwardWrapper]:
    """Return the wrappers of `module`, outermost first, looking through other decorators."""
    wrappers, forward = [], module.forward
    while hasattr(forward, "__wrapped__"):
        if isinstance(forward, ForwardWrapper):
            wrappers.append(forward)
        forward = forward.__wrapped__
    return wrappers
