"""Processes logits in chunks of tokens, so that the full softmax is never materialized.

Each chunk's gradient is computed with its value. For small logits, dispatch overhead is as large as
the arithmetic, so host-side values stay Python numbers and a single chunk is not copied.
"""

from operator import itemgetter
from typing import NamedTuple, cast

import torch
from torch import Tensor

from nexus.training._utils.device_profile import get_device_profile
from nexus.training.losses._kl_divergence import (
    Number,
    compute_full_divergence,
    compute_softmax,
    compute_top_k_divergence,
    subtract_max,
)
from nexus.training.losses._linear_logits import LogitTransform
from nexus.training.losses.top_k import TeacherLogits, TopKLogits, map_logits

_INTEGER_DTYPES = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class TermOptions(NamedTuple):
    temperature: Number
    hard_weight: float  # of the cross-entropy; the divergence has the rest
    token_weight: Number  # a factor on the gradient
    with_temperature_grad: bool = False


class TokenLogits(NamedTuple):
    """The inputs of the distillation loss or the cross-entropy, with one row per token."""

    student: Tensor
    teacher: TeacherLogits | None  # None for the cross-entropy alone
    targets: Tensor | None
    loss_mask: Tensor | None  # None if no token is masked
    transform: LogitTransform = LogitTransform()  # maps `student` to the logits

    @classmethod
    def from_logits(
        cls, student: Tensor, teacher: TeacherLogits, targets: Tensor | None, ignore_index: int
    ) -> "TokenLogits":
        targets = None if targets is None else targets.reshape(-1, 1)
        loss_mask = None if targets is None else targets != ignore_index
        return cls(
            _flatten_tokens(student), map_logits(_flatten_tokens, teacher), targets, loss_mask
        )

    def compute_means_and_gradient(
        self, options: TermOptions, with_grad: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Return the per-token means of the loss terms, and the gradient of the student's logits.

        The terms are the divergence and, where requested, its derivative with respect to the log
        temperature and the cross-entropy.
        """
        student, loss_mask = self.student, self.loss_mask
        dtype = torch.promote_types(student.dtype, torch.float32)
        # The loss scale has not been applied yet, so most of the gradient would underflow in fp16.
        grad_dtype = dtype if student.dtype == torch.float16 else student.dtype
        token_weight: Number = 1 / max(1, len(student))
        if loss_mask is not None:
            token_weight = loss_mask.sum(dtype=dtype).clamp_(min=1).reciprocal_()
        options = options._replace(token_weight=token_weight)
        if len(student) <= self._count_chunk_rows():
            terms, grad = self._process_chunk(options)
            full_grad = self._zero_masked_rows(grad.to(grad_dtype)) if with_grad else None
        else:
            full_grad = student.new_empty(student.shape, dtype=grad_dtype) if with_grad else None
            terms = self.compute_terms(options, full_grad)
        if loss_mask is not None:
            terms = terms.where(loss_mask, 0)
        return terms.sum(0) * token_weight, full_grad

    def compute_terms(self, options: TermOptions, out: Tensor | None) -> Tensor:
        """Return each token's loss terms, and write the gradient to `out`, possibly in place."""
        chunk_terms, chunk_rows = [], self._count_chunk_rows()
        for start in range(0, max(1, len(self.student)), chunk_rows):
            chunk = self._slice_rows(rows := slice(start, start + chunk_rows))
            terms, grad = chunk._process_chunk(options)
            chunk_terms.append(terms)
            if out is not None:
                chunk._zero_masked_rows(grad.to(out.dtype), out=out[rows])
        return torch.cat(chunk_terms)

    def _count_chunk_rows(self) -> int:
        profile = get_device_profile(self.student.device)
        threads = torch.get_num_threads() if profile.logit_chunk_is_per_thread else 1
        return max(1, profile.logit_chunk_numel * threads // self.student.shape[1])

    def _slice_rows(self, rows: slice) -> "TokenLogits":
        targets, loss_mask = (None if field is None else field[rows] for field in self[2:4])
        teacher = None if self.teacher is None else map_logits(itemgetter(rows), self.teacher)
        return TokenLogits(self.student[rows], teacher, targets, loss_mask, self.transform)

    def _process_chunk(self, options: TermOptions) -> tuple[Tensor, Tensor]:
        """Return one column per loss term, and the gradient of the terms' weighted sum."""
        temperature, hard_weight, token_weight, with_temperature_grad = options
        logits, dtype = self.student, torch.promote_types(self.student.dtype, torch.float32)
        if self.transform.is_scaled or self.transform.cap is not None:
            logits = self.transform.apply(logits.to(dtype))
        student, terms, grad = subtract_max(logits, dtype), [], None
        if self.teacher is not None:
            weight = token_weight * temperature * (1 - hard_weight)
            arguments = temperature, weight, with_temperature_grad
            if isinstance(self.teacher, TopKLogits):
                divergence = compute_top_k_divergence(student, self.teacher, *arguments)
            else:
                teacher = subtract_max(self.teacher, dtype)
                divergence = compute_full_divergence(student, teacher, *arguments)
            value, grad, log_temperature_grad = divergence
            terms = [value] if log_temperature_grad is None else [value, log_temperature_grad]
        if hard_weight:
            labels = cast(Tensor, self.targets).long()
            labels = labels if self.loss_mask is None else labels * self.loss_mask
            value, grad = _compute_cross_entropy(student, labels, token_weight * hard_weight, grad)
            terms.append(value)
        grad = self.transform.scale_gradient_(cast(Tensor, grad), logits)
        return torch.cat(terms, dim=1) if len(terms) > 1 else terms[0], grad

    def _zero_masked_rows(self, grad: Tensor, out: Tensor | None = None) -> Tensor:
        """Zero the masked rows by multiplying their bits, which also clears NaNs from padding."""
        out = grad if out is None else out
        if self.loss_mask is None:
            return out.copy_(grad)
        bits = _INTEGER_DTYPES[grad.dtype.itemsize]
        torch.mul(grad.view(bits), self.loss_mask.to(bits), out=out.view(bits))
        return out


def _flatten_tokens(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _compute_cross_entropy(
    logits: Tensor, labels: Tensor, weight: Number, grad: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return each row's cross-entropy, and its weighted gradient, which is added to any `grad`.

    `logits` comes from `subtract_max` and is overwritten.
    """
    label_logits = logits.gather(-1, labels)
    exponentials, total = compute_softmax(logits, 1.0, out=logits)
    factor = weight / total
    grad = exponentials.mul_(factor) if grad is None else grad.addcmul_(exponentials, factor)
    grad.scatter_add_(-1, labels, torch.zeros_like(total).sub_(weight))
    return total.log_().sub_(label_logits), grad
