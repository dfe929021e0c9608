"""Warns when a mixed-precision recipe's model is trained by a loop that does not enter autocast.

Autocast belongs to the step, not to the model, so another trainer would run that model in fp32.
"""

import warnings
from functools import partial

import torch
from torch import nn

from nexus.training.mixed_precision.config import PrecisionConfig


def warn_outside_autocast(
    model: nn.Module, precision: PrecisionConfig, device: torch.device
) -> None:
    """Make `model` warn if it is called for training without the autocast of `precision`."""
    if precision.dtype != torch.float32:
        model.register_forward_pre_hook(partial(_check_autocast, precision.name, device.type))


def _check_autocast(precision_name: str, device_type: str, model: nn.Module, _: object) -> None:
    if model.training and torch.is_grad_enabled() and not torch.is_autocast_enabled(device_type):
        warnings.warn(
            f"{type(model).__name__} has a recipe with precision {precision_name}, but is being "
            "trained outside that recipe's step, which applies autocast, loss scaling, clipping "
            "and the schedule. Call the step that apply_recipe returned. In another trainer, use "
            "nexus.integrations.transformers.build_trainer_kwargs or "
            "nexus.integrations.lightning.RecipeModule in place of apply_recipe.",
            RuntimeWarning,
            stacklevel=2,
        )
