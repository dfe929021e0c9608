"""A `LightningModule` whose passes and update are those of a recipe's step.

It uses automatic optimization, so that `accumulate_grad_batches`, the step counters and the
callbacks work as for any other module.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn

from nexus.integrations._host import (
    HostOptimizer,
    HostScheduler,
    require_supported_recipe,
)
from nexus.integrations.lightning._settings import translate_settings
from nexus.training import Objective, Recipe, TrainingStep
from nexus.training.checkpoint.training_state import GlobalRNGs
from nexus.training.mixed_precision.save_pretrained import copy_plain_weights

_RNG_KEY = "nexus_rng_states"  # a stored key


class RecipeModule(LightningModule):  # type: ignore[misc]
    """Trains a model with a recipe: `Trainer(...).fit(RecipeModule(model, recipe), loader)`.

    It logs `train_loss`, `grad_norm` (with clipping), `val_loss` and `test_loss`. A subclass can
    override the evaluation steps, which run under autocast and on Schedule-Free's averaged weights.

    Args:
        model: The model, with no recipe applied. The trainer applies it in place when it starts.
        recipe: The techniques to train with.
        objective: The loss function and its target count. None uses cross-entropy.

    Raises:
        ValueError: If `recipe` has a field that Lightning cannot run, or later, when a trainer
            starts whose settings conflict with it. The message names the setting.
    """

    def __init__(
        self, model: nn.Module, recipe: Recipe, objective: Objective | None = None
    ) -> None:
        super().__init__()
        require_supported_recipe(recipe, "Lightning")
        recipe.precision.upcast_master_weights(model)  # before a checkpoint is loaded
        self.model, self._recipe, self._objective = model, recipe, objective
        self._host_optimizer = _StationaryOptimizer()
        self._is_last_micro_batch = False
        self._placement: tuple[torch.device, int] | None = None

    @property
    def recipe_step(self) -> TrainingStep:
        """The recipe's step, once a trainer has started. `export_model` takes it."""
        return self._host_optimizer.recipe_step

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model with `args` and `kwargs`."""
        return self.model(*args, **kwargs)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        """Add `batch` to the current step. Lightning passes its index as `batch_idx`."""
        is_last, self._is_last_micro_batch = self._is_last_micro_batch, False
        loss = self._host_optimizer.add_micro_batch(batch, is_last)
        if pending := self._host_optimizer.pending:
            self.log("train_loss", pending.loss, prog_bar=True, sync_dist=True, batch_size=1)
            if pending.grad_norm is not None:
                self.log("grad_norm", pending.grad_norm, batch_size=1)
        return loss

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Log the loss of `batch`, whatever its `batch_idx` and `dataloader_idx`."""
        self._log_mean_loss("val_loss", batch)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Log the loss of `batch`, whatever its `batch_idx` and `dataloader_idx`."""
        self._log_mean_loss("test_loss", batch)

    def configure_callbacks(self) -> list[Callback]:
        """Return the callback that applies the recipe. An override must include it."""
        return [_RecipeCallback(self)]

    def configure_optimizers(self) -> Any:
        """Return the recipe's optimizer and schedule, as Lightning saves and monitors them."""
        self._host_optimizer.discard_step()
        if self.global_step == 0:  # a new trainer. A checkpoint's state is loaded afterwards.
            self._host_optimizer.restart_schedule()
        scheduler = {"scheduler": HostScheduler(self._host_optimizer), "interval": "step"}
        return {"optimizer": self._host_optimizer, "lr_scheduler": scheduler}

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        """Run the last micro-batch and the update, with Lightning's `args` and `kwargs`."""
        self._is_last_micro_batch = True
        super().optimizer_step(*args, **kwargs)

    def configure_gradient_clipping(self, *args: Any, **kwargs: Any) -> None:
        """Ignore `args` and `kwargs`, which agree with the recipe: its step clips."""

    def lr_scheduler_step(self, *args: Any, **kwargs: Any) -> None:
        """Ignore `args` and `kwargs`: the recipe's step advances the schedule."""

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Return plain copies of the weights as evaluated. `args` and `kwargs` are torch's."""
        if not self._host_optimizer.is_ready:
            return super().state_dict(*args, **kwargs)
        with self.recipe_step.evaluating(), torch.inference_mode(False):
            state = super().state_dict(*args, **kwargs | {"keep_vars": True})
            state.update(copy_plain_weights(state))  # in place, to keep the modules' versions
            return state

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Load `state_dict` as the weights to evaluate. `args` and `kwargs` are torch's."""
        self._host_optimizer.discard_average()
        return super().load_state_dict(state_dict, *args, **kwargs)

    def cpu(self) -> Self:
        """Move to the CPU. A running trainer moves all but the model."""
        with self._exclude_model_from_move():
            super().cpu()
        return self

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move as torch does for `args` and `kwargs`. A running trainer moves all but the model."""
        with self._exclude_model_from_move():
            super().to(*args, **kwargs)
        return self

    @contextmanager
    def _exclude_model_from_move(self) -> Iterator[None]:
        """Lightning moves its module around each run, which would detach the weights from DDP."""
        model = self.model
        if self._placement and self._trainer and self._trainer.state.stage:
            self.model = nn.Identity()
        try:
            yield
        finally:
            self.model = model

    def _apply_recipe(self, trainer: Trainer) -> None:
        recipe, strategy = translate_settings(trainer, self._recipe), trainer.strategy
        if isinstance(strategy, DDPStrategy):
            vars(strategy)["configure_ddp"] = lambda: None  # the step has its own DDP
        placement = strategy.root_device, trainer.world_size
        if self._placement is None:
            device, world_size = placement
            self._host_optimizer.apply_recipe(
                self.model, recipe, device, self._objective, world_size
            )
            self._placement = placement
        elif placement != self._placement and (
            trainer.state.fn == "fit" or strategy.root_device != self.recipe_step.device
        ):
            raise ValueError(
                f"the recipe was applied for (device, world size) {self._placement}, and this "
                f"trainer has {placement}. Build a new RecipeModule, and pass ckpt_path."
            )
        elif any(parameter.device != strategy.root_device for parameter in self.model.parameters()):
            self.model.to(strategy.root_device)  # the user has moved it since the last run

    def _log_mean_loss(self, name: str, batch: Any) -> None:
        step = self.recipe_step
        loss = (step.objective.score or step.objective.loss)(self.model, batch)
        self.log(name, loss, batch_size=int(step.count_targets(batch)), sync_dist=True)


class _StationaryOptimizer(HostOptimizer):
    @property
    def state(self) -> dict[Tensor, Any]:
        """Empty, because Lightning reads it only to move it to the CPU after a run."""
        return {}


class _RecipeCallback(Callback):  # type: ignore[misc]
    """The hooks that must run even if a subclass overrides the module's hooks of the same name."""

    def __init__(self, module: RecipeModule) -> None:
        self._module, self._evaluation = module, ExitStack()

    def setup(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._module._apply_recipe(trainer)

    def on_exception(self, *_: Any) -> None:
        # The evaluation would restore Lightning's `no_grad`, which has already exited.
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            self._evaluation.close()

    def _enter_evaluation(self, *_: Any) -> None:
        self._evaluation.enter_context(self._module.recipe_step.evaluating())

    def _exit_evaluation(self, *_: Any) -> None:
        self._evaluation.close()

    on_validation_start = on_test_start = on_predict_start = _enter_evaluation
    on_validation_end = on_test_end = on_predict_end = _exit_evaluation

    def on_save_checkpoint(self, trainer: Trainer, _: Any, checkpoint: dict[str, Any]) -> None:
        """Save each rank's generators, which dropout and stochastic rounding use."""
        states = [GlobalRNGs(trainer.strategy.root_device).rank_state_dict()] * trainer.world_size
        if trainer.world_size > 1:
            dist.all_gather_object(states, states[0])
        checkpoint[_RNG_KEY] = states

    def on_load_checkpoint(self, trainer: Trainer, _: Any, checkpoint: dict[str, Any]) -> None:
        states = checkpoint.get(_RNG_KEY, ())
        if trainer.state.fn == "fit" and len(states) == trainer.world_size:
            rngs = GlobalRNGs(trainer.strategy.root_device)
            rngs.load_rank_state_dict(states[trainer.global_rank])
