"""Makes a head's `F.linear` return deferred logits, in eager and in compiled models.

The compiler cannot trace deferred logits. So a traced head only leaves a marker in the graph, and
the backend cuts the graph there: the part before it is compiled, and the rest runs operator by
operator on the deferred logits. Dynamo sees an ordinary model, with no graph break.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from nexus.training._utils.outer_layers import find_outer_layers
from nexus.training.losses._deferral import Deferral, describe_unsupported_context
from nexus.training.losses._deferred_logits import DeferredLogits, defer_linear
from nexus.training.losses._torch import is_compiler_running, overrides_operators

Function = Callable[..., Any]

# Below this the logits are no larger than a block's activations, so fusion saves nothing.
MIN_FUSED_CLASSES = 4096
ACTIVE_DEFERRAL = ContextVar[Deferral | None]("deferral", default=None)


def find_fusable_heads(model: nn.Module) -> dict[str, nn.Linear]:
    """Return the linear layers of the head, adapters included, that have enough classes."""
    heads = find_outer_layers(model).heads
    return {
        name: module
        for name, module in model.named_modules()
        if module in heads
        and module is not model
        and isinstance(module, nn.Linear)
        and module.out_features >= MIN_FUSED_CLASSES
    }


def run_deferred(_: nn.Module, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Run a head's `forward` with its `F.linear` deferred. It is a `ForwardWrapper`'s `call`."""
    with _DeferLinear():
        return forward(*args, **kwargs)


class _DeferLinear(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs:
            func = mark_head if torch.compiler.is_compiling() else _defer_linear
        return func(*args, **(kwargs or {}))


def mark_head(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(hidden, weight, bias)


def _defer_linear(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    deferral, operands = ACTIVE_DEFERRAL.get(), [hidden, weight, *([] if bias is None else [bias])]
    if deferral is None or is_compiler_running():
        return F.linear(hidden, weight, bias)
    deferral.refusal = deferral.refusal or describe_unsupported_context()
    if (
        not deferral.can_defer
        or hidden.ndim < 2
        or weight.shape[1:] != hidden.shape[-1:]
        or len(weight) < MIN_FUSED_CLASSES
        or any(map(overrides_operators, operands))
    ):
        return F.linear(hidden, weight, bias)
    return defer_linear(deferral, hidden, weight, bias)


def compile_up_to_head(backend: Function, graph: fx.GraphModule, examples: list[Any]) -> Function:
    """Compile the nodes of `graph` before the head with `backend`, and leave the others eager."""
    nodes = list(graph.graph.nodes)
    start = next((index for index, node in enumerate(nodes) if node.target is mark_head), None)
    tail = [] if start is None else [node for node in nodes[start:] if node.op != "placeholder"]
    sources = dict.fromkeys(source for node in tail for source in node.all_input_nodes)
    results = [node for node in sources if node.op != "placeholder" and node not in tail]
    # Any other result is the state of a context manager, such as autocast, that spans the head.
    values = (node.meta.get("example_value") for node in results)
    if not tail or not all(isinstance(value, Tensor | torch.SymInt) for value in values):
        compiled = backend(graph, examples)
        return lambda *args: compiled(*_materialize(args))

    tail_graph = fx.Graph()
    inputs = [*graph.graph.find_nodes(op="placeholder"), *results]
    copies = {node: tail_graph.placeholder(node.name) for node in inputs}
    for node in tail:
        copies[node] = tail_graph.node_copy(node, copies.__getitem__)
        if node.target is mark_head:
            copies[node].target = _defer_linear
    run_tail = fx.GraphModule(graph, tail_graph).forward
    for node in reversed(tail):
        graph.graph.erase_node(node)
    graph.graph.output(tuple(results))
    graph.recompile()
    run_body = backend(graph, examples)
    return lambda *args: run_tail(*args, *run_body(*_materialize(args)))


def _materialize(args: Sequence[Any]) -> list[Any]:
    """Compute deferred logits that reach a kernel, as when DDP has cut a graph after the head."""
    return [value.clone() if type(value) is DeferredLogits else value for value in args]
