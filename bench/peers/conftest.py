"""Fixtures that interleave a benchmark with its peers, check its target, and store its result.

    def test_lion(time_interleaved, compare):
        ours, theirs = time_interleaved(lion.step, timms.step, rounds=40)
        compare("Lion's step", "28M weights", ours, theirs, "timm", package="timm", at_least=2)

A test's comparisons are checked when it returns, so one miss hides no other result. They replace
that test's entry in the results file, from which docs/speed.md is generated.
"""

import statistics
import time
from functools import partial
from importlib import metadata
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from nexus_bench.runner.machine import detect_machine
from nexus_bench.runner.provenance import get_git_commit
from publish.comparisons import Benchmark, BenchmarkComparison, BenchmarkResults


def pytest_addoption(parser):
    parser.addoption("--results", type=Path, default="results/peers.json", help="file to update")
    parser.addoption("--part-timeout", type=float, default=450, help="seconds for one GPU part")
    parser.addoption("--build-timeout", type=float, default=200, help="seconds for one contender")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _restore_thread_count():
    thread_count = torch.get_num_threads()
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture
def time_interleaved(benchmark):
    """Time calls interleaved, so that drift affects all equally. Returns seconds per round."""

    def time_calls(ours, *others, rounds, warmup=1):
        seconds = [[] for _ in others]

        def time_peers():
            for call, times in zip(others, seconds, strict=True):
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)

        benchmark.pedantic(ours, setup=time_peers, rounds=rounds, warmup_rounds=warmup)
        return [list(benchmark.stats.stats.data), *(times[warmup:] for times in seconds)]

    return time_calls


class ComparisonRecorder:
    def __init__(self):
        self.comparisons, self.tolerated = [], []

    def __call__(
        self, what, size, ours, theirs=None, peer=None, *, package=None, unit="s", **target
    ):
        """Record the costs `ours` and `theirs`: two numbers, or two lists of interleaved timings.

        `package` is the peer's distribution. The target is `at_least` for theirs / ours, or
        `at_most` for ours / theirs; without a peer, it bounds `ours` itself. A known miss has a
        `cause`, and still fails if it is worse than `tolerated`.
        """
        self.tolerated.append(target.pop("tolerated", None))
        assert target.keys() <= {"at_least", "at_most", "cause"}
        assert (theirs is None) == (peer is None)
        values = {"ours": statistics.median(_as_list(ours))}
        if peer:
            pairs = zip(_as_list(theirs), _as_list(ours), strict=True)
            values["theirs"] = statistics.median(_as_list(theirs))
            values["ratio"] = statistics.median(t / o for t, o in pairs)
        package = package and f"{package} {metadata.version(package)}"
        names = {"what": what, "size": size, "unit": unit, "peer": peer, "package": package}
        self.comparisons.append(comparison := BenchmarkComparison(**names, **values, **target))
        print(f"\n{comparison.format_summary()}", end=" ")

    def check_targets(self):
        misses = [
            (c, worst)
            for c, worst in zip(self.comparisons, self.tolerated, strict=True)
            if not c.is_met
        ]
        text = "; ".join(comparison.format_summary() for comparison, _ in misses)
        if any(not (c.cause and worst is not None and c.is_within(worst)) for c, worst in misses):
            pytest.fail(text, pytrace=False)
        if misses:
            pytest.xfail(f"{text}: {misses[0][0].cause}")


def _as_list(cost):
    return cost if isinstance(cost, list | tuple) else [cost]


@pytest.fixture
def compare():
    return ComparisonRecorder()


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    compare = pyfuncitem.funcargs.get("compare")
    if compare is None:
        return (yield)
    _store_results(pyfuncitem, [])  # a test that raises must not leave a stale result
    result = yield
    _store_results(pyfuncitem, compare.comparisons)
    compare.check_targets()
    return result


@pytest.fixture
def store_results(request):
    return partial(_store_results, request.node)


def _store_results(test, comparisons, is_tiny=False):
    machine, path = detect_machine(), test.config.getoption("results")
    path = path.with_stem(f"{path.stem}-tiny") if is_tiny else path
    file = test.path.relative_to(Path(__file__).parent).as_posix()
    entry = Benchmark(
        comparisons=comparisons,
        hardware=", ".join([machine.processor, *{gpu.name for gpu in machine.gpus}]),
        cores=machine.cores,
        versions=dict(machine.versions),
        commit=get_git_commit(test.path.parent),
        is_tiny=is_tiny or None,
    )
    with FileLock(path.with_suffix(".lock")):
        stored = BenchmarkResults.read(path).tests if path.exists() else {}
        BenchmarkResults(tests=stored | {f"{file}::{test.name}": entry}).write(path)
