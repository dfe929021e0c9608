"""Finds the modules that tensor parallelism shards, and checks that their outputs sum correctly."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from nexus.training._utils.mesh import CannotSplitError, Mesh, require_degree
from nexus.training._utils.outer_layers import find_outer_layers
from nexus.training._utils.rng import get_default_generator
from nexus.training.distributed.equivalence_check import (
    ModelSimulator,
    check_equivalence,
    list_output_tensors,
    outputs_match,
)

_COLUMN_PARALLEL_NAMES = (
    *("query", "key", "value", "gate", "up"),
    *("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"),
    *("wq", "wk", "wv", "w1", "w3"),
)
_ROW_PARALLEL_NAMES = ("out", "down", "o_proj", "down_proj", "wo", "w2")


@dataclass(frozen=True)
class TensorParallelConfig:
    """Options of tensor parallelism. Every module with a child named in `rows` is sharded.

    Args:
        degree: The number of ranks that divide each layer.
        columns: The names of the column-parallel linear layers, which are sharded by output.
        rows: The names of the row-parallel linear layers, which are sharded by input and end their
            module.
    """

    degree: int
    columns: tuple[str, ...] = _COLUMN_PARALLEL_NAMES
    rows: tuple[str, ...] = _ROW_PARALLEL_NAMES

    def __post_init__(self) -> None:
        require_degree("the tensor-parallel degree", self.degree)


@dataclass
class TensorParallelRegion:
    """A module whose output is the sum of the outputs that the ranks compute from their shards."""

    name: str
    module: nn.Module
    columns: list[str]
    row: str
    uses_rng: bool = False  # whether it drew random numbers in the equivalence check

    @property
    def shard_dims(self) -> dict[str, int]:
        """The dimension along which each parameter is sharded, by its name within the module."""
        by_output = {f"{name}.{part}": 0 for name in self.columns for part in ("weight", "bias")}
        return by_output | {f"{self.row}.weight": 1}

    @property
    def row_layer(self) -> nn.Module:
        return self.module.get_submodule(self.row)


def find_checked_regions(
    model: nn.Module, mesh: Mesh, config: TensorParallelConfig
) -> list[TensorParallelRegion]:
    if config.degree != mesh.tp:
        raise ValueError(
            f"TensorParallelConfig has degree={config.degree}, but the mesh has tp={mesh.tp}"
        )
    regions = list(_find_regions(model, config))
    if not regions:
        raise CannotSplitError(
            f"tensor parallelism found nothing to split in {type(model).__name__}: no module has a "
            f"child named one of {', '.join(config.rows)}. Name its linear layers with "
            "TensorParallelConfig(columns=..., rows=...)."
        )
    simulate = partial(_simulate_tensor_parallel, regions, mesh.tp)
    check_equivalence(model, mesh.device_type, "tensor parallelism", simulate)
    return regions


def _find_regions(model: nn.Module, config: TensorParallelConfig) -> Iterator[TensorParallelRegion]:
    heads = find_outer_layers(model).heads
    for path, module in model.named_modules():
        children = dict(module.named_children())
        rows = [name for name in children if name in config.rows]
        columns = [name for name in children if name in config.columns]
        is_head = module is model or all(children[name] in heads for name in rows)
        if not rows or (is_head and not columns):  # a head may be called `out`
            continue
        all_linear = all(isinstance(children[name], nn.Linear) for name in rows + columns)
        if len(rows) > 1 or not columns or not all_linear:
            raise CannotSplitError(
                f"tensor parallelism cannot split {path}, which has {', '.join(children)}: "
                "it needs one nn.Linear named in `rows`, and some in `columns` that are not fused"
            )
        head_size = getattr(module, "head_dim", None) or getattr(module, "head_width", None)
        for name in columns if head_size else ():
            if (count := children[name].out_features // head_size) % config.degree:
                raise CannotSplitError(
                    f"tensor parallelism: {config.degree} ranks do not divide the {count} heads "
                    f"of {path}.{name}. Choose a degree that does."
                )
        yield TensorParallelRegion(path, module, columns, rows[0])


def _simulate_tensor_parallel(
    regions: list[TensorParallelRegion], rank_count: int, simulator: ModelSimulator
) -> None:
    calls: dict[nn.Module, Any] = {}

    def record(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        weights = dict(module.named_parameters())
        calls[module] = args, kwargs, weights, list_output_tensors(output)[0].clone()

    # Disable the key-value cache, which would hold all heads while each rank has only some.
    has_kv_cache = hasattr(getattr(simulator.model, "config", None), "use_cache")
    with ExitStack() as stack:
        for region in regions:
            stack.enter_context(region.module.register_forward_hook(record, with_kwargs=True))
        simulator.run_forward(
            simulator.tokens, None, **({"use_cache": False} if has_kv_cache else {})
        )
    for region in regions:
        if region.module not in calls:
            raise CannotSplitError(f"{region.name} was not called")
        args, kwargs, weights, expected = calls[region.module]
        buffers = {
            n: simulator.state[f"{region.name}.{n}"] for n, _ in region.module.named_buffers()
        }
        partial_outputs = []
        for rank in range(rank_count):
            state = buffers | _shard_weights(region, weights, rank, rank_count)
            output = functional_call(region.module, state, args, kwargs)
            partial_outputs.append(list_output_tensors(output)[0])
        if not outputs_match([torch.stack(partial_outputs).sum(0)], [expected]):
            raise CannotSplitError(
                f"the partial outputs of {region.name} do not add up to its output. It must derive "
                "its head count from the sizes of its projections, process heads and hidden units "
                "independently, and end with its row-parallel projection"
            )
        run = partial(functional_call, region.module, buffers | weights, args, kwargs)
        region.uses_rng = _consumes_rng(region.module, run, simulator.tokens.device)


def _consumes_rng(module: nn.Module, run: Callable[[], object], device: torch.device) -> bool:
    generator = get_default_generator(device)
    before = generator.get_state()
    module.train()
    try:
        run()
        return not torch.equal(generator.get_state(), before)
    finally:
        module.eval()
        generator.set_state(before)


def _shard_weights(
    region: TensorParallelRegion, weights: dict[str, Tensor], rank: int, rank_count: int
) -> dict[str, Tensor]:
    shards = {}
    for name, weight in weights.items():
        if (dim := region.shard_dims.get(name)) is not None:
            weight = weight.chunk(rank_count, dim)[rank]
        elif region.module.get_submodule(name.rpartition(".")[0]) is region.row_layer:
            weight = weight / rank_count
        shards[name] = weight
    return shards
