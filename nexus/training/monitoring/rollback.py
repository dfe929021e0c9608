"""Recovers from loss spikes: restore a recent snapshot, halve the learning rate, and skip the data.

The model, optimizer, loss scaler and scheduler return to a snapshot in host memory. The data loader
and the random number generators do not, so the batches since the snapshot, including the one that
caused the spike, are skipped. PaLM's loss spikes were mitigated by restarting and skipping batches:
Chowdhery et al. 2022, arXiv 2204.02311.
"""

import math
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nexus.training._utils.process_group import get_world_size
from nexus.training.checkpoint.stateful import OptimizerAdapter
from nexus.training.checkpoint.training_state import StateSnapshot, TrainingState
from nexus.training.optimizers import checks

# The keys that hold learning rates in optimizers, and in Nexus's and torch's schedulers.
_LR_KEYS = frozenset(
    {"lr", "initial_lr", "peak_lr", "min_lr", "max_lr", "eta_min"}
    | {"base_lrs", "min_lrs", "max_lrs", "_last_lr"}
)
_ABOVE_ONE = checks.Requirement(
    "a number > 1", lambda x: checks.number_at_least(1).is_satisfied(x) and x > 1
)


@dataclass(frozen=True)
class RollbackConfig:
    """The spike threshold and snapshot interval of a `Rollback`.

    Args:
        spike: A loss above this multiple of the moving average is a spike. A non-finite loss always
            is.
        ignore_below: A finite loss below this value is never a spike. Use it for losses near zero,
            whose noise is several times their mean.
        smoothing: The decay of the exponential moving average of the loss.
        every: The number of steps between snapshots.
        tries: The number of rollbacks without progress past the spike, after which `RollbackError`
            is raised.
    """

    spike: float = 3.0
    ignore_below: float = 0.0
    smoothing: float = 0.9
    every: int = 50
    tries: int = 3

    def __post_init__(self) -> None:
        checks.check_arguments("RollbackConfig", _ABOVE_ONE, spike=self.spike)
        checks.check_arguments(
            "RollbackConfig", checks.NON_NEGATIVE, ignore_below=self.ignore_below
        )
        checks.check_arguments("RollbackConfig", checks.FRACTION, smoothing=self.smoothing)
        checks.check_arguments(
            "RollbackConfig", checks.integer_at_least(1), every=self.every, tries=self.tries
        )


class LossSpike(NamedTuple):
    """A spike at `step`, after which the state was rolled back to `restored_step`."""

    step: int
    loss: float
    average: float | None
    restored_step: int

    def __str__(self) -> str:
        loss_text = f"{self.loss:.3g}" if math.isfinite(self.loss) else "not finite"
        average_text = "" if self.average is None else f", against an average of {self.average:.3g}"
        return f"the loss at step {self.step} was {loss_text}{average_text}"


class RollbackError(RuntimeError):
    """The loss spiked on every retry. The state is that of the last good snapshot."""


class Rollback:
    """Restores an in-memory snapshot and halves the learning rate when the loss spikes.

    Call `undoes(loss)` on every rank after each step, in a loop over `state.steps(n)`. It adds
    itself to `state` as the component `rollback`, so build it before loading a checkpoint.

    Args:
        state: The state to snapshot and restore.
        config: The spike threshold and snapshot interval. The default is `RollbackConfig()`.

    Attributes:
        spikes: The spikes that have been rolled back, oldest first.
    """

    def __init__(self, state: TrainingState, config: RollbackConfig | None = None) -> None:
        self.state, self.config = state, config or RollbackConfig()
        self.spikes: list[LossSpike] = []
        self._average_loss: float | None = None
        self._retry_count = 0
        # A loss measures the weights before its step, so only the next step's loss validates a
        # snapshot. Until then the previous snapshot is kept too.
        self._snapshots: list[tuple[StateSnapshot, float | None]] = []
        self._lr_by_step: dict[int, float] = {}  # after the first step from each snapshot
        state.add("rollback", self, rolls_back=False)
        state.post_load_hooks.append(self._reset_snapshots)
        self._reset_snapshots()

    @property
    def rate_factor(self) -> float:
        """The factor by which rollbacks have scaled the learning rate.

        Optimizers and schedulers already include it. A loop that sets learning rates manually must
        multiply them by it.
        """
        return 0.5 ** len(self.spikes)

    def undoes(self, loss: Tensor | float) -> bool:
        """Roll back if `loss` is a spike, and return whether it was.

        Args:
            loss: This rank's loss of the step that just ran. It is averaged over the ranks.

        Raises:
            RollbackError: If `config.tries` rollbacks did not get past the spike.
        """
        step, (snapshot, _) = self.state.step, self._snapshots[-1]
        if step <= snapshot.step:
            raise RuntimeError(
                f"Rollback: state.step is still {step}. Loop over state.steps(n), or add 1 to "
                "state.step before each call."
            )
        value = self._average_over_ranks(loss)
        if self._is_spike(value):
            self._roll_back(value)
            return True
        previous_average = value if self._average_loss is None else self._average_loss
        self._average_loss = value + self.config.smoothing * (previous_average - value)
        if step == snapshot.step + 1:
            del self._snapshots[:-1]
            self._check_lr_decreased(step)
            if self.spikes and snapshot.step >= self.spikes[-1].step:
                self._retry_count = 0
        if step % self.config.every == 0:
            self._snapshots.append((self._take_snapshot(), self._average_loss))
        return False

    def state_dict(self) -> dict[str, Any]:
        """Return the spike history, the moving average and the retry count."""
        spikes = [tuple(spike) for spike in self.spikes]
        return {"spikes": spikes, "average": self._average_loss, "tries": self._retry_count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the spike history, the moving average and the retry count.

        Args:
            state: The result of `state_dict`.
        """
        self.spikes = [LossSpike(*spike) for spike in state["spikes"]]
        self._average_loss, self._retry_count = state["average"], state["tries"]

    def _reset_snapshots(self) -> None:
        self._snapshots.clear()
        self._snapshots.append((self._take_snapshot(), self._average_loss))
        self._lr_by_step.clear()

    def _average_over_ranks(self, loss: Tensor | float) -> float:
        if get_world_size() == 1:
            return float(loss.detach() if isinstance(loss, Tensor) else loss)
        total = torch.as_tensor(loss).detach().to(self.state.device, torch.float64, copy=True)
        dist.all_reduce(total)
        return total.item() / get_world_size()

    def _is_spike(self, loss: float) -> bool:
        if not math.isfinite(loss):
            return True
        if self._average_loss is None or self._average_loss <= 0:
            return False  # a ratio to a non-positive average is meaningless
        return loss > max(self.config.spike * self._average_loss, self.config.ignore_below)

    def _roll_back(self, loss: float) -> None:
        newest_step = self._snapshots[-1][0].step
        if (
            len(self._snapshots) > 1
            and self.spikes
            and self.spikes[-1].restored_step == newest_step
        ):
            self._snapshots.pop()  # two batches spiked from it, so its weights are the cause
        snapshot, average = self._snapshots[-1]
        spike = LossSpike(self.state.step, loss, self._average_loss, snapshot.step)
        is_exhausted = self._retry_count == self.config.tries
        if not is_exhausted:
            self._retry_count += 1
            self.spikes.append(spike)
            for retained, _ in self._snapshots:
                self._halve_learning_rates(retained)
        self.state.restore_snapshot(snapshot.copy())
        self._average_loss = average
        for optimizer in self._get_optimizers():
            optimizer.zero_grad()  # a loop may clear them only later, or not after a spike
        if is_exhausted:
            raise RollbackError(
                f"gave up after {self._retry_count} rollback{'s' * (self._retry_count > 1)}, at "
                f"{self.rate_factor:g} times the learning rate: {spike}. Check the data and the "
                "model."
            )

    def _take_snapshot(self) -> StateSnapshot:
        return self.state.get_snapshot(exclude=self.state.excluded_from_rollback).copy()

    def _halve_learning_rates(self, snapshot: StateSnapshot) -> None:
        for name, values in snapshot.components.items():
            adapter = self.state.components[name]
            if isinstance(adapter, OptimizerAdapter):
                for entry in values.shared.values():
                    entry["options"] = _halve_lr_entries(entry["options"])
            elif isinstance(adapter.target, LRScheduler):
                values.per_rank["state"] = _halve_lr_entries(values.per_rank["state"])

    def _get_optimizers(self) -> list[Optimizer]:
        return [p.target for p in self.state.components.values() if isinstance(p, OptimizerAdapter)]

    def _check_lr_decreased(self, step: int) -> None:
        """Warn if a repeated step does not have a lower learning rate than its last attempt."""
        groups = [group for optimizer in self._get_optimizers() for group in optimizer.param_groups]
        total_lr = sum(float(group.get("lr") or 0) for group in groups)
        if total_lr >= (self._lr_by_step.get(step) or math.inf):
            warnings.warn(
                "Rollback halved the learning rate, but the training loop has reset it. Add the "
                "scheduler to the TrainingState, or multiply the learning rates that you set by "
                "rollback.rate_factor.",
                stacklevel=3,
            )
        self._lr_by_step = {step: total_lr}


def _halve_lr_entries(value: Any, is_lr: bool = False) -> Any:
    if isinstance(value, dict):
        return type(value)(
            {key: _halve_lr_entries(item, key in _LR_KEYS) for key, item in value.items()}
        )
    if isinstance(value, list):  # of learning rates, or of nested schedulers
        return [_halve_lr_entries(item, is_lr) for item in value]
    return value / 2 if is_lr and value is not None else value
