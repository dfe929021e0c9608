"""Reports which recipes fit the memory budget, and on how many ranks."""

from nexus_bench.analysis.budget import BudgetFit, compute_budget_fits
from nexus_bench.analysis.study import Study
from nexus_bench.records.metrics import METRICS
from nexus_bench.report.document import (
    CELL_COLUMN,
    Column,
    Line,
    SummaryFinding,
    Table,
    TableEntry,
    build_entry,
)
from nexus_bench.report.formatting import format_list, format_quantity
from nexus_bench.text import format_count


def build_budget_table(study: Study) -> Table:
    columns = [
        CELL_COLUMN,
        Column(METRICS["peak_bytes"].title, "number"),
        Column("Fits", "word"),
        Column("Minimum ranks"),
    ]
    return Table(
        columns, [_build_budget_row(fit) for fit in compute_budget_fits(study)], interactive=True
    )


def build_budget_findings(study: Study) -> list[SummaryFinding]:
    if not (fits := compute_budget_fits(study)):
        return []
    fit_count = sum(fit.peak_bytes <= fit.budget_bytes for fit in fits)
    min_ranks = min((fit.min_ranks for fit in fits if fit.min_ranks), default=None)
    detail = "No listed recipe fits, on any number of ranks that its batch and parallelism allow."
    if min_ranks:
        recipes = {fit.cell.entry.recipe for fit in fits if fit.min_ranks == min_ranks}
        labels = (fit.cell.label for fit in fits if fit.cell.entry.label in recipes)
        detail = (
            f"The minimum number of ranks is {min_ranks}, with the recipe of {format_list(labels)}."
        )
    for cell in study.cells:
        if cell.entry.for_budget and cell.entry.recipe is None and cell.memory:
            peak = format_quantity("bytes", cell.memory.peak_bytes)
            detail += (
                f" The smallest recipe is {cell.label}, which needs {peak}."
                if cell.exceeds_budget(study.budget)
                else f" It fits as {cell.label}, at {peak}."
            )
    topic = f"Within {format_quantity('bytes', fits[0].budget_bytes)}"
    return [SummaryFinding(topic, f"{fit_count} of {format_count(len(fits), 'cell')}", detail)]


def _build_budget_row(fit: BudgetFit) -> list[TableEntry]:
    ranks = fit.min_ranks or max(fit.peak_bytes_by_ranks)
    peak = format_quantity("bytes", fit.peak_bytes_by_ranks[ranks])
    ranks_entry = build_entry(str(ranks), f"{peak} at peak")
    if fit.min_ranks is None:
        ranks_entry = build_entry("none", f"{peak} on {format_count(ranks, 'rank')}", tone="bad")
    return [
        build_entry(fit.cell.label),
        TableEntry([Line(format_quantity("bytes", fit.peak_bytes))], fit.peak_bytes),
        build_entry("yes", tone="good")
        if fit.peak_bytes <= fit.budget_bytes
        else build_entry("no", tone="bad"),
        ranks_entry,
    ]
