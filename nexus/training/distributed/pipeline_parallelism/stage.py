"""Partitions a language model into pipeline stages without changing its code or parameter names.

Every stage runs the model's own `forward` on the same tokens, so each computes its positions and
masks locally. The modules of other stages have no parameters and are bypassed: the last block of
the previous stage returns the received hidden state, and the first block of the next stage ends the
pass. Any other value from another stage is NaN, so the equivalence check detects a model that
depends on one.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, cast

import torch
from torch import Tensor, nn

from nexus.training._utils.forward_wrapper import wrap_forward
from nexus.training._utils.mesh import CannotSplitError
from nexus.training._utils.module_tree import find_blocks
from nexus.training._utils.outer_layers import get_base_layer
from nexus.training.distributed.equivalence_check import (
    ModelSimulator,
    list_output_tensors,
    outputs_match,
)


class StageExit(Exception):  # noqa: N818 (control flow, not an error)
    """Ends a forward pass with the hidden state for the next stage."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


class StagePartition:
    """The modules of one stage. The first has the embeddings, and the last the output layers."""

    def __init__(self, model: nn.Module, index: int, stage_count: int) -> None:
        self.model, self.is_first, self.is_last = model, index == 0, index == stage_count - 1
        self.received: Tensor | None = None  # flattened, and possibly padded
        input_modules, blocks, output_modules = _partition_modules(model)
        if len(blocks) < stage_count:
            raise CannotSplitError(
                f"{stage_count} pipeline stages need as many blocks, and {type(model).__name__} "
                f"has {len(blocks)}"
            )
        # Round up, so that the stage with the head never has more blocks than another.
        start, end = (-(-len(blocks) * boundary // stage_count) for boundary in (index, index + 1))
        self._earlier_blocks, self._later_blocks = blocks[:start], blocks[end:]
        self._input_modules, self._output_modules = input_modules, output_modules
        self.embedding = next(
            m for m in map(get_base_layer, input_modules) if isinstance(m, nn.Embedding)
        )
        self.local_modules = [
            *(input_modules if self.is_first else ()),
            *blocks[start:end],
            *(output_modules if self.is_last else ()),
        ]
        self._root_parameters = _find_root_parameters(model, blocks)
        self.nonlocal_modules = [
            module
            for module in (*input_modules, *blocks, *output_modules)
            if module not in self.local_modules
        ]

    def get_local_parameters(self) -> set[nn.Parameter]:
        root_parameters = [
            getattr(module, name) for module, name in self._root_parameters if self.is_first
        ]
        return {
            *root_parameters,
            *(parameter for module in self.local_modules for parameter in module.parameters()),
        }

    def bypass_nonlocal_modules(self, stack: ExitStack) -> None:
        for module in self.nonlocal_modules:
            is_embedding = isinstance(get_base_layer(module), nn.Embedding)
            bypass = _return_nan_embedding if is_embedding else _return_input
            stack.callback(wrap_forward(module, bypass).remove)
        if self._earlier_blocks:
            stack.enter_context(
                self._earlier_blocks[-1].register_forward_hook(self._inject_received)
            )
        if self._later_blocks:
            stack.enter_context(self._later_blocks[0].register_forward_pre_hook(_exit_before_block))
            # Return normally through wrappers of `forward`, such as a checkpointing policy's.
            stack.callback(wrap_forward(self.model, _run_until_exit).remove)
            stack.enter_context(self.model.register_forward_hook(_exit_after_forward))

    def remove_nonlocal_parameters(
        self, device: str
    ) -> list[tuple[nn.Module, str, nn.Module, str]]:
        """Free other stages' tensors. Return (owner, name, tied module, alias) per tied weight."""
        local_parameters = self.get_local_parameters()
        owners = {
            tensor: (module, name) for module, name, tensor in _list_parameters(self._input_modules)
        }
        ties = [
            (*owners[p], module, name)
            for module, name, p in _list_parameters(self._output_modules)
            if p in owners
        ]
        # Only the first stage has a tied weight as a parameter, under both its names.
        locations = [
            (m, name)
            for m, name, p in _list_parameters(self.nonlocal_modules)
            if p not in local_parameters or p in owners
        ]
        tied_locations = [(module, name) for _, _, module, name in ties]
        locations = [location for location in locations if location not in tied_locations]
        for module, name in locations + ([] if self.is_first else tied_locations):
            weight = getattr(module, name)
            delattr(module, name)
            placeholder = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
            setattr(module, name, placeholder.requires_grad_(weight.requires_grad))
        for module, name in () if self.is_first else self._root_parameters:
            weight = getattr(module, name)
            delattr(module, name)
            setattr(module, name, _create_nan_tensor(weight.shape, weight.dtype, device))
        for module in (inner for outer in self.nonlocal_modules for inner in outer.modules()):
            for name, _ in list(module.named_buffers(recurse=False)):
                setattr(module, name, None)
        return ties

    def _inject_received(self, _: nn.Module, args: Any, placeholder: Tensor) -> Tensor:
        if self.received is None:
            raise RuntimeError("this model is one stage of a pipeline: run it through TrainingStep")
        return self.received[: placeholder.numel()].view(placeholder.shape)


def simulate_pipeline(stage_count: int, simulator: ModelSimulator) -> None:
    model, hidden = simulator.model, None
    expected = list_output_tensors(simulator.run_forward(simulator.tokens))
    for index in range(stage_count):
        stage = StagePartition(model, index, stage_count)
        stage.received = hidden
        local_parameters = stage.get_local_parameters()
        nan_weights = {
            name: _create_nan_tensor(p.shape, torch.float32, simulator.tokens.device)
            for name, p in model.named_parameters()
            if p not in local_parameters
        }
        with ExitStack() as stack:
            stage.bypass_nonlocal_modules(stack)
            try:
                output = simulator.run_forward(simulator.tokens, nan_weights)
            except StageExit as stage_exit:
                hidden = output = stage_exit.hidden.flatten()
    if not outputs_match(list_output_tensors(output), expected):
        raise CannotSplitError(
            "its stages do not reproduce its output. Each block must take the hidden state as its "
            "first argument and return only the next one, and its modules must be declared in "
            "execution order"
        )


def _partition_modules(
    model: nn.Module,
) -> tuple[list[nn.Module], list[nn.Module], list[nn.Module]]:
    """Return the modules with parameters before the blocks, the blocks, and those after them."""
    blocks = list(find_blocks(model))
    input_modules: list[nn.Module] = []
    output_modules: list[nn.Module] = []
    visited_blocks: list[nn.Module] = []

    def visit(module: nn.Module) -> None:
        if module in blocks:
            visited_blocks.append(module)
        elif any(inner in blocks for inner in module.modules()):
            for child in module.children():
                visit(child)
        elif any(True for _ in module.parameters()):
            (output_modules if visited_blocks else input_modules).append(module)

    visit(model)
    if not blocks or not any(isinstance(get_base_layer(m), nn.Embedding) for m in input_modules):
        raise CannotSplitError(
            "a pipeline needs an nn.Embedding and then a ModuleList of blocks, which "
            f"{type(model).__name__} does not declare"
        )
    block_parameters = [parameter for block in blocks for parameter in block.parameters()]
    outer_parameters = {
        parameter for module in input_modules + output_modules for parameter in module.parameters()
    }
    parameters = [*outer_parameters, *block_parameters]
    if len(set(parameters)) < len(parameters):
        raise CannotSplitError("a pipeline cannot split a model whose blocks share their weights")
    return input_modules, blocks, output_modules


def _find_root_parameters(model: nn.Module, blocks: list[nn.Module]) -> list[tuple[nn.Module, str]]:
    """Find the direct parameters of the blocks' ancestors, such as learned position embeddings."""
    ancestors = (
        m for m in model.modules() if m not in blocks and not set(m.modules()).isdisjoint(blocks)
    )
    return [(m, name) for m in ancestors for name, _ in m.named_parameters(recurse=False)]


def _list_parameters(modules: list[nn.Module]) -> list[tuple[nn.Module, str, nn.Parameter]]:
    return [
        (module, name, parameter)
        for outer in modules
        for module in outer.modules()
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
    ]


def _return_nan_embedding(
    module: nn.Module, _: object, tokens: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    embedding = cast(nn.Embedding, get_base_layer(module))
    return _create_nan_tensor(
        (*tokens.shape, embedding.embedding_dim), embedding.weight.dtype, tokens.device
    )


def _create_nan_tensor(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str
) -> Tensor:
    return torch.full((), torch.nan, dtype=dtype, device=device).expand(shape)


def _return_input(_: nn.Module, __: object, hidden: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    return hidden


def _exit_before_block(_: nn.Module, args: Any) -> None:
    raise StageExit(args[0])


def _run_until_exit(_: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        forward(*args, **kwargs)
    except StageExit as stage_exit:
        return stage_exit.hidden
    raise RuntimeError("the model skipped the first block of the next pipeline stage")


def _exit_after_forward(_: nn.Module, args: Any, hidden: Tensor) -> None:
    raise StageExit(hidden)
