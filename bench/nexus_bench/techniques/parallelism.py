"""Parallelism strategies. The batch size is global, so all of them train on the same data."""

import math
import pkgutil
from typing import Any, Literal, NamedTuple, Self

from pydantic import PositiveInt, model_validator

from nexus_bench.techniques.component import Component, create_registry


class ParallelDegrees(NamedTuple):
    """The pipeline, context and tensor parallel degrees: ranks that share the same sequences."""

    pp: int = 1
    cp: int = 1
    tp: int = 1


class ParallelismSpec(Component):
    ranks: PositiveInt = 2
    ranks_per_node: PositiveInt | None = None  # for counting cross-node bytes; None is one node

    @model_validator(mode="after")
    def _check_ranks_per_node(self) -> Self:
        if self.ranks_per_node and self.ranks % self.ranks_per_node:
            raise ValueError(
                f"ranks_per_node {self.ranks_per_node} must divide the {self.ranks} ranks"
            )
        return self

    @property
    def degrees(self) -> ParallelDegrees:
        return ParallelDegrees()

    @property
    def data_ranks(self) -> int:
        """The data-parallel degree."""
        return self.ranks // math.prod(self.degrees)

    def get_data_rank(self, rank: int) -> int:
        """Return the data-parallel rank of the global `rank`, as in the library's `Mesh`."""
        return rank // (self.degrees.cp * self.degrees.tp) % self.data_ranks

    def get_recipe_arguments(self) -> dict[str, Any]:
        """Return its arguments for `Recipe`, which are empty if it needs no process group."""
        return {}

    def get_backend(self, on_gpu: bool) -> str:
        """Return the `backend` argument of `init_process_group`."""
        return "nccl" if on_gpu else "gloo"


class SingleProcessSpec(ParallelismSpec):
    """One process."""

    name = "single"
    ranks: PositiveInt = 1

    @classmethod
    def get_option_names(cls) -> set[str]:
        return set()  # `ranks` is always 1

    @model_validator(mode="after")
    def _check_single_rank(self) -> Self:
        if self.ranks > 1:
            raise ValueError("it has one rank. For more ranks, set a `name` such as ddp or fsdp2")
        return self


class DdpSpec(ParallelismSpec):
    """Data parallelism: every rank holds a full replica of the model."""

    name = "ddp"
    target = "nexus.training.distributed:DDPConfig"
    no_sync: bool = True

    def get_recipe_arguments(self) -> dict[str, Any]:
        return {"parallelism": self.load()(), "no_sync": self.no_sync}


class ShardedSpec(ParallelismSpec):
    """A weight-sharding strategy, which can be combined with context and tensor parallelism."""

    cp: PositiveInt = 1
    tp: PositiveInt = 1

    @model_validator(mode="after")
    def _check_degrees(self) -> Self:
        if self.ranks % (self.cp * self.tp):
            raise ValueError(
                f"cp {self.cp} x tp {self.tp} must divide the {self.ranks} total ranks"
            )
        return self

    @property
    def degrees(self) -> ParallelDegrees:
        return ParallelDegrees(cp=self.cp, tp=self.tp)

    def get_recipe_arguments(self) -> dict[str, Any]:
        arguments: dict[str, Any] = {}
        if self.cp > 1:
            arguments |= ContextParallelSpec(ranks=self.cp).get_recipe_arguments()
        if self.tp > 1:
            arguments |= TensorParallelSpec(ranks=self.tp).get_recipe_arguments()
        return arguments


class ContextParallelSpec(ParallelismSpec):
    """Context parallelism: each rank holds a shard of every sequence."""

    name = "cp"

    @property
    def degrees(self) -> ParallelDegrees:
        return ParallelDegrees(cp=self.ranks)

    def get_recipe_arguments(self) -> dict[str, Any]:
        return {"context_parallel": _build_config("ContextParallelConfig", self.ranks)}


class TensorParallelSpec(ParallelismSpec):
    """Tensor parallelism: each rank holds a shard of the attention heads and hidden units."""

    name = "tp"

    @property
    def degrees(self) -> ParallelDegrees:
        return ParallelDegrees(tp=self.ranks)

    def get_recipe_arguments(self) -> dict[str, Any]:
        return {"tensor_parallel": _build_config("TensorParallelConfig", self.ranks)}


class PipelineSpec(ParallelismSpec):
    """Pipeline parallelism: each rank holds consecutive blocks."""

    name = "pp"
    schedule: Literal["1f1b", "gpipe"] = "1f1b"
    micro_batches: PositiveInt | None = None  # per step; by default, 4 per stage

    @property
    def degrees(self) -> ParallelDegrees:
        return ParallelDegrees(pp=self.ranks)

    def get_recipe_arguments(self) -> dict[str, Any]:
        config = _build_config("PipelineConfig", self.ranks, self.schedule, self.micro_batches)
        return {"pipeline": config}


def _build_config(name: str, *arguments: Any) -> Any:
    return pkgutil.resolve_name(f"nexus.training.distributed:{name}")(*arguments)


PARALLELISMS = create_registry(
    SingleProcessSpec, DdpSpec, ContextParallelSpec, TensorParallelSpec, PipelineSpec
)
