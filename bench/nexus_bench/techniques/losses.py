"""Loss functions. Each one implies a task."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from nexus_bench.techniques.component import Component, create_registry
from nexus_bench.techniques.tasks import TASKS


class LossSpec(Component):
    task: ClassVar[str] = "contrastive"

    def supports_task(self, task: str) -> bool:
        return task == self.task or self.name == TASKS[task].default_loss

    def build(self, group: Any) -> Any:
        return self.load()(**self.get_options(), group=group)


class CrossEntropySpec(LossSpec):
    """The cross-entropy of the next token for lm, and of the label for classify."""

    name = "cross_entropy"
    task = "lm"


class InfoNceSpec(LossSpec):
    """A symmetric softmax over the batch. The default for contrastive."""

    name = "infonce"
    target = "nexus.training.losses:InfoNCELoss"
    temperature: PositiveFloat = 0.07
    learnable: bool = True


class SigLipSpec(LossSpec):
    """A sigmoid on each pair in the batch, for contrastive."""

    name = "siglip"
    target = "nexus.training.losses:SigmoidContrastiveLoss"
    temperature: PositiveFloat = 0.1
    bias: float = -10.0
    learnable: bool = True


class VicRegSpec(LossSpec):
    """Variance, invariance and covariance, with no negative pairs, for contrastive."""

    name = "vicreg"
    target = "nexus.training.losses:VICRegLoss"
    invariance_weight: NonNegativeFloat = 25.0
    variance_weight: NonNegativeFloat = 25.0
    covariance_weight: NonNegativeFloat = 1.0


class DistillationSpec(LossSpec):
    """The KL divergence from the predictions of the `teacher`, for distill."""

    name = "distillation"
    task = "distill"
    target = "nexus.training.losses:DistillationLoss"
    temperature: PositiveFloat = 2.0
    learnable: bool = False
    hard_weight: float = Field(0.0, ge=0, le=1)  # the weight of the cross-entropy with the targets
    cache: Literal["whole", "top_k"] | None = None  # without one, the teacher runs at each step
    top_k: PositiveInt = 32
    shard_teacher: bool = False
    teacher_precision: Literal["fp32", "bf16"] = "fp32"
    # The training of a built-in teacher. Any other teacher is used as it is loaded.
    teacher_steps: PositiveInt = 2000
    teacher_lr: PositiveFloat = 2e-3

    @model_validator(mode="after")
    def _check_cache_options(self) -> Self:
        if self.cache and self.shard_teacher:
            raise ValueError(
                "shard_teacher has no effect with a cache. Remove cache or shard_teacher"
            )
        return self

    def can_tune(self, option: str) -> bool:
        return option in ("temperature", "learnable", "hard_weight")  # the rest define the teacher

    def build(self, group: Any) -> Any:
        return self.load()(self.temperature, learnable=self.learnable, hard_weight=self.hard_weight)


LOSSES = create_registry(CrossEntropySpec, InfoNceSpec, SigLipSpec, VicRegSpec, DistillationSpec)
