"""Evaluates claims by comparing a confidence interval with the claimed value.

A claim defines a range of acceptable values. It is confirmed if the whole 95% confidence interval
lies inside that range, refuted if the whole interval lies outside it, and otherwise inconclusive.
A claim that ran at several scales has the verdict of the largest, unless the two largest disagree.
"""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Final, Literal, NamedTuple

from nexus_bench.analysis.cell import CellResults, get_least_direct_basis
from nexus_bench.analysis.completeness import describe_incomplete_replicates
from nexus_bench.analysis.intervals import Estimate
from nexus_bench.analysis.metrics import (
    MetricValue,
    MissingValue,
    estimate_metric,
    estimate_metric_ratio,
)
from nexus_bench.analysis.warnings import get_loss_warnings, get_lr_warnings
from nexus_bench.records.criteria import Criterion
from nexus_bench.records.metrics import METRICS
from nexus_bench.records.record import Basis

Verdict = Literal["refuted", "scale-dependent", "not measured", "inconclusive", "confirmed"]

VERDICTS_WEAKEST_FIRST: Final[list[Verdict]] = [
    "refuted",
    "scale-dependent",
    "not measured",
    "inconclusive",
    "confirmed",
]
MAX_REPLICATES: Final = 20
MIN_SCALES: Final = 3  # a loss claim that ran at fewer is labeled so
# An exact byte count can equal a limit, and floating-point rounding must not decide the verdict.
_ROUNDING_TOLERANCE: Final = 1e-9
# A smaller miss is invisible after rounding, so the note states it.
_MIN_DISPLAYED_DIFFERENCE: Final = 0.01


class ClaimCase(NamedTuple):
    """One comparison within a claim: a cell, its baseline and the claimed value."""

    cell: CellResults
    baseline: CellResults
    claimed_value: float | None

    @property
    def token_count(self) -> int:
        """The tokens in a whole run of the baseline."""
        return self.baseline.steps * self.baseline.entry.tokens_per_step

    @property
    def scale_key(self) -> tuple[str, int, int]:
        """The baseline's model, run length and batch size, which identify a rung."""
        model = json.dumps(self.baseline.entry.settings.get("model"), sort_keys=True)
        return model, self.token_count, self.baseline.entry.tokens_per_step

    @property
    def training_size(self) -> int:
        """Parameters times tokens, which orders the scales that have run."""
        return (self.baseline.parameter_count or 1) * self.token_count


@dataclass(frozen=True)
class CaseResult:
    """The verdict on one case, with the measured ratio if there is one."""

    case: ClaimCase
    verdict: Verdict
    ratio: Estimate | None = None
    note: str = ""
    is_partial: bool = False  # some planned seeds or rounds are missing

    @property
    def basis(self) -> Basis | None:
        bases = [self.case.cell.basis, self.case.baseline.basis]
        return None if None in bases else get_least_direct_basis(bases)


@dataclass(frozen=True)
class ClaimResult:
    """A claim with the result of each of its cases.

    Args:
        criterion: What the claim asserts.
        case_results: The cases at the largest complete scale, or at the first if none is complete.
        lower_rungs: The results at the other complete scales, smallest first.
        incomplete_rungs: The results at the other scales, which have no verdict.
    """

    criterion: Criterion
    case_results: list[CaseResult]
    lower_rungs: tuple["ClaimResult", ...] = ()
    incomplete_rungs: tuple["ClaimResult", ...] = ()

    @property
    def weakest_result(self) -> CaseResult:
        """The case that determines the verdict at this scale, since every case must hold."""
        return min(self.case_results, key=self._get_sort_key)

    @property
    def verdict(self) -> Verdict:
        verdict = self.weakest_result.verdict
        if self.lower_rungs and {verdict, self.lower_rungs[-1].verdict} == {"confirmed", "refuted"}:
            return "scale-dependent"
        return verdict

    @property
    def is_complete(self) -> bool:
        """Whether every case at this scale was measured, with all planned replicates."""
        return not any(r.is_partial or r.verdict == "not measured" for r in self.case_results)

    @property
    def rungs(self) -> list["ClaimResult"]:
        """One result for each scale. The complete ones come first, from smallest to largest."""
        own = ClaimResult(self.criterion, self.case_results)
        return [*self.lower_rungs, own, *self.incomplete_rungs]

    @property
    def complete_rungs(self) -> list["ClaimResult"]:
        return [rung for rung in self.rungs if rung.is_complete]

    @property
    def has_too_few_scales(self) -> bool:
        """Whether it is a loss claim with a verdict from fewer than `MIN_SCALES` scales."""
        return self.criterion.is_about_loss and 0 < len(self.complete_rungs) < MIN_SCALES

    @property
    def note(self) -> str:
        """The note of the weakest case, followed by the warnings of every case."""
        cell_pairs = [[result.case.cell, result.case.baseline] for result in self.case_results]
        notes = [
            self.weakest_result.note,
            *(note for pair in cell_pairs for note in get_lr_warnings(pair)),
        ]
        if METRICS[self.criterion.metric].needs_training and self.weakest_result.ratio:
            notes += [note for pair in cell_pairs for note in get_loss_warnings(pair)]
        return " ".join(dict.fromkeys(filter(None, notes)))

    def _get_sort_key(self, result: CaseResult) -> tuple[int, float]:
        rank = VERDICTS_WEAKEST_FIRST.index(result.verdict)
        if result.ratio is None:
            return rank, -math.inf
        return rank, _compute_margin(self.criterion, result.case.claimed_value, result.ratio)


def evaluate_claim(criterion: Criterion, cases: list[ClaimCase]) -> ClaimResult:
    """Evaluate `criterion` on each of `cases`."""
    return ClaimResult(criterion, [_evaluate_case(criterion, case) for case in cases])


def combine_rungs(rungs: Iterable[ClaimResult]) -> ClaimResult:
    """Return the result of one claim from its results at one scale each."""
    complete, incomplete = list[ClaimResult](), list[ClaimResult]()
    for rung in rungs:
        (complete if rung.is_complete else incomplete).append(rung)
    complete.sort(key=lambda rung: rung.case_results[0].case.training_size)
    deciding = complete.pop() if complete else incomplete.pop(0)
    return replace(deciding, lower_rungs=tuple(complete), incomplete_rungs=tuple(incomplete))


def convert_to_claim_unit(criterion: Criterion, ratio: float) -> float:
    """Convert `ratio` to the unit in which `criterion` is stated."""
    match criterion.unit:
        case "ratio" | "GB":
            return ratio
        case "saving":
            return 100 * (1 - ratio)
        case "overhead":
            return 100 * (ratio - 1)
        case "factor":
            return 1 / ratio if ratio > 0 else math.inf


def convert_interval_to_claim_unit(
    criterion: Criterion, ratio: Estimate
) -> tuple[float, float] | None:
    """Return the confidence interval of `ratio` in the unit of `criterion`, or None."""
    if ratio.interval is None:
        return None
    low, high = sorted(convert_to_claim_unit(criterion, end) for end in ratio.interval)
    return low, high


def decide_verdict(criterion: Criterion, claimed_value: float | None, ratio: Estimate) -> Verdict:
    """Return the verdict from the confidence interval of `ratio` and the claim's limits."""
    interval = ratio.interval
    if criterion.kind != "better":
        interval = convert_interval_to_claim_unit(criterion, ratio)
    if interval is None:
        return "inconclusive"
    low, high = interval
    lower_limit, upper_limit = get_claim_limits(criterion, claimed_value)
    if lower_limit <= low and high <= upper_limit:
        return "confirmed"
    return "refuted" if high < lower_limit or low > upper_limit else "inconclusive"


def get_tolerance(criterion: Criterion, claimed_value: float) -> float:
    """Return the sum of the absolute and relative tolerances, in the claim's unit."""
    return criterion.tolerance + criterion.relative_tolerance * abs(claimed_value)


def get_replicate_kind(criterion: Criterion) -> str:
    """Return what one replicate of the claim's metric is: "round" or "seed"."""
    return "round" if METRICS[criterion.metric].measure == "throughput" else "seed"


def estimate_required_replicates(
    criterion: Criterion, claimed_value: float | None, ratio: Estimate
) -> int | None:
    """Return the replicate count that decides the claim with 80% power.

    The power analysis takes the mean and variance of `ratio` as the true values. The result is None
    if `MAX_REPLICATES` are not enough.
    """
    for count in range(max(2, ratio.replicate_count), MAX_REPLICATES + 1):
        predicted = ratio.predict_for_replicates(count)
        if decide_verdict(criterion, claimed_value, predicted) != "inconclusive":
            return count
    return None


def plan_replicate_count(pilot: ClaimResult) -> int:
    """Return the largest count that a case of `pilot` needs, or 0 if none has a ratio.

    Only the two largest scales count, because the others do not affect the verdict.
    """
    counts = [
        estimate_required_replicates(pilot.criterion, result.case.claimed_value, result.ratio)
        or MAX_REPLICATES
        for rung in (*pilot.lower_rungs[-1:], pilot)
        for result in rung.case_results
        if result.ratio
    ]
    return max(counts, default=0)


def get_claim_limits(criterion: Criterion, claimed_value: float | None) -> tuple[float, float]:
    """Return the range that satisfies the claim: in its unit, or as ratios for "better"."""
    if criterion.kind == "better" or claimed_value is None:
        if METRICS[criterion.metric].higher_is_better:
            return 1 + _ROUNDING_TOLERANCE, math.inf
        return -math.inf, 1 - _ROUNDING_TOLERANCE
    tolerance = get_tolerance(criterion, claimed_value) + _ROUNDING_TOLERANCE
    return (
        -math.inf if criterion.kind == "at_most" else claimed_value - tolerance,
        math.inf if criterion.kind == "at_least" else claimed_value + tolerance,
    )


def _compute_margin(criterion: Criterion, claimed_value: float | None, ratio: Estimate) -> float:
    """Return the distance from the value to the nearer limit; negative if it is outside."""
    lower_limit, upper_limit = get_claim_limits(criterion, claimed_value)
    value = (
        ratio.value if criterion.kind == "better" else convert_to_claim_unit(criterion, ratio.value)
    )
    return min(value - lower_limit, upper_limit - value)


def _evaluate_case(criterion: Criterion, case: ClaimCase) -> CaseResult:
    if METRICS[criterion.metric].is_timed:
        for cell in (case.cell, case.baseline):
            if cell.required_hardware and not cell.blocking_failure:
                return CaseResult(case, "not measured", note=f"It needs {cell.required_hardware}.")
    ratio = _compute_case_value(criterion, case)
    unfinished = _describe_missing_replicates(criterion, case, ratio)
    if isinstance(ratio, MissingValue):
        verdict = _decide_diverged_verdict(criterion, case) if ratio.diverged else "not measured"
        if verdict == "refuted" and unfinished:
            return CaseResult(case, "inconclusive", note=unfinished, is_partial=True)
        note = f"{ratio.reason.rstrip('.')}."
        return CaseResult(case, verdict, note=note, is_partial=bool(unfinished))
    if unfinished:
        return CaseResult(case, "inconclusive", ratio, unfinished, is_partial=True)
    verdict = decide_verdict(criterion, case.claimed_value, ratio)
    note = _explain_verdict(criterion, case.claimed_value, ratio, verdict)
    return CaseResult(case, verdict, ratio, note)


def _compute_case_value(criterion: Criterion, case: ClaimCase) -> MetricValue:
    """Return the cell's ratio to its baseline, or its size in GB if that is the unit."""
    if criterion.unit != "GB":
        return estimate_metric_ratio(case.cell, case.baseline, criterion.metric)
    size = estimate_metric(case.cell, criterion.metric)
    return size if isinstance(size, MissingValue) else size / Estimate(1e9)


def _describe_missing_replicates(criterion: Criterion, case: ClaimCase, ratio: MetricValue) -> str:
    """Return which planned replicates are missing, or "".

    A verdict is taken once, at the planned count. Testing earlier would inflate the error rate.
    """
    for cell in (case.baseline, case.cell):
        if description := describe_incomplete_replicates(cell, criterion.metric, case.baseline):
            return f"{cell.label}: {description}."
    if METRICS[criterion.metric].is_timed and isinstance(ratio, Estimate):
        planned = min(case.cell.round_count, case.baseline.round_count)
        time_ratio = estimate_metric_ratio(case.cell, case.baseline, "step_s")
        if isinstance(time_ratio, Estimate) and time_ratio.replicate_count < planned:
            return f"{time_ratio.replicate_count} of {planned} rounds were interleaved."
    return ""


def _decide_diverged_verdict(criterion: Criterion, case: ClaimCase) -> Verdict:
    """Treat divergence on every seed as an infinite ratio, provided the baseline trains."""
    if not METRICS[criterion.metric].needs_training:
        return "not measured"
    all_diverged = len(case.cell.seeds) == len(case.cell.get_diverged_seeds("convergence")) > 1
    if all_diverged and isinstance(estimate_metric(case.baseline, "val_loss"), Estimate):
        verdict = decide_verdict(criterion, case.claimed_value, Estimate(math.inf))
        return "refuted" if verdict == "refuted" else "inconclusive"
    return "inconclusive"


def _explain_verdict(
    criterion: Criterion, claimed_value: float | None, ratio: Estimate, verdict: Verdict
) -> str:
    if ratio.open_above:
        return "Not every seed reached the target, so the value is only a bound."
    if ratio.open_below:
        return "The shortest run already reached the target, so the value is only a bound."
    if verdict == "refuted" and not ratio.standard_error and criterion.kind != "better":
        excess = -_compute_margin(criterion, claimed_value, ratio)
        if excess < _MIN_DISPLAYED_DIFFERENCE:
            return f"The exact value misses its limit by {excess:.3g}."
    return _suggest_replicates(criterion, claimed_value, ratio) if verdict == "inconclusive" else ""


def _suggest_replicates(criterion: Criterion, claimed_value: float | None, ratio: Estimate) -> str:
    replicate = get_replicate_kind(criterion)
    if ratio.standard_error is None:
        return f"One {replicate} gives no confidence interval. Run at least 3."
    required = estimate_required_replicates(criterion, claimed_value, ratio)
    if required is None:
        max_count = max(MAX_REPLICATES, ratio.replicate_count)
        return f"Too noisy, or too close to its limit, for {max_count} {replicate}s to decide."
    additional = required - ratio.replicate_count
    return f"About {required} {replicate}s ({additional} more) would decide it. Rerun with --pilot."
