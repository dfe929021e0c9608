"""Exports the weights that evaluation uses as plain safetensors, whatever the recipe.

Training may hold weights quantized, sharded, split over pipeline stages, or at Schedule-Free's
gradient point instead of its average. `weights.py` gathers the evaluated values on rank 0,
`formats.py` serializes them, and `staging.py` moves the files into the output directory.
"""

import os
from contextlib import ExitStack
from pathlib import Path

import torch

from nexus.training._utils.process_group import get_rank
from nexus.training.checkpoint.errors import propagate_rank_errors
from nexus.training.export.formats import check_exportable, write_model
from nexus.training.export.staging import check_output_directory, stage_files
from nexus.training.export.weights import gather_weights, restore_scalar_shapes, unwrap_model
from nexus.training.loop.step import TrainingStep
from nexus.training.mixed_precision.save_pretrained import is_in_eval_mode

__all__ = ["export_model"]


def export_model(step: TrainingStep, directory: str | os.PathLike[str]) -> None:
    """Write the weights that `step.evaluate` uses to `directory`, as safetensors.

    A transformers model is written for `from_pretrained`, and any other module as the state dict
    `model.safetensors`. PEFT adapters are merged into the exported weights, and also saved alone
    in `directory/adapter`. Training can continue afterwards, bit for bit as without the export.

    Call it on every rank. Rank 0 writes the files, and needs host memory for the full model.

    Args:
        step: The training step, as `apply_recipe` returns it.
        directory: The output directory, which is created if necessary. A model in it is
            replaced once the new one is completely written. Other files are left unchanged.

    Raises:
        CheckpointError: On every rank, if the export failed. `directory` keeps its contents.
    """
    if not isinstance(step, TrainingStep):
        raise TypeError(
            f"export_model: step must be a TrainingStep, not {type(step).__name__}. "
            "Pass what apply_recipe returned."
        )
    output_directory, model = Path(directory), unwrap_model(step.model)
    context = f"cannot export to {output_directory}"
    with propagate_rank_errors(context):
        check_exportable(model)
        if get_rank() == 0:
            check_output_directory(output_directory)

    with ExitStack() as stack:
        if is_in_eval_mode(step.optimizer):  # `evaluating` leaves it in train mode
            stack.callback(step.optimizer.eval)  # type: ignore[attr-defined]
        with (
            step.evaluating(),
            torch.inference_mode(False),
            torch.no_grad(),
            propagate_rank_errors(context),
        ):
            weights = gather_weights(model, step.device, step.forward_backward.pipeline_group)
    with propagate_rank_errors(context):
        if get_rank() == 0:
            restore_scalar_shapes(step.model, weights)
            with stage_files(output_directory) as staging_directory:
                write_model(model, weights, staging_directory)
