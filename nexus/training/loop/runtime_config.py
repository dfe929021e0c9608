"""Runtime options that change the speed and memory of a step, but not its result."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.attention import SDPBackend, sdpa_kernel

from nexus.training.loop.fused_loss import configure_fused_loss

_SDPA_BACKENDS = {"flash": SDPBackend.FLASH_ATTENTION, "math": SDPBackend.MATH}


@dataclass(frozen=True)
class Switches:
    """Runtime options of a `TrainingStep`.

    Args:
        attention: Restricts `scaled_dot_product_attention` to the `flash` or the `math` kernel.
            With `auto`, torch selects one.
        set_to_none: Whether `zero_grad` frees the gradients. If False, they are zeroed in place.
        inference_mode: Whether to evaluate under `torch.inference_mode` instead of `torch.no_grad`.
        fused_loss: Whether a large linear head is computed together with the cross-entropy or the
            distillation loss, in chunks of tokens. If False, the model computes all its logits.
    """

    attention: Literal["auto", "flash", "math"] = "auto"
    set_to_none: bool = True
    inference_mode: bool = False
    fused_loss: bool = True

    def __post_init__(self) -> None:
        if self.attention not in (choices := ["auto", *_SDPA_BACKENDS]):
            raise ValueError(f"attention {self.attention!r} is unknown; choose from {choices}")

    def prepare_model(self, model: nn.Module) -> None:
        """Apply `fused_loss`, and allocate FSDP2's all-gather buffers before inference mode can.

        FSDP2 reuses the buffers of its first all-gather, and training cannot use inference tensors.

        Args:
            model: The model, after parallelism has been applied.
        """
        configure_fused_loss(model, self.fused_loss)
        for module in model.modules() if self.inference_mode else ():
            if isinstance(module, FSDPModule):
                module.unshard()
                module.reshard()

    def select_attention_kernel(self) -> AbstractContextManager[Any]:
        """Return a context that restricts the attention kernel.

        It must also cover the backward pass, where activation checkpointing recomputes attention.
        """
        if self.attention == "auto":
            return nullcontext()
        return sdpa_kernel(_SDPA_BACKENDS[self.attention])

    def disable_gradients(self) -> AbstractContextManager[Any]:
        """Return the `no_grad` or `inference_mode` context for evaluation."""
        return torch.inference_mode() if self.inference_mode else torch.no_grad()
