"""Observes the files, variables and other inputs that a user's code accesses in this process.

Python's audit events report opened files, directory listings, subprocesses and connections. Three
things raise no event, and are wrapped instead: `os.environ`, `os.stat`, and the functions through
which native readers receive a path. The call stack attributes each access. A
training step normally makes none of these calls, so timed runs are tracked too.
"""

import importlib.util
import os
import re
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial, wraps
from itertools import islice
from pathlib import Path
from types import FrameType
from typing import Any

from torch.compiler import is_compiling

from nexus_bench.harness.input_tracking.journal import (
    LAUNCH_VARIABLE,
    Access,
    AccessKind,
    append_to_journal,
    get_signature,
    make_absolute,
)
from nexus_bench.harness.input_tracking.native_readers import watch_native_readers
from nexus_bench.techniques.plugin import Plugin, is_user_file
from nexus_bench.workloads.cache import get_cache_directory

# What these modules access is infrastructure, or is covered by another dependency.
_INFRASTRUCTURE = re.compile(
    r"(nexus|nexus_bench(?!\.workloads\.data\.plugin_dataset)"
    r"|torch\._(dynamo|inductor|functorch)|triton|linecache|inspect|platform"
    r"|ctypes\.util|importlib\.metadata)(\.|$)"
)
_SUBPROCESS_EVENTS = ("subprocess.Popen", "os.system", "os.posix_spawn", "os.spawn", "os.exec")


class InputTracker:
    """Appends each new access to a journal, also from forked data loader processes.

    Args:
        plugins: The user's callables. A package that holds one counts as the user's code.
        journal: The journal's directory.
        writer: The name of this rank's file in `journal`.
    """

    def __init__(self, plugins: Iterable[Plugin], journal: Path, writer: str) -> None:
        self._journal, self._writer = journal, writer
        modules = (
            plugin.raw_name.rpartition(":")[0] for plugin in plugins if not plugin.get_file()
        )
        self._packages = {module.partition(".")[0] for module in modules} - {"torch", "nexus"}
        self._ignored_prefixes = ["/proc/", "/sys/", "/dev/", f"{get_cache_directory()}/"]
        # The runner is on the first node. Another node's copy of a file has different timestamps.
        self._is_runners_node = os.environ.get("GROUP_RANK", "0") == "0"
        self._start_time_ns = time.time_ns()
        self._seen: set[tuple[str, str]] = set()
        self._thread_state = threading.local()

    def install(self) -> None:
        """Track until the process ends, since an audit hook cannot be removed."""
        self._journal.mkdir(parents=True, exist_ok=True)  # a node may not share the runner's disk
        original_stat = os.stat
        self._wrap(os, "stat", lambda path, *_: self._record_path("reference", path))
        for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if original_stat in functions:  # shutil looks `os.stat` up in these
                functions.add(os.stat)
        watch_native_readers(partial(self._wrap, record=self._record_native_reads))
        environment = type(os.environ)
        self._wrap(environment, "__getitem__", lambda _, name: self._record_variable(name))
        self._wrap(environment, "__iter__", lambda _: self._record_untracked("os.environ"))
        sys.addaudithook(self._handle_audit_event)

    def _wrap(self, owner: Any, name: str, record: Callable[..., None]) -> None:
        """Pass the arguments of each call of `owner.name` to `record`, all by position."""
        function = getattr(owner, name)

        @wraps(function, updated=())
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not is_compiling():  # Dynamo would trace the recording, and break the graph
                self._call_once(record, *args, *kwargs.values())
            return function(*args, **kwargs)

        is_static = isinstance(vars(owner).get(name), staticmethod)
        setattr(owner, name, staticmethod(wrapper) if is_static else wrapper)

    def _call_once(self, record: Callable[..., None], *arguments: Any) -> None:
        """Call `record` unless this thread is already recording, which accesses files itself."""
        if not getattr(self._thread_state, "is_recording", False):
            self._thread_state.is_recording = True
            try:
                record(*arguments)
            finally:
                self._thread_state.is_recording = False

    def _handle_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event.startswith(("open", "os.", "socket.", "subprocess.", "sqlite3.", "ctypes.dlsym")):
            self._call_once(self._record_event, event, arguments)

    def _record_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        match event, arguments:
            case "open", (path, _, flags) if flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
                self._record_path("write", path)
            case "open", (path, _, flags):
                self._record_path("reference" if flags & os.O_RDWR else "read", path)
            case "os.listdir" | "os.scandir", (path,):
                self._record_path("listing", "." if path is None else path)
            # -1 is the default `dir_fd`. With another, the path is not relative to the cwd.
            case ("os.remove", (path, -1)) | ("os.rename", (_, path, _, -1)):
                self._record_path("write", path)
            case "os.mkdir", (path, _, -1) if not os.path.lexists(path):
                self._record_path("write", path)
                self._ignored_prefixes.append(f"{make_absolute(path)}/")  # holds only outputs
            case "os.putenv" | "os.unsetenv", (name, *_):  # later reads return this process's value
                self._seen.add(("environment", os.fsdecode(name)))
            case "sqlite3.connect", (path,):
                self._record_path("reference", path)
            case "socket.connect" | "socket.sendto", (connection, _) if (
                connection.family != socket.AF_UNIX
            ):
                self._record_untracked("network")
            case "socket.getaddrinfo", _:
                self._record_untracked("network")
            case "ctypes.dlsym", _ if _is_called_by_user():
                self._record_untracked("ctypes")
            case _ if event in _SUBPROCESS_EVENTS:
                self._record_untracked("subprocess")

    def _record_native_reads(self, *arguments: Any) -> None:
        for argument in arguments:
            if isinstance(argument, str | bytes | os.PathLike) and os.path.isfile(argument):  # noqa: PTH113
                self._record_path("reference", argument)

    def _record_path(self, kind: AccessKind, path: Any) -> None:
        if not isinstance(path, str | bytes | os.PathLike):  # a file descriptor
            return
        target = make_absolute(path)
        is_module = kind == "read" and target.endswith((".py", ".pyc"))
        if is_module and Path(target).parent.name == "__pycache__":
            target = importlib.util.source_from_cache(target)
        if (kind, target) in self._seen or f"{target}/".startswith(tuple(self._ignored_prefixes)):
            return
        if not self._is_user_access(skip_imports=is_module, skip_torch=not is_module):
            return
        if is_user_file(target):
            # A file that is newer than this process may be its own output, written by native code.
            is_new = False
            with suppress(OSError, ValueError):
                is_new = Path(target).stat().st_ctime_ns > self._start_time_ns
            self._append("reference" if kind == "read" and is_new else kind, target)
        self._seen.add((kind, target))

    def _record_variable(self, name: Any) -> None:
        # Iteration reads every variable, and their names must not enter a shared record.
        if not isinstance(name, str | bytes) or ("untracked", "os.environ") in self._seen:
            return
        name = os.fsdecode(name)
        if not LAUNCH_VARIABLE.fullmatch(name) and self._is_user_access():
            self._append("environment", name)
            self._record_native_reads(os.environ.get(name))

    def _record_untracked(self, source: str) -> None:
        # An installed package may query the system on import, for example for a CUDA version.
        is_importing = any(_is_import_frame(frame) for frame in _walk_stack())
        if self._is_user_access(skip_torch=source == "network", count_packages=not is_importing):
            self._append("untracked", source)

    def _append(self, kind: AccessKind, target: str) -> None:
        if (kind, target) not in self._seen:
            self._seen.add((kind, target))
            signature = get_signature(kind, target) if self._is_runners_node else None
            append_to_journal(self._journal, self._writer, [Access(kind, target, signature)])

    def _is_user_access(
        self, skip_imports: bool = False, skip_torch: bool = False, count_packages: bool = True
    ) -> bool:
        """Return whether the user's code is nearer on the stack than infrastructure is."""
        for frame in _walk_stack():
            module = _get_module_name(frame)
            package = module.partition(".")[0]
            if _is_user_file(frame.f_code.co_filename):
                return True
            if count_packages and package in self._packages:
                return True
            if _INFRASTRUCTURE.match(module) or (package == "torch" and not skip_torch):
                return False
            if _is_import_frame(frame) and not skip_imports:
                return False
        return True  # a thread that runs a library's function for the user


_is_user_file = cache(is_user_file)


def _walk_stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        if _get_module_name(frame) not in (__name__, watch_native_readers.__module__):
            yield frame
        frame = frame.f_back


def _get_module_name(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_import_frame(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith("<frozen importlib")


def _is_called_by_user() -> bool:
    callers = (frame for frame in _walk_stack() if _get_module_name(frame) != "ctypes")
    return any(_is_user_file(frame.f_code.co_filename) for frame in islice(callers, 1))
