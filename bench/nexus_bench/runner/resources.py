"""The cores and GPUs that a job reserves while it runs.

A timed run reserves the whole machine or, on GPUs, its GPUs and their fraction of the cores. Runs
that only measure the loss share a GPU, within its memory and its fraction of the cores. A run's
memory is not predicted: workers report it, and the report holds for all runs of the same size.
"""

from collections.abc import Collection, Hashable
from typing import NamedTuple

from nexus_bench.harness.job import Job
from nexus_bench.runner.machine import Machine

MEMORY_MARGIN = 1.15  # for batches that are larger than those so far
UNKNOWN_RUN_MEMORY = 0.5  # the fraction of a GPU that must be free for a run of unknown size


class ResourceRequest(NamedTuple):
    cores: int
    gpus: int = 0


class Reservation(NamedTuple):
    """The resources of an active run. `memory_key` is None unless other runs may join its GPU."""

    cores: int
    gpus: list[str]
    memory_key: Hashable | None = None


def get_resource_request(job: Job, machine: Machine) -> ResourceRequest:
    """Return the resources that `job` reserves on `machine`, unless it shares a GPU."""
    settings = job.settings
    if settings.estimate:
        return ResourceRequest(1)
    if settings.device == "cuda":
        return ResourceRequest(machine.get_core_count(settings), settings.ranks)
    if job.needs_idle_device:
        return ResourceRequest(machine.cores)
    return ResourceRequest(min(machine.cores, settings.ranks * (settings.threads or 1)))


class ResourceAllocator:
    """Assigns the cores and GPUs of one machine, and remembers the GPU memory of each run size."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._memory_fractions: dict[Hashable, float] = {}

    def reserve_exclusive(
        self, request: ResourceRequest, active: Collection[Reservation]
    ) -> Reservation | None:
        """Return a reservation of idle GPUs, or None if the run has to wait."""
        busy_gpus = {gpu for reservation in active for gpu in reservation.gpus}
        idle_gpus = [gpu.id for gpu in self._machine.gpus if gpu.id not in busy_gpus]
        if request.cores > self._count_free_cores(active) or request.gpus > len(idle_gpus):
            return None
        return Reservation(request.cores, idle_gpus[: request.gpus])

    def reserve_shared(self, job: Job, active: Collection[Reservation]) -> Reservation | None:
        """Return a reservation on the least busy GPU that can hold `job`, or None if none can."""
        settings, key = job.settings, _get_memory_key(job)
        gpu_cores = self._machine.get_core_count(settings)
        cores = (settings.threads or 1) + settings.loader.workers
        memory = self._memory_fractions.get(key, UNKNOWN_RUN_MEMORY)
        if min(cores, gpu_cores) > self._count_free_cores(active):
            return None
        runs_by_gpu = {
            gpu.id: [r for r in active if gpu.id in r.gpus] for gpu in self._machine.gpus
        }
        for gpu, runs in sorted(runs_by_gpu.items(), key=lambda item: len(item[1])):
            # An exclusive run counts as the whole GPU, as does one that has not reported yet.
            used_memory = sum(self._memory_fractions.get(run.memory_key, 1) for run in runs)
            used_cores = sum(run.cores for run in runs)
            if not runs or (used_memory + memory <= 1 and used_cores + cores <= gpu_cores):
                return Reservation(min(cores, gpu_cores), [gpu], key)
        return None

    def record_memory(self, job: Job, fraction: float) -> None:
        """Record that `job` needs at least `fraction` of a GPU's memory."""
        key = _get_memory_key(job)
        previous = self._memory_fractions.get(key, 0)
        self._memory_fractions[key] = max(previous, MEMORY_MARGIN * fraction)

    def _count_free_cores(self, active: Collection[Reservation]) -> int:
        return self._machine.cores - sum(reservation.cores for reservation in active)


def _get_memory_key(job: Job) -> Hashable:
    """Return a key that is equal for jobs that differ only in settings that allocate nothing.

    Those are the seed, the length, the schedule, and the optimizer's real-valued options.
    """
    optimizer = job.settings.optimizer
    names = [name for name, value in optimizer.get_options().items() if _is_real_valued(value)]
    optimizer = optimizer.model_copy(update=dict.fromkeys(["lr", *names]))
    return job.settings.with_steps(1).replace(optimizer=optimizer, schedule=None)


def _is_real_valued(value: object) -> bool:
    values = value if isinstance(value, tuple | list) else [value]
    return all(isinstance(item, float) for item in values)
