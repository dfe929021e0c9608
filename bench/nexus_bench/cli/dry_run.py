"""`nexus-bench run --dry-run`."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from rich.console import Console
from rich.table import Column, Table

from nexus_bench.api.running import PreparedSweep
from nexus_bench.cli.preview import print_preview
from nexus_bench.errors import ExitCode
from nexus_bench.runner.executors import ExecutorOptions, open_executor
from nexus_bench.runner.planning.plan import build_plan
from nexus_bench.runner.preparation import prepare_workload
from nexus_bench.runner.progress import show_preparation
from nexus_bench.runner.store import RecordStore
from nexus_bench.runner.sweep import explain_repeats
from nexus_bench.text import escape_unprintable, format_count

_MAX_REASONS_SHOWN = 5


def print_dry_run(
    sweep: PreparedSweep,
    executor_name: str,
    sbatch_options: Sequence[str] = (),
    time_limit_s: float | None = None,
) -> int:
    """Print the cells with their missing runs and tokens, and return the exit code.

    The plan is for the executor's hardware, which decides what is skipped and what is reused.
    """
    errors = Console(stderr=True, highlight=False)
    deadline = time.monotonic() + (time_limit_s or math.inf)
    options = ExecutorOptions(sweep.directory, sbatch_options, deadline=deadline, is_dry_run=True)
    with open_executor(executor_name, sweep.matrix, sweep.input_paths, errors, options) as executor:
        if executor is None:
            return ExitCode.DONE
        store = RecordStore(sweep.directory, replace(sweep.context, machine=executor.machine))
    store.add_in_memory(sweep.pilot_records)
    with show_preparation(errors):
        plan = build_plan(sweep.matrix, store)
    jobs = plan.ready_jobs + plan.later_jobs
    run_counts = Counter(plan.labels[job] for job in jobs)
    tokens: Counter[str] = Counter()
    for job in jobs:
        if job.probe == "convergence":
            tokens[plan.labels[job]] += job.settings.steps * job.settings.tokens_per_step

    number_columns = [Column(title, justify="right", no_wrap=True) for title in ("runs", "tokens")]
    table = Table(Column("cell", overflow="fold"), *number_columns, "", box=None)
    for cell in plan.manifest.cells:
        notes = ["baseline"] * (cell.baseline == cell.label) + ["for a claim"] * cell.for_claim
        note = f"skipped: {cell.skipped}" if cell.skipped else ", ".join(notes)
        table.add_row(
            escape_unprintable(cell.label),
            str(run_counts[cell.label]),
            f"{tokens[cell.label]:,}",
            note,
        )
    probe_counts = Counter("tuning" if job.trial else job.probe for job in jobs)
    detail = f" ({', '.join(f'{n} {probe}' for probe, n in probe_counts.items())})" if jobs else ""
    console = Console(markup=False, emoji=False, highlight=False)
    runnable = {cell.label for cell in plan.manifest.cells if not cell.skipped}
    for candidate in sweep.matrix.cells:
        if candidate.label in runnable and (
            preview := prepare_workload(candidate.settings).preview
        ):
            print_preview(console, candidate.label, preview)
            break
    console.print(table)
    if explanation := explain_repeats(jobs, store, set()):
        console.out(explanation)
    cells = format_count(len(plan.manifest.cells), "cell")
    to_do = format_count(len(jobs), "run")
    console.out(f"{cells}, {to_do} to do{detail}, {tokens.total():,} tokens to train on.")
    if runnable:
        return ExitCode.DONE
    errors.out("Nothing can run on this hardware, because every cell is skipped:")
    reasons = Counter(cell.skipped for cell in plan.manifest.cells)
    for reason, count in reasons.most_common(_MAX_REASONS_SHOWN):
        errors.out(f"  {format_count(count, 'cell')}: {escape_unprintable(str(reason))}")
    return ExitCode.NOT_MEASURED
