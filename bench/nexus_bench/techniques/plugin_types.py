"""Plug-ins for the optimizer, the loss and the training step."""

from dataclasses import replace
from pkgutil import resolve_name
from typing import Any, ClassVar

from pydantic import PositiveInt

from nexus_bench.techniques.component import Component, create_registry
from nexus_bench.techniques.losses import LossSpec
from nexus_bench.techniques.optimizers import OptimizerSpec
from nexus_bench.techniques.plugin import Plugin


class OptimizerPlugin(OptimizerSpec, Plugin):
    """A custom optimizer, such as torch.optim:SGD. Called with the parameters, or the `model`."""

    setting = "optimizer"
    default_lr = 1e-3  # until a worker has read its own default
    scales_lr_for_fine_tuning = False  # that default may already be meant for fine-tuning
    takes_lr: ClassVar[bool] = True
    # The highest learning rate of its groups, divided by `lr`; None if they have none.
    peak_per_lr: ClassVar[float | None] = 1.0
    needs_closure: ClassVar[bool] = False
    updates_packed_weights: ClassVar[bool] = False

    repeats_every: PositiveInt = 1

    @property
    def period(self) -> int:
        return self.repeats_every

    @property
    def peak_lr(self) -> float | None:
        return self.peak_per_lr and self.peak_per_lr * self.effective_lr

    def get_search_bounds(self) -> dict[str, tuple[float, float]]:
        """Return ranges around the defaults of `weight_decay`, `momentum` and `betas`, unless 0."""
        defaults = dict(self.keyword_defaults)
        betas = defaults.get("betas")
        rates = {f"betas.{i}": b for i, b in enumerate(betas if isinstance(betas, tuple) else ())}
        bounds = {
            option: (round(max(rate / 2, 1 - 10 * (1 - rate)), 9), round(1 - (1 - rate) / 5, 9))
            for option, rate in (rates | {"momentum": defaults.get("momentum")}).items()
            if isinstance(rate, float) and 0 < rate < 1
        }
        if isinstance(decay := defaults.get("weight_decay"), float) and decay > 0:
            bounds["weight_decay"] = float(f"{decay / 10:g}"), float(f"{decay * 10:g}")
        return bounds

    def get_public_options(self) -> dict[str, Any]:
        # A learning rate that is hard-coded in the plug-in must not keep two revisions of a cell
        # from matching.
        return super().get_public_options() | ({} if self.takes_lr else {"lr": None})

    def get_arguments(self) -> dict[str, Any]:
        return ({"lr": self.effective_lr} if self.takes_lr else {}) | Plugin.get_arguments(self)

    def build_config(self, *_: Any, **__: Any) -> Any:
        if next(iter(self.get_signature_parameters()), None) == "model":
            return self.bind_options()
        return resolve_name("nexus.training:OptimizerConfig")(
            self.bind_options(), spare_vectors=False
        )


class LossPlugin(LossSpec, Plugin):
    """A custom loss. Called with the model and a batch, and returns a scalar."""

    setting = "loss"
    task = "lm"

    # What val_loss measures: "itself", "task", or another function of the same module. The default
    # is "itself" if every cell has this loss, and otherwise "task", which all losses share.
    score: str | None = None

    def can_tune(self, option: str) -> bool:
        # If the loss scores itself, a search would select the values that make it smallest.
        return self.has_option(option) and self.score != "itself"

    def build_objective(self, task_objective: Any) -> Any:
        if self.score == "task":
            return replace(
                task_objective,
                loss=self.bind_options(),
                score=task_objective.score or task_objective.loss,
            )
        score_function = (
            self.load_attribute(self.score) if self.score and self.score != "itself" else None
        )
        return replace(task_objective, loss=self.bind_options(), score=score_function)


class StepSpec(Component):
    @property
    def period(self) -> int:
        return 1

    def get_step_function(self) -> Any:
        return None


class LibraryStepSpec(StepSpec):
    """The library's training step."""

    name = "nexus"
    label_includes_setting = True


class StepPlugin(StepSpec, Plugin):
    """A custom step. Called with the model, the optimizer and a batch, and returns the loss."""

    setting = "step"

    repeats_every: PositiveInt = 1

    @property
    def period(self) -> int:
        return self.repeats_every

    def get_step_function(self) -> Any:
        return self.bind_options()


STEPS = create_registry(LibraryStepSpec, StepPlugin)
