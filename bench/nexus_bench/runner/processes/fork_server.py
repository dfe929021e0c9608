"""The fork server: imports torch once, so that a run starts in milliseconds instead of seconds.

The runner starts a supervisor, which forks the server, which forks the workers. The supervisor
waits for the runner's end of a pipe to close, which happens however the runner exits, and then
kills the process group of the server and the workers.

The server never runs a tensor operation, because a child that is forked after CUDA or a thread pool
has started would hang.
"""

import contextlib
import faulthandler
import os
import pickle
import shutil
import signal
import sys
import time
import traceback
from collections.abc import Iterable
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NoReturn

from nexus_bench.errors import InputError
from nexus_bench.harness.job import Pause
from nexus_bench.redaction import redact_secrets
from nexus_bench.runner.processes.preloading import preload_module
from nexus_bench.runner.processes.visible_gpus import restrict_visible_gpus

WORKER_MODULE = "nexus_bench.harness.worker"
# torch imports its compiler when the first optimizer is built.
PRELOADED_MODULES = ("torch", "torch._dynamo", WORKER_MODULE, "nexus_bench.workloads.decoder")
HEARTBEAT_INTERVAL_S = 0.25


def supervise_server(control: Connection, scratch_directory: Path) -> None:
    """Fork the server. When stdin is readable, kill its process group and delete its files."""
    server = os.fork()
    if server == 0:
        os.setpgid(0, 0)
        _serve_requests(control)
    with contextlib.suppress(ProcessLookupError):
        os.setpgid(server, server)
    control.close()
    sys.stdin.buffer.read(1)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(server, signal.SIGKILL)
    os.waitpid(server, 0)
    shutil.rmtree(scratch_directory, ignore_errors=True)


def _serve_requests(control: Connection) -> NoReturn:
    """Handle requests forever. Payloads stay pickled here, because unpickling imports modules."""
    unsafe_modules: set[str] = set()
    unreaped: set[int] = set()
    corpora: dict[int, bytes] = {}
    _preload_modules(PRELOADED_MODULES, unsafe_modules)
    while True:
        match control.recv():
            case ("share", corpus_id, corpus):
                corpora[corpus_id] = corpus
            case ("preload", modules) if not unreaped:
                _preload_modules(modules, unsafe_modules)
            case ("reap", pid):
                unreaped.discard(pid)
                control.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            case ("fork", request, log, runner_state):
                pipe = Connection(recv_handle(control))
                if (pid := os.fork()) == 0:
                    control.close()
                    try:
                        runner_state.apply()
                        _run_worker(pipe, request, corpora, log)
                    finally:
                        os._exit(1)
                pipe.close()
                unreaped.add(pid)
                control.send(pid)


def _preload_modules(modules: Iterable[str], unsafe_modules: set[str]) -> None:
    """Import `modules` up to the first one that is not fork-safe, since later ones depend on it."""
    for module in modules:
        if module in unsafe_modules or not (module in sys.modules or preload_module(module)):
            unsafe_modules.add(module)
            return


def _run_worker(pipe: Connection, request: bytes, corpora: dict[int, bytes], log: Path) -> None:
    """Execute `request`, sending progress fractions and then a result or an error message."""
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    faulthandler.register(signal.SIGUSR1, output)  # for a run that hangs
    with contextlib.suppress(OSError):  # make the OOM killer prefer this to the runner
        Path("/proc/self/oom_score_adj").write_text("1000")
    if torch := sys.modules.get("torch"):
        # After a fork, the first such call replaces a thread pool, without a lock. Each new thread
        # makes one implicitly, so the loader threads of transformers would race and crash.
        torch.set_num_threads(1)
    last_heartbeat_time = 0.0

    def send_heartbeat(job: Any, progress: float | Pause) -> None:
        nonlocal last_heartbeat_time
        if isinstance(progress, Pause):
            pipe.send(progress)
            pipe.recv()
        elif time.monotonic() - last_heartbeat_time > HEARTBEAT_INTERVAL_S:
            last_heartbeat_time = time.monotonic()
            pipe.send(progress)
            # The second step is the first that holds both activations and optimizer state.
            if job.can_share_gpu and round(progress * job.settings.steps) >= 2:
                pipe.send(resolve_name(f"{WORKER_MODULE}:measure_gpu_memory")())

    try:
        match pickle.loads(request):
            case ("run", job, corpus_id, assignment):
                restrict_visible_gpus(assignment.gpus)  # before any import can initialize CUDA
                run_rank = resolve_name(f"{WORKER_MODULE}:run_rank")
                corpus, heartbeat = pickle.loads(corpora[corpus_id]), partial(send_heartbeat, job)
                pipe.send(run_rank(job, corpus, assignment, heartbeat))
            case ("call", function, arguments):
                pipe.send(_call_function(function, arguments))
    except BaseException as error:
        with contextlib.suppress(OSError):  # the error may be that the log's disk is full
            traceback.print_exc()
            # Redact here too, because the runner lacks the variables that a plug-in has set.
            log.write_text(redact_secrets(log.read_text(errors="replace")))
        pipe.send(redact_secrets(f"{type(error).__name__}: {error}"))
    pipe.recv()  # wait to be killed: exiting now would raise errors on the other ranks too


def _call_function(function: str, arguments: tuple[Any, ...]) -> tuple[str, Any]:
    try:
        return "value", resolve_name(function)(*arguments)
    except InputError as error:
        return "bad input", redact_secrets(str(error))


if __name__ == "__main__":
    supervise_server(Connection(int(sys.argv[1])), Path(sys.argv[2]))
