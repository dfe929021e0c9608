"""What the adapters share: the recipe's step, behind the optimizer interface that hosts call.

A host computes a loss for each micro-batch, calls `backward` on it, and then steps its optimizer.
Here the micro-batches are only collected until the last one, because their weights depend on the
target counts of all of them. The step then runs its passes, and the host gets a loss with no graph.
The host's `optimizer.step()` finishes the step, so its hooks in between see the gradients.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from nexus.training import Objective, Recipe, TrainingStep, apply_recipe
from nexus.training.distributed import DDPConfig, FSDP2Config, ZeroPlusPlusOptimizer
from nexus.training.loop.step import PendingStep

_SCALER_KEY = "grad_scaler"  # a stored key


@contextmanager
def require_extra(extra: str, *packages: str) -> Iterator[None]:
    """Name the install command if an import of one of `packages` fails inside the context."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (package := (error.name or "").partition(".")[0]) not in packages:
            raise
        raise ModuleNotFoundError(
            f'this integration needs {package}: pip install ".[{extra}]" in a clone',
            name=package,
        ) from error


def require_supported_recipe(recipe: Recipe, host: str) -> None:
    """Reject the fields of `recipe` that cannot work in the loop of `host`."""
    if not isinstance(recipe, Recipe):
        raise TypeError(f"recipe must be a nexus.training.Recipe, not {type(recipe).__name__}")
    is_partial = "its checkpoints need the full model on each rank"
    conflicts = {
        "parallelism=FSDP2Config(...)": (isinstance(recipe.parallelism, FSDP2Config), is_partial),
        "pipeline": (recipe.pipeline, is_partial),
        "tensor_parallel": (recipe.tensor_parallel, is_partial),
        "context_parallel": (recipe.context_parallel, "it gives each rank a different batch"),
        "step": (recipe.step, "it runs its hooks between the backward pass and the update"),
        "cuda_graph": (recipe.cuda_graph, "its loop may replace the gradients that a graph holds"),
        "switches.set_to_none=False": (not recipe.switches.set_to_none, "it frees the gradients"),
    }
    for name, (is_set, reason) in conflicts.items():
        if is_set:
            raise ValueError(
                f"Recipe.{name} is incompatible with {host}: {reason}. Remove it, or train with "
                "apply_recipe in your own loop."
            )


class HostOptimizer:
    """The optimizer that a host sees. It is no `Optimizer`, so that accelerate does not wrap it.

    Attributes:
        pending: The step between its backward passes and its update, or None.
        last_lrs: The learning rates of the latest update.
    """

    def __init__(self) -> None:
        self._step: TrainingStep | None = None
        self._micro_batches: list[Any] = []
        self.pending: PendingStep | None = None
        self.last_lrs: list[float] = []

    @property
    def is_ready(self) -> bool:
        """Whether `apply_recipe` has been called."""
        return self._step is not None

    @property
    def recipe_step(self) -> TrainingStep:
        """The step of the recipe."""
        if self._step is None:
            raise RuntimeError(
                "the recipe has not been applied. The adapter's callback does that when the "
                "trainer starts, so add other callbacks to it instead of replacing it."
            )
        return self._step

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.recipe_step.optimizer.param_groups

    @property
    def defaults(self) -> dict[str, Any]:
        return self.recipe_step.optimizer.defaults

    @property
    def state(self) -> dict[Tensor, Any]:
        return self.recipe_step.optimizer.state

    def apply_recipe(
        self,
        model: nn.Module,
        recipe: Recipe,
        device: torch.device,
        objective: Objective | None,
        world_size: int,
    ) -> None:
        """Apply `recipe`, with DDP exactly if the host has started several ranks."""
        parallelism = (recipe.parallelism or DDPConfig()) if world_size > 1 else None
        step = apply_recipe(model, replace(recipe, parallelism=parallelism), device, objective)
        if isinstance(step.optimizer, ZeroPlusPlusOptimizer):
            raise ValueError(
                "Recipe.optimizer built a ZeroPlusPlusOptimizer, whose state is sharded, and the "
                "host saves only the state of rank 0. Use its base optimizer."
            )
        self._step, self._build_schedule = step, recipe.schedule

    def restart_schedule(self) -> None:
        """Rebuild a schedule that an earlier run has advanced, or it could stay at its final 0."""
        step = self.recipe_step
        if self._build_schedule and self.last_lrs:
            for group in self.param_groups:
                group["lr"] = deepcopy(group.get("initial_lr", group["lr"]))  # it may be a tensor
            step.scheduler, self.last_lrs = self._build_schedule(step.optimizer), []

    def add_micro_batch(self, batch: Any, is_last: bool) -> Tensor:
        """Return 0, or for the last micro-batch run the passes and return the loss of them all."""
        step = self.recipe_step
        if self.pending is not None:
            raise RuntimeError(
                "the host computed another training loss before it stepped the recipe's optimizer. "
                "A recipe supports one loss per micro-batch, and no other optimizer."
            )
        self._micro_batches.append(batch)
        if not is_last:
            return torch.zeros((), device=step.device, requires_grad=True)
        micro_batches, self._micro_batches = self._micro_batches, []
        self.pending = step.begin_step(*micro_batches)
        if self.pending.grad_norm is None:  # or clipping has already unscaled them
            step.scaler.unscale_(step.optimizer)
        return self.pending.loss.clone().requires_grad_()

    def discard_step(self) -> None:
        """Forget a step that an interrupted run left unfinished."""
        if self.pending is not None:
            self.recipe_step.scaler.update()
        self._micro_batches, self.pending = [], None
        self.recipe_step.optimizer.zero_grad()

    def discard_average(self) -> None:
        """Make Schedule-Free evaluate the weights that are about to be loaded, as they are."""
        if self.is_ready and hasattr(self.recipe_step.optimizer, "eval"):
            self.recipe_step.optimizer.state.clear()

    def step(self, closure: Callable[[], object] | None = None) -> None:
        """Finish the step. `closure` is the host's, and adds the last micro-batch."""
        step = self.recipe_step
        if closure is not None:
            closure()
        if self.pending is None:
            raise RuntimeError(
                "the recipe's step has computed no gradients, because an overridden training_step "
                "bypassed it. Call super().training_step(...) there."
            )
        pending, self.pending = self.pending, None
        self.last_lrs = [float(group["lr"]) for group in self.param_groups]
        step.finish_step(pending)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Do nothing: `step` frees the gradients, and Lightning calls this before it."""

    def state_dict(self) -> dict[str, Any]:
        step = self.recipe_step
        return step.optimizer.state_dict() | {_SCALER_KEY: step.scaler.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        step, state_dict = self.recipe_step, dict(state_dict)
        if scaler_state := state_dict.pop(_SCALER_KEY, None):
            step.scaler.load_state_dict(scaler_state)
        step.optimizer.load_state_dict(state_dict)
        if set_train_mode := getattr(step.optimizer, "train", None):
            set_train_mode()  # it may have been saved during an evaluation


class HostScheduler:
    """The scheduler that a host sees, saves and logs. The step advances the real one."""

    def __init__(self, optimizer: HostOptimizer) -> None:
        self.optimizer = optimizer

    def step(self) -> None:
        """Do nothing."""

    def get_last_lr(self) -> list[float]:
        return self.optimizer.last_lrs or [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        scheduler = self.optimizer.recipe_step.scheduler
        return scheduler.state_dict() if scheduler else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        scheduler = self.optimizer.recipe_step.scheduler
        if bool(scheduler) != bool(state_dict):
            raise ValueError(
                f"Recipe.schedule is {'set' if scheduler else 'None'}, but the checkpoint has "
                f"{'a' if state_dict else 'no'} schedule. Resume with the recipe that saved it."
            )
        if scheduler:
            scheduler.load_state_dict(state_dict)
