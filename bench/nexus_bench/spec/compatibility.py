"""The rules that decide whether a cell is skipped on a machine, and why.

A rule is a pair of predicates that cannot both hold. The first matching rule gives the reason.
Conflicts that the library also rejects come from `nexus.compatibility`. Limits that depend on a
model's code are detected by the library when the cell is built.

docs/compatibility.md is generated from `RULES`.
"""

from itertools import chain
from typing import NamedTuple

from nexus.compatibility import CONFLICTS
from nexus_bench.spec import predicates as t
from nexus_bench.spec.gpus import COMPUTE_CAPABILITIES, DEFAULT_ESTIMATE_GPU, Gpu
from nexus_bench.spec.predicates import RuleContext
from nexus_bench.spec.settings import Settings


class SkipRule(NamedTuple):
    first: t.Predicate
    second: t.Predicate
    reason: str  # its format fields are attributes of `RuleContext`


def _build_rules(
    first: t.Predicate, reasons: dict[t.Predicate, str], template: str = "%s"
) -> list[SkipRule]:
    """Pair `first` with each predicate in `reasons`, and insert its text into `template`."""
    return [SkipRule(first, second, template % reason) for second, reason in reasons.items()]


# The predicate for each key of `nexus.compatibility.Features` that a matrix can express.
_PREDICATES = {
    "accumulation": t.ACCUMULATION,
    "all_gradients_optimizer": t.NEEDS_ALL_GRADIENTS,
    "checkpointing": t.CHECKPOINTING,
    "clipping": t.CLIPPING,
    "closure_optimizer": t.NEEDS_CLOSURE,
    "compile": t.COMPILE,
    "compiled_selective_checkpointing": t.COMPILED_SELECTIVE_CHECKPOINTING,
    "context_parallel": t.CP,
    "contrastive_loss": t.CONTRASTIVE,
    "cpu": t.CPU,
    "cuda_graphs": t.CUDA_GRAPHS,
    "custom_loss": t.CUSTOM_LOSS,
    "custom_step": t.CUSTOM_STEP,
    "double_backward": t.HUTCHINSON,
    "graphed_step": t.GRAPHED_STEP,
    "graphing_compiler": t.GRAPHING_COMPILER,
    "loss_scaling": t.FP16,
    "model_parallel": t.MODEL_PARALLEL,
    "offload": t.OFFLOAD,
    "parallelism": t.PARALLELISM,
    "per_block_compile": t.PER_BLOCK_COMPILE,
    "pipeline": t.PP,
    "quantized_tensor_parallel": t.QUANTIZED_TP,
    "replicas": t.REPLICAS,
    "sharding": t.SHARDED,
    "step_in_backward": t.STEP_IN_BACKWARD,
    "unknown_optimizer": t.UNKNOWN_OPTIMIZER,
    "zero_in_place": t.ZERO_IN_PLACE,
}
_NAME_FIELDS = {
    "optimizer": "{optimizer.name}",
    "step": "{step.name}",
    "loss": "{loss.name}",
    "policy": "{checkpointing.name}",
    "parallelism": "{model_parallelism}",
}


def _get_library_rules(*features: str) -> list[SkipRule]:
    """Return a rule for each of the library's conflicts whose first feature is in `features`."""
    return [
        SkipRule(_PREDICATES[first], _PREDICATES[second], reason.format_map(_NAME_FIELDS))
        for first, second, reason, _ in CONFLICTS
        if first in features
    ]


_MACHINE_RULES = [
    SkipRule(
        t.MEASURED,
        t.NAMED_GPU,
        "needs a GPU of type {device}, which this machine lacks; nexus-bench estimate does not",
    ),
    SkipRule(
        t.MEASURED,
        t.TOO_MANY_CPU_RANKS,
        "{ranks} ranks are too many to start on CPUs; nexus-bench estimate needs only one process",
    ),
    SkipRule(
        t.GPU_ESTIMATE,
        t.ANY_OFFLOAD,
        "offloading cannot be estimated: fake tensors have no host memory",
    ),
    SkipRule(t.GPU, t.TOO_FEW_GPUS, "needs {needed_gpus}, and this machine has {gpu_count}"),
    SkipRule(
        t.GPU_PRECISION,
        t.CAPABILITY_TOO_LOW,
        "{precision.name} needs a GPU of compute capability {capability} or later",
    ),
    *_get_library_rules("cpu"),
    *_build_rules(
        t.CPU,
        {
            t.SYNCHRONOUS_COPIES: "pin_memory and non_blocking need a GPU: on a CPU no batch is "
            "copied",
            t.CUDA_GRAPHS: "reduce-overhead replays CUDA graphs, so it needs a GPU",
        },
    ),
    *_build_rules(
        t.FLASH_ATTENTION,
        {
            t.FP32_ON_GPU: "flash attention on a GPU needs 16-bit inputs",
            t.BEFORE_AMPERE: "flash attention needs a GPU of compute capability 8.0 or later",
        },
    ),
]

_PLUGIN_RULES = [
    *_get_library_rules("custom_step"),
    *_build_rules(
        t.CUSTOM_STEP,
        {
            t.ACCUMULATION: "accumulation",
            t.SOPHIA: "Sophia's Hessian pass",
            t.DISTILL: "distillation",
        },
        "%s is part of the library's step, which {step.name} replaces",
    ),
    SkipRule(
        t.CUSTOM_LOSS,
        t.TASK_DEFINES_LOSS,
        "task {task} defines its own loss, so it cannot use {loss.name}",
    ),
    *_get_library_rules("closure_optimizer"),
    SkipRule(
        t.NO_QUANTIZED_SUPPORT,
        t.QUANTIZED_WEIGHTS,
        "{optimizer.name} cannot update quantized weights: only nexus's optimizers can",
    ),
    SkipRule(
        t.CUSTOM_OPTIMIZER,
        t.QUANTIZED_STATE,
        "state_bits applies only to built-in optimizers; pass a custom optimizer its own option",
    ),
]

_TASK_RULES = [
    *_build_rules(
        t.TASK,
        {
            t.LOSS_TASK_MISMATCH: "loss {loss.name} is for task {loss.task}, not {task}",
            t.MODEL_TASK_MISMATCH: "model {model.name} is not for task {task}",
            t.DATA_TASK_MISMATCH: "data {data.name} has no examples for task {task}",
        },
    ),
    *_get_library_rules("contrastive_loss"),
    *_build_rules(
        t.CONTRASTIVE,
        {
            t.BATCH_SIZE_ONE: "a contrastive batch needs at least two pairs",
            t.SOPHIA: "Sophia needs logits or a second derivative, and these losses give neither",
        },
    ),
    *_build_rules(
        t.DISTILL,
        {
            t.TEACHER_IS_NOT_LM: "teacher {teacher.name} does not predict tokens",
            t.TEACHER_IS_UNTRAINED: "teacher {teacher.name} is not pretrained",
            t.CP: "context parallelism gives a rank some of the student's tokens, and all of the "
            "teacher's",
            t.PP: "a pipeline would run the whole teacher on every stage",
        },
    ),
    SkipRule(
        t.SHARDED_TEACHER,
        t.SINGLE_PROCESS,
        "a sharded teacher needs several ranks, and this cell has one process",
    ),
    SkipRule(
        t.PADDED_TASK,
        t.FLASH_ON_GPU,
        "flash attention on a GPU takes no mask, which the padding of task {task} needs",
    ),
    SkipRule(
        t.RESNET,
        t.HEAD_NOT_CONVERTED,
        "{precision.name} converts linear layers, and a ResNet has only its head; set convert_head",
    ),
]

_PARALLELISM_RULES = [
    SkipRule(
        t.MODEL_PARALLEL,
        t.TASK_IS_NOT_LM,
        "{model_parallelism} splits only language models that are causal and have no encoder",
    ),
    SkipRule(
        t.TP,
        t.HEADS_NOT_DIVISIBLE,
        "tensor parallelism on {degrees.tp} ranks cannot divide {model.heads} heads",
    ),
    SkipRule(
        t.PP,
        t.TOO_FEW_LAYERS,
        "a pipeline of {degrees.pp} stages needs as many layers, and there are {model.layers}",
    ),
    *_get_library_rules("context_parallel", "quantized_tensor_parallel"),
    SkipRule(t.CP, t.MATH_ATTENTION, "context parallelism always uses the fused attention kernel"),
    SkipRule(
        t.BATCH,
        t.BATCH_TOO_SMALL,
        "batch_size {batch_size} cannot fill {accumulation} micro-batches on each of "
        "{parallelism.data_ranks} ranks",
    ),
]

_OPTION_RULES = [
    *_build_rules(
        t.HUTCHINSON,
        {
            t.QUANTIZED_LINEAR: "a second derivative, which 8-bit and 4-bit layers lack",
            t.DISTILL: "a second derivative, which this loss lacks",
        },
        "Sophia's hutchinson estimator needs %s",
    ),
    *_get_library_rules("double_backward", "cuda_graphs", "graphed_step", "step_in_backward"),
]

RULES = {
    "The machine": _MACHINE_RULES,
    "Plug-ins": _PLUGIN_RULES,
    "Tasks": _TASK_RULES,
    "Parallelism": _PARALLELISM_RULES,
    "Options": _OPTION_RULES,
}


def resolve_device(settings: Settings, gpus: tuple[Gpu, ...]) -> Settings:
    """Return `settings` with `device` resolved. A GPU model keeps its name only if it is absent."""
    device: str = settings.device
    if device == "auto":
        device = "cuda" if gpus else "cpu"
    elif device == "cuda" and settings.estimate and not gpus:
        device = DEFAULT_ESTIMATE_GPU
    elif device in COMPUTE_CAPABILITIES and gpus and gpus[0].matches_name(device):
        device = "cuda"
    return settings.replace(device=device)


def get_skip_reason(settings: Settings, gpus: tuple[Gpu, ...]) -> str | None:
    """Return why a cell cannot run on `gpus`, or None. Call `resolve_device` first."""
    context = RuleContext.model_construct(**dict(settings), gpus=_get_rank_gpus(settings, gpus))
    for first, second, reason in chain.from_iterable(RULES.values()):
        if first.evaluate(context) and second.evaluate(context):
            return reason.format_map(context)
    return None


def _get_rank_gpus(settings: Settings, gpus: tuple[Gpu, ...]) -> tuple[Gpu, ...]:
    """Return the GPUs that the ranks would use. An estimate gets as many as it needs."""
    device = settings.device
    if device == "cpu":
        return ()
    if not settings.estimate:
        return gpus[: settings.ranks]
    gpu = gpus[0] if device == "cuda" else Gpu(device, COMPUTE_CAPABILITIES[device])
    return (gpu,) * settings.ranks
