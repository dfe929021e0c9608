"""Converts a model's linear layers to low precision, and reports which were skipped and why.

Each layer's class is changed in place, which preserves its hooks, weight tying, references to it
and state-dict keys. The head is skipped by default, because its rounding errors enter the loss
directly.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple, TypedDict, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from nexus.training._utils.module_tree import find_blocks
from nexus.training._utils.outer_layers import find_outer_layers, get_base_layer
from nexus.training.mixed_precision.linear import LowPrecisionConv1D, LowPrecisionLinear
from nexus.training.mixed_precision.packed import get_quantizer, quantize_parameter
from nexus.training.mixed_precision.save_pretrained import override_save_pretrained
from nexus.training.mixed_precision.scheme import QuantizationScheme
from nexus.training.mixed_precision.shared_input import share_inputs

Model = TypeVar("Model", bound=nn.Module)

CONVERTED_TYPES = (LowPrecisionLinear, LowPrecisionConv1D)
_ROUTER_NAMES = ["gate", "router"]
_SKIP_REASON_ATTRIBUTE = "nexus_skip_reason"  # stored on the layer, so copies keep it
_WRAPPED_REASON = "its forward has been replaced"


class NoConvertibleLayerError(ValueError):
    """The model has no linear layer that the conversion would quantize."""


class ConversionOptions(TypedDict, total=False):
    """The keyword arguments of `convert_to_fp8`, `convert_to_mxfp8` and `convert_to_fp4`."""

    master_weights: bool
    filter: Callable[[str, nn.Module], bool] | None
    keep_wide: str | Iterable[str]
    convert_head: bool


@dataclass(frozen=True)
class ConversionReport:
    """Which layers of a model run in low precision. `str(report)` gives a summary.

    Args:
        converted: The names of the low-precision layers.
        quantized: The names of the converted layers that have no master weights.
        skipped: The reason for each layer or matrix weight that stays in high precision, by name.
    """

    converted: list[str]
    quantized: list[str]
    skipped: dict[str, str]

    def __str__(self) -> str:
        summary = f"Converted {len(self.converted)} of {len(self.converted) + len(self.skipped)}"
        lines = [f"{summary} layers, {len(self.quantized)} without master weights."]
        return "\n".join(lines + [f"{name}: {reason}" for name, reason in self.skipped.items()])


class _LinearLayer(NamedTuple):
    name: str
    module: nn.Module
    unsupported_reason: str | None  # set if no option can convert the layer


def convert_linear_layers(
    model: Model,
    linear_class: type[LowPrecisionLinear],
    scheme: QuantizationScheme,
    wide_share: float = 0.0,
    *,
    master_weights: bool = True,
    filter: Callable[[str, nn.Module], bool] | None = None,
    keep_wide: str | Iterable[str] = (),
    convert_head: bool = False,
) -> Model:
    """Convert in place. `wide_share` is the fraction of the final repeated blocks to skip."""
    layers = list(_iter_linear_layers(model))
    names = [*(layer.name for layer in layers), *_find_other_matrices(model, layers)]
    patterns = [keep_wide] if isinstance(keep_wide, str) else list(keep_wide)
    for pattern in patterns:
        if not any(_matches_pattern(name, pattern) for name in names):
            raise ValueError(
                f"keep_wide {pattern!r} matches no layer; layer names include {names[:3]}"
            )
    heads = set() if convert_head else _find_heads(model)
    last_block_modules = _find_last_block_modules(model, wide_share)

    def get_skip_reason(name: str, module: nn.Module, unsupported_reason: str | None) -> str | None:
        if unsupported_reason:
            return unsupported_reason
        if any(_matches_pattern(name, pattern) for pattern in patterns):
            return "it matches keep_wide"
        if filter is not None and not filter(name, module):
            return "the filter rejected it"
        if module in heads:
            return "it is the head (convert_head=True converts it)"
        if module in last_block_modules:
            return "it is in the last blocks (wide_share=0 converts them)"
        return None

    reasons = {layer.module: get_skip_reason(*layer) for layer in layers}
    selected = [module for module, reason in reasons.items() if reason is None]
    if not selected:
        causes = [f"{n} because {reason}" for reason, n in Counter(reasons.values()).items()]
        details = f"skipped {'; '.join(causes)}" if causes else "has no nn.Linear or Conv1D"
        raise NoConvertibleLayerError(f"no layer to convert: {type(model).__name__} {details}")
    if not master_weights:
        _quantize_weights(model, selected, scheme)
        override_save_pretrained(model)
    for module, reason in reasons.items():
        vars(module)[_SKIP_REASON_ATTRIBUTE] = reason
    for module in selected:
        is_linear = isinstance(module, nn.Linear)
        module.__class__ = linear_class if is_linear else LowPrecisionConv1D
        vars(module)["scheme"] = scheme
    share_inputs(model, set(selected))
    _disable_fast_paths(model)
    return model


def account_of(model: nn.Module, run: Callable[[], object] | None = None) -> ConversionReport:
    """Report which layers of `model` run in low precision, and why the others do not.

    Args:
        model: The model, after conversion.
        run: A function that runs one forward pass. If given, converted layers that it never calls
            are reported as skipped, because code that reads `layer.weight` bypasses quantization.
    """
    layers = list(_iter_linear_layers(model))
    converted = {name: module for name, module, _ in layers if isinstance(module, CONVERTED_TYPES)}
    quantized = [name for name, module in converted.items() if get_quantizer(module.weight)]
    skipped = {
        name: vars(module).get(_SKIP_REASON_ATTRIBUTE)
        or unsupported_reason
        or "it was not converted"
        for name, module, unsupported_reason in layers
        if name not in converted
    } | _find_other_matrices(model, layers)
    for name in _find_uncalled_layers(converted, run) if run else ():
        skipped[name] = "it was never called, and reading its weight directly bypasses quantization"
    return ConversionReport([name for name in converted if name not in skipped], quantized, skipped)


def find_unconvertible(model: nn.Module) -> dict[str, str]:
    """Return the layers and matrix weights that no option converts, with the reason for each."""
    layers = list(_iter_linear_layers(model))
    # Only what the conversion recorded: tensor parallelism wraps each `forward` afterwards.
    reasons = {
        name: unsupported_reason
        for name, module, unsupported_reason in layers
        if unsupported_reason and vars(module).get(_SKIP_REASON_ATTRIBUTE) == unsupported_reason
    }
    return reasons | _find_other_matrices(model, layers)


def _find_other_matrices(model: nn.Module, layers: list[_LinearLayer]) -> dict[str, str]:
    """Return the matrix weights outside linear layers and embeddings, such as stacked experts."""
    known = {module for layer in layers for module in layer.module.modules()}
    known |= find_outer_layers(model).embeddings
    return {
        name: f"it is a weight of {type(module).__name__}, which is not a linear layer"
        for path, module in model.named_modules()
        if module not in known
        for name, weight in module.named_parameters(path, recurse=False)
        if sum(size > 1 for size in weight.shape) >= 2 and not name.endswith("bias")
    }


def _find_uncalled_layers(layers: Mapping[str, nn.Module], run: Callable[[], object]) -> list[str]:
    called: set[nn.Module] = set()
    with ExitStack() as hooks, torch.no_grad(), torch.compiler.set_stance("force_eager"):
        for layer in layers.values():
            hooks.enter_context(
                layer.register_forward_pre_hook(lambda module, _: called.add(module))
            )
        run()
    return [name for name, layer in layers.items() if layer not in called]


def get_hidden_weights(model: nn.Module) -> list[Tensor]:
    """Return the weights of the converted layers or, if there are none, of the convertible ones."""
    layers = list(_iter_linear_layers(model))
    heads = _find_heads(model)
    converted = [module for _, module, _ in layers if isinstance(module, CONVERTED_TYPES)]
    # Tensor parallelism wraps every layer's forward, but only after the conversion.
    others = [
        m
        for _, m, unsupported_reason in layers
        if unsupported_reason in (None, _WRAPPED_REASON) and m not in heads
    ]
    return list(dict.fromkeys(module.get_parameter("weight") for module in converted or others))


def _iter_linear_layers(model: nn.Module) -> Iterator[_LinearLayer]:
    """Yield each module that multiplies by a weight matrix as a linear layer does."""
    # A model can hold a Conv1D only if transformers is loaded.
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", nn.Linear)
    excluded: dict[nn.Module, str] = {}  # filled by each parent, which is visited first
    for name, module in model.named_modules():
        excluded |= _find_excluded_children(module)
        if isinstance(module, nn.MultiheadAttention):
            yield _LinearLayer(name, module, "nn.MultiheadAttention projects inside one function")
        elif module in excluded:
            yield _LinearLayer(name, module, excluded[module])
        elif isinstance(module, CONVERTED_TYPES):
            yield _LinearLayer(name, module, "it is in low precision already")
        elif isinstance(module, (nn.Linear, conv1d)):
            yield _LinearLayer(name, module, _get_unsupported_reason(module, (nn.Linear, conv1d)))


def _find_excluded_children(parent: nn.Module) -> dict[nn.Module, str]:
    """Return the linear layers that their role in `parent` keeps in high precision."""
    children = dict(parent.named_children())
    if isinstance(parent, nn.MultiheadAttention):
        names, reason = ["out_proj"], "nn.MultiheadAttention reads its weight and never calls it"
    elif "parameter_name" in vars(parent):  # LoraConfig(target_parameters=...)
        names, reason = ["lora_A", "lora_B"], "PEFT reads its weight and never calls it"
    elif "experts" in children:
        names, reason = _ROUTER_NAMES, "it is a router, where rounding would change the experts"
    else:
        return {}
    inside = (module for name in names if name in children for module in children[name].modules())
    return {module: reason for module in inside if isinstance(module, nn.Linear)}


def _get_unsupported_reason(module: nn.Module, supported_types: tuple[type, ...]) -> str | None:
    if type(module) not in supported_types:
        return f"its class, {type(module).__name__}, may do more than a linear layer"
    if not isinstance(module.weight, nn.Parameter):
        return "its weight is computed by a hook"
    return _WRAPPED_REASON if "forward" in vars(module) else None


def _find_heads(model: nn.Module) -> set[nn.Module]:
    """Return the heads. An undeclared one must not be in a repeated block or be the only layer."""
    _, heads, is_declared = find_outer_layers(model)
    if is_declared:
        return heads
    is_only_layer = {p for module in heads for p in module.parameters()} == set(model.parameters())
    repeated = {module for block in _find_repeated_blocks(model) for module in block.modules()}
    return set() if is_only_layer else heads - repeated


def _find_repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """Return the blocks that contain several linear layers, as transformer blocks do."""
    return [b for b in find_blocks(model) if len(list(_iter_linear_layers(get_base_layer(b)))) > 1]


def _find_last_block_modules(model: nn.Module, fraction: float) -> set[nn.Module]:
    blocks = _find_repeated_blocks(model)
    first = len(blocks) - round(fraction * len(blocks))
    return {module for block in blocks[first:] for module in block.modules()}


def _matches_pattern(name: str, pattern: str) -> bool:
    """Return whether `pattern` matches a contiguous run of the dotted components of `name`."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _quantize_weights(
    model: nn.Module, selected: list[nn.Module], scheme: QuantizationScheme
) -> None:
    """Replace weights with quantized ones, except those tied to an unconverted module."""
    if any(isinstance(module.weight, DTensor) for module in selected):
        raise ValueError("master_weights=False replaces the weights, so convert before sharding")
    layers = set(selected)
    others = (module for module in model.modules() if module not in layers)
    shared = {id(p) for module in others for p in module.parameters(recurse=False)}
    owners: dict[int, list[nn.Module]] = {}
    for module in selected:
        if id(module.weight) not in shared:
            owners.setdefault(id(module.weight), []).append(module)
    for tied in owners.values():  # one at a time, so that each master weight is freed immediately
        quantized = quantize_parameter(tied[0].get_parameter("weight"), scheme.storage_quantizer)
        for module in tied:
            module.weight = quantized


def _disable_fast_paths(model: nn.Module) -> None:
    """Disable the fused inference path of torch's encoder, which bypasses its linear layers."""
    for module in model.modules():
        if not isinstance(module, nn.TransformerEncoderLayer | nn.TransformerEncoder):
            continue
        if any(isinstance(child, CONVERTED_TYPES) for child in module.modules()):
            if isinstance(module, nn.TransformerEncoder):
                module.use_nested_tensor = False
            else:
                module.activation_relu_or_gelu = 0  # only the fast path reads it
