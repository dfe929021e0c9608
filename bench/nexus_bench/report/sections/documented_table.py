"""Builds the documented performance table, with a verdict and a measured value in each cell."""

from collections.abc import Mapping
from functools import cache
from typing import Final

from nexus_bench.analysis.claims import MIN_SCALES, ClaimResult
from nexus_bench.analysis.study import LinkedClaim, Study
from nexus_bench.records.criteria import InputModel
from nexus_bench.report.document import Column, Line, Section, Table, TableEntry, build_entry
from nexus_bench.report.formatting import rounds_to_one
from nexus_bench.report.sections.claim_evidence import describe_rung, format_short_value
from nexus_bench.report.sections.claims import VERDICT_TONES, get_case_hardware, get_claim_anchor
from nexus_bench.spec.builtin_matrices import DOCUMENTED_TABLE
from nexus_bench.spec.yaml_parser import read_document
from nexus_bench.text import format_count

TABLE_LEGEND: Final = (
    "Each cell gives the documented value, then the verdict, which links to its evidence, and the "
    "measured value relative to the baseline. ± is the 95% confidence interval. A loss claim needs "
    f"{MIN_SCALES} scales, and has the verdict of the largest."
)
_COLUMN_TITLES: Final = ("Memory savings", "Compute overhead", "Quality impact")


class DocumentedValue(InputModel):
    documented: str
    claims: dict[str, str]  # the words that follow each claim's measured value, by its ID


class DocumentedRow(InputModel):
    technique: str
    memory: DocumentedValue
    overhead: DocumentedValue
    quality: DocumentedValue

    @property
    def values(self) -> tuple[DocumentedValue, ...]:
        return self.memory, self.overhead, self.quality


@cache
def load_documented_rows() -> list[DocumentedRow]:
    document = read_document(DOCUMENTED_TABLE, DOCUMENTED_TABLE.name)
    return [DocumentedRow.model_validate(row) for row in document.to_python()]


def build_documented_section(study: Study) -> Section | None:
    """Return the table if `study` has a claim in each of its rows, or else None."""
    claims = {claim.criterion.id: LinkedClaim(claim) for claim in study.claims}
    for row in load_documented_rows():
        if all(claims.keys().isdisjoint(value.claims) for value in row.values):
            return None
    table = build_documented_table({**claims, **study.external_claims})
    return Section("Documented and measured", TABLE_LEGEND, tables=[table])


def build_documented_table(claims: Mapping[str, LinkedClaim]) -> Table:
    """Return the table for `claims`, which are keyed by ID."""
    return Table(
        [Column("Technique", "name"), *map(Column, _COLUMN_TITLES)],
        [
            [build_entry(row.technique), *(_build_cell(value, claims) for value in row.values)]
            for row in load_documented_rows()
        ],
    )


def _build_cell(value: DocumentedValue, claims: Mapping[str, LinkedClaim]) -> TableEntry:
    present = [claim_id for claim_id in value.claims if claim_id in claims]
    if not present:
        reason = f"{', '.join(value.claims)} did not run"
        return TableEntry([Line(value.documented), Line(f"not measured: {reason}", "muted")])
    lines = [Line(value.documented)]
    conditions: list[str] = []
    for claim_id in present:
        claim, report_url = claims[claim_id]
        link = f"{report_url}#{get_claim_anchor(claim_id)}"
        lines.append(Line(claim.verdict, VERDICT_TONES[claim.verdict], link=link, is_inline=True))
        if text := _format_measurement(claim, value.claims[claim_id]):
            lines.append(Line(text if claim_id == present[-1] else f"{text};", is_inline=True))
        conditions += _list_conditions(claim)
    if conditions:
        lines.append(Line(", ".join(dict.fromkeys(conditions)), "muted"))
    return TableEntry(lines)


def _format_measurement(claim: ClaimResult, description: str) -> str:
    if claim.verdict == "scale-dependent":
        larger, smaller = (
            f"{rung.verdict} at {describe_rung(rung, claim)}: "
            + (_format_measurement(rung, description) or "diverged")
            for rung in reversed(claim.complete_rungs[-2:])
        )
        return f"({larger}; {smaller})"
    if not (text := format_short_value(claim)):
        return ""
    ratio = claim.weakest_result.ratio
    is_unchanged = ratio and not ratio.standard_error and rounds_to_one(ratio)
    text = f"{'the same' if is_unchanged else text} {description}"
    return f"(on a CPU: {text})" if claim.verdict == "not measured" else text


def _list_conditions(claim: ClaimResult) -> list[str]:
    """Return what limits the verdict: the missing hardware, or its basis, device and scale."""
    criterion, result = claim.criterion, claim.weakest_result
    if claim.verdict == "not measured":
        cell = result.case.cell
        if criterion.device != "gpu":
            return []
        if cell.entry.ranks > 1:
            return [f"needs {cell.entry.ranks} GPUs"]
        is_native = cell.settings.get("precision") in ("fp32", "tf32", "bf16", "fp16")
        return ["needs a GPU" if is_native else f"needs a GPU with {cell.settings['precision']}"]
    conditions = [str(result.basis)] if result.basis in ("emulated", "estimated") else []
    if (rank_count := result.case.cell.entry.ranks) > 1:
        conditions.append(f"{rank_count} ranks")
    if criterion.get_measures() & {"throughput"}:
        conditions.append(f"on {get_case_hardware(result)}")
    if criterion.is_about_loss and claim.is_complete:
        count = format_count(len(claim.complete_rungs), "scale")
        scale = describe_rung(claim, claim)
        conditions.append(
            f"only {count}: {scale}" if claim.has_too_few_scales else f"{count}, up to {scale}"
        )
    return conditions
