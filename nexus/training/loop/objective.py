"""The training objective: a mean loss, and the number of targets that it averages over."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nexus.training._utils.constants import IGNORE
from nexus.training._utils.labels import get_inputs, get_targets, unwrap_single_input
from nexus.training._utils.module_wrappers import unwrap_module
from nexus.training._utils.router_loss import add_router_loss, has_router_loss
from nexus.training.loop.fused_loss import defer_logits, get_loss_state
from nexus.training.losses._deferred_logits import DeferredLogits

Inputs = Tensor | Mapping[str, Any]  # the model's positional argument, or its keyword arguments
LabeledBatch = tuple[Inputs, Tensor] | Mapping[str, Any]


def call_model(model: nn.Module, inputs: Inputs) -> Any:
    """Call `model` with a mapping as keyword arguments, or anything else as one argument."""
    return model(**inputs) if isinstance(inputs, Mapping) else model(inputs)


def compute_logits(model: nn.Module, inputs: Inputs) -> Tensor:
    """Run `model` on `inputs` and return its logits.

    Args:
        model: A module that returns logits, or an object with `.logits` as in transformers.
        inputs: The model's positional argument, or a mapping of its keyword arguments.
    """
    output = call_model(model, inputs)
    logits: Tensor = getattr(output, "logits", output)
    return logits


def count_targets(batch: LabeledBatch, model: nn.Module | None = None) -> Tensor:
    """Count the scored targets of `batch`.

    Args:
        batch: An `(inputs, targets)` pair, or a dict with `labels` or `shift_labels`.
        model: The model that reads a dict batch. A causal one does not score the first label.
    """
    targets = get_targets(batch, model) if isinstance(batch, Mapping) else batch[1]
    return (targets != IGNORE).sum()


def cross_entropy(model: nn.Module, batch: LabeledBatch) -> Tensor:
    """Compute the mean loss over the scored targets of `batch`; zero if there are none.

    With gradients enabled, it includes the router loss of a mixture of experts. A large linear head
    is fused with the loss, so that its logits never exist all at once; see `get_loss_path`.

    Args:
        model: A module that returns logits, or an object with `.logits`.
        batch: An `(inputs, targets)` pair, or a dict in Hugging Face's form. A model that takes
            `labels` is given those of a dict, and the result is its own loss.
    """
    if isinstance(batch, Mapping):
        return _compute_dict_loss(model, batch)
    inputs, targets = batch
    with defer_logits(model, targets):
        output = call_model(model, inputs)
        logits, aux_loss = getattr(output, "logits", output), getattr(output, "aux_loss", None)
        del output
        function: Callable[..., Tensor] = _compute_mean_cross_entropy
        if not (torch.compiler.is_compiling() or isinstance(logits, DeferredLogits)):
            function = get_loss_state(model).select_function(function)
        if function is _compute_mean_cross_entropy:
            logits = logits.float()  # frees the 16-bit logits before the softmax
        return add_router_loss(function(logits, targets), model, aux_loss)


def _compute_mean_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    total = F.cross_entropy(
        logits.flatten(0, -2).float(), targets.flatten(), ignore_index=IGNORE, reduction="sum"
    )
    return total / (targets != IGNORE).sum().clamp(min=1)


def _compute_dict_loss(model: nn.Module, batch: Mapping[str, Any]) -> Tensor:
    module, inputs, targets = unwrap_module(model), get_inputs(batch), get_targets(batch, model)
    is_transformers = hasattr(module, "can_generate")  # PEFT forwards the attribute
    if is_transformers and module.can_generate():  # type: ignore[operator]
        inputs.setdefault("use_cache", False)  # with a cache, packed sequences are not isolated
    # Only some models read `shift_labels`. The others would shift `labels` instead.
    if batch.get("shift_labels") is None:
        if is_transformers or "labels" in inspect.signature(module.forward).parameters:
            if "labels" in batch:
                inputs["labels"] = batch["labels"]
            return _compute_model_loss(model, inputs, targets)
        if "input_ids" in inputs and inputs["input_ids"].shape == targets.shape:
            raise ValueError(
                f"{type(module).__name__}.forward takes no labels, so it is unknown whether they "
                "must be shifted. Pass targets that are aligned with the logits, as shift_labels "
                "or in an (inputs, targets) pair."
            )
    inputs = inputs if is_transformers else unwrap_single_input(inputs)
    return cross_entropy(model, (inputs, targets))


def _compute_model_loss(model: nn.Module, inputs: dict[str, Any], targets: Tensor) -> Tensor:
    if not torch.is_grad_enabled() and (
        inputs.get("output_router_logits") or has_router_loss(model)
    ):
        inputs["output_router_logits"] = False
    with defer_logits(model, inputs.get("labels", targets)):
        output = model(**inputs)
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    loss = loss[0] if isinstance(loss, tuple) else loss
    if not isinstance(loss, Tensor) or loss.ndim:
        raise ValueError(
            "the model was given labels, and returned no scalar loss. Use a model with a head, "
            "such as AutoModelForCausalLM, or pass Objective(loss, count)."
        )
    return loss.where((targets != IGNORE).any(), 0)  # a mean over no targets is NaN


@dataclass(frozen=True)
class Objective:
    """The loss that a `TrainingStep` minimizes. A batch can be any object that it accepts.

    Args:
        loss: Computes the mean loss of `(model, batch)`.
        count: Returns the number of targets that the loss of a batch averages over. It weights
            micro-batches and ranks.
        score: Replaces `loss` in `TrainingStep.evaluate`, if given.
    """

    loss: Callable[[nn.Module, Any], Tensor] = cross_entropy
    count: Callable[[Any], Tensor | int] = count_targets
    score: Callable[[nn.Module, Any], Tensor] | None = None
