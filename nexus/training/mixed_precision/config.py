"""Selects the precision of the matmuls, and the autocast and loss scaling that it requires.

bf16 has the range of fp32, so autocast is sufficient. Small gradients underflow in fp16, so its
loss is scaled. tf32 keeps fp32 tensors and lets the GPU round the inputs of each matmul. The 8- and
4-bit formats convert the linear layers and run everything else under bf16 autocast.
"""

from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

import torch
from torch import nn

from nexus.training._utils.device_profile import has_native_cpu_matmul
from nexus.training.mixed_precision.batch_norm import upcast_batch_norms
from nexus.training.mixed_precision.bf16_moving_average import DeepCopyHook
from nexus.training.mixed_precision.conversion import get_hidden_weights
from nexus.training.mixed_precision.fp4 import FP4Config, convert_to_fp4
from nexus.training.mixed_precision.fp8 import FP8Config, convert_to_fp8
from nexus.training.mixed_precision.grad_scaler import GradScaler
from nexus.training.mixed_precision.grouped_matmul import register_grouped_matmul_autocast
from nexus.training.mixed_precision.mxfp8 import MXFP8Config, convert_to_mxfp8
from nexus.training.mixed_precision.residual_stream import downcast_residual_stream
from nexus.training.mixed_precision.scaled_matmul import supports_scaled_matmul

PrecisionName = Literal["fp32", "tf32", "bf16", "fp16", "fp8", "mxfp8", "fp4", "mxfp4"]
LayerConfig = FP8Config | MXFP8Config | FP4Config

_DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.float16}
_GPU_CAPABILITY = {"tf32": (8, 0), "bf16": (8, 0), "fp16": (6, 0)}
# From its measurements on an H100, torchao's tensorwise filter keeps layers with at most this many
# outputs (and 4,096 inputs) in bf16. Nexus applies it to both axes, and has not measured it.
_MAX_NARROW_WIDTH = 1024
_DEFAULT_LAYER_CONFIGS: dict[str, LayerConfig] = {
    "fp8": FP8Config(),
    "mxfp8": MXFP8Config(),
    "fp4": FP4Config(use_microscaling=False),
    "mxfp4": FP4Config(),
}
_CONVERTERS: dict[type, Any] = {
    FP8Config: convert_to_fp8,
    MXFP8Config: convert_to_mxfp8,
    FP4Config: convert_to_fp4,
}


@dataclass(frozen=True)
class PrecisionConfig:
    """The precision in which a model trains.

    `layers`, `keep_wide` and `convert_head` apply only to `fp8`, `mxfp8`, `fp4` and `mxfp4`.

    Args:
        name: One of `fp32`, `tf32`, `bf16`, `fp16`, `fp8`, `mxfp8`, `fp4` and `mxfp4`.
        master_weights: If False, the low-precision weights are the only copy. Most updates are then
            below a weight's last bit, so use a Nexus optimizer, which rounds stochastically.
        layers: An `FP8Config`, `MXFP8Config` or `FP4Config` that matches `name` and replaces its
            defaults.
        keep_wide: Glob patterns for the names of layers that stay in high precision.
        convert_head: Whether to convert the output head too.
        fp32_residual: Whether a language model's residual stream and norms stay in fp32 under bf16
            autocast, as they do under `torch.autocast` alone. By default they are in bf16 in a
            dense model from transformers, or one that sets `supports_bf16_residual = True`.
    """

    name: PrecisionName = "fp32"
    master_weights: bool = True
    layers: LayerConfig | None = None
    keep_wide: tuple[str, ...] = ()
    convert_head: bool = False
    fp32_residual: bool = False

    def __post_init__(self) -> None:
        if self.name not in get_args(PrecisionName):
            raise ValueError(
                f"precision {self.name!r} is unknown; choose from {get_args(PrecisionName)}"
            )
        default_layers = _DEFAULT_LAYER_CONFIGS.get(self.name)
        if default_layers is None and not self.master_weights and self.name != "bf16":
            raise ValueError(
                f"{self.name} needs master weights; master_weights=False supports only bf16 and "
                "the 8- and 4-bit formats"
            )
        if default_layers is None and (self.layers or self.keep_wide or self.convert_head):
            raise ValueError(
                f"{self.name} converts no layer; layers, keep_wide and convert_head are for "
                f"{', '.join(_DEFAULT_LAYER_CONFIGS)}"
            )
        if self.layers is not None and _get_config_kind(self.layers) != _get_config_kind(
            default_layers
        ):
            raise ValueError(
                f"{self.name} takes layers such as {default_layers}, not {self.layers}"
            )

    @classmethod
    def for_device(
        cls, device: torch.device | str, model: nn.Module | None = None, *, compiled: bool = False
    ) -> Self:
        """Return the one of fp8, bf16, fp16 and fp32 that is expected to be fastest.

        That is the first with native matmuls on `device`. fp8 also requires a compiled model in
        which layers with more than 1,024 inputs and outputs hold most of the hidden weights. The
        narrower layers stay in bf16.

        Args:
            device: The training device.
            model: The model, with any adapters added. Without it, fp8 is never selected.
            compiled: Whether the model will run under `torch.compile`.
        """
        device = torch.device(device)
        if model is not None and compiled and cls("fp8").is_native(device):
            weights = get_hidden_weights(model)
            narrow = {weight for weight in weights if min(weight.shape) <= _MAX_NARROW_WIDTH}
            if 2 * sum(map(torch.numel, narrow)) < sum(map(torch.numel, weights)):
                names = (name for name, weight in model.named_parameters() if weight in narrow)
                return cls("fp8", keep_wide=tuple(name.removesuffix(".weight") for name in names))
        fallbacks: list[PrecisionName] = ["bf16", "fp16", "fp32"]
        return next(config for config in map(cls, fallbacks) if config.is_native(device))

    @property
    def dtype(self) -> torch.dtype:
        """The autocast dtype."""
        return _DTYPES.get(self.name, torch.bfloat16)

    @property
    def layer_config(self) -> LayerConfig | None:
        """The configuration of the converted linear layers, or None if none is converted."""
        return self.layers or _DEFAULT_LAYER_CONFIGS.get(self.name)

    def is_native(self, device: torch.device) -> bool:
        """Return whether matmuls run in this format in hardware, as opposed to being emulated.

        Args:
            device: The training device.
        """
        if layers := self.layer_config:
            return supports_scaled_matmul(layers.scheme, device)
        if self.name == "fp32":
            return True
        if device.type == "cuda":
            return torch.cuda.get_device_capability(device) >= _GPU_CAPABILITY[self.name]
        return has_native_cpu_matmul(self.dtype)

    def autocast(self, device: torch.device) -> torch.autocast:
        """Return the autocast context for the forward pass. It is disabled for fp32 and tf32.

        Args:
            device: The training device.
        """
        is_enabled = self.dtype != torch.float32
        if is_enabled:
            register_grouped_matmul_autocast()
        return torch.autocast(device.type, self.dtype if is_enabled else None, enabled=is_enabled)

    def create_grad_scaler(self, device: torch.device) -> GradScaler:
        """Return a gradient scaler, which is enabled only for fp16.

        Args:
            device: The training device.
        """
        return GradScaler(device.type, enabled=self.name == "fp16")

    def apply(self, model: nn.Module, device: torch.device) -> None:
        """Convert the linear layers of `model` and its weight storage, in place.

        On a GPU, this also sets torch's process-wide `allow_tf32` flags.

        Args:
            model: The model, before sharding and before the optimizer is built.
            device: The training device.
        """
        if self.name == "tf32" and not self.is_native(device):
            raise ValueError(f"tf32 needs a GPU of compute capability 8.0 or later, not {device}")
        if device.type == "cuda":
            # transformers may have set this. If the flags below disagree, reading them raises.
            torch.backends.fp32_precision = "none"  # type: ignore[attr-defined]
            torch.backends.cuda.matmul.allow_tf32 = self.name == "tf32"
            torch.backends.cudnn.allow_tf32 = self.name == "tf32"
        self.upcast_master_weights(model)
        if self.dtype != torch.float32:
            register_grouped_matmul_autocast()  # for a custom loop with its own torch.autocast
        if self.dtype == torch.bfloat16 and not self.fp32_residual:
            downcast_residual_stream(model)
        if not self.master_weights:
            vars(model)["nexus_deepcopy_hook"] = DeepCopyHook()
        if layers := self.layer_config:
            _CONVERTERS[type(layers)](
                model,
                config=layers,
                master_weights=self.master_weights,
                keep_wide=self.keep_wide,
                convert_head=self.convert_head,
            )
        elif not self.master_weights:
            # Not `model.to`, because buffers such as rotary frequencies must stay in fp32.
            for parameter in model.parameters():
                if parameter.is_floating_point():
                    parameter.data = parameter.data.to(self.dtype)
            upcast_batch_norms(model)

    def upcast_master_weights(self, model: nn.Module) -> None:
        """Give a model that was loaded in 16 bits, as by `from_pretrained`, its fp32 weights.

        `apply` calls it. It does nothing without `master_weights`.

        Args:
            model: The model. Under autocast, its frozen layers keep their dtype.
        """
        for module in model.modules() if self.master_weights else ():
            parameters = list(module.parameters(recurse=False))
            if self.dtype == torch.float32 or any(p.requires_grad for p in parameters):
                for tensor in (*parameters, *module.buffers(recurse=False)):
                    is_plain = type(tensor) in (nn.Parameter, torch.Tensor)  # not quantized
                    if is_plain and tensor.dtype in (torch.bfloat16, torch.float16):
                        tensor.data = tensor.data.float()


def _get_config_kind(layers: LayerConfig | None) -> tuple[type, bool]:
    return type(layers), isinstance(layers, FP4Config) and layers.use_microscaling
