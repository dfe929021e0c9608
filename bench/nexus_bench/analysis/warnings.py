"""Warnings that qualify a comparison between cells. Each function returns complete sentences."""

from collections.abc import Iterable, Sequence

from nexus_bench.analysis.cell import CellResults
from nexus_bench.analysis.comparability import group_comparable
from nexus_bench.analysis.scales import group_cells_by_scale, has_baseline_at_other_scale
from nexus_bench.text import format_count

MAX_DATA_PASSES = 2


def get_timing_warnings(cells: Iterable[CellResults]) -> list[str]:
    """Return warnings about contention and about drift between invocations."""
    timed = [cell for cell in cells if cell.normalized_step_time]
    references = {
        cell.normalized_step_time.reference_invocation
        for cell in timed
        if cell.normalized_step_time
    }
    invocations = {invocation_id for cell in timed for invocation_id in cell.machine_by_invocation}
    warnings = []
    if contended_count := sum(bool(cell.contention) for cell in timed):
        cells_text = format_count(contended_count, "cell")
        warnings.append(
            f"Contention for the machine made the step time of {cells_text} unusable. "
            "Such times are not ranked. Run the command again on an idle machine."
        )
    if len(references) > 1:
        warnings.append(
            f"The cells form {len(references)} groups whose timed runs were never interleaved, "
            "and times are comparable only within a group."
        )
    if len(invocations) > len(references):
        warnings.append(
            f"Times come from {len(invocations)} invocations. Machine speed drifts, so they "
            "are normalized to the invocation with the most runs, using ratios of interleaved runs."
        )
    return warnings


def get_loss_warnings(cells: Iterable[CellResults]) -> list[str]:
    """Return warnings about losses that do not share a scale or a sequence length."""
    groups = group_comparable((cell for cell in cells if cell.losses), "val_loss")
    warnings = []
    if len(groups) > 1:
        warnings.append(
            f"Losses come from {len(groups)} validation sets or scoring functions, "
            "and are comparable only within each."
        )
    if any(len({cell.settings.get("seq_len") for cell in group}) > 1 for group in groups):
        warnings.append("Losses were evaluated at different sequence lengths (seq_len).")
    return warnings


def get_ratio_warnings(cells: Sequence[CellResults]) -> list[str]:
    """Return warnings about loss ratios that are not the quotient of two means."""
    trained = [cell for cell in cells if cell.losses]
    warnings = []
    if len({frozenset(cell.seeds) for cell in trained}) > 1:
        warnings.append(
            "The cells have different seeds. A mean uses all of a cell's seeds and a ratio only "
            "the shared ones, so a ratio need not be the quotient of two means."
        )
    if any(min(cell.losses.values()) <= 0 for cell in trained):
        warnings.append(
            "A loss of zero or less has no ratio, so such losses are compared by their difference."
        )
    return warnings


def get_scale_warnings(cells: Sequence[CellResults]) -> list[str]:
    """Return warnings about cells that are not ranked together, and about ratios across scales."""
    groups = group_cells_by_scale(cells)
    if len(groups) == 1:
        return []
    warnings = [f"The cells are at {len(groups)} scales, and are ranked only within each."]
    # Scales that differ only in their batch size suggest a sweep of it at equal steps.
    firsts = [group[0] for group in groups]
    if len({(cell.scale.model, cell.scale.seq_len, cell.steps) for cell in firsts}) < len(firsts):
        warnings.append(
            "At equal steps, a larger batch trains on more tokens. To compare batch sizes, set "
            "`tokens` or `epochs` in place of `steps`."
        )
    if count := sum(map(has_baseline_at_other_scale, cells)):
        warnings.append(
            f"The baseline of {format_count(count, 'cell')} is at another scale, so those ratios "
            "include the effect of the scale."
        )
    return warnings


def get_repetition_warnings(cells: Sequence[CellResults]) -> list[str]:
    """Return a warning if a training run makes more than `MAX_DATA_PASSES` over its data."""
    pass_counts = {
        cell: cell.count_data_passes(max(run_key.steps or cell.steps for run_key in cell.runs)) or 0
        for cell in cells
        if cell.is_trained
    }
    repeating = [cell for cell, count in pass_counts.items() if count > MAX_DATA_PASSES]
    if not repeating:
        return []
    worst = max(repeating, key=pass_counts.__getitem__)
    warning = f"{worst.label} makes up to {round(pass_counts[worst], 2):g} passes over its data"
    if len(repeating) > 1:
        warning += f", and {len(repeating)} cells make more than {MAX_DATA_PASSES}"
    return [
        f"{warning}. On repeated data, a loss also measures how well a recipe resists "
        "overfitting. Add data, or shorten the runs."
    ]


def get_input_warnings(cells: Sequence[CellResults]) -> list[str]:
    """Return each distinct preflight note, prefixed with the name of its dataset."""
    notes = ((cell.settings["data"], note) for cell in cells for note in cell.entry.notes)
    return [f"{data}: {note}" for data, note in dict.fromkeys(notes)]


def get_lr_warnings(cells: Sequence[CellResults]) -> list[str]:
    """Return a warning for each cell whose tuned learning rate is at a search boundary."""
    labels = dict.fromkeys(cell.label for cell in cells if cell.is_lr_at_boundary)
    return [f"The tuned learning rate of {label} is at a search boundary." for label in labels]
