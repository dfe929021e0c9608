"""Captures functions as CUDA graphs, and checks that a replay would repeat them faithfully.

A capture runs the Python code and records its kernels without executing them. A replay launches
those kernels on the same addresses, and runs no Python. Every value that Python computed is
therefore a constant of the graph.
"""

import gc
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage
from torch.cuda import CUDAGraph

from nexus._torch import OperatorMode, OpOverload, tree_flatten
from nexus.training.gradient_methods.storage import get_storages, iter_tensors

_T = TypeVar("_T")
_CONSTANT_TYPES = (bool, int, float)


class CaptureStream:
    """The side stream that CUDA needs for a capture, and for the warm-up that precedes it."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Run on this stream, after the current stream's earlier work and before its later work."""
        current = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
                yield
        finally:
            current.wait_stream(self._stream)

    def capture(
        self, function: Callable[[], _T], share_with: CUDAGraph | None = None
    ) -> tuple[CUDAGraph, _T]:
        """Return the graph of `function`, and its result, which each replay overwrites.

        Args:
            function: The function to capture. Its kernels do not run.
            share_with: A graph whose memory pool to use. A replay of either graph may then
                overwrite the results of the other.
        """
        gc.collect()  # freeing an unreachable graph during the capture would abort it
        graph, pool = CUDAGraph(), share_with.pool() if share_with else None
        # In the default mode, a data loader's thread that pins memory would abort the capture.
        with self.activate(), torch.cuda.graph(graph, pool, self._stream, "thread_local"):
            result = function()
        return graph, result


def build_capture_error(cause: str, remedy: str) -> ValueError:
    """Return the error for a step that a graph cannot repeat."""
    return ValueError(
        f"cuda_graph=True cannot capture this step: {cause}. {remedy}, or set cuda_graph=False."
    )


def require_repeatable(function: Callable[[], object], device: torch.device) -> set[UntypedStorage]:
    """Raise ValueError unless two calls of `function` run the same operators on the same inputs.

    Call it inside a capture that is then discarded, so that no kernel runs.

    Returns:
        The storages that `function` uses and does not allocate. A graph does not keep them alive.
    """
    traces, python_rng_state = (_OperatorTrace(device), _OperatorTrace(device)), random.getstate()
    for trace in traces:
        with torch.compiler.set_stance("force_eager"), trace:  # compiled code hides its constants
            function()
    remedy = "Keep whatever changes between steps in a tensor on the GPU, and update it in place"
    if random.getstate() != python_rng_state:
        raise build_capture_error("it draws from Python's random module", remedy)
    if not traces[1].inputs.isdisjoint(traces[0].allocations):
        raise build_capture_error("it reads a tensor that the previous step allocated", remedy)
    for first, second in zip_longest(traces[0].calls, traces[1].calls, fillvalue="nothing"):
        if first != second:
            raise build_capture_error(
                f"on the same batch it runs {first} once and {second} the next time", remedy
            )
    return traces[1].inputs


class _OperatorTrace(OperatorMode):
    """Lists each operator with its constants, and stops a read, which would abort the capture."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.calls: list[str] = []
        self.inputs: set[UntypedStorage] = set()
        self.allocations = WeakSet[UntypedStorage]()
        self._device_type = device.type

    def dispatch_operator(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        leaves = tree_flatten((args, kwargs))[0]
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        on_host = [tensor for tensor in tensors if tensor.device.type != self._device_type]
        if len(on_host) < len(tensors) and _is_host_read(op, args, kwargs):
            raise build_capture_error(
                f"it reads a tensor on the host in {op}, as `.item()`, `if tensor` and indexing "
                "with a mask do",
                "Compute with tensors of fixed shapes, as torch.where does",
            )
        constants = [leaf for leaf in leaves if isinstance(leaf, _CONSTANT_TYPES)]
        constants += [tensor.item() for tensor in on_host if tensor.is_cpu and _is_scalar(tensor)]
        self.calls.append(f"{op}({', '.join(map(str, constants))})")
        self.inputs.update(s for s in self._list_storages(tensors) if s not in self.allocations)
        result = op(*args, **kwargs)
        self.allocations.update(s for s in self._list_storages(result) if s not in self.inputs)
        return result

    def _list_storages(self, tree: Any) -> list[UntypedStorage]:
        storages = (storage for tensor in iter_tensors(tree) for storage in get_storages(tensor))
        return [storage for storage in storages if storage.device.type == self._device_type]


def _is_host_read(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether the host needs the values of a device tensor to run `op`."""
    if op is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if op is torch.ops.aten._to_copy.default:
        return str(kwargs.get("device")) == "cpu" and not args[0].is_cpu
    if torch.Tag.dynamic_output_shape in op.tags:
        return kwargs.get("output_size") is None  # an argument of `repeat_interleave`
    return torch.Tag.data_dependent_output in op.tags


def _is_scalar(tensor: Tensor) -> bool:
    """Integers are excluded, because attention kernels return their RNG seeds as such tensors."""
    return tensor.ndim == 0 and tensor.is_floating_point()
