"""The exporter registry, and the function that writes a report's files."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Final

from nexus_bench.analysis.study import Study
from nexus_bench.records.io import write_output
from nexus_bench.records.ownership import list_owned_outputs, register_output
from nexus_bench.report.builder import build_document
from nexus_bench.report.document import Document, SummaryFinding
from nexus_bench.report.exporters.csv_tables import (
    export_claims,
    export_curves,
    export_results,
    export_trials,
)
from nexus_bench.report.exporters.markup import render_html, render_markdown
from nexus_bench.report.figures.registry import CELL_PLOTS, CLAIM_PLOTS, render_figures
from nexus_bench.report.traces import write_traces

FIGURE_DIRECTORY = "figures"
# Each exporter returns the content of one file. `records.ownership` must list the file's name.
EXPORTERS: Final[dict[str, Callable[[Study, Document], bytes]]] = {
    "results.csv": lambda study, _: export_results(study),
    "curves.csv": lambda study, _: export_curves(study),
    "claims.csv": lambda study, _: export_claims(study),
    "trials.csv": lambda study, _: export_trials(study),
    "report.md": lambda _, document: render_markdown(document),
    "report.html": lambda _, document: render_html(document),
}


def write_report(
    study: Study, output_directory: Path, alerts: Sequence[SummaryFinding] = ()
) -> None:
    """Write every file of the report, and delete figures that no longer apply.

    The report opens with `alerts`. The caller must hold the lock on `output_directory`.
    """
    figures = render_figures(study)
    document = build_document(study, figures, alerts)
    files = {
        **{f"{FIGURE_DIRECTORY}/{figure.name}.svg": figure.svg for figure in figures},
        **{f"{FIGURE_DIRECTORY}/{figure.name}.pdf": figure.pdf for figure in figures},
        **{name: export(study, document) for name, export in EXPORTERS.items()},
    }
    output_directory.mkdir(parents=True, exist_ok=True)
    if not (output_directory / FIGURE_DIRECTORY).exists():
        register_output(output_directory, FIGURE_DIRECTORY)
        (output_directory / FIGURE_DIRECTORY).mkdir()
    for name, content in files.items():
        write_output(output_directory, name, content)
    write_traces(study, output_directory)
    owned = list_owned_outputs(output_directory)
    for stem in {*CLAIM_PLOTS, *CELL_PLOTS} - {figure.name for figure in figures}:
        for name in owned & {f"{FIGURE_DIRECTORY}/{stem}.svg", f"{FIGURE_DIRECTORY}/{stem}.pdf"}:
            (output_directory / name).unlink(missing_ok=True)
