"""Encodes one rank's shards of several parameters as the bytes that a collective sends.

Each matrix starts a new quantization block, so that its scales do not depend on an adjacent
parameter of a different magnitude. Vectors such as biases and norm weights are small and sensitive
to rounding, so they are not quantized.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nexus.training.quantization.quantizer import Quantizer


class ShardLayout(NamedTuple):
    """The element count of one parameter's shard, and whether it is quantized."""

    size: int
    is_quantized: bool


class ShardCodec:
    """Converts between shards, flat rows and bytes.

    Each row holds the quantized shards, padded to whole blocks, followed by the unquantized ones.
    Rows can be added and subtracted, and leading dimensions are preserved. Unquantized shards are
    sent in `dtype`.
    """

    def __init__(self, layouts: Sequence[ShardLayout], block_size: int, dtype: torch.dtype) -> None:
        self.layouts, self.dtype = tuple(layouts), dtype
        self._order = sorted(range(len(layouts)), key=lambda index: not layouts[index].is_quantized)
        self._padding = [
            -size % block_size if is_quantized else 0 for size, is_quantized in layouts
        ]
        self._starts = [0] * len(layouts)
        self.width = self.quantized_width = 0
        for index in self._order:
            self._starts[index] = self.width
            self.width += layouts[index].size + self._padding[index]
            if layouts[index].is_quantized:
                self.quantized_width = self.width

    def pack_rows(self, shards: Sequence[Tensor]) -> Tensor:
        """Concatenate one tensor per layout into rows."""
        zero = shards[0].new_zeros(())
        parts = []
        for index in self._order:
            parts.append(shards[index])
            if padding := self._padding[index]:
                parts.append(zero.expand(*shards[index].shape[:-1], padding))
        return torch.cat(parts, -1)

    def unpack_rows(self, rows: Tensor) -> list[Tensor]:
        """Return a view of each shard in `rows`."""
        spans = zip(self._starts, self.layouts, strict=True)
        return [rows.narrow(-1, start, layout.size) for start, layout in spans]

    def encode(self, rows: Tensor, quantizer: Quantizer) -> Tensor:
        """Return the bytes of each row: the unquantized shards, the scales, and the codes."""
        if not self.quantized_width:
            return rows.to(self.dtype).contiguous().view(torch.uint8)
        codes, scales = quantizer.quantize(rows[..., : self.quantized_width])
        unquantized = rows[..., self.quantized_width :].to(self.dtype)
        return torch.cat((unquantized.view(torch.uint8), scales.view(torch.uint8), codes), -1)

    def decode(self, encoded: Tensor, quantizer: Quantizer) -> Tensor:
        """Return the rows in fp32, or in `dtype` if it has more bits or nothing is quantized."""
        if not self.quantized_width:
            return encoded.contiguous().view(self.dtype)
        assert isinstance(quantizer.block, int)
        scales_start = (self.width - self.quantized_width) * self.dtype.itemsize
        block_count = self.quantized_width // quantizer.block
        codes_start = scales_start + block_count * quantizer.scale_dtype.itemsize
        scales = _reinterpret_bytes(encoded[..., scales_start:codes_start], quantizer.scale_dtype)
        values = quantizer.dequantize(encoded[..., codes_start:], scales)
        if not scales_start:
            return values
        return torch.cat((values, _reinterpret_bytes(encoded[..., :scales_start], self.dtype)), -1)


def _reinterpret_bytes(encoded: Tensor, dtype: torch.dtype) -> Tensor:
    # Copy first, because the byte offset may not be aligned for `dtype`.
    return encoded.clone(memory_format=torch.contiguous_format).view(dtype)
