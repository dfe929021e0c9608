"""Checks that a value is based on all planned seeds and rounds, without contention."""

from nexus_bench.analysis.cell import CellResults
from nexus_bench.analysis.metrics import get_target_measures
from nexus_bench.records.metrics import METRICS, Measure, Metric
from nexus_bench.text import format_count


def describe_incomplete_replicates(
    cell: CellResults, metric: Metric, target: CellResults | None = None
) -> str:
    """Return a description such as "2 of 6 seeds finished", or "" if none is missing.

    `target` is the cell whose final loss is the target, by default the baseline of `cell`.
    """
    target = target or cell.baseline
    descriptions = []
    if metric == "val_loss":
        descriptions.append(_describe_finished_seeds(cell, "convergence"))
    elif METRICS[metric].measure == "time_to_target":
        descriptions.append(_describe_finished_seeds(cell, *get_target_measures(cell, target)))
        if target and (target_description := _describe_finished_seeds(target, "convergence")):
            descriptions.append(f"{target_description} in {target.label}")
    if METRICS[metric].is_timed:
        descriptions.append(
            _format_finished_count(
                len({index for _, index in cell.timings}), cell.round_count, "round"
            )
        )
        descriptions.append(cell.contention)
    return next(filter(None, descriptions), "")


def _describe_finished_seeds(cell: CellResults, *measures: Measure) -> str:
    planned = {run_key.seed for run_key in cell.runs if run_key.measure in measures}
    run_keys = (failure.run_key for failure in cell.failures if failure.is_unfinished)
    unfinished = {run_key.seed for run_key in run_keys if run_key and run_key.measure in measures}
    return _format_finished_count(len(planned - unfinished), len(planned), "seed")


def _format_finished_count(finished: int, planned: int, replicate: str) -> str:
    return (
        f"{finished} of {format_count(planned, replicate)} finished" if finished < planned else ""
    )
