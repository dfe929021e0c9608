"""The private torch APIs that deferred logits use."""

from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor


def is_graph_retained() -> bool:
    """Return whether the running backward pass was called with `retain_graph=True`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def call_without_overrides(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function`, skipping the `__torch_function__` of tensor subclasses."""
    with torch._C.DisableTorchFunctionSubclass():
        return function(*args, **kwargs)


def call_without_dispatch(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function`, skipping the `__torch_dispatch__` of tensor subclasses."""
    with torch._C._DisableTorchDispatch():
        return call_without_overrides(function, *args, **kwargs)


def overrides_operators(tensor: torch.Tensor) -> bool:
    """Return whether `tensor` is of a subclass that may give operators another result."""
    cls: Any = type(tensor)
    return cls not in (torch.Tensor, FakeTensor) and (
        cls.__torch_function__ is not torch._C._disabled_torch_function_impl
        or cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    )


def is_in_forward_ad() -> bool:
    """Return whether a `torch.autograd.forward_ad.dual_level` is open."""
    return torch.autograd.forward_ad._current_level >= 0


def is_compiler_running() -> bool:
    """Return whether `torch.compile` is building a graph, which DDP makes it run on fake inputs."""
    return torch._guards.TracingContext.try_get() is not None


def list_output_hooks(module: torch.nn.Module) -> list[Callable[..., Any]]:
    """Return the hooks that receive the output of `module` or its gradient."""
    tables = module._forward_hooks, module._backward_hooks, module._backward_pre_hooks
    return [hook for table in tables for hook in table.values()]


def compile_with_inductor(mode: str, graph: torch.fx.GraphModule, examples: list[Any]) -> Any:
    """Run the backend that `torch.compile(mode=mode)` uses."""
    return torch._TorchCompileInductorWrapper(mode, None, None)(graph, examples)
