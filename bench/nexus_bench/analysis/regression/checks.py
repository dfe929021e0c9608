"""Builds the gate's checks of statuses, exact counts, losses, step times and claims."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import median
from typing import Final

from nexus_bench.analysis.cell import CellResults
from nexus_bench.analysis.claims import ClaimCase, ClaimResult, evaluate_claim
from nexus_bench.analysis.comparability import find_loss_mismatch
from nexus_bench.analysis.contention import (
    ROUNDS_PER_TOLERATED_OUTLIER,
    describe_contention,
    describe_cpu_contention,
    find_disturbed_rounds,
)
from nexus_bench.analysis.drift_correction import (
    RoundTimes,
    get_times_on_machines,
    select_gate_times,
)
from nexus_bench.analysis.intervals import Estimate, estimate_ratio, pair_by_key
from nexus_bench.analysis.metrics import get_exact_count
from nexus_bench.analysis.multiple_testing import (
    MIN_ROUNDS_FOR_OUTLIERS,
    compute_geometric_mean,
    split_significance_level,
)
from nexus_bench.analysis.paired_times import compute_lockstep_ratios, pair_step_times
from nexus_bench.analysis.regression.cell_matching import describe_changed_settings, match_cells
from nexus_bench.analysis.regression.hypothesis_tests import (
    decide_loss,
    decide_time,
    format_percent,
)
from nexus_bench.analysis.regression.result import (
    ALL_CELLS,
    COLLECTIVE_CALLS,
    STATUS,
    VERDICT,
    WHOLE_CELL,
    GateCheck,
    GateResult,
    UngatedItem,
)
from nexus_bench.analysis.study import Study
from nexus_bench.analysis.table import RESULT_COLUMNS
from nexus_bench.records.metrics import METRICS

_GATED_COUNTS: Final = [
    name for name in RESULT_COLUMNS if name in METRICS and METRICS[name].is_gated
]
_DIFFERENT_MACHINES: Final = "the machines differ; use run --against, or do not measure throughput"
_NOT_TIMED: Final = "NEW is not timed, and the machines differ or BASE has one round"


_Outcomes = Iterator[GateCheck | UngatedItem]


def compare_studies(base: Study, new: Study) -> GateResult:
    """Run every check of `new` against `base`."""
    # The thresholds come from BASE, so that a change cannot loosen its own gate.
    thresholds = base.manifests[0].gate
    matched = match_cells(base.cells, new.cells)
    cell_pairs = {cell: match for cell, match in matched.items() if cell.results}
    outcomes = [
        *_check_statuses(base, new, matched),
        *(
            outcome
            for pair in cell_pairs.items()
            for outcome in _check_counts(*pair, thresholds.bytes)
        ),
        *_check_losses(cell_pairs, thresholds.loss),
        *_check_step_times(cell_pairs, new.machines, thresholds.time),
        *_check_claims(base, new, matched),
    ]
    checks = [outcome for outcome in outcomes if isinstance(outcome, GateCheck)]
    ungated = [outcome for outcome in outcomes if isinstance(outcome, UngatedItem)]
    return GateResult(base, new, thresholds, cell_pairs, checks, ungated)


def _check_statuses(base: Study, new: Study, matched: dict[CellResults, CellResults]) -> _Outcomes:
    matched_new = set(matched.values())
    added_cells = {cell.label: cell for cell in new.cells if cell not in matched_new}
    for cell in base.cells:
        if not cell.results:
            cause = "".join(f" ({status}: {reason})" for status, reason, _ in cell.failures[:1])
            yield UngatedItem(cell.label, WHOLE_CELL, f"it did not run in BASE{cause}")
        elif cell in matched:
            yield GateCheck(cell.label, STATUS, _describe_new_failure(cell, matched[cell]))
        else:
            failure = "missing from NEW"
            if cell.label in added_cells:
                changes = ", ".join(describe_changed_settings(cell, added_cells[cell.label]))
                failure += f", where the cell of this name has {changes}"
            yield GateCheck(cell.label, STATUS, failure)
    for label in added_cells:
        yield UngatedItem(label, WHOLE_CELL, "it is not in BASE")


def _describe_new_failure(base: CellResults, new: CellResults) -> str:
    known = {(failure.run_key, failure.status) for failure in base.failures}
    new_failures = (
        failure for failure in new.failures if (failure.run_key, failure.status) not in known
    )
    return next((f"{failure.status} in NEW: {failure.reason}" for failure in new_failures), "")


def _fail_missing_value(
    base: CellResults, new: CellResults, subject: str, reason: str = "NEW has no value"
) -> _Outcomes:
    """Fail a metric that only BASE has, so that a change cannot disable its own check."""
    if not _describe_new_failure(base, new):  # the status check already reports the cause
        yield GateCheck(base.label, subject, f"measured in BASE, but {reason}")


def _mark_only_in_new(base: CellResults, subject: str) -> UngatedItem:
    return UngatedItem(base.label, subject, "only NEW has a value")


def collect_gated_counts(cell: CellResults) -> dict[str, float | None]:
    """Return each exact count that the gate checks, or None where it was not measured."""
    counts: dict[str, float | None] = {name: get_exact_count(cell, name) for name in _GATED_COUNTS}
    # An extra all-reduce of a scalar adds almost no bytes, but costs a full network latency.
    return counts | {COLLECTIVE_CALLS: _count_collective_calls(cell)}


def _check_counts(base: CellResults, new: CellResults, threshold: float) -> _Outcomes:
    new_counts = collect_gated_counts(new)
    for subject, before in collect_gated_counts(base).items():
        after = new_counts[subject]
        if before is not None and after is not None:
            has_regressed = after - before > before * threshold
            failure = f"above the threshold of {format_percent(threshold)}" if has_regressed else ""
            ratio = Estimate(after / before) if before else None
            yield GateCheck(base.label, subject, failure, Estimate(before), Estimate(after), ratio)
        elif before is not None:
            yield from _fail_missing_value(base, new, subject)
        elif after is not None:
            yield _mark_only_in_new(base, subject)


def _count_collective_calls(cell: CellResults) -> float | None:
    if cell.communication is None:
        return None
    return sum(traffic.calls for traffic in cell.communication.by_collective.values())


def _check_losses(cell_pairs: dict[CellResults, CellResults], threshold: float) -> _Outcomes:
    comparable = []
    for base, new in cell_pairs.items():
        if "time_to_target" in {run_key.measure for run_key in base.runs}:
            yield UngatedItem(base.label, "seconds_to_target", "it follows from loss and step time")
        if not base.losses:
            if new.losses:
                yield _mark_only_in_new(base, "val_loss")
            elif base.training_runs:
                yield UngatedItem(base.label, "val_loss", "every seed diverged in BASE")
        elif not new.losses:
            yield from _fail_missing_value(base, new, "val_loss")
        elif mismatch := find_loss_mismatch(base, new):
            yield GateCheck(base.label, "val_loss", undecided=mismatch)
        else:
            comparable.append((base, new))
    for base, new in comparable:
        ratio = estimate_ratio(new.losses, base.losses)
        if not pair_by_key(new.losses, base.losses) and ratio.standard_error is None:
            yield from _fail_missing_value(base, new, "val_loss", "NEW shares no seed with it")
            continue
        before, after = (Estimate.from_samples(cell.losses.values()) for cell in (base, new))
        check = GateCheck(base.label, "val_loss", "", before, after, ratio)
        check = decide_loss(check, base.losses, new.losses, threshold, len(comparable))
        if len(new.seeds) < len(base.seeds):
            check = _withhold_pass(check, "NEW has fewer seeds than BASE")
        yield check


def _check_step_times(
    cell_pairs: dict[CellResults, CellResults], new_machines: set[str], threshold: float
) -> _Outcomes:
    tests = []
    for base, new in cell_pairs.items():
        if not base.timings:
            if new.timings:
                yield _mark_only_in_new(base, "step_s")
            continue
        if not new.timings:
            if len(get_times_on_machines(base, new_machines)) > 1:
                yield from _fail_missing_value(base, new, "step_s")
            else:
                yield UngatedItem(base.label, "step_s", _NOT_TIMED)
            continue
        before, after = select_gate_times(base, new) or (RoundTimes(), RoundTimes())
        if not before:
            yield GateCheck(base.label, "step_s", undecided=_DIFFERENT_MACHINES)
        elif before == after:  # a result directory against a copy of itself
            yield _build_time_check(base, new, before, after)
        elif len(before) < 2:
            yield GateCheck(
                base.label, "step_s", undecided="one round gives no confidence interval"
            )
        elif len(after) < min(len(before), MIN_ROUNDS_FOR_OUTLIERS):
            yield from _fail_missing_value(
                base, new, "step_s", "NEW's fewer rounds would weaken the test"
            )
        elif contention := _find_cpu_contention(base, before) or _find_cpu_contention(new, after):
            yield replace(_build_time_check(base, new, before, after), undecided=contention)
        else:
            tests.append(
                (_build_time_check(base, new, before, after), _find_slow_rounds(base, new, after))
            )
    cell_alpha, mean_alpha = split_significance_level(len(tests))
    for check, slow_rounds in tests:
        yield _withhold_pass(decide_time(check, threshold, cell_alpha), slow_rounds)
    if mean_alpha:
        mean = compute_geometric_mean([check.ratio for check, _ in tests if check.ratio])
        yield decide_time(GateCheck(ALL_CELLS, "step_s", ratio=mean), threshold, mean_alpha)


def _find_cpu_contention(cell: CellResults, times: RoundTimes) -> str:
    """Describe CPU contention, which biases the ratio and leaves the check undecided."""
    return describe_cpu_contention([cell.timings[round_key] for round_key in times])


def _find_slow_rounds(base: CellResults, new: CellResults, times: RoundTimes) -> str:
    """Describe repeated slow rounds, which may be a regression that winsorizing would hide."""
    timings = {round_key: new.timings[round_key] for round_key in times}
    if ratios := compute_lockstep_ratios(base.timings, timings):
        # A round that was as slow in BASE is not NEW's regression.
        base_s = median(base.step_times[round_key] for round_key in ratios)
        timings |= {
            round_key: timings[round_key].model_copy(update={"step_s": base_s * ratio})
            for round_key, ratio in ratios.items()
        }
    if len(find_disturbed_rounds(timings)) <= len(timings) // ROUNDS_PER_TOLERATED_OUTLIER:
        return ""
    return describe_contention(timings.values())


def _withhold_pass(check: GateCheck, reason: str) -> GateCheck:
    """Make `check` undecided if there is a `reason`, unless it has failed."""
    return replace(check, undecided=reason) if reason and not check.failure else check


def _build_time_check(
    base: CellResults, new: CellResults, before: RoundTimes, after: RoundTimes
) -> GateCheck:
    if len(interleaved := [round_key for round_key in before if round_key in after]) > 1:
        before, after = ({key: side[key] for key in interleaved} for side in (before, after))
    before, after = pair_step_times(
        {key: base.timings[key] for key in before}, {key: new.timings[key] for key in after}
    )
    estimates = Estimate.from_samples(before.values()), Estimate.from_samples(after.values())
    return GateCheck(base.label, "step_s", "", *estimates, estimate_ratio(after, before))


def _check_claims(base: Study, new: Study, matched: dict[CellResults, CellResults]) -> _Outcomes:
    new_claims = {claim.criterion.id: claim for claim in new.claims}
    machines_differ = not base.machines & new.machines
    for claim in base.claims:
        name = claim.criterion.id
        if claim.verdict != "confirmed":
            yield UngatedItem(name, VERDICT, f"it was {claim.verdict} in BASE")
            continue
        if name not in new_claims:
            yield GateCheck(name, VERDICT, "confirmed in BASE, and missing from NEW")
            continue
        result = (_evaluate_on_new_cells(claim, matched) or new_claims[name]).weakest_result
        change = f"confirmed in BASE, and {result.verdict} in NEW"
        has_no_interval = result.ratio is None or result.ratio.standard_error is None
        if result.verdict == "confirmed":
            yield GateCheck(name, VERDICT)
        elif result.verdict == "refuted":
            yield GateCheck(name, VERDICT, change)
        elif has_no_interval and not (machines_differ and METRICS[claim.criterion.metric].is_timed):
            yield GateCheck(name, VERDICT, f"{change}. {result.note}")
        else:
            yield GateCheck(name, VERDICT, undecided=f"{change}. {result.note}")


def _evaluate_on_new_cells(
    claim: ClaimResult, matched: dict[CellResults, CellResults]
) -> ClaimResult | None:
    """Evaluate BASE's `claim` on NEW's cells, so that editing the claim cannot make it pass."""
    cases = [result.case for result in claim.case_results]
    if not all(case.cell in matched and case.baseline in matched for case in cases):
        return None
    new_cases = [
        ClaimCase(matched[cell], matched[baseline], claimed_value)
        for cell, baseline, claimed_value in cases
    ]
    return evaluate_claim(claim.criterion, new_cases)
