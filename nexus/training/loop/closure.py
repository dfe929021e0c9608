"""Steps optimizers that re-evaluate the loss through a closure, such as L-BFGS and SAM.

Nearly every optimizer accepts a closure and few need one, so a closure is passed only to those that
fail without it. They follow two conventions: torch's optimizers call the closure first, while SAM
expects existing gradients, perturbs the weights, and then calls it. The gradients are therefore
always computed beforehand, and the first call reuses them if no weight or gradient has changed.
"""

import inspect
import traceback
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.amp import GradScaler
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from nexus.compatibility import require_compatible


class ClosureStepper:
    """Calls `optimizer.step`, with a closure if the optimizer requires one.

    The closure's loss is averaged over `group`, the data-parallel ranks, so that all of them take
    the same line-search decisions.
    """

    def __init__(self, optimizer: Optimizer, group: dist.ProcessGroup | None) -> None:
        self._optimizer, self._group = optimizer, group
        closure = inspect.signature(type(optimizer).step).parameters.get("closure")
        # None until the first step shows whether the optimizer fails without a closure.
        self.needs_closure = True if closure and closure.default is closure.empty else None

    def __call__(self, scaler: GradScaler, loss: Tensor, evaluate: Callable[[], Tensor]) -> None:
        """Step on the existing gradients of `loss`. `evaluate` recomputes both."""
        if not self.needs_closure:
            try:
                scaler.step(self._optimizer)
            except Exception as error:
                if self.needs_closure is False or not _is_missing_closure_error(error):
                    raise
            else:
                self.needs_closure = False
                return
        names = {"optimizer": type(self._optimizer).__name__}
        require_compatible(names, closure_optimizer=True, loss_scaling=scaler.is_enabled())
        self.needs_closure = True
        self._optimizer.step(self._create_closure(loss, evaluate))  # type: ignore[arg-type]

    def _create_closure(self, loss: Tensor, evaluate: Callable[[], Tensor]) -> Callable[[], Tensor]:
        pending_checksums = [self._compute_checksums()]

        def closure() -> Tensor:
            is_unchanged = pending_checksums and self._is_true_on_all_ranks(
                torch.equal(pending_checksums.pop(), self._compute_checksums()), loss
            )
            with torch.enable_grad():
                return self._average_over_ranks(loss if is_unchanged else evaluate())

        return closure

    def _compute_checksums(self) -> Tensor:
        """Sum each weight and gradient. Version counters would miss a write through `.data`."""
        weights = [p for group in self._optimizer.param_groups for p in group["params"]]
        tensors = (t.detach() for p in weights for t in (p, p.grad) if t is not None)
        shards = (t.to_local() if isinstance(t, DTensor) else t for t in tensors)
        return torch.stack([tensor.sum(dtype=torch.float64) for tensor in shards])

    def _is_true_on_all_ranks(self, flag: bool, reference: Tensor) -> bool:
        return not self._average_over_ranks(reference.new_tensor(float(not flag)))

    def _average_over_ranks(self, value: Tensor) -> Tensor:
        if self._group is None:
            return value
        total = value.clone()
        dist.all_reduce(total, group=self._group)
        return total / self._group.size()


def _is_missing_closure_error(error: Exception) -> bool:
    """Look for "closure" in the message or the raising line, such as `assert closure`."""
    line = traceback.extract_tb(error.__traceback__)[-1].line
    return "closure" in f"{type(error).__name__} {error} {line}".lower()
