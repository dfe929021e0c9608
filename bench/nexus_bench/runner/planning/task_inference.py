"""The default `task` of the cells that have an `hf:` model."""

from dataclasses import replace
from functools import cache

from nexus_bench.runner.preparation import preload_model_modules
from nexus_bench.runner.processes.client import call_in_worker
from nexus_bench.spec.matrix import Matrix, MatrixCell
from nexus_bench.spec.workload_key import WorkloadKey


def infer_tasks(matrix: Matrix) -> Matrix:
    """Return `matrix` with a task from the model's config in each cell that sets no `task`."""
    call_once = cache(call_in_worker)

    def infer_cell_task(cell: MatrixCell) -> MatrixCell:
        settings = cell.settings
        if cell.has_explicit_task or not settings.has_provisional_task:
            return cell
        preload_model_modules(WorkloadKey.from_settings(settings))
        function = "nexus_bench.harness.preflight.task_inference:infer_task"
        task = call_once(function, settings.model, settings.data)
        return replace(cell, settings=settings.replace(task=task))

    return replace(matrix, cells=list(map(infer_cell_task, matrix.cells)))
