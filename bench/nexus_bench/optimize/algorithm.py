"""Stage 3: chooses the algorithm by successive halving, with a complete schedule in every run.

Each optimizer is tuned on short runs, and the better half continues its search on longer ones. For
`time_to_target` a rung gives every recipe the same time instead of the same steps, so the lowest
loss marks the fastest recipe without any extrapolation. Last, the leader tries the other settings,
one at a time.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from nexus_bench.errors import InputError, RunnerError
from nexus_bench.optimize.evaluator import MIN_GAIN
from nexus_bench.optimize.execution import (
    explain_insufficient_gain,
    is_memory_constrained,
    list_execution_axes,
)
from nexus_bench.optimize.feasibility import EXECUTION_SAVERS, BudgetFitter
from nexus_bench.optimize.space import format_recipe
from nexus_bench.optimize.trial_log import ADVANTAGES, BEATEN, INFEASIBLE, NO_LOSS, UNFINISHED
from nexus_bench.records.manifest import Objective
from nexus_bench.spec.settings import Settings
from nexus_bench.spec.tuning import Tuning

DEFAULT_TUNING = Tuning(trials=(4, 5, 4), is_auto=True)
_SHORT_RUNGS = (1 / 8, 1 / 4)  # fractions of the run, before the last rung
_MIN_RUNG_STEPS = 16  # shorter runs rank recipes by their warm-up alone
# By rung, the fraction by which a loss may exceed the baseline's, for `throughput` and `memory`.
_LOSS_TOLERANCES = (0.1, 0.05, 0.005)
_TIED_LOSS = 0.005  # a fraction that one seed cannot resolve
_REFINED_SETTINGS = ("schedule", "precision", "state_bits", "step_in_backward")


@dataclass(frozen=True)
class Candidate:
    """A recipe that fits the budget, and its best trial so far."""

    settings: Settings  # before tuning, at the full length
    cost: float = 1.0  # peak bytes for `memory`, 1 for `loss`, and otherwise seconds per step
    values: dict[str, Any] = field(default_factory=dict)  # its tuned hyperparameters
    loss: float = math.inf
    is_tied: bool = False  # with the leader, so that only confirmation can separate them
    trial_index: int | None = None  # of its best trial, in the trial log

    @property
    def tuned_settings(self) -> Settings:
        return self.settings.with_options(self.values)


class Selection(NamedTuple):
    """What confirmation would compare if the search ended now."""

    baseline: Candidate
    finalists: list[Candidate]  # the leader, then the fallbacks for when it is not confirmed


class AlgorithmSearch:
    """Searches the algorithm settings.

    Args:
        baseline: The first recipe that fits.
        execution: The best execution of `baseline` for `objective`.
        fitter: The space, the budget and the evaluator.
        objective: What to optimize.
        tuning: The trials of each rung, or None to keep the default hyperparameters.
    """

    def __init__(
        self,
        baseline: Settings,
        execution: Settings,
        fitter: BudgetFitter,
        objective: Objective,
        tuning: Tuning | None,
    ) -> None:
        self._baseline, self._fitter, self._evaluator = baseline, fitter, fitter.evaluator
        self._objective, self._tuning = objective, tuning
        self._log = fitter.evaluator.trial_log
        self._ranks_by_cost = objective in ("throughput", "memory")
        # The baseline's algorithm. Its trials also tune the baseline, whose updates are the same.
        self._reference = Candidate(execution, self._measure_cost(execution))
        # A recipe that is worth recommending reaches the target in about half the time or less.
        self._rungs = (*_SHORT_RUNGS, 1 / 2 if objective == "time_to_target" else 1)

    def run(self) -> Iterator[tuple[str, Selection]]:
        """Yield the name of each finished phase, with the selection so far."""
        candidates = self._list_candidates()
        for rung in range(len(_SHORT_RUNGS)):
            candidates = self._race(candidates, rung)
            survivors = candidates[: max(2, len(candidates) // 2)]
            self._log_ranking(candidates, len(survivors))
            yield f"rung {rung + 1}, of {len(candidates)} recipes", self._select(candidates)
            candidates = self._include_reference(survivors) if rung == 0 else survivors
        ladder = [self._shorten(self._reference, length) for length in (*_SHORT_RUNGS, 1)]
        (reference,) = self._tune("baseline", [self._reference], [ladder], self._tuning)
        self._update_reference(reference, ladder[-1])
        self._log_ranking([reference])
        yield "tuning the baseline at full length", self._select(candidates)
        candidates = self._race(candidates, len(_SHORT_RUNGS))
        self._log_ranking(candidates)
        yield f"rung {len(self._rungs)}, of {len(candidates)} recipes", self._select(candidates)
        for name in _REFINED_SETTINGS:
            if variants := self._try_variants(candidates[0], name):
                candidates = self._rank([*candidates, *variants], len(_SHORT_RUNGS))
                self._log_ranking(candidates)
                yield name, self._select(candidates)

    def _list_candidates(self) -> list[Candidate]:
        """Return the reference, and each optimizer with each listed algorithm, where they fit."""
        space, reference = self._fitter.space, self._reference
        names = [name for name in space.axes if name not in list_execution_axes(self._fitter)]
        algorithms: dict[Settings, None] = {}
        for listed in space.listed:
            settings = reference.settings
            for name in names:
                settings = space.set_value(settings, name, getattr(listed, name))
            is_free = "optimizer" in space.free_settings
            variants = space.list_variants(settings, "optimizer") if is_free else [settings]
            algorithms |= dict.fromkeys(variants)
        algorithms.pop(reference.settings, None)
        self._fitter.prefetch_peaks(list(filter(space.is_valid, algorithms)))
        candidates = [reference]
        for settings in algorithms:
            candidate = self._create_candidate("rung 1", settings)
            if candidate and (
                not self._ranks_by_cost
                or self._check_gain("rung 1", candidate, reference, candidate.cost / reference.cost)
            ):
                candidates.append(candidate)
        return candidates

    def _create_candidate(self, phase: str, settings: Settings) -> Candidate | None:
        fitter = self._fitter
        if self._objective == "memory":
            fitted = fitter.minimize_peak(settings)
        else:
            savers = ("cuda_graph", *EXECUTION_SAVERS, "state_bits")
            fitted = fitter.fit(settings, savers)
        if not fitted or math.isinf(cost := self._measure_cost(fitted)):
            self._log.add_trial(phase, fitted or settings, INFEASIBLE)
            return None
        return Candidate(fitted, cost)

    def _check_gain(
        self, phase: str, variant: Candidate, incumbent: Candidate, ratio: float
    ) -> bool:
        """Return whether `ratio`, of the two costs, is a sufficient gain. If not, log why."""
        cost_name = "peak memory" if self._objective == "memory" else "step time"
        if reason := explain_insufficient_gain(ratio, cost_name, incumbent.settings):
            self._log_trial(phase, variant, reason)
        return not reason

    def _measure_cost(self, settings: Settings) -> float:
        if self._objective == "memory":
            peak = self._evaluator.measure_peak(settings)
            return peak if peak <= self._fitter.budget else math.inf
        return 1.0 if self._objective == "loss" else self._evaluator.time_steps([settings])[0]

    def _shorten(self, candidate: Candidate, length: float) -> Settings:
        """Return the untuned settings of a run that takes `length` of the reference's time."""
        steps = candidate.settings.steps
        count = max(length * steps, min(_MIN_RUNG_STEPS, self._rungs[-1] * steps))
        if self._objective == "time_to_target":
            count *= self._reference.cost / candidate.cost
        return candidate.settings.with_steps(max(1, round(count)))

    def _race(self, candidates: list[Candidate], rung: int) -> list[Candidate]:
        """Continue each candidate's search at `rung`, and return them from best to worst."""
        ladders = [[self._shorten(c, n) for n in self._rungs[: rung + 1]] for c in candidates]
        tuned = self._tune(f"rung {rung + 1}", candidates, ladders, self._tuning)
        if rung < len(_SHORT_RUNGS):
            index = [c.settings for c in candidates].index(self._reference.settings)
            self._update_reference(tuned[index], ladders[index][-1])
        return self._rank(tuned, rung)

    def _tune(
        self,
        phase: str,
        candidates: list[Candidate],
        ladders: list[list[Settings]],
        tuning: Tuning | None,
    ) -> list[Candidate]:
        """Return each candidate with its ladder's best trial. Log trials even if interrupted."""
        unbeaten: list[list[int]] = [[] for _ in candidates]
        try:
            results = self._evaluator.tune(ladders, tuning)
        finally:
            for position, (candidate, ladder) in enumerate(zip(candidates, ladders, strict=True)):
                for trial, is_unbeaten in self._evaluator.list_trials(ladder, tuning):
                    reason = UNFINISHED if is_unbeaten else BEATEN
                    values = ({} if tuning else candidate.values) | trial.values
                    index = self._log_trial(phase, candidate, reason, key=trial.key, values=values)
                    unbeaten[position] += [index] if is_unbeaten else []
        for listed, result in zip(unbeaten, results, strict=True):
            # A search that a failed trial ended has no best trial, and keeps its first.
            while len(listed) > int(math.isfinite(result.loss)):
                self._log.set_reason(listed.pop(), NO_LOSS)
        indices = [next(iter(listed), None) for listed in unbeaten]
        return [
            replace(c, values=values if tuning else c.values, loss=loss, trial_index=index)
            for c, (values, loss), index in zip(candidates, results, indices, strict=True)
        ]

    def _rank(self, candidates: list[Candidate], rung: int) -> list[Candidate]:
        if not self._ranks_by_cost:
            return sorted(candidates, key=lambda candidate: candidate.loss)
        tolerance = _LOSS_TOLERANCES[rung]
        limit = self._reference.loss + tolerance * abs(self._reference.loss)
        for candidate in candidates:
            if candidate.loss > limit:
                reason = f"its loss is over {tolerance:.1%} above the baseline's"
                self._log.set_reason(candidate.trial_index, reason)
        acceptable = (c for c in self._include_reference(candidates) if c.loss <= limit)
        return sorted(acceptable, key=lambda candidate: candidate.cost)

    def _log_trial(self, phase: str, candidate: Candidate, reason: str, **known: Any) -> int:
        if self._objective == "memory":
            known["peak_bytes"] = int(candidate.cost)
        elif self._objective != "loss":
            known["step_s"] = candidate.cost
        return self._log.add_trial(phase, candidate.settings, reason, **known)

    def _log_ranking(self, ranked: list[Candidate], selected_count: int = 1) -> None:
        """Log the first `selected_count` of `ranked` as selected, and the others as eliminated."""
        reason = f"{format_recipe(ranked[0].settings)} {ADVANTAGES[self._objective]}"
        for position, candidate in enumerate(ranked):
            self._log.set_reason(candidate.trial_index, reason * (position >= selected_count))

    def _include_reference(self, candidates: list[Candidate]) -> list[Candidate]:
        is_included = any(c.settings == self._reference.settings for c in candidates)
        return candidates if is_included else [*candidates, self._reference]

    def _try_variants(self, leader: Candidate, name: str) -> list[Candidate]:
        """Train the promising variants of `leader` in `name`, with its hyperparameters."""
        space = self._fitter.space
        if name not in space.free_settings or not self._can_improve(leader.settings, name):
            return []
        variants, ladders = [], []
        for settings in space.list_variants(leader.settings, name):
            if settings == leader.settings:
                continue
            variant: Candidate | None = replace(leader, settings=settings)
            if name != "schedule":  # the others can only cost loss, so they must save something
                variant = self._create_cheaper_variant(name, settings, leader)
            with contextlib.suppress(ValueError):  # a tuned option is invalid in this schedule
                if variant:
                    ladders.append(
                        [self._shorten(variant, self._rungs[-1]).with_options(leader.values)]
                    )
                    variants.append(replace(variant, values=leader.values))
        return self._tune(name, variants, ladders, None)

    def _create_cheaper_variant(
        self, phase: str, settings: Settings, leader: Candidate
    ) -> Candidate | None:
        """Return `settings` as a candidate, if its gain over `leader` exceeds the timing noise."""
        if not (variant := self._create_candidate(phase, settings)):
            return None
        if self._objective == "memory":
            ratio = variant.cost / leader.cost
        else:
            ratio = self._evaluator.bound_time_ratio(variant.settings, leader.settings)
        is_cheaper = self._check_gain(phase, variant, leader, ratio)
        # A rung gives steps by cost, which a lucky first timing would understate.
        return replace(variant, cost=ratio * leader.cost) if is_cheaper else None

    def _can_improve(self, settings: Settings, name: str) -> bool:
        if name == "schedule":
            return not self._ranks_by_cost
        if self._objective in ("loss", "memory"):
            return self._objective == "memory"
        return name == "precision" or is_memory_constrained(settings)

    def _select(self, ranked: list[Candidate]) -> Selection:
        leader, *runners_up = [c for c in ranked if math.isfinite(c.loss)] or [self._reference]
        finalists = [
            leader,
            *(replace(c, is_tied=self._is_tied(c, leader)) for c in runners_up[:1]),
        ]
        # The reference keeps the hyperparameters that the baseline is confirmed with.
        reference = self._reference
        finalists = [
            replace(c, values=reference.values) if c.settings == reference.settings else c
            for c in self._include_reference(finalists)
        ]
        return Selection(Candidate(self._baseline, values=reference.values), finalists)

    def _is_tied(self, candidate: Candidate, leader: Candidate) -> bool:
        if self._ranks_by_cost:
            return self._objective == "throughput" and (1 - MIN_GAIN) * candidate.cost < leader.cost
        return candidate.loss - leader.loss < _TIED_LOSS * abs(leader.loss)

    def _update_reference(self, result: Candidate, trial: Settings) -> None:
        """Store the reference's best `result`, from runs of the untuned settings `trial`."""
        self._reference = result
        (record,) = self._evaluator.run_trials([trial.with_options(result.values)])
        if not (record and record.convergence and math.isfinite(result.loss)):
            raise RunnerError(
                f"no trial of the baseline, {format_recipe(self._baseline)}, gave a loss: "
                f"{record and record.reason}"
            )
        initial_loss = record.convergence.curve[0].val_loss
        sets_target = self._objective == "time_to_target" and trial.steps == self._baseline.steps
        if sets_target and initial_loss is not None and result.loss >= initial_loss:
            raise InputError(
                "--objective time_to_target cannot be scored: training does not lower the "
                f"baseline's validation loss, which goes from {initial_loss:.4g} to "
                f"{result.loss:.4g}. Train for more steps, or use --objective throughput or memory."
            )
