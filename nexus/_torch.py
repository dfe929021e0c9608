"""The private torch APIs that the library uses, apart from those in `distributed/_torch.py`."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial, reduce
from operator import or_
from typing import Any, Self, TypeVar, cast

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import is_fake, unset_fake_temporarily
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    is_traceable_wrapper_subclass,
)
from torch.utils._pytree import tree_flatten, tree_unflatten

__all__ = [
    "OpOverload",
    "OpOverloadPacket",
    "is_fake",
    "tree_flatten",
    "tree_unflatten",
    "unset_fake_temporarily",
]

Function = TypeVar("Function", bound=Callable[..., Any])


def is_in_dispatch_mode() -> bool:
    """Return whether a `TorchDispatchMode`, such as `FakeTensorMode`, is active."""
    return torch._C._len_torch_dispatch_stack() > 0


def is_in_function_transform() -> bool:
    """Return whether a transform of `torch.func`, such as `vmap`, is active."""
    return torch._C._are_functorch_transforms_active()


def disable_dispatch_modes() -> AbstractContextManager[Any]:
    """Return a context in which tensors are real and no dispatch mode observes them."""
    return cast(AbstractContextManager[Any], _disable_current_modes())


def disable_tracing(function: Function) -> Function:
    """Apply `torch.compiler.disable`, without importing the compiler until the first call."""
    return cast(Function, torch._disable_dynamo(function))


def skip_tracing(function: Function) -> Function:
    """Exclude a hook that only eager code calls from tracing, with no per-call overhead."""
    frames = cast(Any, torch._C._dynamo.eval_frame)
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def is_compiler_disabled() -> bool:
    """Return whether `torch.compile` is disabled by its stance, config or environment variable."""
    from torch._dynamo import config, eval_frame

    disabled = config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1"
    return bool(disabled or eval_frame._stance.stance == "force_eager")


def prefer_oldest_graphs() -> None:
    """Make the compiler try its graphs in creation order, so a repeated call gets the same one."""
    cast(Any, torch._C._dynamo.eval_frame)._set_lru_cache(False)


def get_traceable_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Replace `Tensor.unflatten`, whose `super()` is a graph break in torch 2.11 function modes."""
    return torch.unflatten if function is Tensor.unflatten else function


def trace_side_effects_in_checkpoints() -> None:
    """Let the compiler trace a checkpointed function that sets attributes, and set them once."""
    from torch._dynamo import config

    config.skip_fwd_side_effects_in_bwd_under_checkpoint = True


def compile_for_any_length(
    function: Callable[..., Any], examples: Sequence[Tensor]
) -> Callable[..., Any]:
    """Compile a function of tensors directly with Inductor, using symbolic sizes.

    `torch.compile` checks its guards at each call, which took a fifth of Lion's step. The result
    here checks nothing: arguments must match `examples` in everything but their length, which may
    be 2 to 2^31 - 1.
    """
    from torch import _inductor
    from torch._functorch import config
    from torch.fx.experimental.proxy_tensor import make_fx

    graph = make_fx(function, tracing_mode="symbolic")(*examples)
    inputs = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    options = {
        "cpp.dynamic_threads": True,  # follow torch.set_num_threads
        "compile_threads": 1,  # starting a process pool takes longer than one kernel
    }
    # The autograd cache supports only Dynamo's graphs. Inductor's cache still applies.
    with config.patch(enable_autograd_cache=False):
        return cast(Callable[..., Any], _inductor.compile(graph, inputs, options))


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether a hook is registered to run before or after this optimizer's `step`."""
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def foreach_copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))


def get_overflow_flags(scaler: torch.amp.GradScaler) -> list[Tensor]:
    """Return the result of each overflow check since the last `scaler.update`."""
    states = scaler._per_optimizer_states.values()
    return [flag for state in states for flag in state["found_inf_per_device"].values()]


def has_global_step_hooks() -> bool:
    """Return whether a hook other than this library's checks runs around every optimizer step."""
    hooks = (*_global_optimizer_pre_hooks.values(), *_global_optimizer_post_hooks.values())
    return any(not str(getattr(hook, "__module__", "")).startswith("nexus.") for hook in hooks)


def list_module_tensors(module: torch.nn.Module) -> list[Tensor]:
    """List a module's own parameters and buffers, without the overhead of the public iterators."""
    return [t for t in (*module._parameters.values(), *module._buffers.values()) if t is not None]


def scaled_mm(
    left: Tensor, right: Tensor, scales: tuple[Tensor, Tensor], dtype: torch.dtype, fast: bool
) -> Tensor:
    """Run the FP8 matmul that Inductor can lower. `fast` accumulates in reduced precision."""
    return torch._scaled_mm(left, right, *scales, out_dtype=dtype, use_fast_accum=fast)


def get_grouped_matmul_ops() -> dict[str, OpOverloadPacket]:
    """Return torch's grouped matmul and, once transformers defines them, its fallbacks, by name."""
    ops = {"_grouped_mm": torch.ops.aten._grouped_mm}
    if "transformers.integrations.moe" in sys.modules:
        names = ("grouped_mm_fallback", "grouped_mm_fallback_backward")
        ops |= {name: op for name in names if (op := getattr(torch.ops.transformers, name, None))}
    return ops


@cache
def register_autocast_kernel(
    op: OpOverload, device_type: str, kernel: Callable[..., Tensor]
) -> torch.library.Library:
    """Run `kernel(op, *args, **kwargs)` under autocast, unless torch has a rule of its own."""
    key = f"Autocast{device_type.upper()}"
    library = torch.library.Library(op.namespace, "IMPL")  # the cache keeps it registered
    if not op.has_kernel_for_dispatch_key(getattr(torch._C.DispatchKey, key)):
        library.impl(op, partial(kernel, op), key)
    return library


class OperatorMode(TorchDispatchMode):
    """A dispatch mode that intercepts each operator below autograd, and skips compiled code."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `skip_tracing` does the same without a wrapper around each operator

    def dispatch_operator(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    @skip_tracing
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.dispatch_operator(func, args, kwargs or {})


class WrapperTensor(Tensor):
    """A tensor subclass with metadata only, whose values `__torch_dispatch__` provides."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def create_wrapper(
        cls, size: Sequence[int], stride: Sequence[int], offset: int, **options: Any
    ) -> Self:
        return cls._make_wrapper_subclass(cls, size, stride, offset, **options)

    def share_storage_with(self, view: Tensor) -> None:
        """Mark `view` as a view of this tensor for autograd and the compiler."""
        torch._functionalize_unsafe_set(view, self)


def set_local_tensor(dtensor: Any, shard: Tensor) -> None:
    """Replace a DTensor's local tensor with one of the same shape, as FSDP2 does."""
    dtensor._local_tensor = shard


def get_overload_packet(op: OpOverload) -> OpOverloadPacket | None:
    """Return `aten.mm` for `aten.mm.default`, or None for a higher-order operator."""
    return getattr(op, "_overloadpacket", None)


@cache
def mutates_arguments(op: OpOverload) -> bool:
    # c10d's collectives mutate their arguments, although their schemas do not declare it.
    return isinstance(op, OpOverload) and (op._schema.is_mutable or op.namespace == "c10d")


def get_named_arguments(
    op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
    return {a.name: value for a, value in zip(op._schema.arguments, args, strict=False)} | kwargs


def get_mutated_arguments(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    schema, values = op._schema.arguments, get_named_arguments(op, args, kwargs)
    return [values.get(a.name) for a in schema if a.is_write or op.namespace == "c10d"]


def returns_new_tensors(op: OpOverload) -> bool:
    return isinstance(op, OpOverload) and not (op.is_view or mutates_arguments(op))


def get_saved_tensor_hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None:
    """Return the innermost pack and unpack hooks, which are the only ones that autograd calls."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def get_autograd_sequence_number() -> int:
    """Return this thread's count of autograd nodes, which identifies the saving operator."""
    return torch._C._autograd._get_sequence_nr()


def queue_post_backward_callback(callback: Callable[[], None]) -> None:
    """Run `callback` at the end of the current backward pass, after DDP's own callbacks."""
    engine = torch.autograd.Variable._execution_engine
    engine.queue_callback(lambda: engine.queue_callback(callback))


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fail before any later kernel runs unless `condition` holds. The host does not wait."""
    torch._assert_async(condition, message)


def wait_for_collective(tensor: Tensor) -> Tensor:
    """Order later kernels after the asynchronous collective that writes `tensor`, if any."""
    return cast(Tensor, torch.ops._c10d_functional.wait_tensor(tensor))


def has_python_dispatch(tensor: Tensor) -> bool:
    """Return whether the class of `tensor` defines `__torch_dispatch__`, as `FakeTensor` does."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def compute_max_norms(tensors: Sequence[Tensor]) -> list[Tensor]:
    return list(torch._foreach_norm(list(tensors), torch.inf))


_INTERCEPTING_KEYS = reduce(
    or_,
    (
        torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name))
        for name in ("Python", "PythonTLSSnapshot", "AutocastCPU", "AutocastCUDA", "AutocastXPU")
    ),
)


def call_without_modes(function: Callable[..., None], *args: Any) -> None:
    """Call `function` on plain tensors without autograd, autocast or any torch mode."""
    was_enabled = torch.is_grad_enabled()
    with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(_INTERCEPTING_KEYS):
        torch._C._set_grad_enabled(False)  # `torch.no_grad()` takes ten times as long
        try:
            function(*args)
        finally:
            torch._C._set_grad_enabled(was_enabled)


def get_version_counter(tensor: Tensor) -> int:
    """Return how many times `tensor`, or a view of it, has been mutated in place."""
    try:
        return tensor._version
    except RuntimeError:  # an inference tensor has no counter
        return 0


def view_untracked(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Reshape a temporary tensor into one that autograd does not treat as a view."""
    return cast(Tensor, torch.ops.aten._unsafe_view.default(tensor, shape))


def get_view_base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def iter_inner_tensors(tensor: Tensor) -> Iterator[Tensor]:
    """Yield the plain tensors inside a wrapper subclass such as DTensor, or `tensor` itself."""
    if is_traceable_wrapper_subclass(tensor):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), Tensor):
                yield from iter_inner_tensors(inner)
    else:
        yield tensor
