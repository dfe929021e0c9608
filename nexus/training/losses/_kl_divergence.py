"""The KL divergence between rows of softened logits, with closed-form gradients.

Let p and q be the teacher's and the student's softmax at temperature T. The gradient of KL(p || q)
is q - p with respect to the student's softened logits, and p (log p - log q - KL) with respect to
the teacher's.

A class that is masked with -inf gives terms of 0 x inf, which `nansum` drops. A real NaN or
overflow still propagates to the result through the softmax's normalizer.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from nexus.training.losses.top_k import MIN_LOGIT, TopKLogits

Number = Tensor | float


class UnnormalizedSoftmax(NamedTuple):
    """A softmax as `exponentials / total`. The division is folded into a later multiplication."""

    exponentials: Tensor
    total: Tensor


class KLDivergence(NamedTuple):
    value: Tensor  # per row
    grad: Tensor  # with respect to the student's softened logits, times the weight
    log_temperature_grad: Tensor | None


def subtract_max(logits: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a new tensor of `logits` minus each row's maximum, in `dtype`."""
    if logits.dtype == dtype:
        return logits - logits.amax(-1, keepdim=True)
    upcast = logits.to(dtype)
    return upcast.sub_(upcast.amax(-1, keepdim=True))


def compute_softmax(
    shifted: Tensor, temperature: Number, out: Tensor | None = None
) -> UnnormalizedSoftmax:
    """Return the softmax of logits from `subtract_max` at `temperature`."""
    # On a CPU, exp2 is four times as fast as exp, and does not slow down where it underflows.
    exponentials = torch.mul(shifted, math.log2(math.e) / temperature, out=out).exp2_()
    return UnnormalizedSoftmax(exponentials, exponentials.sum(-1, keepdim=True))


def compute_full_divergence(
    student: Tensor,
    teacher: Tensor,
    temperature: Number,
    weight: Number,
    with_temperature_grad: bool,
    means: tuple[Tensor, Tensor] | None = None,
) -> KLDivergence:
    """Return the divergence between logits from `subtract_max`. `teacher` is overwritten.

    If each class stands for a bucket of classes, `means` holds the buckets' mean logits.
    """
    # For small logits, allocation costs more than the arithmetic, so buffers are reused.
    student_means, teacher_means = means or (student, teacher)
    p = compute_softmax(teacher, temperature)
    differences = torch.sub(teacher, student, out=None if with_temperature_grad else teacher)
    differences.mul_(p.exponentials)
    mean_difference = differences.nansum(-1, keepdim=True) / p.total
    if with_temperature_grad:
        differences.addcmul_(p.exponentials, mean_difference, value=-1)
        teacher_term = _dot_rows_(differences, teacher_means) / p.total
    q = compute_softmax(student, temperature, out=differences)
    value = mean_difference / temperature + (q.total / p.total).log_()
    if not with_temperature_grad:
        grad = q.exponentials.mul_(weight / q.total)
        grad.addcmul_(p.exponentials, weight / p.total, value=-1)
        return KLDivergence(value, grad, None)
    grad = q.exponentials.div_(q.total).addcmul_(p.exponentials, p.total.reciprocal(), value=-1)
    student_term = torch.mul(grad, student_means, out=p.exponentials).nansum(-1, keepdim=True)
    log_temperature_grad = -(student_term + teacher_term / temperature) / temperature
    return KLDivergence(value, grad.mul_(weight), log_temperature_grad)


def compute_top_k_divergence(
    student: Tensor,
    teacher: TopKLogits,
    temperature: Number,
    weight: Number,
    with_temperature_grad: bool,
) -> KLDivergence:
    """Return the divergence over k + 1 buckets: the teacher's top k classes, and all others.

    The last bucket's gradient is distributed over its classes in proportion to their probabilities.
    """
    rest_logits = student.scatter(-1, teacher.indices, -torch.inf)
    rest_max = rest_logits.amax(-1, keepdim=True).clamp_(min=MIN_LOGIT)
    rest = compute_softmax(
        rest_logits.sub_(rest_max), temperature, out=None if with_temperature_grad else rest_logits
    )
    rest.total.clamp_(min=1)  # it is below 1 only if all of those classes are masked
    top = student.gather(-1, teacher.indices)

    def join_buckets(top: Tensor, rest: Tensor) -> Tensor:
        return subtract_max(torch.cat((top, rest), dim=-1), student.dtype)

    student_buckets = join_buckets(top, rest_max + temperature * rest.total.log())
    teacher_buckets = join_buckets(
        teacher.values, teacher.rest_logit + temperature * teacher.rest_log_count
    )
    means = None
    if with_temperature_grad:
        mean = rest_max + _dot_rows_(rest_logits, rest.exponentials) / rest.total
        means = join_buckets(top, mean), join_buckets(teacher.values, teacher.rest_logit)
    value, bucket_grad, log_temperature_grad = compute_full_divergence(
        student_buckets, teacher_buckets, temperature, weight, with_temperature_grad, means
    )
    grad = rest.exponentials.mul_(bucket_grad[:, -1:] / rest.total)
    grad.scatter_(-1, teacher.indices, bucket_grad[:, :-1])
    return KLDivergence(value, grad, log_temperature_grad)


def _dot_rows_(a: Tensor, b: Tensor) -> Tensor:
    return a.mul_(b).nansum(-1, keepdim=True)
