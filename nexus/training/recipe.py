"""Applies a set of techniques to a plain model, in the only order in which they compose.

The benchmark suite also trains through `apply_recipe`, so a recipe behaves in your code as it did
when it was measured.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nexus._torch import trace_side_effects_in_checkpoints
from nexus.compatibility import require_compatible
from nexus.training._utils.forward_wrapper import wrap_forward
from nexus.training._utils.host_copy import is_asynchronous
from nexus.training._utils.mesh import Mesh, require_process_group
from nexus.training._utils.rng import PerRankRNG
from nexus.training._utils.weight_layouts import mark_weight_layouts
from nexus.training.compilation import CompileConfig
from nexus.training.distributed import (
    ContextParallelConfig,
    DDPConfig,
    FSDP2Config,
    PipelineConfig,
    TensorParallelConfig,
    build_mesh,
    mesh_of,
    wrap_model_ddp,
    wrap_model_fsdp2,
)
from nexus.training.distributed.context_parallelism.api import plan_context_parallel
from nexus.training.distributed.fsdp2.api import convert_fp8_layers, get_shard_device_type
from nexus.training.distributed.model_checks import require_no_layerdrop
from nexus.training.distributed.pipeline_parallelism.api import get_pipeline, plan_pipeline
from nexus.training.distributed.tensor_parallelism.api import plan_tensor_parallel
from nexus.training.gradient_methods import (
    ActivationOffloader,
    CheckpointPolicy,
    SelectiveCheckpointConfig,
    apply_selective_checkpointing,
    within_budget,
)
from nexus.training.gradient_methods.recompute.policies import SELECTIVE_POLICIES
from nexus.training.loop import Objective, TrainingStep
from nexus.training.loop.custom_step import CustomStep, StepFunction
from nexus.training.loop.graph_capture import build_capture_error
from nexus.training.loop.graphed_step import GraphedStep
from nexus.training.loop.objective import cross_entropy
from nexus.training.loop.runtime_config import Switches
from nexus.training.mixed_precision import PrecisionConfig
from nexus.training.mixed_precision.autocast_check import warn_outside_autocast
from nexus.training.mixed_precision.save_pretrained import override_save_pretrained


@dataclass(frozen=True)
class Recipe:
    """The techniques with which to train a model.

    The optimizer and the schedule are factories, because sharding replaces the parameters.

    Args:
        optimizer: Builds the optimizer from the model, as an `OptimizerConfig` does.
        schedule: Builds the learning-rate scheduler from the optimizer. None keeps the learning
            rate constant.
        precision: The mixed-precision or low-precision format.
        parallelism: The kind of data parallelism, or None for none.
        max_grad_norm: The global L2 norm to which gradients are clipped, or None for no clipping.
        no_sync: Whether gradient accumulation skips the gradient reduction for all but the last
            micro-batch. None does so except under FSDP2, where it would keep unsharded gradients.
        step_in_backward: Whether to update each parameter during the backward pass and free its
            gradient.
        checkpointing: The activation checkpointing policy, or None for no recomputation.
        offload: Moves saved activations to host memory. None keeps them on the device.
        compile: The `torch.compile` options, or None for eager mode.
        switches: The attention kernel and the other runtime options.
        step: A custom function `(model, optimizer, batch) -> loss` that replaces the library's
            step.
        pipeline: The options of pipeline parallelism, or None for none.
        tensor_parallel: The options of tensor parallelism, or None for none.
        context_parallel: The options of context parallelism, or None for none.
        cuda_graph: Whether to capture the step in CUDA graphs after a warm-up, and replay them.
    """

    optimizer: Callable[[nn.Module], Optimizer]
    schedule: Callable[[Optimizer], LRScheduler] | None = None
    precision: PrecisionConfig = field(default_factory=PrecisionConfig)
    parallelism: DDPConfig | FSDP2Config | None = None
    max_grad_norm: float | None = None
    no_sync: bool | None = None
    step_in_backward: bool = False
    checkpointing: SelectiveCheckpointConfig | None = None
    offload: ActivationOffloader | None = None
    compile: CompileConfig | None = None
    switches: Switches = field(default_factory=Switches)
    step: StepFunction | None = None
    pipeline: PipelineConfig | None = None
    tensor_parallel: TensorParallelConfig | None = None
    context_parallel: ContextParallelConfig | None = None
    cuda_graph: bool = False


def apply_recipe(
    model: nn.Module,
    recipe: Recipe,
    device: torch.device | str | None = None,
    objective: Objective | None = None,
) -> TrainingStep:
    """Apply a recipe to a model in place, and return its training step.

    The order is precision, model parallelism, activation checkpointing, compilation, data
    parallelism, and finally the optimizer and its schedule.

    Args:
        model: The model, with none of these techniques applied.
        recipe: The techniques to apply.
        device: The device to train on. None uses the model's device, or the one to which FSDP2
            moves it.
        objective: The loss function and its target count. None uses cross-entropy.
    """
    if isinstance(recipe.parallelism, FSDP2Config):
        require_no_layerdrop(model)
        recipe = _merge_fsdp_config(recipe.parallelism, recipe)
        device = device or get_shard_device_type(model)
    device = torch.device(device or next(model.parameters()).device)
    if recipe.cuda_graph:
        _require_capturable(model, recipe, device)
    if recipe.offload and recipe.offload.enabled:
        require_compatible(offload=True, cpu=not recipe.offload.create_copy_stream(device))
    objective = objective or Objective()
    transforms = _plan_model_parallelism(model, recipe, device, objective)
    recipe.precision.apply(model, device)  # first, while all output layers are still local
    if isinstance(recipe.parallelism, FSDP2Config):
        convert_fp8_layers(model, recipe.parallelism)
    for transform in transforms:
        transform()
    _apply_checkpointing_and_compile(model, recipe)
    wrapped_model = _apply_data_parallelism(model, recipe, device)
    if transforms or recipe.parallelism:
        _seed_dropout_per_rank(model, device)
    mark_weight_layouts(model)
    optimizer = recipe.optimizer(model)
    override_save_pretrained(model, optimizer, is_pipeline_stage=get_pipeline(model) is not None)
    # A custom step enters autocast in a later hook, and Hutchinson's estimator disables it.
    if not (recipe.step or getattr(optimizer, "needs_double_backward", False)):
        warn_outside_autocast(model, recipe.precision, device)
    return _get_step_factory(model, recipe)(
        wrapped_model,
        optimizer,
        scheduler=recipe.schedule(optimizer) if recipe.schedule else None,
        objective=_wrap_loss_for_offload(objective, model, recipe.offload),
        precision=recipe.precision,
        max_grad_norm=recipe.max_grad_norm,
        no_sync=recipe.no_sync,
        switches=recipe.switches,
        step_in_backward=recipe.step_in_backward,
    )


def _merge_fsdp_config(config: FSDP2Config, recipe: Recipe) -> Recipe:
    """Merge the precision and checkpointing options of `config` into `recipe`."""
    precision = recipe.precision
    if precision.dtype != torch.float32:
        # Autocast would downcast the gathered weights anyway, so all-gather them in its dtype.
        config = replace(config, mixed_precision=True, param_dtype=precision.dtype)
    elif config.mixed_precision and config.param_dtype == torch.float16:
        precision = PrecisionConfig("fp16")  # enables loss scaling
    if recipe.checkpointing and config.checkpointing not in (None, recipe.checkpointing):
        raise ValueError(
            "Recipe.checkpointing and FSDP2Config.activation_checkpointing differ. Set only one."
        )
    return replace(
        recipe,
        precision=precision,
        checkpointing=recipe.checkpointing or config.checkpointing,
        parallelism=replace(config, activation_checkpointing=False),
    )


def _require_capturable(model: nn.Module, recipe: Recipe, device: torch.device) -> None:
    configs = recipe.parallelism, recipe.pipeline, recipe.tensor_parallel, recipe.context_parallel
    checkpointing = recipe.checkpointing
    require_compatible(
        graphed_step=True,
        cpu=not is_asynchronous(device),
        parallelism=any(configs),
        checkpointing=bool(checkpointing and checkpointing.policy != CheckpointPolicy.NONE),
        offload=bool(recipe.offload and recipe.offload.enabled),
        graphing_compiler=bool(recipe.compile and recipe.compile.mode != "default"),
        custom_step=recipe.step is not None,
        step_in_backward=recipe.step_in_backward,
        zero_in_place=not recipe.switches.set_to_none,
    )
    is_transformers = any(hasattr(module, "can_generate") for module in model.modules())
    if is_transformers and recipe.compile and recipe.compile.per_block:
        raise build_capture_error(
            "transformers passes its blocks another attention mask under capture, and "
            "CompileConfig(per_block=True) cannot compile them again there",
            "Set per_block=None",
        )


def _plan_model_parallelism(
    model: nn.Module, recipe: Recipe, device: torch.device, objective: Objective
) -> list[Callable[[], None]]:
    """Check each parallelism on the unmodified model, and return the functions that apply them."""
    pipeline, tensor, context = recipe.pipeline, recipe.tensor_parallel, recipe.context_parallel
    if not (pipeline or tensor or context):
        return []
    require_process_group("a recipe with pipeline, tensor or context parallelism")
    mesh = build_mesh(
        device.type,
        pp=pipeline.stages if pipeline else 1,
        dp=None if recipe.parallelism else 1,
        cp=context.degree if context else 1,
        tp=tensor.degree if tensor else 1,
    )
    _require_compatible_parallelism(recipe, mesh, objective)
    transforms = []
    if pipeline and mesh.pp > 1:
        transforms.append(plan_pipeline(model, mesh, pipeline))
    if tensor and mesh.tp > 1:
        transforms.append(plan_tensor_parallel(model, mesh, tensor))
    if context and mesh.cp > 1:
        transforms.append(plan_context_parallel(model, mesh))
    return transforms


def _require_compatible_parallelism(recipe: Recipe, mesh: Mesh, objective: Objective) -> None:
    checkpointing, context = recipe.checkpointing, recipe.context_parallel
    is_quantized = bool(recipe.precision.layer_config) and not recipe.precision.master_weights
    policy = checkpointing.policy if checkpointing else CheckpointPolicy.NONE
    require_compatible(
        {"policy": f"policy '{policy}'"},
        pipeline=mesh.pp > 1,
        context_parallel=mesh.cp > 1,
        quantized_tensor_parallel=mesh.tp > 1 and is_quantized,
        sharding=isinstance(recipe.parallelism, FSDP2Config),
        budget_bytes=bool(checkpointing and checkpointing.budget_bytes),
        compile=recipe.compile is not None,
        compiled_selective_checkpointing=recipe.compile is not None
        and policy in SELECTIVE_POLICIES,
        custom_loss=not (objective.loss is cross_entropy or (context and context.per_token_loss)),
    )


def _apply_checkpointing_and_compile(model: nn.Module, recipe: Recipe) -> None:
    """Apply activation checkpointing and compilation, in the order that keeps blocks compiled.

    The compiler cannot trace a checkpoint around several blocks or around ring attention, and would
    run it eagerly. In those cases the blocks are compiled first and checkpointed afterwards.
    """
    checkpointing, compile, mesh = recipe.checkpointing, recipe.compile, mesh_of(model)
    if compile and checkpointing and checkpointing.policy != CheckpointPolicy.NONE:
        if checkpointing.segment_length != 1 or (mesh and mesh.cp > 1):
            compile.apply_for_recomputation(model)
            compile = None
        elif mesh and mesh.tp > 1:
            trace_side_effects_in_checkpoints()  # local shards are temporary attributes
    if checkpointing:
        apply_selective_checkpointing(model, checkpointing)
    if compile:
        compile.apply(model, mesh is not None or isinstance(recipe.parallelism, FSDP2Config))


def _seed_dropout_per_rank(model: nn.Module, device: torch.device) -> None:
    """Seed dropout per rank. Ranks in one tensor-parallel group share a seed."""
    tp = mesh.tp if (mesh := mesh_of(model)) else 1
    if dist.get_world_size() > tp:
        wrap_forward(model, PerRankRNG(device, dist.get_rank() // tp).run_forward)


def _get_step_factory(model: nn.Module, recipe: Recipe) -> Callable[..., TrainingStep]:
    if recipe.step is None:
        return GraphedStep if recipe.cuda_graph else TrainingStep
    if recipe.offload is None:
        return partial(CustomStep, recipe.step)
    return partial(CustomStep, recipe.offload.offload_context(model)(recipe.step))


def _wrap_loss_for_offload(
    objective: Objective, model: nn.Module, offloader: ActivationOffloader | None
) -> Objective:
    """Extend the activation budget and offloading to the loss, which also saves activations."""
    mesh = mesh_of(model)
    computes_loss = mesh is None or mesh.stage == mesh.pp - 1
    loss = within_budget(model, objective.loss) if computes_loss else objective.loss
    if offloader is None:
        return replace(objective, loss=loss)

    def offloaded_loss(wrapped_model: nn.Module, batch: Any) -> Tensor:
        with offloader.offload_context(model):
            return loss(wrapped_model, batch)

    return replace(objective, loss=offloaded_loss)


def _apply_data_parallelism(model: nn.Module, recipe: Recipe, device: torch.device) -> nn.Module:
    config = recipe.parallelism
    if isinstance(config, FSDP2Config):
        # FSDP2 moves one block at a time to the device, so no GPU has to hold the full model.
        return wrap_model_fsdp2(model, config)
    mesh = mesh_of(model)
    if any(tensor.device != device for tensor in (*model.parameters(), *model.buffers())):
        model.to(device)
    if mesh and mesh.pp * mesh.tp > 1:
        return model  # DDP cannot wrap it, so the step averages its gradients
    return wrap_model_ddp(model, config) if config or mesh else model
