"""The description of a run that the runner sends to a worker. Does not import torch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from nexus_bench.records.record import Probe
from nexus_bench.spec.settings import Settings


class Pause:
    """A message after which the worker blocks, so that another sweep's run can take a sample."""


# A worker calls this with the completed fraction of its run, to show that it is alive.
Heartbeat = Callable[[float | Pause], None]


@dataclass(frozen=True)
class Job:
    """One run: a probe, on one cell, with one seed."""

    probe: Probe
    settings: Settings  # with the device, thread count and learning rate resolved
    seed: int = 0
    round: int = 0  # the index of the process among those that time one cell
    trial: bool = False  # a tuning trial, scored only at the end and on the tuning split
    checkpoint_directory: Path | None = field(default=None, compare=False)
    model_directory: Path | None = field(default=None, compare=False)
    input_journal: Path | None = field(default=None, compare=False)  # for plug-in accesses
    # A timed run pauses between its samples if its peak memory is at most this.
    max_paused_bytes: int = field(default=0, compare=False)

    @property
    def process_count(self) -> int:
        return 1 if self.settings.estimate else self.settings.ranks

    @property
    def needs_idle_device(self) -> bool:
        """Whether it measures times, and so has its device and all of that device's threads."""
        return self.probe in ("throughput", "profile")

    @property
    def can_share_gpu(self) -> bool:
        """Whether it uses one GPU, and measures nothing that another process there would change."""
        return (self.probe, self.settings.device, self.settings.ranks) == ("convergence", "cuda", 1)


@dataclass(frozen=True)
class GpuMemoryUsage:
    """A worker's report of the largest fraction of its GPU's memory that it has held."""

    fraction: float


@dataclass(frozen=True)
class RankAssignment:
    """A worker's rank, GPUs and rendezvous point within its run."""

    rank: int
    local_rank: int  # the index of its GPU among the visible ones
    gpus: tuple[str, ...] = ()  # restricts the visible GPUs, if not empty
    # The path of a FileStore, which needs no open port, or a key prefix in torchrun's TCPStore.
    rendezvous: Path | str | None = None
