"""Activation checkpointing policies: what the backward pass recomputes instead of storing."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from nexus_bench.techniques.component import Component, create_registry


class CheckpointingSpec(Component):
    target = "nexus.training:SelectiveCheckpointConfig"
    label_includes_setting = True

    def build(self) -> Any:
        return self.load()(self.name, **self.get_options())


class NoCheckpointingSpec(CheckpointingSpec):
    """Keep every activation."""

    name = "none"

    def build(self) -> Any:
        return None


class AllBlocksSpec(CheckpointingSpec):
    """Keep only the input of each block, or of each segment of blocks."""

    name = "all"
    segment_length: PositiveInt | Literal["sqrt"] = 1


class AlternateBlocksSpec(CheckpointingSpec):
    """Recompute one block in `every`."""

    name = "alternate"
    every: PositiveInt = 2


class HeavyOpsSpec(CheckpointingSpec):
    """Minimize memory while recomputing at most `max_recompute` of the forward pass."""

    name = "heavy_ops"
    max_recompute: Annotated[float, Field(ge=0, le=1)] = 0.4


class AutoCheckpointingSpec(CheckpointingSpec):
    """Minimize recomputation while keeping at most `budget` of the activation memory."""

    name = "auto"
    budget: Annotated[float, Field(gt=0, le=1)] = 0.5


CHECKPOINTING = create_registry(
    NoCheckpointingSpec, AllBlocksSpec, AlternateBlocksSpec, HeavyOpsSpec, AutoCheckpointingSpec
)
