"""DDP, and the operations that a training loop needs on a plain, replicated or sharded model.

Under DDP every rank holds the full model, and gradients are averaged during the backward pass.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from nexus.training._utils.mesh import mesh_of, require_process_group
from nexus.training.distributed.unused_parameters import allow_unused_parameters_in_ddp

_ONE_BYTE_MB = 2**-20  # torch 2.11 rejects a bucket size of 0
_MIN_COMPILED_BUCKET_BYTES = 2**20  # the compiler's DDPOptimizer rejects less


def get_gradient_group(model: nn.Module) -> dist.ProcessGroup | None:
    """Return the process group over which `model` averages gradients, or None if it does not."""
    if (mesh := mesh_of(model)) is not None:
        return mesh.replicas.get_group() if mesh.dp * mesh.cp > 1 else None
    if isinstance(model, DistributedDataParallel):
        group: dist.ProcessGroup = model.process_group
        return group
    if not isinstance(model, FSDPModule):
        return None
    device_mesh = next(p.device_mesh for p in model.parameters() if isinstance(p, DTensor))
    return device_mesh.get_group() if device_mesh.ndim == 1 else dist.group.WORLD


@contextmanager
def disable_gradient_sync(model: nn.Module) -> Iterator[None]:
    """Accumulate gradients locally. The first backward pass after the context reduces them."""
    if isinstance(model, DistributedDataParallel):
        with model.no_sync():
            yield
    elif isinstance(model, FSDPModule):
        model.set_requires_gradient_sync(False)
        try:
            yield
        finally:
            model.set_requires_gradient_sync(True)
    else:
        yield


def reshard_model(model: nn.Module) -> None:
    """Free the weights that a forward pass without a backward pass left unsharded.

    FSDP2 would otherwise reuse those copies, even after the shards have changed.
    """
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


@dataclass(frozen=True)
class DDPConfig:
    """Options of distributed data parallelism.

    Args:
        bucket_mb: The size of a gradient bucket in MiB. None uses torch's default of 25.
    """

    bucket_mb: int | None = None


def wrap_model_ddp(model: nn.Module, config: DDPConfig | None = None) -> DistributedDataParallel:
    """Wrap a model in `DistributedDataParallel`, with support for unused parameters.

    Args:
        model: The model, already on this rank's device.
        config: The DDP options. None uses the defaults.
    """
    require_process_group("wrap_model_ddp")
    config = config or DDPConfig()
    # Gradients that are views of the buckets are stored once instead of twice.
    replicated = DistributedDataParallel(
        model,
        process_group=mesh.replicas.get_group() if (mesh := mesh_of(model)) else None,
        bucket_cap_mb=_ONE_BYTE_MB if config.bucket_mb == 0 else config.bucket_mb,
        gradient_as_bucket_view=True,
    )
    # The reducer has copied its size. The compiler reads this one to split its graph.
    replicated.bucket_bytes_cap = max(replicated.bucket_bytes_cap, _MIN_COMPILED_BUCKET_BYTES)
    allow_unused_parameters_in_ddp(replicated)
    return replicated
