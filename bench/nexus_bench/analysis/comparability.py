"""When two results may be pooled, and when they may be compared or ranked.

Pooling treats two cells as replicates of one experiment, so all that they depend on must be equal.
Comparing needs only a common scale: for losses, the same validation data and scoring function; for
times, rounds that link the two cells. Reports, claims, rankings and the gate all use these rules.
"""

from collections.abc import Iterable
from typing import Any, Final

from nexus_bench.analysis.cell import CellResults
from nexus_bench.analysis.settings import serialize_settings
from nexus_bench.records.metrics import METRICS, Metric

DIFFERENT_DATA: Final = "their losses are on different data"
DIFFERENT_SCORERS: Final = "different functions scored their losses"
UNKNOWN_SCORER: Final = "a record is too old to identify the function that scored its loss"
NOT_INTERLEAVED: Final = "their timed runs were never interleaved"
DIFFERENT_TARGETS: Final = "different baselines set their target losses"

# These settings change how one validation set is cut into batches, and so its digest.
_BATCH_LAYOUT_SETTINGS: Final = ("seq_len", "data", "loss", "step")


def get_experiment_id(cell: CellResults) -> str:
    """Return the settings and learning rate of `cell` as text. Poolable cells share it."""
    return serialize_settings(cell.settings | {"lr": cell.entry.lr})


def can_pool(first: CellResults, second: CellResults) -> bool:
    """Return whether two cells are replicates of one experiment."""
    if get_experiment_id(first) != get_experiment_id(second):
        return False
    first_provenance, second_provenance = first.provenance, second.provenance
    if (
        first_provenance is None or second_provenance is None
    ):  # a cell without results contributes no value
        return True
    fields = ("data", "source", "hardware", "versions", "dependencies")
    if any(getattr(first_provenance, name) != getattr(second_provenance, name) for name in fields):
        return False
    first_inputs, second_inputs = (
        _get_runtime_dependencies(first),
        _get_runtime_dependencies(second),
    )
    if any(
        first_inputs[name] != second_inputs[name] for name in first_inputs.keys() & second_inputs
    ):
        return False
    # In a record without `dependencies`, only the key covers plug-ins and model files.
    if (
        not first_provenance.dependencies
        and _uses_custom_code(first)
        and not _share_origin(first, second)
    ):
        return False
    return not (_validation_digests_differ(first, second) or _scorer_digests_differ(first, second))


def find_loss_mismatch(first: CellResults, second: CellResults) -> str | None:
    """Return why the validation losses of two cells have no common scale, or None."""
    if first is second:
        return None
    if not _share_validation_data(first, second):
        return DIFFERENT_DATA
    if first.scorer_digests and second.scorer_digests:
        return DIFFERENT_SCORERS if _scorer_digests_differ(first, second) else None
    if _get_scorer_settings(first) != _get_scorer_settings(second):
        return DIFFERENT_SCORERS
    return UNKNOWN_SCORER if first.has_custom_scorer and not _share_origin(first, second) else None


def find_mismatch(first: CellResults, second: CellResults, metric: Metric) -> str | None:
    """Return why two cells cannot be ranked against each other by `metric`, or None."""
    if METRICS[metric].is_timed and _get_reference_invocation(first) != _get_reference_invocation(
        second
    ):
        return NOT_INTERLEAVED
    if METRICS[metric].measure == "time_to_target" and first.baseline is not second.baseline:
        return DIFFERENT_TARGETS
    return find_loss_mismatch(first, second) if metric == "val_loss" else None


def group_comparable(cells: Iterable[CellResults], metric: Metric) -> list[list[CellResults]]:
    """Partition `cells` by comparability with the first cell of each group."""
    groups: list[list[CellResults]] = []
    for cell in cells:
        group = next((g for g in groups if not find_mismatch(g[0], cell, metric)), None)
        if group is None:
            groups.append([cell])
        else:
            group.append(cell)
    return groups


def _share_validation_data(first: CellResults, second: CellResults) -> bool:
    if first.validation_digests and second.validation_digests:
        if not _validation_digests_differ(first, second):
            return True
        if _get_batch_layout(first) == _get_batch_layout(second):
            return False
    return _get_corpus_id(first) is not None and _get_corpus_id(first) == _get_corpus_id(second)


def _validation_digests_differ(first: CellResults, second: CellResults) -> bool:
    return _digests_differ(first.validation_digests, second.validation_digests)


def _scorer_digests_differ(first: CellResults, second: CellResults) -> bool:
    return _digests_differ(first.scorer_digests, second.scorer_digests)


def _digests_differ(first: frozenset[str], second: frozenset[str]) -> bool:
    return bool(first and second) and first != second


def _get_batch_layout(cell: CellResults) -> list[Any]:
    return [cell.entry.settings.get(name) for name in _BATCH_LAYOUT_SETTINGS]


def _get_corpus_id(cell: CellResults) -> tuple[str, int | None] | None:
    """Return the data digest and validation token count, which the contrastive task ignores."""
    token_count = None if cell.is_contrastive else cell.settings.get("data.validation_tokens")
    return (cell.provenance.data, token_count) if cell.provenance else None


def _get_scorer_settings(cell: CellResults) -> tuple[bool, Any]:
    return cell.is_contrastive, cell.entry.settings["loss"] if cell.has_custom_scorer else None


def _get_runtime_dependencies(cell: CellResults) -> dict[str, str]:
    """Merge the dependencies of all runs. Each run records only the inputs that it read."""
    inputs = (record.provenance.runtime_dependencies for record in cell.results)
    return {name: digest for digests in inputs for name, digest in digests.items()}


def _get_reference_invocation(cell: CellResults) -> str | None:
    return cell.normalized_step_time.reference_invocation if cell.normalized_step_time else None


def _uses_custom_code(cell: CellResults) -> bool:
    """Return whether a setting names a plug-in (`file.py:callable`) or a model (`hf:name`)."""
    return any(":" in str(value) for path, value in cell.settings.items() if "." not in path)


def _share_origin(first: CellResults, second: CellResults) -> bool:
    """Return whether the cells share a manifest or a record key, and so the user's code."""
    keys = {record.key for record in first.results}
    return first.directory == second.directory or any(r.key in keys for r in second.results)
