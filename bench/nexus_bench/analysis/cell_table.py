"""Flattens a study into one row for each cell, with the estimates that the report shows."""

from collections.abc import Iterator

from nexus_bench.analysis.cell import CellResults
from nexus_bench.analysis.intervals import Estimate
from nexus_bench.analysis.metrics import (
    MetricValue,
    estimate_metric,
    estimate_metric_ratio,
    get_exact_count,
)
from nexus_bench.analysis.study import Study
from nexus_bench.analysis.table import TASK_METRICS, CsvRow, list_setting_columns, number_scales
from nexus_bench.records.metrics import METRICS, Metric


def iter_cell_rows(study: Study) -> Iterator[CsvRow]:
    """Yield one row for each cell. All rows have the same keys in the same order."""
    setting_columns, scale_numbers = list_setting_columns(study), number_scales(study)
    recommended = {recommendation.cell for recommendation in study.recommendations}
    for cell in study.cells:
        failure = next(iter(cell.failures), None)
        row: CsvRow = {
            "cell": cell.label,
            **{path: cell.settings.get(path) for path in setting_columns},
            "ranks": cell.entry.ranks,
            "lr": cell.entry.lr,
            "status": failure.status if failure else "ok",
            "reason": failure.reason if failure else "",
            "basis": cell.basis,
            "contention": cell.contention,
            "parameters": cell.parameter_count,
            "scale": scale_numbers[cell],
            "baseline": cell.baseline.label if cell.baseline else None,
            "recommended": cell in recommended,
            "seed_count": len(cell.losses),
        }
        for metric in (metric for metric, spec in METRICS.items() if spec.is_tabulated):
            row |= _build_metric_columns(cell, metric)
        # A mean over the remaining seeds would have survivorship bias.
        has_diverged = cell.get_diverged_seeds("convergence")
        for name in (name for name in TASK_METRICS if name not in METRICS):
            values = None if has_diverged else cell.task_metrics.get(name)
            row |= _split_estimate(name, Estimate.from_samples(values.values()) if values else None)
        yield row


def _build_metric_columns(cell: CellResults, metric: Metric) -> CsvRow:
    estimate, ratio_column = estimate_metric(cell, metric), f"{metric}_ratio"
    ratio: MetricValue | None = None
    if cell.baseline and isinstance(estimate, Estimate):
        is_baseline = cell.baseline is cell
        ratio = Estimate(1.0) if is_baseline else estimate_metric_ratio(cell, cell.baseline, metric)
    ratio_columns = _split_estimate(ratio_column, ratio)
    if METRICS[metric].is_exact:
        return {metric: get_exact_count(cell, metric), ratio_column: ratio_columns[ratio_column]}
    return _split_estimate(metric, estimate) | ratio_columns


def _split_estimate(name: str, estimate: MetricValue | None) -> CsvRow:
    """Return the value and its confidence limits. A target that was not reached has no value."""
    value = low = high = None
    if isinstance(estimate, Estimate):
        value = None if estimate.open_above else float(estimate.value)
        low, high = map(float, estimate.interval) if estimate.interval else (None, None)
    return {name: value, f"{name}_low": low, f"{name}_high": high}
