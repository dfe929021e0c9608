"""Reports where each cell's step spends its time, its MFU, and what would make it faster."""

from collections.abc import Iterable

from nexus_bench.analysis.cell import CellResults
from nexus_bench.analysis.profile import StepBreakdown, compute_breakdown, diagnose_step
from nexus_bench.analysis.study import Study
from nexus_bench.records.record import PHASES
from nexus_bench.report.document import (
    CELL_COLUMN,
    Column,
    Line,
    Section,
    SummaryFinding,
    Table,
    TableEntry,
    build_entry,
)
from nexus_bench.report.formatting import format_quantity
from nexus_bench.report.traces import get_trace_path

_SHOWN_OPERATOR_COUNT = 5
_INTRODUCTION = (
    "A separate run under torch's profiler divides each cell's step time into phases. "
    "Communication counts only where no computation overlaps it. MFU is the model's FLOPs per "
    "second, without recomputation, over the peak of all ranks."
)


def build_profile_section(study: Study) -> Section:
    breakdowns = {cell: result for cell in study.cells if (result := compute_breakdown(cell))}
    if not breakdowns:
        return Section("Profile")
    columns_by_title = {
        "Bottleneck": [
            Column("Bottleneck"),
            Column("Try"),
            Column("MFU", "number"),
            Column("Peak"),
        ],
        "Time by phase": [
            *(Column(phase.capitalize(), "number") for phase in PHASES),
            Column("GPU idle", "number"),
        ],
        "Top operators": [Column("By time"), Column("By allocated memory"), Column("Trace")],
    }
    builders = _build_diagnosis_entries, _build_phase_entries, _build_operator_entries
    tables = [
        Table(
            [CELL_COLUMN, *columns],
            [
                [_build_name_entry(cell), *build(cell, result)]
                for cell, result in breakdowns.items()
            ],
            title=title,
        )
        for (title, columns), build in zip(columns_by_title.items(), builders, strict=True)
    ]
    tables = [table.drop_empty_columns().make_interactive_if_long() for table in tables]
    return Section("Profile", _INTRODUCTION, tables=tables)


def build_bottleneck_findings(study: Study) -> list[SummaryFinding]:
    """Return the bottleneck of the baseline, if it has a usable profile."""
    cell = study.first_baseline
    if not (breakdown := compute_breakdown(cell)) or _is_contended(cell):
        return []
    bottleneck, fraction, remedy = diagnose_step(cell, breakdown)
    answer = f"{bottleneck}, {fraction:.0%} of the step"
    return [SummaryFinding("Bottleneck", answer, f"For {cell.label}, try {remedy}.")]


def _is_contended(cell: CellResults) -> bool:
    return bool(cell.contention or (cell.profile and cell.profile.is_contended))


def _build_name_entry(cell: CellResults) -> TableEntry:
    return TableEntry([Line(cell.label)] + [Line("contended", "warning")] * _is_contended(cell))


def _build_diagnosis_entries(cell: CellResults, breakdown: StepBreakdown) -> list[TableEntry]:
    diagnosis, profile = diagnose_step(cell, breakdown), breakdown.profile
    mfu_entry = build_entry("faster than the measured peak", tone="warning")
    if breakdown.mfu is not None:
        mfu_entry = build_entry(format_quantity("fraction", breakdown.mfu))
    elif not profile.model_flops:
        mfu_entry = build_entry("no matmuls", tone="muted")
    return [
        build_entry(diagnosis.bottleneck, f"{diagnosis.fraction:.0%} of the step"),
        build_entry(diagnosis.remedy),
        mfu_entry._replace(sort_key=breakdown.mfu),
        build_entry(f"{format_quantity('flops', profile.peak_flops_per_s)}/s", profile.peak_source),
    ]


def _build_phase_entries(cell: CellResults, breakdown: StepBreakdown) -> list[TableEntry]:
    def build_time_entry(seconds: float) -> TableEntry:
        entry = build_entry(
            format_quantity("seconds", seconds), f"{seconds / breakdown.step_s:.0%}"
        )
        return entry._replace(sort_key=seconds) if seconds else TableEntry()

    times = [breakdown.phase_seconds[phase] for phase in PHASES]
    return [*map(build_time_entry, times), build_time_entry(sum(breakdown.idle_seconds.values()))]


def _build_operator_entries(cell: CellResults, breakdown: StepBreakdown) -> list[TableEntry]:
    return [
        _list_operators("seconds", breakdown.operator_seconds.items()),
        _list_operators("bytes", breakdown.profile.operator_bytes.items()),
        TableEntry([Line("Chrome trace", link=get_trace_path(cell) or "")]),
    ]


def _list_operators(unit: str, values: Iterable[tuple[str, float]]) -> TableEntry:
    lines = [Line(f"{format_quantity(unit, value)} {name}") for name, value in values]
    return TableEntry(lines[:_SHOWN_OPERATOR_COUNT])
