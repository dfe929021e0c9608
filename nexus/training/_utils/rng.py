"""Per-rank dropout RNG streams, for ranks that were seeded identically.

A single process draws one mask for the whole batch. Ranks with equal generator states would instead
repeat one mask over rows, tokens, layers or hidden units. So each rank temporarily switches from
the shared stream to one that is seeded from the shared state and the rank's index. Recomputation
and resuming restore the device's generator, and therefore reproduce the masks. A forward pass that
draws no random numbers leaves the generator unchanged.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nexus._torch import disable_dispatch_modes, disable_tracing


class PerRankRNG:
    """Switches the default generator to a stream that depends on `index`, and back."""

    def __init__(self, device: torch.device | str, index: int) -> None:
        self._device, self._index = device, index
        self._states: tuple[Tensor, Tensor] | None = None  # (shared state, initial local state)

    @disable_tracing
    def enter(self, *_: object) -> None:
        if self._states is None:
            with disable_dispatch_modes():
                generator = get_default_generator(self._device)
                shared = generator.get_state()
                generator.manual_seed(hash((self._index, *shared.tolist())))
                self._states = shared, generator.get_state()

    @disable_tracing
    def exit(self, *_: object) -> None:
        if self._states is not None:
            with disable_dispatch_modes():
                generator = get_default_generator(self._device)
                (shared, start), self._states = self._states, None
                has_drawn = not torch.equal(generator.get_state(), start)
                generator.set_state(shared)
                if has_drawn:  # advance the shared state, so that the next stream differs
                    torch.rand((), device=self._device)

    def run_forward(
        self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Run all of `forward` on the per-rank stream. Pass this method to `wrap_forward`."""
        self.enter()
        return self.run_forward_and_exit(module, forward, *args, **kwargs)

    def run_forward_and_exit(
        self, _: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Run `forward`, then `exit`: a recomputation may stop before the hook that calls it."""
        try:
            return forward(*args, **kwargs)
        finally:
            self.exit()


def get_default_generator(device: torch.device | str) -> torch.Generator:
    """Return the generator that random operators on `device` use."""
    device = torch.device(device)
    if device.type == "cpu":
        return torch.default_generator
    backend = torch.get_device_module(device)
    current_index = backend.current_device()  # also initializes the device and its generators
    generator: torch.Generator = backend.default_generators[
        current_index if device.index is None else device.index
    ]
    return generator
