"""Runs a part of the GPU benchmarks: in full on a GPU, or in a tiny form on the CPU (`-m slow`).

The tiny form checks the code. It omits contenders that need CUDA, and it has no targets.
"""

import time

import pytest
import torch

from nexus_bench.runner.machine import detect_machine
from peers.gpu.processes import Measurement, measure_contenders


@pytest.fixture(
    params=[
        pytest.param(False, id="cuda", marks=pytest.mark.gpu),
        pytest.param(True, id="tiny", marks=pytest.mark.slow),
    ]
)
def is_tiny(request):
    return request.param


@pytest.fixture
def run_part(request, is_tiny, store_results):
    """Measure the contenders of the given cases, and store the results after each contender."""

    def run_cases(*cases):
        device, start = torch.device("cpu" if is_tiny else "cuda"), time.monotonic()
        capacity = 80e9 if is_tiny else torch.cuda.get_device_properties(device).total_memory
        contenders = {
            (index, name): (contender, case.gigabytes * 1e9 / (0.9 * capacity))
            for index, case in enumerate(cases)
            for name, contender in case.contenders.items()
            if not (is_tiny and contender.needs_cuda)
        }
        results = [{} for _ in cases]
        timeouts = map(request.config.getoption, ("part_timeout", "build_timeout"))
        measurements = measure_contenders(contenders, device, *timeouts, detect_machine().cores)
        store_results([], is_tiny)
        for (index, name), result in measurements:
            results[index][name] = result
            pairs = list(zip(cases, results, strict=True))
            comparisons = [c for case, found in pairs for c in case.build_comparisons(found)]
            store_results(comparisons, is_tiny)
            label = f"{name} ({cases[index].rows[0].what})"
            print(f"\n[{time.monotonic() - start:.0f} s] {label}: {format_result(result)}", end=" ")
        print("", *(c.format_summary() for c in comparisons if c.target and not is_tiny), sep="\n")
        failures = [
            cases[index].find_failure(name, results[index])
            for index, name in contenders
            # A tiny form may lack the reference, and then only has to run.
            if (index, cases[index].reference) in contenders
            or isinstance(results[index][name], str)
        ]
        misses = [c.format_summary() for c in comparisons if not (c.is_met or c.failure or is_tiny)]
        if problems := [*filter(None, failures), *misses]:
            pytest.fail("\n".join(problems), pytrace=False)

    return run_cases


def format_result(result):
    if not isinstance(result, Measurement):
        return f"FAILED: {result}"
    memory = f"{result.peak_bytes / 1e9:.2f} GB, {result.temporary_bytes / 1e9:.2f} temporary"
    return f"{result.seconds * 1e3:.4g} ms, {memory}"
