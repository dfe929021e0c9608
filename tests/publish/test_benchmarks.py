"""The fixtures of bench/peers, run in a nested pytest session."""

import shutil
from pathlib import Path

import pytest

from publish.comparisons import BenchmarkResults

BENCHMARKS = """
import pytest

KNOWN = {"cause": "two passes", "tolerated": 1.5}

@pytest.mark.parametrize(
    ("theirs", "target"),
    [
        ([2, 40, 6], {"at_least": 2}),
        ([1.6, 3.2, 4.8], {"at_least": 2, **KNOWN}),
        ([1.4, 2.8, 4.2], {"at_least": 2, **KNOWN}),
        ([0.8, 1.6, 2.4], {"at_most": 1.2, **KNOWN}),
        ([0.8, 1.6, 2.4], {"at_most": 1.2}),
    ],
    ids=["met", "known", "regressed", "known-overhead", "missed"],
)
def test_one(compare, theirs, target):
    compare("A step", "small", [1, 2, 3], theirs, "torch", package="torch", **target)
    compare("After a miss", "small", 1, at_most=1)

def test_broken(compare):
    compare("A step", "small", 1, at_most=1)
    raise RuntimeError
"""


class Outcomes(dict):
    def pytest_runtest_logreport(self, report):
        if report.when == "call":
            self[report.head_line] = "xfailed" if hasattr(report, "wasxfail") else report.outcome


def test_comparisons_are_checked_and_merged(tmp_path, monkeypatch):
    shutil.copy(Path(__file__).parents[2] / "bench/peers/conftest.py", tmp_path)
    (tmp_path / "test_it.py").write_text(BENCHMARKS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    outcomes = Outcomes()
    for selection in ("not known", "known"):
        pytest.main(["--import-mode=importlib", "--tb=no", "-k", selection], plugins=[outcomes])
    assert outcomes == {
        "test_one[met]": "passed",
        "test_one[known]": "xfailed",
        "test_one[regressed]": "failed",
        "test_one[known-overhead]": "xfailed",
        "test_one[missed]": "failed",
        "test_broken": "failed",
    }
    tests = BenchmarkResults.read(tmp_path / "results/peers.json").tests
    assert [len(test.comparisons) for test in tests.values()] == [2, 2, 2, 0, 2, 2]
    met = tests["test_it.py::test_one[met]"].comparisons[0]
    assert (met.ours, met.theirs, met.ratio) == (2, 6, 2)  # the median of the rounds' ratios
