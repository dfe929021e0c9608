"""Distinguishes the stacked weights of a mixture of experts from matrices and convolution kernels.

A stack of experts and a `Conv1d` kernel both have three dimensions, and stacked biases look like a
matrix. Only the owning module determines which is which, but optimizers receive only parameters, so
`mark_weight_layouts` records the layout on each parameter.
"""

import re
from enum import StrEnum, auto

from torch import Tensor, nn

_LAYOUT_ATTRIBUTE = "nexus_weight_layout"
_KERNEL_MODULES = (nn.Conv1d, nn.ConvTranspose1d, nn.Bilinear)
_BIAS_NAME = re.compile(r"bias|^b\d*(_|$)")
# A convolution has more output channels than kernel taps, and fewer taps than the upper bound.
_MIN_EXPERT_SIZE, _MAX_KERNEL_SIZE = 8, 256


class WeightLayout(StrEnum):
    """What the axes of a parameter mean."""

    SINGLE = auto()  # one vector, matrix or convolution kernel
    TRANSPOSED = auto()  # (in_features, out_features), as in transformers' Conv1D
    STACKED_MATRICES = auto()  # (experts, out_features, in_features)
    STACKED_TRANSPOSED = auto()  # (experts, in_features, out_features)
    STACKED_VECTORS = auto()  # (experts, features)

    @property
    def is_matrix_batch(self) -> bool:
        return self in (WeightLayout.STACKED_MATRICES, WeightLayout.STACKED_TRANSPOSED)


def mark_weight_layouts(model: nn.Module) -> None:
    """Record on each parameter of `model` the layout that its module gives it."""
    kernels = {p for m in model.modules() if isinstance(m, _KERNEL_MODULES) for p in m.parameters()}
    for path, module in model.named_modules():
        is_expert = "expert" in f"{path} {type(module).__name__}".lower()
        is_expert = is_expert or "num_experts" in vars(module)
        parameters = dict(module.named_parameters(recurse=False))
        stacks = {
            parameter
            for parameter in parameters.values()
            if parameter.ndim == 3 and parameter not in kernels
            if is_expert or _has_stack_shape(parameter)
        }
        holds_vectors = is_expert and type(module).__name__.endswith("Norm")
        for name, parameter in parameters.items():
            layout = WeightLayout.SINGLE
            if parameter in stacks:
                layout = _get_stack_layout(module, parameters)
            elif parameter.ndim == 2 and (holds_vectors or (stacks and _BIAS_NAME.search(name))):
                layout = WeightLayout.STACKED_VECTORS
            elif parameter.ndim == 2 and name == "weight" and _is_transposed_linear(module):
                layout = WeightLayout.TRANSPOSED
            set_weight_layout(parameter, layout)


def get_weight_layout(parameter: Tensor) -> WeightLayout:
    """Return the recorded layout or, for a parameter without one, what its shape implies."""
    by_shape = WeightLayout.STACKED_MATRICES if _has_stack_shape(parameter) else WeightLayout.SINGLE
    return WeightLayout(getattr(parameter, _LAYOUT_ATTRIBUTE, by_shape))


def set_weight_layout(parameter: Tensor, layout: WeightLayout) -> None:
    setattr(parameter, _LAYOUT_ATTRIBUTE, layout.value)  # a string loads with weights_only=True


def is_vector(parameter: Tensor) -> bool:
    """Return whether `parameter` is a scalar, a vector, or a stack of one vector per expert."""
    return parameter.ndim < 2 or get_weight_layout(parameter) is WeightLayout.STACKED_VECTORS


def _is_transposed_linear(module: nn.Module) -> bool:
    """Match transformers' `Conv1D`, its subclasses and its low-precision replacement by name."""
    return any(cls.__name__.endswith("Conv1D") for cls in type(module).__mro__)


def _has_stack_shape(parameter: Tensor) -> bool:
    if parameter.ndim != 3 or len(parameter) < 2:
        return False
    return min(parameter.shape[1:]) >= max(_MIN_EXPERT_SIZE, min(len(parameter), _MAX_KERNEL_SIZE))


def _get_stack_layout(module: nn.Module, parameters: dict[str, nn.Parameter]) -> WeightLayout:
    is_transposed = getattr(module, "is_transposed", False)  # transformers' experts interface
    if {"gate_up_proj", "down_proj"} <= parameters.keys():
        # Llama 4 has no such flag. Only in the transposed layout are both axes the hidden size.
        is_transposed = parameters["gate_up_proj"].shape[1] == parameters["down_proj"].shape[-1]
    return WeightLayout.STACKED_TRANSPOSED if is_transposed else WeightLayout.STACKED_MATRICES
