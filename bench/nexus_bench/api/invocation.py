"""The start and the end of a call, which `run_matrix` and `optimize_recipe` share."""

import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any, TypeAlias

from rich.console import Console

from nexus_bench.api.results import Results
from nexus_bench.errors import IncompleteResultsWarning, InputError
from nexus_bench.report.formatting import format_list, format_quantity
from nexus_bench.text import escape_unprintable

# Stands for None in a result that is None only under torchrun, so callers need not narrow its type.
MaybeNone: TypeAlias = Any

# A process has one fork server, and timed runs need the machine to themselves.
_invocation_lock = threading.Lock()


@contextmanager
def start_invocation(time_limit_s: float | None, quiet: bool) -> Iterator[Console]:
    """Wait until no other thread is measuring, and yield the console for progress messages."""
    if time_limit_s is not None and not (isinstance(time_limit_s, Real) and time_limit_s > 0):
        raise InputError(f"time_limit_s={time_limit_s!r} must be a positive number of seconds.")
    console = Console(stderr=True, highlight=False, quiet=quiet)
    with _invocation_lock:
        if reserved_bytes := _count_reserved_gpu_bytes():
            console.out(
                f"This process holds {format_quantity('bytes', reserved_bytes)} of GPU memory, "
                "which the runs cannot use. To free it, delete its tensors."
            )
        yield console


def warn_if_incomplete(results: Results) -> None:
    """Issue an `IncompleteResultsWarning` with the causes, at the line that called the API."""
    if results.is_complete:
        return
    causes = [f"Stopped early ({results.stopped_by})"] if results.stopped_by else []
    study = results.study
    failed = [(cell.label, failure) for cell in study.cells for failure in cell.failures]
    failed = [pair for pair in failed if pair[1].is_unfinished] or failed
    causes += (f"{label}: {failure.status}: {failure.reason}" for label, failure in failed)
    causes += (
        f"{search.cells[0]}: a tuning trial: {record.status}: {record.reason}"
        for search in study.searches
        for record in search.failures
    )
    message = f"The results are incomplete. {format_list(dict.fromkeys(causes), max_count=5)}"
    warnings.warn(escape_unprintable(message), IncompleteResultsWarning, stacklevel=3)


def _count_reserved_gpu_bytes() -> int:
    """Release the caller's cached GPU memory, and return the bytes that its tensors still hold."""
    torch = sys.modules.get("torch")
    if not (torch and torch.cuda.is_initialized()):
        return 0
    torch.cuda.empty_cache()
    return sum(map(torch.cuda.memory_reserved, range(torch.cuda.device_count())))
