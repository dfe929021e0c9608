"""The quantization scheme, which distinguishes one low-precision linear layer from another."""

from dataclasses import dataclass, replace
from typing import Protocol

from nexus.training.quantization.formats import FP8Format
from nexus.training.quantization.quantizer import Quantizer

MX_BLOCK_SIZES = (32, 64)


@dataclass(frozen=True)
class QuantizationScheme:
    """The quantizers of a layer. Scales are powers of two, so bf16 holds every value exactly."""

    forward: Quantizer  # for activations and weights
    backward: Quantizer  # for gradients
    rounding_seed: int | None = None  # if set, gradients are rounded stochastically
    hadamard: bool = False
    triton: bool = False

    @property
    def storage_quantizer(self) -> Quantizer:
        """The quantizer of a weight without a master copy. No scale spans rows, for sharding."""
        block = "row" if self.forward.block == "tensor" else self.forward.block
        return replace(self.forward, block=block, scale="e8m0")


class SchemeConfig(Protocol):
    @property
    def scheme(self) -> QuantizationScheme: ...


def parse_fp8_format(option: str, value: str) -> FP8Format:
    try:
        return FP8Format(str(value).lower())
    except ValueError:
        raise ValueError(
            f"{option} {value!r} is unknown; choose FP8Format.E4M3 or FP8Format.E5M2"
        ) from None


def check_block_size(block_size: int) -> None:
    if type(block_size) is not int or block_size not in MX_BLOCK_SIZES:
        raise ValueError(f"block_size must be 32, as in the MX standard, or 64, not {block_size!r}")
