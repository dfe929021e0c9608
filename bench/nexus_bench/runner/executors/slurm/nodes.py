"""Selects the nodes of a sweep, and translates each run into the allocation that it needs."""

import math
import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from nexus_bench.errors import InputError
from nexus_bench.harness.job import Job
from nexus_bench.runner.executors.slurm import commands
from nexus_bench.runner.executors.slurm.limits import find_exceeded_limit
from nexus_bench.runner.executors.slurm.options import SbatchOptions
from nexus_bench.runner.machine import Machine
from nexus_bench.spec.matrix import Matrix, MatrixCell
from nexus_bench.spec.settings import Settings
from nexus_bench.text import format_count

_GPU_GRES = re.compile(r"(?:^|,)gpu:(?:([^:,()]+|\(null\)):)?(\d+)(?=$|[,(])")


class Allocation(NamedTuple):
    """What one Slurm job requests. `cores` and `gpus` are per node."""

    nodes: int
    cores: int
    gpus: int
    is_exclusive: bool = False

    def describe(self) -> str:
        gpus = f" and {format_count(self.gpus, 'GPU')}" * bool(self.gpus)
        nodes = format_count(self.nodes, "exclusive node" if self.is_exclusive else "node")
        return f"{nodes} with {format_count(self.cores, 'core')}{gpus}"


@dataclass(frozen=True)
class NodeGroup:
    """The nodes that have the same cores and GPUs in Slurm's configuration."""

    options: SbatchOptions
    hostlist: str
    cores: int  # that a sweep uses on one node, as is `gpus`
    gpus: int
    threads_per_core: int
    excluded: tuple[str, ...] = ()  # hostlists
    node_count: int = 1  # of the largest cell, as is `rank_count`
    rank_count: int = 1
    installed_cpus: int = 0  # of one node, as is `installed_gpus`
    installed_gpus: int = 0

    def uses_gpus(self, settings: Settings) -> bool:
        return settings.device != "cpu" and self.gpus > 0

    def count_ranks_per_node(self, settings: Settings) -> int:
        """Return how many ranks each node gets. A run spans nodes only if it exceeds one."""
        capacity = self.gpus if self.uses_gpus(settings) else self.cores
        declared = settings.parallelism.ranks_per_node
        if settings.ranks <= capacity:
            return settings.ranks
        if declared and declared <= capacity:
            return declared
        return capacity if self.uses_gpus(settings) else settings.ranks

    def count_nodes(self, settings: Settings) -> int:
        return math.ceil(settings.ranks / self.count_ranks_per_node(settings))

    def get_smallest_allocation(self) -> Allocation:
        """Return the allocation of one rank. Many GPU partitions accept no job without a GPU."""
        return Allocation(1, max(1, self.cores // self.gpus) if self.gpus else 1, min(1, self.gpus))

    def get_timed_allocation(self) -> Allocation:
        """Return the one allocation of all timed runs, so that they all get the same nodes."""
        return Allocation(self.node_count, self.cores, self.gpus, is_exclusive=True)

    def get_allocation(self, job: Job) -> Allocation:
        settings = job.settings
        if settings.estimate:
            return self.get_smallest_allocation()
        nodes, ranks = self.count_nodes(settings), self.count_ranks_per_node(settings)
        if job.needs_idle_device:
            return self.get_timed_allocation()._replace(nodes=max(nodes, self.node_count))
        if self.uses_gpus(settings):
            return Allocation(nodes, max(1, self.cores * ranks // self.gpus), ranks)
        return Allocation(nodes, min(self.cores, ranks * (settings.threads or 1)), 0)

    def build_arguments(self, allocation: Allocation) -> dict[str, str | bool]:
        """Return the options of sbatch that request `allocation` on these nodes."""
        options = self.options
        gpu_type = f"{options.gpu_type}:" if options.gpu_type else ""
        gres = [f"gpu:{gpu_type}{allocation.gpus}"] * bool(allocation.gpus)
        excluded = [*self.excluded, str(options.forwarded.get("exclude", ""))]
        arguments: dict[str, str | bool] = {
            "nodes": str(allocation.nodes),
            "ntasks-per-node": "1",
            "cpus-per-task": str(allocation.cores * self.threads_per_core),
            "gres": ",".join([*gres, *options.other_gres]),
            "exclude": ",".join(filter(None, excluded)),
            "exclusive": allocation.is_exclusive,
            # Slurm could restart the job on other nodes, whose times are not comparable.
            "no-requeue": allocation.is_exclusive,
        }
        return options.forwarded | {key: value for key, value in arguments.items() if value}

    def require_within_limits(self, allocation: Allocation) -> None:
        """Raise InputError if `allocation` alone exceeds a limit of its quality of service."""
        arguments = self.build_arguments(allocation)
        cpus, gpus = allocation.cores * self.threads_per_core, allocation.gpus
        per_node = {"node": 1, "cpu": cpus, "gres/gpu": gpus}
        if self.options.gpu_type:
            per_node[f"gres/gpu:{self.options.gpu_type}"] = gpus
        remedy = "Choose another --qos or --partition in --sbatch"
        if allocation.is_exclusive:  # Slurm allocates the entire node, whatever the request
            per_node |= {"cpu": self.installed_cpus, "gres/gpu": self.installed_gpus}
            remedy += ", or measure neither throughput nor profile"
        resources = {name: amount * allocation.nodes for name, amount in per_node.items()}
        if excess := find_exceeded_limit(arguments, resources):
            raise InputError(
                f"Slurm would never start a job on {allocation.describe()}: {excess}. {remedy}."
            )

    def build_machine(self, node: Machine) -> Machine:
        """Return the machine to plan for, given the hardware and software of one `node`."""
        spans_gpus = 0 < self.gpus < self.rank_count
        return replace(
            node,
            cores=self.cores,
            gpus=node.gpus[:1] * max(self.gpus, self.rank_count),
            instance_id=self.hostlist,
            ranks_per_node=self.gpus if spans_gpus else None,
        )


def select_node_group(matrix: Matrix, options: SbatchOptions) -> NodeGroup:
    """Return the largest nodes on which Slurm accepts the requests of `matrix`'s cells.

    Raises:
        InputError: If there are none.
    """
    cells = [cell for cell in matrix.cells if not (cell.settings.estimate or cell.for_claim)]
    needs_gpus = bool(options.max_gpus) or any(cell.settings.device == "cuda" for cell in cells)
    prefers_gpus = needs_gpus or any(cell.settings.device != "cpu" for cell in matrix.cells)
    groups = _list_node_groups(options)
    groups.sort(key=lambda group: (-group.gpus if prefers_gpus else group.gpus, -group.cores))
    errors = []
    for group in groups:
        if needs_gpus and not group.gpus:
            continue
        group = group if prefers_gpus else replace(group, gpus=0)
        try:  # this fails for the nodes of other partitions, so their errors are the last resort
            _validate_allocation(group, group.get_smallest_allocation())
        except InputError as error:
            errors.append((1, error))
            continue
        try:
            return _fit_cells(group, cells)
        except InputError as error:
            errors.append((0, error))
            needs_gpus |= group.gpus > 0  # `device: auto` must not move to the CPU instead
    if errors:
        raise min(errors, key=lambda entry: entry[0])[1]
    gpus = format_count(options.max_gpus or 1, f"{options.gpu_type or ''} GPU".lstrip())
    cpus = format_count(options.max_cpus or 1, "CPU")
    raise InputError(
        f"no Slurm node has {cpus}{f' and {gpus}' * needs_gpus}. Compare the matrix's `device` "
        "and --sbatch with the output of `sinfo -o '%P %c %G'`."
    )


def _list_node_groups(options: SbatchOptions) -> list[NodeGroup]:
    """List the groups that have the CPUs and GPUs of `options`, each excluding all other nodes."""
    output = commands.run_command("sinfo", "--all", "--exact", "--noheader", "--format=%N|%c|%Z|%G")
    rows = [line.split("|") for line in output.splitlines() if line.count("|") == 3]
    hostlists: dict[tuple[int, int, tuple[tuple[str, str], ...]], list[str]] = {}
    for hostlist, cpus, threads, gres in rows:
        if hostlist:
            layout = int(cpus), int(threads), tuple(_GPU_GRES.findall(gres))
            hostlists.setdefault(layout, []).append(hostlist)
    disallowed: list[str] = []
    if options.allowed_nodes:  # sbatch would require all of them in every job
        allowed = set(commands.expand_hostlist(options.allowed_nodes))
        all_nodes = commands.expand_hostlist(",".join(filter(None, (row[0] for row in rows))))
        disallowed = [node for node in all_nodes if node not in allowed]
    groups = []
    for layout, own in hostlists.items():
        cpu_count, thread_count, gpu_entries = layout
        gpus = sum(int(count) for name, count in gpu_entries if options.gpu_type in (None, name))
        if (options.max_cpus or 0) <= cpu_count and (options.max_gpus or 0) <= gpus:
            cores = max(1, (options.max_cpus or cpu_count) // thread_count)
            others = [name for key, names in hostlists.items() if key != layout for name in names]
            gpus, excluded = options.max_gpus or gpus, (*others, *disallowed)
            group = NodeGroup(options, ",".join(own), cores, gpus, thread_count, excluded)
            gpu_count = sum(int(count) for _, count in gpu_entries)
            groups.append(replace(group, installed_cpus=cpu_count, installed_gpus=gpu_count))
    return groups


def _fit_cells(group: NodeGroup, cells: list[MatrixCell]) -> NodeGroup:
    """Return `group` with the size of the largest cell, if Slurm accepts the requests."""
    for cell in cells:
        settings, on_gpus = cell.settings, group.uses_gpus(cell.settings)
        noun, capacity = ("GPU", group.gpus) if on_gpus else ("core", group.cores)
        if (settings.parallelism.ranks_per_node or settings.ranks) > capacity:
            raise InputError(
                f'cell "{cell.label}" has {settings.ranks} ranks, and a node has '
                f"{format_count(capacity, noun)}. To span nodes, set `ranks_per_node` of its "
                f"parallelism to at most {capacity}."
            )
        group = replace(
            group,
            node_count=max(group.node_count, group.count_nodes(settings)),
            rank_count=max(group.rank_count, settings.ranks * on_gpus),
        )
    allocations = {group.get_allocation(Job("memory", cell.settings)) for cell in cells}
    if any(cell.measures & {"throughput", "profile"} for cell in cells):
        allocations.add(group.get_timed_allocation())
    for allocation in sorted(allocations - {group.get_smallest_allocation()}):
        _validate_allocation(group, allocation)
    for allocation in sorted(allocations | {group.get_smallest_allocation()}):
        group.require_within_limits(allocation)
    return group


def _validate_allocation(group: NodeGroup, allocation: Allocation) -> None:
    try:
        commands.validate_request(group.build_arguments(allocation))
    except commands.SlurmError as error:
        raise InputError(
            f"Slurm cannot run a job on {allocation.describe()}: {error}. Compare --sbatch and the "
            "SBATCH_* variables with the partitions and limits that `sinfo` shows."
        ) from None
