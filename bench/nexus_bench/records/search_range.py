"""A continuous dimension of a hyperparameter search."""

import math
from typing import Literal

from nexus_bench.records.record import RecordModel

_EDGE_FRACTION = 0.03  # of the range's width


class SearchRange(RecordModel):
    """A closed interval. `log_complement` is a log scale of 1 - value, as for a momentum."""

    low: float
    high: float
    scale: Literal["linear", "log", "log_complement"] = "log"
    is_integer: bool = False

    @property
    def width(self) -> float:
        """The distance between the coordinates of its ends."""
        return self.encode(self.high) - self.encode(self.low)

    def encode(self, value: float) -> float:
        """Return the coordinate of `value`: in decades, or in widths of a linear range."""
        if self.scale == "linear":
            return value / (self.high - self.low)
        return math.log10(value) if self.scale == "log" else -math.log10(1 - value)

    def decode(self, coordinate: float) -> float:
        """Return the value at `coordinate`, rounded to few digits and clamped to the range."""
        digits = 2 + max(0, math.ceil(-math.log10(2 * self.width)))  # more for a narrow log range
        value: float
        if self.is_integer:
            is_linear = self.scale == "linear"
            value = round(coordinate * (self.high - self.low) if is_linear else 10**coordinate)
        elif self.scale == "linear":
            span = self.high - self.low
            value = round(coordinate * span, 2 - math.floor(math.log10(span)))
        elif self.scale == "log":
            value = float(f"{10**coordinate:.{digits}g}")
        else:
            value = round(1 - float(f"{10**-coordinate:.{digits}g}"), 15)
        return self.clamp(value)

    def clamp(self, value: float) -> float:
        """Return the value of the range that is nearest to `value`."""
        value = min(max(value, self.low), self.high)
        return round(value) if self.is_integer else value

    def is_at_edge(self, value: float) -> bool:
        """Return whether `value` is at or next to an end of the range."""
        low, coordinate, high = map(self.encode, (self.low, value, self.high))
        return min(coordinate - low, high - coordinate) <= _EDGE_FRACTION * self.width
