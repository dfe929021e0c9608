"""Updates any number of parameters in place with one kernel launch, through tables of addresses.

Autograd allocates new gradients in every step, and a user may replace any tensor. So every step
reads all addresses again, and uploads only the tables that changed.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from nexus.kernels.triton.codegen import BLOCK_SIZE
from nexus.kernels.triton.multi_tensor import Operand, build_size_table
from nexus.training._utils import dtensor
from nexus.training.mixed_precision.packed import PackedTensor, get_quantizer
from nexus.training.optimizers import _state_storage as storage
from nexus.training.optimizers._buckets import ParamBucket, ParamState, RuleCall, build_buckets
from nexus.training.optimizers._step_context import StepContext, Uploader

_WEIGHT = ""  # the weights' key among the buffer names
_get_dtype = attrgetter("dtype")

# The storage of one operand, and its address in each parameter.
Column = tuple[Operand, list[int]]


class TableBucket(ParamBucket):
    """Parameters with the same `_get_storage_key`, of any shapes."""

    def __init__(self, states: dict[Tensor, ParamState], names: Sequence[str]) -> None:
        super().__init__(states, ())
        stored = {name: self._get_local_tensors(name) for name in (_WEIGHT, *names)}
        self._columns = {name: _build_columns(tensors) for name, tensors in stored.items()}
        self._formats = {name: storage.get_format(tensors[0]) for name, tensors in stored.items()}
        self._fingerprint = self._compute_fingerprint()
        has_scales = any(len(columns) > 1 for columns in self._columns.values())
        weights = stored[_WEIGHT]
        self._strides = [weight.stride() for weight in weights]
        self._flat_sizes = build_size_table([(1, weight.numel()) for weight in weights])
        self._row_sizes = self._flat_sizes
        if has_scales:
            self._row_sizes = build_size_table([(len(w), w.shape[1:].numel()) for w in weights])
        self._tables: dict[Hashable, tuple[Uploader, list[int], Tensor]] = {}

    def has_valid_views(self) -> bool:
        return self._compute_fingerprint() == self._fingerprint

    def run_rule(
        self,
        context: StepContext,
        call: RuleCall,
        source: Tensor | None = None,
        output: Tensor | None = None,
    ) -> list[Any]:
        sources = self.get_local_grads() if source is None else source.split(self._row_counts)
        sources = self._match_weight_layout(sources)
        columns = {"source": [_build_column(sources)]}
        formats = [self._formats[name] for name in (_WEIGHT, *call.names)]
        if output is None:
            columns[_WEIGHT] = self._columns[_WEIGHT]
        else:
            columns["output"] = [_build_column(output.split(self._row_counts))]
            formats[0] = storage.get_format(output)
        columns |= {name: self._columns[name] for name in call.names}
        operands = tuple(operand for each in columns.values() for operand, _ in each)

        device = sources[0].device
        function, scalars, constants = storage.specialize_rule(
            call.rule, formats, call.scalars, call.is_first_read_only
        )
        kernel = context.dispatcher.build_multi_tensor_kernel(
            function, constants, device, operands, scalars
        )
        if kernel is None:
            return self._run_separately(context, call, source, output)
        has_scales = any(operand.is_per_block for operand in operands)
        tile_count, sizes = self._row_sizes if has_scales else self._flat_sizes
        tables = [
            self._get_table((name, index), addresses, context.uploader, device)
            for name, each in columns.items()
            for index, (_, addresses) in enumerate(each)
        ]
        sums = kernel.launch(
            tile_count,
            self._get_table(has_scales, sizes, context.uploader, device),
            tables,
            [*scalars.values()],
        )
        if output is None and not call.is_first_read_only:
            torch.autograd.graph.increment_version(self.params)
        return [sums]

    def _run_separately(
        self, context: StepContext, call: RuleCall, source: Tensor | None, output: Tensor | None
    ) -> list[Any]:
        """Finish the step in which compilation failed. The next step builds other buckets."""
        pairs = zip(self.params, self.states, strict=True)
        buckets = [ParamBucket({param: state}, ()) for param, state in pairs]
        return self._run_in_parts(buckets, context, call, source, output)

    def _get_table(
        self, key: Hashable, values: list[int], uploader: Uploader, device: torch.device
    ) -> Tensor:
        if self._tables.get(key, ())[:2] != (uploader, values):
            self._tables[key] = uploader, values, uploader.upload_table(values, device)
        return self._tables[key][2]

    def _get_local_tensors(self, name: str) -> list[Tensor]:
        if name == _WEIGHT:
            return self._get_local_weights()
        buffers = [state[name] for state in self.states]
        return [*map(dtensor.get_local_tensor, buffers)] if self._is_sharded else buffers

    def _compute_fingerprint(self) -> list[object]:
        fingerprint: list[object] = [*map(Tensor.stride, self._get_local_weights())]
        for name, stored in self._formats.items():
            tensors = self._get_local_tensors(name)
            if stored.quantizer:
                parts = ("codes", "scales")  # a plain replacement has neither
                tensors = [getattr(tensor, part, tensor) for tensor in tensors for part in parts]
            fingerprint += [[*map(Tensor.data_ptr, tensors)], [*map(_get_dtype, tensors)]]
        return fingerprint

    def _match_weight_layout(self, sources: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return plain tensors with one dtype and the weights' strides. Copy only if needed."""
        dtypes, types = set(map(_get_dtype, sources)), set(map(type, sources))
        if (
            len(dtypes) == 1
            and types == {Tensor}
            and [*map(Tensor.stride, sources)] == self._strides
        ):
            return sources
        dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        return [*map(partial(_copy_to_layout, dtype=dtype), sources, self._strides)]


def _copy_to_layout(source: Tensor, strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    axes = zip(source.shape, source.stride(), strides, strict=True)
    if type(source) is Tensor and all(size == 1 or old == new for size, old, new in axes):
        return source.to(dtype)
    copy = torch.empty_strided(source.shape, strides, dtype=dtype, device=source.device)
    return copy.copy_(source)


def build_table_buckets(
    states: dict[Tensor, ParamState], names: Sequence[str]
) -> Iterator[ParamBucket]:
    """Partition parameters by storage. Those that a table cannot describe get ordinary buckets."""
    members: dict[Hashable, dict[Tensor, ParamState]] = defaultdict(dict)
    for param, state in states.items():
        tensors = [param, *(state[name] for name in names)]
        members[_get_storage_key([*map(dtensor.get_local_tensor, tensors)])][param] = state
    yield from build_buckets(members.pop(None, {}), names)
    for each in members.values():
        yield TableBucket(each, names)


def _get_storage_key(tensors: list[Tensor]) -> Hashable:
    """Return the formats of a weight and its buffers, or None if a kernel cannot address them."""
    weight, quantizers = tensors[0], [*filter(None, map(get_quantizer, tensors))]
    memory_order = sorted(range(weight.ndim), key=weight.stride, reverse=True)
    is_addressable = all(
        type(tensor) in (Tensor, nn.Parameter, PackedTensor)
        and tensor.dtype in (torch.float32, torch.bfloat16, torch.float16)
        and (tensor.device, tensor.shape) == (weight.device, weight.shape)
        and (tensor if quantizers else tensor.permute(memory_order)).is_contiguous()
        for tensor in tensors
    )
    has_byte_codes = all(q.block == BLOCK_SIZE and q.element_format.bits == 8 for q in quantizers)
    if quantizers and weight.is_cuda and torch.cuda.get_device_capability(weight.device) < (8, 9):
        return None  # Triton converts E4M3 only with the hardware's instructions
    return tuple(map(storage.get_format, tensors)) if is_addressable and has_byte_codes else None


def _build_columns(tensors: list[Tensor]) -> list[Column]:
    """Return one column for plain tensors, or two for the codes and scales of quantized ones."""
    parts = zip(*map(storage.get_inner_tensors, tensors), strict=True)
    return [_build_column(part, is_per_block=index == 1) for index, part in enumerate(parts)]


def _build_column(tensors: Sequence[Tensor], is_per_block: bool = False) -> Column:
    return Operand(tensors[0].dtype, is_per_block), [*map(Tensor.data_ptr, tensors)]
