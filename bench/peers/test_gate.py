"""Measures the error rate of `run --against` on step time, with real runs on this machine."""

import pytest

from tests.support.cli import commit_with_library, run_against_head

MATRIX = """
base: {data: synthetic, device: cpu}
matrix: {optimizer: [adamw, lion]}
measure: throughput
"""
SLOWDOWN_PATCH = """
import time

_original_call = TrainingStep.__call__


def _slow_call(self, *micro_batches):
    start = time.perf_counter()
    result = _original_call(self, *micro_batches)
    end = start + 1.2 * (time.perf_counter() - start)
    while time.perf_counter() < end:
        pass
    return result


TrainingStep.__call__ = _slow_call
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "expected_code", "description"),
    [("", 0, "passes unchanged code"), (SLOWDOWN_PATCH, 1, "fails a step that is 20% slower")],
    ids=["same", "slower"],
)
def test_the_gate_is_right_19_times_in_20(compare, tmp_path, change, expected_code, description):
    (tmp_path / "m.yaml").write_text(MATRIX)
    commit_with_library(tmp_path)
    exit_codes = [run_against_head(tmp_path, change)[0] for _ in range(20)]
    assert set(exit_codes) <= {0, 1, 3}
    compare(
        f"The gate {description}",
        "2 cells",
        exit_codes.count(expected_code),
        unit="times in 20",
        at_least=19,
    )
