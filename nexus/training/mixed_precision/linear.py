"""The low-precision linear layer, which FP8, MXFP8 and FP4 parameterize with a scheme.

A linear layer has three matmuls, each of which contracts a different axis:

    output          = inputs   @ weight.T    over the input features
    input gradient  = gradient @ weight      over the output features
    weight gradient = gradient.T @ inputs    over the tokens

A scale factors out of a sum only if its block lies along the contracted axis. Each tensor is
therefore quantized twice, rowwise and columnwise, both times from its high-precision values. The
backward pass needs only the columnwise quantization of the inputs, so only those codes are saved.
"""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from nexus.training.mixed_precision.emulated_matmul import EmulatedMatmul
from nexus.training.mixed_precision.packed import PackedTensor, quantize_parameter
from nexus.training.mixed_precision.scaled_matmul import (
    QuantizedOperand,
    ScaledMatmul,
    quantize_rowwise_and_colwise,
    supports_scaled_matmul,
)
from nexus.training.mixed_precision.scheme import QuantizationScheme, SchemeConfig
from nexus.training.mixed_precision.shared_input import Quantizations, find_quantizations
from nexus.training.quantization.hadamard import apply_hadamard_transform
from nexus.training.quantization.quantizer import QuantizedData, Quantizer
from nexus.training.quantization.stochastic_rounding import RoundingKey, fold_key

MatmulBackend = Any  # EmulatedMatmul or ScaledMatmul, which have different operand types


class LowPrecisionLinear(nn.Linear):
    """The base class of `FP8Linear`, `MXFP8Linear` and `FP4Linear`."""

    default_config: ClassVar[SchemeConfig]  # also determines the config type of a subclass
    may_share_input = False  # with a sibling layer; the conversion sets it

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        config: SchemeConfig | None = None,
        master_weights: bool = True,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.scheme = self.get_scheme(config)
        if not master_weights:
            self.weight = quantize_parameter(self.weight, self.scheme.storage_quantizer)

    @classmethod
    def get_scheme(cls, config: SchemeConfig | None) -> QuantizationScheme:
        """Return the quantization scheme that a config selects.

        Args:
            config: A config of this layer's format, or None for its defaults.
        """
        if config is not None and not isinstance(config, type(cls.default_config)):
            raise TypeError(
                f"{cls.__name__} takes an {type(cls.default_config).__name__}, not {config!r}"
            )
        return (config or cls.default_config).scheme

    def forward(self, input: Tensor) -> Tensor:
        return apply_quantized_linear(
            input, self.weight, self.bias, self.scheme, may_share_input=self.may_share_input
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {describe_scheme(self.scheme, self.weight.device)}"


class LowPrecisionConv1D(nn.Module):
    """The converted form of Hugging Face's `Conv1D`, a linear layer with an (in, out) weight."""

    weight: nn.Parameter
    bias: nn.Parameter
    scheme: QuantizationScheme
    may_share_input = False

    def forward(self, x: Tensor) -> Tensor:
        return apply_quantized_linear(
            x,
            self.weight,
            self.bias,
            self.scheme,
            transposed=True,
            may_share_input=self.may_share_input,
        )

    def extra_repr(self) -> str:
        inputs, outputs = self.weight.shape
        return f"nf={outputs}, nx={inputs}, {describe_scheme(self.scheme, self.weight.device)}"


def describe_scheme(scheme: QuantizationScheme, device: torch.device) -> str:
    forward, backward = scheme.forward, scheme.backward
    execution = "native" if supports_scaled_matmul(scheme, device) else "emulated"
    return f"formats={forward.format}/{backward.format}, block={forward.block}, {execution}"


def apply_quantized_linear(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scheme: QuantizationScheme,
    transposed: bool = False,
    may_share_input: bool = False,
) -> Tensor:
    """Compute `F.linear` with all three matmuls quantized. A `transposed` weight is (in, out)."""
    features, device = weight.shape[0 if transposed else 1], inputs.device
    if not inputs.is_floating_point() or not inputs.ndim or inputs.shape[-1] != features:
        raise ValueError(
            f"this layer takes floating-point inputs with {features} features on the last axis, "
            f"not {inputs.dtype} of shape {tuple(inputs.shape)}"
        )
    is_native = supports_scaled_matmul(scheme, device)
    if scheme.triton and not is_native:
        raise ValueError(
            f"triton=True requires a hardware scaled matmul, and {device} has none for "
            f"{describe_scheme(scheme, device)}. Set triton=False."
        )
    is_autocast = device.type != "meta" and torch.is_autocast_enabled(device.type)
    dtype = torch.get_autocast_dtype(device.type) if is_autocast else inputs.dtype
    is_native = is_native and inputs.numel() > 0 and weight.numel() > 0
    matrix = inputs.reshape(math.prod(inputs.shape[:-1]), features)
    saves_inputs = torch.is_grad_enabled() and weight.requires_grad
    cache = find_quantizations(inputs) if may_share_input else None
    output = _QuantizedLinearFunction.apply(
        matrix, weight, bias, scheme, dtype, is_native, transposed, saves_inputs, cache
    )
    return output.view(*inputs.shape[:-1], output.shape[1])  # type: ignore[no-any-return]


class _QuantizedLinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scheme: QuantizationScheme,
        dtype: torch.dtype,
        is_native: bool,
        transposed: bool,
        saves_inputs: bool,
        cache: Quantizations | None,
    ) -> Tensor:
        backend: MatmulBackend = ScaledMatmul(dtype) if is_native else EmulatedMatmul(dtype)
        quantizer = scheme.forward
        if cache is None:
            row_operand, saved = _quantize_inputs(inputs, backend, scheme, saves_inputs)
        else:
            if (options := (backend, scheme, saves_inputs)) not in cache:
                cache[options] = _quantize_inputs(inputs, *options)
            row_operand, saved = cache[options]
        # Save the weight itself, because a quantized copy would take memory and could become stale.
        ctx.save_for_backward(weight, *saved)
        ctx.options = scheme, dtype, is_native, transposed, inputs.dtype
        output: Tensor = backend.compute_output(
            row_operand, _quantize_weight(backend, weight, quantizer, rowwise=not transposed), bias
        )
        # torch 2.11's Dynamo gives a zero gradient to a result that is also an intermediate.
        return output.clone() if torch.compiler.is_compiling() else output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "a low-precision layer has no second derivative, so create_graph=True cannot "
                "pass through it. Exclude the layer with keep_wide, or train in bf16."
            )
        scheme, dtype, is_native, transposed, input_dtype = ctx.options
        backend: MatmulBackend = ScaledMatmul(dtype) if is_native else EmulatedMatmul(dtype)
        weight, *saved = ctx.saved_tensors
        needs_input_grad, needs_weight_grad, needs_bias_grad = ctx.needs_input_grad[:3]
        row_operand, column_operand = _quantize_gradient(
            backend, gradient.contiguous(), scheme, needs_input_grad, needs_weight_grad
        )
        input_grad = weight_grad = bias_grad = None
        if needs_input_grad:
            operand = _quantize_weight(backend, weight, scheme.forward, rowwise=transposed)
            input_grad = backend.compute_gradient(row_operand, operand, input_dtype)
        if needs_weight_grad:
            features = weight.shape[0 if transposed else 1]
            inputs = backend.load_colwise(QuantizedData(*saved), scheme.forward, features)
            operands = (inputs, column_operand) if transposed else (column_operand, inputs)
            weight_grad = backend.compute_gradient(*operands, weight.dtype)
        if needs_bias_grad:
            bias_grad = gradient.sum(0)
        return input_grad, weight_grad, bias_grad, None, None, None, None, None, None


def _quantize_inputs(
    inputs: Tensor, backend: MatmulBackend, scheme: QuantizationScheme, saves_inputs: bool
) -> tuple[Any, tuple[Tensor, ...]]:
    """Return the output's rowwise operand, and the columnwise codes and scales to save."""
    quantizer = scheme.forward
    if saves_inputs and isinstance(backend, ScaledMatmul) and _can_quantize_in_one_pass(scheme):
        rows, columns = quantize_rowwise_and_colwise(inputs, quantizer, scheme.triton)
        return QuantizedOperand(*rows, quantizer), columns
    row_operand = backend.quantize_rowwise(inputs, quantizer)
    if not saves_inputs:
        return row_operand, ()
    transformed = _apply_hadamard_if_enabled(inputs, scheme)
    return row_operand, backend.encode_colwise(transformed, quantizer)


def _quantize_weight(
    backend: MatmulBackend, weight: Tensor, quantizer: Quantizer, rowwise: bool
) -> Any:
    if isinstance(weight, PackedTensor):
        stored, column_count = weight.get_quantized_rows(), weight.shape[1]
        if rowwise and weight.quantizer == quantizer:
            return backend.load_rowwise(stored, quantizer, column_count)
        weight = weight.quantizer.dequantize(*stored, column_count, dtype=torch.bfloat16)
    return (backend.quantize_rowwise if rowwise else backend.quantize_colwise)(weight, quantizer)


def _quantize_gradient(
    backend: MatmulBackend,
    gradient: Tensor,
    scheme: QuantizationScheme,
    rowwise: bool,
    colwise: bool,
) -> tuple[Any, Any]:
    """Quantize the output gradient: rowwise for the input gradient, columnwise for the weight's."""
    quantizer = scheme.backward
    is_native = isinstance(backend, ScaledMatmul)
    if rowwise and colwise and is_native and _can_quantize_in_one_pass(scheme):
        rows, columns = quantize_rowwise_and_colwise(gradient, quantizer, scheme.triton)
        return QuantizedOperand(*rows, quantizer), QuantizedOperand(*columns, quantizer)
    row_key, column_key = _derive_rounding_keys(gradient, scheme.rounding_seed)
    row_operand = backend.quantize_rowwise(gradient, quantizer, row_key) if rowwise else None
    if not colwise:
        return row_operand, None
    transformed = _apply_hadamard_if_enabled(gradient, scheme)
    return row_operand, backend.quantize_colwise(transformed, quantizer, column_key)


def _can_quantize_in_one_pass(scheme: QuantizationScheme) -> bool:
    is_round_to_nearest = scheme.rounding_seed is None and not scheme.hadamard
    return is_round_to_nearest and (scheme.triton or scheme.forward.block == "tensor")


def _apply_hadamard_if_enabled(matrix: Tensor, scheme: QuantizationScheme) -> Tensor:
    return apply_hadamard_transform(matrix) if scheme.hadamard else matrix


def _derive_rounding_keys(
    gradient: Tensor, seed: int | None
) -> tuple[RoundingKey | None, RoundingKey | None]:
    """Derive the stochastic-rounding keys from a checksum of `gradient`.

    The keys differ for every layer and batch, without a counter that a checkpoint would have to
    store or that a recomputation could advance.
    """
    if seed is None:
        return None, None
    # Sum the bit patterns, because the gradient of a softmax or a norm always sums to zero.
    key = fold_key(seed, gradient.bfloat16().view(torch.int16).sum(dtype=torch.int32).long())
    return key, key ^ 1
