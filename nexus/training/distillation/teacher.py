"""A frozen teacher model, with its own precision and parallelism.

`Teacher` is not an `nn.Module`, so it cannot end up in the student's optimizer, wrapper or
checkpoint. It runs under `no_grad` and not `inference_mode`, because inference tensors cannot be
saved for backward, which a loss needs when it divides them by a learned temperature.
"""

import hashlib
from collections.abc import Mapping
from operator import itemgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from nexus._torch import tree_flatten, tree_unflatten
from nexus.training._utils.kv_cache import disable_kv_cache
from nexus.training._utils.mesh import require_process_group
from nexus.training._utils.process_group import is_true_on_any_rank
from nexus.training.distributed import DDPConfig, FSDP2Config, wrap_model_fsdp2
from nexus.training.distributed.data_parallel import reshard_model
from nexus.training.loop.objective import compute_logits
from nexus.training.mixed_precision import PrecisionConfig


class Teacher:
    """Freezes a model in place. Call it with inputs on any device to get its logits.

    The model runs in eval mode, without gradients or a key-value cache. All ranks must call a
    sharded teacher together.

    Args:
        model: A module that returns logits, or an object with `.logits`.
        precision: The precision to store and run the model in: fp32 (the default), bf16 or fp16.
        parallelism: `DDPConfig` replicates the model on each rank, and `FSDP2Config` shards it.
            Leave it None for a model that you have already parallelized.
        device: The device to move the model to. The default is its current one.
        classes: The student's vocabulary size, if the two models pad their vocabularies
            differently. The logits are truncated to it, or padded with -inf.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        precision: PrecisionConfig | None = None,
        parallelism: DDPConfig | FSDP2Config | None = None,
        device: torch.device | str | None = None,
        classes: int | None = None,
    ) -> None:
        if classes is not None and classes < 2:
            raise ValueError(f"classes must be at least 2, or None, not {classes}")
        self.classes = classes
        self.model = model.eval().requires_grad_(False)
        self.precision = precision or PrecisionConfig()
        disable_kv_cache(model, allow_generation=False)
        device = torch.device(device or next(model.parameters()).device)
        if self.precision.name not in ("fp32", "bf16", "fp16"):
            raise ValueError(
                f"a teacher runs in fp32, bf16 or fp16, not {self.precision.name}. "
                "For another format, convert the model before you pass it."
            )
        if self.precision.name != "fp32":
            _downcast_parameters(model, self.precision.dtype)
        if parallelism is not None:
            require_process_group("a Teacher with a parallelism")
        if isinstance(parallelism, FSDP2Config):
            wrap_model_fsdp2(model, parallelism)
        elif next(model.parameters()).device != device:
            model.to(device)  # with no gradients to average, a replica needs no wrapper
        self.device = next(model.parameters()).device
        self.is_sharded = any(isinstance(p, DTensor) for p in model.parameters())
        self.is_distributed = self.is_sharded or parallelism is not None

    def __call__(self, inputs: Any) -> Tensor:
        # A tokenizer's output is a mapping that pytree would treat as a leaf.
        leaves, structure = tree_flatten(dict(inputs) if isinstance(inputs, Mapping) else inputs)
        moved = [x.to(self.device) if isinstance(x, Tensor) else x for x in leaves]
        with torch.no_grad(), self.precision.autocast(self.device):
            logits = compute_logits(self.model, tree_unflatten(moved, structure))
        if self.is_sharded:
            reshard_model(self.model)  # no backward pass will free the root's weights
        padding = (self.classes or logits.shape[-1]) - logits.shape[-1]
        if padding > 0:
            return F.pad(logits, (0, padding), value=-torch.inf)
        return logits[..., : self.classes]

    def fingerprint(self) -> str:
        """Hash the precision, weights and buffers, independently of sharding.

        It reads every tensor. Call it on every rank if the teacher is sharded.
        """
        digest = hashlib.sha256(f"{self.precision.name} {self.classes}".encode())
        named = (*self.model.named_parameters(), *self.model.named_buffers())
        for name, tensor in sorted(named, key=itemgetter(0)):
            full_tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            digest.update(f"{name} {full_tensor.dtype} {tuple(full_tensor.shape)}".encode())
            digest.update(copy_to_bytes(full_tensor))
        return digest.hexdigest()[:32]

    def is_needed_on_any_rank(self, is_needed: bool) -> bool:
        """Return whether this rank must call the teacher, because it or a peer needs the logits.

        Args:
            is_needed: Whether this rank needs the logits. If the teacher is sharded, a rank that
                does not still takes part in the all-gathers.
        """
        return is_true_on_any_rank(is_needed, self.device) if self.is_sharded else is_needed


def copy_to_bytes(tensor: Tensor) -> bytearray:
    """Return a row-major copy of the data of `tensor`."""
    buffer = bytearray(tensor.nbytes)
    if buffer:
        torch.frombuffer(buffer, dtype=tensor.dtype).view(tensor.shape).copy_(tensor.detach())
    return buffer


def _downcast_parameters(model: nn.Module, dtype: torch.dtype) -> None:
    """Cast the frozen weights to `dtype`. Buffers such as rotary frequencies keep theirs."""
    for module in model.modules():
        if hasattr(module, "running_mean"):
            module.to(dtype)  # BatchNorm needs its statistics in the dtype of its weights
        for parameter in module.parameters(recurse=False):
            if parameter.is_floating_point():
                parameter.data = parameter.data.to(dtype)
