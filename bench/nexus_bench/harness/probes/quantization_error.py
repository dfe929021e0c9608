"""Measures the quantization error of a trained model's weights, activations and gradients."""

from contextlib import ExitStack
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from nexus.training.mixed_precision import Quantizer, unpacked
from nexus.training.mixed_precision.conversion import CONVERTED_TYPES
from nexus_bench.harness.training import TrainingRun
from nexus_bench.spec.settings import Settings


def measure_quantization_errors(training: TrainingRun, settings: Settings) -> dict[str, float]:
    """Return the mean relative errors on one extra batch, without updating the model.

    The result is empty unless forward hooks can observe unsharded quantized layers.
    """
    step = training.step
    layers = [module for module in step.model.modules() if isinstance(module, CONVERTED_TYPES)]
    is_unobservable = settings.parallelism.name != "single" or settings.checkpointing.name != "none"
    if not layers or is_unobservable or settings.compile or "step" in settings.plugins:
        return {}
    errors: dict[str, list[float]] = {"weight": [], "activation": [], "gradient": []}
    outputs: list[tuple[Tensor, Quantizer]] = []

    def record_layer(layer: Any, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        errors["weight"] += _compute_relative_errors(
            unpacked(layer.weight.detach()), layer.scheme.forward
        )
        errors["activation"] += (
            _compute_relative_errors(args[0], layer.scheme.forward) if args else []
        )
        if output.requires_grad:
            outputs.append((output, layer.scheme.backward))
        return output.clone()  # the model may modify it in place

    with ExitStack() as hooks, step.precision.autocast(step.device):
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(record_layer))
        loss = step.objective.loss(step.model, next(training.batches)[0])
    if outputs:
        tensors, quantizers = zip(*outputs, strict=True)
        gradients = torch.autograd.grad(loss, tensors, materialize_grads=True)
        for gradient, quantizer in zip(gradients, quantizers, strict=True):
            errors["gradient"] += _compute_relative_errors(gradient, quantizer)
    means = {f"{kind}_error": fmean(values) for kind, values in errors.items() if values}
    return means | {"quantization_error": fmean(means.values())} if means else {}


@torch.no_grad()
def _compute_relative_errors(tensor: Tensor, quantizer: Quantizer) -> list[float]:
    """Return the rowwise and columnwise relative error norms, or no value for a zero tensor."""
    matrix = tensor.reshape(-1, tensor.shape[-1]).float()
    if not (norm := matrix.norm().item()):
        return []
    return [(quantizer.round(matrix, axis=axis) - matrix).norm().item() / norm for axis in (1, 0)]
