"""Generates a cell's standalone script from the `Recipe` object that its run applied."""

import itertools
import os
import runpy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from nexus.training import Recipe, Rollback, TrainingState, apply_recipe, export_model
from nexus_bench.harness.job import Job
from nexus_bench.harness.source_printer import (
    BracketedSource,
    Source,
    SourcePrinter,
    UnprintableError,
    wrap_source,
)
from nexus_bench.harness.training import build_recipe
from nexus_bench.harness.workload import Workload
from nexus_bench.spec.settings import Settings
from nexus_bench.techniques import Component
from nexus_bench.techniques.component import ExternalComponent, sanitize_for_report
from nexus_bench.techniques.models import PretrainedSpec
from nexus_bench.techniques.plugin import Plugin, find_import_root

# These settings are in the recipe or concern only the suite. All others go to `Workload.of`.
_NON_WORKLOAD_SETTINGS = (
    *("optimizer", "schedule", "precision", "checkpointing", "offload", "offload_threshold_mb"),
    *("compile", "attention", "cuda_graph", "zero_grad", "clip", "eval_interval", "eval_mode"),
    *("state_bits", "step_in_backward", "rollback", "overfit", "save_interval", "restart"),
    *("fused_loss", "estimate", "threads", "timeout"),
)


def generate_script(job: Job, recipe: Recipe) -> str:
    """Return a script that trains the cell of `job` with `recipe`, and prints its loss."""
    return _generate_source(job.settings, recipe, partial(_format_training, job))


def generate_recipe_module(settings: Settings) -> str:
    """Return a module that defines `steps`, `recipe` and `accumulation`, without the suite."""
    lines = [f"accumulation = {settings.accumulation}  # micro-batches in each call of the step"]
    if settings.parallelism.get_recipe_arguments():
        lines.append(f"ranks = {settings.ranks}  # the world size")
    return _generate_source(settings, build_recipe(settings), lambda _: lines, defines_steps=True)


def _generate_source(
    settings: Settings,
    recipe: Recipe,
    format_lines: Callable[[SourcePrinter], list[str]],
    defines_steps: bool = False,
) -> str:
    """Return the imports, the assignment of `recipe`, and the lines of `format_lines`.

    With `defines_steps`, the constant `steps` precedes the recipe, whose schedule refers to it.
    """
    matrix_directory = next(
        (value.matrix_directory for _, value in settings if isinstance(value, ExternalComponent)),
        Path.cwd(),
    )
    printer = SourcePrinter(
        transform_string=partial(sanitize_for_report, directory=matrix_directory)
    )
    import_paths = [
        _register_plugin_source(printer, settings.plugins.get(setting))
        for setting in ("optimizer", "step")
    ]
    constants = [f"steps = {settings.steps}  # the length of the run"] if defines_steps else []
    if defines_steps and isinstance(schedule := recipe.schedule, partial):
        printer.known_sources[id(schedule)] = _format_schedule(printer, schedule, settings.steps)
    try:
        recipe_source = _format_assignment("recipe", printer.format_value(recipe))
    except UnprintableError as error:
        return f"# This recipe cannot be written as code: {error}.\n"
    body = "\n".join(format_lines(printer))
    paths = [
        f"sys.path.insert(0, {printer.format_value(path)})"
        for path in dict.fromkeys(import_paths)
        if path
    ]
    header = ["import sys", "\n".join(paths)] if paths else []
    return "\n\n".join([*header, *printer.format_imports(), *constants, recipe_source, body]) + "\n"


def _format_schedule(printer: SourcePrinter, schedule: partial[Any], steps: int) -> BracketedSource:
    """Format `schedule` with the length of each phase as a fraction of the constant `steps`."""

    def format_length(count: int) -> str:
        fractions = (round(count / steps, digits) for digits in itertools.count(1))
        fraction = next(f for f in fractions if round(f * steps) == count)
        return "steps" if count == steps else f"round({fraction} * steps)"

    lengths = {
        f"{name}=": format_length(value)
        for name, value in schedule.keywords.items()
        if name.endswith("_steps") and value
    }
    call = printer.format_call(partial, schedule.func, **schedule.keywords)
    return call._replace(parts=[(name, lengths.get(name, source)) for name, source in call.parts])


def _format_training(job: Job, printer: SourcePrinter) -> list[str]:
    settings = job.settings
    arguments = printer.format_call(Workload.of, seed=job.seed, **_get_workload_settings(settings))
    training = [
        f"{printer.import_module('torch')}.set_num_threads({settings.threads or 1})",
        *_format_distributed_setup(printer, settings),
        "# The cell's model and batches. Replace them with your own.",
        _format_assignment("workload", arguments),
        f"step = {printer.format_value(apply_recipe)}("
        "workload.model(), recipe, workload.device, workload.objective)",
        *_format_training_loop(printer, settings),
        "print(workload.score(step))",
    ]
    if isinstance(settings.model, PretrainedSpec):
        training.append(f'{printer.format_value(export_model)}(step, "exported-model")')
    return training


def _format_training_loop(printer: SourcePrinter, settings: Settings) -> list[str]:
    if not settings.rollback:
        return [f"for _ in range({settings.steps}):", "    step(*next(workload.batches))"]
    return [
        f"state = {printer.format_value(TrainingState)}.of(step, data=workload.batches)",
        f"rollback = {printer.format_value(Rollback)}(state)",
        f"for _ in state.steps({settings.steps}):",
        "    rollback.undoes(step(*next(workload.batches)).loss)",
    ]


def _format_assignment(name: str, source: Source) -> str:
    return f"{name} = {wrap_source(source, start=len(name) + 3)}"


def _register_plugin_source(printer: SourcePrinter, plugin: Plugin | None) -> str | None:
    """Make `printer` refer to `plugin` by its name in the matrix.

    Returns:
        The directory to add to `sys.path`, or None if the script needs none.
    """
    if plugin is None:
        return None
    module, (location, _, attribute) = plugin.import_module().__name__, plugin.name.rpartition(":")
    root = plugin.matrix_directory
    if file := plugin.get_file():
        root, name = find_import_root(Path(os.path.normpath(file)))  # a symlink's target is private
        if name != module or not all(map(str.isidentifier, name.split("."))):
            first, *rest = attribute.split(".")
            run_path_call = wrap_source(printer.format_call(runpy.run_path, location))
            printer.known_sources[id(plugin.load())] = ".".join(
                [f'{run_path_call}["{first}"]', *rest]
            )
            module = ""
    if module:
        printer.known_sources[id(plugin.load())] = f"{printer.import_module(module)}.{attribute}"
    # A directory that the matrix gives as an absolute path must not appear in a report.
    is_public = plugin.raw_name == plugin.name or root.is_relative_to(plugin.matrix_directory)
    return (
        os.path.relpath(root, plugin.matrix_directory)
        if is_public and root != plugin.matrix_directory
        else None
    )


def _get_workload_settings(settings: Settings) -> dict[str, Any]:
    excluded = set(_NON_WORKLOAD_SETTINGS)
    if not isinstance(
        settings.data, ExternalComponent
    ):  # with user data, `step` turns sequence packing off
        excluded.add("step")
    if not settings.task_spec.uses_teacher:  # naming a teacher would imply that task
        excluded.add("teacher")
    if settings.task_spec.table_loader:  # `compile` keeps the padding of validation batches
        excluded.remove("compile")
    return {
        setting: _to_matrix_value(value) if isinstance(value, Component) else value
        for setting, value in settings
        if setting not in excluded
        and (setting in ("model", "data") or value != Settings.model_fields[setting].default)
    }


def _to_matrix_value(component: Component) -> Any:
    public_options = component.model_dump(mode="json")
    explicit_options = {
        option: public_options[option] for option in component.get_explicit_options()
    }
    return {"name": component.name, **explicit_options} if explicit_options else component.name


def _format_distributed_setup(printer: SourcePrinter, settings: Settings) -> list[str]:
    if not settings.parallelism.get_recipe_arguments():
        return []
    on_gpu = settings.device == "cuda"
    lines = [
        f"# Start it with: torchrun --nproc-per-node {settings.ranks}",
        f'torch.distributed.init_process_group("{settings.parallelism.get_backend(on_gpu)}")',
    ]
    if on_gpu:
        lines.append(
            f'torch.cuda.set_device(int({printer.import_module("os")}.environ["LOCAL_RANK"]))'
        )
    return lines
