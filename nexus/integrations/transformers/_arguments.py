"""Reconciles `TrainingArguments` with a recipe.

A setting that the recipe decides must be at its default or agree with the recipe. It is then turned
off in the trainer's copy of the arguments, so that nothing is applied twice.
"""

import copy
import warnings
from dataclasses import fields, replace
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from accelerate.utils import DynamoBackend
from transformers import TrainingArguments

from nexus.training import Recipe
from nexus.training.distributed import DDPConfig

_OPTIMIZER_SETTINGS = (
    "optim",
    "optim_args",
    "optim_target_modules",
    "learning_rate",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
)
_SCHEDULE_SETTINGS = ("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps")
_SHARDING_REASON = "the recipe's step replicates the model with DDP"
_UNSUPPORTED_SETTINGS = {
    "fsdp": _SHARDING_REASON,
    "deepspeed": _SHARDING_REASON,
    "parallelism_config": _SHARDING_REASON,
    "ddp_static_graph": "the recipe's DDP allows unused parameters",
    "bf16_full_eval": "it casts the weights that the recipe trains",
    "fp16_full_eval": "it casts the weights that the recipe trains",
    "use_liger_kernel": "it replaces forward methods that the recipe wraps",
}
_AUTOCAST_NAMES = {torch.float32: "no", torch.bfloat16: "bf16", torch.float16: "fp16"}


def translate_arguments(
    arguments: TrainingArguments, recipe: Recipe
) -> tuple[TrainingArguments, Recipe]:
    """Return the arguments without what the step does, and the recipe with their DDP options."""
    if not isinstance(arguments, TrainingArguments):
        raise TypeError(
            f"training_arguments must be a TrainingArguments, not {type(arguments).__name__}"
        )
    if conflicts := _list_conflicts(arguments, recipe):
        raise ValueError(
            f"{type(arguments).__name__} conflicts with the recipe:\n- " + "\n- ".join(conflicts)
        )
    if arguments.bf16 and recipe.precision.dtype != torch.bfloat16:
        warnings.warn(
            f"{type(arguments).__name__} has bf16=True by default, and the recipe trains in "
            f"{recipe.precision.name} instead. Pass bf16=False to confirm that.",
            stacklevel=3,
        )
    if arguments.ddp_bucket_cap_mb is not None:
        recipe = replace(recipe, parallelism=DDPConfig(arguments.ddp_bucket_cap_mb))

    translated = copy.copy(arguments)
    translated.max_grad_norm = 0.0
    translated.bf16, translated.fp16, translated.mixed_precision = False, False, "no"
    translated.torch_compile, translated.torch_compile_backend = False, None
    if recipe.checkpointing:
        translated.activation_checkpointing = translated.gradient_checkpointing = False
    return translated, recipe


def require_plain_accelerator(accelerator: Accelerator) -> None:
    """Reject what `accelerate launch` sets through the environment, behind the arguments."""
    if accelerator.distributed_type in (DistributedType.FSDP, DistributedType.DEEPSPEED) or (
        accelerator.parallelism_config
    ):
        raise ValueError(
            f"accelerate is configured for sharding ({accelerator.distributed_type.value}), but "
            f"{_SHARDING_REASON}. Launch with torchrun, or with `accelerate launch --multi_gpu`."
        )
    if (backend := accelerator.state.dynamo_plugin.backend) != DynamoBackend.NO:
        raise ValueError(
            f"accelerate is configured with dynamo_backend={backend.value}. Set it to no, and set "
            "Recipe.compile."
        )


def _list_conflicts(arguments: TrainingArguments, recipe: Recipe) -> list[str]:
    defaults = {field.name: field.default for field in fields(arguments)}
    conflicts = []

    def check_setting(name: str, remedy: str, *accepted: Any) -> None:
        value = getattr(arguments, name, None)
        if value not in (None, {}, [], defaults.get(name), *accepted):
            conflicts.append(f"{name}={getattr(value, 'value', value)!r}: {remedy}")

    def check_field(name: str, field: str, *accepted: Any) -> None:
        check_setting(name, f"Recipe.{field} decides this. Set it only there.", *accepted)

    for name in _OPTIMIZER_SETTINGS:
        check_field(name, "optimizer")
    for name in _SCHEDULE_SETTINGS:
        check_field(name, "schedule", None if recipe.schedule else "constant")
    check_field("max_grad_norm", "max_grad_norm", recipe.max_grad_norm or 0)

    autocast_name = _AUTOCAST_NAMES[recipe.precision.dtype]
    is_bf16_default = defaults["bf16"] is None  # TRL resolves it to True
    check_field("bf16", "precision", False, autocast_name == "bf16" or is_bf16_default)
    check_field("fp16", "precision", autocast_name == "fp16")
    check_field("tf32", "precision", recipe.precision.name == "tf32")
    if not (arguments.bf16 or arguments.fp16):  # it comes from `accelerate launch`
        check_field("mixed_precision", "precision", "no", autocast_name)

    check_field("torch_compile", "compile", recipe.compile is not None)
    check_field("torch_compile_backend", "compile", "inductor")
    check_field("torch_compile_mode", "compile", recipe.compile and recipe.compile.mode)
    if recipe.checkpointing:
        check_field("activation_checkpointing_kwargs", "checkpointing", {"use_reentrant": False})
    if recipe.offload:
        check_field("activation_offloading", "offload")  # TRL's

    if isinstance(recipe.parallelism, DDPConfig) and recipe.parallelism.bucket_mb is not None:
        check_field("ddp_bucket_cap_mb", "parallelism", recipe.parallelism.bucket_mb)
    check_setting("ddp_broadcast_buffers", "the recipe's DDP broadcasts them. Remove it.", True)
    if arguments.world_size > 1:
        check_setting("average_tokens_across_devices", "the recipe's step does. Remove it.", True)
    accumulation_options = arguments.accelerator_config.gradient_accumulation_kwargs or {}
    if accumulation_options.get("sync_each_batch") and recipe.no_sync is not False:
        conflicts.append("sync_each_batch=True: Recipe.no_sync decides this. Set it to False.")
    for name, reason in _UNSUPPORTED_SETTINGS.items():
        check_setting(name, f"{reason}. Remove it.", False)
    if arguments.n_gpu > 1:
        conflicts.append(
            f"n_gpu={arguments.n_gpu}: Trainer would use nn.DataParallel, whose replicas would all "
            "run the first GPU's weights. Launch with torchrun, or set CUDA_VISIBLE_DEVICES=0."
        )
    return conflicts
