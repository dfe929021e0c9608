"""The private torch APIs that the suite uses, isolated so that an upgrade breaks one file.

The three sections cover operator and allocator observation, compiler statistics, and running a cell
on fake tensors.
"""

import re
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Self
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _create_work_from_future
from torch._dynamo import config as dynamo_config
from torch._dynamo import utils as dynamo_utils
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
    UnsupportedOperatorException,
)
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.distributed.pipelining import PipelineStage
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from nexus._torch import OpOverload, disable_dispatch_modes, iter_inner_tensors

# Operators and the allocator


_GET_DEVICE = torch.ops.prim.device.default


class OperatorObserver(TorchDispatchMode):
    """A dispatch mode that passes each operator on plain tensors to `observe`.

    Compiled code runs eagerly while one is active.
    """

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)
        self._hooks = ExitStack()

    def observe(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def install_hooks(self) -> AbstractContextManager[Any]:
        """Return a context that hooks the events which do not pass through the dispatcher."""
        return nullcontext()

    def __enter__(self) -> Self:
        self._hooks.enter_context(self.install_hooks())
        TorchDispatchMode.__enter__(self)
        return self

    def __exit__(self, *exception: Any) -> None:
        TorchDispatchMode.__exit__(self, *exception)
        self._hooks.close()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _GET_DEVICE:  # over half of the calls on fake tensors, which answer it directly
            return NotImplemented
        # Let a wrapper subclass such as DTensor decompose the call into local operators first.
        if any(hasattr(tensor_type, "__tensor_flatten__") for tensor_type in types):
            return NotImplemented
        return self.observe(func, args, kwargs or {})


def get_operator_name(op: OpOverload) -> str:
    """Return the qualified name of `op`, such as "c10d::allreduce_"."""
    return op._schema.name


def is_in_function_forward() -> bool:
    """Return whether a custom autograd function's `forward` is running, which disables jvp."""
    return not torch._C._is_fwd_grad_enabled()


def get_process_group(arguments: dict[str, Any]) -> dist.ProcessGroup:
    """Return a collective's group, which c10d operators box and functional collectives name."""
    group: Any = arguments.get("process_group", arguments.get("group_name"))
    if isinstance(group, dist.ProcessGroup):
        return group
    return (_resolve_process_group if isinstance(group, str) else dist.ProcessGroup.unbox)(group)


def iter_plain_tensors(tree: Any) -> Iterator[Tensor]:
    """Yield the tensors in `tree`, with each wrapper subclass replaced by its inner tensors."""
    for leaf in tree_leaves(tree):
        if isinstance(leaf, Tensor):
            yield from iter_inner_tensors(leaf)


def run_on_copies(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run the collective `op` synchronously on clones, so that the backend retains no input."""
    originals: dict[Tensor, Tensor] = {}

    def clone_input(tensor: Tensor) -> Tensor:
        copy = tensor.clone()
        originals[copy] = tensor
        return copy

    def resolve_output(value: Any) -> Any:
        if isinstance(value, torch.ScriptObject):
            dist.Work.unbox(value).wait()
            return _create_finished_work(list(iter_plain_tensors(args[0])))
        if isinstance(value, Tensor):
            torch.ops._c10d_functional.wait_tensor(value)
            return originals[value] if value in originals else value.clone()
        return value

    cloned_args, cloned_kwargs = tree_map_only(Tensor, clone_input, (args, kwargs))
    result = tree_map(resolve_output, op(*cloned_args, **cloned_kwargs))
    for copy, tensor in originals.items():
        tensor.copy_(copy)
    return result


def _create_finished_work(tensors: list[Tensor]) -> Any:
    future: Any = torch.futures.Future()
    future.set_result(tensors)  # DDP reads its buckets from the future
    return _create_work_from_future(future).boxed()


@contextmanager
def override_kernels(
    kernels: dict[OpOverload, Callable[..., Any]], dispatch_key: str
) -> Iterator[None]:
    """Replace the kernels of ATen operators for `dispatch_key` within the context."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # torch warns about each override
            for op, kernel in kernels.items():
                library.impl(op, kernel, dispatch_key)
        yield


def has_autocast_kernel(op: OpOverload, backend: str) -> bool:
    return op.has_kernel_for_dispatch_key(getattr(torch._C.DispatchKey, f"Autocast{backend}"))


@contextmanager
def record_allocations() -> Iterator[list[int]]:
    """Yield a list that is filled on exit with the CPU allocator's events, in order.

    Each entry is a size in bytes: positive for an allocation, negative for a deallocation.
    """
    sizes: list[int] = []
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        yield sizes
    events = (e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]")
    sizes += [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]


# The compiler


def forbid_eager_fallback() -> AbstractContextManager[Any]:
    patched: AbstractContextManager[Any] = dynamo_config.patch(fail_on_recompile_limit_hit=True)
    return patched


def use_empty_compiler_cache() -> AbstractContextManager[Any]:
    from torch._inductor.utils import fresh_cache

    return fresh_cache()


def get_compile_seconds() -> float:
    return dynamo_utils.calculate_time_spent()["total_wall_time"]


def get_graph_count() -> int:
    return dynamo_utils.counters["stats"]["unique_graphs"]


def get_graph_breaks() -> list[tuple[str, traceback.FrameSummary]]:
    """Return the reason and the innermost user frame of each graph break."""
    breaks = dynamo_utils.graph_break_reasons
    return [(cause.reason, cause.user_stack[-1]) for cause in breaks if cause.user_stack]


# Fake tensors


class UntraceableError(Exception):
    """The model depends on tensor values, which fake tensors do not have."""


def init_fake_process_group(rank: int, ranks: int) -> None:
    from torch.testing._internal.distributed.fake_pg import FakeStore  # registers the backend

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)


@contextmanager
def use_fake_tensors() -> Iterator[None]:
    """Run on fake tensors, and raise `UntraceableError` for an operator that needs values."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    with _patch_model_construction(mode), _patch_distributed(), mode, _OperatorStubs():
        try:
            yield
        except (DataDependentOutputException, DynamicOutputShapeException) as error:
            raise UntraceableError(f"{error.func} depends on a tensor's values") from error
        except UnsupportedOperatorException as error:
            raise UntraceableError(f"{error.func} has no fake implementation") from error
        except RuntimeError as error:
            if re.search(r"\.numpy\(\)|\.tolist\(\)|data pointer", str(error)):
                raise UntraceableError(str(error).splitlines()[0]) from error
            raise


@contextmanager
def _patch_model_construction(mode: FakeTensorMode) -> Iterator[None]:
    """Make `.to()`, `deepcopy` and truncated-normal initialization work on fake tensors."""
    swap: Any = torch.utils.swap_tensors

    def clear_memo_and_swap(old: Tensor, new: Tensor) -> None:
        mode.fake_tensor_converter.tensor_memo.clear()  # weak references prevent the swap
        swap(old, new)

    with (
        patch("torch.utils.swap_tensors", clear_memo_and_swap),
        patch.object(FakeTensorMode, "__deepcopy__", lambda self, _: self, create=True),
        patch("torch.nn.init._no_grad_trunc_normal_", lambda tensor, *_, **__: tensor),
    ):
        yield


@contextmanager
def _patch_distributed() -> Iterator[None]:
    """Make DeviceMesh, DTensor, DDP, FSDP2 and pipelines work on fake tensors."""
    with (
        # DeviceMesh reads the values of its rank tensor.
        _run_outside_dispatch_modes(DeviceMesh, "__init__"),
        # DTensor infers output shapes on unsharded temporaries, which must not be counted.
        _run_outside_dispatch_modes(ShardingPropagator, "_propagate_tensor_meta_non_cached"),
        # DDP reads parameter shapes and the bucket order from other ranks. Without the rebuild, it
        # reduces the same number of bytes in a single bucket.
        patch("torch.nn.parallel.distributed._verify_param_shape_across_processes"),
        patch.object(dist.Reducer, "_rebuild_buckets", return_value=False),
        patch("torch.distributed.fsdp._fully_shard._fsdp_param._chunk_with_empty", _LazyChunks),
        _patch_pipeline_output_release(),
    ):
        yield


def _patch_pipeline_output_release() -> AbstractContextManager[Any]:
    """Let torch 2.16's pipeline free sent fake outputs, as it frees plain tensors."""
    name, plain_tensor = "_output_slot_is_releasable", torch.empty(0)
    if (is_releasable := getattr(PipelineStage, name, None)) is None:
        return nullcontext()
    return patch.object(PipelineStage, name, lambda stage, _: is_releasable(stage, plain_tensor))


def _run_outside_dispatch_modes(owner: type, name: str) -> AbstractContextManager[Any]:
    """Patch the method `name` of `owner` to run with all dispatch modes disabled."""
    method = getattr(owner, name)

    def call_without_modes(*args: Any, **kwargs: Any) -> Any:
        with disable_dispatch_modes():
            return method(*args, **kwargs)

    return patch.object(owner, name, call_without_modes)


class _LazyChunks:
    """Creates a weight's chunks on demand. FSDP2 makes a view per rank, but reads only two."""

    def __init__(self, tensor: Tensor, count: int, dim: int) -> None:
        self._tensor, self._dim, self._size = tensor, dim, -(-tensor.shape[dim] // count)

    def __getitem__(self, index: int) -> Tensor:
        full_tensor, dim, start = self._tensor, self._dim, index * self._size
        length = min(self._size, full_tensor.shape[dim] - start)
        return full_tensor.narrow(dim, start, length) if length > 0 else full_tensor.new_empty(0)


class _OperatorStubs(OperatorObserver):
    """Stubs the operators that fake tensors cannot run, or run too slowly."""

    def observe(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op is torch.ops.aten._local_scalar_dense.default and args[0].constant is None:
            if not _is_called_by_nexus():
                raise DataDependentOutputException(op)
            return 0.0 if args[0].is_floating_point() else 0  # reads as "no overflow"
        if op is torch.ops.c10d.allreduce_.default:
            return args[0], _create_finished_work(args[0])
        if op is torch.ops.aten._grouped_mm.default and args[0].dtype != torch.bfloat16:
            return _allocate_grouped_result(*args[:3], **kwargs)  # the meta kernel rejects fp32
        # Match by prefix, because torch 2.16 calls chunk_cat_mixed_dtype.
        if get_operator_name(op).startswith(("fsdp::chunk_cat", "fsdp::split_with_sizes_copy")):
            return None  # pure copies, which would be traced once per rank
        return op(*args, **kwargs)


def _allocate_grouped_result(left: Tensor, right: Tensor, offs: Tensor | None = None) -> Tensor:
    shape = left.shape[-2], right.shape[-1]
    if left.ndim != right.ndim:
        return left.new_empty(shape)
    return left.new_empty(len(left if offs is None else offs), *shape)


def _is_called_by_nexus() -> bool:
    """Return whether Nexus made the call. A model or a plug-in might branch on the stub value."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    modules = (f.f_globals.get("__name__", "") for f in frames if f.f_code.co_name != "observe")
    caller = next(name for name in modules if not re.match(r"torch\.|.*\._torch$", name))
    return bool(re.match(r"nexus\.|nexus_bench\.harness\.", caller))
