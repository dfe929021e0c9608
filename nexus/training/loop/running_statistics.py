"""BatchNorm's running statistics at the weights that Schedule-Free evaluates.

Training accumulates them at the gradient point y, while evaluation and export use the average x.
For the duration of an evaluation they are therefore recomputed at x, from recent training batches.
"""

import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

RECENT_BATCH_COUNT = 8


def find_tracking_norms(model: nn.Module) -> list[Any]:
    """Return the normalization layers of `model` that keep running statistics."""
    return [module for module in model.modules() if getattr(module, "track_running_stats", False)]


@contextmanager
def preserve_statistics(norms: Sequence[nn.Module]) -> Iterator[None]:
    """Restore the buffers of `norms` on exit."""
    buffers = [buffer for norm in norms for buffer in norm.buffers(recurse=False)]
    saved = [(buffer, buffer.clone()) for buffer in buffers if not is_lazy(buffer)]
    try:
        yield
    finally:
        for buffer, value in saved:
            buffer.copy_(value)


class RunningStatistics:
    """Recomputes the statistics of `norms` from the latest micro-batches.

    Attributes:
        batches: If it is set, the batches to use instead of the latest ones.
    """

    def __init__(self, norms: Sequence[Any]) -> None:
        self.batches: Sequence[Any] | None = None
        self._norms = norms
        self._trained_norms = [norm for norm in norms if norm.training]
        self._recent_batches: deque[Any] = deque(maxlen=RECENT_BATCH_COUNT)

    def record_batches(self, batches: Sequence[Any]) -> None:
        """Keep references to `batches`. Layers in eval mode count as frozen, and are skipped."""
        self._trained_norms = [norm for norm in self._norms if norm.training]
        if self._trained_norms and self.batches is None:
            self._recent_batches.extend(batches)

    @contextmanager
    def recompute(
        self, forward: Callable[[Any], object], device: torch.device, *, has_stepped: bool
    ) -> Iterator[None]:
        """Use the mean statistics of `forward(batch)` until exit. The model is in eval mode."""
        norms = self._trained_norms
        batches = self._recent_batches if self.batches is None else self.batches
        if norms and has_stepped and not batches:
            warnings.warn(
                "BatchNorm's running statistics cannot be recomputed at the optimizer's averaged "
                "weights, because no training batch is available, as after loading a checkpoint. "
                "Take a step first, or set step.running_statistics.batches.",
                stacklevel=2,
            )
        if not (norms and batches):
            yield
            return
        with preserve_statistics(norms):
            with ExitStack() as stack:
                stack.enter_context(torch.random.fork_rng([device] * (device.type == "cuda")))
                stack.enter_context(torch.compiler.set_stance("force_eager"))  # momentum varies
                for norm in norms:
                    stack.callback(setattr, norm, "momentum", norm.momentum)
                    stack.callback(setattr, norm, "training", False)
                for batch_count, batch in enumerate(batches, 1):
                    for norm in norms:
                        norm.training, norm.momentum = True, 1 / batch_count
                    forward(batch)
            yield
