"""`nexus-bench run`, `estimate` and `optimize`: calls of the Python API, and their exit codes."""

import warnings
from collections.abc import Callable
from typing import Any

from rich.console import Console

import nexus_bench
from nexus_bench.api.results import Results
from nexus_bench.cli.reporting import print_results
from nexus_bench.errors import ExitCode, IncompleteResultsWarning


def run_and_print(matrix: str, **options: Any) -> int:
    """Call `run_matrix`, print its results and return the exit code."""
    if not (results := _call_api(nexus_bench.run_matrix, matrix, options)):
        return ExitCode.DONE
    print_results(results, [results.directory], results.directory)
    if results.stopped_by:
        console = Console(stderr=True, highlight=False)
        console.print("Stopped at --time-limit. Run the same command to resume.")
        return ExitCode.NOT_MEASURED
    return results.study.exit_code


def optimize_and_print(matrix: str | None, **options: Any) -> int:
    """Call `optimize_recipe`, print its answer and return the exit code."""
    if not (results := _call_api(nexus_bench.optimize_recipe, matrix, options)):
        return ExitCode.DONE
    print_results(results, [results.directory], results.directory)
    return ExitCode.INTERRUPTED if results.stopped_by == "interrupt" else ExitCode.DONE


def _call_api(
    function: Callable[..., Results | None], matrix: str | None, options: dict[str, Any]
) -> Results | None:
    # The summary and the exit code already report incomplete results.
    with warnings.catch_warnings(action="ignore", category=IncompleteResultsWarning):
        return function(matrix, **options)
