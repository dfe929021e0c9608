"""The recommendation that opens a report."""

import pytest

from nexus_bench.analysis.recommendation import recommend_recipe
from nexus_bench.analysis.study import load_study
from nexus_bench.report.figures.pareto import plot_memory_by_loss
from nexus_bench.report.sections.recommendation import build_runner_up_table
from nexus_bench.report.sections.summary import build_findings
from tests.support.result_builder import NOT_RUN, ResultBuilder

FAST = (0.05, 0.051, 0.049, 0.052, 0.048)
LOWER = (1.8, 1.818, 1.782)
RECIPE = "Recommended recipe"
TIMES = "\N{MULTIPLICATION SIGN}"


@pytest.fixture
def builder(tmp_path):
    return ResultBuilder(tmp_path).add_cell("base")


def get_findings(builder):
    return {finding.topic: finding for finding in build_findings(builder.load_study())}


def get_label(builder, objective, budget=None):
    return recommend_recipe(builder.load_study().cells, objective, budget).cell.label


def test_a_clear_winner_is_named_with_its_scale_and_ratios(builder):
    builder.add_cell("lion", losses=LOWER, times=FAST, memory={"peak_bytes": 42_000_000})
    findings = get_findings(builder)
    assert findings[RECIPE].answer == "lion"
    assert "significantly beats" in findings[RECIPE].detail
    assert "Test CPU, at this scale: gpt-tiny, 1.00M parameters, 51.2k" in findings[RECIPE].detail
    assert findings["Validation loss"].detail == f"0.90{TIMES} that of the baseline, base."
    assert findings["Tokens per second"].detail.startswith(f"2.00{TIMES} [")
    memory = findings["Peak memory per rank"]
    assert (memory.detail, memory.tone) == (f"2.00{TIMES} that of the baseline, base.", "bad")


def test_published_ties_are_described_by_what_they_share(pytestconfig):
    study = load_study([pytestconfig.rootpath / "reports/recipes"])
    finding = build_findings(study)[0]
    assert finding.answer.startswith("muon / ")
    assert "They all use muon; among them, " in finding.detail
    assert "its gain may be overstated" in finding.detail


def test_a_tie_is_broken_by_throughput_and_says_so(builder):
    builder.add_cell("lion", losses=(1.80, 1.82, 1.78), times=FAST)
    builder.add_cell("muon", losses=(1.83, 1.78, 1.78))
    finding = get_findings(builder)[RECIPE]
    assert finding.answer == "lion"
    assert finding.detail.startswith(
        "2 of 3 recipes tie for the lowest validation loss. Among them, optimizer makes no clear "
        "difference to the loss. The tie-break prefers the highest throughput."
    )
    names = [row[0].lines for row in build_runner_up_table(builder.load_study()).rows]
    assert [(name.text, outcome.text) for name, outcome in names] == [
        ("lion", "recommended"),
        ("muon", "tied, but slower"),
        ("base", "worse loss"),
    ]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "base"),
        ({"memory": {"peak_bytes": 20_999_992}}, "base"),
        ({"memory": {"peak_bytes": 10}}, "other"),
        ({"memory": {"peak_bytes": 10}, "times": [0.2] * 5}, "base"),
        ({"memory": {"peak_bytes": 10}, "ranks": 2}, "base"),
        ({"memory": {"peak_bytes": 10}, "emulated": True}, "base"),
        ({"times": FAST, "losses": (1.9, 2.6, 2.0)}, "base"),
    ],
)
def test_order_of_tie_breaks(builder, options, expected):
    assert get_label(builder.add_cell("other", **options), "loss") == expected


def test_one_seed_claims_no_significance(tmp_path):
    builder = ResultBuilder(tmp_path, seeds=[0]).add_cell("base", times=FAST)
    finding = get_findings(builder.add_cell("lion", losses=[1.0]))[RECIPE]
    assert finding.answer == "lion"
    assert "no confidence interval" in finding.detail


@pytest.mark.parametrize("objective", ["throughput", "memory"])
@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        ((2.01, 2.01, 1.99), "cheap"),
        ((2.01, 2.03, 1.99), "base"),  # significant
        ((1.9, 2.6, 2.0), "base"),  # not significant, but large
        ((2.3,), "base"),
        (("failed",) * 3, "base"),
    ],
)
def test_a_cheaper_recipe_needs_an_equal_loss(builder, objective, losses, expected):
    builder.add_cell("cheap", losses=losses, times=FAST, memory={"peak_bytes": 10})
    assert get_label(builder, objective) == expected


def test_a_cell_over_the_budget_is_never_recommended(builder):
    builder.add_cell("large", losses=LOWER, memory={"peak_bytes": 21_000_001})
    assert get_label(builder, "loss", budget=21_000_001) == "large"
    assert get_label(builder, "loss", budget=21_000_000) == "base"
    builder.manifest = {"budget": 1024}
    assert get_findings(builder)[RECIPE][1:3] == (
        "None",
        "Every listed cell needs more than 1.00 KiB per rank.",
    )


@pytest.mark.parametrize(
    "baseline",
    [
        {"memory": {"peak_bytes": 40_000_000}},
        {"skipped": "its estimated peak of 40,000,000 bytes is over the budget of 30,000,000"},
    ],
)
def test_ratios_are_to_the_first_cell_that_fits(tmp_path, baseline):
    builder = ResultBuilder(tmp_path, manifest={"budget": 30_000_000}).add_cell("base", **baseline)
    findings = get_findings(builder.add_cell("first").add_cell("lion", losses=LOWER))
    assert "base is over the budget, so ratios are to first" in findings[RECIPE].detail
    assert findings["Validation loss"].detail == f"0.90{TIMES} that of the baseline, first."
    axes = plot_memory_by_loss(builder.load_study()).axes
    assert [30_000_000] * 2 in [list(line.get_xdata()) for line in axes.lines]
    assert axes.get_xlim()[1] > 30_000_000


@pytest.mark.parametrize(
    ("peak", "expected"),
    [(1024, "It fits as small, at 1.00 KiB."), (4096, "recipe is small, which needs 4.00 KiB.")],
)
def test_a_recipe_that_the_budget_added_is_named(tmp_path, peak, expected):
    builder = ResultBuilder(tmp_path, manifest={"budget": 2048}).add_cell("base", recipe="base")
    builder.add_cell("small", for_budget=True, memory={"peak_bytes": peak})
    assert get_findings(builder)["Within 2.00 KiB"].detail.endswith(expected)


def test_the_objective_is_one_that_ranks_the_cells_that_fit(tmp_path):
    builder = ResultBuilder(tmp_path, manifest={"budget": 1024})
    builder.add_cell("base", losses=()).add_cell("lion", losses=())
    builder.add_cell("sharded", losses=(), shares_processor=True, memory={"peak_bytes": 10})
    assert get_findings(builder)[RECIPE].answer == "sharded"


def test_the_manifest_sets_the_objective(builder):
    builder.add_cell("lion", losses=LOWER).add_cell("small", memory={"peak_bytes": 10})
    builder.manifest = {"objective": "memory"}
    assert get_findings(builder)[RECIPE].answer == "small"


def test_negative_losses_have_a_winner_by_their_difference(tmp_path):
    builder = ResultBuilder(tmp_path).add_cell("base", losses=(-2.0, -2.1, -1.9))
    findings = get_findings(builder.add_cell("lion", losses=(-2.2, -2.31, -2.09)))
    assert findings[RECIPE].answer == "lion"
    assert findings["Validation loss"][1:3] == (
        "-2.200 [-2.473 to -1.927]",
        "-0.200 [-0.225 to -0.175] from the baseline, base.",
    )


def test_easier_seeds_do_not_pick_the_winner(tmp_path):
    builder = ResultBuilder(tmp_path, seeds=range(5))
    builder.add_cell("lucky", losses=(1.1, 1.21, 1.32), seeds=(0, 1, 2))
    findings = get_findings(builder.add_cell("best", losses=(1.0, 1.1, 1.2, 3.0, 3.0)))
    assert findings[RECIPE].answer == "best"
    assert findings["Validation loss"].detail.endswith("lucky, on the 3 seeds that they share.")


@pytest.mark.parametrize("options", [{"emulated": True}, {"shares_processor": True}])
def test_unrepresentative_speed_does_not_win(tmp_path, options):
    builder = ResultBuilder(tmp_path).add_cell("base", losses=())
    builder.add_cell("odd", times=[0.001] * 5, losses=(), **options)
    finding = get_findings(builder.add_cell("lion", times=FAST, losses=()))[RECIPE]
    assert finding.answer == "lion"
    assert finding.detail.endswith(
        "Its loss was not measured. Not ranked: odd (emulated or on a shared processor)."
    )


def test_a_cell_that_diverged_or_came_with_a_claim_does_not_win(builder):
    builder.add_cell("wild", losses=(1.0, 1.0, None))
    builder.add_cell("guest", losses=[1.0] * 3, for_claim=True)
    findings = get_findings(builder.add_cell("lion", losses=LOWER))
    assert findings[RECIPE].answer == "lion"
    assert "Not ranked: wild (diverged)" in findings[RECIPE].detail
    assert findings["Runs"].detail == "1 diverged."


def test_cells_are_ranked_though_their_baseline_failed(tmp_path):
    builder = ResultBuilder(tmp_path).add_cell("base", losses=["failed"] * 3)
    builder.add_cell("lion").add_cell("muon", losses=LOWER)
    assert get_findings(builder)[RECIPE].answer == "muon"


@pytest.mark.parametrize(
    ("final_losses", "step_s", "expected"),
    [
        ({35: 2.3, 50: 2.1, 70: 1.9, 140: 1.7}, 0.4, "base"),
        ({35: 2.3, 50: 2.1, 70: 1.9, 140: 1.7}, 0.1, "soap"),
        ({35: 1.9, 140: 1.7}, 0.1, "soap"),
    ],
)
def test_time_to_target_ranks_by_seconds_not_steps(builder, final_losses, step_s, expected):
    builder.add_cell("soap", losses=[1.8] * 3, lengths=[final_losses] * 3, times=[step_s] * 5)
    finding = get_findings(builder)[RECIPE]
    assert finding.answer == expected
    assert "least time to the baseline's loss" in finding.detail


def test_a_cell_that_misses_the_target_does_not_win(builder):
    builder.add_cell("fast", losses=[2.5] * 3, lengths=[{140: 2.4}] * 3, times=[0.001] * 5)
    assert get_label(builder, "time_to_target") == "base"


def test_drift_between_invocations_does_not_pick_the_winner(tmp_path):
    builder = ResultBuilder(tmp_path).add_cell("base", times=[0.15] * 5)
    builder.add_cell("b", times=[0.12] * 5).start_invocation("a quieter day")
    builder.add_cell("c", times=[0.09] * 5).add_timings("base", [0.1] * 5)
    assert get_label(builder, "throughput") == "b"


def test_cells_that_were_never_interleaved_are_not_ranked_by_time(tmp_path):
    builder = ResultBuilder(tmp_path).add_cell("base", losses=()).start_invocation("later")
    study = builder.add_cell("lion", times=FAST, losses=()).load_study()
    assert study.recommendations[0].objective == "memory"


def test_a_metric_that_most_cells_did_not_measure_is_not_the_objective(tmp_path):
    builder = ResultBuilder(tmp_path).add_cell("base", losses=())
    builder.add_cell("lion", times=FAST, losses=()).add_cell("a", times=(), losses=())
    assert "Not ranked: a (not measured)" in get_findings(builder)[RECIPE].detail
    builder.add_cell("b", times=(), losses=()).add_cell("c", times=(), losses=())
    assert builder.load_study().recommendations[0].objective == "memory"


def test_an_unfinished_cell_is_named_and_does_not_win(builder):
    builder.add_cell("early", losses=(1.0, 1.01, NOT_RUN)).add_cell("lion", losses=LOWER)
    finding = get_findings(builder)[RECIPE]
    assert finding.answer == "lion"
    assert "Not ranked: early (2 of 3 seeds finished)" in finding.detail


def test_a_loss_on_other_tokens_does_not_win(builder):
    settings = {"data": {"name": "synthetic", "validation_tokens": 64}}
    finding = get_findings(builder.add_cell("few", losses=[1.0] * 3, settings=settings))[RECIPE]
    assert finding.answer == "base"
    assert "few (no loss to compare with the baseline's)" in finding.detail


def test_losses_at_other_sequence_lengths_are_not_ranked_and_a_claim_warns(builder):
    builder.add_cell("long", losses=LOWER, settings={"seq_len": 64})
    study = builder.add_claim("val_loss", "better", {"long": None}).load_study()
    assert RECIPE not in get_findings(builder)
    assert "2 scales" in study.warnings[0]
    assert all("seq_len" in text for text in (study.warnings[-1], study.claims[0].note))


def test_a_contrastive_study_is_ranked_by_recall(tmp_path):
    builder = ResultBuilder(tmp_path).add_cell("infonce", losses=[0.5] * 3, contrastive=True)
    findings = get_findings(builder.add_cell("siglip", losses=[0.4] * 3, contrastive=True))
    assert findings[RECIPE].answer == "siglip"
    assert "the highest recall at 10" in findings[RECIPE].detail
    assert findings["Recall at 10"][1:3] == (
        "60.0%",
        f"A miss rate of 0.80{TIMES} that of the baseline, infonce.",
    )


def test_refuted_claims_are_named(builder):
    builder.add_cell("lion").add_claim("peak_bytes", "better", {"lion": None}, id="lion-peak")
    assert get_findings(builder)["Claims"][1:3] == ("1 refuted", "Refuted: lion-peak.")
