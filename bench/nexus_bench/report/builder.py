"""Assembles a report in reading order: the decision, claims, figures, tables and provenance."""

from collections.abc import Sequence

from nexus_bench.analysis.study import Study
from nexus_bench.records.ownership import REPORT_OUTPUTS
from nexus_bench.report.document import Document, RenderedFigure, Section, SummaryFinding
from nexus_bench.report.figures.registry import CLAIM_PLOTS, TRADEOFF_PLOTS
from nexus_bench.report.sections.claims import build_claim_tables, describe_verdict_rules
from nexus_bench.report.sections.diagnostics import (
    build_compilation_table,
    build_failure_table,
    build_health_table,
)
from nexus_bench.report.sections.documented_table import build_documented_section
from nexus_bench.report.sections.effects import build_effect_section
from nexus_bench.report.sections.memory_budget import build_budget_table
from nexus_bench.report.sections.profile import build_profile_section
from nexus_bench.report.sections.provenance import (
    build_provenance_table,
    build_script_section,
    build_settings_table,
    build_subtitle,
)
from nexus_bench.report.sections.recommendation import build_runner_up_table
from nexus_bench.report.sections.results import (
    build_claim_cell_table,
    build_quality_table,
    build_results_table,
)
from nexus_bench.report.sections.summary import build_findings
from nexus_bench.report.sections.tuning import build_tuning_table
from nexus_bench.text import format_count

_CLAIM_CELLS_TITLE = "Cells of claims"
_RECALL_NOTE = (
    "Contrastive losses have different scales, so the validation loss of a contrastive cell is "
    "1 minus its recall at 10: the fraction of validation pairs that it fails to retrieve."
)


def build_document(
    study: Study, figures: Sequence[RenderedFigure], alerts: Sequence[SummaryFinding] = ()
) -> Document:
    """Build the report of `study`, which opens with `alerts`. Empty sections are omitted."""
    main_study = study.at_matrix_scale
    claims = Section(
        "Claims",
        describe_verdict_rules(study),
        figures=[figure for figure in figures if figure.name in CLAIM_PLOTS],
        tables=build_claim_tables(study),
        is_filterable=True,
    )
    decision = [
        Section(
            "Runners-up",
            "Below each value is its ratio to the recommended recipe, with a 95% confidence "
            "interval.",
            tables=[build_runner_up_table(study)],
        ),
        build_effect_section(study),
        Section("Trade-offs", figures=[f for f in figures if f.name in TRADEOFF_PLOTS]),
    ]
    sections = [
        *([claims, *decision] if study.is_about_claims else [*decision, claims]),
        Section(
            "Memory budget",
            "Estimated peak memory compared with the budget. A GPU also needs memory for its CUDA "
            "context, its libraries and fragmentation.",
            tables=[build_budget_table(study)],
        ),
        Section(
            "Figures",
            _describe_omitted_cells(study),
            figures=[f for f in figures if f.name not in CLAIM_PLOTS | TRADEOFF_PLOTS],
        ),
        Section(
            "Results",
            "Each value is followed by its 95% confidence interval. Below it is the ratio to the "
            "cell's baseline, marked if the change is significant. Byte counts are exact. The "
            "speed of an emulated cell, or of ranks on a shared processor, is not representative. "
            "A cell's name links to its code.",
            tables=[build_results_table(main_study)],
            notes=study.warnings + [_RECALL_NOTE] * any(cell.recalls for cell in main_study.cells),
        ),
        build_profile_section(main_study),
        Section(
            _CLAIM_CELLS_TITLE,
            "Claims added these cells at other scales. Each claim's row has its own comparison.",
            tables=[build_claim_cell_table(study)],
        ),
        Section(
            "Health",
            "Findings of the health checks in the convergence runs. They change no result.",
            tables=[build_health_table(study)],
        ),
        Section(
            "Trained models",
            "Evaluated on the validation set after the last step.",
            tables=[build_quality_table(main_study)],
        ),
        Section(
            "Compilation",
            "The time spent in torch.compile before the first steady-state step. At a graph break, "
            "the model falls back to eager mode.",
            tables=[build_compilation_table(study)],
        ),
        Section("Runs without a result", tables=[build_failure_table(study)]),
        Section(
            "Tuning",
            "Hyperparameter trials use a different seed and validation split from the results.",
            tables=[build_tuning_table(study)],
        ),
        build_script_section(study),
        Section(
            "How it was measured",
            tables=[build_provenance_table(study), build_settings_table(main_study)],
        ),
    ]
    return Document(
        study.name,
        build_subtitle(study),
        build_findings(study),
        list(filter(None, sections)),
        opening=build_documented_section(study),
        alerts=alerts,
        files=[name for name in REPORT_OUTPUTS if name.endswith(".csv")],
    )


def _describe_omitted_cells(study: Study) -> str:
    shown_count = len(study.at_matrix_scale.cells)
    if shown_count == len(study.cells):
        return ""
    return (
        f"The figures and results cover the {format_count(shown_count, 'cell')} at the matrix's "
        f"scale. Claims added {len(study.cells) - shown_count} at other scales, which are under "
        f'"{_CLAIM_CELLS_TITLE}".'
    )
