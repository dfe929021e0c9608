"""One rank's rows of a replicated parameter, partitioned as FSDP2 would partition them."""

import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from nexus.training._utils.weight_layouts import get_weight_layout, set_weight_layout
from nexus.training.optimizers._state_storage import get_compute_dtype


class ParamShard:
    """The local shard of `param`. The optimizer updates `master`, which has at least 32 bits."""

    def __init__(self, param: Tensor, mesh: DeviceMesh) -> None:
        self.param, self._mesh = param, mesh
        self._shape = param.shape or torch.Size([1])
        self._row_count = math.ceil(self._shape[0] / mesh.size())
        self.size = self._row_count * self._shape[1:].numel()  # padded to be equal on all ranks
        values = self.slice_local_rows(param.detach()).to(get_compute_dtype(param.dtype))
        values = values.clone(memory_format=torch.contiguous_format)
        self.master = nn.Parameter(self.to_dtensor(values), param.requires_grad)
        set_weight_layout(self.master, get_weight_layout(param))
        self.values = values  # the master's local tensor
        self.residual: DTensor | None = None  # the part of the updates not yet in the model
        self.reduced_grad: Tensor | None = None  # the accumulated gradient, during backward

    def slice_local_rows(self, full_tensor: Tensor) -> Tensor:
        start = self._mesh.get_local_rank() * self._row_count
        rows = full_tensor if full_tensor.ndim else full_tensor[None]
        return rows[start : start + self._row_count]

    def to_dtensor(self, rows: Tensor) -> DTensor:
        stride = torch.empty(self._shape, device="meta").stride()
        return DTensor.from_local(rows, self._mesh, [Shard(0)], shape=self._shape, stride=stride)

    def split_by_rank(self, full_tensor: Tensor) -> Tensor:
        rank_count = self._mesh.size()
        return flatten_and_pad(full_tensor, rank_count * self.size).view(rank_count, self.size)

    def merge_ranks(self, by_rank: Tensor) -> Tensor:
        return by_rank.flatten()[: self.param.numel()].view(self.param.shape)

    def _remove_padding(self, flat: Tensor) -> Tensor:
        return flat[: self.values.numel()].view(self.values.shape)

    def to_gradient(self, flat: Tensor) -> Tensor:
        rows = self._remove_padding(flat).to(self.param.dtype, copy=True)
        if self.param.ndim:
            return self.to_dtensor(rows)
        # A scalar has no rows to divide, so every rank gets its gradient.
        dist.all_reduce(total := rows.sum(), group=self._mesh.get_group())
        return DTensor.from_local(total, self._mesh)

    def load_from_model(self) -> None:
        """Reset the master from the model, so that weights loaded since the last step apply."""
        self.values.copy_(self.slice_local_rows(self.param))
        if self.residual is not None:
            self.values += self.residual.to_local()

    def compute_residual(self) -> Tensor:
        """Return the master's rows minus the model's."""
        return self.values - self.slice_local_rows(self.param)

    def get_master_gradient(self) -> Tensor | None:
        if not isinstance(grad := self.param.grad, DTensor):
            return None
        rows = grad.to_local() if self.param.ndim else self.slice_local_rows(grad.to_local())
        return self.to_dtensor(rows.to(self.values.dtype))


def flatten_and_pad(tensor: Tensor, size: int) -> Tensor:
    flat = tensor.flatten()
    return F.pad(flat, (0, size - len(flat))) if len(flat) < size else flat
