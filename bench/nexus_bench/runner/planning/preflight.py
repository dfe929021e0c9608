"""Inspects and smoke-tests a matrix's plug-ins in workers, before the sweep starts.

The results become attributes of the cells' plug-ins. The runner itself never imports user code.
"""

import os
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nexus_bench.harness.input_tracking.journal import Access, exclude_outputs, read_journal
from nexus_bench.harness.preflight.results import CodeDependencies, PluginInspection
from nexus_bench.runner.dependencies.named_inputs import list_named_inputs, list_option_paths
from nexus_bench.runner.dependencies.runtime import RuntimeDependencies
from nexus_bench.runner.machine import Machine
from nexus_bench.runner.preparation import get_corpus, prepare_workload
from nexus_bench.runner.processes.active_run import read_oom_kill_count
from nexus_bench.runner.processes.client import WorkerCrashError, call_in_worker, get_fork_server
from nexus_bench.spec.compatibility import get_skip_reason, resolve_device
from nexus_bench.spec.matrix import Matrix
from nexus_bench.spec.settings import Settings
from nexus_bench.techniques.losses import CrossEntropySpec, DistillationSpec
from nexus_bench.techniques.plugin import Plugin, PluginError, find_import_root
from nexus_bench.techniques.plugin_types import OptimizerPlugin
from nexus_bench.techniques.tasks import DEFAULT_TASK
from nexus_bench.workloads.digests import compute_digest

# The settings that a smoke test keeps. Every other setting is a technique, and takes its default.
_WORKLOAD_SETTINGS = (
    *("model", "data", "task", "loss", "teacher", "step"),
    *("seq_len", "estimate", "timeout"),
)


@dataclass(frozen=True)
class PreflightResult:
    matrix: Matrix
    code_dependencies: CodeDependencies  # of all its cells
    input_paths: frozenset[Path]  # files that options name, or that plug-ins read in the project


def check_plugins(matrix: Matrix, machine: Machine) -> PreflightResult:
    """Return `matrix` with inspected plug-ins, and the code and files that they depend on.

    Raises:
        InputError: If a plug-in cannot be imported, raises an exception or returns an invalid
            value.
    """
    checker = _PluginChecker(machine)
    # Single-rank cells go first, because their errors can always be attributed to the plug-in.
    ordered = sorted(matrix.cells, key=lambda cell: cell.settings.ranks)
    inspected = {cell.label: checker.inspect_plugins(cell.settings) for cell in ordered}
    validated = {label: checker.validate_plugins(settings) for label, settings in inspected.items()}
    cells = [replace(cell, settings=validated[cell.label]) for cell in matrix.cells]
    return PreflightResult(
        replace(matrix, cells=cells), checker.code_dependencies, checker.input_paths
    )


class _PluginChecker:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._inspections: dict[type[Plugin], PluginInspection] = {}
        self._validations: dict[Settings, PluginInspection] = {}
        self._accesses: dict[Settings, set[Access]] = {}

    @property
    def code_dependencies(self) -> CodeDependencies:
        dependencies = [
            inspection.dependencies
            for inspection in (*self._inspections.values(), *self._validations.values())
        ]
        return CodeDependencies(
            {file: digest for entry in dependencies for file, digest in entry.files.items()},
            {name: digest for entry in dependencies for name, digest in entry.packages.items()},
        )

    @property
    def input_paths(self) -> frozenset[Path]:
        paths: set[Path] = set()
        for settings, accesses in self._accesses.items():
            for plugin in settings.plugins.values():
                roots = [
                    plugin.matrix_directory,
                    *([find_import_root(file)[0]] if (file := plugin.get_file()) else []),
                ]
                for access in exclude_outputs(accesses | set(list_option_paths(plugin))):
                    path = Path(access.target)
                    is_input = access.kind == "directory" or os.path.isfile(path)  # noqa: PTH113
                    if is_input and any(map(path.is_relative_to, roots)):
                        paths.add(path)
                named = (Path(access.target) for access in list_option_paths(plugin))
                paths.update(filter(Path.is_file, named))
        return frozenset(paths)

    def inspect_plugins(self, settings: Settings) -> Settings:
        """Return `settings` with each plug-in's signature and imports recorded."""
        changed = {}
        for setting, plugin in settings.plugins.items():
            if type(plugin) not in self._inspections:
                self._inspections[type(plugin)] = _call_preflight(
                    [plugin], "inspect_plugin", plugin
                )
            inspection = self._inspections[type(plugin)]
            changed[setting] = plugin.with_attributes(
                files=tuple(inspection.dependencies.files.items()),
                packages=tuple(inspection.dependencies.packages.items()),
                **inspection.attributes[plugin.setting],
            ).drop_unaccepted_options()
        return settings.replace(**changed)

    def validate_plugins(self, settings: Settings) -> Settings:
        """Smoke-test the plug-ins of `settings` without techniques, and record the results."""
        if not settings.plugins:
            return settings
        baseline = _remove_techniques(settings, self._machine)
        if baseline not in self._validations:
            if self._is_skipped(baseline):
                return settings
            oom_kill_count, test_settings = (
                read_oom_kill_count(),
                _restore_parallelism(baseline, settings),
            )
            lacks_gpu = baseline.device == "cpu" and settings.device not in ("cpu", "auto")
            with tempfile.TemporaryDirectory(dir=get_fork_server().scratch_directory) as journal:
                arguments = test_settings, get_corpus(baseline), lacks_gpu, Path(journal)
                try:
                    inspection = _call_preflight(
                        baseline.plugins.values(), "validate_plugins", *arguments
                    )
                except PluginError:
                    if read_oom_kill_count() == oom_kill_count:
                        raise
                    # It ran out of memory, but may fit with the cell's techniques.
                    inspection = PluginInspection(CodeDependencies({}, {}))
                self._validations[baseline], self._accesses[baseline] = (
                    inspection,
                    read_journal(Path(journal)),
                )
        return _identify_teacher(
            _apply_inspection(settings, self._validations[baseline]), self._accesses[baseline]
        )

    def _is_skipped(self, settings: Settings) -> bool:
        if get_skip_reason(settings, self._machine.gpus):
            return True
        workload = prepare_workload(settings)
        return bool(
            workload.skip_reason
            or (workload.corpus.get_skip_reason(settings.seq_len) and not settings.estimate)
        )


def _remove_techniques(settings: Settings, machine: Machine) -> Settings:
    kept = {
        name: value for name, value in settings if name in (*_WORKLOAD_SETTINGS, *settings.plugins)
    }
    # A machine with no GPU may be driving a cluster that has some.
    on_gpu = machine.gpus and resolve_device(settings, machine.gpus).device == "cuda"
    kept["device"] = "cuda" if on_gpu and not settings.estimate else "cpu"
    if settings.task_spec.uses_teacher:  # training a teacher or caching its logits is too slow
        default_task = {"task": DEFAULT_TASK, "loss": CrossEntropySpec()}
        kept |= {"loss": DistillationSpec()} if "teacher" in settings.plugins else default_task
    batch_size = max(2, settings.batch_size // settings.accumulation)
    return Settings.model_construct(**kept, batch_size=batch_size, clip=None)


def _restore_parallelism(baseline: Settings, settings: Settings) -> Settings:
    """Restore the cell's parallelism if its training plug-ins may need a process group."""
    trains = baseline.plugins.keys() & {"loss", "optimizer", "step"}
    if trains and baseline.batch_size >= settings.ranks > 1:
        return baseline.replace(parallelism=settings.parallelism)
    return baseline


def _apply_inspection(settings: Settings, inspection: PluginInspection) -> Settings:
    plugins = settings.plugins
    attributes: dict[str, dict[str, Any]] = {
        s: dict(inspection.attributes.get(s, {})) for s in plugins
    }
    known_files = {file for plugin in plugins.values() for file, _ in plugin.files}
    lazy_imports = {
        file: entry
        for file, entry in inspection.dependencies.files.items()
        if file not in known_files
    }
    setting, last = list(plugins.items())[-1]
    attributes[setting] |= {
        "files": (*last.files, *lazy_imports.items()),
        "packages": tuple((dict(last.packages) | inspection.dependencies.packages).items()),
    }
    changed = {
        setting: plugin.with_attributes(**attributes[setting])
        for setting, plugin in plugins.items()
    }
    optimizer = changed.get("optimizer")
    if isinstance(optimizer, OptimizerPlugin) and not optimizer.takes_lr:
        # An explicit `lr` excludes the optimizer from the learning rate search.
        changed["optimizer"] = optimizer.with_options(lr=optimizer.effective_lr)
    return settings.replace(**changed)


def _identify_teacher(settings: Settings, accesses: set[Access]) -> Settings:
    """Give a plug-in teacher the digest under which its logits are cached."""
    teacher = settings.plugins.get("teacher")
    if teacher is None:
        return settings
    modules = {str(file) for plugin in settings.plugins.values() for file, _ in plugin.files}
    data_accesses = {access for access in accesses if access.target not in modules}
    inputs = RuntimeDependencies(teacher.matrix_directory).collect(
        data_accesses | set(list_named_inputs(teacher))
    )
    return settings.replace(
        teacher=teacher.with_attributes(code_digest=compute_digest(inputs, teacher.packages))
    )


def _call_preflight(plugins: Iterable[Plugin], function: str, *arguments: Any) -> PluginInspection:
    try:
        inspection: PluginInspection = call_in_worker(
            f"nexus_bench.harness.plugin_validation:{function}", *arguments
        )
    except WorkerCrashError as error:
        names = ", ".join(f'{plugin.setting} "{plugin.name}"' for plugin in plugins)
        raise PluginError(f"with {names}, {error}.") from None
    return inspection
