"""The load-balancing loss of a mixture of experts, by the convention of transformers.

A model with `output_router_logits=True` returns it as `aux_loss`, and adds it to its own loss only
when it is given labels. A loss that is computed from the logits has to add it too.
"""

from typing import Any

import torch
from torch import Tensor, nn

_COEFFICIENT_NAMES = ("router_aux_loss_coef", "aux_loss_coef")


def get_router_loss_coefficient(model: nn.Module) -> float:
    """Return the weight of `aux_loss` in the model's own loss, or 0 if it has none."""
    for module in model.modules():
        for owner in (module, _get_text_config(module)):
            for name in _COEFFICIENT_NAMES:
                if hasattr(owner, name):
                    return float(getattr(owner, name))
    return 0.0


def has_router_loss(model: nn.Module) -> bool:
    """Return whether the config of `model` turns the load-balancing loss on."""
    configs = map(_get_text_config, model.modules())
    return any(getattr(config, "output_router_logits", False) for config in configs)


def add_router_loss(loss: Tensor, model: nn.Module, aux_loss: Tensor | None) -> Tensor:
    """Add the weighted `aux_loss` to `loss`, except in evaluation (without gradients)."""
    if not (isinstance(aux_loss, Tensor) and torch.is_grad_enabled()):
        return loss
    return loss + get_router_loss_coefficient(model) * aux_loss.to(loss.device)


def _get_text_config(module: nn.Module) -> Any:
    config = getattr(module, "config", None)
    return getattr(config, "text_config", None) or config
