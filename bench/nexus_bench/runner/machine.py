"""Detects the hardware and software of this machine, without importing torch where possible."""

import contextlib
import ctypes
import json
import math
import os
import platform
import re
import subprocess
import sys
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import psutil

from nexus_bench.errors import RunnerError
from nexus_bench.runner.dependencies.software import collect_software_dependencies
from nexus_bench.runner.processes.client import get_fork_server
from nexus_bench.runner.processes.visible_gpus import VISIBILITY_VARIABLES, get_visible_gpu_ids
from nexus_bench.spec.gpus import Gpu
from nexus_bench.spec.settings import Settings
from nexus_bench.workloads.digests import get_package_versions

_LIST_GPUS_SCRIPT = """
import json, torch
count = torch.cuda.device_count() if torch.cuda.is_available() else 0
gpus = [torch.cuda.get_device_properties(index) for index in range(count)]
properties = [(gpu.name, gpu.major, gpu.minor, gpu.total_memory) for gpu in gpus]
print(json.dumps([bool(torch.version.hip), properties]))
"""


@dataclass(frozen=True)
class Machine:
    processor: str
    instructions: str  # CPU flags; virtual machines reuse one name for many CPU generations
    cores: int
    gpus: tuple[Gpu, ...]
    instance_id: str  # distinguishes identical machines; stored only as a digest
    versions: tuple[tuple[str, str], ...]
    software: tuple[tuple[str, str], ...]  # named digests of everything that selects kernels
    max_ranks: int | None = None  # the world size, if a launcher has fixed it
    ranks_per_node: int | None = None  # under that launcher; `cores` is per node
    memory_bytes: int = field(default=0, compare=False)  # it varies between identical nodes
    gpu_visibility: tuple[str | None, ...] = field(default=(), compare=False)  # at detection

    def get_core_count(self, settings: Settings) -> int:
        """Return the total cores of a run's ranks. A node's GPUs share its cores equally."""
        if settings.device == "cuda" and self.gpus:
            return self.cores * settings.ranks // (self.ranks_per_node or len(self.gpus))
        return self.cores * math.ceil(settings.ranks / (self.ranks_per_node or settings.ranks))

    def span_nodes(self, world_size: int, ranks_per_node: int) -> "Machine":
        """Describe a launcher's `world_size` ranks, on nodes like this one."""
        gpus = self.gpus[:1] * world_size if len(self.gpus) >= ranks_per_node else ()
        return replace(self, gpus=gpus, max_ranks=world_size, ranks_per_node=ranks_per_node)


@cache
def detect_machine() -> Machine:
    """Return the description of this machine."""
    physical_cores = psutil.cpu_count(logical=False) or 1
    allowed_cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else physical_cores
    return Machine(
        processor=_read_cpuinfo_field("model name") or platform.processor() or platform.machine(),
        instructions=_read_cpuinfo_field("flags|Features"),
        cores=min(physical_cores, allowed_cores, _read_cgroup_core_limit() or allowed_cores),
        gpus=_list_gpus() if _has_gpu_driver() else (),
        # Hosted CI runners can share a host name, but each has its own boot ID.
        instance_id=platform.node() + _read_text_or_empty("/proc/sys/kernel/random/boot_id"),
        versions=tuple(get_package_versions().items()),
        software=tuple(sorted(collect_software_dependencies().items())),
        memory_bytes=_read_memory_limit(),
        gpu_visibility=_read_gpu_visibility(),
    )


def refresh_software() -> None:
    """Discard the detected machine and the fork server if the software or visible GPUs changed.

    torch reads many environment variables only at import, and one process can run several commands.
    """
    machine = detect_machine()
    is_same_software = dict(machine.software) == collect_software_dependencies()
    if not is_same_software or machine.gpu_visibility != _read_gpu_visibility():
        detect_machine.cache_clear()
        get_fork_server().close()


def _read_gpu_visibility() -> tuple[str | None, ...]:
    return tuple(map(os.environ.get, VISIBILITY_VARIABLES))


def _read_text_or_empty(path: str) -> str:
    with contextlib.suppress(OSError):
        return Path(path).read_text()
    return ""


def _read_cgroup_core_limit() -> int | None:
    """Return the container's CPU quota in cores, or None. Additional threads would be throttled."""
    quota = re.match(r"(\d+) (\d+)", _read_text_or_empty("/sys/fs/cgroup/cpu.max"))
    return max(1, int(quota[1]) // int(quota[2])) if quota else None


def _read_memory_limit() -> int:
    """Return the bytes of RAM, or the container's limit if that is lower."""
    limit = _read_text_or_empty("/sys/fs/cgroup/memory.max").strip()
    total: int = psutil.virtual_memory().total
    return min(total, int(limit)) if limit.isdigit() else total


def _read_cpuinfo_field(name: str) -> str:
    match = re.search(rf"^(?:{name})\s*: (.*)", _read_text_or_empty("/proc/cpuinfo"), re.MULTILINE)
    return match[1] if match else ""


def _has_gpu_driver() -> bool:
    """Return whether NVIDIA's or AMD's driver is present. Importing torch would take seconds."""
    with contextlib.suppress(OSError):
        return bool(ctypes.CDLL("libcuda.so.1"))
    return Path("/dev/kfd").exists()


def _list_gpus() -> tuple[Gpu, ...]:
    process = subprocess.run(
        [sys.executable, "-P", "-c", _LIST_GPUS_SCRIPT], capture_output=True, text=True
    )
    if process.returncode:
        cause = (process.stderr.splitlines() or ["it crashed"])[-1]
        raise RunnerError(f"torch cannot list the GPUs: {cause}")
    is_rocm, properties = json.loads(process.stdout.splitlines()[-1])
    ids = get_visible_gpu_ids(len(properties), is_rocm)
    gpus = [
        Gpu(name, (major, minor), gpu_id, memory_bytes)
        for (name, major, minor, memory_bytes), gpu_id in zip(properties, ids, strict=False)
    ]
    # Use only the first GPU's model, because step times are comparable only within a model.
    return tuple(gpu for gpu in gpus if gpu.name == gpus[0].name)
