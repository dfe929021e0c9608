"""The block quantizer for linear layers, weights, optimizer state and collectives.

Each block of elements is divided by a shared scale that maps its absolute maximum (amax) near the
format's maximum. Smaller blocks limit the effect of an outlier but store more scales. The MX
formats use blocks of 32 and a one-byte power-of-two scale (E8M0), which adds 1/32 byte per element.
The OCP rule rounds that scale down, which clips the largest element by up to a quarter. Rounding it
up clips nothing and trains better.

A block that contains an infinity or a NaN gets a NaN scale, so that loss scaling detects it. The
code is plain torch without data-dependent branches. It fuses into a compiled caller, and compiles
itself for large tensors.
Rouhani et al. 2023, arXiv 2310.10537; Mishra et al. 2025, arXiv 2506.08027.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nexus.kernels.compile import force_materialization, is_being_compiled, run_fused
from nexus.training.quantization.formats import (
    FORMATS,
    FP32_BIAS,
    FP32_MANTISSA_BITS,
    ElementFormat,
    pack_bits,
    unpack_bits,
)
from nexus.training.quantization.stochastic_rounding import (
    HashCoefficients,
    RoundingKey,
    derive_hash_coefficients,
    generate_dither,
)

BlockSize = int | Literal["row", "tensor"]
ScaleFormat = Literal["e8m0", "e8m0_floor", "bf16", "fp32"]

_SCALE_DTYPES = {
    "e8m0": torch.uint8,
    "e8m0_floor": torch.uint8,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
}
_NEVER_CLIPPED = ("e4m3", "e5m2", "e2m1")  # if the scale is rounded up
_E8M0_NAN = 255
_MANTISSA_MASK = (1 << FP32_MANTISSA_BITS) - 1


class QuantizedData(NamedTuple):
    codes: Tensor  # uint8 in the tensor's shape; sub-byte codes are packed along the last axis
    scales: Tensor  # in the tensor's shape, with one entry per block along the quantized axis


@dataclass(frozen=True)
class Quantizer:
    """Quantizes tensors to a low-precision format with shared scales. The default is MXFP8.

    Args:
        format: The element format: `e4m3`, `e5m2`, `e2m1`, `ue5m3`, `int8`, `int4` or `int2`.
        block: The number of consecutive elements that share a scale, `"row"` for a whole axis, or
            `"tensor"`. The last block of an axis may be shorter.
        scale: The scale format: `e8m0` (a power of two, rounded up), `e8m0_floor` (the OCP rule),
            or `bf16` or `fp32`, which use the element format's whole range and so suit integers.
    """

    format: str = "e4m3"
    block: BlockSize = 32
    scale: ScaleFormat = "e8m0"

    def __post_init__(self) -> None:
        if self.format not in FORMATS:
            raise ValueError(f"format {self.format!r} is unknown; choose from {list(FORMATS)}")
        if self.scale not in _SCALE_DTYPES:
            raise ValueError(f"scale {self.scale!r} is unknown; choose from {list(_SCALE_DTYPES)}")
        if self.block not in ("row", "tensor") and not (type(self.block) is int and self.block > 0):
            raise ValueError(
                f'block must be a positive integer, "row" or "tensor", not {self.block!r}'
            )

    @property
    def element_format(self) -> ElementFormat:
        """The description of the element format that `format` names."""
        return FORMATS[self.format]

    @property
    def scale_dtype(self) -> torch.dtype:
        """The dtype in which scales are stored."""
        return _SCALE_DTYPES[self.scale]

    @property
    def amax_offset(self) -> int:
        """The integer whose subtraction from an amax's fp32 bits leaves the E8M0 exponent."""
        fraction, exponent = math.frexp(self.element_format.max_value)
        offset = (exponent - 1) << FP32_MANTISSA_BITS
        # Carry into the exponent if the mantissa exceeds that of `max_value`.
        if self.scale == "e8m0":
            offset += int((2 * fraction - 1) * (1 << FP32_MANTISSA_BITS)) - _MANTISSA_MASK
        return offset

    def quantize(
        self, tensor: Tensor, key: RoundingKey | None = None, axis: int = -1
    ) -> QuantizedData:
        """Return the codes and scales of a tensor.

        Args:
            tensor: The values to quantize.
            key: The key for stochastic rounding. If None, values are rounded to nearest.
            axis: The axis along which blocks run.
        """
        tensor = torch.atleast_1d(tensor.detach())
        codes, scales = run_fused(
            _encode_blocks,
            self._split_blocks(tensor, axis),
            [],
            _get_hash_tensors(key, tensor),
            self,
        )
        codes = pack_bits(self._join_blocks(codes, tensor.shape, axis), self.element_format.bits)
        return QuantizedData(
            codes.contiguous(), scales.reshape(self.get_scale_shape(tensor.shape, axis))
        )

    def dequantize(
        self,
        codes: Tensor,
        scales: Tensor,
        columns: int | None = None,
        axis: int = -1,
        dtype: torch.dtype = torch.float32,
    ) -> Tensor:
        """Return the values that codes and scales represent.

        Args:
            codes: The codes that `quantize` returned.
            scales: The scales that `quantize` returned.
            columns: The original size of the last axis. It is required if sub-byte codes do not
                fill the last byte.
            axis: The axis that was passed to `quantize`.
            dtype: The dtype of the result.
        """
        codes = unpack_bits(codes, self.element_format.bits)
        if columns is not None and columns != codes.shape[-1]:
            codes = codes.narrow(-1, 0, columns)
        blocks = self._split_blocks(codes, axis).view(self.element_format.dtype or torch.uint8)
        scales = scales.reshape(blocks.shape[0], 1, blocks.shape[2])
        return self._join_blocks(
            run_fused(_decode_blocks, blocks, [scales], {}, self, dtype), codes.shape, axis
        )

    def round(
        self,
        tensor: Tensor,
        key: RoundingKey | None = None,
        axis: int = -1,
        dtype: torch.dtype = torch.float32,
    ) -> Tensor:
        """Quantize and dequantize a tensor without materializing the codes (fake quantization).

        Args:
            tensor: The values to round.
            key: The key for stochastic rounding. If None, values are rounded to nearest.
            axis: The axis along which blocks run.
            dtype: The dtype of the result.
        """
        vector = torch.atleast_1d(tensor.detach())
        values = run_fused(
            _round_blocks,
            self._split_blocks(vector, axis),
            [],
            _get_hash_tensors(key, tensor),
            self,
            dtype,
        )
        return self._join_blocks(values, vector.shape, axis).reshape(tensor.shape)

    def get_scale_shape(self, shape: Sequence[int], axis: int = -1) -> list[int]:
        """Return the shape of the scales that `quantize` produces.

        Args:
            shape: The shape of the tensor.
            axis: The axis along which blocks run.
        """
        if self.block == "tensor":
            return [1] * len(shape)
        counts = list(shape)
        counts[axis] = 1 if self.block == "row" else (shape[axis] + self.block - 1) // self.block
        return counts

    def decode_scales(self, scales: Tensor) -> Tensor:
        """Convert stored scales to fp32. The E8M0 byte 0 is 2^-127, and 255 is NaN.

        Args:
            scales: A tensor of dtype `scale_dtype`.
        """
        if self.scale_dtype != torch.uint8:
            return scales.float()
        exponents = scales.int()
        half_bit = ((exponents == 0) | (exponents == _E8M0_NAN)).int() << (FP32_MANTISSA_BITS - 1)
        return ((exponents << FP32_MANTISSA_BITS) | half_bit).view(torch.float32)

    def compute_scales(self, amax: Tensor) -> Tensor:
        """Return the stored scale of each block.

        Args:
            amax: The absolute maximum of each block, in fp32.
        """
        if self.scale_dtype == torch.uint8:
            exponents = self._compute_exponents(amax).where(amax < math.inf, _E8M0_NAN)
            return exponents.to(torch.uint8)
        return (
            self._compute_float_scales(amax).where(amax < math.inf, math.nan).to(self.scale_dtype)
        )

    def _scale_blocks(self, blocks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the blocks divided by their scales, the scales in fp32, and each block's amax."""
        blocks = blocks.float()
        # Unlike `amax`, `sum` is defined for an empty block.
        amax = (torch.amax if blocks.shape[1] else torch.sum)(blocks.abs(), 1, keepdim=True)
        if self.scale_dtype != torch.uint8:
            scales = force_materialization(self._compute_float_scales(amax))
            return self.element_format.saturate(blocks / scales), scales, amax
        # Multiply by the inverse, because the smallest scale is a subnormal that hardware may flush
        # to 0.
        bits = (2 * FP32_BIAS - self._compute_exponents(amax)) * (1 << FP32_MANTISSA_BITS)
        inverses = force_materialization(bits.view(torch.float32))
        scaled = blocks * inverses
        if self.scale != "e8m0" or self.format not in _NEVER_CLIPPED:
            scaled = self.element_format.saturate(scaled)
        return scaled, inverses.reciprocal(), amax

    def _compute_exponents(self, amax: Tensor) -> Tensor:
        """Compute biased exponents with integers, as `log2` can be wrong near a power of two."""
        exponents = (amax.view(torch.int32) - self.amax_offset) >> FP32_MANTISSA_BITS
        return exponents.clamp(0, 2 * FP32_BIAS - 1)

    def _compute_float_scales(self, amax: Tensor) -> Tensor:
        limits = torch.finfo(torch.float32)
        # Multiply explicitly, because the compiler would rewrite a division and change the last
        # bit.
        scales = (amax * (1 / self.element_format.max_value)).clamp(
            limits.smallest_normal, 2.0**127
        )
        if self.scale == "bf16":  # round up, so that nothing is clipped
            scales = ((scales.view(torch.int32) + 0xFFFF) & ~0xFFFF).view(torch.float32)
        return scales

    def _split_blocks(self, tensor: Tensor, axis: int) -> Tensor:
        """Reshape to (blocks, size, columns) with zero padding. Scales are shared along `size`."""
        if self.block == "tensor":
            return tensor.reshape(1, tensor.numel(), 1)
        axis %= tensor.ndim
        count = self.get_scale_shape(tensor.shape, axis)[axis]
        size = tensor.shape[axis] if self.block == "row" else self.block
        if padding := count * size - tensor.shape[axis]:
            tensor = F.pad(tensor, (0, 0) * (tensor.ndim - 1 - axis) + (0, padding))
        outer_size, inner_size = math.prod(tensor.shape[:axis]), math.prod(tensor.shape[axis + 1 :])
        return tensor.contiguous().view(outer_size * count, size, inner_size)

    def _join_blocks(self, blocks: Tensor, shape: Sequence[int], axis: int) -> Tensor:
        if isinstance(self.block, str) or shape[axis] == self.block:
            return blocks.reshape(shape)
        padded = list(shape)
        padded[axis] += -shape[axis] % self.block
        joined = blocks.reshape(padded)
        if joined.is_cpu:  # the compiler drops a short last block if it fuses any slice with it
            joined = force_materialization(joined)
        return joined.narrow(axis, 0, shape[axis])


def _get_hash_tensors(key: RoundingKey | None, tensor: Tensor) -> dict[str, Tensor]:
    if key is None:
        return {}
    return {
        name: word if isinstance(word, Tensor) else tensor.new_full((), word, dtype=torch.int32)
        for name, word in zip(HashCoefficients._fields, derive_hash_coefficients(key), strict=True)
    }


def _encode_blocks(
    blocks: Tensor, __: object, coefficients: dict[str, Tensor], quantizer: Quantizer
) -> tuple[Tensor, Tensor]:
    scaled, _, amax = quantizer._scale_blocks(blocks)
    offsets = generate_dither(scaled, HashCoefficients(**coefficients)) if coefficients else None
    # A compiled CPU kernel encodes fp32 inputs faster with integer arithmetic than with torch's
    # cast.
    cast = not (is_being_compiled() and blocks.is_cpu and blocks.dtype == torch.float32)
    return quantizer.element_format.encode(scaled, offsets, cast), quantizer.compute_scales(amax)


def _decode_blocks(
    codes: Tensor, scales: list[Tensor], _: object, quantizer: Quantizer, dtype: torch.dtype
) -> Tensor:
    return (
        quantizer.element_format.decode(codes)
        .mul_(force_materialization(quantizer.decode_scales(*scales)))
        .to(dtype)
    )


def _round_blocks(
    blocks: Tensor,
    _: object,
    coefficients: dict[str, Tensor],
    quantizer: Quantizer,
    dtype: torch.dtype,
) -> Tensor:
    scaled, scales, amax = quantizer._scale_blocks(blocks)
    values = quantizer.element_format.round(
        scaled, generate_dither(scaled, HashCoefficients(**coefficients)) if coefficients else None
    )
    return values.mul_(force_materialization(scales.where(amax < math.inf, math.nan))).to(dtype)
