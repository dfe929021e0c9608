"""The rules of publishing: the current catalog, the required device, and merged reports."""

import re
from pathlib import Path

import pytest

from nexus_bench.report.builder import build_document
from nexus_bench.report.exporters.markup import render_markdown
from publish.archive import Archive
from publish.choosing import render_optimizer_table
from publish.pages import find_publishing_problems
from publish.verdicts import render_headline, render_page
from tests.support.cli import read_csv, run_cli
from tests.support.ladder_builder import build_ladder
from tests.support.result_builder import NOT_RUN, ResultBuilder

ROOT = Path(__file__).parents[2]


def read_archive(reports, *builders):
    for builder in builders:
        builder.write()
    (reports / "reasons.yaml").write_text("")
    return Archive.read(reports)


def build_overhead(path, device, step_s, parameter_count=1000):
    builder = ResultBuilder(path)
    for label, time in (("adamw", 0.1), ("lion", step_s)):
        builder.add_cell(label, times=[time] * 5, settings={"device": device})
    builder.records = [
        r.model_copy(update={"parameters": parameter_count}) for r in builder.records
    ]
    return builder.add_claim("step_s", "at_most", {"lion": 0}, id="lion-overhead", unit="overhead")


def test_stored_claim_is_evaluated_by_the_current_catalog(tmp_path):
    builder = ResultBuilder(tmp_path / "claims").add_cell("cosine", losses=[2.0] * 3)
    builder.add_cell("wsd", losses=(1.8, 1.801, 1.799))
    builder.add_claim("val_loss", "within", {"wsd": 0}, id="wsd-quality", unit="overhead")
    assert builder.load_study().claims[0].verdict == "refuted"
    assert read_archive(tmp_path).claims["wsd-quality"].result.verdict == "confirmed"


def test_gpu_claim_has_a_cpu_verdict_only_in_a_users_own_report(tmp_path):
    cpu = build_overhead(tmp_path / "claims", "cpu", 0.15, parameter_count=10**6)
    assert cpu.load_study().claims[0].verdict == "refuted"
    headline = render_headline(read_archive(tmp_path))
    link = "reports/claims/report.md#claim-lion-overhead"
    assert f"[not measured]({link}) (on a CPU: +50.0% step time)<br>needs a GPU" in headline

    archive = read_archive(tmp_path, build_overhead(tmp_path / "gpu", "cuda", 0.1))
    assert "[**confirmed**](reports/gpu/report.md#claim-lion-overhead)" in render_headline(archive)


def test_largest_scale_is_preferred_on_the_same_device(tmp_path):
    small = build_overhead(tmp_path / "claims", "cuda", 0.15)
    large = build_overhead(tmp_path / "large", "cuda", 0.1, parameter_count=2000)
    assert read_archive(tmp_path, small, large).claims["lion-overhead"].report == "large"


def test_ladders_are_joined_and_supersede_a_single_scale(tmp_path):
    single = build_ladder(tmp_path / "claims", "refuted", is_ladder=False)
    cpu = build_ladder(tmp_path / "ladder", "refuted", "confirmed", "confirmed")
    archive = read_archive(tmp_path, single, cpu)
    assert "3 scales, up to 1.60M tokens" in render_headline(archive)
    assert "(../reports/ladder/report.md#claim-lion-quality)" in render_page(archive)
    report = render_markdown(build_document(archive.studies["claims"], [])).decode()
    assert "another report: confirmed](../ladder/report.md#claim-lion-quality)" in report
    assert "### Superseded" in report
    assert "Refuted" not in report
    lion_row = render_optimizer_table(archive).splitlines()[3]
    assert re.findall(r"([\d.]+)\u00d7", lion_row)[:3] == ["1.200", "1.0000", "1.0000"]

    gpu = build_ladder(tmp_path / "ladder-gpu", "refuted", (NOT_RUN,) * 3, first_rung=3)
    archive = read_archive(tmp_path, gpu)
    result, report = archive.claims["lion-quality"]
    assert (result.verdict, len(result.rungs), report) == ("scale-dependent", 4, "ladder-gpu")
    assert list(find_publishing_problems(archive)) == []


def test_report_command_gives_a_published_directory_its_published_verdicts(tmp_path, monkeypatch):
    monkeypatch.setattr("nexus_bench.report.exporters.files.render_figures", lambda study: [])
    reports, output_directory = tmp_path / "reports", tmp_path / "results/out"
    single = build_ladder(reports / "claims", "refuted", is_ladder=False)
    ladder = build_ladder(reports / "ladder", "confirmed", "confirmed")
    read_archive(reports, single, ladder, build_overhead(reports / "cpu", "cpu", 0.15))

    run_cli("report", reports / "claims", "--out", output_directory)
    link = "confirmed](../../reports/ladder/report.md#claim-lion-quality)"
    assert link in (output_directory / "report.md").read_text()
    for expected in ("not measured", "refuted"):
        run_cli("report", reports / "cpu", "--out", output_directory)
        assert [row["verdict"] for row in read_csv(output_directory / "claims.csv")] == [expected]
        (reports / "reasons.yaml").unlink(missing_ok=True)


@pytest.mark.parametrize("page", ["README.md", "docs/verdicts.md", "reports/claims/report.md"])
def test_every_committed_verdict_links_to_its_evidence(page):
    links = re.findall(r"\]\((\S*?)#(claim-[\w-]+)\)", (ROOT / page).read_text("utf-8"))
    assert len(links) >= 27
    for url, anchor in links:
        report = (ROOT / page).parent / url if url else ROOT / page
        assert f'<a id="{anchor}"></a>' in report.read_text("utf-8")
