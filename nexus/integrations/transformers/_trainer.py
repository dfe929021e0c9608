"""Makes a `Trainer` delegate its passes and its update to a recipe's step.

Keyword arguments can only give a trainer callbacks, and those cannot reach its loss. So a callback
puts `RecipeTrainer` in front of the trainer's class. That leaves a subclass's own `training_step`,
`compute_loss`, evaluation and saving in effect.
"""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import convert_to_fp32
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback

from nexus.integrations._host import HostOptimizer
from nexus.integrations.transformers._arguments import require_plain_accelerator
from nexus.training import Objective, Recipe, TrainingStep
from nexus.training._utils.labels import LABEL_KEYS
from nexus.training.loop import count_targets, cross_entropy
from nexus.training.loop.fused_loss import defer_logits
from nexus.training.mixed_precision import unpacked_state_dict

Batch = Mapping[str, Any]


class RecipeCallback(TrainerCallback):  # type: ignore[misc]
    """Turns the trainer that is constructed with it into a `RecipeTrainer`."""

    def __init__(self, recipe: Recipe, optimizer: HostOptimizer) -> None:
        self._recipe, self._optimizer, self._is_used = recipe, optimizer, False

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer = _find_calling_trainer()
        if trainer.optimizer is not self._optimizer or self._is_used:
            raise ValueError(
                "Pass all that build_trainer_kwargs returned, `optimizers` included, to one "
                "trainer. Call it again, with a new model, for another trainer."
            )
        require_plain_accelerator(trainer.accelerator)
        if trainer.is_model_parallel or trainer.is_distributed_loading_by_transformers:
            raise ValueError(
                "the model was loaded with a device_map or a distributed_config, and a recipe "
                "needs all of it on the trainer's device. Load it without them."
            )
        self._is_used, host_class = True, type(trainer)
        trainer.__class__ = type(host_class.__name__, (RecipeTrainer, host_class), {})
        trainer.attach_recipe(self._recipe, host_class)


class RecipeTrainer(Trainer):  # type: ignore[misc]
    """The methods that take precedence over those of the user's trainer class."""

    loss_is_scaled_for_ga: bool | None
    current_gradient_accumulation_steps: int

    def attach_recipe(self, recipe: Recipe, host_class: type[Trainer]) -> None:
        self._recipe, self._host_optimizer = recipe, self.optimizer
        self._has_custom_compute_loss = host_class.compute_loss is not Trainer.compute_loss
        self._is_in_training_step = False
        self._host_item_count: Tensor | int | None = None
        recipe.precision.upcast_master_weights(self.model)  # before a checkpoint is loaded

    @property
    def recipe_step(self) -> TrainingStep:
        """The recipe's step. It is built late, because subclasses edit the model in `__init__`."""
        if not self._host_optimizer.is_ready:
            self._apply_recipe()
        step: TrainingStep = self._host_optimizer.recipe_step
        return step

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        self.model_wrapped = self.recipe_step.model  # if it is DDP, the trainer does not wrap it
        self._host_optimizer.discard_step()
        self._host_optimizer.restart_schedule()  # a checkpoint's state is loaded afterwards
        return super().create_optimizer(*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self._is_in_training_step = True
        try:
            loss = super().training_step(*args, **kwargs)
            if self._is_in_training_step:
                raise ValueError(
                    f"{type(self).__name__}.training_step does not call compute_loss, so it cannot "
                    "run a recipe. Move its loss to compute_loss."
                )
            return loss
        finally:
            self._is_in_training_step = False

    def compute_loss(self, model: nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
        if not self._is_in_training_step:
            return super().compute_loss(model, inputs, *args, **kwargs)
        self._is_in_training_step = False
        self._host_item_count = kwargs.get("num_items_in_batch")
        return self._host_optimizer.add_micro_batch(inputs, self.accelerator.sync_gradients)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with self.recipe_step.evaluating():
            output = super().evaluation_loop(*args, **kwargs)
        self.model.eval()  # as the trainer leaves it; TRL's `log` depends on that
        return output

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        # As under the trainer's own mixed precision. A softmax of fp16 logits overflows in NumPy.
        return convert_to_fp32(super().prediction_step(*args, **kwargs))

    def _get_grad_norm(self, *_: Any, **__: Any) -> Tensor | None:
        pending = self._host_optimizer.pending
        return None if pending is None else pending.grad_norm

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        with self.recipe_step.evaluating():
            # `save_pretrained` dequantizes by itself.
            if state_dict is None and not hasattr(self.model, "save_pretrained"):
                state_dict = unpacked_state_dict(self.model)
            super()._save(output_dir, state_dict)

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with self._loading_weights():
            super()._load_from_checkpoint(*args, **kwargs)

    def _load_best_model(self) -> None:
        with self._loading_weights():
            super()._load_best_model()

    @contextmanager
    def _loading_weights(self) -> Iterator[None]:
        """Keep the optimizer's parameters in the model. PEFT replaces a 16-bit adapter's."""
        self._host_optimizer.discard_average()
        parameters = dict(self.model.named_parameters())
        yield
        for name, parameter in parameters.items():
            if (loaded := self.model.get_parameter(name)) is not parameter:
                parameter.detach().copy_(loaded.detach())
                module_name, _, attribute = name.rpartition(".")
                setattr(self.model.get_submodule(module_name), attribute, parameter)

    def _apply_recipe(self) -> None:
        self._has_trl_head = _has_trl_head(self.model)
        if self._recipe.precision.convert_head and self._has_trl_head:
            raise ValueError(
                f"PrecisionConfig(convert_head=True) is incompatible with {type(self).__name__}, "
                "which reads the head's weight without calling the head. Set convert_head=False."
            )
        # Some subclasses, such as GRPOTrainer, normalize over the micro-batches by themselves.
        self._is_loss_normalized = self.loss_is_scaled_for_ga is True
        self.loss_is_scaled_for_ga = True
        if not self._is_loss_normalized:
            self.args.average_tokens_across_devices = False  # the step does it
        # Or accelerate calls `model.to` later, which detaches quantized weights from DDP.
        self.accelerator.prepare_model(self.model, device_placement=False, evaluation_mode=True)
        objective = Objective(self._compute_mean_loss, self._count_targets)
        self._host_optimizer.apply_recipe(
            self.model, self._recipe, self.args.device, objective, self.args.world_size
        )

    def _count_targets(self, batch: Batch) -> Tensor | int:
        """Return a micro-batch's weight. Without labels all are equal, as in the trainer."""
        is_counted = _has_labels(batch) and not self._is_loss_normalized
        return count_targets(batch, self.model) if is_counted else 1

    def _compute_mean_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        if self._is_loss_normalized:
            loss = self._call_compute_loss(model, batch, self._host_item_count)
            return loss * self.current_gradient_accumulation_steps
        if not _has_labels(batch):
            return self._call_compute_loss(model, batch, None)
        if self._uses_model_loss():
            return cross_entropy(model, batch)
        # As if this micro-batch were the whole step. The result is then its mean, whether or not
        # `compute_loss` divides by `num_items_in_batch`.
        count = count_targets(batch, self.model)
        micro_batch_count = self.current_gradient_accumulation_steps
        self.current_gradient_accumulation_steps = 1
        try:
            with defer_logits(model, batch[_find_label_key(batch)]):
                loss = self._call_compute_loss(model, batch, count.clamp(min=1))
        finally:
            self.current_gradient_accumulation_steps = micro_batch_count
        return loss.where(count > 0, 0)

    def _call_compute_loss(self, model: nn.Module, batch: Batch, item_count: Any) -> Tensor:
        inputs = dict(batch)  # `compute_loss` may pop from it, and Sophia reads it twice
        loss: Tensor = super().compute_loss(model, inputs, num_items_in_batch=item_count)
        return loss

    def _uses_model_loss(self) -> bool:
        optimizer = self.recipe_step.optimizer
        needs_logits = getattr(optimizer, "hessian_due", False) and (
            getattr(optimizer, "estimator", None) == "gauss_newton"
        )
        if needs_logits and self._has_trl_head:
            return True
        is_custom = self._has_custom_compute_loss or self.compute_loss_func or self.label_smoother
        return bool(self.label_names) and not is_custom


def _find_label_key(batch: Batch) -> str:
    return next((key for key in LABEL_KEYS if torch.is_tensor(batch.get(key))), "")


def _has_labels(batch: Batch) -> bool:
    return bool(_find_label_key(batch))


def _has_trl_head(model: nn.Module) -> bool:
    """Return whether TRL has patched `model` to score tokens without forming the logits."""
    forwards = (module.forward for module in model.modules() if "forward" in vars(module))
    signatures = (inspect.signature(forward, follow_wrapped=False) for forward in forwards)
    return any("fused_lm_head" in signature.parameters for signature in signatures)


def _find_calling_trainer() -> Trainer:
    frames = (info.frame for info in inspect.stack(context=0))
    return next(
        frame.f_locals["self"]
        for frame in frames
        if isinstance(frame.f_locals.get("self"), Trainer)
    )
