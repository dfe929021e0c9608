"""`nexus-bench export`."""

import math
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from nexus_bench.analysis.loading import load_result_set
from nexus_bench.errors import ExitCode
from nexus_bench.runner.tracking import DirectoryExporter
from nexus_bench.spec.trackers import read_trackers, require_tracker_extras
from nexus_bench.spec.yaml_parser import YamlItem


def run_export(
    directories: Sequence[Path],
    names: Sequence[str],
    output_directory: Path | None,
    timeout_s: float | None,
) -> int:
    """Export each of `directories` as a sweep to the trackers `names`, and return the exit code."""
    items = [YamlItem(name, "--to") for text in names for name in text.split(",")]
    trackers = read_trackers(YamlItem(items, "--to"))
    require_tracker_extras(trackers)
    for directory in directories:
        load_result_set(directory)  # rejects bad input before anything is exported
    console = Console(highlight=False)
    successes = [
        DirectoryExporter(trackers, path, console, output_directory, timeout_s).finish(math.inf)
        for path in directories
    ]
    return ExitCode.DONE if all(successes) else ExitCode.NOT_MEASURED
