"""The RNG, autocast and default-device state of a forward pass, restored for its recomputation."""

import random
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from nexus.training._utils.rng import get_default_generator


class ExecutionState:
    """Captures the state at construction. `devices` are those of the call's inputs."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        accelerators = {device for device in devices if device.type not in ("cpu", "meta")}
        if torch.cuda.is_initialized():  # a closure's tensors are not among the inputs
            accelerators.add(torch.device("cuda", torch.cuda.current_device()))
        numpy = sys.modules.get("numpy")
        self._shared_generators = [random, numpy.random] if numpy else [random]
        self._rng_states: dict[Hashable, Any] = {}
        for generator in (torch.default_generator, *self._shared_generators):
            self.add_generator(generator)
        for device in accelerators:
            if device.type != "cuda":
                self.add_generator(device)
            elif torch.cuda.is_initialized():  # fake tensors need no driver
                self.add_generator(get_default_generator(device))
        device_types = {"cpu", *(device.type for device in accelerators)}
        self._autocast = {name: _get_autocast_state(name) for name in device_types}
        self._default_device = torch.get_default_device()

    def add_generator(self, generator: Hashable) -> None:
        """Capture the state of `generator`, unless it has been captured already."""
        if generator not in self._rng_states:
            self._rng_states[generator] = _get_accessors(generator)[0]()

    def drop_unused_generators(self) -> None:
        """Stop restoring shared generators that the call did not use, as a data loader may."""
        for generator in self._shared_generators:
            if _are_equal(self._rng_states[generator], _get_accessors(generator)[0]()):
                del self._rng_states[generator]

    @contextmanager
    def restore(self) -> Iterator[None]:
        """Set the captured state inside the context, and the current one again after it."""
        with ExitStack() as stack:
            for generator, state in self._rng_states.items():
                get_state, set_state = _get_accessors(generator)
                stack.callback(set_state, get_state())
                set_state(state)
            for name, (enabled, dtype) in self._autocast.items():
                if enabled or torch.is_autocast_enabled(name):
                    stack.enter_context(torch.autocast(name, dtype, enabled))
            if self._default_device != torch.get_default_device():
                stack.enter_context(self._default_device)
            with disable_autocast_cache():
                yield


@contextmanager
def disable_autocast_cache() -> Iterator[None]:
    """Disable autocast's cache, which would retain a low-precision copy of every weight."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


def _are_equal(first: Any, second: Any) -> bool:
    """Compare two states of Python's or NumPy's generator."""
    if isinstance(first, dict):
        return all(map(_are_equal, first.values(), second.values()))
    if hasattr(first, "tobytes"):
        return bool(first.tobytes() == second.tobytes())
    if isinstance(first, tuple) and isinstance(first[0], str):  # NumPy's, which holds an array
        return all(map(_are_equal, first, second))
    return bool(first == second)


def _get_autocast_state(device_type: str) -> tuple[bool, torch.dtype]:
    return torch.is_autocast_enabled(device_type), torch.get_autocast_dtype(device_type)


def _get_accessors(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    if generator is random:
        return random.getstate, random.setstate
    if isinstance(generator, torch.device):
        module = torch.get_device_module(generator)
        return partial(module.get_rng_state, generator), partial(
            module.set_rng_state, device=generator
        )
    return generator.get_state, generator.set_state
