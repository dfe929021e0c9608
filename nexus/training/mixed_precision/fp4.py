"""FP4 training: 15 distinct values, two per byte. With microscaling (MXFP4), 32 share a scale.

Rounding to nearest would flush most of a gradient to zero, and always the same elements. Gradients
are therefore rounded stochastically, which is unbiased, while the forward pass rounds to nearest
for its smaller error. A Hadamard transform spreads outliers in the operands of the weight gradient,
and the last blocks, which are the most sensitive, stay in high precision. Expect a higher loss than
with FP8.
Tseng et al. 2025, arXiv 2502.20586; NVIDIA 2025, arXiv 2509.25149.
"""

from dataclasses import dataclass
from typing import Unpack

from nexus.training.mixed_precision.conversion import (
    ConversionOptions,
    Model,
    convert_linear_layers,
)
from nexus.training.mixed_precision.linear import LowPrecisionLinear
from nexus.training.mixed_precision.scheme import QuantizationScheme, check_block_size
from nexus.training.quantization.quantizer import Quantizer


@dataclass(frozen=True)
class FP4Config:
    """The options of FP4 linear layers.

    Args:
        use_microscaling: Whether each block has its own scale (MXFP4). If False, each row has one
            scale, which no hardware supports, so the matmuls are emulated.
        block_size: The number of elements per scale with microscaling: 32 or 64.
        stochastic_rounding: Whether to round gradients stochastically.
        hadamard: Whether to apply a Hadamard transform to the operands of the weight gradient.
        wide_share: The fraction of the repeated blocks, at the end of the model, that
            `convert_to_fp4` keeps in high precision. It is rounded to a whole number of blocks.
        seed: The seed of the stochastic rounding.
    """

    use_microscaling: bool = True
    block_size: int = 32
    stochastic_rounding: bool = True
    hadamard: bool = True
    wide_share: float = 0.15
    seed: int = 0

    def __post_init__(self) -> None:
        check_block_size(self.block_size)
        if not 0 <= self.wide_share < 1:
            raise ValueError(f"wide_share must be at least 0 and below 1, not {self.wide_share}")

    @property
    def scheme(self) -> QuantizationScheme:
        """The quantizers that these options select."""
        quantizer = Quantizer("e2m1", self.block_size if self.use_microscaling else "row")
        seed = self.seed if self.stochastic_rounding else None
        return QuantizationScheme(quantizer, quantizer, seed, self.hadamard)


class FP4Linear(LowPrecisionLinear):
    """An `nn.Linear` whose three matmuls take FP4 operands.

    Args:
        in_features: The size of each input sample.
        out_features: The size of each output sample.
        bias: Whether the layer has a bias, which stays in high precision.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
        config: The `FP4Config`. Defaults to MXFP4.
        master_weights: If False, the quantized weight is the only copy.
    """

    default_config = FP4Config()


def convert_to_fp4(
    model: Model, config: FP4Config | None = None, **options: Unpack[ConversionOptions]
) -> Model:
    """Convert the linear layers of `model` to FP4 in place. `account_of` reports the result.

    Args:
        model: The model, before sharding and before the optimizer is built.
        config: The options of the layers. Defaults to MXFP4.
        **options: `master_weights`, `filter`, `keep_wide` and `convert_head`, as in
            `convert_to_fp8`.

    Returns:
        `model` itself.
    """
    scheme = FP4Linear.get_scheme(config)
    return convert_linear_layers(
        model, FP4Linear, scheme, (config or FP4Config()).wide_share, **options
    )
