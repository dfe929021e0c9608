"""Batch normalization for a model whose parameters are all stored in 16 bits."""

from torch import Tensor, nn


def upcast_batch_norms(model: nn.Module) -> None:
    """Upcast each norm's parameters per call, as the CPU kernel needs its statistics' dtype."""
    for module in model.modules():
        if isinstance(getattr(module, "running_mean", None), Tensor):
            module.register_forward_pre_hook(_add_upcast_parameters)
            module.register_forward_hook(_remove_upcast_parameters, always_call=True)


def _add_upcast_parameters(norm: nn.Module, _: object) -> None:
    dtype = norm.get_buffer("running_mean").dtype
    for name, parameter in norm.named_parameters(recurse=False):
        if parameter.dtype != dtype:
            vars(norm)[name] = parameter.to(dtype)


def _remove_upcast_parameters(norm: nn.Module, *_: object) -> None:
    for name, _parameter in norm.named_parameters(recurse=False):
        vars(norm).pop(name, None)
