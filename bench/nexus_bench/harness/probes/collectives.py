"""Counts the bytes that this rank sends, by observing the collectives that it dispatches.

All-gather, reduce-scatter, all-reduce, broadcast and reduce are modelled as rings in rank order,
and the others as point-to-point sends. The count is therefore independent of the algorithm that the
backend selects.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache
from typing import Any

import torch.distributed as dist

from nexus._torch import OpOverload, get_named_arguments
from nexus_bench.harness._torch import (
    OperatorObserver,
    get_operator_name,
    get_process_group,
    iter_plain_tensors,
)

# Prefixes of operator names, with underscores removed. The first match wins.
_KINDS_BY_PREFIX = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all",
    "broadcast": "broadcast",
    "reduce": "reduce",
    "gather": "gather",
    "scatter": "scatter",
    "send": "send",
    "isend": "send",
}
_ROOTED_KINDS = ("broadcast", "reduce", "gather", "scatter")
_NON_SENDING_PREFIXES = (
    "recv",
    "irecv",
    "barrier",
    "monitoredbarrier",
    "wait",
    "wrap",
    "checkfornan",
)
_PAYLOAD_ARGUMENTS = (
    "input",
    "inputs",
    "input_tensor",
    "input_tensors",
    "input_list",
    "tensor",
    "tensors",
)


@dataclass(frozen=True)
class CollectiveCall:
    """One collective call on one rank. `rank` and `peer` are ranks within the process group."""

    kind: str
    payload_bytes: int  # the size of this rank's input
    rank: int
    group_size: int
    peer: int = 0  # the root, or the receiver of a send
    splits: Sequence[int] = ()  # the relative size of each rank's split; equal if empty

    def compute_bytes_by_receiver(self) -> dict[int, Fraction]:
        next_rank, payload = (self.rank + 1) % self.group_size, Fraction(self.payload_bytes)
        match self.kind:
            case "all_gather":
                return {next_rank: payload * (self.group_size - 1)}
            case "reduce_scatter":
                return {next_rank: payload * (self.group_size - 1) / self.group_size}
            case "all_reduce":
                return {next_rank: 2 * payload * (self.group_size - 1) / self.group_size}
            case "broadcast":
                return {} if next_rank == self.peer else {next_rank: payload}
            case "reduce":
                return {} if self.rank == self.peer else {next_rank: payload}
            case "gather" | "send":
                return {self.peer: payload}
            case _:
                splits = self.splits if any(self.splits) else [1] * self.group_size
                return {
                    receiver: payload * split / sum(splits) for receiver, split in enumerate(splits)
                }


class CollectiveCounter(OperatorObserver):
    """Records every collective that is dispatched while it is active."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[str] = Counter()
        self.repeats = 1  # the weight of each recorded collective
        self._call_counts: Counter[tuple[CollectiveCall, tuple[int, ...]]] = (
            Counter()
        )  # keyed by the call and the global ranks of its group

    @property
    def transfers(self) -> list[tuple[str, int, Fraction]]:
        return self.list_transfers(None)

    @property
    def is_symmetric(self) -> bool:
        """Whether every other rank sends the same bytes as this one within its own groups."""
        return not any(
            call.kind in _ROOTED_KINDS or len(set(call.splits)) > 1 for call, _ in self._call_counts
        )

    def list_transfers(self, rank: int | None) -> list[tuple[str, int, Fraction]]:
        """Return (kind, global receiver rank, bytes) for the sends of `rank`.

        None selects this rank. The sends of another rank are inferred by symmetry.
        """
        transfers = []
        for (local_call, group), count in self._call_counts.items():
            call, members = _translate_to_rank(rank, local_call, group)
            transfers += [
                (call.kind, members[receiver], size * count)
                for receiver, size in call.compute_bytes_by_receiver().items()
                if receiver != call.rank
            ]
        return transfers

    def observe(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kind := get_collective_kind(op):
            arguments = get_named_arguments(op, args, kwargs)
            group = get_process_group(arguments)
            members = tuple(dist.get_process_group_ranks(group))
            self.calls[kind] += self.repeats
            self._call_counts[_parse_call(kind, arguments, group), members] += self.repeats
        return op(*args, **kwargs)


def _translate_to_rank(
    rank: int | None, call: CollectiveCall, members: tuple[int, ...]
) -> tuple[CollectiveCall, Sequence[int]]:
    """Return `call` and its group as `rank` sees them. Mesh groups are strided ranges of ranks."""
    if rank is None or rank == members[call.rank] or call.group_size == 1:
        return call, members
    stride = members[1] - members[0]
    position = rank // stride % call.group_size
    peer = (call.peer + position - call.rank) % call.group_size
    first_rank = rank - position * stride
    shifted_members = range(first_rank, first_rank + stride * call.group_size, stride)
    return replace(call, rank=position, peer=peer), shifted_members


@cache
def get_collective_kind(op: OpOverload) -> str | None:
    namespace, name = get_operator_name(op).replace("_", "").split("::")
    if not namespace.startswith(("c10d", "dtensor")) or name.startswith(_NON_SENDING_PREFIXES):
        return None
    for prefix, kind in _KINDS_BY_PREFIX.items():
        if name.startswith(prefix):
            return kind
    raise NotImplementedError(f"the bytes that {get_operator_name(op)} sends cannot be counted")


def _parse_call(kind: str, arguments: dict[str, Any], group: dist.ProcessGroup) -> CollectiveCall:
    payload = next(arguments[name] for name in _PAYLOAD_ARGUMENTS if name in arguments)
    sizes = [tensor.nbytes for tensor in iter_plain_tensors(payload)]
    peer = next((arguments[name] for name in ("root_rank", "src", "dst") if name in arguments), 0)
    splits = arguments.get("input_split_sizes", sizes if len(sizes) == group.size() else ())
    rank, group_size = group.rank(), group.size()
    peer_splits = [int(receiver != rank) for receiver in range(group_size)]
    if group_size > 1 and splits == arguments.get("output_split_sizes") == peer_splits:
        # A uniform all-to-all without the local split, which is never sent in any case.
        return CollectiveCall(kind, sum(sizes) // (group_size - 1) * group_size, rank, group_size)
    return CollectiveCall(kind, sum(sizes), rank, group_size, peer, tuple(splits))
