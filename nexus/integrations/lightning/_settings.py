"""Reconciles the settings of Lightning's `Trainer` with a recipe."""

from dataclasses import replace

from lightning.pytorch import Trainer
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from nexus.training import Recipe
from nexus.training.distributed import DDPConfig

# The recipe's DDP allows unused parameters, and its gradients are views of the buckets.
_SATISFIED_DDP_OPTIONS = {"find_unused_parameters", "gradient_as_bucket_view"}


def translate_settings(trainer: Trainer, recipe: Recipe) -> Recipe:
    """Reject the settings that conflict with `recipe`, and return it with their DDP options."""
    conflicts, strategy = [], trainer.strategy
    if type(trainer.precision_plugin) is not Precision:
        conflicts.append(
            f"precision={trainer.precision!r}: Recipe.precision decides this. Set it only there."
        )
    clipping = trainer.gradient_clip_val, trainer.gradient_clip_algorithm or "norm"
    if clipping[0] is not None and clipping != (recipe.max_grad_norm or 0, "norm"):
        conflicts.append(
            f"gradient_clip_val={clipping[0]}: Recipe.max_grad_norm decides this. Set it only "
            "there."
        )
    if type(strategy) is DDPStrategy:
        conflicts += _list_ddp_conflicts(strategy, recipe)
        if (bucket_mb := strategy._ddp_kwargs.get("bucket_cap_mb")) is not None:
            recipe = replace(recipe, parallelism=DDPConfig(bucket_mb))
    elif type(strategy) is not SingleDeviceStrategy:
        conflicts.append(
            f"strategy={type(strategy).__name__}: the recipe's step replicates the model with DDP. "
            "Use strategy='auto' or 'ddp'."
        )
    if conflicts:
        raise ValueError(
            "Lightning's Trainer conflicts with the recipe:\n- " + "\n- ".join(conflicts)
        )
    return recipe


def _list_ddp_conflicts(strategy: DDPStrategy, recipe: Recipe) -> list[str]:
    options = strategy._ddp_kwargs | {"ddp_comm_hook": strategy._ddp_comm_hook}
    bucket_mb = recipe.parallelism.bucket_mb if isinstance(recipe.parallelism, DDPConfig) else None
    if bucket_mb in (None, options.get("bucket_cap_mb")):
        options.pop("bucket_cap_mb", None)
    conflicts = [
        f"DDPStrategy({name}=...): Recipe.parallelism configures DDP. Remove it."
        for name, value in options.items()
        if value is not None and name not in _SATISFIED_DDP_OPTIONS
    ]
    if strategy._layer_sync is not None:
        conflicts.append(
            "sync_batchnorm=True: it replaces layers after the recipe is applied. Call "
            "torch.nn.SyncBatchNorm.convert_sync_batchnorm(model) beforehand instead."
        )
    return conflicts
