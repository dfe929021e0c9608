"""Flattens a study's hyperparameter searches and recipe trials into the rows of trials.csv."""

from collections.abc import Iterator

from nexus_bench.analysis.loading import TrialResult
from nexus_bench.analysis.study import Study
from nexus_bench.analysis.table import CsvRow
from nexus_bench.records.manifest import LR_PATH
from nexus_bench.records.ownership import TRIAL_COLUMNS

_RECIPE_TRIAL_COLUMNS = ("phase", "steps", "step_s", "peak_bytes", "reason")


def list_trial_columns(study: Study) -> list[str]:
    """Return the fixed columns, followed by the path of each searched option."""
    paths = [path for search in study.searches for path in search.option_paths]
    paths += [path for trial in study.recipe_trials for path in trial.entry.values]
    recipe_columns = _RECIPE_TRIAL_COLUMNS if study.search_objective else ()
    return [*TRIAL_COLUMNS, *recipe_columns, *(p for p in dict.fromkeys(paths) if p != LR_PATH)]


def iter_trial_rows(study: Study) -> Iterator[CsvRow]:
    """Yield one row for each trial, in the order of its search. All rows have the same keys."""
    empty_row = dict.fromkeys(list_trial_columns(study))
    for search in study.searches:
        for index, trial in enumerate(search.trials):
            is_selected = trial is search.best
            yield empty_row | {
                "cell": search.cells[0],
                "trial": index,
                "status": trial.record.status if trial.record else "skipped",
                "val_loss": trial.loss,
                "selected": is_selected,
                "at_edge": " ".join(search.edge_paths) if is_selected else None,
                "warm_start": search.warm_start,
                "lr": trial.lr,
                **trial.options,
            }
    for index, (entry, record) in enumerate(study.recipe_trials):
        result, is_probed = TrialResult(entry.values, record), entry.step_s or entry.peak_bytes
        yield empty_row | {
            "cell": entry.label,
            "trial": index,
            "status": record.status if record else "ok" if is_probed else "skipped",
            "val_loss": result.loss,
            "selected": not entry.reason,
            "lr": entry.values.get(LR_PATH),
            "phase": entry.phase,
            "steps": record.settings["steps"] if record else None,
            "step_s": entry.step_s,
            "peak_bytes": entry.peak_bytes,
            "reason": entry.reason or None,
            **result.options,
        }
