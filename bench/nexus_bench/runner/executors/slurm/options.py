"""Parses the user's sbatch options, from `--sbatch` and from sbatch's environment variables."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from nexus_bench.errors import InputError

DEFAULT_MAX_JOBS = 8
_LONG_NAMES = {
    "A": "account",
    "a": "array",
    "C": "constraint",
    "c": "cpus-per-task",
    "D": "chdir",
    "d": "dependency",
    "e": "error",
    "G": "gpus",
    "J": "job-name",
    "L": "licenses",
    "M": "clusters",
    "N": "nodes",
    "n": "ntasks",
    "o": "output",
    "p": "partition",
    "q": "qos",
    "t": "time",
    "w": "nodelist",
    "x": "exclude",
}
# These variables would override the batch script, and so `--sbatch`. They are read as options.
OPTION_VARIABLES = {
    "SBATCH_ACCOUNT": "account",
    "SBATCH_CLUSTERS": "clusters",
    "SBATCH_CONSTRAINT": "constraint",
    "SBATCH_EXCLUSIVE": "exclusive",
    "SBATCH_GRES": "gres",
    "SBATCH_GPUS": "gpus",
    "SBATCH_GPUS_PER_NODE": "gpus-per-node",
    "SBATCH_MEM_PER_CPU": "mem-per-cpu",
    "SBATCH_MEM_PER_GPU": "mem-per-gpu",
    "SBATCH_MEM_PER_NODE": "mem",
    "SBATCH_QOS": "qos",
    "SBATCH_PARTITION": "partition",
    "SBATCH_RESERVATION": "reservation",
    "SBATCH_TIMELIMIT": "time",
    "SBATCH_WCKEY": "wckey",
    "SBATCH_NETWORK": "network",
}
_RESERVED_OPTIONS = {
    "The cells' ranks decide it. To use a part of each node, set --gpus-per-node or "
    "--cpus-per-task": (
        "nodes ntasks ntasks-per-node ntasks-per-gpu gpus gpus-per-task gpus-per-socket "
        "cpus-per-gpu oversubscribe overcommit"
    ),
    "Set SLURM_CLUSTERS instead, which squeue and scancel also read": "clusters",
    "Nexus manages the jobs. Remove it": (
        "job-name output error open-mode chdir export export-file wrap wait hold parsable quiet "
        "test-only signal requeue no-requeue help usage version"
    ),
}
_INTERPRETED_OPTIONS = ("array", "cpus-per-task", "gpus-per-node", "gres", "exclude", "nodelist")
# In each set, an option in `--sbatch` also overrides the variables of the others.
_ALTERNATIVE_OPTIONS = ({"mem", "mem-per-cpu", "mem-per-gpu"}, {"gpus", "gpus-per-node", "gres"})
_GPU_REQUEST = re.compile(r"(?:([\w.-]+):)?([1-9]\d{0,3})")


@dataclass(frozen=True)
class SbatchOptions:
    """The options that Nexus interprets, and in `forwarded` those that every job gets."""

    forwarded: dict[str, str | bool]
    max_jobs: int = DEFAULT_MAX_JOBS
    max_cpus: int | None = None  # of one node
    max_gpus: int | None = None
    gpu_type: str | None = None
    other_gres: tuple[str, ...] = ()
    allowed_nodes: str | None = None


def parse_sbatch_options(arguments: str | Sequence[str]) -> SbatchOptions:
    """Return the options in `arguments`, which override those of the `SBATCH_*` variables.

    Args:
        arguments: Options as on sbatch's command line. Each string may hold several.

    Raises:
        InputError: If an option is malformed, or is one that Nexus sets.
    """
    options = _parse_words(_split_words([arguments] if isinstance(arguments, str) else arguments))
    overridden = set(options).union(*(s for s in _ALTERNATIVE_OPTIONS if s & options.keys()))
    options |= {
        name: os.environ[variable]
        for variable, name in OPTION_VARIABLES.items()
        if os.environ.get(variable) and name not in overridden
    }
    for name, value in options.items():
        _validate_option(name, value)

    max_jobs = _pop_count(options, "array", "%", "limits the concurrent jobs, as in --array=%4")
    max_cpus = _pop_count(options, "cpus-per-task", "", "must be a positive integer")
    gres = [entry for entry in str(options.pop("gres", "")).split(",") if entry]
    gpu_entries = [entry for entry in gres if entry.partition(":")[0] == "gpu"]
    requests = [entry.removeprefix("gpu").removeprefix(":") or "1" for entry in gpu_entries]
    requests += [str(options.pop("gpus-per-node"))] if "gpus-per-node" in options else []
    gpus = _GPU_REQUEST.fullmatch(",".join(requests))
    if requests and not gpus:
        raise InputError(
            f'--sbatch: the GPU request "{",".join(requests)}" is invalid. Give one, as '
            "--gpus-per-node=[TYPE:]COUNT or --gres=gpu[:TYPE]:COUNT."
        )
    allowed_nodes = str(options.pop("nodelist", "")) or None
    return SbatchOptions(
        options,
        max_jobs or DEFAULT_MAX_JOBS,
        max_cpus,
        max_gpus=int(gpus[2]) if gpus else None,
        gpu_type=gpus[1] if gpus else None,
        other_gres=tuple(entry for entry in gres if entry not in gpu_entries),
        allowed_nodes=allowed_nodes,
    )


def _split_words(arguments: Sequence[str]) -> list[str]:
    if not isinstance(arguments, Sequence) or not all(isinstance(a, str) for a in arguments):
        raise InputError(f"sbatch_options={arguments!r} must be a string or a list of strings.")
    try:
        return [word for argument in arguments for word in shlex.split(argument)]
    except ValueError as error:
        raise InputError(f"--sbatch {' '.join(arguments)}: {error}.") from None


def _parse_words(words: list[str]) -> dict[str, str | bool]:
    options: dict[str, str | bool] = {}
    while words:
        word = words.pop(0)
        if match := re.fullmatch(r"--([a-z][a-z-]*)(?:=(.*))?", word, re.DOTALL):
            name, value = match.groups()
        elif word.startswith("-") and word[1:2] in _LONG_NAMES:
            name, value = _LONG_NAMES[word[1]], word[2:] or None
        else:
            raise InputError(
                f'--sbatch: "{word}" is not a long option of sbatch, such as --partition=gpu.'
            )
        if value is None and words and not words[0].startswith("-"):
            value = words.pop(0)
        options[name] = True if value is None else value
    return options


def _validate_option(name: str, value: str | bool) -> None:
    # A newline would end the #SBATCH line, and the shell would run the rest.
    if not str(value).isprintable() or "\\" in str(value) or not value:
        raise InputError(
            f"--sbatch: --{name}={value!r} is empty, or has a backslash or a control character."
        )
    if name in _INTERPRETED_OPTIONS:
        return
    # sbatch accepts any unique prefix of a name.
    for remedy, reserved_names in _RESERVED_OPTIONS.items():
        if any(reserved.startswith(name) for reserved in reserved_names.split()):
            raise InputError(f"--sbatch: --{name} cannot be set. {remedy}.")
    for full_name in (*_INTERPRETED_OPTIONS, "exclusive"):
        if full_name.startswith(name) and name != full_name:
            raise InputError(f"--sbatch: --{name} is abbreviated. Write --{full_name}.")


def _pop_count(options: dict[str, str | bool], name: str, prefix: str, hint: str) -> int | None:
    if name not in options:
        return None
    value = str(options.pop(name))
    if not re.fullmatch(rf"{prefix}[1-9]\d{{0,3}}", value):
        raise InputError(f"--sbatch: --{name}={value} is invalid. It {hint}.")
    return int(value.removeprefix(prefix))
