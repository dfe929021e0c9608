"""Generates a Triton kernel that applies an elementwise function to many tensors in one launch.

The kernel receives one table of addresses per operand. Each program finds its tensor by binary
search, loads one tile of every operand, and stores those that the function assigned. So the kernel
moves only the bytes that the function needs, and neither its code nor its launch count depends on
the number or the shapes of the tensors.

A full tile at aligned addresses uses 16-byte accesses. Any other tile is processed in masked
slices, which are small so that this rare case does not raise the kernel's register count. Both
cases use the same arithmetic, and add sums in fp64, so that results do not depend on addresses.
"""

import functools
import itertools
import linecache
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nexus.kernels.triton.codegen import (
    BLOCK_SIZE,
    HELPERS,
    create_example,
    get_triton_type,
    translate_function,
)

TILE_BLOCKS = 64
_SLICE_BLOCKS = 8  # one element per thread
# Not autotuned, because an autotuner would apply the update once per trial. Without contraction,
# the aligned and the masked branch round alike.
LAUNCH_OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}

_TEMPLATE = """
import triton
import triton.language as tl
{helpers}
@triton.jit
def get_pointer(address, dtype: tl.constexpr, is_aligned: tl.constexpr):
    pointer = address.to(tl.pointer_type(dtype))
    if is_aligned:
        pointer = tl.multiple_of(pointer, 16)
    return pointer

@triton.jit
def update_blocks(
    first_block, sums, {arguments}, block_count: tl.constexpr, is_aligned: tl.constexpr
):
    rows, lanes = tl.arange(0, block_count)[:, None], tl.arange(0, {block_size})[None, :]
    start = first_block.to(tl.int64) * {block_size}
    offsets = rows * {block_size} + lanes
    index = start.to(tl.int32) + offsets
    if is_aligned:
        mask = tl.full((block_count, {block_size}), 1, tl.int1)
        block_mask = tl.full((block_count, 1), 1, tl.int1)
    elif {has_scales}:
        # Every row starts a new block, so the last block of a row may be partial.
        blocks_per_row = ((columns + {block_size} - 1) // {block_size}).to(tl.int32)
        row_start = ((first_block + rows) // blocks_per_row).to(tl.int64) * columns
        column = ((first_block + rows) % blocks_per_row).to(tl.int64) * {block_size} + lanes
        offsets = row_start + column - start
        block_mask = row_start < numel
        mask = block_mask & (column < columns)
    else:
        mask = start + offsets < numel
    {body}
    return sums

@triton.jit(do_not_specialize={parameters})
def multi_tensor_kernel({signature}):
    tile = tl.program_id(0)
    tensor, end = count * 0, count
    while end - tensor > 1:
        middle = (tensor + end) >> 1
        is_after = tl.load(sizes + 3 * middle) > tile
        tensor, end = tl.where(is_after, tensor, middle), tl.where(is_after, middle, end)
    first_block = (tile - tl.load(sizes + 3 * tensor).to(tl.int32)) * {tile_blocks}
    numel, columns = tl.load(sizes + 3 * tensor + 1), tl.load(sizes + 3 * tensor + 2)
    {prologue}
    is_full = (first_block.to(tl.int64) + {tile_blocks}) * {block_size} <= numel
    sums = tl.full(({sum_width},), 0, tl.float64)
    if is_full & (misalignment == 0):
        sums = update_blocks(first_block, sums, {arguments}, {tile_blocks}, True)
    else:
        block_count = numel // columns * ((columns + {block_size} - 1) // {block_size})
        last_block = tl.minimum(block_count, first_block + {tile_blocks})
        while first_block < last_block:
            sums = update_blocks(first_block, sums, {arguments}, {slice_blocks}, False)
            first_block += {slice_blocks}
    if {sum_count} > 0:
        slots = tl.arange(0, {sum_width})
        tl.store(tile_sums + slots * tl.num_programs(0) + tile, sums, slots < {sum_count})
"""


class Operand(NamedTuple):
    """The storage of one operand, which is the same in all tensors of a launch."""

    dtype: torch.dtype
    is_per_block: bool = False  # one scale for each BLOCK_SIZE consecutive elements of a row


class MultiTensorKernel(NamedTuple):
    """A generated kernel, with the number of sums that its function returns."""

    jit_function: Any
    sum_count: int

    def launch(
        self, tile_count: int, sizes: Tensor, tables: Sequence[Tensor], scalars: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        """Update the tensors in place, and return the function's sums over all of them.

        Args:
            tile_count: The first result of `build_size_table`.
            sizes: Its second result, as an int64 tensor on the device.
            tables: The int64 addresses of the tensors, for the source and for each operand.
            scalars: The function's 0-d tensors.
        """
        sums = sizes.new_empty((self.sum_count, tile_count), dtype=torch.float32)
        if tile_count:
            with torch.cuda.device_of(sizes):
                self.jit_function[(tile_count,)](
                    len(tables[0]), sizes, sums, *tables, *scalars, **LAUNCH_OPTIONS
                )
        return sums.sum(1).unbind() if self.sum_count else ()


def build_size_table(shapes: Sequence[tuple[int, int]]) -> tuple[int, list[int]]:
    """Return the total tile count, and each tensor's first tile, element count and row length.

    Args:
        shapes: The row count and the row length of each tensor. One without scales has one row.
    """
    block_counts = [rows * -(-columns // BLOCK_SIZE) for rows, columns in shapes]
    *first_tiles, tile_count = itertools.accumulate(
        (-(-block_count // TILE_BLOCKS) for block_count in block_counts), initial=0
    )
    entries = zip(first_tiles, shapes, strict=True)
    return tile_count, [n for first, (rows, size) in entries for n in (first, rows * size, size)]


@functools.cache
def compile_multi_tensor_kernel(
    function: Callable[..., Any],
    constants: tuple[Hashable, ...],
    device: torch.device,
    operands: tuple[Operand, ...],
    scalars: tuple[tuple[str, torch.dtype], ...],
) -> MultiTensorKernel:
    """Generate and compile the kernel for `function(source, operands, scalars, *constants)`.

    Args:
        function: A function of tiles, which returns None or a tuple of sums.
        constants: The function's trailing arguments.
        device: The device of the tensors.
        operands: The storage of the source, which is only read, and of each operand.
        scalars: The name and the dtype of each 0-d tensor.
    """
    source, sum_count = _generate_source(function, constants, operands, scalars)
    # Triton reads a kernel's source through `inspect`, which finds it in `linecache`.
    filename = f"<multi-tensor kernel {hash(source):x}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    module = types.ModuleType("multi_tensor")
    exec(compile(source, filename, "exec"), vars(module))
    dtypes = [torch.int64, torch.float32, *[torch.int64] * len(operands), *dict(scalars).values()]
    with torch.cuda.device_of(torch.empty(0, device=device)):
        module.multi_tensor_kernel.warmup(1, *dtypes, grid=(1,), **LAUNCH_OPTIONS)
    return MultiTensorKernel(module.multi_tensor_kernel, sum_count)


def _generate_source(
    function: Callable[..., Any],
    constants: tuple[Hashable, ...],
    operands: tuple[Operand, ...],
    scalars: tuple[tuple[str, torch.dtype], ...],
) -> tuple[str, int]:
    """Return the source of the kernel's module, and the number of sums that it computes."""
    tiles = {
        f"tile{i}": create_example(operand.dtype, 1 if operand.is_per_block else BLOCK_SIZE)
        for i, operand in enumerate(operands)
    }
    values = {f"scalar{i}": create_example(dtype, None) for i, (_, dtype) in enumerate(scalars)}
    source, *others = tiles.values()
    named_scalars = dict(zip(dict(scalars), values.values(), strict=True))
    statements, assigned, sums = translate_function(
        lambda: function(source, others, named_scalars, *constants), tiles | values
    )

    loads, stores, prologue = [], [], []
    for i, operand in enumerate(operands):
        dtype = get_triton_type(operand.dtype)
        pointers, mask = f"get_pointer(address{i}, {dtype}, is_aligned) + start + offsets", "mask"
        if operand.is_per_block:
            pointers = f"get_pointer(address{i}, {dtype}, False) + first_block + rows"
            mask = "block_mask"
        prologue.append(f"address{i} = tl.load(table{i} + tensor)")
        loads.append(f"pointers{i} = {pointers}")
        loads.append(f"tile{i} = tl.load(pointers{i}, {mask}, 0)")
        if value := assigned.get(f"tile{i}"):
            stores.append(f"tl.store(pointers{i}, {value}, {mask})")
    for i, total in enumerate(sums):
        stores.append(f"sums += tl.where(tl.arange(0, sums.shape[0]) == {i}, {total}, 0.0)")

    has_scales = any(operand.is_per_block for operand in operands)
    vectors = [f"address{i}" for i, operand in enumerate(operands) if not operand.is_per_block]
    prologue.append(f"misalignment = ({' | '.join(vectors)}) & 15")
    prologue += [f"misalignment |= columns % {BLOCK_SIZE}"] * has_scales
    prologue += [f"{name} = tl.load({name}_pointer)" for name in values]
    parameters = ["count", "sizes", "tile_sums", *(f"table{i}" for i in range(len(operands)))]
    parameters += [f"{name}_pointer" for name in values]
    return _TEMPLATE.format(
        helpers=HELPERS,
        block_size=BLOCK_SIZE,
        tile_blocks=TILE_BLOCKS,
        has_scales=has_scales,
        slice_blocks=_SLICE_BLOCKS,
        sum_count=len(sums),
        sum_width=1 << max(len(sums) - 1, 0).bit_length(),
        arguments=", ".join(
            ["numel", "columns", *(f"address{i}" for i in range(len(operands))), *values]
        ),
        # Several threads read one scale, and all must have done so before it is overwritten.
        body="\n    ".join([*loads, *statements, *["tl.debug_barrier()"] * has_scales, *stores]),
        parameters=parameters,
        signature=", ".join(parameters),
        prologue="\n    ".join(prologue),
    ), len(sums)
