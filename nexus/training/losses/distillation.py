"""Knowledge distillation: match the teacher's distribution, softened by a temperature T.

    L = T^2 KL(softmax(teacher / T) || softmax(student / T)), averaged over the unmasked tokens

The factor T^2 keeps the gradient's magnitude independent of T. Hinton et al. 2015, arXiv
1503.02531.

L vanishes as T decreases, so gradient descent would drive T to zero. A learnable T therefore
ascends L, towards the temperature at which the student differs most from the teacher (Li et al.
2023, arXiv 2211.16231). A prior keeps it near its initial value T0: it maximizes log L - log(T /
T0)^2, which has a maximum because L is bounded above.
"""

import math
from operator import itemgetter
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from nexus._torch import disable_tracing
from nexus.training._utils.constants import IGNORE
from nexus.training._utils.ring_communicator import RingCommunicator
from nexus.training.losses._base import PrecomputedGradients
from nexus.training.losses._chunked_logits import TermOptions, TokenLogits
from nexus.training.losses._deferred_logits import DeferredLogits
from nexus.training.losses._linear_logits import RowIndex, attach_gradients, compute_mean_terms
from nexus.training.losses.contrastive import LearnableScalar
from nexus.training.losses.top_k import TeacherLogits, get_full_shape, map_logits


class DistillationLoss(nn.Module):
    """The KL divergence from a teacher's softened distribution, with optional cross-entropy.

    Args:
        temperature: The softmax temperature, or its initial value if it is learnable.
        learnable: Whether the temperature is a parameter.
        hard_weight: The weight of the cross-entropy with the targets, from 0 to 1. The divergence
            has the weight `1 - hard_weight`.
        ignore_index: The target value that excludes a token from the loss.
    """

    def __init__(
        self,
        temperature: float = 2.0,
        *,
        learnable: bool = False,
        hard_weight: float = 0.0,
        ignore_index: int = IGNORE,
    ) -> None:
        super().__init__()
        if not 0 < temperature < math.inf:
            raise ValueError(f"temperature must be positive and finite, not {temperature}")
        if not 0 <= hard_weight <= 1:
            raise ValueError(f"hard_weight must be between 0 and 1, not {hard_weight}")
        self.log_temperature = LearnableScalar(math.log(temperature), learnable)
        self.learnable, self.hard_weight, self.ignore_index = learnable, hard_weight, ignore_index

    @property
    def temperature(self) -> Tensor:
        """The current temperature, detached from the autograd graph."""
        return self.log_temperature.get_value().detach().exp()

    @disable_tracing  # the compiler would unroll the loop over chunks
    def forward(
        self,
        student: Tensor,
        teacher: TeacherLogits,
        targets: Tensor | None = None,
        *,
        log_temperature: Tensor | None = None,
    ) -> Tensor:
        """Return the mean loss over the tokens whose target is not `ignore_index`.

        Args:
            student: The student's logits, with classes in the last dimension.
            teacher: The teacher's logits of the same shape, or their `TopKLogits`.
            targets: Class indices, one per token. They are required if `hard_weight` is positive.
            log_temperature: The value of this loss's own log temperature, for a caller that had to
                read it while the sharded parameter was gathered.
        """
        self._check_inputs(student, teacher, targets)
        scalars = []
        if self.learnable:
            dtype = torch.promote_types(student.dtype, torch.float32)
            if log_temperature is None:
                log_temperature = self.log_temperature.get_value(dtype)
            if isinstance(log_temperature, DTensor):  # all parameters are under tensor parallelism
                log_temperature = log_temperature.full_tensor()
            scalars.append(log_temperature.to(student.device, dtype))
        initial = self.log_temperature.initial
        temperature = scalars[0].detach().exp() if scalars else math.exp(initial)
        needs_grad = [torch.is_grad_enabled() and t.requires_grad for t in (student, *scalars)]
        options = TermOptions(temperature, self.hard_weight, 1.0, any(needs_grad[1:]))
        if isinstance(student, DeferredLogits) and targets is not None and not student.was_read:
            return self._compute_fused_loss(student, teacher, targets, options, scalars)
        with torch.no_grad(), torch.autocast(student.device.type, enabled=False):
            tokens = TokenLogits.from_logits(student, teacher, targets, self.ignore_index)
            means, grad = tokens.compute_means_and_gradient(options, needs_grad[0])
            loss, scalar_grads = self._combine_terms(means, options, scalars)
        if not any(needs_grad):
            return loss
        grads = [None if grad is None else grad.view(student.shape), *scalar_grads]
        return cast(
            Tensor, PrecomputedGradients.apply(loss, grads, RingCommunicator(), student, *scalars)
        )

    def _compute_fused_loss(
        self,
        student: DeferredLogits,
        teacher: TeacherLogits,
        targets: Tensor,
        options: TermOptions,
        scalars: list[Tensor],
    ) -> Tensor:
        head, labels = student.head, targets.reshape(-1, 1)
        teacher = map_logits(lambda tensor: tensor.reshape(-1, tensor.shape[-1]), teacher)

        def compute_chunk_loss(
            outputs: Tensor, index: RowIndex, mask: Tensor | None, gradient_scale: float | None
        ) -> Tensor:
            rows = map_logits(itemgetter(index), teacher)
            tokens = TokenLogits(outputs, rows, labels[index], mask, head.transform)
            scaled = options._replace(token_weight=gradient_scale or 1.0)
            return tokens.compute_terms(scaled, outputs if gradient_scale else None)

        loss_mask = labels[:, 0] != self.ignore_index
        max_scored = student.deferral.get_max_scored(loss_mask)
        means, gradients = compute_mean_terms(head, loss_mask, max_scored, compute_chunk_loss)
        with torch.no_grad():
            loss, scalar_grads = self._combine_terms(means, options, scalars)
        student.deferral.is_fused = True
        loss = attach_gradients(loss, head, gradients, [student])
        if not options.with_temperature_grad:
            return loss
        return loss + (scalars[0] - scalars[0].detach()) * cast(Tensor, scalar_grads[0])

    def _combine_terms(
        self, means: Tensor, options: TermOptions, scalars: list[Tensor]
    ) -> tuple[Tensor, list[Tensor | None]]:
        """Return the loss, and the gradient of the log temperature if `scalars` holds it."""
        soft_scale = (1 - self.hard_weight) * options.temperature * options.temperature
        loss = means[0] * soft_scale
        if self.hard_weight:
            loss.add_(means[-1], alpha=self.hard_weight)
        if not options.with_temperature_grad:
            return loss, [None] * len(scalars)
        # This is -L times the derivative of the temperature's objective. It is linear in the
        # tokens, so any split into micro-batches and ranks gives the full batch's gradient.
        offset = scalars[0] - (self.log_temperature.initial + 1)
        return loss, [(2 * offset * means[0] - means[1]) * soft_scale]

    def _check_inputs(
        self, student: Tensor, teacher: TeacherLogits, targets: Tensor | None
    ) -> None:
        student_shape, teacher_shape = tuple(student.shape), get_full_shape(teacher)
        if student_shape != teacher_shape:
            raise ValueError(
                f"DistillationLoss: the student's logits are {student_shape} and the teacher's "
                f"{teacher_shape}. Both need the same tokens and the same classes, so the same "
                "tokenizer. If only the vocabulary padding differs, use "
                "Teacher(model, classes=the student's)."
            )
        if not student.is_floating_point() or student_shape[-1:] in ((), (0,), (1,)):
            raise ValueError(
                "DistillationLoss: logits must be floating point, with at least two classes on "
                f"their last axis, not {student.dtype} of shape {student_shape}"
            )
        if targets is None:
            if self.hard_weight:
                raise ValueError("DistillationLoss: hard_weight needs the targets as an argument")
        elif (
            targets.shape != student_shape[:-1]
            or targets.is_floating_point()
            or targets.dtype == torch.bool
        ):
            raise ValueError(
                f"DistillationLoss: targets must be class indices of shape {student_shape[:-1]}, "
                f"with {self.ignore_index} where masked, not {targets.dtype} {tuple(targets.shape)}"
            )
