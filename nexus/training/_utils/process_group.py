"""Queries and collectives on the default process group, which also work without one."""

from typing import TypeVar

import torch
import torch.distributed as dist

_T = TypeVar("_T")


def get_rank() -> int:
    """Return the global rank, or 0 without a process group."""
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    """Return the number of ranks, or 1 without a process group."""
    return dist.get_world_size() if dist.is_initialized() else 1


def all_gather_objects(value: _T) -> list[_T]:
    """Return each rank's `value`, in rank order. The fake backend returns only the local one."""
    if get_world_size() == 1 or dist.get_backend() == "fake":
        return [value]
    values = [value] * get_world_size()
    dist.all_gather_object(values, value)
    return values


def is_true_on_any_rank(flag: bool, device: torch.device) -> bool:
    """Return the logical OR of `flag` over all ranks, reduced on `device`."""
    if get_world_size() == 1:
        return flag
    count = torch.tensor(float(flag), device=device)
    dist.all_reduce(count)
    return bool(count)
