"""The results of a sweep or a search, as DataFrames and as a summary."""

from __future__ import annotations

import gc
import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError
from rich.console import Console

from nexus_bench.analysis.publishing import load_report_study
from nexus_bench.analysis.study import Study
from nexus_bench.errors import ExitCode, InputError
from nexus_bench.optimize.outputs import RECOMMENDATION, RecipeRecommendation, StopCause
from nexus_bench.records.io import lock_directory
from nexus_bench.records.ownership import REPORT_OUTPUTS
from nexus_bench.report.exporters.terminal import print_summary
from nexus_bench.report.formatting import format_quantity
from nexus_bench.text import escape_unprintable

if TYPE_CHECKING:
    import pandas as pd

_SUMMARY_WIDTH = 100
_SUMMARY_HTML = '<pre style="line-height: normal; white-space: pre; overflow-x: auto">{code}</pre>'


@dataclass(frozen=True, eq=False, repr=False)
class Results:
    """The results of a sweep or a search. A notebook, or `print`, shows their summary.

    Each DataFrame is built on first use, which is also when pandas is imported.

    Attributes:
        study: The analysis behind the tables. Its interface is not stable.
        directory: The result directory, or the first of several that were merged.
        recommendation: The answer of `optimize_recipe`, with the keys of recommendation.json as
            attributes. It is None for a sweep, whose choice is the column `recommended` of `cells`.
        stopped_by: "time limit" or "interrupt" if that ended the call early, and otherwise None.
    """

    study: Study
    directory: Path
    recommendation: RecipeRecommendation | None = None
    stopped_by: StopCause | None = None

    @cached_property
    def runs(self) -> pd.DataFrame:
        """One row for each cell and seed, with the columns of results.csv."""
        from nexus_bench.api.frames import build_run_frame

        return build_run_frame(self.study)

    @cached_property
    def cells(self) -> pd.DataFrame:
        """One row for each cell, with means, confidence intervals and ratios to its baseline."""
        from nexus_bench.api.frames import build_cell_frame

        return build_cell_frame(self.study)

    @cached_property
    def curves(self) -> pd.DataFrame:
        """One row for each evaluation of each full-length run, with the columns of curves.csv."""
        from nexus_bench.api.frames import build_curve_frame

        return build_curve_frame(self.study)

    @cached_property
    def trials(self) -> pd.DataFrame:
        """One row for each trial of tuning or of a search, with the columns of trials.csv."""
        from nexus_bench.api.frames import build_trial_frame

        return build_trial_frame(self.study)

    @cached_property
    def claims(self) -> pd.DataFrame:
        """One row for each claim, with the columns of claims.csv."""
        from nexus_bench.api.frames import build_claim_frame

        return build_claim_frame(self.study)

    @property
    def is_complete(self) -> bool:
        """Whether something was measured, and no run has failed or is still missing.

        Skipped cells, diverged cells and refuted claims are valid results.
        """
        failures = (failure for cell in self.study.cells for failure in cell.failures)
        is_unfinished = self.stopped_by or any(failure.is_unfinished for failure in failures)
        return self.study.exit_code == ExitCode.DONE and not is_unfinished

    def print_summary(self, console: Console) -> None:
        """Print the main tables, the failures and the recommendation to the rich `console`."""
        if not self.recommendation or self.recommendation.is_confirmed:
            print_summary(self.study, console)
        for line in _describe_recommendation(self.recommendation) if self.recommendation else ():
            console.out(escape_unprintable(line))

    def __repr__(self) -> str:
        return "\n".join(map(str.rstrip, self._record_summary().export_text().splitlines()))

    def _repr_html_(self) -> str:
        return self._record_summary().export_html(code_format=_SUMMARY_HTML, inline_styles=True)

    def _record_summary(self) -> Console:
        console = Console(
            file=io.StringIO(),
            width=_SUMMARY_WIDTH,
            record=True,
            highlight=False,
            force_jupyter=False,
        )
        self.print_summary(console)
        return console


def load_results(directory: str | os.PathLike[str], *others: str | os.PathLike[str]) -> Results:
    """Load stored results. Nothing runs, and nothing is written.

    Args:
        directory: The output directory of a sweep or a search, which may be unfinished.
        *others: Further directories, which are merged with it as by `nexus-bench report`.

    Raises:
        InputError: If a directory holds no results, or a damaged file.
    """
    path = Path(directory)
    with pause_garbage_collector():
        study = load_report_study([path, *map(Path, others)], path)
    # A sweep that reuses a search's directory leaves its answer behind, but sets no objective.
    has_answer = not others and study.manifests[0].objective and (path / RECOMMENDATION).is_file()
    if not has_answer:
        return Results(study, path)
    try:
        answer = RecipeRecommendation.model_validate_json((path / RECOMMENDATION).read_bytes())
    except ValidationError:
        raise InputError(f"{path / RECOMMENDATION}: is damaged. Run the search again.") from None
    return Results(study, path, answer, answer.stopped_by)


def report_results(directories: Sequence[Path], output_directory: Path) -> Results:
    """Write the report of the merged `directories` to `output_directory`, and return them."""
    from nexus_bench.report.exporters.files import write_report  # matplotlib is slow to import

    with pause_garbage_collector():
        study = load_report_study(directories, output_directory)
        with lock_directory(output_directory, REPORT_OUTPUTS):
            write_report(study, output_directory)
    return Results(study, directories[0])


@contextmanager
def pause_garbage_collector() -> Iterator[None]:
    """Disable garbage collection. Records stay alive, and scanning them doubles the run time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _describe_recommendation(answer: RecipeRecommendation) -> Iterator[str]:
    peak, budget = (format_quantity("bytes", n) for n in (answer.peak_bytes, answer.budget))
    yield f"Recipe: {answer.label}, with a peak of {peak} within {budget}."
    if not answer.is_confirmed:
        yield "This is the baseline. No recipe was confirmed."
    elif answer.steps != answer.baseline_steps:
        yield (
            f"recipe.py trains for {answer.steps:,} steps, which reached the baseline's loss after "
            f"{answer.baseline_steps:,}."
        )
    if answer.stopped_by:
        yield f"Stopped early ({answer.stopped_by}). Run the same command to resume."
