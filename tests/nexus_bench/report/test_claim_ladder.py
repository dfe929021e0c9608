"""Verdicts across scales, and how reports show them."""

import pytest

from nexus_bench.analysis.claims import plan_replicate_count
from nexus_bench.analysis.study import load_study
from nexus_bench.report.builder import build_document
from nexus_bench.report.exporters.markup import render_markdown
from nexus_bench.report.figures.claim_trends import plot_claims_by_scale
from nexus_bench.report.sections.claims import build_claim_summaries, iter_claim_rows
from tests.support.ladder_builder import build_ladder
from tests.support.result_builder import NOT_RUN, ResultBuilder


@pytest.mark.parametrize(
    ("rungs", "expected"),
    [
        (["refuted", "confirmed", "confirmed"], "confirmed"),
        (["confirmed", "refuted", "refuted"], "refuted"),
        (["refuted", "refuted", "confirmed"], "scale-dependent"),
        (["confirmed", "confirmed", "refuted"], "scale-dependent"),
        (["refuted", "inconclusive", "confirmed"], "confirmed"),
        (["confirmed", "confirmed", "inconclusive"], "inconclusive"),
    ],
)
def test_two_largest_scales_decide_the_verdict(tmp_path, rungs, expected):
    (row,) = iter_claim_rows(build_ladder(tmp_path, *rungs).load_study())
    assert (row["verdict"], row["scale_count"], row["cell"]) == (expected, 3, "lion / 2")
    assert "It ran at" not in row["note"]


def test_scale_dependent_claim_gives_both_results_and_plots_the_trend(tmp_path):
    study = build_ladder(tmp_path, "refuted", "refuted", "confirmed").load_study()
    text = render_markdown(build_document(study, [])).decode()
    assert (
        "confirmed at 1.60M tokens, with 0.00% ±0.25, and refuted at 400k tokens, with +20.00%"
        in text
    )
    assert "lion-quality at 100k tokens: refuted" in text
    trend = plot_claims_by_scale(study).axes.lines[-1]
    assert trend.get_ydata() == pytest.approx([20, 20, 0], abs=0.01)


@pytest.mark.parametrize("top_losses", [(NOT_RUN,) * 3, (2.4, 2.4, NOT_RUN), (2.4, "oom", 2.4)])
def test_incomplete_top_rung_leaves_the_verdict_of_the_complete_ones(tmp_path, top_losses):
    study = build_ladder(tmp_path, "confirmed", "confirmed", top_losses).load_study()
    (row,) = iter_claim_rows(study)
    assert (row["verdict"], row["cell"]) == ("confirmed", "lion / 1")
    assert row["note"] == (
        "It ran at 2 scales, and a loss claim needs 3. It has no complete result at 1.60M tokens."
    )
    assert build_claim_summaries(study)[0].rows[0][1].lines[-1].text == row["note"]
    assert (
        "1 loss claim ran at fewer than 3 scales"
        in render_markdown(build_document(study, [])).decode()
    )


def test_ladder_without_a_complete_rung_has_no_verdict(tmp_path):
    study = build_ladder(tmp_path, (2.4, 2.4, NOT_RUN), (NOT_RUN,) * 3).load_study()
    (row,) = iter_claim_rows(study)
    assert (row["verdict"], row["scale_count"]) == ("inconclusive", 0)
    assert plot_claims_by_scale(study) is None


def test_merged_directories_form_a_ladder_in_order_of_size(tmp_path):
    large = build_ladder(tmp_path / "large", "confirmed", first_rung=1, is_ladder=False).write()
    small = build_ladder(tmp_path / "small", "refuted", is_ladder=False).write()
    (claim,) = load_study([large, small]).claims
    assert [rung.verdict for rung in claim.rungs] == ["refuted", "confirmed"]


@pytest.mark.parametrize(("noisy_rung", "expected"), [(0, 3), (1, 20), (2, 20)])
def test_pilot_sizes_the_run_for_the_two_largest_scales(tmp_path, noisy_rung, expected):
    rungs = ["inconclusive" if index == noisy_rung else "confirmed" for index in range(3)]
    (claim,) = build_ladder(tmp_path, *rungs).load_study().claims
    assert plan_replicate_count(claim) == expected


def test_own_claims_are_listed_apart_and_not_counted(tmp_path):
    builder = ResultBuilder(tmp_path).add_cell("base").add_cell("cell")
    builder.add_claim("peak_bytes", "at_most", {"cell": 1}, id="documented")
    builder.add_claim("peak_bytes", "better", {"cell": None}, id="own", origin="nexus")
    document = build_document(builder.load_study(), [])
    assert next(f.answer for f in document.findings if f.topic == "Claims") == "1 confirmed"
    counted, own = next(s.tables for s in document.sections if s.title == "Claims")
    assert (counted.title, len(counted.rows)) == ("Confirmed: 1", 1)
    assert [line.text for line in own.rows[0][0].lines] == ["own", "refuted"]
    assert document.opening is None
