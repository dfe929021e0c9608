"""The profile probe: time by phase and by operator, a trace, and the terms of MFU."""

import heapq
import json
import math
import tempfile
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from nexus.training._utils.process_group import all_gather_objects
from nexus_bench.harness.job import Job
from nexus_bench.harness.probes.compilation import force_eager
from nexus_bench.harness.probes.cpu_wait import CpuWaitMonitor
from nexus_bench.harness.probes.profiling.annotations import annotate_phases
from nexus_bench.harness.probes.profiling.timeline import PHASE_RANGES, STEP_RANGE, Timeline
from nexus_bench.harness.probes.profiling.trace import format_trace, parse_trace
from nexus_bench.harness.probes.profiling.utilization import ModelFlopCounter, find_peak_rate
from nexus_bench.harness.training import TrainingFactory, TrainingRun
from nexus_bench.records.record import MAX_CPU_WAIT_FRACTION, Profile

MIN_PROFILED_PASSES = 4  # micro-batches; the size of the profiler's export grows with them
TOP_OPERATOR_COUNT = 10


def measure_profile(job: Job, build: TrainingFactory) -> tuple[TrainingRun, Profile]:
    """Return the profile of the rank that waits least for the others, which sets the step time."""
    device = torch.device(job.settings.device)
    peak = find_peak_rate(device)  # while the device's memory is still free
    training = build()
    period_count = math.ceil(MIN_PROFILED_PASSES / (training.period * job.settings.accumulation))
    step_count = training.period * period_count
    with annotate_phases(training.step):  # also while compiling, or the hooks would recompile
        training.warm_up()
        monitor = CpuWaitMonitor()
        with monitor.watch_sample():
            profiler = training.retry_on_overflow(lambda: _record_steps(training, 1 + step_count))
    is_contended = monitor.compute_wait_fraction() > MAX_CPU_WAIT_FRACTION
    timeline = _load_timeline(profiler, device)
    training.heartbeat(0.5)
    with force_eager(job):  # last, since a dispatch mode disables compiled code
        counter = training.retry_on_overflow(lambda: _count_flops(job, training, step_count))
    local_profile = Profile(
        phases=timeline.sum_phase_times(),
        operator_seconds=_select_largest(timeline.sum_operator_times()),
        operator_bytes=_select_largest(timeline.sum_operator_bytes()),
        model_flops=counter.sum_model_flops() // step_count,
        recomputed_flops=counter.sum_recomputed_flops() // step_count,
        peak_flops_per_s=peak.flops_per_s,
        peak_source=peak.source,
        trace=Profile.encode_trace(format_trace(timeline.list_last_step_events())),
        is_contended=is_contended,
    )
    profiles = all_gather_objects(local_profile)
    return training, min(profiles, key=lambda rank: rank.phases["communication"].busy_s)


def _record_steps(training: TrainingRun, step_count: int) -> profile:
    on_gpu = training.device.type == "cuda"
    activities = [ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * on_gpu
    profiler = profile(activities=activities, profile_memory=True)
    with profiler:  # on exit, it waits for the GPU
        for _ in range(step_count):
            with record_function(STEP_RANGE):
                with record_function(PHASE_RANGES["data"]):
                    batches = next(training.batches)
                training.run_step(batches)
            training.heartbeat(0.0)
    return profiler


def _load_timeline(profiler: profile, device: torch.device) -> Timeline:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "trace.json")
        profiler.export_chrome_trace(str(path))
        entries = json.loads(path.read_text("utf-8", "replace"), strict=False)["traceEvents"]
    return Timeline(parse_trace(entries, device.type), on_gpu=device.type == "cuda")


def _count_flops(job: Job, training: TrainingRun, step_count: int) -> ModelFlopCounter:
    with ModelFlopCounter(training.step, job.settings.parallelism.degrees.tp) as counter:
        for _ in range(step_count):
            training.run_step()
            training.heartbeat(0.5)
    return counter


def _select_largest(values: dict[str, float]) -> dict[str, float]:
    return dict(heapq.nlargest(TOP_OPERATOR_COUNT, values.items(), key=lambda item: item[1]))
