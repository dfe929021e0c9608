"""Writes each profile's Chrome trace. Its name ends with the run's key, to avoid a user's files."""

import re
from pathlib import Path

from nexus_bench.analysis.cell import CellResults
from nexus_bench.analysis.study import Study
from nexus_bench.records.io import write_atomically
from nexus_bench.records.ownership import KEY_PATTERN
from nexus_bench.text import format_file_stem

TRACE_DIRECTORY = "traces"
_TRACE_NAME = re.compile(rf"[a-z0-9-]+-{KEY_PATTERN}\.json")


def get_trace_path(cell: CellResults) -> str | None:
    """Return the path of the cell's trace relative to the report, or None if it has none."""
    key = next((record.key for record in cell.results if record.profile), None)
    return key and f"{TRACE_DIRECTORY}/{format_file_stem(cell.label) or 'cell'}-{key}.json"


def write_traces(study: Study, output_directory: Path) -> None:
    """Write the traces of `study`, and delete those of cells that it no longer has."""
    paths = set()
    for cell in study.cells:
        if cell.profile and (name := get_trace_path(cell)):
            paths.add(path := output_directory / name)
            path.parent.mkdir(exist_ok=True)
            write_atomically(path, cell.profile.decode_trace())
    for path in set(output_directory.glob(f"{TRACE_DIRECTORY}/*.json")) - paths:
        if _TRACE_NAME.fullmatch(path.name):
            path.unlink()
