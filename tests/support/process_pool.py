"""Real gloo processes that tests share, because starting them costs more than most tests."""

import gc
import multiprocessing
import os
import socket
import sys
import traceback
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

TIMEOUT_S = 120


class ProcessPool:
    def __init__(self, directory, start_method="forkserver"):
        self._directory = directory
        self._groups = {}
        self._started = 0
        self._context = multiprocessing.get_context(start_method)
        # Imported once for all ranks. transformers takes seconds, so only if these tests use it.
        heavy = ["transformers.modeling_utils"] if "transformers" in sys.modules else []
        self._context.set_forkserver_preload(["pytest", "nexus_bench.harness.worker", *heavy])

    def run(self, world_size, function, *args):
        """Call a module-level `function(*args)` on every rank, and return each rank's result."""
        if world_size not in self._groups:
            self._groups[world_size] = self._start(world_size)
        pipes = [pipe for _, pipe in self._groups[world_size]]
        for pipe in pipes:
            pipe.send((function, args))
        results = {}
        try:
            while waiting := [pipe for pipe in pipes if pipe not in results]:
                ready = wait(waiting, TIMEOUT_S)
                assert ready, "the ranks hang"
                for pipe in ready:
                    error, results[pipe] = pipe.recv()
                    assert not error, f"rank {pipes.index(pipe)} raised:\n{error}"
        except BaseException:
            self._stop(world_size)  # the other ranks may be stuck in a collective
            raise
        return [results[pipe] for pipe in pipes]

    def close(self):
        for world_size in list(self._groups):
            self._stop(world_size)

    def _start(self, world_size):
        self._started += 1
        store = str(self._directory / f"store-{self._started}")
        group = []
        for rank in range(world_size):
            parent_pipe, child_pipe = self._context.Pipe()
            process = self._context.Process(
                target=_serve_calls, args=(rank, world_size, store, child_pipe)
            )
            process.start()
            child_pipe.close()
            group.append((process, parent_pipe))
        return group

    def _stop(self, world_size):
        for process, _ in self._groups.pop(world_size):
            process.kill()
            process.join()


def _serve_calls(rank, world_size, store, pipe):
    gc.freeze()  # or each collection would walk, and so copy, all that was imported
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    torch.set_num_threads(1)
    if sys.platform == "linux":  # or gloo's threads spin whenever they preempt their own rank
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=world_size)
    while True:
        function, args = pipe.recv()
        try:
            pipe.send((None, function(*args)))
        except BaseException:
            pipe.send((traceback.format_exc(), None))
