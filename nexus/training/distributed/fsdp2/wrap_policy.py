"""Divides a model into FSDP2 units, each of which all-gathers its weights together."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from torch import nn
from torch.distributed.tensor import DTensor

from nexus.training._utils.module_tree import find_blocks


@dataclass(frozen=True)
class ParamRef:
    """A parameter's location. FSDP2 alternates the shard and the unsharded weight there."""

    module: nn.Module
    name: str
    shard_size: int  # in elements, padded to be equal on all ranks

    @property
    def parameter(self) -> nn.Parameter:
        return self.module.get_parameter(self.name)


@dataclass(frozen=True)
class FSDPUnit:
    """A module that is passed to `fully_shard`, and the modules whose parameters it manages."""

    module: nn.Module
    members: list[nn.Module]  # children before parents, excluding nested units
    is_block: bool

    def list_params(self, rank_count: int) -> list[ParamRef]:
        """Return the parameters in the order of FSDP2's buffers. Call it before sharding."""
        refs: dict[nn.Parameter, ParamRef] = {}
        for member in self.members:
            for name, parameter in member.named_parameters(recurse=False):
                local_tensor = parameter.to_local() if isinstance(parameter, DTensor) else parameter
                size = math.ceil(len(local_tensor) / rank_count) * local_tensor.shape[1:].numel()
                refs.setdefault(parameter, ParamRef(member, name, size))
        return list(refs.values())


def find_units(model: nn.Module) -> list[FSDPUnit]:
    """Return the units, innermost first. The last is the root, with the remaining parameters."""
    blocks = _select_untied(model, find_blocks(model))
    other_dtype_layers = [
        layer
        for outer in (*blocks, model)
        for layer in _find_other_dtype_layers(outer, set(blocks))
    ]
    units = [*_select_untied(model, other_dtype_layers), *blocks, model]
    return [
        FSDPUnit(module, list(dict.fromkeys(_iter_members(module, set(units)))), module in blocks)
        for module in units
    ]


def _find_other_dtype_layers(outer: nn.Module, blocks: Collection[nn.Module]) -> list[nn.Module]:
    """Find layers such as an fp32 norm in a bf16 block, because a unit trains in one dtype."""
    members = dict.fromkeys(_iter_members(outer, blocks))
    trainable = [(m, p) for m in members for p in m.parameters(recurse=False) if p.requires_grad]
    main_dtype = max(trainable, key=lambda pair: pair[1].numel())[1].dtype if trainable else None
    return list({m: None for m, p in trainable if p.dtype != main_dtype and m is not outer})


def _iter_members(module: nn.Module, units: Collection[nn.Module]) -> Iterator[nn.Module]:
    for child in module.children():
        if child not in units:
            yield from _iter_members(child, units)
    yield module


def _select_untied(model: nn.Module, blocks: Iterable[nn.Module]) -> list[nn.Module]:
    """Return the blocks that share no weight with other modules. The rest stay in the root."""

    def count_uses(module: nn.Module) -> Counter[int]:
        return Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))

    total_uses = count_uses(model)
    return [
        block
        for block in blocks
        if (block_uses := count_uses(block))
        and all(total_uses[p] == n for p, n in block_uses.items())
    ]
