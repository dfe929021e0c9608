"""One training step: forward and backward under autocast, clipping, the update and the schedule.

`TrainingStep.begin_step` and `finish_step` show the sequence. forward_backward.py splits a batch
over micro-batches and ranks.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, cast

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nexus._torch import has_step_hooks
from nexus.compatibility import require_compatible
from nexus.training.distributed.data_parallel import reshard_model
from nexus.training.distributed.fsdp2.api import get_compute_device
from nexus.training.loop.closure import ClosureStepper
from nexus.training.loop.forward_backward import Batches, create_forward_backward
from nexus.training.loop.hessian import LossFunction, refresh_hessian
from nexus.training.loop.objective import Objective, count_targets
from nexus.training.loop.optimizer_in_backward import BackwardStepper
from nexus.training.loop.running_statistics import RunningStatistics, find_tracking_norms
from nexus.training.loop.runtime_config import Switches
from nexus.training.mixed_precision import PrecisionConfig
from nexus.training.mixed_precision.grad_scaler import update_loss_scale
from nexus.training.optimizers import Sophia
from nexus.training.optimizers.base import RuleOptimizer

# Called with the loss, the gradient norm and the micro-batches, before gradient clipping.
PreUpdateHook = Callable[[Tensor, Tensor | None, Batches], None]


class StepResult(NamedTuple):
    """The result of a step. Its tensors stay on the device, so reading one synchronizes the GPU.

    Args:
        loss: This rank's loss. Its mean over the ranks is the loss of the global batch.
        grad_norm: The global gradient norm before clipping, or None without clipping.
        updated: False if fp16 gradients overflowed and the update was skipped.
    """

    loss: Tensor
    grad_norm: Tensor | None
    updated: bool


class PendingStep(NamedTuple):
    """A step whose gradients have been computed, and not yet applied."""

    loss: Tensor
    grad_norm: Tensor | None
    local_batches: Batches
    is_hessian_finite: bool


class TrainingStep:
    """Runs one optimizer step per call: `step(batch)`, or `step(first, second)` to accumulate.

    Each rank passes its own micro-batches. With `Sophia`, the step also runs the Hessian pass
    whenever it is due. `apply_recipe` builds a `TrainingStep` from a recipe.

    Args:
        model: The model, on its device and after parallelism has been applied.
        optimizer: The optimizer of the model's parameters.
        scheduler: A learning-rate scheduler, which advances after each update that is not skipped.
        objective: The loss. The default is the cross-entropy.
        precision: Selects autocast and loss scaling. The default is fp32.
        max_grad_norm: The threshold for clipping by the global gradient norm, or None for no
            clipping.
        no_sync: Whether to reduce gradients once per step instead of once per micro-batch. By
            default it is on, except under FSDP2, where every rank would hold unsharded gradients.
        switches: The attention kernel, and the modes of `zero_grad` and evaluation.
        step_in_backward: Whether to update each parameter and free its gradient during the backward
            pass.

    Attributes:
        device: The device on which batches must be.
        scaler: The loss scaler, which is enabled only for fp16.
        pre_update_hooks: Functions that are called with the loss, the gradient norm and the
            micro-batches, before clipping.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        *,
        scheduler: LRScheduler | None = None,
        objective: Objective | None = None,
        precision: PrecisionConfig | None = None,
        max_grad_norm: float | None = None,
        no_sync: bool | None = None,
        switches: Switches | None = None,
        step_in_backward: bool = False,
    ) -> None:
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be positive or None, not {max_grad_norm}")
        self.model, self.optimizer, self.scheduler = model, optimizer, scheduler
        self.objective = objective or Objective()
        self.precision = precision or PrecisionConfig()
        self.switches = switches or Switches()
        self.max_grad_norm = max_grad_norm
        self.pre_update_hooks: list[PreUpdateHook] = []
        self._is_evaluating = False

        self.device = get_compute_device(model)
        self.scaler = self.precision.create_grad_scaler(self.device)
        self.forward_backward = create_forward_backward(model, optimizer, no_sync)
        self._clips_in_update = isinstance(optimizer, RuleOptimizer) and (
            "grad_scale" in inspect.signature(type(optimizer).step).parameters
        )
        self.closure_stepper = ClosureStepper(optimizer, self.forward_backward.group)
        self.backward_stepper = self._create_backward_stepper() if step_in_backward else None

        self.switches.prepare_model(model)
        self._set_optimizer_mode("train")
        averages_weights = hasattr(optimizer, "eval")
        norms = find_tracking_norms(model) if averages_weights else []
        if norms and self.forward_backward.pipeline_group is not None:
            raise ValueError(
                f"a pipeline cannot recompute the running statistics of {type(norms[0]).__name__} "
                f"at the weights that {type(optimizer).__name__} evaluates. Use another optimizer, "
                "or a normalization layer without running statistics."
            )
        self.running_statistics = RunningStatistics(norms)

    def __call__(self, *micro_batches: Any) -> StepResult:
        """Train on this rank's `micro_batches`. Every rank must pass the same number."""
        return self.finish_step(self.begin_step(*micro_batches))

    def begin_step(self, *micro_batches: Any) -> PendingStep:
        """Run the forward and backward passes of a step, for a loop that calls hooks after them.

        Args:
            *micro_batches: This rank's micro-batches.
        """
        if not micro_batches:
            raise ValueError("a step needs at least one batch")
        local_batches = self.forward_backward.get_local_microbatches(micro_batches)
        self.running_statistics.record_batches(local_batches)
        stepper = self.backward_stepper  # it rejects accumulation here, before any pass has run
        stepping = stepper.stepping(len(local_batches)) if stepper else nullcontext()
        with self.switches.select_attention_kernel():
            is_hessian_finite = self._refresh_hessian(local_batches)
            with stepping:
                loss, grad_norm = self._run_passes(local_batches)
        self._call_pre_update_hooks(loss, grad_norm, micro_batches)
        return PendingStep(loss, grad_norm, local_batches, is_hessian_finite)

    def finish_step(self, pending: PendingStep) -> StepResult:
        """Clip the gradients, update the weights, zero the gradients and advance the schedule.

        Args:
            pending: The result of `begin_step`.
        """
        loss, grad_norm, local_batches, is_hessian_finite = pending
        if is_hessian_finite:
            self._update_weights(loss, grad_norm, local_batches)
        updated = update_loss_scale(self.scaler)

        self.optimizer.zero_grad(self.switches.set_to_none)
        if updated and self.scheduler is not None:
            self.scheduler.step()
        return StepResult(loss, grad_norm, updated)

    def evaluate(self, batches: Iterable[Any]) -> float:
        """Return the mean loss over the targets of all ranks, without gradients.

        Args:
            batches: This rank's batches. Every rank must pass the same number.
        """
        score = partial(self.objective.score or self.objective.loss, self.model)
        with self.evaluating():
            return self.forward_backward.compute_mean_loss(batches, score, self.count_targets)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Enter the evaluation context of `evaluate`, to compute a custom metric.

        It sets eval mode, disables gradients, enables autocast, and switches a schedule-free
        optimizer to its averaged weights. All of that is restored on exit.
        """
        training_modes = {module: module.training for module in self.model.modules()}
        # DDP's forward pass is a collective, and one rank may be evaluating alone.
        module = (
            self.model.module if isinstance(self.model, DistributedDataParallel) else self.model
        )
        self.model.eval()
        self._set_optimizer_mode("eval")
        is_nested, self._is_evaluating = self._is_evaluating, True
        try:
            with (
                self.switches.disable_gradients(),
                self.switches.select_attention_kernel(),
                self.precision.autocast(self.device),
                self.running_statistics.recompute(
                    partial(self.objective.loss, module),
                    self.device,
                    has_stepped=bool(self.optimizer.state),
                ),
            ):
                yield
        finally:
            reshard_model(self.model)
            self._is_evaluating = is_nested
            if not is_nested:
                self._set_optimizer_mode("train")
            for layer, mode in training_modes.items():
                layer.training = mode

    def count_targets(self, batch: Any) -> Tensor | int:
        """Return the number of targets that the loss of `batch` averages over."""
        if self.objective.count is count_targets:  # it must know whether the model shifts labels
            return count_targets(batch, self.model)
        return self.objective.count(batch)

    def _run_passes(self, local_batches: Batches) -> tuple[Tensor, Tensor | None]:
        """Compute the gradients, and return the loss and the gradient norm."""
        loss = self._compute_gradients(local_batches, self.objective.loss)
        return loss, self._compute_grad_norm()

    def _update_weights(self, loss: Tensor, norm: Tensor | None, local_batches: Batches) -> None:
        if self.max_grad_norm is not None and norm is not None and self._clips_in_update:
            scale = (self.max_grad_norm / (norm + 1e-6)).clamp(max=1.0)  # as in clip_grad_norm_
            if has_step_hooks(self.optimizer):
                # Hooks read clipped gradients. A scale of 1 avoids compiling another kernel.
                self._clip_gradients(norm)
                scale = scale.fill_(1.0)
            self.scaler.step(self.optimizer, grad_scale=scale)
            return
        self._clip_gradients(norm)
        self.closure_stepper(self.scaler, loss, partial(self._run_closure, local_batches))

    def _compute_gradients(self, local_batches: Batches, loss: LossFunction) -> Tensor:
        def compute_loss(batch: Any) -> Tensor:
            with self.precision.autocast(self.device):
                return loss(self.model, batch)

        return self.forward_backward.compute_gradients(
            local_batches, compute_loss, self.count_targets, self.scaler
        )

    def _refresh_hessian(self, local_batches: Batches) -> bool:
        """Run the Hessian pass if it is due. Return False on overflow, which skips the update."""
        if not getattr(self.optimizer, "hessian_due", False):
            return True
        return refresh_hessian(
            cast(Sophia, self.optimizer),  # or a ZeroPlusPlusOptimizer around one
            self.objective.loss,
            partial(self._compute_gradients, local_batches),
            self.scaler,
            self.forward_backward.group,
            in_backward=bool(self.backward_stepper),
            pipeline_group=self.forward_backward.pipeline_group,
        )

    def _run_closure(self, local_batches: Batches) -> Tensor:
        """Recompute the loss and the clipped gradients at the optimizer's trial weights."""
        require_compatible(
            closure_optimizer=True, model_parallel=self.forward_backward.is_model_parallel
        )
        self.optimizer.zero_grad(self.switches.set_to_none)
        with self.switches.select_attention_kernel():
            loss = self._compute_gradients(local_batches, self.objective.loss)
        self._clip_gradients(self._compute_grad_norm())
        return loss

    def _compute_grad_norm(self) -> Tensor | None:
        if self.max_grad_norm is None:
            return None
        self.scaler.unscale_(self.optimizer)
        return self.forward_backward.compute_grad_norm(
            [p.grad for p in self._list_parameters() if p.grad is not None]
        )

    def _clip_gradients(self, norm: Tensor | None) -> None:
        if self.max_grad_norm is not None and norm is not None:
            nn.utils.clip_grads_with_norm_(self._list_parameters(), self.max_grad_norm, norm)

    def _call_pre_update_hooks(
        self, loss: Tensor, norm: Tensor | None, micro_batches: Batches
    ) -> None:
        for hook in self.pre_update_hooks:
            hook(loss, norm, micro_batches)

    def _list_parameters(self) -> list[Tensor]:
        return [param for group in self.optimizer.param_groups for param in group["params"]]

    def _create_backward_stepper(self) -> BackwardStepper:
        return BackwardStepper(
            self.model,
            self.optimizer,
            max_grad_norm=self.max_grad_norm,
            scaler=self.scaler,
            set_to_none=self.switches.set_to_none,
            guard_gradients=False,  # max_grad_norm is checked, and hooks expect None
        )

    def _set_optimizer_mode(self, mode: str) -> None:
        # A schedule-free optimizer trains one set of weights and evaluates another.
        if set_mode := getattr(self.optimizer, mode, None):
            set_mode()
