"""Data loader options. They affect throughput, never the content of a batch."""

from pydantic import Field, PositiveInt

from nexus_bench.techniques.component import Component, create_registry


class LoaderSpec(Component):
    """Loads each batch on demand, or prefetches batches with torch's DataLoader."""

    name = "loader"
    workers: int = Field(0, ge=0, le=256)  # worker processes per rank
    persistent_workers: bool = True  # workers stay alive between epochs
    prefetch: PositiveInt = 2  # batches that each worker prefetches
    pin_memory: bool = True
    non_blocking: bool = True


LOADERS = create_registry(LoaderSpec)
