"""Builds the claim tables, grouped by verdict, and the rows of claims.csv."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Final
from urllib.parse import quote

from nexus_bench.analysis.claims import (
    VERDICTS_WEAKEST_FIRST,
    CaseResult,
    ClaimResult,
    Verdict,
    convert_interval_to_claim_unit,
    convert_to_claim_unit,
    get_replicate_kind,
)
from nexus_bench.analysis.study import Study
from nexus_bench.analysis.table import CsvRow
from nexus_bench.records.criteria import Criterion
from nexus_bench.records.metrics import METRICS
from nexus_bench.report.cell_names import (
    describe_scale,
    describe_shared_settings,
    get_contrasting_names,
    has_short_label,
)
from nexus_bench.report.document import Column, Line, Table, TableEntry, Tone, build_entry
from nexus_bench.report.formatting import format_with_interval, get_metric_title
from nexus_bench.report.sections.claim_evidence import (
    describe_rung,
    describe_scales,
    format_claim_value,
    format_paired_values,
    format_required_range,
    format_secondary_metric,
    format_short_value,
)
from nexus_bench.report.sections.provenance import get_script_link
from nexus_bench.report.sections.results import get_row_link
from nexus_bench.text import format_count

CLAIM_COLUMNS: Final = [
    *("claim", "documented", "value", "low", "high", "verdict", "basis", "scale"),
    *("metric", "unit", "cell", "baseline", "note", "scale_count", "origin"),
]
OWN_CLAIMS_TITLE: Final = "Claims that Nexus makes about itself"
# In display order.
VERDICT_TONES: Final[dict[Verdict, Tone]] = {
    "refuted": "bad",
    "scale-dependent": "warning",
    "inconclusive": "warning",
    "confirmed": "good",
    "not measured": "muted",
}


def group_claims_by_verdict(claims: Iterable[ClaimResult]) -> dict[Verdict, list[ClaimResult]]:
    groups: dict[Verdict, list[ClaimResult]] = {verdict: [] for verdict in VERDICT_TONES}
    for claim in claims:
        groups[claim.verdict].append(claim)
    return {verdict: claims for verdict, claims in groups.items() if claims}


def split_claims_by_origin(
    claims: Collection[ClaimResult],
) -> tuple[list[ClaimResult], list[ClaimResult]]:
    """Return the documented claims, which reports count, and Nexus's own, which they do not."""
    return (
        [claim for claim in claims if claim.criterion.origin == "documented"],
        [claim for claim in claims if claim.criterion.origin == "nexus"],
    )


def get_claim_anchor(claim_id: str) -> str:
    """Return the ID of a claim's row in a report."""
    return f"claim-{quote(claim_id, safe='')}"


def describe_verdict_rules(study: Study) -> str:
    """Return the introduction of the claims section."""
    text = (
        "A claim is confirmed if its whole 95% confidence interval lies in the required range, "
        "which is the claimed value plus its tolerance, and refuted if the whole interval lies "
        "outside. Byte counts are exact. Both values use only the seeds or rounds that the two "
        "cells share. A verdict holds at the stated scale"
    )
    hardware = _get_default_hardware(study)
    text += f", measured on {hardware} unless stated otherwise." if hardware else "."
    if any(claim.lower_rungs for claim in study.claims):
        text += (
            " A claim that ran at several scales has the verdict of the largest. It is "
            "scale-dependent if one of the two largest confirms it and the other refutes it."
        )
    return text


def build_claim_tables(study: Study) -> list[Table]:
    """Return one table for each verdict, with one row for each case of a claim at each scale."""
    columns = [Column("Claim", "name"), Column("Measured"), Column("Required"), Column("Compared")]
    documented, own = split_claims_by_origin(study.current_claims)
    groups = {
        f"{verdict.capitalize()}: {len(claims)}": claims
        for verdict, claims in group_claims_by_verdict(documented).items()
    }
    groups[OWN_CLAIMS_TITLE] = own
    groups["Superseded"] = [c for c in study.claims if c.criterion.id in study.external_claims]
    return [
        Table(columns, [row for c in claims for row in _iter_case_rows(c, study)], title=title)
        for title, claims in groups.items()
        if claims
    ]


def build_claim_summaries(study: Study) -> list[Table]:
    """Return short tables for the terminal, with refuted claims last so they stay visible."""
    documented, own = split_claims_by_origin(study.claims)
    return [
        Table(
            [Column(verdict.capitalize(), "word"), Column(heading)],
            [_build_summary_row(claim) for claim in groups[verdict]],
        )
        for heading, groups in (
            (OWN_CLAIMS_TITLE, group_claims_by_verdict(own)),
            ("", group_claims_by_verdict(documented)),
        )
        for verdict in reversed(VERDICTS_WEAKEST_FIRST)
        if verdict in groups
    ]


def iter_claim_rows(study: Study) -> Iterator[CsvRow]:
    return (build_claim_row(claim, study) for claim in study.claims)


def build_claim_row(claim: ClaimResult, study: Study) -> CsvRow:
    """Return the claim's `CLAIM_COLUMNS`, plus the texts "measured", "needed" and "compared"."""
    criterion, result = claim.criterion, claim.weakest_result
    claimed_value, ratio = result.case.claimed_value, result.ratio
    interval = convert_interval_to_claim_unit(criterion, ratio) if ratio else None
    low, high = interval or (None, None)
    measured = format_claim_value(criterion, claimed_value, ratio) if ratio else Line("")
    return {
        "claim": criterion.id,
        "documented": criterion.documented or _describe_criterion(claim),
        "value": convert_to_claim_unit(criterion, ratio.value) if ratio else None,
        "low": low,
        "high": high,
        "verdict": claim.verdict,
        "basis": result.basis,
        "scale": ", ".join([*_describe_case_scale(criterion, result), get_case_hardware(result)]),
        "metric": criterion.metric,
        "unit": criterion.unit,
        "cell": result.case.cell.label,
        "baseline": result.case.baseline.label,
        "note": _format_note(claim),
        "scale_count": len(claim.complete_rungs),
        "origin": criterion.origin,
        "measured": format_with_interval(measured),
        "needed": format_required_range(criterion, claimed_value)[0],
        "compared": _describe_compared_cells(result, study)[0],
    }


def _iter_case_rows(claim: ClaimResult, study: Study) -> Iterator[list[TableEntry]]:
    """Yield the deciding case first. Later rows omit the conditions that are already shown."""
    criterion = claim.criterion
    shown_lines: set[Line] = set()
    for rung in (claim, *reversed(claim.lower_rungs)):
        results = sorted(rung.case_results, key=lambda result: result is not rung.weakest_result)
        for number, result in enumerate(results, 1):
            measurements = _format_measurements(criterion, result)
            if number == 1 and (
                note := _format_note(claim) if rung is claim else _shorten_note(rung)
            ):
                measurements.append(Line(note))
            if rung is claim and number == 1:
                name = _build_name_entry(claim, study)
            else:
                scale = "" if rung is claim else f" at {describe_rung(rung, claim)}"
                case = f", case {number} of {len(results)}" if len(results) > 1 else ""
                name = build_entry(f"{criterion.id}{scale}{case}: {result.verdict}", tone="muted")
            compared, *conditions = _describe_conditions(criterion, result, study)
            new_lines = [c for c in conditions if c not in shown_lines or c.tone == "warning"]
            yield [
                name,
                TableEntry(measurements),
                build_entry(*format_required_range(criterion, result.case.claimed_value)),
                TableEntry([compared, *new_lines, *_link_evidence(result)]),
            ]
            shown_lines.update(conditions)


def _link_evidence(result: CaseResult) -> list[Line]:
    cell, baseline, _ = result.case
    links = {
        "results": get_row_link(cell),
        "baseline": get_row_link(baseline) if baseline is not cell else "",
        "code": get_script_link(cell),
    }
    return [Line(text, "muted", link=link, is_inline=True) for text, link in links.items() if link]


def _build_name_entry(claim: ClaimResult, study: Study) -> TableEntry:
    criterion = claim.criterion
    first, *lines = build_entry(*filter(None, [criterion.documented, criterion.id])).lines
    anchor = get_claim_anchor(criterion.id)
    if criterion.origin == "nexus":  # its table has no verdict in its title
        lines.append(Line(claim.verdict, VERDICT_TONES[claim.verdict]))
    if external := study.external_claims.get(criterion.id):
        text = f"Superseded by another report: {external.result.verdict}"
        lines.append(Line(text, "warning", link=f"{external.report_url}#{anchor}"))
    return TableEntry([first._replace(anchor=anchor), *lines])


def _format_measurements(criterion: Criterion, result: CaseResult) -> list[Line]:
    remarks = [format_paired_values(criterion, result)]
    remarks += filter(
        None, (format_secondary_metric(criterion, result, metric) for metric in criterion.beside)
    )
    lines = [Line(remark, "muted") for remark in remarks]
    if result.ratio is None:
        return lines
    value = format_claim_value(criterion, result.case.claimed_value, result.ratio)
    return [value._replace(tone=VERDICT_TONES[result.verdict]), *lines]


def _describe_conditions(criterion: Criterion, result: CaseResult, study: Study) -> list[Line]:
    compared, shared = _describe_compared_cells(result, study)
    scale = _describe_case_scale(criterion, result)
    basis, hardware = result.basis, get_case_hardware(result)
    is_notable = criterion.device == "gpu" or hardware != _get_default_hardware(study)
    if basis != "estimated" and is_notable:
        scale.append(hardware)
    lines = [Line(compared), *(Line(text, "muted") for text in (shared, ", ".join(scale)) if text)]
    if basis in ("emulated", "estimated"):
        lines.append(Line(basis if basis == "emulated" else f"{basis} for {hardware}", "warning"))
    return lines


def _build_summary_row(claim: ClaimResult) -> list[TableEntry]:
    criterion, result = claim.criterion, claim.weakest_result
    lines = []
    if result.ratio:
        text = format_short_value(claim)
        basis = "" if result.basis == "measured" else f" ({result.basis})"
        limit = format_required_range(criterion, result.case.claimed_value)[0]
        title = get_metric_title(criterion.metric, [result.case.cell])
        device = f" on {get_case_hardware(result)}" if criterion.device == "gpu" else ""
        lines.append(Line(f"{title} {text}{basis}{device}, required {limit}"))
    lines += [Line(note, "muted")] if (note := _format_note(claim)) else []
    return [build_entry(criterion.id, tone=VERDICT_TONES[claim.verdict]), TableEntry(lines)]


def _describe_criterion(claim: ClaimResult) -> str:
    criterion, (cell, _, claimed_value) = claim.criterion, claim.weakest_result.case
    required = format_required_range(criterion, claimed_value)[0]
    return f"{get_metric_title(criterion.metric, [cell])}: {required}"


def _describe_compared_cells(result: CaseResult, study: Study) -> tuple[str, str]:
    """Name the two cells, and the settings that they share with each other but not the matrix."""
    cell, baseline, _ = result.case
    shared = describe_shared_settings(cell, baseline, study.first_baseline)
    if cell is baseline:
        return (cell.entry.for_claim and shared) or cell.label, ""
    has_labels = has_short_label(cell) and has_short_label(baseline)
    compared = " vs ".join(get_contrasting_names(cell, baseline))
    return compared, f"both {shared}" if shared and not has_labels else ""


def _format_note(claim: ClaimResult) -> str:
    return " ".join(filter(None, [describe_scales(claim), _shorten_note(claim)]))


def _shorten_note(claim: ClaimResult) -> str:
    """Return the claim's note, with labels replaced by the short names that its row uses."""
    short_names: dict[str, str] = {}
    for cell, baseline, _ in (result.case for result in claim.case_results):
        short_names |= zip(
            (cell.label, baseline.label), get_contrasting_names(cell, baseline), strict=True
        )
    # A one-part label is already short, and could match an ordinary word of the note.
    labels = sorted((label for label in short_names if " / " in label), key=len, reverse=True)
    if not labels:
        return claim.note
    return re.sub("|".join(map(re.escape, labels)), lambda match: short_names[match[0]], claim.note)


def _describe_case_scale(criterion: Criterion, result: CaseResult) -> list[str]:
    cell, spec = result.case.cell, METRICS[criterion.metric]
    parts = describe_scale(cell, is_trained=spec.needs_training)
    if result.ratio and not spec.is_exact:
        parts.append(format_count(result.ratio.replicate_count, get_replicate_kind(criterion)))
    return [*parts, format_count(cell.entry.ranks, "rank")]


def get_case_hardware(result: CaseResult) -> str:
    cell = result.case.cell
    return cell.provenance.hardware if cell.provenance else str(cell.settings.get("device"))


def _get_default_hardware(study: Study) -> str | None:
    first = study.first_baseline
    return first.provenance.hardware if first.provenance and first.basis != "estimated" else None
