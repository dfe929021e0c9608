"""An independent reference quantizer, built from ml_dtypes' casts and float64 scales."""

import ml_dtypes
import numpy as np
import torch

DTYPES = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m1": ml_dtypes.float4_e2m1fn,
}
MAX_VALUES = {"e4m3": 448.0, "e5m2": 57344.0, "e2m1": 6.0}


def generate_heavy_tailed(*shape, seed=0, orders=2.0):
    """Return normal samples whose scales span about `orders` orders of magnitude."""
    generator = torch.Generator().manual_seed(seed)
    sizes = 10 ** (orders * (torch.rand(shape, generator=generator) - 0.5))
    return torch.randn(shape, generator=generator) * sizes


def round_reference(matrix, quantizer):
    """Round to nearest in rowwise blocks, with a power-of-two scale that clips nothing."""
    values, name = matrix.detach().double().numpy().copy(), quantizer.format
    size = values.shape[1] if isinstance(quantizer.block, str) else quantizer.block
    for start in range(0, values.shape[1], size):
        block = values[:, start : start + size]
        amax = np.abs(block).max(None if quantizer.block == "tensor" else 1, keepdims=True)
        scale = 2 ** np.ceil(np.log2(np.maximum(amax / MAX_VALUES[name], 2.0**-127)))
        block[:] = (block / scale).astype(np.float32).astype(DTYPES[name]).astype(float) * scale
    return torch.from_numpy(values)


def compute_reference_matmuls(inputs, weight, gradient, scheme):
    """Return a layer's output, input gradient and weight gradient in float64."""
    forward, backward = scheme.forward, scheme.backward
    return (
        round_reference(inputs, forward) @ round_reference(weight, forward).T,
        round_reference(gradient, backward) @ round_reference(weight.T, forward).T,
        round_reference(gradient.T, backward) @ round_reference(inputs.T, forward).T,
    )


def run_forward_backward(layer, inputs, gradient):
    inputs = inputs.detach().requires_grad_()
    output = layer(inputs)
    return output, *torch.autograd.grad(output, [inputs, layer.weight], gradient.to(output.dtype))


def compute_relative_error(actual, expected):
    return (
        (actual.double().cpu() - expected.double().cpu()).norm() / expected.double().norm()
    ).item()
