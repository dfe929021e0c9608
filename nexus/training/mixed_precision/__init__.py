"""Mixed-precision training: autocast and loss scaling, and FP8, MXFP8 and FP4 linear layers."""

from nexus.training.mixed_precision.config import PrecisionConfig
from nexus.training.mixed_precision.conversion import ConversionReport, account_of
from nexus.training.mixed_precision.fp4 import FP4Config, FP4Linear, convert_to_fp4
from nexus.training.mixed_precision.fp8 import FP8Config, FP8Format, FP8Linear, convert_to_fp8
from nexus.training.mixed_precision.grad_scaler import GradScaler, LossScaleCollapseWarning
from nexus.training.mixed_precision.mxfp8 import MXFP8Config, MXFP8Linear, convert_to_mxfp8
from nexus.training.mixed_precision.packed import unpacked, unpacked_state_dict
from nexus.training.quantization.quantizer import Quantizer

__all__ = [
    "ConversionReport",
    "FP4Config",
    "FP4Linear",
    "FP8Config",
    "FP8Format",
    "FP8Linear",
    "GradScaler",
    "LossScaleCollapseWarning",
    "MXFP8Config",
    "MXFP8Linear",
    "PrecisionConfig",
    "Quantizer",
    "account_of",
    "convert_to_fp4",
    "convert_to_fp8",
    "convert_to_mxfp8",
    "unpacked",
    "unpacked_state_dict",
]
