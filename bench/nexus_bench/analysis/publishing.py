"""Applies the rules of publishing to stored claims, and selects each claim's best evidence.

An archive, such as reports/, is a directory of result directories with a reasons.yaml.
"""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Final, NamedTuple

from nexus_bench.analysis.claims import CaseResult, ClaimResult, combine_rungs, evaluate_claim
from nexus_bench.analysis.study import LinkedClaim, Study, load_study
from nexus_bench.records.criteria import Criterion
from nexus_bench.records.ownership import MANIFEST
from nexus_bench.spec.claims import load_claim_catalog

CLAIMS: Final = "claims"  # the report that opens with the documented table
LADDER: Final = "ladder"
BASELINE: Final = "baseline"  # the gate's baseline, which `nox -s baseline` regenerates
REASONS: Final = "reasons.yaml"

_CPU_NOTE: Final = "It needs a GPU. The value is a CPU's, and decides nothing."


class PublishedClaim(NamedTuple):
    result: ClaimResult
    report: str  # the directory in reports/ that holds the deciding runs

    def link_from(self, reports_url: str) -> LinkedClaim:
        """Return the result with its report's URL. `reports_url` is that of reports/."""
        return LinkedClaim(self.result, f"{reports_url}/{self.report}/report.md")


def load_report_study(directories: Sequence[Path], output_directory: Path) -> Study:
    """Load `directories` for a report. One that is in an archive gets its published verdicts."""
    archive, name = (path := directories[0].resolve()).parent, path.name
    if len(directories) > 1 or not (archive / REASONS).is_file() or name == BASELINE:
        return load_study(directories)
    studies, _ = load_archive(archive, os.path.relpath(archive, output_directory))
    return studies.get(name) or load_study(directories)


def load_archive(
    archive: Path, archive_url: str = ".."
) -> tuple[dict[str, Study], dict[str, PublishedClaim]]:
    """Return the studies of `archive` by directory name, and its merged claims by ID.

    Args:
        archive: The directory that holds the result directories.
        archive_url: Its URL relative to the report, for links to the other reports.
    """
    directories = sorted(path.parent for path in archive.glob(f"*/{MANIFEST}"))
    studies = {d.name: _apply_rules(load_study([d])) for d in directories if d.name != BASELINE}
    claims = _merge_claims({name: s for name, s in studies.items() if not is_pilot(name)})
    return {n: _link_external_claims(n, s, claims, archive_url) for n, s in studies.items()}, claims


def is_pilot(name: str) -> bool:
    """Return whether `name` is a pilot, which only sets seed counts and has no report."""
    return name.endswith("-pilot")


def _apply_rules(study: Study) -> Study:
    """Evaluate the stored cases by today's catalog, and only on the device that each needs."""
    claims = []
    for claim in study.claims:
        criterion = _load_catalog_criteria().get(claim.criterion.id, claim.criterion)
        cases_by_rung = ([result.case for result in rung.case_results] for rung in claim.rungs)
        rungs = (evaluate_claim(criterion, cases) for cases in cases_by_rung)
        claims.append(combine_rungs(map(_require_device, rungs)))
    return replace(study, claims=claims)


def _merge_claims(studies: Mapping[str, Study]) -> dict[str, PublishedClaim]:
    """Return the published result of each claim of `studies`, by ID."""
    candidates = defaultdict(list)
    for name in sorted(studies, key=lambda name: name != CLAIMS):  # the first wins a tie
        for claim in studies[name].claims:
            candidates[claim.criterion.id].append(PublishedClaim(claim, name))
    return {
        claim_id: _merge_ladders(results) or max(results, key=_rank_evidence)
        for claim_id, results in candidates.items()
    }


def _link_external_claims(
    name: str, study: Study, claims: Mapping[str, PublishedClaim], archive_url: str
) -> Study:
    """Return the report `name` with links to the verdicts that other reports decide."""
    loss_claims = {claim.criterion.id for claim in study.claims if claim.criterion.is_about_loss}
    external = {
        claim_id: claim.link_from(archive_url)
        for claim_id, claim in claims.items()
        if claim.report != name and (name == CLAIMS or claim_id in loss_claims)
    }
    return replace(study, external_claims=external)


@cache
def _load_catalog_criteria() -> dict[str, Criterion]:
    return {
        claim_id: Criterion.model_validate(
            {key: v for key, v in item.to_python().items() if key in Criterion.model_fields}
        )
        for claim_id, item in load_claim_catalog().items()
    }


def _require_device(rung: ClaimResult) -> ClaimResult:
    def withhold_verdict(result: CaseResult) -> CaseResult:
        if result.ratio is None or result.case.cell.settings["device"] != "cpu":
            return result
        return replace(result, verdict="not measured", note=_CPU_NOTE)

    if rung.criterion.device != "gpu":
        return rung
    return replace(rung, case_results=list(map(withhold_verdict, rung.case_results)))


def _merge_ladders(candidates: list[PublishedClaim]) -> PublishedClaim | None:
    """Join the complete rungs of all ladders, or return None if there is none.

    A run outside a ladder is left out, because its tuning need not be that of the rungs.
    """
    rungs: dict[object, PublishedClaim] = {}
    for claim, report in candidates:
        for rung in claim.complete_rungs if claim.criterion.is_about_loss else ():
            if (case := rung.case_results[0].case).baseline.entry.rung is not None:
                rungs.setdefault(case.scale_key, PublishedClaim(rung, report))
    if not rungs:
        return None
    merged = combine_rungs(rung.result for rung in rungs.values())
    return PublishedClaim(merged, rungs[merged.case_results[0].case.scale_key].report)


def _rank_evidence(candidate: PublishedClaim) -> tuple[int, ...]:
    """Prefer a verdict, which implies the required device, and then the largest scale."""
    claim, result = candidate.result, candidate.result.weakest_result
    case = result.case
    return (
        claim.verdict != "not measured",
        claim.is_complete,
        result.ratio is not None,
        case.training_size if claim.criterion.is_about_loss else case.baseline.parameter_count or 0,
    )
