"""The user-facing exceptions, and the exit codes."""

import difflib
import re
from collections.abc import Iterable
from enum import IntEnum

# Matches an out-of-memory message from Python, CUDA, torch's CPU allocator or C++.
OUT_OF_MEMORY_PATTERN = re.compile(r"MemoryError|out of memory|can't allocate memory|bad_alloc")


class ExitCode(IntEnum):
    DONE = 0
    GATE_FAILED = 1
    BAD_INPUT = 2
    NOT_MEASURED = 3
    INTERRUPTED = 130  # as a shell reports Ctrl-C


class InputError(Exception):
    """The user's input is invalid. The message names the location, the cause and the remedy."""


class RunnerError(Exception):
    """The sweep cannot continue. Finished records are kept."""


class IncompleteResultsWarning(UserWarning):
    """A run failed or is still missing, or nothing was measured. The same call retries the runs."""


def format_suggestion(word: str, valid: Iterable[str]) -> str:
    """Return a sentence that suggests the name in `valid` nearest to `word`, or lists them all."""
    names = list(valid)
    if nearest := difflib.get_close_matches(word.lower(), names, n=1):
        return f'Did you mean "{nearest[0]}"?'
    return f"Choose from: {', '.join(names)}."
