"""MXFP8 training: FP8 with one power-of-two scale for each block of 32 elements.

An outlier affects only its block, so gradients can also use E4M3 with its extra mantissa bit. The
scales add 3% to the bytes. The matmul runs in hardware on Blackwell and is emulated elsewhere.
Mishra et al. 2025, arXiv 2506.08027.
"""

from dataclasses import dataclass
from typing import Literal, Unpack

from nexus.training.mixed_precision.conversion import (
    ConversionOptions,
    Model,
    convert_linear_layers,
)
from nexus.training.mixed_precision.linear import LowPrecisionLinear
from nexus.training.mixed_precision.scheme import QuantizationScheme, check_block_size
from nexus.training.quantization.quantizer import Quantizer, ScaleFormat


@dataclass(frozen=True)
class MXFP8Config:
    """The options of MXFP8 linear layers.

    Args:
        block_size: The number of elements per scale: 32 or 64.
        e4m3_forward: Whether activations and weights use E4M3. If False, they use E5M2.
        e4m3_backward: Whether gradients use E4M3. If False, they use E5M2.
        scale_rounding: `"up"`, or `"down"` for the OCP rule, which clips the largest element of
            some blocks.
        triton: Whether to quantize with the Triton kernel. It requires hardware MX matmuls.
    """

    block_size: int = 32
    e4m3_forward: bool = True
    e4m3_backward: bool = True
    scale_rounding: Literal["up", "down"] = "up"
    triton: bool = False

    def __post_init__(self) -> None:
        check_block_size(self.block_size)
        if self.scale_rounding not in ("up", "down"):
            raise ValueError(f'scale_rounding must be "up" or "down", not {self.scale_rounding!r}')

    @property
    def scheme(self) -> QuantizationScheme:
        """The quantizers that these options select."""
        scale: ScaleFormat = "e8m0" if self.scale_rounding == "up" else "e8m0_floor"
        forward, backward = (
            Quantizer("e4m3" if e4m3 else "e5m2", self.block_size, scale)
            for e4m3 in (self.e4m3_forward, self.e4m3_backward)
        )
        return QuantizationScheme(forward, backward, triton=self.triton)


class MXFP8Linear(LowPrecisionLinear):
    """An `nn.Linear` whose three matmuls take MXFP8 operands.

    Args:
        in_features: The size of each input sample.
        out_features: The size of each output sample.
        bias: Whether the layer has a bias, which stays in high precision.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
        config: The options of the layer. Defaults to `MXFP8Config()`.
        master_weights: If False, the quantized weight is the only copy.
    """

    default_config = MXFP8Config()


def convert_to_mxfp8(
    model: Model, config: MXFP8Config | None = None, **options: Unpack[ConversionOptions]
) -> Model:
    """Convert the linear layers of `model` to MXFP8 in place. `account_of` reports the result.

    Args:
        model: The model, before sharding and before the optimizer is built.
        config: The options of the layers. Defaults to `MXFP8Config()`.
        **options: `master_weights`, `filter`, `keep_wide` and `convert_head`, as in
            `convert_to_fp8`.

    Returns:
        `model` itself.
    """
    return convert_linear_layers(model, MXFP8Linear, MXFP8Linear.get_scheme(config), **options)
