"""Keeps a language model's residual stream in bf16 under bf16 autocast.

Autocast leaves an embedding's output in fp32, and each residual addition and norm then stays in
fp32 too. That doubles their memory traffic, and each projection casts and saves its own copy of its
input. Casting the outputs of the embeddings and the norms gives the dtypes of a model with bf16
weights, while the weights and their gradients stay in fp32.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nexus.training._utils.forward_wrapper import list_forward_wrappers, wrap_forward
from nexus.training._utils.module_tree import find_blocks
from nexus.training._utils.outer_layers import find_outer_layers

_NORM_SUFFIXES = ("RMSNorm", "LayerNorm")
_BF16_READY_PACKAGES = ("torch", "transformers", "peft", "nexus")  # written for bf16 weights too


def downcast_residual_stream(model: nn.Module) -> None:
    """Modify `model` in place if it is a dense language model whose code supports a bf16 stream.

    Other code may depend on the stream being in fp32. `torch.arange(length, dtype=x.dtype)` would
    round positions above 256 without an error, and `index_add_` in a mixture of experts rejects
    mixed dtypes.
    """
    if not (_supports_bf16_stream(model) and _is_dense(model)):
        return
    norms = [module for module in model.modules() if _is_norm(module)]
    in_blocks = {module for block in find_blocks(model) for module in block.modules()}
    embeddings, _, has_head = find_outer_layers(model)
    if not (embeddings and has_head and in_blocks.intersection(norms)):
        return
    if any(wrapper.call is _run_norm for wrapper in list_forward_wrappers(norms[0])):
        return
    for module in model.modules():
        if isinstance(module, nn.Embedding) and module not in in_blocks:
            wrap_forward(module, _run_embedding)
    for norm in norms:
        wrap_forward(norm, _run_norm)


def _is_norm(module: nn.Module) -> bool:
    return type(module).__name__.endswith(_NORM_SUFFIXES) and not any(module.children())


def _supports_bf16_stream(model: nn.Module) -> bool:
    packages = {type(module).__module__.partition(".")[0] for module in model.modules()}
    is_declared = any(getattr(m, "supports_bf16_residual", False) for m in model.modules())
    return is_declared or packages.issubset(_BF16_READY_PACKAGES)


def _is_dense(model: nn.Module) -> bool:
    """Return whether `model` has no experts, and only linear, embedding and norm parameters."""
    standard = {
        parameter
        for module in model.modules()
        if isinstance(module, nn.Linear | nn.Embedding)
        or type(module).__name__.endswith("Conv1D")
        or _is_norm(module)
        for parameter in module.parameters()
    }
    has_experts = any("expert" in name for name, _ in model.named_modules())
    return standard.issuperset(model.parameters()) and not has_experts


def _is_bf16_autocast(tensor: Tensor) -> bool:
    device = tensor.device.type
    is_enabled = device != "meta" and torch.is_autocast_enabled(device)
    return is_enabled and torch.get_autocast_dtype(device) == torch.bfloat16


def _run_embedding(_: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    output = forward(*args, **kwargs)
    # Like autocast, leave fp64 unchanged.
    is_eligible = isinstance(output, Tensor) and output.dtype != torch.float64
    return output.bfloat16() if is_eligible and _is_bf16_autocast(output) else output


def _run_norm(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    x = args[0] if len(args) == 1 and not kwargs else None
    if not (isinstance(x, Tensor) and x.dtype == torch.bfloat16 and _is_bf16_autocast(x)):
        return forward(*args, **kwargs)
    if type(module) is not nn.RMSNorm and type(module) is not nn.LayerNorm:
        # The compiler fuses the cast of an fp32 result, so only eager code needs bf16 weights.
        output = forward(x) if torch.compiler.is_compiling() else _run_in_bf16(module, forward, x)
        return output.bfloat16() if isinstance(output, Tensor) else output
    # torch's fused kernels take bf16 operands and compute in fp32. Autocast would copy `x` to fp32.
    weight = None if module.weight is None else module.weight.bfloat16()
    with torch.autocast(x.device.type, enabled=False):
        if isinstance(module, nn.RMSNorm):
            eps = torch.finfo(torch.float32).eps if module.eps is None else module.eps
            return F.rms_norm(x, list(module.normalized_shape), weight, eps)
        bias = None if module.bias is None else module.bias.bfloat16()
        return F.layer_norm(x, module.normalized_shape, weight, bias, module.eps)


def _run_in_bf16(module: nn.Module, forward: Callable[..., Any], x: Tensor) -> Any:
    """Call `forward` while instance attributes shadow the parameters with their bf16 casts."""
    attributes = vars(module)
    names = [name for name, _ in module.named_parameters()]
    previous = {name: attributes[name] for name in names if name in attributes}  # local shards
    attributes.update({name: getattr(module, name).bfloat16() for name in names})
    try:
        return forward(x)
    finally:
        for name in names:
            del attributes[name]
        attributes.update(previous)
