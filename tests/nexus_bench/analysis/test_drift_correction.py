import math

import numpy as np
import pytest

from nexus_bench.analysis.drift_correction import normalize_step_times
from nexus_bench.analysis.metrics import MissingValue, estimate_metric, estimate_metric_ratio
from tests.support.result_builder import ResultBuilder

CONTENDED_TIMES = [0.2, 0.3, 0.25, 0.4, 0.2]


@pytest.fixture
def builder(tmp_path):
    return (
        ResultBuilder(tmp_path)
        .add_cell("base", times=[0.1] * 5)
        .add_cell("early", times=[0.05] * 5)
    )


def get_step_times(study):
    return [estimate_metric(cell, "step_s").value for cell in study.cells]


@pytest.mark.parametrize("machine", ["first", "rebooted"])
def test_drift_cancels_through_a_baseline_that_was_timed_again(builder, machine):
    builder.add_cell("other", times=[0.2] * 5).start_invocation("a busier day", machine=machine)
    builder.add_cell("late", times=[1.1 * time for time in CONTENDED_TIMES]).add_timings(
        "base", CONTENDED_TIMES
    )
    study = builder.load_study()
    base, early, _, late = study.cells
    assert estimate_metric_ratio(early, base, "step_s").interval == pytest.approx((0.5, 0.5))
    assert estimate_metric_ratio(late, base, "step_s").interval == pytest.approx((1.1, 1.1))
    assert estimate_metric_ratio(late, early, "step_s").interval == pytest.approx((2.2, 2.2))
    assert get_step_times(study) == pytest.approx([0.1, 0.05, 0.2, 0.11])
    assert "Times come from 2 invocations" in study.warnings[0]


def test_one_invocation_gives_measured_times_and_no_warning(builder):
    study = builder.add_cell("busy", times=CONTENDED_TIMES).load_study()
    assert get_step_times(study) == pytest.approx([0.1, 0.05, math.prod(CONTENDED_TIMES) ** 0.2])
    assert study.warnings == []


def test_normalized_times_match_ratios_when_baselines_drift_differently(builder):
    builder.add_cell("big", times=[1.0] * 5, baseline="big").add_cell("spare").add_cell("another")
    builder.start_invocation("later").add_cell("late", times=[0.3] * 5).add_timings(
        "base", [0.2] * 5
    )
    builder.add_cell("late big", times=[2.0] * 5, baseline="big").add_timings("big", [4.0] * 5)
    study = builder.load_study()
    times = dict(zip(study.cells, get_step_times(study), strict=True))
    for cell, time in times.items():
        change = estimate_metric_ratio(cell, cell.baseline, "step_s")
        assert time / times[cell.baseline] == pytest.approx(change.value)


def test_cells_without_interleaved_rounds_have_no_ratio(builder):
    study = builder.start_invocation("later").add_cell("alone", times=[0.3] * 5).load_study()
    base, _, alone = study.cells
    assert estimate_metric_ratio(alone, base, "step_s") == MissingValue(
        "their timed runs were never interleaved"
    )
    assert estimate_metric(alone, "step_s").value == 0.3
    assert "comparable only within a group" in study.warnings[0]


def test_an_indirect_ratio_has_nominal_coverage(builder):
    builder.start_invocation("later").add_cell("late").add_timings("base", CONTENDED_TIMES)
    cells = _, early, late = builder.load_study().cells
    rng, trials, covered = np.random.default_rng(0), 2000, 0
    for _ in range(trials):
        drift = {round_key: rng.uniform(1, 2) for round_key in cells[0].timings}
        for cell, true_time in zip(cells, (1, 0.8, 0.9), strict=True):
            times = {p: true_time * drift[p] * rng.lognormal(0, 0.05) for p in cell.timings}
            cell.timings = {
                p: t.model_copy(update={"step_s": times[p]}) for p, t in cell.timings.items()
            }
            cell.normalized_step_time = None
        normalize_step_times(cells)
        low, high = estimate_metric_ratio(late, early, "step_s").interval
        covered += low <= 0.9 / 0.8 <= high
    assert 0.93 < covered / trials < 0.97
