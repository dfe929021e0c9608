"""Builds the findings that open a report: the recommendation, and counts of claims and runs."""

from collections import Counter

from nexus_bench.analysis.claims import MIN_SCALES
from nexus_bench.analysis.study import Study
from nexus_bench.errors import ExitCode
from nexus_bench.report.document import SummaryFinding
from nexus_bench.report.formatting import format_list
from nexus_bench.report.sections.claims import (
    OWN_CLAIMS_TITLE,
    get_claim_anchor,
    group_claims_by_verdict,
    split_claims_by_origin,
)
from nexus_bench.report.sections.memory_budget import build_budget_findings
from nexus_bench.report.sections.profile import build_bottleneck_findings
from nexus_bench.report.sections.recommendation import build_recommendation_findings
from nexus_bench.text import format_count


def build_findings(study: Study) -> list[SummaryFinding]:
    """Return the recommendation, budget result and bottleneck, and the claim and run counts."""
    findings = build_recommendation_findings(study) + build_budget_findings(study)
    findings += build_bottleneck_findings(study)
    if study.current_claims:
        claims = _summarize_claims(study)
        findings.insert(0 if claims.is_primary else len(findings), claims)
    if not findings or study.exit_code != ExitCode.DONE or any(c.failures for c in study.cells):
        findings.append(_summarize_runs(study))
    return findings


def _summarize_claims(study: Study) -> SummaryFinding:
    documented, own = split_claims_by_origin(study.current_claims)
    groups = group_claims_by_verdict(documented or own)
    answer = ", ".join(f"{len(claims)} {verdict}" for verdict, claims in groups.items())
    details = [
        f"{verdict.capitalize()}: {format_list((c.criterion.id for c in claims), max_count=24)}."
        for verdict, claims in groups.items()
        if verdict in ("refuted", "scale-dependent")
    ]
    if count := sum(claim.has_too_few_scales for claim in documented or own):
        details.append(
            f"{format_count(count, 'loss claim')} ran at fewer than {MIN_SCALES} scales."
        )
    if documented and own:
        details.append(f"Not counted: {format_count(len(own), 'claim')} of Nexus about itself.")
    if count := len(study.claims) - len(study.current_claims):
        details.append(f"Other reports supersede {count} more.")
    return SummaryFinding(
        "Claims" if documented else OWN_CLAIMS_TITLE,
        answer,
        " ".join(details),
        is_primary=study.is_about_claims,
        links={c.criterion.id: f"#{get_claim_anchor(c.criterion.id)}" for c in documented or own},
    )


def _summarize_runs(study: Study) -> SummaryFinding:
    status_counts = Counter(cell.failures[0].status for cell in study.cells if cell.failures)
    complete_count = len(study.cells) - status_counts.total()
    parts = [f"{count} {status}" for status, count in status_counts.items()]
    if failed := sum(len(search.failures) for search in study.searches):
        parts.append(f"{format_count(failed, 'tuning trial')} failed")
    answer = f"{complete_count} of {format_count(len(study.cells), 'cell')} complete"
    if not any(cell.results for cell in study.cells):
        answer = "Nothing was measured"
    has_failed = study.exit_code != ExitCode.DONE
    return SummaryFinding(
        "Runs", answer, f"{', '.join(parts)}." if parts else "", "bad" if has_failed else "plain"
    )
