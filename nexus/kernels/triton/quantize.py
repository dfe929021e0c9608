"""A Triton kernel that quantizes a matrix to 8 bits rowwise and columnwise in one read.

Each program loads a square tile and writes its codes twice, once transposed. An MX block lies
within one tile, so the kernel computes its scale. Per-row and per-tensor scales are inputs.
Rounding uses the quantizer's integer arithmetic, so the codes are bitwise equal on every GPU.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_SIZE = 64
LAUNCH_OPTIONS = {"num_warps": 4}


@triton.jit  # type: ignore[untyped-decorator]
def _quantize_tile_rows(
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    tile_row: tl.tensor,
    tile_column: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    scale_stride: tl.tensor,
    block: tl.constexpr,
    peak_offset: tl.constexpr,
    largest: tl.constexpr,
    dropped_bits: tl.constexpr,
    lowest_binade: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    rows = (tile_row * tile + tl.arange(0, tile)).to(tl.int64)[:, None]
    columns = (tile_column * tile + tl.arange(0, tile))[None, :]
    bits = values.to(tl.int32, bitcast=True)
    if block > 0:
        # Compared as integers, NaN is the largest magnitude. A floating-point max would drop it.
        block_amax = tl.max(tl.reshape(bits & 0x7FFFFFFF, (tile, tile // block, block)), 2)
        block_exponents = tl.minimum(tl.maximum((block_amax - peak_offset) >> 23, 0), 253)
        blocks = (tile_column * (tile // block) + tl.arange(0, tile // block))[None, :]
        stored = tl.where(block_amax < 0x7F800000, block_exponents, 255).to(tl.uint8)
        mask = (rows < height) & (blocks * block < width)
        tl.store(scales + rows * scale_stride + blocks, stored, mask)
        broadcast = tl.broadcast_to(block_exponents[:, :, None], (tile, tile // block, block))
        exponents = tl.reshape(broadcast, (tile, tile))
    else:
        input_scales = tl.load(scales + rows * scale_stride, rows < height, 0).to(tl.int32)
        exponents = tl.minimum(input_scales, 253)

    inverse = ((254 - exponents) << 23).to(tl.float32, bitcast=True)
    magnitudes = tl.minimum(tl.abs(values) * inverse, largest)
    binade = tl.maximum(magnitudes.to(tl.int32, bitcast=True) & 0x7F800000, lowest_binade)
    anchor = binade + (dropped_bits << 23)
    rounded = magnitudes + anchor.to(tl.float32, bitcast=True)
    result = (
        rounded.to(tl.int32, bitcast=True) - anchor + ((binade - lowest_binade) >> dropped_bits)
    )
    result |= (bits >> 24) & 0x80
    tl.store(
        codes + rows * width + columns, result.to(tl.uint8), (rows < height) & (columns < width)
    )


@triton.jit  # type: ignore[untyped-decorator]
def quantize_kernel(
    matrix: tl.tensor,
    row_codes: tl.tensor,
    row_scales: tl.tensor,
    column_codes: tl.tensor,
    column_scales: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    row_scale_stride: tl.tensor,
    column_scale_stride: tl.tensor,
    block: tl.constexpr,
    peak_offset: tl.constexpr,
    largest: tl.constexpr,
    dropped_bits: tl.constexpr,
    lowest_binade: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    tiles_per_row = tl.cdiv(width, tile)  # a 1-D grid: the other grid axes are limited to 65,535
    tile_row, tile_column = tl.program_id(0) // tiles_per_row, tl.program_id(0) % tiles_per_row
    rows = (tile_row * tile + tl.arange(0, tile)).to(tl.int64)[:, None]
    columns = (tile_column * tile + tl.arange(0, tile))[None, :]
    mask = (rows < height) & (columns < width)
    values = tl.load(matrix + rows * width + columns, mask, 0.0).to(tl.float32)
    _quantize_tile_rows(
        values, row_codes, row_scales, tile_row, tile_column, height, width, row_scale_stride,
        block, peak_offset, largest, dropped_bits, lowest_binade, tile,
    )  # fmt: skip
    _quantize_tile_rows(
        tl.trans(values), column_codes, column_scales, tile_column, tile_row, width, height,
        column_scale_stride, block, peak_offset, largest, dropped_bits, lowest_binade, tile,
    )  # fmt: skip


def triton_quantize(
    matrix: Tensor, row_scales: Tensor, column_scales: Tensor, constants: dict[str, float]
) -> tuple[Tensor, Tensor]:
    """Return the codes of `matrix` and of its transpose.

    The E8M0 scales have one row per row of codes, or a single row. They are outputs if
    `constants["block"]` is a block size, and inputs if it is 0.
    """
    height, width = matrix.shape
    row_codes = matrix.new_empty(height, width, dtype=torch.uint8)
    column_codes = matrix.new_empty(width, height, dtype=torch.uint8)
    strides = [scales.shape[1] if len(scales) > 1 else 0 for scales in (row_scales, column_scales)]
    program_count = triton.cdiv(height, TILE_SIZE) * triton.cdiv(width, TILE_SIZE)
    with torch.cuda.device_of(matrix):
        quantize_kernel[(program_count,)](
            matrix.contiguous(),
            row_codes,
            row_scales,
            column_codes,
            column_scales,
            height,
            width,
            *strides,
            **constants,
            tile=TILE_SIZE,
            **LAUNCH_OPTIONS,
        )
    return row_codes, column_codes
