"""Learning rate schedules, each a closed-form function of the number of completed updates.

Updates are counted from 0, so a warmup of W steps starts at a learning rate of 0 and reaches the
peak at update W, as in `transformers`. No learning rate depends on the previous one, so a schedule
resumes exactly, whether it is constructed before or after the optimizer is loaded.

`peak_lr` and `min_lr` apply to the parameter group with the highest learning rate. The other groups
keep their ratio to it.

A state dict restores the step and any changes made during the run, such as a learning rate that a
rollback halved. An argument that differs from the saved schedule's applies from that step on.
"""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nexus.training.optimizers import checks

__all__ = ["SGDRScheduler", "WSDScheduler", "WarmupCosineScheduler"]

_STEP_COUNT = checks.integer_at_least(0)


def _compute_cosine_decay(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


_DECAY_FUNCTIONS: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1 - progress,
    "cosine": _compute_cosine_decay,
    "sqrt": lambda progress: 1 - math.sqrt(progress),
}


def _compute_progress(step: int, length: int) -> float:
    return 1.0 if step >= length else step / length


def _get_initial_lr(group: dict[str, Any]) -> float:
    # In a loaded optimizer, "lr" is the last scheduled value and "initial_lr" the configured one.
    return float(group.get("initial_lr", group["lr"]))


def set_learning_rates(optimizer: Optimizer, lrs: list[float | Tensor]) -> None:
    """Set each parameter group's learning rate, in place if it is a tensor."""
    for group, lr in zip(optimizer.param_groups, lrs, strict=True):
        group["lr"] = group["lr"].fill_(lr) if isinstance(group["lr"], Tensor) else lr


class ClosedFormScheduler(LRScheduler):
    """A linear warmup, followed by a subclass's curve between `peak_lr` and `min_lr`."""

    _mutable_attributes: tuple[str, ...] = ("peak_lr", "min_lr", "highest_lr", "ratios")

    def __init__(
        self, optimizer: Optimizer, warmup_steps: int, min_lr: float, peak_lr: float | None
    ) -> None:
        self._check_arguments(_STEP_COUNT, warmup_steps=warmup_steps)
        self._check_arguments(checks.NON_NEGATIVE, min_lr=min_lr)
        self._check_arguments(checks.allow_none(checks.POSITIVE), peak_lr=peak_lr)
        self.highest_lr = max(map(_get_initial_lr, optimizer.param_groups))
        self.ratios: list[float] = []
        self.peak_lr = self.highest_lr if peak_lr is None else peak_lr
        if min_lr > self.peak_lr:
            raise ValueError(
                f"{type(self).__name__}: min_lr={min_lr} must not exceed peak_lr={self.peak_lr}"
            )
        self.warmup_steps = warmup_steps
        self.min_lr = min_lr
        names = list(vars(self))
        super().__init__(optimizer)
        # Stored as pairs, because a rollback halves the learning rates that it finds in dicts.
        self._arguments = tuple((name, getattr(self, name)) for name in names)

    def _compute_decay_factor(self, step: int) -> float:
        """Return 1 at `peak_lr` and 0 at `min_lr`, for `step` updates after the warmup."""
        raise NotImplementedError

    def get_lr(self) -> list[float | Tensor]:
        """Return each parameter group's learning rate at the current step."""
        new_lrs = map(_get_initial_lr, self.optimizer.param_groups[len(self.ratios) :])
        ratios = [lr / self.highest_lr if self.highest_lr else 1.0 for lr in new_lrs]
        self.ratios = self.ratios + ratios  # a new list: a state dict may hold the old one
        if self.last_epoch < self.warmup_steps:
            lr = self.peak_lr * self.last_epoch / self.warmup_steps
        else:
            factor = self._compute_decay_factor(self.last_epoch - self.warmup_steps)
            lr = factor * self.peak_lr + (1 - factor) * self.min_lr
        return [lr * ratio for ratio in self.ratios]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the schedule, and set the optimizer's learning rates to those of the saved step.

        Args:
            state_dict: The result of `state_dict()`, from a scheduler of the same class.
        """
        if missing := sorted(k for k in self.state_dict().keys() - state_dict if k[0] != "_"):
            raise ValueError(
                f"{type(self).__name__} cannot load this state dict: it lacks "
                f"{', '.join(missing)}. Is it from another schedule?"
            )
        changes = self._find_changed_arguments(state_dict)
        super().load_state_dict({**state_dict, **changes, "_arguments": self._arguments})
        self._apply_learning_rates()

    def _find_changed_arguments(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments that differ from those that the saved schedule was built with."""
        current = dict(self._arguments)
        if "_arguments" not in saved:  # runtime changes cannot be told from new arguments
            return {name: current[name] for name in current if name not in self._mutable_attributes}
        original = dict(saved["_arguments"])
        changes = {
            name: current[name]
            for name in current
            if current[name] not in (original[name], saved[name])
        }
        rollback_factor = saved["peak_lr"] / original["peak_lr"] if original["peak_lr"] else 1
        for name in changes.keys() & {"peak_lr", "min_lr"}:
            changes[name] *= rollback_factor
        return changes

    def _apply_learning_rates(self) -> None:
        self._last_lr = self.get_lr()
        set_learning_rates(self.optimizer, self._last_lr)

    def _check_arguments(self, requirement: checks.Requirement, **values: Any) -> None:
        checks.check_arguments(type(self).__name__, requirement, **values)


class WarmupCosineScheduler(ClosedFormScheduler):
    """Linear warmup, then cosine decay to `min_lr`, where the learning rate stays.

    Args:
        optimizer: The optimizer whose learning rates are scheduled.
        warmup_steps: The number of linear warmup steps.
        total_steps: The step at which the decay ends, including the warmup.
        min_lr: The minimum learning rate of the parameter group with the highest learning rate.
        peak_lr: The peak learning rate of that group. None uses the optimizer's learning rate.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_steps: int,
        total_steps: int,
        min_lr: float = 0.0,
        peak_lr: float | None = None,
    ) -> None:
        self._check_arguments(_STEP_COUNT, warmup_steps=warmup_steps)
        self._check_arguments(checks.integer_at_least(warmup_steps), total_steps=total_steps)
        self.total_steps = total_steps
        super().__init__(optimizer, warmup_steps, min_lr, peak_lr)

    def _compute_decay_factor(self, step: int) -> float:
        return _compute_cosine_decay(_compute_progress(step, self.total_steps - self.warmup_steps))


class WSDScheduler(ClosedFormScheduler):
    """Warmup-stable-decay: a linear warmup, a constant phase, and a decay to `min_lr`.

    Hu et al. 2024, arXiv 2404.06395.

    Args:
        optimizer: The optimizer whose learning rates are scheduled.
        warmup_steps: The number of linear warmup steps.
        stable_steps: The number of steps at the peak. None stays there until `start_decay` is
            called, so the length of the run need not be known in advance.
        decay_steps: The number of decay steps.
        peak_lr: The peak learning rate of the parameter group with the highest learning rate. None
            uses the optimizer's learning rate.
        min_lr: The final learning rate of that group.
        decay: The shape of the decay: "linear", "cosine" or "sqrt".
    """

    _mutable_attributes = (*ClosedFormScheduler._mutable_attributes, "stable_steps", "decay_steps")

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_steps: int,
        stable_steps: int | None,
        decay_steps: int,
        peak_lr: float | None = None,
        min_lr: float = 0.0,
        decay: str = "linear",
    ) -> None:
        self._check_arguments(checks.allow_none(_STEP_COUNT), stable_steps=stable_steps)
        self._check_arguments(_STEP_COUNT, decay_steps=decay_steps)
        self._check_arguments(checks.one_of(*_DECAY_FUNCTIONS), decay=decay)
        self.stable_steps = stable_steps
        self.decay_steps = decay_steps
        self.decay = decay
        super().__init__(optimizer, warmup_steps, min_lr, peak_lr)

    def start_decay(self, decay_steps: int | None = None) -> None:
        """Start the decay at the next update or, during the warmup, as soon as the warmup ends.

        Args:
            decay_steps: A new number of decay steps. None keeps the configured number.
        """
        self._check_arguments(checks.allow_none(_STEP_COUNT), decay_steps=decay_steps)
        elapsed_stable_steps = max(self.last_epoch - self.warmup_steps, 0)
        if self.stable_steps is not None and elapsed_stable_steps > self.stable_steps:
            decay_start = self.warmup_steps + self.stable_steps
            raise RuntimeError(f"WSDScheduler: the decay already began at step {decay_start}")
        self.stable_steps = elapsed_stable_steps
        if decay_steps is not None:
            self.decay_steps = decay_steps
        self._apply_learning_rates()

    def _compute_decay_factor(self, step: int) -> float:
        if self.stable_steps is None or step < self.stable_steps:
            return 1.0
        return _DECAY_FUNCTIONS[self.decay](
            _compute_progress(step - self.stable_steps, self.decay_steps)
        )


class SGDRScheduler(ClosedFormScheduler):
    """Cosine annealing with warm restarts.

    Loshchilov and Hutter 2017, arXiv 1608.03983.

    Args:
        optimizer: The optimizer whose learning rates are scheduled.
        cycle_steps: The length of the first cycle.
        cycle_mult: The factor by which each cycle is longer than the previous one.
        min_lr: The minimum learning rate of the parameter group with the highest learning rate.
        peak_lr: The peak learning rate of that group. None uses the optimizer's learning rate.
        warmup_steps: The number of linear warmup steps.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        cycle_steps: int,
        cycle_mult: int = 1,
        min_lr: float = 0.0,
        peak_lr: float | None = None,
        warmup_steps: int = 0,
    ) -> None:
        self._check_arguments(
            checks.integer_at_least(1), cycle_steps=cycle_steps, cycle_mult=cycle_mult
        )
        self.cycle_steps = cycle_steps
        self.cycle_mult = cycle_mult
        super().__init__(optimizer, warmup_steps, min_lr, peak_lr)

    def _compute_decay_factor(self, step: int) -> float:
        length = self.cycle_steps
        # Integer arithmetic, because the closed form's logarithm can round across a restart.
        while self.cycle_mult > 1 and step >= length:
            step -= length
            length *= self.cycle_mult
        return _compute_cosine_decay(step % length / length)
