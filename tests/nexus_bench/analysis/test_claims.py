import math
import re
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nexus_bench.analysis.claims import decide_verdict, estimate_required_replicates
from nexus_bench.analysis.intervals import Estimate
from nexus_bench.records.criteria import Criterion
from tests.support.result_builder import NOT_RUN, ResultBuilder

EQUAL_LOSS = Criterion(id="equal", metric="val_loss", unit="overhead", kind="at_most", tolerance=1)


@pytest.fixture
def builder(tmp_path):
    return ResultBuilder(tmp_path).add_cell("base", losses=(2.0, 2.0, 2.0))


def get_weakest_result(builder):
    (claim,) = builder.load_study().claims
    return claim.weakest_result


@pytest.mark.parametrize(
    ("unit", "kind", "figure", "tolerance", "verdict"),
    [
        ("saving", "at_least", 70, 0, "confirmed"),  # 100 * (1 - 0.3) is not quite 70
        ("saving", "at_least", 72, 2, "confirmed"),
        ("saving", "at_least", 72.1, 2, "refuted"),
        ("ratio", "at_most", 0.3, 0, "confirmed"),
        ("ratio", "at_most", 0.29, 0, "refuted"),
        ("factor", "within", 3.3, 0.1, "confirmed"),
        ("factor", "within", 3, 0.1, "refuted"),
        ("overhead", "at_most", -70, 0, "confirmed"),
        ("overhead", "at_least", 0, 5, "refuted"),
        ("ratio", "better", None, 0, "confirmed"),
    ],
)
def test_an_exact_count_is_always_decided(builder, unit, kind, figure, tolerance, verdict):
    builder.add_cell("small", memory={"optimizer_bytes": 2_400_000})
    builder.add_claim("optimizer_bytes", kind, {"small": figure}, unit=unit, tolerance=tolerance)
    assert get_weakest_result(builder).verdict == verdict


@pytest.mark.parametrize(
    ("metric", "r", "verdict"),
    [
        ("step_s", 0.8, "confirmed"),
        ("step_s", 1.0, "refuted"),
        ("tokens_per_s", 0.8, "refuted"),
        ("tokens_per_s", 1.2, "confirmed"),
    ],
)
def test_better_follows_the_direction_of_the_metric(metric, r, verdict):
    assert (
        decide_verdict(Criterion(id="c", metric=metric, kind="better"), None, Estimate(r))
        == verdict
    )


def test_the_weakest_case_determines_the_verdict(builder):
    builder.add_cell("half", memory={"peak_bytes": 10_500_000})
    builder.add_cell("third", memory={"peak_bytes": 7_000_000})
    builder.add_claim("peak_bytes", "at_least", {"half": 1.5, "third": 2.9}, unit="factor")
    builder.add_claim(
        "peak_bytes", "at_least", {"half": 2.5, "third": 2}, unit="factor", id="false"
    )
    weakest = [
        (claim.verdict, claim.weakest_result.case.cell.label)
        for claim in builder.load_study().claims
    ]
    assert weakest == [("confirmed", "third"), ("refuted", "half")]


@pytest.mark.parametrize(("count", "verdict"), [(2_100_000, "confirmed"), (2_100_001, "refuted")])
def test_a_relative_tolerance_is_a_fraction_of_the_claimed_value(builder, count, verdict):
    builder.add_cell("quarter", memory={"optimizer_bytes": count})
    builder.add_claim("optimizer_bytes", "within", {"quarter": 0.25}, relative_tolerance=0.05)
    assert get_weakest_result(builder).verdict == verdict


def test_an_exact_count_that_barely_misses_says_by_how_much(builder):
    builder.add_cell("half", memory={"optimizer_bytes": 4_000_080})
    result = get_weakest_result(builder.add_claim("optimizer_bytes", "at_most", {"half": 0.5}))
    assert (result.verdict, result.note) == (
        "refuted",
        "The exact value misses its limit by 1e-05.",
    )


@pytest.mark.parametrize(
    ("base", "cell", "verdict"),
    [
        (-2.0, -2.2, "confirmed"),
        (-2.0, -1.99, "confirmed"),
        (-2.0, -1.9, "refuted"),
        (-2.0, 2.0, "refuted"),
        (2.0, -2.0, "confirmed"),
        (0.0, 0.0, "confirmed"),
        (0.0, 0.001, "refuted"),
    ],
)
@pytest.mark.parametrize(
    ("unit", "kind", "figure"),
    [("overhead", "at_most", 1), ("ratio", "at_most", 1.01), ("factor", "at_least", 0.99)],
)
def test_a_tolerance_is_relative_to_the_magnitude_of_a_signed_loss(
    tmp_path, base, cell, verdict, unit, kind, figure
):
    builder = ResultBuilder(tmp_path).add_cell("base", losses=[base] * 3, times=(), memory=None)
    builder.add_cell("cell", losses=[cell, cell * 1.001, cell * 0.999], times=(), memory=None)
    assert (
        get_weakest_result(builder.add_claim("val_loss", kind, {"cell": figure}, unit=unit)).verdict
        == verdict
    )


def test_one_seed_gives_no_verdict_on_loss(tmp_path):
    builder = ResultBuilder(tmp_path, seeds=[0]).add_cell("base").add_cell("bad", losses=[9.0])
    result = get_weakest_result(builder.add_claim("val_loss", "at_most", {"bad": 1}))
    assert result.verdict == "inconclusive"
    assert "One seed gives no confidence interval" in result.note


def test_an_inconclusive_verdict_says_how_many_seeds_would_decide_it(builder):
    builder.add_cell("near", losses=(2.0, 2.01, 2.02))
    result = get_weakest_result(builder.add_claim("val_loss", "at_most", {"near": 1.01}))
    # With a standard deviation of 0.5% at 0.5% from the limit, 80% power needs 10 samples.
    assert result.verdict == "inconclusive"
    assert re.match(r"About 10 seeds \(7 more\)", result.note)


def test_a_value_at_its_limit_gets_no_replicate_suggestion(builder):
    builder.add_cell("near", losses=(2.0, 2.02, 2.04))
    result = get_weakest_result(builder.add_claim("val_loss", "at_most", {"near": 1.01}))
    assert result.note == "Too noisy, or too close to its limit, for 20 seeds to decide."


@pytest.mark.parametrize(
    ("cell", "required_hardware"),
    [({"emulated": True}, "fp8 natively"), ({"shares_processor": True, "ranks": 2}, "2 ranks")],
)
def test_unrepresentative_timing_blocks_only_speed_claims(builder, cell, required_hardware):
    builder.add_cell("odd", losses=(2.0, 2.0, 2.0), **cell)
    for metric in ("step_s", "val_loss", "peak_bytes"):
        builder.add_claim(metric, "at_most", {"odd": 2}, id=metric)
    speed, *others = builder.load_study().claims
    assert speed.verdict == "not measured"
    assert required_hardware in speed.weakest_result.note
    assert [claim.verdict for claim in others] == ["confirmed", "confirmed"]


def test_a_claim_on_a_skipped_cell_gives_its_reason(builder):
    builder.add_cell("offload", skipped="it needs a GPU")
    result = get_weakest_result(builder.add_claim("activation_bytes", "better", {"offload": None}))
    assert (result.verdict, result.note) == ("not measured", "offload: skipped: it needs a GPU.")
    assert result.basis is None


@pytest.mark.parametrize(
    ("losses", "verdict"), [((1.0, 1.0, None), "inconclusive"), ((None,) * 3, "refuted")]
)
def test_divergence_never_confirms(builder, losses, verdict):
    builder.add_cell("wild", losses=losses).add_claim("val_loss", "better", {"wild": None})
    assert get_weakest_result(builder).verdict == verdict


@pytest.mark.parametrize(("loss", "verdict"), [(2.5, "refuted"), (1.5, "confirmed")])
def test_a_bound_decides_a_claim_on_its_closed_side(builder, loss, verdict):
    builder.add_cell("cell", losses=[loss] * 3, lengths=[{35: loss, 140: loss}] * 3)
    builder.add_claim("steps_to_target", "at_least", {"cell": 2}, unit="factor")
    assert get_weakest_result(builder).verdict == verdict


@pytest.mark.parametrize("missing_run", [NOT_RUN, "timeout"])
@pytest.mark.parametrize("side", ["base", "cell"])
@pytest.mark.parametrize(
    ("metric", "runs", "expected_note"),
    [
        ("val_loss", "losses", "2 of 6 seeds finished"),
        ("steps_to_target", "losses", "2 of 6 seeds finished"),
        ("tokens_per_s", "times", "2 of 6 rounds finished"),
        ("seconds_to_target", "times", "2 of 6 rounds finished"),
    ],
)
def test_a_verdict_waits_for_the_planned_count(
    tmp_path, missing_run, side, metric, runs, expected_note
):
    def evaluate(finished):
        builder = ResultBuilder(tmp_path / str(finished), seeds=range(6))
        for label, value in (("base", 2.0), ("cell", 1.0)):
            cell = {"losses": [value] * 6, "times": [value] * 6}
            if label == side:
                cell[runs][finished:] = [missing_run] * (6 - finished)
            builder.add_cell(label, lengths=[{35: 2.5}] * 6 if label == "cell" else None, **cell)
        return get_weakest_result(builder.add_claim(metric, "better", {"cell": None}))

    assert evaluate(6).verdict == "confirmed"
    assert (evaluate(2).verdict, evaluate(2).note) == ("inconclusive", f"{side}: {expected_note}.")


def test_a_seed_is_unfinished_while_one_of_its_lengths_is(builder):
    builder.add_cell("cell", losses=[1.0] * 3, lengths=[{35: 2.5}, {35: 2.5}, {35: NOT_RUN}])
    result = get_weakest_result(builder.add_claim("steps_to_target", "better", {"cell": None}))
    assert (result.verdict, result.note) == ("inconclusive", "cell: 2 of 3 seeds finished.")


def test_a_verdict_on_speed_waits_for_every_round_to_be_paired(builder):
    builder.start_invocation("later").add_cell("cell", times=[0.01] * 5).add_timings(
        "base", [0.1] * 2
    )
    result = get_weakest_result(builder.add_claim("step_s", "better", {"cell": None}))
    assert (result.verdict, result.note) == ("inconclusive", "2 of 5 rounds were interleaved.")


@pytest.mark.parametrize("side", ["base", "near", "far"])
@pytest.mark.parametrize("is_at_boundary", [True, False])
def test_the_note_names_a_boundary_learning_rate_in_any_case(builder, side, is_at_boundary):
    builder.add_cell("near", losses=[1.9] * 3).add_cell("far", losses=[1.0] * 3)
    builder.add_search([side], {0.1: 2.2, 0.3: 2.1, 1.0: 2.0 if is_at_boundary else 2.3})
    (claim,) = (
        builder.add_claim("val_loss", "better", {"near": None, "far": None}).load_study().claims
    )
    expected = f"The tuned learning rate of {side} is at a search boundary."
    assert claim.note == expected * is_at_boundary


def simulate_verdict_rates(true_ratio, seeds, trials=2000):
    draws = np.random.default_rng(0).normal(true_ratio, 0.005, (trials, seeds))
    counts = Counter(decide_verdict(EQUAL_LOSS, 0, Estimate.from_samples(draw)) for draw in draws)
    return {verdict: count / trials for verdict, count in counts.items()}


@pytest.mark.parametrize("seeds", [3, 10])
def test_a_claim_exactly_at_its_limit_is_rarely_decided(seeds):
    rates = simulate_verdict_rates(1.01, seeds)
    assert 0.015 < rates["confirmed"] < 0.035
    assert 0.015 < rates["refuted"] < 0.035


def test_a_false_claim_is_refuted_and_a_true_one_confirmed():
    assert simulate_verdict_rates(1.04, seeds=3)["refuted"] > 0.98
    assert simulate_verdict_rates(1.0, seeds=10)["confirmed"] > 0.98


def test_the_suggested_seed_count_has_about_80_percent_power():
    pilot = Estimate(
        1.004, standard_error=0.005 / math.sqrt(3), degrees_of_freedom=2, replicate_count=3
    )
    assert (
        0.75
        < simulate_verdict_rates(1.004, estimate_required_replicates(EQUAL_LOSS, 0, pilot))[
            "confirmed"
        ]
        < 0.9
    )


@given(st.floats(0.9, 1.1), st.floats(0, 0.05), st.floats(0, 0.05))
def test_more_noise_never_changes_a_verdict_to_its_opposite(value, error, extra):
    precise, noisy = (
        decide_verdict(EQUAL_LOSS, 0, Estimate(value, e, 4)) for e in (error, error + extra)
    )
    assert noisy in (precise, "inconclusive")
