"""Training health checks that are cheap enough to leave enabled.

Each step observes two scalars, the loss and the gradient norm. Per-parameter gradients are
inspected in the first few steps and then at an interval. On a GPU, the values of all but the first
few steps are read one step later, so that the host does not wait for the backward pass. Only a step
that is read at once can trace a NaN, because its update propagates the NaN to every weight.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from nexus.training._utils.dtensor import get_local_tensor
from nexus.training._utils.host_copy import HostCopy, is_asynchronous
from nexus.training._utils.process_group import (
    all_gather_objects,
    get_world_size,
    is_true_on_any_rank,
)
from nexus.training.checkpoint.serialization import format_names
from nexus.training.loop.step import TrainingStep
from nexus.training.monitoring.diagnostics import (
    PRETRAINED_NORM_GROWTH,
    HealthFinding,
    check_clipping,
    check_dead_units,
    check_first_loss,
    check_loss_scale,
    describe_non_finite,
    find_non_finite,
    trace_non_finite,
)
from nexus.training.monitoring.gradient_monitor import (
    INSPECTION_WINDOW,
    GradientMonitor,
    GradientSample,
)
from nexus.training.optimizers import checks


class _Observation(NamedTuple):
    """The values of one step, while they are copied to the host."""

    loss: HostCopy
    grad_norm: HostCopy | None
    gradients: GradientSample | None
    non_finite_rank_count: HostCopy | None
    device: torch.device


class HealthMonitor:
    """Detects common training faults, such as NaNs, dead units and constant gradient clipping.

    `HealthMonitor.of(step)` attaches one to a `TrainingStep`. In a custom loop, call `observe`.

    Args:
        model: The model, after parallelism has been applied.
        classes: The number of classes, to compare the first loss with ln(classes). Pass it only if
            the model is untrained and the loss is a cross-entropy.
        max_grad_norm: The loop's clipping threshold, to count the clipped steps.
        scaler: The loop's loss scaler, to detect a collapsing loss scale.
        interval: The number of steps between inspections of per-parameter gradients.
        settling_steps: The number of initial steps in which clipping is not counted, because large
            gradients are normal there.
        pretrained: Whether to compare gradient norms and dead units with the start of the run. By
            default it is true for a model from `from_pretrained`, unless `classes` is given.
        blocking: Whether to wait for the backward pass of every step on a GPU, so that a NaN after
            the first 5 steps is also traced to its module.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        classes: int | None = None,
        max_grad_norm: float | None = None,
        scaler: torch.amp.GradScaler | None = None,
        interval: int = 25,
        settling_steps: int = 50,
        pretrained: bool | None = None,
        blocking: bool = False,
    ) -> None:
        checks.check_arguments(
            "HealthMonitor", checks.allow_none(checks.integer_at_least(2)), classes=classes
        )
        checks.check_arguments("HealthMonitor", checks.integer_at_least(1), interval=interval)
        checks.check_arguments(
            "HealthMonitor", checks.integer_at_least(0), settling_steps=settling_steps
        )
        self.model, self.classes, self.max_grad_norm = model, classes, max_grad_norm
        self.scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self.interval, self.settling_steps = interval, settling_steps
        self.blocking = blocking or self.scaler is not None  # the scaler waits in any case
        self._pending: _Observation | None = None
        self.step_count = self.clipped_count = 0
        self.first_loss: float | None = None
        self._lowest_scale = math.inf
        self._non_finite_message: str | None = None
        if pretrained is None:
            has_name_or_path = any(
                getattr(module, "name_or_path", "") for module in model.modules()
            )
            pretrained = has_name_or_path and classes is None
        self.pretrained = pretrained
        self._settling_norms: list[float] = []
        self._gradient_monitor = GradientMonitor(model, pretrained)

    @classmethod
    def of(cls, step: TrainingStep, classes: int | None = None, **options: Any) -> Self:
        """Create a monitor that observes every call of `step`.

        Args:
            step: The training step, which supplies the model, `max_grad_norm` and the loss scaler.
            classes: The number of classes, if the model is untrained and the loss is a
                cross-entropy.
            **options: Other keyword arguments of `HealthMonitor`.
        """
        options |= {"max_grad_norm": step.max_grad_norm, "scaler": step.scaler}
        monitor = cls(step.model, classes=classes, **options)

        def observe_step(loss: Tensor, grad_norm: Tensor | None, batches: Sequence[Any]) -> None:
            monitor.observe(loss, grad_norm, partial(step.evaluate, batches))

        step.pre_update_hooks.append(observe_step)
        return monitor

    def observe(
        self,
        loss: Tensor,
        grad_norm: Tensor | None = None,
        forward: Callable[[], object] | None = None,
    ) -> None:
        """Record one step. Call it on every rank, after the backward pass and before clipping.

        Args:
            loss: This rank's loss.
            grad_norm: The unscaled global gradient norm, if it is known.
            forward: Runs the model on the same batch again. It is called only to trace a NaN.
        """
        self._read_pending()
        self.step_count += 1
        is_deferred = is_asynchronous(loss.device) and not (
            self.blocking or self.step_count <= INSPECTION_WINDOW
        )
        loss = get_local_tensor(loss.detach()).reshape(())
        if isinstance(grad_norm, DTensor):
            grad_norm = grad_norm.full_tensor()
        gradients = None
        if self._is_inspection_due:
            gradients = self._gradient_monitor.sample_units()
        elif is_deferred and grad_norm is not None:  # to name the source of a non-finite norm
            gradients = self._gradient_monitor.sample_magnitudes()
        # The global norm is the same on all ranks, so with one the all-reduce can be skipped.
        needs_all_reduce = get_world_size() > 1 and (grad_norm is None or self._is_inspection_due)
        self._pending = _Observation(
            HostCopy(loss),
            None if grad_norm is None else HostCopy(grad_norm.reshape(())),
            gradients,
            self._count_non_finite_ranks(loss, gradients) if needs_all_reduce else None,
            loss.device,
        )
        if not is_deferred:
            self._read_pending(partial(self._trace_non_finite, forward))

    def findings(self) -> list[HealthFinding]:
        """Return the problems detected so far. Call it on every rank; all get the same list."""
        self._read_pending()
        report = self._gradient_monitor.gather_report()
        messages = {
            "first_loss": check_first_loss(self.first_loss, self.classes),
            "non_finite": self._non_finite_message,
            "missing_gradients": report.missing
            and f"No gradient reaches {format_names(report.missing)}. The loss does not use them, "
            "or uses them detached.",
            "zero_gradients": report.zero
            and f"The gradient of {format_names(report.zero)} is zero on every inspected batch, "
            "so they do not learn.",
            "dead_units": check_dead_units(report.dead_fractions),
            "clipping": check_clipping(
                self.clipped_count,
                range(self.settling_steps + 1, self.step_count + 1),
                self.max_grad_norm or 0,
                self._get_norm_growth_limit(),
            ),
            "loss_scale": check_loss_scale(self._lowest_scale),
        }
        return [
            HealthFinding(check, text) for check, text in messages.items() if isinstance(text, str)
        ]

    def state_dict(self) -> dict[str, Any]:
        """Return the counters that are equal on all ranks."""
        self._read_pending()
        return {
            "steps": self.step_count,
            "clipped": self.clipped_count,
            "first_loss": self.first_loss,
            "lowest_scale": self._lowest_scale,
            "non_finite": self._non_finite_message,
            "settling_norms": list(self._settling_norms),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the counters that are equal on all ranks.

        Args:
            state: The result of `state_dict`.
        """
        self._pending = None
        self.step_count, self.clipped_count = state["steps"], state["clipped"]
        self.first_loss = state["first_loss"]
        self._lowest_scale, self._non_finite_message = state["lowest_scale"], state["non_finite"]
        self._settling_norms = list(state.get("settling_norms", ()))

    def rank_state_dict(self) -> dict[str, Any]:
        """Return this rank's gradient statistics."""
        self._read_pending()
        return self._gradient_monitor.state_dict()

    def load_rank_state_dict(self, state: dict[str, Any]) -> None:
        """Restore this rank's gradient statistics.

        Args:
            state: The result of `rank_state_dict`, on the same rank.
        """
        self._gradient_monitor.load_state_dict(state)

    @property
    def _is_inspection_due(self) -> bool:
        return self.step_count <= INSPECTION_WINDOW or self.step_count % self.interval == 0

    def _count_non_finite_ranks(self, loss: Tensor, gradients: GradientSample | None) -> HostCopy:
        count = (~loss.isfinite()).float()
        # A loss scaler overflows by design, so with one only the loss is checked.
        if gradients and self.scaler is None:
            count += gradients.has_non_finite()
        dist.all_reduce(count)
        return HostCopy(count)

    def _read_pending(self, trace: Callable[[bool], str] | None = None) -> None:
        """Evaluate the latest step. Pass `trace` only while its weights and gradients exist."""
        step, self._pending = self._pending, None
        if step is None:
            return
        loss, norm = step.loss.tolist(), step.grad_norm.tolist() if step.grad_norm else None
        has_overflowed = norm is not None and not math.isfinite(norm)
        if self.step_count == 1:
            self.first_loss = statistics.mean(all_gather_objects(loss))
        if norm is not None and not has_overflowed:
            self._count_clipping(norm)
        if self.scaler is not None:
            self._lowest_scale = min(self._lowest_scale, self.scaler.get_scale())
        if step.gradients and self._is_inspection_due and not has_overflowed:
            self._gradient_monitor.record_inspection(step.gradients)
        if self._non_finite_message is not None:
            return

        is_finite = math.isfinite(loss)
        names = step.gradients.read_non_finite_names() if step.gradients else []
        if has_overflowed:
            has_failed = self.scaler is None or is_true_on_any_rank(not is_finite, step.device)
        elif step.non_finite_rank_count:
            has_failed = step.non_finite_rank_count.tolist() > 0
        else:
            has_failed = get_world_size() == 1 and (
                not is_finite or bool(names and not self.scaler)
            )
        if has_failed:
            hint = "To find the module, repeat the run with HealthMonitor's blocking=True."
            cause = (
                trace(is_finite) if trace else describe_non_finite(is_finite, [], names, None, hint)
            )
            self._non_finite_message = f"At step {self.step_count} {cause}"

    def _count_clipping(self, norm: float) -> None:
        if self.step_count <= self.settling_steps:
            self._settling_norms += [norm] * self.pretrained
        elif self.max_grad_norm is not None:
            self.clipped_count += norm > max(self.max_grad_norm, self._get_norm_growth_limit())

    def _get_norm_growth_limit(self) -> float:
        return PRETRAINED_NORM_GROWTH * statistics.median(self._settling_norms or [0])

    @torch.no_grad()
    def _trace_non_finite(self, forward: Callable[[], object] | None, is_loss_finite: bool) -> str:
        parameters = self._gradient_monitor.get_trainable_parameters().items()
        hint = "The model's output was finite when evaluated, so look at the loss and targets."
        return describe_non_finite(
            is_loss_finite,
            find_non_finite(parameters),
            find_non_finite((name, param.grad) for name, param in parameters),
            trace_non_finite(self.model, forward) if forward else None,
            hint if forward else "",
        )
