"""`nexus-bench report` and `compare`."""

from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from nexus_bench.analysis.regression.checks import compare_studies
from nexus_bench.analysis.study import load_study
from nexus_bench.api.results import Results, pause_garbage_collector, report_results
from nexus_bench.optimize.outputs import ANSWER_OUTPUTS
from nexus_bench.records.io import lock_directory
from nexus_bench.records.ownership import COMPARISON_OUTPUTS, list_owned_outputs
from nexus_bench.report.comparison import build_gate_alert, print_comparison, write_comparison
from nexus_bench.report.exporters.files import write_report
from nexus_bench.text import escape_unprintable


@pause_garbage_collector()
def run_report(directories: Sequence[Path], output_directory: Path) -> int:
    """Write the report of the merged `directories`, print its summary and return the exit code."""
    results = report_results(directories, output_directory)
    print_results(results, directories, output_directory)
    return results.study.exit_code


def print_results(results: Results, directories: Sequence[Path], output_directory: Path) -> None:
    """Print the summary of `results`, and the paths of their saved models and their report."""
    console = Console(highlight=False)
    results.print_summary(console)
    lines = [
        f"Model of {cell.label}: {directory / cell.model_path}"
        for directory, manifest in zip(directories, results.study.manifests, strict=True)
        for cell in manifest.cells
        if cell.model_path and (directory / cell.model_path).is_dir()
    ]
    if results.recommendation:
        lines.append(f"Files: {', '.join(str(output_directory / n) for n in ANSWER_OUTPUTS)}")
    for line in (*lines, f"Report: {output_directory / 'report.html'}"):
        console.out(escape_unprintable(line))


@pause_garbage_collector()
def run_gate(base: Path, new: Path, output_directory: Path) -> int:
    """Compare the results in `new` with `base`, write the comparison and return the exit code.

    If `output_directory` is `new` and holds its report, the report gains the gate's outcome.
    """
    comparison = compare_studies(load_study([base]), load_study([new]))
    console = Console(highlight=False)
    with lock_directory(output_directory, COMPARISON_OUTPUTS):
        write_comparison(comparison, output_directory)
        has_report = (new / "report.html").exists() and "report.html" in list_owned_outputs(new)
        if has_report and new.resolve() == output_directory.resolve():
            write_report(comparison.new, output_directory, [build_gate_alert(comparison)])
    print_comparison(comparison, console)
    console.out(f"Comparison: {output_directory / 'comparison.html'}")
    return comparison.exit_code
