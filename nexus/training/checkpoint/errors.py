"""The error of a failed save or load, which is raised on all ranks at once."""

from collections.abc import Iterator
from contextlib import contextmanager

from nexus.training._utils.process_group import all_gather_objects


class CheckpointError(RuntimeError):
    """A save, load or export failed. Existing checkpoints and the live state are unchanged."""


@contextmanager
def propagate_rank_errors(context: str) -> Iterator[None]:
    """Turn an exception on any rank into the same `CheckpointError` on all ranks.

    Otherwise the other ranks would block in their next collective. `context` prefixes the message.
    """
    error = None
    try:
        yield
    except Exception as caught:
        error = caught
    cause = None if error is None else getattr(error, "strerror", None) or str(error) or repr(error)
    for first_cause in filter(None, all_gather_objects(cause)):
        raise CheckpointError(f"{context}: {first_cause.rstrip('.')}.") from error
