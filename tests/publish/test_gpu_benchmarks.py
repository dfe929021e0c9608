"""The framework of bench/peers/gpu, on contenders with known results and failures."""

import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch

from nexus_bench.errors import InputError
from nexus_bench.techniques import models
from peers.gpu.cases import Case, Row
from peers.gpu.models import DECODERS
from peers.gpu.processes import Contender, Measurement, Workload, measure_contenders
from publish import speed
from publish.archive import Archive, import_results
from publish.comparisons import Benchmark, BenchmarkComparison, BenchmarkResults

CASE = Case(
    size="small",
    contenders={name: Contender(print) for name in ("ours", "slow", "fast")},
    reference="slow",
    tolerances={"loss": 0.01},
    rows=[Row("A step", "ours", ("slow", "fast"), at_least=2)],
    gigabytes=1,
)


def create_measurement(seconds, loss=1.0):
    return Measurement(seconds, 1, 1, {"loss": [loss]}, None)


RESULTS = {name: create_measurement(s) for name, s in [("ours", 1), ("slow", 5), ("fast", 3)]}


def create_results(test_name, comparisons=None, **fields):
    comparisons = comparisons or [BenchmarkComparison(what="A", size="", unit="s", ours=1)]
    entry = Benchmark(
        comparisons=comparisons, hardware="H100", cores=1, versions={"torch": "2.11"}, **fields
    )
    return BenchmarkResults(tests={test_name: entry})


def test_target_is_against_the_fastest_peer():
    target, *others = CASE.build_comparisons(RESULTS)
    assert (target.ratio, target.is_met) == (3, True)
    assert [(c.peer, c.ratio, c.target) for c in others] == [("slow", 5, None), ("fast", 3, None)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"fast": "it crashed"}, "fast: it crashed"),
        ({"ours": "it crashed"}, "ours: it crashed"),
        ({"slow": "it crashed"}, "ours: its results are unchecked"),
        ({"ours": create_measurement(1, loss=1.02)}, "ours: its loss differs from slow's by 2.00%"),
        ({"fast": create_measurement(3, loss=float("nan"))}, "fast: its loss differs"),
    ],
)
def test_target_with_a_failed_contender_is_not_met(changes, message):
    comparisons = list(CASE.build_comparisons(RESULTS | changes))
    page = speed.render_page(create_results("gpu/test_step.py::test_it", comparisons))
    assert "**0 of 1 target met**" in " ".join(page.split())
    assert "**failed**" in page
    assert message in page


def test_import_replaces_a_cpu_file_or_a_gpu_test(tmp_path):
    (tmp_path / "reasons.yaml").touch()
    names = ["test_a.py::old", "test_b.py::a", "gpu/test_a.py::a", "gpu/test_a.py::b"]
    names.append("test_a.py::new")
    for count, name in enumerate(names, start=1):
        create_results(name).write(tmp_path / "new.json")
        import_results("peers", tmp_path / "new.json", tmp_path)
        expected = names[:count] if count < 5 else names[1:]
        assert Archive.read(tmp_path).benchmarks.tests.keys() == set(expected)


def test_tiny_form_is_not_published(tmp_path):
    create_results("gpu/test_head.py::a", is_tiny=True).write(tmp_path / "new.json")
    with pytest.raises(InputError, match="is a tiny form"):
        import_results("peers", tmp_path / "new.json", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["new.json"]


@pytest.mark.parametrize("spec", [models.GptSmallSpec, models.Gpt124mSpec, models.Llama1bSpec])
def test_decoders_have_the_sizes_of_the_presets(spec):
    assert DECODERS[spec.name].items() <= dict(spec()).items()


def build_workload(behavior, marker, device):
    if behavior == "raises":
        raise RuntimeError("no kernel in /home/user/cache/kernel.py\nTraceback")
    if behavior == "exits":
        os._exit(3)
    if behavior == "hangs":
        time.sleep(3600)
    if behavior == "needs all memory" and not marker.exists():
        marker.touch()
        raise torch.OutOfMemoryError("CUDA out of memory")
    return Workload(partial(time.sleep, 0.001), {"loss": [1.0]})


@pytest.mark.slow
def test_each_failure_is_reported_and_the_other_contenders_finish(tmp_path):
    behaviors = ["hangs", "raises", "exits", "needs all memory", "works"]
    contenders = {b: Contender(partial(build_workload, b, tmp_path / "marker")) for b in behaviors}
    contenders["absent"] = Contender(contenders["works"].build, "absent-package")
    shares = {name: (contender, 0.6) for name, contender in contenders.items()}
    results = dict(measure_contenders(shares, torch.device("cpu"), 300, 40, process_count=3))
    assert results.pop("works").seconds >= 0.001
    assert results.pop("needs all memory").outputs == {"loss": [1.0]}
    assert "PackageNotFoundError" in results.pop("absent")
    assert results == {
        "hangs": "it timed out while building",
        "raises": "RuntimeError: no kernel in kernel.py",
        "exits": "its process exited with status 3",
    }


@pytest.mark.slow
def test_every_part_runs_in_its_tiny_form(tmp_path):
    command = ["pytest", "bench/peers/gpu", "-m", "slow", f"--results={tmp_path}/peers.json"]
    subprocess.run([sys.executable, "-m", *command], cwd=Path(__file__).parents[2], check=True)
    tests = BenchmarkResults.read(tmp_path / "peers-tiny.json").tests.values()
    assert len(tests) == 8
    assert all(test.is_tiny and test.comparisons for test in tests)
    assert not (tmp_path / "peers.json").exists()
