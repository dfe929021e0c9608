"""Hooks the points of a step at which the memory probe takes readings, also in a custom step.

A custom step may zero the gradients first or last, and may step its own optimizer or none. An
optimizer may wrap another one, keep its state in any attribute, or rerun the model through a
closure.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from types import FunctionType, ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from nexus.training import CustomStep, TrainingStep
from nexus.training.distributed.pipeline_parallelism.api import get_pipeline
from nexus.training.loop.optimizer_in_backward import BackwardStepper
from nexus.training.optimizers.base import RuleOptimizer
from nexus_bench.harness.probes.memory_tracker import collect_storages


@contextmanager
def hook_forward_backward(
    step: TrainingStep, on_forward_end: Callable[[], None], on_gradients: Callable[[Any], None]
) -> Iterator[None]:
    """Call `on_forward_end` after each forward pass of `step`.

    In a custom step or a pipeline, the forward pass ends where a backward pass starts, and
    `on_gradients` receives the gradients after that backward pass.
    """

    def wrap_loss(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def wrapper(*args: Any) -> Tensor:
            value = loss(*args)
            on_forward_end()
            return value

        return wrapper

    def wrap_backward(differentiate: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            on_forward_end()
            result = differentiate(*args, **kwargs)
            on_gradients([result, *(p.grad for p in step.model.parameters())])
            return result

        return wrapper

    if isinstance(step, CustomStep) or get_pipeline(step.model):
        backward, grad = wrap_backward(torch.autograd.backward), wrap_backward(torch.autograd.grad)
        with patch.multiple(torch.autograd, backward=backward, grad=grad):
            yield
    else:
        objective = replace(step.objective, loss=wrap_loss(step.objective.loss))
        with patch.object(step, "objective", objective):
            yield


@contextmanager
def hook_optimizer_updates(
    before: Callable[[Optimizer], None], after: Callable[[], None], exclude_closures: bool = False
) -> Iterator[None]:
    """Call `before` and `after` around each update of any optimizer.

    A nested optimizer's step is part of the outer update. With `exclude_closures`, the update
    counts as paused while its closure runs.
    """
    depth = 0

    def wrap_closure(optimizer: Optimizer, closure: Any) -> Any:
        def evaluate() -> Any:
            after()
            loss = closure()
            before(optimizer)
            return loss

        return evaluate if exclude_closures and isinstance(closure, FunctionType) else closure

    def enter(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        nonlocal depth
        depth += 1
        if depth > 1:
            return None
        before(optimizer)
        keywords = {name: wrap_closure(optimizer, value) for name, value in kwargs.items()}
        return tuple(wrap_closure(optimizer, value) for value in args), keywords

    def leave(*_: Any) -> None:
        nonlocal depth
        depth -= 1
        if not depth:
            after()

    def step_parameter_with_hooks(optimizer: RuleOptimizer, *args: Any) -> None:
        enter(optimizer, args, {})
        step_parameter(optimizer, *args)
        leave()

    step_parameter = RuleOptimizer.step_parameter
    with (
        register_optimizer_step_pre_hook(enter),
        register_optimizer_step_post_hook(leave),
        patch.object(RuleOptimizer, "step_parameter", step_parameter_with_hooks),
    ):
        yield


class StaleGradients:
    """The gradients left by the previous step. Freeing them must not offset activation memory."""

    def __init__(self, model: nn.Module) -> None:
        gradient_storages = collect_storages([parameter.grad for parameter in model.parameters()])
        self._sizes = [(weakref.ref(storage), storage.nbytes()) for storage in gradient_storages]

    @property
    def freed_bytes(self) -> int:
        return sum(size for storage, size in self._sizes if storage() is None)


def count_optimizer_state_bytes(optimizers: Iterable[Optimizer], model: nn.Module) -> int:
    """Return the bytes of optimizer state, including tensors that are kept outside `state`."""
    state_tensors = [
        list(optimizer.state.values())
        if type(optimizer).__module__.startswith("nexus.")
        else list(_iter_reachable_tensors(optimizer, {id(model), *map(id, model.modules())}))
        for optimizer in optimizers
    ]
    # Per-rank state that is attached to the model, such as ZeRO++'s error feedback.
    state_tensors += [
        vars(m)["rank_state_dict"]() for m in model.modules() if "rank_state_dict" in vars(m)
    ]
    model_tensors = [*model.buffers(), *((p, p.grad) for p in model.parameters())]
    return sum(
        storage.nbytes()
        for storage in collect_storages(state_tensors) - collect_storages(model_tensors)
    )


def _iter_reachable_tensors(value: Any, seen: set[int]) -> Iterator[Tensor]:
    if id(value) in seen or isinstance(value, type | ModuleType | FunctionType):
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        yield value
        return
    children = value if isinstance(value, list | tuple | set | deque) else ()
    for mapping in (value, getattr(value, "__dict__", None)):
        if isinstance(mapping, dict):
            children = (*children, *mapping.values())
    for child in children:
        yield from _iter_reachable_tensors(child, seen)


@contextmanager
def track_live_gradients(
    stepper: BackwardStepper, callback: Callable[[int], None]
) -> Iterator[None]:
    """Call `callback` with the bytes of all live gradients whenever a gradient is created.

    When `stepper` frees gradients during backward, `.grad` alone undercounts them: a compiled block
    returns all of its gradients at once, and a tied weight's first gradient stays in autograd's
    buffer until its second arrives. So each gradient is tracked from the node that creates it until
    its storage is freed.
    """
    live: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
    backward, update = torch.autograd.backward, stepper.update_parameter

    def record(gradients: Any) -> None:
        live.update(collect_storages(gradients))
        callback(sum(storage.nbytes() for storage in live))

    def record_node_outputs(edges: list[int], outputs: Any, _: Any) -> None:
        record([outputs[edge] for edge in edges])

    def backward_with_hooks(loss: Tensor, *args: Any, **kwargs: Any) -> None:
        with ExitStack() as hooks:
            for node in _collect_graph_nodes(loss):
                if edges := _find_parameter_edges(node):
                    hooks.enter_context(node.register_hook(partial(record_node_outputs, edges)))
            backward(loss, *args, **kwargs)

    def update_with_hook(optimizer: Any, param: Tensor, group: Any) -> None:
        # FSDP2 creates the sharded gradients outside the autograd graph.
        record(
            [
                p.grad
                for param_group in stepper.optimizer.param_groups
                for p in param_group["params"]
            ]
        )
        update(optimizer, param, group)

    with (
        patch.object(torch.autograd, "backward", backward_with_hooks),
        patch.object(stepper, "update_parameter", update_with_hook),
    ):
        yield


def _collect_graph_nodes(loss: Tensor) -> set[Node]:
    nodes: set[Node] = set()
    pending = [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [next_node for next_node, _ in node.next_functions]
    return nodes


def _find_parameter_edges(node: Node) -> list[int]:
    targets = (getattr(next_node, "variable", None) for next_node, _ in node.next_functions)
    return [edge for edge, target in enumerate(targets) if isinstance(target, nn.Parameter)]
