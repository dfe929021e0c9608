"""Builds the table of each setting's effect on loss, time and memory."""

from typing import Final

from nexus_bench.analysis.effects import Contrast, estimate_effect, find_contrasts
from nexus_bench.analysis.metrics import is_better, is_worse
from nexus_bench.analysis.multiple_testing import select_discoveries
from nexus_bench.analysis.scales import group_cells_by_scale
from nexus_bench.analysis.study import Study
from nexus_bench.records.metrics import METRICS, Metric
from nexus_bench.report.cell_names import describe_setting
from nexus_bench.report.document import Column, Line, Section, Table, TableEntry, Tone, build_entry
from nexus_bench.report.formatting import format_ratio, get_metric_title
from nexus_bench.text import format_count

_METRICS: Final[list[Metric]] = ["val_loss", "seconds_to_target", "tokens_per_s", "peak_bytes"]
_INTRODUCTION: Final = (
    "Each row is the mean ratio over the pairs of cells that differ only in that setting, with a "
    "95% confidence interval paired by seed or round. A pair is omitted if a cell diverged or is "
    "incomplete, or if its time is emulated, contended or on a shared processor."
)


def build_effect_section(study: Study) -> Section:
    """Return the effects at the scale of the recommendation."""
    groups = group_cells_by_scale(study.matrix_cells)
    recommended = [recommendation.cell for recommendation in study.recommendations[:1]]
    cells = next((group for cell in recommended for group in groups if cell in group), groups[-1])
    contrasts = find_contrasts(cells)
    metrics = [metric for metric in _METRICS if METRICS[metric].measure in study.measures]
    columns = [Column(get_metric_title(metric, cells), "number") for metric in metrics]
    entries = zip(*(_build_column(contrasts, metric) for metric in metrics), strict=True)
    rows = [
        [_build_name_entry(contrast), *row]
        for contrast, row in zip(contrasts, entries, strict=False)
        if any(entry.lines for entry in row)
    ]
    table = Table([Column("Change", "name"), *columns], rows)
    return Section(
        "Effect of each setting",
        _INTRODUCTION + " All are at the scale of the recommendation." * (len(groups) > 1),
        tables=[table.drop_empty_columns().make_interactive_if_long()],
    )


def _build_name_entry(contrast: Contrast) -> TableEntry:
    (cell, reference), setting = contrast.pairs[0], contrast.setting
    return build_entry(
        f"{describe_setting(cell, reference, setting)} vs "
        f"{describe_setting(reference, cell, setting)}",
        f"{setting}, {format_count(len(contrast.pairs), 'pair')}",
    )


def _build_column(contrasts: list[Contrast], metric: Metric) -> list[TableEntry]:
    effects = {
        index: effect
        for index, contrast in enumerate(contrasts)
        if (effect := estimate_effect(contrast, metric))
    }
    significant = select_discoveries({index: ratio for index, (ratio, _) in effects.items()})
    entries = [TableEntry()] * len(contrasts)
    for index, (ratio, pair_count) in effects.items():
        tone: Tone = "plain"
        if index in significant and not ratio.is_negligible:
            tone = (
                "good" if is_better(ratio, metric) else "bad" if is_worse(ratio, metric) else tone
            )
        lines = [format_ratio(ratio, tone)]
        if pair_count < len(contrasts[index].pairs):
            lines.append(Line(format_count(pair_count, "pair"), "muted"))
        entries[index] = TableEntry(lines, ratio.value)
    return entries
