"""Low-precision matmuls on a GPU's tensor cores, which read the codes and scales directly.

The kernels require both operands to be contiguous along the contracted axis, with sizes that are
multiples of 16. Each tensor is therefore quantized rowwise and columnwise, and padded with zeros.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from nexus._torch import scaled_mm
from nexus.kernels.backends import Backend, get_kernel, register_kernel
from nexus.training.mixed_precision.scheme import QuantizationScheme
from nexus.training.quantization.formats import FP32_MANTISSA_BITS, FloatFormat
from nexus.training.quantization.quantizer import QuantizedData, Quantizer, ScaleFormat
from nexus.training.quantization.stochastic_rounding import RoundingKey

FP8_CAPABILITY = (8, 9)
MX_CAPABILITY = (10, 0)
_MI355_CAPABILITY = (9, 5)  # earlier AMD GPUs use FP8 formats with another exponent bias
_ALIGNMENT = 16


def supports_scaled_matmul(scheme: QuantizationScheme, device: torch.device) -> bool:
    """Return whether `device` runs all three matmuls of `scheme` in hardware."""
    if device.type != "cuda":
        return False
    forward, backward = scheme.forward, scheme.backward
    if isinstance(forward.block, str):
        is_supported = forward.format == "e4m3"  # no E5M2 x E5M2 matmul exists
        min_capability = FP8_CAPABILITY
    else:
        is_supported = forward.block == 32 and forward.format == backward.format != "e5m2"
        min_capability = MX_CAPABILITY
    gpu = torch.cuda.get_device_properties(device)
    capability = (gpu.major, gpu.minor)
    if torch.version.hip:
        # ROCm's block-scaled matmul has padding and swizzle rules of its own, so MX is emulated.
        return is_supported and capability == _MI355_CAPABILITY and isinstance(forward.block, str)
    if forward.format == "e2m1":  # torch has no FP4 matmul for desktop Blackwell GPUs
        return is_supported and gpu.major == MX_CAPABILITY[0]
    return is_supported and capability >= min_capability


class QuantizedOperand(NamedTuple):
    """A quantized matrix whose last axis is contracted."""

    codes: Tensor
    scales: Tensor
    quantizer: Quantizer


@dataclass(frozen=True)
class ScaledMatmul:
    """The hardware backend, with the same methods as `EmulatedMatmul`."""

    dtype: torch.dtype

    def quantize_rowwise(
        self, matrix: Tensor, quantizer: Quantizer, key: RoundingKey | None = None
    ) -> QuantizedOperand:
        return QuantizedOperand(*quantizer.quantize(matrix, key), quantizer)

    def quantize_colwise(
        self, matrix: Tensor, quantizer: Quantizer, key: RoundingKey | None = None
    ) -> QuantizedOperand:
        if quantizer.block == "tensor":  # the codes are identical, and transposing bytes is cheap
            codes, scales = quantizer.quantize(matrix, key)
            return QuantizedOperand(codes.T.contiguous(), scales, quantizer)
        return self.quantize_rowwise(matrix.T, quantizer, key)

    def encode_colwise(self, matrix: Tensor, quantizer: Quantizer) -> QuantizedData:
        codes, scales, _ = self.quantize_colwise(matrix, quantizer)
        return QuantizedData(codes, scales)

    def load_colwise(
        self, encoded: QuantizedData, quantizer: Quantizer, column_count: int
    ) -> QuantizedOperand:
        return QuantizedOperand(*encoded, quantizer)

    def load_rowwise(
        self, encoded: QuantizedData, quantizer: Quantizer, column_count: int
    ) -> QuantizedOperand:
        return QuantizedOperand(*encoded, quantizer)

    def compute_output(
        self, inputs: QuantizedOperand, weight: QuantizedOperand, bias: Tensor | None
    ) -> Tensor:
        # Fast accumulation is accurate enough here, but not for the weight gradient's sum over all
        # tokens.
        output = compute_scaled_matmul(inputs, weight, self.dtype, use_fast_accum=True)
        return output if bias is None else output + bias.to(self.dtype)

    def compute_gradient(
        self, left: QuantizedOperand, right: QuantizedOperand, dtype: torch.dtype
    ) -> Tensor:
        return compute_scaled_matmul(left, right, dtype, use_fast_accum=False)


def quantize_rowwise_and_colwise(
    matrix: Tensor, quantizer: Quantizer, triton: bool
) -> tuple[QuantizedData, QuantizedData]:
    """Quantize `matrix` and its transpose in one read. Without Triton, the scale is per tensor."""
    backend: Backend = "triton" if triton else "torch"
    kernel = get_kernel("quantize_rowwise_and_colwise", matrix.device.type, backend)
    rowwise, colwise = kernel(matrix, quantizer)
    return rowwise, colwise


@register_kernel("quantize_rowwise_and_colwise", "torch")
def _quantize_with_torch(
    matrix: Tensor, quantizer: Quantizer
) -> tuple[QuantizedData, QuantizedData]:
    codes, scales = quantizer.quantize(matrix)
    return QuantizedData(codes, scales), QuantizedData(codes.T.contiguous(), scales)


@register_kernel("quantize_rowwise_and_colwise", "triton", "cuda")
def _quantize_with_triton(
    matrix: Tensor, quantizer: Quantizer
) -> tuple[QuantizedData, QuantizedData]:
    scales: list[Tensor] = []  # the kernel computes those of MX blocks itself
    if quantizer.block == "tensor":
        amax = torch.linalg.vector_norm(matrix, math.inf, keepdim=True)
        scales = 2 * [quantizer.compute_scales(amax.float())]
    elif quantizer.block == "row":
        amaxes = (torch.linalg.vector_norm(matrix, math.inf, axis)[:, None] for axis in (1, 0))
        scales = [quantizer.compute_scales(amax.float()) for amax in amaxes]
    block = 0 if isinstance(quantizer.block, str) else quantizer.block
    row_codes, column_codes, *block_scales = _launch_triton_kernel(
        matrix.detach(), scales, quantizer.format, block, quantizer.scale
    )
    row_scales, column_scales = scales or block_scales
    return QuantizedData(row_codes, row_scales), QuantizedData(column_codes, column_scales)


# A functional operator, so that the compiler merges the calls of layers that share an input.
@torch.library.custom_op("nexus::triton_quantize", mutates_args=())
def _launch_triton_kernel(
    matrix: Tensor, scales: list[Tensor], element_format: str, block: int, scale_format: str
) -> list[Tensor]:
    from nexus.kernels.triton.quantize import triton_quantize

    quantizer = Quantizer(element_format, block or "row", cast(ScaleFormat, scale_format))
    block_scales = _allocate_block_scales(matrix, block)
    row_scales, column_scales = (tensor.contiguous() for tensor in scales or block_scales)
    codes = triton_quantize(matrix, row_scales, column_scales, get_triton_constants(quantizer))
    return [*codes, *block_scales]


@_launch_triton_kernel.register_fake
def _allocate_triton_outputs(
    matrix: Tensor, scales: list[Tensor], element_format: str, block: int, scale_format: str
) -> list[Tensor]:
    codes = (matrix.new_empty(operand.shape, dtype=torch.uint8) for operand in (matrix, matrix.T))
    return [*codes, *_allocate_block_scales(matrix, block)]


def _allocate_block_scales(matrix: Tensor, block: int) -> list[Tensor]:
    shapes = (matrix.shape, matrix.T.shape) if block else ()
    return [matrix.new_empty(m, (n + block - 1) // block, dtype=torch.uint8) for m, n in shapes]


def get_triton_constants(quantizer: Quantizer) -> dict[str, float]:
    element = cast(FloatFormat, quantizer.element_format)
    return {
        "block": 0 if isinstance(quantizer.block, str) else quantizer.block,
        "peak_offset": quantizer.amax_offset,
        "largest": element.max_value,
        "dropped_bits": FP32_MANTISSA_BITS - element.mantissa_bits,
        "lowest_binade": element.min_normal_bits,
    }


def compute_scaled_matmul(
    left: QuantizedOperand, right: QuantizedOperand, dtype: torch.dtype, use_fast_accum: bool
) -> Tensor:
    """Return `left @ right.T`. `use_fast_accum` accumulates in reduced precision."""
    quantizer, column_count = left.quantizer, len(right.codes)
    is_blockwise = not isinstance(quantizer.block, str)
    alignment_bytes = 32 * quantizer.element_format.bits // 8 if is_blockwise else _ALIGNMENT
    a = _view_as_element_dtype(_pad_to_multiples(left.codes, 1, alignment_bytes), left.quantizer)
    b = _view_as_element_dtype(
        _pad_to_multiples(right.codes, _ALIGNMENT, alignment_bytes), right.quantizer
    ).T
    if is_blockwise:
        output = _compute_mx_matmul(
            a, b, left.scales, _pad_to_multiples(right.scales, _ALIGNMENT, 1)
        )
    else:
        scales = quantizer.decode_scales(left.scales), quantizer.decode_scales(right.scales).T
        output_dtype = dtype if dtype in (torch.bfloat16, torch.float32) else torch.float32
        if quantizer.block == "row":
            # The tensorwise kernel is faster than the rowwise one. Power-of-two scales can be
            # applied exactly afterwards, where the compiler fuses them into the next kernel.
            one = scales[0].new_ones(1, 1)
            output = scaled_mm(a, b, (one, one), output_dtype, use_fast_accum)[:, :column_count]
            return (output * scales[0] * scales[1]).to(dtype)
        output = scaled_mm(a, b, scales, output_dtype, use_fast_accum)
    if output.shape[1] != column_count:
        output = output[:, :column_count].clone(memory_format=torch.contiguous_format)
    return output.to(dtype)


def _compute_mx_matmul(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor) -> Tensor:
    first, second = (
        _swizzle_scales(scales).view(torch.float8_e8m0fnu) for scales in (a_scales, b_scales)
    )
    if a.dtype != torch.float4_e2m1fn_x2:
        return scaled_mm(a, b, (first, second), torch.bfloat16, fast=False)
    blocks = F.ScalingType.BlockWise1x32
    swizzle = F.SwizzleType.SWIZZLE_32_4_4
    return F.scaled_mm(a, b, first, blocks, second, blocks, swizzle, swizzle)


def _swizzle_scales(scales: Tensor) -> Tensor:
    """Rearrange scales into cuBLAS's 128 x 4 tiles, in which rows 32 apart are adjacent."""
    scales = _pad_to_multiples(scales, 128, 4)
    tiles = scales.view(-1, 4, 32, scales.shape[1] // 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).flatten()


def _pad_to_multiples(matrix: Tensor, row_multiple: int, column_multiple: int) -> Tensor:
    row_padding, column_padding = (
        -matrix.shape[0] % row_multiple,
        -matrix.shape[1] % column_multiple,
    )
    return (
        F.pad(matrix, (0, column_padding, 0, row_padding))
        if row_padding or column_padding
        else matrix
    )


def _view_as_element_dtype(codes: Tensor, quantizer: Quantizer) -> Tensor:
    """Reinterpret `codes` via a flat view, as the matmul checks the strides of size-1 axes too."""
    flat = codes.reshape(-1).view(quantizer.element_format.dtype or torch.float4_e2m1fn_x2)
    return flat.view(codes.shape)
