"""AdamW for 16-bit and quantized weights, with fp32 or 8-bit state.

On fp32 weights it matches `torch.optim.AdamW`. Prodigy, SOAP and Muon reuse its update rule.
Loshchilov and Hutter 2019, arXiv 1711.05101.
"""

import math

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from nexus.kernels.compile import CompileOption
from nexus.training.optimizers import checks
from nexus.training.optimizers._param_batch import ParamBatch, apply_update
from nexus.training.optimizers.base import RuleOptimizer

MOMENTS = ("exp_avg", "exp_avg_sq")


def compute_adam_direction(
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    *,
    one_minus_beta1: Tensor,
    one_minus_beta2: Tensor,
    eps: Tensor,
) -> Tensor:
    """Update both moments in place, and return Adam's direction without bias correction."""
    exp_avg.lerp_(grad, one_minus_beta1)
    exp_avg_sq.lerp_(grad * grad, one_minus_beta2)
    denominator = exp_avg_sq.sqrt().add_(eps)
    return torch.div(exp_avg, denominator, out=denominator)  # saves a temporary when eager


def apply_adamw_update(
    weight: Tensor, grad: Tensor, *moments: Tensor, lr: Tensor, decay: Tensor, **adam: Tensor
) -> None:
    apply_update(weight, compute_adam_direction(grad, *moments, **adam), lr=lr, decay=decay)


def compute_bias_correction(betas: tuple[float, float], step: int) -> float:
    """Return the factor on the step size that corrects for zero-initialized moments."""
    return math.sqrt(1 - betas[1] ** step) / (1 - betas[0] ** step)


def step_adamw(batch: ParamBatch, lr_ratio: float = 1.0) -> None:
    """Apply one AdamW update to `batch`, with the learning rate scaled by `lr_ratio`."""
    beta1, beta2 = betas = batch.group["betas"]
    batch.update_weights(
        apply_adamw_update,
        *MOMENTS,
        one_minus_beta1=1 - beta1,
        one_minus_beta2=1 - beta2,
        eps=batch.group["eps"] * math.sqrt(1 - beta2**batch.step),
        lr=lr_ratio * batch.lr * compute_bias_correction(betas, batch.step),
        decay=lr_ratio * batch.decay,
    )


class AdamW(RuleOptimizer):
    """Adam with decoupled weight decay, which also trains low-precision weights.

    The update is `w <- (1 - lr weight_decay) w - lr m / (sqrt(v) + eps)`, where m and v are the
    bias-corrected moving averages of the gradient and of its square.

    Args:
        params: The parameters to optimize, or dicts that define parameter groups.
        lr: The learning rate.
        betas: The decay rates of m and v.
        eps: The constant that is added to the denominator for numerical stability.
        weight_decay: The coefficient of decoupled weight decay.
        state_bits: 32, or 8 to quantize the moment buffers of parameters with two or more
            dimensions.
        compile: Whether to compile the elementwise update into one kernel. None compiles from 2^22
            parameters on. "inductor" or "triton" also selects the backend.
    """

    algorithm = "AdamW"
    buffers = MOMENTS
    requirements = {"betas": checks.BETAS, "eps": checks.POSITIVE}

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        state_bits: int = 32,
        compile: CompileOption = None,
    ) -> None:
        super().__init__(
            params, compile, state_bits, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay
        )

    def _update_batch(self, batch: ParamBatch) -> None:
        step_adamw(batch)
