"""Diagnostics that keep no state: the messages of the health checks, overfitting, NaN tracing."""

import math
import statistics
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nexus._torch import iter_inner_tensors, tree_flatten
from nexus.training._utils.dtensor import get_local_tensor
from nexus.training._utils.process_group import all_gather_objects
from nexus.training.checkpoint.serialization import format_names
from nexus.training.checkpoint.stateful import ModuleAdapter
from nexus.training.checkpoint.training_state import TrainingState
from nexus.training.loop.objective import Objective
from nexus.training.loop.step import TrainingStep
from nexus.training.mixed_precision import PrecisionConfig
from nexus.training.optimizers import checks
from nexus.training.optimizers.adamw import AdamW

MEMORIZED_LOSS_FRACTION = 0.1  # of the first loss; shared sequence prefixes keep it above 0
MAX_DEAD_FRACTION = 0.05
# Random logits of unit variance add half a nat, and wide models start with more.
FIRST_LOSS_MARGIN = (0.5, 0.1)  # the larger of: nats, and a fraction of ln(classes)
MAX_CLIPPED_FRACTION = 0.10
_MIN_CLIPPING_STEPS = 20  # fewer steps make the clipped fraction too noisy
# Fine-tuning often clips every step and is healthy, so there the norm must also have grown.
PRETRAINED_NORM_GROWTH = 3.0  # over its median in the settling steps
MIN_LOSS_SCALE = 1.0  # below it, scaling makes underflow worse


class HealthFinding(NamedTuple):
    """A problem that a health check has detected.

    Args:
        check: The identifier of the check, such as `dead_units`.
        message: What was observed and its likely cause, in complete sentences.
    """

    check: str
    message: str


def check_first_loss(first_loss: float | None, classes: int | None) -> str | None:
    """Describe how `first_loss` differs from that of a uniform prediction, if it does."""
    if classes is None or first_loss is None:
        return None
    uniform_loss = math.log(classes)
    nats, fraction = FIRST_LOSS_MARGIN
    if not abs(first_loss - uniform_loss) > max(nats, fraction * uniform_loss):
        return None
    cause = (
        "The initial weights are too large, or the loss is not a mean."
        if first_loss > uniform_loss
        else "The targets leak into the inputs, or the model is already trained."
    )
    return (
        f"The first loss was {first_loss:.3g}, where an untrained model has about "
        f"ln({classes}) = {uniform_loss:.3g}. {cause}"
    )


def check_dead_units(dead_fractions: dict[str, float]) -> str | None:
    """Describe the layers that have more than `MAX_DEAD_FRACTION` of dead units, if any."""
    worst_first = sorted(dead_fractions.items(), key=lambda pair: -pair[1])
    layers = [
        f"{name} ({fraction:.0%})" for name, fraction in worst_first if fraction > MAX_DEAD_FRACTION
    ]
    if not layers:
        return None
    return (
        f"Dead units, which get no gradient from any sample, are common in {format_names(layers)}. "
        "The learning rate may be too high, or the biases too low."
    )


def check_clipping(
    clipped_count: int, steps: range, max_grad_norm: float, growth_limit: float
) -> str | None:
    """Describe how often in `steps` the gradient norm exceeded both limits, if it often did."""
    if len(steps) < _MIN_CLIPPING_STEPS or clipped_count <= MAX_CLIPPED_FRACTION * len(steps):
        return None
    frequency = f"on {clipped_count / len(steps):.0%} of steps {steps[0]} to {steps[-1]}"
    if growth_limit > max_grad_norm:
        return (
            f"The gradient norm was above {growth_limit:.3g}, {PRETRAINED_NORM_GROWTH:g} times "
            f"its early median, {frequency}. Lower the learning rate."
        )
    return (
        f"Gradients were clipped {frequency}, so the threshold of {max_grad_norm:g} "
        "rescales typical updates and not only outliers. Raise it, or lower the learning rate."
    )


def check_loss_scale(lowest_scale: float) -> str | None:
    """Describe a loss scale that has fallen below `MIN_LOSS_SCALE`, if it has."""
    if lowest_scale >= MIN_LOSS_SCALE:
        return None
    return (
        f"The loss scale collapsed to {lowest_scale:.3g}: gradients overflow fp16 even unscaled, "
        "and those updates are skipped. Use bf16, or lower the learning rate."
    )


def check_overfitting(
    model: nn.Module,
    batch: Any,
    objective: Objective | None = None,
    *,
    precision: PrecisionConfig | None = None,
    steps: int = 300,
    lr: float = 3e-3,
) -> HealthFinding | None:
    """Check that the model can memorize one small batch.

    It trains with AdamW until the loss falls to a tenth of its first value, and then restores the
    weights, the gradients and the random number generators.

    Args:
        model: The model, on its device.
        batch: One batch of 10 to 20 samples.
        objective: The loss, which must fall towards zero. The default is the cross-entropy.
        precision: The precision to train in. The default is fp32.
        steps: The maximum number of steps.
        lr: The learning rate.

    Returns:
        A finding, or None if the model memorized the batch.
    """
    checks.check_arguments("check_overfitting", checks.integer_at_least(2), steps=steps)
    optimizer = AdamW(model.parameters(), lr, betas=(0.9, 0.95), weight_decay=0, compile=False)
    step = TrainingStep(model, optimizer, objective=objective, precision=precision, max_grad_norm=1)
    state, losses = TrainingState(model), list[float]()
    backup = state.get_snapshot().copy()
    gradients = {param: param.grad for param in model.parameters()}
    optimizer.zero_grad()
    try:
        while len(losses) < steps and all(map(math.isfinite, losses[-1:])):
            losses.append(statistics.mean(all_gather_objects(step(batch).loss.item())))
            if losses[0] < 0:
                raise ValueError(
                    "check_overfitting needs a loss that falls towards zero, and this one starts "
                    f"at {losses[0]:.3g}. Subtract its lowest value."
                )
            if losses[-1] <= MEMORIZED_LOSS_FRACTION * losses[0] < math.inf:
                return None
    finally:
        state.restore_snapshot(backup)
        for param, gradient in gradients.items():
            param.grad = gradient
    return HealthFinding(
        "overfitting",
        f"The model could not overfit one small batch: in {len(losses)} steps its loss went from "
        f"{losses[0]:.3g} to {losses[-1]:.3g}. Look for inputs that do not determine their "
        "targets, a softmax before the loss, or layers that are frozen or detached.",
    )


def trace_non_finite(model: nn.Module, forward: Callable[[], object]) -> str | None:
    """Find the first module of `model` that produces NaN or +inf.

    Negative infinity is ignored, because attention masks contain it.

    Args:
        model: The model to add temporary forward hooks to.
        forward: Runs one forward pass of `model`.

    Returns:
        A description of the location, or None if all values are finite.
    """
    locations: list[str] = []
    call_stack: list[str] = []

    def check_inputs(location: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        if not locations and _has_nan_or_positive_inf((args, kwargs)):
            locations.append(
                f"{call_stack[-1]}, before it calls {location}" if call_stack else "the input"
            )
        call_stack.append(location)

    def check_output(location: str, _: nn.Module, args: Any, output: Any) -> None:
        call_stack.pop()
        if not locations and _has_nan_or_positive_inf(output):
            locations.append(location)

    # Compiled code would not call hooks that were added after it was compiled.
    with ExitStack() as hooks, torch.compiler.set_stance("force_eager"):
        for name, module in ModuleAdapter(model).iter_named_objects():
            location = f"{name or 'the model'} ({type(module).__name__.removeprefix('FSDP')})"
            hooks.enter_context(
                module.register_forward_pre_hook(partial(check_inputs, location), with_kwargs=True)
            )
            hooks.enter_context(module.register_forward_hook(partial(check_output, location)))
        forward()
    return next(iter(locations), None)


def describe_non_finite(
    is_loss_finite: bool, weights: list[str], gradients: list[str], location: str | None, hint: str
) -> str:
    """Combine what each rank found into the end of a sentence. Call it on every rank.

    Args:
        is_loss_finite: Whether this rank's loss was finite.
        weights: The parameters whose local weights were not finite.
        gradients: The parameters whose local gradients were not finite.
        location: The result of `trace_non_finite`, if it ran.
        hint: Appended if the loss was not finite and no rank has a location.
    """
    results = all_gather_objects((is_loss_finite, weights, gradients, location))
    finite, *names_by_rank, locations = zip(*results, strict=True)
    weights, gradients = (list(dict.fromkeys(chain(*by_rank))) for by_rank in names_by_rank)
    if weights:
        return f"the weights of {format_names(weights)} were not finite, after a bad update."
    if all(finite) and gradients:
        names = format_names(gradients[::-1])  # in the order of the backward pass
        return f"the loss was finite, but the gradient of {names} was not."
    if all(finite):
        return "the gradients were so large that their norm overflowed."
    if location := next(filter(None, locations), None):
        return f"the loss was not finite. That first appears in {location}."
    return f"the loss was not finite. {hint}".rstrip()


def find_non_finite(named_tensors: Iterable[tuple[str, Tensor | None]]) -> list[str]:
    """Return the names of the tensors whose local shard holds a NaN or an infinity."""
    return [name for name, tensor in named_tensors if tensor is not None and not _is_finite(tensor)]


@torch.no_grad()
def _is_finite(tensor: Tensor) -> bool:
    values = tensor.coalesce().values() if tensor.is_sparse else get_local_tensor(tensor)
    if not (values.is_floating_point() and values.numel()):
        return True
    comparable = values.float() if values.element_size() == 1 else values
    # Min and max propagate NaN without allocating.
    return all(map(math.isfinite, comparable.aminmax()))


def _has_nan_or_positive_inf(tree: Any) -> bool:
    tensors = (leaf for leaf in tree_flatten(tree)[0] if isinstance(leaf, Tensor))
    return any(
        not (inner < math.inf).all() for tensor in tensors for inner in _list_float_tensors(tensor)
    )


def _list_float_tensors(tensor: Tensor) -> list[Tensor]:
    # torch has no comparisons on 8-bit floats.
    inner_floats = (
        inner.detach() for inner in iter_inner_tensors(tensor) if inner.is_floating_point()
    )
    return [inner.float() if inner.element_size() == 1 else inner for inner in inner_floats]
