"""Generates docs/verdicts.md and the README's summary of it."""

from collections.abc import Iterable
from typing import Final

from nexus_bench.analysis.claims import MIN_SCALES, ClaimResult, Verdict
from nexus_bench.analysis.study import Study
from nexus_bench.analysis.table import CsvRow
from nexus_bench.report.exporters.markup import render_markdown_table
from nexus_bench.report.formatting import format_list, get_metric_title
from nexus_bench.report.sections.claim_evidence import describe_scales
from nexus_bench.report.sections.claims import (
    OWN_CLAIMS_TITLE,
    build_claim_row,
    get_claim_anchor,
    group_claims_by_verdict,
    split_claims_by_origin,
)
from nexus_bench.report.sections.documented_table import TABLE_LEGEND, build_documented_table
from nexus_bench.text import format_count
from publish.archive import Archive
from publish.markdown import NOTICE, join_blocks, render_notes, render_table, wrap_paragraph

FIGURE_PATH: Final = "reports/verdicts.svg"
_NOTE_TITLES: Final[dict[Verdict, str]] = {"refuted": "Reasons", "not measured": "Requirements"}


def render_page(archive: Archive) -> str:
    documented, own = split_claims_by_origin(archive.claim_results)
    studies = _get_source_studies(archive)
    sources = (
        f"[{name}](../reports/{name}/report.md) (`{study.manifests[0].command}`)"
        for name, study in studies.items()
    )
    parts = [
        "# Verdicts",
        NOTICE,
        wrap_paragraph(f"""{_format_verdict_counts(documented)} A claim is confirmed if the entire
            95% confidence interval of its measured value lies in the required range, and refuted if
            it lies entirely outside. The tolerances were fixed before any measurement, and [some
            rules were changed afterwards](claims.md#when-each-rule-was-fixed). A loss claim needs
            {MIN_SCALES} scales and has the verdict of the largest. A verdict holds only at the
            stated scale, so test a claim on your own model before you rely on it."""),
        f"![Each claim's measured value and its required range](../{FIGURE_PATH})",
        wrap_paragraph(f"""A value is *measured* in real runs, *emulated* if tensors are rounded to
            a low-precision format but the matmuls run in a higher one, or
            [*estimated*](estimates.md) on fake tensors. If a claim has several cases, the weakest
            is shown, and its ID links to all of them. The verdicts come from the reports
            {format_list(sources, 10)}, on {format_hardware(*studies.values())}."""),
    ]
    for verdict, claims in group_claims_by_verdict(documented).items():
        notes_title = _NOTE_TITLES.get(verdict, "Notes")
        parts.append(_render_section(verdict.capitalize(), notes_title, claims, archive))
    parts.append(_render_section(OWN_CLAIMS_TITLE, "Notes", own, archive) if own else "")
    return join_blocks(*parts) + "\n"


def render_headline(archive: Archive) -> str:
    linked = {claim_id: claim.link_from("reports") for claim_id, claim in archive.claims.items()}
    documented, _ = split_claims_by_origin(archive.claim_results)
    return join_blocks(
        render_markdown_table(build_documented_table(linked)),
        wrap_paragraph(f"""{TABLE_LEGEND} The runs used
            {format_hardware(*_get_source_studies(archive).values())}."""),
        wrap_paragraph(f"""{_format_verdict_counts(documented)} [Verdicts](docs/verdicts.md) plots
            and lists every claim with its scale, and gives the reason for each refutation."""),
    )


def format_hardware(*studies: Study) -> str:
    """Describe the hardware that ran. An estimate's record names its target GPU instead."""
    records = (record for study in studies for cell in study.cells for record in cell.results)
    provenances = (record.provenance for record in records if record.basis != "estimated")
    machines = dict.fromkeys(
        f"{provenance.hardware} ({format_count(provenance.cores, 'core')})"
        for provenance in provenances
    )
    return format_list(machines) or "fake tensors"


def _get_source_studies(archive: Archive) -> dict[str, Study]:
    return {claim.report: archive.studies[claim.report] for claim in archive.claims.values()}


def _format_verdict_counts(claims: list[ClaimResult]) -> str:
    counts = [
        f"{len(group)} {verdict}" for verdict, group in group_claims_by_verdict(claims).items()
    ]
    return f"Of {format_count(len(claims), 'documented claim')}: **{format_list(counts, 5)}**."


def _render_section(
    title: str, notes_title: str, claims: Iterable[ClaimResult], archive: Archive
) -> str:
    rows, notes = [], []
    for claim in claims:
        claim_id = claim.criterion.id
        published = archive.claims[claim_id]
        fields = build_claim_row(claim, archive.studies[published.report])
        url = f"{published.link_from('../reports').report_url}#{get_claim_anchor(claim_id)}"
        rows.append(_build_row(claim, fields, url))
        note = archive.reasons.get(claim_id, "") if claim.verdict == "refuted" else fields["note"]
        # The row already states the scales.
        notes.append((f"`{claim_id}`", " ".join(note.removeprefix(describe_scales(claim)).split())))
    return join_blocks(f"## {title}", render_table(rows), render_notes(notes_title, notes))


def _build_row(claim: ClaimResult, fields: CsvRow, url: str) -> dict[str, str]:
    row = {"Claim": f"{fields['documented']}\n[`{fields['claim']}`]({url})"}
    if claim.criterion.origin == "nexus":
        row["Verdict"] = claim.verdict
    if fields["measured"]:
        metric = get_metric_title(claim.criterion.metric, [claim.weakest_result.case.cell])
        row["Result"] = f"{metric}: {fields['measured']}\n{fields['compared']}"
        row["Required"] = fields["needed"]
        row["Basis and scale"] = f"*{fields['basis']}*: {fields['scale']}\n{describe_scales(claim)}"
    return row
