"""Predicates over a cell and its GPUs, from which `compatibility.py` builds its skip rules."""

from collections.abc import Callable
from typing import Any, NamedTuple

from nexus_bench.spec.gpus import COMPUTE_CAPABILITIES, Gpu
from nexus_bench.spec.settings import Settings
from nexus_bench.techniques.losses import DistillationSpec
from nexus_bench.techniques.models import GptSpec
from nexus_bench.techniques.optimizers import SophiaSpec
from nexus_bench.techniques.parallelism import ParallelDegrees, ShardedSpec
from nexus_bench.techniques.plugin_types import OptimizerPlugin
from nexus_bench.techniques.precision import QuantizedLinearSpec
from nexus_bench.techniques.tasks import list_tasks

MAX_CPU_RANKS = 64  # each is a process, so a forgotten `estimate` would exhaust memory


class RuleContext(Settings):
    """A cell's settings and the GPUs of its ranks. A rule's reason can format any attribute."""

    gpus: tuple[Gpu, ...]

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)

    @property
    def degrees(self) -> ParallelDegrees:
        return self.parallelism.degrees

    @property
    def model_parallelism(self) -> str | None:
        names = "a pipeline", "context parallelism", "tensor parallelism"
        return next((name for name, n in zip(names, self.degrees, strict=True) if n > 1), None)

    @property
    def needed_gpus(self) -> str:
        return "a GPU" if self.ranks == 1 else f"{self.ranks} GPUs"

    @property
    def gpu_count(self) -> int | str:
        return len(self.gpus) or "none"

    @property
    def capability(self) -> str:
        return ".".join(map(str, self.precision.min_capability or ()))

    def has_capability(self, capability: tuple[int, int] | None) -> bool:
        return not capability or min((g.capability for g in self.gpus), default=()) >= capability


class Predicate(NamedTuple):
    description: str  # for the table in docs/compatibility.md
    evaluate: Callable[[RuleContext], object]


def _match_plugin(setting: str) -> Predicate:
    return Predicate(f"a custom `{setting}`", lambda c: setting in c.plugins)


def _match_value(setting: str, *names: str) -> Predicate:
    description = f"`{setting}`: " + " or ".join(f"`{name}`" for name in names)
    return Predicate(description, lambda c: getattr(c[setting], "name", c[setting]) in names)


def _updates_parameters_independently(name: str) -> bool:
    return name.startswith(("torch.optim:", "nexus.")) and not name.endswith("LBFGS")


# The machine
CPU, GPU = _match_value("device", "cpu"), Predicate("a GPU", lambda c: c.device != "cpu")
NAMED_GPU = Predicate(
    "a `device` that names an absent GPU", lambda c: c.device in COMPUTE_CAPABILITIES
)
TOO_FEW_GPUS = Predicate("fewer GPUs than ranks", lambda c: len(c.gpus) < c.ranks)
CAPABILITY_TOO_LOW = Predicate(
    "a CPU, or an older GPU", lambda c: not c.has_capability(c.precision.min_capability)
)
BEFORE_AMPERE = Predicate(
    "a GPU before the A100", lambda c: c.gpus and not c.has_capability((8, 0))
)
TOO_MANY_CPU_RANKS = Predicate(
    f"more than {MAX_CPU_RANKS} ranks on CPUs",
    lambda c: c.device == "cpu" and c.ranks > MAX_CPU_RANKS,
)
MEASURED = Predicate("a measured run", lambda c: not c.estimate)
GPU_ESTIMATE = Predicate("an estimate for a GPU", lambda c: c.estimate and c.device != "cpu")

# The step
ACCUMULATION = Predicate("`accumulation`", lambda c: c.accumulation > 1)
CLIPPING = Predicate("`clip`", lambda c: c.clip is not None)
ZERO_IN_PLACE = _match_value("zero_grad", "in_place")
STEP_IN_BACKWARD = Predicate("`step_in_backward`", lambda c: c.step_in_backward)
BATCH_TOO_SMALL = Predicate(
    "fewer rows than micro-batches on all ranks",
    lambda c: c.batch_size < c.parallelism.data_ranks * c.accumulation,
)
BATCH = Predicate("`batch_size`", lambda c: True)
CUSTOM_STEP, CUSTOM_LOSS, CUSTOM_OPTIMIZER = map(_match_plugin, ("step", "loss", "optimizer"))

# Optimizers
SOPHIA = Predicate("`optimizer`: `sophia`", lambda c: isinstance(c.optimizer, SophiaSpec))
HUTCHINSON = Predicate(
    "Sophia's `estimator`: `hutchinson`",
    lambda c: isinstance(c.optimizer, SophiaSpec) and c.optimizer.estimator == "hutchinson",
)
NEEDS_ALL_GRADIENTS = Predicate(
    "an optimizer such as `prodigy`",
    lambda c: c.optimizer.needs_all_gradients or c.optimizer.name.endswith(":Prodigy"),
)
QUANTIZED_STATE = Predicate("`state_bits`: `8`", lambda c: c.state_bits != 32)
NEEDS_CLOSURE = Predicate(
    "an optimizer that needs a closure",
    lambda c: isinstance(c.optimizer, OptimizerPlugin) and c.optimizer.needs_closure,
)
NO_QUANTIZED_SUPPORT = Predicate(
    "an optimizer from another package",
    lambda c: isinstance(c.optimizer, OptimizerPlugin) and not c.optimizer.updates_packed_weights,
)
UNKNOWN_OPTIMIZER = Predicate(
    "L-BFGS, or an optimizer from neither nexus nor torch",
    lambda c: "optimizer" in c.plugins and not _updates_parameters_independently(c.optimizer.name),
)

# Precisions
FP16 = _match_value("precision", "fp16")
FP32_ON_GPU = Predicate(
    "`fp32` or `tf32` on a GPU", lambda c: c.gpus and c.precision.name in ("fp32", "tf32")
)
GPU_PRECISION = Predicate("a `precision` that only GPUs have", lambda c: c.precision.min_capability)
QUANTIZED_LINEAR = Predicate(
    "an 8-bit or 4-bit `precision`", lambda c: isinstance(c.precision, QuantizedLinearSpec)
)
QUANTIZED_WEIGHTS = Predicate(
    "8 or 4 bits without `master_weights`",
    lambda c: isinstance(c.precision, QuantizedLinearSpec) and not c.precision.master_weights,
)
HEAD_NOT_CONVERTED = Predicate(
    "8 or 4 bits without `convert_head`",
    lambda c: isinstance(c.precision, QuantizedLinearSpec) and not c.precision.convert_head,
)

# Parallelisms
SINGLE_PROCESS = _match_value("parallelism", "single")
PARALLELISM = Predicate("`parallelism`", lambda c: not SINGLE_PROCESS.evaluate(c))
CP = Predicate("`cp`", lambda c: c.degrees.cp > 1)
TP = Predicate("`tp`", lambda c: c.degrees.tp > 1)
PP = Predicate("`pp`", lambda c: c.degrees.pp > 1)
MODEL_PARALLEL = Predicate("`cp`, `tp` or `pp`", lambda c: c.model_parallelism)
SHARDED = Predicate("`fsdp2` or `zero++`", lambda c: isinstance(c.parallelism, ShardedSpec))
REPLICAS = _match_value("parallelism", "ddp", "cp")
QUANTIZED_TP = Predicate(
    f"`tp` in {QUANTIZED_WEIGHTS.description}",
    lambda c: TP.evaluate(c) and QUANTIZED_WEIGHTS.evaluate(c),
)
HEADS_NOT_DIVISIBLE = Predicate(
    "heads that the ranks do not divide",
    lambda c: isinstance(c.model, GptSpec) and c.model.heads % c.degrees.tp,
)
TOO_FEW_LAYERS = Predicate(
    "fewer layers than stages",
    lambda c: isinstance(c.model, GptSpec) and c.model.layers < c.degrees.pp,
)

# Memory and run-time switches
OFFLOAD = Predicate("`offload`", lambda c: c.offload)
ANY_OFFLOAD = Predicate(
    "`offload` or `cpu_offload`",
    lambda c: c.offload or getattr(c.parallelism, "cpu_offload", False),
)
COMPILE = Predicate("`compile`", lambda c: c.compile)
COMPILED_SELECTIVE_CHECKPOINTING = Predicate(
    "both `compile` and `heavy_ops` or `auto`",
    lambda c: c.compile and c.checkpointing.name in ("heavy_ops", "auto"),
)
PER_BLOCK_COMPILE = Predicate(
    "`fsdp2`, `zero++`, `cp`, `tp`, `pp` or a `segment_length` other than 1",
    lambda c: (
        SHARDED.evaluate(c)
        or c.model_parallelism
        or getattr(c.checkpointing, "segment_length", 1) != 1
    ),
)
CUDA_GRAPHS = _match_value("compile", "reduce-overhead")
GRAPHED_STEP = Predicate("`cuda_graph`", lambda c: c.cuda_graph)
GRAPHING_COMPILER = _match_value("compile", "reduce-overhead", "max-autotune")
CHECKPOINTING = Predicate("`checkpointing`", lambda c: c.checkpointing.name != "none")
FLASH_ATTENTION = _match_value("attention", "flash")
FLASH_ON_GPU = Predicate(
    "`attention`: `flash` on a GPU", lambda c: FLASH_ATTENTION.evaluate(c) and GPU.evaluate(c)
)
MATH_ATTENTION = _match_value("attention", "math")
SYNCHRONOUS_COPIES = Predicate(
    "a `loader` without `pin_memory` or `non_blocking`",
    lambda c: not (c.loader.pin_memory and c.loader.non_blocking),
)

# Tasks
TASK = Predicate("a `task`", lambda c: True)
CONTRASTIVE = _match_value("task", *list_tasks(lambda task: task.example_kind == "pair"))
DISTILL = _match_value("task", *list_tasks(lambda task: task.uses_teacher))
TASK_IS_NOT_LM = _match_value("task", *list_tasks(lambda task: task.example_kind != "sequence"))
PADDED_TASK = _match_value("task", *list_tasks(lambda task: task.table_loader is not None))
TASK_DEFINES_LOSS = _match_value("task", *list_tasks(lambda task: not task.supports_custom_loss))
LOSS_TASK_MISMATCH = Predicate(
    "another task's `loss`", lambda c: "loss" not in c.plugins and not c.loss.supports_task(c.task)
)
MODEL_TASK_MISMATCH = Predicate(
    "another task's `model`", lambda c: not c.model.supports_task(c.task)
)
DATA_TASK_MISMATCH = Predicate("another task's `data`", lambda c: not c.data.supports_task(c.task))
BATCH_SIZE_ONE = Predicate("`batch_size`: `1`", lambda c: c.batch_size < 2)
RESNET = _match_value("model", "resnet-tiny")
TEACHER_IS_NOT_LM = Predicate(
    "a `teacher` of images", lambda c: "sequence" not in c.teacher.example_kinds
)
TEACHER_IS_UNTRAINED = Predicate(
    "a `teacher` that is not `pretrained`", lambda c: not getattr(c.teacher, "pretrained", True)
)
SHARDED_TEACHER = Predicate(
    "`shard_teacher`", lambda c: isinstance(c.loss, DistillationSpec) and c.loss.shard_teacher
)
