"""Finds a model's repeated layers, which are the units of sharding, checkpointing and compiling."""

from collections import Counter
from collections.abc import Iterator

from torch import nn


def find_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Return the members of the outermost module lists, where models keep their repeated layers.

    A member that is itself a stack, such as an encoder between an embedding and a head, is replaced
    by its own blocks. In a model without lists, the blocks are the sibling modules that have the
    same structure.
    """
    return iter(
        list(_expand_stacks(list(_find_list_members(module))))
        or list(_find_repeated_siblings(module))
    )


def _find_list_members(module: nn.Module) -> Iterator[nn.Module]:
    # Pipeline stages keep layers in a ModuleDict with numeric keys, which preserves their names.
    is_numbered = isinstance(module, nn.ModuleDict) and all(map(str.isdigit, module))
    is_list = is_numbered or isinstance(module, nn.ModuleList | nn.Sequential)
    for child in module.children():
        if is_list and _has_forward(child):
            yield child
        else:
            yield from _find_list_members(child)


def _expand_stacks(blocks: list[nn.Module]) -> Iterator[nn.Module]:
    repeated = _select_repeated(blocks)
    for block in blocks:
        if block not in repeated and _select_repeated(inner := list(_find_list_members(block))):
            yield from _expand_stacks(inner)
        else:
            yield block


def _find_repeated_siblings(module: nn.Module) -> Iterator[nn.Module]:
    repeated = _select_repeated(list(filter(_has_forward, module.children())))
    for child in module.children():
        yield from [child] if child in repeated else _find_repeated_siblings(child)


def _select_repeated(blocks: list[nn.Module]) -> set[nn.Module]:
    """Return the blocks that have submodules and the same structure as another block."""
    signatures = [tuple(map(type, block.modules())) for block in blocks]
    counts, pairs = Counter(signatures), zip(blocks, signatures, strict=True)
    return {block for block, signature in pairs if counts[signature] > 1 and len(signature) > 1}


def _has_forward(module: nn.Module) -> bool:
    """Return False for a container without `forward`, whose hooks would never run."""
    return getattr(module.forward, "__func__", None) is not nn.Module.forward
