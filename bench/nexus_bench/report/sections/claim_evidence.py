"""Formats the evidence for a verdict: the measured value and the range that the claim requires."""

import math
from typing import Final

from nexus_bench.analysis.claims import (
    MIN_SCALES,
    CaseResult,
    ClaimResult,
    convert_interval_to_claim_unit,
    get_claim_limits,
    get_tolerance,
)
from nexus_bench.analysis.intervals import Estimate, RelativeChange
from nexus_bench.analysis.metrics import (
    estimate_metric,
    estimate_metric_ratio,
    estimate_paired_values,
)
from nexus_bench.records.criteria import Criterion
from nexus_bench.records.metrics import METRICS, Metric
from nexus_bench.report.document import Line
from nexus_bench.report.formatting import (
    MULTIPLICATION_SIGN,
    format_estimate,
    format_list,
    format_quantity,
    format_ratio,
    format_with_interval,
    get_metric_title,
)
from nexus_bench.text import format_count

_PERCENT_UNITS: Final = ("saving", "overhead")
_LIMIT_DECIMALS: Final = 7  # drops the rounding tolerance that is added to each limit


def format_claim_value(criterion: Criterion, claimed_value: float | None, ratio: Estimate) -> Line:
    """Format `ratio` in the claim's unit. Savings are negative, so signs agree across rows."""
    limits = [round(limit, _LIMIT_DECIMALS) for limit in get_claim_limits(criterion, claimed_value)]
    if criterion.unit == "GB":
        return Line(_format_gigabytes(ratio.value))
    if criterion.metric == "same_weights":
        return Line(f"{ratio.value:.0%}")
    if isinstance(ratio, RelativeChange) or criterion.unit == "ratio":
        return format_ratio(ratio, "plain", limits)
    if criterion.unit == "factor":
        line = format_ratio(ratio.invert(), "plain", limits)
        return line._replace(text=line.text + _get_factor_suffix(criterion))
    interval = convert_interval_to_claim_unit(criterion, ratio) or ()
    is_close = any(abs(value - limit) < 0.1 for value in interval for limit in limits)
    return _format_percent_change(
        ratio, decimals=2 if is_close or criterion.metric == "val_loss" else 1
    )


def format_required_range(criterion: Criterion, claimed_value: float | None) -> list[str]:
    """Return the range that satisfies the claim, and the claimed value if it has a tolerance."""
    if criterion.kind == "better" or claimed_value is None:
        return ["an increase" if METRICS[criterion.metric].higher_is_better else "a decrease"]
    sign = -1 if criterion.unit == "saving" else 1
    lower_limit, upper_limit = sorted(
        sign * limit for limit in get_claim_limits(criterion, claimed_value)
    )
    text = f"{_format_limit(criterion, lower_limit)} to {_format_limit(criterion, upper_limit)}"
    if math.isinf(lower_limit):
        text = f"\N{LESS-THAN OR EQUAL TO} {_format_limit(criterion, upper_limit)}"
    elif math.isinf(upper_limit):
        text = f"\N{GREATER-THAN OR EQUAL TO} {_format_limit(criterion, lower_limit)}"
    if not get_tolerance(criterion, claimed_value):
        return [text]
    return [text, f"claimed: {_format_limit(criterion, sign * claimed_value)}"]


def format_paired_values(criterion: Criterion, result: CaseResult) -> str:
    """Format the values of both cells, such as "Step time: 51.0 ms vs 48.2 ms"."""
    (cell, baseline, _), metric = result.case, criterion.metric
    title = get_metric_title(metric, [cell])
    has_two_values = METRICS[metric].needs_baseline and metric != "same_weights"
    if result.ratio is None or cell is baseline or not has_two_values:
        return title
    values = estimate_paired_values(cell, baseline, metric)
    estimates = [value for value in values if isinstance(value, Estimate)]
    text = f"{title}: {' vs '.join(format_estimate(metric, side).text for side in estimates)}"
    return f"{text} ({format_ratio(result.ratio).text})" if metric in criterion.beside else text


def format_secondary_metric(criterion: Criterion, result: CaseResult, metric: Metric) -> str:
    """Format one of the metrics in `criterion.beside`, or return "" if it has no value."""
    cell, baseline, _ = result.case
    is_absolute = criterion.unit == "GB"
    value = (
        estimate_metric(cell, metric)
        if is_absolute
        else estimate_metric_ratio(cell, baseline, metric)
    )
    if result.ratio is None or metric == criterion.metric or not isinstance(value, Estimate):
        return ""
    text = (
        _format_gigabytes(value.value / 1e9)
        if is_absolute
        else format_with_interval(format_ratio(value))
    )
    return f"{get_metric_title(metric, [cell])}: {text}"


def format_short_value(claim: ClaimResult) -> str:
    """Format the deciding value with its margin, such as "+0.30% ±0.61", or return ""."""
    result = claim.weakest_result
    if result.ratio is None:
        return ""
    value = format_claim_value(claim.criterion, result.case.claimed_value, result.ratio)
    return f"{value.text} {value.margin}".rstrip()


def describe_rung(rung: ClaimResult, claim: ClaimResult) -> str:
    """Name one scale of `claim` by its tokens, and by what else distinguishes it."""
    case = rung.case_results[0].case
    keys = [other.case_results[0].case.scale_key for other in claim.rungs]
    text = f"{format_quantity('count', case.token_count)} tokens"
    if len({key[:2] for key in keys}) < len(keys):
        text += f" in batches of {format_quantity('count', case.baseline.entry.tokens_per_step)}"
    if len({key[0] for key in keys}) > 1:
        size = case.baseline.parameter_count
        model = f"{format_quantity('count', size)} parameters" if size else None
        text += f" ({model or case.baseline.settings['model']})"
    return text


def describe_scales(claim: ClaimResult) -> str:
    """Return sentences on scales that disagree, are too few or have no result, or else ""."""
    sentences = []
    if claim.verdict == "scale-dependent":
        larger, smaller = (
            f"{rung.verdict} at {describe_rung(rung, claim)}, "
            + (f"with {value}" if (value := format_short_value(rung)) else "where it diverged")
            for rung in reversed(claim.complete_rungs[-2:])
        )
        sentences.append(f"It is {larger}, and {smaller}.")
    if claim.has_too_few_scales:
        count = format_count(len(claim.complete_rungs), "scale")
        sentences.append(f"It ran at {count}, and a loss claim needs {MIN_SCALES}.")
    if claim.is_complete and claim.incomplete_rungs:
        scales = format_list(describe_rung(rung, claim) for rung in claim.incomplete_rungs)
        sentences.append(f"It has no complete result at {scales}.")
    return " ".join(sentences)


def _format_gigabytes(value: float) -> str:
    return f"{value:.4g} GB"


def _get_factor_suffix(criterion: Criterion) -> str:
    spec = METRICS[criterion.metric]
    return " as fast" if spec.is_timed and not spec.higher_is_better else " less"


def _format_limit(criterion: Criterion, value: float) -> str:
    value = round(value, _LIMIT_DECIMALS)
    if criterion.unit in _PERCENT_UNITS:
        return f"{value:+g}%" if value else "0%"
    if criterion.metric == "same_weights":
        return f"{100 * value:g}%"
    return f"{value:zg}{' GB' if criterion.unit == 'GB' else MULTIPLICATION_SIGN}"


def _format_percent_change(ratio: Estimate, decimals: int) -> Line:
    def format_change(value: float) -> str:
        percent = 100 * (value - 1)
        return f"{percent:+.{decimals}f}" if round(percent, decimals) else f"{0:.{decimals}f}"

    text = f"{format_change(ratio.value)}%"
    if ratio.open_above and ratio.open_below:
        return Line("undetermined")
    if ratio.is_bound:
        return Line(f"{'at least' if ratio.open_above else 'at most'} {text}")
    low, high = ratio.interval or (ratio.value, ratio.value)
    if format_change(low) == format_change(high):
        return Line(text)
    margin = f"±{100 * (high - ratio.value):.{decimals}f}"
    return Line(text, interval=f"{format_change(low)} to {format_change(high)}", margin=margin)
