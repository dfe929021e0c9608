"""FP8 training with dynamic scaling: each pass derives a scale from the tensor's absolute maximum.

A per-tensor scale gives the fastest matmul on an H100, but one outlier pushes all small values
towards zero. Gradients have the largest outliers, so they use the range of E5M2. Rowwise scales
confine an outlier to its row, which lets gradients use E4M3 too.
Micikevicius et al. 2022, arXiv 2209.05433.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal, Unpack

from nexus.training.mixed_precision.conversion import (
    ConversionOptions,
    Model,
    convert_linear_layers,
)
from nexus.training.mixed_precision.linear import LowPrecisionLinear
from nexus.training.mixed_precision.scheme import QuantizationScheme, parse_fp8_format
from nexus.training.quantization.formats import FP8Format
from nexus.training.quantization.quantizer import Quantizer

__all__ = ["FP8Config", "FP8Format", "FP8Linear", "convert_to_fp8"]


@dataclass(frozen=True)
class FP8Config:
    """The options of FP8 linear layers.

    Args:
        fp8_format: The format of activations and weights, as an `FP8Format` or its name.
        gradient_format: The format of gradients, as an `FP8Format` or its name.
        scaling: `"tensor"` for one scale per tensor, or `"row"` for one per row.
        triton: Whether to quantize with the Triton kernel. It requires hardware FP8 matmuls.
    """

    fp8_format: str = "e4m3"
    gradient_format: str = "e5m2"
    scaling: Literal["tensor", "row"] = "tensor"
    triton: bool = False

    def __post_init__(self) -> None:
        for option in ("fp8_format", "gradient_format"):
            object.__setattr__(self, option, parse_fp8_format(option, getattr(self, option)).value)
        if self.scaling not in ("tensor", "row"):
            raise ValueError(f'scaling must be "tensor" or "row", not {self.scaling!r}')

    @property
    def scheme(self) -> QuantizationScheme:
        """The quantizers that these options select."""
        forward = Quantizer(self.fp8_format, self.scaling)
        return QuantizationScheme(
            forward, replace(forward, format=self.gradient_format), triton=self.triton
        )


class FP8Linear(LowPrecisionLinear):
    """An `nn.Linear` whose three matmuls take FP8 operands.

    Args:
        *args: The positional arguments of `nn.Linear`.
        fp8_format: The format of activations and weights. It overrides `config.fp8_format`.
        config: The options of the layer. Defaults to `FP8Config()`.
        **kwargs: The keyword arguments of `nn.Linear`, and `master_weights`. If that is False, the
            quantized weight is the only copy.
    """

    default_config = FP8Config()

    def __init__(
        self,
        *args: Any,
        fp8_format: FP8Format | str | None = None,
        config: FP8Config | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, config=_override_format(fp8_format, config), **kwargs)


def convert_to_fp8(
    model: Model,
    fp8_format: FP8Format | str | None = None,
    config: FP8Config | None = None,
    **options: Unpack[ConversionOptions],
) -> Model:
    """Convert the linear layers of `model` to FP8 in place. `account_of` reports the result.

    Args:
        model: The model, before sharding and before the optimizer is built.
        fp8_format: The format of activations and weights. It overrides `config.fp8_format`.
        config: The options of the layers. Defaults to `FP8Config()`.
        **options: `master_weights=False` stores only the quantized weights. `filter(name, layer)`
            returns whether to convert a layer. `keep_wide` holds glob patterns for the names of
            layers to skip. `convert_head=True` converts the output head too.

    Returns:
        `model` itself.

    Raises:
        ValueError: If no layer is converted, or a pattern in `keep_wide` matches no layer.
    """
    scheme = FP8Linear.get_scheme(_override_format(fp8_format, config))
    return convert_linear_layers(model, FP8Linear, scheme, **options)


def _override_format(fp8_format: str | None, config: FP8Config | None) -> FP8Config | None:
    if isinstance(fp8_format, FP8Config):
        raise TypeError("an FP8Config was given as fp8_format; pass it as config=")
    return config if fp8_format is None else replace(config or FP8Config(), fp8_format=fp8_format)
