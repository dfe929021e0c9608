"""Reads logits in chunks of tokens, so that deferred logits are never computed all at once."""

from collections.abc import Iterator
from functools import singledispatch

from torch import Tensor


@singledispatch
def iter_logit_chunks(logits: Tensor) -> Iterator[Tensor]:
    """Yield consecutive (tokens, classes) chunks of `logits`, detached from autograd."""
    yield logits.detach().reshape(-1, logits.shape[-1])
