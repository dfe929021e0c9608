"""The runner's client for the fork server, which starts runs and function calls in new workers."""

import contextlib
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any

import psutil

from nexus_bench.errors import InputError, RunnerError
from nexus_bench.harness.job import Job, RankAssignment
from nexus_bench.process_tree import kill_process_tree
from nexus_bench.runner.processes.runner_state import RunnerState
from nexus_bench.workloads.data.types import Corpus

STACK_DUMP_TIMEOUT_S = 2
# faulthandler prints the main thread last, and its frames from the innermost to the server's.
_INNERMOST_FRAME = re.compile(r'first\):\n  File "(?:.*/)?(.+)", line (\d+) in (.+)\n(?:  .*\n)*\Z')


@dataclass(frozen=True)
class WorkerProcess:
    process: psutil.Process
    pipe: Connection
    log: Path

    def kill(self) -> None:
        """Kill the worker and its descendants, such as a compiler."""
        kill_process_tree(self.process)
        self.pipe.close()

    def dump_stack(self) -> str:
        """Make the worker write its stack to its log, and return its innermost frame."""
        deadline = time.monotonic() + STACK_DUMP_TIMEOUT_S
        with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError):
            start = self.log.stat().st_size
            self.process.send_signal(signal.SIGUSR1)
            while time.monotonic() < deadline:
                time.sleep(0.05)
                output = self.log.read_bytes()[start:].decode(errors="replace")
                if match := _INNERMOST_FRAME.search(output):
                    return f"in {match[3]} ({match[1]}:{match[2]})"
        return "not responding"


class ForkServer:
    """Starts the fork server's process, and sends it requests."""

    def __init__(self) -> None:
        self.scratch_directory = Path(tempfile.mkdtemp(prefix="nexus-bench-"))
        self.is_running = True
        self._initial_environment = dict(os.environ)
        self._sent_corpora: dict[int, Corpus] = {}  # by id
        self._log = self.scratch_directory / "server.log"
        self._control, child_end = Pipe()
        command = [sys.executable, "-P", "-m", "nexus_bench.runner.processes.fork_server"]
        with child_end, self._log.open("wb") as log:
            self._supervisor = subprocess.Popen(
                [*command, str(child_end.fileno()), str(self.scratch_directory)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[child_end.fileno()],
                # Workers must import the code whose digest is in their records' keys.
                env={**os.environ, "PYTHONPATH": os.pathsep.join(list_import_paths())},
                start_new_session=True,  # only the runner receives Ctrl-C
            )

    def start_run(
        self, job: Job, corpus: Corpus, assignment: RankAssignment, log: Path
    ) -> WorkerProcess:
        if id(corpus) not in self._sent_corpora:
            with self._handle_disconnect():
                self._control.send(("share", id(corpus), pickle.dumps(corpus)))
            self._sent_corpora[id(corpus)] = corpus
        return self._start_worker(("run", job, id(corpus), assignment), log)

    def start_call(self, function: str, arguments: tuple[Any, ...], log: Path) -> WorkerProcess:
        return self._start_worker(("call", function, arguments), log)

    def preload(self, modules: Iterable[str]) -> None:
        """Import `modules` once instead of in every later worker, if forking stays safe."""
        with self._handle_disconnect():
            self._control.send(("preload", tuple(modules)))

    def _start_worker(self, request: tuple[Any, ...], log: Path) -> WorkerProcess:
        # The server outlives a command, and a run must see the variables that its record covers.
        changes = self._initial_environment.items() ^ dict(os.environ).items()
        variables = {name: os.environ.get(name) for name, _ in changes if name != "PYTHONPATH"}
        state = RunnerState(variables, Path.cwd(), list_import_paths())
        parent_end, child_end = Pipe()
        with child_end, self._handle_disconnect():
            self._control.send(("fork", pickle.dumps(request), log, state))
            send_handle(self._control, child_end.fileno(), self._supervisor.pid)
            return WorkerProcess(psutil.Process(self._control.recv()), parent_end, log)

    def reap(self, worker: WorkerProcess) -> int:
        """Wait for `worker`, and return its exit code, or the negated signal that killed it."""
        with self._handle_disconnect():
            self._control.send(("reap", worker.process.pid))
            code: int = self._control.recv()
            return code

    def close(self) -> None:
        """Kill the server and its workers, and wait for them to exit."""
        if self.is_running:
            self.is_running = False
            # An end of file would not arrive while a forked child, such as a data loader's worker,
            # holds a copy of the pipe.
            self._supervisor.communicate(b"\n")
            self._control.close()

    @contextlib.contextmanager
    def _handle_disconnect(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError):
            output = self._log.read_text(errors="replace").strip().splitlines() or ["it was killed"]
            self.close()
            raise RunnerError(f"the fork server has exited: {output[-1]}") from None
        except KeyboardInterrupt:
            self.close()  # the next request would read the reply to this one
            raise


def list_import_paths() -> list[str]:
    """Return `sys.path` as absolute paths, for processes that must import the same code."""
    return list(map(os.path.abspath, sys.path))


_current_server: ForkServer | None = None


def _forget_server() -> None:
    global _current_server
    _current_server = None


os.register_at_fork(after_in_child=_forget_server)  # two processes cannot share its connection


def get_fork_server() -> ForkServer:
    """Return this process's fork server, and start it if it is not running."""
    global _current_server
    if _current_server is None or not _current_server.is_running:
        _current_server = ForkServer()
    return _current_server


class WorkerCrashError(RunnerError):
    """The worker exited without a reply."""


def call_in_worker(function: str, *arguments: Any) -> Any:
    """Call "package.module:function" in a new worker, which may import torch and user code.

    Raises:
        InputError: If the function raises it.
        RunnerError: If the function raises another exception, or the worker crashes.
    """
    server = get_fork_server()
    directory = Path(tempfile.mkdtemp(dir=server.scratch_directory))
    worker = server.start_call(function, arguments, directory / "call.log")
    try:
        reply = worker.pipe.recv()
    except EOFError:
        reply = None
    finally:
        worker.kill()
        code = server.reap(worker)
        shutil.rmtree(directory)
    match reply:
        case ("value", value):
            return value
        case ("bad input", message):
            raise InputError(message)
        case str(error):
            raise RunnerError(f"a check before the sweep failed: {error}")
    cause = f"by signal {-code}" if code < 0 else f"with code {code}"
    raise WorkerCrashError(f"a check before the sweep failed: its process ended {cause}")
