"""The optimizers that the contract tests cover, with seeded parameters and gradients for them."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.testing import assert_close

from nexus.training.mixed_precision.packed import get_quantizer, quantize_parameter, unpacked
from nexus.training.quantization.quantizer import Quantizer
from nexus_bench.techniques import optimizers as registry

# Every registry entry is tested. These options make each exercise all of its paths in 5 steps.
_DEFAULT_OPTIONS = {"lr": 0.01, "weight_decay": 0.1}
_OPTIONS = {
    "sophia": {"lr": 0.01, "rho": 1.0, "hessian_interval": 3},
    "prodigy": {"d0": 0.003, "weight_decay": 0.1},
    "schedule_free": _DEFAULT_OPTIONS | {"warmup_steps": 2},
    "soap": {"lr": 0.01, "precondition_frequency": 3},
    "muon": {"lr": 0.02, "product_dtype": "float32"},
}
OPTIMIZERS = {
    name: partial(entry().load(), **_OPTIONS.get(name, _DEFAULT_OPTIONS))
    for name, entry in registry.OPTIMIZERS.items()
}
each_optimizer = pytest.mark.parametrize("name", OPTIMIZERS)
assert_bitwise_equal = partial(assert_close, rtol=0, atol=0)

# `make_params` accepts a quantizer in place of a dtype, and then quantizes the matrices.
MXFP8, MXFP4, FP8 = Quantizer("e4m3"), Quantizer("e2m1"), Quantizer("e4m3", "row")

# The factors of these have full rank from the first gradient on, so SOAP's bases are unique.
SHAPES = [(6, 6), (6, 6), (5, 5), (4, 4, 3, 3), (6,), (5,), ()]


def make_params(shapes=SHAPES, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    values = [torch.randn(shape, generator=generator) for shape in shapes]
    if isinstance(dtype, Quantizer):
        params = make_params(shapes, device=device)
        return [quantize_parameter(p, dtype) if p.ndim > 1 and p.numel() else p for p in params]
    return [nn.Parameter(value.to(device, dtype)) for value in values]


def get_params(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def sample_noise_like(param, seed):
    noise = torch.randn(param.shape, generator=torch.Generator().manual_seed(seed))
    noise = noise.to(param.device, param.dtype)
    if isinstance(param, DTensor):
        return distribute_tensor(noise, param.device_mesh, param.placements, src_data_rank=None)
    return noise


def set_gradients(params, step):
    """Set the gradients of a noisy quadratic, so that they depend on the weights."""
    for index, param in enumerate(params):
        if param.requires_grad:
            param.grad = param.detach() + sample_noise_like(param, 100 * step + index)


def take_step(optimizer, backward):
    if getattr(optimizer, "hessian_due", False):
        backward()
        optimizer.update_hessian(tokens=4)
    backward()
    optimizer.step()
    optimizer.zero_grad()


def run_steps(optimizer, steps, start=0, params=None):
    params = params or get_params(optimizer)
    for step in range(start, start + steps):
        take_step(optimizer, partial(set_gradients, params, step))
    return snapshot_tensors(params)


def snapshot_tensors(tensors):
    full_tensors = (t.full_tensor() if isinstance(t, DTensor) else t for t in tensors)
    return [unpacked(tensor.detach()).clone() for tensor in full_tensors]


def build_plain_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(37, 7), nn.Tanh(), nn.Linear(7, 2))


def build_quantized_model(seed=0, quantizer=MXFP8):
    model = build_plain_model(seed)
    for layer in model[::2]:
        layer.weight = quantize_parameter(layer.weight, quantizer)
    return model


def has_quantized_weights(model, quantizer=MXFP8):
    weights = [layer.weight for layer in model[::2]]
    return all(isinstance(w, nn.Parameter) and get_quantizer(w) == quantizer for w in weights)


def check_symmetric_matmul(matmul, batch_size, size, depth, tall, with_addend, dtype, device="cpu"):
    shape = (batch_size, depth, size) if tall else (batch_size, size, depth)
    x = make_params([shape], dtype, device)[0]
    x = (x.mT if tall else x).detach() / depth**0.5
    exact = x.double() @ x.mT.double()
    addend = exact.square().to(dtype) if with_addend else None
    exact = 0.5 * exact - (2 * addend.double() if with_addend else 0)
    tolerance = 16 * torch.finfo(dtype).eps if dtype.itemsize > 2 else torch.finfo(dtype).eps
    result = matmul(x, x.mT, addend, -2.0, 0.5)
    assert_close(result.double(), exact, rtol=tolerance, atol=tolerance)


def restore_params(params, values):
    for param, value in zip(params, values, strict=True):
        param.detach().copy_(value)
