"""Measures each contender in its own process, so that its failure affects no other contender.

Imports and compilation take far longer than a measurement, so the processes prepare concurrently,
as far as GPU memory allows. While one of them is timed, all others are suspended.
"""

import gc
import math
import multiprocessing
import re
import statistics
import time
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import metadata
from multiprocessing.connection import Connection, wait
from typing import NamedTuple

import psutil
import torch

ROUND_COUNT = 9
ROUND_SECONDS = {"cuda": 0.1, "cpu": 0.0}
TIMING_TIMEOUT = 30  # seconds

Outputs = dict[str, list[float]]


class Workload(NamedTuple):
    run: Callable[[], object]  # one step, which need not synchronize
    outputs: Outputs  # samples of the first steps' results, which must equal the reference's


@dataclass(frozen=True)
class Contender:
    build: Callable[[torch.device], Workload]  # picklable
    package: str | None = None  # a peer's distribution
    needs_cuda: bool = False
    # Builds a workload that has the same kernels and needs little memory, to fill the caches.
    precompile: Callable[[torch.device], Workload] | None = None


class Measurement(NamedTuple):
    seconds: float  # the median time of a step
    peak_bytes: int
    temporary_bytes: int  # the peak, without what stays allocated between steps
    outputs: Outputs
    version: str | None  # of the contender's package


@dataclass
class _Worker:
    key: Hashable
    process: multiprocessing.Process
    connection: Connection
    memory_share: float
    deadline: float  # of the current state
    state: str = "starting"  # then "waiting" for memory, "building" and "running"

    def list_processes(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            root = psutil.Process(self.process.pid)
            return [root, *root.children(recursive=True)]  # the children are Inductor's compilers
        return []

    def kill(self) -> None:
        _signal_all(self.list_processes() if self.process.is_alive() else [], psutil.Process.kill)
        self.process.join(10)
        self.connection.close()

    def receive(self, timeout: float) -> tuple[str, object]:
        try:
            if self.connection.poll(timeout):
                return self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join(10)
            return "finished", f"its process exited with status {self.process.exitcode}"
        return "finished", f"it timed out while {self.state}"

    def proceed(self, state: str, timeout: float) -> None:
        self.state, self.deadline = state, time.monotonic() + timeout
        with suppress(ConnectionError):  # `receive` reports the exit
            self.connection.send(None)


def measure_contenders(
    contenders: Mapping[Hashable, tuple[Contender, float]],
    device: torch.device,
    timeout: float,
    build_timeout: float,
    process_count: int,
) -> Iterator[tuple[Hashable, Measurement | str]]:
    """Yield each key with its measurement, or with the reason why there is none.

    Each contender comes with the share of the device's memory that it needs. They start in order.
    `timeout` limits all of them together, and `build_timeout` each compilation.
    """
    deadline = time.monotonic() + timeout
    queue = [(key, share) for key, (_, share) in contenders.items()]
    workers: list[_Worker] = []
    try:
        while (queue or workers) and time.monotonic() < deadline:
            while queue and len(workers) < process_count:
                key, share = queue.pop(0)
                process, connection = _start_process(contenders[key][0], device)
                workers.append(
                    _Worker(key, process, connection, share, time.monotonic() + build_timeout)
                )
            _admit_waiting_workers(workers, build_timeout)
            ready = wait([worker.connection for worker in workers], timeout=1)
            due = (w for w in workers if w.connection in ready or w.deadline < time.monotonic())
            if not (worker := next(due, None)):
                continue
            state, result = worker.receive(0)
            if state == "waiting":
                worker.state, worker.deadline = state, math.inf
                continue
            if state == "built":
                with _suspend_workers([other for other in workers if other is not worker]):
                    worker.proceed("running", TIMING_TIMEOUT)
                    state, result = worker.receive(TIMING_TIMEOUT)
            worker.kill()
            workers.remove(worker)
            if "out of memory" in str(result) and worker.memory_share < 1:
                queue.append((worker.key, 1.0))  # the other contenders may have held the memory
            else:
                yield worker.key, result
    finally:
        for worker in workers:
            worker.kill()
    for key in [*(worker.key for worker in workers), *(key for key, _ in queue)]:
        yield key, f"it did not finish within the part's timeout of {timeout:g} s"


def _start_process(
    contender: Contender, device: torch.device
) -> tuple[multiprocessing.Process, Connection]:
    # An import may initialize CUDA, which a forked process then cannot use.
    context = multiprocessing.get_context("spawn" if device.type == "cuda" else "forkserver")
    context.set_forkserver_preload(["torch._dynamo", "nexus.training.recipe", "peft"])
    connection, child_connection = context.Pipe()
    process = context.Process(target=_run_worker, args=(contender, device, child_connection))
    process.start()
    child_connection.close()
    return process, connection


def _admit_waiting_workers(workers: list[_Worker], build_timeout: float) -> None:
    for worker in workers:
        used_share = sum(other.memory_share for other in workers if other.state == "building")
        if worker.state == "waiting" and used_share + min(worker.memory_share, 1) <= 1:
            worker.proceed("building", build_timeout)


@contextmanager
def _suspend_workers(workers: list[_Worker]) -> Iterator[None]:
    processes = [process for worker in workers for process in worker.list_processes()]
    start = time.monotonic()
    try:
        _signal_all(processes, psutil.Process.suspend)
        yield
    finally:
        _signal_all(processes, psutil.Process.resume)
        for worker in workers:
            worker.deadline += time.monotonic() - start


def _signal_all(processes: list[psutil.Process], send: Callable[[psutil.Process], None]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            send(process)


def _run_worker(contender: Contender, device: torch.device, connection: Connection) -> None:
    def wait_for_parent(state: str) -> None:
        torch.get_device_module(device).synchronize()
        connection.send((state, None))
        connection.recv()

    try:
        version = contender.package and metadata.version(contender.package)
        if device.type == "cpu":  # a tiny form traces its graphs, and generates no kernels
            torch.set_num_threads(1)
            torch.compiler.set_stance(force_backend="aot_eager")
        if contender.precompile:
            contender.precompile(device)
            torch.compiler.reset()
            gc.collect()
            torch.cuda.empty_cache()
        wait_for_parent("waiting")
        torch.manual_seed(0)
        run, outputs = contender.build(device)
        run()
        wait_for_parent("built")
        result = Measurement(*_measure_steps(run, device), outputs, version)
    except Exception as error:
        traceback.print_exc()
        first_line = f"{type(error).__name__}: {error}".splitlines()[0]
        result = re.sub(r"(/[\w.-]+)+/", "", first_line)[:200]  # published, so without directories
    connection.send(("finished", result))


def _measure_steps(run: Callable[[], object], device: torch.device) -> tuple[float, int, int]:
    def time_round(step_count: int) -> float:
        start = time.perf_counter()
        for _ in range(step_count):
            run()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / step_count

    def time_rounds(step_count: int, round_count: int) -> float:
        return statistics.median(time_round(step_count) for _ in range(round_count))

    # The host runs ahead of the GPU within a round, as it does in training.
    step_count = 1 + int(ROUND_SECONDS[device.type] / time_rounds(1, 3))
    if device.type == "cpu":
        return time_round(step_count), 1, 1
    time_rounds(step_count, 3)  # the suspended processes' kernels finish, and the clock settles
    torch.cuda.reset_peak_memory_stats()
    resident_bytes = torch.cuda.memory_allocated()
    seconds = time_rounds(step_count, ROUND_COUNT)
    peak_bytes = torch.cuda.max_memory_allocated()
    return seconds, peak_bytes, peak_bytes - resident_bytes
