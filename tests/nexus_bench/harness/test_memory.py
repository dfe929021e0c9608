"""The memory probe against closed-form byte counts and the CPU allocator's events."""

from itertools import accumulate

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from nexus.kernels import can_compile
from nexus_bench.harness.probes.memory_tracker import StorageTracker, count_storage_bytes
from nexus_bench.harness.training import TrainingRun
from nexus_bench.workloads.data.builtin_text import generate_synthetic
from tests.support.jobs import (
    SMALL_PARAMETER_COUNT,
    create_small_job,
    measure_in_process,
    measure_on_ranks,
)

FP32_BYTES = 4 * SMALL_PARAMETER_COUNT
STEP_COUNTER_BYTES = 4 * 21  # AdamW keeps one fp32 count for each of the 21 tensors


@pytest.mark.parametrize(
    ("settings", "weights", "state"),
    [
        ({}, FP32_BYTES, 2 * FP32_BYTES + STEP_COUNTER_BYTES),
        ({"precision": "fp16", "accumulation": 2}, FP32_BYTES, 2 * FP32_BYTES + STEP_COUNTER_BYTES),
        ({"optimizer": "lion", "precision": "bf16"}, FP32_BYTES, FP32_BYTES),
        (
            {"optimizer": "lion", "model": "{layers: 2, width: 32, tied: true}"},
            FP32_BYTES - 4 * 256 * 32,
            FP32_BYTES - 4 * 256 * 32,
        ),
        ({"parallelism": "ddp"}, FP32_BYTES, 2 * FP32_BYTES + STEP_COUNTER_BYTES),
        ({"parallelism": "fsdp2"}, FP32_BYTES // 2, FP32_BYTES + STEP_COUNTER_BYTES),
    ],
)
def test_state_bytes_match_closed_form(ranks, settings, weights, state):
    memory = measure_on_ranks(ranks, create_small_job("memory", **settings)).memory
    assert (memory.param_bytes, memory.grad_bytes) == (weights, weights)
    assert memory.optimizer_bytes == state


def measure_allocator_peak(job):
    """Return the peak bytes of the sixth step, from all allocations including the model's."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        training = TrainingRun(job, generate_synthetic(), lambda fraction: None)
        for _ in range(5):
            training.run_step()
        with torch.profiler.record_function("steady"):
            training.run_step()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda e: e.start_ns())
    steady = next(event.start_ns() for event in events if event.name() == "steady")
    memory = [event for event in events if event.name() == "[memory]"]
    totals = accumulate(event.nbytes() for event in memory)
    return max(t for event, t in zip(memory, totals, strict=True) if event.start_ns() > steady)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"precision": "bf16", "accumulation": 3},
        {"optimizer": "lion", "seq_len": 64},
        {"optimizer": "lion", "batch_size": 1, "seq_len": 2},  # here the update is the peak
    ],
)
def test_peak_matches_cpu_allocator(settings):
    job = create_small_job("memory", **settings)
    assert measure_in_process(job).memory.peak_bytes == pytest.approx(
        measure_allocator_peak(job), rel=0.02
    )


@pytest.mark.skipif(not can_compile("cpu"), reason="needs a C++ compiler")
def test_compiled_update_peak_excludes_eager_temporaries():
    model = "{layers: 1, width: 64, vocab_size: 40000}"
    job = create_small_job(
        "memory", model=model, optimizer="lion", batch_size=1, seq_len=1, clip="none"
    )
    outcome = measure_in_process(job)
    assert outcome.code_path["optimizer"] == "compiled"
    assert outcome.memory.peak_bytes == pytest.approx(measure_allocator_peak(job), rel=0.02)


def test_overflowing_fp16_step_is_not_measured():
    tiny = {"model": "{layers: 1, width: 16}", "batch_size": 4, "seq_len": 8, "steps": 8}
    stable, overflowing = (
        measure_in_process(
            create_small_job(
                "memory", optimizer=f"{{name: lion, lr: {lr}}}", precision="fp16", **tiny
            )
        )
        for lr in (0.001, 1)
    )
    assert overflowing.memory == stable.memory


def test_activations_scale_with_micro_batch_size():
    full_batch, third_batch = (
        measure_in_process(create_small_job("memory", accumulation=n)).memory for n in (1, 3)
    )
    assert third_batch.activation_bytes == pytest.approx(full_batch.activation_bytes / 3, rel=0.02)
    assert (
        full_batch.peak_bytes
        > full_batch.activation_bytes + full_batch.param_bytes + full_batch.optimizer_bytes
    )


def test_sharded_memory_does_not_depend_on_when_gloo_frees_its_buffers(ranks):
    job = create_small_job("memory", parallelism="fsdp2")
    assert len({measure_on_ranks(ranks, job).memory for _ in range(4)}) == 1


def test_tracker_handles_views_resizes_and_frees():
    with StorageTracker() as tracker:
        tensor = torch.zeros(100)
        view = tensor[10:]
        assert tracker.live == count_storage_bytes([tensor, view]) == 400
        tensor.untyped_storage().resize_(1000)
        del tensor
        assert tracker.live == 1000
        del view
        assert (tracker.live, tracker.peak) == (0, 1000)
