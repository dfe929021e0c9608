"""The settings that define a cell."""

import math
import re
from collections.abc import Collection
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    field_validator,
)

from nexus_bench.records.criteria import InputModel
from nexus_bench.records.record import PlainSettings
from nexus_bench.records.scale import Scale
from nexus_bench.spec.gpus import GpuName
from nexus_bench.techniques.checkpointing import CheckpointingSpec, NoCheckpointingSpec
from nexus_bench.techniques.data import DATA, DataSpec, PythonStdlibSpec
from nexus_bench.techniques.loader import LoaderSpec
from nexus_bench.techniques.losses import LOSSES, CrossEntropySpec, LossSpec
from nexus_bench.techniques.models import (
    MODELS,
    GptSmallSpec,
    GptTinySpec,
    HuggingFaceSpec,
    ModelSpec,
)
from nexus_bench.techniques.optimizers import AdamWSpec, OptimizerSpec
from nexus_bench.techniques.parallelism import ParallelismSpec, SingleProcessSpec
from nexus_bench.techniques.plugin import Plugin
from nexus_bench.techniques.plugin_types import LibraryStepSpec, StepSpec
from nexus_bench.techniques.precision import Fp32Spec, PrecisionSpec
from nexus_bench.techniques.schedules import SCHEDULES, CosineScheduleSpec, ScheduleSpec
from nexus_bench.techniques.tasks import DEFAULT_TASK, TASKS, TaskName, TaskSpec, list_tasks

_EXECUTION_SETTINGS = (
    *("parallelism", "checkpointing", "offload", "offload_threshold_mb", "accumulation"),
    *("compile", "attention", "zero_grad", "eval_mode", "step_in_backward", "fused_loss"),
    *("loader", "eval_interval", "device", "threads", "timeout", "cuda_graph"),
    *("overfit", "save_interval", "restart"),
)
_COUNT_PATTERN = r"(\d[\d_]*(?:\.\d+)?(?:[eE]\+?\d{1,2})?) ?([kKmMbBtT]?)"
_COUNT_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}


class Settings(InputModel):
    model: SerializeAsAny[ModelSpec] = GptTinySpec()
    data: SerializeAsAny[DataSpec] = PythonStdlibSpec()
    task: TaskName = Field(
        DEFAULT_TASK,
        description="lm predicts the next token, classify and classify_text a label, seq2seq a "
        "completion, and distill the teacher's distribution; contrastive pairs code with its "
        "docstring. By default, it is inferred from the model, the data and the loss.",
    )
    teacher: SerializeAsAny[ModelSpec] = GptSmallSpec()
    loss: SerializeAsAny[LossSpec] = CrossEntropySpec()
    optimizer: SerializeAsAny[OptimizerSpec] = AdamWSpec()
    schedule: SerializeAsAny[ScheduleSpec] = CosineScheduleSpec()
    step: SerializeAsAny[StepSpec] = LibraryStepSpec()
    precision: SerializeAsAny[PrecisionSpec] = Fp32Spec()
    parallelism: SerializeAsAny[ParallelismSpec] = SingleProcessSpec()
    checkpointing: SerializeAsAny[CheckpointingSpec] = NoCheckpointingSpec()
    loader: SerializeAsAny[LoaderSpec] = LoaderSpec()
    offload: bool = Field(False, description="Offload activations to host memory. Needs a GPU.")
    offload_threshold_mb: NonNegativeFloat = Field(
        1.0, description="The minimum size of an offloaded tensor, in MB."
    )
    compile: Literal["default", "reduce-overhead", "max-autotune"] | None = Field(
        None, description="The mode of torch.compile, or none."
    )
    cuda_graph: bool = Field(False, description="Replay the step as CUDA graphs. Needs a GPU.")
    attention: Literal["auto", "flash", "math"] = Field(
        "auto", description="The kernel of scaled_dot_product_attention. auto is torch's choice."
    )
    zero_grad: Literal["set_to_none", "in_place"] = Field(
        "set_to_none", description="How gradients are cleared after a step."
    )
    steps: PositiveInt = Field(200, description="Optimizer steps in a convergence run.")
    tokens: PositiveInt | None = Field(
        None, le=10**15, description="Training tokens, such as 500k or 2M, in place of steps."
    )
    epochs: PositiveFloat | None = Field(
        None, le=10**6, description="Passes over the training data, in place of steps."
    )
    batch_size: PositiveInt = Field(
        16, le=2**20, description="The global batch size, over all ranks and micro-batches."
    )
    seq_len: PositiveInt = Field(64, description="Tokens per sequence.")
    accumulation: PositiveInt = Field(
        1, description="Gradient accumulation: micro-batches per step."
    )
    clip: PositiveFloat | None = Field(1.0, description="The maximum gradient norm, or none.")
    state_bits: Literal[32, 8] = Field(32, description="Bits per element of the optimizer state.")
    step_in_backward: bool = Field(
        False, description="Update each parameter, and free its gradient, in the backward pass."
    )
    eval_interval: PositiveInt | None = Field(
        None, description="Steps between evaluations. By default, a tenth of the run."
    )
    eval_mode: Literal["no_grad", "inference_mode"] | None = Field(
        None, description="By default no_grad. Giving it or eval_interval times an evaluation."
    )
    fused_loss: bool = Field(
        True, description="Compute a large head together with the loss, in chunks of tokens."
    )
    rollback: bool = Field(
        False,
        description="Roll back after a loss spike, and halve the learning rate.",
    )
    overfit: bool = Field(False, description="First check that the model can overfit one batch.")
    save_interval: PositiveFloat = Field(
        60.0, description="Seconds between the checkpoints from which an interrupted run resumes."
    )
    restart: bool = Field(
        False, description="Halfway through, save a checkpoint, rebuild the run and resume."
    )
    device: Literal["auto", "cpu", "cuda", GpuName] = Field(
        "auto", description="auto is cuda if there is a GPU, else cpu. An estimate needs none."
    )
    estimate: bool = Field(False, description="Trace memory and communication on fake tensors.")
    threads: PositiveInt | None = Field(
        None,
        le=4096,
        description="CPU threads per rank. By default, chosen from the core count and model size.",
    )
    timeout: PositiveFloat | None = Field(
        None, description="Time limit per run, in seconds. By default, 10 minutes without a step."
    )

    @field_validator("compile", mode="before")
    @classmethod
    def _parse_compile_flag(cls, value: Any) -> Any:
        modes = {"true": "default", "on": "default", "false": None, "off": None}
        return modes.get(str(value).lower(), value)

    @field_validator("tokens", "epochs", mode="before")
    @classmethod
    def _require_length(cls, value: Any) -> Any:
        if value is None:
            raise ValueError("give a number, or remove the key")
        return value

    @field_validator(
        "tokens",
        mode="before",
        json_schema_input_type=PositiveInt | Annotated[str, Field(pattern=f"^{_COUNT_PATTERN}$")],
    )
    @classmethod
    def _parse_count(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if not (match := re.fullmatch(_COUNT_PATTERN, value)):
            raise ValueError("write a count, such as 500k, 2M, 1.5B or 2e6")
        return Decimal(match[1].replace("_", "")) * _COUNT_SUFFIXES[match[2].lower()]

    @property
    def scale(self) -> Scale:
        return Scale.from_settings(
            self.to_dict(), self.tokens_per_step, self.model.approximate_parameter_count
        )

    @property
    def task_spec(self) -> TaskSpec:
        return TASKS[self.task]

    @property
    def has_provisional_task(self) -> bool:
        """Whether the task, unless it is explicit, depends on a config that only a worker reads."""
        return self.task == DEFAULT_TASK and isinstance(self.model, HuggingFaceSpec)

    @property
    def ranks(self) -> int:
        return self.parallelism.ranks

    @property
    def tokens_per_step(self) -> int:
        return self.batch_size * self.task_spec.count_tokens_per_example(self.seq_len)

    @property
    def steps_between_evaluations(self) -> int:
        return self.eval_interval or math.ceil(self.steps / 10)

    @property
    def period(self) -> int:
        """The number of steps after which the per-step work repeats."""
        return math.lcm(self.optimizer.period, self.step.period)

    @property
    def plugins(self) -> dict[str, Plugin]:
        return {setting: value for setting, value in self if isinstance(value, Plugin)}

    @property
    def compiles(self) -> bool:
        return bool(self.compile) or any(plugin.compiles for plugin in self.plugins.values())

    def resolve_optimizer(self) -> OptimizerSpec:
        """Return the optimizer with `lr` set: as written, or else the default for the model."""
        lr = self.optimizer.lr or self.optimizer.get_default_lr(self.model.get_fine_tuning())
        return self.optimizer.model_copy(update={"lr": lr})

    def to_dict(self) -> PlainSettings:
        """Return the settings in the form that records store."""
        unused = {name for name in ("tokens", "epochs", "cuda_graph") if not getattr(self, name)}
        return self.model_dump(
            mode="json", exclude=unused if self.task_spec.uses_teacher else {"teacher", *unused}
        )

    def replace(self, **settings: Any) -> Self:
        return self.model_copy(update=settings)

    def with_steps(self, steps: int) -> Self:
        """Return a copy whose length is given only as `steps`, as that of a job is."""
        return self.replace(steps=steps, tokens=None, epochs=None)

    def with_options(self, values_by_path: dict[str, Any]) -> Self:
        """Return a copy with options changed, given as {"optimizer.lr": 0.01, "clip": 2}."""
        changed = self
        for path, value in values_by_path.items():
            setting, _, option = path.partition(".")
            new = getattr(changed, setting).with_options(**{option: value}) if option else value
            changed = changed.replace(**{setting: new})
        return changed

    def reset_execution_settings(self) -> Self:
        """Return a copy that is equal for cells that compute the same updates, up to rounding."""
        return self.replace(
            **{name: Settings.model_fields[name].default for name in _EXECUTION_SETTINGS}
        )

    def with_dependent_defaults(self, explicit: Collection[str]) -> Self:
        """Return a copy with the defaults that depend on other settings, except for `explicit`.

        The optimizer determines the default schedule, and the task the default loss, model and
        data.
        """
        task = self.task if "task" in explicit else self._infer_task(explicit)
        can_clip = isinstance(self.step, LibraryStepSpec) and not self.step_in_backward
        defaults = {
            "schedule": SCHEDULES[self.optimizer.default_schedule](),
            "clip": self.clip if can_clip else None,
            "task": task,
            "loss": LOSSES[TASKS[task].default_loss](),
            "model": MODELS[TASKS[task].default_model](),
            "data": DATA[TASKS[task].default_data](),
        }
        return self.replace(**{name: v for name, v in defaults.items() if name not in explicit})

    def _infer_task(self, explicit: Collection[str]) -> str:
        if self.loss.task != DEFAULT_TASK:
            return self.loss.task
        if "teacher" in explicit and "loss" not in explicit:
            return list_tasks(lambda spec: spec.uses_teacher)[0]
        if self.model.supports_task(DEFAULT_TASK) and self.data.supports_task(DEFAULT_TASK):
            return DEFAULT_TASK
        return list_tasks(lambda spec: spec.example_kind == "labeled")[0]
