"""The element formats: the values that each can represent, and their bit patterns (codes).

| Name | Maximum | Smallest positive | Typical use |
|---|---|---|---|
| e4m3 | 448 | 2^-9 | weights and activations |
| e5m2 | 57344 | 2^-16 | gradients with a per-tensor scale |
| e2m1 | 6 | 0.5 | 4-bit training |
| ue5m3 | 61440 | 2^-17 | second moments, which are non-negative with a large dynamic range |
| int8, int4, int2 | 127, 7, 1 | 1 | evenly distributed values, as in quantized collectives |

Rounding is to nearest, with ties to even. `round` and `encode` require values within the format's
range, which `saturate` ensures. The quantizer records infinities and NaNs in the scale, so no
format has to represent them.
Micikevicius et al. 2022, arXiv 2209.05433.
"""

import math
from dataclasses import dataclass
from enum import StrEnum

import torch
import torch.nn.functional as F
from torch import Tensor

from nexus.kernels.compile import is_being_compiled_to_cpp

FP32_MANTISSA_BITS = 23
FP32_BIAS = 127
FP32_EXPONENT_MASK = 0x7F800000

_WORD_DTYPES = {4: torch.int16, 2: torch.int32}  # one byte for each code in a packed byte


class FP8Format(StrEnum):
    """An 8-bit floating-point format.

    Attributes:
        E4M3: Four exponent and three mantissa bits, for one more bit of precision.
        E5M2: Five exponent and two mantissa bits, for about twice as many orders of magnitude.
    """

    E4M3 = "e4m3"
    E5M2 = "e5m2"


@dataclass(frozen=True)
class FloatFormat:
    """A floating-point format of at most 8 bits."""

    exponent_bits: int
    mantissa_bits: int
    max_value: float
    signed: bool = True
    dtype: torch.dtype | None = None  # the matching torch dtype, if torch can cast to it

    @property
    def bits(self) -> int:
        return self.signed + self.exponent_bits + self.mantissa_bits

    @property
    def min_exponent(self) -> int:
        """The exponent of the smallest normal number. Subnormals share its spacing."""
        return 2 - (1 << (self.exponent_bits - 1))

    def saturate(self, values: Tensor) -> Tensor:
        return values.clamp(-self.max_value if self.signed else 0.0, self.max_value)

    def round(self, values: Tensor, dither: Tensor | None = None) -> Tensor:
        """Round to the format and return fp32. `dither` is added first, in units of the spacing."""
        if dither is not None:
            spacing = (
                self._get_binade_bits(values).view(torch.float32).mul_(2.0**-self.mantissa_bits)
            )
            return (values / spacing).add_(dither).round_().mul_(spacing)
        # Subtract a multiple so large that fp32 drops the excess mantissa bits, and add it back.
        # For subnormals the multiple stays in one binade, which gives a uniform spacing.
        magnitudes = values.abs()
        anchor = magnitudes.clamp(min=1.5 * 2.0**self.min_exponent)
        factor = 2.0 ** (FP32_MANTISSA_BITS - self.mantissa_bits)
        return magnitudes.sub_(anchor, alpha=factor).add_(anchor, alpha=factor).copysign_(values)

    def encode(self, values: Tensor, dither: Tensor | None = None, cast: bool = True) -> Tensor:
        """Return one uint8 code per fp32 value, by torch's cast if `cast` is set and it has one."""
        if dither is not None:
            values = self.round(values, dither)
        if cast and self.dtype is not None:
            return values.to(self.dtype).view(torch.uint8)
        # Add a number so large that the last bit of the sum equals one spacing, and whose low bits
        # count the codes below this binade. The addition rounds, and leaves the code in the low
        # bits.
        dropped_bits = FP32_MANTISSA_BITS - self.mantissa_bits
        binade = self._get_binade_bits(values)
        shift = (dropped_bits << FP32_MANTISSA_BITS) - (self.min_normal_bits >> dropped_bits)
        anchor = (binade >> dropped_bits).add_(binade).add_(shift).view(torch.float32)
        codes = values.abs().add_(anchor).view(torch.int32)
        if self.signed:
            codes = codes | ((values.view(torch.int32) >> 31) & (1 << (self.bits - 1)))
        codes = codes.bitwise_and_((1 << self.bits) - 1)
        # Inductor's C++ vectorizes the conversion to uint8 from fp32, but not from int32.
        return (codes.float() if is_being_compiled_to_cpp(codes) else codes).to(torch.uint8)

    def decode(self, codes: Tensor) -> Tensor:
        # Without AVX-512, Inductor's C++ casts from E4M3 one element at a time.
        is_cast_slow = self.dtype == torch.float8_e4m3fn and is_being_compiled_to_cpp(codes)
        if self.dtype is not None and not is_cast_slow:
            return codes.view(self.dtype).float()
        int_codes = codes.view(torch.uint8).int()
        magnitude = int_codes & ((1 << (self.bits - self.signed)) - 1)
        shifted = magnitude << (FP32_MANTISSA_BITS - self.mantissa_bits)
        normal = shifted.add_(self.min_normal_bits - (1 << FP32_MANTISSA_BITS)).view(torch.float32)
        # A subnormal has no implicit leading one, so `normal` is too large for it. The second term
        # is its true value, and is smaller only for subnormals.
        values = torch.minimum(normal, normal * 2 - 2.0**self.min_exponent)
        if is_cast_slow:
            values = values.where(values <= self.max_value, math.nan)
        if self.signed:
            values = (values.view(torch.int32) | (int_codes >> (self.bits - 1) << 31)).view(
                values.dtype
            )
        return values

    @property
    def min_normal_bits(self) -> int:
        """The fp32 bit pattern of the smallest normal number."""
        return (self.min_exponent + FP32_BIAS) << FP32_MANTISSA_BITS

    def _get_binade_bits(self, values: Tensor) -> Tensor:
        """Return the fp32 bit pattern of the power of two that determines each value's spacing."""
        return (values.view(torch.int32) & FP32_EXPONENT_MASK).clamp_(min=self.min_normal_bits)


@dataclass(frozen=True)
class IntFormat:
    """A symmetric two's complement format, which does not use its most negative code."""

    bits: int
    dtype: torch.dtype | None = None

    @property
    def max_value(self) -> float:
        return float((1 << (self.bits - 1)) - 1)

    def saturate(self, values: Tensor) -> Tensor:
        return values.clamp(-self.max_value, self.max_value)

    def round(self, values: Tensor, dither: Tensor | None = None) -> Tensor:
        return values.round() if dither is None else (values + dither).round_()

    def encode(self, values: Tensor, dither: Tensor | None = None, cast: bool = True) -> Tensor:
        codes = self.round(values, dither).to(torch.int8).view(torch.uint8)
        return codes if self.bits == 8 else codes & ((1 << self.bits) - 1)

    def decode(self, codes: Tensor) -> Tensor:
        if self.dtype is not None:
            return codes.view(self.dtype).float()
        unused_bits = 8 - self.bits
        return ((codes << unused_bits).view(torch.int8) >> unused_bits).float()


ElementFormat = FloatFormat | IntFormat

FORMATS: dict[str, ElementFormat] = {
    "e4m3": FloatFormat(4, 3, 448.0, dtype=torch.float8_e4m3fn),
    "e5m2": FloatFormat(5, 2, 57344.0, dtype=torch.float8_e5m2),
    "e2m1": FloatFormat(2, 1, 6.0),
    "ue5m3": FloatFormat(5, 3, 61440.0, signed=False),
    "int8": IntFormat(8, torch.int8),
    "int4": IntFormat(4),
    "int2": IntFormat(2),
}


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """Pack adjacent codes along the last axis into bytes, with the first in the lowest bits."""
    if bits == 8:
        return codes
    if padding := -codes.shape[-1] % (8 // bits):
        codes = F.pad(codes, (0, padding))
    # Viewing adjacent codes as one larger integer avoids slow strided accesses.
    shape = (*codes.shape[:-1], codes.shape[-1] * bits // 8)
    words = codes.contiguous().view(-1).view(_WORD_DTYPES[bits])
    words = (words >> (8 - bits)).bitwise_or_(words)
    if bits == 2:
        words = (words >> 12).bitwise_or_(words)
    return (words & 0xFF).to(torch.uint8).view(shape)


def unpack_bits(packed: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return packed
    shape = (*packed.shape[:-1], packed.shape[-1] * 8 // bits)
    words = packed.reshape(-1).to(_WORD_DTYPES[bits])
    if bits == 2:
        words = (words << 12).bitwise_or_(words)
    words = (words << (8 - bits)).bitwise_or_(words)
    return words.bitwise_and_(0x0F0F if bits == 4 else 0x03030303).view(torch.uint8).view(shape)
