"""Counts this rank's FLOPs. Unlike torch's counter, it keeps no tensor alive."""

from contextlib import AbstractContextManager
from typing import Any

from nexus._torch import OpOverload
from nexus.training.gradient_methods.flops import get_flop_formula
from nexus_bench.harness._torch import OperatorObserver
from nexus_bench.harness.probes.step_hooks import hook_optimizer_updates


class FlopCounter(OperatorObserver):
    """Counts the FLOPs of the forward and backward passes, excluding the optimizer's matmuls."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0
        self.repeats = 1  # the weight of each recorded operator
        self._is_updating = False

    def install_hooks(self) -> AbstractContextManager[Any]:
        return hook_optimizer_updates(self._pause, self._resume, exclude_closures=True)

    def observe(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if not self._is_updating and (formula := get_flop_formula(op)):
            self.flops += self.repeats * formula(*args, **kwargs, out_val=result)
        return result

    def _pause(self, optimizer: object) -> None:
        self._is_updating = True

    def _resume(self) -> None:
        self._is_updating = False
