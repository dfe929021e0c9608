"""Pairs of techniques that cannot be combined, as data.

The library raises its errors from `CONFLICTS`, and the benchmark suite skips cells from it. Each
side only says which features are in use. This module must not import torch, because the suite's
runner imports it.
"""

from typing import NamedTuple, TypedDict, Unpack


class Features(TypedDict, total=False):
    """Whether each feature is in use. An omitted one is not."""

    accumulation: bool
    all_gradients_optimizer: bool  # its update reduces over the gradients of all parameters
    budget_bytes: bool
    checkpointing: bool
    clipping: bool
    closure_optimizer: bool
    compile: bool
    compiled_selective_checkpointing: bool
    context_parallel: bool
    contrastive_loss: bool
    cpu: bool
    cuda_graphs: bool  # those of torch.compile's mode reduce-overhead
    custom_loss: bool
    custom_step: bool
    double_backward: bool  # an optimizer that differentiates the gradient
    graphed_step: bool
    graphing_compiler: bool  # a mode of torch.compile that may capture CUDA graphs
    loss_scaling: bool
    model_parallel: bool  # context, tensor or pipeline parallelism
    offload: bool
    parallelism: bool  # of any kind
    per_block_compile: bool
    pipeline: bool
    quantized_tensor_parallel: bool  # tensor parallelism without master weights
    replicas: bool
    sharding: bool
    step_in_backward: bool
    unknown_optimizer: bool
    zero_in_place: bool


class Conflict(NamedTuple):
    """Two keys of `Features`, why they conflict, and what a library user can change."""

    first: str
    second: str
    reason: str  # its format fields are the keys of `DEFAULT_NAMES`
    remedy: str


DEFAULT_NAMES = {
    "optimizer": "the optimizer",
    "step": "a custom step",
    "loss": "a custom loss",
    "policy": "selective checkpointing",
    "parallelism": "context, tensor or pipeline parallelism",
}


def _build_conflicts(first: str, template: str, **others: tuple[str, str]) -> list[Conflict]:
    """Pair `first` with each of `others`, whose values are (text for `template`, remedy)."""
    return [
        Conflict(first, second, template % text, remedy)
        for second, (text, remedy) in others.items()
    ]


_NO_GRAPH = "Set cuda_graph=False"
_USE_BF16 = "Use bf16"
_USE_GAUSS_NEWTON = "For Sophia, use estimator='gauss_newton'"

CONFLICTS = [
    Conflict(
        "cpu",
        "offload",
        "offloading needs a GPU: on a CPU there is nowhere to offload to",
        "Set offload=None",
    ),
    Conflict(
        "cpu",
        "graphed_step",
        "cuda_graph replays CUDA graphs, so it needs a GPU",
        _NO_GRAPH,
    ),
    *_build_conflicts(
        "graphed_step",
        "the step cannot be one CUDA graph: %s",
        parallelism=("parallelism schedules collectives and seeds dropout on the host", _NO_GRAPH),
        checkpointing=(
            "recomputation restores the RNG state on the host",
            "Set checkpointing=None or cuda_graph=False",
        ),
        offload=("offloading allocates host memory in each step", "Set offload=None"),
        graphing_compiler=(
            "this compile mode captures graphs of its own",
            "Use CompileConfig(mode='default')",
        ),
        custom_step=("{step} is Python code that a replay would not run", _NO_GRAPH),
        step_in_backward=(
            "an update in the backward pass would keep the learning rate of the capture",
            "Set step_in_backward=False",
        ),
        zero_in_place=(
            "a replay overwrites the gradients, so none is zeroed in place",
            "Set set_to_none=True",
        ),
    ),
    *_build_conflicts(
        "custom_step",
        "%s is part of the library's step, which {step} replaces",
        loss_scaling=("fp16's loss scaling", _USE_BF16),
        clipping=("clipping", "Set max_grad_norm=None, and clip in your step"),
        zero_in_place=("zero_grad", "Use Switches(set_to_none=True), and call it in your step"),
        model_parallel=("{parallelism}", "Use DDP or FSDP2"),
    ),
    *_build_conflicts(
        "closure_optimizer",
        "{optimizer} needs a closure, which %s does not support",
        loss_scaling=("fp16's loss scaling", _USE_BF16),
        model_parallel=("{parallelism}", "Use DDP, or another optimizer"),
    ),
    Conflict(
        "contrastive_loss",
        "accumulation",
        "gradient accumulation would not enlarge a contrastive batch: each micro-batch sees only "
        "its own rows",
        "Pass one batch, and save memory with activation checkpointing or more ranks",
    ),
    *_build_conflicts(
        "pipeline",
        "%s",
        sharding=("a pipeline's stages cannot be sharded", "Replicate them with DDPConfig"),
        budget_bytes=(
            "budget_bytes bounds one micro-batch, and a pipeline stage holds several at once",
            "Set budget, a fraction of the activations",
        ),
    ),
    Conflict(
        "quantized_tensor_parallel",
        "compile",
        "torch.compile cannot trace a quantized weight's shard under tensor parallelism",
        "Set master_weights=True or compile=None",
    ),
    *_build_conflicts(
        "context_parallel",
        "%s",
        custom_loss=(
            "context parallelism gives a rank only its own tokens, and {loss} may need others",
            "If it neither shifts labels nor pools positions, set "
            "ContextParallelConfig(per_token_loss=True)",
        ),
        compiled_selective_checkpointing=(
            "under torch.compile, {policy} needs one graph for each block, and ring attention "
            "causes a graph break",
            "Use policy 'all' or 'alternate'",
        ),
    ),
    *_build_conflicts(
        "double_backward",
        "{optimizer}'s Hessian estimator needs a second backward pass, which %s does not support",
        sharding=("FSDP2", f"{_USE_GAUSS_NEWTON}, or DDP"),
        model_parallel=("{parallelism}", _USE_GAUSS_NEWTON),
    ),
    Conflict(
        "cuda_graphs",
        "per_block_compile",
        "reduce-overhead's CUDA graphs cannot pass tensors between separately compiled blocks, "
        "which sharding, model parallelism, checkpoint segments and per_block=True need",
        "Use CompileConfig(mode='default')",
    ),
    *_build_conflicts(
        "step_in_backward",
        "cannot step during the backward pass: %s",
        clipping=("clipping needs the norm of all gradients first", "Set max_grad_norm=None"),
        accumulation=(
            "gradient accumulation keeps every gradient for the next micro-batch",
            "Pass one batch per step, and call optimizer.step() after each",
        ),
        loss_scaling=(
            "fp16's loss scaling skips the whole update if any gradient overflows",
            _USE_BF16,
        ),
        zero_in_place=("no gradient is kept to be zeroed in place", "Set set_to_none=True"),
        pipeline=(
            "a pipeline accumulates gradients over its micro-batches",
            "Use FSDP2 or tensor parallelism",
        ),
        replicas=("replicas average their gradients only after all are computed", "Use FSDP2"),
        all_gradients_optimizer=(
            "{optimizer} sums over all gradients before it updates a weight, as Prodigy does",
            "Use another optimizer",
        ),
        unknown_optimizer=(
            "{optimizer} is not known to update each parameter independently",
            "Use an optimizer from nexus.training.optimizers, or one of torch's such as AdamW",
        ),
        custom_step=("{step} decides when to update", "Set step_in_backward=False"),
    ),
]


def require_compatible(
    names: dict[str, str] | None = None, /, **features: Unpack[Features]
) -> None:
    """Raise ValueError for the first entry of `CONFLICTS` whose two features are both in use.

    Args:
        names: Names for the error message, such as {"optimizer": "LBFGS"}.
        **features: Whether each feature is in use.
    """
    for first, second, reason, remedy in CONFLICTS:
        if features.get(first) and features.get(second):
            fields = DEFAULT_NAMES | (names or {})
            raise ValueError(f"{reason.format_map(fields)}. {remedy}.")
