"""Computes the cache key of a run, and the provenance that its record stores.

A run's key is the digest of its settings, probe, seed and `RunContext.collect_dependencies`. The
inputs that a plug-in reads are known only after its run, so its record lists them separately.
"""

import contextlib
import re
import shlex
import subprocess
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nexus_bench.errors import RunnerError
from nexus_bench.harness.job import Job
from nexus_bench.records.record import UNKEYED_SETTINGS, Provenance
from nexus_bench.runner.machine import Machine
from nexus_bench.runner.preparation import get_corpus, prepare_workload
from nexus_bench.spec.settings import Settings
from nexus_bench.spec.sources import MatrixSource, get_source_name
from nexus_bench.techniques.component import sanitize_for_report
from nexus_bench.techniques.plugin import Plugin
from nexus_bench.workloads.digests import (
    compute_digest,
    compute_private_digest,
    compute_source_digest,
)
from nexus_bench.workloads.file_digest import compute_file_digest

_DIRECTORIES_IN_VALUE = re.compile(r"""(?<=[=\[,:\s"'])~?/(?![/\s])(?:[^,\]}"']*/)?(?=[^,\]}"'])""")


@dataclass(frozen=True)
class RunContext:
    """The machine, command line and commit that all runs of one invocation share."""

    machine: Machine
    command: str
    commit: str | None
    reuse_untracked: bool = False  # the user asserts that untracked inputs are unchanged

    def compute_key(self, job: Job) -> str:
        settings = {k: v for k, v in job.settings.to_dict().items() if k not in UNKEYED_SETTINGS}
        dependencies = self.collect_dependencies(job.settings)
        return compute_digest(settings, job.probe, job.seed, job.round, job.trial, dependencies)

    def collect_dependencies(self, settings: Settings) -> dict[str, str]:
        """Return a digest, by name, of everything besides `settings` that a result depends on."""
        machine = self.machine
        dependencies = dict(machine.software) | {
            "hardware": compute_digest(
                self._format_hardware(settings), machine.processor, machine.instructions
            ),
            "data": get_corpus(settings).digest,
            "model": compute_digest(prepare_workload(settings).model_digest),
        }
        modules: dict[str, set[str]] = defaultdict(set)
        for setting, plugin in settings.plugins.items():
            for name, version in plugin.packages:
                dependencies[f"package:{name}"] = compute_digest(version)
            for file, file_digest in plugin.files:
                name = sanitize_for_report(str(file), plugin.matrix_directory.resolve())
                modules[name].add(file_digest)
            # The settings lack what a record shortens or redacts, such as an absolute path.
            public = plugin.get_public_options()
            if hidden := {
                k: v for k, v in plugin.get_options().items() if public[k] != v and k != "lr"
            }:
                dependencies[f"options:{setting}"] = compute_private_digest(
                    repr(sorted(hidden.items()))
                )
        dependencies |= {
            f"module:{name}": compute_digest(sorted(digests)) for name, digests in modules.items()
        }
        return dependencies

    def build_provenance(
        self, settings: Settings, runtime_dependencies: dict[str, str], instance_id: str
    ) -> Provenance:
        for plugin in settings.plugins.values():
            _require_unchanged(plugin)
        return Provenance(
            versions=dict(self.machine.versions),
            commit=self.commit,
            source=compute_source_digest(),
            data=get_corpus(settings).digest,
            hardware=self._format_hardware(settings),
            cores=self.machine.cores,
            threads=settings.threads or 1,
            machine=compute_digest(instance_id or self.machine.instance_id, self.machine.cores),
            command=self.command,
            dependencies=self.collect_dependencies(settings),
            runtime_dependencies=runtime_dependencies,
        )

    def _format_hardware(self, settings: Settings) -> str:
        if settings.device == "cpu":
            return self.machine.processor
        if settings.device != "cuda":  # a GPU that is named for an estimate
            return settings.device.upper()
        return ", ".join(dict.fromkeys(gpu.name for gpu in self.machine.gpus[: settings.ranks]))


def _require_unchanged(plugin: Plugin) -> None:
    """Raise RunnerError if a plug-in's file changed, since its result would get the old key."""
    for file, expected_digest in plugin.files:
        if not file.is_file() or compute_file_digest(file) != expected_digest:
            raise RunnerError(f"{file.name} changed during the sweep. Run the command again")


def get_git_commit(directory: Path) -> str | None:
    """Return the abbreviated commit of the repository at `directory`, or None if there is none."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    with contextlib.suppress(OSError):
        return (
            subprocess.run(command, cwd=directory, capture_output=True, text=True).stdout.strip()
            or None
        )
    return None


def format_command(
    subcommand: str,
    matrix: MatrixSource | None,
    overrides: Sequence[str],
    pilot: Path | None = None,
) -> str:
    """Return the command line as records store it, without directory names."""
    set_arguments = [
        argument
        for text in overrides
        for argument in ("--set", _DIRECTORIES_IN_VALUE.sub("", text))
    ]
    pilot_arguments = ["--pilot", pilot.resolve().name] if pilot else []
    file = [get_source_name(matrix)] if matrix else []
    return shlex.join(["nexus-bench", subcommand, *file, *set_arguments, *pilot_arguments])
