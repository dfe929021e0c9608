"""A tensor subclass that stores codes and scales, and behaves as their dequantized values.

Any operator can read it, and views share its codes. Overwriting it rounds to nearest. In-place
arithmetic is rejected, because rounding to nearest would discard an optimizer's update. A tensor
that serves as a moving average also keeps unrounded values (see `moving_average.py`).

Each row has its own power-of-two scales. Rows can therefore be sharded and padded freely, and
requantizing dequantized values is lossless, so a high-precision checkpoint is exact.
"""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from nexus._torch import (
    OpOverload,
    WrapperTensor,
    get_mutated_arguments,
    get_overload_packet,
    is_fake,
    mutates_arguments,
    tree_flatten,
    tree_unflatten,
)
from nexus.training.quantization.moving_average import Accumulator, prepare_averaging
from nexus.training.quantization.quantizer import QuantizedData, Quantizer

aten = torch.ops.aten

_OVERWRITING_OPS = {
    aten.copy_,
    aten._foreach_copy_,
    aten.zero_,
    aten.fill_,
    aten.normal_,
    aten.uniform_,
}
_COPYING_OPS = {aten.clone, aten._to_copy, aten._pin_memory}
_REMEDY = (
    "Train it with an optimizer from nexus.training.optimizers, which round stochastically, or "
    "keep master weights. To modify it once, edit unpacked(weight) and pass it to weight.copy_."
)


class PackedTensor(WrapperTensor):
    """A quantized tensor: a strided view of the matrix that `codes` and `scales` encode.

    Attributes:
        codes: The uint8 codes of the full matrix.
        scales: The E8M0 scales of the full matrix.
        quantizer: The quantizer that encodes and decodes them.
        columns: The number of elements per row.
    """

    codes: Tensor
    scales: Tensor
    quantizer: Quantizer
    columns: int

    @cached_property
    def accumulator(self) -> Accumulator:
        """The moving-average accumulator, which all views of the same codes share."""
        return Accumulator()

    @classmethod
    def from_tensor(cls, matrix: Tensor, quantizer: Quantizer) -> Self:
        """Quantize a tensor, rounding to nearest.

        Args:
            matrix: The values. All dimensions after the first are flattened into one row.
            quantizer: The quantizer to apply to the rows.
        """
        codes, scales = quantizer.quantize(matrix.flatten(1))
        layout = torch.empty(matrix.shape, dtype=matrix.dtype, device="meta")
        return cls._from_codes(codes, scales, quantizer, matrix.shape[1:].numel(), layout)

    @classmethod
    def concatenate(cls, tensors: Sequence["PackedTensor"]) -> Self:
        """Concatenate quantized tensors along the first dimension without dequantizing them.

        Args:
            tensors: Tensors with the same quantizer and row shape.
        """
        first = tensors[0]
        codes, scales = map(torch.cat, zip(*(t.get_quantized_rows() for t in tensors), strict=True))
        layout = torch.empty(len(codes), *first.shape[1:], dtype=first.dtype, device="meta")
        return cls._from_codes(codes, scales, first.quantizer, first.columns, layout)

    @classmethod
    def _from_codes(
        cls, codes: Tensor, scales: Tensor, quantizer: Quantizer, columns: int, layout: Tensor
    ) -> Self:
        inner = {"codes": codes, "scales": scales}
        context = quantizer, columns, layout.dtype, layout.storage_offset()
        return cls.__tensor_unflatten__(inner, context, layout.shape, layout.stride())

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        context = self.quantizer, self.columns, self.dtype, self.storage_offset()
        return ["codes", "scales"], context

    @classmethod
    def __tensor_unflatten__(
        cls, inner: dict[str, Tensor], context: Any, size: Any, stride: Any
    ) -> Self:
        quantizer, columns, dtype, offset = context
        tensor = cls.create_wrapper(size, stride, offset, dtype=dtype, device=inner["codes"].device)
        vars(tensor).update(inner, quantizer=quantizer, columns=columns)
        return tensor

    def get_quantized_rows(self) -> QuantizedData:
        """Return views of the codes and scales of this tensor's rows."""
        if self.numel() == len(self.codes) * self.columns and self.is_contiguous():
            return QuantizedData(self.codes, self.scales)
        if not self._covers_full_rows():
            raise ValueError("this PackedTensor view covers partial rows; use unpacked()")
        rows = self.storage_offset() // self.columns, self.numel() // self.columns
        return QuantizedData(self.codes.narrow(0, *rows), self.scales.narrow(0, *rows))

    def _covers_full_rows(self) -> bool:
        has_partial_rows = self.storage_offset() % self.columns or self.numel() % self.columns
        return self.is_contiguous() and not has_partial_rows

    def _get_values(self) -> Tensor:
        if self.accumulator.matrix is not None:
            return self._apply_layout(self.accumulator.matrix).to(self.dtype, copy=True)
        if self._covers_full_rows():
            return self._dequantize_matrix(*self.get_quantized_rows()).view(self.shape)
        # Unlike `as_strided`, indexing does not depend on the memory layout that a compiler
        # chooses.
        matrix = self._dequantize_matrix(self.codes, self.scales)
        if self.shape == matrix.shape[::-1] and self.stride() == (1, self.columns):
            return matrix.T
        return matrix.flatten()[
            self._apply_layout(torch.arange(matrix.numel(), device=self.device))
        ]

    def _get_precise_values(self) -> Tensor:
        """Return a copy of the values in at least fp32."""
        if self.accumulator.matrix is None:
            return self._get_values().to(torch.promote_types(self.dtype, torch.float32))
        return self._apply_layout(self.accumulator.matrix).clone()

    def _overwrite(self, values: Tensor) -> None:
        if self._covers_full_rows():
            stored, matrix = self.get_quantized_rows(), values.reshape(-1, self.columns)
        else:
            stored = QuantizedData(self.codes, self.scales)
            matrix = self._dequantize_matrix(*stored)
            self._apply_layout(matrix).copy_(values)
        for old, new in zip(stored, self.quantizer.quantize(matrix), strict=True):
            old.copy_(new)
        if self.accumulator.is_enabled and not (self.is_meta or is_fake(self.codes)):
            if self.accumulator.matrix is None and not torch.equal(self._get_values(), values):
                self.accumulator.matrix = self._dequantize_matrix(self.codes, self.scales).to(
                    values.dtype
                )
            if self.accumulator.matrix is not None:
                self._apply_layout(self.accumulator.matrix).copy_(values)

    def _dequantize_matrix(self, codes: Tensor, scales: Tensor) -> Tensor:
        return self.quantizer.dequantize(codes, scales, self.columns).to(self.dtype).contiguous()

    def _apply_layout(self, matrix: Tensor) -> Tensor:
        return matrix.as_strided(self.shape, self.stride(), self.storage_offset())

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if mutates_arguments(op):
            return _run_mutating_op(op, args, kwargs)
        if args and isinstance(args[0], cls):
            result = args[0]._dispatch_quantized(op, args[1:], kwargs)
            if result is not NotImplemented:
                return result
        leaves, structure = tree_flatten((args, kwargs))
        accumulators = [leaf.accumulator for leaf in leaves if isinstance(leaf, PackedTensor)]
        use_fp32 = prepare_averaging(op, args, accumulators)
        args, kwargs = tree_unflatten(
            [_dequantize_operand(leaf, use_fp32) for leaf in leaves], structure
        )
        return op(*args, **kwargs)

    def _dispatch_quantized(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """Handle the operators whose result stays quantized: views, copies and FSDP2's padding."""
        packet, dtype = get_overload_packet(op), kwargs.get("dtype") or self.dtype
        if packet is aten.detach:
            return self._create_view(self)
        if op.is_view and op is not aten.view.dtype:
            # Inference mode dispatches composites such as `reshape`, which do not always return
            # views.
            if (result := op.decompose(self, *args, **kwargs)) is not NotImplemented:
                return result
            flat_layout = torch.empty(len(self.codes) * self.columns, dtype=dtype, device="meta")
            layouts = op(self._apply_layout(flat_layout), *args, **kwargs)
            return (
                self._create_view(layouts)
                if isinstance(layouts, Tensor)
                else [*map(self._create_view, layouts)]
            )
        if packet is aten.new_empty and kwargs.get("device") and self.shape == tuple(args[0]):
            # `torch.distributed.checkpoint.async_save` saves this result as if it were a copy.
            return self._get_values().to(kwargs["device"], dtype)
        if packet is aten.is_pinned:
            return self.codes.is_pinned()
        if not (dtype.is_floating_point and dtype.itemsize > 1 and self._covers_full_rows()):
            return NotImplemented
        if packet is aten.new_zeros and _differ_along_one_axis(args[0], self.shape):
            return self.from_tensor(
                op(self.codes, *args, **kwargs | {"dtype": dtype}), self.quantizer
            )
        # `to_empty` passes a device. Without one, `empty_like` allocates a high-precision buffer.
        if packet in _COPYING_OPS or (packet is aten.empty_like and kwargs.get("device")):
            options = {k: v for k, v in kwargs.items() if k not in ("dtype", "memory_format")}
            codes, scales = (op(part, *args, **options) for part in self.get_quantized_rows())
            layout = torch.empty(self.shape, dtype=dtype, device="meta")
            result = self._from_codes(codes, scales, self.quantizer, self.columns, layout)
            if packet is aten.clone or (packet in _COPYING_OPS and self.accumulator.is_enabled):
                result.accumulator.enable()
            if packet in _COPYING_OPS and self.accumulator.matrix is not None:
                fp32_values = self._get_precise_values().to(codes.device)
                result.accumulator.matrix = fp32_values.view(-1, self.columns)
            return result
        return NotImplemented

    def _create_view(self, layout: Tensor) -> Self:
        with torch.inference_mode(self.is_inference()):  # a view must match its base
            view = self._from_codes(self.codes, self.scales, self.quantizer, self.columns, layout)
        self.share_storage_with(view)
        view.accumulator = self.accumulator
        return view

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, PackedTensor):
            raise RuntimeError(f"a PackedTensor's .data cannot be set to a plain tensor. {_REMEDY}")
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        vars(self).update(vars(value.detach()))

    def data_ptr(self) -> int:
        return 0  # otherwise a view's offset would be reported as an address

    def tolist(self) -> Any:
        return self._get_values().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._get_values().numpy(force=force)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        codes, scales, grad = copy.deepcopy((self.codes, self.scales, self.grad), memo)
        duplicate = self._from_codes(codes, scales, self.quantizer, self.columns, self)
        vars(duplicate).update(vars(self) | vars(duplicate))  # includes the `nn.Parameter` flag
        duplicate.accumulator = copy.deepcopy(self.accumulator, memo)
        duplicate.requires_grad_(self.requires_grad).grad = grad
        return duplicate

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle a state-dict entry as a plain tensor, and a parameter as its codes and scales.

        Entries are dequantized one at a time and moved to the host, because the device may not have
        enough memory. The unconverted model can load them.
        """
        if isinstance(self, nn.Parameter):
            return super().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]
        return self._get_values().cpu().__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"PackedTensor({self.quantizer}, shape={tuple(self.shape)}, dtype={self.dtype})"


def _dequantize_operand(value: Any, use_fp32: bool) -> Any:
    if not isinstance(value, PackedTensor):
        return value
    return value._get_precise_values() if use_fp32 else value._get_values()


def _differ_along_one_axis(first: Any, second: torch.Size) -> bool:
    if not len(first) == len(second) >= 2 or 0 in first[1:]:
        return False
    return sum(a != b for a, b in zip(first, second, strict=True)) <= 1


def _run_mutating_op(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run `op` on dequantized copies, and requantize those that it wrote."""
    written = tree_flatten(get_mutated_arguments(op, args, kwargs))[0]
    targets = [tensor for tensor in written if isinstance(tensor, PackedTensor)]
    is_update = get_overload_packet(op) not in _OVERWRITING_OPS and op.namespace != "c10d"
    if is_update and not all(target.accumulator.is_enabled for target in targets):
        raise RuntimeError(
            f"{op} would mutate a quantized tensor in place, and most of the change would be "
            f"rounded away. {_REMEDY}"
        )
    leaves, structure = tree_flatten((args, kwargs))
    use_fp32 = op.namespace != "c10d" and any(t.accumulator.is_enabled for t in targets)
    copies = {id(leaf): _dequantize_operand(leaf, use_fp32) for leaf in leaves}
    args, kwargs = tree_unflatten([copies[id(leaf)] for leaf in leaves], structure)
    results, structure = tree_flatten(op(*args, **kwargs))
    if targets and isinstance(results[-1], torch.ScriptObject):  # DDP's first broadcast
        dist.Work.unbox(results[-1]).wait()
    for target in targets:
        target._overwrite(copies[id(target)])
    originals = {id(copies[id(target)]): target for target in targets}
    return tree_unflatten([originals.get(id(result), result) for result in results], structure)
