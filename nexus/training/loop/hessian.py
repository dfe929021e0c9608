"""Sophia's Hessian estimation: an extra forward and backward pass on the step's batch."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim import Optimizer

from nexus.training._utils.constants import IGNORE
from nexus.training._utils.host_copy import to_device
from nexus.training._utils.labels import get_targets
from nexus.training.loop.optimizer_in_backward import consume_gradients
from nexus.training.loop.running_statistics import find_tracking_norms, preserve_statistics
from nexus.training.optimizers import Sophia
from nexus.training.optimizers._param_batch import ParamGroup

LossFunction = Callable[[nn.Module, Any], Tensor]


def refresh_hessian(
    optimizer: Sophia,
    loss: LossFunction,
    backward: Callable[[LossFunction], object],
    scaler: torch.amp.GradScaler,
    group: dist.ProcessGroup | None,
    *,
    in_backward: bool = False,
    pipeline_group: dist.ProcessGroup | None = None,
) -> bool:
    """Update Sophia's diagonal Hessian estimate.

    Args:
        optimizer: The optimizer, whose estimate is due.
        loss: The training loss, as a function of the model and a micro-batch.
        backward: Computes the scaled gradients of a given loss function over the global batch.
        scaler: The loss scaler.
        group: The data-parallel group, if there is one.
        in_backward: Whether to consume and free each Gauss-Newton gradient during the backward
            pass.
        pipeline_group: The pipeline group, if there is one.

    Returns:
        False if the gradients overflowed, in which case the estimate is unchanged.
    """
    # In a pipeline only the last stage computes logits, so the others count zero tokens.
    token_counts = [to_device(0, optimizer.param_groups[0]["params"][0].device)]
    uses_gauss_newton = optimizer.estimator == "gauss_newton"

    @cache
    def count_tokens() -> Tensor:
        total = torch.stack(token_counts).sum()
        for process_group in filter(None, (group, pipeline_group)):
            dist.all_reduce(total, group=process_group)
        return total

    def accumulate_estimate(param: Tensor, param_group: ParamGroup) -> None:
        optimizer.update_parameter_hessian(param, param_group, count_tokens())

    def compute_loss(model: nn.Module, batch: Any) -> Tensor:
        # The training pass follows on the same batch, which BatchNorm must count only once.
        exit_stack.enter_context(preserve_statistics(find_tracking_norms(model)))
        return loss(model, batch)

    optimizer.zero_grad()  # a gradient zeroed in place would be read as an estimate of 0
    with ExitStack() as exit_stack:
        if not uses_gauss_newton:
            # Neither fused attention nor compiled code can be differentiated twice.
            with sdpa_kernel(SDPBackend.MATH), torch.compiler.set_stance("force_eager"):
                backward(partial(_compute_hutchinson_loss, optimizer, compute_loss))
        else:
            if in_backward:
                exit_stack.enter_context(consume_gradients(optimizer, accumulate_estimate))
            rank = 0 if group is None else group.rank()
            backward(
                partial(_compute_gauss_newton_loss, optimizer, compute_loss, rank, token_counts)
            )

    # GradScaler.step unscales the gradients and checks for overflow on all ranks, for any object
    # with `param_groups` and `step`.
    update = partial(optimizer.update_hessian, count_tokens() if uses_gauss_newton else None)
    scaler.step(cast(Optimizer, SimpleNamespace(param_groups=optimizer.param_groups, step=update)))
    optimizer.discard_estimate()
    return not optimizer.hessian_due


def _compute_hutchinson_loss(
    optimizer: Sophia, loss: LossFunction, model: nn.Module, batch: Any
) -> Tensor:
    # The inner gradient has no loss scale to keep it within the range of fp16.
    with torch.autocast(next(model.parameters()).device.type, enabled=False):
        return optimizer.hutchinson_loss(loss(model, batch))


def _compute_gauss_newton_loss(
    optimizer: Sophia,
    loss: LossFunction,
    rank: int,
    token_counts: list[Tensor],
    model: nn.Module,
    batch: Any,
) -> Tensor:
    logits = _capture_logits(loss, model, batch)
    integer_tensors = _find_integer_tensors(batch, model)
    shapes = {tensor.shape for tensor in integer_tensors}
    # torch's cross_entropy expects the classes in dimension 1, as in segmentation models.
    if logits.shape[:-1] not in shapes and logits.movedim(1, -1).shape[:-1] in shapes:
        logits = logits.movedim(1, -1)
    # Inputs and masks can have the targets' shape too, but they hold no IGNORE.
    targets = torch.zeros(logits.shape[:-1], dtype=torch.long, device=logits.device)
    for tensor in integer_tensors:
        if tensor.shape == targets.shape:
            targets.masked_fill_(tensor.to(targets) == IGNORE, IGNORE)
    token_counts.append((targets != IGNORE).sum())
    return optimizer.sampled_label_loss(logits, targets, rank)


def _find_integer_tensors(batch: Any, model: nn.Module) -> list[Tensor]:
    if isinstance(batch, Mapping) and isinstance(batch.get("labels"), Tensor):
        batch = {**batch, "labels": get_targets(batch, model)}
    if not isinstance(batch, tuple | list):
        batch = (batch if isinstance(batch, Mapping) else getattr(batch, "__dict__", {})).values()
    return [value for value in batch if isinstance(value, Tensor) and not value.is_floating_point()]


def _capture_logits(loss: LossFunction, model: nn.Module, batch: Any) -> Tensor:
    """Run `loss`, which knows how to call the model, and capture the logits with a hook."""
    outputs = [None]
    with model.register_forward_hook(lambda _, __, output: outputs.append(output)):
        loss(model, batch)
    logits = getattr(outputs[-1], "logits", outputs[-1])
    if not isinstance(logits, Tensor) or logits.ndim < 2 or logits.shape[-1] < 2:
        raise ValueError(
            "Sophia's gauss_newton estimator needs a model that returns logits. "
            "For other losses use Sophia(..., estimator='hutchinson')."
        )
    return logits
