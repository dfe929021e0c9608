"""Trains with a recipe in Hugging Face's `Trainer` and its subclasses, such as `SFTTrainer`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import nn

from nexus.integrations._host import (
    HostOptimizer,
    HostScheduler,
    require_extra,
    require_supported_recipe,
)
from nexus.training import Recipe

if TYPE_CHECKING:
    from transformers import TrainerCallback, TrainingArguments

__all__ = ["build_trainer_kwargs"]


def build_trainer_kwargs(
    model: nn.Module | str,
    recipe: Recipe,
    training_arguments: "TrainingArguments",
    *,
    callbacks: Sequence["TrainerCallback"] = (),
) -> dict[str, Any]:
    """Return the keyword arguments with which a `Trainer` runs the step of a recipe.

    The recipe is applied in place when the trainer first trains, evaluates or saves, so it also
    covers what a subclass adds to the model, such as the adapters of `peft_config`. From then on,
    `trainer.recipe_step` is the `TrainingStep`.

    Args:
        model: The model, with no recipe applied, or its name if the subclass takes one.
        recipe: The techniques to train with.
        training_arguments: The trainer's arguments, which are copied. The recipe replaces their
            default optimizer, schedule, clipping and precision.
        callbacks: Your own callbacks, to which the adapter's is added.

    Returns:
        `model`, `args`, `optimizers` and `callbacks`.

    Raises:
        ValueError: If a setting of `training_arguments` conflicts with `recipe`, or `recipe` has a
            field that `Trainer` cannot run. The message names it.
    """
    with require_extra("trainer", "accelerate", "transformers"):
        from nexus.integrations.transformers._arguments import translate_arguments
        from nexus.integrations.transformers._trainer import RecipeCallback

    require_supported_recipe(recipe, "Trainer")
    arguments, recipe = translate_arguments(training_arguments, recipe)
    optimizer = HostOptimizer()
    return {
        "model": model,
        "args": arguments,
        "optimizers": (optimizer, HostScheduler(optimizer)),
        "callbacks": [RecipeCallback(recipe, optimizer), *callbacks],
    }
