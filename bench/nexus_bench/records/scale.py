"""A cell's scale: how large its model, its run and its batches are. The rest is its recipe.

Cells are compared only at matching scales. The batch size may differ between those, so that a sweep
of it at a fixed number of tokens has one ranking.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final, Self, TypeVar

from nexus_bench.records.record import PlainSettings

# A matrix gives one of these. Stored settings always have `steps`, which the others determine.
LENGTH_SETTINGS: Final = ("steps", "tokens", "epochs")
SCALE_SETTINGS: Final = ("model", *LENGTH_SETTINGS, "batch_size", "seq_len")
# These options select what to train in a model of a given size, so they belong to the recipe.
_FINE_TUNING_OPTIONS: Final = frozenset({"lora_rank", "lora_alpha", "lora_targets", "freeze"})
# Variants of one architecture, such as with a tied head or another activation, are the same size.
_PARAMETER_TOLERANCE: Final = 0.2
_TOKEN_TOLERANCE: Final = 0.01  # a run is a whole number of steps

_Cell = TypeVar("_Cell")


@dataclass(frozen=True, order=True)
class Scale:
    """Scales sort by model size, then by the length of the run, then by the size of a batch."""

    parameter_count: int  # 0 if unknown
    token_count: int  # of a whole run
    tokens_per_step: int
    seq_len: int
    model: str  # the name and the options that determine its size, as JSON
    length: tuple[str, float]  # as the matrix gives it, in "epochs" or in "tokens"

    @classmethod
    def from_settings(
        cls, settings: PlainSettings, tokens_per_step: int, parameter_count: int | None
    ) -> Self:
        model = {k: v for k, v in settings["model"].items() if k not in _FINE_TUNING_OPTIONS}
        token_count, epochs = settings["steps"] * tokens_per_step, settings.get("epochs")
        return cls(
            parameter_count or 0,
            token_count,
            tokens_per_step,
            settings.get("seq_len", 0),
            json.dumps(model, sort_keys=True),
            ("epochs", epochs) if epochs else ("tokens", settings.get("tokens", token_count)),
        )

    def has_same_model_size(self, other: "Scale") -> bool:
        counts = self.parameter_count, other.parameter_count
        is_close = all(counts) and math.isclose(*counts, rel_tol=_PARAMETER_TOLERANCE)
        return is_close or self.model == other.model

    def has_same_length(self, other: "Scale") -> bool:
        is_close = math.isclose(self.token_count, other.token_count, rel_tol=_TOKEN_TOLERANCE)
        return is_close or self.length == other.length

    def matches(self, other: "Scale", is_trained: bool = True) -> bool:
        """Return whether cells at two scales may be compared. Length matters if `is_trained`."""
        return (
            self.seq_len == other.seq_len
            and self.has_same_model_size(other)
            and (not is_trained or self.has_same_length(other))
        )


def group_by_scale(scales: Mapping[_Cell, Scale], is_trained: bool) -> list[list[_Cell]]:
    """Group the cells that match the scale of a group's first cell, smallest scale first."""
    groups: dict[Scale, list[_Cell]] = {}
    for cell, scale in scales.items():
        first = next((first for first in groups if first.matches(scale, is_trained)), scale)
        groups.setdefault(first, []).append(cell)
    return [groups[scale] for scale in sorted(groups)]


def serialize_recipe(settings: PlainSettings) -> str:
    """Return text that is equal for stored settings that differ only in their scale."""
    recipe = {name: value for name, value in settings.items() if name not in SCALE_SETTINGS}
    fine_tuning = {k: v for k, v in settings["model"].items() if k in _FINE_TUNING_OPTIONS and v}
    return json.dumps(recipe | fine_tuning, sort_keys=True)
