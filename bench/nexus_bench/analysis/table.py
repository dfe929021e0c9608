"""Flattens a study into the rows of results.csv and curves.csv."""

from collections.abc import Iterator
from statistics import median
from typing import Any, Final

from nexus_bench.analysis.cell import CellResults
from nexus_bench.analysis.intervals import Estimate
from nexus_bench.analysis.metrics import estimate_metric, get_exact_count
from nexus_bench.analysis.profile import compute_breakdown
from nexus_bench.analysis.scales import group_cells_by_scale
from nexus_bench.analysis.settings import collect_distinct_values
from nexus_bench.analysis.study import Study
from nexus_bench.analysis.time_to_target import TargetCrossing, find_target_crossings
from nexus_bench.records.manifest import LR_PATH
from nexus_bench.records.metrics import METRICS, Metric

CsvRow = dict[str, Any]

TASK_METRICS: Final = ["accuracy", "perplexity", "teacher_perplexity", "correlation", "temperature"]
# The released order of the columns after the settings. A metric that is not listed comes last.
_COLUMN_ORDER: Final = [
    *("ranks", "lr", "seed", "status", "reason", "basis", "parameters"),
    *("param_bytes", "grad_bytes", "optimizer_bytes", "activation_bytes", "peak_bytes"),
    *("step_s", "tokens_per_s", "comm_bytes", "cross_node_bytes"),
    *("val_loss", "steps_to_target", "seconds_to_target", "target", "recall", *TASK_METRICS),
    *("quantization_error", "weight_error", "activation_error", "gradient_error"),
    *("layer_bytes", "flops", "startup_s", "warmup_s", "compile_s", "graph_breaks"),
    *("update_s", "wait_share", "eval_s", "eval_share", "baseline", "contention"),
]
_TABULATED: Final = {metric: spec for metric, spec in METRICS.items() if spec.is_tabulated}
_LAST_COLUMNS: Final = [
    *("scale", "train_tokens", "data_passes", "mfu", "forward_s", "backward_s", "commit"),
]
RESULT_COLUMNS: Final = list(dict.fromkeys([*_COLUMN_ORDER, *_TABULATED, *_LAST_COLUMNS]))
CURVE_COLUMNS: Final = ["cell", "seed", "step", "tokens", "seconds", "train_loss", "val_loss"]


def iter_result_rows(study: Study) -> Iterator[CsvRow]:
    """Yield one row for each cell and seed. All rows have the same keys in the same order."""
    setting_paths, scale_numbers = list_setting_columns(study), number_scales(study)
    has_targets = "time_to_target" in study.measures
    for cell in study.cells:
        setting_columns = {path: cell.settings.get(path) for path in setting_paths}
        crossings = (
            find_target_crossings(cell, cell.baseline) if cell.baseline and has_targets else {}
        )
        shared: CsvRow = {"cell": cell.label} | setting_columns | _build_cell_columns(cell)
        shared["scale"] = scale_numbers[cell]
        by_seed = {
            metric: cell.get_values_by_seed(metric)
            for metric, spec in _TABULATED.items()
            if spec.measure == "convergence"
        }
        for seed in cell.seeds:
            yield shared | _build_seed_columns(
                cell, seed, by_seed, crossings.get(seed), shared["step_s"]
            )


def iter_curve_rows(study: Study) -> Iterator[CsvRow]:
    """Yield one row for each evaluation of each full-length training run."""
    for cell in study.cells:
        step_s = _get_point_estimate(cell, "step_s")
        for seed, training in cell.training_runs.items():
            for point in training.curve:
                yield {
                    "cell": cell.label,
                    "seed": seed,
                    "step": point.step,
                    "tokens": point.step * cell.entry.tokens_per_step,
                    "seconds": None if step_s is None else point.step * step_s,
                    "train_loss": point.train_loss,
                    "val_loss": point.val_loss,
                }


def list_setting_columns(study: Study) -> list[str]:
    """Return the path of each setting, and then of each option that varies between the cells."""
    values = collect_distinct_values(cell.settings for cell in study.cells)
    options = [path for path in values if "." in path and path != LR_PATH and len(values[path]) > 1]
    return [path for path in values if "." not in path] + options


def number_scales(study: Study) -> dict[CellResults, int]:
    """Return the number of each cell's scale, from 1 for the smallest."""
    groups = enumerate(group_cells_by_scale(study.cells), start=1)
    return {cell: number for number, group in groups for cell in group}


def compute_startup_times(cell: CellResults) -> tuple[float, float] | None:
    """Return the median setup and warmup seconds. Warmup includes compilation."""
    timings = cell.timings.values()
    if not timings:
        return None
    return median(run.startup_s for run in timings), median(run.warmup_s for run in timings)


def _build_cell_columns(cell: CellResults) -> CsvRow:
    """Return every column in order, with None in those that depend on the seed."""
    startup_s, warmup_s = compute_startup_times(cell) or (None, None)
    breakdown = compute_breakdown(cell)
    return dict.fromkeys(RESULT_COLUMNS) | {
        "ranks": cell.entry.ranks,
        "lr": cell.entry.lr,
        "basis": cell.basis,
        "parameters": cell.parameter_count,
        **{
            metric: get_exact_count(cell, metric)
            if spec.is_exact
            else _get_point_estimate(cell, metric)
            for metric, spec in _TABULATED.items()
            if not spec.needs_training
        },
        "startup_s": startup_s,
        "warmup_s": warmup_s,
        "compile_s": next((run.seconds for run in cell.compilations if run.cold), None),
        "graph_breaks": len(cell.compilations[-1].graph_breaks) if cell.compilations else None,
        "baseline": cell.baseline.label if cell.baseline else None,
        "contention": cell.contention,
        "train_tokens": cell.scale.token_count if cell.is_trained else None,
        "data_passes": cell.count_data_passes(cell.steps) if cell.is_trained else None,
        "mfu": breakdown and breakdown.mfu,
        "forward_s": breakdown and breakdown.phase_seconds["forward"],
        "backward_s": breakdown and breakdown.phase_seconds["backward"],
        "commit": _get_latest_commit(cell),
    }


def _build_seed_columns(
    cell: CellResults,
    seed: int,
    by_seed: dict[Metric, dict[int, float]],
    crossing: TargetCrossing | None,
    step_s: float | None,
) -> CsvRow:
    failure = cell.find_seed_failure(seed)
    steps = crossing.steps if crossing and crossing.outcome != "not reached" else None
    return {
        "seed": seed,
        "status": failure.status if failure else "ok",
        "reason": failure.reason if failure else "",
        "steps_to_target": steps,
        "seconds_to_target": steps * step_s if steps and step_s else None,
        "target": crossing.outcome if crossing else None,
        "recall": cell.recalls.get(seed),
        **{name: cell.task_metrics.get(name, {}).get(seed) for name in TASK_METRICS},
        **{metric: values.get(seed) for metric, values in by_seed.items()},
    }


def _get_latest_commit(cell: CellResults) -> str | None:
    """Return the commit of the cell's newest run. Older runs are reused only if still valid."""
    newest = max(cell.records, key=lambda record: record.finished, default=None)
    return newest.provenance.commit if newest else None


def _get_point_estimate(cell: CellResults, metric: Metric) -> float | None:
    estimate = estimate_metric(cell, metric)
    return estimate.value if isinstance(estimate, Estimate) else None
