"""The memory probe: bytes by category, the peak of a steady-state step, and its FLOPs."""

import gc
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer

from nexus.training._utils.process_group import all_gather_objects
from nexus.training.mixed_precision.conversion import get_hidden_weights
from nexus_bench.harness.job import Job
from nexus_bench.harness.probes.compilation import force_eager
from nexus_bench.harness.probes.flops import FlopCounter
from nexus_bench.harness.probes.memory_tracker import (
    CpuAllocatorMeter,
    CudaAllocatorMeter,
    StorageTracker,
    count_storage_bytes,
)
from nexus_bench.harness.probes.step_hooks import (
    StaleGradients,
    count_optimizer_state_bytes,
    hook_forward_backward,
    hook_optimizer_updates,
    track_live_gradients,
)
from nexus_bench.harness.training import WARM_UP_UPDATES, TrainingFactory, TrainingRun
from nexus_bench.records.record import Memory

_T = TypeVar("_T")


def measure_memory(job: Job, build: TrainingFactory) -> tuple[TrainingRun, Memory]:
    training, memory = (_measure_on_gpu if job.settings.device == "cuda" else _measure_on_cpu)(
        job, build
    )
    if job.settings.cuda_graph:
        del training
        training, graphed_bytes = _measure_graphed_peak(build)
        peak_bytes = max(memory.peak_bytes, graphed_bytes)  # a graphed run has ordinary steps too
        method = f"{memory.method}, and the memory that it reserves with CUDA graphs"
        memory = memory.model_copy(update={"peak_bytes": peak_bytes, "method": method})
    return training, max(all_gather_objects(memory), key=lambda rank: rank.peak_bytes)


def _warm_up_state(job: Job, training: TrainingRun) -> None:
    """Warm up until a plug-in optimizer's state stops growing, or up to the run's last step.

    L-BFGS, for example, appends to a history in most of its updates.
    """
    if "optimizer" not in job.settings.plugins:
        training.warm_up()
        return
    sizes: list[int] = []
    while len(sizes) < max(WARM_UP_UPDATES, job.settings.steps - training.period):
        training.retry_on_overflow(training.run_step)
        sizes.append(count_optimizer_state_bytes([training.step.optimizer], training.step.model))
        if len(sizes) >= WARM_UP_UPDATES:
            is_growing = sizes[-1] > sizes[-WARM_UP_UPDATES]
            if not any(all_gather_objects(is_growing)):
                return


def _measure_on_gpu(job: Job, build: TrainingFactory) -> tuple[TrainingRun, Memory]:
    training, meter = build(), CudaAllocatorMeter()
    _warm_up_state(job, training)
    readings = training.retry_on_overflow(lambda: MemoryReadings(meter, training))
    with force_eager(job):  # in separate steps, since counting disables compiled code
        _, flops = _run_counting_flops(training, training.run_period)
    return training, readings.to_record(flops, meter.method)


def _measure_graphed_peak(build: TrainingFactory) -> tuple[TrainingRun, int]:
    """Measure reserved bytes, since the allocator counts the temporaries of a graph as free."""
    gc.collect()  # two models may not fit in device memory
    torch.cuda.empty_cache()
    training = build(is_instrumented=False)
    training.warm_up()
    torch.cuda.empty_cache()  # releases the blocks of the ordinary steps, but not the graphs' pool
    torch.cuda.reset_peak_memory_stats()
    training.run_period()
    return training, torch.cuda.max_memory_reserved()


def _measure_on_cpu(job: Job, build: TrainingFactory) -> tuple[TrainingRun, Memory]:
    # Build under the tracker, so that it also sees buffers that only C++ holds, such as DDP's.
    with StorageTracker() as tracker, force_eager(job):
        training = build()
        # `from_pretrained` reads weights in other threads, whose operators the tracker cannot see.
        tracker.track_tensors([*training.step.model.parameters(), *training.step.model.buffers()])
        _warm_up_state(job, training)
        readings, flops = _run_counting_flops(training, lambda: MemoryReadings(tracker, training))

    # Under the tracker, compiled code ran eagerly and allocated extra temporaries.
    training.retry_on_overflow(training.run_step)
    is_update_compiled = training.describe_code_path()["optimizer"].startswith("compiled")
    method = tracker.method
    if job.settings.compiles or (is_update_compiled and training.step.backward_stepper):
        readings, method = _measure_allocator_events(training, readings), CpuAllocatorMeter.method
    elif is_update_compiled:
        readings.update_scratch = _measure_allocator_events(training, readings).update_scratch
        method += ", and the allocator's events for the compiled update"
    return training, readings.to_record(flops, method)


class MemoryReadings:
    """Runs one period of steps and keeps the maximum of each memory reading."""

    def __init__(
        self, meter: StorageTracker | CpuAllocatorMeter | CudaAllocatorMeter, training: TrainingRun
    ) -> None:
        self._meter, self._step = meter, training.step
        self._live_after_forward: list[int] = []
        self.activation_bytes = self.grad_bytes = 0
        self.persistent_bytes = self.live_before_update = self.update_scratch = 0
        self.peak_outside_update = 0
        self.optimizers: set[Optimizer] = set()
        self._measure_period(training)

    def to_record(self, flops: int, method: str) -> Memory:
        model, optimizers = self._step.model, {self._step.optimizer, *self.optimizers}
        return Memory(
            param_bytes=count_storage_bytes(list(model.parameters())),
            layer_bytes=count_storage_bytes(get_hidden_weights(model)),
            grad_bytes=self.grad_bytes,
            optimizer_bytes=count_optimizer_state_bytes(optimizers, model),
            activation_bytes=self.activation_bytes,
            peak_bytes=max(self.peak_outside_update, self.live_before_update + self.update_scratch),
            flops=flops,
            method=method,
        )

    def _measure_period(self, training: TrainingRun) -> None:
        def record_forward_end() -> None:
            self._live_after_forward.append(self._meter.live + stale_gradients.freed_bytes)

        backward_stepper = training.step.backward_stepper
        with (
            track_live_gradients(backward_stepper, self._record_gradient_bytes)
            if backward_stepper
            else nullcontext(),
            hook_forward_backward(training.step, record_forward_end, self._record_gradients),
            hook_optimizer_updates(self._before_update, self._after_update),
        ):
            for _ in range(training.period):
                batches = next(training.batches)
                gc.collect()
                self._meter.reset_peak()
                self._live_after_forward.clear()
                self.persistent_bytes = self._meter.live
                stale_gradients = StaleGradients(training.step.model)
                training.run_step(batches)
                # Use the first micro-batch, since later readings include accumulated gradients.
                activation_bytes = next(iter(self._live_after_forward), 0) - self.persistent_bytes
                self.activation_bytes = max(self.activation_bytes, activation_bytes)
                self.peak_outside_update = max(self.peak_outside_update, self._meter.peak)
                training.heartbeat(0.5)

    def _record_gradients(self, gradients: Any) -> None:
        self._record_gradient_bytes(count_storage_bytes(gradients))

    def _record_gradient_bytes(self, byte_count: int) -> None:
        self.grad_bytes = max(self.grad_bytes, byte_count)

    def _before_update(self, optimizer: Optimizer) -> None:
        self.optimizers.add(optimizer)
        self._record_gradients(
            [p.grad for group in optimizer.param_groups for p in group["params"]]
        )
        self.live_before_update = max(self.live_before_update, self._meter.live)
        self.peak_outside_update = max(self.peak_outside_update, self._meter.peak)
        self._meter.reset_peak()

    def _after_update(self) -> None:
        self.update_scratch = max(self.update_scratch, self._meter.peak - self.live_before_update)
        self._meter.reset_peak()


def _run_counting_flops(training: TrainingRun, run_period: Callable[[], _T]) -> tuple[_T, int]:
    def run_and_count() -> tuple[_T, int]:
        with FlopCounter() as counter:
            return run_period(), counter.flops // training.period

    return training.retry_on_overflow(run_and_count)


def _measure_allocator_events(training: TrainingRun, tracked: MemoryReadings) -> MemoryReadings:
    training.warm_up()
    with CpuAllocatorMeter(live=tracked.persistent_bytes) as meter:
        return training.retry_on_overflow(lambda: MemoryReadings(meter, training))
