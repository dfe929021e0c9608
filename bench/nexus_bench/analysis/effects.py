"""Estimates the effect of each setting, from the pairs of cells that differ only in it.

Pairs share their seeds, so they are not independent replicates. The ratios of all pairs are
therefore averaged within each seed or timing round, and the interval is over those averages. It
describes the mean effect in this matrix, which one pair need not have.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, geometric_mean
from typing import Any

from nexus_bench.analysis.cell import CellResults
from nexus_bench.analysis.completeness import describe_incomplete_replicates
from nexus_bench.analysis.intervals import Estimate, estimate_ratio
from nexus_bench.analysis.metrics import estimate_metric_ratio, get_replicate_values
from nexus_bench.analysis.settings import select_chosen_settings, serialize_settings
from nexus_bench.records.metrics import METRICS, Metric

_Pair = tuple[CellResults, CellResults]


@dataclass(frozen=True)
class Contrast:
    """One value of `setting` against its reference value, as (cell, reference cell) pairs."""

    setting: str
    pairs: list[_Pair]


def list_varying_settings(cells: Sequence[CellResults]) -> list[str]:
    """Return the top-level settings that differ between `cells`."""
    first, *others = (select_chosen_settings(cell.entry.settings) for cell in cells)
    names = dict.fromkeys(name for settings in (first, *others) for name in settings)
    return [name for name in names if any(other.get(name) != first.get(name) for other in others)]


def find_contrasts(cells: Sequence[CellResults]) -> list[Contrast]:
    """Contrast each value of each varying setting with its value in the first baseline."""
    reference = next((cell for cell in cells if cell.baseline is cell), cells[0])
    names = list_varying_settings(cells)
    values = {
        cell: {name: serialize_settings({name: cell.entry.settings.get(name)}) for name in names}
        for cell in cells
    }
    cells_by_values = {tuple(values[cell].values()): cell for cell in reversed(cells)}
    contrasts = []
    for name in names:
        pairs_by_value: dict[str, list[_Pair]] = defaultdict(list)
        for cell in cells:
            key = tuple((values[cell] | {name: values[reference][name]}).values())
            if values[cell][name] != values[reference][name] and key in cells_by_values:
                pairs_by_value[values[cell][name]].append((cell, cells_by_values[key]))
        contrasts += [Contrast(name, pairs) for pairs in pairs_by_value.values()]
    return contrasts


def estimate_effect(contrast: Contrast, metric: Metric) -> tuple[Estimate, int] | None:
    """Return the mean ratio of `metric` and the number of pairs behind it, or None without any.

    A pair is omitted if a cell diverged, is incomplete, or has an unrepresentative time.
    """
    ratios = {pair: ratio for pair in contrast.pairs if (ratio := _estimate_pair(pair, metric))}
    if not ratios:
        return None
    effect: Estimate | None
    if METRICS[metric].is_exact:
        effect = Estimate(geometric_mean(ratio.value for ratio in ratios.values()))
    elif metric == "seconds_to_target":
        steps, step_time = (_pool_pairs(list(ratios), m) for m in ("steps_to_target", "step_s"))
        effect = steps * step_time if steps and step_time else None
    else:
        effect = _pool_pairs(list(ratios), metric)
    if effect is None:
        return None
    open_above = any(ratio.open_above for ratio in ratios.values())
    open_below = any(ratio.open_below for ratio in ratios.values())
    return replace(effect, open_above=open_above, open_below=open_below), len(ratios)


def _estimate_pair(pair: _Pair, metric: Metric) -> Estimate | None:
    for cell in pair:
        is_unrepresentative = METRICS[metric].is_timed and cell.required_hardware
        if is_unrepresentative or describe_incomplete_replicates(cell, metric):
            return None
    if METRICS[metric].measure == "time_to_target" and pair[0].baseline is not pair[1].baseline:
        return None
    ratio = estimate_metric_ratio(*pair, metric, target=pair[0].baseline)
    return ratio if isinstance(ratio, Estimate) else None


def _pool_pairs(pairs: list[_Pair], metric: Metric) -> Estimate | None:
    """Estimate the mean ratio on the replicates that every cell has, or None if there is none."""
    cells, references = (
        [get_replicate_values(cell, metric) for cell in side] for side in zip(*pairs, strict=True)
    )
    samples = cells + references
    keys = [key for key in samples[0] if all(key in sample for sample in samples)]
    if not keys:
        return None
    is_positive = all(sample[key] > 0 for sample in samples for key in keys)
    mean = geometric_mean if is_positive else fmean

    def average_cells(side: list[Mapping[Any, float]]) -> dict[Any, float]:
        return {key: mean([sample[key] for sample in side]) for key in keys}

    return estimate_ratio(average_cells(cells), average_cells(references))
