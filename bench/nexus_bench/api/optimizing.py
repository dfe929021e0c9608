"""`optimize_recipe`."""

import os
from collections.abc import Sequence
from pathlib import Path

from nexus_bench.api.invocation import MaybeNone, start_invocation, warn_if_incomplete
from nexus_bench.api.results import Results, load_results
from nexus_bench.optimize import search
from nexus_bench.records.manifest import Objective
from nexus_bench.spec.python_values import Overrides, format_overrides
from nexus_bench.spec.sources import MatrixSource


def optimize_recipe(
    matrix: MatrixSource | None = None,
    *,
    output_directory: str | os.PathLike[str] | None = None,
    overrides: Overrides = (),
    objective: Objective = "time_to_target",
    budget: str | int | None = None,
    time_limit_s: float | None = None,
    reuse_untracked: bool = False,
    executor: str = "local",
    sbatch_options: str | Sequence[str] = (),
    quiet: bool = False,
) -> Results | MaybeNone:
    """Search for the best recipe, as `nexus-bench optimize` does, and write it with its report.

    At the time limit or on KeyboardInterrupt, the answer is the best recipe confirmed so far, or
    else the baseline, with an `IncompleteResultsWarning`. The same call resumes the search.

    Args:
        matrix: A YAML file, the name of a built-in matrix, or a dict with a file's keys. What it
            names is fixed, and an axis limits a setting to its values.
        output_directory: By default `results/NAME-optimize`, or `results/optimize` with no matrix.
        overrides: Further fixed settings, such as `{"steps": 50}`, or the strings of `--set`.
        objective: "time_to_target", "throughput", "memory" or "loss".
        budget: The memory of one rank, in bytes or as "6GiB". By default, 85% of the device's.
        time_limit_s: The seconds after which the runs are stopped.
        reuse_untracked: Whether to reuse results whose plug-ins had untracked inputs.
        executor: "local", "slurm", or "ray" for the cluster at RAY_ADDRESS. torchrun is detected.
        sbatch_options: For "slurm", options of sbatch, such as "--partition=gpu --time=4:00:00".
        quiet: Whether to print no progress.

    Returns:
        The results of the baseline and the finalists, whose `recommendation` is the answer. Under
        torchrun, every rank but the first returns None.

    Raises:
        InputError: If the input is invalid, no recipe fits `budget`, the baseline cannot finish
            within the time limit, or `objective` cannot be scored.
        RunnerError: If the baseline fails.
    """
    with start_invocation(time_limit_s, quiet) as console:
        directory = None if output_directory is None else Path(output_directory)
        answer = search.optimize_recipe(
            matrix,
            overrides=format_overrides(overrides, budget),
            objective=objective,
            time_limit_s=time_limit_s,
            reuse_untracked=reuse_untracked,
            output_directory=directory,
            executor=executor,
            sbatch_options=sbatch_options,
            console=console,
        )
        if answer is None:
            return None
        results = load_results(directory or search.get_default_directory(matrix))
    warn_if_incomplete(results)
    return results
