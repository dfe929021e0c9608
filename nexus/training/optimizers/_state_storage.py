"""Low-precision storage of weights and state. An update rule always computes in at least fp32.

A tensor is stored in high precision, in 16 bits, or quantized to codes and scales.
`run_update_rule` upcasts it, runs the rule and rounds the result back, all in one compiled kernel.
If the tensors' quantization blocks do not align, those three stages are separate kernels.

8-bit state takes 1.03 bytes per element, because 32 consecutive elements of a row share a scale. It
is rounded stochastically too: a moving average that changes by 0.1% per step would otherwise never
change. Dettmers et al. 2022, arXiv 2110.02861.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from nexus._torch import foreach_copy
from nexus.kernels.compile import KernelDispatcher, force_materialization, is_being_compiled_to_cpp
from nexus.training.mixed_precision.packed import (
    PackedTensor,
    get_quantizer,
    quantize_tensor,
    unpacked,
)
from nexus.training.optimizers import _rounding as rounding
from nexus.training.quantization.quantizer import Quantizer
from nexus.training.quantization.stochastic_rounding import HashCoefficients

# rule(weight, grad, *buffers, **coefficients) updates high-precision tensors in place and never
# modifies grad. The coefficients are 0-d tensors, so that a new value causes no recompilation. They
# are computed on the host in float64, because in fp32 1 - 0.999 is wrong in its fifth digit.
UpdateRule = Callable[..., Any]

# Other buffers are not quantized: they hold SOAP's bases, or weights that are subtracted.
_STATE_QUANTIZERS = {
    "exp_avg": Quantizer("e4m3"),  # the relative error of each element matters
    "grad_sum": Quantizer("e4m3"),
    "momentum_buffer": Quantizer("int8"),  # Muon mixes elements, so the absolute error matters
    "exp_avg_sq": Quantizer("ue5m3"),  # squares need twice the dynamic range
    "hessian": Quantizer("e5m2"),  # likewise, and it can be negative
}


GRAD_SCALE = "_grad_scale"  # an optional scalar that multiplies the gradient before the rule


class StorageFormat(NamedTuple):
    dtype: torch.dtype
    quantizer: Quantizer | None

    @property
    def is_low_precision(self) -> bool:
        return self.dtype.itemsize < 4 or self.quantizer is not None


class _QuantizationSpec(NamedTuple):
    quantizer: Quantizer
    columns: int | None  # None if the last byte is full, so that the codes imply the column count


def get_compute_dtype(stored: torch.dtype) -> torch.dtype:
    """Return the dtype of the update's arithmetic and of the optimizer state."""
    return torch.float64 if stored == torch.float64 else torch.float32


def get_format(stored: Tensor) -> StorageFormat:
    return StorageFormat(stored.dtype, stored.quantizer if type(stored) is PackedTensor else None)


def get_rounding_keys(step: int, operand_count: int) -> dict[str, Any]:
    """Return the int32 scalars that `run_update_rule` needs to round a rule's operands."""
    return {
        _get_key_name(field, index): value
        for index in range(operand_count)
        for field, value in rounding.get_rounding_key(step, index)._asdict().items()
    }


def upcast_tensor(stored: Tensor) -> Tensor:
    """Return `stored` in the compute dtype. It is copied only if it has lower precision."""
    return unpacked(stored).to(get_compute_dtype(stored.dtype))


def cast_like(stored: Tensor, values: Tensor) -> Tensor:
    """Round `values` to the nearest that the storage format of `stored` can represent."""
    values, quantizer = values.to(stored.dtype), get_quantizer(stored)
    return values if quantizer is None else quantize_tensor(values, quantizer)


def to_state_storage(values: Tensor, name: str, bits: int) -> Tensor:
    """Quantize the buffer `name` if `bits` is 8. Vectors are small, and are never quantized."""
    if bits == 8 and name in _STATE_QUANTIZERS and values.ndim >= 2 and values.numel():
        return quantize_tensor(values, _STATE_QUANTIZERS[name])
    return values


def concatenate_tensors(tensors: list[Tensor]) -> Tensor:
    """Concatenate like `torch.cat`, but keep quantized tensors quantized."""
    if type(tensors[0]) is PackedTensor and len(set(map(get_quantizer, tensors))) == 1:
        return PackedTensor.concatenate(cast("Sequence[PackedTensor]", tensors))
    return torch.cat(tensors)


def copy_back(tensors: Sequence[Tensor], concatenated: Tensor, row_counts: list[int]) -> None:
    """Copy the result of `concatenate_tensors` back to its inputs."""
    if type(concatenated) is not PackedTensor:
        foreach_copy(tensors, concatenated.split_with_sizes(row_counts))
        return
    targets = zip(*map(get_inner_tensors, tensors), strict=True)
    for parts, source in zip(targets, concatenated.get_quantized_rows(), strict=True):
        foreach_copy(parts, source.split_with_sizes(row_counts))


def specialize_rule(
    rule: UpdateRule,
    formats: Sequence[StorageFormat],
    scalars: dict[str, Tensor],
    is_first_read_only: bool,
) -> tuple[Callable[..., Any], dict[str, Tensor], tuple[Hashable, ...]]:
    """Return the function, scalars and constants of a kernel that runs `rule` on full blocks."""
    specs = tuple(each.quantizer and _QuantizationSpec(each.quantizer, None) for each in formats)
    rounded_indices = tuple(
        i for i in range(is_first_read_only, len(formats)) if formats[i].is_low_precision
    )
    unused = {
        _get_key_name(field, i)
        for i in range(len(formats))
        if i not in rounded_indices
        for field in HashCoefficients._fields
    }
    used = {name: scalar for name, scalar in scalars.items() if name not in unused}
    return _run_upcast, used, (rule, specs, rounded_indices)


def run_update_rule(
    dispatcher: KernelDispatcher,
    rule: UpdateRule,
    grad: Tensor,
    stored: list[Tensor],
    scalars: dict[str, Tensor],
    is_first_read_only: bool = False,
) -> Any:
    """Call `rule(stored[0], grad, *stored[1:], **scalars)` upcast, and store its changes."""
    formats = [*map(get_format, stored)]
    if not any(each.is_low_precision for each in formats):
        used = {name: value for name, value in scalars.items() if value.dtype != torch.int32}
        return dispatcher.run(_run_in_place, grad, stored, used, rule)
    function, scalars, constants = specialize_rule(rule, formats, scalars, is_first_read_only)
    if not any(each.quantizer for each in formats):
        return dispatcher.run(function, grad, stored, scalars, *constants)
    if layout := _get_common_block_layout(stored):

        def run_block_kernel(grad: Tensor, parts: list[Tensor]) -> Any:
            return dispatcher.run_blockwise(function, grad, parts, scalars, *constants)

        return _run_blockwise(run_block_kernel, grad, stored, *layout, is_first_read_only)

    def run_rule_kernel(
        first: Tensor, grad: Tensor, *others: Tensor, **coefficients: Tensor
    ) -> Any:
        return dispatcher.run(_run_in_place, grad, [first, *others], coefficients, rule)

    parts = [part for tensor in stored for part in get_inner_tensors(tensor)]
    specs = tuple(map(_get_quantization_spec, stored))
    return function(grad, parts, scalars, run_rule_kernel, specs, constants[-1])


def _get_key_name(field: str, operand_index: int) -> str:
    return f"_{field}{operand_index}"


def get_inner_tensors(stored: Tensor) -> tuple[Tensor, ...]:
    """Return the tensors to which a rule's result is written."""
    if not isinstance(stored, PackedTensor):
        return (stored,)
    stored.accumulator.disable()
    return stored.get_quantized_rows()


def _get_quantization_spec(stored: Tensor) -> _QuantizationSpec | None:
    if not isinstance(stored, PackedTensor):
        return None
    fills_bytes = stored.columns * stored.quantizer.element_format.bits % 8 == 0
    return _QuantizationSpec(stored.quantizer, None if fills_bytes else stored.columns)


def _get_common_block_layout(stored: list[Tensor]) -> tuple[int, int] | None:
    """Return the row length and the block size, if all quantized tensors share them."""
    quantized = [tensor for tensor in stored if isinstance(tensor, PackedTensor)]
    (columns, block), *others = {(t.columns, t.quantizer.block) for t in quantized}
    if others or not isinstance(block, int) or block % 4 or not quantized[0].numel():
        return None
    return (columns, block) if all(t.is_contiguous() for t in stored) else None


def _run_blockwise(
    kernel: Callable[[Tensor, list[Tensor]], Any],
    grad: Tensor,
    stored: list[Tensor],
    columns: int,
    block: int,
    is_first_read_only: bool,
) -> Any:
    """Call `kernel` with one row per block. Partial blocks are zero-padded, and stay so."""
    row_count, length = grad.numel() // columns, columns + -columns % block
    block_count = row_count * length // block
    parts = [part for tensor in stored for part in get_inner_tensors(tensor)]
    if length == columns:
        return kernel(
            grad.contiguous().view(block_count, -1), [p.view(block_count, -1) for p in parts]
        )

    def pad_blocks(part: Tensor, width: int) -> Tensor:
        padding = width - part.numel() // row_count
        return F.pad(part.reshape(row_count, -1), (0, padding)).view(block_count, -1)

    def remove_padding(copy: Tensor, like: Tensor) -> Tensor:
        return copy.view(row_count, -1)[:, : like.numel() // row_count]

    widths: list[int] = []
    for quantizer in map(get_quantizer, stored):
        if quantizer:
            widths += [length * quantizer.element_format.bits // 8, length // block]
        else:
            widths.append(length)
    copies = list(map(pad_blocks, parts, widths))
    result = kernel(pad_blocks(grad.contiguous(), length), copies)
    first = len(get_inner_tensors(stored[0])) if is_first_read_only else 0
    for part, copy in zip(parts[first:], copies[first:], strict=True):
        part.view(row_count, -1).copy_(remove_padding(copy, part))
    is_elementwise = isinstance(result, Tensor) and result.ndim > 0
    return remove_padding(result, grad).contiguous() if is_elementwise else result


def _run_in_place(
    grad: Tensor, tensors: list[Tensor], scalars: dict[str, Tensor], rule: UpdateRule
) -> Any:
    (first, *others), coefficients = tensors, dict(scalars)
    if grad.dtype is not first.dtype:
        grad = grad.to(first.dtype)
    if GRAD_SCALE in coefficients:
        grad = grad * coefficients.pop(GRAD_SCALE)
    return rule(first, grad, *others, **coefficients)


def _run_upcast(
    grad: Tensor,
    parts: list[Tensor],
    scalars: dict[str, Tensor],
    rule: UpdateRule,
    specs: tuple[_QuantizationSpec | None, ...],
    rounded_indices: tuple[int, ...],
) -> Any:
    """Upcast, run `rule` and round back. This function is what is compiled into one kernel."""
    grad, coefficients, remaining = upcast_tensor(grad), dict(scalars), iter(parts)
    keys = {
        i: HashCoefficients(
            *(coefficients.pop(_get_key_name(n, i)) for n in HashCoefficients._fields)
        )
        for i in rounded_indices
    }
    stored = [[next(remaining) for _ in range(2 if spec else 1)] for spec in specs]
    values = [_load_operand(*each, grad) for each in zip(stored, specs, strict=True)]
    result = _run_in_place(grad, values, coefficients, rule)
    for i, key in keys.items():
        _store_operand(stored[i], specs[i], values[i], key)
    return result


def _load_operand(parts: list[Tensor], spec: _QuantizationSpec | None, like: Tensor) -> Tensor:
    if spec is None:
        return upcast_tensor(parts[0])
    codes, scales = parts
    return spec.quantizer.dequantize(codes, scales, spec.columns).to(like).view(like.shape)


def _store_operand(
    parts: list[Tensor], spec: _QuantizationSpec | None, values: Tensor, key: HashCoefficients
) -> None:
    if spec is None:
        parts[0].copy_(rounding.round_stochastically(values, parts[0].dtype, key))
        return
    if values.numel() == 0:
        return
    if is_being_compiled_to_cpp(values):  # or the pass for the maxima would repeat the update
        values = force_materialization(values)
    codes, scales = spec.quantizer.quantize(values.reshape(parts[0].shape[0], -1), key)
    if spec.quantizer == _STATE_QUANTIZERS["exp_avg_sq"]:
        codes = codes.clamp(min=1)  # a second moment of 0 would cause a huge update
    parts[0].copy_(codes)
    parts[1].copy_(scales)
