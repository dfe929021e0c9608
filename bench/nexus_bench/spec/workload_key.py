"""The settings that determine a cell's model and data. Cells with equal keys are prepared once."""

from dataclasses import dataclass
from typing import Self

from nexus_bench.spec.settings import Settings
from nexus_bench.techniques.component import ExternalComponent
from nexus_bench.techniques.data import DataSpec
from nexus_bench.techniques.models import ModelSpec
from nexus_bench.techniques.plugin import Plugin
from nexus_bench.techniques.tasks import TASKS


@dataclass(frozen=True)
class WorkloadKey:
    models: tuple[ModelSpec, ...]  # the trained model, then its teacher if there is one
    data: DataSpec
    task: str
    seq_len: int
    batch_size: int
    has_custom_loss: bool
    has_custom_step: bool
    attention: str
    flash_on_cpu: bool
    is_estimate: bool  # if so, the model may be too large to build

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        teacher = settings.teacher if settings.task_spec.uses_teacher else None
        return cls(
            (settings.model, teacher) if teacher else (settings.model,),
            settings.data,
            settings.task,
            settings.seq_len,
            settings.batch_size,
            has_custom_loss=isinstance(settings.loss, Plugin),
            has_custom_step=isinstance(settings.step, Plugin),
            attention=settings.attention,
            flash_on_cpu=settings.attention == "flash" and settings.device == "cpu",
            is_estimate=bool(settings.estimate),
        )

    @property
    def is_built_in(self) -> bool:
        return not any(
            isinstance(component, ExternalComponent) for component in (*self.models, self.data)
        )

    @property
    def needs_raw_batches(self) -> bool:
        """Whether the user's code reads the batches, which must then keep their original format."""
        return self.has_custom_loss or self.has_custom_step

    @property
    def tokens_per_example(self) -> int | None:
        return 1 if TASKS[self.task].example_kind == "labeled" else None
