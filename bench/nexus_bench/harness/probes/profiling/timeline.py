"""Assigns each instant of the profiled steps to exactly one phase, so that the phases add up.

The host's phase is a function of time alone: while autograd's thread runs a backward pass, the
thread that called it is blocked inside the range that marks it. A kernel has the host's phase at
its launch, whenever it runs. Communication counts only while no computation overlaps it.
"""

import heapq
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from operator import attrgetter
from typing import Final, NamedTuple

from nexus_bench.harness.probes.profiling.trace import (
    DEVICE_CATEGORIES,
    LAUNCH_CATEGORIES,
    Event,
    Trace,
)
from nexus_bench.records.record import PHASES, Phase, PhaseTime

STEP_RANGE: Final = "nexus::step"
HESSIAN_RANGE: Final = "nexus::hessian"
PHASE_RANGES: Final[dict[Phase, str]] = {phase: f"nexus::{phase}" for phase in PHASES}

_AUTOGRAD_PREFIX = "autograd::engine::"
_COLLECTIVE_PREFIXES = ("c10d::", "_c10d_functional::", "nccl")
# Other operators allocate through these, and are charged for it.
_ALLOCATOR_PREFIXES = ("aten::empty", "aten::new_empty", "aten::resize_")
_SECONDS_PER_TICK = 1e-6


class Span(NamedTuple):
    """A claim on a range of time. Where spans overlap, that with the lowest `order` wins."""

    start: float
    end: float
    order: tuple[float, ...]
    phase: Phase = "forward"
    operator: str = ""
    is_idle: bool = False  # no kernel is running on the GPU


def resolve_overlaps(spans: Iterable[Span]) -> list[Span]:
    """Return the winning part of each span, in order of time."""
    pending = sorted(spans, key=attrgetter("start"), reverse=True)
    boundaries = sorted({time for span in pending for time in (span.start, span.end)})
    active: list[tuple[tuple[float, ...], Span]] = []
    parts: list[Span] = []
    previous = None
    for start, end in pairwise(boundaries):
        while pending and pending[-1].start <= start:
            heapq.heappush(active, (pending[-1].order, pending.pop()))
        while active and active[0][1].end <= start:
            heapq.heappop(active)
        if active:
            winner = active[0][1]
            part_start = parts.pop().start if winner is previous else start
            parts.append(winner._replace(start=part_start, end=end))
            previous = winner
    return parts


def find_span(spans: list[Span], time: float) -> Span | None:
    """Return the one of the sorted, disjoint `spans` that contains `time`."""
    index = bisect_right(spans, time, key=attrgetter("start")) - 1
    return spans[index] if index >= 0 and time < spans[index].end else None


class Timeline:
    """The steps of a trace. The first one only fills the GPU's queue, and is not counted."""

    def __init__(self, trace: Trace, on_gpu: bool) -> None:
        self._trace = trace
        self._steps = sorted(event for event in trace.events if event.name == STEP_RANGE)
        self._step_count = len(self._steps) - 1
        self._host_phases = resolve_overlaps(self._iter_phase_spans())
        self._host_operators = resolve_overlaps(self._iter_operator_spans())
        self._launch_times = {
            event.correlation: event.start for event in trace.select_events(*LAUNCH_CATEGORIES)
        }
        self._kernels = trace.select_events(*DEVICE_CATEGORIES)
        if on_gpu and not self._kernels:
            raise RuntimeError(
                "torch's profiler recorded no GPU kernel, so CUPTI is unavailable or another "
                "profiler holds it. Remove `profile` from `measure`, or end the other profiler"
            )
        start = self._get_completion_time(self._steps[0])
        self._spans = [
            span._replace(start=max(span.start, start))
            for span in resolve_overlaps(
                self._iter_gpu_spans() if on_gpu else self._iter_cpu_spans()
            )
            if span.end > start
        ]

    def sum_phase_times(self) -> dict[Phase, PhaseTime]:
        """Return the mean seconds per step of each phase."""
        seconds: dict[tuple[Phase, bool], float] = defaultdict(float)
        for span in self._spans:
            seconds[span.phase, span.is_idle] += self._get_seconds_per_step(span)
        return {
            phase: PhaseTime(busy_s=seconds[phase, False], idle_s=seconds[phase, True])
            for phase in PHASES
        }

    def sum_operator_times(self) -> dict[str, float]:
        """Return the mean seconds per step of each operator, without those that it calls."""
        seconds: dict[str, float] = defaultdict(float)
        for span in filter(attrgetter("operator"), self._spans):
            seconds[span.operator] += self._get_seconds_per_step(span)
        return seconds

    def sum_operator_bytes(self) -> dict[str, float]:
        """Return the mean bytes that each operator allocates per step, freed or not."""
        byte_counts: dict[str, float] = defaultdict(float)
        for time, byte_count in self._trace.allocations:
            if time >= self._steps[1].start and (span := find_span(self._host_operators, time)):
                byte_counts[span.operator] += byte_count / self._step_count
        return byte_counts

    def list_last_step_events(self) -> list[Event]:
        """Return the events of the last step, and a track of the host's phases."""
        phases = [Event(s.start, s.end, s.phase, "phase", "phases") for s in self._host_phases]
        return [
            event
            for event in (*phases, *self._trace.events)
            if self._steps[-1].start <= self._get_launch_time(event) < self._steps[-1].end
        ]

    def _iter_phase_spans(self) -> Iterator[Span]:
        phase_by_range = {name: phase for phase, name in PHASE_RANGES.items()}
        annotations = self._trace.select_events("user_annotation")
        for event in annotations:
            if event.name == HESSIAN_RANGE:  # with the passes inside it
                yield Span(event.start, event.end, (0,), "optimizer")
            elif event.name.startswith("Optimizer.zero_grad#"):
                yield Span(event.start, event.end, (1, -event.start), "optimizer")
            elif phase := phase_by_range.get(event.name):
                yield Span(event.start, event.end, (1, -event.start), phase)
        # A custom step can compute its loss, clip and update without a module or an optimizer.
        ends = [event.end for event in annotations if event.name == PHASE_RANGES["backward"]]
        for step in self._steps:
            boundary = max((end for end in ends if step.start < end <= step.end), default=step.end)
            yield Span(step.start, boundary, (2,), "forward")
            yield Span(boundary, step.end, (2,), "optimizer")

    def _iter_operator_spans(self) -> Iterator[Span]:
        """Yield the operators of the step's thread and of autograd's. The innermost one wins."""
        operators = self._trace.select_events("cpu_op")
        threads = {event.thread for event in operators if event.name.startswith(_AUTOGRAD_PREFIX)}
        threads.add(self._steps[0].thread)
        for event in operators:
            is_helper = event.name.startswith((_AUTOGRAD_PREFIX, *_ALLOCATOR_PREFIXES))
            if event.thread in threads and not is_helper:
                yield Span(event.start, event.end, (-event.start, event.end), operator=event.name)

    def _iter_cpu_spans(self) -> Iterator[Span]:
        """Yield what the step's thread does. It waits if gloo is active and it is not computing."""
        for span in self._iter_operators_by_phase():
            if span.operator.startswith(_COLLECTIVE_PREFIXES):
                yield span._replace(order=(0,), phase="communication")
            else:  # a wait can be inside an autograd function, such as FSDP2's
                computes = span.operator.startswith("aten::") or "Compiled" in span.operator
                yield span._replace(order=(0 if computes else 2,))
        for event in self._trace.events:
            if event.name.startswith("gloo:"):
                yield Span(event.start, event.end, (1,), "communication", event.name)
        yield from (span._replace(order=(3,)) for span in self._host_phases)

    def _iter_operators_by_phase(self) -> Iterator[Span]:
        """Divide the host's operators where the phase changes, as at a hook that updates."""
        for span in self._host_operators:
            start = span.start
            while start < span.end and (host := find_span(self._host_phases, start)):
                yield span._replace(start=start, end=min(span.end, host.end), phase=host.phase)
                start = host.end

    def _iter_gpu_spans(self) -> Iterator[Span]:
        """Yield what the GPU runs, or else the kernel or the host's phase that it waits for."""
        for kernel in self._kernels:
            launch_time = self._get_launch_time(kernel)
            if not (host := find_span(self._host_phases, launch_time)):
                continue
            if kernel.name.startswith(_COLLECTIVE_PREFIXES):
                span = Span(kernel.start, kernel.end, (2,), "communication", kernel.name)
            else:
                caller = find_span(self._host_operators, launch_time)
                order = (0 if kernel.category == "kernel" else 1, kernel.start)
                operator = caller.operator if caller else kernel.name
                span = Span(kernel.start, kernel.end, order, host.phase, operator)
            yield span
            if launch_time < kernel.start:
                yield Span(launch_time, kernel.start, (3, kernel.start), span.phase, is_idle=True)
        yield from (span._replace(order=(4,), is_idle=True) for span in self._host_phases)

    def _get_launch_time(self, event: Event) -> float:
        return self._launch_times.get(event.correlation, event.start)

    def _get_completion_time(self, step: Event) -> float:
        launched = (k.end for k in self._kernels if self._get_launch_time(k) < step.end)
        return max([step.end, *launched])

    def _get_seconds_per_step(self, span: Span) -> float:
        return (span.end - span.start) * _SECONDS_PER_TICK / self._step_count
