import pytest

from nexus_bench.analysis.multiple_testing import winsorize_times
from nexus_bench.analysis.regression.checks import compare_studies
from tests.support.result_builder import MEMORY, NOT_RUN, ResultBuilder, build_contended_timing

COLLECTIVES = {"all_reduce": (4_000_000, 2)}
DRIFTING = (0.10, 0.15, 0.08, 0.13, 0.11)


@pytest.fixture
def base(tmp_path):
    return ResultBuilder(tmp_path / "base")


@pytest.fixture
def new(tmp_path):
    return ResultBuilder(tmp_path / "new")


def list_failures(base, new):
    comparison = compare_studies(base.load_study(), new.load_study())
    assert comparison.exit_code == (1 if comparison.failures else 0)
    return [check.subject for check in comparison.failures]


def list_undecided(base, new):
    """Return the reason of each undecided check, by subject. No check may have failed."""
    comparison = compare_studies(base.load_study(), new.load_study())
    assert comparison.exit_code == (3 if comparison.undecided else 0)
    return {check.subject: check.undecided for check in comparison.undecided}


def list_ungated(base, new):
    return {
        item.subject: item.reason
        for item in compare_studies(base.load_study(), new.load_study()).ungated
    }


@pytest.mark.parametrize(
    ("change", "subjects"),
    [
        ({}, []),
        ({"memory": {"optimizer_bytes": 8_008_000}}, []),
        ({"memory": {"optimizer_bytes": 8_008_001}}, ["optimizer_bytes"]),
        ({"memory": {"peak_bytes": 1}}, []),
        ({"collectives": None}, ["comm_bytes", "cross_node_bytes", "collective_calls"]),
        ({"memory": None}, list(MEMORY)),
        ({"losses": ()}, ["val_loss"]),
        ({"times": ()}, ["step_s"]),
        ({"times": [0.1]}, ["step_s"]),
        ({"collectives": {"all_reduce": (8_000_000, 2)}}, ["comm_bytes"]),
        ({"collectives": COLLECTIVES | {"broadcast": (4, 1)}}, ["collective_calls"]),
        ({"losses": (2.01, 2.0301, 1.9899)}, []),  # significant, but below the threshold
        ({"losses": (1.0, 2.03, 1.5)}, []),  # a wide interval, but no seed is worse
        ({"losses": (1.0, 2.045, 1.98)}, []),  # one seed barely above it, and one far better
        ({"losses": (2.0, 5.55, 5.55)}, ["val_loss"]),  # two seeds stop learning
        ({"losses": (1.0, 2.5, 2.5)}, ["val_loss"]),  # although the geometric mean is lower
        ({"losses": (2.03, 2.9, 2.1)}, ["val_loss"]),  # a wide interval, and every seed is above it
        ({"losses": (2.0, None, 1.98)}, ["status"]),
        ({"losses": (2.0, 2.02, "failed")}, ["status"]),
        ({"losses": (2.0, 2.02, NOT_RUN)}, ["status"]),
        ({"skipped": "no compiler"}, ["status"]),
        ({"times": (0.104, 0.105, 0.103, 0.106, 0.102)}, []),
        ({"times": (0.12, 0.121, 0.119, 0.123, 0.118)}, ["step_s"]),
        ({"times": (0.1, 0.101, 0.3, 0.102, 0.098)}, []),
    ],
)
def test_each_regression_fails_its_own_check(base, new, change, subjects):
    base.add_cell("cell", collectives=COLLECTIVES)
    assert (
        list_failures(base, new.add_cell("cell", **{"collectives": COLLECTIVES} | change))
        == subjects
    )


@pytest.mark.parametrize(
    ("change", "subject"),
    [
        ({"losses": (2.3, 2.0, 2.0)}, "val_loss"),
        ({"losses": (1.0, 2.02, 3.0)}, "val_loss"),  # one seed's gain does not offset another
        ({"losses": (2.0, 2.02), "seeds": (0, 1)}, "val_loss"),
        ({"losses": (1.7, 2.0, 2.3), "seeds": (7, 8, 9)}, "val_loss"),
        ({"times": (0.05, 0.2, 0.1, 0.07, 0.14)}, "step_s"),
        ({"times": (0.1, 0.101, 0.099, 0.3, 0.3)}, "step_s"),  # which capping would hide
        ({"times": [build_contended_timing(0.1)] * 5}, "step_s"),
        ({"times": [build_contended_timing(0.2)] * 5}, "step_s"),
    ],
)
def test_a_check_that_cannot_exclude_a_regression_exits_3(base, new, change, subject):
    assert list(list_undecided(base.add_cell("cell"), new.add_cell("cell", **change))) == [subject]


def test_two_seeds_that_stop_learning_fail_among_many_cells(base, new):
    for index in range(12):
        base.add_cell(str(index), losses=(4.21, 4.17, 4.20))
        new.add_cell(str(index), losses=(4.21, 4.17, 4.20) if index else (4.21, 5.55, 5.55))
    assert list_failures(base, new) == ["val_loss"]


def test_a_time_interval_over_orders_of_magnitude_does_not_pass(base, new):
    base.add_cell("cell", times=(0.1, 0.1))
    new.add_cell("cell", times=(0.03, 0.13))
    (check,) = compare_studies(base.load_study(), new.load_study()).undecided
    assert (check.subject, check.ratio.value < 1) == ("step_s", True)
    assert check.ratio.interval[1] > 5000


def test_contention_in_base_cannot_hide_a_slowdown(base, new):
    base.add_cell("cell", times=[build_contended_timing(0.2)] * 5)
    assert (
        "waited for a CPU" in list_undecided(base, new.add_cell("cell", times=[0.15] * 5))["step_s"]
    )


def test_changed_training_data_is_gated_on_the_same_validation_data(base, new):
    base.add_cell("cell", losses=[1.77] * 3, digests=("validation", "scorer"))
    new.provenance = new.provenance | {"data": "other"}
    new.add_cell("cell", losses=[5.55] * 3, digests=("validation", "scorer"))
    assert list_failures(base, new) == ["val_loss"]


@pytest.mark.parametrize(
    ("digests", "reason"),
    [(("other", "scorer"), "different data"), (("validation", "other"), "different functions")],
)
def test_a_loss_on_another_scale_exits_3(base, new, digests, reason):
    base.add_cell("cell", digests=("validation", "scorer"))
    assert reason in list_undecided(base, new.add_cell("cell", digests=digests))["val_loss"]


def test_a_base_without_digests_is_compared_by_its_corpus(base, new):
    assert (
        list_failures(base.add_cell("cell"), new.add_cell("cell", digests=("validation", "scorer")))
        == []
    )


def test_a_significant_loss_increase_fails_although_one_seed_is_below_the_threshold(base, new):
    base.seeds = new.seeds = range(8)
    base.add_cell("cell", losses=[2.0] * 8)
    assert list_failures(base, new.add_cell("cell", losses=[2.015] + [2.04] * 7)) == ["val_loss"]


@pytest.mark.parametrize(
    ("before", "after", "fails"),
    [
        ((-2.0, -2.02, -1.98), (-2.0, -2.02, -1.98), False),
        ((-2.0, -2.02, -1.98), (-1.99, -2.01, -1.97), False),  # below the threshold
        ((-2.0, -2.02, -1.98), (-3.0, -3.02, -2.98), False),
        ((-2.0, -2.02, -1.98), (-1.9, -1.92, -1.88), True),
        ((2.0, 2.02, 1.98), (-2.0, -2.02, -1.98), False),
        ((-0.1, 0.0, 0.1), (0.5, 0.6, 0.7), True),
        ((0.0, 0.0, 0.0), (0.0, 0.0, 0.0), False),
        ((0.0, 0.0, 0.0), (0.3, 0.31, 0.29), True),
    ],
)
def test_losses_of_zero_or_less_are_gated(base, new, before, after, fails):
    base.add_cell("cell", losses=before)
    assert list_failures(base, new.add_cell("cell", losses=after)) == ["val_loss"] * fails
    assert "val_loss" not in list_ungated(base, new)


def test_a_first_collective_fails(base, new):
    base.add_cell("cell", collectives={})
    assert "comm_bytes" in list_failures(base, new.add_cell("cell", collectives=COLLECTIVES))


def test_a_seed_that_already_diverged_is_no_regression(base, new):
    losses = (2.0, None, 2.0)
    assert (
        list_failures(base.add_cell("cell", losses=losses), new.add_cell("cell", losses=losses))
        == []
    )


def test_thresholds_come_from_base(base, new):
    base.add_cell("cell")
    new.add_cell("cell", memory={"peak_bytes": 22_000_000}).manifest = {"gate": {"bytes": 0.5}}
    assert list_failures(base, new) == ["peak_bytes"]
    base.manifest, new.manifest = new.manifest, {}
    assert list_failures(base, new) == []


def test_cells_match_by_settings_whatever_their_label_timeout_or_later_settings(base, new):
    base.add_cell("old name", settings={"optimizer": {"name": "lion"}})
    later = {"optimizer": {"name": "lion", "cautious": False}, "compile": False, "timeout": 5}
    assert list_failures(base, new.add_cell("new name", settings=later)) == []


def test_an_option_may_be_new_to_one_component_only(base, new):
    for builder, later in ((base, {}), (new, {"eps": 1e-8})):
        builder.add_cell("a", settings={"optimizer": {"name": "adamw", "eps": 1e-8}})
        for decay in (0.1, 0.2)[:: -1 if later else 1]:
            lion = {"name": "lion", "decay": decay} | later
            builder.add_cell(f"{len(builder.cells)}", settings={"optimizer": lion})
    matched_cells = compare_studies(base.load_study(), new.load_study()).matched_cells
    assert [(base_cell.label, new_cell.label) for base_cell, new_cell in matched_cells.items()] == [
        *(("a", "a"), ("1", "2"), ("2", "1"))
    ]


def test_a_missing_cell_fails_and_says_what_changed(base, new):
    base.add_cell("kept").add_cell("changed")
    new.add_cell("kept").add_cell("changed", settings={"steps": 50})
    comparison = compare_studies(base.load_study(), new.load_study())
    assert comparison.exit_code == 1
    assert "missing from NEW" in comparison.failures[0].failure
    assert "steps 50 instead of 100" in comparison.failures[0].failure


def test_a_gate_that_compared_nothing_exits_3(base, new, tmp_path):
    assert (
        compare_studies(base.add_cell("a").load_study(), new.add_cell("b").load_study()).exit_code
        == 3
    )
    here = ResultBuilder(tmp_path / "here").add_cell("a", memory=None, losses=())
    there = ResultBuilder(tmp_path / "there", machine="second").add_cell(
        "a", memory=None, losses=()
    )
    assert compare_studies(here.load_study(), there.load_study()).exit_code == 3
    skipped = ResultBuilder(tmp_path / "skipped").add_cell("a", skipped="no GPU").load_study()
    assert compare_studies(skipped, skipped).exit_code == 3


def test_other_machines_and_other_data_are_listed_and_never_compared(base, new):
    base.add_cell("cell")
    new.provenance = new.provenance | {"machine": "second", "data": "other"}
    new.add_cell("cell", times=[9.0] * 5, losses=[9.0] * 3, memory={}, collectives=COLLECTIVES)
    reasons = list_undecided(base, new)
    assert "machines differ" in reasons["step_s"]
    assert reasons["val_loss"] == "their losses are on different data"
    assert list_ungated(base, new)["comm_bytes"] == "only NEW has a value"


def test_one_round_cannot_pass(base, new):
    reasons = list_undecided(base.add_cell("cell", times=[0.1]), new.add_cell("cell", times=[0.9]))
    assert reasons == {"step_s": "one round gives no confidence interval"}


@pytest.mark.parametrize(("invocation_id", "exit_code"), [(None, 1), ("another", 3)])
def test_rounds_are_paired_only_if_interleaved(base, new, invocation_id, exit_code):
    new.invocation_id = invocation_id
    new.add_cell("cell", times=[1.1 * time for time in DRIFTING])
    comparison = compare_studies(
        base.add_cell("cell", times=DRIFTING).load_study(), new.load_study()
    )
    assert comparison.exit_code == exit_code
    assert [check.subject for check in comparison.failures + comparison.undecided] == ["step_s"]


@pytest.mark.parametrize(("losses", "exit_code"), [((2.0, 2.02, 1.98), 1), ((1.6, 1.8, 2.0), 3)])
def test_a_confirmed_claim_fails_only_once_it_is_refuted(base, new, losses, exit_code):
    base.add_cell("adamw", losses=(2.5, 2.52, 2.48)).add_cell("lion")
    new.add_cell("adamw", losses=losses).add_cell("lion")
    for builder in (base, new):
        builder.add_claim("val_loss", "better", {"lion": None})
    comparison = compare_studies(base.load_study(), new.load_study())
    assert comparison.exit_code == exit_code
    assert [check.subject for check in comparison.failures + comparison.undecided] == ["verdict"]


@pytest.mark.parametrize(
    ("before", "after", "subjects"), [(3000, 3003, []), (3000, 3004, ["flops"]), (0, 3000, [])]
)
def test_flops_are_gated_like_bytes_where_base_counted_them(base, new, before, after, subjects):
    base.add_cell("cell", memory={"flops": before})
    assert list_failures(base, new.add_cell("cell", memory={"flops": after})) == subjects


def test_only_the_latest_shared_invocation_is_compared(base, new):
    for builder, step_s in ((base, 0.1), (new, 1.0)):
        builder.add_cell("cell", times=DRIFTING).start_invocation("today", machine="rebooted")
        builder.add_timings("cell", [step_s] * 5)
    (check,) = compare_studies(base.load_study(), new.load_study()).failures
    assert (check.ratio.value, check.ratio.replicate_count) == (pytest.approx(10), 5)


def test_without_a_shared_invocation_only_a_shared_machine_is_compared(base, new):
    base.add_cell("cell", times=[9.0] * 5).start_invocation("b", machine="second").add_timings(
        "cell", [0.1] * 5
    )
    new.start_invocation("c", machine="second").add_cell("cell", times=[0.2] * 5)
    (check,) = compare_studies(base.load_study(), new.load_study()).failures
    assert check.ratio.value == pytest.approx(2)


def test_times_from_another_machine_may_be_dropped(base, new):
    new.start_invocation("b", machine="second").add_cell("cell", times=())
    assert list_failures(base.add_cell("cell"), new) == []
    assert "machines differ" in list_ungated(base, new)["step_s"]


def test_moving_to_one_other_seed_fails(base, new):
    new.seeds = [7]
    assert list_failures(base.add_cell("cell"), new.add_cell("cell")) == ["val_loss"]


@pytest.mark.parametrize("evasion", ["drop it", "reword it", "run one seed"])
def test_editing_or_removing_a_confirmed_claim_fails(base, new, evasion):
    base.add_cell("adamw", losses=(2.5, 2.52, 2.48)).add_cell("lion")
    base.add_claim("val_loss", "at_most", {"lion": 0.9})
    new.seeds = [0] if evasion == "run one seed" else new.seeds
    new.add_cell("adamw").add_cell("lion")
    if evasion != "drop it":
        new.add_claim("val_loss", "at_most", {"lion": 5 if evasion == "reword it" else 0.9})
    assert list_failures(base, new) == ["verdict"]


@pytest.mark.parametrize(("machine", "is_failure"), [("first", True), ("second", False)])
def test_an_unmeasured_claim_on_speed_never_passes(base, new, machine, is_failure):
    for builder in (base, new.start_invocation("b", machine=machine)):
        builder.add_cell("slow").add_cell("fast", times=[0.01] * 5, shares_processor=builder is new)
        builder.add_claim("step_s", "better", {"fast": None})
    verdict = compare_studies(base.load_study(), new.load_study()).checks[-1]
    assert verdict.subject == "verdict"
    assert (bool(verdict.failure), bool(verdict.undecided)) == (is_failure, not is_failure)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, False),
        ({"times": (0.05, 0.2, 0.1, 0.07, 0.14)}, True),
        ({"times": [build_contended_timing(0.1)] * 5}, True),
        ({"times": (0.05, 0.2, 0.1, 0.07, 0.14), "losses": (3.0, 3.0, 3.0)}, False),
        ({"losses": (2.3, 2.0, 2.0)}, False),
    ],
)
def test_more_rounds_are_requested_only_where_they_can_decide(base, new, change, expected):
    comparison = compare_studies(
        base.add_cell("cell").load_study(), new.add_cell("cell", **change).load_study()
    )
    assert comparison.needs_more_rounds == expected


def test_zero_against_zero_is_not_a_comparison(base):
    study = base.add_cell("cell", memory=None, losses=(), times=(), collectives={}).load_study()
    assert compare_studies(study, study).exit_code == 3


@pytest.mark.parametrize("missing_run", [NOT_RUN, "timeout"])
@pytest.mark.parametrize(("peak", "exit_code"), [(21_000_000, 3), (42_000_000, 1)])
def test_a_base_that_never_finished_never_passes(base, new, missing_run, peak, exit_code):
    base.add_cell("cell", losses=[missing_run] * 3)
    new.add_cell("cell", memory={"peak_bytes": peak})
    assert compare_studies(base.load_study(), new.load_study()).exit_code == exit_code


def test_a_cell_skipped_in_base_does_not_block_the_gate(base, new):
    for builder in (base, new):
        builder.add_cell("cell").add_cell("offload", skipped="it needs a GPU")
    assert list_failures(base, new) == []
    assert "it needs a GPU" in list_ungated(base, new)["whole cell"]


def test_outliers_are_winsorized_at_four_median_deviations():
    stable, with_outlier = [1, 1.01, 1 / 1.01, 1.01, 1 / 1.01], [2, 2.02, 2 / 1.01, 2 / 1.01, 9]
    kept, capped = winsorize_times(dict(enumerate(stable)), dict(enumerate(with_outlier)))
    assert list(kept.values()) == stable
    assert list(capped.values()) == pytest.approx([*with_outlier[:4], 2 * 1.01**4])


def build_timings(step_times, span):
    fields = {"startup_s": 0, "warmup_s": 0, "lockstep_span": span}
    return [{"step_s": seconds, "samples_s": [seconds]} | fields for seconds in step_times]


@pytest.mark.parametrize("base_span", [None, (0, 9), (20, 29)])
def test_repeated_slow_rounds_do_not_pass_whether_or_not_they_were_in_lockstep(
    base, new, base_span
):
    base.add_cell("cell", times=build_timings([0.1, 0.101, 0.1, 0.099, 0.1], base_span))
    new.add_cell("cell", times=build_timings([0.1, 0.2, 0.101, 0.2, 0.1], (1, 10)))
    assert list(list_undecided(base, new)) == ["step_s"]


def test_rounds_in_lockstep_that_are_slow_on_both_sides_pass(base, new):
    step_times = [0.1, 0.3, 0.1, 0.3, 0.1]
    base.add_cell("cell", times=build_timings(step_times, (0, 9)))
    new.add_cell("cell", times=build_timings([1.01 * seconds for seconds in step_times], (1, 10)))
    assert list_undecided(base, new) == {}
