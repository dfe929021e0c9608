"""Lion: sign-based momentum updates, with one state buffer where AdamW has two.

Every element moves by exactly `lr`, so use a learning rate 3-10x below AdamW's, and raise the
weight decay by the same factor. Chen et al. 2023, arXiv 2302.06675.
"""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from nexus.kernels.compile import CompileOption
from nexus.training.optimizers import checks
from nexus.training.optimizers._param_batch import ParamBatch, apply_update
from nexus.training.optimizers.base import RuleOptimizer


def apply_lion_update(
    weight: Tensor,
    grad: Tensor,
    momentum: Tensor,
    *,
    one_minus_beta1: Tensor,
    one_minus_beta2: Tensor,
    **coefficients: Tensor,
) -> None:
    apply_update(weight, momentum.lerp(grad, one_minus_beta1).sign_(), **coefficients)
    momentum.lerp_(grad, one_minus_beta2)


class Lion(RuleOptimizer):
    """Update each weight by the sign of an interpolation between its momentum and its gradient.

    The update is `w <- (1 - lr weight_decay) w - lr sign(beta1 m + (1 - beta1) g)`, followed by `m
    <- beta2 m + (1 - beta2) g`.

    Args:
        params: The parameters to optimize, or dicts that define parameter groups.
        lr: The learning rate.
        betas: The interpolation factor of the update, and the decay rate of the momentum.
        weight_decay: The coefficient of decoupled weight decay.
        state_bits: 32, or 8 to quantize the moment buffers of parameters with two or more
            dimensions.
        compile: Whether to compile the elementwise update into one kernel. None compiles from 2^22
            parameters on. "inductor" or "triton" also selects the backend.

    Example:
        >>> import torch
        >>> weight = torch.ones(2, requires_grad=True)
        >>> weight.grad = torch.tensor([1e-3, -50.0])
        >>> Lion([weight], lr=0.25).step()
        >>> weight.tolist()
        [0.75, 1.25]
    """

    algorithm = "Lion"
    buffers = ("exp_avg",)
    requirements = {"betas": checks.BETAS}

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        state_bits: int = 32,
        compile: CompileOption = None,
    ) -> None:
        super().__init__(params, compile, state_bits, lr=lr, betas=betas, weight_decay=weight_decay)

    def _update_batch(self, batch: ParamBatch) -> None:
        beta1, beta2 = batch.group["betas"]
        batch.update_weights(
            apply_lion_update,
            "exp_avg",
            one_minus_beta1=1 - beta1,
            one_minus_beta2=1 - beta2,
            lr=batch.lr,
            decay=batch.decay,
        )
