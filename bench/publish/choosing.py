"""Generates the measurement tables of docs/choosing.md and docs/estimates.md."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Final

from nexus_bench.analysis.budget import compute_budget_fits
from nexus_bench.analysis.cell import CellResults
from nexus_bench.analysis.claims import ClaimResult, decide_verdict
from nexus_bench.analysis.completeness import describe_incomplete_replicates
from nexus_bench.analysis.intervals import Estimate
from nexus_bench.analysis.metrics import estimate_metric_ratio, get_exact_count
from nexus_bench.analysis.publishing import CLAIMS, LADDER
from nexus_bench.analysis.study import Study
from nexus_bench.records.manifest import LR_PATH
from nexus_bench.records.metrics import METRICS, Metric
from nexus_bench.report.formatting import (
    format_list,
    format_quantity,
    format_ratio,
    format_setting,
    format_with_interval,
)
from nexus_bench.text import format_count
from publish.archive import Archive
from publish.markdown import UNPUBLISHED, join_blocks, render_table, wrap_paragraph
from publish.verdicts import format_hardware

_QUALITY_CLAIMS: Final = [
    "bf16-no-scaler",
    *(
        f"{name}-quality{suffix}"
        for name in ("fp8", "mxfp8", "mxfp4")
        for suffix in ("-master", "")
    ),
]
_MEMORY_SETTINGS: Final = [
    *("checkpointing", "accumulation", "parallelism", "state_bits", "optimizer"),
    *("precision.master_weights", "step_in_backward"),
]


def render_optimizer_table(archive: Archive) -> str:
    """Tabulate each optimizer's loss at each published scale, and its state and step time."""
    name = LADDER if LADDER in archive.studies else CLAIMS
    study, costs = archive.studies[name], archive.studies[CLAIMS]
    cost_cells = {cell.settings["optimizer"]: cell for cell in costs.matrix_cells}
    trained = [cell for cell in study.matrix_cells if cell.losses and cell.baseline]
    if not trained:
        return UNPUBLISHED
    loss_columns: dict[str, dict[str, str]] = defaultdict(dict)
    largest: dict[str, CellResults] = {}
    for cell in trained:  # smaller scales come first
        assert cell.baseline is not None
        recipe = _format_optimizer(cell, cell.baseline)
        tokens = format_quantity("count", cell.steps * cell.entry.tokens_per_step)
        is_partial = describe_incomplete_replicates(cell, "val_loss")
        ratio = "" if is_partial else _format_ratio(cell, cell.baseline, "val_loss")
        loss_columns[recipe][f"Loss at {tokens} tokens"] = ratio
        largest[recipe] = cell

    rows = []
    for recipe, cell in largest.items():
        lr = f"{cell.entry.lr:.2g}" + ("" if LR_PATH in cell.entry.tuned else ", not tuned")
        row = {"Optimizer": recipe, "Learning rate": lr, **loss_columns[recipe]}
        if cost := cost_cells.get(cell.settings["optimizer"]):
            row["State, bytes per parameter"] = _format_bytes_per_parameter(cost, "optimizer_bytes")
            row["Step time"] = _format_ratio(cost, costs.first_baseline, "step_s")
        rows.append(row)
    baselines = [cell for cell in trained if cell.baseline is cell]
    trial_counts = [
        len(search.trials)
        for cell in baselines
        for search in study.searches
        if cell.label in search.cells
    ]
    caption = f"""Ratios are relative to AdamW at the same scale, where each optimizer had
        {format_list(trial_counts, len(baselines))} tuning trials. Learning rates are those of the
        largest scale. {_describe_training([c for c in trained if c.baseline is baselines[-1]])}"""
    if name != CLAIMS:
        caption += f" State and step time are from [the claims](../reports/{CLAIMS}/report.md)."
    return join_blocks(render_table(rows), _render_caption(caption, study, name))


def render_precision_table(study: Study) -> str:
    cases = {claim.criterion.id: claim.weakest_result.case for claim in study.claims}
    quality_cases = [cases[id] for id in _QUALITY_CLAIMS]
    bf16 = quality_cases[-1].baseline
    cells = list(
        dict.fromkeys(cell for case in quality_cases for cell in (case.baseline, case.cell))
    )
    rows = (
        {
            "Precision": f"`{cell.settings['precision']}`",
            "Master weights": {True: "yes", False: "no", None: ""}[
                cell.settings.get("precision.master_weights")
            ],
            "Validation loss": _format_ratio(cell, bf16, "val_loss"),
            "Weights, bytes per parameter": _format_bytes_per_parameter(cell, "param_bytes"),
            "Activations": _format_ratio(cell, bf16, "activation_bytes"),
            "Basis": cell.basis or "",
        }
        for cell in cells
    )
    caption = (
        "Ratios are relative to bf16, and all runs use AdamW at a learning rate of "
        f"{bf16.entry.lr:g}. {_describe_training(cells)}"
    )
    return join_blocks(render_table(rows), _render_caption(caption, study, "claims"))


def render_parallelism_table(study: Study) -> str:
    cells = [
        cell
        for cell in study.matrix_cells
        if (cell.settings["optimizer"], cell.settings["precision"]) == ("adamw", "bf16")
    ]
    sizes: dict[str, Metric] = {
        "State": "state_bytes",
        "Activations": "activation_bytes",
        "Peak": "peak_bytes",
        "Sent per step": "comm_bytes",
        "Across nodes": "cross_node_bytes",
    }
    rows = (
        {
            "Parallelism": f"`{cell.settings['parallelism']}`",
            "Reduction dtype": cell.settings.get("parallelism.reduce_dtype") or "",
            "Ranks": _format_ranks(cell),
            **{title: _format_bytes(cell, metric) for title, metric in sizes.items()},
            "Validation loss": _format_ratio(cell, cells[0], "val_loss"),
        }
        for cell in cells
    )
    caption = f"""Sizes are the maximum over the ranks, or over the nodes for cross-node traffic.
        State is the weights, the gradients and AdamW's moments, under bf16.
        {_describe_training(cells)}"""
    return join_blocks(render_table(rows), _render_caption(caption, study, "recipes"))


def render_memory_table(study: Study) -> str:
    """Tabulate each memory optimization on one GPU, followed by sharding."""
    cells = [cell for cell in study.matrix_cells if cell.settings["parallelism"] == "single"]
    cells += [result.case.cell for result in _find_fsdp2_7b_claim(study).case_results[-1:]]
    first = cells[0]
    rows = (
        {
            "Settings": _format_changed_settings(cell, first) or "none of these",
            "GPUs": str(cell.entry.ranks),
            "State": _format_gigabytes(cell, "state_bytes"),
            "Activations": _format_gigabytes(cell, "activation_bytes"),
            "Peak": _format_gigabytes(cell, "peak_bytes"),
            "FLOPs per GPU": _format_ratio(cell, first, "flops"),
        }
        for cell in cells
    )
    return join_blocks(
        render_table(rows),
        _render_caption(f"Sizes are in GB per GPU. {_describe_estimate(first)}", study, "scale"),
    )


def render_sharded_7b_table(study: Study) -> str:
    """Tabulate which recipes meet the values of `fsdp2-7b`, by that claim's criterion."""
    claim = _find_fsdp2_7b_claim(study)
    first = claim.case_results[0].case.cell
    documented = {r.case.cell.entry.ranks: r.case.claimed_value for r in claim.case_results}
    recipes: dict[str, dict[int, CellResults]] = {}
    fewest_ranks = {}
    for fit in compute_budget_fits(study):
        if all(fit.cell.settings[key] == first.settings[key] for key in ("parallelism", "seq_len")):
            name = _format_changed_settings(fit.cell, first) or "AdamW on fp32 weights"
            recipes.setdefault(name, {})[fit.cell.entry.ranks] = fit.cell
            fewest_ranks[name] = fit.min_ranks
    rows = [
        {"Recipe": "Documented"}
        | {format_count(n, "GPU"): f"{gb:g}" for n, gb in documented.items()}
    ]
    for name, cells in recipes.items():
        states = {
            n: Estimate((get_exact_count(c, "state_bytes") or 0) / 1e9) for n, c in cells.items()
        }
        verdicts = {
            decide_verdict(claim.criterion, documented[n], state) for n, state in states.items()
        }
        rows.append(
            {"Recipe": name}
            | {format_count(n, "GPU"): _format_state_and_peak(cell) for n, cell in cells.items()}
            | {"Matches the claim": "yes" if verdicts == {"confirmed"} else "no"}
            | {f"Fewest {_format_budget(study)} GPUs": str(fewest_ranks[name] or "none")}
        )
    caption = f"""Sizes are the GB of weights, gradients and optimizer state per GPU, with the peak
        memory in parentheses. {_describe_estimate(first)}"""
    return join_blocks(render_table(rows), _render_caption(caption, study, "scale"))


def render_long_sequence_table(study: Study) -> str:
    """Tabulate the fewest GPUs that hold one long sequence, for `cp-million`."""
    rows = (
        {
            "Tokens": f"{fit.cell.settings['seq_len']:,}",
            f"Peak on {fit.cell.entry.ranks} GPUs, GB": _format_gigabytes(fit.cell, "peak_bytes"),
            f"Fewest {_format_budget(study)} GPUs": str(fit.min_ranks or "none"),
            "Peak on that many, GB": f"{fit.peak_bytes_by_ranks[n] / 1e9:.1f}"
            if (n := fit.min_ranks)
            else "",
        }
        for fit in compute_budget_fits(study)
        if fit.cell.settings.get("parallelism.cp", 1) > 1
    )
    return render_table(rows)


def _format_optimizer(cell: CellResults, baseline: CellResults) -> str:
    optimizer, schedule = cell.settings["optimizer"], cell.settings.get("schedule")
    differs_by_schedule = cell is not baseline and optimizer == baseline.settings["optimizer"]
    return f"`{optimizer}` with `{schedule}`" if differs_by_schedule else f"`{optimizer}`"


def _find_fsdp2_7b_claim(study: Study) -> ClaimResult:
    return next(claim for claim in study.claims if claim.criterion.id == "fsdp2-7b")


def _format_ratio(cell: CellResults, baseline: CellResults, metric: Metric) -> str:
    relative_change = estimate_metric_ratio(cell, baseline, metric)
    if not isinstance(relative_change, Estimate) or (
        METRICS[metric].is_timed and cell.required_hardware
    ):
        return ""
    return "1" if cell is baseline else format_with_interval(format_ratio(relative_change))


def _format_bytes_per_parameter(cell: CellResults, metric: Metric) -> str:
    count = get_exact_count(cell, metric)
    return f"{count / cell.parameter_count:.1f}" if count and cell.parameter_count else ""


def _format_bytes(cell: CellResults, metric: Metric) -> str:
    count = get_exact_count(cell, metric)
    return format_quantity("bytes", count) if count else ""


def _format_gigabytes(cell: CellResults, metric: Metric) -> str:
    count = get_exact_count(cell, metric)
    return f"{count / 1e9:.1f}" if count else ""


def _format_budget(study: Study) -> str:
    return f"{(study.budget or 0) / 1e9:g} GB"


def _format_ranks(cell: CellResults) -> str:
    ranks, per_node = cell.entry.ranks, cell.settings.get("parallelism.ranks_per_node")
    return f"{ranks}, on {format_count(ranks // per_node, 'node')}" if per_node else str(ranks)


def _format_changed_settings(cell: CellResults, first: CellResults) -> str:
    changed = (
        path for path in _MEMORY_SETTINGS if cell.settings.get(path) != first.settings.get(path)
    )
    return ", ".join(
        f"`{p.rpartition('.')[2]}: {format_setting(cell.settings[p])}`" for p in changed
    )


def _format_state_and_peak(cell: CellResults) -> str:
    return f"{_format_gigabytes(cell, 'state_bytes')} ({_format_gigabytes(cell, 'peak_bytes')})"


def _describe_training(cells: Sequence[CellResults]) -> str:
    first, seed_counts = cells[0], sorted({len(cell.losses) for cell in cells if cell.losses})
    size = format_quantity("parameters", first.parameter_count or 0)
    seed_range = " to ".join(map(str, dict.fromkeys([seed_counts[0], seed_counts[-1]])))
    return f"""`{first.settings["model"]}` ({size} parameters) was trained for {first.steps} steps
        of {first.entry.tokens_per_step:,} tokens, with {seed_range} seeds. Brackets hold 95%
        confidence intervals."""


def _describe_estimate(cell: CellResults) -> str:
    settings = cell.settings
    return f"""They are estimated for `{settings["model"]}` on the {settings["device"].upper()}, in
        {settings["precision"]}, with {settings["batch_size"]} sequences of
        {settings["seq_len"]:,} tokens per step."""


def _render_caption(description: str, study: Study, name: str) -> str:
    return wrap_paragraph(
        f"{description} [The report](../reports/{name}/report.md) was produced on "
        f"{format_hardware(study)}."
    )
