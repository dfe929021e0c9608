"""Makes a model's own `save_pretrained` write the weights that evaluation uses.

That method serializes `state_dict()`, which has to stay the exact training state for checkpoints:
quantized tensors that safetensors cannot read, Schedule-Free's gradient point in place of its
average, or one rank's part of the model. PEFT's `merge_and_unload` is overridden too, because the
average can no longer be recovered once the adapters are merged.
"""

from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from nexus.training.mixed_precision.packed import get_quantizer, unpacked


def override_save_pretrained(
    model: nn.Module, optimizer: Optimizer | None = None, *, is_pipeline_stage: bool = False
) -> None:
    """Override the methods of `model` and its submodules that would not use the evaluated weights.

    Args:
        model: The model, after quantization and sharding.
        optimizer: Its optimizer. One with an `eval` method evaluates other weights than it trains.
        is_pipeline_stage: Whether other ranks hold some of the model's layers.
    """
    optimizer = optimizer if hasattr(optimizer, "eval") else None
    for module, override in product(model.modules(), (_SavePretrained, _MergeAndUnload)):
        if not hasattr(type(module), override.name):
            continue
        if isinstance(vars(module).get(override.name), override):
            del vars(module)[override.name]
        is_partial = is_pipeline_stage or any(isinstance(p, DTensor) for p in module.parameters())
        if optimizer or is_partial or any(map(get_quantizer, module.parameters())):
            vars(module)[override.name] = override(module, optimizer, is_partial)


def is_in_eval_mode(optimizer: Optimizer) -> bool:
    """Return whether a Schedule-Free optimizer has put its averaged weights into the model."""
    return any(group.get("train_mode") is False for group in optimizer.param_groups)


class _MethodOverride:
    """An instance attribute that replaces the model's method `name`."""

    name: str

    def __init__(self, model: nn.Module, optimizer: Any, is_partial: bool) -> None:
        self._model, self._optimizer, self._is_partial = model, optimizer, is_partial

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(type(self._model), self.name)(self._model, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        """A pickled or deep-copied model has parameters that the optimizer does not train."""
        return vars(self) | {"_optimizer": None}

    def _load_evaluated_weights(self) -> bool:
        """Put the optimizer into eval mode, and return whether it was in training mode."""
        optimizer = self._optimizer
        must_switch = optimizer is not None and not is_in_eval_mode(optimizer)
        # An optimizer with a process group communicates in `eval`, and rank 0 may be alone here.
        if self._is_partial or (must_switch and getattr(optimizer, "process_group", None)):
            raise RuntimeError(
                f"{self.name} cannot read a model whose weights are distributed over ranks. "
                "Call nexus.training.export_model(step, directory) on every rank."
            )
        if not must_switch:
            return False
        if any(
            module.training and getattr(module, "track_running_stats", False)
            for module in self._model.modules()
        ):
            raise RuntimeError(
                f"{self.name} cannot recompute BatchNorm's running statistics at the averaged "
                "weights. Call it inside step.evaluating(), or call export_model(step, directory)."
            )
        optimizer.eval()
        return True


class _SavePretrained(_MethodOverride):
    """Supplies the `state_dict` argument, unless the caller does."""

    name = "save_pretrained"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("state_dict") is None:
            has_switched = self._load_evaluated_weights()
            try:
                kwargs["state_dict"] = copy_plain_weights(self._model.state_dict(keep_vars=True))
            finally:
                if has_switched:
                    self._optimizer.train()
        return super().__call__(*args, **kwargs)


class _MergeAndUnload(_MethodOverride):
    """Merges the averaged adapters. Training ends there, so the optimizer stays in eval mode."""

    name = "merge_and_unload"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._optimizer is not None:
            self._load_evaluated_weights()
        return super().__call__(*args, **kwargs)


@torch.no_grad()
def copy_plain_weights(state: dict[str, Any]) -> dict[str, Any]:
    """Dequantize a `keep_vars=True` state dict to the host. Tied weights stay one tensor."""
    tensors = dict.fromkeys(value for value in state.values() if isinstance(value, Tensor))
    copies = {id(t): unpacked(t.detach()).to("cpu", copy=True) for t in tensors}
    return {name: copies.get(id(value), value) for name, value in state.items()}
