"""Collects what a search tried, and why each trial was eliminated, for trials.csv."""

import math
from typing import Any

from nexus_bench.optimize.space import format_recipe
from nexus_bench.records.manifest import Objective, RecipeTrialEntry
from nexus_bench.spec.settings import Settings

UNFINISHED = "the search ended during this phase"
INFEASIBLE = "it is over the budget, or cannot run with these settings"
BEATEN = "other hyperparameters gave this recipe a lower loss"
NO_LOSS = "a trial of this recipe failed, or none gave a loss"
# What the leader of a phase did better than an eliminated recipe.
ADVANTAGES: dict[Objective, str] = {
    "time_to_target": "reached a lower loss in the same time",
    "loss": "reached a lower loss",
    "throughput": "is faster",
    "memory": "needs less memory",
}


class TrialLog:
    """The trials of one invocation, in order. A resumed search replays and so lists them all."""

    def __init__(self) -> None:
        self.entries: list[RecipeTrialEntry] = []

    def add_trial(
        self, phase: str, settings: Settings, reason: str, step_s: float | None = None, **known: Any
    ) -> int:
        """Append a trial, and return its index.

        Args:
            phase: The part of the search that tried it.
            settings: Its recipe, for the label.
            reason: Why it was eliminated, or "" if it was selected.
            step_s: The step time that the search used, if it is known and finite.
            **known: Further fields of `RecipeTrialEntry`.
        """
        step_s = step_s if step_s and math.isfinite(step_s) else None
        label = format_recipe(settings)
        self.entries.append(
            RecipeTrialEntry(label=label, phase=phase, reason=reason, step_s=step_s, **known)
        )
        return len(self.entries) - 1

    def set_reason(self, index: int | None, reason: str) -> None:
        """Store why the trial at `index` was eliminated, or "" if it was selected.

        `index` is None for a recipe without a best trial, and nothing is stored then.
        """
        if index is not None:
            self.entries[index] = self.entries[index].model_copy(update={"reason": reason})
