"""`--against`: runs the same command on a base revision, interleaved with the working tree.

The leader is the working tree's process, and the follower is the base revision's. Only one of them
works at a time, in the order that `interleaving` gives.

Either side may be an older version of this code. The messages, `--follow` and the environment
variables must therefore not change.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, NamedTuple

from nexus_bench.errors import ExitCode, InputError, RunnerError
from nexus_bench.harness.preflight.results import CodeDependencies
from nexus_bench.runner.interleaving import SweepEvent, interleave_sweeps
from nexus_bench.runner.repository import Repository

_RESUME_MESSAGE, _FINISHED_MESSAGE = b"turn", b"finished"
_LEADER_ROOT_VARIABLE = "NEXUS_BENCH_LEADER"  # gives the follower the working tree's path
_LOCKSTEP_VARIABLE = "NEXUS_BENCH_LOCKSTEP"  # set by a leader that supports pauses


class Leader:
    """The working tree's end of the connection."""

    def __init__(self, peer: Connection, invocation_id: str) -> None:
        self._peer = peer
        # The follower runs first, so that an error in its matrix is reported early.
        self._reply = self._send_and_wait(invocation_id.encode())

    @property
    def has_peer_exited(self) -> bool:
        return self._reply is None

    def iter_peer_events(self) -> Iterator[SweepEvent]:
        """Run the follower's sweep, and yield whenever it does."""
        while self._reply is not None:
            yield SweepEvent(self._reply)
            self._reply = self._send_and_wait(_RESUME_MESSAGE)

    def interleave_sweep(self, events: Iterator[SweepEvent]) -> None:
        """Run this process's sweep `events` and the follower's to their ends."""
        interleave_sweeps(self.iter_peer_events(), events)

    def check_peer(self) -> None:
        """Do nothing. If the follower has exited, the leader finishes alone."""

    def _send_and_wait(self, message: bytes) -> bytes | None:
        """Return the follower's reply to `message`, or None if it exits."""
        with contextlib.suppress(EOFError, OSError):
            self._peer.send_bytes(message)
            return self._peer.recv_bytes()
        return None


class Follower:
    """The base revision's end of the connection."""

    def __init__(self, peer: Connection) -> None:
        self._peer = peer
        self.is_lockstep = _LOCKSTEP_VARIABLE in os.environ
        self.invocation_id = self._receive().decode()

    def interleave_sweep(self, events: Iterator[SweepEvent]) -> None:
        """Run this process's sweep `events` to its end, and let the leader run at each event."""
        for event in events:
            self._peer.send_bytes(event.value)
            if self._receive() == _FINISHED_MESSAGE:  # from a leader that is an older revision
                interleave_sweeps(events)

    def check_peer(self) -> None:
        """Raise RunnerError if the leader has exited. It sends nothing while the follower runs."""
        if self._peer.poll():
            self._receive()

    def _receive(self) -> bytes:
        try:
            return self._peer.recv_bytes()
        except (EOFError, OSError):
            raise RunnerError(
                "the --against command that started this process has exited"
            ) from None


Interleaver = Leader | Follower


class BaseRevision:
    """The git revision that `--against` compares with. The constructor checks that it is usable.

    Args:
        ref: A git reference.
        matrix: A file in the repository, or the name of a built-in matrix.
        code_dependencies: The modules and packages that the matrix's plug-ins import.
    """

    def __init__(self, ref: str, matrix: Path | str, code_dependencies: CodeDependencies) -> None:
        self._ref, self._code_dependencies, self._matrix = ref, code_dependencies, matrix
        directory = matrix.parent if isinstance(matrix, Path) else Path()
        self._repository = repository = Repository(directory, "--against")
        self._commit = repository.resolve_commit(ref)
        repository.require_editable_install(code_dependencies)
        repository.require_unchanged_extensions(ref, code_dependencies)
        if isinstance(matrix, Path):
            self._matrix = repository.get_relative_path(matrix)
            repository.run_git(
                *("cat-file", "-e", f"{self._commit}:{self._matrix.as_posix()}"),
                error_message=f"{ref} has no {self._matrix}. Commit the matrix there first",
            )

    @contextmanager
    def launch_follower(
        self, output_directory: Path, overrides: Sequence[str], invocation_id: str
    ) -> Iterator[Leader]:
        """Start the sweep in a temporary checkout of this revision, and yield the connection."""
        with tempfile.TemporaryDirectory(prefix="nexus-bench-") as temporary:
            repository, checkout = self._repository, Path(temporary)
            repository.check_out(self._commit, checkout)
            import_path = repository.build_import_path(checkout, self._code_dependencies.files)
            sweep = CheckoutSweep(
                checkout, import_path, str(self._matrix), overrides, output_directory, invocation_id
            )
            try:
                with launch_follower(repository, sweep) as leader:
                    yield leader
            except FollowerError as error:
                if error.exit_code == ExitCode.BAD_INPUT:
                    raise InputError(f"--against: the error above is from {self._ref}.") from None
                raise RunnerError(
                    f"the run of {self._ref} ended with exit code {error.exit_code}"
                ) from None


class CheckoutSweep(NamedTuple):
    """A sweep of the matrix `source`, with the code in the directory `checkout`."""

    checkout: Path
    import_path: Sequence[str]
    source: str
    overrides: Sequence[str]
    output_directory: Path
    invocation_id: str
    reuse_untracked: bool = False


class FollowerError(RunnerError):
    """The follower's command failed. A failed cell does not cause this."""

    def __init__(self, exit_code: int) -> None:
        super().__init__(f"its run ended with exit code {exit_code}")
        self.exit_code = exit_code


@contextmanager
def launch_follower(
    repository: Repository, sweep: CheckoutSweep, stderr: IO[bytes] | None = None
) -> Iterator[Leader]:
    """Start `sweep` in a new process, and yield the connection after its first event.

    Raises:
        FollowerError: If the process exits with a code other than 0.
    """
    leader_end, follower_end = Pipe()
    command = [sys.executable, "-P", "-m", "nexus_bench", "run", sweep.source]
    command += [f"--out={sweep.output_directory.absolute()}", f"--follow={follower_end.fileno()}"]
    command += ["--reuse-untracked"] * sweep.reuse_untracked
    variables = {
        "PYTHONPATH": os.pathsep.join(sweep.import_path),
        _LEADER_ROOT_VARIABLE: str(repository.root),
        _LOCKSTEP_VARIABLE: "1",
    }
    with leader_end:
        with follower_end:
            follower = subprocess.Popen(
                [*command, *(f"--set={assignment}" for assignment in sweep.overrides)],
                cwd=sweep.checkout,
                env=os.environ | variables,
                stdout=subprocess.DEVNULL,
                stderr=stderr,
                pass_fds=[follower_end.fileno()],
                start_new_session=True,
            )
        try:
            leader = Leader(leader_end, sweep.invocation_id)
            if leader.has_peer_exited and follower.wait():
                raise FollowerError(follower.returncode)
            yield leader
            if follower.wait():
                raise FollowerError(follower.returncode)
        finally:
            follower.kill()
            follower.wait()


def require_checkout_imports(code_dependencies: CodeDependencies) -> None:
    """In the follower, raise InputError if a plug-in imports a file of the working tree."""
    repository = Repository(Path(os.environ[_LEADER_ROOT_VARIABLE]), "--against")
    repository.require_checkout_imports(code_dependencies)
