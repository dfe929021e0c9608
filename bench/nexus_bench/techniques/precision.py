"""Numeric precisions: fp32, mixed precision, and 8- and 4-bit linear layers."""

from pkgutil import resolve_name
from typing import Any, ClassVar, Literal

from pydantic import Field

from nexus_bench.techniques.component import Component, create_registry


class PrecisionSpec(Component):
    target = "nexus.training.mixed_precision:PrecisionConfig"
    # The minimum CUDA compute capability.
    min_capability: ClassVar[tuple[int, int] | None] = None

    def build(self) -> Any:
        return self.load()(self.name, **self.get_options())


class Fp32Spec(PrecisionSpec):
    """Full precision; tf32 is off."""

    name = "fp32"


class Tf32Spec(PrecisionSpec):
    """fp32 tensors, and matmuls with 10-bit mantissas on a GPU's tensor cores."""

    name = "tf32"
    min_capability = (8, 0)


class Bf16AutocastSpec(PrecisionSpec):
    """The options of the precisions that run under bf16 autocast."""

    master_weights: bool = True
    fp32_residual: bool = False

    def get_public_options(self) -> dict[str, Any]:
        """Omit an unset `fp32_residual`, so that settings equal those of records that lack it."""
        options = super().get_public_options()
        if "fp32_residual" not in self.model_fields_set:
            del options["fp32_residual"]
        return options


class Bf16Spec(Bf16AutocastSpec):
    """Autocast to bf16. Without master weights, bf16 is the only copy of the weights."""

    name = "bf16"


class Fp16Spec(PrecisionSpec):
    """Autocast to fp16, with loss scaling."""

    name = "fp16"


class QuantizedLinearSpec(Bf16AutocastSpec):
    """Quantized linear layers. A subclass's options go to the class `layer_config_name`."""

    layer_config_name: ClassVar[str]
    fixed_options: ClassVar[dict[str, Any]] = {}  # layer options that the name implies

    keep_wide: tuple[str, ...] = ()  # patterns of layer names that are not quantized
    convert_head: bool = False

    def build(self) -> Any:
        options = self.get_options()
        conversion = {option: options.pop(option) for option in QuantizedLinearSpec.model_fields}
        config = resolve_name(f"nexus.training.mixed_precision:{self.layer_config_name}")
        return self.load()(self.name, layers=config(**options, **self.fixed_options), **conversion)


class Fp8Spec(QuantizedLinearSpec):
    """Linear layers in 8 bits, with a dynamic scale for each tensor or row; the rest in bf16."""

    name = "fp8"
    layer_config_name = "FP8Config"
    fp8_format: Literal["e4m3", "e5m2"] = "e4m3"
    gradient_format: Literal["e4m3", "e5m2"] = "e5m2"
    scaling: Literal["tensor", "row"] = "tensor"
    triton: bool = False


class Mxfp8Spec(QuantizedLinearSpec):
    """Linear layers in 8 bits, with a scale for each block of 32; the rest in bf16."""

    name = "mxfp8"
    layer_config_name = "MXFP8Config"
    block_size: Literal[32, 64] = 32
    e4m3_forward: bool = True
    e4m3_backward: bool = True
    scale_rounding: Literal["up", "down"] = "up"
    triton: bool = False


class Fp4Spec(QuantizedLinearSpec):
    """Linear layers in 4 bits, with a scale for each row; the rest in bf16."""

    name = "fp4"
    layer_config_name = "FP4Config"
    fixed_options = {"use_microscaling": False}
    stochastic_rounding: bool = True
    hadamard: bool = True
    wide_share: float = Field(0.15, ge=0, lt=1)


class Mxfp4Spec(Fp4Spec):
    """Linear layers in 4 bits, with a scale for each block of 32; the rest in bf16."""

    name = "mxfp4"
    fixed_options = {}
    block_size: Literal[32, 64] = 32


PRECISIONS = create_registry(
    Fp32Spec, Tf32Spec, Bf16Spec, Fp16Spec, Fp8Spec, Mxfp8Spec, Fp4Spec, Mxfp4Spec
)
