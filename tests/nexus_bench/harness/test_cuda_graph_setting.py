"""The `cuda_graph` setting, and the host's waits in the suite's training loop."""

from contextlib import ExitStack

import pytest
import torch

from nexus.training.monitoring.gradient_monitor import INSPECTION_WINDOW
from nexus_bench.harness.worker import measure_job
from nexus_bench.runner.preparation import get_corpus
from nexus_bench.spec.compatibility import get_skip_reason
from tests.support.cuda_graphs import simulate_cuda_graphs
from tests.support.host_reads import defer_health_checks, record_host_waits
from tests.support.jobs import create_small_job, measure_in_process


def test_cell_is_skipped_on_cpu():
    settings = create_small_job("throughput", cuda_graph=True).settings
    assert get_skip_reason(settings, ()) == "cuda_graph replays CUDA graphs, so it needs a GPU"


@pytest.mark.slow
def test_graphed_run_ends_with_the_weights_of_an_ordinary_run():
    with simulate_cuda_graphs():
        graphed = measure_in_process(create_small_job("convergence", cuda_graph=True))
    ordinary = measure_in_process(create_small_job("convergence"))
    assert graphed.convergence.weights_digest == ordinary.convergence.weights_digest
    assert graphed.convergence.curve == ordinary.convergence.curve
    assert graphed.code_path["cuda graph"] == "forward and backward"
    assert "cuda_graph=True" in graphed.code


@pytest.mark.slow
def test_timed_run_records_the_code_path_of_its_timed_steps():
    with simulate_cuda_graphs():
        outcome = measure_in_process(
            create_small_job("throughput", cuda_graph=True, optimizer="lion")
        )
    assert outcome.code_path["cuda graph"] == "whole step"


@pytest.mark.slow
def test_peak_is_the_reserved_memory_of_a_graphed_run(monkeypatch):
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda: 2**40)
    with simulate_cuda_graphs():
        outcome = measure_in_process(create_small_job("memory", cuda_graph=True, optimizer="lion"))
    assert outcome.code_path["cuda graph"] == "whole step"
    assert outcome.memory.peak_bytes == 2**40 > outcome.memory.activation_bytes > 0


@pytest.mark.gpu
def test_peak_includes_the_pool_of_the_graphs():
    ordinary, graphed = (
        measure_in_process(create_small_job("memory", device="cuda", cuda_graph=cuda_graph)).memory
        for cuda_graph in (False, True)
    )
    assert graphed.peak_bytes > ordinary.peak_bytes


@pytest.mark.gpu
@pytest.mark.parametrize("probe", ["convergence", "throughput", "memory"])
def test_each_probe_runs_on_gpu(probe):
    job = create_small_job(probe, device="cuda", cuda_graph=True, optimizer="lion", steps=20)
    assert measure_in_process(job).status == "ok"


def test_convergence_run_does_not_wait_between_evaluations():
    job = create_small_job("convergence", steps=INSPECTION_WINDOW + 4, eval_interval=100)
    waits_by_step = []

    def record_next_step(fraction):
        stack.close()
        if INSPECTION_WINDOW <= round(fraction * job.settings.steps) < job.settings.steps - 1:
            waits_by_step.append(stack.enter_context(record_host_waits()))

    with defer_health_checks(), ExitStack() as stack:
        measure_job(job, get_corpus(job.settings), record_next_step)
    assert waits_by_step == [[], [], []]
