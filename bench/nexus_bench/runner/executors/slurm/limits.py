"""Compares a request with the limits of its quality of service (QOS).

Unless a QOS has the flag DenyOnLimit, sbatch accepts a job that exceeds its limits. The job is then
pending for ever, with the same reason as one that only waits for the user's other jobs to end.
"""

import contextlib
import re
from collections.abc import Mapping
from typing import NamedTuple

from nexus_bench.runner.executors.slurm import commands

_LIMIT_NAMES = ("MaxTRES", "MaxTRESPerUser", "MaxTRESPerAccount", "GrpTRES")


class _Qos(NamedTuple):
    name: str
    flags: list[str]
    limits: dict[tuple[str, str], int]  # by the names of the limit and of the resource


def find_exceeded_limit(
    arguments: commands.SbatchArguments, resources: Mapping[str, int]
) -> str | None:
    """Describe a limit that one job exceeds, or return None if there is none or Slurm hides it.

    Args:
        arguments: The job's options of sbatch.
        resources: The amounts that it would be allocated, by Slurm's names such as "gres/gpu".
    """
    with contextlib.suppress(commands.SlurmError, FileNotFoundError):  # sacctmgr is optional
        table = _read_enforced_qos()
        if not any(_describe_excess([qos], resources) for qos in table.values()):
            return None
        # Defaults and the site's plug-ins select the QOS, so only a submitted job shows it.
        job = commands.query_held_job(arguments)
        excesses = [
            _describe_excess(_list_applicable_qos(table, job.qos, partition), resources)
            for partition in job.partition.split(",")
        ]
        return excesses[0] if all(excesses) else None
    return None


def _read_enforced_qos() -> dict[str, _Qos]:
    configuration = commands.run_command("scontrol", "show", "config")
    if not re.search(r"^AccountingStorageEnforce *=.*\blimits\b", configuration, re.MULTILINE):
        return {}
    columns = f"format=Name,Flags,{','.join(_LIMIT_NAMES)}"
    command = ["sacctmgr", "--noheader", "--parsable2", "show", "qos", columns]
    table = {}
    for line in commands.run_command(*command, timeout_s=commands.PING_TIMEOUT_S).splitlines():
        name, flags, *fields = *line.split("|"), ""
        limits = {
            (limit, resource): int(amount)
            for limit, field in zip(_LIMIT_NAMES, fields, strict=False)
            for resource, amount in re.findall(r"([^,=]+)=(\d+)(?:,|$)", field)
        }
        table[name] = _Qos(name, flags.split(","), limits)
    return table


def _list_applicable_qos(table: Mapping[str, _Qos], job_qos: str, partition: str) -> list[_Qos]:
    """List the QOS of the partition and that of the job, in their order of precedence."""
    description = commands.run_command("scontrol", "--all", "show", "partition", partition)
    names = [*re.findall(r"\sQoS=(\S+)", description), job_qos]
    if job_qos in table and "OverPartQOS" in table[job_qos].flags:
        names.reverse()
    return [table[name] for name in names if name in table]


def _describe_excess(applicable: list[_Qos], resources: Mapping[str, int]) -> str | None:
    """Describe a limit that `resources` exceed. Of each limit, the first definition applies."""
    owners = {key: qos for qos in reversed(applicable) for key in qos.limits}
    for (limit, resource), qos in owners.items():
        maximum, amount = qos.limits[limit, resource], resources.get(resource, 0)
        if amount > maximum and "Relative" not in qos.flags:  # those limits are percentages
            return f"it takes {resource}={amount}, and QOS {qos.name} has a {limit} of {maximum}"
    return None
