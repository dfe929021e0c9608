"""Supervises the workers of one run: progress, errors, crashes and timeouts."""

import contextlib
import re
import shutil
import signal
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from pathlib import Path

from nexus_bench.errors import OUT_OF_MEMORY_PATTERN
from nexus_bench.harness.job import GpuMemoryUsage, Job, Pause, RankAssignment
from nexus_bench.records.record import Outcome, Status
from nexus_bench.redaction import anonymize_text
from nexus_bench.runner.processes.client import ForkServer
from nexus_bench.workloads.data.types import Corpus

IDLE_TIMEOUT_S = 600  # without a `timeout`, a run is unlimited while it makes progress
_EXIT_GRACE_PERIOD_S = 1.0
_TIMEOUT_CHECK_INTERVAL_S = 0.25
# The library falls back to eager mode. The cause, such as a full disk, may be transient and is not
# part of the run's key, so the result must not be stored as a success.
_COMPILER_FAILED = "eager (the compiler failed)"
_COMPILER_FAILED_REASON = (
    "the compiler failed; see the log. Fix the cause, "
    "or set TORCHDYNAMO_DISABLE=1 to measure eager steps"
)


def assign_local_ranks(job: Job, gpus: Sequence[str]) -> list[RankAssignment]:
    """Return the rank assignments of a run whose ranks are all on this machine."""
    return [RankAssignment(rank, rank, tuple(gpus)) for rank in range(job.process_count)]


class ActiveRun:
    """Starts one worker for each of `assignments`, and collects their outcome."""

    def __init__(
        self, server: ForkServer, job: Job, corpus: Corpus, assignments: Sequence[RankAssignment]
    ) -> None:
        self.job = job
        self.fraction = 0.0
        self.instance_id = ""
        self.gpu_memory_fraction: float | None = None  # only a run that can share a GPU reports it
        self.log = ""  # the workers' output, set by `close`
        self._server = server
        self._directory = Path(tempfile.mkdtemp(dir=server.scratch_directory))
        self._initial_oom_kill_count = read_oom_kill_count()
        assignments = [
            replace(assignment, rendezvous=assignment.rendezvous or self._directory / "rendezvous")
            for assignment in assignments
        ]
        self._workers = {
            assignment.rank: server.start_run(
                job, corpus, assignment, self._directory / f"rank-{assignment.rank}.log"
            )
            for assignment in assignments
        }
        self._outcomes: dict[int, Outcome] = {}
        self._errors: dict[int, tuple[float, str]] = {}  # arrival time and message, by rank
        self._reaped: set[int] = set()
        self.is_paused = False  # only a run with one rank pauses
        self._start_time = self._last_heartbeat_time = time.monotonic()

    @property
    def pipes(self) -> list[Connection]:
        return [worker.pipe for worker in self._workers.values()]

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._start_time

    def poll(self) -> Outcome | None:
        """Read the workers' messages, and return the outcome, or None if the run is unfinished."""
        for rank, worker in self._workers.items():
            try:
                while worker.pipe.poll():
                    message = worker.pipe.recv()
                    self._last_heartbeat_time = time.monotonic()
                    if isinstance(message, Outcome):
                        if _COMPILER_FAILED in message.code_path.values():
                            return self._build_failure("failed", rank, _COMPILER_FAILED_REASON)
                        reason = anonymize_text(message.reason)  # it may quote the user's own error
                        self._outcomes[rank] = message.model_copy(update={"reason": reason})
                    elif isinstance(message, GpuMemoryUsage):
                        self.gpu_memory_fraction = message.fraction
                    elif isinstance(message, Pause):
                        self.is_paused = True
                    elif isinstance(message, str):
                        self._errors.setdefault(rank, (time.monotonic(), message))
                    else:
                        self.fraction = message
            except (EOFError, OSError):
                # This exit causes any errors that the other ranks raise afterwards.
                return self._handle_worker_exit(rank)
        if self._errors:
            return self._get_first_error()
        if len(self._outcomes) == len(self._workers):
            return self._outcomes[min(self._outcomes)]
        return self._check_timeout()

    def resume(self) -> None:
        """Continue a paused run. The pause counts toward neither `elapsed_s` nor a timeout."""
        now = time.monotonic()
        self._start_time += now - self._last_heartbeat_time
        self._last_heartbeat_time, self.is_paused = now, False
        with contextlib.suppress(OSError):  # `poll` reports a worker that has exited
            self.pipes[0].send(None)

    def wait_for_outcome(self, on_poll: Callable[[], None] = lambda: None) -> Outcome:
        """Return the outcome once the run ends, and close it. `on_poll` is called meanwhile."""
        try:
            while (outcome := self.poll()) is None:
                on_poll()
                wait(self.pipes, _TIMEOUT_CHECK_INTERVAL_S)
            return outcome
        finally:
            self.close()

    def close(self) -> None:
        """Kill the workers, and collect their output in `log`."""
        for worker in self._workers.values():
            worker.kill()
        for rank, worker in self._workers.items():
            if rank not in self._reaped:
                self._server.reap(worker)
            if worker.log.exists() and (output := worker.log.read_text(errors="replace")):
                self.log += f"rank {rank}:\n{anonymize_text(output)}"
        shutil.rmtree(self._directory)

    def dump_stacks(self) -> str:
        """Log each rank's stack, and return a summary of their innermost frames.

        The rarest frame comes first, because a rank that hangs blocks all others in the same frame.
        """
        ranks: dict[str, list[str]] = defaultdict(list)
        for rank, worker in self._workers.items():
            ranks[worker.dump_stack()].append(str(rank))
        frames = sorted(ranks, key=lambda frame: len(ranks[frame]))
        return "; ".join(f"rank {', '.join(ranks[frame])}: {frame}" for frame in frames)

    def _get_first_error(self) -> Outcome | None:
        """Return the first error as an outcome, after a grace period for other ranks to exit.

        A killed rank's sockets can close before its pipe, so other ranks may report errors first.
        """
        rank, (error_time, message) = next(iter(self._errors.items()))
        if (
            len(self._errors) < len(self._workers)
            and time.monotonic() - error_time < _EXIT_GRACE_PERIOD_S
        ):
            return None
        return self._build_failure(
            "oom" if OUT_OF_MEMORY_PATTERN.search(message) else "failed", rank, message
        )

    def _handle_worker_exit(self, rank: int) -> Outcome:
        self._reaped.add(rank)
        code = self._server.reap(self._workers[rank])
        if code == -signal.SIGKILL and read_oom_kill_count() > self._initial_oom_kill_count:
            return self._build_failure("oom", rank, "the system ran out of memory and killed it")
        if code < 0:
            return self._build_failure(
                "failed", rank, f"ended by signal {-code} ({signal.strsignal(-code)})"
            )
        return self._build_failure("failed", rank, f"exited with code {code} and no result")

    def _check_timeout(self) -> Outcome | None:
        limit = self.job.settings.timeout
        if limit is not None and self.elapsed_s > limit:
            reason = f"{self.fraction:.0%} done after the timeout of {limit:g} s"
        elif limit is None and time.monotonic() - self._last_heartbeat_time > IDLE_TIMEOUT_S:
            reason = f"no step finished in {IDLE_TIMEOUT_S} s; set `timeout` to allow slower steps"
        else:
            return None
        if self.job.process_count > 1:
            reason += f"; {self.dump_stacks()}"
        return Outcome(status="timeout", reason=reason)

    def _build_failure(self, status: Status, rank: int, message: str) -> Outcome:
        prefix = f"rank {rank}: " if self.job.process_count > 1 else ""
        return Outcome(status=status, reason=prefix + anonymize_text(message).splitlines()[0][:300])


def read_oom_kill_count() -> int:
    """Return how many processes Linux's OOM killer has killed. SIGKILL alone does not show it."""
    with contextlib.suppress(OSError):
        if count := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(count[1])
    return 0
