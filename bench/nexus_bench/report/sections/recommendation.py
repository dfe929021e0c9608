"""States the recommended recipe, its evidence and cost, and the runners-up."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Final

from nexus_bench.analysis.cell import CellResults
from nexus_bench.analysis.completeness import describe_incomplete_replicates
from nexus_bench.analysis.effects import list_varying_settings
from nexus_bench.analysis.intervals import Estimate, RelativeChange
from nexus_bench.analysis.metrics import estimate_metric, estimate_metric_ratio
from nexus_bench.analysis.recommendation import Recommendation, TieBreak
from nexus_bench.analysis.study import Study
from nexus_bench.records.metrics import METRICS, Metric
from nexus_bench.report.cell_names import describe_scale, describe_setting, name_scales
from nexus_bench.report.document import (
    CELL_COLUMN,
    Column,
    Line,
    SummaryFinding,
    Table,
    TableEntry,
    build_entry,
)
from nexus_bench.report.formatting import (
    RECALL_TITLE,
    format_estimate,
    format_list,
    format_quantity,
    format_ratio,
    format_recall,
    format_with_interval,
    get_metric_title,
)
from nexus_bench.report.sections.provenance import get_script_link
from nexus_bench.report.sections.results import get_change_tone, get_row_link
from nexus_bench.text import format_count

RECOMMENDATION_TOPIC: Final = "Recommended recipe"
# The name of each objective's metric, and its best value.
_METRIC_PHRASES: Final[dict[Metric, tuple[str, str]]] = {
    "val_loss": ("loss", "the lowest validation loss"),
    "seconds_to_target": ("time", "the least time to the baseline's loss"),
    "tokens_per_s": ("throughput", "the highest throughput"),
    "peak_bytes": ("memory", "the least peak memory per rank"),
}
# What each tie-break prefers, and how a cell loses it.
_TIE_BREAK_PHRASES: Final[dict[TieBreak, tuple[str, str]]] = {
    "native": ("a format that this hardware computes natively", "emulated here"),
    "ranks": ("the fewest ranks", "more ranks"),
    "val_loss": ("the lowest loss", "a higher loss"),
    "tokens_per_s": ("the highest throughput", "slower"),
    "peak_bytes": ("the least memory", "more memory"),
    "baseline": ("the baseline", "no gain over the baseline"),
}
_MAX_RUNNERS_UP: Final = 5
_MAX_OTHER_SCALES: Final = 5


def build_recommendation_findings(study: Study) -> list[SummaryFinding]:
    """Return the recommendation at the largest scale, followed by its loss, time and memory."""
    if not study.recommendations:
        if study.search_objective:
            detail = "The search confirmed no recipe, so this is its baseline."
            detail = f"{detail} {study.search_contention}".strip()
            label = study.first_baseline.label
            return [SummaryFinding(RECOMMENDATION_TOPIC, label, detail, is_primary=True)]
        if study.budget and all(cell.exceeds_budget(study.budget) for cell in study.matrix_cells):
            detail = f"Every listed cell needs more than {_format_budget(study.budget)}."
            return [SummaryFinding(RECOMMENDATION_TOPIC, "None", detail, "bad")]
        return []
    recommendation = study.recommendations[0]
    cell = recommendation.cell
    sentences = [
        *_explain_selection(recommendation),
        _describe_run_length(recommendation),
        _describe_scope(recommendation, study),
        *_list_caveats(recommendation),
        _describe_other_scales(study.recommendations),
    ]
    finding = SummaryFinding(
        RECOMMENDATION_TOPIC,
        cell.label,
        " ".join(filter(None, sentences)),
        is_primary=True,
        answer_link=get_script_link(cell),
    )
    costs = {metric: _describe_cost(cell, metric) for metric in _list_metrics(recommendation)}
    if recommendation.steps != cell.steps and (loss := costs.get("val_loss")):
        note = f"This is after the full {cell.steps:,} steps, not after {recommendation.steps:,}."
        costs["val_loss"] = loss._replace(detail=f"{loss.detail} {note}")
    return [finding, *costs.values()]


def build_runner_up_table(study: Study) -> Table:
    """Return the recommended cell and the next best, each with its ratios to the former."""
    if not study.recommendations or not study.recommendations[0].runners_up:
        return Table([], [])
    recommendation = study.recommendations[0]
    best, metrics = recommendation.cell, _list_metrics(recommendation)
    columns = [Column(get_metric_title(metric, [best]), "number") for metric in metrics]
    rows = [
        [
            TableEntry(
                [
                    Line(cell.label, link=get_row_link(cell)),
                    Line(_describe_outcome(cell, recommendation), "muted"),
                ]
            ),
            *(_build_metric_entry(cell, best, metric) for metric in metrics),
        ]
        for cell in (best, *recommendation.runners_up[:_MAX_RUNNERS_UP])
    ]
    return Table([CELL_COLUMN, *columns], rows)


def _list_metrics(recommendation: Recommendation) -> list[Metric]:
    has_target = recommendation.objective == "time_to_target"
    return [
        metric
        for metric in _METRIC_PHRASES
        if has_target or metric != "seconds_to_target"
        if isinstance(estimate_metric(recommendation.cell, metric), Estimate)
    ]


def _has_interval(recommendation: Recommendation) -> bool:
    estimate = estimate_metric(recommendation.cell, recommendation.ranking.metric)
    return isinstance(estimate, Estimate) and estimate.interval is not None


def _explain_selection(recommendation: Recommendation) -> list[str]:
    ranking = recommendation.ranking
    tied, (_, best_value) = ranking.tied_cells, _METRIC_PHRASES[ranking.metric]
    if ranking.metric == "val_loss" and recommendation.cell.is_contrastive:
        best_value = f"the highest {RECALL_TITLE.lower()}"
    recipes = format_count(len(ranking.cells), "recipe")
    if len(ranking.cells) == 1:
        return [f"It is the only recipe that could be ranked for {best_value}."]
    if not _has_interval(recommendation):
        position = "has" if recommendation.cell is ranking.cells[0] else "is close to"
        sentences = [
            f"It {position} {best_value} of {recipes}, but one seed or round gives no confidence "
            "interval, so the order may be noise."
        ]
    elif len(tied) == 1:
        clearly = "" if METRICS[ranking.metric].is_exact else ", and significantly beats the rest"
        return [f"It has {best_value} of {recipes}{clearly}."]
    else:
        count = "All" if len(tied) == len(ranking.cells) else f"{len(tied)} of"
        sentences = [f"{count} {recipes} tie for {best_value}.", _describe_tie(recommendation)]
    preferences = [
        _TIE_BREAK_PHRASES[name][0] for name in dict.fromkeys(recommendation.tie_breaks.values())
    ]
    if preferences:
        subject = "The" if _has_interval(recommendation) else "Among close estimates, the"
        sentences.append(f"{subject} tie-break prefers {', then '.join(preferences)}.")
    elif _has_interval(recommendation):
        sentences.append("This one has the best estimate.")
    return sentences


def _describe_tie(recommendation: Recommendation) -> str:
    """Name the values that set the tied cells apart, and the settings that vary among them."""
    ranking, cell = recommendation.ranking, recommendation.cell
    varying = list_varying_settings(ranking.tied_cells)
    shared = []
    for name in list_varying_settings(ranking.cells):
        if name not in varying:
            value = cell.entry.settings.get(name)
            other = next(c for c in ranking.cells if c.entry.settings.get(name) != value)
            shared.append(describe_setting(cell, other, name))
    clauses = [f"they all use {format_list(shared, max_count=6)}"] if shared else []
    if varying:
        verb = "makes" if len(varying) == 1 else "make"
        noun, _ = _METRIC_PHRASES[ranking.metric]
        clauses.append(
            f"among them, {format_list(varying, max_count=6)} {verb} no clear difference to the "
            f"{noun}"
        )
    text = "; ".join(clauses)
    return text and f"{text[0].upper()}{text[1:]}."


def _describe_run_length(recommendation: Recommendation) -> str:
    baseline = recommendation.cell.baseline
    if not (recommendation.steps_to_target and baseline):
        return ""
    text = (
        f"Train it for {format_count(recommendation.steps, 'step')}, with a schedule of that "
        f"length: it is the shortest run that reached, on every seed, the baseline's loss after "
        f"{baseline.steps:,}."
    )
    ratio = recommendation.run_time_ratio
    return f"{text} That run takes {ratio:.0%} of the baseline's time." if ratio else text


def _describe_scope(recommendation: Recommendation, study: Study) -> str:
    cell = recommendation.cell
    scale = [*describe_scale(cell, cell.is_trained), format_count(cell.entry.ranks, "rank")]
    verb = "estimated for" if cell.basis == "estimated" else "measured on"
    hardware = cell.provenance.hardware if cell.provenance else cell.settings.get("device")
    budget = f", within {_format_budget(study.budget)}" if study.budget else ""
    return f"It was {verb} {hardware}{budget}, at this scale: {', '.join(scale)}."


def _format_budget(budget: int) -> str:
    return f"{format_quantity('bytes', budget)} per rank"


def _list_caveats(recommendation: Recommendation) -> list[str]:
    ranking, cell = recommendation.ranking, recommendation.cell
    caveats = []
    is_noisy = not METRICS[ranking.metric].is_exact
    if is_noisy and len(ranking.cells) > 2 and cell.baseline is not cell:
        caveats.append("The runs that selected it also measured it, so its gain may be overstated.")
    if not cell.losses:
        caveats.append("Its loss was not measured.")
    if cell.replaced_baseline and cell.baseline:
        caveats.append(
            f"The baseline {cell.replaced_baseline.label} is over the budget, so ratios are to "
            f"{cell.baseline.label}, the first cell that fits."
        )
    labels_by_reason = defaultdict(list)
    for excluded, reason in ranking.exclusion_reasons.items():
        labels_by_reason[reason].append(excluded.label)
    if exclusions := [
        f"{labels[0] if len(labels) == 1 else format_count(len(labels), 'cell')} ({reason})"
        for reason, labels in labels_by_reason.items()
    ]:
        caveats.append(f"Not ranked: {format_list(exclusions, max_count=6)}.")
    return caveats


def _describe_other_scales(recommendations: Sequence[Recommendation]) -> str:
    cells = [recommendation.cell for recommendation in recommendations]
    names = name_scales([[cell] for cell in cells])
    sentences = [f"At {name}: {cell.label}." for name, cell in zip(names, cells, strict=True)]
    return " ".join(sentences[1 : 1 + _MAX_OTHER_SCALES])


def _describe_cost(cell: CellResults, metric: Metric) -> SummaryFinding:
    estimate, baseline = estimate_metric(cell, metric), cell.baseline
    assert isinstance(estimate, Estimate)
    topic, value, prefix = METRICS[metric].title, format_estimate(metric, estimate), ""
    if metric == "val_loss" and cell.is_contrastive:
        topic, value, prefix = RECALL_TITLE, format_recall(estimate), "A miss rate of "
    finding = SummaryFinding(topic, format_with_interval(value))
    if reason := _find_unusable_reason(cell, metric):
        return finding._replace(detail=f"It is not representative: {reason}.", tone="muted")
    if baseline is None or baseline is cell:
        return finding._replace(detail="It is the baseline." if baseline else "")
    change = estimate_metric_ratio(cell, baseline, metric)
    if not isinstance(change, Estimate) or _find_unusable_reason(baseline, metric):
        return finding._replace(detail=f"It cannot be compared with {baseline.label}.")
    detail = prefix + format_with_interval(format_ratio(change))
    detail += " from" if isinstance(change, RelativeChange) else " that of"
    detail += f" the baseline, {baseline.label}"
    shared_count = len(set(cell.seeds) & set(baseline.seeds))
    if METRICS[metric].needs_training and 1 < shared_count < len({*cell.seeds, *baseline.seeds}):
        detail += f", on the {shared_count} seeds that they share"
    tone = get_change_tone(cell, baseline, metric, change)
    return finding._replace(detail=f"{detail}.", tone="plain" if tone == "muted" else tone)


def _find_unusable_reason(cell: CellResults, metric: Metric) -> str:
    if METRICS[metric].is_timed and cell.required_hardware:
        return "emulated" if cell.basis == "emulated" else "shared processor"
    return describe_incomplete_replicates(cell, metric)


def _describe_outcome(cell: CellResults, recommendation: Recommendation) -> str:
    if cell is recommendation.cell:
        return "recommended"
    if tie_break := recommendation.tie_breaks.get(cell):
        return f"tied, but {_TIE_BREAK_PHRASES[tie_break][1]}"
    if cell in recommendation.ranking.tied_cells:
        return "not clearly worse, but no better estimate"
    return f"worse {_METRIC_PHRASES[recommendation.ranking.metric][0]}"


def _build_metric_entry(cell: CellResults, best: CellResults, metric: Metric) -> TableEntry:
    estimate = estimate_metric(cell, metric)
    if not isinstance(estimate, Estimate):
        return TableEntry()
    if reason := _find_unusable_reason(cell, metric):
        return build_entry("contended" if reason == cell.contention else reason, tone="muted")
    change = estimate_metric_ratio(cell, best, metric, target=best.baseline)
    lines = [format_estimate(metric, estimate)]
    if cell is not best and isinstance(change, Estimate):
        lines.append(format_ratio(change))
    return TableEntry(lines, estimate.value)
