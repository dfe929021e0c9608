"""Patches for code that is repetitive to trace, or that behaves differently on fake tensors."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

from nexus.training._utils.ring_communicator import RingCommunicator
from nexus_bench.harness.probes.collectives import CollectiveCounter
from nexus_bench.harness.probes.flops import FlopCounter


def patch_ring_steps(*counters: CollectiveCounter | FlopCounter) -> AbstractContextManager[Any]:
    """Trace one of a ring's identical intermediate steps, and weight it in `counters` for all."""

    def hops(ring: RingCommunicator) -> Iterator[int]:
        yield 1
        if ring.size > 3:
            for counter in counters:
                counter.repeats = ring.size - 3
            yield 2
            for counter in counters:
                counter.repeats = 1
        if ring.size > 2:
            yield ring.size - 1

    return patch.object(RingCommunicator, "get_hops", hops)


def patch_attention_masks(batch: Any) -> AbstractContextManager[Any]:
    """Keep transformers from building a square attention mask that a real run would not build.

    On fake tensors it assumes padded or packed rows. A real run builds the mask only if `batch`
    marks padding or document boundaries.
    """
    masking = sys.modules.get("transformers.masking_utils")
    if masking is None or _has_boundaries(batch):
        return nullcontext()
    return patch.multiple(
        masking,
        create=True,
        is_tracing=lambda *_: False,
        find_packed_sequence_indices=lambda _: None,
        fast_all=lambda _: True,  # context parallelism passes a mask of ones
    )


def _has_boundaries(batch: Any) -> bool:
    if isinstance(batch, Mapping):
        return "position_ids" in batch or "attention_mask" in batch
    return isinstance(batch, list | tuple) and any(map(_has_boundaries, batch))
