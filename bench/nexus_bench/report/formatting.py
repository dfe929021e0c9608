"""Formats quantities, estimates, ratios and lists for display."""

import json
import math
from collections.abc import Callable, Iterable
from typing import Any, Final, NamedTuple

from nexus_bench.analysis.cell import CellResults
from nexus_bench.analysis.intervals import Estimate, RelativeChange, SignedEstimate
from nexus_bench.records.metrics import ACCURACY_METRICS, METRICS, Metric
from nexus_bench.report.document import Line, Tone

MULTIPLICATION_SIGN: Final = "\N{MULTIPLICATION SIGN}"
EN_DASH: Final = "\N{EN DASH}"
_MAX_DECIMALS: Final = 4  # of a ratio or a percentage

RECALL_TITLE: Final = "Recall at 10"


class DisplayUnit(NamedTuple):
    """A unit's size in base units, and its suffix."""

    size: float = 1
    suffix: str = ""


_DISPLAY_UNITS: Final = {
    "bytes": [
        DisplayUnit(1024**n, f" {name}") for n, name in enumerate(["B", "KiB", "MiB", "GiB"])
    ],
    "flops": [DisplayUnit(1000**n, f" {prefix}FLOP") for n, prefix in enumerate(["", *"kMGTP"])],
    "seconds": [
        DisplayUnit(1e-3, " ms"),
        DisplayUnit(1, " s"),
        DisplayUnit(60, " min"),
        DisplayUnit(3600, " h"),
    ],
    "count": [DisplayUnit(), DisplayUnit(1e3, "k"), DisplayUnit(1e6, "M"), DisplayUnit(1e9, "B")],
    "fraction": [DisplayUnit(0.01, "%")],
    "loss": [DisplayUnit()],
    "steps": [DisplayUnit()],
}


def are_all_contrastive(cells: Iterable[CellResults]) -> bool:
    return all(cell.is_contrastive for cell in cells)


def get_metric_title(metric: Metric, cells: Iterable[CellResults]) -> str:
    """Return the title of `metric`. For contrastive `cells`, the loss is named by recall."""
    if metric == "val_loss" and are_all_contrastive(cells):
        return f"1 \N{MINUS SIGN} {RECALL_TITLE.lower()}"
    return METRICS[metric].title


def select_display_unit(quantity: str, value: float) -> DisplayUnit:
    """Return the largest unit in which `value` is at least 1.

    `quantity` is a metric name or a `MetricSpec.unit`. Any other name is formatted as a count.
    """
    kind = METRICS[quantity].unit if quantity in METRICS else quantity
    units = _DISPLAY_UNITS.get(kind, _DISPLAY_UNITS["count"])
    return max((unit for unit in units if unit.size <= value), default=units[0])


def format_quantity(quantity: str, value: float) -> str:
    """Format an exact `value` of `quantity` with its unit, such as "1.50 KiB"."""
    return format_estimate(quantity, Estimate(value)).text


def format_estimate(quantity: str, estimate: Estimate) -> Line:
    """Format `estimate` and its confidence interval in a unit that suits `quantity`."""
    if quantity in ACCURACY_METRICS:
        ends = estimate.interval if estimate.interval and estimate.standard_error else ()
        return _format_proportion(estimate.value, ends)
    unit = select_display_unit(quantity, estimate.value)
    digits = 4 if quantity == "val_loss" else 3
    decimals = _count_decimals((estimate.value or estimate.standard_error or 0) / unit.size, digits)
    if unit.suffix == "%":
        decimals = min(decimals, _MAX_DECIMALS)
    if unit.size == 1 and quantity != "val_loss" and estimate.value == round(estimate.value):
        decimals = 0
    return _build_line(estimate, lambda value: f"{value / unit.size:,.{decimals}f}", unit.suffix)


def format_recall(miss_rate: Estimate) -> Line:
    """Format 1 - `miss_rate` as a percentage, with its interval clamped to 0-100%."""
    ends = reversed(miss_rate.interval) if miss_rate.interval and miss_rate.standard_error else ()
    return _format_proportion(1 - miss_rate.value, [1 - end for end in ends])


def _format_proportion(value: float, interval: Iterable[float]) -> Line:
    percents = [100 * min(1, max(0, end)) for end in interval]
    line = Line(f"{value:.1%}")
    if not percents:
        return line
    low, high = percents
    margin = max(100 * value - low, high - 100 * value)
    return line._replace(interval=f"{low:.1f}{EN_DASH}{high:.1f}", margin=f"±{margin:.1f}")


def format_ratio(change: Estimate, tone: Tone = "muted", limits: Iterable[float] = ()) -> Line:
    """Format `change` with enough digits to separate its interval, 1 and `limits`."""
    if isinstance(change, RelativeChange):
        difference = change.difference
        decimals = min(
            6, _count_decimals(max(abs(difference.value), difference.standard_error or 0), 3)
        )
        return _build_line(difference, lambda value: f"{value:+z.{decimals}f}", "")._replace(
            tone=tone
        )
    low, high = change.interval or (change.value, change.value)
    thresholds = [1, *filter(math.isfinite, limits)]
    distances = [
        high - low,
        *(abs(v - mark) for mark in thresholds for v in (low, change.value, high)),
    ]
    nearest = min((distance for distance in distances if distance), default=1)
    decimals = max(
        2, min(_MAX_DECIMALS, _count_decimals(nearest, 1)), _count_decimals(change.value, 2)
    )
    return _build_line(change, lambda value: f"{value:.{decimals}f}", MULTIPLICATION_SIGN)._replace(
        tone=tone
    )


def rounds_to_one(change: Estimate) -> bool:
    """Return whether `change` displays as 1. Exact counts can differ by less than that."""
    return round(change.value, _MAX_DECIMALS) == 1


def format_with_interval(line: Line) -> str:
    """Return the text of `line` followed by its confidence interval, if it has one."""
    return f"{line.text} [{line.interval}]" if line.interval else line.text


def format_list(names: Iterable[object], max_count: int = 3) -> str:
    """Format `names` as "a, b and c", or as "a, b, c and 4 more" above `max_count`."""
    words = [str(name) for name in names]
    if len(words) > max_count:
        words[max_count:] = [f"{len(words) - max_count} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def format_setting(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _count_decimals(value: float, digits: int) -> int:
    if not value or not math.isfinite(value):
        return 0
    return max(0, digits - 1 - math.floor(math.log10(abs(value))))


def _build_line(estimate: Estimate, format_number: Callable[[float], str], suffix: str) -> Line:
    text = format_number(estimate.value) + suffix
    if estimate.open_above and estimate.open_below:
        return Line("undetermined")
    if estimate.is_bound:
        text = f"{'>' if estimate.open_above else '≤'} {text}"
    if estimate.interval is None or not estimate.standard_error:
        return Line(text)
    low, high = estimate.interval
    if estimate.is_bound:
        return Line(
            text, interval=f"from {format_number(low)}" if low else f"up to {format_number(high)}"
        )
    if isinstance(estimate, SignedEstimate):
        margin = f"±{format_number(high - estimate.value).lstrip('+')}"
        return Line(text, interval=f"{format_number(low)} to {format_number(high)}", margin=margin)
    percent = 100 * (high / estimate.value - 1)
    margin = f"±{percent:.{min(2, _count_decimals(percent, 1))}f}%"
    return Line(text, interval=f"{format_number(low)}{EN_DASH}{format_number(high)}", margin=margin)
