"""The records of one cell, and the values that are read directly from them."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Final, NamedTuple

from nexus_bench.analysis.contention import describe_contention
from nexus_bench.analysis.intervals import Estimate
from nexus_bench.analysis.settings import flatten_settings
from nexus_bench.records.manifest import OVER_BUDGET, CellEntry
from nexus_bench.records.metrics import METRICS, Measure, Metric
from nexus_bench.records.record import (
    FAILURES,
    Basis,
    Communication,
    Compilation,
    Convergence,
    Memory,
    Profile,
    Provenance,
    Record,
    Status,
    Throughput,
)
from nexus_bench.records.scale import Scale
from nexus_bench.techniques.tasks import list_tasks

NOT_RUN: Final = "not run yet; the same command finishes it"

_STATUSES_BY_SEVERITY: Final[list[Status]] = ["failed", "oom", "timeout", "diverged", "skipped"]
_BASES_BY_DIRECTNESS: Final[list[Basis]] = ["estimated", "emulated", "measured"]

RoundKey = tuple[str, int | None]  # (invocation ID, round index), the key that pairs timed runs


class RunKey(NamedTuple):
    """Identifies one planned run of a cell."""

    measure: Measure
    seed: int | None = None
    round: int | None = None
    steps: int | None = None  # set for the shorter and longer runs of time_to_target


class RunFailure(NamedTuple):
    """A run, or a whole cell, whose status is not "ok"."""

    status: Status
    reason: str
    run_key: RunKey | None = None  # None if the whole cell could not run

    @property
    def is_unfinished(self) -> bool:
        """Whether a result is still missing. Divergence and a planned skip are final."""
        return self.status in FAILURES or self.reason == NOT_RUN


class NormalizedStepTime(NamedTuple):
    """A step time, scaled to the machine's speed during a reference invocation."""

    step_s: Estimate
    reference_invocation: str  # only times with the same reference are comparable
    paired_cell: "CellResults | None"  # None if the time is a direct measurement


@dataclass(eq=False)
class CellResults:
    """One cell of a matrix, with the records of its runs."""

    label: str
    entry: CellEntry
    seeds: list[int]
    runs: dict[RunKey, list[Record]]  # the last record of a run gives its status
    blocking_failure: RunFailure | None
    directory: Path  # the result directory that it was loaded from
    baseline: "CellResults | None" = field(default=None, repr=False)
    # The baseline that the matrix named, if it is over the budget and `baseline` replaces it.
    replaced_baseline: "CellResults | None" = field(default=None, repr=False)
    normalized_step_time: NormalizedStepTime | None = field(default=None, repr=False)
    is_lr_at_boundary: bool = False

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The flattened settings that the runs used, including tuned values."""
        return flatten_settings(self.entry.settings) | self.entry.tuned

    @property
    def steps(self) -> int:
        return int(self.entry.settings["steps"])

    @cached_property
    def scale(self) -> Scale:
        entry = self.entry
        return Scale.from_settings(entry.settings, entry.tokens_per_step, self.parameter_count)

    @cached_property
    def is_trained(self) -> bool:
        """Whether a convergence run is planned."""
        return any(run_key.measure == "convergence" for run_key in self.runs)

    def count_data_passes(self, steps: int) -> float | None:
        """Return the passes over the training data in `steps`, or None if its size is unknown."""
        example_count = self.entry.example_count
        return steps * int(self.settings["batch_size"]) / example_count if example_count else None

    @cached_property
    def round_count(self) -> int:
        """The number of planned timing rounds."""
        return sum(run_key.measure == "throughput" for run_key in self.runs)

    @property
    def is_contrastive(self) -> bool:
        """Whether the task is contrastive, in which case `val_loss` is 1 - recall."""
        return self.settings.get("task") in list_tasks(lambda task: task.score_name == "recall")

    @property
    def has_custom_scorer(self) -> bool:
        """Whether a user-supplied function computes `val_loss`."""
        return bool(self.settings.get("loss.score", "task") != "task")

    @cached_property
    def validation_digests(self) -> frozenset[str]:
        """The digests of the examples that its runs scored. Older records have none."""
        runs = self.training_runs.values()
        return frozenset(filter(None, (run.validation_digest for run in runs)))

    @cached_property
    def scorer_digests(self) -> frozenset[str]:
        """The digests of the functions that scored its runs. Older records have none."""
        return frozenset(filter(None, (run.scorer_digest for run in self.training_runs.values())))

    @property
    def has_diverged(self) -> bool:
        """Whether any of its runs diverged."""
        return any(failure.status == "diverged" for failure in self.failures)

    @cached_property
    def records(self) -> list[Record]:
        return [record for records in self.runs.values() for record in records]

    @cached_property
    def results(self) -> list[Record]:
        """The records that completed or diverged. Crashed runs are excluded."""
        return [record for record in self.records if record.status in ("ok", "diverged")]

    @property
    def provenance(self) -> Provenance | None:
        return self.results[0].provenance if self.results else None

    @cached_property
    def basis(self) -> Basis | None:
        return get_least_direct_basis([record.basis for record in self.results])

    @property
    def parameter_count(self) -> int | None:
        return next((record.parameters for record in self.records if record.parameters), None)

    @property
    def code_path(self) -> dict[str, str]:
        return dict(item for record in self.results for item in record.code_path.items())

    @cached_property
    def failures(self) -> list[RunFailure]:
        """Every run whose status is not "ok", most severe first."""
        failures = [self.blocking_failure] if self.blocking_failure else []
        for run_key, records in self.runs.items():
            if not records:
                failures.append(RunFailure("skipped", NOT_RUN, run_key))
            elif records[-1].status != "ok":
                failures.append(RunFailure(records[-1].status, records[-1].reason, run_key))
        return sorted(failures, key=lambda failure: _STATUSES_BY_SEVERITY.index(failure.status))

    def find_measure_failure(self, measure: Measure) -> RunFailure | None:
        """Return the most severe failure that affects `measure`, or None."""
        relevant = (f for f in self.failures if not f.run_key or f.run_key.measure == measure)
        return next(relevant, None)

    def find_seed_failure(self, seed: int) -> RunFailure | None:
        """Return the most severe failure among the runs of `seed` and the unseeded runs."""
        index_by_seed = self._worst_failure_index_by_seed
        indices = [index_by_seed[key] for key in (seed, None) if key in index_by_seed]
        return self.failures[min(indices)] if indices else None

    @cached_property
    def _worst_failure_index_by_seed(self) -> dict[int | None, int]:
        indexed = reversed(list(enumerate(self.failures)))
        return {
            failure.run_key.seed if failure.run_key else None: index for index, failure in indexed
        }

    def get_diverged_seeds(self, *measures: Measure) -> list[int]:
        """Return the seeds on which a run of any of `measures` diverged."""
        run_keys = (failure.run_key for failure in self.failures if failure.status == "diverged")
        seeds = {run_key.seed for run_key in run_keys if run_key and run_key.measure in measures}
        return sorted(seed for seed in seeds if seed is not None)

    @cached_property
    def memory(self) -> Memory | None:
        return next((record.memory for record in self.results if record.memory), None)

    def exceeds_budget(self, budget: int | None) -> bool:
        """Return whether its peak is above `budget`, or it was skipped for its estimated peak."""
        if OVER_BUDGET in (self.entry.skipped or ""):
            return True
        return bool(budget and self.memory and self.memory.peak_bytes > budget)

    @cached_property
    def communication(self) -> Communication | None:
        return next((record.communication for record in self.results if record.communication), None)

    @cached_property
    def profile(self) -> Profile | None:
        return next((record.profile for record in self.results if record.profile), None)

    @cached_property
    def timings(self) -> dict[RoundKey, Throughput]:
        """The timed rounds, except those of a contended invocation that were all repeated."""
        timings = {
            (record.sitting, run_key.round): record.throughput
            for run_key, records in self.runs.items()
            for record in records
            if record.throughput and record.status == "ok"
        }
        latest = {index: invocation for invocation, index in timings}
        superseded = {
            invocation
            for invocation, rounds in _group_by_invocation(timings).items()
            if invocation not in latest.values() and describe_contention(rounds)
        }
        return {key: timing for key, timing in timings.items() if key[0] not in superseded}

    @cached_property
    def contention(self) -> str:
        """The reason that contention made the step time unusable, or ""."""
        descriptions = map(describe_contention, _group_by_invocation(self.timings).values())
        return next(filter(None, descriptions), "")

    @property
    def compilations(self) -> list[Compilation]:
        return [timing.compilation for timing in self.timings.values() if timing.compilation]

    @property
    def step_times(self) -> dict[RoundKey, float]:
        return {round_key: timing.step_s for round_key, timing in self.timings.items()}

    @cached_property
    def timed_runs(self) -> list[Record]:
        """The records behind `timings`, oldest first."""
        invocations = {invocation for invocation, _ in self.timings}
        timed = (
            run
            for run in self.records
            if run.throughput and run.status == "ok" and run.sitting in invocations
        )
        return sorted(timed, key=lambda run: run.finished)

    @cached_property
    def machine_by_invocation(self) -> dict[str, str]:
        """The machine ID of each invocation that timed the cell, oldest first."""
        return {run.sitting: run.provenance.machine for run in self.timed_runs}

    @property
    def required_hardware(self) -> str | None:
        """The hardware that a representative timing would need, or None if it was used."""
        needs = []
        if self.entry.shares_processor:
            needs.append(
                f"a GPU for each of {self.entry.ranks} ranks (here they share a processor)"
            )
        if self.basis == "emulated":
            name, cause = (
                self.settings.get("precision"),
                self.code_path.get("precision", "emulated"),
            )
            needs.append(f"hardware that computes {name} natively ({cause})")
        return " and ".join(needs) or None

    @cached_property
    def training_runs(self) -> dict[int, Convergence]:
        """The full-length training run of each seed, including diverged runs."""
        return {
            run_key.seed: records[-1].convergence
            for run_key, records in self.runs.items()
            if run_key.measure == "convergence" and run_key.seed is not None
            if records and records[-1].convergence
        }

    @cached_property
    def losses(self) -> dict[int, float]:
        """The final loss of each seed that has one."""
        return self.get_values_by_seed("val_loss")

    def get_values_by_seed(self, metric: Metric) -> dict[int, float]:
        """Return `metric` for each seed whose training run recorded it."""
        spec = METRICS[metric]
        if spec.measure != "convergence" or spec.accessor is None:
            return {}
        values = {seed: spec.accessor(training) for seed, training in self.training_runs.items()}
        return {seed: value for seed, value in values.items() if value is not None}

    @cached_property
    def recalls(self) -> dict[int, float]:
        return {
            seed: run.recall for seed, run in self.training_runs.items() if run.recall is not None
        }

    @cached_property
    def task_metrics(self) -> dict[str, dict[int, float]]:
        """Task-specific metrics, such as accuracy or perplexity, by name and seed."""
        metrics: dict[str, dict[int, float]] = {}
        language_tasks = list_tasks(lambda task: task.example_kind == "sequence")
        if self.settings.get("task") in language_tasks and not self.has_custom_scorer:
            # math.exp overflows above about 700.
            metrics["perplexity"] = {
                seed: math.exp(loss) for seed, loss in self.losses.items() if loss < 700
            }
        for seed, run in self.training_runs.items():
            for name, value in run.figures.items():
                metrics.setdefault(name, {})[seed] = value
        return {name: by_seed for name, by_seed in metrics.items() if by_seed}

    @cached_property
    def losses_by_length(self) -> dict[int, dict[int, float]]:
        """Final losses by seed and step count, for the seeds that finished every length."""
        final_losses: dict[int, dict[int, float]] = defaultdict(dict)
        unfinished = set()
        for run_key, records in self.runs.items():
            if run_key.seed is not None and run_key.steps is not None:
                training = records[-1].convergence if records else None
                if training and training.val_loss is not None:
                    final_losses[run_key.seed][run_key.steps] = training.val_loss
                else:
                    unfinished.add(run_key.seed)
        return {
            seed: losses | {self.steps: self.losses[seed]}
            for seed, losses in final_losses.items()
            if seed in self.losses and seed not in unfinished
        }


def get_least_direct_basis(bases: list[Basis | None]) -> Basis | None:
    """Return the least direct of `bases`: estimated, then emulated, then measured."""
    return next((basis for basis in _BASES_BY_DIRECTNESS if basis in bases), None)


def _group_by_invocation(timings: dict[RoundKey, Throughput]) -> dict[str, list[Throughput]]:
    groups = defaultdict(list)
    for (invocation, _), timing in timings.items():
        groups[invocation].append(timing)
    return groups
