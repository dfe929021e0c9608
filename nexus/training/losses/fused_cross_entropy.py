"""Fused linear cross-entropy: the loss of a linear head, without the logits of all tokens at once.

_linear_logits.py has the loop over chunks. On a GPU, one compiled kernel turns each chunk of logits
into its gradient, softmax(logits) - onehot(target), in place and with fp32 arithmetic.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nexus._torch import disable_tracing
from nexus.kernels import KernelDispatcher, is_being_compiled
from nexus.training._utils.constants import IGNORE
from nexus.training.losses._chunked_logits import TermOptions, TokenLogits
from nexus.training.losses._linear_logits import (
    LinearLogits,
    LogitTransform,
    RowIndex,
    attach_gradients,
    compute_mean_terms,
)

DISPATCHER = KernelDispatcher(compile=True)


@disable_tracing  # the compiler would unroll the loop over chunks
def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    *,
    logit_scale: float = 1.0,
    soft_cap: float | None = None,
) -> Tensor:
    """Return the mean cross-entropy of `F.linear(hidden, weight, bias)`; zero without targets.

    The matmuls follow autocast. The function reads the number of scored targets, which waits for a
    GPU, except during CUDA graph capture.

    Args:
        hidden: The head's input, of shape (..., width).
        weight: The head's weight, of shape (classes, width).
        targets: One int64 class index per token, or -100 for a token that is not scored.
        bias: The head's bias, of shape (classes,).
        logit_scale: A factor on the logits.
        soft_cap: If given, the scaled logits z become `soft_cap * tanh(z / soft_cap)`.
    """
    if (
        weight.ndim != 2
        or hidden.shape != (*targets.shape, weight.shape[1])
        or (bias is not None and bias.shape != weight.shape[:1])
    ):
        shapes = [None if t is None else tuple(t.shape) for t in (hidden, weight, targets, bias)]
        raise ValueError(
            "linear_cross_entropy needs hidden (..., width), weight (classes, width), "
            f"targets (...) and bias (classes,), not {', '.join(map(str, shapes))}"
        )
    if targets.dtype != torch.int64:
        raise ValueError(f"targets must be class indices of torch.int64, not {targets.dtype}")
    if soft_cap is not None and not 0 < soft_cap < math.inf:
        raise ValueError(f"soft_cap must be positive and finite, or None, not {soft_cap}")
    transform = LogitTransform(logit_scale / (soft_cap or 1), soft_cap)
    head = replace(LinearLogits.from_linear(hidden, weight, bias), transform=transform)
    return compute_cross_entropy(head, targets.flatten())


def compute_cross_entropy(
    head: LinearLogits,
    targets: Tensor,
    ignore_index: int = IGNORE,
    max_scored: int | None = None,
    parents: Sequence[Tensor] = (),
) -> Tensor:
    """Return the mean loss. `compute_mean_terms` and `HeadNode` explain the last two arguments."""
    loss_mask = targets != ignore_index
    labels = (targets * loss_mask)[:, None]

    def compute_chunk_loss(
        logits: Tensor, index: RowIndex, mask: Tensor | None, gradient_scale: float | None
    ) -> Tensor:
        chunk_labels = labels[index]
        if not logits.is_cuda:  # a CPU works within its cache, so a kernel would save little
            return _process_eagerly(logits, chunk_labels, mask, head.transform, gradient_scale)
        return _process_with_kernel(logits, chunk_labels, mask, head.transform, gradient_scale)

    means, gradients = compute_mean_terms(head, loss_mask, max_scored, compute_chunk_loss)
    recompute = partial(_compute_plain_loss, targets, ignore_index)
    return attach_gradients(means[0], head, gradients, parents, recompute)


def _compute_plain_loss(targets: Tensor, ignore_index: int, head: LinearLogits) -> Tensor:
    logits = head.compute().to(torch.promote_types(head.matmul_dtype, torch.float32))
    total = F.cross_entropy(logits, targets, ignore_index=ignore_index, reduction="sum")
    return total / (targets != ignore_index).sum().clamp(min=1)


def _process_eagerly(
    outputs: Tensor,
    labels: Tensor,
    mask: Tensor | None,
    transform: LogitTransform,
    gradient_scale: float | None,
) -> Tensor:
    options = TermOptions(temperature=1.0, hard_weight=1.0, token_weight=gradient_scale or 1.0)
    tokens = TokenLogits(outputs, None, labels, mask, transform)
    return tokens.compute_terms(options, outputs if gradient_scale else None)


def _process_with_kernel(
    outputs: Tensor,
    labels: Tensor,
    mask: Tensor | None,
    transform: LogitTransform,
    gradient_scale: float | None,
) -> Tensor:
    """Overwrite a linear layer's `outputs` with their gradient, and return each row's loss."""
    mask = torch.ones_like(labels, dtype=torch.bool) if mask is None else mask
    # The gather also checks the labels' range, which the kernel's comparison would not.
    operands = [labels, mask, outputs.gather(1, labels)]
    # As constants, an annealed scale or cap would compile a new kernel in every step.
    dtype = torch.promote_types(outputs.dtype, torch.float32)
    scalars = {
        name: outputs.new_full((), value, dtype=dtype)
        for name, value in transform._asdict().items()
        if value != LogitTransform._field_defaults[name]
    }
    DISPATCHER.begin_step(outputs.numel())
    # Triton vectorizes the loads only if it knows the row length.
    return DISPATCHER.run_blockwise(
        _run_kernel, outputs, operands, scalars, gradient_scale, max_static_size=outputs.shape[1]
    )


def _run_kernel(
    outputs: Tensor, operands: list[Tensor], scalars: dict[str, Any], gradient_scale: float | None
) -> Tensor:
    (labels, mask, label_outputs), transform = operands, LogitTransform(**scalars)
    if not is_being_compiled():  # each operator below would allocate a whole chunk in fp32
        return _process_eagerly(outputs, labels, mask, transform, gradient_scale)
    dtype = torch.promote_types(outputs.dtype, torch.float32)
    logits = transform.apply(outputs.to(dtype))
    maximum = logits.amax(1, keepdim=True)
    exponentials = (logits - maximum).exp()
    total = exponentials.sum(1, keepdim=True)
    if gradient_scale is not None:
        is_label = torch.arange(logits.shape[1], device=logits.device) == labels
        grad = transform.scale_gradient_(exponentials / total - is_label.to(dtype), logits)
        outputs.copy_((grad * gradient_scale).where(mask, 0))
    return total.log() + (maximum - transform.apply(label_outputs.to(dtype)))
