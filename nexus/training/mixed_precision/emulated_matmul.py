"""Emulates low-precision matmuls: rounds the operands, then multiplies them in high precision.

The operands have exactly the values that the hardware would receive, and both accumulate in fp32 or
close to it. The loss and the saved bytes therefore carry over to such hardware, but the speed does
not.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from nexus.training.quantization.quantizer import QuantizedData, Quantizer
from nexus.training.quantization.stochastic_rounding import RoundingKey


@dataclass(frozen=True)
class EmulatedMatmul:
    """The emulated backend. An operand is a rounded matrix whose last axis is contracted."""

    dtype: torch.dtype

    def quantize_rowwise(
        self, matrix: Tensor, quantizer: Quantizer, key: RoundingKey | None = None
    ) -> Tensor:
        return quantizer.round(matrix, key, dtype=self.dtype)

    def quantize_colwise(
        self, matrix: Tensor, quantizer: Quantizer, key: RoundingKey | None = None
    ) -> Tensor:
        return quantizer.round(matrix, key, axis=0, dtype=self.dtype).T

    def encode_colwise(self, matrix: Tensor, quantizer: Quantizer) -> QuantizedData:
        return quantizer.quantize(matrix, axis=0)

    def load_colwise(
        self, encoded: QuantizedData, quantizer: Quantizer, column_count: int
    ) -> Tensor:
        return quantizer.dequantize(*encoded, column_count, axis=0, dtype=self.dtype).T

    def load_rowwise(
        self, encoded: QuantizedData, quantizer: Quantizer, column_count: int
    ) -> Tensor:
        return quantizer.dequantize(*encoded, column_count, dtype=self.dtype)

    def compute_output(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if bias is None:
            return torch.mm(inputs, weight.T)
        return torch.addmm(bias.to(self.dtype), inputs, weight.T)

    def compute_gradient(self, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.mm(left, right.T).to(dtype)
