"""`torch.compile`, applied in place so that parameter names and hooks are unchanged.

One graph for the whole model allows the most fusion. One graph per block makes the compile time
independent of depth, and leaves the collectives of a sharded model between the graphs.

On a GPU, `reduce-overhead` and `max-autotune` replay CUDA graphs, and each replay overwrites the
outputs of the previous one. Those would be the next block's input, so per-block compilation does
not use CUDA graphs.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, Self, get_args

import torch
from torch import nn

from nexus._torch import prefer_oldest_graphs
from nexus.compatibility import require_compatible
from nexus.training._utils.forward_wrapper import list_forward_wrappers, wrap_forward
from nexus.training._utils.module_tree import find_blocks
from nexus.training.gradient_methods.recompute.api import is_checkpointed
from nexus.training.gradient_methods.storage import copy_saved_numpy_tensors
from nexus.training.losses._head_interception import (
    compile_up_to_head,
    find_fusable_heads,
    mark_head,
)
from nexus.training.losses._torch import compile_with_inductor

Function = Callable[..., Any]
CompileMode = Literal["default", "reduce-overhead", "max-autotune"]


@dataclass(frozen=True)
class CompileConfig:
    """How to compile a model's forward pass.

    Args:
        mode: The `torch.compile` mode: "default", "reduce-overhead" or "max-autotune".
        per_block: Whether to compile each block separately. None does so for a sharded or
            model-parallel model, and compiles any other model as one graph.
    """

    mode: CompileMode = "default"
    per_block: bool | None = None

    def __post_init__(self) -> None:
        if self.mode not in get_args(CompileMode):
            raise ValueError(
                f"compile mode {self.mode!r} is unknown; choose from {get_args(CompileMode)}"
            )

    def apply(self, model: nn.Module, sharded: bool = False, is_recomputed: bool = False) -> None:
        """Compile a model in place.

        Args:
            model: The model to compile.
            sharded: Whether the model is sharded or model-parallel, which `per_block=None` follows.
            is_recomputed: Whether activation checkpointing will wrap the compiled blocks.
        """
        per_block = sharded if self.per_block is None else self.per_block
        # Skip the blocks of other pipeline stages, which have no parameters. Tracing them would
        # make the compiler permanently skip the code that they share with the local blocks.
        all_blocks = dict.fromkeys(find_blocks(model) if per_block else ())
        blocks = [block for block in all_blocks if [*block.parameters()]]
        if self.per_block and not blocks:
            raise ValueError(
                "per_block=True needs a ModuleList or Sequential of blocks, and "
                f"{type(model).__name__} has none. Set per_block=None."
            )
        require_compatible(
            cuda_graphs=self.mode == "reduce-overhead", per_block_compile=bool(blocks)
        )
        mode = "max-autotune-no-cudagraphs" if blocks and self.mode != "default" else self.mode
        if not blocks and self.mode != "default":
            model.register_forward_pre_hook(_clone_accumulated_gradients)
        compiled_forwards: dict[Hashable, Function] = {}
        heads = find_fusable_heads(model).values()
        for module in blocks or [model]:
            has_head = not set(module.modules()).isdisjoint(heads)
            key = type(module), has_head, *(parameter.shape for parameter in module.parameters())
            if key not in compiled_forwards:
                compiled_forwards[key] = _CompiledForward(
                    mode, is_recomputed, is_checkpointed(model), has_head
                )
            # `Module.compile` would skip torch's built-in modules, such as `Sequential`.
            wrap_forward(module, compiled_forwards[key])

    def apply_for_recomputation(self, model: nn.Module) -> None:
        """Compile each block, for activation checkpointing that is applied afterwards.

        Args:
            model: The model to compile in place.
        """
        if self.per_block is False:
            raise ValueError(
                "CompileConfig(per_block=False) is incompatible with checkpointing under "
                "segment_length != 1 or context parallelism. Set per_block=None."
            )
        replace(self, per_block=True).apply(model, is_recomputed=True)


def is_compiled(model: nn.Module) -> bool:
    """Return whether a `CompileConfig` has been applied to `model`."""
    wrappers = (wrapper for module in model.modules() for wrapper in list_forward_wrappers(module))
    return any(isinstance(wrapper.call, _CompiledForward) for wrapper in wrappers)


def compile_function(function: Function) -> Function:
    """Compile `function` without CUDA graphs, and with a recompile limit of its own."""
    return partial(_compile_caller(mode="default"), function)


def _compile_caller(**options: Any) -> Function:
    def call(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    # torch allows each code object only 8 compilations, so each caller gets its own.
    call.__code__ = call.__code__.replace()
    return torch.compile(call, **options)


def _clone_accumulated_gradients(model: nn.Module, _: Any) -> None:
    """Copy existing gradients out of CUDA graph memory, which the next replay overwrites."""
    for parameter in model.parameters():
        if (grad := parameter.grad) is not None and grad.is_cuda and "is_cloned" not in vars(grad):
            parameter.grad = grad.clone()
            vars(parameter.grad)["is_cloned"] = True


class _CompiledForward:
    """Runs a `forward` under `torch.compile`. An unpickled one compiles at its first call."""

    def __init__(
        self, mode: str, is_recomputed: bool, has_checkpoints: bool, has_head: bool = False
    ) -> None:
        if has_head:
            torch.compiler.allow_in_graph(mark_head)
            inductor = partial(compile_with_inductor, mode)
            self._compiled = _compile_caller(backend=partial(compile_up_to_head, inductor))
        else:
            self._compiled = _compile_caller(mode=mode)
        self._options = mode, is_recomputed, has_checkpoints, has_head
        self._has_checkpoints = has_checkpoints
        if is_recomputed:
            prefer_oldest_graphs()  # or recomputation could get a newer graph, for other shapes

    def __call__(self, module: nn.Module, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
        if not self._has_checkpoints or torch.compiler.is_compiling():
            return self._compiled(forward, *args, **kwargs)
        with copy_saved_numpy_tensors(module):
            return self._compiled(forward, *args, **kwargs)

    def __deepcopy__(self, memo: object) -> Self:
        return self  # it holds no weights, so copies share its graphs

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._options
