"""The published pages and reports match the committed records."""

from pathlib import Path

import pytest

from nexus_bench.analysis.publishing import is_pilot
from nexus_bench.report.sections.documented_table import load_documented_rows
from nexus_bench.spec.claims import load_claim_catalog
from nexus_bench.spec.matrix import load_matrix
from publish.archive import Archive, find_private_data, render_report
from publish.pages import find_publishing_problems, render_pages
from tests.support.cli import read_csv

ROOT = Path(__file__).parents[2]
REPORTS = ROOT / "reports"
STALE = "differs from the records: run `nox -s publish`"


@pytest.fixture(scope="module")
def archive():
    return Archive.read(REPORTS)


def test_generated_pages_are_current(archive):
    for path, text in render_pages(archive, ROOT).items():
        assert (ROOT / path).read_text("utf-8") == text, f"{path} {STALE}"


def read_claims(directory):
    """Read claims.csv with a tolerance, because logarithms round differently between machines."""
    return [
        row | {key: row[key] and pytest.approx(float(row[key])) for key in ("value", "low", "high")}
        for row in read_csv(directory / "claims.csv")
    ]


def test_reports_are_current(archive, tmp_path, monkeypatch):
    for exporter in ("render_svg", "render_pdf"):  # slow, and their bytes depend on the fonts
        monkeypatch.setattr(f"nexus_bench.report.figures.registry.{exporter}", lambda drawing: b"")
    for name, study in archive.studies.items():
        if not is_pilot(name):
            committed, regenerated = REPORTS / name, tmp_path / name
            render_report(study, regenerated)
            texts = [
                (directory / "report.md").read_text("utf-8")
                for directory in (committed, regenerated)
            ]
            assert texts[0] == texts[1], f"{name} {STALE}"
            figures = [
                {f.name for f in directory.glob("figures/*")}
                for directory in (committed, regenerated)
            ]
            assert figures[0] == figures[1]
            assert not study.claims or read_claims(committed) == read_claims(regenerated)


def test_every_run_is_complete_and_every_refutation_and_miss_is_explained(archive):
    assert list(find_publishing_problems(archive)) == []


def test_reports_contain_no_private_data():
    assert list(find_private_data(REPORTS)) == []


def list_claims(matrix):
    return load_matrix(ROOT / f"experiments/{matrix}.yaml").claims


def test_claims_and_ladder_matrices_cover_claim_catalog():
    claim_ids = [claim.id for claim in [*list_claims("claims"), *list_claims("ladder")]]
    assert sorted(claim_ids) == sorted(load_claim_catalog())
    values = [value for row in load_documented_rows() for value in row.values]
    assert len(values) == 27
    assert {claim_id for value in values for claim_id in value.claims} <= set(claim_ids)


def test_gpu_matrix_covers_claims_that_need_one_gpu():
    expected = {claim.id for claim in list_claims("claims") if claim.device == "gpu"}
    covered = {claim.id for claim in list_claims("claims-gpu")}
    assert expected - covered == {"fsdp2-overhead", "zeropp-overhead"}
