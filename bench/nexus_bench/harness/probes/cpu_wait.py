"""Measures how long a timed run waits for a CPU that other processes hold."""

import contextlib
import socket
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from nexus.training._utils.process_group import all_gather_objects

_THREADS_DIRECTORY = Path("/proc/self/task")  # on Linux; elsewhere no wait is recorded


class CpuWaitMonitor:
    """Construct it before the first timed sample, and wrap each sample in `watch_sample`."""

    def __init__(self) -> None:
        self._fractions: list[float] = []
        self._started = time.perf_counter()
        self._system_s, self._local_s = _read_system_cpu_seconds(), _read_local_cpu_seconds()

    @contextlib.contextmanager
    def watch_sample(self) -> Iterator[None]:
        """Record the longest time that any thread spends runnable but not running."""
        before, started = _read_run_queue_seconds(), time.perf_counter()
        yield
        elapsed = time.perf_counter() - started
        after = _read_run_queue_seconds()
        waits = (seconds - before.get(thread, 0.0) for thread, seconds in after.items())
        self._fractions.append(max(waits, default=0.0) / elapsed)

    @contextlib.contextmanager
    def exclude_interval(self) -> Iterator[None]:
        """Ignore the time and the CPU use of a pause, during which another run is timed."""
        started, system_s = time.perf_counter(), _read_system_cpu_seconds()
        yield
        self._started += time.perf_counter() - started
        self._system_s += _read_system_cpu_seconds() - system_s

    def compute_wait_fraction(self) -> float:
        """Return the fraction of the median sample that the worst rank waited. All ranks call it.

        A run's own ranks, threads and loader workers also delay each other, which is part of its
        cost. So the result is capped by the CPU time that other processes used.
        """
        elapsed = time.perf_counter() - self._started
        system_s = _read_system_cpu_seconds() - self._system_s
        host = socket.gethostname()
        usage = all_gather_objects((host, _read_local_cpu_seconds() - self._local_s))
        foreign_s = system_s - sum(seconds for name, seconds in usage if name == host)
        fraction = min(statistics.median(self._fractions), max(0.0, foreign_s / elapsed))
        return max(all_gather_objects(fraction))


def _read_run_queue_seconds() -> dict[Path, float]:
    """Return each thread's total run-queue time, from the second field of its `schedstat`."""
    seconds = {}
    for path in _THREADS_DIRECTORY.glob("*/schedstat"):
        with contextlib.suppress(OSError):  # the thread has exited
            seconds[path] = int(path.read_text().split()[1]) / 1e9
    return seconds


def _read_system_cpu_seconds() -> float:
    times = psutil.cpu_times()
    return times.user + times.system + getattr(times, "nice", 0.0)


def _read_local_cpu_seconds() -> float:
    """Return the CPU time of this process and its descendants, including exited ones."""
    seconds = 0.0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            seconds += times.user + times.system + times.children_user + times.children_system
    return seconds
