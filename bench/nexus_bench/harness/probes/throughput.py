"""The throughput probe: the steady-state step time, with no other instrumentation."""

import math
import multiprocessing
import resource
import statistics
import time

import torch

from nexus.training._utils.process_group import all_gather_objects
from nexus_bench.harness.job import Job, Pause
from nexus_bench.harness.probes.compilation import get_compilation_stats
from nexus_bench.harness.probes.cpu_wait import CpuWaitMonitor
from nexus_bench.harness.training import DivergedError, TrainingFactory, TrainingRun
from nexus_bench.records.record import Throughput

MIN_SAMPLE_S = 0.05  # amortizes the timer and the GPU synchronization
SAMPLE_COUNT = 9
SLOW_SAMPLE_S = 0.25  # a sample this long averages out short disturbances by itself
SLOW_SAMPLE_COUNT = 3
RESUME_WARMUP_S = 0.01  # refills the caches, and outlasts the other run's OpenMP spin-wait


def measure_throughput(job: Job, build: TrainingFactory) -> tuple[TrainingRun, Throughput]:
    started = time.perf_counter()
    training = build()
    build_end = _read_synchronized_time(training.device)
    training.warm_up()
    warmup_end = _read_synchronized_time(training.device)
    compilation = get_compilation_stats(job)

    # All ranks must run the same number of steps, so they use the slowest rank's time.
    period = math.lcm(training.period, training.batches.period)
    period_s = max(all_gather_objects(_time_steps(training, period)))
    steps = period * math.ceil(MIN_SAMPLE_S / period_s)
    sample_count = SAMPLE_COUNT if period_s < SLOW_SAMPLE_S else SLOW_SAMPLE_COUNT
    samples: list[float] = []
    is_lockstep, monitor = _can_pause(job), CpuWaitMonitor()
    sample_starts: list[float] = []
    for index in range(sample_count):
        training.heartbeat(index / sample_count)
        if is_lockstep:
            with monitor.exclude_interval():
                training.heartbeat(Pause())
            if period_s < SLOW_SAMPLE_S:
                _time_steps(training, math.ceil(RESUME_WARMUP_S * period / period_s))
        sample_starts.append(time.monotonic())
        with monitor.watch_sample():
            samples.append(_time_steps(training, steps) / steps)
    span = sample_starts[0], time.monotonic()
    cpu_wait_fraction = monitor.compute_wait_fraction()
    if is_lockstep:
        training.heartbeat(Pause())  # for the other run's last sample
    step_s, settings = statistics.median(samples), job.settings
    update_s, data_wait_fraction = _measure_step_breakdown(training, steps)
    if settings.cuda_graph:
        training.run_step()  # the record names the last step's code path, which the hooks changed
    eval_s = _time_evaluation(training) if settings.eval_interval or settings.eval_mode else None
    return training, Throughput(
        step_s=step_s,
        samples_s=samples,
        startup_s=build_end - started,
        warmup_s=warmup_end - build_end,
        compilation=compilation,
        update_s=update_s,
        wait_share=data_wait_fraction,
        cpu_wait_fraction=cpu_wait_fraction,
        lockstep_span=span if is_lockstep else None,
        eval_s=eval_s,
        eval_share=eval_s and eval_s / (eval_s + settings.steps_between_evaluations * step_s),
    )


def _can_pause(job: Job) -> bool:
    # A loader's workers would prefetch during a pause, which hides their cost.
    has_workers = bool(multiprocessing.active_children())
    peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak_bytes <= job.max_paused_bytes and not has_workers


def _measure_step_breakdown(training: TrainingRun, steps: int) -> tuple[float | None, float]:
    """Return the optimizer's seconds per step, and the fraction of time spent waiting for data.

    This uses separate steps, because timing inside a step synchronizes the GPU.
    """
    optimizer, device = training.step.optimizer, training.device
    signed_timestamps: list[float] = []
    data_wait_s = 0.0
    with (
        optimizer.register_step_pre_hook(
            lambda *_: signed_timestamps.append(-_read_synchronized_time(device))
        ),
        optimizer.register_step_post_hook(
            lambda *_: signed_timestamps.append(_read_synchronized_time(device))
        ),
    ):
        start = _read_synchronized_time(device)
        for _ in range(steps):
            request_time = _read_synchronized_time(device)
            batches = next(training.batches)
            data_wait_s += time.perf_counter() - request_time
            training.run_step(batches)
        elapsed = _read_synchronized_time(device) - start
    return math.fsum(signed_timestamps) / steps or None, data_wait_s / elapsed


def _time_evaluation(training: TrainingRun) -> float:
    def time_once() -> float:
        training.heartbeat(1.0)
        start = _read_synchronized_time(training.device)
        training.score()
        return _read_synchronized_time(training.device) - start

    first_s = max(all_gather_objects(time_once()))  # builds the batches, and may compile
    count = SAMPLE_COUNT if first_s < SLOW_SAMPLE_S else SLOW_SAMPLE_COUNT
    return statistics.median(time_once() for _ in range(count))


def _time_steps(training: TrainingRun, steps: int) -> float:
    start = _read_synchronized_time(training.device)
    for _ in range(steps):
        result = training.run_step()
    elapsed = _read_synchronized_time(training.device) - start
    if not all(all_gather_objects(bool(result.loss.isfinite()))):
        raise DivergedError("the loss became non-finite while the step was timed")
    return elapsed


def _read_synchronized_time(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
