"""Ring communication: every rank processes every rank's block, and none holds the global batch.

A block is sent to the next rank while the current rank computes on it. The results for a block,
such as its gradient, follow one hop behind and are accumulated until they reach its owner.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

# Takes one rank's tensors and whether they are local. May return one result row per input row.
BlockVisitor = Callable[[Sequence[Tensor], bool], Tensor | None]
PendingReceive = Callable[[], list[Tensor]]


@dataclass(frozen=True)
class RingCommunicator:
    """The ranks of `group`, arranged in a ring. Without a group, nothing is communicated."""

    group: dist.ProcessGroup | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.group, dist.ProcessGroup | None):
            raise TypeError(
                f"group must be a process group that has this rank, or None, not {self.group!r}"
            )

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # a process group cannot be copied, so copies of a model share it

    @property
    def size(self) -> int:
        return 1 if self.group is None else self.group.size()

    def get_hops(self) -> Iterable[int]:
        """Return the hop indices. Middle hops do equal work, so the estimator traces only one."""
        return range(1, self.size)

    def all_reduce_(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def all_gather_integers(self, numbers: list[int], device: torch.device) -> list[list[int]]:
        """Return every rank's `numbers`. This synchronizes the host with the device."""
        if self.size == 1:
            return [numbers]
        local = torch.tensor(numbers, device=device)
        gathered = local.repeat(self.size, 1)
        dist.all_gather(list(gathered), local, group=self.group)
        # Read differences, so that ranks appear equal in a fake-tensor trace, which reads zeros.
        return [
            [number + delta for number, delta in zip(numbers, deltas, strict=True)]
            for deltas in (gathered - local).tolist()
        ]

    def circulate_blocks(
        self,
        row_counts: Sequence[int],
        block: Sequence[Tensor],
        visit: BlockVisitor,
        merge: Callable[[Tensor, Tensor], Tensor] = Tensor.add_,
    ) -> Tensor | None:
        """Call `visit` on every rank's block, and return the merged results for the local block.

        The tensors in the block of rank r have `row_counts[r]` rows.
        """
        if self.size == 1:
            return visit(block, True)
        receive_block = self._start_transfer(block, row_counts, hop=0)
        local = visit(block, True)
        receive_result: PendingReceive | None = None
        for hop in self.get_hops():
            block = receive_block()
            if hop + 1 < self.size:
                receive_block = self._start_transfer(block, row_counts, hop)
            if (result := visit(block, False)) is not None:
                if receive_result:
                    result = merge(result, *receive_result())
                receive_result = self._start_transfer([result], row_counts, hop)
        return merge(local, *receive_result()) if receive_result and local is not None else local

    def _start_transfer(
        self, tensors: Sequence[Tensor], row_counts: Sequence[int], hop: int
    ) -> PendingReceive:
        """Start sending `tensors`, which are `hop` hops from their owner, to the next rank."""
        assert self.group is not None
        rank = self.group.rank()
        next_rank, previous_rank = (rank + 1) % self.size, (rank - 1) % self.size
        received = [t.new_empty(row_counts[previous_rank - hop], *t.shape[1:]) for t in tensors]
        transfers = dist.batch_isend_irecv(
            [dist.P2POp(dist.isend, t, group=self.group, group_peer=next_rank) for t in tensors]
            + [
                dist.P2POp(dist.irecv, t, group=self.group, group_peer=previous_rank)
                for t in received
            ]
        )

        def wait_for_transfer() -> list[Tensor]:
            while transfers:
                transfers.pop().wait()
            return received

        return wait_for_transfer
