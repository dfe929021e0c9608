"""Configures `torch.compile` for measurement, and reads its statistics."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

import torch

from nexus_bench.harness import _torch
from nexus_bench.harness.job import Job
from nexus_bench.records.record import Compilation

# Matches the directories of an absolute source path, which may contain spaces. Records are shared,
# so only the file name is kept.
_DIRECTORY_PREFIX = re.compile(r"(?<![\w:/])/(?:[^/`'\"]+/)+(?=[^/\s]+\.(?:py|so))")


@contextmanager
def configure_compiler(job: Job) -> Iterator[None]:
    """Make the recompile limit an error, since torch's eager fallback would pass as compiled."""
    with ExitStack() as stack:
        if job.settings.compile:
            stack.enter_context(_torch.forbid_eager_fallback())
            # Measure a cold compilation, as in a user's first run. Other runs have filled the
            # cache.
            if job.probe == "throughput" and job.round == 0:
                stack.enter_context(_torch.use_empty_compiler_cache())
        yield


@contextmanager
def force_eager(job: Job) -> Iterator[None]:
    """Disable compilation. Dynamo may permanently skip a function that ran in a dispatch mode."""
    with torch.compiler.set_stance("force_eager") if job.settings.compiles else nullcontext():
        yield


def get_compilation_stats(job: Job) -> Compilation | None:
    """Return this process's compiler statistics so far, or None if the cell is not compiled."""
    if not job.settings.compile:
        return None
    breaks = [
        f"{_extract_explanation(cause)} ({Path(frame.filename).name}:{frame.lineno})"
        for cause, frame in _torch.get_graph_breaks()
    ]
    return Compilation(
        seconds=_torch.get_compile_seconds(),
        cold=job.round == 0,
        graphs=_torch.get_graph_count(),
        graph_breaks=list(dict.fromkeys(breaks)),
    )


def _extract_explanation(cause: str) -> str:
    """Return the "Explanation" line of a graph break's reason, or else its first line."""
    match = re.search(r"Explanation: (.*)", cause)
    text = match[1] if match else cause.strip().splitlines()[0]
    return _DIRECTORY_PREFIX.sub("", text).rstrip(". ")
