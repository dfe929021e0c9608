"""Quantized weights without a master copy, for which only the codes and scales are stored.

A quantized weight reports its original dtype and receives an ordinary gradient. Most updates are
smaller than the spacing between two codes, so only an optimizer that rounds stochastically can
train it. Any other optimizer is rejected before it changes anything.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from nexus.training.quantization.packed_tensor import PackedTensor
from nexus.training.quantization.quantizer import Quantizer

__all__ = [
    "PackedTensor",
    "get_quantizer",
    "quantize_parameter",
    "quantize_tensor",
    "unpacked",
    "unpacked_state_dict",
    "unpacked_weights",
]

_REPLACED_ATTRIBUTE = "nexus_replaced_by_quantization"


@torch.no_grad()
def quantize_tensor(tensor: Tensor, quantizer: Quantizer) -> Tensor:
    """Return a `PackedTensor` copy, rounded to nearest. A `DTensor` is quantized per shard.

    Args:
        tensor: A floating-point tensor with at least two dimensions.
        quantizer: A quantizer with `scale="e8m0"` whose blocks do not span rows.
    """
    if quantizer.scale != "e8m0" or quantizer.block == "tensor":
        raise ValueError(
            f"{quantizer} cannot store a tensor: shards and checkpoints are exact only with "
            "scale='e8m0' and a block that is a number or 'row'"
        )
    if tensor.ndim < 2 or 0 in tensor.shape[1:] or not tensor.is_floating_point():
        raise ValueError(
            "quantized storage needs a floating-point tensor with non-empty rows, "
            f"not one of {tensor.dtype} and shape {tuple(tensor.shape)}"
        )
    if not isinstance(tensor, DTensor):
        return PackedTensor.from_tensor(unpacked(tensor), quantizer)
    shard = tensor.to_local()
    return DTensor.from_local(
        shard if 0 in shard.shape[1:] else quantize_tensor(shard, quantizer),
        tensor.device_mesh,
        tensor.placements,
        shape=tensor.shape,
        stride=tensor.stride(),
    )


def quantize_parameter(parameter: Tensor, quantizer: Quantizer) -> nn.Parameter:
    """Return a quantized parameter, which must replace `parameter` wherever the model holds it.

    Args:
        parameter: The high-precision parameter. Optimizers that still hold it raise an error.
        quantizer: As in `quantize_tensor`.
    """
    return _replace_parameter(parameter, quantize_tensor(parameter.detach(), quantizer))


def get_quantizer(tensor: Tensor) -> Quantizer | None:
    """Return the quantizer of a quantized tensor, or None for any other tensor.

    Args:
        tensor: A tensor, a `PackedTensor`, or a `DTensor` of either.
    """
    if isinstance(tensor, DTensor):
        with torch.no_grad():
            tensor = tensor.to_local()
    return tensor.quantizer if isinstance(tensor, PackedTensor) else None


def unpacked(tensor: Tensor) -> Tensor:
    """Return a dequantized copy of a quantized tensor. Gradients flow through the copy.

    Args:
        tensor: Any tensor. One that is not quantized is returned unchanged.
    """
    return tensor if get_quantizer(tensor) is None else tensor * 1


def unpacked_state_dict(model: nn.Module) -> dict[str, Any]:
    """Return the state dict with dequantized weights, for formats such as safetensors.

    Args:
        model: A model that may have quantized weights.
    """
    return {
        name: unpacked(value) if isinstance(value, Tensor) else value
        for name, value in model.state_dict().items()
    }


@contextmanager
def unpacked_weights(model: nn.Module) -> Iterator[None]:
    """Dequantize the parameters inside the context, so that they can be mutated or replaced.

    On exit they are quantized into new parameters, so build the optimizer afterwards.

    Args:
        model: A model that may have quantized weights.
    """
    locations = [
        (module, name, quantizer)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        if (quantizer := get_quantizer(parameter))
    ]

    def replace_parameters(quantize: bool) -> None:
        replaced: dict[Tensor, nn.Parameter] = {}  # preserves weight tying
        for module, name, quantizer in locations:
            if (old := getattr(module, name)) not in replaced:
                dequantized = _replace_parameter(old, unpacked(old.detach()))
                replaced[old] = (
                    quantize_parameter(dequantized, quantizer) if quantize else dequantized
                )
            setattr(module, name, replaced[old])

    replace_parameters(quantize=False)
    try:
        yield
    finally:
        replace_parameters(quantize=True)


def _replace_parameter(parameter: Tensor, values: Tensor) -> nn.Parameter:
    _register_optimizer_hook()
    setattr(parameter, _REPLACED_ATTRIBUTE, True)
    return nn.Parameter(values, parameter.requires_grad)


@functools.cache
def _register_optimizer_hook() -> None:
    # A `PackedTensor` rejects `add_` itself, but must allow `copy_`, which some optimizers use.
    register_optimizer_step_pre_hook(_check_optimizer)


def _check_optimizer(optimizer: Optimizer, *_: Any) -> None:
    params = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    if any(_REPLACED_ATTRIBUTE in vars(param) and param.grad is None for param in params):
        raise RuntimeError(
            f"{type(optimizer).__name__} holds parameters that quantized ones have since replaced, "
            "so it would not train the model. Build the optimizer after the conversion."
        )
    is_supported = getattr(optimizer, "supports_quantized_params", False)
    if not is_supported and any(map(get_quantizer, params)):
        raise RuntimeError(
            f"{type(optimizer).__module__}.{type(optimizer).__name__} cannot train quantized "
            "weights: most of each update would be rounded away. Use an optimizer from "
            "nexus.training.optimizers, such as its AdamW, or set master_weights=True."
        )
