"""Learning rate schedules. Phase lengths are fractions of the run, so they fit any `steps`."""

import math
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from nexus_bench.techniques.component import Component, create_registry

UnitInterval = Annotated[float, Field(ge=0, le=1)]


class ScheduleSpec(Component):
    search_bounds = {"warmup": (0.01, 0.8)}
    warmup: UnitInterval = 0.1

    def get_factory(self, steps: int, lr: float | None) -> Any:
        """Return a scheduler factory, or None if the optimizer has no learning rate."""
        if lr is None:
            return None
        warmup_steps = round(self.warmup * steps)
        arguments = self.get_scheduler_arguments(warmup_steps, steps - warmup_steps, lr)
        return partial(self.load(), warmup_steps=warmup_steps, **arguments)

    def get_scheduler_arguments(
        self, warmup_steps: int, remaining_steps: int, lr: float
    ) -> dict[str, Any]:
        """Return the scheduler's arguments for the steps after the warm-up."""
        raise NotImplementedError


class ConstantScheduleSpec(ScheduleSpec):
    """Warm-up, then a constant learning rate."""

    name = "constant"
    target = "nexus.training.schedulers:WSDScheduler"

    def get_scheduler_arguments(
        self, warmup_steps: int, remaining_steps: int, lr: float
    ) -> dict[str, Any]:
        return {"stable_steps": None, "decay_steps": 0}


class CosineScheduleSpec(ScheduleSpec):
    """Warm-up, then cosine decay to `floor` times the peak learning rate."""

    name = "cosine"
    target = "nexus.training.schedulers:WarmupCosineScheduler"
    floor: UnitInterval = 0.1

    def get_scheduler_arguments(
        self, warmup_steps: int, remaining_steps: int, lr: float
    ) -> dict[str, Any]:
        return {"total_steps": warmup_steps + remaining_steps, "min_lr": self.floor * lr}


class WsdScheduleSpec(ScheduleSpec):
    """Warm-up, a stable phase, then decay to `floor` times the peak over the last `decay`."""

    name = "wsd"
    target = "nexus.training.schedulers:WSDScheduler"
    decay: UnitInterval = 0.2
    curve: Literal["linear", "cosine", "sqrt"] = "linear"
    floor: UnitInterval = 0.0

    @model_validator(mode="after")
    def _check_phase_lengths(self) -> Self:
        if self.warmup + self.decay > 1:
            raise ValueError(
                f"warmup {self.warmup} and decay {self.decay} together are longer than the run"
            )
        return self

    def get_search_bounds(self) -> dict[str, tuple[float, float]]:
        low, high = self.search_bounds["warmup"]
        high = min(high, math.floor(1000 * (1 - self.decay)) / 1000)
        return {"warmup": (low, high)} if low < high else {}

    def get_scheduler_arguments(
        self, warmup_steps: int, remaining_steps: int, lr: float
    ) -> dict[str, Any]:
        decay_steps = min(remaining_steps, round(self.decay * (warmup_steps + remaining_steps)))
        return {
            "stable_steps": remaining_steps - decay_steps,
            "decay_steps": decay_steps,
            "decay": self.curve,
            "min_lr": self.floor * lr,
        }


class SgdrScheduleSpec(ScheduleSpec):
    """Warm-up, then `cycles` equal cosine cycles, each restarting at the peak learning rate."""

    name = "sgdr"
    target = "nexus.training.schedulers:SGDRScheduler"
    cycles: PositiveInt = 3
    floor: UnitInterval = 0.1

    def get_scheduler_arguments(
        self, warmup_steps: int, remaining_steps: int, lr: float
    ) -> dict[str, Any]:
        # Round up, or the run would end just after a restart.
        cycle_steps = max(1, math.ceil(remaining_steps / self.cycles))
        return {"cycle_steps": cycle_steps, "min_lr": self.floor * lr}


SCHEDULES = create_registry(
    ConstantScheduleSpec, CosineScheduleSpec, WsdScheduleSpec, SgdrScheduleSpec
)
