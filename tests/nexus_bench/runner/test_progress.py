from dataclasses import replace

import pytest

from nexus_bench.runner.machine import detect_machine
from nexus_bench.runner.progress import RemainingTimeEstimator
from tests.support.jobs import create_small_job


def test_remaining_time_follows_similar_runs_and_core_usage():
    short, long = (create_small_job("convergence", steps=steps, threads=1) for steps in (10, 40))
    timed = create_small_job("throughput")
    estimator = RemainingTimeEstimator(replace(detect_machine(), cores=2))
    estimator.set_pending_jobs([short, long, long, timed, timed])
    assert estimator.estimate_remaining_s() is None

    estimator.record_finished(short, seconds=1.0)
    estimator.record_finished(timed, seconds=0.5)
    assert estimator.estimate_remaining_s() == pytest.approx(4 + 0.5)
    assert estimator.estimate_remaining_s([(long, 2.0, 0.5)] * 2) == pytest.approx(2 + 0.5)
