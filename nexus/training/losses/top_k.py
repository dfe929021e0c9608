"""Compresses a teacher's logits to its top k classes and one bucket for all other classes.

Renormalizing over the top k would assign zero probability to the other classes and make the student
overconfident. With their total probability kept, a student that equals its teacher has zero
gradient.

That total depends on the temperature, so the bucket represents `exp(rest_log_count)` classes with
the logit `rest_logit`. These two values give the total and its derivative exactly at the
temperature that they were computed for, so the error is of second order when a learned temperature
changes.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

# Replaces the -inf of a masked class, for which 0 x inf would give NaN.
MIN_LOGIT = -1e20


class TopKLogits(NamedTuple):
    """The top k logits of each token, with a summary of the remaining classes.

    Args:
        values: The largest logits, of shape (..., k).
        indices: Their int64 class indices, of shape (..., k).
        rest_logit: The probability-weighted mean logit of the other classes, of shape (..., 1).
        rest_log_count: The log of the effective number of other classes, of shape (..., 1).
        classes: The total number of classes.
    """

    values: Tensor
    indices: Tensor
    rest_logit: Tensor
    rest_log_count: Tensor
    classes: int


TeacherLogits = Tensor | TopKLogits


def select_top_k_logits(logits: Tensor, k: int, temperature: float) -> TopKLogits:
    """Compress a teacher's logits for `DistillationLoss`.

    Args:
        logits: The teacher's logits, with classes in the last dimension.
        k: The number of classes to keep per token.
        temperature: The temperature at which the loss will use them.
    """
    if not 0 < k < logits.shape[-1]:
        raise ValueError(
            f"top_k must be at least 1 and below the {logits.shape[-1]} classes, not {k}. "
            "Omit top_k to keep all logits."
        )
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)).clamp(min=MIN_LOGIT)
    values, indices = logits.topk(k)
    probabilities = (logits / temperature).scatter_(-1, indices, -torch.inf).softmax(-1)
    mean = (probabilities * logits).sum(-1, keepdim=True)
    entropy = torch.special.entr(probabilities).sum(-1, keepdim=True)
    return TopKLogits(values, indices, mean, entropy, logits.shape[-1])


def map_logits(function: Callable[[Tensor], Tensor], logits: TeacherLogits) -> TeacherLogits:
    """Apply `function`, such as a slice or a device transfer, to full or top-k logits."""
    if isinstance(logits, TopKLogits):
        values, indices, rest_logit, rest_log_count = map(function, logits[:-1])
        return TopKLogits(values, indices, rest_logit, rest_log_count, logits.classes)
    return function(logits)


def get_full_shape(logits: TeacherLogits) -> tuple[int, ...]:
    """Return the shape of the uncompressed logits."""
    if isinstance(logits, TopKLogits):
        return (*logits.values.shape[:-1], logits.classes)
    return tuple(logits.shape)
