"""Reports how a study was measured: commands, hardware, versions, settings and scripts."""

from collections import defaultdict
from collections.abc import Iterable

from nexus_bench.analysis.cell import CellResults
from nexus_bench.analysis.settings import collect_distinct_values
from nexus_bench.analysis.study import Study
from nexus_bench.analysis.table import compute_startup_times
from nexus_bench.records.manifest import LR_PATH
from nexus_bench.records.record import Record
from nexus_bench.report.cell_names import get_cell_anchor, get_display_names
from nexus_bench.report.document import (
    CodeListing,
    Column,
    Line,
    Section,
    Table,
    TableEntry,
    Tone,
    build_entry,
)
from nexus_bench.report.formatting import EN_DASH, format_list, format_quantity, format_setting
from nexus_bench.text import format_count

_DIGEST_LENGTH = 12


def build_subtitle(study: Study) -> str:
    """Return the counts of claims, cells and seeds, the hardware, and the date."""
    records = [record for cell in study.cells for record in cell.records]
    counts = [len(c.seeds) for c in [c for c in study.cells if c.training_runs] or study.cells]
    range_prefix = f"{min(counts)} to " if min(counts) < max(counts) else ""
    claim_count = sum(claim.criterion.origin == "documented" for claim in study.claims)
    parts = [format_count(claim_count, "claim")] if claim_count else []
    parts += [
        format_count(len(study.cells), "cell"),
        range_prefix + format_count(max(counts), "seed"),
    ]
    if records:
        parts.append(format_list(dict.fromkeys(map(_format_hardware, records))))
        parts.append(max(record.finished for record in records).date().isoformat())
    return " · ".join(parts)


def build_provenance_table(study: Study, title: str = "Measured with") -> Table:
    records = [record for cell in study.cells for record in cell.records]
    provenances = [record.provenance for record in records]
    versions = collect_distinct_values(provenance.versions for provenance in provenances)
    baselines = (cell.label for cell in study.at_matrix_scale.cells if cell.baseline is cell)
    entries = {
        "Command": _list_distinct((manifest.command for manifest in study.manifests), "code"),
        "Hardware": _list_distinct(_format_hardware(record, with_cores=True) for record in records),
        "Threads per rank": _list_distinct(
            [format_list(sorted({provenance.threads for provenance in provenances}))]
        ),
        "Versions": _list_distinct(
            f"{name} {format_list(values)}" for name, values in versions.items()
        ),
        "Commit": _list_distinct((provenance.commit or "" for provenance in provenances), "code"),
        "Source digest": _list_digests(provenance.source for provenance in provenances),
        "Data digest": _list_digests(provenance.data for provenance in provenances),
        "Seeds": _list_distinct([format_list(_collect_seeds(study), max_count=20)]),
        "Baselines": _list_distinct([format_list(baselines, max_count=12)]),
        "Memory": _list_distinct(record.memory.method for record in records if record.memory),
        "Code paths": _list_code_paths(study),
        "Startup time (excluded from step time)": _list_startup_times(study),
        "Steps skipped by the loss scaler": _list_skipped_updates(study),
    }
    return _build_key_value_table(Column(title, "name"), entries)


def build_settings_table(study: Study) -> Table:
    values = collect_distinct_values(
        cell.settings | {LR_PATH: cell.entry.lr} for cell in study.cells
    )
    groups: dict[str, list[Line]] = defaultdict(list)
    for path, distinct in values.items():
        name, _, option = path.partition(".")
        if texts := [format_setting(value) for value in distinct if value is not None]:
            text = format_list(texts, max_count=12)
            groups[name].append(Line(f"{option} {text}", "muted") if option else Line(text))
    return _build_key_value_table(
        Column("Setting", "name"), {name: TableEntry(lines) for name, lines in groups.items()}
    )


def _format_hardware(record: Record, with_cores: bool = False) -> str:
    provenance = record.provenance
    if record.basis == "estimated":
        return f"estimates for {provenance.hardware}"  # nothing ran on that hardware
    cores = f", {format_count(provenance.cores, 'core')}" if with_cores else ""
    return provenance.hardware + cores


def _build_key_value_table(first: Column, entries: dict[str, TableEntry]) -> Table:
    rows = [[build_entry(name), entry] for name, entry in entries.items() if entry.lines]
    return Table([first, Column("Value")], rows)


def _collect_seeds(study: Study) -> list[int]:
    return sorted({seed for cell in study.cells for seed in cell.seeds})


def _list_distinct(texts: Iterable[str], tone: Tone = "plain") -> TableEntry:
    return TableEntry([Line(text, tone) for text in dict.fromkeys(texts) if text])


def _list_digests(digests: Iterable[str]) -> TableEntry:
    return _list_distinct((digest[:_DIGEST_LENGTH] for digest in digests), "code")


def _list_code_paths(study: Study) -> TableEntry:
    cells_by_path = defaultdict(list)
    for cell, name in get_display_names(study).items():
        for component, implementation in cell.code_path.items():
            cells_by_path[f"{component}: {implementation}"].append(name)
    cell_count = sum(bool(cell.results) for cell in study.cells)

    def describe_cells(labels: list[str]) -> str:
        return format_list(labels) if len(labels) <= 2 else format_count(len(labels), "cell")

    return _list_distinct(
        path if len(labels) == cell_count else f"{path}, in {describe_cells(labels)}"
        for path, labels in sorted(cells_by_path.items())
    )


def _list_startup_times(study: Study) -> TableEntry:
    times = [times for cell in study.cells if (times := compute_startup_times(cell))]
    phases = zip(("for setup", "for warmup"), zip(*times, strict=True), strict=False)
    return _list_distinct(
        EN_DASH.join(format_quantity("seconds", end(seconds)) for end in (min, max)) + f" {phase}"
        for phase, seconds in phases
    )


def _list_skipped_updates(study: Study) -> TableEntry:
    skipped_counts = {
        cell.label: max(
            (training.skipped_steps for training in cell.training_runs.values()), default=0
        )
        for cell in study.cells
    }
    texts = (f"up to {steps} in {label}" for label, steps in skipped_counts.items() if steps)
    return _list_distinct([format_list(texts)])


def build_script_section(study: Study) -> Section:
    # The script of a search's winner is the run that its recipe.py defines.
    lengths = {r.cell: r.steps_to_target for r in study.recommendations if study.search_objective}
    return Section(
        "The recipes as code",
        "Each script applies a cell's recipe, with its tuned values, and prints the validation "
        "loss of its first seed. Save it beside the matrix to run it.",
        listings=[
            CodeListing(cell.label, code, get_cell_anchor(cell, "code"))
            for cell in study.cells
            if (code := _get_script(cell, lengths.get(cell)))
        ],
    )


def get_script_link(cell: CellResults) -> str:
    """Return the URL of the cell's script in its report, or "" if it has none."""
    return f"#{get_cell_anchor(cell, 'code')}" if _get_script(cell) else ""


def _get_script(cell: CellResults, steps: int | None = None) -> str:
    """Return the cell's script, preferably from a run of `steps`, or else of the full length."""
    run_keys = sorted(
        cell.runs,
        key=lambda key: (
            not steps or key.steps != steps,
            key.measure != "convergence",
            bool(key.steps),
        ),
    )
    return next(
        (r.code for run_key in run_keys for r in reversed(cell.runs[run_key]) if r.code), ""
    )
