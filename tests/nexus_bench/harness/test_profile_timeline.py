"""The reduction of a trace, on traces whose right answer is known and against torch's own table."""

import json
import random

import pytest
import torch
from torch.profiler import profile, record_function

from nexus_bench.harness.probes.profiling import trace as trace_module
from nexus_bench.harness.probes.profiling.timeline import (
    Span,
    Timeline,
    find_span,
    resolve_overlaps,
)
from nexus_bench.harness.probes.profiling.trace import Event, format_trace, parse_trace

MAIN, AUTOGRAD, GLOO, STREAM, NCCL_STREAM = 1, 2, 3, 7, 20


def create_event(category, name, start, end, thread=MAIN, **args):
    times = {"ts": start, "dur": end - start}
    return {"ph": "X", "cat": category, "name": name, "tid": thread, "args": args, **times}


def create_kernel(name, launch, start, end, thread=MAIN, stream=STREAM, api="cuda_runtime"):
    return [
        create_event(api, "launch", launch, launch + 1, thread, correlation=launch),
        create_event("kernel", name, start, end, stream, correlation=launch),
    ]


# The first step ends at 0. The second has data until 10, forward until 30 and backward until 60.
STEPS = [
    create_event("user_annotation", "nexus::step", -100, 0),
    create_event("user_annotation", "nexus::step", 0, 100),
    create_event("user_annotation", "nexus::data", 0, 10),
    create_event("user_annotation", "nexus::backward", 30, 60),
    create_event("cpu_op", "autograd::engine::evaluate_function: MmBackward0", 31, 59, AUTOGRAD),
]


def sum_microseconds(entries, on_gpu):
    timeline = Timeline(parse_trace(STEPS + entries, "cuda" if on_gpu else "cpu"), on_gpu)
    phases = {
        phase: (round(1e6 * time.busy_s), round(1e6 * time.idle_s))
        for phase, time in timeline.sum_phase_times().items()
    }
    return phases, {name: round(1e6 * s) for name, s in timeline.sum_operator_times().items()}


def test_queued_kernels_keep_their_launch_phase_and_hide_communication():
    entries = [
        *create_kernel("previous step", -50, -40, 150),
        create_event("cpu_op", "aten::mm", 14, 18),
        *create_kernel("gemm", 15, 150, 250),
        create_event("cpu_op", "aten::mm", 34, 38, AUTOGRAD),
        *create_kernel("gemm", 35, 252, 450, AUTOGRAD, api="cuda_driver"),
        *create_kernel("ncclDevKernel_AllReduce", 40, 300, 480, AUTOGRAD, NCCL_STREAM),
        *create_kernel("adam", 70, 480, 500),
        create_event("gpu_user_annotation", "nexus::step", 150, 500, STREAM),
    ]
    phases, operators = sum_microseconds(entries, on_gpu=True)
    assert phases == {
        "data": (0, 0),
        "forward": (100, 0),
        "backward": (198, 2),
        "communication": (30, 0),
        "optimizer": (20, 0),
    }
    assert operators == {"aten::mm": 298, "ncclDevKernel_AllReduce": 30, "adam": 20}


def test_idle_gpu_waits_for_the_phase_of_the_host():
    entries = [*create_kernel("a", 15, 16, 18), *create_kernel("b", 35, 36, 40, AUTOGRAD)]
    phases, _ = sum_microseconds(entries, on_gpu=True)
    assert list(phases.values()) == [(0, 10), (2, 18), (4, 26), (0, 0), (0, 40)]


def test_gpu_trace_without_kernels_is_an_error():
    with pytest.raises(RuntimeError, match="recorded no GPU kernel"):
        sum_microseconds([], on_gpu=True)


def test_gloo_counts_only_while_no_operator_computes():
    entries = [
        create_event("cpu_op", "PostBackwardFunction", 32, 58, AUTOGRAD),
        create_event("cpu_op", "aten::mm", 35, 45, AUTOGRAD),
        create_event("user_annotation", "gloo:all_reduce", 40, 55, GLOO),
        create_event("cpu_op", "aten::copy_", 46, 54, GLOO),
    ]
    phases, _ = sum_microseconds(entries, on_gpu=False)
    assert [busy for busy, _ in phases.values()] == [10, 20, 20, 10, 40]


@pytest.mark.parametrize("seed", range(20))
def test_each_instant_goes_to_the_lowest_order(seed):
    rng = random.Random(seed)
    spans = [Span(*sorted(rng.choices(range(50), k=2)), (rng.random(),)) for _ in range(12)]
    parts = resolve_overlaps(spans)
    winners = [
        min((s.order for s in spans if s.start <= t < s.end), default=None) for t in range(50)
    ]
    assert [(part := find_span(parts, t)) and part.order for t in range(50)] == winners
    assert sum(part.end - part.start for part in parts) == sum(map(bool, winners))


def test_operators_agree_with_torch_table(tmp_path):
    operand = torch.ones(128, 128)
    with profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profiler:
        with record_function("nexus::step"):
            pass
        for _ in range(2):
            with record_function("nexus::step"):
                (operand @ operand).exp().exp()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    entries = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    timeline = Timeline(parse_trace(entries, "cpu"), on_gpu=False)
    (expected,) = [row for row in profiler.key_averages() if row.key == "aten::mm"]
    seconds = timeline.sum_operator_times()["aten::mm"]
    assert 2e6 * seconds == pytest.approx(expected.self_cpu_time_total, abs=0.1)
    assert timeline.sum_operator_bytes() == {"aten::mm": 65536, "aten::exp": 2 * 65536}


def test_large_trace_keeps_its_longest_events(monkeypatch):
    monkeypatch.setattr(trace_module, "MAX_SHARED_EVENTS", 3)
    events = [Event(1000 + n, 1000 + 2 * n, "op", "cpu_op", 4242) for n in range(10)]
    content = json.loads(format_trace(events))
    kept = [(e["ts"], e["dur"], e["tid"]) for e in content["traceEvents"] if e["ph"] == "X"]
    assert (kept, content["omittedEvents"]) == ([(0, 7, 1), (1, 8, 1), (2, 9, 1)], 7)
