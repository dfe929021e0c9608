"""A Triton kernel for matmuls with symmetric results.

It computes each tile on or below the diagonal once, and stores it in both triangles.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

# Fixed instead of autotuned, so that every rank and every resumed run sums in the same order.
TILE_SIZE = 128
TILE_DEPTH_BYTES = 128
LAUNCH_OPTIONS = {"num_warps": 8, "num_stages": 3}


@triton.jit  # type: ignore[untyped-decorator]
def symmetric_matmul_kernel(
    left: tl.tensor,
    right: tl.tensor,
    addend: tl.tensor,
    result: tl.tensor,
    size: tl.tensor,
    beta: tl.tensor,
    alpha: tl.tensor,
    left_batch_stride: tl.tensor,
    left_row_stride: tl.tensor,
    left_depth_stride: tl.tensor,
    right_batch_stride: tl.tensor,
    right_depth_stride: tl.tensor,
    right_column_stride: tl.tensor,
    depth: tl.constexpr,
    has_addend: tl.constexpr,
    precision: tl.constexpr,
    tile: tl.constexpr,
    tile_depth: tl.constexpr,
) -> None:
    tile_row, tile_column = tl.program_id(0), tl.program_id(1)
    if tile_column > tile_row:
        return
    matrix = tl.program_id(2).to(tl.int64)
    rows = (tile_row * tile + tl.arange(0, tile)).to(tl.int64)[:, None]
    columns = (tile_column * tile + tl.arange(0, tile)).to(tl.int64)[None, :]
    left += matrix * left_batch_stride + rows * left_row_stride
    right += matrix * right_batch_stride + columns * right_column_stride

    accumulator = tl.full((tile, tile), 0.0, tl.float32)
    for start in range(0, depth, tile_depth):
        inner = (start + tl.arange(0, tile_depth)).to(tl.int64)
        a_inner, b_inner = inner[None, :], inner[:, None]
        a = tl.load(left + a_inner * left_depth_stride, (rows < size) & (a_inner < depth), 0.0)
        b = tl.load(right + b_inner * right_depth_stride, (b_inner < depth) & (columns < size), 0.0)
        accumulator = tl.dot(a, b, accumulator, input_precision=precision)
    accumulator *= alpha

    offset = matrix * size * size
    mask = (rows < size) & (columns < size)
    if has_addend:
        accumulator += beta * tl.load(addend + offset + rows * size + columns, mask, 0.0).to(
            tl.float32
        )
    values = accumulator.to(result.dtype.element_ty)
    tl.store(result + offset + rows * size + columns, values, mask)
    if tile_column < tile_row:
        tl.store(result + offset + columns * size + rows, values, mask)


def triton_symmetric_matmul(
    left: Tensor, right: Tensor, addend: Tensor | None = None, beta: float = 1.0, alpha: float = 1.0
) -> Tensor:
    """Compute a symmetric batched matmul in fp16, bf16 or fp32. Operands may have any strides."""
    batch_size, size, depth = left.shape
    result = left.new_empty(batch_size, size, size)
    tile_count = triton.cdiv(size, TILE_SIZE)
    with torch.cuda.device_of(left):
        symmetric_matmul_kernel[tile_count, tile_count, batch_size](
            left,
            right,
            result if addend is None else addend.contiguous(),
            result,
            size,
            float(beta),
            float(alpha),
            *left.stride(),
            *right.stride(),
            depth=depth,
            has_addend=addend is not None,
            precision="tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee",
            tile=TILE_SIZE,
            tile_depth=TILE_DEPTH_BYTES // left.element_size(),
            **LAUNCH_OPTIONS,
        )
    return result
