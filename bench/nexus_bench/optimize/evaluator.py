"""Measures recipes for the selecting stages, and runs only what the store has no record of.

The stages decide from these values alone, so running them again replays an interrupted search. Step
times and losses come from the tuning seed and the tuning data, which confirmation never uses.
"""

import itertools
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rich.console import Console

from nexus_bench.harness.job import Job
from nexus_bench.optimize.space import format_recipe
from nexus_bench.optimize.trial_log import TrialLog
from nexus_bench.records.manifest import LR_PATH, TrialEntry
from nexus_bench.records.metrics import Measure
from nexus_bench.records.record import Probe, Record
from nexus_bench.runner.executors import Executor
from nexus_bench.runner.jobs import create_trial_job, resolve_job_settings
from nexus_bench.runner.planning.memory_budget import create_estimate_job
from nexus_bench.runner.progress import ProgressBar
from nexus_bench.runner.search.state import SearchState, plan_searches
from nexus_bench.runner.store import RecordStore
from nexus_bench.runner.sweep import run_jobs
from nexus_bench.spec.compatibility import get_skip_reason
from nexus_bench.spec.matrix import TUNING_SEED, MatrixCell
from nexus_bench.spec.settings import Settings
from nexus_bench.spec.tuning import Tuning
from nexus_bench.text import escape_unprintable

UNKNOWN_PEAK = sys.maxsize  # of a recipe that failed or ran out of memory
MIN_GAIN = 0.03  # the fraction of its cost that a variant must save
_RETIMING_COUNT = 2  # three timings of two equal recipes separate by chance in one case of 20


class TuningResult(NamedTuple):
    """The best trial of a search. Its loss is infinite if every trial failed or diverged."""

    values: dict[str, Any]  # for `Settings.with_options`
    loss: float


class Trial(NamedTuple):
    """One finished run of a recipe's tuning."""

    entry: TrialEntry
    is_unbeaten: bool  # it is the best, or the tuning has no best yet


@dataclass
class Evaluator:
    """Runs jobs on `executor`. Each method raises TimeLimitError if one is active at `deadline`."""

    store: RecordStore
    executor: Executor
    console: Console
    deadline: float = math.inf
    rejects_contention: bool = False  # whether to repeat an earlier invocation's contended timing
    trial_log: TrialLog = field(default_factory=TrialLog)
    # Rounds 0 and 1 are a recipe's first timings, with a cold and a warm compiler cache.
    _unused_rounds: Iterator[int] = field(default_factory=lambda: itertools.count(2), init=False)

    def run_jobs(self, jobs: Iterable[Job]) -> list[Record | None]:
        """Return the record of each job, or None if an equal job's failure cancelled it."""
        jobs = list(jobs)
        missing = list(filter(self._is_missing, jobs))
        if labels := {job: format_recipe(job.settings) for job in missing}:
            with ProgressBar(self.console, self.executor.machine) as progress:
                progress.set_pending_jobs(list(labels))
                run_jobs(labels, self.store, self.executor, progress, self.deadline)
        for job, label in labels.items():
            if self._is_contended(self.store.get_latest_record(job)):
                message = f"{label}: its step time is contended, which can mislead the search."
                self.console.out(escape_unprintable(message))
        return [self.store.get_latest_record(job) for job in jobs]

    def run_estimates(self, recipes: Sequence[Settings]) -> list[Record | None]:
        """Trace each recipe's memory on fake tensors. A recipe that rules that out gets None."""
        jobs = [create_estimate_job(_simplify_for_tracing(settings)) for settings in recipes]
        gpus = self.executor.machine.gpus
        traceable = [job for job in jobs if not get_skip_reason(job.settings, gpus)]
        records = dict(zip(traceable, self.run_jobs(traceable), strict=True))
        return [records.get(job) for job in jobs]

    def run_memory_probes(self, recipes: Sequence[Settings]) -> list[Record | None]:
        """Measure each recipe's memory on the batches that confirmation measures it on."""
        return self.run_jobs(Job("memory", self._resolve(s, "memory")) for s in recipes)

    def run_memory_probe(self, settings: Settings) -> Record | None:
        return self.run_memory_probes([settings])[0]

    def measure_peak(self, settings: Settings) -> int:
        """Return the peak bytes of real steps, or `UNKNOWN_PEAK`."""
        record = self.run_memory_probe(settings)
        if not (record and (memory := record.memory)):
            return UNKNOWN_PEAK
        # A graph's pool keeps the step's temporaries, which evaluation cannot then reuse.
        temporaries = memory.peak_bytes - memory.param_bytes - memory.optimizer_bytes
        return memory.peak_bytes + (temporaries if settings.cuda_graph else 0)

    def run_timed_probes(
        self, recipes: Sequence[Settings], cold_compile: bool = False
    ) -> list[Record | None]:
        """Time a few steps of each recipe. With `cold_compile`, the compiler's cache is empty."""
        return self.run_jobs(
            self._create_timed_job(settings, int(bool(settings.compile) and not cold_compile))
            for settings in recipes
        )

    def time_steps(self, recipes: Sequence[Settings], cold_compile: bool = False) -> list[float]:
        """Return each recipe's seconds per step, which are infinite if they are unrepresentative.

        With `cold_compile`, they include each step's fraction of the compile time.
        """
        records = self.run_timed_probes(recipes, cold_compile)
        return [_get_step_seconds(record, cold_compile) for record in records]

    def bound_time_ratio(
        self, challenger: Settings, incumbent: Settings, cold_compile: bool = False
    ) -> float:
        """Return the slowest timing of `challenger` over the fastest timing of `incumbent`.

        Speed varies between processes, so one timing of each can differ by chance. While the ratio
        saves `MIN_GAIN`, both are timed again in alternation, up to `_RETIMING_COUNT` times.
        """
        recipes = [incumbent, challenger]
        records = self.run_timed_probes(recipes, cold_compile)
        fastest_s, slowest_s = (_get_step_seconds(record, cold_compile) for record in records)
        compile_s = [_get_compile_seconds(record) if cold_compile else 0 for record in records]
        for index in list(itertools.islice(self._unused_rounds, _RETIMING_COUNT)):
            if slowest_s >= (1 - MIN_GAIN) * fastest_s:
                break
            records = self.run_jobs(self._create_timed_job(s, index) for s in recipes)
            fastest_s = min(fastest_s, _get_step_seconds(records[0]) + compile_s[0])
            slowest_s = max(slowest_s, _get_step_seconds(records[1]) + compile_s[1])
        return slowest_s / fastest_s if math.isfinite(slowest_s) else math.inf

    def run_trials(self, recipes: Sequence[Settings]) -> list[Record | None]:
        """Train each recipe once, with the hyperparameters that it has."""
        cores = self.executor.machine.cores
        return self.run_jobs(create_trial_job(settings, cores) for settings in recipes)

    def tune(
        self, ladders: Sequence[Sequence[Settings]], tuning: Tuning | None
    ) -> list[TuningResult]:
        """Tune each ladder, one recipe at growing lengths, and return its last rung's best trial.

        The searches run concurrently. A recipe with nothing to tune gets one trial. If a failed
        trial ends a search, the values are the best of the rung below, or else the defaults.
        """
        while True:
            searches = [self._plan_ladder(ladder, tuning) for ladder in ladders]
            if not (jobs := [job for states in searches for s in states for job in s.ready_jobs]):
                break
            self.run_jobs(jobs)
        values = [
            next((state.best_values for state in reversed(states) if state.best_values), {})
            for states in searches
        ]
        best = [ladder[-1].with_options(v) for ladder, v in zip(ladders, values, strict=True)]
        return list(map(TuningResult, values, map(get_trial_loss, self.run_trials(best))))

    def list_trials(self, ladder: Sequence[Settings], tuning: Tuning | None) -> list[Trial]:
        """Return the finished trials on the last rung of `ladder`, as `tune` would run them."""
        if states := self._plan_ladder(ladder, tuning):
            entry, store = states[-1].entry, self.store
            pending = {store.get_key(job) for job in states[-1].ready_jobs}
            trials = enumerate(entry.trials)
            return [Trial(t, entry.best in (i, None)) for i, t in trials if t.key not in pending]
        job = create_trial_job(ladder[-1], self.executor.machine.cores)
        trial = TrialEntry(values={LR_PATH: job.settings.optimizer.lr}, key=self.store.get_key(job))
        return [Trial(trial, True)] if self.store.get_latest_record(job) else []

    def _create_timed_job(self, settings: Settings, round_index: int) -> Job:
        resolved = self._resolve(settings, "throughput")
        return Job("throughput", resolved, TUNING_SEED, round=round_index, trial=True)

    def _is_missing(self, job: Job) -> bool:
        if (record := self.store.get_latest_record(job)) is None:
            return True
        return self._is_contended(record) and record.sitting != self.store.invocation_id

    def _is_contended(self, record: Record | None) -> bool:
        timing = record.throughput if record else None
        return self.rejects_contention and timing is not None and timing.is_contended

    def _plan_ladder(self, ladder: Sequence[Settings], tuning: Tuning | None) -> list[SearchState]:
        measures: frozenset[Measure] = frozenset({"convergence"})
        cells = [
            MatrixCell(str(rung), settings, None, measures, False, (), 0, rung)
            for rung, settings in enumerate(ladder)
        ]
        return plan_searches(cells, tuning, self.store) if tuning else []

    def _resolve(self, settings: Settings, probe: Probe) -> Settings:
        return resolve_job_settings(settings, probe, self.executor.machine.get_core_count(settings))


def get_trial_loss(record: Record | None) -> float:
    """Return the final loss of a trial, which is infinite if it failed or diverged."""
    loss = record.convergence.val_loss if record and record.convergence else None
    return math.inf if loss is None else loss


def explain_unrepresentative(record: Record) -> str | None:
    """Return why the step time of `record` says nothing about real training, or None."""
    if record.basis == "emulated":
        return f"precision {record.settings['precision']['name']} is emulated on this hardware"
    if record.settings["device"] == "cpu" and record.settings["parallelism"]["ranks"] > 1:
        return "the ranks share one processor"
    return None


def _get_step_seconds(record: Record | None, includes_compilation: bool = False) -> float:
    if not (record and record.throughput) or explain_unrepresentative(record):
        return math.inf
    # Other work on the machine only adds time, so the fastest sample is the least noisy.
    step_s = min(record.throughput.samples_s)
    return step_s + _get_compile_seconds(record) if includes_compilation else step_s


def _get_compile_seconds(record: Record | None) -> float:
    """Return each step's fraction of the compile time."""
    if not (record and record.throughput and record.throughput.compilation):
        return 0
    return record.throughput.compilation.seconds / int(record.settings["steps"])


def _simplify_for_tracing(settings: Settings) -> Settings:
    """Return settings with the same estimate, apart from the bytes of the batch itself.

    An estimate is of eager steps, and the peak is reached by the second micro-batch.
    """
    settings = settings.replace(compile=None, cuda_graph=False)
    count, parallelism = settings.accumulation, settings.parallelism
    if count <= 2 or parallelism.degrees.pp > 1:
        return settings
    micro_batch_size = math.ceil(settings.batch_size / (count * parallelism.data_ranks))
    return settings.replace(
        accumulation=2, batch_size=2 * micro_batch_size * parallelism.data_ranks
    )
