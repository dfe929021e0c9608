"""Rejects Hugging Face options that a kind of parallelism would silently train incorrectly."""

from torch import nn

from nexus.training._utils.mesh import CannotSplitError
from nexus.training._utils.router_loss import has_router_loss


def require_no_router_loss(model: nn.Module, technique: str) -> None:
    """Reject a router loss under a `technique` that divides layers or tokens among ranks."""
    if has_router_loss(model):
        raise CannotSplitError(
            f"{technique} cannot train the router loss of {type(model).__name__}, which is "
            "computed from all layers and tokens of a batch. Use DDP or FSDP2, or set "
            "output_router_logits=False in its config to train without that loss."
        )


def require_no_layerdrop(model: nn.Module) -> None:
    """Reject LayerDrop, with which the ranks of FSDP2 would gather shards of different blocks."""
    for module in model.modules():
        for owner in (module, getattr(module, "config", None)):
            if isinstance(layerdrop := getattr(owner, "layerdrop", 0), float) and layerdrop > 0:
                raise CannotSplitError(
                    f"{type(module).__name__} has layerdrop={layerdrop}, so each rank would skip "
                    "different blocks, and FSDP2 needs all ranks to run the same blocks. Set it "
                    "to 0 in the model's config, or use DDP."
                )
