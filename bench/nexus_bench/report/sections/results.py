"""Builds the results table, with each cell's ratio to its baseline, and the model quality table."""

from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Final

from nexus_bench.analysis.cell import CellResults
from nexus_bench.analysis.completeness import describe_incomplete_replicates
from nexus_bench.analysis.intervals import Estimate
from nexus_bench.analysis.metrics import (
    MissingValue,
    estimate_metric,
    estimate_metric_ratio,
    get_exact_count,
    is_better,
    is_worse,
)
from nexus_bench.analysis.multiple_testing import select_discoveries
from nexus_bench.analysis.scales import group_cells_by_scale
from nexus_bench.analysis.study import Study
from nexus_bench.analysis.time_to_target import find_target_crossings
from nexus_bench.records.metrics import METRICS, Metric
from nexus_bench.report.cell_names import (
    describe_scale,
    get_cell_anchor,
    get_display_names,
    name_scales,
)
from nexus_bench.report.document import (
    CELL_COLUMN,
    Column,
    Line,
    Table,
    TableEntry,
    Tone,
    build_entry,
)
from nexus_bench.report.formatting import (
    RECALL_TITLE,
    format_estimate,
    format_ratio,
    format_recall,
    get_metric_title,
)
from nexus_bench.report.sections.diagnostics import get_status_tone, summarize_health_findings
from nexus_bench.report.sections.provenance import get_script_link
from nexus_bench.text import format_count

SEEDS_TITLE: Final = "Seeds"
_MIN_REPORTED_WAIT_FRACTION: Final = 0.02
_TABULATED_METRICS: Final = [metric for metric, spec in METRICS.items() if spec.is_tabulated]


def build_results_table(study: Study) -> Table:
    groups = group_cells_by_scale(study.cells)
    scale_names = {
        cell: name
        for group, name in zip(groups, name_scales(groups), strict=True)
        for cell in group
    }
    cells = list(scale_names)
    entry_builders: dict[Column, Callable[[CellResults], TableEntry]] = {
        CELL_COLUMN: _build_name_entry
    }
    if len(groups) > 1:
        entry_builders[Column("Scale")] = lambda cell: build_entry(scale_names[cell], tone="muted")
    if len({len(cell.training_runs) and len(cell.seeds) for cell in cells} - {0}) > 1:
        entry_builders[Column(SEEDS_TITLE, "number")] = _build_seed_count_entry
    entry_builders[Column(RECALL_TITLE, "number")] = _build_recall_entry
    for metric in filter(partial(_is_informative, study), _TABULATED_METRICS):
        changes = _compute_changes(cells, metric)
        entry_builders[Column(get_metric_title(metric, cells), "number")] = partial(
            _build_metric_entry,
            metric=metric,
            changes=changes,
            significant=select_discoveries(changes),
        )
    entry_builders[Column("Initial loss", "number")] = _build_initial_loss_entry
    if len({cell.baseline for cell in cells}) > 1:
        entry_builders[Column("Baseline")] = _build_baseline_entry
    rows = [[build(cell) for build in entry_builders.values()] for cell in cells]
    return Table(list(entry_builders), rows, interactive=True).drop_empty_columns()


def build_claim_cell_table(study: Study) -> Table:
    """Return the values of the cells that claims added at other scales than the matrix's."""
    at_matrix_scale = set(study.at_matrix_scale.cells)
    cells = [cell for cell in study.cells if cell not in at_matrix_scale]
    metrics = [
        metric for metric in _TABULATED_METRICS if METRICS[metric].measure != "time_to_target"
    ]
    columns = [Column(get_metric_title(metric, cells), "number") for metric in metrics]
    names = get_display_names(study)
    rows = []
    for cell in cells:
        label, *tags = _build_name_entry(cell).lines
        scale = Line(", ".join(describe_scale(cell, cell.is_trained)), "muted")
        name = TableEntry([label._replace(text=names[cell]), scale, *tags])
        rows.append([name, *(_build_metric_entry(cell, metric, {}, set()) for metric in metrics)])
    return Table([CELL_COLUMN, *columns], rows, interactive=True).drop_empty_columns()


def get_row_link(cell: CellResults) -> str:
    """Return the URL of the cell's row in the results."""
    return f"#{get_cell_anchor(cell, 'cell')}"


def _is_informative(study: Study, metric: Metric) -> bool:
    """Return whether `metric` was measured and is worth a column."""
    if METRICS[metric].measure not in study.measures:
        return False
    if METRICS[metric].measure == "throughput" and metric not in ("step_s", "tokens_per_s"):
        return _is_time_breakdown_informative(study, metric)
    if metric in ("flops", "layer_bytes"):
        return len({get_exact_count(cell, metric) for cell in study.cells} - {None}) > 1
    if METRICS[metric].measure != "communication":
        return True
    estimates = (estimate_metric(cell, metric) for cell in study.cells)
    return study.measures == {"communication"} or any(
        isinstance(estimate, Estimate) and estimate.value for estimate in estimates
    )


def _is_time_breakdown_informative(study: Study, metric: Metric) -> bool:
    estimates = (estimate_metric(cell, metric) for cell in study.cells)
    values = [estimate.value for estimate in estimates if isinstance(estimate, Estimate)]

    def has_several_values(setting: str) -> bool:
        return len({repr(cell.entry.settings.get(setting)) for cell in study.cells}) > 1

    if metric == "wait_share":
        return bool(values) and (
            has_several_values("loader") or max(values) > _MIN_REPORTED_WAIT_FRACTION
        )
    return bool(values) and (metric != "update_s" or has_several_values("optimizer"))


def _build_name_entry(cell: CellResults) -> TableEntry:
    lines = [Line(cell.label, link=get_script_link(cell), anchor=get_cell_anchor(cell, "cell"))]
    if cell.failures:
        status = cell.failures[0].status
        lines.append(Line(status, get_status_tone(status)))
    tags = {
        "baseline": cell.baseline is cell,
        "for a claim": cell.entry.for_claim,
        "for the budget": cell.entry.for_budget,
        f"{cell.basis}": cell.basis in ("emulated", "estimated"),
        "shared processor": cell.entry.shares_processor and cell.timings,
    }
    if active_tags := [tag for tag, applies in tags.items() if applies]:
        lines.append(Line(", ".join(active_tags), "muted"))
    return TableEntry(lines + summarize_health_findings(cell))


def _build_seed_count_entry(cell: CellResults) -> TableEntry:
    count = len(cell.seeds)
    return TableEntry([Line(str(count))], count) if cell.training_runs else TableEntry()


def _build_baseline_entry(cell: CellResults) -> TableEntry:
    return build_entry(cell.baseline.label if cell.baseline else "none", tone="muted")


def _compute_changes(cells: list[CellResults], metric: Metric) -> dict[CellResults, Estimate]:
    """Return the ratio of each cell to its baseline, where there is one."""
    ratios = {
        cell: estimate_metric_ratio(cell, cell.baseline, metric)
        for cell in cells
        if cell.baseline and cell.baseline is not cell
    }
    return {cell: change for cell, change in ratios.items() if isinstance(change, Estimate)}


def _build_metric_entry(
    cell: CellResults,
    metric: Metric,
    changes: dict[CellResults, Estimate],
    significant: set[CellResults],
) -> TableEntry:
    estimate = estimate_metric(cell, metric)
    if isinstance(estimate, MissingValue):
        return _build_diverged_entry(cell, metric) if estimate.diverged else TableEntry()
    if estimate.open_above and cell.baseline:
        outcomes = [
            crossing.outcome for crossing in find_target_crossings(cell, cell.baseline).values()
        ]
        seeds = f"{outcomes.count('not reached')} of {format_count(len(outcomes), 'seed')}"
        return TableEntry([Line("not reached", "bad"), Line(seeds, "muted")])
    lines = [format_estimate(metric, estimate)]
    if cell.baseline and (change := changes.get(cell)):
        tone = (
            get_change_tone(cell, cell.baseline, metric, change) if cell in significant else "muted"
        )
        lines.append(format_ratio(change, tone))
    if incomplete := describe_incomplete_replicates(cell, metric):
        lines.append(Line("contended" if incomplete == cell.contention else incomplete, "warning"))
    return TableEntry(lines, estimate.value)


def _build_initial_loss_entry(cell: CellResults) -> TableEntry:
    initial_losses = (run.curve[0].val_loss for run in cell.training_runs.values() if run.curve)
    losses = [loss for loss in initial_losses if loss is not None]
    if not losses or cell.is_contrastive:
        return TableEntry()
    return TableEntry([Line(f"{fmean(losses):#.4g}")], fmean(losses))


def _build_recall_entry(cell: CellResults) -> TableEntry:
    if not cell.recalls or isinstance(miss_rate := estimate_metric(cell, "val_loss"), MissingValue):
        return TableEntry()
    return TableEntry([format_recall(miss_rate)], 1 - miss_rate.value)


def _build_diverged_entry(cell: CellResults, metric: Metric) -> TableEntry:
    lines = [Line("diverged", "bad")]
    if seeds := cell.get_diverged_seeds("convergence", METRICS[metric].measure):
        lines.append(Line(f"{len(seeds)} of {format_count(len(cell.seeds), 'seed')}", "muted"))
    return TableEntry(lines)


def get_change_tone(
    cell: CellResults, baseline: CellResults, metric: Metric, change: Estimate
) -> Tone:
    """Return "good" or "bad" if `change` is final, representative and clear, or else "muted"."""
    if metric in ("wait_share", "eval_share"):
        return "muted"  # a slower step also lowers these fractions
    if METRICS[metric].is_timed and (cell.required_hardware or baseline.required_hardware):
        return "muted"
    is_provisional = any(describe_incomplete_replicates(side, metric) for side in (cell, baseline))
    if is_provisional or change.is_negligible:
        return "muted"
    if is_better(change, metric):
        return "muted" if cell.has_diverged else "good"
    return "bad" if is_worse(change, metric) else "muted"


_QUALITY_TITLES: Final = {
    "perplexity": "Perplexity",
    "teacher_perplexity": "Teacher's perplexity",
    "correlation": "Correlation with the teacher",
    "temperature": "Learned temperature",
    "quantization_error": "Quantization error",
}


def build_quality_table(study: Study) -> Table:
    """Return the task metrics. Perplexity alone gives no rows, because it restates the loss."""
    has_task_metrics = any(
        run.figures.keys() & _QUALITY_TITLES
        for cell in study.cells
        for run in cell.training_runs.values()
    )
    cells = [cell for cell in study.cells if has_task_metrics and cell.task_metrics]
    names = [name for name in _QUALITY_TITLES if any(name in cell.task_metrics for cell in cells)]
    return Table(
        [CELL_COLUMN, *(Column(_QUALITY_TITLES[name], "number") for name in names)],
        [
            [build_entry(cell.label), *(_build_quality_entry(cell, name) for name in names)]
            for cell in cells
        ],
    )


def _build_quality_entry(cell: CellResults, name: str) -> TableEntry:
    # A mean over the remaining seeds would have survivorship bias.
    if name not in cell.task_metrics or cell.get_diverged_seeds("convergence"):
        return TableEntry()
    estimate = Estimate.from_samples(cell.task_metrics[name].values())
    return TableEntry([format_estimate("val_loss", estimate)], estimate.value)
