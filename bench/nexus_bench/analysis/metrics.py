"""Estimates each metric for one cell, and its ratio between two cells.

Metrics that a record stores are read through `MetricSpec.accessor`. Derived metrics, such as the
time to a target loss, are computed here.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from nexus_bench.analysis.cell import CellResults
from nexus_bench.analysis.comparability import NOT_INTERLEAVED, find_loss_mismatch
from nexus_bench.analysis.drift_correction import estimate_step_time_ratio, get_round_values
from nexus_bench.analysis.intervals import Estimate, estimate_ratio, pair_by_key, select_samples
from nexus_bench.analysis.time_to_target import TargetCrossing, find_target_crossings
from nexus_bench.records.metrics import ACCURACY_METRICS, METRICS, Measure, Metric


@dataclass(frozen=True)
class MissingValue:
    """The reason that a metric has no value."""

    reason: str
    diverged: bool = False


MetricValue = Estimate | MissingValue


def get_exact_count(cell: CellResults, metric: Metric) -> int | None:
    """Return the value of a memory or communication `metric`, or None if it was not counted."""
    spec = METRICS[metric]
    result = cell.memory if spec.measure == "memory" else cell.communication
    count = spec.accessor(result) if spec.accessor and result else None
    return None if count is None else int(count)


def estimate_metric(
    cell: CellResults, metric: Metric, target: CellResults | None = None
) -> MetricValue:
    """Estimate `metric` for `cell`.

    The final loss of `target`, by default the cell's baseline, is the target loss.
    """
    spec = METRICS[metric]
    match metric:
        case "step_s":
            if cell.normalized_step_time is None:
                return _explain_missing_value(cell, "throughput")
            return cell.normalized_step_time.step_s
        case "tokens_per_s":
            return _multiply_values(
                Estimate(cell.entry.tokens_per_step), _invert_value(estimate_metric(cell, "step_s"))
            )
        case "val_loss":
            if diverged := _report_divergence(cell, "convergence"):
                return diverged
            if not cell.losses:
                return _explain_missing_value(cell, "convergence")
            return Estimate.from_samples(cell.losses.values())
        case "first_loss_ratio" | "same_weights" if not cell.training_runs:
            return _explain_missing_value(cell, "convergence")
        case "same_weights":
            return Estimate(1)  # a cell's weights equal themselves
        case "steps_to_target":
            crossings = _find_crossings(cell, target or cell.baseline)
            if isinstance(crossings, MissingValue):
                return crossings
            return _estimate_censored_steps(crossings)
        case "seconds_to_target":
            return _multiply_values(
                estimate_metric(cell, "steps_to_target", target), estimate_metric(cell, "step_s")
            )
        case _ if spec.measure == "convergence":
            if values := cell.get_values_by_seed(metric):
                diverged = _report_divergence(cell, "convergence")
                if diverged and metric in ACCURACY_METRICS:
                    return diverged
                return Estimate.from_samples(values.values())
            if cell.losses or metric == "first_loss_ratio":
                return MissingValue(f"it needs {spec.requirement}")
            return _explain_missing_value(cell, "convergence")
        case _ if spec.measure == "throughput":
            if cell.normalized_step_time is None:
                return _explain_missing_value(cell, "throughput")
            reference = cell.normalized_step_time.reference_invocation
            times = get_round_values(cell, metric, reference) or get_round_values(cell, metric)
            if not times:
                return MissingValue(f"{metric} was not timed")
            return Estimate.from_samples(times.values())
        case _:
            count = get_exact_count(cell, metric)
            return _explain_missing_value(cell, spec.measure) if count is None else Estimate(count)


def estimate_metric_ratio(
    cell: CellResults, other: CellResults, metric: Metric, target: CellResults | None = None
) -> MetricValue:
    """Estimate the ratio of `metric` in `cell` to `metric` in `other`.

    The final loss of `target`, by default `other`, is the target loss.
    """
    spec = METRICS[metric]
    if not spec.needs_baseline:
        return estimate_metric(cell, metric)
    target = target or other
    cell_value, other_value = (estimate_metric(side, metric, target) for side in (cell, other))
    if isinstance(cell_value, MissingValue):
        return replace(cell_value, reason=f"{cell.label}: {cell_value.reason}")
    if isinstance(other_value, MissingValue):
        return replace(other_value, reason=f"{other.label}: {other_value.reason}")
    if other_value.value <= 0 and metric != "val_loss":
        return MissingValue(
            f"{other.label} has {metric} {other_value.value:g}, so there is no ratio"
        )
    match metric:
        case "step_s":
            return estimate_step_time_ratio(cell, other) or MissingValue(NOT_INTERLEAVED)
        case "tokens_per_s":
            tokens = Estimate(cell.entry.tokens_per_step / other.entry.tokens_per_step)
            return _multiply_values(
                tokens, _invert_value(estimate_metric_ratio(cell, other, "step_s"))
            )
        case "val_loss":
            if mismatch := find_loss_mismatch(cell, other):
                return MissingValue(mismatch)
            return estimate_ratio(cell.losses, other.losses)
        case _ if metric in ACCURACY_METRICS and (mismatch := find_loss_mismatch(cell, other)):
            return MissingValue(mismatch)
        case "same_weights":
            return _compare_final_weights(cell, other)
        case "steps_to_target":
            paired = estimate_ratio(
                _get_steps_by_seed(find_target_crossings(cell, target)),
                _get_steps_by_seed(find_target_crossings(other, target)),
            )
            bound = cell_value / other_value
            return replace(paired, open_above=bound.open_above, open_below=bound.open_below)
        case "seconds_to_target":
            steps = estimate_metric_ratio(cell, other, "steps_to_target", target)
            return _multiply_values(steps, estimate_metric_ratio(cell, other, "step_s"))
        case _ if spec.measure == "convergence" and cell_value.value > 0:
            return estimate_ratio(cell.get_values_by_seed(metric), other.get_values_by_seed(metric))
        case _ if spec.measure == "throughput":
            pairs = pair_by_key(get_round_values(cell, metric), get_round_values(other, metric))
            ratios = [numerator / denominator for numerator, denominator in pairs]
            return Estimate.from_samples(ratios) if ratios else MissingValue(NOT_INTERLEAVED)
        case _:
            return cell_value / other_value


def estimate_paired_values(
    cell: CellResults, other: CellResults, metric: Metric
) -> tuple[MetricValue, MetricValue]:
    """Estimate the numerator and denominator of a ratio on the replicates that it pairs."""
    cell_samples, other_samples, is_paired = select_samples(
        get_replicate_values(cell, metric), get_replicate_values(other, metric)
    )
    if is_paired and cell_samples and metric != "steps_to_target":
        return Estimate.from_samples(cell_samples), Estimate.from_samples(other_samples)
    return estimate_metric(cell, metric, other), estimate_metric(other, metric, other)


def is_better(change: Estimate, metric: Metric) -> bool:
    """Return whether the whole confidence interval of `change` is an improvement."""
    return change.is_above_one if METRICS[metric].higher_is_better else change.is_below_one


def is_worse(change: Estimate, metric: Metric) -> bool:
    """Return whether the whole confidence interval of `change` is a regression."""
    return change.is_below_one if METRICS[metric].higher_is_better else change.is_above_one


def get_target_measures(cell: CellResults, target: CellResults | None) -> tuple[Measure, ...]:
    """Return the measures behind `steps_to_target`. `target` needs only its full-length runs."""
    return ("convergence",) if cell is target else ("convergence", "time_to_target")


def get_replicate_values(cell: CellResults, metric: Metric) -> Mapping[Any, float]:
    """Return `metric` by seed or round, or {} if it has no such values."""
    if metric == "steps_to_target" and cell.baseline:
        return _get_steps_by_seed(find_target_crossings(cell, cell.baseline))
    if metric == "tokens_per_s":
        return {run: cell.entry.tokens_per_step / time for run, time in cell.step_times.items()}
    if METRICS[metric].measure == "throughput":
        return get_round_values(cell, metric)
    return cell.get_values_by_seed(metric)


def _compare_final_weights(cell: CellResults, other: CellResults) -> MetricValue:
    """Return the fraction of shared seeds on which the final weights are bitwise equal."""
    cell_digests, other_digests = (
        {seed: run.weights_digest for seed, run in side.training_runs.items() if run.weights_digest}
        for side in (cell, other)
    )
    matches = [
        cell_digests[seed] == other_digests[seed] for seed in cell_digests.keys() & other_digests
    ]
    if not matches:
        return MissingValue("no seed has the final weights of both")
    return replace(Estimate(sum(matches) / len(matches)), replicate_count=len(matches))


def _find_crossings(
    cell: CellResults, target: CellResults | None
) -> dict[int, TargetCrossing] | MissingValue:
    if target is None:
        return MissingValue("it has no baseline to set the target")
    if diverged := _report_divergence(cell, *get_target_measures(cell, target)):
        return diverged
    if crossings := find_target_crossings(cell, target):
        return crossings
    if not cell.losses:
        return _explain_missing_value(cell, "convergence")
    if not cell.losses_by_length:
        return _explain_missing_value(cell, "time_to_target")
    if target.losses and (mismatch := find_loss_mismatch(cell, target)):
        return MissingValue(f"{target.label} cannot set its target: {mismatch}")
    return MissingValue(f"{target.label} has no final loss on the same seeds")


def _get_steps_by_seed(crossings: dict[int, TargetCrossing]) -> dict[int, float]:
    return {seed: crossing.steps for seed, crossing in crossings.items()}


def _estimate_censored_steps(crossings: dict[int, TargetCrossing]) -> Estimate:
    outcomes = {crossing.outcome for crossing in crossings.values()}
    return replace(
        Estimate.from_samples(_get_steps_by_seed(crossings).values()),
        open_above="not reached" in outcomes,
        open_below="reached at the shortest length" in outcomes,
    )


def _report_divergence(cell: CellResults, *measures: Measure) -> MissingValue | None:
    # A mean over the remaining seeds would have survivorship bias.
    if seeds := cell.get_diverged_seeds(*measures):
        return MissingValue(f"diverged on {len(seeds)} of {len(cell.seeds)} seeds", diverged=True)
    return None


def _explain_missing_value(cell: CellResults, measure: Measure) -> MissingValue:
    if failure := cell.find_measure_failure(measure):
        return MissingValue(f"{failure.status}: {failure.reason}", failure.status == "diverged")
    return MissingValue(f"{measure} was not measured")


def _invert_value(value: MetricValue) -> MetricValue:
    return value if isinstance(value, MissingValue) else value.invert()


def _multiply_values(first: MetricValue, second: MetricValue) -> MetricValue:
    if isinstance(first, MissingValue):
        return first
    return second if isinstance(second, MissingValue) else first * second
