"""Finds the embeddings and the output head, which techniques handle unlike the hidden layers.

PEFT replaces a layer with a wrapper that holds the layer and its adapters, or a trainable copy. The
search gives each module the path that it has in the unwrapped model. An adapter then belongs to the
layer that it adapts, and is never mistaken for the model's last layer.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

from nexus.training._utils.module_tree import find_blocks

# The child that holds the wrapped module: in PEFT's adapter layers, `modules_to_save` and trainable
# tokens, and in torch.compile.
_WRAPPED_CHILDREN = ("base_layer", "original_module", "token_adapter", "_orig_mod")
_HEAD_NAMES = ("head", "classifier")

ModulePath = tuple[str, ...]


class OuterLayers(NamedTuple):
    """Each set holds the layers, their wrappers, and all modules inside either."""

    embeddings: set[nn.Module]
    heads: set[nn.Module]
    is_head_declared: bool  # False if `heads` is only the last linear layer


def find_outer_layers(model: nn.Module) -> OuterLayers:
    """Find the embeddings and the heads, through PEFT, DDP and `torch.compile` wrappers.

    A head is what a `get_output_embeddings()` method returns, or a linear layer that shares an
    embedding's weight. Without such a method, so is a linear layer outside the repeated blocks
    whose name ends in "head" or "classifier". Failing all that, it is the last linear layer.
    """
    visited = list(_walk_modules(model, (), is_adapter=False))
    paths = {module: path for path, module, is_adapter in visited if not is_adapter}
    embeddings = [m for m in paths if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    linears = [module for module in paths if isinstance(module, nn.Linear)]

    heads = [head for module in paths if (head := _get_declared_head(module)) in paths]
    if not heads:
        repeated = {module for block in _find_layer_blocks(model, linears) for module in block}
        heads = [
            m for m in linears if m not in repeated and ".".join(paths[m]).endswith(_HEAD_NAMES)
        ]
    tables = {table for embedding in embeddings for table in embedding.parameters()}
    heads += [linear for linear in linears if not tables.isdisjoint(linear.parameters())]

    def include_wrappers(layers: Sequence[nn.Module]) -> set[nn.Module]:
        roots = {paths[layer] for layer in layers}
        return {inner for path, outer, _ in visited if path in roots for inner in outer.modules()}

    return OuterLayers(
        include_wrappers(embeddings), include_wrappers(heads or linears[-1:]), bool(heads)
    )


def get_base_layer(module: nn.Module) -> nn.Module:
    """Return the layer inside a PEFT or `torch.compile` wrapper, or else `module` itself."""
    for name, child in module.named_children():
        if name in _WRAPPED_CHILDREN:
            return get_base_layer(child)
    return module


def _get_declared_head(module: Any) -> Any:
    try:
        return module.get_output_embeddings()
    except AttributeError:  # there is no such method, or the head was removed from a backbone
        return None


def _walk_modules(
    module: nn.Module, path: ModulePath, is_adapter: bool
) -> Iterator[tuple[ModulePath, nn.Module, bool]]:
    """Yield each module with its unwrapped path, and whether a wrapper added it."""
    yield path, module, is_adapter
    is_wrapper = get_base_layer(module) is not module
    for name, child in module.named_children():
        if name in _WRAPPED_CHILDREN:
            yield from _walk_modules(child, path, is_adapter)
        elif name == "modules_to_save":
            for trainable_copy in child.children():
                yield from _walk_modules(trainable_copy, path, is_adapter)
        else:
            yield from _walk_modules(child, (*path, name), is_adapter or is_wrapper)


def _find_layer_blocks(model: nn.Module, linears: list[nn.Linear]) -> list[set[nn.Module]]:
    """Return the modules of each block that has several linear layers, as a transformer's do."""
    known = set(linears)
    blocks = (block for block in find_blocks(model) if get_base_layer(block) not in known)
    return [inside for block in blocks if len((inside := set(block.modules())) & known) > 1]
