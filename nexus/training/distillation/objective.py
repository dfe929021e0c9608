"""Combines a student, a teacher and the distillation loss into a model and an `Objective`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from nexus.training._utils.constants import IGNORE
from nexus.training._utils.router_loss import add_router_loss
from nexus.training.distillation.logit_cache import LogitCache, get_batch_inputs
from nexus.training.distillation.teacher import Teacher
from nexus.training.loop.fused_loss import defer_logits
from nexus.training.loop.objective import Objective, call_model, cross_entropy
from nexus.training.losses import DistillationLoss
from nexus.training.losses.top_k import TeacherLogits, map_logits


class StudentOutput(NamedTuple):
    logits: Tensor
    log_temperature: Tensor | None
    aux_loss: Tensor | None = None  # of a mixture of experts


class StudentWithTemperature(nn.Module):
    """Adds a learned temperature to the model, so it is optimized, all-reduced and saved."""

    def __init__(self, student: nn.Module, loss: DistillationLoss) -> None:
        super().__init__()
        self.student, self.loss = student, loss

    def forward(self, inputs: Any = None, **kwargs: Any) -> StudentOutput:
        output = _run_student(self.student, kwargs or inputs)
        return output._replace(log_temperature=self.loss.log_temperature.get_value())


class Distillation:
    """Builds the model and the objective that `apply_recipe` needs to train a student.

    A batch is `(inputs, targets)`, or `(inputs, targets, teacher_logits)` as from
    `LogitCache.attach`. `TrainingStep.evaluate` returns the student's cross-entropy, which is
    comparable across temperatures and with a model that was trained without a teacher.

    Args:
        student: The model to train.
        teacher: The source of the teacher's logits, or None if every batch includes them.
        loss: The distillation loss. The default is `DistillationLoss()`.

    Attributes:
        model: The module to train: the student, wrapped with the temperature if that is learned.
        objective: The objective to pass to `apply_recipe`.
    """

    def __init__(
        self,
        student: nn.Module,
        teacher: Teacher | LogitCache | None,
        loss: DistillationLoss | None = None,
    ) -> None:
        self.teacher, self.loss = teacher, loss or DistillationLoss()
        self._validate(student)
        self.model = StudentWithTemperature(student, self.loss) if self.loss.learnable else student
        self.objective = Objective(self._compute_loss, score=_compute_student_cross_entropy)

    def _compute_loss(self, model: nn.Module, batch: Sequence[Any]) -> Tensor:
        inputs, targets = get_batch_inputs(batch), batch[1]
        # Run the teacher first, so that its temporaries are freed before the student's forward.
        teacher_logits: TeacherLogits = (
            batch[2] if len(batch) > 2 else self._get_teacher_logits(inputs)
        )
        with defer_logits(model, targets):
            logits, log_temperature, aux_loss = self._run_model(model, inputs)
            teacher_logits = map_logits(lambda tensor: tensor.to(logits.device), teacher_logits)
            loss: Tensor = self.loss(
                logits, teacher_logits, targets, log_temperature=log_temperature
            )
        return add_router_loss(loss, model, aux_loss)

    def _get_teacher_logits(self, inputs: Any) -> TeacherLogits:
        if self.teacher is None:
            raise ValueError("with no teacher, a batch must be (inputs, targets, teacher's logits)")
        return self.teacher(inputs)

    def _run_model(self, model: nn.Module, inputs: Any) -> StudentOutput:
        if not self.loss.learnable:
            return _run_student(model, inputs)
        if not any(isinstance(module, StudentWithTemperature) for module in model.modules()):
            raise ValueError("to learn the temperature, train `distillation.model`, which holds it")
        output: StudentOutput = model(inputs)
        return output

    def _validate(self, student: nn.Module) -> None:
        teacher = self.teacher
        if not isinstance(teacher, Teacher | LogitCache | None):
            raise TypeError(
                f"teacher must be a Teacher or a LogitCache, not a {type(teacher).__name__}. "
                "Teacher(model) freezes a model."
            )
        if self.loss.ignore_index != IGNORE:
            raise ValueError(
                f"DistillationLoss(ignore_index={self.loss.ignore_index}) is unsupported, because "
                f"the step ignores targets of {IGNORE}. Keep the default ignore_index."
            )
        if isinstance(teacher, Teacher) and (
            set(teacher.model.parameters()) & set(student.parameters())
        ):
            raise ValueError(
                "the student shares parameters with the teacher, which has frozen them. "
                "Give the teacher a copy: Teacher(copy.deepcopy(model))."
            )
        encoding = teacher.encoding if isinstance(teacher, LogitCache) else None
        initial = math.exp(self.loss.log_temperature.initial)
        if encoding and encoding.temperature and not math.isclose(encoding.temperature, initial):
            raise ValueError(
                f"the cache's top {encoding.top_k} were stored for temperature "
                f"{encoding.temperature:g}, and the loss has {initial:g}. Build it with "
                f"temperature={initial:g}, in another directory."
            )


def _run_student(student: nn.Module, inputs: Any) -> StudentOutput:
    output = call_model(student, inputs)
    return StudentOutput(getattr(output, "logits", output), None, getattr(output, "aux_loss", None))


def _compute_student_cross_entropy(model: nn.Module, batch: Sequence[Any]) -> Tensor:
    return cross_entropy(model, (get_batch_inputs(batch), batch[1]))
